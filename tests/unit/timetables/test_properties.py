from datetime import timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

from hypothesis import given, settings, strategies as st

from windward.model.schedules import (
    CalendarDelta,
    Continuous,
    CronIntervalSchedule,
    CronTriggerSchedule,
    DeltaIntervalSchedule,
    DeltaTriggerSchedule,
    Events,
    Interval,
    Once,
    Timing,
)
from windward.timetables import manual_interval, next_logical_date, next_run, previous_logical_date

from unit.timetables.examples import runs_of, utc
from unit.timetables.reference_cron import ticks_between

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)

CLOCK_CHANGES = [
    ("UTC", "2024-02-29T00:00"),
    ("America/New_York", "2024-03-10T07:00"),
    ("America/New_York", "2024-11-03T06:00"),
    ("Europe/Zurich", "2023-10-29T01:00"),
    ("Europe/Dublin", "2024-10-27T01:00"),  # Winter is the exception here, not summer.
    ("America/Santiago", "2024-09-08T04:00"),  # At midnight.
    ("America/Santiago", "2024-04-07T03:00"),
    ("Australia/Lord_Howe", "2024-10-05T15:30"),  # By half an hour.
    ("Australia/Lord_Howe", "2024-04-06T15:00"),
    ("Pacific/Chatham", "2024-09-28T14:00"),  # At a quarter to three.
    ("Antarctica/Troll", "2024-03-31T01:00"),  # By two hours.
    ("Antarctica/Troll", "2024-10-27T01:00"),
]
changes = st.sampled_from([(zone, utc(at)) for zone, at in CLOCK_CHANGES])
nearby = st.one_of(
    st.integers(-18, 18).map(lambda n: timedelta(minutes=10 * n)),
    st.timedeltas(timedelta(hours=-3), timedelta(hours=3)),
)
crons = st.builds(
    "{} {} * * *".format,
    st.sampled_from(["0", "30", "45", "*/20", "*/7", "20,40", "5-5", "10-50/15"]),
    st.sampled_from(["*", "0-23", "*/2", "0", "1", "2", "3", "23", "1-3", "0,2", "7-8"]),
)
deltas = st.one_of(
    st.timedeltas(timedelta(seconds=1), timedelta(days=40)),
    st.builds(CalendarDelta, months=st.integers(1, 11), days=st.integers(0, 2)),
)


def tiled(zone):
    return st.one_of(
        st.builds(CronIntervalSchedule, crons, st.just(zone), st.booleans()),
        st.builds(DeltaIntervalSchedule, deltas, st.booleans()),
    )


def triggered(zone):
    several = st.lists(crons, min_size=1, max_size=3).map(tuple)
    run_immediately = st.sampled_from([True, False, timedelta(0)])
    return st.one_of(
        st.builds(CronTriggerSchedule, several, st.just(zone), st.just(timedelta(hours=1)), run_immediately),
        st.builds(DeltaTriggerSchedule, deltas, st.just(timedelta(0))),
    )


def reference_ticks(cron, zone, change):
    return ticks_between(cron, zone, change - timedelta(days=2), change + timedelta(days=2))


@quick
@given(crons, changes, nearby)
def test_no_tick_is_lost_or_doubled_when_the_clocks_change(cron, change, offset):
    zone, at = change
    start = at + offset
    expected = [tick for tick in reference_ticks(cron, zone, at) if tick >= start][:25]

    runs = runs_of(Timing(schedule=CronTriggerSchedule((cron,), zone), start=start, catchup=True), at, len(expected))

    assert [run.end for run in runs] == expected


def changes_of(zone, year):
    """The days in which its offset changes, each by its end."""
    days = [utc(f"{year}-01-01T00:00") + timedelta(days=n) for n in range(366)]
    offsets = [(day, day.astimezone(ZoneInfo(zone)).utcoffset()) for day in days]
    return [day for (_, before), (day, after) in pairwise(offsets) if before != after]


#: Among them: a day that was skipped, changes for Ramadan and at 24:00, and zones that have moved or given changes up.
RESTLESS = [
    *(("Pacific/Apia", 2011), ("Africa/Casablanca", 2024), ("Africa/Cairo", 2024), ("Asia/Tehran", 2021)),
    *(("America/Sao_Paulo", 2018), ("America/St_Johns", 2010), ("Asia/Pyongyang", 2018), ("America/Havana", 2024)),
    *(("America/Nuuk", 2024), ("America/Caracas", 2016), ("Europe/Moscow", 2014), ("Europe/Berlin", 2040)),
]


