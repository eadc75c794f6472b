"""The two jobs that execute a DAG file under observation: preloading it for its tasks, and a parse that is kept.

Each ends its process before the first act that makes the file volatile, so that it does not repeat a side effect.
"""

import os
import socket
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from windward.model.dialects import Dialect
from windward.protocol import wire
from windward.protocol.fork_server import FilePreloaded, PreloadFile, VolatileFile
from windward.protocol.jobs import ParseFile, ParseResult
from windward.protocol.task_api import GetConnection, GetVariable, MaskSecrets, Reply, Request, secret_name
from windward.runner import dag_files, preload
from windward.runner.channel import flush_output
from windward.runner.dag_file_observer import DagFileObserver
from windward.runner.parse import parse_file
from windward.sdk import parse_context, runtime

T = TypeVar("T")

_PRELOAD_FILE, _REPLY = wire.decoder(PreloadFile), wire.decoder(Reply)


def preload_file(stream: socket.socket) -> None:
    """Execute the file that the supervisor names, in a process that is to become the fork server for its tasks."""
    job = wire.receive_frame(stream, _PRELOAD_FILE)
    # With a target, the SDK skips the checks that the parse has made. A file that reads it is volatile.
    context = parse_context.ParseContext(job.path, job.dialect, target=("", ""))
    observation = _Observation(stream, job.path, job.dialect)

    def execute() -> None:
        dag_files.preloaded = dag_files.run_file(context)
        observation.observer.import_for_task(job.task_libraries)

    with parse_context.parsing(context):
        observation.run(execute)
    preload.generators[:] = observation.observer.generators.values()
    flush_output()
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    stream.sendall(wire.pack_frame(FilePreloaded()))


def parse_observed(job: ParseFile, stream: socket.socket) -> ParseResult:
    """Parse a file, and add to the result all that it depends on."""
    observation = _Observation(stream, job.path, job.likely_dialect)
    result = observation.run(lambda: parse_file(job))
    return replace(result, inputs=preload.inputs, secrets_read=sorted(observation.secrets_read))


class _Observation:
    """Observes a DAG file, and is the SDK's runtime meanwhile. It sends only requests that are safe to repeat."""

    def __init__(self, stream: socket.socket, path: str, dialect: Dialect) -> None:
        self.observer = DagFileObserver(path, preload.inputs, preload.generators, self._report_and_exit)
        self.secrets_read: set[str] = set()
        self._stream, self._dialect = stream, dialect

    def run(self, execute: Callable[[], T]) -> T:
        """Call the function that executes the file, and add the files that it reads to `preload.inputs`."""
        dag_files.cache_bytecode = False
        try:
            with runtime.using(self):
                return self.observer.observe(execute)
        except BaseException as error:
            self._report_and_exit(VolatileFile(f"raises {type(error).__name__}"))
        finally:
            dag_files.cache_bytecode = True

    def ask(self, request: Request[T]) -> T:
        message: object = request
        if isinstance(message, GetVariable | GetConnection):
            self.secrets_read.add(secret_name(message))
        elif not isinstance(message, MaskSecrets) or message.everywhere:
            self._report_and_exit(VolatileFile(f"sends the request {type(message).__name__} to the server"))
        self._stream.sendall(wire.pack_frame(request))
        answer: T = wire.receive_frame(self._stream, _REPLY).unwrap(request.reply_type)
        return answer

    def dialect_of(self, path: str) -> Dialect:
        return self._dialect

    def test(self, dag: object, **options: Any) -> NoReturn:
        self._report_and_exit(VolatileFile("calls dag.test()"))

    def _report_and_exit(self, report: VolatileFile) -> NoReturn:
        try:
            self._stream.sendall(wire.pack_frame(report))
        finally:
            os._exit(0)
