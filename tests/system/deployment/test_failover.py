"""Two servers and two workers, each on a host of its own with a home of its own, and each fault in turn."""

import contextlib
import dataclasses
import itertools
import signal
import sys
import time
from collections import Counter
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from cryptography.fernet import Fernet

from windward import client
from windward.protocol.commands import SetPaused, TriggerDagRun
from windward.protocol.task_api import SetVariable
from windward.store import assets, cluster as nodes, runs
from windward.store.db.database import Store

from support import servers
from support.celery_workers import CeleryWorker, celery_settings
from support.instance import WAIT_TIMEOUT, WindwardInstance
from support.network_namespaces import Network
from support.tcp_proxy import TcpProxy

pytestmark = pytest.mark.drill

DAGS = """
import fcntl

def alone(name):
    lock = open(Path(os.environ["SIGNALS"], f"{name}.lock"), "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("beside_itself", name)
    return lock

with DAG("held"):
    @task(retries=1, retry_delay=0)
    def hold(run_id):
        with alone(run_id):
            note(run_id, os.environ.get("WORKER", "a server"))
            pass_gate(run_id)

    hold()

ticks = Asset("ticks")
with DAG("ticker", schedule=timedelta(seconds=3), start_date=datetime.fromtimestamp(START), catchup=True):
    @task(outlets=[ticks], retries=2, retry_delay=0)
    def tick(run_id):
        with alone(run_id):
            time.sleep(0.2)

    tick()

with DAG("follower", schedule=[ticks]):
    EmptyOperator(task_id="follow")
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, root, database, broker):
        super().__init__()
        self.root, self._rounds = root, itertools.count()
        network = self.enter_context(Network())
        to_database, to_broker = (
            self.enter_context(TcpProxy(port, network.address)) for port in (database.port, urlsplit(broker).port)
        )
        given = {
            "WINDWARD__DATABASE__SQL_ALCHEMY_CONN": dataclasses.replace(
                database, host=network.address, port=to_database.port
            ).url("postgresql"),
            "WINDWARD__CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT": "20",
            "SIGNALS": str(root),
            **celery_settings(f"redis://{network.address}:{to_broker.port}/0"),
        }
        self.desk = self.enter_context(WindwardInstance(root, **given))
        self.desk.write_dag("dags.py", DAGS.replace("START", str(int(time.time()))))
        self.store = self.enter_context(Store.open(self.desk.settings))
        self.hosts, self.servers, self.workers = {name: network.host() for name in ("s1", "s2", "w1", "w2")}, {}, {}
        for name in ("s1", "s2"):
            (root / name).mkdir()
            host = self.hosts[name]
            command = [*host.prefix, sys.executable, "-m", "windward"]
            server = WindwardInstance(
                root / name, folder=self.desk.folder, command=command, WINDWARD__API__HOST=host.address, **given
            )
            self.servers[name] = self.enter_context(server).start(8080, "server")
        for name in ("w1", "w2"):
            self.start_worker(name)

    def start_worker(self, name):
        first = f"http://{self.hosts[self.leader()].address}:8080"
        self.workers[name] = self.enter_context(
            CeleryWorker(self.desk, name, server=first, prefix=self.hosts[name].prefix)
        )

    def wait(self, condition, what=""):
        return self.desk.wait(condition, what)

    def leader(self, other_than=None):
        def found():
            with self.store.read() as tx:
                urls = [each.node.url for each in nodes.live_servers(tx, 5) if each.is_leader]
            return [
                name
                for name in self.servers
                if name != other_than and f"http://{self.hosts[name].address}:8080" in urls
            ]

        return self.wait(found, "for a server to schedule")[0]

    def hold_both_workers(self):
        """Gives runs whose task is now running, each with its worker."""
        holding = {}
        while set(holding.values()) != {"w1", "w2"}:
            run_id = f"held{next(self._rounds)}"
            client.send(self.store, self.desk.settings, TriggerDagRun(dag_id="held", run_id=run_id))
            holding[run_id] = self.wait(lambda run_id=run_id: self.desk.notes(run_id), f"for {run_id} to start")[0]
            self.wait(lambda run_id=run_id: self.desk.tasks("held", run_id)["hold"].state == "running")
            if list(holding.values()).count(holding[run_id]) > 1:
                self.let_go({run_id: holding.pop(run_id)})
        return holding

    def let_go(self, holding):
        for run_id in holding:
            self.desk.open_gate(run_id)
        self.wait(
            lambda: all(run.ended_at for run in self.desk.runs("held") if run.run_id in holding),
            f"for {holding} to end",
        )

    def see_work_go_on(self):
        before = len(self.desk.wait_for_runs("follower"))
        self.desk.wait_for_runs("follower", before + 1)

    @contextlib.contextmanager
    def fault(self, kind, name):
        server = self.servers.get(name)
        process = server.server if server else self.workers[name].process
        if kind == "partition":
            with self.hosts[name].disconnected():
                yield
        elif kind == "pause":
            process.send_signal(signal.SIGSTOP)
            try:
                yield
            finally:
                process.send_signal(signal.SIGCONT)
        else:
            (server or self.workers[name]).stop(signal.SIGKILL)
            yield
            server.start(8080, "server") if server else self.start_worker(name)

    def check_promises(self):
        client.send(self.store, self.desk.settings, SetPaused(["ticker"], paused=True))
        assert self.desk.notes("beside_itself") == []
        ticks = self.desk.runs("ticker")
        assert {later.logical_date - run.logical_date for run, later in itertools.pairwise(ticks)} == {
            timedelta(seconds=3)
        }
        every = [*ticks, *self.desk.runs("held"), *self.desk.runs("follower")]
        assert {run.state for run in every if run.ended_at} == {"success"}

        def settled():
            with self.store.read() as tx:
                found = assets.latest_deliveries(tx, "follower", 10_000)
            return all(delivery.status == "triggered" for delivery, *_ in found) and found

        events = Counter(source.run_id for *_, source in self.wait(settled, "for every event to have made a run"))
        assert {events[run.run_id] for run in ticks if run.ended_at} == {1}
        with self.store.read() as tx:
            for attempts in (each for run in every if run.ended_at for each in runs.attempts(tx, run.id).values()):
                assert [each.state for each in attempts] == ["failed"] * (len(attempts) - 1) + ["success"]


@pytest.fixture
def cluster(tmp_path):
    with servers.postgres() as database, servers.redis() as broker, Cluster(tmp_path, database, broker) as made:
        yield made


def test_another_server_takes_over_and_no_task_notices(cluster):
    for kind in ("kill", "pause", "partition"):
        holding, leader = cluster.hold_both_workers(), cluster.leader()
        with cluster.fault(kind, leader):
            cluster.leader(other_than=leader)
            cluster.see_work_go_on()
            cluster.let_go(holding)
        cluster.servers[leader].wait_for_output(
            "another server schedules" if kind == "kill" else "This server is now a standby"
        )

        assert {run_id: cluster.desk.notes(run_id) for run_id in holding} == {
            key: [name] for key, name in holding.items()
        }

    holding, standby = cluster.hold_both_workers(), next(name for name in cluster.servers if name != cluster.leader())
    for kind in ("kill", "pause", "partition"):
        with cluster.fault(kind, standby):
            cluster.see_work_go_on()
    cluster.let_go(holding)

    assert [len(cluster.desk.notes(run_id)) for run_id in holding] == [1, 1]
    cluster.check_promises()


def test_a_lost_workers_task_runs_again_on_the_other_and_never_twice_at_once(cluster):
    for kind, name, other in (("kill", "w1", "w2"), ("pause", "w2", "w1"), ("partition", "w1", "w2")):
        holding = cluster.hold_both_workers()
        lost, kept = sorted(holding, key=lambda run_id: holding[run_id] != name)
        with cluster.fault(kind, name):
            cluster.wait(lambda lost=lost: len(cluster.desk.notes(lost)) > 1, f"for {lost} to start again")
        cluster.let_go(holding)

        assert [cluster.desk.notes(lost), cluster.desk.notes(kept)] == [[name, other], [other]]
        assert f"its worker {name} was lost" in cluster.desk.attempts("held", "hold", lost)[0].failure.message

    cluster.check_promises()


def test_servers_of_one_home_take_over_each_others_own_tasks(tmp_path):
    with servers.postgres() as database, contextlib.ExitStack() as stack:
        given = {"WINDWARD__DATABASE__SQL_ALCHEMY_CONN": database.url("postgres"), "SIGNALS": str(tmp_path)}
        one = stack.enter_context(WindwardInstance(tmp_path, **given))
        one.write_dag("dags.py", DAGS.partition("ticks =")[0])
        (tmp_path / "two").mkdir()
        two = stack.enter_context(WindwardInstance(tmp_path / "two", folder=one.folder, **given))
        one.start(command="server")
        assert "another key" in two.error_of("server", one.folder, "--port", "0")
        two.environment["WINDWARD_HOME"] = str(one.home)
        assert f"has its DAGs in {one.folder}," in two.error_of("server", tmp_path / "two", "--port", "0")
        two.start(command="server")
        for run_id in ("paused", "killed"):
            one.run("dags", "trigger", "held", "-r", run_id)
            one.wait(lambda run_id=run_id: one.notes(run_id))

        one.server.send_signal(signal.SIGSTOP)
        two.wait_for_output("This server is now the leader")
        one.server.send_signal(signal.SIGCONT)
        one.open_gate("paused")
        one.wait_for_runs("held")
        one.stop(signal.SIGKILL)
        one.open_gate("killed")

        assert [run.state for run in one.wait_for_runs("held", 2)] == ["success"] * 2
        assert [len(one.notes(name)) for name in ("paused", "killed", "beside_itself")] == [1, 1, 0]


LOCAL_DAGS = """
with DAG("local"):
    @task
    def hold(run_id):
        note(run_id, os.getpid())
        print("before the gate")
        pass_gate(run_id)
        print("after the gate", Variable.get("region"))
        return run_id

    hold() >> task(lambda run_id: note(f"after {run_id}"), task_id="follow")()
