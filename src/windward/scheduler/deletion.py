"""Deletes runs, DAGs and old history. Garbage collection deletes their logs and files afterwards."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from windward.engine.state import ActiveRun, transition_run
from windward.model.errors import ConflictError
from windward.model.i18n import Phrase
from windward.model.reasons import BEING_DELETED, Reason, ReasonCode
from windward.model.records import Dag, DeliveryStatus, Run
from windward.model.states import ACTIVE_RUN_STATES, RunState, TaskState
from windward.protocol import commands
from windward.queries import lookups
from windward.scheduler import waits
from windward.scheduler.assets import filters
from windward.scheduler.operation import CountingOperation, Operation, Planning, WorkPlan
from windward.scheduler.runs import fail_waiting_subdag_runs
from windward.scheduler.scheduling_pass import apply_effects
from windward.scheduler.step import Step
from windward.store import assets, dags, retention, runs, state_stores
from windward.store.db import pages
from windward.store.db.pages import Pages

#: How many runs are considered at a time. As many of them are deleted together as have a page of rows.
_RUNS_AT_ONCE = 50


class DeleteRun(Operation[commands.DeleteRun]):
    """Deletes a run with its history and logs, unless it is running or still has a process."""

    def subjects(self) -> set[str | type]:
        return {self.command.dag_id}

    def prepare(self) -> Planning:
        self._check(lookups.get_run(self.step.tx, self.command.dag_id, self.command.run_id))
        yield
        return WorkPlan(finish_size=1)

    def begin(self) -> None:
        run = lookups.get_run(self.step.tx, self.command.dag_id, self.command.run_id)
        self._check(run)
        _withdraw_run(self.step, run)
        fail_waiting_subdag_runs(self.step, run)

    def finish(self) -> Iterator[int]:
        def find_run() -> list[Run]:
            run = runs.by_run_id(self.step.tx, self.command.dag_id, self.command.run_id)
            return [run] if run and run.is_being_deleted else []  # Any other is a new run with the same id.

        return _delete_runs(self, find_run)

    def _check(self, run: Run) -> None:
        self.step.add_work(statements=2)
        if run.state is RunState.RUNNING or runs.launches(self.step.tx, run.id):
            message = Phrase(
                "Run {run_id} is still running. Mark it failed first, and let its tasks stop.", run_id=run.run_id
            )
            raise ConflictError(message)


class DeleteDag(Operation[commands.DeleteDag]):
    """Deletes the history and logs of a DAG and its SubDAGs, unless a run is running or still has a process."""

    def subjects(self) -> set[str | type]:
        return {self.command.dag_id}

    def prepare(self) -> Planning:
        yield from ()
        dag_ids = _with_subdags(self.step, self.command.dag_id)
        size = sum(sum(runs.count_by_state(self.step.tx, dag_id).values()) for dag_id in dag_ids)
        return WorkPlan(finish_size=size, dag_ids=dag_ids[:-1])

    def begin(self) -> None:
        step = self.step
        dag_ids = _with_subdags(step, lookups.get_dag(step.tx, self.command.dag_id).dag_id)
        for dag_id in reversed(dag_ids):
            if run := retention.running_run(step.tx, dag_id):
                message = Phrase(
                    "Run {run_id} of DAG {dag_id!r} is still running. Mark it failed first.",
                    run_id=run.run_id,
                    dag_id=dag_id,
                )
                raise ConflictError(message)
        for dag_id in dag_ids:
            step.changes.update(step.state.dags[dag_id], paused=True, pause_reason=BEING_DELETED)
            for backfill in step.state.backfills.by_dag[dag_id].values():
                step.changes.update(backfill, despite_pause=False)

    def finish(self) -> Iterator[int]:
        for dag_id in _with_subdags(self.step, self.command.dag_id):
            if dag_id == self.command.dag_id or self.step.state.dags[dag_id].is_being_deleted:
                yield from self._delete(dag_id)

    def _delete(self, dag_id: str) -> Iterator[int]:
        yield from _delete_runs(self, lambda: runs.list_runs(self.step.tx, dag_id, limit=_RUNS_AT_ONCE))
        yield from _delete_pages(self, retention.rows_of_dag(dag_id))
        step = self.step
        dag = step.state.dags[dag_id]
        _forget_dag(step, dag)
        retention.delete_dag(step.tx, dag_id)
        if dag.removed_at:
            step.state.dag_index.remove(dag)
            del step.state.dags[dag_id]
            step.state.waits.changed_dags.discard(dag_id)
            _recount_waits(step, dag_id)
            return
        # Keep it paused, or it could come back as a new DAG and catch up on all its history.
        step.changes.add(dag)
        step.changes.update(dag, last_interval=None, next_interval=None, backlog=None, parse_delay=None)
        step.changes.update(dag, pause_reason="it was deleted, but its file is still there")
        step.evaluate_timetable(dag_id)


class Prune(CountingOperation[commands.PruneRuns]):
    """Deletes old runs and, unless it is limited to some DAGs, the rows that no run uses any more."""

    def prepare(self) -> Planning:
        yield from ()
        return WorkPlan(finish_size=retention.count_old_runs(self.step.tx, self.command.before, self.command.dag_ids))

    def finish(self) -> Iterator[int]:
        before, dag_ids = self.command.before, self.command.dag_ids
        for count in _delete_runs(self, lambda: retention.prunable_runs(self.step.tx, before, dag_ids, _RUNS_AT_ONCE)):
            self.add_result(count)
            yield count
        if dag_ids:
            return
        expired = state_stores.expired_values(min(before, self.step.now))
        yield from _delete_pages(self, [*retention.unused_rows(before), expired])
        dags.delete_unused_graphs(self.step.tx)
        code = retention.UnusedCode(self.step.tx, before, self.step.now)
        while code.needs_search:
            code.search_next_page(self.step.tx)
            self.step.add_work(statements=2, rows_scanned=pages.ROWS_PER_PAGE)
            yield 0
        code.delete(self.step.tx)


class DropExpiredState(CountingOperation[commands.DropExpiredState]):
    """Deletes the expired values in task state stores."""

    def finish(self) -> Iterator[int]:
        expired = state_stores.expired_values(self.step.now)
        while expired:
            self.add_result(_delete_page(self.step, expired))
            yield 0


def _with_subdags(step: Step, dag_id: str) -> list[str]:
    """Return the ids of a DAG's SubDAGs at any depth, innermost first, and then its own."""
    found = []
    for dag in step.state.dags.values():
        if dag.spec.parent and dag.spec.parent.dag_id == dag_id:
            found += _with_subdags(step, dag.dag_id)
    return [*found, dag_id]


