"""The scheduler's calls of `task_instance_mutation_hook`, which the tests answer as a runner would."""

import sys
from datetime import timedelta
from types import ModuleType

import pytest
from msgspec.structs import replace

from windward import DAG, task
from windward.model.plans import Selection
from windward.model.reasons import Failure
from windward.model.states import TaskState
from windward.model.waits import TimeWait
from windward.protocol.commands import ClearTaskInstances, SetPool
from windward.protocol.jobs import MutationResult, ParseResult
from windward.protocol.reports import Suspended
from windward.queries import listings, lookups, pool_usage
from windward.runner.channel import NullReporter
from windward.runner.mutations import mutate_instances
from windward.scheduler.messages import FileParsed
from windward.sdk import policies
from windward.worker.supervisor.supervisor import POLICY_TIMEOUT

from support.simulation import work

WAITING = "waits for the cluster policy task_instance_mutation_hook"


@pytest.fixture
def use_hook(monkeypatch):
    """Return a function that makes its argument the installation's hook, for these DAGs."""

    def use(hook, *dags):
        module = ModuleType("airflow_local_settings")
        module.task_instance_mutation_hook = hook
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(policies, "find_installed_policies", lambda: ([], True))
        policies.load_policies([], lambda _, load: load())
        for dag in dags:
            policies.apply_policies(dag, dag.dialect)

    yield use
    monkeypatch.undo()
    policies.load_policies([], lambda _, load: load())


def answer(sim, dag):
    """Answer every call, and return the task ids that each asked about."""
    asked = []
    while sim.mutation_calls:
        call = sim.mutation_calls.pop(0)
        asked.append([info.task_id for info in call.instances])
        sim.send(mutate_instances(call, dag, NullReporter()))
        sim.scheduler.state.validate()
    return asked


def chain(**options):
    with DAG("d", schedule=None, default_args=options) as dag:
        work("a") >> work("b") >> work("c")
    return dag


def clear(sim, run_id, *task_ids):
    sim.ask(ClearTaskInstances(Selection(dag_id="d", run_ids=[run_id], tasks=[(name, None) for name in task_ids])))


def attempts(sim, dag, task_id):
    with sim.store.read() as tx:
        found = lookups.instances_with_attempts(tx, sim.runs(dag)[-1])
    return next(tries for instance, tries in found if instance.task_id == task_id)


def test_without_a_hook_there_is_no_call(sim):
    sim.trigger(chain())
    assert (sim.launched, sim.mutation_calls) == (["a"], [])


def test_one_call_covers_a_chain_and_its_answers_survive_a_restart(sim, use_hook):
    use_hook(lambda ti: setattr(ti, "queue", f"{ti.dag_run.conf['size']}-{ti.task.task_id}"), dag := chain())
    sim.trigger(dag, {"size": "big"})
    assert (sim.launched, sim.why(dag, "a")) == ([], WAITING)

    sim.mutation_calls.clear()
    sim.restart()
    assert answer(sim, dag) == [["a", "b", "c"]]
    sim.restart()

    assert [sim.finish(name).task.mutation.queue for name in "abc"] == ["big-a", "big-b", "big-c"]
    assert (sim.runs(dag)[0].state, sim.mutation_calls) == ("success", [])


def test_each_retry_and_clear_starts_from_the_tasks_own_values(sim, use_hook):
    seen = []

    def hook(task_instance, dag_run=None):
        if task_instance.task_id == "a":
            seen.append((task_instance.try_number, task_instance.state, task_instance.queue, dag_run.dag_id))
        if task_instance.try_number >= 1:
            task_instance.queue = f"retry-{task_instance.try_number}"

    use_hook(hook, dag := chain(retries=1, retry_delay=timedelta(minutes=1)))
    run_id = sim.trigger(dag)
    answer(sim, dag)
    sim.finish("a", "failed")
    sim.wait(minutes=1)
    assert answer(sim, dag) == [["a"]]
    sim.finish("a")
    clear(sim, run_id, "a")
    answer(sim, dag)

    assert seen == [(0, None, "default", "d"), (2, "up_for_retry", "default", "d"), (3, None, "default", "d")]
    assert [attempt.mutation.queue for attempt in attempts(sim, dag, "a")] == ["default", "retry-2", "retry-3"]


def test_mapped_instances_get_their_own_pool_slots_and_priority(sim, use_hook):
    def hook(ti):
        if ti.map_index >= 0:
            ti.pool, ti.pool_slots, ti.priority_weight = "narrow", 2, ti.map_index

    with DAG("d", schedule=None) as dag:
        task(lambda x: x, task_id="each").expand(x=task(lambda: [1, 2, 3], task_id="make")())
    use_hook(hook, dag)
    sim.ask(SetPool("narrow", slots=3))
    sim.trigger(dag)
    assert answer(sim, dag) == [["make"]]
    sim.finish("make", result_length=3)
    assert answer(sim, dag) == [["each"] * 3]
    sim.restart()

    assert sim.launched == ["each[2]"]
    assert sim.why(dag, "each[0]") == "needs 2 slots, 1 of 3 are free in pool narrow"
    with sim.store.read() as tx:
        usage = pool_usage.usage_by_pool(tx, sim.scheduler.state.pools)["narrow"]
        found = {
            pool: [row.task_id for _, row in listings.search_task_instances(tx, listings.Search.of(pool=pool)).rows]
            for pool in ("narrow", "default_pool", "other")
        }
    assert (usage.occupied, len(usage.waiters)) == (2, 2)
    assert found == {"narrow": ["each"] * 3, "default_pool": ["make"], "other": []}
    sim.finish("each[2]")
    assert sim.launched == ["each[1]"]


