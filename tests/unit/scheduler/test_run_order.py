"""A cleared run goes ahead of later runs that only wait for it, within `max_active_runs`."""

from datetime import timedelta

import pytest

from windward.model.plans import Selection
from windward.model.states import TaskState
from windward.model.waits import ExternalTaskWait
from windward.protocol.commands import (
    BackfillRequest,
    ClearTaskInstances,
    CreateBackfill,
    MarkTaskInstances,
    UpdateBackfill,
)
from windward.protocol.reports import Suspended
from windward.queries import plans
from windward.sdk.definitions.dag import DAG

from support.simulation import START, work

DAY = timedelta(days=1)


def daily(days=4, limit=1):
    end = START + (days - 1) * DAY
    return DAG("d", schedule="@daily", start_date=START, end_date=end, catchup=True, max_active_runs=limit)


def on_days(first, last=None, **options):
    return Selection(dag_id="d", start=START + first * DAY, end=START + (last or first) * DAY, **options)


def run_states(sim, dag):
    return [run.state for run in sim.runs(dag)]


def finish_all(sim, dag):
    """Return the day of each task that ran, in order."""
    days = []
    while sim.launched:
        assert run_states(sim, dag).count("running") <= dag.max_active_runs
        days.append((sim.finish(sim.launched[0]).run.logical_date - START).days)
    return days


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("restart", [False, True])
def test_a_cleared_run_takes_the_place_of_a_run_that_depends_on_it(sim, limit, restart):
    with daily(5, limit) as dag:
        work("load", depends_on_past=True) >> work("report")
    sim.load(dag)
    sim.finish("load", "failed")
    assert run_states(sim, dag) == ["failed", *["running"] * limit]

    sim.ask(ClearTaskInstances(on_days(0)))
    if restart:
        sim.restart()

    assert run_states(sim, dag) == [*["running"] * limit, "queued"]
    assert str(sim.runs(dag)[-1].reason) == f"the DAG is at max_active_runs={limit}"
    assert sorted(finish_all(sim, dag)) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert run_states(sim, dag) == ["success"] * 5


def test_the_run_that_gave_up_its_place_starts_nothing_until_the_earlier_one_has_ended(sim):
    with daily(2) as dag:
        work("load", depends_on_past=True) >> work("report")
    sim.load(dag)
    sim.finish("load", "failed")
    sim.ask(ClearTaskInstances(on_days(0)))

    sim.finish("load")

    assert (sim.launched, sim.why(dag, "load")) == (["report"], "its run has not started")


def test_wait_for_downstream_does_not_deadlock_after_a_mark(sim):
    with daily(2) as dag:
        work("load", wait_for_downstream=True) >> work("report")
    sim.load(dag)
    sim.finish("load", "failed")

    sim.ask(MarkTaskInstances(on_days(0, tasks=[("load", None)]), TaskState.SUCCESS))

    assert finish_all(sim, dag) == [0, 1, 1]


def test_several_cleared_runs_go_in_order_ahead_of_the_run_that_waits(sim):
    with daily() as dag:
        work("load", depends_on_past=True)
    sim.load(dag)
    for outcome in ("success", "success", "failed"):
        sim.finish("load", outcome)

    sim.ask(ClearTaskInstances(on_days(0, 2)))

    assert finish_all(sim, dag) == [0, 1, 2, 3]


def test_a_run_that_is_still_at_work_makes_way_only_when_that_work_is_done(sim):
    with daily(2) as dag:
        work("load", depends_on_past=True)
        work("side")
    sim.load(dag)
    sim.finish("load", "failed")
    sim.finish("side")

    sim.ask(ClearTaskInstances(on_days(0, only_failed=True)))
    assert (run_states(sim, dag), sim.launched) == (["queued", "running"], ["side"])

    assert finish_all(sim, dag) == [1, 0, 1]
    assert sim.tasks(dag)["side"].try_number == 1


def test_a_run_whose_sensor_waits_for_the_run_before_makes_way_too(sim):
    with daily(2) as dag:
        work("previous") >> work("load") >> work("report")
    sim.load(dag)
    sim.finish("previous")
    sim.finish("load", "failed")
    awaited = ExternalTaskWait(dag_id="d", logical_dates=(START,), task_ids=("load",), allowed=("success",))
    sim.send(Suspended(launch=sim.start("previous").id, state=TaskState.DEFERRED, awaited=awaited, resume_state=b""))

    sim.ask(ClearTaskInstances(on_days(0, only_failed=True)))

    assert finish_all(sim, dag) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("days", "words"),
    [(-1, "before the start_date of 2024-01-01 00:00:00 UTC"), (5, "after the end_date of 2024-01-03 00:00:00 UTC")],
)
def test_a_run_outside_the_dates_of_its_dag_says_which_date_leaves_it_no_tasks(sim, days, words):
    with DAG("d", schedule=None, start_date=START, end_date=START + 2 * DAY) as dag:
        work("a")

    sim.trigger(dag, logical_date=START + days * DAY)

    assert str(sim.runs(dag)[0].reason) == f"no task will run, since the logical date is {words}"


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("by_clearing", [False, True])
def test_a_failed_date_of_a_backfill_goes_ahead_of_the_dates_that_depend_on_it(sim, limit, by_clearing):
    with DAG("d", schedule="@daily", start_date=START, is_paused_upon_creation=True, max_active_runs=limit) as dag:
        work("load", depends_on_past=True)
    sim.load(dag)
    end = START + 3 * DAY
    intervals = plans.backfill_intervals(sim.dag("d"), START, end, sim.now, None)
    key = sim.ask(CreateBackfill(BackfillRequest(dag_id="d", start=START, end=end, intervals=intervals)))
    sim.finish("load", "failed")

    sim.ask(ClearTaskInstances(on_days(0)) if by_clearing else UpdateBackfill(key, "retry"))

    assert finish_all(sim, dag) == [0, 1, 2, 3]
