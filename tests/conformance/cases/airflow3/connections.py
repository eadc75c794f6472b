"""Connections from URIs and JSON, at import and in tasks, and what get_uri makes of them."""

# env: AIRFLOW_CONN_A3_CONN_URI=postgresql://us%20er:p%2Fw%3A@db.invalid:5432/my%20db?sslmode=require&empty=&n=1
# env: AIRFLOW_CONN_A3_CONN_BARE=google-cloud-platform://
# env: AIRFLOW_CONN_A3_CONN_SCHEME=http://https://api.invalid:8443/v1
# env: AIRFLOW_CONN_A3_CONN_PATH=sqlite://%2Fdata%2Fshop.db
# env: AIRFLOW_CONN_A3_CONN_NESTED=generic://h.invalid?__extra__=%7B%22a%22%3A+%7B%22b%22%3A+1%7D%7D
# env: AIRFLOW_CONN_A3_CONN_JSON={"conn_type": "my_db", "host": "h.invalid", "port": "12", "extra": {"n": 1}}
# env: AIRFLOW_CONN_A3_CONN_TEXT={"conn_type": "http", "host": "https://h.invalid", "extra": "{\"k\": \"v w\"}"}
from datetime import datetime

import probe
from airflow.sdk import DAG, BaseHook, Connection, task
from airflow.sdk.exceptions import AirflowNotFoundException

FIELDS = ("conn_id", "conn_type", "host", "port", "login", "password", "schema", "extra_dejson")
probe.parsed("at import", BaseHook.get_connection("a3_conn_uri").host)

with DAG("a3_connections", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def read(rendered):
        for name in ("uri", "bare", "scheme", "path", "nested", "json", "text"):
            found = BaseHook.get_connection(f"a3_conn_{name}")
            probe.record(name, {field: getattr(found, field) for field in FIELDS} | {"uri": found.get_uri()})
        built = Connection(
            conn_id="built", conn_type="mysql", host="h", login="a@b", password="p w", schema="s", port=1
        )
        probe.record("built", built.get_uri())
        try:
            BaseHook.get_connection("a3_conn_nope")
        except AirflowNotFoundException:
            probe.record("missing", "AirflowNotFoundException")
        probe.record("rendered", rendered)

    read(["{{ conn.a3_conn_json.extra_dejson.n }}", "{{ conn.get('a3_conn_nope', {'host': 'other'}).host }}"])
