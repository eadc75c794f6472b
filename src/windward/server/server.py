"""A running server. It serves workers and pages for as long as it lives, and schedules whenever no other does."""

import asyncio
import contextlib
import logging
import os
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from windward.executors.choice import checked_makers
from windward.executors.crew import Crew, backstop
from windward.model.fleet import Node, NodeKind
from windward.protocol.jobs import Stop, Work
from windward.protocol.requests import Reply
from windward.scheduler import offline
from windward.scheduler.folder import Folder
from windward.scheduler.messages import Notice, Relayed, Stopping
from windward.scheduler.owner import Scheduler
from windward.scheduler.reading import queries
from windward.scheduler.serving import membership
from windward.scheduler.serving.disks import Disks
from windward.scheduler.serving.gateway import Gateway, OwnOffice
from windward.scheduler.serving.log_writer import LogWriter
from windward.scheduler.serving.previews import ReadOnlyLink
from windward.scheduler.serving.relay import Relay
from windward.scheduler.serving.tally import Tally
from windward.scheduler.serving.term import ServerParts, Term
from windward.scheduler.serving.transfers import Transfers
from windward.scheduler.step import Role
from windward.settings import Settings
from windward.store import nodes, ownership
from windward.store.database import Store, StoreUnavailableError
from windward.store.ownership import LeaseLostError
from windward.supervisor import seats
from windward.supervisor.groups import until_the_end
from windward.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)

T = TypeVar("T")

STAND_BY_SECONDS = 0.5
STOP_PATIENCE = 12.0

#: Gets the folder once it has loaded, or None from a server that stands by.
OnReady = Callable[[Folder | None], None]