@settings(quick, max_examples=60)
@given(crons, st.sampled_from([(zone, day) for zone, year in RESTLESS for day in changes_of(zone, year)]))
def test_intervals_run_from_tick_to_tick_through_the_odd_changes_of_other_zones_and_years(cron, change):
    zone, day = change
    start = day - timedelta(hours=30)
    ticks = [tick for tick in reference_ticks(cron, zone, day) if start <= tick < day + timedelta(hours=30)]

    runs = runs_of(Timing(schedule=CronIntervalSchedule(cron, zone), start=start, catchup=True), day, len(ticks) - 1)

    assert [(run.start, run.end) for run in runs] == list(pairwise(ticks))


@quick
@given(crons, changes, nearby)
def test_following_and_preceding_are_the_nearest_ticks(cron, change, offset):
    zone, at = change
    moment, ticks, schedule = at + offset, reference_ticks(cron, zone, at), CronIntervalSchedule(cron, zone)

    assert next_logical_date(schedule, moment) == min(tick for tick in ticks if tick > moment)
    assert previous_logical_date(schedule, moment) == max(tick for tick in ticks if tick < moment)


@quick
@given(st.data(), changes, nearby, st.booleans())
def test_intervals_tile_without_gap_or_overlap(data, change, offset, catchup):
    zone, at = change
    timing = Timing(schedule=data.draw(tiled(zone)), start=at - timedelta(hours=4), catchup=catchup)

    runs = runs_of(timing, at + offset, 8)

    assert len(runs) == 8
    assert all(timing.start <= run.start < run.end for run in runs)
    assert all(one.end == other.start for one, other in pairwise(runs))


@quick
@given(st.data(), changes, nearby)
def test_manual_interval_is_over_when_it_is_asked_for(data, change, offset):
    zone, at = change

    covered = manual_interval(data.draw(tiled(zone)), at + offset)

    assert covered.start < covered.end <= at + offset


@quick
@given(st.data(), changes, st.none() | nearby, st.timedeltas(timedelta(0), timedelta(seconds=50)))
def test_a_late_scheduler_always_finds_a_due_run_and_dates_strictly_advance(data, change, start, delay):
    zone, now = change
    events = Events(tuple(now + timedelta(days=n) for n in range(1, 9)))
    schedule = data.draw(tiled(zone) | triggered(zone) | st.sampled_from([Once(), Continuous(), events]))
    timing = Timing(schedule=schedule, start=None if start is None else now + start)

    runs: list[Interval] = []
    while len(runs) < 5 and (planned := next_run(timing, runs[-1] if runs else None, now)):
        now = max(now, planned.end + delay)
        runs.append(next_run(timing, runs[-1] if runs else None, now))
        assert planned.end <= runs[-1].end <= now

    assert len(runs) == (1 if schedule == Once() else 5)
    assert all(one.start < other.start for one, other in pairwise(runs))


@quick
@given(st.integers(0, 365), st.integers(1, 11), st.integers(400, 4000))
def test_months_counted_from_the_start_end_where_catchup_would_have_got_to(day, months, age):
    start = utc("2000-01-01T06:00") + timedelta(days=day)
    now, schedule = (
        start + timedelta(days=age),
        DeltaIntervalSchedule(CalendarDelta(months=months), months_from_start=True),
    )
    every = runs_of(Timing(schedule=schedule, start=start, catchup=True), now, 140)

    latest = next_run(Timing(schedule=schedule, start=start), None, now)

    assert latest.end == max(run.end for run in every if run.end <= now)


@quick
@given(st.data(), crons, changes, st.timedeltas(timedelta(0), timedelta(minutes=6)))
def test_a_dag_that_has_run_loses_no_tick_without_catchup(data, cron, change, delay):
    zone, at = change
    schedule = data.draw(st.sampled_from([CronIntervalSchedule(cron, zone), CronTriggerSchedule((cron,), zone)]))
    timing = Timing(schedule=schedule, start=at - timedelta(days=30))
    last = next_run(timing, None, at - timedelta(hours=3))
    ticks = [tick for tick in reference_ticks(cron, zone, at) if tick > last.end]

    for tick, following_tick in pairwise(ticks[:30]):
        last = next_run(timing, last, min(tick + delay, following_tick - timedelta(seconds=1)))
        assert last.end == tick
