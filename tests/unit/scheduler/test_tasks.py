from datetime import timedelta

import pytest
from msgspec.structs import replace

from windward import DAG, EmptyOperator
from windward.executors.attached_worker import lost_launch_message
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.reasons import Failure
from windward.protocol.jobs import RunCallback
from windward.protocol.reports import CallbacksDone, Finished, Interrupted, NotStarted, Outcome, SensorSleeping, Started
from windward.protocol.task_api import PushXCom

from support.simulation import work


def chain_of_two(**options):
    with DAG("d", schedule=None) as dag:
        work("a", **options) >> work("b")
    return dag


def test_the_commit_of_a_result_launches_the_next_task(sim):
    sim.trigger(dag := chain_of_two())
    assert (sim.launched, sim.why(dag, "b")) == (["a"], "waits for upstream task a")

    sim.finish("a")
    assert sim.launched == ["b"]

    sim.finish("b")
    assert sim.runs(dag)[0].state == "success"


def test_a_failure_spreads_and_the_run_names_its_root(sim):
    with DAG("d", schedule=None) as dag:
        work("a") >> work("b") >> work("c")
    sim.trigger(dag)

    sim.finish("a", "failed")

    assert sim.states(dag) == {"a": "failed", "b": "upstream_failed", "c": "upstream_failed"}
    assert str(sim.runs(dag)[0].reason) == "task a failed"


def test_empty_tasks_need_no_process(sim):
    with DAG("d", schedule=None) as dag:
        EmptyOperator(task_id="a") >> EmptyOperator(task_id="b")

    sim.trigger(dag)

    assert (sim.launched, sim.runs(dag)[0].state) == ([], "success")


def test_a_retry_waits_for_its_delay_even_across_a_restart(sim):
    sim.trigger(dag := chain_of_two(retries=1, retry_delay=timedelta(minutes=5)))
    sim.finish("a", "failed")
    sim.restart()

    sim.wait(minutes=4)
    assert sim.launched == []
    assert sim.why(dag, "a").startswith("retries at 2024-01-11 12:05")

    sim.wait(minutes=1)
    assert sim.finish("a", "failed").task.try_number == 2
    assert sim.states(dag)["a"] == "failed"


def test_backoff_grows_and_stops_at_its_maximum(sim):
    options = {"retry_delay": 10, "retry_exponential_backoff": True, "max_retry_delay": 60}
    sim.trigger(dag := chain_of_two(retries=9, **options))
    delays = []
    for _ in range(4):
        sim.finish("a", "failed")
        delays.append((sim.tasks(dag)["a"].not_before - sim.now).total_seconds())
        sim.wait(minutes=2)

    assert 10 <= delays[0] < 20 <= delays[1] < 40 <= delays[2] <= delays[3] == 60


def test_a_second_report_changes_nothing(sim):
    sim.trigger(dag := chain_of_two())
    job = sim.finish("a")

    sim.send(Finished(launch=job.id, outcome=Outcome.FAILED))

    assert (sim.states(dag)["a"], sim.launched) == ("success", ["b"])


@pytest.mark.parametrize("planned", [False, True])
def test_an_interrupted_task_uses_a_retry_and_its_old_launch_is_rejected(sim, planned):
    with DAG("d", schedule=None) as dag:
        work("a", retries=1, retry_delay=timedelta(0)) >> work("b")
    sim.trigger(dag)
    stale = sim.start("a")
    sim.send(Interrupted(stale.id, "its worker died", planned))

    sim.finish(stale)
    with pytest.raises(WindwardError, match="no longer owns"):
        sim.ask(PushXCom(stale.id, "k", b"1"))
    assert sim.states(dag) == {"a": "queued", "b": "none"}

    sim.send(Interrupted(sim.start("a").id, "its worker died", planned))
    assert (sim.states(dag), sim.launched) == ({"a": "failed", "b": "upstream_failed"}, [])


def test_a_launch_that_keeps_getting_lost_before_it_starts_fails_in_the_end(sim):
    sim.trigger(dag := chain_of_two())

    for _ in range(6):
        assert sim.states(dag)["a"] == "queued"
        sim.send(Interrupted(sim.jobs.pop().id, "its worker died"))

    assert sim.states(dag)["a"] == "failed"


