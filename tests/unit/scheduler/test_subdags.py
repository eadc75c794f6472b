"""How the scheduler links a SubDAG to its parent. The conformance cases cover whole runs."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from airflow.operators.subdag import SubDagOperator

from windward import DAG, BashOperator
from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.records import Reprocess
from windward.model.schedules import Interval
from windward.model.states import TaskState
from windward.protocol.commands import (
    BackfillRequest,
    ClearTaskInstances,
    CreateBackfill,
    DeleteDag,
    DeleteRun,
    MarkTaskInstances,
    SetPaused,
    TriggerDagRun,
)
from windward.queries import plans, why
from windward.sdk.serialization import serialize_dag

DAY = datetime(2024, 1, 1, tzinfo=UTC)


def bash(task_id):
    return BashOperator(task_id=task_id, bash_command="true")


@pytest.fixture
def parent(sim):
    """A DAG with one run: `before >> section >> after`. The SubDAG of `section` is `a >> b`."""
    with DAG("p.section", schedule="@hourly", start_date=DAY, max_active_runs=1) as child:
        bash("a") >> bash("b")
    with DAG("p", schedule="@daily", start_date=DAY, end_date=DAY, access_control={"team": {"can_read"}}) as dag:
        bash("before") >> SubDagOperator(task_id="section", subdag=child) >> bash("after")
    sim.load(dag, child)
    return dag


@pytest.fixture
def child(parent):
    return parent.subdags[0]


def start_section(sim, conf=None):
    """Start the parent's task, and send what its operator sends."""
    job = sim.start("section")
    sim.ask(TriggerDagRun(dag_id="p.section", as_subdag=True, launch=job.id, conf=json.dumps(conf or {}).encode()))
    return job


def run_to_end(sim, *, fails=False):
    outcome = "failed" if fails else "success"
    sim.finish("before")
    job = start_section(sim)
    sim.finish("a")
    sim.finish("b", outcome)
    sim.finish(job, outcome)
    if not fails:
        sim.finish("after")


def planned(sim, dag_id, task_id, **options):
    with sim.store.read() as tx:
        plan = plans.plan_clear(tx, Selection(dag_id=dag_id, tasks=[(task_id, None)], **options))
    return sorted(task.task_id for run in plan.runs for task in run.tasks)


def explain(sim, dag):
    with sim.store.read() as tx:
        causes = why.explain_dag(tx, dag.dag_id, server_is_up=True)
    return [(cause.dag_id, cause.task and cause.task.task_id) for cause in causes]


def test_a_subdag_runs_only_when_its_task_starts_and_has_its_parents_access(sim, parent, child):
    assert sim.runs(child) == []
    sim.finish("before")
    start_section(sim, {"size": 1})

    [run], [parent_run] = sim.runs(child), sim.runs(parent)
    assert (run.run_id, run.interval_end, run.conf) == (parent_run.run_id, DAY + timedelta(days=1), {"size": 1})
    assert sim.launched == ["a"]
    assert sim.dag("p.section").spec.access_control == {"team": ("read",)}


def test_only_its_own_task_starts_a_subdag(sim, parent):
    with pytest.raises(WindwardError, match="is not this task's SubDAG"):
        sim.ask(TriggerDagRun(dag_id="p.section", as_subdag=True, launch=sim.start("before").id))


def test_a_subdag_follows_the_pause_flag_of_its_parent(sim, parent, child):
    sim.ask(SetPaused(["p"], paused=True))
    assert sim.dag("p.section").paused

    added = DAG("p.added", schedule=None, is_paused_upon_creation=False)
    SubDagOperator(task_id="added", subdag=added, dag=parent)
    sim.load(parent, child, added)
    assert sim.dag("p.added").paused

    sim.ask(SetPaused(["p"], paused=False))
    assert not any(sim.dag(dag_id).paused for dag_id in ("p.section", "p.added"))


def test_a_clear_selects_what_airflow_selects(sim, parent):
    run_to_end(sim, fails=True)

    assert planned(sim, "p", "section") == ["a", "b", "section"]
    assert planned(sim, "p", "section", only_failed=True) == ["b", "section"]
    assert planned(sim, "p", "section", exclude_subdags=True) == ["section"]
    assert planned(sim, "p.section", "b") == ["after", "b", "section"]
    assert planned(sim, "p.section", "b", exclude_parentdag=True) == ["b"]


