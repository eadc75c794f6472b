"""Launches callbacks. Each stays stored, across crashes, until a process reports that it has run."""

from windward.engine import deadlines
from windward.model.reasons import Failure
from windward.model.records import Callback, TaskKey
from windward.model.states import TaskState
from windward.protocol.jobs import RunCallback, TaskInfo
from windward.protocol.reports import CallbacksDone
from windward.queries.task_api import run_info
from windward.scheduler import launches
from windward.scheduler.messages import CallbackFailed
from windward.scheduler.step import Step
from windward.store import runs

#: Callbacks that need a process of their own use no task slot, so they have this limit instead.
MAX_PROCESSES = 8


def register(step: Step, callback: Callback) -> None:
    """Track a stored callback: as running if it has a launch, and otherwise as waiting for one."""
    if callback.launch:
        step.state.callbacks.running[callback.launch] = callback
    else:
        step.state.callbacks.pending[runs.by_id(step.tx, callback.run).dag_id].append(callback)


def launch_pending(step: Step) -> None:
    """Launch waiting callbacks, up to the limit. Those of a DAG whose file is broken keep waiting."""
    state = step.state
    if state.limits.stopping or not state.callbacks.pending:
        return
    free = MAX_PROCESSES - sum(launch not in state.launches for launch in state.callbacks.running)
    for dag_id, pending in list(state.callbacks.pending.items()):
        while pending and free > 0 and not state.dags[dag_id].problem:
            _launch(step, pending.popleft())
            free -= 1
        if not pending:
            del state.callbacks.pending[dag_id]


def finish(step: Step, launch: str, failure: Failure | None) -> None:
    """Delete the launch's callback, if it has one, and report its failure."""
    callback = step.state.callbacks.running.pop(launch, None)
    if not callback:
        return
    step.changes.remove(callback)
    if failure:
        owner = "" if callback.of_dag else f" of {callback.task_id}"
        name = f"the {callback.event} callback{owner}"
        step.actions.notices.append(CallbackFailed(runs.by_id(step.tx, callback.run).dag_id, name, failure))


def requeue(step: Step, launch: str) -> None:
    """Have the callback of an interrupted launch, if it has one, run again in a new process."""
    if callback := step.state.callbacks.running.pop(launch, None):
        step.changes.update(callback, launch=None)
        register(step, callback)


def add_deadlines(step: Step, report: CallbacksDone) -> None:
    """Add to a run the deadlines that a callback process has computed from custom deadline references."""
    callback = step.state.callbacks.running.get(report.launch)
    if callback and report.deadlines:
        dag_id = runs.by_id(step.tx, callback.run).dag_id
        if run := step.state.runs.active[dag_id].get(callback.run):
            deadlines.add(step.effects, run, report.deadlines)


def _launch(step: Step, callback: Callback) -> None:
    run = runs.by_id(step.tx, callback.run)
    instance = runs.task_instance_of(step.tx, TaskKey(run.id, callback.task_id, callback.map_index))
    launch = step.effects.new_id()
    step.changes.update(callback, launch=launch)
    step.state.callbacks.running[launch] = callback
    task = TaskInfo(
        task_id=callback.task_id,
        map_index=callback.map_index,
        try_number=callback.try_number,
        max_tries=instance.max_tries if instance else 0,
        state=instance.state if instance else TaskState.NONE,
        started_at=instance.started_at if instance else None,
        ended_at=instance.ended_at if instance else None,
    )
    job = RunCallback(
        id=launch,
        code=launches.dag_code(step, run.dag_id),
        log=callback.log,
        run=run_info(run),
        task=task,
        previous_success=launches.previous_success(step, run),
        event=callback.event,
        of_dag=callback.of_dag,
        failure=callback.failure,
        reason=run.reason,
        late=callback.late,
    )
    launches.run_locally(step, job)
