"""The callback outbox. A callback stays owed, across crashes, until a process says that it has run."""

from windward.engine import deadlines
from windward.model.reasons import Failure
from windward.model.records import Callback
from windward.model.states import TaskState
from windward.protocol.jobs import RunCallback, TaskInfo
from windward.protocol.reports import CallbacksDone
from windward.queries.task_api import run_info
from windward.scheduler import launches
from windward.scheduler.messages import CallbackFailed
from windward.scheduler.step import Step
from windward.store import runs

#: Callbacks that need a process of their own take no task's slot, so they have this limit instead.
MAX_PROCESSES = 8


def take_on(step: Step, callback: Callback) -> None:
    if callback.launch:
        step.state.claimed_callbacks[callback.launch] = callback
    else:
        step.state.owed_callbacks[runs.by_id(step.flushed(), callback.run).dag_id].append(callback)


def claimed_by(step: Step, launch: str) -> Callback | None:
    return step.state.claimed_callbacks.get(launch)


def launch_owed(step: Step) -> None:
    state = step.state
    if state.limits.stopping or not state.owed_callbacks:
        return
    room = MAX_PROCESSES - sum(launch not in state.launches for launch in state.claimed_callbacks)
    for dag_id, owed in list(state.owed_callbacks.items()):
        while owed and room > 0 and not state.dags[dag_id].problem:
            _launch(step, owed.popleft())
            room -= 1
        if not owed:
            del state.owed_callbacks[dag_id]


def done(step: Step, launch: str, failure: Failure | None) -> None:
    if callback := step.state.claimed_callbacks.pop(launch, None):
        step.changes.remove(callback)
        if failure:
            name = f"the {callback.event} callback" + ("" if callback.of_dag else f" of {callback.task_id}")
            step.actions.notices.append(CallbackFailed(runs.by_id(step.tx, callback.run).dag_id, name, failure))


def take_deadlines(step: Step, report: CallbacksDone) -> None:
    if report.deadlines and (callback := claimed_by(step, report.launch)):
        dag_id = runs.by_id(step.flushed(), callback.run).dag_id
        if run := step.state.active[dag_id].get(callback.run):
            deadlines.expect(step.turn, run, report.deadlines)


def owe_again(step: Step, launch: str) -> None:
    if callback := step.state.claimed_callbacks.pop(launch, None):
        step.changes.update(callback, launch=None)
        take_on(step, callback)


def _launch(step: Step, callback: Callback) -> None:
    run = runs.by_id(step.flushed(), callback.run)
    instances = runs.task_instances(step.tx, run.id, callback.task_id)
    instance = next((each for each in instances if each.map_index == callback.map_index), None)
    launch = step.turn.new_id()
    step.changes.update(callback, launch=launch)
    step.state.claimed_callbacks[launch] = callback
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
        code=launches.code_of(step, run.dag_id),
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
    launches.run_here(step, job)
