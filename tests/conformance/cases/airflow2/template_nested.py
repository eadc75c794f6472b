"""Rendering reaches into containers and objects with template_fields, but not keys, literal() or its own output."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.operators.python import PythonOperator
from airflow.utils.template import literal


class Location:
    template_fields = ("path", "inner")

    def __init__(self, path, inner=None):
        self.path, self.inner, self.raw = path, inner, path


def report(location, **kwargs):
    probe.record("object", [location.path, location.raw, location.inner.path])
    for name in ("containers", "kept", "raw", "from_param", "newline", "values"):
        probe.record(name, kwargs[name])


with DAG("a2_template_nested", start_date=datetime(2024, 1, 1), schedule="@once", params={"pattern": "{{ ds }}"}):
    PythonOperator(
        task_id="report",
        python_callable=report,
        op_kwargs={
            "location": Location("/{{ ds }}", Location("/{{ ds_nodash }}")),
            "containers": [("{{ ds }}", 1), {"{{ ds }}"}, {"{{ ds }}": "{{ ds }}"}, None],
            "kept": [literal("{{ ds }}"), literal({"a": "{{ ds }}"})],
            "raw": "{% raw %}{{ ds }}{% endraw %}{# gone #}",
            "from_param": "{{ params.pattern }}",
            "newline": "{{ ds }}\n",
            "values": "{% set xs = [] %}{% do xs.append(1) %}{{ xs }} {{ none }} {{ '<&>' }} {{ [true] | tojson }}",
        },
    )
