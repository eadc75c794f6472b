from datetime import timedelta

import pytest

from windward.model.errors import ConflictError, NotFoundError
from windward.model.plans import Selection
from windward.model.records import Reprocess
from windward.model.states import RunState, TaskState
from windward.operators.standard.external_task import ExternalTaskMarker
from windward.protocol.commands import (
    BackfillRequest,
    Batch,
    ClearTaskInstances,
    CreateBackfill,
    DeleteDag,
    MarkRuns,
    MarkTaskInstances,
    PruneRuns,
    SetPool,
    UpdateBackfill,
)
from windward.queries import plans, why
from windward.sdk.definitions.dag import DAG
from windward.store import backfills

from support.simulation import START, work


def pipeline(**options):
    with DAG("d", start_date=START, **{"schedule": None, **options}) as dag:
        work("a") >> work("b") >> work("c")
    return dag


def only(*task_ids, **options):
    return Selection(dag_id="d", tasks=[(task_id, None) for task_id in task_ids], **options)


def backfill(sim, days, **options):
    start, end = START, START + timedelta(days=days - 1)
    intervals = plans.backfill_intervals(sim.dag("d"), start, end, sim.now, None)
    return sim.ask(CreateBackfill(BackfillRequest(dag_id="d", start=start, end=end, intervals=intervals, **options)))


def progress(sim, key):
    with sim.store.read() as tx:
        found = backfills.by_id(tx, key)
        return str(backfills.progress(tx, found)), found.ended_at is not None


def finish_all(sim, outcome="success"):
    while sim.launched:
        sim.finish(sim.launched[0], outcome)


@pytest.fixture
def daily(sim):
    """Paused, so that every run is a backfill's."""
    sim.load(dag := pipeline(schedule="@daily", catchup=False, is_paused_upon_creation=True))
    return dag


def test_clearing_downstream_runs_only_those_tasks_again(sim):
    sim.trigger(dag := pipeline())
    finish_all(sim)

    sim.ask(ClearTaskInstances(only("b", downstream=True)))
    finish_all(sim)

    assert {name: task.try_number for name, task in sim.tasks(dag).items()} == {"a": 1, "b": 2, "c": 2}
    assert sim.runs(dag)[0].state is RunState.SUCCESS


def test_a_cleared_task_is_stopped_and_does_not_run_beside_itself(sim):
    sim.trigger(dag := pipeline())
    stale = sim.start("a")

    sim.ask(ClearTaskInstances(only("a")))
    assert (len(sim.stops), sim.launched) == (1, [])
    sim.finish(stale)

    assert sim.launched == ["a"]
    assert sim.states(dag)["b"] is TaskState.NONE


def test_a_clear_survives_a_restart(sim):
    sim.trigger(dag := pipeline())
    sim.finish("a")
    sim.finish("b", "failed")
    sim.ask(ClearTaskInstances(Selection(dag_id="d", only_failed=True)))

    sim.restart()
    finish_all(sim)

    assert sim.runs(dag)[0].state is RunState.SUCCESS


def test_a_plan_that_has_changed_since_its_preview_is_rejected(sim):
    sim.trigger(dag := pipeline())
    finish_all(sim)
    with sim.store.read() as tx:
        preview = plans.plan_clear(tx, only("a"))
    sim.trigger(dag)

    with pytest.raises(ConflictError, match="changed after the preview"):
        sim.ask(ClearTaskInstances(only("a"), preview.digest))
    assert sim.runs(dag)[0].state is RunState.SUCCESS


def test_a_marked_task_keeps_its_mark_when_its_process_reports(sim):
    sim.trigger(dag := pipeline())
    stale = sim.start("a")

    sim.ask(MarkTaskInstances(only("a"), TaskState.FAILED))
    sim.finish(stale)

    assert sim.states(dag) == {"a": "failed", "b": "upstream_failed", "c": "upstream_failed"}


def test_a_run_marked_failed_starts_nothing_more(sim):
    sim.trigger(dag := pipeline())
    sim.finish("a")
    stale = sim.start("b")

    sim.ask(MarkRuns(Selection(dag_id="d"), RunState.FAILED))
    sim.finish(stale)

    assert (sim.runs(dag)[0].state, sim.states(dag)["a"], sim.launched) == ("failed", "success", [])


def test_a_backfill_keeps_to_its_limit_and_order_across_a_restart(sim, daily):
    key = backfill(sim, 5, max_active_runs=2, backwards=True)
    assert sorted(run.logical_date.day for run in sim.runs(daily)) == [4, 5]

    sim.restart()
    finish_all(sim)

    assert progress(sim, key) == ("5 of 5 succeeded", True)


