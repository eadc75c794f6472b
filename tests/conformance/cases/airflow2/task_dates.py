"""A task exists only in runs between its own start_date and end_date, which the DAG's dates narrow."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.operators.empty import EmptyOperator

with DAG(
    "a2_task_dates", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 3), schedule="@daily", catchup=True
) as graph:
    late = EmptyOperator(task_id="late", start_date=datetime(2024, 1, 2))
    ends = EmptyOperator(task_id="ends", end_date=datetime(2024, 1, 2))
    EmptyOperator(task_id="wider", start_date=datetime(2023, 12, 30), end_date=datetime(2024, 1, 9))
    EmptyOperator(task_id="late_with_past", start_date=datetime(2024, 1, 2), depends_on_past=True)

probe.parsed("dates", {t.task_id: [t.start_date, t.end_date] for t in graph.tasks})
