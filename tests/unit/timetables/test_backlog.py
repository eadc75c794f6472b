from datetime import UTC, datetime, timedelta

from hypothesis import example, given, settings, strategies as st

from windward import timetables
from windward.model.schedules import (
    CalendarDelta,
    CronIntervalSchedule,
    CronTriggerSchedule,
    DeltaIntervalSchedule,
    DeltaTriggerSchedule,
    Timing,
)

CRONS = st.sampled_from(
    ["@hourly", "*/20 * * * *", "30 2 * * *", "0 1-3 * * *", "0 9 * * 1-5", "0 0 L * *", "0 6 * * * 5,9"]
)
ZONES = st.sampled_from(["UTC", "America/New_York", "Australia/Lord_Howe", "Asia/Seoul"])
DELTAS = st.sampled_from([timedelta(hours=5), timedelta(days=1), CalendarDelta(months=1)])
SCHEDULES = st.one_of(
    st.builds(CronIntervalSchedule, CRONS, ZONES, st.just(False)),
    st.builds(
        lambda crons, zone: CronTriggerSchedule(tuple(crons), zone), st.lists(CRONS, min_size=1, max_size=2), ZONES
    ),
    st.builds(DeltaIntervalSchedule, DELTAS, st.just(False)),
    st.builds(DeltaTriggerSchedule, DELTAS, st.just(timedelta(0))),
)
STARTS = st.sampled_from([datetime(2024, 3, 1, 0, 7, tzinfo=UTC), datetime(2024, 10, 1, tzinfo=UTC)])


@given(SCHEDULES, STARTS, st.integers(0, 1000), st.none() | st.integers(0, 1000), st.booleans())
@example(CronIntervalSchedule("*/20 * * * *", "America/New_York"), datetime(2024, 11, 1, tzinfo=UTC), 100, None, True)
@example(CronIntervalSchedule("@hourly", "Australia/Lord_Howe"), datetime(2024, 10, 1, tzinfo=UTC), 112, None, True)
@example(CronTriggerSchedule(("0 1-3 * * *",), "America/New_York"), datetime(2024, 3, 8, tzinfo=UTC), 100, None, True)
@settings(max_examples=60)
def test_the_count_is_of_the_runs_that_would_be_made(schedule, start, hours, last_hour, catchup):
    end = None if last_hour is None else start + timedelta(hours=last_hour)
    timing, now, made = (
        Timing(schedule=schedule, start=start, end=end, catchup=catchup),
        start + timedelta(hours=hours),
        [],
    )
    while (run := timetables.next_run(timing, made[-1] if made else None, now)) and run.due <= now:
        made.append(run)

    assert timetables.backlog(timing, None, now) == ((len(made), made[0], made[-1], False) if made else None)


def test_years_of_minutes_are_counted():
    timing = Timing(
        schedule=CronTriggerSchedule(("* * * * *",), "Europe/Zurich"),
        start=datetime(2015, 1, 1, tzinfo=UTC),
        catchup=True,
    )

    assert timetables.backlog(timing, None, datetime(2025, 1, 1, tzinfo=UTC)).runs == 3653 * 1440 + 1
