"""A load that fails is tried again soon, and the runs that fell due meanwhile are made."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace

import pendulum
import pytest
from msgspec.structs import replace

from windward.dag_processor import processor
from windward.dag_processor.processor import DagProcessor
from windward.model.dialects import Dialect
from windward.model.reasons import Failure
from windward.protocol.commands import SetPaused
from windward.protocol.jobs import ParseResult
from windward.runner.schedules import evaluate_timetable
from windward.scheduler.messages import FileParsed
from windward.sdk.definitions.dag import DAG
from windward.sdk.timetables import DagRunInfo, Timetable
from windward.settings import Settings
from windward.worker.supervisor.supervisor import IMPORT_TIMEOUT

from support.simulation import START, work

PATH = "/dags/a.py"
TIMEOUT, SYNTAX = Failure(IMPORT_TIMEOUT, "still running"), Failure("SyntaxError", "on purpose")


class FailingLoads:
    """A supervisor whose loads fail, with a clock that the test moves."""

    def __init__(self, home, error):
        self.settings, self.error, self.now, self.loads = Settings(home), error, 0, []

    async def parse_file(self, job):
        self.loads.append((self.now, job.path))
        return ParseResult(path=job.path, error=self.error)

    def retry_for(self, seconds, paths, monkeypatch):
        async def ignore(_):
            pass

        async def poll():
            async with asyncio.TaskGroup() as group:
                folder = DagProcessor(self, group, ignore, dict.fromkeys(paths, Dialect.THREE))
                for path in paths:
                    folder.parse(path)
                for _ in range(seconds):
                    await folder.wait_for_parses()
                    self.now += 1
                    folder.retry_failed()

        monkeypatch.setattr(processor, "time", SimpleNamespace(monotonic=lambda: self.now))
        asyncio.run(poll())


@pytest.mark.parametrize(
    ("error", "times"),
    [(TIMEOUT, [0, 3, 8, 17, 34, 67, 132, 253, 374]), (SYNTAX, [0, 3, 8, 17, 34, 65, 96, 127, 158])],
)
def test_a_failed_parse_is_retried_within_seconds_and_then_less_often(tmp_path, monkeypatch, error, times):
    supervisor = FailingLoads(tmp_path, error)

    supervisor.retry_for(times[-1], [PATH], monkeypatch)

    assert [when for when, _ in supervisor.loads] == times


def test_many_stuck_files_are_retried_a_few_at_a_time(tmp_path, monkeypatch):
    supervisor, paths = FailingLoads(tmp_path, TIMEOUT), [f"/dags/{number}.py" for number in range(12)]

    supervisor.retry_for(20, paths, monkeypatch)

    retries = [load for load in supervisor.loads if load[0]]
    assert sum(when == 3 for when, _ in retries) == supervisor.settings.scheduler.parsing_processes
    assert {path for _, path in retries} == set(paths)


@pytest.fixture(params=list(Dialect))
def minutely(sim, request):
    """It has made its first run. Its file is loaded again before each run, as at default settings."""
    sim.settings = replace(sim.settings, scheduler=replace(sim.settings.scheduler, min_file_process_interval=30))
    sim.restart()
    with DAG("d", schedule="* * * * *", start_date=START, catchup=False) as dag:
        work("a")
    dag.dialect = request.param
    sim.load(dag)
    return dag


def minutes_with_a_run(sim, dag):
    first, *later = [run.run_after for run in sim.runs(dag)]
    return [(due - first) // timedelta(minutes=1) for due in later]


def fail_for(sim, error, minutes):
    sim.wait(minutes=1)
    sim.send(FileParsed(ParseResult(path=PATH, error=error)))
    sim.wait(minutes=minutes)


@pytest.mark.parametrize("error", [TIMEOUT, Failure("ConnectionError", "refused")])
def test_the_runs_that_fell_due_while_parsing_failed_are_made(sim, minutely, error):
    fail_for(sim, error, 4)

    sim.load(minutely)

    assert minutes_with_a_run(sim, minutely) == [1, 2, 3, 4, 5]


def test_a_slow_parse_loses_no_run(sim, minutely):
    sim.wait(minutes=1)
    sim.wait(minutes=1)

    sim.load(minutely)

    assert minutes_with_a_run(sim, minutely) == [1, 2]


def test_a_file_that_was_broken_until_an_edit_does_not_catch_up(sim, minutely):
    fail_for(sim, SYNTAX, 4)

    sim.load(minutely, noticed_at=sim.now)

    assert minutes_with_a_run(sim, minutely) == [5]


def test_a_file_that_was_stuck_for_hours_does_not_catch_up(sim, minutely):
    fail_for(sim, TIMEOUT, 120)

    sim.load(minutely)

    assert minutes_with_a_run(sim, minutely) == [121]


def test_a_dag_that_was_paused_meanwhile_does_not_catch_up(sim, minutely):
    fail_for(sim, TIMEOUT, 1)
    sim.ask(SetPaused(["d"], True))
    sim.wait(minutes=3)
    sim.load(minutely)

    sim.ask(SetPaused(["d"], False))

    assert minutes_with_a_run(sim, minutely) == [5]


def test_a_dag_at_max_active_runs_still_skips_to_its_latest_run(sim, minutely):
    minutely.max_active_runs = 1
    sim.load(minutely)
    sim.wait(minutes=5)

    sim.finish("a")
    sim.load(minutely)

    assert minutes_with_a_run(sim, minutely) == [5]


def test_runs_delayed_by_a_failing_parse_survive_a_restart(sim, minutely):
    fail_for(sim, TIMEOUT, minutes=3)

    sim.restart()

    assert minutes_with_a_run(sim, minutely) == [1, 2, 3, 4]


class EveryMinute(Timetable):
    """A custom timetable that skips to the latest minute without catch-up, by the simulation's clock."""

    now = None

    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        due = last_automated_data_interval.end.add(minutes=1) if last_automated_data_interval else restriction.earliest
        return DagRunInfo.exact(due if restriction.catchup else max(due, pendulum.instance(self.now)))


@pytest.mark.parametrize(("minutes", "expected"), [(3, [1, 2, 3, 4]), (70, [71])])
def test_a_custom_timetable_keeps_the_runs_of_a_short_parse_delay(sim, monkeypatch, minutes, expected):
    with DAG("d", schedule=EveryMinute(), start_date=START, catchup=False) as dag:
        work("a")

    def parse_and_evaluate():
        monkeypatch.setattr(EveryMinute, "now", sim.now)
        sim.load(dag)
        while sim.timetable_calls:
            sim.send(evaluate_timetable(sim.timetable_calls.pop(), dag))

    parse_and_evaluate()
    sim.now += timedelta(seconds=30)
    sim.send(FileParsed(ParseResult(path=PATH, error=TIMEOUT)))
    sim.wait(minutes=minutes, seconds=30)
    parse_and_evaluate()

    assert minutes_with_a_run(sim, dag) == expected
    assert sim.dag("d").parse_delay is None
