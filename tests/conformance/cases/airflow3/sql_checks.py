"""The SQL check operators passing and failing, which failures are retried, and BranchSQLOperator."""

# env: AIRFLOW_CONN_A3_SQL_CHECKS={"conn_type": "sqlite", "host": "<scratch>/shop.db"}
from datetime import datetime, timedelta

import probe
from airflow.providers.common.sql.operators.sql import (
    BranchSQLOperator,
    SQLCheckOperator,
    SQLColumnCheckOperator,
    SQLExecuteQueryOperator,
    SQLTableCheckOperator,
    SQLThresholdCheckOperator,
    SQLValueCheckOperator,
)
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

FILL = ["create table sale (id int, n int)", "insert into sale values (1, 4), (2, 6), (3, null)"]


def on_failure(context):
    probe.record(context["ti"].task_id, context["ti"].try_number)


RETRY = {"retries": 1, "retry_delay": timedelta(seconds=5), "on_failure_callback": on_failure}


def fork(name, sql):
    branch = BranchSQLOperator(
        task_id=name, sql=sql, follow_task_ids_if_true=[f"{name}_yes"], follow_task_ids_if_false=[f"{name}_no"]
    )
    branch >> [EmptyOperator(task_id=f"{name}_{side}") for side in ("yes", "no")]
    return branch


with DAG(
    "a3_sql_checks",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args={"conn_id": "a3_sql_checks", "table": "sale"},
):
    SQLExecuteQueryOperator(task_id="fill", sql=FILL) >> [
        SQLCheckOperator(task_id="first_row_only", sql="select 1, 'x' union all select 0, ''"),
        SQLCheckOperator(task_id="zero_cell", sql="select 1, 0", **RETRY),
        SQLCheckOperator(task_id="no_rows", sql="select 1 where 0", retry_on_failure=False, **RETRY),
        SQLValueCheckOperator(task_id="in_tolerance", sql="select sum(n) from sale", pass_value=11, tolerance=0.1),
        SQLValueCheckOperator(task_id="wrong_value", sql="select sum(n) from sale", pass_value="11"),
        SQLThresholdCheckOperator(
            task_id="threshold", sql="select 6", min_threshold=1, max_threshold="select max(n) from sale"
        ),
        SQLColumnCheckOperator(
            task_id="columns", column_mapping={"id": {"unique_check": {"equal_to": 0}, "max": {"less_than": 4}}}
        ),
        SQLColumnCheckOperator(task_id="column_nulls", column_mapping={"n": {"null_check": {"equal_to": 0}}}),
        SQLTableCheckOperator(
            task_id="table", checks={"rows": {"check_statement": "count(*) = 2"}}, partition_clause="id < 3"
        ),
        SQLTableCheckOperator(task_id="table_each_row", checks={"big": {"check_statement": "n > 4"}}),
        fork("count", "select count(*) from sale"),
        fork("text", "select 'off'"),
        fork("nonsense", "select 'maybe'"),
    ]