def _delete_runs(operation: Operation[Any], find_runs: Callable[[], list[Run]]) -> Iterator[int]:
    """Delete runs until `find_runs` returns none, and yield how many have been deleted since the last yield."""
    while found := find_runs():
        step = operation.step
        sizes = retention.count_rows(step.tx, [run.id for run in found])
        chosen, rows = list[Run](), 0
        for run in found:
            if chosen and rows + sizes[run.id] > pages.ROWS_PER_PAGE:
                break
            chosen.append(run)
            rows += sizes[run.id]
        for run in chosen:
            if run.state in ACTIVE_RUN_STATES or rows > pages.ROWS_PER_PAGE:
                _withdraw_run(step, run)
        if rows > pages.ROWS_PER_PAGE:
            [large] = chosen
            yield from _delete_pages(operation, retention.rows_of_run(large.id))
            step, rows = operation.step, 0
        _delete_rest_of_runs(step, chosen)
        step.add_work(statements=12, rows_read=len(found), rows_deleted=rows + len(chosen))
        yield len(chosen)


def _delete_pages(operation: Operation[Any], tables: Iterable[Pages]) -> Iterator[int]:
    for rows in tables:
        while rows:
            _delete_page(operation.step, rows)
            yield 0


def _delete_page(step: Step, rows: Pages) -> int:
    count = retention.delete_page(step.tx, rows)
    # A page is smaller if each of its rows takes others with it.
    step.add_work(statements=2, rows_scanned=rows.size, rows_deleted=count * pages.ROWS_PER_PAGE // rows.size)
    return count


def _withdraw_run(step: Step, record: Run) -> None:
    """Take a run out of scheduling for good, so that it can be deleted in several commits."""
    run = step.state.runs.active[record.dag_id].get(record.id)
    if run:
        record = run.record
        _stop_tasks(step, run)
        step.state.runs.remove(run)
        step.state.timers.cancel(run)
    was_active = record.state in ACTIVE_RUN_STATES
    state = RunState.FAILED if was_active else record.state
    reason, ended_at = Reason(ReasonCode.BEING_DELETED), record.ended_at or step.now
    transition_run(step.effects, record, state, reason, forced=True, ended_at=ended_at)
    step.state.callbacks.remove_run(record)
    retention.delete_pending_work(step.tx, record.id)
    step.state.waits.changed_runs.pop(record.id, None)  # It has not failed, as far as other DAGs are concerned.
    step.add_work(statements=3)


def _stop_tasks(step: Step, run: ActiveRun) -> None:
    """End the waits of a queued run's tasks, which it can have if it was preempted."""
    for task in run.unfinished:
        if task.state is not TaskState.NONE:
            task.abort_attempt(step.effects, TaskState.FAILED, "its run was deleted")
            task.transition(step.effects, TaskState.REMOVED, forced=True)
        step.state.timers.cancel(task)
    apply_effects(step)


def _delete_rest_of_runs(step: Step, deleted: list[Run]) -> None:
    """Delete runs that are not active, and check again all that depends on them."""
    state = step.state
    retention.delete_runs(step.tx, [run.id for run in deleted])
    for run in deleted:
        state.callbacks.remove_run(run)
        state.waits.changed_runs.pop(run.id, None)
    for dag_id in dict.fromkeys(run.dag_id for run in deleted):
        state.runs.previous_successes.pop(dag_id, None)
        _recount_waits(step, dag_id)
        step.recheck_depends_on_past(dag_id)
        step.mark_dirty(dag_id)
    if state.dag_index.with_event_filters:
        for delivery, event, producer in assets.deliveries_with_status(step.tx, [DeliveryStatus.AWAITS_RUN]):
            filters.apply(step, delivery, event, producer)


def _forget_dag(step: Step, dag: Dag) -> None:
    """Remove from memory what belongs to a DAG whose runs have been deleted."""
    state = step.state
    for backfill in list(state.backfills.by_dag[dag.dag_id].values()):
        state.backfills.remove(backfill)
    for cursor in list(state.assets.cursors.values()):
        if cursor.dag_id == dag.dag_id:
            filters.delete_cursor(step, cursor)
    state.assets.pending.pop(dag.dag_id, None)
    state.watchers.is_stale = True
    state.timers.cancel(dag.dag_id)


def _recount_waits(step: Step, dag_id: str) -> None:
    """Count the runs again that each `WaitFor` on the DAG requires."""
    index = step.state.waits
    for wait_id in list(index.on_intervals.get(dag_id, ())):
        waits.register(step, index.tasks[wait_id])
        step.add_work(statements=4)
