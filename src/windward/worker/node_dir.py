"""The folders of nodes in the home, by which a later process finds what a node has left.

A node holds the lock on its folder for as long as it runs, so a free lock shows that it has ended.
"""

import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil

from windward.model.ids import digest
from windward.model.nodes import NodeKind
from windward.protocol import wire
from windward.protocol.local_worker import Durable, WorkerInfo
from windward.protocol.worker_api import PROTOCOL, protocol_problem
from windward.worker.supervisor.process_tree import kill_orphans

if TYPE_CHECKING:
    from windward.secrets.cipher import Cipher

_LOCK_FILE = "seat"


@dataclass(frozen=True)
class NodeDir:
    """The folder of a server, a Celery worker or a pod, with its credential. The next such node reuses both."""

    folder: Path
    #: The credential with which the node holds leases. Servers store only its hash, `node_id`.
    secret: str

    @property
    def node_id(self) -> str:
        return digest(self.secret)

    @property
    def spool(self) -> Path:
        """The folder for the files of running launches. The name of each starts with its launch's id."""
        return self.folder / "spool"


@contextlib.contextmanager
def acquire_node_dir(home: Path, kind: NodeKind) -> Iterator[NodeDir]:
    """Lock the first free node folder, after killing whatever its previous node left running."""
    for number in itertools.count():
        with _take_over(home / "nodes" / f"{kind}-{number}") as node_dir:
            if node_dir:
                yield node_dir
                return


def stopped_node_ids(home: Path, kind: NodeKind) -> set[str]:
    """Return the ids of this home's nodes that have ended, after killing whatever they left running."""
    found = set()
    for folder in (home / "nodes").glob(f"{kind}-*"):
        with _take_over(folder) as node_dir:
            if node_dir:
                found.add(node_dir.node_id)
    return found


