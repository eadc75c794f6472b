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

from windward.model.schedules import CronIntervals, CronTriggers, DeltaIntervals, DeltaTriggers, Events, Span, Zone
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
_NUMBERS = {name: str(number) for number, name in (*enumerate(_MONTHS, 1), *enumerate(_WEEKDAYS))}
_RANGE = re.compile(r"(?<![^,])(\w+)-(\w+)(?:/0*[1-9]\d*)?(?![^,#])")
#: The year field runs from 1970 to 2099, so no two ticks lie further apart.
_YEARS_TO_SEARCH = 130


def cron_fields(text: str) -> list[str]:
    """Split an expression or a preset into minute, hour, day, month, weekday and perhaps second and year."""
    expression = ALL_PRESETS.get(text.strip().lower(), text)
    return [_RANGE.sub(_narrow, field) for field in expression.split()]


def _narrow(found: re.Match[str]) -> str:
    # croniter takes a range with equal ends, like 5-5, for every value.
    low, high = (_NUMBERS.get(end.lower(), end).lstrip("0") for end in found.groups())
    return found[1] if low == high else found[0]


class Cron:
    """A parsed expression. All its times are naive: croniter's own handling of zones doubles some ticks."""

    def __init__(self, text: str) -> None:
        from croniter import croniter  # Slow to import, and most commands never get here.

        self._parsed = croniter(" ".join(cron_fields(text)), 0, max_years_between_matches=_YEARS_TO_SEARCH)
        self.fires_every_hour = self._parsed.expanded[1] == ["*"]

    def after(self, wall: datetime) -> Iterator[datetime]:
        """The matching times later than `wall`, nearest first."""
        return self._walk(wall, backwards=False)

    def before(self, wall: datetime) -> Iterator[datetime]:
        """The matching times earlier than `wall`, nearest first."""
        return self._walk(wall, backwards=True)

    def count(self, first: datetime, last: datetime) -> int:
        """The matching times from `first` to `last`, at a cost that does not grow with how many a day has."""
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

    def _walk(self, wall: datetime, *, backwards: bool) -> Iterator[datetime]:
        from croniter import CroniterBadDateError

        cursor = copy(self._parsed)  # It remembers its position, and threads share this object.
        step = cursor.get_prev if backwards else cursor.get_next
        # croniter keeps time as a float, which loses microseconds in later centuries.
        wall = wall.replace(microsecond=500_000 if wall.microsecond else 0)
        try:
            while True:
                yield (wall := step(datetime, start_time=wall))
        except CroniterBadDateError:
            return


@lru_cache(maxsize=4096)
def parse_cron(text: str) -> Cron:
    """Raises ValueError for what is not a cron; `validation` can say why."""
    return Cron(text)


PeriodicSchedule = CronIntervals | CronTriggers | DeltaIntervals | DeltaTriggers | Events

#: The scheduler always gets to a tick a little late. Within this time the tick has not been missed.
GRACE = timedelta(minutes=1)


class Ticks(ABC):
    """Each method gives the nearest such tick, or None when there is none."""

    @abstractmethod
    def after(self, moment: datetime) -> datetime | None: ...

    @abstractmethod
    def before(self, moment: datetime) -> datetime | None: ...

    def at_or_after(self, moment: datetime) -> datetime | None:
        return self.after(moment - MICROSECOND)

    def at_or_before(self, moment: datetime) -> datetime | None:
        return self.before(moment + MICROSECOND)


def ticks_of(schedule: PeriodicSchedule) -> Ticks:
    match schedule:
        case CronIntervals(cron, zone):
            return cron_ticks(cron, zone)
        case CronTriggers(crons, zone):
            return MergedTicks([cron_ticks(cron, zone) for cron in crons])
        case DeltaIntervals(delta) | DeltaTriggers(delta):
            return DeltaTicks(delta)
        case Events(dates):
            return ListedTicks(dates)


