"""What a task can find out about the other tasks of its run and about earlier runs."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task


def step(name, code=0, **kwargs):
    return BashOperator(task_id=name, bash_command=f"exit {code}", **kwargs)


with DAG(
    "a3_run_queries",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
    max_active_runs=1,
):

    @task(trigger_rule="all_done")
    def look(ds=None, dag_run=None, ti=None):
        previous, previous_ti = ti.get_previous_dagrun(), ti.get_previous_ti()
        found = {
            "states": ti.get_task_states(dag_id=ti.dag_id, run_ids=[dag_run.run_id]),
            "runs": [ti.get_dr_count(dag_id=ti.dag_id), ti.get_dr_count(dag_id=ti.dag_id, states=["success"])],
            "failed": ti.get_ti_count(dag_id=ti.dag_id, task_ids=["work"], states=["failed"]),
            "run state": ti.get_dagrun_state(ti.dag_id, dag_run.run_id),
            "previous": [previous and previous.run_id, previous_ti and previous_ti.state],
        }
        probe.record(ds, found)

    step("work", "{{ 1 if ds == '2024-01-02' else 0 }}") >> look() >> EmptyOperator(task_id="end")
