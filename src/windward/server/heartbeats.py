"""Send this server's heartbeat, and check the heartbeats of the nodes that run tasks."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from windward.executors.local import LocalExecutor
from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.protocol.reports import Interrupted, Report
from windward.protocol.worker_api import WorkerHeartbeat
from windward.settings import Settings
from windward.store import cluster
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.lease_holder import assume_started
from windward.worker.node_dir import stopped_node_ids

HEARTBEATS_PER_TIMEOUT = 5
#: A server stops its heartbeat once its event loop has hung this long. One slow step must not cost it the leadership.
HUNG_SECONDS = 60
CHECK_INTERVAL = 1.0
#: After an outage of the leader or the database, nodes get this long to reconnect before any lease expires.
GRACE_SECONDS = 10.0
#: A worker's row is written when the worker changes, and otherwise this often.
SAVE_INTERVAL = 5.0


@contextlib.contextmanager
def send_heartbeats(
    store: Store, settings: Settings, current: Callable[[], Node], loop_ran_at: Callable[[], float]
) -> Iterator[None]:
    """Register this server in a shared database, and write its heartbeat from a thread until the block ends."""
    timeout, node = settings.scheduler.lease_timeout, current()
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.wait(timeout / HEARTBEATS_PER_TIMEOUT):
            if time.monotonic() - loop_ran_at() < HUNG_SECONDS:
                with contextlib.suppress(StoreUnavailableError), store.write_unlocked() as tx:
                    cluster.put_node(tx, current(), store.cipher.encrypt(node.id.encode()))

    with store.write() as tx:
        for other in cluster.live_servers(tx, timeout):
            if other.node.id != node.id:
                _check_same_key(store, other)
                _check_same_dags_folder(node, other.node)
        cluster.put_node(tx, node, store.cipher.encrypt(node.id.encode()))
    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(1)
        with contextlib.suppress(StoreUnavailableError), store.write_unlocked() as tx:
            cluster.delete_node(tx, node.id)


class HeartbeatMonitor:
    """Checks heartbeats on the leader, and reports a launch as interrupted when its node's heartbeat stops.

    It measures time on its own monotonic clock, so it does not depend on any other machine's.
    """

    def __init__(
        self, store: Store, settings: Settings, report: Callable[[Report], None], local_executor: LocalExecutor
    ) -> None:
        self._store, self._settings, self._report, self._local_executor = store, settings, report, local_executor
        #: When each lease was last renewed, that is, when its holder's heartbeat count was seen to change.
        self._renewed_at: dict[cluster.HeldLease, float] = {}
        #: By node id: the heartbeats received since the last check, and each worker as last saved, with the time.
        self._received: dict[str, WorkerHeartbeat] = {}
        self._saved: dict[str, tuple[Node, float]] = {}

    def on_worker_heartbeat(self, heartbeat: WorkerHeartbeat) -> None:
        """Record a heartbeat that an executor has received. The next check saves it."""
        self._received[heartbeat.node.id] = heartbeat

    async def run(self) -> NoReturn:
        """Check heartbeats every second until cancelled."""
        healthy_since = checked_at = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            now = time.monotonic()
            received, self._received = list(self._received.values()), {}
            local_ids = self._local_executor.worker_ids
            with contextlib.suppress(StoreUnavailableError):
                leases, nodes, dead_ids = await asyncio.to_thread(self._sync_nodes, received)
                if now - checked_at > GRACE_SECONDS:
                    healthy_since = now
                checked_at = now
                in_grace = now - healthy_since <= GRACE_SECONDS
                # The local executor watches the workers of this home, and knows what they had started.
                local_ids += self._local_executor.worker_ids
                leases = [lease for lease in leases if lease.holder not in local_ids]
                self._renewed_at = {lease: self._renewed_at.get(lease, time.monotonic()) for lease in leases}
                for lease, renewed_at in self._renewed_at.items():
                    name, age = _describe(nodes.get(lease.holder)), now - renewed_at
                    if lease.holder in dead_ids or (lease.is_local and not self._store.backend.is_shared):
                        self._interrupt(lease, f"its {name} died")
                    elif not in_grace and age > self._settings.scheduler.launch_lease_timeout:
                        self._interrupt(lease, f"its {name} was lost: no heartbeat for {age:.0f} s")

    def _interrupt(self, lease: cluster.HeldLease, why: str) -> None:
        if lease.is_local:  # A local worker reports a start only afterwards, so the task may have begun.
            for report in assume_started(lease.launch):
                self._report(report)
        self._report(Interrupted(lease.launch, why))

    def _sync_nodes(
        self, received: list[WorkerHeartbeat]
    ) -> tuple[list[cluster.HeldLease], dict[str, cluster.NodeStatus], set[str]]:
        """Update the node table. Return the held leases, the nodes by id, and the ids of those known to be dead."""
        with self._store.read() as tx:
            leases = cluster.held_leases(tx)
            nodes = {status.node.id: status for status in cluster.list_nodes(tx)}
        holders = {lease.holder for lease in leases}
        expired_ids, overdue_kinds = [], set()
        for node_id, status in nodes.items():
            if node_id in holders:
                is_overdue = status.heartbeat_age.total_seconds() > self._settings.scheduler.lease_timeout
                if is_overdue and status.node.kind is not NodeKind.LOCAL:
                    overdue_kinds.add(status.node.kind)
            elif status.node.kind in (NodeKind.POD, NodeKind.LOCAL) or status.heartbeat_age > cluster.NODE_RETENTION:
                expired_ids.append(node_id)
        self._save(received, expired_ids)
        # For a node that shares this home there is no need to wait: its node folder shows whether it has stopped.
        home = self._settings.home
        return leases, nodes, {node_id for kind in overdue_kinds for node_id in stopped_node_ids(home, kind)}

    def _save(self, received: list[WorkerHeartbeat], expired_ids: list[str]) -> None:
        """Write the heartbeats that are due or show a change, and delete the nodes that have expired or left."""
        now = time.monotonic()
        self._saved = {node.id: (node, at) for node, at in self._saved.values() if now - at < SAVE_INTERVAL}
        saved = {node.id: node for node, _ in self._saved.values()}
        due = [heartbeat for heartbeat in received if heartbeat.gone or saved.get(heartbeat.node.id) != heartbeat.node]
        if due or expired_ids:
            with self._store.write_unlocked() as tx:
                for heartbeat in due:
                    cluster.put_node(tx, heartbeat.node)
                for node_id in expired_ids + [heartbeat.node.id for heartbeat in due if heartbeat.gone]:
                    cluster.delete_node(tx, node_id)
        self._saved |= {heartbeat.node.id: (heartbeat.node, now) for heartbeat in due}


def _check_same_key(store: Store, other: cluster.NodeStatus) -> None:
    try:
        store.cipher.decrypt(other.proof or b"", "It")
    except WindwardError:
        raise WindwardError(
            f"The server {other.node.name} uses this database with another key. "
            "Give every server the same [core] fernet_key, such as the one in that server's fernet.key."
        ) from None


def _check_same_dags_folder(node: Node, other: Node) -> None:
    # The paths must match: a launch uses the leader's path, and a worker can fetch the files from any server.
    if node.dags_folder and other.dags_folder and node.dags_folder != other.dags_folder:
        raise WindwardError(
            f"The server {other.name} has its DAGs in {other.dags_folder}, and this one in {node.dags_folder}. "
            "Give every server the same path, which may be a symbolic link. To change it, stop them all first."
        )


def _describe(status: cluster.NodeStatus | None) -> str:
    if not status:
        return "worker"
    kind = "local worker on" if status.node.kind is NodeKind.LOCAL else status.node.kind
    return f"{kind} {status.node.name}"
