import pytest

from windward import DAG
from windward.model.reasons import Failure
from windward.protocol.reports import Finished, OfferRevoked, Outcome
from windward.protocol.worker_api import Claim

from support.simulation import Simulation, work


@pytest.mark.parametrize(("is_claimed", "state"), [(False, "failed"), (True, "queued")])
def test_an_executor_can_give_up_a_launch_only_while_no_node_has_claimed_it(airflow2, tmp_path, is_claimed, state):
    sim = Simulation(tmp_path, executor="KubernetesExecutor")
    with sim.store, DAG("d", schedule=None) as dag:
        work("a")
        sim.trigger(dag)
        [launch] = sim.scheduler.state.leases
        if is_claimed:
            sim.ask(Claim(launch, "a pod"))

        sim.send(
            OfferRevoked(launch, Finished(launch=launch, outcome=Outcome.FAILED, failure=Failure("PodPending", "")))
        )

        assert sim.states(dag) == {"a": state}
        assert (launch in sim.scheduler.state.leases) == is_claimed
