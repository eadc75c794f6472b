"""Why a DAG will get no run for a date, and what a sensor that waits for that date should ask for instead."""

from datetime import datetime, timedelta

from windward import timetables
from windward.engine import covering
from windward.engine.covering import Absence
from windward.model.phrases import Phrase
from windward.model.records import Backfill, Dag, Run
from windward.model.schedules import Never, Once, Schedule
from windward.scheduler import queries, wording
from windward.store import backfills, dags, runs
from windward.store.database import Transaction
from windward.timetables import periods
from windward.timetables.ticks import Periodic


def backfill_of(tx: Transaction, dag_id: str) -> Backfill | None:
    """The one that may still make runs."""
    under_way = backfills.listing(tx, under_way=True)
    return next((each for each in under_way if each.dag_id == dag_id and not each.cancelled), None)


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
            absence, fix = Absence.OFF_SCHEDULE, _fitting_delta(tx, schedule, date, anchor, waiter)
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
    mentions = (each for other in queries.current_dags(tx) for each in other.spec.mentions)
    return any((each.kind, each.name) == ("triggers", dag.dag_id) for each in mentions)


def _fitting_delta(tx: Transaction, schedule: Periodic, date: datetime, anchor: datetime, waiter: Run) -> Phrase | None:
    def dated(moment: datetime) -> datetime | None:
        period = periods.period_dated(schedule, moment, anchor)
        return period and periods.date_for(schedule, period)

    own, before = waiter.logical_date or waiter.run_after, dated(date)
    after = timetables.following(schedule, before or date)
    # A later date than its own would have the sensor wait for a run that is not due yet.
    choices = [each for each in (before, after if after and (after <= own or not before) else None) if each]
    if not choices:
        return None
    delta = own - min(choices, key=lambda each: abs(each - date))
    waiting = dags.named(tx, waiter.dag_id)
    others = _some_dates(waiting.spec.timing.schedule, own) if waiting and waiter.run_type in covering.PLANNED else None
    if others is not None and all(dated(each - delta) == each - delta for each in others):
        return Phrase("execution_delta={delta} would fit", delta=_written(delta))
    return Phrase("execution_delta={delta} would fit this run but not all, so use WaitFor", delta=_written(delta))


def _some_dates(schedule: Schedule, own: datetime) -> list[datetime]:
    """The next few, and one in each season, since only one of two zones may change its clocks."""
    found = [own]
    while len(found) < 8 and (date := timetables.following(schedule, found[-1])):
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