def test_a_backfill_whose_runs_fail_says_so_and_can_be_retried(sim, daily):
    key = backfill(sim, 8)
    finish_all(sim, "failed")
    assert progress(sim, key) == ("8 of 8 failed", True)

    sim.ask(UpdateBackfill(key, "retry"))
    finish_all(sim)

    assert progress(sim, key) == ("8 of 8 succeeded", True)
    assert len(sim.runs(daily)) == 8


@pytest.mark.parametrize(
    ("reprocess", "tries"), [("missing", [1, 1, 1]), ("failed", [1, 2, 1]), ("all", [2, 2, 1])], ids=str
)
def test_reprocessing_decides_which_dates_run_again(sim, daily, reprocess, tries):
    backfill(sim, 1)
    finish_all(sim)
    backfill(sim, 2)
    finish_all(sim, "failed")

    backfill(sim, 3, reprocess=Reprocess(reprocess))
    finish_all(sim)

    assert [sim.tasks(daily, run)["a"].try_number for run in range(3)] == tries


def test_a_paused_backfill_starts_no_date_and_a_cancelled_one_ends(sim, daily):
    key = backfill(sim, 3, max_active_runs=1)

    sim.ask(UpdateBackfill(key, "pause"))
    finish_all(sim)
    assert progress(sim, key) == ("1 of 3 succeeded, 2 waiting", False)

    sim.ask(UpdateBackfill(key, "cancel"))
    assert progress(sim, key) == ("1 of 3 succeeded, 2 not run", True)


def test_a_backfill_of_some_tasks_runs_no_others(sim, daily):
    key = backfill(sim, 1, task_ids=["b"])

    assert sim.launched == ["b"]
    sim.finish("b")
    assert (sim.launched, progress(sim, key)) == ([], ("1 of 1 succeeded", True))


def test_why_follows_a_wait_to_the_holder_of_a_full_pool(sim):
    sim.ask(SetPool("db", 1))
    with DAG("d", schedule=None) as dag:
        work("first", pool="db", priority_weight=9)
        work("second", pool="db") >> work("after")
    run_id = sim.trigger(dag)
    sim.start("first")

    with sim.store.read() as tx:
        causes = why.explain_task(tx, sim.runs(dag)[0], "after", None, server_is_up=True)

    assert [cause.task.task_id for cause in causes] == ["after", "second"]
    assert causes[-1].items == [f"held by d.first in {run_id}"]


def with_a_resource():
    with DAG("d", schedule=None) as dag:
        make = work("make")
        make >> work("use") >> work("drop").as_teardown(setups=make)
    return dag


def test_clearing_failed_work_also_clears_its_setup(sim):
    sim.trigger(dag := with_a_resource())
    sim.finish("make")
    sim.finish("use", "failed")
    sim.finish("drop")

    sim.ask(ClearTaskInstances(Selection(dag_id="d", only_failed=True)))
    finish_all(sim)

    assert {name: task.try_number for name, task in sim.tasks(dag).items()} == {"make": 2, "use": 2, "drop": 2}


def test_a_run_marked_failed_still_tears_down(sim):
    sim.trigger(dag := with_a_resource())
    sim.finish("make")

    sim.ask(MarkRuns(Selection(dag_id="d"), RunState.FAILED))
    sim.finish("drop")

    assert (sim.runs(dag)[0].state, sim.states(dag)["use"], sim.states(dag)["drop"]) == ("failed", "failed", "success")


@pytest.mark.parametrize(
    "again",
    [ClearTaskInstances(Selection(dag_id="d", only_failed=True)), MarkRuns(Selection(dag_id="d"), RunState.QUEUED)],
)
def test_a_run_marked_failed_does_not_succeed_on_the_tasks_that_the_mark_skipped(sim, again):
    sim.trigger(dag := pipeline(default_args={"retries": 1}))
    sim.finish("a", "failed")
    sim.ask(MarkRuns(Selection(dag_id="d"), RunState.FAILED))

    sim.ask(again)
    finish_all(sim)

    assert (sim.runs(dag)[0].state, sim.states(dag)["c"]) in {("success", "success"), ("failed", "upstream_failed")}


def test_a_mark_leaves_removed_tasks_removed(sim, daily):
    backfill(sim, 1, task_ids=["b"])

    sim.ask(MarkTaskInstances(Selection(dag_id="d"), TaskState.SUCCESS))

    assert sim.states(daily) == {"a": "removed", "b": "success", "c": "removed"}


def test_a_later_backfill_runs_the_tasks_that_an_earlier_left_out(sim, daily):
    backfill(sim, 1, task_ids=["a"])
    finish_all(sim)

    backfill(sim, 1)
    finish_all(sim)

    assert {name: task.try_number for name, task in sim.tasks(daily).items()} == {"a": 1, "b": 1, "c": 1}


