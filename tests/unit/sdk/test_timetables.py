from datetime import datetime, timedelta
from enum import Enum

import msgspec
import pendulum
import pytest
from dateutil.relativedelta import FR, relativedelta

from windward.model.dialects import Dialect
from windward.model.errors import ScheduleError
from windward.model.schedules import (
    Continuous,
    CronIntervalSchedule,
    CronTriggerSchedule,
    Custom,
    DeltaTriggerSchedule,
    Schedule,
)
from windward.sdk.timetables import (
    CronDataIntervalTimetable,
    CronTriggerTimetable,
    DagRunInfo,
    DataInterval,
    DeltaDataIntervalTimetable,
    DeltaTriggerTimetable,
    EventsTimetable,
    MultipleCronTriggerTimetable,
    NullTimetable,
    TimeRestriction,
    Timetable,
    to_schedule_data,
    to_timetable,
)
from windward.timetables import next_logical_date

from unit.timetables.examples import utc


class Crons(str, Enum):  # noqa: UP042 - DAG files written before StrEnum spell it this way.
    NIGHTLY = "0 3 * * *"


def stored(value, *, data_intervals=False) -> Schedule:
    schedule = to_schedule_data(to_timetable(value, zone="Asia/Seoul", data_intervals=data_intervals), Dialect.THREE)
    decoded = msgspec.json.decode(msgspec.json.encode(schedule), type=Schedule)
    assert decoded == schedule
    return decoded


@pytest.mark.parametrize(
    ("value", "schedule"),
    [
        ("@continuous", Continuous()),
        (Crons.NIGHTLY, CronTriggerSchedule(("0 3 * * *",), "Asia/Seoul")),
        (pendulum.duration(days=1, hours=2), DeltaTriggerSchedule(timedelta(hours=26))),
        (CronTriggerTimetable("@daily", timezone=pendulum.timezone(3600)), CronTriggerSchedule(("@daily",), 3600)),
        (
            MultipleCronTriggerTimetable(
                "@daily", "@weekly", timezone="UTC", interval=timedelta(1), run_immediately=pendulum.duration(hours=1)
            ),
            CronTriggerSchedule(("@daily", "@weekly"), "UTC", timedelta(1), timedelta(hours=1)),
        ),
    ],
)
def test_a_schedule_argument_becomes_data_that_can_be_stored(value, schedule):
    assert stored(value) == schedule


def test_the_setting_for_data_intervals_overrides_the_dialect():
    assert stored("@daily", data_intervals=True) == CronIntervalSchedule("@daily", "Asia/Seoul")


@pytest.mark.parametrize(
    "delta",
    [
        relativedelta(days=1.5),
        relativedelta(months=1, day=31, weekday=FR(-1)),
        relativedelta(days=1, weekday=0, hour=9),
    ],
)
def test_a_stored_relativedelta_moves_dates_as_the_original_does(delta):
    moment = utc("2024-01-26T10:00")

    assert next_logical_date(stored(delta), moment) == moment + delta


def test_events_are_stored_in_order_and_in_utc():
    dates = [pendulum.datetime(2024, 11, 3, 1, 30, tz="America/New_York", fold=1), datetime(2024, 1, 1)]

    assert stored(EventsTimetable(iter(dates))).dates == (utc("2024-01-01"), utc("2024-11-03T06:30"))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (5, "5 is of type int"),
        (DeltaTriggerTimetable("1h"), "'1h' is not a length of time"),
        (CronTriggerTimetable("@daily", timezone=5.5), "5.5 is not a time zone"),
    ],
)
def test_a_value_of_the_wrong_type_is_rejected(value, cause):
    with pytest.raises(ScheduleError, match=cause):
        stored(value)


@pytest.mark.parametrize("base", [Timetable, NullTimetable])
def test_a_users_subclass_is_never_mistaken_for_its_parent(base):
    class Workdays(base):
        pass

    assert isinstance(stored(Workdays()), Custom)


@pytest.mark.parametrize("kind", [CronTriggerTimetable, CronDataIntervalTimetable])
def test_the_cron_argument_has_both_of_airflows_names(kind):
    assert kind("@daily", "UTC") == kind(cron="@daily", timezone="UTC") == kind(expression="@daily", timezone="UTC")
    with pytest.raises(TypeError, match="needs a cron and a time zone"):
        kind("@daily")


def test_a_timetable_answers_in_pendulum_datetimes():
    timetable = CronDataIntervalTimetable("@daily", "Europe/Zurich")
    first, second, third = (pendulum.datetime(2024, 3, day, tz="Europe/Zurich") for day in (29, 30, 31))

    info = timetable.next_dagrun_info(
        last_automated_data_interval=DataInterval(first, second), restriction=TimeRestriction(first, None, True)
    )

    assert info == DagRunInfo.interval(second, third)
    assert (info.logical_date, info.run_after) == (second, third)
    assert info.logical_date.timezone_name == "UTC"
    assert timetable.infer_manual_data_interval(run_after=third.add(hours=5)) == info.data_interval


@pytest.mark.parametrize(
    ("timetable", "text"),
    [
        (NullTimetable(), "None"),
        (CronTriggerTimetable("@daily", timezone="UTC"), "0 0 * * *"),
        (DeltaDataIntervalTimetable(timedelta(days=1)), "1 day, 0:00:00"),
    ],
)
def test_summary_is_the_text_that_airflow_gives(timetable, text):
    assert timetable.summary == text


def test_a_timetable_describes_itself_unless_given_a_description():
    timetable = CronTriggerTimetable("0 6 * * *", timezone="UTC")
    assert timetable.description == "At 06:00"

    timetable.description = "Before breakfast"
    assert timetable.description == "Before breakfast"
