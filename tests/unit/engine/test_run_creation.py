from datetime import timedelta

import pytest

from windward.engine import run_creation
from windward.engine.run import start_run
from windward.engine.run_queue import RunQueue
from windward.model.reasons import ReasonCode
from windward.model.schedules import DeltaIntervalSchedule, Interval, Timing
from windward.model.states import RunState, RunType
from windward.protocol.commands import TriggerDagRun

from support.engine import NOW, day, new_dag, new_effects, new_graph, new_run

ONE_TASK = new_graph({"task_id": "a"})


def daily(catchup, **spec):
    timing = Timing(schedule=DeltaIntervalSchedule(timedelta(days=1)), start=day(1), catchup=catchup)
    dag = new_dag(timing, **spec)
    dag.last_interval, dag.next_interval = Interval(day(1), day(2)), Interval(day(2), day(3))
    return dag


@pytest.mark.parametrize(("catchup", "start"), [(True, day(2)), (False, day(19))])
def test_only_catch_up_runs_an_interval_that_time_has_passed(catchup, start):
    dag = daily(catchup)

    assert run_creation.interval_to_run(dag, dag.next_interval, day(20)).start == start


def test_assets_go_before_the_timetable_unless_the_dag_forbids_their_runs():
    dag, scheduled_only = daily(True), daily(True, allowed_run_types=(RunType.SCHEDULED,))

    assert run_creation.due_run_type(dag, NOW, assets_updated=True) is RunType.ASSET_TRIGGERED
    assert run_creation.due_run_type(scheduled_only, NOW, assets_updated=True) is RunType.SCHEDULED
    assert run_creation.due_run_type(dag, day(2), assets_updated=False) is None


@pytest.mark.parametrize(
    ("delay", "was_broken", "start"),
    [
        (timedelta(minutes=5), False, day(2)),
        (timedelta(minutes=5), True, day(19)),
        (timedelta(hours=2), False, day(19)),
    ],
)
def test_a_short_parse_delay_keeps_the_run_that_fell_due_in_it(delay, was_broken, start):
    dag = daily(False)
    run_creation.begin_parse_delay(new_effects(day(3)), dag)
    run_creation.end_parse_delay(new_effects(day(3) + delay), dag, was_broken=was_broken)

    assert run_creation.next_interval(dag, day(20)).start == start


def test_two_triggers_in_one_second_get_different_dates():
    taken = set()
    for _ in range(3):
        run = run_creation.unique_manual_run(new_dag(), TriggerDagRun(dag_id="d"), NOW, taken.__contains__)
        taken.add(run.logical_date)

    assert sorted(date.microsecond for date in taken) == [0, 1, 2]


def start_queued(dag, runs):
    queue = RunQueue()
    queue.update({run.record.id: run for run in runs})
    assert queue.start(new_effects(), dag, {}, NOW)
    return queue


def test_queued_runs_start_oldest_first_up_to_the_limit():
    dag = daily(True, max_active_runs=2)
    runs = [new_run(dag, ONE_TASK, number) for number in (3, 1, 2)]

    start_queued(dag, runs)

    assert [run.record.state for run in runs] == [RunState.QUEUED, RunState.RUNNING, RunState.RUNNING]
    assert runs[0].record.reason.code is ReasonCode.MAX_ACTIVE_RUNS


def test_a_run_that_is_not_due_reports_when_it_will_be():
    dag = daily(True)

    queued = start_queued(dag, [new_run(dag, ONE_TASK, 25)])

    assert queued.next_due == day(26)


@pytest.mark.parametrize("depends_on_past", [True, False])
def test_an_earlier_run_preempts_a_later_one_only_if_that_waits_for_it(depends_on_past):
    dag, graph = daily(True, max_active_runs=1), new_graph({"task_id": "a", "depends_on_past": depends_on_past})
    earlier, later = new_run(dag, graph, 1), new_run(dag, graph, 2)
    start_run(new_effects(), later)

    queued = start_queued(dag, [earlier, later])

    running = [run for run in (earlier, later) if run.record.state is RunState.RUNNING]
    assert (running, queued.blockers) == (([earlier], []) if depends_on_past else ([later], [later]))


def test_a_preempted_run_watches_the_later_runs_that_still_work():
    dag = daily(True, max_active_runs=2)
    waits = new_graph({"task_id": "a", "depends_on_past": True})
    first, second, third = new_run(dag, waits, 1), new_run(dag, waits, 2), new_run(dag, ONE_TASK, 3)
    for run in (second, third):
        start_run(new_effects(), run)

    queued = start_queued(dag, [first, second, third])

    assert (first.record.state, second.record.state) == (RunState.RUNNING, RunState.QUEUED)
    assert queued.blockers == [third]
