"""When runs fall due. Nothing here reads the clock, and every datetime in or out is in UTC."""

from windward.model.schedules import Backlog
from windward.timetables.backlog import backlog, last_skipped
from windward.timetables.cron import PRESETS
from windward.timetables.partitions import partition_date, partitions_between
from windward.timetables.runs import (
    between,
    due_after,
    fixed_delta,
    following,
    is_periodic,
    latest_due,
    manual_interval,
    next_run,
    preceding,
)
from windward.timetables.spans import INSTANT, span_of
from windward.timetables.validation import validate
from windward.timetables.words import cron_of, in_words, summary
from windward.timetables.zones import tzinfo_of, zone_of

__all__ = [
    "INSTANT",
    "PRESETS",
    "Backlog",
    "backlog",
    "between",
    "cron_of",
    "due_after",
    "fixed_delta",
    "following",
    "in_words",
    "is_periodic",
    "last_skipped",
    "latest_due",
    "manual_interval",
    "next_run",
    "partition_date",
    "partitions_between",
    "preceding",
    "span_of",
    "summary",
    "tzinfo_of",
    "validate",
    "zone_of",
]
