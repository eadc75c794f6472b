"""Manual runs dated before start_date, inside the range, after end_date, and twice on one date."""

# trigger: a2_manual_dates --run-id early --exec-date 2023-06-01T00:00:00+00:00
# trigger: a2_manual_dates --run-id inside --exec-date 2024-02-01T08:30:00+09:00
# trigger: a2_manual_dates --run-id same_date --exec-date 2024-01-31T23:30:00+00:00
# trigger: a2_manual_dates --run-id late --exec-date 2024-06-01T00:00:00+00:00
# trigger: a2_manual_dates --run-id broken_conf --exec-date 2024-02-05T00:00:00+00:00 --conf '{broken'
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task

with DAG("a2_manual_dates", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 3, 1), schedule=None):

    @task
    def show(run_id=None, ds=None, ts=None):
        probe.record(run_id, [ds, ts])

    show()
