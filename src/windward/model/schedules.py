"""Schedules as plain data. `windward.timetables` computes their dates."""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import Struct, field

from windward.model.assets import AssetExpression, EventFilter

#: A time zone: an IANA name, or a fixed offset in seconds east of UTC.
Zone = str | int


class Interval(Struct, frozen=True, omit_defaults=True):
    """The data interval of a run, in UTC. It starts at the logical date, and the run is due at its end."""

    start: datetime
    end: datetime
    #: A custom timetable may choose a different start time for the run, and its id.
    run_after: datetime | None = None
    run_id: str | None = None
    partition_key: str | None = None
    partition_date: datetime | None = None
    #: If False, the run has no logical date or data interval. `start` and `end` then only order it in the schedule.
    dated: bool = True

    @property
    def due(self) -> datetime:
        """When the run may start."""
        return self.run_after or self.end


class Backlog(NamedTuple):
    """The scheduled runs that are due but have not been created."""

    runs: int
    first: Interval
    last: Interval
    #: True if a custom timetable was too slow to count them all, so that more than `runs` are due.
    truncated: bool = False


class ParseDelay(NamedTuple):
    """A period in which a DAG got no runs because its file was being parsed, or failed to parse."""

    since: datetime
    #: None until the file has been parsed.
    until: datetime | None = None


class CalendarDelta(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A `relativedelta` as data. The plural fields are added to a date, and the singular ones replace a part of it."""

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
    #: The day of the week (Monday is 0) and which occurrence of it. A negative occurrence counts backwards.
    weekday: tuple[int, int] | None = None
    hour: int | None = None
    minute: int | None = None
    second: int | None = None
    microsecond: int | None = None


Span = timedelta | CalendarDelta


class Never(Struct, frozen=True, tag="never"):
    """No time schedule: `schedule=None`."""


class Once(Struct, frozen=True, tag="once"):
    """A single run: `@once`."""


class Continuous(Struct, frozen=True, tag="continuous"):
    """A new run as soon as the previous one ends, covering the time since then: `@continuous`."""


class CronIntervalSchedule(Struct, frozen=True, tag="cron_intervals"):
    """A run at each tick of a cron, covering the time since the previous tick."""

    #: A cron expression or a preset, as the user wrote it.
    cron: str
    zone: Zone
    #: After a change of schedule, the first new interval may start before the last old one did.
    rewinds: bool = False


class DeltaIntervalSchedule(Struct, frozen=True, tag="delta_intervals"):
    """Consecutive runs that each cover `delta`."""

    delta: Span
    #: Without catchup, months are counted from the start date, rather than as 30-day blocks since 1970.
    months_from_start: bool = False


class CronTriggerSchedule(Struct, frozen=True, tag="cron_triggers"):
    """A run at each tick of any of the crons, as with `CronTriggerTimetable`."""

    crons: tuple[str, ...]
    zone: Zone
    #: The length of each run's data interval, which ends at the tick.
    interval: Span = field(default=timedelta(0), name="covers")
    #: With no start date and no earlier run, how old the latest tick may be and still get a run. True means any age.
    #: False means a tenth of the time to the next tick, and at least five minutes.
    run_immediately: bool | timedelta = False
    #: If set, each run's partition key is the tick `partition_offset` ticks from its own, in this format.
    key_format: str | None = None
    partition_offset: int = 0


class DeltaTriggerSchedule(Struct, frozen=True, tag="delta_triggers"):
    """A run every `delta`."""

    delta: Span
    #: The length of each run's data interval, which ends at the tick.
    interval: Span = field(default=timedelta(0), name="covers")


class Events(Struct, frozen=True, tag="events"):
    """A run at each of the listed times, as with `EventsTimetable`."""

    #: In UTC, earliest first.
    dates: tuple[datetime, ...]
    #: Whether a manual run takes the date of the latest event, rather than the time at which it was triggered.
    restrict_to_events: bool = False
    description: str | None = None


class Custom(Struct, frozen=True, tag="custom"):
    """A custom timetable. It is user code, so only a runner can compute its dates."""

    summary: str
    description: str
    #: A digest of the timetable's arguments.
    fingerprint: str


Schedule = (
    Never
    | Once
    | Continuous
    | CronIntervalSchedule
    | DeltaIntervalSchedule
    | CronTriggerSchedule
    | DeltaTriggerSchedule
    | Events
    | Custom
)


class Timing(Struct, frozen=True, kw_only=True):
    """Everything that determines when a DAG gets a run: its schedule, its assets and its date range."""

    schedule: Schedule
    assets: AssetExpression | None = None
    event_filters: tuple[EventFilter, ...] = field(default=(), name="gates")
    start: datetime | None = None
    end: datetime | None = None
    catchup: bool = False
    #: Whether its runs can have a partition key.
    partitioned: bool = False
    #: For a DAG that consumes partitions, a digest of the arguments of its partition mappers.
    mappers: str | None = None
    #: True if its assets start no runs, and instead a scheduled run waits until they have been updated.
    waits_for_assets: bool = False
    #: False if each event gets a run of its own, instead of one run taking all the events that are pending.
    batches_events: bool = True

    def event_filter_for(self, uri: str) -> EventFilter:
        """Return the event filter for an asset. If there is none, return one that accepts every event."""
        return next((known for known in self.event_filters if known.uri == uri), None) or EventFilter(uri=uri)
