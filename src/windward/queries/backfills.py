"""Build backfill requests, and report a backfill's status and the actions that it allows."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from windward.engine import backfills as rules
from windward.engine import clear_and_mark, run_creation
from windward.engine.backfills import BackfillState
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.reasons import NEEDS_ATTENTION, Reason, ReasonCode
from windward.model.records import Backfill, BackfillProgress, Dag, Run, TaskInstance
from windward.model.schedules import Interval
from windward.model.states import ACTIVE_RUN_STATES
from windward.protocol.commands import BackfillRequest
from windward.queries import formatting, lookups, plans
from windward.settings import Settings
from windward.store import backfills, runs
from windward.store.db.database import Store, Transaction

#: How many waiting tasks are examined for the one that holds up a backfill.
_MAX_EXAMINED = 200


@dataclass(frozen=True)
class BackfillStatus:
    state: BackfillState
    progress: BackfillProgress
    #: What holds it up, if anything does.
    reason: str | None = None
    #: The task that `reason` is about.
    held_task: tuple[Run, TaskInstance] | None = None

    @property
    def name(self) -> str:
        """The state as users see it. A finished backfill is named for its result."""
        if self.state in (BackfillState.CANCELLING, BackfillState.CANCELLED):
            return "cancelled"
        if self.state in (BackfillState.PAUSED, BackfillState.DAG_PAUSED):
            return "paused"
        if self.state is BackfillState.RUNNING or self.progress.running:  # A run may have been cleared since its end.
            return "running"
        if self.progress.failed:
            return "failed"
        return "incomplete" if self.progress.left_alone else "success"

    @property
    def actions(self) -> list[str]:
        """The ones of pause, unpause and cancel that are allowed and would change something."""
        allowed = rules.TRANSITIONS[self.state]
        offered = ("unpause" if self.name == "paused" else "pause", "cancel")
        return [action for action in offered if action in allowed]


def get_backfill(tx: Transaction, key: int) -> Backfill:
    if not (found := backfills.by_id(tx, key)):
        raise NotFoundError(f"There is no backfill {key}. `windward backfill list` shows them.")
    return found


def backfill_status(tx: Transaction, backfill: Backfill) -> BackfillStatus:
    dag = lookups.get_dag(tx, backfill.dag_id)
    state, progress = rules.state_of(backfill, dag), backfills.progress(tx, backfill)
    if state in rules.ENDED and not progress.running:
        return BackfillStatus(state, progress)
    # A run that is cleared after its backfill's end obeys the DAG's pause, like any other.
    if rules.is_blocked_by_dag_pause(backfill, dag) or (dag.paused and state in rules.ENDED):
        return BackfillStatus(state, progress, Reason(ReasonCode.PAUSED).phrase)
    if dag.problem:
        return BackfillStatus(state, progress, dag.problem)
    return _with_held_task(tx, backfill, state, progress)


def check_action(tx: Transaction, backfill: Backfill, dag: Dag, action: str) -> None:
    """Raise if the action would be refused."""
    rules.next_state(backfill, dag, action)
    if action != "retry":
        return
    check_no_active_backfill(tx, backfill.dag_id, besides=backfill.id)
    if not backfills.retryable_dates(tx, backfill):
        raise ConflictError(Phrase("Backfill {key} has no date that is still failed.", key=str(backfill.id)))


def check_no_active_backfill(tx: Transaction, dag_id: str, besides: int | None = None) -> None:
    others = [backfill for backfill in backfills.list_backfills(tx, dag_id, under_way=True) if backfill.id != besides]
    if other := rules.blocking_backfill(others):
        raise ConflictError(
            Phrase("Backfill {key} of this DAG is under way. Wait for it, or cancel it.", key=str(other.id))
        )


def _with_held_task(
    tx: Transaction, backfill: Backfill, state: BackfillState, progress: BackfillProgress
) -> BackfillStatus:
    """Find a task that waits for a person, or for an earlier run that this backfill is not working on."""
    active = {run.id: run for run in runs.of_backfill(tx, backfill.id, ACTIVE_RUN_STATES)}
    own_run_ids = {run.run_id for run in active.values()}
    for task in runs.waiting_with_reason(tx, list(active), [ReasonCode.PREVIOUS_RUN, *NEEDS_ATTENTION], _MAX_EXAMINED):
        if task.reason and not (task.reason.code is ReasonCode.PREVIOUS_RUN and task.reason.subject in own_run_ids):
            text = Phrase("{task}: {cause}", task=formatting.task_name(task), cause=task.reason.phrase)
            return BackfillStatus(state, progress, text, (active[task.run], task))
    return BackfillStatus(state, progress)


def build_request(
    store: Store,
    settings: Settings,
    dag: Dag,
    *,
    start: datetime,
    end: datetime,
    task_ids: Collection[str],
    conf: dict[str, Any] | None,
    with_upstream: bool = True,
    **more: Any,
) -> BackfillRequest:
    """Return the order. With no `conf`, runs that exist keep their own. `more` are further fields of the order."""

    def ask_timetable(dag: Dag, start: datetime, end: datetime) -> list[Interval]:
        from windward import client  # Slow to import, and few DAGs have a timetable of their own.

        return client.timetable_intervals(store, settings, dag, start, end)

    if not (intervals := plans.backfill_intervals(dag, start, end, datetime.now(UTC), ask_timetable)):
        raise WindwardError(
            Phrase(
                "DAG {dag_id!r} has no logical date in that range that is due yet. Widen the range.", dag_id=dag.dag_id
            )
        )
    with store.read() as tx:
        graph = lookups.get_graph(tx, dag.graph)
    run_creation.check_tasks_exist(dag, graph, task_ids)
    wanted = {*task_ids, *(graph.upstream_of(task_ids) if with_upstream else ())}
    return BackfillRequest(
        dag_id=dag.dag_id,
        start=start,
        end=end,
        intervals=intervals,
        task_ids=sorted(wanted | clear_and_mark.setups_and_teardowns(wanted, graph)),
        conf=json.dumps(conf or {}).encode(),
        replaces_conf=conf is not None,
        **more,
    )