def test_cancelling_ends_a_backfill_that_a_failed_date_holds_up(sim):
    sim.load(pipeline(schedule="@daily", is_paused_upon_creation=True, default_args={"depends_on_past": True}))
    key = backfill(sim, 3)
    finish_all(sim, "failed")

    sim.ask(UpdateBackfill(key, "cancel"))

    assert progress(sim, key) == ("1 of 3 failed, 2 not run", True)


def test_the_preview_of_an_unpause_leaves_out_the_dates_that_have_a_run(sim):
    sim.load(pipeline(schedule="@daily", end_date=START + timedelta(days=2), is_paused_upon_creation=True))
    backfill(sim, 2)
    finish_all(sim)

    with sim.store.read() as tx:
        assert [run.logical_date.day for run in plans.plan_unpause(tx, "d", sim.now).runs] == [3]


def test_a_deleted_dag_whose_file_is_there_does_not_run_its_history_again(sim):
    sim.load(dag := pipeline(schedule="@daily", end_date=START))
    finish_all(sim)

    sim.ask(DeleteDag("d"))
    sim.restart()

    assert (sim.runs(dag), sim.dag("d").paused) == ([], True)


def test_cleaning_keeps_the_last_success(sim):
    dag = pipeline()
    for outcome in ("success", "success", "failed", "failed"):
        sim.trigger(dag)
        finish_all(sim, outcome)

    sim.ask(PruneRuns(sim.now + timedelta(days=1)))

    assert [run.state for run in sim.runs(dag)] == ["success", "failed"]


def test_clearing_downstream_follows_a_marker_into_another_dag(sim):
    with DAG("d", start_date=START, schedule=None) as first:
        work("a") >> ExternalTaskMarker(task_id="marker", external_dag_id="other", external_task_id="wait")
    with DAG("other", start_date=START, schedule=None) as second:
        work("before") >> work("wait") >> work("after")
    for dag in (first, second):
        sim.trigger(dag, logical_date=START)
    finish_all(sim)

    plan = sim.ask(ClearTaskInstances(only("a", downstream=True)))

    assert {run.dag_id: [task.task_id for task in run.tasks] for run in plan.runs} == {
        "d": ["a", "marker"],
        "other": ["wait", "after"],
    }


def test_commands_sent_together_are_undone_if_one_is_rejected(sim):
    dag = pipeline()
    run_id = sim.trigger(dag)
    job, replies = sim.start("a"), []
    fail = MarkRuns(Selection(dag_id="d", run_ids=[run_id]), RunState.FAILED)

    sim.scheduler.submit(SetPool("before", 1), replies.append)
    sim.scheduler.submit(Batch([fail, ClearTaskInstances(Selection(dag_id="d", run_ids=["nope"]))]), replies.append)
    sim.send(SetPool("after", 1))

    with pytest.raises(NotFoundError, match="nope"):
        replies[1].unwrap(Batch.reply_type)
    assert {"before", "after"} <= sim.scheduler.state.pools.keys()
    assert (sim.runs(dag)[0].state, sim.stops) == ("running", [])
    sim.finish(job)
    assert sim.launched == ["b"]


def test_a_retry_waits_for_an_upstream_task_that_was_cleared(sim):
    dag = pipeline(default_args={"retries": 1})
    sim.trigger(dag)
    sim.finish("a")
    sim.finish("b", "failed")

    sim.ask(ClearTaskInstances(only("a")))
    sim.wait(minutes=10)
    assert (sim.launched, sim.why(dag, "b")) == (["a"], "waits for upstream task a")

    sim.finish("a")
    assert sim.finish("b", "failed").task.try_number == 2
    assert sim.states(dag)["b"] == "failed"


def test_a_task_that_is_cleared_while_queued_still_says_why_it_waits(sim):
    sim.trigger(dag := pipeline(default_args={"pool": "absent"}))

    sim.ask(ClearTaskInstances(only("a")))

    assert sim.why(dag, "a").startswith("pool absent does not exist")


def test_a_backfills_run_that_is_cleared_waits_for_the_backfills_limit(sim):
    sim.load(dag := pipeline(schedule="@daily", catchup=False, is_paused_upon_creation=True))
    backfill(sim, 2, max_active_runs=1)
    sim.finish("a", "failed")

    sim.ask(ClearTaskInstances(only("a", run_ids=[sim.runs(dag)[0].run_id])))

    assert str(sim.runs(dag)[0].reason) == "its backfill is at max_active_runs=1"


def test_a_run_that_ends_and_is_cleared_while_its_task_is_queued_continues(sim):
    run_id = sim.trigger(dag := pipeline(default_args={"pool": "late"}))

    sim.ask(
        Batch(
            [
                MarkRuns(Selection(dag_id="d"), RunState.FAILED),
                ClearTaskInstances(Selection(dag_id="d", run_ids=[run_id])),
            ]
        )
    )
    sim.ask(SetPool("late", 1))

    assert (sim.launched, sim.runs(dag)[0].state) == (["a"], "running")
