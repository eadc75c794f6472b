"""Handles the commands that change existing runs: clear, mark, and set a note or an XCom.

A clear or a mark is planned by the same code as its preview. Each run is then changed in one commit.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from msgspec import Raw, msgpack
from msgspec.structs import replace

from windward.engine import backfills, clear_and_mark
from windward.engine.graph import Graph
from windward.engine.run_creation import check_note, waits_for_parent_task
from windward.engine.state import ActiveInstance, ActiveRun
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import name_problem
from windward.model.plans import Plan, PlannedRun, PlannedTask, Selection, plan_digest
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag, Reprocess, Run, TaskInstance, stored_secrets
from windward.model.spec import FOLLOWED, SKIP_KEY
from windward.model.states import ACTIVE_RUN_STATES, RunState, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, SetNote, SetXCom
from windward.protocol.task_api import MAX_XCOM_BYTES, MAX_XCOM_KEY_LENGTH
from windward.queries import etags, lookups, plans
from windward.scheduler import event_stream, tasks
from windward.scheduler.assets import filters
from windward.scheduler.operation import Operation, Planning, WorkPlan
from windward.scheduler.step import Step
from windward.secrets.masking import secrets_of_xcom
from windward.store import runs, xcoms
from windward.store.backfills import record_results

_PLAN_DECODER = msgpack.Decoder(Plan)
_RunCommand = TypeVar("_RunCommand", ClearTaskInstances, MarkTaskInstances, MarkRuns)


class _ChangeRuns(Operation[_RunCommand]):
    """Changes the runs of a selection one at a time. Its result is the plan that was applied."""

    def subjects(self) -> set[str | type]:
        return {self.command.selection.dag_id}

    def new_planner(self) -> plans.SelectionPlanner:
        raise NotImplementedError

    def change(self, run: ActiveRun, planned: PlannedRun) -> None:
        raise NotImplementedError

    def prepare(self) -> Planning:
        tasks.check_sender(self.step, self.command.launch)
        planner, plan = self.new_planner(), WorkPlan()
        run_ids, dag_ids, task_count = [], set(), 0
        depths: dict[int, int] = {}
        for found in planned_runs(self, planner, self.command.plan_digest):
            if found:
                key, run = found
                depths[key] = run.dag_id.count(".") if self.step.state.dags[run.dag_id].spec.parent else 0
                run_ids.append(run.run_id)
                dag_ids.add(run.dag_id)
                task_count += len(run.tasks)
                self.note_planned(plan, key, run)
            yield
        # SubDAGs come before their parents, whose tasks could otherwise start and see the old result.
        plan.items = sorted(depths, key=depths.__getitem__, reverse=True)
        plan.dag_ids, plan.summary = sorted(dag_ids), planner.plan()
        plan.selections = {key: found for key, found in planner.selections.items() if found != [planner.selection]}
        only_run_id = run_ids[0] if len(run_ids) == 1 else None
        plan.audit_fields = {"runs": len(run_ids), "task_count": task_count, "run_id": only_run_id}
        return plan

    def note_planned(self, plan: WorkPlan, key: int, run: PlannedRun) -> None:
        """Keep what `skip_reason` needs to know about a planned run."""

    def skip_reason(self, key: int, planned: PlannedRun) -> str | None:
        """Return why a run must be left alone, given what would change in it now."""
        return None

    def begin(self) -> Plan | None:
        return self.plan.summary

    def apply(self, position: int, item: int) -> None:
        step = self.step
        for record in runs.by_keys(step.tx, [item]):
            dag = step.state.dags[record.dag_id]
            if record.is_being_deleted or dag.is_being_deleted:
                return
            # The run may have moved on since it was planned, so its own part of the plan is made again.
            planner = self.new_planner()
            for selection in self.plan.selections.get(item, [planner.selection]):
                step.add_work(statements=3, rows_read=planner.add_run(selection, dag, record))
            for _, planned in planner.planned:
                if reason := self.skip_reason(item, planned):
                    self.add_result(Plan(skip_reasons={reason: 1}))
                    return
                self.change(step.get_run(record.dag_id, record.run_id), planned)
                self.add_result(Plan(runs=[planned]))

    @classmethod
    def merge_results(cls, parts: list[Raw]) -> Plan:
        summary, *of_runs = map(_PLAN_DECODER.decode, parts)
        skip_reasons = Counter(reason for plan in of_runs for reason in plan.skip_reasons)
        return replace(summary, runs=[run for plan in of_runs for run in plan.runs], skip_reasons=dict(skip_reasons))


class Clear(_ChangeRuns[ClearTaskInstances]):
    """Clears the selected task instances."""

    def new_planner(self) -> plans.SelectionPlanner:
        check_note(self.command.note)
        return plans.ClearPlanner(self.step.tx, self.command.selection)

    def change(self, run: ActiveRun, planned: PlannedRun) -> None:
        selections = self.plan.selections.get(run.record.id, [self.command.selection])
        _set_notes(
            self.step, _clear_run(self.step, run, planned, self.command.selection, selections), self.command.note
        )


class MarkTasks(_ChangeRuns[MarkTaskInstances]):
    """Sets the state of the selected task instances."""

    def new_planner(self) -> plans.SelectionPlanner:
        check_note(self.command.note)
        return plans.MarkPlanner(self.step.tx, self.command.selection, self.command.state)

    def note_planned(self, plan: WorkPlan, key: int, run: PlannedRun) -> None:
        if count := _count_successes(run):
            plan.successes[key] = count

    def skip_reason(self, key: int, planned: PlannedRun) -> str | None:
        if self.command.plan_digest and _count_successes(planned) > self.plan.successes.get(key, 0):
            return "a task succeeded after the preview"
        return None

    def change(self, run: ActiveRun, planned: PlannedRun) -> None:
        step, marked = self.step, _find_all(run, planned.tasks)
        clear_and_mark.mark(step.effects, run, marked, self.command.state, _find_all(run, planned.unblocked))
        for task in marked:
            event_stream.task_ended_outside(step, task, was_marked=True)
        _set_notes(step, marked, self.command.note)
        release_subdag_run(step, run)
        reactivate(step, run)


class MarkWholeRuns(_ChangeRuns[MarkRuns]):
    """Sets the state of the selected runs."""

    def new_planner(self) -> plans.SelectionPlanner:
        return plans.RunMarkPlanner(self.step.tx, self.command.selection, self.command.state)

    def change(self, run: ActiveRun, planned: PlannedRun) -> None:
        had_ended = run.record.state not in ACTIVE_RUN_STATES
        started = [task for task in run.unfinished if task.in_flight or task.is_suspended]
        clear_and_mark.mark_run(self.step.effects, run, self.command.state)
        for task in started:
            event_stream.task_ended_outside(self.step, task, was_marked=True)
        if had_ended:  # Otherwise the engine reports its end.
            event_stream.run_ended(self.step, run.record)
        reactivate(self.step, run)


def planned_runs(
    operation: Operation[Any], planner: plans.Planner, previewed_digest: str | None
) -> Iterator[tuple[int, PlannedRun] | None]:
    """Yield each run of a plan with its key, and None after other work. The step may end after any of those.

    At the end, raise if the command was previewed and would now do something else.
    """
    digests = []
    for rows in planner.visit():
        operation.step.add_work(statements=1, rows_read=rows)
        found, planner.planned = planner.planned, []
        digests += [run.digest for _, run in found]
        yield from found
        if not found:
            yield None
        planner.tx = operation.step.tx
    if previewed_digest not in (None, plan_digest(digests, planner.summary.overridden_successes)):
        raise ConflictError(Phrase("The affected tasks changed after the preview. Nothing was applied; preview again."))


def rerun(step: Step, dag: Dag, record: Run, instances: Iterable[TaskInstance], backfill: Backfill | None) -> None:
    """Run some tasks of an existing run for a backfill or, with None, for the DAG's schedule."""
    run = step.get_run(dag.dag_id, record.run_id)
    record_results(step.tx, record.id)  # An earlier backfill keeps the result that it had for this date.
    if plans.backfill_takes_latest_graph(step.tx, dag, record):
        run = _upgrade_graph(step, run)
    instances = list(instances)
    backfills.rerun(step.effects, run, instances, backfill)
    reactivate(step, run)
    if backfill and backfill.reprocess is Reprocess.ALL:  # Otherwise a SubDAG's task reruns only what failed in it.
        for selection in list(
            plans.subdag_targets(step.tx, Selection(dag_id=dag.dag_id), record, run.graph, instances)
        ):
            clear_at_once(step, selection)


