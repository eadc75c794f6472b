"""Compute when a schedule's runs are due. Nothing here reads the clock, and all datetimes are in UTC."""

from windward.timetables.datetimes import (
    MICROSECOND as MICROSECOND,
    to_span as to_span,
    tzinfo_of as tzinfo_of,
    zone_of as zone_of,
)
from windward.timetables.descriptions import (
    cron_of as cron_of,
    describe as describe,
    summary as summary,
    validate as validate,
)
from windward.timetables.runs import (
    backlog as backlog,
    fixed_delta as fixed_delta,
    is_periodic as is_periodic,
    last_skipped as last_skipped,
    latest_due as latest_due,
    manual_interval as manual_interval,
    next_due_time as next_due_time,
    next_logical_date as next_logical_date,
    next_run as next_run,
    partition_date as partition_date,
    partitions_between as partitions_between,
    previous_logical_date as previous_logical_date,
    runs_between as runs_between,
)
from windward.timetables.ticks import PRESETS as PRESETS