def wall_clock_ticks(schedule: CronIntervals | CronTriggers, now: datetime) -> Ticks:
    """The ticks as Airflow finds them when it looks back from `now`, which differ only next to a clock change."""
    crons = (schedule.cron,) if isinstance(schedule, CronIntervals) else schedule.crons
    tz = tzinfo_of(schedule.zone)
    if not clock_change_near(tz, now):
        return ticks_of(schedule)
    return MergedTicks(
        [
            cron_ticks(c, schedule.zone) if parse_cron(c).fires_every_hour else WallTicks(parse_cron(c), tz, fold=1)
            for c in crons
        ]
    )


def cron_ticks(cron: str, zone: Zone) -> Ticks:
    parsed, tz = parse_cron(cron), tzinfo_of(zone)
    # When clocks go back, a cron for every hour fires in both passes. Any other fires once, in the second.
    folds = (0, 1) if parsed.fires_every_hour and tz.utcoffset(None) is None else (1,)
    return MergedTicks([CronTicks(parsed, tz, fold) for fold in folds])


@dataclass(frozen=True)
class CronTicks(Ticks):
    """A cron in a zone. A later wall time always gives a later tick, so a search can stop at its first find."""

    cron: Cron
    tz: tzinfo
    #: Which pass of a repeated wall time counts, as in `datetime.fold`.
    fold: int

    def after(self, moment: datetime) -> datetime | None:
        walls = self.cron.after(min(self._walls_near(moment)))
        return next((tick for tick in self._ticks_at(walls) if tick > moment), None)

    def before(self, moment: datetime) -> datetime | None:
        walls = self.cron.before(max(self._walls_near(moment)))
        return next((tick for tick in self._ticks_at(walls) if tick < moment), None)

    def _walls_near(self, moment: datetime) -> list[datetime]:
        """What the clock shows at `moment`, by the offsets on both sides of any clock change close enough to matter."""
        return [moment.replace(tzinfo=None) + offset for offset in offsets_near(self.tz, moment)]

    def _ticks_at(self, walls: Iterable[datetime]) -> Iterator[datetime]:
        for wall in walls:
            if not (gap := self._gap_at(wall)):
                yield self._in_utc(wall, self.fold)
            # A time that the clocks skip moves forward by the gap, unless the cron has fired anyway by then.
            elif self._gap_at(next(self.cron.before(wall + gap + MICROSECOND))):
                yield self._in_utc(wall + gap, self.fold)

    def _gap_at(self, wall: datetime) -> timedelta:
        """How far the clocks jumped when they skipped `wall`: zero for a time that exists."""
        return max(self._in_utc(wall, fold=0) - self._in_utc(wall, fold=1), timedelta(0))

    def _in_utc(self, wall: datetime, fold: int) -> datetime:
        return wall.replace(tzinfo=self.tz, fold=fold).astimezone(UTC)


class WallTicks(CronTicks):
    """Looks back to the last matching time that the clock has shown or skipped. Its tick may be still to come."""

    def before(self, moment: datetime) -> datetime | None:
        wall = next(self.cron.before(moment.astimezone(self.tz).replace(tzinfo=None)), None)
        return wall and self._in_utc(wall + self._gap_at(wall), self.fold)


@dataclass(frozen=True)
class MergedTicks(Ticks):
    parts: Sequence[Ticks]

    def after(self, moment: datetime) -> datetime | None:
        return min(filter(None, (part.after(moment) for part in self.parts)), default=None)

    def before(self, moment: datetime) -> datetime | None:
        return max(filter(None, (part.before(moment) for part in self.parts)), default=None)


@dataclass(frozen=True)
class DeltaTicks(Ticks):
    """A delta has no fixed points: any moment can be a tick, and the others follow from it."""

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
    dates: Sequence[datetime]

    def after(self, moment: datetime) -> datetime | None:
        index = bisect_right(self.dates, moment)
        return self.dates[index] if index < len(self.dates) else None

    def before(self, moment: datetime) -> datetime | None:
        index = bisect_left(self.dates, moment)
        return self.dates[index - 1] if index else None
