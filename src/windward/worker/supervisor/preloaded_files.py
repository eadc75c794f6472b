"""Start tasks from a fork server that has already executed their DAG file, for as long as its result still holds."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import date

from windward.model.errors import WindwardError
from windward.protocol.fork_server import FilePreloaded, PreloadFile, current_dates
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


@dataclass
class _Execution:
    """What a file has asked and printed as it was preloaded. Each task must get the same answers and the same log."""

    dates: tuple[date, date]
    replies: list[tuple[Query, Reply]] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    output: bytearray = field(default_factory=bytearray)

    def add_output(self, data: bytes) -> None:
        if len(self.output) <= MAX_OUTPUT_BYTES:
            self.output += data

    async def is_current(self, ask: Ask) -> bool:
        """Return whether the Variables, connections and date are the same. The fork server checks the files."""
        for request, reply in self.replies:
            if await ask(request) != reply:
                return False
        return self.dates == current_dates()


@dataclass
class _File:
    """The recent launches of one DAG file, and its fork server if it has one."""

    #: The libraries that come before it, and the job that preloads it.
    libraries: tuple[str, ...]
    job: PreloadFile
    #: Sends a request for the latest launch, since a remote worker can ask only for a launch that is running.
    ask: Ask
    #: How many launches it takes until it is preloaded again, and how many there have been since the last time.
    threshold: int
    launches: int = 0
    launched_at: float = 0
    is_preloading: bool = False
    preloaded: tuple[ForkServerClient, _Execution] | None = None


class PreloadedFiles:
    """Preloads the DAG files that have many launches, and starts their runners. No launch waits for a preload."""

    def __init__(self, pool: ForkServerPool, import_timeout: float) -> None:
        self._pool, self._import_timeout = pool, import_timeout
        #: By libraries and job, with the file that was launched longest ago first.
        self._files: dict[tuple[tuple[str, ...], PreloadFile], _File] = {}

    async def start_runner(self, job: LaunchJob, ask: Ask, output: ProcessOutput) -> RunnerProcess | None:
        """Start a runner that has already executed the job's file, or return None if there is no such fork server."""
        # The file alone is preloaded too, for while the task's libraries are being imported, or in case they cannot be.
        for task_libraries in dict.fromkeys([tuple(job.code.task_libraries), ()]):
            preload = PreloadFile(job.code.path, job.run.dialect, task_libraries)
            file = self._count_launch(tuple(job.code.libraries), preload, ask)
            if process := await self._start_from(file, job.id, ask, output):
                return process
            if not file.preloaded and not file.is_preloading and file.launches >= file.threshold:
                self._start_preload(file)
        return None

    def _count_launch(self, libraries: tuple[str, ...], job: PreloadFile, ask: Ask) -> _File:
        now = time.monotonic()
        while self._files and now - next(iter(self._files.values())).launched_at > FORGET_SECONDS:
            del self._files[next(iter(self._files))]  # The pool closes its fork server, which is idle.
        new = _File(libraries, job, ask, LAUNCHES_BEFORE_PRELOAD)
        file = self._files[libraries, job] = self._files.pop((libraries, job), new)
        file.launched_at, file.ask = now, ask
        file.launches += 1
        return file

    async def _start_from(self, file: _File, launch: str, ask: Ask, output: ProcessOutput) -> RunnerProcess | None:
        """Start a runner from the file's fork server. If that is outdated, retire it."""
        if not file.preloaded:
            return None
        server, execution = file.preloaded
        with contextlib.suppress(ForkServerGoneError):
            if server.is_usable and await execution.is_current(ask):
                process = await RunnerProcess.start_from(server, self._pool, launch, output.feed)
                if file.launches > LAUNCHES_BEFORE_PRELOAD:
                    file.threshold = LAUNCHES_BEFORE_PRELOAD
                output.masker.add(execution.secrets)
                if execution.output:
                    output.feed(bytes(execution.output))
                return process
        server.retire()
        if file.preloaded and file.preloaded[0] is server:
            file.preloaded, file.launches = None, 0
        self._pool.close_idle()
        return None

    def _start_preload(self, file: _File) -> None:
        async def preload() -> None:
            try:
                with contextlib.suppress(OSError, WindwardError):
                    file.preloaded = await self._preload(file)
            finally:
                file.launches, file.is_preloading = 0, False

        # A preload that fails, or is soon outdated, is repeated less and less often.
        file.threshold, file.is_preloading = 2 * file.threshold, True
        task = asyncio.create_task(preload())
        self._pool.preloads.add(task)
        task.add_done_callback(self._pool.preloads.discard)

    async def _preload(self, file: _File) -> tuple[ForkServerClient, _Execution] | None:
        execution = _Execution(current_dates())
        process = await RunnerProcess.start(self._pool, file.libraries, None, execution.add_output)
        with contextlib.closing(process):
            process.set_timeout(self._import_timeout, lambda: process.terminate(1))
            await process.send(file.job)
            result = await _answer_requests(process, file, execution)
            process.drain_output()
            is_complete = isinstance(result, FilePreloaded) and not process.was_told_to_stop
            if not is_complete or len(execution.output) > MAX_OUTPUT_BYTES:
                return None
            return self._pool.add_preloaded_file(*process.detach()), execution


async def _answer_requests(process: RunnerProcess, file: _File, execution: _Execution) -> object:
    """Answer and record a preloading process's requests, and return its first other message. None after an error."""
    while isinstance(message := await process.receive(), GetVariable | GetConnection | MaskSecrets):
        if isinstance(message, MaskSecrets):
            execution.secrets += message.secrets
            await process.send(Reply())
            continue
        reply = await file.ask(message)
        if reply.error is not None:
            return None
        if (message, reply) not in execution.replies:
            execution.replies.append((message, reply))
        await process.send(reply)
    return message
