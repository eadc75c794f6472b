"""Back up the database and its files into one SQLite file, and restore from such a file.

A backup is a Windward database with three more tables, for keys and files. Large XComs and logs from object storage
become rows of the ordinary tables, so the file also works as a `windward.db`. A backup from 0.1.0 has only the
ordinary tables, and refers to its files. Servers may keep running during a backup.
"""

import contextlib
import os
import shutil
import sqlite3
import stat
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from windward.logs.writer import WATCHER_LOG_FOLDER
from windward.model.errors import WindwardError
from windward.secrets.cipher import KEY_FILE, Cipher
from windward.settings import Settings
from windward.store import logs, migrations
from windward.store.db import maintenance, schema
from windward.store.db.backends import Sqlite
from windward.store.db.columns import Now
from windward.store.db.database import Store, Transaction, cipher_for
from windward.store.db.schema import blob, blob_piece, log_folder, log_object, log_piece, owner, scratch
from windward.store.objects import blobs, object_storage
from windward.store.objects.blobs import CHUNK_BYTES

_metadata = sa.MetaData()
_key_table = sa.Table("backup_key", _metadata, sa.Column("fernet_key", sa.Text, nullable=False))
_file_table = sa.Table(
    "backup_file",
    _metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("folder", sa.Text, nullable=False, index=True),
    # Bytes, since a file's name need not be UTF-8.
    sa.Column("name", sa.LargeBinary, nullable=False),
    sa.Column("mode", sa.Integer, nullable=False),
)
_chunk_table = sa.Table(
    "backup_piece",
    _metadata,
    sa.Column("file", sa.Integer, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("compressed", sa.LargeBinary, nullable=False),
)

#: What a backup can exclude. `LOGS` is also the `folder` of stored log files. A scratch folder goes by its id.
LOGS, SCRATCH = "logs", "scratch"

#: A backup starts again if a server deletes a file after the snapshot and before the backup has read that file.
_MAX_TRIES = 3
_LOG_FILES = ("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]/*.log", f"{WATCHER_LOG_FOLDER}/*.log")
_PRIVATE_FILE = stat.S_IFREG | 0o600


class _StoredFile(NamedTuple):
    """A file, a folder or a symbolic link, as `mode` tells. A link's content is its target."""

    id: int
    name: str
    mode: int


@dataclass
class BackupContents:
    """What a backup or a restore has copied besides the database."""

    xcoms: int = 0
    logs: int = 0
    scratch_folders: int = 0
    #: The locations of files that the database refers to but that do not exist.
    missing: list[str] = field(default_factory=list)


class _StaleSnapshotError(Exception):
    """A file has been deleted, together with its owner, since the snapshot."""


def back_up(
    source: Store, settings: Settings, path: Path, *, exclude: Collection[str] = (), include_key: bool = False
) -> BackupContents:
    """Write a backup to a new file at `path`, which appears only once it is complete."""
    if os.path.lexists(path):
        raise WindwardError(f"{path} cannot be created: File exists. Give the name of a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            draft = Path(folder, path.name).absolute()
            for _ in range(_MAX_TRIES):
                with contextlib.suppress(_StaleSnapshotError):
                    contents = _write_backup(source, settings, draft, exclude, include_key)
                    draft.replace(path)
                    object_storage.sync_folder(path.parent)
                    return contents
    except OSError as error:
        raise WindwardError(f"{path} cannot be created: {error.strerror}. Choose another path.") from None
    raise WindwardError(f"No backup was made: files were deleted during each of {_MAX_TRIES} tries. Try again.")


@contextlib.contextmanager
def open_backup(path: Path, settings: Settings) -> Iterator[Store]:
    """Yield a checked copy of the backup, upgraded to this version. The file itself is only read."""
    settings.make_home()
    with tempfile.TemporaryDirectory(prefix="restore-", dir=settings.home) as folder:
        copy = Path(folder, "backup.db")
        try:
            shutil.copyfile(path, copy)
        except OSError as error:
            raise WindwardError(f"{path} cannot be restored: {error.strerror or error}.") from None
        _check_file(copy, path)
        with Store(Sqlite(copy), settings.home, Cipher(Path(folder, KEY_FILE))) as backup:
            try:
                migrations.upgrade(backup)
            except WindwardError as error:
                raise WindwardError(str(error).replace(str(copy), str(path))) from None
            yield backup


def integrity_error(path: Path) -> str | None:
    """Return how a SQLite file is damaged, or None if it is intact or does not exist."""
    if not path.exists():
        return None
    try:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            result: str = connection.execute("PRAGMA integrity_check(1)").fetchone()[0]
    except sqlite3.OperationalError as error:  # A lock or a missing permission, which does not mean damage.
        raise WindwardError(f"{path} cannot be read: {error}.") from None
    except sqlite3.DatabaseError as error:
        return str(error)
    return None if result == "ok" else result.splitlines()[-1]


def rename_damaged_file(path: Path) -> Path:
    """Rename a damaged SQLite file, with its write-ahead log, and return the new path."""
    renamed = path.with_name(f"damaged-{datetime.now(UTC):%Y%m%dT%H%M%S}-{path.name}")
    for suffix in ("-shm", "-wal", ""):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{renamed}{suffix}")
    return renamed


def keys_to_add(backup: Store, settings: Settings, given: Sequence[str]) -> list[str] | None:
    """Return the keys that the home needs to read the backup's secrets, or None if no available key reads them."""
    with backup.read() as tx:
        tokens = maintenance.sample_ciphertexts(tx)
        offered = [*given, *_stored_keys(tx)]
    if not tokens or _decrypts_any(cipher_for(settings).keys(), tokens):
        return [] if settings.core.fernet_key else offered
    if not _decrypts_any(offered, tokens):
        return None
    if settings.core.fernet_key:
        raise WindwardError(
            "Nothing was restored, since [core] fernet_key is not the backup's key. "
            "Add that key to the setting, or unset it."
        )
    return offered


def restore(backup: Store, target: Store, settings: Settings) -> BackupContents:
    """Replace the content of `target` in one transaction. Files are written first, and none is overwritten."""
    contents, written = BackupContents(), list[str]()
    try:
        with backup.long_write() as tx:
            _restore_scratch_folders(tx, settings, contents)
            _restore_logs(tx, settings, target.backend.is_shared, contents)
            _restore_xcoms(tx, settings, target.backend.is_shared, contents, written)
            with target.read() as replaced:
                _carry_over(replaced, tx)
    except BaseException:
        for path in written:
            with contextlib.suppress(WindwardError):
                object_storage.remove(path)
        raise
    maintenance.copy_database(backup, target, replace=True)
    return contents


def _stored_keys(tx: Transaction) -> list[str]:
    if not sa.inspect(tx).has_table(_key_table.name):
        return []
    return list(tx.scalars(sa.select(_key_table.c.fernet_key)))


def _add_file(tx: Transaction, folder: str, name: str, mode: int, parts: Iterable[bytes]) -> None:
    """Store a file, or nothing if reading `parts` raises."""
    row = {"folder": folder, "name": os.fsencode(name), "mode": mode}
    with tx.begin_nested():
        file = tx.execute(_file_table.insert(), row).lastrowid
        for number, part in enumerate(parts):
            tx.execute(_chunk_table.insert(), {"file": file, "number": number, "compressed": zlib.compress(part, 1)})


def _stored_folders(tx: Transaction) -> set[str]:
    if not sa.inspect(tx).has_table(_file_table.name):
        return set()
    return set(tx.scalars(sa.select(_file_table.c.folder).distinct()))


def _stored_files(tx: Transaction, folder: str) -> Iterator[_StoredFile]:
    query = sa.select(_file_table).where(_file_table.c.folder == folder).order_by(_file_table.c.id)
    with contextlib.closing(tx.execute(query)) as rows:
        for row in rows:
            yield _StoredFile(row.id, os.fsdecode(row.name), row.mode)


def _stored_content(tx: Transaction, file: _StoredFile) -> Iterator[bytes]:
    query = sa.select(_chunk_table.c.compressed).where(_chunk_table.c.file == file.id).order_by(_chunk_table.c.number)
    with contextlib.closing(tx.scalars(query)) as chunks:
        for compressed in chunks:
            try:
                yield zlib.decompress(compressed)
            except zlib.error:
                raise WindwardError(f"the backup's copy of {file.name} is damaged") from None


def _write_backup(
    source: Store, settings: Settings, draft: Path, exclude: Collection[str], include_key: bool
) -> BackupContents:
    keys = source.cipher.keys()
    _snapshot(source, settings, draft)
    keys += source.cipher.keys()  # `db rotate-key` may have run meanwhile.
    contents = BackupContents()
    with Store(Sqlite(draft), source.home, source.cipher) as backup, backup.long_write() as tx:
        # The tables exist already in a database that was once a backup, and may hold a key.
        tx.exec_driver_sql("PRAGMA secure_delete = ON")
        _metadata.drop_all(tx)
        _metadata.create_all(tx)
        if include_key:
            for key in dict.fromkeys(keys):
                tx.execute(_key_table.insert().values(fernet_key=key))
        _delete_unowned_rows(tx)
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
            maintenance.copy_database(source, target)
        # A write-ahead log would hold a second copy of every file that is added.
        with contextlib.closing(sqlite3.connect(draft)) as connection:
            connection.execute("PRAGMA journal_mode = DELETE")
    else:
        source.vacuum_into(draft)


def _delete_unowned_rows(tx: Transaction) -> None:
    """Delete the rows of files that are being written or deleted. A restored copy must not collect those files."""
    tx.execute(blob.delete().where(blob.c.run.is_(None)))
    tx.execute(blob_piece.delete().where(blob_piece.c.blob.not_in(sa.select(blob.c.id))))
    tx.execute(scratch.delete().where(scratch.c.run.is_(None)))
    tx.execute(log_object.delete().where(log_object.c.log.is_(None) | log_object.c.pending))


def _add_xcoms(source: Store, tx: Transaction, contents: BackupContents) -> None:
    # Newest first, since those are the likeliest to be replaced meanwhile.
    for name, location in tx.execute(sa.select(blob.c.id, blob.c.location).order_by(blob.c.begun_at.desc())).all():
        in_database = f"{blobs.IN_DATABASE}/{name}"
        if location != in_database:
            path = object_storage.resolve(source.home, location)
            try:
                content = object_storage.read(path)
            except object_storage.MissingFileError:
                _check_still_owned(source, blob.c.id == name, blob.c.run.is_not(None))
                contents.missing.append(path)
                continue
            for chunk in blobs.chunk_rows(name, content):
                tx.execute(blob_piece.insert(), chunk)
            tx.execute(blob.update().where(blob.c.id == name).values(location=in_database))
        contents.xcoms += 1


def _add_scratch_folders(source: Store, tx: Transaction, contents: BackupContents) -> None:
    for name, location in tx.execute(sa.select(scratch.c.id, scratch.c.location)).all():
        folder = object_storage.resolve(source.home, location)
        for path, mode in object_storage.walk(folder):
            with contextlib.suppress(object_storage.MissingFileError):  # Running tasks may delete their files.
                _add_file(tx, name, path, mode, _read_entry(f"{folder}/{path}", mode))
        _check_still_owned(source, scratch.c.id == name, scratch.c.run.is_not(None))
        contents.scratch_folders += 1


def _read_entry(path: str, mode: int) -> Iterator[bytes]:
    if stat.S_ISLNK(mode):
        yield os.fsencode(os.readlink(path))
    elif stat.S_ISREG(mode):
        yield from object_storage.read_stream(path, CHUNK_BYTES)


def _add_log_objects(source: Store, tx: Transaction, contents: BackupContents) -> None:
    """Turn each log in object storage back into chunks in the database."""
    for log in tx.scalars(sa.select(log_object.c.log).distinct()).all():
        archived = logs.get_object(tx, log)
        assert archived
        try:
            with tx.begin_nested():
                tx.execute(log_piece.delete().where(log_piece.c.log == log, log_piece.c.start < archived.size))
                _add_log_chunks(tx, log, object_storage.read_stream(archived.location, CHUNK_BYTES))
                tx.execute(log_object.delete().where(log_object.c.log == log))
            contents.logs += 1
        except object_storage.MissingFileError:
            _check_still_owned(source, log_object.c.location == archived.location, log_object.c.log == log)
            contents.missing.append(archived.location)


def _add_log_chunks(tx: Transaction, log: str, parts: Iterable[bytes]) -> None:
    """Store the start of a log as rows."""
    start = 0
    for part in parts:
        row = {"log": log, "start": start, "size": len(part), "source": f"backup:{start}", "content": part}
        tx.execute(log_piece.insert().values(written_at=Now(), **row))
        start += len(part)


def _add_log_files(folders: list[Path], tx: Transaction, contents: BackupContents) -> None:
    # A log has a part in each of several folders if the setting changed while its task was waiting.
    parts: dict[str, list[Path]] = {}
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        for pattern in _LOG_FILES:
            for path in folder.glob(pattern):
                parts.setdefault(str(path.relative_to(folder)), []).append(path)
    for name, paths in parts.items():
        with contextlib.suppress(object_storage.MissingFileError, FileNotFoundError):  # Its run has just been deleted.
            paths.sort(key=os.path.getmtime)
            content = (part for path in paths for part in object_storage.read_stream(str(path), CHUNK_BYTES))
            _add_file(tx, LOGS, name, _PRIVATE_FILE, content)
            contents.logs += 1


def _check_still_owned(source: Store, *conditions: sa.ColumnElement[bool]) -> None:
    """Raise `_StaleSnapshotError` if the live database no longer has a file's row."""
    with source.read() as tx:
        if not tx.scalar(sa.select(sa.func.count()).where(*conditions)):
            raise _StaleSnapshotError


def _check_file(copy: Path, path: Path) -> None:
    fix = "Give a complete file that `windward db backup` made."
    if problem := integrity_error(copy):
        raise WindwardError(f"{path} is damaged, or is not a backup: {problem}. {fix}")
    with contextlib.closing(sqlite3.connect(copy)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
    if schema.VERSION_TABLE not in tables:
        raise WindwardError(f"{path} is not a backup, since it has none of Windward's tables. {fix}")


def _decrypts_any(keys: Sequence[str], tokens: Iterable[bytes]) -> bool:
    if not keys:
        return False
    cipher = Cipher(Path(os.devnull), ",".join(keys))
    for token in tokens:
        with contextlib.suppress(WindwardError):
            cipher.decrypt(token, "It")
            return True
    return False


def _restore_xcoms(
    tx: Transaction, settings: Settings, is_shared: bool, contents: BackupContents, written: list[str]
) -> None:
    stays_in_database = is_shared and not settings.storage.xcom_path
    owned = sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_not(None))
    for name, location in tx.execute(owned).all():
        if location != f"{blobs.IN_DATABASE}/{name}":
            # The backup only refers to the file.
            if not object_storage.exists(object_storage.resolve(settings.home, location)):
                contents.missing.append(object_storage.resolve(settings.home, location))
            continue
        contents.xcoms += 1
        if stays_in_database:
            continue
        # A new name, since the installation that was backed up may still use the old file, and delete it.
        new_location = f"{settings.xcom_root}/{blobs.new_name()}"
        written.append(object_storage.resolve(settings.home, new_location))
        object_storage.write(written[-1], bytes(blobs.read_chunks(tx, name)))
        tx.execute(blob.update().where(blob.c.id == name).values(location=new_location))
        tx.execute(blob_piece.delete().where(blob_piece.c.blob == name))


def _restore_scratch_folders(tx: Transaction, settings: Settings, contents: BackupContents) -> None:
    for name in _stored_folders(tx) - {LOGS}:
        location = f"{settings.scratch_root}/{name}"
        _check_name(name)
        folder = object_storage.resolve(settings.home, location)
        # Links come last, so that no file is written through one.
        for file in sorted(_stored_files(tx, name), key=lambda file: stat.S_ISLNK(file.mode)):
            _check_name(file.name)
            object_storage.create(f"{folder}/{file.name}", file.mode, _stored_content(tx, file))
        tx.execute(scratch.update().where(scratch.c.id == name).values(location=location))
        contents.scratch_folders += 1


def _restore_logs(tx: Transaction, settings: Settings, is_shared: bool, contents: BackupContents) -> None:
    if LOGS not in _stored_folders(tx):
        return
    for file in _stored_files(tx, LOGS):
        _check_name(file.name)
        contents.logs += 1
        if any((folder / file.name).exists() for folder in settings.log_folders):
            continue
        if settings.stores_logs_in_chunks(is_shared) and not logs.size(tx, file.name):
            _add_log_chunks(tx, file.name, _stored_content(tx, file))
        else:
            object_storage.create(str(settings.log_folder / file.name), file.mode, _stored_content(tx, file))
    # A log would be shown twice if its earlier folder were still read.
    tx.execute(log_folder.delete())
    if settings.logging.base_log_folder and not settings.log_url:
        logs.record_folder(tx, settings.log_folder)


def _check_name(name: str) -> None:
    if {"", ".", ".."} & set(name.split("/")):
        raise WindwardError(f"The backup is damaged: it has a file named {name!r}. Restore another.")


def _carry_over(replaced: Transaction, tx: Transaction) -> None:
    """Keep the counters above those of the replaced database, and leave its files to garbage collection."""
    counters = owner.c.epoch, owner.c.sequence, owner.c.last_id, owner.c.secrets
    for column, value in zip(counters, replaced.execute(sa.select(*counters)).one(), strict=True):
        tx.execute(owner.update().where(column < value).values({column: value}))
    unowned = {
        blob: {"file_key": b"", "pending": False, "begun_at": Now()},
        log_object: {"size": 0, "pending": False, "written_at": Now()},
        scratch: {},
    }
    for table, fields in unowned.items():
        kept = set(tx.scalars(sa.select(table.c.location)))
        for location in replaced.scalars(sa.select(table.c.location)).all():
            if location not in kept and not location.startswith(f"{blobs.IN_DATABASE}/"):
                tx.execute(table.insert().values(id=blobs.new_name(), location=location, **fields))
