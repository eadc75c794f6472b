"""Compute ticks: the times at which a cron expression, a delta or a list of events fires."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import product

from windward.model import schedules
from windward.model.schedules import CronIntervalSchedule, CronTriggerSchedule, Events, Span, Zone
from windward.timetables.datetimes import MICROSECOND, clock_change_near, minus, offsets_near, plus, tzinfo_of

PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@quarterly": "0 0 1 */3 *",
    "@yearly": "0 0 1 1 *",
}
ALL_PRESETS = PRESETS | {"@midnight": PRESETS["@daily"], "@annually": PRESETS["@yearly"]}

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_NAME_NUMBERS = {name: str(number) for number, name in (*enumerate(_MONTHS, 1), *enumerate(_WEEKDAYS))}
_RANGE = re.compile(r"(?<![^,])(\w+)-(\w+)(?:/0*[1-9]\d*)?(?![^,#])")
#: The year field runs from 1970 to 2099, so no two ticks lie further apart.
_YEARS_TO_SEARCH = 130

CronSchedule = CronIntervalSchedule | CronTriggerSchedule
PeriodicSchedule = CronSchedule | schedules.DeltaIntervalSchedule | schedules.DeltaTriggerSchedule | Events

#: The scheduler always reaches a tick slightly late. A tick does not count as missed until this much later.
GRACE = timedelta(minutes=1)


class Cron:
    """A parsed cron expression. It works on naive wall-clock times, because croniter's zones duplicate some ticks."""

    def __init__(self, text: str) -> None:
        from croniter import croniter  # Slow to import, and most commands never get here.

        self._parsed = croniter(" ".join(cron_fields(text)), 0, max_years_between_matches=_YEARS_TO_SEARCH)
        self.fires_every_hour = self._parsed.expanded[1] == ["*"]

    def after(self, wall: datetime) -> Iterator[datetime]:
        """Yield the matching times later than `wall`, nearest first."""
        return self._matches(wall, backwards=False)

    def before(self, wall: datetime) -> Iterator[datetime]:
        """Yield the matching times earlier than `wall`, nearest first."""
        return self._matches(wall, backwards=True)

    def count(self, first: datetime, last: datetime) -> int:
        """Count the matching times from `first` to `last`, without visiting every one."""
        minutes, hours, *dates = self._parsed.expanded[:5]
        seconds, *years = self._parsed.expanded[5:] or [[0]]
        fields = ((hours, 24), (minutes, 60), (seconds, 60))
        times = list(product(*(range(size) if values == ["*"] else sorted(values) for values, size in fields)))
        if all(values == ["*"] for values in (*dates, *years)):
            days = (last.date() - first.date()).days + 1
        else:
            days, day = 1, first
            while (day := next(self.after(datetime.combine(day, time(23, 59, 59))), datetime.max)) <= last:
                days += 1
        before = bisect_left(times, (first.hour, first.minute, first.second))
        return (days - 1) * len(times) - before + bisect_right(times, (last.hour, last.minute, last.second))

    def _matches(self, wall: datetime, *, backwards: bool) -> Iterator[datetime]:
        # croniter keeps time as a float, which loses microseconds in later centuries.
        match: datetime | None = wall.replace(microsecond=500_000 if wall.microsecond else 0)
        while match := self._nearest(match, backwards):
            yield match

    @lru_cache(maxsize=4096)  # noqa: B019 - `parse_cron` keeps these objects anyway.
    def _nearest(self, wall: datetime, backwards: bool) -> datetime | None:
        """Return the nearest matching time. It is cached, since many DAGs share a cron and fall due together."""
        from croniter import CroniterBadDateError

        cursor = copy(self._parsed)  # It remembers its position, and threads share this object.
        try:
            nearest: datetime = (cursor.get_prev if backwards else cursor.get_next)(datetime, start_time=wall)
        except CroniterBadDateError:
            return None
        return nearest


class Ticks(ABC):
    """The times at which a schedule fires. Each method returns the nearest matching tick, or None."""

    @abstractmethod
    def after(self, moment: datetime) -> datetime | None: ...

    @abstractmethod
    def before(self, moment: datetime) -> datetime | None: ...

    def at_or_after(self, moment: datetime) -> datetime | None:
        return self.after(moment - MICROSECOND)

    def at_or_before(self, moment: datetime) -> datetime | None:
        return self.before(moment + MICROSECOND)


