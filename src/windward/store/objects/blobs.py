"""Store large XComs as blobs: encrypted files, or chunks in the database.

A blob gets a pending row, is written, and only then is attached to its XCom, in that XCom's commit. Deleting the XCom
in any way leaves the row without an owner, and garbage collection then removes the content.
"""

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
from windward.store.db.columns import Now, cipher_of
from windward.store.db.database import Store, Transaction, home_of
from windward.store.db.schema import blob, blob_piece
from windward.store.objects import object_storage

CHUNK_BYTES = 1 << 20

_BYTES_PER_DELETE, _ROWS_PER_DELETE = 16 * CHUNK_BYTES, 2000
#: Seconds between two deletes on SQLite, so that other writers, which poll for the lock, can get it.
_DELETE_PAUSE = 0.03

#: As the root of a location, this means that the content is in chunks in the database and not in a file.
IN_DATABASE = "database:/"

_NONCE_BYTES = 12


def delete_chunks(store: Store, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> None:
    """Delete matching chunks in small transactions, last first, so that what remains never has a gap."""
    start, rounds = table.c.start, 0
    while True:
        with store.read() as tx:
            last = list(tx.scalars(sa.select(start).where(*conditions).order_by(start.desc()).limit(_ROWS_PER_DELETE)))
        if not last:
            return
        if rounds and not store.backend.is_shared:
            time.sleep(_DELETE_PAUSE)
        with store.write_unlocked() as tx:
            tx.execute(table.delete().where(*conditions, start >= max(last[-1], last[0] - _BYTES_PER_DELETE)))
        rounds += 1


def new_name() -> str:
    """Return a unique name for a blob."""
    return uuid.uuid4().hex


def write(store: Store, root: str, name: str, content: bytes) -> None:
    """Write a pending blob under `root`. It has its own encryption key, so that key rotation rewrites no file."""
    location, key, nonce = f"{root}/{name}", AESGCM.generate_key(256), os.urandom(_NONCE_BYTES)
    row = {"id": name, "location": location, "file_key": store.cipher.encrypt(key), "begun_at": Now()}
    with store.write_unlocked() as tx:
        tx.execute(blob.insert().values(pending=True, **row))
    path = object_storage.resolve(store.home, location)
    encrypted = nonce + AESGCM(key).encrypt(nonce, content, None)
    if root == IN_DATABASE:
        for chunk in chunk_rows(name, encrypted):
            with store.write_unlocked() as tx:
                tx.execute(blob_piece.insert(), chunk)
    else:
        object_storage.write(path, encrypted)
    with store.read() as tx:
        if is_pending(tx, name):
            return
    remove(store, path)  # It was abandoned meanwhile, and garbage collection may have run before it was complete.
    raise WindwardError("writing it took too long and was abandoned")


def read(tx: Transaction, name: str, what: str) -> bytes:
    """Return a blob's decrypted content. `what` names its XCom in errors."""
    row = tx.execute(sa.select(blob.c.location, blob.c.file_key).where(blob.c.id == name)).one()
    key, path = cipher_of(tx).decrypt(row.file_key, what), object_storage.resolve(home_of(tx), row.location)
    fix = "Put the file back, or clear the task that made it."
    try:
        stored = memoryview(read_chunks(tx, name) if _name_in_database(path) else object_storage.read(path))
        return AESGCM(key).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None)
    except object_storage.MissingFileError as error:
        raise object_storage.MissingFileError(f"{what} is kept in a file, but {error}. {fix}") from None
    except WindwardError as error:
        raise WindwardError(f"{what} is kept in a file, but {error}. Check the server's access to it.") from None
    except (InvalidTag, ValueError):
        raise WindwardError(f"{what} is kept in {Path(path).name}, which has been damaged. {fix}") from None


def remove(store: Store, path: str) -> None:
    """Delete a blob's content, from its file or from the database."""
    if name := _name_in_database(path):
        delete_chunks(store, blob_piece, blob_piece.c.blob == name)
    else:
        object_storage.remove(path)


def chunk_rows(name: str, content: bytes) -> Iterator[dict[str, object]]:
    """Split a blob's content into rows for the `blob_piece` table."""
    for start in range(0, len(content), CHUNK_BYTES):
        yield {"blob": name, "start": start, "content": content[start : start + CHUNK_BYTES]}


def read_chunks(tx: Transaction, name: str) -> bytearray:
    """Return a blob's chunks, joined. Each is a query, since drivers buffer a whole result, some of them twice."""
    content, query = bytearray(), sa.select(blob_piece.c.content).where(blob_piece.c.blob == name)
    while chunk := tx.scalar(query.where(blob_piece.c.start == len(content))):
        content += chunk
    return content


def is_pending(tx: Transaction, name: str) -> bool:
    """Return whether a blob has been neither attached nor abandoned."""
    return bool(tx.scalar(sa.select(blob.c.pending).where(blob.c.id == name)))


def check_pending(tx: Transaction, name: str) -> None:
    """Raise if a blob can no longer be attached."""
    if not is_pending(tx, name):
        raise WindwardError("The server restarted while the value was being stored. Set it again.")


def attach(tx: Transaction, name: str, task: TaskKey, key: str) -> None:
    """Make an XCom the owner of a pending blob."""
    tx.execute(blob.update().where(blob.c.id == name).values(pending=False, key=key, **task._asdict()))


def abandon(store: Store, name: str) -> None:
    """Leave a blob to garbage collection, unless it has been attached."""
    _abandon(store, blob.c.id == name)


def abandon_older_than(store: Store, age: timedelta) -> None:
    """Abandon old pending blobs. With several servers, only a blob's age shows that its writer has died."""
    with store.read() as tx:
        now = tx.execute(sa.select(Now())).scalar_one()
    _abandon(store, blob.c.run.is_(None), blob.c.begun_at < now - age)


def abandon_all(store: Store) -> None:
    """Abandon all pending blobs."""
    _abandon(store, blob.c.run.is_(None))


def _abandon(store: Store, *conditions: sa.ColumnElement[bool]) -> None:
    with store.read() as tx:
        if not tx.scalar(sa.select(blob.c.id).where(blob.c.pending, *conditions).limit(1)):
            return
    with store.write() as tx:  # Under the write lock, since the scheduler may be attaching it.
        tx.execute(blob.update().where(blob.c.pending, *conditions).values(pending=False))


def _name_in_database(path: str) -> str | None:
    """Return the blob's name if its content is in the database, or None if it is in a file."""
    root, _, name = path.rpartition("/")
    return name if root == IN_DATABASE else None