"""


@pytest.fixture
def pair(tmp_path):
    """A leader and a standby with homes of their own, which run their tasks locally under leases of 20 s."""
    with servers.postgres() as database, contextlib.ExitStack() as stack:
        given = {
            "WINDWARD__DATABASE__SQL_ALCHEMY_CONN": database.url("postgres"),
            "WINDWARD__CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT": "20",
            "SIGNALS": str(tmp_path),
        }
        leader = stack.enter_context(WindwardInstance(tmp_path, **given))
        leader.write_dag("dags.py", LOCAL_DAGS)
        (tmp_path / "standby").mkdir()
        standby = stack.enter_context(WindwardInstance(tmp_path / "standby", folder=leader.folder, **given))
        leader.start(command="server").send(SetVariable("region", "seoul"))
        standby.start(command="server")
        leader.send(TriggerDagRun(dag_id="local", run_id="first"))
        leader.wait(lambda: leader.notes("first") and leader.tasks("local")["hold"].state == "running")
        yield leader, standby


def check_first_run_was_not_interrupted(leader, standby):
    assert standby.wait_for_runs("local")[0].state == "success"
    assert (len(leader.notes("first")), len(leader.notes("after first"))) == (1, 1)
    log = standby.log("local", "hold", "first")
    assert (log.count("before the gate"), log.count("after the gate seoul")) == (1, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_local_task_outlasts_its_lease_without_its_server_and_reports_to_the_new_leader(pair, number):
    leader, standby = pair

    leader.stop(number) if number == signal.SIGKILL else leader.server.send_signal(number)
    try:
        standby.wait_for_output("This server is now the leader")
        time.sleep(32)  # The lease, and the grace period of a new leader.
        leader.open_gate("first")
        check_first_run_was_not_interrupted(leader, standby)
    finally:
        if leader.server:
            leader.server.send_signal(signal.SIGCONT)

    leader.wait(lambda: not leader.relays() and len(leader.local_workers()) == bool(leader.server))


def test_a_draining_leader_lets_the_standby_schedule_meanwhile(pair):
    leader, standby = pair

    leader.server.send_signal(signal.SIGINT)
    leader.open_gate("second")
    standby.send(TriggerDagRun(dag_id="local", run_id="second"))
    standby.wait(lambda: leader.notes("after second"))
    server, leader.server = leader.server, None
    assert server.poll() is None
    leader.open_gate("first")

    assert server.wait(WAIT_TIMEOUT) == 0
    standby.wait_for_runs("local", 2)
    check_first_run_was_not_interrupted(leader, standby)


def test_a_local_task_whose_machine_is_lost_fails_when_its_lease_expires(pair):
    leader, standby = pair
    [worker] = leader.local_workers()

    worker.suspend()
    leader.stop(signal.SIGKILL)
    worker.kill()

    assert standby.wait_for_runs("local")[0].state == "failed"
    assert "was lost: no heartbeat" in standby.attempts("local", "hold")[0].failure.message
    assert len(leader.notes("first")) == 1


def test_a_celery_task_on_its_last_try_outlasts_its_lease_while_no_server_is_up(tmp_path):
    with contextlib.ExitStack() as stack:
        given = celery_settings(stack.enter_context(servers.redis()))
        windward = stack.enter_context(
            WindwardInstance(tmp_path, WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT="20", **given)
        )
        windward.write_dag("local.py", LOCAL_DAGS)
        windward.write_dag("held.py", DAGS.partition("ticks =")[0])
        windward.start(port := servers.free_port()).send(SetVariable("region", "seoul"))
        stack.enter_context(CeleryWorker(windward, "worker"))
        windward.send(TriggerDagRun(dag_id="local", run_id="first"))
        windward.send(TriggerDagRun(dag_id="held", run_id="retried"))
        windward.wait(lambda: windward.notes("first") and windward.notes("retried"))

        windward.stop(signal.SIGKILL)
        time.sleep(22)
        windward.start(port).wait(lambda: len(windward.notes("retried")) == 2)
        windward.open_gate("first")

        check_first_run_was_not_interrupted(windward, windward)
        assert windward.notes("beside_itself") == []
