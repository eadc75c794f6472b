from datetime import timedelta
from itertools import pairwise

import pytest

from windward.engine.backfills import TRANSITIONS, BackfillState
from windward.model.errors import ConflictError
from windward.model.plans import Selection
from windward.model.records import Reprocess
from windward.protocol.commands import ClearTaskInstances, CreateBackfill, SetPaused, UpdateBackfill
from windward.queries import backfills as queries, plans
from windward.sdk.definitions.dag import DAG
from windward.store import backfills

from support.simulation import START, work

ALL, FAILED = Reprocess.ALL, Reprocess.FAILED


def chain(sim, *names, days=3, paused=True, **options):
    """Load a daily DAG of tasks in a row."""
    end = START + timedelta(days=days - 1)
    with DAG("d", start_date=START, end_date=end, schedule="@daily", is_paused_upon_creation=paused, **options) as dag:
        tasks = [work(name) for name in names]
        for before, after in pairwise(tasks):
            before >> after
    sim.load(dag)
    return dag


def order_for(sim, days, task_ids=(), conf=None, **options):
    start, end = START, START + timedelta(days=days - 1)
    with sim.store.read() as tx:
        return queries.build_request(
            tx, sim.dag("d"), None, start=start, end=end, task_ids=task_ids, conf=conf, **options
        )


def preview(sim, *arguments, **options):
    order = order_for(sim, *arguments, **options)
    with sim.store.read() as tx:
        return plans.plan_backfill(tx, order, sim.now)


def backfill(sim, *arguments, **options):
    return sim.ask(CreateBackfill(order_for(sim, *arguments, **options)))


def status(sim, key):
    with sim.store.read() as tx:
        return queries.backfill_status(tx, queries.get_backfill(tx, key))


def told(sim, key):
    found = status(sim, key)
    return f"{found.name}: {found.progress}"


def finish_all(sim, failing=()):
    """Return the day and the task of all that ran. `failing` has task ids and days."""
    ran = []
    while sim.launched:
        job = sim.start(name := sim.launched[0])
        day = job.run.logical_date.day
        sim.finish(job, "failed" if name in failing or day in failing else "success")
        ran.append(f"{day}{name}")
    return sorted(ran)


@pytest.mark.parametrize("reprocess", [Reprocess.MISSING, FAILED])
@pytest.mark.parametrize("edited", [("a", "b", "new"), ("a", "new", "b"), ("other", "a", "b", "new", "last")])
def test_a_backfill_of_a_new_task_runs_it_and_nothing_that_has_succeeded(sim, edited, reprocess):
    chain(sim, "a", "b", days=2, paused=False)
    finish_all(sim)
    dag = chain(sim, *edited, days=2)
    options = {"reprocess": reprocess, "with_upstream": "other" not in edited}

    plan = preview(sim, 2, ["new"], **options)
    key = backfill(sim, 2, ["new"], **options)

    assert [[task.task_id for task in run.tasks] for run in plan.runs] == [["new"], ["new"]]
    assert finish_all(sim) == ["1new", "2new"]
    assert (told(sim, key), sim.runs(dag)[0].state) == ("success: 2 of 2 succeeded", "success")
    assert preview(sim, 2, ["new"], **options).skip_reasons == {"already succeeded": 2}


def test_a_task_that_is_added_below_a_branch_is_skipped_where_the_branch_chose_another(sim):
    def load(*added):
        with DAG("d", start_date=START, end_date=START, schedule="@daily", is_paused_upon_creation=False) as dag:
            branch, chosen = work("branch"), work("chosen")
            branch >> [chosen, *map(work, added)]
            if "join" in added:
                chosen >> dag.get_task("join")
        sim.load(dag)

    load()
    sim.finish("branch", xcoms={"skipmixin_key": b'{"followed": ["chosen"]}'})
    finish_all(sim)
    load("new_arm", "join")

    key = backfill(sim, 1, ["new_arm", "join"])

    assert finish_all(sim) == ["1join"]
    assert told(sim, key) == "success: 1 of 1 succeeded"


def test_a_backfill_of_some_tasks_is_judged_by_those_tasks(sim):
    chain(sim, "a", "b", days=2, paused=False)
    sim.finish("a")
    sim.finish("a")
    finish_all(sim, failing=[2])
    dag = chain(sim, "a", "new", "b", days=2)

    key = backfill(sim, 2, ["new"])
    finish_all(sim, failing=[1])

    assert [run.state for run in sim.runs(dag)] == ["success", "failed"]
    with sim.store.read() as tx:
        assert [state for _, state in backfills.dates_with_states(tx, queries.get_backfill(tx, key))] == [
            "failed",
            "success",
        ]
    sim.ask(UpdateBackfill(key, "retry"))
    assert (finish_all(sim), told(sim, key)) == (["1new"], "success: 2 of 2 succeeded")


