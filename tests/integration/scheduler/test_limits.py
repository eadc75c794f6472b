"""What holds a task back, and the reason that is recorded for it."""

import pytest

from support.instance import WindwardInstance

HOLDING = """
def hold(task_id, gate, **arguments):
    return task(lambda: (note(gate, task_id), pass_gate(gate)), task_id=task_id, **arguments)()
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("limits"), WINDWARD__CORE__PARALLELISM="3") as instance:
        yield instance.start()


def begin(windward, dag_id, arguments, tasks):
    windward.write_dag(f"{dag_id}.py", f"{HOLDING}\nwith DAG({dag_id!r}, {arguments}):\n    {tasks}")


def reasons(windward, dag_id, running):
    """Of the tasks that are held back, once that many have started."""
    windward.wait(lambda: len(windward.notes(dag_id)) >= running)
    return [str(task.reason) for task in windward.tasks(dag_id).values() if task.state == "scheduled"]


def finish(windward, dag_id, runs=1):
    windward.open_gate(dag_id)
    assert {run.state for run in windward.wait_for_runs(dag_id, runs)} == {"success"}


ONCE = "schedule='@once', start_date=datetime(2024, 1, 1)"
THREE_DAYS = "schedule='@daily', start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 3), catchup=True"


def test_parallelism_bounds_the_whole_server(windward):
    begin(windward, "wide", ONCE, "[hold(f't{n}', 'wide') for n in range(5)]")
    assert reasons(windward, "wide", 3) == ["all 3 slots of [core] parallelism are in use"] * 2
    finish(windward, "wide")


def test_a_dag_at_its_own_limit_leaves_room_for_another(windward):
    begin(windward, "narrow", f"{ONCE}, max_active_tasks=1", "[hold(f't{n}', 'narrow') for n in range(4)]")
    assert reasons(windward, "narrow", 1) == ["the DAG is at max_active_tasks=1"] * 3

    begin(windward, "other", ONCE, "hold('only', 'other')")
    finish(windward, "other")
    assert len(windward.notes("narrow")) == 1
    finish(windward, "narrow")


def test_tasks_wait_for_their_pool_and_then_take_it_by_priority(windward):
    begin(windward, "pooled", ONCE, "[hold(f'p{n}', 'pooled', pool='db', priority_weight=n) for n in (2, 9, 5)]")
    windward.wait(lambda: windward.tasks("pooled"))
    [run] = windward.rows("dags", "list-runs", "pooled")
    assert "pool db does not exist" in run["reason"]

    windward.run("pools", "set", "db", 1, "The warehouse")
    assert ["db", 1, "The warehouse", False] in [[*each.values()] for each in windward.rows("pools", "list")]
    assert [reason.partition(" (")[0] for reason in reasons(windward, "pooled", 1)] == ["pool db is full"] * 2
    finish(windward, "pooled")
    assert windward.notes("pooled") == ["p9", "p5", "p2"]


def test_max_active_runs_takes_a_catch_up_one_day_at_a_time(windward):
    begin(windward, "serial", f"{THREE_DAYS}, max_active_runs=1", "hold('only', 'serial')")
    windward.wait(lambda: windward.notes("serial"))
    assert [run.logical_date.day for run in windward.runs("serial") if run.state == "running"] == [1]

    finish(windward, "serial", runs=3)
    first, second, third = windward.runs("serial")
    assert first.ended_at <= second.started_at <= second.ended_at <= third.started_at


def test_depends_on_past_names_the_run_that_it_waits_for(windward):
    begin(windward, "ordered", THREE_DAYS, "hold('only', 'ordered', depends_on_past=True)")
    windward.wait(lambda: windward.notes("ordered") and len(windward.runs("ordered")) == 3)

    second = windward.runs("ordered")[1].run_id
    windward.wait(lambda: second in str(windward.tasks("ordered")["only"].reason))
    assert len(windward.notes("ordered")) == 1
    finish(windward, "ordered", runs=3)


def test_pausing_lets_a_running_task_finish_and_starts_no_other(windward):
    begin(windward, "paused", ONCE, "hold('first', 'paused') >> hold('second', 'paused')")
    windward.wait(lambda: windward.notes("paused"))

    windward.run("dags", "pause", "paused")
    windward.open_gate("paused")
    windward.wait(lambda: windward.tasks("paused")["first"].state == "success")
    assert str(windward.tasks("paused")["second"].reason) == "the DAG is paused"

    windward.run("dags", "unpause", "paused")
    finish(windward, "paused")
