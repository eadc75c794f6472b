"""Schedules as plain data. `windward.timetables` turns them into dates."""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import Struct, field

from windward.model.assets import AssetExpression, EventFilter

#: An IANA name, or a fixed offset in seconds east of UTC.
Zone = str | int


class Interval(Struct, frozen=True, omit_defaults=True):
    """The data that a run covers, in UTC. It starts at the logical date, and the run is due at its end."""

    start: datetime
    end: datetime
    #: A user's own timetable may choose another time for the run, and its id.
    run_after: datetime | None = None
    run_id: str | None = None
    partition_key: str | None = None
    partition_date: datetime | None = None
    #: If not, the run has no logical date or data interval, and the two ends only place it in the schedule.
    dated: bool = True

    @property
    def due(self) -> datetime:
        return self.run_after or self.end


class Backlog(NamedTuple):
    """The scheduled runs that are due and have not been made."""

    runs: int
    first: Interval
    last: Interval
    #: A custom timetable was too slow to count to the end, so more than `runs` are due.
    truncated: bool = False


class CalendarDelta(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A `relativedelta`: the plural fields are added to a date, and the singular ones replace a part of it."""

    years: int = 0
    months: int = 0
    days: int = 0
    leapdays: int = 0
    hours: int = 0
    minutes: int = 0
    seconds: int = 0
    microseconds: int = 0
    year: int | None = None
    month: int | None = None
    day: int | None = None
    #: The day (Monday is 0), and which occurrence of it, counted back when negative.
    weekday: tuple[int, int] | None = None
    hour: int | None = None
    minute: int | None = None
    second: int | None = None
    microsecond: int | None = None


Span = timedelta | CalendarDelta


class Never(Struct, frozen=True, tag="never"):
    pass


class Once(Struct, frozen=True, tag="once"):
    pass


class Continuous(Struct, frozen=True, tag="continuous"):
    """A run is always due, and covers the time since the previous one."""


class CronIntervals(Struct, frozen=True, tag="cron_intervals"):
    """A run at each tick of a cron, covering the time since the tick before."""

    #: An expression or a preset, as written.
    cron: str
    zone: Zone
    #: After a change of schedule, the first new interval may start before the last old one did.
    rewinds: bool = False


class DeltaIntervals(Struct, frozen=True, tag="delta_intervals"):
    """Runs that each cover `delta`, back to back."""

    delta: Span
    #: Without catchup, months are counted from the start date, rather than as 30-day blocks since 1970.
    months_from_start: bool = False


class CronTriggers(Struct, frozen=True, tag="cron_triggers"):
    """A run at each tick of any of the crons."""

    crons: tuple[str, ...]
    zone: Zone
    #: How far each run's interval reaches back from its tick.
    interval: Span = field(default=timedelta(0), name="covers")
    #: With no start date and no earlier run, how old the latest tick may be and still get a run.
    #: True is any age; False is a tenth of the time to the next tick, and at least five minutes.
    run_immediately: bool | timedelta = False
    #: If set, each run is for the partition of the tick that is `partition_offset` from its own.
    key_format: str | None = None
    partition_offset: int = 0


class DeltaTriggers(Struct, frozen=True, tag="delta_triggers"):
    """A run every `delta`."""

    delta: Span
    #: How far each run's interval reaches back from its tick.
    interval: Span = field(default=timedelta(0), name="covers")


class Events(Struct, frozen=True, tag="events"):
    """A run at each of some listed moments."""

    #: In UTC, earliest first.
    dates: tuple[datetime, ...]
    #: A manual run takes the date of the latest event, rather than the time at which it was asked for.
    restrict_to_events: bool = False
    description: str | None = None


class Custom(Struct, frozen=True, tag="custom"):
    """A user's own timetable. Only a runner can say what its dates are."""

    summary: str
    description: str
    #: Changes with the timetable's arguments.
    fingerprint: str


Schedule = Never | Once | Continuous | CronIntervals | DeltaIntervals | CronTriggers | DeltaTriggers | Events | Custom


class Timing(Struct, frozen=True, kw_only=True):
    """Everything that decides when a DAG gets a run."""

    schedule: Schedule
    assets: AssetExpression | None = None
    event_filters: tuple[EventFilter, ...] = field(default=(), name="gates")
    start: datetime | None = None
    end: datetime | None = None
    catchup: bool = False
    #: Its runs can have a partition key.
    partitioned: bool = False
    #: Set for a consumer of partitions. It changes with the arguments of its mappers.
    mappers: str | None = None

    def event_filter_for(self, uri: str) -> EventFilter:
        return next((gate for gate in self.event_filters if gate.uri == uri), None) or EventFilter(uri=uri)
