"""A node's own folder in the home. Several nodes can share a home, and one that restarts finds what it left behind."""

import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from windward.model.ids import digest
from windward.model.nodes import NodeKind
from windward.worker.supervisor.process_tree import kill_orphans


@dataclass(frozen=True)
class NodeDir:
    """A node's folder and identity."""

    folder: Path
    #: The credential with which the node holds leases. Servers store only its hash, `node_id`.
    secret: str

    @property
    def node_id(self) -> str:
        return digest(self.secret)

    @property
    def spool(self) -> Path:
        """The folder for the logs of running launches, with one subfolder for each launch."""
        return self.folder / "spool"


@contextlib.contextmanager
def acquire_node_dir(home: Path, kind: NodeKind) -> Iterator[NodeDir]:
    """Lock the first free node folder, after killing whatever its previous node left running."""
    for number in itertools.count():
        with _try_lock(home / "nodes" / f"{kind}-{number}") as node_dir:
            if node_dir:
                yield node_dir
                return


def stopped_node_ids(home: Path, kind: NodeKind) -> set[str]:
    """Return the ids of this home's nodes that have ended, after killing whatever they left running."""
    found = set()
    for folder in (home / "nodes").glob(f"{kind}-*"):
        with _try_lock(folder) as node_dir:
            if node_dir:
                found.add(node_dir.node_id)
    return found


@contextlib.contextmanager
def _try_lock(folder: Path) -> Iterator[NodeDir | None]:
    """Lock a node folder and clean up after its previous node. Yield None if a running node has it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(folder / "seat", os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
            return
        stored = file.read()
        if not stored:
            stored = secrets.token_hex()
            file.write(stored)
            file.flush()
        # A home that is copied to another machine, or mounted there, must not give two nodes the same id.
        node_dir = NodeDir(folder, digest(f"{stored} {socket.gethostname()} {os.fstat(file.fileno()).st_ino}"))
        kill_orphans(str(folder), {launch.name for launch in node_dir.spool.glob("*")}, grace=2)
        shutil.rmtree(node_dir.spool, ignore_errors=True)
        yield node_dir