def test_catch_up_runs_the_tasks_that_a_backfill_left_out(sim):
    dag = chain(sim, "a", "b", max_active_runs=1)
    key = backfill(sim, 2, ["a"])
    finish_all(sim)
    with sim.store.read() as tx:
        plan = plans.plan_unpause(tx, "d", sim.now)
        assert backfills.count_complete_runs(tx, {"d": (START, sim.now)})["d"] == 0

    sim.ask(SetPaused(["d"], False))

    assert [[task.task_id for task in run.tasks] for run in plan.runs] == [["b"], ["b"], ["a", "b"]]
    assert sim.launched == ["b"]
    assert finish_all(sim, failing=[2]) == ["1b", "2b", "3a", "3b"]
    assert (len(sim.runs(dag)), told(sim, key)) == (3, "success: 2 of 2 succeeded")


def test_catch_up_waits_for_a_backfill_of_some_tasks_that_is_still_at_work(sim):
    chain(sim, "a", "b")
    backfill(sim, 2, ["a"])

    sim.ask(SetPaused(["d"], False))

    assert finish_all(sim) == ["1a", "1b", "2a", "2b", "3a", "3b"]


def test_catch_up_keeps_to_a_tasks_own_start_date(sim):
    with DAG(
        "d", start_date=START, end_date=START + timedelta(1), schedule="@daily", is_paused_upon_creation=True
    ) as d:
        work("a") >> work("late", start_date=START + timedelta(1))
    sim.load(d)
    backfill(sim, 2, ["a"])
    finish_all(sim)

    sim.ask(SetPaused(["d"], False))

    assert finish_all(sim) == ["2late"]


@pytest.mark.parametrize(("given", "expected"), [(None, {"n": 2}), ({}, {}), ({"n": 3}, {"n": 3})])
def test_a_conf_that_is_given_replaces_the_runs_own_even_if_it_is_empty(sim, given, expected):
    dag = chain(sim, "a", params={"n": 1})
    backfill(sim, 1, conf={"n": 2})
    finish_all(sim)

    plan = preview(sim, 1, conf=given, reprocess=ALL)
    backfill(sim, 1, conf=given, reprocess=ALL)

    assert sim.runs(dag)[0].conf == expected
    assert (plan.conf_kept, plan.conf_replaced) == ((1, 0) if given is None else (0, 1))


@pytest.mark.parametrize(
    ("action", "expected"),
    [("pause", "paused: 1 of 3 succeeded, 2 waiting"), ("cancel", "cancelled: 1 of 3 succeeded, 2 not run")],
)
def test_a_retry_runs_only_the_failed_dates_of_a_paused_or_cancelled_backfill(sim, action, expected):
    chain(sim, "a")
    key = backfill(sim, 3, max_active_runs=1)
    sim.ask(UpdateBackfill(key, action))
    finish_all(sim, failing=["a"])

    sim.ask(UpdateBackfill(key, "retry"))
    sim.restart()

    assert (finish_all(sim), told(sim, key)) == (["1a"], expected)


def test_a_pause_holds_retries_and_a_cancel_leaves_them_failed(sim):
    chain(sim, "a")
    key = backfill(sim, 3, max_active_runs=1)
    finish_all(sim, failing=["a"])
    sim.ask(UpdateBackfill(key, "retry"))

    sim.ask(UpdateBackfill(key, "pause"))
    assert (finish_all(sim), told(sim, key)) == (["1a"], "paused: 1 of 3 succeeded, 2 waiting")

    sim.ask(UpdateBackfill(key, "cancel"))
    assert (finish_all(sim), told(sim, key)) == ([], "cancelled: 2 of 3 failed, 1 succeeded")


def test_a_paused_backfill_whose_last_run_ends_is_finished(sim):
    chain(sim, "a")
    key = backfill(sim, 1)
    sim.ask(UpdateBackfill(key, "pause"))

    finish_all(sim)

    assert told(sim, key) == "success: 1 of 1 succeeded"


def test_a_later_backfill_leaves_the_counts_and_runs_of_an_earlier_one(sim):
    dag = chain(sim, "a")
    first = backfill(sim, 3)
    finish_all(sim, failing=[1, 2])

    second = backfill(sim, 3, reprocess=ALL)
    assert told(sim, first) == "failed: 2 of 3 failed, 1 succeeded"
    finish_all(sim, failing=[2, 3])

    assert told(sim, first) == told(sim, second) == "failed: 2 of 3 failed, 1 succeeded"
    with sim.store.read() as tx:
        failed = backfills.run_keys(tx, queries.get_backfill(tx, first), "failed")
    assert sorted(failed) == [run.id for run in sim.runs(dag)[:2]]
    sim.ask(UpdateBackfill(first, "retry"))
    assert finish_all(sim) == ["2a"]
    assert told(sim, second) == "failed: 2 of 3 failed, 1 succeeded"
    with pytest.raises(ConflictError, match="no date that is still failed"):
        sim.ask(UpdateBackfill(first, "retry"))


