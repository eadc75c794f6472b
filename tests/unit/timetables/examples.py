"""Helpers that write dates briefly and list a schedule's runs."""

from datetime import UTC, datetime

from windward.model.schedules import Interval, Timing
from windward.timetables import next_run


def utc(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def interval(start: str, end: str | None = None) -> Interval:
    return Interval(utc(start), utc(end or start))


def runs_of(timing: Timing, now: datetime, count: int, last: Interval | None = None) -> list[Interval]:
    """Return the next `count` runs with the clock stopped at `now`, or fewer if the schedule ends."""
    runs: list[Interval] = []
    while len(runs) < count and (last := next_run(timing, last, now)):
        runs.append(last)
    return runs
