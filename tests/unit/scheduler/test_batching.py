"""A step writes the results of many tasks with as many statements as those of one."""

from windward import DAG
from windward.model.reasons import Failure
from windward.protocol.reports import Finished, Outcome, Rendered, Rendering
from windward.protocol.task_api import PushXCom
from windward.store import xcoms

from support.simulation import work
from support.statements import recorded_statements


def stored_keys(sim, dag, name):
    key = sim.tasks(dag)[name].key
    with sim.store.read() as tx:
        return xcoms.keys_of(tx, key)


def test_the_statements_of_a_step_do_not_grow_with_its_tasks(sim):
    with DAG("d", schedule=None) as dag:
        for number in range(4):
            work(f"t{number}")
    sim.trigger(dag)
    jobs = [sim.start(f"t{number}") for number in range(4)]

    def finish(jobs):
        for job in jobs:
            sim.scheduler.submit(Rendered(job.id, Rendering()))
            sim.scheduler.submit(Finished(launch=job.id, outcome=Outcome.SUCCESS, xcoms={"return_value": b"1"}))
        with recorded_statements(sim.store) as statements:
            sim.settle()
        return len(statements)

    assert finish(jobs[:1]) == finish(jobs[1:3])
    assert stored_keys(sim, dag, "t2") == ["return_value"]


def test_a_retry_clears_an_xcom_that_was_pushed_in_the_same_step(sim):
    with DAG("d", schedule=None) as dag:
        work("a", retries=1, retry_delay=0)
    sim.trigger(dag)
    job = sim.start("a")

    sim.scheduler.submit(PushXCom(job.id, "partial", b"1"))
    sim.send(Finished(launch=job.id, outcome=Outcome.FAILED, failure=Failure("ValueError", "on purpose")))

    assert sim.launched == ["a"]
    assert stored_keys(sim, dag, "a") == []
