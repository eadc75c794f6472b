"""How a backfill stands and what may be done to it, for the command line, the API, the pages and the scheduler."""

from dataclasses import dataclass

from windward.engine import backfills as rules
from windward.engine.backfills import BackfillState
from windward.model.errors import ConflictError, NotFoundError
from windward.model.phrases import Phrase
from windward.model.reasons import NEED_A_PERSON, Reason, Why
from windward.model.records import Backfill, Dag, Progress, Run, TaskInstance
from windward.model.states import ACTIVE
from windward.scheduler.reading import queries, wording
from windward.store import backfills, runs
from windward.store.database import Transaction

#: How many waiting tasks are examined for the one that holds up a backfill.
_MAX_EXAMINED = 200


@dataclass(frozen=True)
class BackfillStatus:
    state: BackfillState
    progress: Progress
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


def by_id(tx: Transaction, key: int) -> Backfill:
    if not (found := backfills.by_id(tx, key)):
        raise NotFoundError(f"There is no backfill {key}. `windward backfill list` shows them.")
    return found


def status_of(tx: Transaction, backfill: Backfill) -> BackfillStatus:
    dag = queries.dag(tx, backfill.dag_id)
    state, progress = rules.state_of(backfill, dag), backfills.progress(tx, backfill)
    if state in rules.ENDED and not progress.running:
        return BackfillStatus(state, progress)
    # A run that is cleared after its backfill's end obeys the DAG's pause, like any other.
    if rules.held_by_dag_pause(backfill, dag) or (dag.paused and state in rules.ENDED):
        return BackfillStatus(state, progress, Reason(Why.PAUSED).phrase)
    if dag.problem:
        return BackfillStatus(state, progress, dag.problem)
    return _with_held_task(tx, backfill, state, progress)


def check_action(tx: Transaction, backfill: Backfill, dag: Dag, action: str) -> None:
    """Raise if the action would be refused."""
    rules.next_state(backfill, dag, action)
    if action != "retry":
        return
    check_none_under_way(tx, backfill.dag_id, besides=backfill.id)
    if not backfills.retryable(tx, backfill):
        raise ConflictError(Phrase("Backfill {key} has no date that is still failed.", key=str(backfill.id)))


def check_none_under_way(tx: Transaction, dag_id: str, besides: int | None = None) -> None:
    others = [backfill for backfill in backfills.listing(tx, dag_id, under_way=True) if backfill.id != besides]
    if other := rules.blocking(others):
        raise ConflictError(
            Phrase("Backfill {key} of this DAG is under way. Wait for it, or cancel it.", key=str(other.id))
        )


def _with_held_task(tx: Transaction, backfill: Backfill, state: BackfillState, progress: Progress) -> BackfillStatus:
    """Find a task that waits for a person, or for an earlier run that this backfill is not working on."""
    active = {run.id: run for run in runs.of_backfill(tx, backfill.id, ACTIVE)}
    own_run_ids = {run.run_id for run in active.values()}
    for task in runs.waiting_because(tx, list(active), [Why.PREVIOUS_RUN, *NEED_A_PERSON], _MAX_EXAMINED):
        if task.reason and not (task.reason.code is Why.PREVIOUS_RUN and task.reason.subject in own_run_ids):
            text = Phrase("{task}: {cause}", task=wording.task_name(task), cause=task.reason.phrase)
            return BackfillStatus(state, progress, text, (active[task.run], task))
    return BackfillStatus(state, progress)
