from datetime import timedelta

import pytest

from windward.model.schedules import (
    CalendarDelta,
    CronIntervalSchedule,
    CronTriggerSchedule,
    DeltaIntervalSchedule,
    DeltaTriggerSchedule,
    Events,
    Never,
    Once,
)
from windward.timetables import describe, summary

from unit.timetables.examples import utc

DATES = (utc("2024-01-05"), utc("2024-03-01"))


@pytest.mark.parametrize(
    ("schedule", "short", "long"),
    [
        (Never(), "", "Only when triggered"),
        (Once(), "@once", "A single run"),
        (CronIntervalSchedule("@daily", "UTC"), "@daily", "At 00:00"),
        (CronTriggerSchedule(("@daily", "0 17 * * *"), "UTC"), "@daily, 0 17 * * *", "At 00:00; At 17:00"),
        (DeltaIntervalSchedule(timedelta(days=1)), "1 day", "Every day"),
        (DeltaTriggerSchedule(timedelta(minutes=90)), "1 hour 30 minutes", "Every 1 hour 30 minutes"),
        (DeltaTriggerSchedule(CalendarDelta(months=1, day=31)), "1 month (day 31)", "Every month (day 31)"),
        (Events(DATES), "2 events", "2 events, from 2024-01-05 to 2024-03-01"),
        (Events(DATES, description="Paydays"), "Paydays", "Paydays"),
    ],
)
def test_a_schedule_has_a_label_and_a_phrase(schedule, short, long):
    assert (summary(schedule), describe(schedule)) == (short, long)


@pytest.mark.parametrize(
    ("cron", "phrase"),
    [
        ("5 9 * * * 30", "09:05:30"),
        ("0 0 * * L5", "last Friday"),
        ("0 0 13 * 5", "day 13 of the month; also at 00:00, only on Friday"),
        ("*/90 * * * *", "Every hour"),
    ],
)
def test_the_phrase_says_what_the_cron_really_does(cron, phrase):
    assert phrase in describe(CronIntervalSchedule(cron, "UTC"))


def test_a_cron_that_cannot_be_described_is_shown_as_written():
    assert describe(CronIntervalSchedule("not a cron", "UTC")) == "not a cron"
