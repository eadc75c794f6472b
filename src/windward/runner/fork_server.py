"""The fork server: it imports the SDK and libraries once, forks a runner for each job, and reports each exit.

A process that it has forked can also execute a DAG file, and then become the fork server for that file's tasks.
"""

import atexit
import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from windward.code_copy import python_command
from windward.protocol import fork_server, wire
from windward.runner import main, observed_jobs, preload, process_state
from windward.runner.hot_pages import HotPages
from windward.runner.input_monitor import InputMonitor
from windward.sdk import runtime

#: When the supervisor is gone, the runners get this long to clean up.
ORPHAN_GRACE_SECONDS = 2.0
#: The spare runner is forked after this long without a request, so that it does not delay the job just started.
SPARE_DELAY_SECONDS = 0.001
#: A spare runner takes about 2 MB, so an idle fork server ends it after this long.
SPARE_IDLE_SECONDS = 10.0
#: While requests are no further apart than this, a spare runner copies its pages early, which takes about 6 MB more.
BUSY_SECONDS = 0.5
#: One in this many runners of a busy fork server records the pages that it writes to, for the next ones to copy.
_RECORD_EVERY = 100
_INPUTS = wire.decoder(fork_server.ImportInputs)

#: What a new process is to do, `SPAWN` or `PRELOAD`, and the descriptors of its socket and its output pipe.
_Request = tuple[bytes, list[int]]


