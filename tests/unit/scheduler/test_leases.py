import pytest
import sqlalchemy as sa

from windward import DAG
from windward.model.errors import WindwardError
from windward.model.reasons import Reason, ReasonCode
from windward.model.states import TaskState
from windward.protocol.commands import ClearTaskInstances, MarkTaskInstances, Selection, TriggerDagRun
from windward.protocol.reports import Finished, Interrupted, OfferDelayed, Outcome, Started
from windward.protocol.worker_api import Claim, TaskMessage
from windward.scheduler import launches
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SERVER
from windward.settings.schema import ConfiguredExecutors
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import StoreUnavailableError

from support.simulation import START, Simulation, work


@pytest.fixture
def sim(airflow3, tmp_path):
    simulation = Simulation(tmp_path, executor="CeleryExecutor,here:LocalExecutor", parallelism=2)
    with simulation.store:
        yield simulation


@pytest.fixture
def dag(sim):
    with DAG("d", schedule=None) as made:
        work("a", queue="gpu") >> work("b", executor="here")
    sim.trigger(made)
    return made


@pytest.fixture
def launch(sim, dag):
    return sim.offers.pop().id


def post(sim, launch, serial, asked, holder="one"):
    return sim.send(
        TaskMessage(launch=launch, serial=serial, progress=[Started(launch=launch)], request=asked, holder=holder)
    )


def test_a_launch_goes_to_the_first_node_that_claims_it_and_executors_mix(sim, dag, launch):
    assert sim.why(dag, "a") == "waits for a free slot on a worker of queue gpu"

    jobs = [sim.ask(Claim(launch, holder)) for holder in ("one", "two", "one")]
    assert [job and job[0].task.task_id for job in jobs] == ["a", None, "a"]
    assert post(sim, launch, 1, Finished(launch=launch, outcome=Outcome.FAILED), holder="two").error
    post(sim, launch, 1, Finished(launch=launch, outcome=Outcome.SUCCESS))

    assert (sim.launched, sim.ask(Claim(launch, "two")), sim.scheduler.state.leases) == (["b"], None, {})


def test_a_repeated_message_gets_the_same_reply_and_no_second_effect_even_at_another_server(sim, dag, launch):
    sim.ask(Claim(launch, "one"))
    trigger = TriggerDagRun(dag_id="d", logical_date=START, launch=launch)

    first = post(sim, launch, 1, trigger)
    sim.restart()

    assert post(sim, launch, 1, trigger) == first
    assert len(sim.runs(dag)) == 2
    post(sim, launch, 2, None)
    assert post(sim, launch, 1, trigger).error


def test_a_new_scheduler_repeats_its_offers_and_leaves_claimed_launches_running(sim, dag, launch):
    sim.restart()
    assert {(each.id, each.claimed) for each in sim.offers} == {(launch, False)}
    sim.ask(Claim(launch, "one"))
    post(sim, launch, 1, None)
    sim.offers.clear()

    sim.restart()

    assert ({each.claimed for each in sim.offers}, sim.states(dag)["a"]) == ({True}, "running")


def test_a_lost_node_fails_a_task_that_had_started_and_its_late_result_is_rejected(sim, dag, launch):
    sim.ask(Claim(launch, "one"))
    post(sim, launch, 1, None)

    sim.send(Interrupted(launch, "its worker was lost"))

    assert post(sim, launch, 2, Finished(launch=launch, outcome=Outcome.SUCCESS)).error
    assert (sim.states(dag)["a"], sim.offers[-1].try_number) == ("failed", 1)


@pytest.mark.parametrize("taken", [False, True])
def test_a_marked_task_keeps_its_lease_only_while_a_node_may_be_running_it(sim, dag, launch, taken):
    if taken:
        sim.ask(Claim(launch, "one"))

    sim.ask(MarkTaskInstances(selection=Selection(dag_id="d", tasks=[("a", None)]), state=TaskState.FAILED))

    assert [bool(each.stop) for each in sim.scheduler.state.leases.values()] == [True] * taken
    assert sim.ask(Claim(launch, "two")) is None


def test_a_queue_with_no_worker_says_so_and_holds_up_no_other(sim):
    with DAG("stranded", schedule=None) as stranded:
        work("a", queue="gpu"), work("b", queue="gpu")
    with DAG("other", schedule=None) as other:
        work("c")
    sim.trigger(stranded), sim.trigger(other)
    assert "parallelism" in sim.why(other, "c")

    sim.send(OfferDelayed(sim.offers[0].id, Reason(ReasonCode.NO_WORKER, "gpu")))

    assert (sim.why(stranded, "a"), sim.states(other)) == ("no worker serves queue gpu", {"c": "queued"})


def test_a_token_is_for_one_launch(sim, dag):
    [offer] = sim.offers
    tried = [(offer.token, offer.id), (offer.token, "another"), (offer.token[:-4], offer.id), ("비밀", offer.id)]
    assert [launches.is_valid_offer_token(sim.store.cipher, *each) for each in tried] == [True, False, False, False]


def test_a_former_scheduler_can_write_nothing(sim, dag):
    Scheduler(sim.store, sim.settings, SERVER)

    with pytest.raises(LeadershipLostError):
        sim.trigger(dag)

    assert len(sim.runs(dag)) == 1


@pytest.mark.parametrize("arrives", [False, True])
def test_a_commit_whose_answer_is_lost_applies_once_and_still_launches(sim, dag, arrives):
    def cut(tx):
        if arrives:
            tx.connection.commit()
        raise sa.exc.OperationalError(None, None, OSError("the link dropped"), connection_invalidated=True)

    replies = []
    sim.scheduler.submit(TriggerDagRun(dag_id="d", run_id="second", logical_date=START), replies.append)
    sa.event.listen(sim.store._engine, "commit", cut, once=True)
    with pytest.raises(StoreUnavailableError):
        sim.settle()

    sim.settle()

    assert (len(replies), len(sim.runs(dag)), len({each.id for each in sim.offers})) == (1, 2, 2)


@pytest.mark.parametrize(
    ("setting", "executor", "queue", "chosen"),
    [
        ("SequentialExecutor", "KubernetesExecutor", "default", "LocalExecutor"),
        ("airflow.providers.celery.executors.celery_executor.CeleryExecutor", None, "kubernetes", "CeleryExecutor"),
        ("CeleryKubernetesExecutor", None, "kubernetes", "KubernetesExecutor"),
        ("LocalExecutor, pods:KubernetesExecutor", "pods", "default", "KubernetesExecutor"),
    ],
)
def test_executors_accept_airflows_names(setting, executor, queue, chosen):
    assert ConfiguredExecutors(setting).of_task(executor, queue) == chosen


def test_a_misspelt_executor_is_named():
    with pytest.raises(WindwardError, match="Did you mean 'CeleryExecutor'"):
        ConfiguredExecutors("CeleryExecuter")


def test_a_task_that_is_cleared_while_on_offer_is_offered_again(sim, dag, launch):
    sim.ask(ClearTaskInstances(Selection(dag_id="d")))

    [offer] = sim.offers
    assert sim.ask(Claim(launch, "one")) is None
    assert sim.ask(Claim(offer.id, "one"))[0].task.task_id == "a"


def test_a_claim_that_comes_again_after_a_clear_does_not_free_the_task(sim, dag, launch):
    sim.ask(Claim(launch, "one"))
    sim.ask(ClearTaskInstances(Selection(dag_id="d")))

    assert sim.ask(Claim(launch, "one")) is None
    assert sim.why(dag, "a") == "waits for the process of its previous attempt to exit"
