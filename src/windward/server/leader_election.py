"""Leader election: decide which of the servers on a database runs the scheduler.

A server becomes the leader when no other live server is. It takes over in one transaction, which raises the epoch that
every commit checks, so a former leader can write nothing more. On SQLite the only server holds the leader lock.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial

from windward.async_utils import to_daemon_thread
from windward.dag_processor.processor import DagProcessor
from windward.model.nodes import Node
from windward.scheduler.messages import Stopping
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SchedulerMode
from windward.server.leader_loop import LeaderLoop, ServerResources
from windward.store import cluster
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import Store, StoreUnavailableError

log = logging.getLogger(__name__)

ELECTION_INTERVAL = 0.5

#: Receives the DAG processor once the DAG folder is parsed, or None from a standby server.
OnReady = Callable[[DagProcessor | None], None]


class LeaderElection:
    """Makes this server the leader whenever there is none, and runs its leader loop until the leadership ends."""

    def __init__(self, policy: SchedulerMode, on_elected: Callable[[], None]) -> None:
        #: None while this server is a standby.
        self.leader: LeaderLoop | None = None
        #: When another server was last seen to be the leader, on the monotonic clock.
        self.leader_seen_at = time.monotonic()
        self.is_stopping = False
        self._policy, self._on_elected = policy, on_elected
        self._was_standby = self._has_successor = self._is_closed = False

    async def run(self, node: Node | None, resources: ServerResources, on_ready: OnReady) -> None:
        """Lead or stand by until cancelled. `node` is None on SQLite, and `on_ready` is called once."""
        is_ready = False

        def report_ready(dag_processor: DagProcessor | None) -> None:
            nonlocal is_ready
            if not is_ready:
                is_ready = True
                on_ready(dag_processor)

        # The loss of the leadership can hide a cancellation that comes at the same moment.
        while not self._is_closed:
            try:
                if scheduler := await asyncio.to_thread(self._try_to_lead, node, resources):
                    await LeaderLoop(scheduler, resources).run(self._on_start, report_ready)
                report_ready(None)
            except (LeadershipLostError, StoreUnavailableError) as error:
                if not node:
                    raise
                if self.leader:
                    log.warning("%s This server is now a standby.", error)
                if self._should_hand_over:
                    self.leader = None
                    with contextlib.suppress(StoreUnavailableError):
                        await to_daemon_thread(partial(_give_up_leadership, resources.store, node))
            finally:
                self.leader, self._was_standby = None, True
            await asyncio.sleep(ELECTION_INTERVAL)

    def stop(self) -> None:
        """Have the scheduler start nothing more. From now on this server leads only if no other can."""
        self.is_stopping = True
        if self.leader:
            self.leader.tell(Stopping())

    def close(self) -> None:
        """Stop trying to become the leader, as the server is exiting."""
        self._is_closed = True

    def set_has_successor(self, has_successor: bool) -> None:
        """Note whether another server could lead. If so, a stopping leader must not block scheduling as it drains."""
        self._has_successor = has_successor
        if self.leader and self._should_hand_over:
            self.leader.step_down()

    @property
    def _should_hand_over(self) -> bool:
        return self.is_stopping and self._has_successor

    def _try_to_lead(self, node: Node | None, resources: ServerResources) -> Scheduler | None:
        """Take the leadership and return a scheduler, or return None if this server must stand by."""
        store, settings = resources.store, resources.settings
        if node:
            with store.read() as tx:
                servers = cluster.live_servers(tx, settings.scheduler.lease_timeout)
            if any(server.is_leader and server.node.id != node.id for server in servers):
                self.leader_seen_at = time.monotonic()
                return None
            # Until this server's own heartbeat is fresh, any other server could take the leadership straight back.
            if all(server.node.id != node.id for server in servers) or self._should_hand_over:
                return None
        return Scheduler(store, settings, self._policy, server=node.id if node else None, masker=resources.masker)

    def _on_start(self, leader: LeaderLoop) -> None:
        if self._was_standby:
            log.info("This server is now the leader.")
        self.leader = leader
        if self.is_stopping:
            leader.tell(Stopping())
        self._on_elected()


def _give_up_leadership(store: Store, node: Node) -> None:
    with store.write() as tx:
        cluster.give_up_leadership(tx, node.id)
