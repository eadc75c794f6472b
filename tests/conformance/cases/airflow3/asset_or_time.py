"""A DAG on both a timetable and an event gets its timed runs and one more for the event."""

from datetime import datetime

import probe
from airflow.sdk import DAG, Asset, AssetOrTimeSchedule, CronTriggerTimetable, task

SOURCE = Asset("s3://a3-or-time/source")
SCHEDULE = AssetOrTimeSchedule(timetable=CronTriggerTimetable("0 6 2 1 *", timezone="UTC"), assets=[SOURCE])

with DAG(
    "a3_or_time_consumer",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 2, 1),
    schedule=SCHEDULE,
    catchup=True,
):

    @task
    def work(triggering_asset_events=None):
        probe.record("events", len(triggering_asset_events))
        probe.count("ran")

    work()

with DAG("a3_or_time_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[SOURCE])
    def emit():
        probe.wait_for("ran")

    emit()
