"""Claims launches from the servers and runs them. A Celery worker is one of these, and so is a task's pod."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from windward.executors.crew import Crew, backstop
from windward.executors.mirror import Mirror
from windward.executors.remote import Remote
from windward.model.errors import WindwardError
from windward.model.failures import Failure
from windward.model.fleet import Node, NodeKind
from windward.protocol.jobs import RunTask
from windward.protocol.parents import MIRROR_VARIABLE
from windward.protocol.reports import Closed, Dozing, Finished, NotStarted
from windward.protocol.requests import Reply
from windward.protocol.workers import LAST_SERIAL, Assignment, Bid, Post, Progress, Renewal
from windward.settings import Settings, load_settings
from windward.supervisor import seats
from windward.supervisor.groups import until_the_end
from windward.supervisor.supervisor import Supervisor


class Worker:
    def __init__(self, settings: Settings, seat: seats.Seat, node: Node, remote: Remote, group: asyncio.TaskGroup):
        self.crew = Crew(self, seat, group, self._renewed)
        #: Called when `about` or `has_room` may have changed.
        self.on_change: Callable[[], None] = lambda: None
        #: Called with each task, and what it last reported.
        self.on_result: Callable[[RunTask, object], None] = lambda *_: None
        self._settings, self._seat, self._node, self._remote, self._group = settings, seat, node, remote, group
        self._mirror = Mirror(seat.folder / "code")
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

    async def post(self, post: Post) -> Reply:
        if isinstance(report := post.asked, Finished | NotStarted | Closed) and (failure := report.failure):
            frames = tuple(
                replace(each, path=each.path.removeprefix(str(self._mirror.root))) for each in failure.frames
            )
            post = replace(post, asked=replace(report, failure=replace(failure, frames=frames)))
        reply = await self._remote.post(post)
        if job := self._jobs.get(post.launch):
            self.on_result(job, post.asked)
        return reply

    async def renew(self) -> Renewal | None:
        renewal = await self._remote.renew_for(self.about)
        self.on_change()
        return renewal

    def close(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.parents.close()

    async def _run(self, launch: str, token: str) -> None:
        try:
            if self.crew.has(launch):  # It is being given back, from before a restart.
                return
            with self.crew.claiming(launch):
                since = time.monotonic()
                assignment = await self._remote.claim(Bid(launch, token))
                if not assignment or not await self._has_code_for(assignment):
                    return
                job = self._jobs[launch] = assignment.job
                job = replace(job, code=replace(job.code, path=str(self._mirror.path_of(job.code.path))))
                supervisor = self._supervisor_for(assignment)
                running = self.crew.launch(
                    job, supervisor, since, assignment.lease_seconds, partial(self._note, launch)
                )
            await running
        finally:
            del self._launches[launch]
            self._jobs.pop(launch, None)
            self._asleep.discard(launch)
            self.on_change()

    async def _has_code_for(self, assignment: Assignment) -> bool:
        launch = assignment.job.id
        try:
            await self._mirror.catch_up(launch, assignment.files, self._remote.files)
        except WindwardError as error:
            await self.post(
                Post(launch=launch, serial=LAST_SERIAL, asked=NotStarted(launch, Failure("NoCode", str(error))))
            )
            return False
        return True

    def _supervisor_for(self, assignment: Assignment) -> Supervisor:
        """The same one for as long as the server's settings stay the same."""
        folders = {name: getattr(assignment, name) for name in ("dags_folder", "plugins_folder", "config_folder")}
        key = repr((folders, assignment.environment, assignment.lease_seconds))
        if key not in self._supervisors:
            settings = load_settings(environ={**assignment.environment, **os.environ})
            core = replace(settings.core, **{name: str(self._mirror.path_of(path)) for name, path in folders.items()})
            settings = replace(settings, api=self._settings.api, core=core)
            environment = (
                assignment.environment | backstop(assignment.lease_seconds) | {MIRROR_VARIABLE: str(self._mirror.root)}
            )
            self._supervisors[key] = Supervisor(settings, owner=str(self._seat.folder), environment=environment)
        return self._supervisors[key]

    def _note(self, launch: str, progress: Progress) -> None:
        if isinstance(progress, Dozing):
            if progress.interval is None:
                self._asleep.discard(launch)
            else:
                self._asleep.add(launch)
            self.on_change()

    def _renewed(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.parents.renewed()
            supervisor.parents.tidy()


@contextlib.asynccontextmanager
async def at_work(
    settings: Settings, kind: NodeKind, *, name: str | None = None, queues: list[str], slots: int
) -> AsyncIterator[Worker]:
    """Whatever it still runs at the end of the block is killed."""
    settings.make_home()
    with seats.taken(settings.home, kind) as seat:
        name = name or f"{socket.gethostname()}:{os.getpid()}"
        node = Node(id=seat.node_id, kind=kind, name=name, started_at=datetime.now(UTC), queues=queues, slots=slots)
        async with contextlib.aclosing(Remote(settings.base_url, seat.secret)) as remote:
            await remote.greet(node)
            async with until_the_end() as group:
                with contextlib.closing(Worker(settings, seat, node, remote, group)) as worker:
                    group.create_task(worker.crew.keep_leases())
                    yield worker
