from windward import DAG
from windward.protocol.commands import SetPaused, SetPool
from windward.queries import why

from support.simulation import work


def fan(dag_id, width, dag_options=(), **options):
    with DAG(dag_id, schedule=None, **dict(dag_options)) as dag:
        for number in range(width):
            work(f"{dag_id}{number}", **options)
    return dag


def test_parallelism_holds_the_rest_back_and_says_so(sim):
    sim.trigger(dag := fan("t", 6))

    assert len(sim.launched) == 4
    assert sim.why(dag, "t5") == "all 4 slots of [core] parallelism are in use"
    sim.finish("t0")
    assert sim.launched == ["t1", "t2", "t3", "t4"]


def test_a_task_waits_for_a_missing_pool_then_for_room_in_it(sim):
    sim.trigger(dag := fan("t", 2, pool="db", pool_slots=2))
    assert "pool db does not exist" in sim.why(dag, "t0")

    sim.wait(seconds=1)
    sim.ask(SetPool("db", 1))
    assert sim.why(dag, "t0") == "needs 2 slots, but pool db has only 1"

    sim.wait(seconds=1)
    sim.ask(SetPool("db", 3))
    assert (sim.launched, sim.why(dag, "t1")) == (["t0"], "needs 2 slots, 1 of 3 are free in pool db")


def test_slots_stay_taken_across_a_restart(sim):
    sim.ask(SetPool("db", 1))
    sim.trigger(fan("t", 2, pool="db"))

    sim.restart()

    assert sim.launched == ["t0"]


def test_higher_priority_goes_first_and_counts_what_is_downstream(sim):
    with DAG("d", schedule=None, max_active_tasks=1) as dag:
        work("plain")
        work("leads") >> work("heavy", priority_weight=5)
        work("urgent", priority_weight=3)
    sim.trigger(dag)

    order = [sim.finish(sim.launched[0]).task.task_id for _ in range(4)]

    assert order == ["leads", "heavy", "urgent", "plain"]


def test_a_long_queue_in_one_dag_does_not_hold_up_another(sim):
    sim.trigger(fan("big", 600, {"max_active_tasks": 1}))

    sim.trigger(fan("small", 1))

    assert sim.launched == ["big0", "small0"]


def test_max_active_tasks_spans_runs_in_airflow_2_only(sim):
    two, three = (fan(name, 1, {"max_active_tasks": 1}) for name in ("two", "three"))
    three.dialect = type(three.dialect).THREE

    for dag in (two, two, three, three):
        sim.trigger(dag)

    assert sim.launched == ["two0", "three0", "three0"]
    assert sim.why(two, "two0") == "the DAG is at max_active_tasks=1"


def test_a_task_limit_spans_runs(sim):
    dag = fan("t", 1, max_active_tis_per_dag=1)

    sim.trigger(dag)
    sim.trigger(dag)

    assert (sim.launched, sim.why(dag, "t0")) == (["t0"], "the task is at max_active_tis_per_dag=1")


def test_pausing_lets_running_tasks_finish_and_starts_no_more(sim):
    with DAG("d", schedule=None) as dag:
        work("a") >> work("b")
    sim.trigger(dag)

    sim.ask(SetPaused(["d"], paused=True))
    sim.finish("a")
    assert (sim.launched, sim.why(dag, "b")) == ([], "the DAG is paused")

    sim.ask(SetPaused(["d"], paused=False))
    assert sim.launched == ["b"]


def test_reasons_in_a_short_queue_are_updated_at_once(sim):
    with DAG("d", schedule=None) as dag:
        work("a", pool="db", priority_weight=9)
        work("b", pool="db")
    sim.trigger(dag)

    sim.ask(SetPool("db", 1))

    assert sim.why(dag, "b").startswith("pool db is full")


def test_why_names_the_task_that_needs_attention_in_any_run(sim):
    with DAG("d", schedule=None) as calm:
        work("flaky", retries=1)
    with DAG("d", schedule=None) as stuck:
        work("flaky", retries=1), work("query", pool="warehose")
    for dag in (calm, stuck):
        sim.load(dag, path="/dags/d.py")
        sim.trigger(dag)
        sim.finish("flaky", "failed")

    with sim.store.read() as tx:
        chain = why.explain_dag(tx, "d", server_is_up=True)

    assert (chain[-1].text, why.is_blocked(chain)) == ("pool warehose does not exist", True)


def test_on_a_full_server_each_of_many_runs_has_a_reason_and_eventually_starts(sim):
    with DAG("d", schedule=None, max_active_runs=200) as dag:
        work("a")
    for _ in range(120):
        sim.trigger(dag)
    assert "parallelism" in sim.why(dag, "a")

    sim.ask(SetPaused(["d"], paused=True))
    sim.wait(seconds=1)
    assert sim.why(dag, "a") == "the DAG is paused"
    sim.ask(SetPaused(["d"], paused=False))
    while sim.launched:
        sim.finish("a")

    assert {run.state for run in sim.runs(dag)} == {"success"}
