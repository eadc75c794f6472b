"""What the recordings from Airflow do not cover."""

import subprocess
import sys
from datetime import timedelta
from time import process_time

import pytest

from windward.model.schedules import (
    CalendarDelta,
    Continuous,
    CronIntervalSchedule,
    CronTriggerSchedule,
    DeltaIntervalSchedule,
    DeltaTriggerSchedule,
    Events,
    Interval,
    Never,
    Once,
    Timing,
)
from windward.timetables import is_periodic, manual_interval, next_logical_date, next_run, previous_logical_date

from unit.timetables.examples import interval, runs_of, utc

START = utc("2024-01-01")
NOW = utc("2024-06-12T10:17")
HOUR = timedelta(hours=1)
EVENTS = tuple(map(utc, ["2024-01-05", "2024-03-01", "2024-07-01", "2024-09-01"]))


def due_times(timing, count=6, last=None):
    return [run.end for run in runs_of(timing, NOW, count, last)]


@pytest.mark.parametrize(
    ("cron", "run_immediately", "limit"),
    [
        ("@daily", False, timedelta(hours=2.4)),
        ("*/10 * * * *", False, timedelta(minutes=5)),
        ("@daily", 3 * HOUR, 3 * HOUR),
        ("@daily", timedelta(0), timedelta(minutes=1)),
        ("@daily", True, timedelta(hours=23, minutes=59, seconds=59)),
    ],
)
def test_without_a_start_date_the_latest_tick_runs_only_while_it_is_recent(cron, run_immediately, limit):
    timing = Timing(schedule=CronTriggerSchedule((cron,), "UTC", run_immediately=run_immediately))

    assert next_run(timing, None, START + limit).end == START
    assert next_run(timing, None, START + limit + timedelta(seconds=1)).end > START


def test_ticks_of_several_crons_merge_and_share_a_run_when_they_coincide():
    timing = Timing(schedule=CronTriggerSchedule(("0 */12 * * *", "0 5,12 * * *"), "UTC"), start=START, catchup=True)

    assert due_times(timing, 4) == [START + hours * HOUR for hours in (0, 5, 12, 24)]


def test_without_catchup_several_crons_give_one_run_for_the_latest_tick_of_any():
    timing = Timing(schedule=CronTriggerSchedule(("0 1 * * *", "0 5 * * *", "0 12 * * *"), "UTC"), start=START)

    assert due_times(timing, 2) == [utc("2024-06-12T05:00"), utc("2024-06-12T12:00")]


def test_a_delta_trigger_does_not_drift_by_the_schedulers_delay():
    timing, last = Timing(schedule=DeltaTriggerSchedule(HOUR), start=START), Interval(NOW, NOW)

    assert next_run(timing, last, NOW + HOUR + timedelta(seconds=3)).end == NOW + HOUR


@pytest.mark.parametrize(("delta", "delay"), [(HOUR, HOUR / 2), (timedelta(seconds=10), timedelta(seconds=25))])
def test_a_delta_trigger_that_was_missed_starts_over(delta, delay):
    timing, last = Timing(schedule=DeltaTriggerSchedule(delta), start=START), Interval(NOW, NOW)

    assert next_run(timing, last, NOW + delta + delay).end == NOW + delta + delay


@pytest.mark.parametrize(
    "schedule", [CronTriggerSchedule(("@hourly",), "UTC"), DeltaTriggerSchedule(HOUR), DeltaIntervalSchedule(HOUR)]
)
def test_catchup_resumes_at_a_start_date_that_was_moved_forward(schedule):
    timing = Timing(schedule=schedule, start=utc("2024-05-01"), catchup=True)

    assert next_run(timing, Interval(START, START), NOW).start == timing.start


@pytest.mark.parametrize(
    "schedule", [CronIntervalSchedule("@hourly", "UTC", rewinds=True), DeltaIntervalSchedule(HOUR)]
)
def test_changing_from_triggers_to_intervals_repeats_no_logical_date(schedule):
    timing = Timing(schedule=schedule, start=START, catchup=True)

    assert next_run(timing, Interval(START, START), NOW) == Interval(START + HOUR, START + 2 * HOUR)


def test_months_and_days_without_catchup_leave_no_gap_near_a_short_month():
    last = interval("2023-09-27", "2023-10-29")
    timing = Timing(
        schedule=DeltaIntervalSchedule(CalendarDelta(months=1, days=2), months_from_start=True), start=last.start
    )

    assert next_run(timing, last, utc("2023-12-01")) == interval("2023-10-29", "2023-12-01")


@pytest.mark.parametrize("start", [START, None])
def test_events_in_the_past_run_only_with_catchup(start):
    assert due_times(Timing(schedule=Events(EVENTS), start=start, catchup=True)) == list(EVENTS)
    assert due_times(Timing(schedule=Events(EVENTS), start=start)) == list(EVENTS[2:])