class Server:
    """On SQLite, whoever runs one must hold the file lock."""

    def __init__(
        self, settings: Settings, store: Store, on_notice: Callable[[Notice], None], role: Role = Role.SERVER
    ) -> None:
        self.tally = Tally()
        #: None until it runs.
        self.loop: asyncio.AbstractEventLoop | None = None
        self._settings, self._store, self._on_notice, self._role = settings, store, on_notice, role
        self._executors = checked_makers(settings) if role is Role.SERVER else {}
        with store.read() as tx:
            #: Every secret that is known here.
            self.masker, self._secrets = queries.known_secrets(tx, settings), ownership.secrets_version(tx)
        self._transfers, self._relay = Transfers(store, settings, self.masker), Relay(store)
        self._log_writer = LogWriter(store, settings, self.masker)
        self.gateway = Gateway(settings, store, self.masker, self._transfers, self._log_writer, self._submit)
        self.disks = Disks(settings, store)
        self._term: Term | None = None
        self._crew: Crew | None = None
        self._stopping = self._stood_by = False
        self._came_round_at = self._leader_seen_at = time.monotonic()

    @property
    def schedules(self) -> bool:
        return self._term is not None

    @property
    def heartbeat(self) -> float:
        """When scheduling was last known to go on, here or in another server, on the monotonic clock."""
        return term.heartbeat if (term := self._term) else self._leader_seen_at

    @property
    def trouble(self) -> str | None:
        return term.trouble if (term := self._term) else None

    @property
    def loaded_at(self) -> dict[str, datetime]:
        """When this server last loaded each file."""
        return term.scheduler.loaded_at if (term := self._term) else {}

    def scanned_at(self) -> datetime | None:
        return term.folder.scanned_at if (term := self._term) else None

    async def run(self, stop: asyncio.Event, on_ready: OnReady) -> None:
        """Until `stop` is set. `on_ready` is called once."""
        async with contextlib.AsyncExitStack() as stack:
            node, seat = self._join(stack) if self._store.backend.is_shared else (None, None)
            self._supervisor = Supervisor(
                self._settings,
                owner=str(seat.folder if seat else self._settings.home),
                masker=self.masker,
                logs=self._log_writer,
                environment=backstop(self._settings.scheduler.launch_lease_timeout) if seat else {},
            )
            stack.callback(self._supervisor.parents.close)
            if self._role is Role.SERVER:
                await self._supervisor.linked_to(offline.Link(self._store, self._settings)).vet_policies()
            group = await stack.enter_async_context(until_the_end())
            if node and seat:
                self._crew = Crew(OwnOffice(self.gateway, node), seat, group, self._supervisor.parents.renewed)
                group.create_task(self._crew.keep_leases())
                group.create_task(self._come_round())
            group.create_task(self.disks.keep_watch(self._heed_disks))
            await self.disks.has_looked.wait()
            group.create_task(self._relay.keep_collecting())
            group.create_task(self._take_turns(node, _once(on_ready)))
            self.loop = asyncio.get_running_loop()
            await stop.wait()
            await self._wind_down()

    async def run_read_only(self, job: Callable[[Supervisor], Awaitable[T]]) -> T:
        """Run a job that may read what a task can, and changes nothing. It must be awaited on `loop`."""
        with tempfile.TemporaryDirectory(prefix="windward-preview-", ignore_cleanup_errors=True) as scratch:
            return await job(self._supervisor.linked_to(ReadOnlyLink(self._transfers, scratch)))

    def _join(self, stack: contextlib.AsyncExitStack) -> tuple[Node, seats.Seat]:
        seat = stack.enter_context(seats.taken(self._settings.home, NodeKind.SERVER))
        name = f"{socket.gethostname()}:{os.getpid()}"
        node = Node(id=seat.node_id, kind=NodeKind.SERVER, name=name, started_at=datetime.now(UTC))
        if self._role is Role.SERVER:
            node = replace(node, url=self._settings.base_url, dags_folder=str(self._settings.dags_folder))
        stack.enter_context(membership.joined(self._store, self._settings, node, lambda: self._came_round_at))
        return node, seat

    async def _come_round(self) -> NoReturn:
        while True:
            self._came_round_at = time.monotonic()
            with contextlib.suppress(StoreUnavailableError):
                await asyncio.to_thread(self._look_around)
            await asyncio.sleep(STAND_BY_SECONDS)

    def _look_around(self) -> None:
        with self._store.read() as tx:
            servers = nodes.live_servers(tx, self._settings.scheduler.lease_timeout)
            if self._secrets != (version := ownership.secrets_version(tx)) and not self._term:
                queries.known_secrets(tx, self._settings, self.masker)
                self._secrets = version
        self.gateway.servers = [each.node.url for each in servers if each.node.url]

    async def _take_turns(self, node: Node | None, on_ready: OnReady) -> None:
        parts = ServerParts(
            settings=self._settings,
            store=self._store,
            masker=self.masker,
            supervisor=self._supervisor,
            transfers=self._transfers,
            executors=self._executors,
            on_notice=self._notice,
            launch=self._launch if self._crew else None,
            stop=self._stop,
        )
        while not self._stopping:
            try:
                if scheduler := await asyncio.to_thread(self._try_to_lead, node):
                    await Term(scheduler, parts).run(self._begin, on_ready)
                on_ready(None)
            except (LeaseLostError, StoreUnavailableError) as error:
                if not node:
                    raise
                if self._term:
                    log.warning("%s This server stands by.", error)
            finally:
                self._term, self._stood_by = None, True
            await asyncio.sleep(STAND_BY_SECONDS)

    def _try_to_lead(self, node: Node | None) -> Scheduler | None:
        if node:
            with self._store.read() as tx:
                servers = nodes.live_servers(tx, self._settings.scheduler.lease_timeout)
            if any(each.schedules and each.node.id != node.id for each in servers):
                self._leader_seen_at = time.monotonic()
                return None
            # Until its own sign of life is fresh, any other could take the lease straight back.
            if all(each.node.id != node.id for each in servers):
                return None
        return Scheduler(self._store, self._settings, self._role, server=node.id if node else None, masker=self.masker)

    def _begin(self, term: Term) -> None:
        if self._stood_by:
            log.info("This server schedules.")
        self._term = term
        if self._stopping:
            term.tell(Stopping())
        self._heed_disks()

    def _heed_disks(self) -> None:
        if (term := self._term) and term.scheduler.disk_shortage != self.disks.shortage:
            term.scheduler.disk_shortage = self.disks.shortage
            term.tell(Reply())

    async def _submit(self, message: Relayed) -> Reply:
        if term := self._term:
            with contextlib.suppress(LeaseLostError):
                return await term.commit(message)
        return await self._relay.send(message)

    def _launch(self, job: Work, since: float) -> None:
        assert self._crew
        self._crew.launch(job, self._supervisor, since, self._settings.scheduler.launch_lease_timeout)

    def _stop(self, order: Stop) -> None:
        if self._crew:
            self._crew.stop(order)

    def _notice(self, notice: Notice) -> None:
        self.tally.count(notice)
        self._on_notice(notice)

    async def _wind_down(self) -> None:
        """Tasks on workers go on. If the database is away, our own cannot store their results, and run again."""
        self._stopping = True
        if term := self._term:
            term.tell(Stopping())
        with contextlib.suppress(TimeoutError, LeaseLostError):
            async with asyncio.timeout(STOP_PATIENCE):
                if own := self._crew or (term and term.local):
                    await own.shut_down()
                if self._term:
                    await self._term.commit(Stopping())
                await self._log_writer.stored()


def _once(on_ready: OnReady) -> OnReady:
    calls = [on_ready]
    return lambda folder: calls.pop()(folder) if calls else None
