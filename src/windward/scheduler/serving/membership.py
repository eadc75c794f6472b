"""A server's sign of life on a shared database, on which its turn to schedule depends."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from windward.model.errors import WindwardError
from windward.model.fleet import Node
from windward.settings import Settings
from windward.store import nodes
from windward.store.database import Store, StoreUnavailableError

BEATS_PER_TIMEOUT = 5
#: One step can be long, and that is no reason to take over. A loop that hangs is.
HUNG_SECONDS = 60


@contextlib.contextmanager
def joined(store: Store, settings: Settings, node: Node, came_round_at: Callable[[], float]) -> Iterator[None]:
    timeout, over = settings.scheduler.lease_timeout, threading.Event()

    def beat() -> None:
        while not over.wait(timeout / BEATS_PER_TIMEOUT):
            if time.monotonic() - came_round_at() < HUNG_SECONDS:
                with contextlib.suppress(StoreUnavailableError), store.jot() as tx:
                    nodes.put(tx, node, store.cipher.encrypt(node.id.encode()))

    with store.write() as tx:
        for other in nodes.live_servers(tx, timeout):
            if other.node.id != node.id:
                _check_key(store, other)
                _check_folder(node, other.node)
        nodes.put(tx, node, store.cipher.encrypt(node.id.encode()))
    thread = threading.Thread(target=beat, name="membership", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(1)
        with contextlib.suppress(StoreUnavailableError), store.jot() as tx:
            nodes.remove(tx, node.id)


def _check_key(store: Store, other: nodes.Seen) -> None:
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
