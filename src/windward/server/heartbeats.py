"""Send this server's heartbeat, and check the heartbeats of the nodes that run tasks."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.protocol.reports import Interrupted
from windward.protocol.worker_api import WorkerHeartbeat
from windward.settings import Settings
from windward.store import cluster
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker import node_dir

BEATS_PER_TIMEOUT = 5
#: One step can be long, and that is no reason to take over. A loop that hangs is.
HUNG_SECONDS = 60


@contextlib.contextmanager
def send_heartbeats(store: Store, settings: Settings, node: Node, came_round_at: Callable[[], float]) -> Iterator[None]:
    timeout, over = settings.scheduler.lease_timeout, threading.Event()

    def beat() -> None:
        while not over.wait(timeout / BEATS_PER_TIMEOUT):
            if time.monotonic() - came_round_at() < HUNG_SECONDS:
                with contextlib.suppress(StoreUnavailableError), store.write_unlocked() as tx:
                    cluster.put_node(tx, node, store.cipher.encrypt(node.id.encode()))

    with store.write() as tx:
        for other in cluster.live_servers(tx, timeout):
            if other.node.id != node.id:
                _check_key(store, other)
                _check_folder(node, other.node)
        cluster.put_node(tx, node, store.cipher.encrypt(node.id.encode()))
    thread = threading.Thread(target=beat, name="membership", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(1)
        with contextlib.suppress(StoreUnavailableError), store.write_unlocked() as tx:
            cluster.delete_node(tx, node.id)


def _check_key(store: Store, other: cluster.NodeStatus) -> None:
    try:
        store.cipher.decrypt(other.proof or b"", "It")
    except WindwardError:
        raise WindwardError(
            f"The server {other.node.name} uses this database with another key. "
            "Give every server the same [core] fernet_key, such as the one in that server's fernet.key."
        ) from None


def _check_folder(node: Node, other: Node) -> None:
    """A launch names its file by the scheduler's path, and a worker can fetch the files from any server."""
    if node.dags_folder and other.dags_folder and node.dags_folder != other.dags_folder:
        raise WindwardError(
            f"The server {other.name} has its DAGs in {other.dags_folder}, and this one in {node.dags_folder}. "
            "Give every server the same path, which may be a symbolic link. To change it, stop them all first."
        )


CHECK_INTERVAL = 1.0
#: After an outage, holders get this long to come back with their results.
GRACE_SECONDS = 10.0
#: A worker's row is written when the worker has changed, and otherwise this often.
NOTE_SECONDS = 5.0


class HeartbeatMonitor:
    def __init__(self, store: Store, settings: Settings, tell: Callable[[Interrupted], None]) -> None:
        self._store, self._settings, self._tell = store, settings, tell
        #: When each lease was first seen with its holder's present count of renewals.
        self._since: dict[cluster.HeldLease, float] = {}
        self._heard: dict[str, WorkerHeartbeat] = {}
        self._noted: dict[str, tuple[WorkerHeartbeat, float]] = {}

    def on_worker_heartbeat(self, presence: WorkerHeartbeat) -> None:
        self._heard[presence.node.id] = presence

    async def keep_watch(self) -> NoReturn:
        calm_from = looked_at = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            began = time.monotonic()
            heard, self._heard = self._heard, {}
            with contextlib.suppress(StoreUnavailableError):
                held, seen, vacated = await asyncio.to_thread(self._look, list(heard.values()))
                if began - looked_at > GRACE_SECONDS:
                    calm_from = began
                looked_at, is_calm = began, began - calm_from > GRACE_SECONDS
                self._since = {each: self._since.get(each, time.monotonic()) for each in held}
                for each, since in self._since.items():
                    name, silence = _name_of(seen.get(each.holder)), began - since
                    if each.holder in vacated:
                        self._tell(Interrupted(each.launch, f"its {name} died"))
                    elif is_calm and silence > self._settings.scheduler.launch_lease_timeout:
                        self._tell(Interrupted(each.launch, f"its {name} was lost: it was silent for {silence:.0f} s"))

    def _look(
        self, heard: list[WorkerHeartbeat]
    ) -> tuple[list[cluster.HeldLease], dict[str, cluster.NodeStatus], set[str]]:
        with self._store.read() as tx:
            held, seen = cluster.held_leases(tx), {each.node.id: each for each in cluster.list_nodes(tx)}
        holders = {each.holder for each in held}
        gone = [key for key, each in seen.items() if key not in holders and _is_forgotten(each)]
        self._note(heard, gone)
        # A node of this very home need not be waited for: its seat shows at once that it is dead.
        timeout = self._settings.scheduler.lease_timeout
        silent = {
            each.node.kind for key, each in seen.items() if key in holders and each.silence.total_seconds() > timeout
        }
        return held, seen, {node for kind in silent for node in node_dir.stopped_node_ids(self._settings.home, kind)}

    def _note(self, heard: list[WorkerHeartbeat], gone: list[str]) -> None:
        now = time.monotonic()
        self._noted = {key: each for key, each in self._noted.items() if now - each[1] < NOTE_SECONDS}
        news = [
            each
            for each in heard
            if each.gone or each.node.id not in self._noted or self._noted[each.node.id][0].node != each.node
        ]
        if news or gone:
            with self._store.write_unlocked() as tx:
                for each in news:
                    cluster.put_node(tx, each.node)
                for key in (*gone, *(each.node.id for each in news if each.gone)):
                    cluster.delete_node(tx, key)
        self._noted |= {each.node.id: (each, now) for each in news}


def _is_forgotten(seen: cluster.NodeStatus) -> bool:
    return seen.node.kind is NodeKind.POD or seen.silence > cluster.NODE_RETENTION


def _name_of(seen: cluster.NodeStatus | None) -> str:
    return f"{seen.node.kind} {seen.node.name}" if seen else "worker"
