"""Writes the database, and the files that it refers to, into one backup. Servers may be running meanwhile."""

import contextlib
import os
import sqlite3
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import sqlalchemy as sa

from windward.logs.files import WATCHERS
from windward.model.errors import WindwardError
from windward.settings import Settings
from windward.store import backup_file, blobs, copying, logs, places
from windward.store.backends import Sqlite
from windward.store.database import Store, Transaction
from windward.store.expressions import Now
from windward.store.pieces import PIECE_BYTES
from windward.store.schema import blob, blob_piece, log_object, log_piece, scratch

LOGS, SCRATCH = "logs", "scratch"

#: How often to begin again because a server deleted a file between the snapshot and the reading of that file.
_TRIES = 3
_LOG_FILES = ("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]/*.log", f"{WATCHERS}/*.log")
_PRIVATE_FILE = stat.S_IFREG | 0o600


@dataclass
class Contents:
    """What a backup or a restore took besides the database."""

    xcoms: int = 0
    logs: int = 0
    scratch_folders: int = 0
    #: The places of files that the database refers to, and that are not there.
    missing: list[str] = field(default_factory=list)


class _OutdatedError(Exception):
    """A file has been deleted, together with its owner, since the snapshot."""


def back_up(
    source: Store, settings: Settings, path: Path, *, exclude: Collection[str] = (), include_key: bool = False
) -> Contents:
    """Write a new file at `path`, which appears only once it is whole."""
    if os.path.lexists(path):
        raise WindwardError(f"{path} cannot be made: File exists. Give the name of a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            draft = Path(folder, path.name).absolute()
            for _ in range(_TRIES):
                with contextlib.suppress(_OutdatedError):
                    contents = _write(source, settings, draft, exclude, include_key)
                    draft.replace(path)
                    places.sync(path.parent)
                    return contents
    except OSError as error:
        raise WindwardError(f"{path} cannot be made: {error.strerror}. Choose another place.") from None
    raise WindwardError(f"No backup was made: {_TRIES} times, files were deleted while it ran. Try again.")


def _write(source: Store, settings: Settings, draft: Path, exclude: Collection[str], include_key: bool) -> Contents:
    keys = source.cipher.keys()
    _snapshot(source, settings, draft)
    keys += source.cipher.keys()  # `db rotate-key` may have run meanwhile.
    contents = Contents()
    with Store(Sqlite(draft), source.home, source.cipher) as backup, backup.long_write() as tx:
        backup_file.create_tables(tx)
        if include_key:
            for key in dict.fromkeys(keys):
                backup_file.add_key(tx, key)
        _forget_unowned_files(tx)
        _add_xcoms(source, tx, contents)
        if SCRATCH not in exclude:
            _add_scratch_folders(source, tx, contents)
        if LOGS not in exclude:
            _add_log_objects(source, tx, contents)
            _add_log_files([*settings.log_folders, *logs.folders(tx)], tx, contents)
    return contents


def _snapshot(source: Store, settings: Settings, draft: Path) -> None:
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    if source.backend.is_shared:
        with Store.open(settings, Sqlite(draft)) as target:
            copying.copy(source, target)
        # A write-ahead log would hold a second copy of every file that is added.
        with contextlib.closing(sqlite3.connect(draft)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
    else:
        source.vacuum_into(draft)


def _forget_unowned_files(tx: Transaction) -> None:
    """Drop the entries of files that are being written or deleted, which a restored copy must not sweep."""
    tx.execute(blob.delete().where(blob.c.run.is_(None)))
    tx.execute(blob_piece.delete().where(blob_piece.c.blob.not_in(sa.select(blob.c.id))))
    tx.execute(scratch.delete().where(scratch.c.run.is_(None)))
    tx.execute(log_object.delete().where(log_object.c.log.is_(None) | log_object.c.pending))


def _add_xcoms(source: Store, tx: Transaction, contents: Contents) -> None:
    # Newest first, since those are the likeliest to be replaced meanwhile.
    for name, location in tx.execute(sa.select(blob.c.id, blob.c.location).order_by(blob.c.begun_at.desc())).all():
        in_database = f"{blobs.IN_DATABASE}/{name}"
        if location != in_database:
            place = places.resolved(source.home, location)
            try:
                content = places.read(place)
            except places.MissingError:
                _check_still_owned(source, blob.c.id == name, blob.c.run.is_not(None))
                contents.missing.append(place)
                continue
            for piece in blobs.pieces_of(name, content):
                tx.execute(blob_piece.insert(), piece)
            tx.execute(blob.update().where(blob.c.id == name).values(location=in_database))
        contents.xcoms += 1


def _add_scratch_folders(source: Store, tx: Transaction, contents: Contents) -> None:
    for name, location in tx.execute(sa.select(scratch.c.id, scratch.c.location)).all():
        place = places.resolved(source.home, location)
        for path, mode in places.walk(place):
            with contextlib.suppress(places.MissingError):  # Tasks that are running may delete their files.
                backup_file.add_file(tx, name, path, mode, _content(f"{place}/{path}", mode))
        _check_still_owned(source, scratch.c.id == name, scratch.c.run.is_not(None))
        contents.scratch_folders += 1


def _content(place: str, mode: int) -> Iterator[bytes]:
    if stat.S_ISLNK(mode):
        yield os.fsencode(os.readlink(place))
    elif stat.S_ISREG(mode):
        yield from places.read_in_parts(place, PIECE_BYTES)


def _add_log_objects(source: Store, tx: Transaction, contents: Contents) -> None:
    """Turn each log in object storage back into the rows that it was made of."""
    for log in tx.scalars(sa.select(log_object.c.log).distinct()).all():
        moved = logs.moved(tx, log)
        assert moved
        try:
            with tx.begin_nested():
                tx.execute(log_piece.delete().where(log_piece.c.log == log, log_piece.c.start < moved.size))
                add_log_pieces(tx, log, places.read_in_parts(moved.location, PIECE_BYTES))
                tx.execute(log_object.delete().where(log_object.c.log == log))
            contents.logs += 1
        except places.MissingError:
            _check_still_owned(source, log_object.c.location == moved.location, log_object.c.log == log)
            contents.missing.append(moved.location)


def add_log_pieces(tx: Transaction, log: str, parts: Iterable[bytes]) -> None:
    """Store the start of a log as rows."""
    start = 0
    for part in parts:
        row = {"log": log, "start": start, "size": len(part), "source": f"backup:{start}", "content": part}
        tx.execute(log_piece.insert().values(written_at=Now(), **row))
        start += len(part)


def _add_log_files(folders: list[Path], tx: Transaction, contents: Contents) -> None:
    # A log has a part in each of several folders if the setting changed while its task was waiting.
    parts: dict[str, list[Path]] = {}
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        for pattern in _LOG_FILES:
            for path in folder.glob(pattern):
                parts.setdefault(str(path.relative_to(folder)), []).append(path)
    for name, paths in parts.items():
        with contextlib.suppress(places.MissingError, FileNotFoundError):  # Its run has just been deleted.
            paths.sort(key=os.path.getmtime)
            content = (part for path in paths for part in places.read_in_parts(str(path), PIECE_BYTES))
            backup_file.add_file(tx, backup_file.LOGS, name, _PRIVATE_FILE, content)
            contents.logs += 1


def _check_still_owned(source: Store, *entry: sa.ColumnElement[bool]) -> None:
    with source.read() as tx:
        if not tx.scalar(sa.select(sa.func.count()).where(*entry)):
            raise _OutdatedError
