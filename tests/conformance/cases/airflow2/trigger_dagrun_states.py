"""allowed_states and failed_states, deferred waiting, conf that breaks a Param, and a mapped trigger."""

from datetime import UTC, datetime

from airflow import DAG
from airflow.models.param import Param
from airflow.operators.bash import BashOperator
from airflow.operators.trigger_dagrun import TriggerDagRunOperator


def trigger(name, day, code, **kwargs):
    return TriggerDagRunOperator(
        task_id=name,
        trigger_dag_id="a2_states_child",
        trigger_run_id=name,
        logical_date=datetime(2024, 2, day, tzinfo=UTC),
        conf={"code": code},
        wait_for_completion=True,
        poke_interval=2,
        **kwargs,
    )


with DAG("a2_states_child", start_date=datetime(2024, 1, 1), schedule=None, params={"code": Param(0, type="integer")}):
    BashOperator(task_id="work", bash_command="exit {{ params.code }}")

with DAG("a2_states_parent", start_date=datetime(2024, 1, 1), schedule="@once"):
    trigger("failure_allowed", 1, 1, allowed_states=["failed"], failed_states=["success"])
    trigger("deferred_good", 2, 0, deferrable=True)
    trigger("deferred_bad", 3, 1, deferrable=True)
    trigger("bad_conf", 4, "text")
    TriggerDagRunOperator.partial(task_id="mapped", trigger_dag_id="a2_states_child", conf={"code": 1}).expand_kwargs(
        [{"trigger_run_id": f"mapped_{day}", "logical_date": f"2024-02-0{day}"} for day in (5, 6)]
    )