@contextlib.contextmanager
def _take_over(folder: Path) -> Iterator[NodeDir | None]:
    """Lock a node folder and clean up after its previous node. Yield None if a running node has it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = _try_lock(folder)
    if not file:
        yield None
        return
    with file:
        stored = file.read().decode()
        if not stored:
            stored = secrets.token_hex()
            file.write(stored.encode())
        # A home that is copied to another machine, or mounted there, must not give two nodes the same id.
        node_dir = NodeDir(folder, digest(f"{stored} {socket.gethostname()} {os.fstat(file.fileno()).st_ino}"))
        kill_orphans(str(folder), {path.stem for path in node_dir.spool.glob("*")}, grace=2)
        shutil.rmtree(node_dir.spool, ignore_errors=True)
        yield node_dir


def _try_lock(folder: Path) -> FileIO | None:
    """Return the folder's lock file, locked until it is closed. None if another process has the lock."""
    file = FileIO(os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class LocalWorkerDir:
    """The folder of one local worker. It outlives the worker, until a server has stored all that it holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spool = folder / "spool"
        #: The worker's standard error.
        self.output = folder / "output"
        self.info = msgspec.json.decode((folder / "info").read_bytes(), type=WorkerInfo)

    @staticmethod
    def new_node_id() -> str:
        return digest(secrets.token_hex())

    @classmethod
    def create(cls, home: Path, node_id: str, encrypted_key: bytes) -> tuple["LocalWorkerDir", FileIO]:
        """Create the folder for a new worker, and return it with its lock. The key is that of its outbox."""
        folder = home / "nodes" / f"{NodeKind.LOCAL}-{node_id[:12]}"
        folder.mkdir(mode=0o700, parents=True)
        with contextlib.ExitStack() as on_error:
            on_error.callback(shutil.rmtree, folder, ignore_errors=True)
            lock = _try_lock(folder)
            assert lock, "the folder is new"
            on_error.enter_context(lock)
            for name in ("spool", "outbox"):
                (folder / name).mkdir()
            _write_durably(folder / "key", encrypted_key)
            inode = os.fstat(lock.fileno()).st_ino
            info = WorkerInfo(protocol=PROTOCOL, node_id=node_id, boot_id=_boot_id(), lock_inode=inode)
            _write_durably(folder / "info", msgspec.json.encode(info))  # Last, since other servers look for it.
            on_error.pop_all()
        return cls(folder), lock

    @classmethod
    def all_in(cls, home: Path) -> Iterator["LocalWorkerDir"]:
        """Yield the folders of the home's local workers, running or not."""
        for info in (home / "nodes").glob(f"{NodeKind.LOCAL}-*/info"):
            with contextlib.suppress(FileNotFoundError):  # Another server has just deleted it.
                yield cls(info.parent)

    @property
    def is_copy(self) -> bool:
        """Whether the folder was copied from another home, where its worker may still be running."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / _LOCK_FILE).stat().st_ino != self.info.lock_inode
        return True

    @property
    def is_complete(self) -> bool:
        """Whether the spool surely has all that the worker wrote. It does not wait for the disk."""
        return self.info.boot_id == _boot_id() and not self.is_copy

    def try_lock(self) -> FileIO | None:
        """Lock the folder if its worker has ended. Raise FileNotFoundError if the folder has been deleted."""
        return _try_lock(self.folder)

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yield the address of the worker's socket. It must be short, however long the home's path is."""
        if sys.platform != "linux":
            yield str(self.folder / "socket")
            return
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/socket"
        finally:
            os.close(descriptor)

    def connect(self) -> socket.socket | None:
        """Return a connection to the worker, or None if it does not listen or has a protocol that is not accepted."""
        if protocol_problem(self.info.protocol):
            return None
        stream = socket.socket(socket.AF_UNIX)
        stream.setblocking(False)
        try:
            with self.socket_address() as address:
                stream.connect(address)
        except OSError:  # It is exiting, or runs on another machine that mounts this home.
            stream.close()
            return None
        return stream

    def outbox_key(self, cipher: "Cipher") -> str:
        """Return the key of the worker's outbox."""
        return cipher.decrypt((self.folder / "key").read_bytes(), f"The outbox in {self.folder}").decode()

    def rotate_key(self, cipher: "Cipher") -> None:
        """Encrypt the outbox's key with the installation's newest key."""
        with contextlib.suppress(FileNotFoundError):
            _write_durably(self.folder / "key", cipher.rotate((self.folder / "key").read_bytes()))

    def delete(self) -> None:
        (self.folder / "info").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


class Outbox:
    """A queue on disk of the messages that a local worker could not deliver. They are encrypted, as XComs can be."""

    def __init__(self, worker_dir: LocalWorkerDir, key: str) -> None:
        self._folder, self._key = worker_dir.folder / "outbox", key
        numbers = sorted(int(path.name) for path in self._folder.iterdir() if path.name.isdigit())
        #: The messages are the files with the numbers in this range.
        self._start, self._end = (numbers[0], numbers[-1] + 1) if numbers else (0, 0)

    def __len__(self) -> int:
        return self._end - self._start

    def append(self, message: Durable) -> int:
        """Store a message, and return its number."""
        _write_durably(self._folder / str(self._end), self._cipher().encrypt(wire.encode(message)))
        self._end += 1
        return self._end - 1

    def first(self) -> Durable:
        """Return the oldest message."""
        token = (self._folder / str(self._start)).read_bytes()
        message: Durable = wire.decode(self._cipher().decrypt(token, "A message in the outbox"), Durable)
        return message

    def remove_first(self) -> int:
        """Delete the oldest message, and return its number."""
        (self._folder / str(self._start)).unlink(missing_ok=True)
        self._start += 1
        return self._start - 1

    def _cipher(self) -> "Cipher":
        from windward.secrets.cipher import Cipher  # It is large, and most workers never use their outbox.

        return Cipher(self._folder, self._key)


def _write_durably(path: Path, content: bytes) -> None:
    """Replace a file in one step, and wait until it is on the disk."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _boot_id() -> str:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text("ascii")
    return f"{socket.gethostname()} {psutil.boot_time()}"
