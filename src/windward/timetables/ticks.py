"""The moments at which a periodic schedule fires."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

from windward.model.schedules import CronIntervals, CronTriggers, DeltaIntervals, DeltaTriggers, Events, Span, Zone
from windward.timetables.cron import Cron, parse
from windward.timetables.spans import INSTANT, minus, plus
from windward.timetables.zones import tzinfo_of

Periodic = CronIntervals | CronTriggers | DeltaIntervals | DeltaTriggers | Events

_DAY = timedelta(days=1)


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
        change = abs(self._offset(moment + _DAY) - self._offset(moment - _DAY))
        return [moment.replace(tzinfo=None) + self._offset(moment + shift) for shift in {-change, change}]

    def _offset(self, moment: datetime) -> timedelta:
        return moment.astimezone(self.tz).utcoffset() or timedelta(0)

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
