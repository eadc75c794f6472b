"""Triggering a run id that exists fails, skips with skip_when_already_exists, or runs it again with reset_dag_run."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, task


def trigger(name, **kwargs):
    return TriggerDagRunOperator(
        task_id=name,
        trigger_dag_id="a3_existing_child",
        trigger_run_id="for_{{ ds_nodash }}",
        logical_date="{{ ds }}",
        conf={"from": name},
        wait_for_completion=True,
        poke_interval=2,
        trigger_rule="all_done",
        **kwargs,
    )


with DAG("a3_existing_child", start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def work(dag_run=None, ti=None):
        probe.record("child", [dag_run.run_id, dag_run.conf, ti.try_number])

    work()

with DAG("a3_existing_parent", start_date=datetime(2024, 1, 1), schedule="@once"):
    (
        trigger("first")
        >> trigger("again")
        >> trigger("skip", skip_when_already_exists=True)
        >> trigger("reset", reset_dag_run=True)
    )