def test_a_manual_clear_or_mark_counts_for_the_backfill(sim):
    chain(sim, "a", days=1)
    key = backfill(sim, 1)
    finish_all(sim, failing=["a"])

    sim.ask(ClearTaskInstances(Selection(dag_id="d", only_failed=True)))
    assert status(sim, key).reason == "the DAG is paused"
    sim.ask(SetPaused(["d"], False))
    finish_all(sim)

    assert told(sim, key) == "success: 1 of 1 succeeded"


def test_pausing_the_dag_pauses_its_backfill_until_either_is_unpaused(sim):
    chain(sim, "a", "b")
    key = backfill(sim, 2, max_active_runs=1)

    sim.ask(SetPaused(["d"], True))
    assert (finish_all(sim), status(sim, key).name, status(sim, key).reason) == (["1a"], "paused", "the DAG is paused")
    sim.ask(UpdateBackfill(key, "pause"))
    assert sim.launched == []

    sim.ask(UpdateBackfill(key, "unpause"))
    assert (finish_all(sim), sim.dag("d").paused) == (["1b", "2a", "2b"], True)


def test_a_backfill_cancelled_under_a_paused_dag_ends_and_the_next_finishes_its_dates(sim):
    chain(sim, "a", "b")
    first = backfill(sim, 2, max_active_runs=1)
    sim.ask(SetPaused(["d"], True))
    finish_all(sim)

    sim.ask(UpdateBackfill(first, "cancel"))
    assert status(sim, first).state is BackfillState.CANCELLED
    second = backfill(sim, 2)

    assert finish_all(sim) == ["1b", "2a", "2b"]
    assert (told(sim, first), told(sim, second)) == ("cancelled: 2 of 2 not run", "success: 2 of 2 succeeded")


def test_the_runs_of_a_cancelled_backfill_finish_beside_a_new_one(sim):
    chain(sim, "a", "b")
    first = backfill(sim, 3, max_active_runs=1, backwards=True)
    sim.ask(UpdateBackfill(first, "cancel"))

    second = backfill(sim, 1)

    assert finish_all(sim) == ["1a", "1b", "3a", "3b"]
    assert (told(sim, first), told(sim, second)) == (
        "cancelled: 1 of 3 succeeded, 2 not run",
        "success: 1 of 1 succeeded",
    )


@pytest.mark.parametrize("filled_by", ["backfill", "catch-up"])
def test_a_backfill_held_by_depends_on_past_says_so_and_its_cancelled_dates_are_not_lost(sim, filled_by):
    chain(sim, "a", default_args={"depends_on_past": True})
    key = backfill(sim, 3)
    assert status(sim, key).reason is None
    finish_all(sim, failing=["a"])
    assert status(sim, key).reason.startswith("a: depends_on_past: waits for a to succeed in run backfill__2024-01-01")

    sim.ask(UpdateBackfill(key, "cancel"))
    assert told(sim, key) == "cancelled: 1 of 3 failed, 2 not run"
    sim.ask(UpdateBackfill(key, "retry"))
    assert finish_all(sim) == ["1a"]

    if filled_by == "backfill":
        backfill(sim, 3)
    else:
        sim.ask(SetPaused(["d"], False))
    assert finish_all(sim) == ["2a", "3a"]


@pytest.mark.parametrize("action", ["pause", "unpause", "cancel", "retry"])
@pytest.mark.parametrize("state", BackfillState)
def test_each_action_follows_the_transition_table(sim, state, action):
    chain(sim, "a", "b", days=4)
    key = backfill(sim, 4, max_active_runs=1)
    sim.finish("a", "failed")
    if state is BackfillState.DAG_PAUSED:
        sim.ask(SetPaused(["d"], True))
    elif state is BackfillState.PAUSED:
        sim.ask(UpdateBackfill(key, "pause"))
    elif state in (BackfillState.CANCELLING, BackfillState.CANCELLED):
        sim.ask(UpdateBackfill(key, "cancel"))
    if state in (BackfillState.CANCELLED, BackfillState.FINISHED):
        finish_all(sim)
    assert status(sim, key).state is state

    if action not in TRANSITIONS[state]:
        with pytest.raises(ConflictError, match=f"nothing to {action}"):
            sim.ask(UpdateBackfill(key, action))
        assert status(sim, key).state is state
        return
    sim.ask(UpdateBackfill(key, action))

    ends_at_once = (state, action) == (BackfillState.DAG_PAUSED, "cancel")
    assert status(sim, key).state is (BackfillState.CANCELLED if ends_at_once else TRANSITIONS[state][action])
