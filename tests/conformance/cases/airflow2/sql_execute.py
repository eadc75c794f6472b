"""What SQLExecuteQueryOperator returns with parameters, several statements, return_last, a handler and a .sql file."""

# env: AIRFLOW_CONN_A2_SQL_EXECUTE={"conn_type": "sqlite", "host": "<scratch>/shop.db"}
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator

QUERIES = {
    "create": {"sql": "a2_sql_execute.sql", "split_statements": True, "params": {"n": 4}},
    "positional": {"sql": "select n from sale where day = ?", "parameters": ["{{ ds }}"]},
    "named": {"sql": "select :a + 1, :b", "parameters": {"a": 1, "b": None}},
    "no_rows": {"sql": "select n from sale where n < 0"},
    "list": {"sql": ["select 1", "select 2"]},
    "split": {"sql": "select 1; select ';';", "split_statements": True},
    "split_all": {"sql": "select 1; select 2", "split_statements": True, "return_last": False},
    "handler": {"sql": "select n from sale order by n", "handler": lambda cursor: cursor.fetchone()[0]},
    "not_split": {"sql": "select 1; select 2"},
}

with DAG(
    "a2_sql_execute", start_date=datetime(2024, 1, 1), schedule="@once", default_args={"conn_id": "a2_sql_execute"}
):

    @task(trigger_rule="all_done")
    def report(ti=None):
        for name in QUERIES:
            probe.record(name, ti.xcom_pull(task_ids=name))

    create, *queries = (SQLExecuteQueryOperator(task_id=name, **arguments) for name, arguments in QUERIES.items())
    create >> queries >> report()