def test_events_on_the_start_and_end_dates_run():
    timing = Timing(schedule=Events(EVENTS), start=EVENTS[1], end=EVENTS[2], catchup=True)

    assert due_times(timing) == list(EVENTS[1:3])


@pytest.mark.parametrize(
    ("schedule", "at", "expected"),
    [
        (Events(EVENTS), NOW, NOW),
        (Events(EVENTS, restrict_to_events=True), NOW, EVENTS[1]),
        (Events(EVENTS, restrict_to_events=True), START, EVENTS[0]),
        (Events((), restrict_to_events=True), NOW, NOW),
    ],
)
def test_a_manual_run_takes_an_events_date_only_when_restricted(schedule, at, expected):
    assert manual_interval(schedule, at) == Interval(expected, expected)


def test_continuous_runs_cover_the_time_since_the_previous_one():
    timing = Timing(schedule=Continuous(), start=START)

    first = next_run(timing, None, NOW)

    assert first == Interval(START, NOW)
    assert next_run(timing, first, NOW + HOUR) == Interval(NOW, NOW + HOUR)


def test_continuous_runs_wait_for_the_start_date_and_stop_at_the_end_date():
    timing = Timing(schedule=Continuous(), start=NOW, end=NOW + HOUR)

    assert next_run(timing, None, START) == Interval(NOW, NOW)
    assert next_run(timing, None, NOW + 2 * HOUR) is None


@pytest.mark.parametrize(
    ("schedule", "before", "after"),
    [
        (CronIntervalSchedule("@daily", "Asia/Seoul"), "2024-06-11T15:00", "2024-06-12T15:00"),
        (CronIntervalSchedule("@daily", -3600), "2024-06-12T01:00", "2024-06-13T01:00"),
        (CronIntervalSchedule("17 10 * * *", "UTC"), "2024-06-11T10:17", "2024-06-13T10:17"),
        (CronTriggerSchedule(("@daily",), "UTC", interval=HOUR), "2024-06-11T23:00", "2024-06-12T23:00"),
        (DeltaIntervalSchedule(5 * HOUR), "2024-06-12T05:17", "2024-06-12T15:17"),
        (DeltaTriggerSchedule(CalendarDelta(months=1)), "2024-05-12T10:17", "2024-07-12T10:17"),
        (Events(EVENTS), "2024-03-01", "2024-07-01"),
    ],
)
def test_a_periodic_schedule_has_neighbouring_logical_dates(schedule, before, after):
    assert is_periodic(schedule)
    assert (previous_logical_date(schedule, NOW), next_logical_date(schedule, NOW)) == (utc(before), utc(after))


@pytest.mark.parametrize("schedule", [Never(), Once(), Continuous()])
def test_other_schedules_have_no_neighbouring_dates(schedule):
    assert not is_periodic(schedule)
    assert (previous_logical_date(schedule, NOW), next_logical_date(schedule, NOW)) == (None, None)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 05-5/2,9-9 * * *", "0 5,9 * * *"),
        ("0 0 1 jan-1 *", "0 0 1 1 *"),
        ("0 0 * * MON-mon#2", "0 0 * * 1#2"),
        ("0 0 * * 0-7", "0 0 * * *"),
        ("0 1-11 * * *", "0 1,2,3,4,5,6,7,8,9,10,11 * * *"),
    ],
)
def test_a_range_covers_its_ends_and_what_lies_between(written, meant):
    one, other = (
        Timing(schedule=CronTriggerSchedule((cron,), "UTC"), start=START, catchup=True) for cron in (written, meant)
    )

    assert due_times(one, 12) == due_times(other, 12)


def test_a_cron_for_a_distant_year_waits_for_it():
    timing = Timing(schedule=CronIntervalSchedule("0 0 1 1,7 * 0 2090", "UTC"), start=START)

    assert runs_of(timing, NOW, 3) == [interval("2090-01-01", "2090-07-01")]


@pytest.mark.parametrize(
    "schedule",
    [
        CronIntervalSchedule("0 0 30 2 *", "Europe/Zurich"),
        CronTriggerSchedule(("* * * * *",), "Europe/Zurich"),
        DeltaIntervalSchedule(timedelta(seconds=45)),
        DeltaTriggerSchedule(timedelta(seconds=45)),
        DeltaIntervalSchedule(CalendarDelta(months=1), months_from_start=True),
    ],
)
def test_an_answer_is_quick_however_old_the_start_date_or_rare_the_tick(schedule):
    timing = Timing(schedule=schedule, start=utc("0100-01-31"))
    next_run(timing, None, NOW)  # The first call pays for imports.

    began = process_time()
    next_run(timing, None, NOW)

    assert process_time() - began < 0.05


def test_importing_the_package_loads_no_slow_library():
    script = "import sys, windward.timetables; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert not {"croniter", "cron_descriptor", "dateutil", "pendulum"} & set(loaded)