@pytest.mark.parametrize(("has_woken", "state"), [(False, "queued"), (True, "failed")])
def test_a_lost_sensor_is_launched_again_for_free_only_while_it_waits(sim, has_woken, state):
    sim.trigger(dag := chain_of_two())
    job = sim.start("a")
    sim.send(SensorSleeping(job.id, timedelta(seconds=60)))
    if has_woken:
        sim.send(SensorSleeping(job.id, None))

    sim.send(Interrupted(job.id, "its worker died"))

    assert sim.states(dag)["a"] == state


@pytest.mark.parametrize(("is_complete", "state"), [(True, "queued"), (False, "failed")])
@pytest.mark.parametrize("has_slept", [False, True])
def test_a_launch_whose_journal_may_be_incomplete_counts_as_running(sim, has_slept, is_complete, state):
    sim.scheduler.local_worker = "here"
    sim.trigger(dag := chain_of_two())
    launch = sim.jobs.pop().id
    journal = [Started(launch=launch), SensorSleeping(launch, timedelta(seconds=60))] if has_slept else []

    message = lost_launch_message(launch, "its worker died", journal, is_complete=is_complete)
    sim.send(replace(message, holder="here")).unwrap(None)

    assert sim.states(dag)["a"] == state


def test_a_launch_that_never_reached_the_task_keeps_its_try(sim):
    sim.trigger(chain_of_two())

    sim.send(NotStarted(sim.jobs.pop().id, Failure("SyntaxError", "half written")))
    sim.wait(seconds=1)

    assert sim.start("a").task.try_number == 1


def test_a_retry_waits_for_the_process_of_the_last_attempt(sim):
    sim.trigger(dag := chain_of_two(retries=1, retry_delay=0, on_retry_callback=print))
    job = sim.finish("a", "failed", runs_callbacks=True)
    assert (sim.launched, sim.why(dag, "a")) == ([], "waits for the process of its previous attempt to exit")

    sim.send(CallbacksDone(job.id))
    assert sim.launched == ["a"]


def test_a_callback_stays_pending_if_its_process_is_lost(sim):
    sim.trigger(chain_of_two(on_failure_callback=print))
    job = sim.finish("a", "failed", runs_callbacks=True)

    sim.restart()
    sim.send(Interrupted(job.id, "the server died"))

    [callback] = sim.jobs
    assert isinstance(callback, RunCallback)
    assert (callback.event, callback.failure.message) == ("failure", "on purpose")
    sim.send(CallbacksDone(callback.id))
    sim.restart()
    assert sim.jobs == [callback]


@pytest.mark.parametrize(("dialect", "unready"), [(Dialect.TWO, "none"), (Dialect.THREE, "skipped")])
def test_a_run_that_passes_its_timeout_stops_its_tasks(sim, dialect, unready):
    with DAG("d", schedule=None, dagrun_timeout=timedelta(hours=1)) as dag:
        work("a") >> work("b")
    dag.dialect = dialect
    sim.trigger(dag)
    job = sim.start("a")

    sim.wait(hours=1)

    assert (sim.runs(dag)[0].state, sim.states(dag)) == ("failed", {"a": "skipped", "b": unready})
    assert "dagrun_timeout" in sim.why(dag, "b")
    assert [stop.launch for stop in sim.stops] == [job.id]


def test_a_dag_that_fails_fast_stops_the_rest(sim):
    with DAG("d", schedule=None, fail_fast=True) as dag:
        work("a")
        work("b") >> work("c")
    sim.trigger(dag)

    sim.finish("a", "failed")

    assert sim.states(dag) == {"a": "failed", "b": "failed", "c": "skipped"}
    assert str(sim.runs(dag)[0].reason) == "task a failed"


def test_a_branch_skips_a_task_that_a_failure_had_blocked_and_a_waiting_join_sees_that(sim):
    with DAG("d", schedule=None) as dag:
        [work("check"), work("pick")] >> (side := work("side"))
        [side, work("slow")] >> work("join", trigger_rule="one_success")
    sim.trigger(dag)
    sim.finish("check", "failed")
    assert sim.states(dag)["side"] == "upstream_failed"

    sim.finish("pick", skip=["side"])
    sim.finish("slow", "skipped")

    assert (sim.why(dag, "side"), sim.states(dag)["join"]) == ("skipped by task pick", "skipped")
    assert sim.runs(dag)[0].state == "success"
