"""The files of large XComs, and the ledger by which none is lost track of.

A file is entered as pending, then written, and only then attached to its XCom, in that XCom's commit. Deleting the
XCom, by whatever way, leaves the entry without an owner, and `scheduler/sweeping.py` then removes the file.
"""

import os
import uuid
from pathlib import Path

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from windward.model.errors import WindwardError
from windward.model.records import TaskKey
from windward.store import places
from windward.store.columns import cipher_of
from windward.store.database import Store, Transaction, home_of
from windward.store.schema import blob

_NONCE_BYTES = 12


def new_name() -> str:
    return uuid.uuid4().hex


def write(store: Store, root: str, name: str, content: bytes) -> None:
    """Under a key of its own, so that the store never sees a value, and rotating rewrites no file."""
    location, key, nonce = f"{root}/{name}", AESGCM.generate_key(256), os.urandom(_NONCE_BYTES)
    with store.write() as tx:
        tx.execute(blob.insert().values(id=name, location=location, file_key=store.cipher.encrypt(key), pending=True))
        place = places.resolved(home_of(tx), location)
    places.write(place, nonce + AESGCM(key).encrypt(nonce, content, None))


def read(tx: Transaction, name: str, what: str) -> bytes:
    row = tx.execute(sa.select(blob.c.location, blob.c.file_key).where(blob.c.id == name)).one()
    key, place = cipher_of(tx).decrypt(row.file_key, what), places.resolved(home_of(tx), row.location)
    fix = "Put the file back, or clear the task that made it."
    try:
        stored = memoryview(places.read(place))
        return AESGCM(key).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None)
    except places.MissingError as error:
        raise places.MissingError(f"{what} is kept in a file, but {error}. {fix}") from None
    except WindwardError as error:
        raise WindwardError(f"{what} is kept in a file, but {error}. Check the server's access to it.") from None
    except (InvalidTag, ValueError):
        raise WindwardError(f"{what} is kept in {Path(place).name}, which has been damaged. {fix}") from None


def check_pending(tx: Transaction, name: str) -> None:
    if not tx.scalar(sa.select(blob.c.pending).where(blob.c.id == name)):
        raise WindwardError("The server restarted while the value was being stored. Set it again.")


def attach(tx: Transaction, name: str, task: TaskKey, key: str) -> None:
    tx.execute(blob.update().where(blob.c.id == name).values(pending=False, key=key, **task._asdict()))


def give_up(store: Store, name: str) -> None:
    """Leave a file to be swept, unless it has been attached."""
    waiting = blob.c.id == name, blob.c.pending
    with store.read() as tx:
        if not tx.scalar(sa.select(blob.c.id).where(*waiting)):
            return
    with store.write() as tx:
        tx.execute(blob.update().where(*waiting).values(pending=False))


def give_up_all(tx: Transaction) -> None:
    tx.execute(blob.update().where(blob.c.run.is_(None), blob.c.pending).values(pending=False))


def count(tx: Transaction) -> int:
    return tx.execute(sa.select(sa.func.count()).where(blob.c.run.is_not(None))).scalar_one()
