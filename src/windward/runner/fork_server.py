"""The fork server: it imports the SDK and libraries once, forks a runner for each job, and reports each exit."""

import contextlib
import gc
import os
import random
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from windward.protocol import wire
from windward.protocol.fork_server import (
    PING,
    RENEWED,
    SPAWN,
    WATCHDOG_VARIABLE,
    Exited,
    FromForkServer,
    ImportInputs,
    NotSpawned,
    Pong,
    ProcessTags,
    Ready,
    Spawned,
)
from windward.runner import main, preload, process_state
from windward.sdk import runtime

#: When the server is gone, its tasks get this long to clean up.
ORPHAN_GRACE_SECONDS = 2.0


class ForkServer:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._children: dict[int, ProcessTags] = {}
        self._generators: list[random.Random] = []
        self._told_to_stop = False
        self._exits, self._exit_signal = socket.socketpair()
        self._patience, self._renewed_at = float(os.environ.get(WATCHDOG_VARIABLE, 0)), time.monotonic()

    def serve(self, libraries: Sequence[str]) -> None:
        self._control.set_inheritable(False)
        preload.import_sdk()
        inputs = ImportInputs({}, {})
        if libraries:
            observer = preload.preload(libraries)
            if unfit := preload.cannot_preload_report(observer):
                return self._say(unfit)
            inputs, self._generators = observer.inputs, list(observer.generators.values())
            process_state.reseed(self._generators)
        self._exit_signal.setblocking(False)
        signal.set_wakeup_fd(self._exit_signal.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_term)
        _kept = preload.fill_gaps()
        gc.freeze()  # Or each child's first collection would copy every page that it shares with us.
        try:
            with contextlib.suppress(ConnectionError):
                self._say(Ready(inputs))
                while self._wait():
                    pass
        finally:
            self._end_children()

    def _on_term(self, *_: object) -> None:
        self._told_to_stop = True

    def _wait(self) -> bool:
        left = self._renewed_at + self._patience - time.monotonic() if self._patience and self._children else None
        if left is not None and left <= 0:
            return False
        readable = select.select([self._control, self._exits], [], [], left)[0]
        if self._told_to_stop:
            return False
        if self._exits in readable:
            self._exits.recv(4096)
            for exited in self._reap():
                self._say(exited)
        if self._control in readable:
            request, descriptors, _, _ = socket.recv_fds(self._control, len(SPAWN), 2)
            if not request:
                return False
            if request == PING:
                self._say(Pong())
            elif request == RENEWED or not self._children:
                self._renewed_at = time.monotonic()
            if request == SPAWN:
                length = self._control.recv(1)[0]
                job = self._control.recv(length).decode() if length else ""
                self._say(self._spawn(job, descriptors))
                # For the next child. Done there, this would add over half a millisecond to each task.
                process_state.reseed(self._generators)
        return True

    def _spawn(self, job: str, descriptors: list[int]) -> Spawned | NotSpawned:
        output = os.fstat(descriptors[1]).st_ino
        try:
            if not (pid := os.fork()):
                self._become_child(*descriptors)
        except OSError as error:
            return NotSpawned(str(error))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._children[pid] = ProcessTags(pid, job, output)
        return Spawned(pid)

    def _become_child(self, channel: int, output: int) -> NoReturn:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for ours in (self._control, self._exits, self._exit_signal):
                ours.close()
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            if runtime.settings().core.execute_tasks_new_python_interpreter:
                os.set_inheritable(channel, True)
                os.execv(sys.executable, [sys.executable, "-P", "-m", "windward.runner", "child", str(channel)])
            main.run_job_and_exit(channel)
        finally:
            os._exit(1)

    def _reap(self) -> list[Exited]:
        ended = []
        while self._children and (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] in self._children:
                del self._children[found[0]]
                ended.append(Exited(found[0], os.waitstatus_to_exitcode(found[1])))
        return ended

    def _end_children(self) -> None:
        """Nobody is left to take their results, and a restart must not find them running."""
        if self._children:
            from windward.worker.supervisor import process_tree  # Not before, or every task would carry psutil.

            process_tree.terminate_trees(self._children.values(), ORPHAN_GRACE_SECONDS)
            self._reap()

    def _say(self, message: FromForkServer) -> None:
        self._control.sendall(wire.pack_frame(message))
