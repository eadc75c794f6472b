"""`depends_on_past` and `wait_for_downstream`."""

from collections.abc import Mapping
from dataclasses import dataclass

from windward.engine.run import ActiveRun
from windward.engine.state import ActiveInstance
from windward.model.reasons import ReasonCode
from windward.model.records import Run
from windward.model.states import SUCCESS_STATES, SUSPENDED_STATES, TaskState
from windward.model.waits import ExternalTaskWait, IntervalWait


@dataclass(frozen=True)
class Past:
    """What the store knows about the run before a task's own."""

    run: Run
    states: Mapping[str, list[TaskState]]
    #: Whether any earlier run has had this task.
    ran_before: bool


def watched_by(task: ActiveInstance) -> list[str]:
    """The tasks of the previous run that this one may have to wait for."""
    task_id = task.spec.task_id
    return [task_id, *(task.run.graph.children[task_id] if task.spec.wait_for_downstream else ())]


def obstacle(task: ActiveInstance, past: Past) -> str | None:
    """The task of the previous run that holds this one back, if any."""
    spec = task.spec
    if spec.start and past.run.logical_date and past.run.logical_date < spec.start:
        return None
    if spec.task_id not in past.states:
        return None if spec.ignore_first_depends_on_past and not past.ran_before else spec.task_id
    return next((each for each in watched_by(task) if not SUCCESS_STATES.issuperset(past.states.get(each, ()))), None)


def only_waits_for_other_runs(run: ActiveRun) -> bool:
    """Return whether the run can do nothing until another run of its DAG goes on."""
    is_waiting = False
    for task in run.unfinished:
        if _waits_for_own_dag(task):
            is_waiting = True
        elif task.state is not TaskState.NONE:
            return False
    return is_waiting


def _waits_for_own_dag(task: ActiveInstance) -> bool:
    if task.state in SUSPENDED_STATES and task.wait:
        awaited = task.wait.awaited
        return isinstance(awaited, ExternalTaskWait | IntervalWait) and awaited.dag_id == task.run.record.dag_id
    return task.record.reason is not None and task.record.reason.code is ReasonCode.PREVIOUS_RUN
