"""What a task can find out about the other tasks of its run and about earlier runs."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.models import DagRun
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator


def step(name, code=0, **kwargs):
    return BashOperator(task_id=name, bash_command=f"exit {code}", **kwargs)


with DAG(
    "a2_run_queries",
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
            "states": {t.task_id: t.state for t in dag_run.get_task_instances()},
            "failed": [t.task_id for t in dag_run.get_task_instances(state=["failed"])],
            "one": [dag_run.get_task_instance("work").state, dag_run.get_task_instance("nope"), ti.current_state()],
            "runs": [[run.run_id, run.state] for run in DagRun.find(dag_id=ti.dag_id)],
            "successes": [run.execution_date for run in DagRun.find(dag_id=ti.dag_id, state="success")],
            "previous": [previous and previous.run_id, previous_ti and previous_ti.state],
            "last": ti.task.dag.get_last_dagrun().run_id,
        }
        probe.record(ds, found)

    step("work", "{{ 1 if ds == '2024-01-02' else 0 }}") >> look() >> EmptyOperator(task_id="end")
