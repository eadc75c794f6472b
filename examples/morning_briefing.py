"""Wait for a file, another DAG and a point in time, without occupying a slot. Written for Airflow 3."""

from datetime import datetime, timedelta

from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG, task
from lib import workspace

with DAG("morning_briefing", start_date=datetime(2024, 3, 5), schedule="@once", tags=["example"], doc_md=__doc__):
    weather = ExternalTaskSensor(task_id="weather_loaded", external_dag_id="weather_etl", external_task_id="load")
    orders = FileSensor(task_id="orders_exported", filepath=str(workspace.path("orders.csv")), poke_interval=1)
    settled = WaitSensor(task_id="settle", time_to_wait=timedelta(seconds=2))

    @task
    def brief(ds=None):
        print(f"Everything for {ds} is in.")

    [weather, orders] >> settled >> brief()
