"""Periods: the stretches of time that runs stand for, used to match the runs of different schedules.

A schedule's periods have no gaps or overlaps. A run with an empty interval stands for the time since the previous tick.
"""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from windward.model.schedules import Schedule
from windward.timetables.datetimes import plus
from windward.timetables.runs import TriggerSchedule, fixed_delta, interval_ending_at, interval_length
from windward.timetables.ticks import DeltaSchedule, PeriodicSchedule, ticks_of

#: The start of the period that ends at a schedule's first tick.
_EARLIEST = datetime(1, 1, 2, tzinfo=UTC)
#: The same periods are needed whenever an awaited run changes, and computing them from a cron is slow.
_CACHE_SIZE = 16_384


class Period(NamedTuple):
    """The stretch of time that a run stands for."""

    start: datetime
    end: datetime


def period_of(schedule: Schedule, start: datetime, end: datetime) -> Period:
    """Return the period of a run with this data interval. For an empty one, that is the last complete period."""
    if start < end or not isinstance(schedule, PeriodicSchedule):
        return Period(start, end)
    ticks = ticks_of(schedule)
    last = ticks.at_or_before(end)
    first = last and ticks.before(last)
    return Period(first, last) if first and last else Period(end, end)


@lru_cache(maxsize=_CACHE_SIZE)
def scheduled_period(schedule: Schedule, start: datetime, end: datetime) -> Period:
    """Return a scheduled run's period between two ticks, however far back its data interval reaches."""
    if not isinstance(schedule, PeriodicSchedule) or (start < end and not isinstance(schedule, TriggerSchedule)):
        return Period(start, end)
    return Period(ticks_of(schedule).before(end) or _EARLIEST, end)


@lru_cache(maxsize=_CACHE_SIZE)
def period_containing(schedule: PeriodicSchedule, moment: datetime, anchor: datetime) -> Period | None:
    """Return the period containing `moment`, or None after the last tick. A delta is counted from `anchor`."""
    ticks = ticks_of(schedule)
    start = anchor
    if not is_delta_schedule(schedule):
        start = ticks.at_or_before(moment) or _EARLIEST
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
    """Return the logical date of the run that the schedule makes for a period."""
    return interval_ending_at(schedule, period.end).start if isinstance(schedule, TriggerSchedule) else period.start


def schedule_time_for(schedule: Schedule, period: Period) -> datetime:
    """Return the time that must be between the DAG's start and end dates for a period to get a run."""
    return period.end if isinstance(schedule, TriggerSchedule) else period.start


def period_for_logical_date(schedule: PeriodicSchedule, date: datetime, anchor: datetime) -> Period | None:
    """Return the period of the run with the latest logical date that is not after `date`."""
    if not isinstance(schedule, TriggerSchedule):
        return period_containing(schedule, date, anchor)
    due = plus(date, interval_length(schedule))
    following = period_containing(schedule, due, anchor)
    tick = following.start if following else ticks_of(schedule).at_or_before(due)
    return scheduled_period(schedule, tick, tick) if tick and tick != _EARLIEST else None


def is_delta_schedule(schedule: Schedule) -> bool:
    """Return whether the schedule is a delta, whose dates depend on when it started."""
    return isinstance(schedule, DeltaSchedule)
