"""Of several unfinished upstream tasks, `why` names the one that will not go on by itself."""

from datetime import timedelta

import pytest

from windward.queries import why
from windward.sdk.definitions.dag import DAG

from support.simulation import START, work


def chain(sim, dag, task_id):
    with sim.store.read() as tx:
        causes = why.explain_task(tx, sim.runs(dag)[-1], task_id, None, server_is_up=True)
    return [(cause.task.task_id, cause.state, cause.text) for cause in causes], why.is_blocked(causes)


@pytest.mark.parametrize("busy", ["a_busy", "z_busy"])
def test_a_stuck_parent_is_named_rather_than_a_running_one(sim, busy):
    with DAG("d", schedule=None) as dag:
        [work(busy), work("query", pool="nowhere")] >> work("join")
    sim.trigger(dag)
    sim.start(busy)

    assert chain(sim, dag, "join") == (
        [("join", "none", "waits for upstream task query"), ("query", "scheduled", "pool nowhere does not exist")],
        True,
    )


def test_a_stuck_task_is_found_several_steps_up_and_among_many_that_are_not_upstream(sim):
    with DAG("d", schedule=None) as dag:
        [work("busy"), work("query", pool="nowhere") >> work("middle")] >> (join := work("join"))
        [work("also_busy"), join] >> work("report")
        for number in range(30):
            work(f"aside{number}", pool="nowhere")
    sim.trigger(dag)

    causes, is_blocked = chain(sim, dag, "report")

    assert ([task_id for task_id, *_ in causes], is_blocked) == (["report", "join", "middle", "query"], True)


def test_a_parent_that_depends_on_a_failed_run_counts_as_stuck(sim):
    with DAG("d", schedule="@daily", start_date=START, end_date=START + timedelta(days=1), max_active_runs=1) as dag:
        [work("busy"), work("load", depends_on_past=True)] >> work("join")
    sim.load(dag)
    sim.finish("busy")
    sim.finish("load", "failed")

    causes, is_blocked = chain(sim, dag, "join")

    assert ([cause[:2] for cause in causes], is_blocked) == (
        [("join", "none"), ("load", "none"), ("load", "failed")],
        True,
    )


def test_a_stuck_task_that_it_does_not_need_is_not_blamed(sim):
    with DAG("d", schedule=None) as dag:
        busy, query = work("busy"), work("query", pool="nowhere")
        busy >> work("after")
        [busy, query] >> work("either", trigger_rule="one_success")
    sim.trigger(dag)

    for task_id in ("after", "either"):
        causes, is_blocked = chain(sim, dag, task_id)
        assert (causes[-1][0], is_blocked) == ("busy", False)
