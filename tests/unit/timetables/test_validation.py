from datetime import timedelta

import pytest

from windward.model.errors import ScheduleError
from windward.model.schedules import CalendarDelta, CronIntervalSchedule, CronTriggerSchedule, DeltaIntervalSchedule
from windward.timetables.descriptions import validate


def complaint_about(schedule) -> str:
    with pytest.raises(ScheduleError) as caught:
        validate(schedule)
    return str(caught.value)


@pytest.mark.parametrize(
    ("cron", "advice"),
    [
        ("60 * * * *", "'60' as its minute. That field takes 0-59"),
        ("0 24 * * *", "'24' as its hour"),
        ("0 0 LW * *", "'LW' as its day of month"),
        ("0 0 1 13 *", "'13' as its month"),
        ("0 0 * * 8", "'8' as its day of week"),
        ("0 0 * * * 60", "'60' as its second"),
        ("0 0 * * * 0 1800", "'1800' as its year"),
        ("*/0 * * * *", "A step must be 1 or more"),
        ("5-5/0 * * * *", "A step must be 1 or more"),
        ("0 0 * * 5L", "write 'L5'"),
        ("R * * * *", "choose a number"),
        ("H 3 * * *", "choose a number"),
        ("0 0 * *", "has 4 fields"),
        ("0 30 9 * * *", "Did you mean '30 9 * * *'?"),
        ("15 0 12 * * ? 2030", "Did you mean '0 12 * * ? 15 2030'?"),
        ("daily", "Did you mean '@daily'?"),
        ("@ONCE", "Did you mean '@once'?"),
        ("@reboot", "one of: @hourly"),
        ("None", "use None without quotes"),
        ("", "is empty"),
    ],
)
def test_a_bad_cron_is_quoted_with_its_cause_and_fix(cron, advice):
    message = complaint_about(CronIntervalSchedule(cron, "UTC"))

    assert repr(cron) in message
    assert advice in message


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        (timedelta(0), "0 seconds never moves forward"),
        (timedelta(hours=-1), "minus 1 hour never moves forward"),
        (CalendarDelta(hour=5), "(hour 5) never moves forward"),
        (timedelta.max, "is out of range"),
    ],
)
def test_a_delta_that_cannot_be_repeated_is_rejected(delta, cause):
    assert cause in complaint_about(DeltaIntervalSchedule(delta))


def test_each_of_several_crons_is_checked():
    assert "'0 25 * * *'" in complaint_about(CronTriggerSchedule(("@daily", "0 25 * * *"), "UTC"))
    assert "at least one" in complaint_about(CronTriggerSchedule((), "UTC"))


@pytest.mark.parametrize(
    ("zone", "advice"),
    [("Europe/Zurch", "Did you mean 'Europe/Zurich'?"), ("", "IANA name"), (90_000, "seconds east of UTC")],
)
def test_an_unknown_zone_is_rejected(zone, advice):
    assert advice in complaint_about(CronIntervalSchedule("@daily", zone))
