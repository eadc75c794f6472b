"""A runner's end of the socket to its supervisor, which is its only way to reach the server."""

import contextlib
import fcntl
import functools
import os
import queue
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.reduction import DupFd
from typing import IO, Any, NoReturn, Protocol, TypeVar

import msgspec

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.states import TaskState
from windward.protocol import wire
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, SetNote, TriggerDagRun
from windward.protocol.jobs import EvaluateTimetable, Job, LaunchJob, ParseFile, SetTimeout, Stop, TriggerJob
from windward.protocol.reports import Finished, Rendered, SensorSleeping, Started
from windward.protocol.task_api import GetConnection, GetVariable, MaskSecrets, Reply, Request, SetVariable, secret_name
from windward.runner import interrupts, spawned_processes
from windward.sdk import runtime

T = TypeVar("T")

_JOBS: msgspec.msgpack.Decoder[Job] = msgspec.msgpack.Decoder(Job)
_MESSAGES = wire.decoder(Reply | TriggerJob | Stop)


class Reporter(Protocol):
    """Where an attempt sends its reports: to a supervisor, or straight to the scheduler of a test."""

    def tell(self, report: Started | Rendered | SetTimeout | SensorSleeping) -> None:
        """Send a report whose reply has no value."""

    def commit_result(self, result: Finished) -> TaskState | None:
        """Have the result stored, and return the task's new state. None if the result is no longer wanted."""


class NullReporter:
    """A reporter that encodes reports and drops them, for an attempt that is not a real one."""

    def tell(self, report: object) -> None:
        wire.pack_frame(report)

    def commit_result(self, result: Finished) -> None:
        pass


class Channel:
    """The SDK's runtime in a runner. The runner's threads and subprocesses all share its one socket."""

    def __init__(self, stream: socket.socket, job: Job | None = None, lock_file: IO[bytes] | None = None) -> None:
        """Receive the job from the socket. A task's subprocess passes the task's `job` and `lock_file` instead."""
        self.job = job or wire.receive_frame(stream, _JOBS)
        #: The names of the Variables and connections that the job has asked for.
        self.secrets_read: set[str] = set()
        self.stream = stream
        self._masked: set[tuple[str, bool]] = set()
        self._thread_lock = threading.Lock()
        self._lock_file: IO[bytes] | None = lock_file
        #: In a triggerer, the replies that the receiving thread has read.
        self._replies: queue.SimpleQueue[Reply] | None = None
        #: In a triggerer, the requests to start or stop a trigger that arrived while its DAG file waited for a reply.
        self._early_messages: list[TriggerJob | Stop] = []
        os.register_at_fork(before=self._shared_lock_file, after_in_child=self._reset_thread_lock)
        spawned_processes.preparers.append(self._for_spawned_process)

    def ask(self, request: Request[T]) -> T:
        """Send a request to the server, and return its answer."""
        answer: T = self._reply_to(request).unwrap(request.reply_type)
        return answer

    def tell(self, report: object) -> None:
        flush_output()
        if isinstance(report, Started) or (isinstance(report, SensorSleeping) and report.interval is None):
            self._exchange(report).unwrap(None)  # The user code that follows must not run before this is recorded.
            return
        message = wire.pack_frame(report)
        with self._locked():
            self.stream.sendall(message)

    def commit_result(self, result: Finished) -> TaskState | None:
        flush_output()
        state: TaskState | None = self._exchange(result).unwrap(TaskState | None)
        return state

    def receive_forever(self, handle: Callable[[TriggerJob | Stop], None]) -> NoReturn:
        """Read all messages in this thread. Pass replies to the threads that asked, and the rest to `handle`."""
        with self._locked():  # A thread that the DAG file started may be reading its own reply.
            self._replies = queue.SimpleQueue()
        while self._early_messages:
            handle(self._early_messages.pop(0))
        while True:
            message = wire.receive_frame(self.stream, _MESSAGES)
            if isinstance(message, Reply):
                self._replies.put(message)
            else:
                handle(message)

    def dialect_of(self, path: str) -> Dialect:
        return self.job.run.dialect if isinstance(self.job, LaunchJob) else Dialect.TWO

    def test(self, dag: object, **options: Any) -> NoReturn:
        raise WindwardError('dag.test() was called as the file was loaded. Put it under `if __name__ == "__main__":`.')

    def _reply_to(self, request: object) -> Reply:
        launch = self.job.id if isinstance(self.job, LaunchJob) else None
        match request:
            case MaskSecrets(secrets, everywhere):
                wanted = {(secret, everywhere) for secret in secrets}
                if wanted <= self._masked:
                    return Reply()
                self._masked |= wanted
            case GetVariable() | GetConnection():
                self.secrets_read.add(secret_name(request))
            case SetVariable():
                is_parsing = isinstance(self.job, ParseFile | EvaluateTimetable)
                request = msgspec.structs.replace(request, launch=launch, while_loading=is_parsing)
            case TriggerDagRun() | ClearTaskInstances() | MarkTaskInstances() | MarkRuns() | SetNote():
                if launch is None:
                    return Reply(error="Runs can be changed from a task or a callback, but not while a file loads.")
                request = msgspec.structs.replace(request, launch=launch)
        return self._exchange(request)

    def _exchange(self, message: object) -> Reply:
        data = wire.pack_frame(message)
        with self._locked():
            self.stream.sendall(data)
            return self._replies.get() if self._replies else self._receive_reply()

    def _receive_reply(self) -> Reply:
        while True:
            message = wire.receive_frame(self.stream, _MESSAGES)
            if isinstance(message, Reply):
                return message
            self._early_messages.append(message)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep the task's other threads and processes off the socket."""
        with interrupts.uninterruptible(), self._thread_lock:
            lock_file = self._lock_file
            if lock_file:
                fcntl.lockf(lock_file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                if lock_file:
                    fcntl.lockf(lock_file, fcntl.LOCK_UN)

    def _shared_lock_file(self) -> IO[bytes]:
        """Return the file that processes lock to use the socket. It is made when the task first starts a process."""
        with self._thread_lock:
            self._lock_file = self._lock_file or tempfile.TemporaryFile()  # noqa: SIM115
            return self._lock_file

    def _for_spawned_process(self) -> Callable[[], None]:
        stream, lock_file = DupFd(self.stream.fileno()), DupFd(self._shared_lock_file().fileno())
        return functools.partial(_join_channel, stream, lock_file, wire.encode(self.job))

    def _reset_thread_lock(self) -> None:
        self._thread_lock = threading.Lock()


def _join_channel(stream: Any, lock_file: Any, job: bytes) -> None:
    """Make the task's channel the runtime of a process that the task has spawned."""
    descriptor = stream.detach()
    os.set_inheritable(descriptor, False)
    lock = open(lock_file.detach(), "wb")  # noqa: SIM115  # It is needed until the process ends.
    runtime.use(Channel(socket.socket(fileno=descriptor), _JOBS.decode(job), lock))


def flush_output() -> None:
    """Flush standard output and error, even if user code has closed or replaced them."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