def clear_at_once(step: Step, selection: Selection) -> None:
    """Clear a selection of one SubDAG's run, and of the SubDAGs within it, in this commit."""
    planner = plans.ClearPlanner(step.tx, selection)
    for rows in planner.visit():
        step.add_work(statements=1, rows_read=rows)
    for key, planned in planner.planned:
        _clear_run(step, step.get_run(planned.dag_id, planned.run_id), planned, selection, planner.selections[key])


def release_subdag_run(step: Step, run: ActiveRun) -> None:
    """Let a SubDAG's run start, if it waits for its parent's task."""
    if waits_for_parent_task(run.record):
        step.changes.update(run.record, reason=step.reason_until_checked)
        reactivate(step, run)


def _clear_run(
    step: Step, run: ActiveRun, planned: PlannedRun, command_selection: Selection, selections: list[Selection]
) -> list[ActiveInstance]:
    """Clear the planned instances of a run, and return them. `selections` are those that reached this run."""
    dag = step.state.dags[planned.dag_id]
    if plans.takes_latest_graph(command_selection, run.record, dag, step.tx):
        run = _upgrade_graph(step, run)
    instances = _find_all(run, planned.tasks)
    clear_and_mark.clear(step.effects, run, instances)
    parent = dag.spec.parent
    with_parent = parent and any(selection.reached_from == parent.dag_id for selection in selections)
    if parent and with_parent and run.record.state is RunState.QUEUED:
        # The tasks upstream of the parent's task may have been cleared too, and must run first.
        step.changes.update(run.record, reason=Reason(ReasonCode.PARENT_TASK, parent.task_id, detail=parent.dag_id))
    else:
        release_subdag_run(step, run)
    reactivate(step, run)
    return instances


def set_note(step: Step, command: SetNote) -> None:
    """Set the note of a run or of one of its task instances."""
    tasks.check_sender(step, command.launch)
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


def reactivate(step: Step, run: ActiveRun) -> None:
    """Track a changed run if it is active again, and check again all that depends on its state."""
    record = run.record
    if record.state in ACTIVE_RUN_STATES:
        step.state.runs.active[record.dag_id][record.id] = run
        if record.reason and record.reason.code is ReasonCode.STOPPING:
            step.changes.update(record, reason=step.reason_until_checked)
    step.state.runs.previous_successes.pop(record.dag_id, None)
    filters.on_producer_changed(step, record)
    step.recheck_depends_on_past(record.dag_id)
    step.mark_dirty(record.dag_id)
    if record.partition_date_pending:
        step.evaluate_timetable(record.dag_id)


def _count_successes(run: PlannedRun) -> int:
    return sum(task.state is TaskState.SUCCESS for task in run.tasks)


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
