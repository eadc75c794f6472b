"""The files of large XComs, and the ledger by which none is lost track of.

A file is entered as pending, then written, and only then attached to its XCom, in that XCom's commit. Deleting the
XCom, by whatever way, leaves the entry without an owner, and `scheduler/serving/sweeping.py` then removes the file.
With `IN_DATABASE` for a root, pieces in the database take the place of the file.
"""

import os
import uuid
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from windward.model.errors import WindwardError
from windward.model.records import TaskKey
from windward.store import pieces, places
from windward.store.columns import cipher_of
from windward.store.database import Store, Transaction, home_of
from windward.store.expressions import Now
from windward.store.schema import blob, blob_piece

IN_DATABASE = "database:/"

_NONCE_BYTES = 12


def new_name() -> str:
    return uuid.uuid4().hex


def write(store: Store, root: str, name: str, content: bytes) -> None:
    """Under a key of its own, so that the store never sees a value, and rotating rewrites no file."""
    location, key, nonce = f"{root}/{name}", AESGCM.generate_key(256), os.urandom(_NONCE_BYTES)
    entry = {"id": name, "location": location, "file_key": store.cipher.encrypt(key), "begun_at": Now()}
    with store.jot() as tx:
        tx.execute(blob.insert().values(pending=True, **entry))
    place, sealed = places.resolved(store.home, location), nonce + AESGCM(key).encrypt(nonce, content, None)
    if root == IN_DATABASE:
        _write_pieces(store, name, sealed)
    else:
        places.write(place, sealed)
    with store.read() as tx:
        if is_pending(tx, name):
            return
    remove(store, place)  # It was taken for abandoned, and may have been swept before it was whole.
    raise WindwardError("writing it took so long that it was given up")


def read(tx: Transaction, name: str, what: str) -> bytes:
    row = tx.execute(sa.select(blob.c.location, blob.c.file_key).where(blob.c.id == name)).one()
    key, place = cipher_of(tx).decrypt(row.file_key, what), places.resolved(home_of(tx), row.location)
    fix = "Put the file back, or clear the task that made it."
    try:
        stored = memoryview(read_pieces(tx, name) if _name_in_database(place) else places.read(place))
        return AESGCM(key).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None)
    except places.MissingError as error:
        raise places.MissingError(f"{what} is kept in a file, but {error}. {fix}") from None
    except WindwardError as error:
        raise WindwardError(f"{what} is kept in a file, but {error}. Check the server's access to it.") from None
    except (InvalidTag, ValueError):
        raise WindwardError(f"{what} is kept in {Path(place).name}, which has been damaged. {fix}") from None


def remove(store: Store, place: str) -> None:
    if name := _name_in_database(place):
        pieces.delete(store, blob_piece, blob_piece.c.blob == name)
    else:
        places.remove(place)


def pieces_of(name: str, content: bytes) -> Iterator[dict[str, object]]:
    """As rows of `blob_piece`."""
    for start in range(0, len(content), pieces.PIECE_BYTES):
        yield {"blob": name, "start": start, "content": content[start : start + pieces.PIECE_BYTES]}


def read_pieces(tx: Transaction, name: str) -> bytearray:
    """One by one, since a driver holds all of a result, and some of them twice."""
    content, query = bytearray(), sa.select(blob_piece.c.content).where(blob_piece.c.blob == name)
    while piece := tx.scalar(query.where(blob_piece.c.start == len(content))):
        content += piece
    return content


def is_pending(tx: Transaction, name: str) -> bool:
    return bool(tx.scalar(sa.select(blob.c.pending).where(blob.c.id == name)))


def check_pending(tx: Transaction, name: str) -> None:
    if not is_pending(tx, name):
        raise WindwardError("The server restarted while the value was being stored. Set it again.")


def attach(tx: Transaction, name: str, task: TaskKey, key: str) -> None:
    tx.execute(blob.update().where(blob.c.id == name).values(pending=False, key=key, **task._asdict()))


def give_up(store: Store, name: str) -> None:
    """Leave a file to be swept, unless it has been attached."""
    _give_up(store, blob.c.id == name)


def give_up_older_than(store: Store, age: timedelta) -> None:
    """Where several servers write, only its age tells that a file's writer has died."""
    with store.read() as tx:
        now = tx.execute(sa.select(Now())).scalar_one()
    _give_up(store, blob.c.run.is_(None), blob.c.begun_at < now - age)


def give_up_all(tx: Transaction) -> None:
    tx.execute(blob.update().where(blob.c.run.is_(None), blob.c.pending).values(pending=False))


def _give_up(store: Store, *which: sa.ColumnElement[bool]) -> None:
    with store.read() as tx:
        if not tx.scalar(sa.select(blob.c.id).where(blob.c.pending, *which).limit(1)):
            return
    with store.write() as tx:  # In turn with the scheduler, which may be attaching it.
        tx.execute(blob.update().where(blob.c.pending, *which).values(pending=False))


def _name_in_database(place: str) -> str | None:
    root, _, name = place.rpartition("/")
    return name if root == IN_DATABASE else None


def _write_pieces(store: Store, name: str, content: bytes) -> None:
    for piece in pieces_of(name, content):
        with store.jot() as tx:
            tx.execute(blob_piece.insert(), piece)
