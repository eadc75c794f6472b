"""A year of days, or for a DAG that runs more often a month of hours."""

from calendar import monthrange
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Literal

from babel.dates import format_date, format_skeleton
from fastapi import Response

from windward import timetables
from windward.model.access import Permission
from windward.model.records import Dag
from windward.model.schedules import DeltaIntervals, DeltaTriggers
from windward.model.states import RunState
from windward.queries import runs
from windward.web.core.security import requires
from windward.web.ui import links
from windward.web.ui.dags import page
from windward.web.ui.dags.selection import PageSelection
from windward.web.ui.view import CurrentView, View, ui_router

router = ui_router()

_WORST_FIRST = [RunState.FAILED, RunState.RUNNING, RunState.QUEUED, RunState.SUCCESS, "cancelled"]
_DAY, _HOUR = timedelta(days=1), timedelta(hours=1)


@dataclass(frozen=True)
class Cell:
    #: As the `from` and `to` of a form.
    first: str
    last: str
    counts: list[tuple[str, int]]
    #: If the schedule has a date here, but there is no run.
    lacks: Literal["planned", "missing"] | None
    link: str
    is_now: bool
    is_weekend: bool


@router.get("/dags/{dag_id}/calendar")
@requires(Permission.READ)
def calendar(view: CurrentView, dag_id: str) -> Response:
    focus, form, language = PageSelection.of(view, dag_id), view.form, view.words.language
    by_hour = (
        form.choice("by", ["hour", "day"] if _runs_within_a_day(focus.dag, view.ctx.now) else ["day", "hour"]) == "hour"
    )
    latest = (focus.run.logical_date or focus.run.run_after) if focus.run else view.ctx.now
    at = view.words.local(form.moment("at") or latest)
    if by_hour:
        start = date(at.year, at.month, 1)
        days = [start + number * _DAY for number in range(monthrange(at.year, at.month)[1])]
        rows = {
            format_skeleton("MEd", day, locale=language): [
                datetime(day.year, day.month, day.day, hour) for hour in range(24)
            ]
            for day in days
        }
        title, headings = format_skeleton("yMMMM", start, locale=language), [f"{hour:02}" for hour in range(24)]
    else:
        rows = {
            format_date(date(at.year, month, 1), "LLL", language): [
                datetime(at.year, month, day + 1) for day in range(monthrange(at.year, month)[1])
            ]
            for month in range(1, 13)
        }
        title, headings = str(at.year), [str(day + 1) for day in range(31)]
    walls = [wall for row in rows.values() for wall in row]
    cells = _cells(view, focus.dag, walls, _HOUR if by_hour else _DAY)
    return page.render_dag_tab(
        view,
        focus,
        "calendar",
        rows={name: [cells[wall] for wall in row] for name, row in rows.items()},
        title=title,
        headings=headings,
        by_hour=by_hour,
        earlier=(walls[0] - _DAY).date().isoformat(),
        later=(walls[-1] + _DAY).date().isoformat(),
    )


def _cells(view: View, dag: Dag, walls: list[datetime], size: timedelta) -> dict[datetime, Cell]:
    zone, now = view.words.zone, view.ctx.now

    def wall_of(moment: datetime) -> datetime:
        wall = moment.astimezone(zone).replace(tzinfo=None, minute=0, second=0, microsecond=0)
        return wall if size == _HOUR else wall.replace(hour=0)

    start, end = _in_utc(walls[0], zone), _in_utc(walls[-1] + size, zone)
    found: dict[datetime, list[tuple[str, str]]] = defaultdict(list)
    for moment, state, run_id in runs.states_by_date(view.ctx.tx, dag.dag_id, start, end):
        found[wall_of(moment)].append((state, run_id))
    dates, moment = {}, start
    while (tick := _first_date(dag, moment, now)) and tick < end:
        dates[wall_of(tick)] = tick
        moment = max(_in_utc(wall_of(tick) + size, zone), tick + timetables.MICROSECOND)
    coming = timetables.next_run(dag.spec.timing, dag.last_interval, now)
    # Without catch-up, the dates before the DAG's first scheduled run were never meant to have one.
    expected_from = start
    if not dag.spec.timing.catchup:
        expected_from = runs.first_scheduled_date(view.ctx.tx, dag.dag_id) or (coming.start if coming else end)

    def lack_at(wall: datetime) -> Literal["planned", "missing"] | None:
        if found[wall] or wall not in dates:
            return None
        if coming and wall >= wall_of(coming.start):
            return "planned"
        return "missing" if dates[wall] >= expected_from else None

    def cell(wall: datetime) -> Cell:
        counts = Counter(state for state, _ in found[wall])
        first, last = (
            (f"{wall:%Y-%m-%dT%H}:00", f"{wall:%Y-%m-%dT%H}:59") if size == _HOUR else [f"{wall:%Y-%m-%d}"] * 2
        )
        only = found[wall][0][1] if len(found[wall]) == 1 else None
        return Cell(
            first,
            last,
            [(state, counts[state]) for state in _WORST_FIRST if counts[state]],
            lack_at(wall),
            links.dag(dag.dag_id, run=only) if only else links.dag(dag.dag_id, "runs", from_=first, to=last),
            wall == wall_of(now),
            wall.weekday() > 4,
        )

    return {wall: cell(wall) for wall in walls}


def _first_date(dag: Dag, moment: datetime, now: datetime) -> datetime | None:
    """The schedule's first logical date from `moment` on."""
    timing, known = dag.spec.timing, dag.last_interval or dag.next_interval
    moment = max(moment, timing.start or (known.start if known else now))
    if delta := timetables.fixed_delta(timing.schedule):
        anchor = known.start if known else moment
        found: datetime | None = anchor - (anchor - moment) // delta * delta
    elif isinstance(timing.schedule, DeltaIntervals | DeltaTriggers):  # Months can only be counted from the start.
        every = timetables.runs_between(timing.schedule, timing.start or moment, datetime.max.replace(tzinfo=UTC))
        found = next((each.start for each in every if each.start >= moment), None)
    else:
        found = timetables.next_logical_date(timing.schedule, moment - timetables.MICROSECOND)
    return None if found and timing.end and found > timing.end else found


def _runs_within_a_day(dag: Dag, now: datetime) -> bool:
    ticks = [now]
    while len(ticks) < 4 and (tick := timetables.next_due_time(dag.spec.timing.schedule, ticks[-1])):
        ticks.append(tick)
    return any(later - earlier < _DAY - 2 * _HOUR for earlier, later in pairwise(ticks[1:]))


def _in_utc(wall: datetime, zone: tzinfo) -> datetime:
    return wall.replace(tzinfo=zone).astimezone(UTC)
