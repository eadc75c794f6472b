"""Handles the commands that change existing runs: clear, mark, and set a note or an XCom.

A clear or a mark applies the same plan that `queries.plans` computes for its preview.
"""

import json
from collections.abc import Iterable

from windward.engine import backfills, clear_and_mark
from windward.engine.graph import Graph
from windward.engine.run_creation import check_note
from windward.engine.state import ActiveInstance, ActiveRun
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import name_problem
from windward.model.plans import Plan, PlannedTask
from windward.model.records import Backfill, Dag, Run, TaskInstance, stored_secrets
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
from windward.store.backfills import record_results


def clear(step: Step, command: ClearTaskInstances) -> Plan:
    """Clear the selected task instances, and return what was cleared."""
    tasks.check_sender(step, command.launch)
    check_note(command.note)
    plan = plans.plan_clear(step.tx, command.selection)
    check_plan_unchanged(plan, command.plan_digest)
    for planned in plan.runs:
        run = step.get_run(planned.dag_id, planned.run_id)
        if plans.takes_latest_graph(command.selection, run.record, step.state.dags[planned.dag_id], step.tx):
            run = _upgrade_graph(step, run)
        instances = _find_all(run, planned.tasks)
        clear_and_mark.clear(step.effects, run, instances)
        _set_notes(step, instances, command.note)
        _reactivate(step, run)
    return plan


def mark(step: Step, command: MarkTaskInstances) -> Plan:
    """Set the state of the selected task instances, and return what was changed."""
    tasks.check_sender(step, command.launch)
    check_note(command.note)
    plan = plans.plan_mark(step.tx, command.selection, command.state)
    check_plan_unchanged(plan, command.plan_digest)
    for planned in plan.runs:
        run = step.get_run(planned.dag_id, planned.run_id)
        unblocked = _find_all(run, planned.unblocked)
        clear_and_mark.mark(step.effects, run, _find_all(run, planned.tasks), command.state, unblocked)
        _set_notes(step, _find_all(run, planned.tasks), command.note)
        _reactivate(step, run)
    return plan


def mark_runs(step: Step, command: MarkRuns) -> Plan:
    """Set the state of the selected runs, and return what was changed."""
    tasks.check_sender(step, command.launch)
    plan = plans.plan_mark_runs(step.tx, command.selection, command.state)
    check_plan_unchanged(plan, command.plan_digest)
    for planned in plan.runs:
        run = step.get_run(planned.dag_id, planned.run_id)
        clear_and_mark.mark_run(step.effects, run, command.state)
        _reactivate(step, run)
    return plan


def rerun(step: Step, dag: Dag, record: Run, instances: Iterable[TaskInstance], backfill: Backfill | None) -> None:
    """Run some tasks of an existing run for a backfill or, with None, for the DAG's schedule."""
    run = step.get_run(dag.dag_id, record.run_id)
    record_results(step.tx, record.id)  # An earlier backfill keeps the result that it had for this date.
    if plans.backfill_takes_latest_graph(step.tx, dag, record):
        run = _upgrade_graph(step, run)
    backfills.rerun(step.effects, run, instances, backfill)
    _reactivate(step, run)


def check_plan_unchanged(plan: Plan, previewed_digest: str | None) -> None:
    """Raise if the command was previewed, and would now do something else."""
    if previewed_digest not in (None, plan.digest):
        raise ConflictError(Phrase("The affected tasks changed after the preview. Nothing was applied; preview again."))


def set_note(step: Step, command: SetNote) -> None:
    """Set the note of a run or of one of its task instances."""
    check_note(command.note)
    run = step.get_run(command.dag_id, command.run_id)
    record = run.record if command.task_id is None else _get_task(step, run, command.task_id, command.map_index).record
    if command.etag is not None:
        etags.check(command.etag, etags.note_etag(step.tx, record.note))
    step.changes.update(record, note=step.stored_note(run.record, command.note, record.note))