class ForkServer:
    """Serves one supervisor over the `control` socket."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._runners: dict[int, fork_server.ProcessTags] = {}
        #: The processes that preload a file, or are its fork server. They hold no lease, and have their own watchdog.
        self._preloaded_files: dict[int, fork_server.ProcessTags] = {}
        #: The process id and socket of a runner that was forked ahead of its job.
        self._spare: tuple[int, socket.socket] | None = None
        self._needs_spare = self._told_to_stop = False
        self._hot_pages: HotPages | None = None
        #: When the last runner was started, and how many in a row have each come soon after another.
        self._spawned_at, self._quick_spawns = 0.0, 0
        self._signals, self._signal_writer = socket.socketpair()
        self._watchdog_seconds = float(os.environ.get(fork_server.WATCHDOG_VARIABLE, 0))
        self._renewed_at = time.monotonic()

    def serve(self, libraries: Sequence[str]) -> None:
        """Preload the libraries, and then fork runners until the supervisor is gone."""
        self._serve_after(lambda: self._preload(libraries))

    def _serve_after(self, prepare: Callable[[], bool]) -> None:
        self._control.set_inheritable(False)
        try:
            with contextlib.suppress(ConnectionError, EOFError):
                if prepare():
                    self._serve_requests()
        finally:
            self._kill_runners()

    def _preload(self, libraries: Sequence[str]) -> bool:
        """Import the SDK and the libraries. Return whether the result can be shared between tasks."""
        inputs = preload.inputs = wire.receive_frame(self._control, _INPUTS)
        preload.import_sdk()
        if libraries:
            observer = preload.preload(libraries, inputs)
            if report := preload.cannot_preload_report(observer):
                self._send(report)
                return False
            # The imports have pushed the SDK's entries out of Python's caches, which each runner would fill again.
            preload.warm_up()
            preload.generators[:] = observer.generators.values()
        self._inputs = InputMonitor(inputs)
        return True

    def _preload_file(self) -> bool:
        """Execute a DAG file on top of the preloaded libraries. The process exits if the result cannot be shared."""
        observed_jobs.preload_file(self._control)
        wire.receive_frame(self._control, _INPUTS)  # The supervisor now treats this process as a fork server.
        self._inputs = InputMonitor(preload.inputs)
        return True

    def _serve_requests(self) -> None:
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        _filler = preload.fill_heap_gaps()  # It must stay referenced.
        self._hot_pages = HotPages() if sys.platform == "linux" else None
        gc.freeze()  # Otherwise each runner's first garbage collection would copy every shared memory page.
        self._send(fork_server.Ready())
        while self._handle_next_event():
            pass

    def _on_sigterm(self, *_: object) -> None:
        self._told_to_stop = True

    def _handle_next_event(self) -> bool:
        """Wait for a request or a signal, and handle it. Return False if the fork server must stop."""
        timeout = None
        if self._watchdog_seconds and self._runners:
            timeout = self._renewed_at + self._watchdog_seconds - time.monotonic()
            if timeout <= 0:
                return False
        if self._needs_spare:
            timeout = SPARE_DELAY_SECONDS
        elif self._spare and not self._runners:
            timeout = SPARE_IDLE_SECONDS
        readable, _, _ = select.select([self._control, self._signals], [], [], timeout)
        if self._told_to_stop:
            return False
        if self._needs_spare and not readable:
            self._fork_spare()
        elif self._spare and not self._runners and not readable:
            self._spare[1].close()
            self._spare = None
        if self._signals in readable:
            self._signals.recv(4096)
            for exited in self._reap():
                self._send(exited)
        return self._control not in readable or self._handle_request()

    def _handle_request(self) -> bool:
        """Answer one request. Return False if the supervisor has closed the socket."""
        request, descriptors, _, _ = socket.recv_fds(self._control, len(fork_server.SPAWN), 2)
        if request == fork_server.PING:
            self._send(fork_server.Pong())
        elif request == fork_server.RENEWED or not self._runners:  # The first runner starts the watchdog's time.
            self._renewed_at = time.monotonic()
        if request in (fork_server.SPAWN, fork_server.PRELOAD):
            length = self._control.recv(1)[0]
            job = self._control.recv(length).decode() if length else ""
            self._send(self._spawn(request, job, descriptors))
        return bool(request)

    def _spawn(
        self, kind: bytes, job: str, descriptors: list[int]
    ) -> fork_server.Spawned | fork_server.NotSpawned | fork_server.Outdated:
        """Start a runner with the job's socket and output pipe."""
        try:
            if self._inputs.has_changed():
                return fork_server.Outdated()
            pid = self._wake_spare(kind, descriptors) or self._fork(lambda: (kind, descriptors))
            children = self._runners if kind == fork_server.SPAWN else self._preloaded_files
            children[pid] = fork_server.ProcessTags(pid, job, os.fstat(descriptors[1]).st_ino)
        except OSError as error:
            return fork_server.NotSpawned(str(error))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._needs_spare = True
        self._quick_spawns = self._quick_spawns + 1 if time.monotonic() - self._spawned_at < BUSY_SECONDS else 0
        self._spawned_at = time.monotonic()
        return fork_server.Spawned(pid)

    def _fork_spare(self) -> None:
        """Fork the next runner ahead of its job. A fork takes up to a fifth of a short task's time."""

        def receive_request() -> _Request:
            ours.close()
            with theirs:
                if self._hot_pages and self._quick_spawns and not records_pages:
                    self._hot_pages.copy_until_readable(theirs)
                kind, descriptors, _, _ = socket.recv_fds(theirs, len(fork_server.SPAWN), 2)
            if self._hot_pages and records_pages and kind == fork_server.SPAWN:
                atexit.register(self._hot_pages.record)
            return kind, descriptors

        records_pages = self._quick_spawns % _RECORD_EVERY == 1
        self._needs_spare = False
        with contextlib.suppress(OSError):  # The next request forks again, and reports the error.
            ours, theirs = socket.socketpair()
            with theirs:
                self._spare = self._fork(receive_request), ours

    def _wake_spare(self, kind: bytes, descriptors: list[int]) -> int | None:
        """Give the descriptors to the spare runner and return its process id. None if there is none alive."""
        if not self._spare:
            return None
        (pid, connection), self._spare = self._spare, None
        with connection, contextlib.suppress(OSError):
            socket.send_fds(connection, [kind], descriptors)
            return pid
        return None

    def _fork(self, get_request: Callable[[], _Request]) -> int:
        pid = os.fork()
        if pid == 0:
            self._become_runner(get_request)
        return pid

    def _become_runner(self, get_request: Callable[[], _Request]) -> NoReturn:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for resource in (self._control, self._signals, self._signal_writer, self._inputs):
                resource.close()
            process_state.reseed(preload.generators)
            kind, (channel, output) = get_request()  # A spare runner exits here if the fork server ends first.
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            if kind == fork_server.PRELOAD:
                for_file = ForkServer(socket.socket(fileno=channel))
                for_file._serve_after(for_file._preload_file)
                os._exit(0)
            if runtime.settings().core.execute_tasks_new_python_interpreter:
                os.set_inheritable(channel, True)
                os.execv(sys.executable, python_command("windward.runner", "child", str(channel)))
            main.run_job_and_exit(channel)
        finally:
            os._exit(1)

    def _reap(self) -> list[fork_server.Exited]:
        exits = []
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if self._runners.pop(pid, None) or self._preloaded_files.pop(pid, None):
                    exits.append(fork_server.Exited(pid, os.waitstatus_to_exitcode(status)))
        return exits

    def _kill_runners(self) -> None:
        """Kill the runners. Nothing is left to take their results, and a restart must not find them running."""
        if children := self._runners | self._preloaded_files:
            from windward.worker.supervisor import process_tree  # Late, to keep psutil out of tasks.

            process_tree.terminate_trees(children.values(), ORPHAN_GRACE_SECONDS)
            self._reap()

    def _send(self, message: fork_server.FromForkServer) -> None:
        self._control.sendall(wire.pack_frame(message))
