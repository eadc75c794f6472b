"""DAGs whose lineage is compared with the events in `openlineage.json`, which Airflow 3.4.1 sent for this file."""

import os
from datetime import datetime

from airflow.providers.common.compat.lineage.entities import Table
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, Label, ObjectStoragePath, TaskGroup, Variable, task

FOLDER = os.environ["LINEAGE_FOLDER"]
ONCE = {"schedule": "@once", "start_date": datetime(2024, 1, 1), "is_paused_upon_creation": False}
report = Asset(f"file://{FOLDER}/report.csv")

with DAG("shop", description="Orders", tags=["sales"], default_args={"owner": "data"}, **ONCE):
    with TaskGroup("sql"):
        create = SQLExecuteQueryOperator(task_id="create", conn_id="shop", sql="CREATE TABLE orders (id int)")
        copy = SQLExecuteQueryOperator(task_id="copy", conn_id="shop", sql="CREATE TABLE paid AS SELECT id FROM orders")
        create >> copy

    @task
    def write_file():
        (ObjectStoragePath(f"file://{FOLDER}") / "raw.txt").write_text("1")

    @task
    def count(number):
        return number

    publish = BashOperator(
        task_id="publish",
        bash_command="echo {{ macros.OpenLineageProviderPlugin.lineage_job_name(task_instance) }} "
        "{{ var.value.token }}",
        inlets=[Table(cluster="main", database="shop", name="paid")],
        outlets=[report],
    )
    copy >> Label("then") >> write_file() >> EmptyOperator(task_id="wait") >> count.expand(number=[1, 2]) >> publish

with DAG("broken", **ONCE):

    @task
    def leak():
        raise ValueError(f"rejected {Variable.get('token')}")

    leak()

with DAG("reader", schedule=[report], is_paused_upon_creation=False):
    BashOperator(task_id="read", bash_command="true", inlets=[report])
