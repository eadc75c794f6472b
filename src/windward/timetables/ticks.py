"""The moments at which a periodic schedule fires."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from windward.model.schedules import CronIntervals, CronTriggers, DeltaIntervals, DeltaTriggers, Events, Span, Zone
from windward.timetables.cron import Cron, parse
from windward.timetables.spans import INSTANT, minus, plus
from windward.timetables.zones import clock_change_near, offsets_near, tzinfo_of

Periodic = CronIntervals | CronTriggers | DeltaIntervals | DeltaTriggers | Events

#: The scheduler always gets to a tick a little late. Within this time the tick has not been missed.
GRACE = timedelta(minutes=1)


class Ticks(ABC):
    """Each method gives the nearest such tick, or None when there is none."""

    @abstractmethod
    def after(self, moment: datetime) -> datetime | None: ...

    @abstractmethod
    def before(self, moment: datetime) -> datetime | None: ...

    def at_or_after(self, moment: datetime) -> datetime | None:
        return self.after(moment - INSTANT)

    def at_or_before(self, moment: datetime) -> datetime | None:
        return self.before(moment + INSTANT)


def ticks_of(schedule: Periodic) -> Ticks:
    match schedule:
        case CronIntervals(cron, zone):
            return cron_ticks(cron, zone)
        case CronTriggers(crons, zone):
            return MergedTicks([cron_ticks(cron, zone) for cron in crons])
        case DeltaIntervals(delta) | DeltaTriggers(delta):
            return DeltaTicks(delta)
        case Events(dates):
            return ListedTicks(dates)


def ticks_by_the_wall(schedule: CronIntervals | CronTriggers, now: datetime) -> Ticks:
    """The ticks as Airflow finds them when it looks back from `now`, which differ only next to a clock change."""
    crons = (schedule.cron,) if isinstance(schedule, CronIntervals) else schedule.crons
    tz = tzinfo_of(schedule.zone)
    if not clock_change_near(tz, now):
        return ticks_of(schedule)
    return MergedTicks(
        [cron_ticks(c, schedule.zone) if parse(c).fires_every_hour else WallTicks(parse(c), tz, fold=1) for c in crons]
    )


def cron_ticks(cron: str, zone: Zone) -> Ticks:
    parsed, tz = parse(cron), tzinfo_of(zone)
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
            elif self._gap_at(next(self.cron.before(wall + gap + INSTANT))):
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