def test_a_clear_moves_a_task_that_waits_for_a_slot_to_its_new_pool(sim, use_hook):
    use_hook(lambda ti: setattr(ti, "pool", "misspelt"), dag := chain())
    run_id = sim.trigger(dag)
    answer(sim, dag)
    assert "pool misspelt does not exist" in sim.why(dag, "a")

    use_hook(lambda ti: setattr(ti, "pool", "right"))
    clear(sim, run_id, "a")
    sim.ask(SetPool("misspelt", slots=1))
    assert (sim.launched, sim.why(dag, "a")) == ([], WAITING)
    sim.ask(SetPool("right", slots=1))
    answer(sim, dag)

    assert sim.start("a").task.mutation.pool == "right"


def test_a_removed_hook_no_longer_applies_to_a_retry(sim, use_hook):
    use_hook(lambda ti: setattr(ti, "queue", "special"), dag := chain(retries=1, retry_delay=timedelta()))
    sim.trigger(dag)
    answer(sim, dag)
    use_hook(None)
    sim.load(dag, path="/dags/d.py")
    sim.finish("a", "failed")

    assert sim.start("a").task.mutation is None


def test_max_tries_and_the_executor_take_effect(sim, use_hook):
    def hook(ti):
        ti.max_tries, ti.executor = 1, "KubernetesExecutor" if ti.try_number else None
        ti.executor_config["pod_override"] = {"metadata": {"labels": {"try": str(ti.try_number)}}}

    sim.settings = replace(sim.settings, core=replace(sim.settings.core, executor="LocalExecutor,KubernetesExecutor"))
    sim.restart()
    use_hook(hook, dag := chain(retry_delay=timedelta()))
    sim.trigger(dag)
    answer(sim, dag)
    sim.finish("a", "failed")
    answer(sim, dag)

    [offer] = sim.offers
    assert (offer.executor, offer.config) == (
        "KubernetesExecutor",
        {"pod_override": {"metadata": {"labels": {"try": "2"}}}},
    )
    assert dag.get_task("a").executor_config == {}


def test_a_task_that_resumes_keeps_its_values(sim, use_hook):
    use_hook(lambda ti: setattr(ti, "queue", "special"), dag := chain())
    sim.trigger(dag)
    answer(sim, dag)
    wait = TimeWait(sim.now + timedelta(minutes=1))
    sim.send(Suspended(launch=sim.start("a").id, state=TaskState.DEFERRED, awaited=wait, resume_state=b"{}"))
    sim.wait(minutes=1)

    assert (sim.start("a").task.mutation.queue, sim.mutation_calls) == ("special", [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ti: 1 / 0, "ZeroDivisionError: in the cluster policy task_instance_mutation_hook: division by zero"),
        (lambda ti: sys.exit(3), "sys.exit(3) was called"),
        (lambda ti: setattr(ti, "pool", None), "it set pool to None. Give a name"),
        (lambda ti: setattr(ti, "pool_slots", 0), "it set pool_slots to 0. Give at least 1"),
        (lambda ti: setattr(ti, "priority_weight", "high"), "it set priority_weight to 'high'. Give a whole number"),
        (lambda ti: setattr(ti, "executor", "Mesos"), "gave it executor='Mesos', but [core] executor is"),
    ],
)
def test_a_hook_that_fails_for_one_task_fails_only_that_task(sim, use_hook, change, message):
    use_hook(lambda ti: ti.task_id == "b" and change(ti), dag := chain())
    sim.trigger(dag)
    answer(sim, dag)
    sim.finish("a")
    answer(sim, dag)

    assert sim.states(dag) == {"a": "success", "b": "failed", "c": "upstream_failed"}
    assert message in str(attempts(sim, dag, "b")[0].failure)


def test_after_a_call_that_hangs_only_the_ready_tasks_are_asked_about(sim, use_hook):
    def hang():
        sim.send(MutationResult(job=sim.mutation_calls.pop(), error=Failure(POLICY_TIMEOUT, "it hung")))

    use_hook(lambda ti: None, dag := chain())
    sim.trigger(dag)
    hang()
    assert answer(sim, dag) == [["a"]]
    sim.finish("a")
    hang()

    assert sim.states(dag) == {"a": "success", "b": "failed", "c": "upstream_failed"}


def test_a_slow_hook_answers_in_several_calls(sim, use_hook):
    with DAG("d", schedule=None) as dag:
        work("a"), work("b")
    use_hook(lambda ti: None, dag)
    sim.trigger(dag)
    result = mutate_instances(sim.mutation_calls.pop(), dag, NullReporter())
    sim.send(replace(result, instances=result.instances[:1]))

    assert (sim.launched, answer(sim, dag), sim.launched) == (["a"], [["b"]], ["a", "b"])


def test_while_the_file_is_broken_the_task_waits_without_using_a_try(sim, use_hook):
    with DAG("d", schedule=None) as dag:
        work("a")
    use_hook(lambda ti: setattr(ti, "queue", "special"), dag)
    sim.trigger(dag)
    error = Failure("SyntaxError", "invalid syntax")
    sim.send(MutationResult(job=sim.mutation_calls.pop(), error=error))
    sim.send(FileParsed(ParseResult(path="/dags/d.py", error=error)))
    sim.wait(minutes=1)
    assert sim.mutation_calls == []
    assert sim.tasks(dag)["a"].reason.needs_attention

    sim.load(dag, path="/dags/d.py")
    answer(sim, dag)

    job = sim.start("a")
    assert (job.task.try_number, job.task.mutation.queue) == (1, "special")