def set_xcom(step: Step, command: SetXCom) -> None:
    """Create, change or delete an XCom for a user."""
    run = step.get_run(command.dag_id, command.run_id)
    task = _get_task(step, run, command.task_id, command.map_index)
    if not 0 < len(command.key) <= MAX_XCOM_KEY_LENGTH or len(command.value or b"") > MAX_XCOM_BYTES:
        raise WindwardError(f"An XCom's key has 1 to {MAX_XCOM_KEY_LENGTH} characters, and its value up to 256 MiB.")
    if command.expect == "new" and (problem := name_problem(command.key)):
        raise WindwardError(f"An XCom's key {problem}.")
    exists = xcoms.exists(step.tx, task.record.key, command.key)
    # The errors do not repeat the key, which the user may know only in its masked form.
    if command.expect == "new" and exists:
        raise ConflictError(f"Task {command.task_id!r} already has an XCom with that key in run {command.run_id}.")
    if command.expect == "existing" and not exists:
        raise NotFoundError(f"Task {command.task_id!r} has no XCom with that key in run {command.run_id}.")
    if command.value is None:
        xcoms.delete(step.tx, task.record.key, command.key)
    elif command.offloaded:
        tasks.put_xcom(step, task, command.key, command.value, command.secrets, command.offloaded)
    else:
        by_name = secrets_of_xcom(command.key, command.value, step.settings.core.sensitive_var_conn_names)
        secrets = [*by_name, *command.secrets, *stored_secrets(run.record.conf)]
        tasks.put_xcom(step, task, command.key, command.value, secrets)


def _upgrade_graph(step: Step, run: ActiveRun) -> ActiveRun:
    """Move a run to the DAG's latest graph, and return it as read again."""
    dag = step.state.dags[run.record.dag_id]
    graph = step.get_graph(dag.graph)
    _keep_branch_choices(step, run, graph)
    # Replaced instances run again, so their XComs are cleared, as for any re-run.
    for key in clear_and_mark.upgrade_graph(step.effects, run, dag, graph):
        xcoms.clear(step.tx, key)
    return step.read_run(run.record)


def _keep_branch_choices(step: Step, run: ActiveRun, graph: Graph) -> None:
    """Have each branch task that has run skip the tasks that `graph` adds below it, since it chose others."""
    for task in run:
        task_id = task.spec.task_id
        added = set(graph.children.get(task_id, ())).difference(run.graph.children[task_id])
        if task.state is not TaskState.SUCCESS or not added:
            continue
        xcom = xcoms.get(step.tx, task.record.key, SKIP_KEY)
        choice = json.loads(xcom.value) if xcom else None
        if isinstance(choice, dict) and isinstance(choice.get(FOLLOWED), list):
            unchosen = added & graph.unchosen_children(task_id, choice[FOLLOWED])
            step.changes.update(task.record, skipped_task_ids=sorted({*task.record.skipped_task_ids, *unchosen}))


def _reactivate(step: Step, run: ActiveRun) -> None:
    """Track a changed run if it is active again, and check again all that depends on its state."""
    record = run.record
    if record.state in ACTIVE_RUN_STATES:
        step.state.runs.active[record.dag_id][record.id] = run
    step.state.runs.previous_successes.pop(record.dag_id, None)
    filters.on_producer_changed(step, record)
    step.recheck_depends_on_past(record.dag_id)
    step.mark_dirty(record.dag_id)
    if record.partition_date_pending:
        step.evaluate_timetable(record.dag_id)


def _find_all(run: ActiveRun, planned: Iterable[PlannedTask]) -> list[ActiveInstance]:
    found = (run.find(task.task_id, task.map_index) for task in planned)
    return [task for task in found if task]


def _get_task(step: Step, run: ActiveRun, task_id: str, map_index: int) -> ActiveInstance:
    record, _ = lookups.get_instance(step.tx, run.record, task_id, map_index)
    task = run.find(record.task_id, record.map_index)
    if not task:
        raise NotFoundError(
            Phrase("Task {task!r} has been removed from run {run}.", task=task_id, run=run.record.run_id)
        )
    return task


def _set_notes(step: Step, instances: Iterable[ActiveInstance], note: str | None) -> None:
    if note is not None:
        for task in instances:
            step.changes.update(task.record, note=step.stored_note(task.run.record, note, task.record.note))
