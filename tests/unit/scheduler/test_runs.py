from datetime import timedelta

import pytest

from windward import DAG, Param
from windward.model.errors import WindwardError

from support.simulation import START, work


def daily(task_options=(), **options):
    with DAG("d", **{"start_date": START, "schedule": "@daily", **options}) as dag:
        work("a", **dict(task_options))
    return dag


def days(sim, dag):
    return [run.logical_date.day for run in sim.runs(dag)]


def test_catch_up_goes_in_order_within_max_active_runs(sim):
    sim.load(dag := daily(max_active_runs=2))
    assert days(sim, dag) == [1, 2]

    while sim.launched:
        sim.finish("a")

    assert days(sim, dag) == list(range(1, 11))


def test_a_restart_neither_repeats_nor_drops_an_interval(sim):
    sim.load(dag := daily(max_active_runs=1))

    while sim.launched:
        sim.finish("a")
        sim.restart()

    assert days(sim, dag) == list(range(1, 11))


def test_without_catch_up_only_the_latest_interval_runs_and_the_next_comes_on_time(sim):
    sim.load(dag := daily(catchup=False))

    sim.wait(hours=11, minutes=59)
    assert days(sim, dag) == [10]
    sim.wait(minutes=1)
    assert days(sim, dag) == [10, 11]


def test_a_clock_that_steps_back_makes_no_second_run(sim):
    sim.load(dag := daily(catchup=False))
    sim.wait(hours=12)

    sim.wait(hours=-1)
    sim.restart()
    sim.wait(hours=1)

    assert days(sim, dag) == [10, 11]


def test_a_continuous_schedule_starts_each_run_where_the_last_ended(sim):
    sim.load(dag := daily(schedule="@continuous", max_active_runs=1))
    sim.wait(minutes=7)

    sim.finish("a")

    first, second = sim.runs(dag)
    assert (second.interval_start, second.interval_end) == (first.interval_end, sim.now)


def test_a_manual_run_waits_its_turn_and_says_why(sim):
    dag = daily(schedule=None, max_active_runs=1)
    sim.trigger(dag)
    sim.trigger(dag)
    assert str(sim.runs(dag)[1].reason) == "the DAG is at max_active_runs=1"

    sim.finish("a")

    assert [run.state for run in sim.runs(dag)] == ["success", "running"]


def test_a_run_dated_in_the_future_waits_for_its_date(sim):
    sim.trigger(daily(schedule=None), logical_date=sim.now + timedelta(days=1))
    assert sim.launched == []

    sim.wait(days=1)
    assert sim.launched == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run_id": "first"}, "already has a run 'first'"),
        ({"logical_date": START}, "already has a run for that logical date"),
        ({"run_id": "a/../b"}, "may contain only"),
        ({"run_id": "scheduled__x"}, "reserved for the scheduler"),
        ({"conf": {"size": 11}}, "param 'size' is invalid: 11 is greater than the maximum of 10"),
        ({"conf": {"text": "x" * 2**20}}, "the limit is 1 MiB"),
    ],
)
def test_a_bad_trigger_is_rejected_and_makes_nothing(sim, options, message):
    dag = daily(schedule=None, params={"size": Param(1, maximum=10)})
    sim.trigger(dag, run_id="first", logical_date=START)

    with pytest.raises(WindwardError, match=message):
        sim.trigger(dag, **options)

    assert len(sim.runs(dag)) == 1


def test_depends_on_past_holds_a_task_behind_a_failure_and_names_it(sim):
    sim.load(dag := daily({"depends_on_past": True}, end_date=START + timedelta(days=2)))
    assert sim.launched == ["a"]

    sim.finish("a")
    sim.finish("a", "failed")

    assert sim.launched == []
    assert sim.why(dag, "a") == "depends_on_past: waits for a to succeed in run scheduled__2024-01-02T00:00:00+00:00"


def test_wait_for_downstream_also_waits_for_the_children_of_the_last_run(sim):
    with DAG("d", start_date=START, end_date=START + timedelta(days=1), schedule="@daily") as dag:
        work("a", wait_for_downstream=True) >> work("b")
    sim.load(dag)

    sim.finish("a")
    assert sim.launched == ["b"]
    sim.finish("b")
    assert sim.launched == ["a"]


def test_a_dag_is_paused_after_too_many_failures_in_a_row(sim):
    sim.load(dag := daily(max_active_runs=1, max_consecutive_failed_dag_runs=2))

    sim.finish("a", "failed")
    sim.finish("a", "failed")

    assert (sim.dag("d").pause_reason, days(sim, dag)) == ("its last 2 runs failed", [1, 2])


def test_more_dags_than_one_step_takes_all_get_their_run(sim, monkeypatch):
    monkeypatch.setattr("windward.scheduler.scheduling_pass.MAX_DAGS_PER_PASS", 2)
    made = [DAG(f"d{number}", schedule="@once", start_date=START) for number in range(9)]

    sim.load(*made)

    assert [len(sim.runs(dag)) for dag in made] == [1] * 9


def test_a_later_task_sees_a_success_that_came_while_its_run_was_under_way(sim):
    with DAG("d", schedule="@daily", start_date=START, end_date=START + timedelta(days=1), catchup=True) as dag:
        work("a") >> work("b")
    sim.load(dag)
    earlier, later = sim.start("a"), sim.start("a")
    sim.finish(earlier), sim.finish("b"), sim.finish(later)

    assert (later.previous_success, sim.start("b").previous_success.run_id) == (None, earlier.run.run_id)
