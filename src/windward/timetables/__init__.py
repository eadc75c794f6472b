"""Compute when a schedule's runs are due. Nothing here reads the clock, and all datetimes are in UTC."""

from windward.timetables.datetimes import MICROSECOND as MICROSECOND
from windward.timetables.datetimes import to_span as to_span
from windward.timetables.datetimes import tzinfo_of as tzinfo_of
from windward.timetables.datetimes import zone_of as zone_of
from windward.timetables.descriptions import cron_of as cron_of
from windward.timetables.descriptions import describe as describe
from windward.timetables.descriptions import summary as summary
from windward.timetables.descriptions import validate as validate
from windward.timetables.runs import backlog as backlog
from windward.timetables.runs import fixed_delta as fixed_delta
from windward.timetables.runs import is_periodic as is_periodic
from windward.timetables.runs import last_skipped as last_skipped
from windward.timetables.runs import latest_due as latest_due
from windward.timetables.runs import manual_interval as manual_interval
from windward.timetables.runs import next_due_time as next_due_time
from windward.timetables.runs import next_logical_date as next_logical_date
from windward.timetables.runs import next_run as next_run
from windward.timetables.runs import partition_date as partition_date
from windward.timetables.runs import partitions_between as partitions_between
from windward.timetables.runs import previous_logical_date as previous_logical_date
from windward.timetables.runs import runs_between as runs_between
from windward.timetables.ticks import PRESETS as PRESETS
