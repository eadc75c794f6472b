"""The Calendar tab: a year by day, or a month by hour for a DAG that runs more than once a day."""

from calendar import monthrange
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Literal, NamedTuple

from fastapi import Response

from windward import timetables
from windward.model.access import Permission
from windward.model.records import Dag
from windward.model.schedules import DeltaIntervalSchedule, DeltaTriggerSchedule
from windward.model.states import RunState
from windward.queries import runs
from windward.web.ui import links
from windward.web.ui.dags.page import PageSelection, render_dag_tab
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

_WORST_FIRST = [RunState.FAILED, RunState.RUNNING, RunState.QUEUED, RunState.SUCCESS, "cancelled"]
_DAY, _HOUR = timedelta(days=1), timedelta(hours=1)


class Cell(NamedTuple):
    """One day or hour of the calendar."""

    #: The start and the end of the cell's period, in the format of a form's `from` and `to`.
    first: str
    last: str
    #: How many runs it has in each state, worst first.
    counts: list[tuple[str, int]]
    #: Set if the schedule has a date here, but there is no run.
    absence: Literal["planned", "missing"] | None
    link: str
    is_now: bool
    is_weekend: bool


@router.get("/dags/{dag_id}/calendar", Permission.READ)
def calendar(view: CurrentView, dag_id: str) -> Response:
    from babel.dates import format_date, format_skeleton  # Babel is large, and few pages need it.

    selection, form, language = PageSelection.of(view, dag_id), view.form, view.i18n.language
    scales = ["hour", "day"] if _runs_more_than_daily(selection.dag, view.ctx.now) else ["day", "hour"]
    by_hour = form.choice("by", scales) == "hour"
    latest = (selection.run.logical_date or selection.run.run_after) if selection.run else view.ctx.now
    shown = view.i18n.to_local(form.timestamp("at") or latest)
    rows = {}
    if by_hour:
        days = _days_of_month(shown.year, shown.month)
        for day in days:
            rows[format_skeleton("MEd", day, locale=language)] = [day + hour * _HOUR for hour in range(24)]
        title, headings = format_skeleton("yMMMM", days[0], locale=language), [f"{hour:02}" for hour in range(24)]
    else:
        for month in range(1, 13):
            days = _days_of_month(shown.year, month)
            rows[format_date(days[0], "LLL", language)] = days
        title, headings = str(shown.year), [str(day + 1) for day in range(31)]
    slots = [slot for row in rows.values() for slot in row]
    cells = _cells(view, selection.dag, slots, _HOUR if by_hour else _DAY)
    return render_dag_tab(
        view,
        selection,
        "calendar",
        rows={name: [cells[slot] for slot in row] for name, row in rows.items()},
        title=title,
        headings=headings,
        by_hour=by_hour,
        earlier=(slots[0] - _DAY).date().isoformat(),
        later=(slots[-1] + _DAY).date().isoformat(),
    )


def _days_of_month(year: int, month: int) -> list[datetime]:
    return [datetime(year, month, day + 1) for day in range(monthrange(year, month)[1])]


def _cells(view: View, dag: Dag, slots: list[datetime], size: timedelta) -> dict[datetime, Cell]:
    """Return a cell for each slot, which is the naive local time at which a day or an hour starts."""
    zone, now = view.i18n.zone, view.ctx.now

    def slot_of(moment: datetime) -> datetime:
        slot = moment.astimezone(zone).replace(tzinfo=None, minute=0, second=0, microsecond=0)
        return slot if size == _HOUR else slot.replace(hour=0)

    start, end = _in_utc(slots[0], zone), _in_utc(slots[-1] + size, zone)
    found: dict[datetime, list[tuple[str, str]]] = defaultdict(list)
    for moment, state, run_id in runs.states_by_date(view.ctx.tx, dag.dag_id, start, end):
        found[slot_of(moment)].append((state, run_id))
    dates, moment = {}, start
    while (tick := _first_logical_date(dag, moment, now)) and tick < end:
        dates[slot_of(tick)] = tick
        moment = max(_in_utc(slot_of(tick) + size, zone), tick + timetables.MICROSECOND)
    upcoming = timetables.next_run(dag.spec.timing, dag.last_interval, now)
    # Without catch-up, the dates before the DAG's first scheduled run were never meant to have one.
    expected_from = start
    if not dag.spec.timing.catchup:
        expected_from = runs.first_scheduled_date(view.ctx.tx, dag.dag_id) or (upcoming.start if upcoming else end)

    def absence_at(slot: datetime) -> Literal["planned", "missing"] | None:
        if found[slot] or slot not in dates:
            return None
        if upcoming and slot >= slot_of(upcoming.start):
            return "planned"
        return "missing" if dates[slot] >= expected_from else None

    def cell(slot: datetime) -> Cell:
        counts = Counter(state for state, _ in found[slot])
        first = last = f"{slot:%Y-%m-%d}"
        if size == _HOUR:
            first, last = f"{slot:%Y-%m-%dT%H}:00", f"{slot:%Y-%m-%dT%H}:59"
        if len(found[slot]) == 1:
            link = links.dag(dag.dag_id, run=found[slot][0][1])
        else:
            link = links.dag(dag.dag_id, "runs", from_=first, to=last)
        by_state = [(state, counts[state]) for state in _WORST_FIRST if counts[state]]
        return Cell(first, last, by_state, absence_at(slot), link, slot == slot_of(now), slot.weekday() > 4)

    return {slot: cell(slot) for slot in slots}


def _first_logical_date(dag: Dag, moment: datetime, now: datetime) -> datetime | None:
    """Return the schedule's first logical date at or after `moment`, within the DAG's start and end dates."""
    timing, known = dag.spec.timing, dag.last_interval or dag.next_interval
    moment = max(moment, timing.start or (known.start if known else now))
    if delta := timetables.fixed_delta(timing.schedule):
        anchor = known.start if known else moment
        found: datetime | None = anchor - (anchor - moment) // delta * delta
    elif isinstance(timing.schedule, DeltaIntervalSchedule | DeltaTriggerSchedule):
        # Months can only be counted from the start.
        intervals = timetables.runs_between(timing.schedule, timing.start or moment, datetime.max.replace(tzinfo=UTC))
        found = next((interval.start for interval in intervals if interval.start >= moment), None)
    else:
        found = timetables.next_logical_date(timing.schedule, moment - timetables.MICROSECOND)
    return None if found and timing.end and found > timing.end else found


def _runs_more_than_daily(dag: Dag, now: datetime) -> bool:
    ticks = [now]
    while len(ticks) < 4 and (tick := timetables.next_due_time(dag.spec.timing.schedule, ticks[-1])):
        ticks.append(tick)
    return any(later - earlier < _DAY - 2 * _HOUR for earlier, later in pairwise(ticks[1:]))


def _in_utc(slot: datetime, zone: tzinfo) -> datetime:
    return slot.replace(tzinfo=zone).astimezone(UTC)
