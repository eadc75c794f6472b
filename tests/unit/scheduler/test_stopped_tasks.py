"""Tasks that were stopped by `fail_fast`, `dagrun_timeout` or a mark on their run, and how they are run again."""

from datetime import timedelta

import pytest

from windward.model.dialects import Dialect
from windward.model.plans import Selection
from windward.model.states import RunState, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, SetPool
from windward.sdk.definitions.dag import DAG

from support.simulation import work

WHOLE_RUN = Selection(dag_id="d")
ONLY_FAILED = Selection(dag_id="d", only_failed=True)


def only(*task_ids, **options):
    return Selection(dag_id="d", tasks=[(task_id, None) for task_id in task_ids], **options)


def finish_all(sim):
    while sim.launched:
        sim.finish(sim.launched[0])


def failed_fast(sim):
    """`a` has failed while `side` was running."""
    with DAG("d", schedule=None, fail_fast=True) as dag:
        work("a") >> work("b")
        work("side") >> work("end")
    sim.trigger(dag)
    side = sim.start("side")
    sim.finish("a", "failed")
    sim.finish(side, "failed")
    return dag


def timed_out(sim, dialect):
    """`done` has succeeded, and `a` and `side` were running at the timeout."""
    with DAG("d", schedule=None, dagrun_timeout=timedelta(hours=1)) as dag:
        work("done") >> work("a") >> work("b")
        work("side") >> work("end")
    dag.dialect = dialect
    sim.trigger(dag)
    sim.finish("done")
    jobs = [sim.start("a"), sim.start("side")]
    sim.wait(hours=1)
    for job in jobs:
        sim.finish(job, "failed")
    return dag


def test_a_run_that_fails_fast_is_failed_though_its_last_tasks_are_skipped(sim):
    dag = failed_fast(sim)

    run = sim.runs(dag)[0]
    assert sim.states(dag) == {"a": "failed", "b": "skipped", "side": "failed", "end": "skipped"}
    assert (run.state, str(run.reason)) == ("failed", "task a failed")


@pytest.mark.parametrize(
    "repair",
    [
        ClearTaskInstances(ONLY_FAILED),
        ClearTaskInstances(only("a")),
        ClearTaskInstances(only("a", downstream=True, only_failed=True)),
        MarkTaskInstances(only("a"), TaskState.SUCCESS),
    ],
)
def test_repairing_the_failure_runs_everything_that_it_stopped(sim, repair):
    dag = failed_fast(sim)

    plan = sim.ask(repair)
    finish_all(sim)

    assert {task.task_id for task in plan.runs[0].tasks + plan.runs[0].unblocked} == {"a", "b", "side", "end"}
    assert (sim.runs(dag)[0].state, set(sim.states(dag).values())) == ("success", {"success"})


def test_repairing_a_stopped_task_leaves_the_failure_and_the_run_failed(sim):
    dag = failed_fast(sim)

    sim.ask(ClearTaskInstances(only("side", downstream=True)))
    finish_all(sim)

    assert sim.states(dag) == {"a": "failed", "b": "skipped", "side": "success", "end": "success"}
    assert sim.runs(dag)[0].state == "failed"


def test_a_teardown_that_was_skipped_with_its_setup_runs_after_the_repair(sim):
    with DAG("d", schedule=None, fail_fast=True) as dag:
        make = work("make")
        work("a") >> make >> work("use") >> work("drop").as_teardown(setups=make)
    sim.trigger(dag)
    sim.finish("a", "failed")
    assert sim.states(dag)["drop"] == "skipped"

    sim.ask(ClearTaskInstances(ONLY_FAILED))
    finish_all(sim)

    assert set(sim.states(dag).values()) == {"success"}


def test_stopped_work_whose_teardown_has_run_gets_its_setup_again(sim):
    with DAG("d", schedule=None, fail_fast=True) as dag:
        make = work("make")
        make >> work("use") >> work("drop").as_teardown(setups=make)
        work("a")
    sim.trigger(dag)
    sim.finish("make")
    use = sim.start("use")
    sim.finish("a", "failed")
    sim.finish(use, "failed")
    sim.finish("drop")

    sim.ask(ClearTaskInstances(only("a")))
    finish_all(sim)

    assert {name: task.try_number for name, task in sim.tasks(dag).items()} == {"a": 2, "make": 2, "use": 2, "drop": 2}


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize("repair", [ClearTaskInstances(ONLY_FAILED), MarkRuns(WHOLE_RUN, RunState.QUEUED)])
def test_the_tasks_that_a_timeout_stopped_are_run_again(sim, dialect, repair):
    dag = timed_out(sim, dialect)

    plan = sim.ask(repair)
    finish_all(sim)

    assert {task.task_id for task in plan.runs[0].tasks} == {"a", "b", "side", "end"}
    assert (sim.runs(dag)[0].state, set(sim.states(dag).values())) == ("success", {"success"})
    assert sim.tasks(dag)["done"].try_number == 1


@pytest.mark.parametrize("dialect", Dialect)
def test_a_run_that_timed_out_stays_failed_until_all_of_it_is_repaired(sim, dialect):
    dag = timed_out(sim, dialect)

    sim.ask(MarkTaskInstances(only("a"), TaskState.SUCCESS))
    finish_all(sim)
    run = sim.runs(dag)[0]
    assert (sim.states(dag)["b"], run.state, run.reason.code) == ("success", "failed", "run_timeout")

    sim.ask(ClearTaskInstances(ONLY_FAILED))
    finish_all(sim)
    assert (sim.runs(dag)[0].state, set(sim.states(dag).values())) == ("success", {"success"})


def test_marking_stopped_tasks_skipped_accepts_that_they_did_not_run(sim):
    dag = timed_out(sim, Dialect.THREE)

    sim.ask(MarkTaskInstances(only("a", "side"), TaskState.SKIPPED))

    assert (sim.runs(dag)[0].state, sim.launched) == ("success", [])


def test_a_run_marked_success_has_nothing_stopped_left(sim):
    dag = timed_out(sim, Dialect.THREE)

    sim.ask(MarkRuns(WHOLE_RUN, RunState.SUCCESS))

    assert set(sim.states(dag).values()) == {"success"}
    assert sim.ask(ClearTaskInstances(ONLY_FAILED)).runs == []


def test_a_run_marked_failed_before_any_task_began_has_tasks_to_run_again(sim):
    with DAG("d", schedule=None) as dag:
        work("a", pool="later") >> work("b")
    sim.trigger(dag)
    sim.ask(MarkRuns(WHOLE_RUN, RunState.FAILED))
    sim.ask(SetPool("later", 1))

    sim.ask(ClearTaskInstances(ONLY_FAILED))
    finish_all(sim)

    assert sim.states(dag) == {"a": "success", "b": "success"}


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize(
    "mark", [MarkTaskInstances(only("a"), TaskState.SUCCESS), MarkRuns(WHOLE_RUN, RunState.SUCCESS)]
)
def test_marking_a_task_long_after_it_ended_keeps_its_duration(sim, mark, retries):
    with DAG("d", schedule=None) as dag:
        work("a", retries=retries, retry_delay=timedelta(hours=1))
    sim.trigger(dag)
    job = sim.start("a")
    sim.wait(seconds=2)
    sim.finish(job, "failed")
    sim.wait(minutes=19)

    sim.ask(mark)

    task, run = sim.tasks(dag)["a"], sim.runs(dag)[0]
    assert (task.state, task.ended_at - task.started_at) == ("success", timedelta(seconds=2))
    # A run with a retry to come was still running until the mark.
    assert run.ended_at - run.started_at == timedelta(seconds=2, minutes=19 * retries)
