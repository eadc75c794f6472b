"""Start tasks from a fork server that has already executed their DAG file, for as long as its result still holds."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from windward.model.dialects import Dialect
from windward.protocol.fork_server import FilePreloaded, PreloadFile
from windward.protocol.jobs import LaunchJob
from windward.protocol.task_api import GetConnection, GetVariable, MaskSecrets, Query, Reply
from windward.worker.supervisor.fork_servers import ForkServerClient, ForkServerGoneError, ForkServerPool
from windward.worker.supervisor.process import ProcessOutput, RunnerProcess

#: Preloading a file costs about as much as executing it this many times, so it waits for that many launches.
LAUNCHES_BEFORE_PRELOAD = 3
#: Launches that are further apart than this do not add up.
FORGET_SECONDS = 60.0
#: A file that prints more than this is not preloaded.
MAX_OUTPUT_BYTES = 1 << 20

Ask = Callable[[Query], Awaitable[Reply]]
#: A file's path and dialect, and the libraries that are imported before it.
_Key = tuple[str, Dialect, tuple[str, ...]]


@dataclass
class _Execution:
    """What a file has asked and printed as it was preloaded. Each task must get the same answers and the same log."""

    #: The day on which it began, in UTC. None if the file does not depend on that.
    day: date | None
    replies: list[tuple[Query, Reply]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    output: bytearray = field(default_factory=bytearray)

    def add_output(self, data: bytes) -> None:
        if len(self.output) <= MAX_OUTPUT_BYTES:
            self.output += data

    async def still_holds(self, ask: Ask) -> bool:
        """Return whether the Variables, connections and date are the same. The fork server checks the files."""
        for request, reply in self.replies:
            if await ask(request) != reply:
                return False
        return self.day in (None, _today())


@dataclass
class _File:
    """The recent launches of one DAG file, and its fork server if it has one."""

    #: How many launches it takes until it is preloaded again, and how many there have been since the last time.
    threshold: int
    launches: int = 0
    launched_at: float = 0
    is_preloading: bool = False
    preloaded: tuple[ForkServerClient, _Execution] | None = None


class FileServers:
    """Preloads the DAG files that have many launches, and starts their runners."""

    def __init__(self, pool: ForkServerPool, import_timeout: float) -> None:
        self._pool, self._import_timeout = pool, import_timeout
        #: With the file that was launched longest ago first.
        self._files: dict[_Key, _File] = {}

    async def start_runner(
        self,
        job: LaunchJob,
        libraries: Sequence[str],
        ask: Ask,
        output: ProcessOutput,
        on_preload: Callable[[RunnerProcess], None],
    ) -> RunnerProcess | None:
        """Start a runner that has already executed the job's file, or return None if there is no such fork server.

        `on_preload` gets any process that this launch has to wait for.
        """
        file = self._count_launch((job.code.path, job.run.dialect, tuple(libraries)))
        preloaded = file.preloaded
        if preloaded and not (preloaded[0].is_usable and await preloaded[1].still_holds(ask)):
            self._retire(file, preloaded[0])
            return None
        if not preloaded and file.launches >= file.threshold and not file.is_preloading:
            # Wait twice as long for the next time, in case this fails or is outdated before it has paid for itself.
            file.launches, file.threshold, file.is_preloading = 0, 2 * file.threshold, True
            try:
                preloaded = file.preloaded = await self._preload(job, libraries, ask, on_preload)
            finally:
                file.is_preloading = False
        if not preloaded:
            return None
        server, execution = preloaded
        try:
            process = await RunnerProcess.start_from(server, self._pool, job.id, output.feed)
        except ForkServerGoneError:
            self._retire(file, server)
            return None
        if file.launches > LAUNCHES_BEFORE_PRELOAD:
            file.threshold = LAUNCHES_BEFORE_PRELOAD
        output.masker.add(execution.secrets)
        if execution.output:
            output.feed(bytes(execution.output))
        return process

    def _count_launch(self, key: _Key) -> _File:
        now = time.monotonic()
        while self._files and now - next(iter(self._files.values())).launched_at > FORGET_SECONDS:
            del self._files[next(iter(self._files))]  # The pool closes its fork server, which is idle.
        file = self._files[key] = self._files.pop(key, _File(LAUNCHES_BEFORE_PRELOAD))
        file.launched_at = now
        file.launches += 1
        return file

    def _retire(self, file: _File, server: ForkServerClient) -> None:
        server.is_outdated = True
        if file.preloaded and file.preloaded[0] is server:
            file.preloaded, file.launches = None, 0
        self._pool.close_idle()

    async def _preload(
        self, job: LaunchJob, libraries: Sequence[str], ask: Ask, on_preload: Callable[[RunnerProcess], None]
    ) -> tuple[ForkServerClient, _Execution] | None:
        execution = _Execution(_today())
        process = await RunnerProcess.start(self._pool, libraries, None, execution.add_output)
        with contextlib.closing(process):
            on_preload(process)
            process.set_timeout(self._import_timeout, lambda: process.terminate(1))
            await process.send(PreloadFile(job.code.path, job.run.dialect))
            result = await _answer_requests(process, ask, execution)
            process.drain_output()
            if not isinstance(result, FilePreloaded) or process.was_told_to_stop:
                return None
            if len(execution.output) > MAX_OUTPUT_BYTES:
                return None
            if not result.reads_date:
                execution.day = None
            with contextlib.suppress(ForkServerGoneError):
                return self._pool.add_file_server(*process.detach()), execution
        return None


async def _answer_requests(process: RunnerProcess, ask: Ask, execution: _Execution) -> object:
    """Answer and record a preloading process's requests, and return its first other message."""
    while isinstance(message := await process.receive(), GetVariable | GetConnection | MaskSecrets):
        if isinstance(message, MaskSecrets):
            execution.secrets += message.secrets
            await process.send(Reply())
            continue
        reply = await ask(message)
        if (message, reply) not in execution.replies:
            execution.replies.append((message, reply))
        await process.send(reply)
    return message


def _today() -> date:
    return datetime.now(UTC).date()
