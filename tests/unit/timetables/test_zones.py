from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pendulum
import pytest
from dateutil import tz

from windward.model.errors import ScheduleError
from windward.timetables.datetimes import tzinfo_of, zone_of

from unit.timetables.examples import utc


class LikePytz(tzinfo):
    zone = "Asia/Seoul"


@pytest.mark.parametrize(
    "seoul", [pendulum.timezone("Asia/Seoul"), ZoneInfo("Asia/Seoul"), tz.gettz("Asia/Seoul"), LikePytz()], ids=type
)
def test_a_named_zone_keeps_its_name(seoul):
    assert zone_of(seoul) == "Asia/Seoul"


@pytest.mark.parametrize("zone", [UTC, pendulum.UTC, ZoneInfo("UTC"), tz.UTC, pendulum.timezone(0)])
def test_every_spelling_of_utc_is_the_same_zone(zone):
    assert zone_of(zone) == "UTC"


@pytest.mark.parametrize("fixed", [timezone(timedelta(hours=-1)), pendulum.timezone(-3600), tz.tzoffset(None, -3600)])
def test_a_fixed_offset_survives_the_round_trip(fixed):
    assert utc("2024-06-01T12:00").astimezone(tzinfo_of(zone_of(fixed))).hour == 11


def test_the_machines_own_zone_is_stored_by_name(monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Zurich")

    assert zone_of(tz.tzlocal()) == "Europe/Zurich"


def test_a_nameless_zone_with_clock_changes_is_rejected():
    with pytest.raises(ScheduleError, match="no IANA name"):
        zone_of(tz.tzstr("EST5EDT"))
