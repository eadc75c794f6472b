"""The documented context keys of a scheduled run, with their values and kinds."""

import os
from datetime import datetime

import pendulum
import probe
from airflow import DAG
from airflow.decorators import task

PLAIN = [
    "ds",
    "ds_nodash",
    "ts",
    "ts_nodash",
    "ts_nodash_with_tz",
    "run_id",
    "task_instance_key_str",
    "inlets",
    "outlets",
    "params",
    "templates_dict",
    "map_index_template",
    "test_mode",
    "expanded_ti_count",
    "task_reschedule_count",
    "prev_data_interval_start_success",
    "prev_data_interval_end_success",
    "prev_start_date_success",
    "prev_end_date_success",
]
OBJECTS = [
    "dag",
    "dag_run",
    "task",
    "ti",
    "task_instance",
    "macros",
    "var",
    "conn",
    "conf",
    "inlet_events",
    "outlet_events",
    "triggering_dataset_events",
    "exception",
    "reason",
    "try_number",
]

with DAG(
    "a2_context_values", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 1), schedule="@daily", catchup=True
):

    @task
    def report(**context):
        for key in PLAIN:
            value = context.get(key, "absent")
            probe.record(key, value or str(value))
        probe.record("present", [key for key in OBJECTS if key in context])
        for key in ("logical_date", "data_interval_start", "data_interval_end"):
            value = context[key]
            probe.record(key, [value, str(value), isinstance(value, pendulum.DateTime)])
        probe.record("same objects", [context["ti"] is context["task_instance"], context["task"].dag is context["dag"]])
        probe.record("triggering events", len(context["triggering_dataset_events"]))
        probe.record("environment", {k: v for k, v in os.environ.items() if k.startswith("AIRFLOW_CTX_")})

    report()
