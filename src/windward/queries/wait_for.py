"""Why a DAG will get no run for a date, and what a sensor that waits for that date should ask for instead."""

from datetime import datetime, timedelta

from windward import timetables
from windward.engine import covering
from windward.engine.backfills import blocking
from windward.engine.covering import Absence
from windward.model.phrases import Phrase
from windward.model.records import Backfill, Dag, Run
from windward.model.schedules import Never, Once, Schedule
from windward.scheduler.reading import visibility, wording
from windward.store import backfills, dags, runs
from windward.store.database import Transaction
from windward.timetables import periods
from windward.timetables.ticks import Periodic


def backfill_of(tx: Transaction, dag_id: str) -> Backfill | None:
    """The one that may still make runs."""
    return blocking(backfills.listing(tx, dag_id, under_way=True))


def cause(dag: Dag, absence: Absence) -> Phrase:
    return {
        Absence.OFF_SCHEDULE: Phrase(
            "that is off its schedule, {schedule}", schedule=wording.schedule(dag.spec.timing)
        ),
        Absence.BEFORE_START: Phrase("that is before its start_date"),
        Absence.AFTER_END: Phrase("that is after the end of its schedule"),
        Absence.PASSED: Phrase("its schedule has passed that date by, or the run was deleted"),
        Absence.UNSCHEDULED: Phrase("it has no schedule"),
    }[absence]


def remedy(dag: Dag, date: datetime) -> tuple[str, ...]:
    """The words of a command that makes the run."""
    when = date.isoformat()
    if timetables.is_periodic(dag.spec.timing.schedule):
        return "backfill", "create", "--dag-id", dag.dag_id, "--from-date", when, "--to-date", when
    return "dags", "trigger", dag.dag_id, "--logical-date", when


def explain(tx: Transaction, dag: Dag, date: datetime, waiter: Run) -> tuple[Phrase, tuple[str, ...]] | None:
    """With a command that would help. None if the run, which is missing, may yet come."""
    timing, schedule = dag.spec.timing, dag.spec.timing.schedule
    absence, fix = None, None
    if isinstance(schedule, Periodic):
        anchor = covering.anchor_of(dag, date, runs.around(tx, dag.dag_id, date, date))
        period = periods.period_dated(schedule, date, anchor)
        if period and periods.date_for(schedule, period) == date:
            absence = covering.absence(dag, period, backfill_of(tx, dag.dag_id))
        else:
            waiting = dags.named(tx, waiter.dag_id) if waiter.run_type in covering.PLANNED else None
            own = waiter.logical_date or waiter.run_after
            absence, fix = Absence.OFF_SCHEDULE, _fitting_delta(schedule, date, anchor, own, waiting)
    elif isinstance(schedule, Once) and not (dag.next_interval and dag.next_interval.start == date):
        absence = Absence.OFF_SCHEDULE
    elif isinstance(schedule, Never) and not timing.assets:
        absence = Absence.UNSCHEDULED
    if not absence or (absence in (Absence.OFF_SCHEDULE, Absence.UNSCHEDULED) and _is_triggered(tx, dag) and not fix):
        return None
    if fix:
        return Phrase("it never runs for {date}; {fix}", date=date, fix=fix), ()
    text = Phrase("it will get no run for {date}: {cause}", date=date, cause=cause(dag, absence))
    return text, remedy(dag, date)


def _is_triggered(tx: Transaction, dag: Dag) -> bool:
    every = [*dags.every(tx), *visibility.hidden_dags(tx).values()]
    mentions = (each for other in every if not other.removed_at for each in other.spec.references)
    return any((each.kind, each.name) == ("triggers", dag.dag_id) for each in mentions)


def misfit(waiting: Dag, other: Dag, delta: timedelta) -> str | None:
    """If none of the dates that a sensor will ask for is on the other DAG's schedule: what would fit."""
    own, theirs = waiting.spec.timing.schedule, other.spec.timing.schedule
    if not (
        isinstance(own, Periodic) and isinstance(theirs, Periodic) and waiting.next_interval and other.next_interval
    ):
        return None
    first, other_first = waiting.next_interval.start, other.next_interval.start
    own_anchor, anchor = waiting.next_interval.due, other.next_interval.due
    # From both sides, since either schedule may be the rarer one.
    if any(_dated(theirs, each - delta, anchor) == each - delta for each in _some_dates(own, first, 60)) or any(
        _dated(own, each + delta, own_anchor) == each + delta for each in _some_dates(theirs, other_first, 60)
    ):
        return None
    return str(_fitting_delta(theirs, first - delta, anchor, first, waiting) or "use WaitFor")


def _dated(schedule: Periodic, moment: datetime, anchor: datetime) -> datetime | None:
    period = periods.period_dated(schedule, moment, anchor)
    return period and periods.date_for(schedule, period)


def _fitting_delta(
    schedule: Periodic, date: datetime, anchor: datetime, own: datetime, waiting: Dag | None
) -> Phrase | None:
    """`own` is the date of the run that waits. `waiting` is its DAG, if its schedule made it."""
    before = _dated(schedule, date, anchor)
    after = timetables.following(schedule, before or date)
    # A later date than its own would have the sensor wait for a run that is not due yet.
    choices = [each for each in (before, after if after and (after <= own or not before) else None) if each]
    if not choices:
        return None
    delta = own - min(choices, key=lambda each: abs(each - date))
    others = _some_dates(waiting.spec.timing.schedule, own) if waiting else None
    if others is not None and all(_dated(schedule, each - delta, anchor) == each - delta for each in others):
        return Phrase("execution_delta={delta} would fit", delta=_written(delta))
    return Phrase("execution_delta={delta} would fit this run but not all, so use WaitFor", delta=_written(delta))


def _some_dates(schedule: Schedule, own: datetime, count: int = 8) -> list[datetime]:
    """The next few, and one in each season, since only one of two zones may change its clocks."""
    found = [own]
    while len(found) < count and (date := timetables.following(schedule, found[-1])):
        found.append(date)
    seasons = () if periods.floats(schedule) else (own + timedelta(days) for days in (91, 182, 273))
    return [*found, *filter(None, (timetables.following(schedule, each) for each in seasons))]


def _written(delta: timedelta) -> str:
    size, sign = abs(delta), "-" * (delta < timedelta(0))
    parts = {
        "days": size.days,
        "hours": size.seconds // 3600,
        "minutes": size.seconds // 60 % 60,
        "seconds": size.seconds % 60,
        "microseconds": size.microseconds,
    }
    return f"{sign}timedelta({', '.join(f'{name}={value}' for name, value in parts.items() if value) or 0})"
