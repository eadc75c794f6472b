"""SqliteHook's run, get_records, get_first and insert_rows, and what a failing batch leaves behind."""

# env: AIRFLOW_CONN_A2_SQL_HOOK={"conn_type": "sqlite", "host": "<scratch>/shop.db"}
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.hooks.base import BaseHook
from airflow.providers.sqlite.hooks.sqlite import SqliteHook


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


with DAG("a2_sql_hook", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def use():
        hook = SqliteHook(sqlite_conn_id="a2_sql_hook")
        probe.record("run", hook.run("create table sale (id int primary key, note text, n)"))
        hook.insert_rows("sale", [(1, "a", 1.5), (2, None, 2), (3, datetime(2024, 1, 2, 3), True)])
        hook.insert_rows("sale", [("b", 1)], target_fields=["note", "id"], replace=True)
        probe.record("records", hook.get_records("select id, note, n, typeof(n) from sale order by id"))
        probe.record("first", hook.get_first("select id from sale where id > ? order by id", parameters=(1,)))
        probe.record("first of none", hook.get_first("select 1 where 0"))
        probe.record("handler", hook.run(["select 1", "select 2"], handler=lambda cursor: cursor.fetchall()))
        probe.record("failed batch", seen(lambda: hook.run(["delete from sale", "select nope"])))
        probe.record("rows after it", hook.get_first("select count(*) from sale"))
        probe.record("no statements", seen(lambda: hook.run([])))
        probe.record("by connection type", isinstance(BaseHook.get_hook("a2_sql_hook"), SqliteHook))

    use()
