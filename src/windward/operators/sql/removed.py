"""The operators for single databases that Airflow's providers have dropped. Each is a SQLExecuteQueryOperator."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from windward.operators.sql.operators import SQLExecuteQueryOperator
else:  # Use Airflow's path, which gives an installed provider's class if there is one.
    from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator


class PostgresOperator(SQLExecuteQueryOperator):
    """Runs SQL on PostgreSQL. `runtime_parameters` are session settings, such as `{"statement_timeout": "30s"}`."""

    ui_color = "#ededed"

    def __init__(
        self,
        *,
        postgres_conn_id: str = "postgres_default",
        runtime_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"conn_id": postgres_conn_id, **kwargs})
        self.postgres_conn_id = self.conn_id
        self.runtime_parameters = runtime_parameters
        if runtime_parameters:
            # libpq splits its options at spaces, unless a backslash comes first.
            settings = (re.sub(r"[\s\\]", r"\\\g<0>", f"{name}={value}") for name, value in runtime_parameters.items())
            options = [self.hook_params.get("options", ""), *(f"-c {setting}" for setting in settings)]
            self.hook_params = {**self.hook_params, "options": " ".join(options).strip()}


class MySqlOperator(SQLExecuteQueryOperator):
    ui_color = "#ededed"

    def __init__(self, *, mysql_conn_id: str = "mysql_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": mysql_conn_id, **kwargs})
        self.mysql_conn_id = self.conn_id


class SqliteOperator(SQLExecuteQueryOperator):
    ui_color = "#b0f07c"

    def __init__(self, *, sqlite_conn_id: str = "sqlite_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": sqlite_conn_id, **kwargs})
        self.sqlite_conn_id = self.conn_id


class SnowflakeOperator(SQLExecuteQueryOperator):
    def __init__(
        self,
        *,
        snowflake_conn_id: str = "snowflake_default",
        warehouse: str | None = None,
        database: str | None = None,
        role: str | None = None,
        schema: str | None = None,
        authenticator: str | None = None,
        session_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"conn_id": snowflake_conn_id, **kwargs})
        self.snowflake_conn_id = self.conn_id
        given = {"warehouse": warehouse, "database": database, "role": role, "schema": schema}
        session = {**given, "authenticator": authenticator, "session_parameters": session_parameters}
        self.hook_params = {name: value for name, value in session.items() if value} | dict(self.hook_params)


class MsSqlOperator(SQLExecuteQueryOperator):
    def __init__(self, *, mssql_conn_id: str = "mssql_default", database: str | None = None, **kwargs: Any) -> None:
        super().__init__(**{"conn_id": mssql_conn_id, **kwargs})
        self.hook_params = ({"schema": database} if database else {}) | dict(self.hook_params)


class JdbcOperator(SQLExecuteQueryOperator):
    def __init__(self, *, jdbc_conn_id: str = "jdbc_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": jdbc_conn_id, **kwargs})


class OracleOperator(SQLExecuteQueryOperator):
    def __init__(self, *, oracle_conn_id: str = "oracle_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": oracle_conn_id, **kwargs})


class RedshiftSQLOperator(SQLExecuteQueryOperator):
    def __init__(self, *, redshift_conn_id: str = "redshift_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": redshift_conn_id, **kwargs})


class TrinoOperator(SQLExecuteQueryOperator):
    def __init__(self, *, trino_conn_id: str = "trino_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": trino_conn_id, **kwargs})


class VerticaOperator(SQLExecuteQueryOperator):
    def __init__(self, *, vertica_conn_id: str = "vertica_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": vertica_conn_id, **kwargs})
