"""Where Airflow's providers keep the names that we have built in. The rows read as those of `names` do.

A name's first path, if that is under `providers`, is its own. Its other paths lead to whatever is found there, which is
an installed provider's class if there is one.
"""

ROWS = [
    # SQL
    ("operators.sql.hook", "DbApiHook", "providers.common.sql.hooks.sql hooks.dbapi hooks.dbapi_hook"),
    (
        "operators.sql.handlers",
        "fetch_all_handler fetch_one_handler get_row_count return_single_query_results",
        "providers.common.sql.hooks.handlers providers.common.sql.hooks.sql",
    ),
    ("operators.sql.sqlite", "SqliteHook", "providers.sqlite.hooks.sqlite hooks.sqlite_hook"),
    ("operators.sql.postgres", "PostgresHook", "providers.postgres.hooks.postgres hooks.postgres_hook"),
    ("operators.sql.mysql", "MySqlHook", "providers.mysql.hooks.mysql hooks.mysql_hook"),
    (
        "operators.sql.operators",
        "SQLExecuteQueryOperator default_output_processor",
        "providers.common.sql.operators.sql",
    ),
    (
        "operators.sql.operators",
        "BaseSQLOperator BranchSQLOperator",
        "providers.common.sql.operators.sql operators.sql",
    ),
    ("operators.sql.operators", "BranchSqlOperator=BranchSQLOperator", "operators.sql_branch_operator"),
    (
        "operators.sql.checks",
        "SQLCheckOperator SQLValueCheckOperator SQLIntervalCheckOperator SQLThresholdCheckOperator",
        "providers.common.sql.operators.sql operators.sql",
    ),
    (
        "operators.sql.checks",
        "CheckOperator=SQLCheckOperator ValueCheckOperator=SQLValueCheckOperator "
        "IntervalCheckOperator=SQLIntervalCheckOperator ThresholdCheckOperator=SQLThresholdCheckOperator",
        "operators.check_operator",
    ),
    (
        "operators.sql.table_checks",
        "SQLColumnCheckOperator SQLTableCheckOperator",
        "providers.common.sql.operators.sql operators.sql",
    ),
    ("operators.sql.transfers", "SQLInsertRowsOperator SQLBulkLoadOperator", "providers.common.sql.operators.sql"),
    (
        "operators.sql.transfers",
        "GenericTransfer",
        "providers.common.sql.operators.generic_transfer operators.generic_transfer",
    ),
    ("operators.sql.triggers", "SQLExecuteQueryTrigger", "providers.common.sql.triggers.sql"),
    (
        "operators.sql.sensor",
        "SqlSensor",
        "providers.common.sql.sensors.sql sensors.sql sensors.sql_sensor operators.sensors",
    ),
    ("operators.sql.removed", "PostgresOperator", "providers.postgres.operators.postgres operators.postgres_operator"),
    ("operators.sql.removed", "MySqlOperator", "providers.mysql.operators.mysql operators.mysql_operator"),
    ("operators.sql.removed", "SqliteOperator", "providers.sqlite.operators.sqlite operators.sqlite_operator"),
    # HTTP
    ("operators.http.hook", "HttpHook", "providers.http.hooks.http hooks.http_hook"),
    ("operators.http.async_hook", "HttpAsyncHook", "providers.http.hooks.http"),
    (
        "operators.http.errors",
        "HttpErrorException HttpMethodException HttpSrvLookupException",
        "providers.http.exceptions providers.http.hooks.http",
    ),
    ("operators.http.operator", "HttpOperator", "providers.http.operators.http"),
    ("operators.http.removed", "SimpleHttpOperator", "providers.http.operators.http operators.http_operator"),
    ("operators.http.sensor", "HttpSensor", "providers.http.sensors.http sensors.http_sensor operators.sensors"),
    ("operators.http.triggers", "HttpTrigger HttpSensorTrigger HttpEventTrigger", "providers.http.triggers.http"),
    # Email
    ("operators.mail.sending", "send_email send_email_smtp send_mime_email", "utils.email"),
    ("operators.mail.messages", "build_mime_message get_email_address_list", "utils.email"),
    ("operators.mail.hook", "SmtpHook", "providers.smtp.hooks.smtp"),
    (
        "operators.mail.operator",
        "EmailOperator",
        "providers.smtp.operators.smtp operators.email operators.email_operator",
    ),
    (
        "operators.mail.notifier",
        "SmtpNotifier send_smtp_notification=SmtpNotifier",
        "providers.smtp.notifications.smtp",
    ),
]
