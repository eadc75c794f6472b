"""Each way in which a task waits, or fails for want of something."""

import time
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.sdk import DAG, task

DAILY = {"schedule": "@daily", "start_date": datetime(2024, 1, 1, tzinfo=UTC)}

with DAG("warehouse_vacuum", **DAILY, tags=["upkeep"], default_args={"owner": "platform"}):
    vacuum = BashOperator(task_id="vacuum", bash_command="echo vacuum {{ ds }}", pool="warehose")
    vacuum >> BashOperator(task_id="analyze", bash_command="echo analyze {{ ds_nodash }}")

with DAG("partner_feed", **DAILY, tags=["import"], default_args={"owner": "supply"}):
    arrived = FileSensor(
        task_id="wait_for_file",
        filepath="/srv/inbox/{{ ds }}.csv",
        mode="reschedule",
        poke_interval=600,
        timeout=6 * 3600,
    )
    arrived >> BashOperator(task_id="load", bash_command="true")

with DAG("marketing_attribution", **DAILY, default_args={"owner": "growth"}):
    sales = ExternalTaskSensor(task_id="wait_for_sales", external_dag_id="daily_sales", external_task_id="publish")
    sales >> BashOperator(task_id="attribute", bash_command="true")

with DAG("price_update", **DAILY, tags=["sales"], default_args={"owner": "pricing"}):
    approve = ApprovalOperator(
        task_id="approve", subject="Publish 1,204 new prices?", body="The largest rise is **12%**."
    )
    approve >> BashOperator(task_id="publish", bash_command="true")

with DAG("slack_digest", **DAILY, default_args={"owner": "platform"}):
    BashOperator(task_id="post", bash_command="echo {{ conn.slack_alerts.host }}")

with DAG(
    "image_embeddings",
    schedule=timedelta(hours=6),
    start_date=DAILY["start_date"],
    tags=["ml"],
    default_args={"owner": "ml"},
):

    @task
    def embed():
        for batch in range(1, 3600):
            print(f"Batch {batch}: 512 images")
            time.sleep(1)

    embed()
