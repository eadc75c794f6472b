"""Answers recorded from Airflow, as tests/conformance/vectors/README.md describes."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pytest
from dateutil.relativedelta import relativedelta

from windward.model.dialects import Dialect
from windward.model.errors import ScheduleError
from windward.model.schedules import Interval, Schedule, Timing
from windward.sdk import timetables as sdk
from windward.timetables import describe, manual_interval
from windward.timetables.descriptions import validate

from support.instance import ROOT
from unit.timetables.examples import interval, runs_of, utc
from unit.timetables.reference_cron import ticks_between

VECTORS = ROOT / "tests/conformance/vectors/schedules.jsonl"
RUNS_RECORDED = 6


@dataclass
class Case:
    """One line of the recording, in one dialect."""

    line: int
    dialect: Dialect
    row: dict[str, Any]

    @property
    def schedule(self) -> Schedule:
        rules = self.dialect.rules
        written = self.row["schedule"]
        value = rules.default_schedule if written == "omitted" else _argument(written)
        timetable = sdk.to_timetable(value, zone=self.row["tz"], data_intervals=rules.data_intervals)
        return sdk.to_schedule_data(timetable, self.dialect)

    @property
    def timing(self) -> Timing:
        catchup = self.dialect.rules.catchup if self.row["catchup"] == "omitted" else self.row["catchup"]
        return Timing(schedule=self.schedule, start=self._local("start"), end=self._local("end"), catchup=catchup)

    @property
    def now(self) -> datetime:
        return utc(self.row["now"])

    @property
    def last(self) -> Interval | None:
        return _interval(self.row["last"]) if "last" in self.row else None

    @property
    def recorded_runs(self) -> list[Interval]:
        return [_interval(run) for run in self.row["runs"]]

    @property
    def recorded_manual(self) -> Interval:
        # Where Airflow raised, for want of any complete interval, a manual run covers an instant.
        return _interval(self.row["manual"] or self.row["now"])

    @property
    def runs(self) -> list[Interval]:
        return runs_of(self.timing, self.now, RUNS_RECORDED, self.last)

    def _local(self, key: str) -> datetime | None:
        wall = self.row.get(key)
        return wall and datetime.fromisoformat(wall).replace(tzinfo=ZoneInfo(self.row["tz"])).astimezone(UTC)


def _argument(written: Any) -> Any:
    match written:
        case {"timedelta": seconds}:
            return timedelta(seconds=seconds)
        case {"relativedelta": fields}:
            return relativedelta(**fields)
        case dict():
            (name, first), *rest = written.items()
            options = {key: timedelta(seconds=value) if key == "interval" else value for key, value in rest}
            return getattr(sdk, name)(relativedelta(**first) if isinstance(first, dict) else first, **options)
    return written


def _interval(recorded: str | list[str]) -> Interval:
    return interval(recorded) if isinstance(recorded, str) else interval(*recorded)


CASES = [
    Case(line, Dialect(dialect), row)
    for line, row in enumerate(map(json.loads, VECTORS.read_text().splitlines()), 1)
    for dialect in row["dialects"]
]


def cases(wanted):
    chosen = [case for case in CASES if wanted(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: f"line{case.line}-airflow{case.dialect}")


def accepted(case: Case) -> bool:
    return "rejected" not in case.row


def wrong(case: Case) -> bool:
    return "bug" in case.row


def has_year_field(case: Case) -> bool:
    return isinstance(case.row["schedule"], str) and len(case.row["schedule"].split()) == 7


@cases(lambda case: accepted(case) and not wrong(case))
def test_gives_airflows_answer(case):
    validate(case.schedule)

    assert case.runs == case.recorded_runs
    assert manual_interval(case.schedule, case.now) == case.recorded_manual


@cases(lambda case: case.row.get("rejected") == "AirflowTimetableInvalid")
def test_rejects_what_airflow_rejects(case):
    with pytest.raises(ScheduleError):
        validate(case.schedule)


@cases(lambda case: wrong(case) and not has_year_field(case))
def test_follows_the_wall_clock_where_airflow_does_not(case):
    timing = case.timing
    every = _reference_runs(case, around=timing.start if timing.catchup else case.now)
    runs = [run for run in every if run.start >= timing.start and not (case.last and run.start <= case.last.start)]
    if not timing.catchup:
        latest_due = max(run.end for run in every if run.end <= case.now)
        runs = [run for run in runs if run.end >= latest_due]
    complete = [run for run in _reference_runs(case, around=case.now) if run.end <= case.now]
    manual = complete[-1] if case.dialect.rules.data_intervals else Interval(case.now, case.now)

    assert case.runs == runs[:RUNS_RECORDED]
    assert manual_interval(case.schedule, case.now) == manual


def _reference_runs(case: Case, around: datetime) -> list[Interval]:
    period = timedelta(days=7 if "SUN" in case.row["schedule"] else 1)
    midnight = around.replace(hour=0, minute=0)
    ticks = ticks_between(case.row["schedule"], case.row["tz"], midnight - 3 * period, midnight + 9 * period)
    if case.dialect.rules.data_intervals:
        return [Interval(start, end) for start, end in pairwise(ticks)]
    return [Interval(tick, tick) for tick in ticks]


@cases(has_year_field)
def test_year_field_runs_in_its_years_and_then_ends(case):
    ticks = [f"{year}-01-01" for year in (2025, 2026, 2027)]
    ends = pairwise(ticks) if case.dialect.rules.data_intervals else zip(ticks, ticks, strict=True)

    assert case.runs == [interval(start, end) for start, end in ends]
    assert manual_interval(case.schedule, case.now) == case.recorded_manual


def test_every_recorded_schedule_survives_storage_and_can_be_described():
    for schedule in {case.schedule for case in CASES if accepted(case)}:
        assert msgspec.json.decode(msgspec.json.encode(schedule), type=Schedule) == schedule
        assert describe(schedule)[0].isupper()
