"""The relay: it stands in for the server of a local worker on a shared database, while that server is down or frozen.

Without it, a leader on another machine would end the worker's leases, and the worker would have to stop its tasks. The
relay renews them, answers the tasks' reads, and forwards their results as a standby does. It ends with the worker.
"""

import asyncio
import contextlib
import sys

from windward.async_utils import service_group
from windward.executors.attached_worker import AttachedWorker
from windward.model.errors import WindwardError
from windward.scheduler.step import OFFLINE
from windward.server.server import Server
from windward.settings import Settings
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.leader_lock import server_is_up
from windward.worker.local_client import read_setup
from windward.worker.node_dir import LocalWorkerDir

CHECK_SECONDS = 0.5


async def relay(settings: Settings, store: Store, folder: LocalWorkerDir) -> None:
    """Serve the worker until its results are stored, or until it has ended and no server could store them."""
    server = Server(settings, store, lambda _: None, OFFLINE)
    worker = AttachedWorker(server.local_api, folder, {})
    async with service_group() as group:
        group.create_task(server.leader_proxy.poll_replies())
        serving = group.create_task(worker.run(as_relay=True))
        while not serving.done():
            await asyncio.wait([serving], timeout=CHECK_SECONDS)
            if worker.has_ended and not await asyncio.to_thread(_has_server, store, settings):
                return


def _has_server(store: Store, settings: Settings) -> bool:
    with contextlib.suppress(StoreUnavailableError):
        return server_is_up(store, settings)
    return False


if __name__ == "__main__":
    try:
        setup, worker_folder = read_setup()
        with Store.open(setup.settings) as opened:
            asyncio.run(relay(setup.settings, opened, worker_folder))
    except FileNotFoundError:
        pass  # A server has already cleaned up after the worker.
    except WindwardError as error:
        sys.exit(f"The relay cannot run. {error}")
