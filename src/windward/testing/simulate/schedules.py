"""The scheduled runs that fall due in a period, on a server that is never late."""

from collections.abc import Iterator
from datetime import datetime

from windward import timetables
from windward.model.errors import WindwardError
from windward.model.schedules import Continuous, Custom, DeltaTriggers, Interval, Timing
from windward.runner.failures import failure_from_exception
from windward.runner.timetables import next_run
from windward.sdk import dates, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.sdk.execution.callables import timeout
from windward.sdk.timetables import TimeRestriction
from windward.testing.simulate.results import NoteKind, Notes

#: How many runs of a user's own timetable are stepped through on the way from its start date to the period.
MAX_APPROACH = 5000


def due_in(dag: DAG, timing: Timing, start: datetime, end: datetime, most: int, notes: Notes) -> list[Interval]:
    """No more than `most` of them."""
    if isinstance(timing.schedule, Continuous):
        notes.add(dag.dag_id, NoteKind.UNKNOWN, f"when {dag.dag_id} runs, since each run begins as the last one ends.")
        return []
    if isinstance(timing.schedule, DeltaTriggers) and not timing.catchup and (timing.start or start) <= start:
        text = f"{dag.dag_id} counts its time from when a server first sees it, which is taken to be at --from."
        notes.add(dag.dag_id, NoteKind.ASSUMED, text)
    found: list[Interval] = []
    limit = runtime.settings().core.dagbag_import_timeout
    try:
        with timeout(limit, f"it was still at work after {limit:g} s"):
            for run in _own(dag, timing, start) if isinstance(timing.schedule, Custom) else _built_in(timing, start):
                if run.due > end or len(found) == most:
                    break
                found += [run] if run.due >= start else []
    except (Exception, SystemExit, AirflowTaskTimeout) as error:
        failure = failure_from_exception(error)
        why = str(error) if isinstance(error, WindwardError) else f"{failure.location}: {failure}".removeprefix(": ")
        which = f"after {found[-1].due.isoformat()}" if found else "in the period"
        notes.add(dag.dag_id, NoteKind.LEFT_OUT, f"the runs of {dag.dag_id} {which}, since its timetable fails. {why}")
    return found


def _built_in(timing: Timing, start: datetime) -> Iterator[Interval]:
    now, last = start, timetables.latest_due(timing, None, start - timetables.MICROSECOND) if timing.catchup else None
    while last := timetables.next_run(timing, last, now):
        yield last
        now = max(now, last.due)


def _own(dag: DAG, timing: Timing, start: datetime) -> Iterator[Interval]:
    """It is told to catch up, since otherwise it would go by the real time."""
    before: list[Interval] = []
    for run in _stepped(dag, timing.start or start, timing.end):
        if run.due >= start or len(before) == MAX_APPROACH:
            break
        before.append(run)
    else:
        return
    if run.due >= start and timing.start:
        yield run
        yield from _stepped(dag, timing.start, timing.end, run)
        return
    # From near the period, but far enough back for a run that began before it and falls due in it.
    reach = max(each.due - each.start for each in (*before, run))
    earliest = max(start - reach, timing.start or start - reach)
    yield from _stepped(dag, earliest, timing.end)


def _stepped(dag: DAG, earliest: datetime, latest: datetime | None, last: Interval | None = None) -> Iterator[Interval]:
    limits = TimeRestriction(dates.convert_to_utc(earliest), dates.convert_to_utc(latest), catchup=True)
    while run := next_run(dag, last, limits):
        if last and run.start <= last.start:
            raise WindwardError(f"It does not move forward from {last.start.isoformat()}.")
        yield (last := run)
