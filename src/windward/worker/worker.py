"""A remote worker, under Celery or in a pod: claim launches from the servers, fetch their code and run them."""

import asyncio
import contextlib
import os
import shutil
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from windward.async_utils import service_group
from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.model.reasons import Failure
from windward.protocol import worker_api
from windward.protocol.fork_server import CODE_CACHE_VARIABLE
from windward.protocol.jobs import RunTask
from windward.protocol.reports import CallbacksDone, Finished, NotStarted
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import Claim, ClaimResponse, SyncRequest, SyncResponse, TaskMessage
from windward.settings import Settings, load_settings
from windward.worker.http_client import HttpClient
from windward.worker.lease_holder import LeaseHolder, watchdog_env
from windward.worker.node_dir import NodeDir, acquire_node_dir
from windward.worker.supervisor.supervisor import Supervisor


class Worker:
    """Claims the launches that are offered to it, and runs them under leases."""

    def __init__(self, settings: Settings, node_dir: NodeDir, node: Node, client: HttpClient, group: asyncio.TaskGroup):
        self.lease_holder = LeaseHolder(self, node_dir.spool, group, self._on_renewal)
        self.lease_holder.on_change = lambda: self.on_change()
        #: Called when `node` or `has_room` may have changed.
        self.on_change: Callable[[], None] = lambda: None
        #: Called with a task and its request or report, each time that a server has answered one.
        self.on_result: Callable[[RunTask, object], None] = lambda *_: None
        self._settings, self._node_dir, self._node, self._client, self._group = settings, node_dir, node, client, group
        self._code = CodeCache(node_dir.folder / "code")
        self._supervisors: dict[str, Supervisor] = {}
        self._launches: dict[str, asyncio.Task[None]] = {}
        self._jobs: dict[str, RunTask] = {}

    @property
    def node(self) -> Node:
        """This worker as a node, with its current load."""
        return replace(self._node, busy=len(self._launches) - self.lease_holder.sleeping_count)

    @property
    def has_room(self) -> bool:
        """Whether the worker can take another launch. A sleeping sensor uses no slot."""
        return self.node.busy < self._node.slots and self._client.is_reachable and not self._node.draining

    def take(self, launch: str, token: str) -> None:
        """Claim and run an offered launch in the background. Nothing happens if it is no longer on offer."""
        if launch not in self._launches:
            self._launches[launch] = self._group.create_task(self._run(launch, token))
            self.on_change()

    async def drain(self) -> None:
        """Take no more launches, and return when the last one has ended."""
        self._node = replace(self._node, draining=True)
        self.on_change()
        while self._launches:
            await asyncio.wait(self._launches.values())

    async def post(self, post: TaskMessage) -> Reply:
        """Send a launch's message, with paths in the code cache changed back to the server's."""
        report = post.request
        if isinstance(report, Finished | NotStarted | CallbacksDone) and (failure := report.failure):
            root = str(self._code.root)
            frames = tuple(replace(frame, path=frame.path.removeprefix(root)) for frame in failure.frames)
            post = replace(post, request=replace(report, failure=replace(failure, frames=frames)))
        reply = await self._client.post(post)
        if job := self._jobs.get(post.launch):
            self.on_result(job, post.request)
        return reply

    async def heartbeat(self) -> worker_api.HeartbeatResponse | None:
        response = await self._client.heartbeat(self.node)
        if self._client.servers_are_down:
            self.lease_holder.keep_last_tries_running()
        self.on_change()
        return response

    def close(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.fork_servers.close()

    async def _run(self, launch: str, token: str) -> None:
        try:
            if self.lease_holder.has(launch):  # A lease from before a restart, which is being released.
                return
            with self.lease_holder.claiming(launch):
                since = time.monotonic()
                claim = await self._client.claim(Claim(launch, token=token))
                if not claim or not await self._sync_code(claim):
                    return
                job = self._jobs[launch] = claim.job
                job = replace(job, code=replace(job.code, path=str(self._code.path_of(job.code.path))))
                running = self.lease_holder.launch(job, self._supervisor_for(claim), since, claim.lease_seconds)
            await running
        finally:
            del self._launches[launch]
            self._jobs.pop(launch, None)
            self.on_change()

    async def _sync_code(self, claim: ClaimResponse) -> bool:
        """Fetch the launch's code. If that fails, report the launch as not started and return False."""
        launch = claim.job.id
        try:
            await self._code.sync(launch, claim.files, self._client.files)
        except WindwardError as error:
            report = NotStarted(launch, Failure("NoCode", str(error)))
            await self.post(TaskMessage(launch=launch, serial=worker_api.LAST_SERIAL, request=report))
            return False
        return True

    def _supervisor_for(self, claim: ClaimResponse) -> Supervisor:
        """Return a supervisor with the server's settings. It is reused for as long as those stay the same."""
        folders = {name: getattr(claim, name) for name in ("dags_folder", "plugins_folder", "config_folder")}
        key = repr((folders, claim.environment, claim.lease_seconds))
        if key not in self._supervisors:
            settings = load_settings(environ={**claim.environment, **os.environ})
            core = replace(settings.core, **{name: str(self._code.path_of(path)) for name, path in folders.items()})
            settings = replace(settings, api=self._settings.api, core=core)
            environment = claim.environment | watchdog_env(claim.lease_seconds)
            environment[CODE_CACHE_VARIABLE] = str(self._code.root)
            self._supervisors[key] = Supervisor(settings, owner=str(self._node_dir.folder), environment=environment)
        return self._supervisors[key]

    def _on_renewal(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.fork_servers.reset_watchdogs()
            supervisor.fork_servers.close_idle()


@contextlib.asynccontextmanager
async def running_worker(
    settings: Settings, kind: NodeKind, *, name: str | None = None, queues: list[str], slots: int
) -> AsyncIterator[Worker]:
    """Connect to the servers and yield a worker. Whatever it still runs at the end of the block is killed."""
    settings.make_home()
    with acquire_node_dir(settings.home, kind) as node_dir:
        name = name or f"{socket.gethostname()}:{os.getpid()}"
        node = Node(id=node_dir.node_id, kind=kind, name=name, started_at=datetime.now(UTC), queues=queues, slots=slots)
        async with contextlib.aclosing(HttpClient(settings.base_url, node_dir.secret)) as client:
            await client.greet(node)
            async with service_group() as group:
                with contextlib.closing(Worker(settings, node_dir, node, client, group)) as worker:
                    group.create_task(worker.lease_holder.send_heartbeats())
                    yield worker


class CodeCache:
    """A worker's copy of the server's DAG files. Each is stored at `root` followed by its path on the server."""

    def __init__(self, root: Path) -> None:
        self.root = root
        shutil.rmtree(root, ignore_errors=True)
        self._digest, self._have = "", dict[str, str]()
        self._lock = asyncio.Lock()

    def path_of(self, server_path: str) -> Path:
        """Return where the copy of one of the server's paths is."""
        return Path(f"{self.root}{os.path.normpath('/' + server_path.lstrip('/'))}")

    async def sync(self, launch: str, digest: str, fetch: Callable[[SyncRequest], Awaitable[SyncResponse]]) -> None:
        """Fetch the changed files, unless the cache already has this digest."""
        async with self._lock:
            if not digest or digest != self._digest:
                response = await fetch(SyncRequest(launch, self._have))
                try:
                    await asyncio.to_thread(self._write_files, response)
                except OSError as error:
                    raise WindwardError(f"its code cannot be written to {self.root}: {error.strerror}") from None

    def _write_files(self, response: SyncResponse) -> None:
        """Update the files one by one, as a deploy would, so that running tasks keep their working folder."""
        self._digest = ""
        for name in self._have.keys() - response.files.keys():
            del self._have[name]
            with contextlib.suppress(OSError):
                self.path_of(name).unlink()
                os.removedirs(self.path_of(name).parent)  # An empty folder could still be imported.
        draft = self.root.with_suffix(".draft")
        for name, file in response.files.items():
            if file.content is not None:
                self.path_of(name).parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(file.content)
                draft.chmod(0o700 if file.executable else 0o600)
                draft.replace(self.path_of(name))
                self._have[name] = file.digest
        self._digest = response.digest
