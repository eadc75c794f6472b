"""A timetable and a macro registered by a plugin, for scheduled runs and for a manual one."""

# trigger: a2_plugin_timetable --run-id by_hand --exec-date 2024-01-04T12:00:00+00:00
from datetime import datetime

import probe
from a2_shift_plugin import EveryFewDays
from airflow import DAG
from airflow.decorators import task

with DAG(
    "a2_plugin_timetable",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 6),
    schedule=EveryFewDays(3),
    catchup=True,
):

    @task
    def show(rendered, ds=None, data_interval_start=None, data_interval_end=None):
        probe.record(
            ds if data_interval_start.day != 20 else "manual", [rendered, data_interval_start, data_interval_end]
        )

    show("{{ macros.a2_shifts.shout('quiet') }}")
