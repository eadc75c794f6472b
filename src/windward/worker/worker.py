"""The worker: claim launches from the servers, fetch their code and run them. Celery workers and pods both use it."""

import asyncio
import contextlib
import os
import shutil
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from windward.async_utils import service_group
from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.model.reasons import Failure
from windward.protocol.fork_server import CODE_CACHE_VARIABLE
from windward.protocol.jobs import RunTask
from windward.protocol.reports import CallbacksDone, Finished, NotStarted, SensorSleeping
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import (
    LAST_SERIAL,
    ClaimRequest,
    ClaimResponse,
    HeartbeatResponse,
    Progress,
    SyncRequest,
    SyncResponse,
    TaskMessage,
)
from windward.settings import Settings, load_settings
from windward.worker import node_dir
from windward.worker.http_client import HttpClient
from windward.worker.lease_holder import LeaseHolder, watchdog_env
from windward.worker.supervisor.supervisor import Supervisor


class CodeCache:
    def __init__(self, root: Path) -> None:
        self.root = root
        shutil.rmtree(root, ignore_errors=True)
        self._digest, self._have = "", dict[str, str]()
        self._turn = asyncio.Lock()

    def path_of(self, on_server: str) -> Path:
        return Path(f"{self.root}{os.path.normpath('/' + on_server.lstrip('/'))}")

    async def catch_up(self, launch: str, digest: str, fetch: Callable[[SyncRequest], Awaitable[SyncResponse]]) -> None:
        async with self._turn:
            if not digest or digest != self._digest:
                shipment = await fetch(SyncRequest(launch, self._have))
                try:
                    await asyncio.to_thread(self._unpack, shipment)
                except OSError as error:
                    raise WindwardError(f"its code cannot be written to {self.root}: {error.strerror}") from None

    def _unpack(self, shipment: SyncResponse) -> None:
        """File by file, as a deploy would, so that running tasks keep the folder that they are in."""
        self._digest = ""
        for name in self._have.keys() - shipment.files.keys():
            del self._have[name]
            with contextlib.suppress(OSError):
                self.path_of(name).unlink()
                os.removedirs(self.path_of(name).parent)  # An empty folder could still be imported.
        draft = self.root.with_suffix(".draft")
        for name, file in shipment.files.items():
            if file.content is not None:
                self.path_of(name).parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(file.content)
                draft.chmod(0o700 if file.executable else 0o600)
                draft.replace(self.path_of(name))
                self._have[name] = file.digest
        self._digest = shipment.digest


