"""The format of a backup: a Windward database in a SQLite file, with three more tables.

Large XComs and logs from object storage are rows of the database's own tables, so the file also works as a
`windward.db`. A backup from 0.1.0 has only the database's tables, and refers to its files.
"""

import contextlib
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sqlalchemy as sa

from windward.store.database import Transaction

#: What a stored file is part of, unless it is part of a scratch folder, which goes by its id.
LOGS = "logs"

_metadata = sa.MetaData()
_key = sa.Table("backup_key", _metadata, sa.Column("fernet_key", sa.Text, nullable=False))
_file = sa.Table(
    "backup_file",
    _metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("folder", sa.Text, nullable=False, index=True),
    # Bytes, since a file's name need not be UTF-8.
    sa.Column("name", sa.LargeBinary, nullable=False),
    sa.Column("mode", sa.Integer, nullable=False),
)
_piece = sa.Table(
    "backup_piece",
    _metadata,
    sa.Column("file", sa.Integer, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("compressed", sa.LargeBinary, nullable=False),
)


class StoredFile(NamedTuple):
    """A file, a folder or a symbolic link, as `mode` tells. A link's content is its target."""

    id: int
    name: str
    mode: int


def create_tables(tx: Transaction) -> None:
    """Replace any that are there, as in a database that was once a backup."""
    tx.exec_driver_sql("PRAGMA secure_delete = ON")  # They may hold a key.
    _metadata.drop_all(tx)
    _metadata.create_all(tx)


def add_key(tx: Transaction, key: str) -> None:
    tx.execute(_key.insert().values(fernet_key=key))


def keys(tx: Transaction) -> list[str]:
    if not sa.inspect(tx).has_table(_key.name):
        return []
    return list(tx.scalars(sa.select(_key.c.fernet_key)))


def add_file(tx: Transaction, folder: str, name: str, mode: int, parts: Iterable[bytes]) -> None:
    """Store a file, or nothing if reading `parts` raises."""
    row = {"folder": folder, "name": os.fsencode(name), "mode": mode}
    with tx.begin_nested():
        file = tx.execute(_file.insert(), row).lastrowid
        for number, part in enumerate(parts):
            tx.execute(_piece.insert(), {"file": file, "number": number, "compressed": zlib.compress(part, 1)})


def folders(tx: Transaction) -> set[str]:
    if not sa.inspect(tx).has_table(_file.name):
        return set()
    return set(tx.scalars(sa.select(_file.c.folder).distinct()))


def files(tx: Transaction, folder: str) -> Iterator[StoredFile]:
    query = sa.select(_file.c.id, _file.c.name, _file.c.mode).where(_file.c.folder == folder).order_by(_file.c.id)
    with contextlib.closing(tx.execute(query)) as rows:
        for row in rows:
            yield StoredFile(row.id, os.fsdecode(row.name), row.mode)


def content(tx: Transaction, file: StoredFile) -> Iterator[bytes]:
    query = sa.select(_piece.c.compressed).where(_piece.c.file == file.id).order_by(_piece.c.number)
    with contextlib.closing(tx.scalars(query)) as pieces:
        for compressed in pieces:
            yield zlib.decompress(compressed)
