"""Template files come from the DAG's folder, then template_searchpath; templates_exts picks the values to load."""

from datetime import datetime
from pathlib import Path

import probe
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, BaseOperator, literal


def report(templates_dict, ti):
    probe.record(ti.task_id, templates_dict)


class Query(BaseOperator):
    template_fields = ("sql",)
    template_ext = (".sql",)

    def __init__(self, *, sql, **kwargs):
        super().__init__(**kwargs)
        self.sql = sql

    def execute(self, context):
        probe.record(self.task_id, self.sql)


FILES = {"file": "a3_report.sql", "inline": "{{ ds }}", "number": 3}

with DAG(
    "a3_template_files",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    template_searchpath=str(Path(__file__).parents[2] / "a3_sql"),
    params={"table": "sale"},
):
    PythonOperator(task_id="loaded", python_callable=report, templates_dict=dict(FILES), templates_exts=[".sql"])
    PythonOperator(task_id="not_loaded", python_callable=report, templates_dict=dict(FILES))
    Query(task_id="list", sql=["a3_both.sql", "select '{{ ds }}'", "a3_report.sql ", "{% include 'a3_both.sql' %};"])
    Query(task_id="templated_name", sql="a3_{{ 'both' }}.sql")
    Query(task_id="literal_name", sql=literal("a3_both.sql"))
