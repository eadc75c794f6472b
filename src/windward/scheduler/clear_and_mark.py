"""Commands that change runs which exist: each carries out the plan that a preview of it shows."""

import json
from collections.abc import Iterable

from windward.engine import clear_and_mark
from windward.engine.graph import Graph
from windward.engine.run import ActiveRun
from windward.engine.run_creation import check_note
from windward.engine.state import ActiveInstance
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import name_problem
from windward.model.plans import Plan, PlannedTask
from windward.model.records import TaskKey, stored_secrets
from windward.model.spec import FOLLOWED, SKIP_KEY
from windward.model.states import ACTIVE_RUN_STATES, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, SetNote, SetXCom
from windward.protocol.task_api import MAX_XCOM_BYTES, MAX_XCOM_KEY_LENGTH
from windward.queries import etags, lookups, plans
from windward.scheduler import tasks
from windward.scheduler.assets import filters
from windward.scheduler.step import Step
from windward.secrets.masking import secrets_of_xcom
from windward.store import xcoms


def clear(step: Step, command: ClearTaskInstances) -> Plan:
    tasks.check_sender(step, command.launch)
    check_note(command.note)
    plan = agreed(plans.plan_clear(step.flushed(), command.selection), command.plan_digest)
    for planned in plan.runs:
        run, dag = step.run_named(planned.dag_id, planned.run_id), step.state.dags[planned.dag_id]
        if plans.takes_latest_graph(command.selection, run.record, dag, step.tx):
            run = on_latest_graph(step, run)
        clear_and_mark.clear(step.turn, run, members(run, planned.tasks))
        _annotate(step, members(run, planned.tasks), command.note)
        revive(step, run)
    return plan


def mark(step: Step, command: MarkTaskInstances) -> Plan:
    tasks.check_sender(step, command.launch)
    check_note(command.note)
    plan = agreed(plans.plan_mark(step.flushed(), command.selection, command.state), command.plan_digest)
    for planned in plan.runs:
        run = step.run_named(planned.dag_id, planned.run_id)
        clear_and_mark.mark(step.turn, run, members(run, planned.tasks), command.state, members(run, planned.unblocked))
        _annotate(step, members(run, planned.tasks), command.note)
        revive(step, run)
    return plan


def mark_runs(step: Step, command: MarkRuns) -> Plan:
    tasks.check_sender(step, command.launch)
    plan = agreed(plans.plan_mark_runs(step.flushed(), command.selection, command.state), command.plan_digest)
    for planned in plan.runs:
        run = step.run_named(planned.dag_id, planned.run_id)
        clear_and_mark.mark_run(step.turn, run, command.state)
        revive(step, run)
    return plan


def set_note(step: Step, command: SetNote) -> None:
    check_note(command.note)
    run = step.run_named(command.dag_id, command.run_id)
    record = run.record if command.task_id is None else _task(step, run, command.task_id, command.map_index).record
    if command.etag is not None:
        etags.check(command.etag, etags.note_etag(step.tx, record.note))
    step.changes.update(record, note=step.stored_note(run.record, command.note, record.note))


def set_xcom(step: Step, command: SetXCom) -> None:
    run = step.run_named(command.dag_id, command.run_id)
    task = _task(step, run, command.task_id, command.map_index)
    if not 0 < len(command.key) <= MAX_XCOM_KEY_LENGTH or len(command.value or b"") > MAX_XCOM_BYTES:
        raise WindwardError(f"An XCom's key has 1 to {MAX_XCOM_KEY_LENGTH} characters, and its value up to 256 MiB.")
    if command.expect == "new" and (problem := name_problem(command.key)):
        raise WindwardError(f"An XCom's key {problem}: {command.key!r}.")
    exists = xcoms.exists(step.tx, task.record.key, command.key)
    if command.expect and exists != (command.expect == "existing"):
        kind, words = (ConflictError, "already has an") if exists else (NotFoundError, "has no")
        raise kind(f"Task {command.task_id!r} {words} XCom {command.key!r} in run {command.run_id}.")
    if command.value is None:
        xcoms.delete(step.tx, task.record.key, command.key)
    elif command.offloaded:
        tasks.put_xcom(step, task, command.key, command.value, command.secrets, command.offloaded)
    else:
        named = secrets_of_xcom(command.key, command.value, step.settings.core.sensitive_var_conn_names)
        secrets = [*named, *command.secrets, *stored_secrets(run.record.conf)]
        tasks.put_xcom(step, task, command.key, command.value, secrets)


def agreed(plan: Plan, expected: str | None) -> Plan:
    if expected not in (None, plan.digest):
        raise ConflictError(Phrase("Things have changed since the preview, so nothing was done. Look at it again."))
    return plan


def on_latest_graph(step: Step, run: ActiveRun) -> ActiveRun:
    dag = step.state.dags[run.record.dag_id]
    graph = step.state.graph(step.tx, dag.graph)
    _keep_branch_choices(step, run, graph)
    for replaced in clear_and_mark.upgrade_graph(step.turn, run, dag, graph):
        xcoms.clear(step.tx, replaced)
    step.flushed()
    return step.read_run(run.record)


def _keep_branch_choices(step: Step, run: ActiveRun, graph: Graph) -> None:
    """Have each branch that has run skip the tasks that `graph` adds below it, since it chose others."""
    for task in run:
        task_id = task.spec.task_id
        added = set(graph.children.get(task_id, ())).difference(run.graph.children[task_id])
        if task.state is not TaskState.SUCCESS or not added:
            continue
        stored = xcoms.get(step.flushed(), task.record.key, SKIP_KEY)
        choice = json.loads(stored.value) if stored else None
        if isinstance(choice, dict) and isinstance(choice.get(FOLLOWED), list):
            followed = [name for name in graph.tasks if name in choice[FOLLOWED]]
            unchosen = added - graph.downstream_of(followed)
            step.changes.update(task.record, ruled_out=sorted({*task.record.ruled_out, *unchosen}))


def members(run: ActiveRun, planned: Iterable[PlannedTask]) -> list[ActiveInstance]:
    found = (run.find(TaskKey(run.record.id, each.task_id, each.map_index)) for each in planned)
    return list(filter(None, found))


def revive(step: Step, run: ActiveRun) -> None:
    if run.record.state in ACTIVE_RUN_STATES:
        step.state.active[run.record.dag_id][run.record.id] = run
    step.state.previous_successes.pop(run.record.dag_id, None)
    filters.follow_run(step, run.record)
    # A task that is run again may be one that a later run's is waiting for.
    step.recheck_past(run.record.dag_id)
    step.tend(run.record.dag_id)
    if run.record.key_unread:
        step.state.to_consult[run.record.dag_id] = None


def _annotate(step: Step, touched: Iterable[ActiveInstance], note: str | None) -> None:
    if note is not None:
        for task in touched:
            step.changes.update(task.record, note=step.stored_note(task.run.record, note, task.record.note))


def _task(step: Step, run: ActiveRun, task_id: str, map_index: int) -> ActiveInstance:
    key = lookups.get_instance(step.flushed(), run.record, task_id, map_index)[0].key
    if not (task := run.find(key)):
        raise NotFoundError(f"Task {task_id!r} has been removed from run {run.record.run_id}.")
    return task
