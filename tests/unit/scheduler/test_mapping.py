from windward import DAG, BaseOperator, task, task_group
from windward.engine import run as engine
from windward.model.plans import Selection
from windward.model.states import TaskState
from windward.protocol.commands import ClearTaskInstances, MarkTaskInstances
from windward.protocol.reports import Outcome
from windward.store import xcoms

from support.simulation import work


@task
def step(value=None, other=None):
    pass


def named(task_id, **options):
    return step.override(task_id=task_id, **options)


def fan_out():
    with DAG("d", schedule=None) as dag:
        named("each").expand(value=named("source")()) >> work("join") >> work("tidy", trigger_rule="all_done")
    return dag


def test_a_map_gets_an_instance_for_each_item_and_the_join_waits_for_all(sim):
    sim.trigger(dag := fan_out())
    sim.finish("source", result_length=3)
    sim.finish("each[0]")
    sim.restart()
    sim.finish("each[2]")
    assert (sim.launched, sim.why(dag, "join")) == (["each[1]"], "waits for upstream task each")

    sim.finish("each[1]")

    assert sim.launched == ["join"]


def test_a_map_over_nothing_is_skipped_and_says_so(sim):
    sim.trigger(dag := fan_out())

    sim.finish("source", result_length=0)

    assert (sim.states(dag)["each"], sim.why(dag, "each")) == ("skipped", "it is mapped over an empty input")
    assert sim.launched == ["tidy"]


def test_a_product_past_the_limit_fails_with_the_limit_named(sim):
    with DAG("d", schedule=None) as dag:
        source = named("source")()
        named("each").expand(value=source, other=source) >> work("tidy", trigger_rule="all_done")
    sim.trigger(dag)

    sim.finish("source", result_length=1000)

    assert sim.why(dag, "each").startswith("it would expand to 1,000,000 tasks, and the limit is 100,000")
    assert (sim.states(dag)["each"], sim.launched) == ("failed", ["tidy"])


def test_a_trigger_rule_in_a_mapped_group_is_evaluated_for_each_index(sim):
    @task_group
    def group(value):
        named("work")(value) >> work("watch", trigger_rule="one_failed")

    with DAG("d", schedule=None) as dag:
        group.expand(value=named("source")())
    sim.trigger(dag)
    sim.finish("source", result_length=2)

    sim.finish("group.work[0]", "failed")
    assert sim.launched == ["group.work[1]", "group.watch[0]"]

    sim.finish("group.work[1]")
    assert sim.states(dag)["group.watch[1]"] == "skipped"


def test_a_map_over_a_map_counts_only_the_instances_with_a_result(sim):
    with DAG("d", schedule=None) as dag:
        named("second", trigger_rule="none_failed").expand(value=named("first").expand(value=[1, 2, 3]))
    sim.trigger(dag)

    sim.finish("first[0]", result_length=0)
    sim.finish("first[1]", "skipped")
    sim.finish("first[2]", result_length=5)

    assert sim.launched == ["second[0]", "second[1]"]


def test_a_run_that_is_reset_follows_the_new_length(sim):
    run_id = sim.trigger(dag := fan_out())
    sim.finish("source", result_length=2)
    for name in ("each[0]", "each[1]", "join", "tidy"):
        sim.finish(name)

    sim.ask(ClearTaskInstances(Selection(dag_id="d", run_ids=[run_id])))
    sim.finish("source", result_length=1)
    sim.finish("each[0]")

    assert (sim.states(dag)["each[1]"], sim.launched) == ("removed", ["join"])


def test_two_wide_maps_in_a_row_cost_decisions_in_proportion_to_their_width(sim, monkeypatch):
    checks, check_dependencies = [], engine.check_dependencies
    monkeypatch.setattr(engine, "check_dependencies", lambda task: checks.append(task) or check_dependencies(task))
    with DAG("d", schedule=None) as dag:
        named("first").expand(value=[0] * 100) >> named("second").expand(value=[0] * 100)
    sim.trigger(dag)

    for index in range(100):
        sim.finish(f"first[{index}]")

    assert sim.launched[0] == "second[0]"
    assert len(checks) < 600


def test_a_teardown_runs_after_failed_work_even_in_a_dag_that_fails_fast(sim):
    with DAG("d", schedule=None, fail_fast=True) as dag:
        create = work("create")
        create >> work("use") >> BaseOperator(task_id="remove").as_teardown(setups=create)
    sim.trigger(dag)
    sim.finish("create")

    sim.finish("use", "failed")
    sim.finish("remove")

    assert str(sim.runs(dag)[0].reason) == "task use failed"


def test_a_failed_setup_stops_all_its_work_whatever_the_trigger_rule(sim):
    with DAG("d", schedule=None) as dag:
        create = work("create")
        create >> work("a") >> work("b", trigger_rule="all_done") >> work("remove").as_teardown(setups=create)
    sim.trigger(dag)

    sim.finish("create", "failed")

    assert (sim.launched, sim.why(dag, "b")) == ([], "setup task create did not succeed")