class Worker:
    def __init__(
        self, settings: Settings, seat: node_dir.NodeDir, node: Node, remote: HttpClient, group: asyncio.TaskGroup
    ):
        self.lease_holder = LeaseHolder(self, seat, group, self._renewed)
        #: Called when `about` or `has_room` may have changed.
        self.on_change: Callable[[], None] = lambda: None
        #: Called with each task, and what it last reported.
        self.on_result: Callable[[RunTask, object], None] = lambda *_: None
        self._settings, self._seat, self._node, self._remote, self._group = settings, seat, node, remote, group
        self._mirror = CodeCache(seat.folder / "code")
        self._supervisors: dict[str, Supervisor] = {}
        self._launches: dict[str, asyncio.Task[None]] = {}
        self._jobs: dict[str, RunTask] = {}
        self._asleep: set[str] = set()

    @property
    def about(self) -> Node:
        return replace(self._node, busy=len(self._launches) - len(self._asleep))

    @property
    def has_room(self) -> bool:
        """A sensor that sleeps takes none."""
        return self.about.busy < self._node.slots and self._remote.is_reachable and not self._node.draining

    def take(self, launch: str, token: str) -> None:
        """If the launch is no longer on offer, this comes to nothing."""
        if launch not in self._launches:
            self._launches[launch] = self._group.create_task(self._run(launch, token))
            self.on_change()

    async def drain(self) -> None:
        """Return when its last task has ended."""
        self._node = replace(self._node, draining=True)
        self.on_change()
        while self._launches:
            await asyncio.wait(self._launches.values())

    async def post(self, post: TaskMessage) -> Reply:
        if isinstance(report := post.request, Finished | NotStarted | CallbacksDone) and (failure := report.failure):
            frames = tuple(
                replace(each, path=each.path.removeprefix(str(self._mirror.root))) for each in failure.frames
            )
            post = replace(post, request=replace(report, failure=replace(failure, frames=frames)))
        reply = await self._remote.post(post)
        if job := self._jobs.get(post.launch):
            self.on_result(job, post.request)
        return reply

    async def renew(self) -> HeartbeatResponse | None:
        renewal = await self._remote.renew_for(self.about)
        self.on_change()
        return renewal

    def close(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.fork_servers.close()

    async def _run(self, launch: str, token: str) -> None:
        try:
            if self.lease_holder.has(launch):  # It is being given back, from before a restart.
                return
            with self.lease_holder.claiming(launch):
                since = time.monotonic()
                assignment = await self._remote.claim(ClaimRequest(launch, token))
                if not assignment or not await self._has_code_for(assignment):
                    return
                job = self._jobs[launch] = assignment.job
                job = replace(job, code=replace(job.code, path=str(self._mirror.path_of(job.code.path))))
                supervisor = self._supervisor_for(assignment)
                running = self.lease_holder.launch(
                    job, supervisor, since, assignment.lease_seconds, partial(self._note, launch)
                )
            await running
        finally:
            del self._launches[launch]
            self._jobs.pop(launch, None)
            self._asleep.discard(launch)
            self.on_change()

    async def _has_code_for(self, assignment: ClaimResponse) -> bool:
        launch = assignment.job.id
        try:
            await self._mirror.catch_up(launch, assignment.files, self._remote.files)
        except WindwardError as error:
            await self.post(
                TaskMessage(
                    launch=launch, serial=LAST_SERIAL, request=NotStarted(launch, Failure("NoCode", str(error)))
                )
            )
            return False
        return True

    def _supervisor_for(self, assignment: ClaimResponse) -> Supervisor:
        """The same one for as long as the server's settings stay the same."""
        folders = {name: getattr(assignment, name) for name in ("dags_folder", "plugins_folder", "config_folder")}
        key = repr((folders, assignment.environment, assignment.lease_seconds))
        if key not in self._supervisors:
            settings = load_settings(environ={**assignment.environment, **os.environ})
            core = replace(settings.core, **{name: str(self._mirror.path_of(path)) for name, path in folders.items()})
            settings = replace(settings, api=self._settings.api, core=core)
            environment = (
                assignment.environment
                | watchdog_env(assignment.lease_seconds)
                | {CODE_CACHE_VARIABLE: str(self._mirror.root)}
            )
            self._supervisors[key] = Supervisor(settings, owner=str(self._seat.folder), environment=environment)
        return self._supervisors[key]

    def _note(self, launch: str, progress: Progress) -> None:
        if isinstance(progress, SensorSleeping):
            if progress.interval is None:
                self._asleep.discard(launch)
            else:
                self._asleep.add(launch)
            self.on_change()

    def _renewed(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.fork_servers.renewed()
            supervisor.fork_servers.tidy()


@contextlib.asynccontextmanager
async def running_worker(
    settings: Settings, kind: NodeKind, *, name: str | None = None, queues: list[str], slots: int
) -> AsyncIterator[Worker]:
    """Whatever it still runs at the end of the block is killed."""
    settings.make_home()
    with node_dir.acquire_node_dir(settings.home, kind) as seat:
        name = name or f"{socket.gethostname()}:{os.getpid()}"
        node = Node(id=seat.node_id, kind=kind, name=name, started_at=datetime.now(UTC), queues=queues, slots=slots)
        async with contextlib.aclosing(HttpClient(settings.base_url, seat.secret)) as remote:
            await remote.greet(node)
            async with service_group() as group:
                with contextlib.closing(Worker(settings, seat, node, remote, group)) as worker:
                    group.create_task(worker.lease_holder.send_heartbeats())
                    yield worker
