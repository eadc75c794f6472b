"""What unpausing a DAG would start. The sender works this out, since a custom timetable needs a runner."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec.structs import replace

from windward import timetables
from windward.engine import run_creation
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.plans import Plan
from windward.model.records import Dag
from windward.model.schedules import Backlog, Custom, Interval
from windward.model.states import RunType
from windward.protocol.commands import SetPaused
from windward.protocol.jobs import CountDue, DueRuns
from windward.queries import plans, summaries
from windward.settings import Settings
from windward.store import backfills
from windward.store.db.database import Store, Transaction

CatchUp = Literal["as_specified", "latest", "none"]

#: How long a custom timetable may count its due runs while somebody waits for a preview.
COUNT_SECONDS = 5.0


@dataclass(frozen=True)
class UnpausePreview:
    #: All the runs that are due, whichever of them are chosen.
    due: Backlog | None
    #: What would start, with the choice that was made.
    plan: Plan
    #: The first run that is not due yet.
    upcoming: Interval | None
    command: SetPaused


def preview(
    store: Store, settings: Settings, dag: Dag, catch_up: CatchUp, now: datetime, most: int = plans.MAX_RUNS
) -> UnpausePreview:
    """Return what unpausing would do, and the command that does it. The plan lists up to `most` due runs."""
    if isinstance(dag.spec.timing.schedule, Custom):
        return _preview_custom(store, settings, dag, catch_up, now, most)
    timing, last = dag.spec.timing, dag.last_interval
    after_all = timetables.last_skipped(timing, last, now, keep_latest=False)
    if catch_up != "as_specified":
        last = timetables.last_skipped(timing, last, now, keep_latest=catch_up == "latest")
    with store.read() as tx:
        plan = plans.plan_unpause(
            tx, dag.dag_id, now, most, plans.upcoming_intervals(replace(dag, last_interval=last), now)
        )
        due = runs_due(tx, dag, now)
    upcoming = next(plans.upcoming_intervals(replace(dag, last_interval=after_all), now), None)
    return UnpausePreview(due, plan, upcoming, SetPaused([dag.dag_id], False, catch_up))


def runs_due(tx: Transaction, dag: Dag, now: datetime, counted: DueRuns | None = None) -> Backlog | None:
    """Return the runs that are due, less the dates that have a whole run already.

    For a custom timetable they are those that a runner has just `counted`, or else counted at the last load.
    """
    if dag.problem or not run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return None
    if isinstance(dag.spec.timing.schedule, Custom):
        due = counted.backlog if counted else dag.backlog
    else:
        due = timetables.backlog(dag.spec.timing, dag.last_interval, now)
    if not due:
        return None
    triggered = summaries.triggered_dates(tx, dag.dag_id, due.first.start, due.last.start)
    listed = {interval.start for interval in (due.first, due.last, *(counted.listed if counted else ()))}
    taken = sum(date in listed or _is_on_schedule(dag, due, date) for date in triggered)
    taken += backfills.count_complete_runs(tx, dag.dag_id, due.first.start, due.last.start)
    return due._replace(runs=max(due.runs - taken, 0)) if due.runs > taken or due.truncated else None


def _is_on_schedule(dag: Dag, due: Backlog, date: datetime) -> bool:
    schedule = dag.spec.timing.schedule
    if delta := timetables.fixed_delta(schedule):
        return not (date - due.first.start) % delta
    return timetables.next_logical_date(schedule, date - timetables.MICROSECOND) == date


def _preview_custom(
    store: Store, settings: Settings, dag: Dag, catch_up: CatchUp, now: datetime, most: int
) -> UnpausePreview:
    from windward import client  # Slow to import, and few DAGs have a timetable of their own.

    counted = DueRuns()
    if not dag.problem and run_creation.allows_run_type(dag, RunType.SCHEDULED):
        counted = client.due_runs(
            store, settings, dag, CountDue(until=now, seconds=COUNT_SECONDS, listed=plans.MAX_RUNS + 1)
        )
    if catch_up != "as_specified" and dag.problem:
        raise WindwardError(
            Phrase("Its timetable cannot say which runs to skip, since {problem}.", problem=dag.problem)
        )
    if catch_up != "as_specified" and counted.backlog and not counted.latest:
        raise WindwardError(
            Phrase("Its timetable is too slow to reach the latest run. Move its start_date forward instead.")
        )
    chosen = {"as_specified": counted.listed, "latest": [counted.latest] if counted.latest else [], "none": []}
    with store.read() as tx:
        plan = plans.plan_unpause(tx, dag.dag_id, now, most, chosen[catch_up])
        due = runs_due(tx, dag, now, counted)
    if catch_up == "as_specified" and due and due.truncated:
        plan = replace(plan, truncated=True)
    return UnpausePreview(due, plan, counted.upcoming, SetPaused([dag.dag_id], False, catch_up, counted.latest))
