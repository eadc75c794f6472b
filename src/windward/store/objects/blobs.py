"""Store large XComs as encrypted files, or as chunks in the database."""

import os
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from windward.model.errors import WindwardError
from windward.model.records import TaskKey
from windward.store.db.columns import cipher_of
from windward.store.db.database import Store, Transaction, home_of
from windward.store.db.expressions import Now
from windward.store.db.schema import blob, blob_piece
from windward.store.objects import object_storage

CHUNK_BYTES = 1 << 20

_BYTES_PER_DELETE, _ROWS_PER_DELETE = 16 * CHUNK_BYTES, 2000
#: SQLite has one writer, and the others only try again now and then.
_GIVE_WAY_SECONDS = 0.03


def delete_chunks(store: Store, table: sa.Table, *which: sa.ColumnElement[bool]) -> None:
    """From the end backwards, so that what is left at any time has no gap."""
    start, rounds = table.c.start, 0
    while True:
        with store.read() as tx:
            last = list(tx.scalars(sa.select(start).where(*which).order_by(start.desc()).limit(_ROWS_PER_DELETE)))
        if not last:
            return
        if rounds and not store.backend.is_shared:
            time.sleep(_GIVE_WAY_SECONDS)
        with store.write_unlocked() as tx:
            tx.execute(table.delete().where(*which, start >= max(last[-1], last[0] - _BYTES_PER_DELETE)))
        rounds += 1


# The files of large XComs, and the ledger by which none is lost track of.
#
# A file is entered as pending, then written, and only then attached to its XCom, in that XCom's commit. Deleting the
# XCom, by whatever way, leaves the entry without an owner, and `scheduler/serving/sweeping.py` then removes the file.
# With `IN_DATABASE` for a root, pieces in the database take the place of the file.


IN_DATABASE = "database:/"

_NONCE_BYTES = 12


def new_name() -> str:
    return uuid.uuid4().hex


def write(store: Store, root: str, name: str, content: bytes) -> None:
    """Under a key of its own, so that the store never sees a value, and rotating rewrites no file."""
    location, key, nonce = f"{root}/{name}", AESGCM.generate_key(256), os.urandom(_NONCE_BYTES)
    entry = {"id": name, "location": location, "file_key": store.cipher.encrypt(key), "begun_at": Now()}
    with store.write_unlocked() as tx:
        tx.execute(blob.insert().values(pending=True, **entry))
    place, sealed = object_storage.resolve(store.home, location), nonce + AESGCM(key).encrypt(nonce, content, None)
    if root == IN_DATABASE:
        _write_pieces(store, name, sealed)
    else:
        object_storage.write(place, sealed)
    with store.read() as tx:
        if is_pending(tx, name):
            return
    remove(store, place)  # It was taken for abandoned, and may have been swept before it was whole.
    raise WindwardError("writing it took so long that it was given up")


def read(tx: Transaction, name: str, what: str) -> bytes:
    row = tx.execute(sa.select(blob.c.location, blob.c.file_key).where(blob.c.id == name)).one()
    key, place = cipher_of(tx).decrypt(row.file_key, what), object_storage.resolve(home_of(tx), row.location)
    fix = "Put the file back, or clear the task that made it."
    try:
        stored = memoryview(read_chunks(tx, name) if _name_in_database(place) else object_storage.read(place))
        return AESGCM(key).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None)
    except object_storage.MissingFileError as error:
        raise object_storage.MissingFileError(f"{what} is kept in a file, but {error}. {fix}") from None
    except WindwardError as error:
        raise WindwardError(f"{what} is kept in a file, but {error}. Check the server's access to it.") from None
    except (InvalidTag, ValueError):
        raise WindwardError(f"{what} is kept in {Path(place).name}, which has been damaged. {fix}") from None


def remove(store: Store, place: str) -> None:
    if name := _name_in_database(place):
        delete_chunks(store, blob_piece, blob_piece.c.blob == name)
    else:
        object_storage.remove(place)


def chunk_rows(name: str, content: bytes) -> Iterator[dict[str, object]]:
    """As rows of `blob_piece`."""
    for start in range(0, len(content), CHUNK_BYTES):
        yield {"blob": name, "start": start, "content": content[start : start + CHUNK_BYTES]}


def read_chunks(tx: Transaction, name: str) -> bytearray:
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


def abandon(store: Store, name: str) -> None:
    """Leave a file to be swept, unless it has been attached."""
    _give_up(store, blob.c.id == name)


def abandon_older_than(store: Store, age: timedelta) -> None:
    """Where several servers write, only its age tells that a file's writer has died."""
    with store.read() as tx:
        now = tx.execute(sa.select(Now())).scalar_one()
    _give_up(store, blob.c.run.is_(None), blob.c.begun_at < now - age)


def abandon_all(tx: Transaction) -> None:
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
    for piece in chunk_rows(name, content):
        with store.write_unlocked() as tx:
            tx.execute(blob_piece.insert(), piece)
