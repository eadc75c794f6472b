"""Lists the scheduled runs of a DAG that fall due in a period, as on a server that is never late."""

from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from windward import timetables
from windward.engine import run_creation
from windward.model.errors import WindwardError
from windward.model.records import Dag
from windward.model.schedules import Continuous, Custom, DeltaTriggers, Interval, Timing
from windward.runner.failures import failure_from_exception
from windward.runner.timetables import next_run
from windward.sdk import dates, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.sdk.execution.callables import timeout
from windward.sdk.timetables import TimeRestriction
from windward.testing.simulate.results import NoteKind, Notes

#: How many runs of a custom timetable are stepped through on the way from its start date to the period.
MAX_RUNS_BEFORE_PERIOD = 5000


def due_intervals(
    dag: Dag, definition: DAG, start: datetime, end: datetime, limit: int, notes: Notes
) -> list[Interval]:
    """Return up to `limit` of the DAG's scheduled intervals that are due from `start` to `end`."""
    dag_id, timing = dag.dag_id, dag.spec.timing
    if isinstance(timing.schedule, Continuous):
        notes.add(dag_id, NoteKind.UNKNOWN, f"when {dag_id} runs, since each run begins as the last one ends.")
        return []
    if isinstance(timing.schedule, DeltaTriggers) and not timing.catchup and (timing.start or start) <= start:
        text = f"{dag_id} counts its time from when a server first sees it, which is taken to be at --from."
        notes.add(dag_id, NoteKind.ASSUMED, text)
    is_custom = isinstance(timing.schedule, Custom)
    due: list[Interval] = []
    seconds = runtime.settings().core.dagbag_import_timeout
    try:
        with timeout(seconds, f"it was still at work after {seconds:g} s"):
            for interval in _custom_intervals(definition, timing, start) if is_custom else _intervals(dag, start):
                if interval.due > end or len(due) == limit:
                    break
                if interval.due >= start:
                    due.append(interval)
    except (Exception, SystemExit, AirflowTaskTimeout) as error:
        failure = failure_from_exception(error)
        why = str(error) if isinstance(error, WindwardError) else f"{failure.location}: {failure}".removeprefix(": ")
        which = f"after {due[-1].due.isoformat()}" if due else "in the period"
        notes.add(dag_id, NoteKind.LEFT_OUT, f"the runs of {dag_id} {which}, since its timetable fails. {why}")
    return due


def _intervals(dag: Dag, start: datetime) -> Iterator[Interval]:
    """Yield the intervals of a built-in timetable, as if all runs that were due before `start` had been created."""
    timing, now = dag.spec.timing, start
    last = timetables.latest_due(timing, None, start - timetables.MICROSECOND) if timing.catchup else None
    while last := run_creation.next_interval(replace(dag, last_interval=last), now):
        yield last
        now = max(now, last.due)


def _custom_intervals(dag: DAG, timing: Timing, start: datetime) -> Iterator[Interval]:
    """Yield the intervals of a custom timetable, from near `start`."""
    earlier: list[Interval] = []
    for interval in _step_timetable(dag, timing.start or start, timing.end):
        if interval.due >= start or len(earlier) == MAX_RUNS_BEFORE_PERIOD:
            break
        earlier.append(interval)
    else:
        return
    if interval.due >= start and timing.start:
        yield interval
        yield from _step_timetable(dag, timing.start, timing.end, interval)
        return
    # Start again near the period, but far enough back for a run that begins before it and is due in it.
    longest = max(other.due - other.start for other in (*earlier, interval))
    earliest = max(start - longest, timing.start or start - longest)
    yield from _step_timetable(dag, earliest, timing.end)


def _step_timetable(
    dag: DAG, earliest: datetime, latest: datetime | None, last: Interval | None = None
) -> Iterator[Interval]:
    # With catchup=False the timetable would go by the real time.
    restriction = TimeRestriction(dates.convert_to_utc(earliest), dates.convert_to_utc(latest), catchup=True)
    while interval := next_run(dag, last, restriction):
        if last and interval.start <= last.start:
            raise WindwardError(f"It does not move forward from {last.start.isoformat()}.")
        yield interval
        last = interval
