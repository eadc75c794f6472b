"""A DAG on both a timetable and an event gets its timed runs and one more for the event."""

from datetime import datetime

import pendulum
import probe
from airflow import DAG
from airflow.datasets import Dataset
from airflow.decorators import task
from airflow.timetables.datasets import DatasetOrTimeSchedule
from airflow.timetables.events import EventsTimetable

SOURCE = Dataset("s3://a2-or-time/source")
SCHEDULE = DatasetOrTimeSchedule(timetable=EventsTimetable([pendulum.datetime(2024, 1, 2, 6)]), datasets=[SOURCE])

with DAG("a2_or_time_consumer", start_date=datetime(2024, 1, 1), schedule=SCHEDULE, catchup=True):

    @task
    def work(triggering_dataset_events=None):
        probe.record("events", len(triggering_dataset_events))
        probe.count("ran")

    work()

with DAG("a2_or_time_producer", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[SOURCE])
    def emit():
        probe.wait_for("ran")

    emit()
