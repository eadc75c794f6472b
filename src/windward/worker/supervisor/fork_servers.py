"""Warm parents: interpreters that have imported what a DAG file needs, and fork a process per job."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from windward.model.errors import WindwardError
from windward.protocol import wire
from windward.protocol.fork_server import (
    PING,
    RENEWED,
    SPAWN,
    CannotPreload,
    Exited,
    FileStamp,
    FromForkServer,
    ImportInputs,
    NotSpawned,
    Pong,
    Ready,
    Spawned,
    file_stamp,
)

log = logging.getLogger(__name__)

IDLE_SECONDS = 300
MAX_FORK_SERVERS = 8
#: Libraries are imported again after this long, since the files that their C extensions read are not observed.
MAX_AGE_SECONDS = 600
#: A library can have thousands of source files, so tasks that follow each other closely share one look at them.
PACKAGE_CHECK_SECONDS = 0.1
#: How often a set of libraries may be replaced by the modules below them before none is preloaded.
MAX_REPLACEMENTS = 3

_DECODER: msgspec.msgpack.Decoder[FromForkServer] = msgspec.msgpack.Decoder(FromForkServer)


class Child(NamedTuple):
    pid: int
    #: Its exit status to come: None if the parent dies first, or is what ends it.
    exited: asyncio.Future[int | None]
    parent: "ForkServerClient"


class ForkServerGoneError(WindwardError):
    pass


class OutdatedError(ForkServerGoneError):
    pass


class Validity:
    """Tells whether importing some libraries again would still give what it gave."""

    def __init__(self, *, expires: bool) -> None:
        self.inputs = ImportInputs({}, {})
        self._installed = _installed_state()
        self._expires_at = time.monotonic() + MAX_AGE_SECONDS if expires else math.inf
        self._next_package_check = 0.0

    def holds(self) -> bool:
        now = time.monotonic()
        if now > self._expires_at or self._installed != _installed_state() or _any_changed(self.inputs.data_files):
            return False
        if now >= self._next_package_check:
            if _any_changed(self.inputs.package_files):
                return False
            self._next_package_check = now + PACKAGE_CHECK_SECONDS
        return True


class ForkServerClient:
    def __init__(self, libraries: Sequence[str], environment: Mapping[str, str]):
        self.used_at = time.monotonic()
        self.gone = self.was_ready = False
        self.validity = Validity(expires=bool(libraries))
        self.unfit: CannotPreload | None = None
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._in_flight = asyncio.Semaphore(16)  # Requests never fill the socket, so sending one never blocks.
        self._users = 0
        self._asked: deque[asyncio.Future[Child]] = deque()
        self._called: deque[asyncio.Event] = deque()
        self._children: dict[int, asyncio.Future[int | None]] = {}
        self._buffer = bytearray()
        self._control, theirs = socket.socketpair()
        with theirs:
            # In a session of its own it outlives a kill of our process group, and then ends its children.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "windward.runner", "parent", str(theirs.fileno()), *libraries],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._control.setblocking(False)
        self._loop.add_reader(self._control, self._read)

    @property
    def idle(self) -> bool:
        return not self._children and not self._users

    async def spawn(self, job: str, channel: int, output: int, patience: float) -> Child:
        self.used_at = time.monotonic()
        self._users += 1
        try:
            if not self._ready.is_set():
                async with asyncio.timeout(patience):
                    await self._ready.wait()
                if not self.gone and not self.validity.holds():
                    raise OutdatedError("a file that its libraries read changed while it started")
            async with self._in_flight:
                if self.gone:
                    raise ForkServerGoneError(f"the runner ended with status {self._process.returncode}")
                socket.send_fds(self._control, [SPAWN + bytes([len(job)]) + job.encode()], [channel, output])
                self._asked.append(self._loop.create_future())
                return await self._asked[-1]
        finally:
            self._users -= 1

    async def roll_call(self) -> None:
        """Returns when it has shown that it carries on, or else when it is gone."""
        async with self._in_flight:
            if not self.gone:
                self._called.append(answered := asyncio.Event())
                with contextlib.suppress(ConnectionError):  # Reading will show that too.
                    self._control.send(PING)
                await answered.wait()

    def renewed(self) -> None:
        with contextlib.suppress(OSError):  # It is gone, or has more of these waiting than it needs.
            if self._children:
                self._control.send(RENEWED)

    def close(self) -> None:
        if self.gone:
            return
        self.gone = True
        self._loop.remove_reader(self._control)
        self._control.close()
        self._process.kill()
        self._process.wait()
        for event in (self._ready, *self._called):
            event.set()
        for answer in self._asked:
            if not answer.done():
                answer.set_exception(ForkServerGoneError("the runner ended while it was starting a process"))
        for exited in self._children.values():
            exited.set_result(None)
        self._children.clear()

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._control.recv(1 << 16)
        self._buffer += data
        for message in wire.unpack_frames(self._buffer, _DECODER):
            self._handle(message)
        if not data:
            self.close()

    def _handle(self, message: FromForkServer) -> None:
        match message:
            case Ready(inputs):
                self.was_ready, self.validity.inputs = True, inputs
                self._ready.set()
            case Pong():
                self._called.popleft().set()
            case CannotPreload():
                self.unfit, self.validity.inputs = message, message.inputs
            case Exited(pid, status):
                self._children.pop(pid).set_result(status)
            case Spawned(pid):
                self._children[pid] = self._loop.create_future()
                # If nobody waits any more, the child finds its socket closed and exits.
                if not (answer := self._asked.popleft()).done():
                    answer.set_result(Child(pid, self._children[pid], self))
            case NotSpawned(why):
                if not (answer := self._asked.popleft()).done():
                    answer.set_exception(OSError(why))


class ForkServerPool:
    """One parent for each set of libraries in use, and a plain one that is always there."""

    def __init__(self, environment: Mapping[str, str], import_timeout: float) -> None:
        self._environment = environment
        self._import_timeout = import_timeout
        self._current: dict[tuple[str, ...], ForkServerClient] = {}
        self._retired: list[ForkServerClient] = []
        #: For libraries that cannot all be preloaded, the modules that can.
        self._replacements: dict[tuple[str, ...], tuple[tuple[str, ...], Validity]] = {}
        self._logged: set[str] = set()

    def warm_up(self) -> None:
        self._parent_for(())

    async def spawn(self, libraries: Sequence[str], job: str, channel: int, output: int) -> Child:
        """After a ParentGoneError, the next call gets another parent, with fewer libraries if they were the cause."""
        wanted = self._preloadable(tuple(libraries))
        parent = self._parent_for(wanted)
        try:
            return await parent.spawn(job, channel, output, max(self._import_timeout, 0 if wanted else 60))
        except OutdatedError:
            raise
        except (ForkServerGoneError, TimeoutError, ConnectionError) as error:
            parent.close()
            if wanted and not parent.was_ready:
                self._replace(wanted, parent)
            raise ForkServerGoneError(str(error) or "the runner did not get ready in time") from None

    def renewed(self) -> None:
        for parent in (*self._current.values(), *self._retired):
            parent.renewed()

    def tidy(self) -> None:
        """Give back the memory of parents that are no longer needed."""
        by_age = sorted((key for key in self._current if key), key=lambda key: self._current[key].used_at, reverse=True)
        for rank, key in enumerate(by_age):
            parent = self._current[key]
            if parent.idle and (rank >= MAX_FORK_SERVERS or time.monotonic() - parent.used_at > IDLE_SECONDS):
                self._retired.append(self._current.pop(key))
        for parent in self._retired:
            if parent.idle:
                parent.close()
        self._retired = [parent for parent in self._retired if not parent.gone]

    def close(self) -> None:
        for parent in (*self._current.values(), *self._retired):
            parent.close()

    def _parent_for(self, libraries: tuple[str, ...]) -> ForkServerClient:
        parent = self._current.get(libraries)
        if parent is None or parent.gone or not parent.validity.holds():
            if parent:
                self._retired.append(self._current.pop(libraries))
            self.tidy()
            parent = self._current[libraries] = ForkServerClient(libraries, self._environment)
        return parent

    def _preloadable(self, libraries: tuple[str, ...]) -> tuple[str, ...]:
        for _ in range(MAX_REPLACEMENTS + 1):
            if libraries not in self._replacements:
                return libraries
            instead, validity = self._replacements[libraries]
            if not validity.holds():
                del self._replacements[libraries]
                return libraries
            libraries = instead
        return ()

    def _replace(self, libraries: tuple[str, ...], parent: ForkServerClient) -> None:
        if parent.unfit is None:  # It died or hung without naming a module, so trust none.
            self._replacements[libraries] = (), parent.validity
            return
        self._replacements[libraries] = parent.unfit.instead, parent.validity
        for module, why in parent.unfit.volatile.items():
            if module not in self._logged:
                self._logged.add(module)
                log.info("Each task imports %s for itself, because it %s when it is imported.", module, why)


def _any_changed(files: Mapping[str, FileStamp]) -> bool:
    return any(file_stamp(path, content=bool(stamp.changed_at)) != stamp for path, stamp in files.items())


def _installed_state() -> list[int]:
    """Installing or removing a package changes the time of the folder that holds it."""
    folders = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return [os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)]