def test_a_cleared_subdag_waits_for_the_tasks_upstream_of_its_own_even_after_a_restart(sim, parent, child):
    run_to_end(sim)
    sim.ask(ClearTaskInstances(Selection(dag_id="p")))
    sim.restart()

    assert "a" not in sim.launched
    assert str(sim.runs(child)[0].reason) == "waits for task section of DAG p to start it"
    assert explain(sim, child) == [("p.section", None), ("p", "section"), ("p", "before")]
    run_to_end(sim)
    assert [task.try_number for task in sim.tasks(child).values()] == [2, 2]
    assert sim.runs(parent)[0].state == "success"


def test_a_cleared_subdag_fails_if_its_task_never_starts_and_runs_when_it_does(sim, parent, child):
    run_to_end(sim)
    sim.ask(ClearTaskInstances(Selection(dag_id="p")))
    sim.finish("before", "failed")

    [run] = sim.runs(child)
    assert run.state == "failed"
    assert str(run.reason) == "the run of DAG p ended before its task section started this SubDAG"

    sim.ask(ClearTaskInstances(Selection(dag_id="p", only_failed=True)))
    run_to_end(sim)
    assert sim.states(child) == {"a": "success", "b": "success"}


def test_a_cleared_subdag_stops_waiting_if_the_run_of_its_parent_is_deleted(sim, parent, child):
    run_to_end(sim)
    sim.ask(SetPaused(["p"], paused=True))
    sim.ask(ClearTaskInstances(Selection(dag_id="p")))
    sim.ask(DeleteRun("p", sim.runs(parent)[0].run_id))

    assert sim.runs(child)[0].state == "failed"


def test_deleting_a_dag_deletes_its_subdags_unless_one_is_running(sim, parent, child):
    run_to_end(sim)
    sim.ask(ClearTaskInstances(Selection(dag_id="p.section", tasks=[("b", None)], exclude_parentdag=True)))
    with pytest.raises(WindwardError, match=r"of DAG 'p\.section' is still running"):
        sim.ask(DeleteDag("p"))
    assert not sim.dag("p").paused

    sim.finish("b")
    sim.ask(DeleteDag("p"))

    assert sim.runs(parent) == sim.runs(child) == []
    assert sim.dag("p.section").paused


def test_a_task_that_starts_again_reruns_only_what_failed(sim, parent, child):
    run_to_end(sim, fails=True)
    assert explain(sim, parent)[:4] == [("p", None), ("p", "section"), ("p.section", None), ("p.section", "b")]

    sim.ask(ClearTaskInstances(Selection(dag_id="p", tasks=[("section", None)], exclude_subdags=True)))
    start_section(sim)

    assert sim.launched == ["b"]
    assert sim.states(parent)["section"] == "running"


def test_marking_the_task_marks_its_subdag(sim, parent, child):
    run_to_end(sim, fails=True)
    sim.ask(ClearTaskInstances(Selection(dag_id="p")))
    sim.ask(MarkTaskInstances(Selection(dag_id="p", tasks=[("section", None)]), TaskState.SUCCESS))

    assert sim.states(child) == {"a": "success", "b": "success"}
    assert sim.runs(child)[0].state == "success"


def test_a_backfill_reruns_a_subdag_even_while_the_dag_is_paused(sim, parent, child):
    run_to_end(sim)
    sim.ask(SetPaused(["p"], paused=True))
    intervals = [Interval(DAY, DAY + timedelta(days=1))]
    sim.ask(
        CreateBackfill(BackfillRequest(dag_id="p", start=DAY, end=DAY, intervals=intervals, reprocess=Reprocess.ALL))
    )
    run_to_end(sim)

    assert [task.try_number for task in sim.tasks(child).values()] == [2, 2]
    assert [sim.runs(dag)[0].state for dag in (parent, child)] == ["success", "success"]


@pytest.mark.parametrize(("pool", "keeps_pool"), [("shared", False), ("own", True)])
def test_a_waiting_task_gives_up_a_pool_that_its_subdag_needs(airflow2, pool, keeps_pool):
    with DAG("p.section", schedule=None, default_args={"pool": "shared"}) as subdag:
        bash("a")
    with DAG("p", schedule=None) as dag:
        SubDagOperator(task_id="section", subdag=subdag, pool=pool)

    assert serialize_dag(dag).graph.tasks[0].is_poke_sensor is keeps_pool
