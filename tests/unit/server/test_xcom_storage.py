"""A worker's large value, when a server stops waiting for the one that schedules."""

from windward import DAG
from windward.protocol.task_api import PushXCom
from windward.protocol.worker_api import Claim, TaskMessage
from windward.secrets.masking import Masker
from windward.server import xcom_storage
from windward.store import xcoms
from windward.store.objects import blobs

from support.simulation import Simulation, work

VALUE = b'"%s"' % (b"x" * 70_000)


def test_a_push_that_timed_out_in_the_inbox_does_not_fail_its_retry(airflow3, tmp_path):
    sim = Simulation(tmp_path, executor="CeleryExecutor")
    with DAG("d", schedule=None) as dag:
        work("a")
    sim.trigger(dag)
    [launch] = sim.scheduler.state.leases
    sim.ask(Claim(launch, "worker"))

    def post_of(name):
        push = xcom_storage.offload_push(sim.store, sim.settings, Masker(), name, PushXCom(launch, "key", VALUE))
        return TaskMessage(launch=launch, serial=1, request=push, holder="worker")

    with sim.store:
        stale = post_of("first")
        blobs.abandon(sim.store, "first")

        assert sim.send(stale).error
        assert [sim.send(post_of(name)).error for name in ("second", "third")] == [None, None]
        with sim.store.read() as tx:
            assert xcoms.get(tx, sim.tasks(dag)["a"].key, "key").value == VALUE
            assert blobs.is_pending(tx, "third")
