"""A node's own folder in the home. Several can share a home, and one that restarts finds what it left behind."""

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
    folder: Path
    #: With this its node holds leases. Servers store only `node_id`.
    secret: str

    @property
    def node_id(self) -> str:
        return digest(self.secret)

    @property
    def spool(self) -> Path:
        """Has a log for each launch that is under way, in a folder that is named for the launch."""
        return self.folder / "spool"


@contextlib.contextmanager
def acquire_node_dir(home: Path, kind: NodeKind) -> Iterator[NodeDir]:
    """The first that is free. Whatever its last occupant had running is dead."""
    for number in itertools.count():
        with _if_free(home / "nodes" / f"{kind}-{number}") as seat:
            if seat:
                yield seat
                return


def stopped_node_ids(home: Path, kind: NodeKind) -> set[str]:
    """The ids of nodes of this home that have ended. Whatever they had running is dead."""
    found = set()
    for folder in (home / "nodes").glob(f"{kind}-*"):
        with _if_free(folder) as seat:
            found |= {seat.node_id} if seat else set()
    return found


@contextlib.contextmanager
def _if_free(folder: Path) -> Iterator[NodeDir | None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(folder / "seat", os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
            return
        if not (stored := file.read()):
            file.write(stored := secrets.token_hex())
            file.flush()
        # A home that is copied to another machine, or mounted there, must not make two nodes one.
        seat = NodeDir(folder, digest(f"{stored} {socket.gethostname()} {os.fstat(file.fileno()).st_ino}"))
        kill_orphans(str(folder), {each.name for each in seat.spool.glob("*")}, grace=2)
        shutil.rmtree(seat.spool, ignore_errors=True)
        yield seat
