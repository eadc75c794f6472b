"""What ti, dag_run, task and dag say about themselves inside a task."""

# trigger: a2_context_attributes --run-id by_hand --exec-date 2024-02-02T03:04:05+00:00 --conf '{"a": 1}'
from datetime import datetime

import probe
from airflow import DAG
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


NAMES = {
    "ti": "dag_id task_id run_id map_index try_number max_tries state end_date",
    "task_instance": "execution_date operator pool queue priority_weight pool_slots",
    "dag_run": "dag_id run_id run_type state conf logical_date end_date external_trigger execution_date",
    "task": "task_id task_type owner retries pool priority_weight trigger_rule upstream_task_ids downstream_task_ids",
    "dag": "dag_id description catchup max_active_runs task_ids owner start_date",
}


def report(**context):
    for key, names in NAMES.items():
        probe.record(key, {name: getattr(context[key], name, "absent") for name in names.split()})
    ti, run = context["ti"], context["dag_run"]
    probe.record("started", [run.start_date <= ti.start_date, ti.start_date.utcoffset(), "by_hand" in ti.log_url])
    probe.record("comparisons", [run.run_type == "manual", run.state == "running", ti.state == "running"])
    probe.record("formatted", [f"{ti.state}", f"{run.state}", f"{context['task'].trigger_rule}"])
    probe.record("pendulum", seen(lambda: run.logical_date.add(days=1)))


with DAG(
    "a2_context_attributes",
    start_date=datetime(2024, 1, 1),
    schedule=None,
    description="Looks around",
    default_args={"owner": "data"},
):
    (
        EmptyOperator(task_id="first")
        >> PythonOperator(task_id="report", python_callable=report, retries=2, priority_weight=5)
        >> EmptyOperator(task_id="last")
    )