@dataclass(frozen=True)
class CronTicks(Ticks):
    """The ticks of a cron in a time zone. They are in wall-clock order, so a search can stop at the first match."""

    cron: Cron
    tz: tzinfo
    #: Which pass of a repeated wall time counts, as in `datetime.fold`.
    fold: int

    def after(self, moment: datetime) -> datetime | None:
        walls = self.cron.after(min(self._wall_times_near(moment)))
        return next((tick for tick in self._ticks_at(walls) if tick > moment), None)

    def before(self, moment: datetime) -> datetime | None:
        walls = self.cron.before(max(self._wall_times_near(moment)))
        return next((tick for tick in self._ticks_at(walls) if tick < moment), None)

    def _wall_times_near(self, moment: datetime) -> list[datetime]:
        """Return `moment` as wall-clock times, using the offsets before and after any nearby clock change."""
        return [moment.replace(tzinfo=None) + offset for offset in offsets_near(self.tz, moment)]

    def _ticks_at(self, walls: Iterable[datetime]) -> Iterator[datetime]:
        for wall in walls:
            if not (gap := self._gap_at(wall)):
                yield self._in_utc(wall, self.fold)
            # A time that the clocks skip moves forward by the gap, unless the cron has fired anyway by then.
            elif self._gap_at(next(self.cron.before(wall + gap + MICROSECOND))):
                yield self._in_utc(wall + gap, self.fold)

    def _gap_at(self, wall: datetime) -> timedelta:
        """Return how far the clocks jumped when they skipped `wall`, or zero if that time exists."""
        return max(self._in_utc(wall, fold=0) - self._in_utc(wall, fold=1), timedelta(0))

    def _in_utc(self, wall: datetime, fold: int) -> datetime:
        return wall.replace(tzinfo=self.tz, fold=fold).astimezone(UTC)


class WallTicks(CronTicks):
    """Cron ticks that search backwards by the wall clock. After a skipped hour, the result can be in the future."""

    def before(self, moment: datetime) -> datetime | None:
        wall = next(self.cron.before(moment.astimezone(self.tz).replace(tzinfo=None)), None)
        return wall and self._in_utc(wall + self._gap_at(wall), self.fold)


@dataclass(frozen=True)
class MergedTicks(Ticks):
    """The union of several sets of ticks."""

    parts: Sequence[Ticks]

    def after(self, moment: datetime) -> datetime | None:
        return min(filter(None, (part.after(moment) for part in self.parts)), default=None)

    def before(self, moment: datetime) -> datetime | None:
        return max(filter(None, (part.before(moment) for part in self.parts)), default=None)


@dataclass(frozen=True)
class DeltaTicks(Ticks):
    """The ticks of a delta. Any moment counts as a tick, and the others are measured from it."""

    delta: Span

    def after(self, moment: datetime) -> datetime | None:
        later = plus(moment, self.delta)
        # A calendar delta that sets a field, like `month=6`, can fail to move some dates.
        return later if later > moment else None

    def before(self, moment: datetime) -> datetime:
        return minus(moment, self.delta)

    def at_or_after(self, moment: datetime) -> datetime:
        return moment

    def at_or_before(self, moment: datetime) -> datetime:
        return moment


@dataclass(frozen=True)
class ListedTicks(Ticks):
    """Ticks from a sorted list of dates."""

    dates: Sequence[datetime]

    def after(self, moment: datetime) -> datetime | None:
        index = bisect_right(self.dates, moment)
        return self.dates[index] if index < len(self.dates) else None

    def before(self, moment: datetime) -> datetime | None:
        index = bisect_left(self.dates, moment)
        return self.dates[index - 1] if index else None


def cron_fields(text: str) -> list[str]:
    """Split a cron expression or preset into minute, hour, day, month, weekday and optionally second and year."""
    expression = ALL_PRESETS.get(text.strip().lower(), text)
    return [_RANGE.sub(_collapse_range, field) for field in expression.split()]


@lru_cache(maxsize=4096)
def parse_cron(text: str) -> Cron:
    """Parse a cron expression, or raise ValueError. `validate` gives a better message."""
    return Cron(text)


def ticks_of(schedule: PeriodicSchedule) -> Ticks:
    """Return the ticks of a schedule."""
    match schedule:
        case CronIntervalSchedule(cron, zone):
            return cron_ticks(cron, zone)
        case CronTriggerSchedule(crons, zone):
            return MergedTicks([cron_ticks(cron, zone) for cron in crons])
        case schedules.DeltaIntervalSchedule(delta) | schedules.DeltaTriggerSchedule(delta):
            return DeltaTicks(delta)
        case Events(dates):
            return ListedTicks(dates)


def wall_clock_ticks(schedule: CronSchedule, now: datetime) -> Ticks:
    """Return the ticks as Airflow finds them when searching back from `now`. They differ only near a clock change."""
    tz = tzinfo_of(schedule.zone)
    if not clock_change_near(tz, now):
        return ticks_of(schedule)
    crons = (schedule.cron,) if isinstance(schedule, CronIntervalSchedule) else schedule.crons
    parts = []
    for cron in crons:
        parsed = parse_cron(cron)
        parts.append(cron_ticks(cron, schedule.zone) if parsed.fires_every_hour else WallTicks(parsed, tz, fold=1))
    return MergedTicks(parts)


def cron_ticks(cron: str, zone: Zone) -> Ticks:
    """Return the ticks of one cron expression in a time zone."""
    parsed, tz = parse_cron(cron), tzinfo_of(zone)
    # When clocks go back, an hourly cron fires in both passes of the repeated hour. Other crons fire in the second.
    folds = (0, 1) if parsed.fires_every_hour and tz.utcoffset(None) is None else (1,)
    return MergedTicks([CronTicks(parsed, tz, fold) for fold in folds])


def _collapse_range(found: re.Match[str]) -> str:
    """Replace a range with equal ends, like 5-5, by one value. croniter would read it as every value."""
    low, high = (_NAME_NUMBERS.get(end.lower(), end).lstrip("0") for end in found.groups())
    return found[1] if low == high else found[0]
