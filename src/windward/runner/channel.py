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
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, TriggerDagRun
from windward.protocol.jobs import EvaluateTimetable, Job, ParseFile, RunCallback, RunTask, SetTimeout, Stop, TriggerJob
from windward.protocol.reports import Finished, Rendered, SensorSleeping, Started
from windward.protocol.task_api import GetConnection, GetVariable, MaskSecrets, Reply, Request, SetVariable
from windward.runner import interrupts, spawned_processes
from windward.sdk import runtime


class Reporter(Protocol):
    """How an attempt reports: to a supervisor, or straight to the scheduler of a test."""

    def tell(self, news: Started | Rendered | SetTimeout | SensorSleeping) -> None: ...

    def settle(self, result: Finished) -> TaskState | None:
        """Have the result stored, and learn the state that it led to. None if it is no longer wanted."""


T = TypeVar("T")

_JOBS: msgspec.msgpack.Decoder[Job] = msgspec.msgpack.Decoder(Job)
_REPLIES = msgspec.msgpack.Decoder(Reply)
_ORDERS: msgspec.msgpack.Decoder[Reply | TriggerJob | Stop] = msgspec.msgpack.Decoder(Reply | TriggerJob | Stop)


class Channel:
    def __init__(self, stream: socket.socket, job: Job | None = None, lock_file: IO[bytes] | None = None) -> None:
        """`job` and `lock_file` are for a process that joins its task's channel."""
        self.job = job or wire.receive_frame(stream, _JOBS)
        self.read_secrets = False
        self._stream = stream
        self._masked: set[tuple[str, bool]] = set()
        self._among_threads = threading.Lock()
        self._among_processes: IO[bytes] | None = lock_file
        self._relayed: queue.SimpleQueue[Reply] | None = None
        os.register_at_fork(before=self._share, after_in_child=self._forget_threads)
        spawned_processes.preparers.append(self._for_spawned_process)

    def ask(self, question: Request[T]) -> T:
        answer: T = self._reply_to(question).unwrap(question.reply_type)
        return answer

    def tell(self, news: object) -> None:
        message = wire.pack_frame(news)
        flush_output()
        with self._turn():
            self._stream.sendall(message)

    def settle(self, result: Finished) -> TaskState | None:
        flush_output()
        state: TaskState | None = self._exchange(result).unwrap(TaskState | None)
        return state

    def follow_orders(self, obey: Callable[[TriggerJob | Stop], None]) -> NoReturn:
        """From now on this thread does all the reading, and passes replies to the threads that ask."""
        self._relayed = queue.SimpleQueue()
        while True:
            message = wire.receive_frame(self._stream, _ORDERS)
            self._relayed.put(message) if isinstance(message, Reply) else obey(message)

    def dialect_of(self, path: str) -> Dialect:
        return self.job.run.dialect if isinstance(self.job, RunTask | RunCallback) else Dialect.TWO

    def test(self, dag: object, **options: Any) -> NoReturn:
        raise WindwardError('dag.test() was called as the file was loaded. Put it under `if __name__ == "__main__":`.')

    def _reply_to(self, question: object) -> Reply:
        match question:
            case MaskSecrets(secrets, everywhere):
                wanted = {(secret, everywhere) for secret in secrets}
                if wanted <= self._masked:
                    return Reply()
                self._masked |= wanted
            case GetVariable() | GetConnection():
                self.read_secrets = True
            case SetVariable():
                launch = self.job.id if isinstance(self.job, RunTask | RunCallback) else None
                question = msgspec.structs.replace(
                    question, launch=launch, while_loading=isinstance(self.job, ParseFile | EvaluateTimetable)
                )
            case TriggerDagRun() | ClearTaskInstances() | MarkTaskInstances() | MarkRuns() if isinstance(
                self.job, RunTask | RunCallback
            ):
                question = msgspec.structs.replace(question, launch=self.job.id)
            case TriggerDagRun() | ClearTaskInstances() | MarkTaskInstances() | MarkRuns():
                return Reply(error="Runs can be changed from a task or a callback, but not while a file loads.")
        return self._exchange(question)

    def _exchange(self, message: object) -> Reply:
        data = wire.pack_frame(message)
        with self._turn():
            self._stream.sendall(data)
            return self._relayed.get() if self._relayed else wire.receive_frame(self._stream, _REPLIES)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A task's threads and forks all use this one socket."""
        with interrupts.held(), self._among_threads:
            if shared := self._among_processes:
                fcntl.lockf(shared, fcntl.LOCK_EX)
            try:
                yield
            finally:
                if shared:
                    fcntl.lockf(shared, fcntl.LOCK_UN)

    def _share(self) -> IO[bytes]:
        with self._among_threads:
            self._among_processes = self._among_processes or tempfile.TemporaryFile()  # noqa: SIM115
            return self._among_processes

    def _for_spawned_process(self) -> Callable[[], None]:
        stream, lock_file = DupFd(self._stream.fileno()), DupFd(self._share().fileno())
        return functools.partial(_join_channel, stream, lock_file, wire.encode(self.job))

    def _forget_threads(self) -> None:
        self._among_threads = threading.Lock()


def _join_channel(stream: Any, lock_file: Any, job: bytes) -> None:
    descriptor = stream.detach()
    os.set_inheritable(descriptor, False)
    lock = open(lock_file.detach(), "wb")  # noqa: SIM115  # It is needed until the process ends.
    runtime.use(Channel(socket.socket(fileno=descriptor), _JOBS.decode(job), lock))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