def test_a_map_that_has_shrunk_drops_the_results_of_its_surplus(sim):
    sim.trigger(dag := fan_out())
    sim.finish("source", result_length=2)
    for name in ("each[0]", "each[1]"):
        sim.finish(name, xcoms={"return_value": b"1"})

    sim.ask(ClearTaskInstances(Selection(dag_id="d")))
    sim.finish("source", result_length=1)
    sim.finish("each[0]", xcoms={"return_value": b"2"})

    with sim.store.read() as tx:
        assert [(row.map_index, row.value) for _, row in xcoms.of_run(tx, sim.runs(dag)[0].id)] == [(0, b"2")]


def test_a_map_is_blocked_by_a_failed_source_without_waiting_for_its_other_parents(sim):
    with DAG("d", schedule=None) as dag:
        work("slow") >> named("each", trigger_rule="all_done").expand(value=named("source")())
    sim.trigger(dag)

    sim.finish("source", "failed")

    assert sim.states(dag)["each"] == "upstream_failed"
    assert sim.why(dag, "each") == "task source, which it is mapped over, returned no value"


def test_a_map_over_a_map_whose_instances_all_failed_is_empty(sim):
    with DAG("d", schedule=None) as dag:
        named("second", trigger_rule="all_done").expand(value=named("first").expand(value=[1]))
    sim.trigger(dag)

    sim.finish("first[0]", "failed")

    assert (sim.states(dag)["second"], sim.why(dag, "second")) == ("skipped", "it is mapped over an empty input")


def test_a_mapped_branch_skips_an_index_that_is_created_after_it_ran(sim):
    with DAG("d", schedule=None) as dag:
        named("pick").expand(value=[1, 2]) >> named("each").expand(value=named("source")())
    sim.trigger(dag)
    sim.finish("pick[0]", skip=["each"])
    sim.finish("pick[1]")
    sim.restart()

    sim.finish("source", result_length=2)

    assert (sim.launched, sim.why(dag, "each[0]")) == (["each[1]"], "skipped by task pick")


def test_a_task_that_leaves_the_dag_and_returns_mapped_starts_over(sim):
    def edition(each):
        with DAG("d", schedule=None) as dag:
            work("stays"), each()
        return dag

    sim.trigger(dag := edition(lambda: named("each")()))
    sim.finish("stays")
    sim.finish("each", xcoms={"return_value": b"1"})
    for each in (list, lambda: named("each").expand(value=[1, 2])):
        sim.load(edition(each), path="/dags/d.py")
        sim.ask(ClearTaskInstances(Selection(dag_id="d", latest_graph=True)))
        sim.finish("stays")

    assert sim.states(dag) == {"stays": "success", "each[0]": "queued", "each[1]": "queued"}
    with sim.store.read() as tx:
        assert not xcoms.of_run(tx, sim.runs(dag)[0].id)


def test_an_index_that_a_group_gains_waits_for_its_own_parent(sim):
    with DAG("d", schedule=None) as dag:
        task_group("g")(lambda value: named("a")(value) >> named("b")()).expand(value=named("source")())
    sim.trigger(dag)
    sim.finish("source", result_length=1)
    for name in ("g.a[0]", "g.b[0]"):
        sim.finish(name)

    sim.ask(ClearTaskInstances(Selection(dag_id="d", tasks=[("source", None), ("g.b", None)])))
    sim.finish("source", result_length=2)

    assert (sim.states(dag)["g.a[1]"], sim.states(dag)["g.b[1]"]) == ("queued", "none")


def test_a_scheduled_map_fails_at_once_when_its_cleared_source_fails(sim):
    with DAG("d", schedule=None) as dag:
        named("each", trigger_rule="always", pool="missing").expand(value=named("source")())
    sim.trigger(dag)
    sim.finish("source", result_length=1)
    assert sim.states(dag)["each[0]"] == "scheduled"

    sim.ask(ClearTaskInstances(selection=Selection(dag_id="d", tasks=[("source", None)])))
    sim.finish("source", Outcome.FAILED)

    assert (sim.states(dag)["each[0]"], sim.runs(dag)[0].state) == ("upstream_failed", "failed")


def test_a_mapped_branch_skips_a_new_index_that_still_waits_for_another_parent(sim):
    with DAG("d", schedule=None) as dag:
        source = named("source")()
        branch = named("branch").expand(value=source)

        @task_group
        def group(value):
            first = named("first")(value)
            branch >> first >> named("unchosen")() << branch

        group.expand(value=source)
    sim.trigger(dag)
    sim.finish("source", result_length=1)

    sim.finish("branch[0]", skip=["group.unchosen"])

    assert (sim.launched, sim.states(dag)["group.unchosen[0]"]) == (["group.first[0]"], "skipped")


def test_a_run_that_fails_fast_fails_if_a_map_has_no_input_though_its_leaf_is_skipped(sim):
    with DAG("d", schedule=None, fail_fast=True) as dag:
        named("each").expand(value=named("source")()) >> work("leaf") << work("pick")
    sim.trigger(dag)
    sim.finish("pick", skip=["leaf"])

    sim.ask(MarkTaskInstances(selection=Selection(dag_id="d", tasks=[("source", None)]), state=TaskState.SUCCESS))

    assert (sim.states(dag)["each"], sim.runs(dag)[0].state) == ("upstream_failed", "failed")
