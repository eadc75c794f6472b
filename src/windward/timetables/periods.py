"""The stretch of time that a run stands for, so that runs of different schedules can be lined up.

A schedule's periods lie end to end. A run whose interval has no length stands for the time since the tick before.
"""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from windward.model.schedules import DeltaIntervals, DeltaTriggers, Schedule
from windward.timetables.datetimes import plus
from windward.timetables.runs import TriggerSchedule, fixed_delta, interval_ending_at, interval_length
from windward.timetables.ticks import PeriodicSchedule, ticks_of

#: Where the period of a schedule's very first tick starts.
_DAWN = datetime(1, 1, 2, tzinfo=UTC)
#: The same periods are asked for at each change of a run that is waited for, and a cron is slow to give them.
_KEPT = 16_384


class Period(NamedTuple):
    start: datetime
    end: datetime


def period_of(schedule: Schedule, start: datetime, end: datetime) -> Period:
    """Of a run with that data interval. One that has no length gets the schedule's last whole period, if it has any."""
    if start < end or not isinstance(schedule, PeriodicSchedule):
        return Period(start, end)
    ticks = ticks_of(schedule)
    last = ticks.at_or_before(end)
    first = last and ticks.before(last)
    return Period(first, last) if first and last else Period(end, end)


@lru_cache(maxsize=_KEPT)
def scheduled_period(schedule: Schedule, start: datetime, end: datetime) -> Period:
    """The part of its schedule that a scheduled run takes up, however far its data interval reaches back."""
    if not isinstance(schedule, PeriodicSchedule) or (start < end and not isinstance(schedule, TriggerSchedule)):
        return Period(start, end)
    return Period(ticks_of(schedule).before(end) or _DAWN, end)


@lru_cache(maxsize=_KEPT)
def period_containing(schedule: PeriodicSchedule, moment: datetime, anchor: datetime) -> Period | None:
    """None after the last tick. A delta has no ticks of its own, and counts them from `anchor`."""
    ticks = ticks_of(schedule)
    start = anchor
    if not is_delta_schedule(schedule):
        start = ticks.at_or_before(moment) or _DAWN
    elif delta := fixed_delta(schedule):
        start += (moment - anchor) // delta * delta
    else:
        while start > moment and (earlier := ticks.before(start)) and earlier < start:
            start = earlier
        while (later := ticks.after(start)) and later <= moment:
            start = later
    end = ticks.after(start if is_delta_schedule(schedule) else moment)
    return Period(start, end) if end else None


def logical_date_for(schedule: Schedule, period: Period) -> datetime:
    """The logical date of the run that the schedule makes for one of its periods."""
    return interval_ending_at(schedule, period.end).start if isinstance(schedule, TriggerSchedule) else period.start


def schedule_time_for(schedule: Schedule, period: Period) -> datetime:
    """The moment of a period that has to lie between the DAG's start and end for it to get a run."""
    return period.end if isinstance(schedule, TriggerSchedule) else period.start


def period_for_logical_date(schedule: PeriodicSchedule, date: datetime, anchor: datetime) -> Period | None:
    """The period whose run has the latest logical date that is not after `date`."""
    if not isinstance(schedule, TriggerSchedule):
        return period_containing(schedule, date, anchor)
    due = plus(date, interval_length(schedule))
    coming = period_containing(schedule, due, anchor)
    tick = coming.start if coming else ticks_of(schedule).at_or_before(due)
    return scheduled_period(schedule, tick, tick) if tick and tick != _DAWN else None


def is_delta_schedule(schedule: Schedule) -> bool:
    """Whether its dates depend on when it began."""
    return isinstance(schedule, DeltaIntervals | DeltaTriggers)
