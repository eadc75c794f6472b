"""jinja_environment_kwargs, template_undefined and the corners of native rendering."""

from datetime import datetime

import jinja2
import probe
from airflow import DAG
from airflow.decorators import task


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


with DAG(
    "a2_jinja_kwargs",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    jinja_environment_kwargs={
        "keep_trailing_newline": True,
        "trim_blocks": True,
        "variable_start_string": "[[",
        "variable_end_string": "]]",
    },
):
    show.override(task_id="kwargs")(["[[ ds ]] {{ ds }}\n", "{% if true %}\nyes\n{% endif %}\n"])

with DAG("a2_jinja_lenient", start_date=datetime(2024, 1, 1), schedule="@once", template_undefined=jinja2.Undefined):
    show.override(task_id="lenient")("<{{ nope }}|{{ params.nope }}>")
    show.override(task_id="lenient_attribute")("{{ nope.deeper }}")

with DAG("a2_jinja_native", start_date=datetime(2024, 1, 1), schedule="@once", render_template_as_native_obj=True):
    show.override(task_id="native")(
        [
            "12",
            "007",
            "{{ ds_nodash }}",
            "{{ ds }}",
            "{{ '1.50' }}",
            "[{{ 1 }}, 2]",
            "{{ none }}",
            "true",
            "True",
            "",
            "{{ logical_date }}",
            "{{ nope | default(4) }}",
        ]
    )
