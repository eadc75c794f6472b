"""Crons whose runs each make one partition, named for a tick."""

from collections.abc import Iterator
from datetime import UTC, datetime

from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.model.schedules import CronTriggers, Interval
from windward.timetables.ticks import ticks_of
from windward.timetables.zones import tzinfo_of


def partition_made_at(schedule: CronTriggers, tick: datetime) -> Interval | None:
    """None if its partition would lie beyond the cron's first or last tick."""
    date = _shifted(schedule, tick, schedule.partition_offset)
    return _run(schedule, tick, date) if date else None


def partitions_between(schedule: CronTriggers, start: datetime, end: datetime, now: datetime) -> Iterator[Interval]:
    """Those that the schedule would have made by `now`. The two ends are wall times, as keys are."""
    ticks, zone = ticks_of(schedule), tzinfo_of(schedule.zone)
    date = ticks.at_or_after(start.replace(tzinfo=zone).astimezone(UTC))
    while date and date.astimezone(zone).replace(tzinfo=UTC) <= end:
        if (_shifted(schedule, date, -schedule.partition_offset) or date) > now:
            return
        yield _run(schedule, min(date, now), date)
        date = ticks.after(date)


def partition_date(schedule: CronTriggers, key: str) -> datetime:
    try:
        date = datetime.strptime(key, schedule.key_format or "")
        return date.replace(tzinfo=date.tzinfo or tzinfo_of(schedule.zone), fold=1).astimezone(UTC)
    except (ValueError, OverflowError):
        raise WindwardError(
            Phrase(
                "The partition key {key!r} is not a date in the timetable's key_format. Write it as {key_format}.",
                key=key,
                key_format=schedule.key_format,
            )
        ) from None


def _run(schedule: CronTriggers, due: datetime, date: datetime) -> Interval:
    key = date.astimezone(tzinfo_of(schedule.zone)).strftime(schedule.key_format or "")
    return Interval(due, due, partition_key=key, partition_date=date, dated=False)


def _shifted(schedule: CronTriggers, tick: datetime, count: int) -> datetime | None:
    ticks = ticks_of(schedule)
    step = ticks.after if count > 0 else ticks.before
    moved: datetime | None = tick
    for _ in range(abs(count)):
        moved = moved and step(moved)
    return moved
