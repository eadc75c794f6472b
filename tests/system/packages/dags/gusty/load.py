"""Builds an Airflow DAG from the task files in `shop`."""

from pathlib import Path

from gusty import create_dag

dag = create_dag(str(Path(__file__).with_name("shop")), latest_only=False, task_group_defaults={"tooltip": "A folder"})
