"""Schedules as plain data. `windward.timetables` turns them into dates."""

from datetime import datetime

from msgspec import Struct

from windward.model.assets import Condition

#: An IANA name, or a fixed offset in seconds east of UTC.
Zone = str | int


class Interval(Struct, frozen=True):
    """The data that a run covers, in UTC. It starts at the logical date, and the run is due at its end."""

    start: datetime
    end: datetime


class Never(Struct, frozen=True, tag="never"):
    pass


class Once(Struct, frozen=True, tag="once"):
    pass


Schedule = Never | Once


class Timing(Struct, frozen=True, kw_only=True):
    """Everything that decides when a DAG gets a run."""

    schedule: Schedule
    assets: Condition | None = None
    start: datetime | None = None
    end: datetime | None = None
    catchup: bool = False
