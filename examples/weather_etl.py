"""Fetch, clean and load a day of weather readings, catching up on five days. Written for Airflow 2."""

import contextlib
import sqlite3
from datetime import datetime, timedelta

from airflow import DAG
from airflow.operators.python import PythonOperator
from lib import station, workspace


def fetch(ds):
    return station.readings(ds)


def clean(ti):
    readings = ti.xcom_pull(task_ids="fetch")
    sound = [row for row in readings if row["celsius"] is not None and -90 < row["celsius"] < 60]
    print(f"Kept {len(sound)} of {len(readings)} readings")
    return sound


def load(ti, ds, templates_dict):
    rows = [(ds, row["hour"], row["celsius"]) for row in ti.xcom_pull(task_ids="clean")]
    with contextlib.closing(sqlite3.connect(workspace.path("weather.db"))) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS weather (day, hour, celsius, PRIMARY KEY (day, hour))")
        # Replace existing rows, so that running the same day twice is harmless.
        db.executemany("REPLACE INTO weather VALUES (?, ?, ?)", rows)
        count, low, high = db.execute(templates_dict["summary"]).fetchone()
    print(f"{ds}: {count} readings, from {low} to {high} °C")


with DAG(
    "weather_etl",
    description="Hourly readings into SQLite",
    start_date=datetime(2024, 3, 1),
    end_date=datetime(2024, 3, 5),
    schedule_interval="@daily",
    default_args={"retries": 2, "retry_delay": timedelta(seconds=30)},
    tags=["example"],
    doc_md=__doc__,
):
    (
        PythonOperator(task_id="fetch", python_callable=fetch)
        >> PythonOperator(task_id="clean", python_callable=clean)
        >> PythonOperator(
            task_id="load",
            python_callable=load,
            templates_dict={"summary": "sql/daily_summary.sql"},
            templates_exts=[".sql"],
        )
    )
