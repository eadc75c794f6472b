"""Compute when a schedule's runs are due. Nothing here reads the clock, and all datetimes are in UTC."""

from windward.timetables.datetimes import MICROSECOND, to_span, tzinfo_of, zone_of
from windward.timetables.descriptions import cron_of, describe, summary, validate
from windward.timetables.runs import (
    backlog,
    fixed_delta,
    is_periodic,
    last_skipped,
    latest_due,
    manual_interval,
    next_due_time,
    next_logical_date,
    next_run,
    partition_date,
    partitions_between,
    previous_logical_date,
    runs_between,
)
from windward.timetables.ticks import PRESETS

__all__ = [
    "MICROSECOND",
    "PRESETS",
    "backlog",
    "cron_of",
    "describe",
    "fixed_delta",
    "is_periodic",
    "last_skipped",
    "latest_due",
    "manual_interval",
    "next_due_time",
    "next_logical_date",
    "next_run",
    "partition_date",
    "partitions_between",
    "previous_logical_date",
    "runs_between",
    "summary",
    "to_span",
    "tzinfo_of",
    "validate",
    "zone_of",
]
