"""The events of WorkflowTrigger and DagStateTrigger, for an operator of one's own that defers to them."""

# trigger: a3_cross_dag_triggers_watched --run-id watched --logical-date 2024-02-01T00:00:00+00:00
# trigger: a3_cross_dag_triggers --run-id watcher --logical-date 2024-02-01T00:00:00+00:00
from datetime import UTC, datetime, timedelta

import probe
from airflow.sdk import DAG
from airflow.exceptions import AirflowSkipException
from airflow.sdk import BaseOperator
from airflow.sdk import task
from airflow.providers.standard.triggers.external_task import DagStateTrigger, WorkflowTrigger
from airflow.sdk import TaskGroup

WATCHED = "a3_cross_dag_triggers_watched"
DATE = datetime(2024, 2, 1, tzinfo=UTC)


class Defers(BaseOperator):
    def __init__(self, trigger, seconds=600, **kwargs):
        super().__init__(**kwargs)
        self.trigger, self.seconds = trigger, seconds

    def execute(self, context):
        self.defer(trigger=self.trigger(), method_name="done", timeout=timedelta(seconds=self.seconds))

    def done(self, context, event=None):
        if not isinstance(event, dict):
            event = [type(event).__name__, event[0].rpartition(".")[2], event[1]]
        probe.record(self.task_id, event)


def workflow(**given):
    return lambda: WorkflowTrigger(WATCHED, logical_dates=[DATE], **given)


with DAG(WATCHED, start_date=datetime(2024, 1, 1), schedule=None):

    @task
    def skips():
        raise AirflowSkipException

    with TaskGroup("group"):
        task(lambda: None, task_id="good")()
    task(lambda: 1 / 0, task_id="bad")()
    skips()

with DAG("a3_cross_dag_triggers", start_date=datetime(2024, 1, 1), schedule=None):
    ENDS = {"allowed_states": ["success"], "failed_states": ["failed"], "skipped_states": ["skipped"]}
    Defers(task_id="task", trigger=workflow(external_task_ids=["group.good"], **ENDS))
    Defers(task_id="group", trigger=workflow(external_task_group_id="group", **ENDS))
    Defers(task_id="failed", trigger=workflow(external_task_ids=["bad"], **ENDS))
    Defers(task_id="soft", trigger=workflow(external_task_ids=["bad"], soft_fail=True, **ENDS))
    Defers(
        task_id="skipped",
        trigger=workflow(external_task_ids=["skips"], allowed_states=["success"], skipped_states=["skipped"]),
    )
    Defers(task_id="run", trigger=workflow(allowed_states=["failed"]))
    Defers(task_id="never", trigger=workflow(allowed_states=["success"]), seconds=5)
    Defers(task_id="state_by_id", trigger=lambda: DagStateTrigger(WATCHED, states=["failed"], run_ids=["watched"]))
    Defers(task_id="by_id", trigger=lambda: WorkflowTrigger(WATCHED, run_ids=["watched"], allowed_states=["failed"]))
