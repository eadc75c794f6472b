"""Restores a backup, of this version or an earlier one, into the configured database and storage."""

import contextlib
import os
import shutil
import sqlite3
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.secrets.cipher import KEY_FILE, Cipher
from windward.settings import Settings
from windward.store import backup_file, blobs, copying, logs, migrations, places, rotation, schema
from windward.store.backends import Sqlite
from windward.store.backup import Contents, add_log_pieces
from windward.store.database import Store, Transaction, cipher_for
from windward.store.expressions import Now
from windward.store.schema import blob, blob_piece, log_folder, log_object, owner, scratch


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


def _check_file(copy: Path, path: Path) -> None:
    fix = "Give a whole file that `windward db backup` made."
    if problem := damage_of(copy):
        raise WindwardError(f"{path} is damaged, or is not a backup: {problem}. {fix}")
    with contextlib.closing(sqlite3.connect(copy)) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
    if schema.VERSION_TABLE not in tables:
        raise WindwardError(f"{path} is not a backup, since it has none of Windward's tables. {fix}")


def damage_of(path: Path) -> str | None:
    """Return what is wrong with the contents of a SQLite file, if it exists and anything is."""
    if not path.exists():
        return None
    try:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            result: str = connection.execute("PRAGMA integrity_check(1)").fetchone()[0]
    except sqlite3.OperationalError as error:  # Such as a lock or a right, which says nothing of the contents.
        raise WindwardError(f"{path} cannot be read: {error}.") from None
    except sqlite3.DatabaseError as error:
        return str(error)
    return None if result == "ok" else result.splitlines()[-1]


def move_aside(path: Path) -> Path:
    """Rename a damaged SQLite file, with its write-ahead log, and return the new path."""
    moved = path.with_name(f"damaged-{datetime.now(UTC):%Y%m%dT%H%M%S}-{path.name}")
    for ending in ("-shm", "-wal", ""):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{path}{ending}", f"{moved}{ending}")
    return moved


def keys_to_add(backup: Store, settings: Settings, given: Sequence[str]) -> list[str] | None:
    """Return the keys that the home must gain to read the backup's secrets, or None if no key at hand reads them."""
    with backup.read() as tx:
        tokens = rotation.sample(tx)
        offered = [*given, *backup_file.keys(tx)]
    if not tokens or _reads_any(cipher_for(settings).keys(), tokens):
        return [] if settings.core.fernet_key else offered
    if not _reads_any(offered, tokens):
        return None
    if settings.core.fernet_key:
        raise WindwardError(
            "Nothing was restored, since [core] fernet_key is not the backup's key. "
            "Add that key to the setting, or unset it."
        )
    return offered


def _reads_any(keys: Sequence[str], tokens: Iterable[bytes]) -> bool:
    if not keys:
        return False
    cipher = Cipher(Path(os.devnull), ",".join(keys))
    for token in tokens:
        with contextlib.suppress(WindwardError):
            cipher.decrypt(token, "It")
            return True
    return False


def restore(backup: Store, target: Store, settings: Settings) -> Contents:
    """Replace all that `target` holds, in one transaction. Files are written first, and none is overwritten."""
    contents, written = Contents(), list[str]()
    try:
        with backup.long_write() as tx:
            _restore_scratch_folders(tx, settings, contents)
            _restore_logs(tx, settings, target.backend.is_shared, contents)
            _restore_xcoms(tx, settings, target.backend.is_shared, contents, written)
            with target.read() as replaced:
                _follow_on_from(replaced, tx)
    except BaseException:
        for place in written:
            with contextlib.suppress(WindwardError):
                places.remove(place)
        raise
    copying.copy(backup, target, replace=True)
    return contents


def _restore_xcoms(
    tx: Transaction, settings: Settings, is_shared: bool, contents: Contents, written: list[str]
) -> None:
    stays_in_database = is_shared and not settings.storage.xcom_path
    owned = sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_not(None))
    for name, location in tx.execute(owned).all():
        if location != f"{blobs.IN_DATABASE}/{name}":
            # The backup only refers to the file.
            if not places.exists(places.resolved(settings.home, location)):
                contents.missing.append(places.resolved(settings.home, location))
            continue
        contents.xcoms += 1
        if stays_in_database:
            continue
        # A new name, since the installation that was backed up may still use the old file, and delete it.
        new_location = f"{settings.xcom_root}/{blobs.new_name()}"
        written.append(places.resolved(settings.home, new_location))
        places.write(written[-1], bytes(blobs.read_pieces(tx, name)))
        tx.execute(blob.update().where(blob.c.id == name).values(location=new_location))
        tx.execute(blob_piece.delete().where(blob_piece.c.blob == name))


def _restore_scratch_folders(tx: Transaction, settings: Settings, contents: Contents) -> None:
    for name in backup_file.folders(tx) - {backup_file.LOGS}:
        location = f"{settings.scratch_root}/{name}"
        _check_name(name)
        folder = places.resolved(settings.home, location)
        # Links come last, so that no file is written through one.
        for file in sorted(backup_file.files(tx, name), key=lambda file: stat.S_ISLNK(file.mode)):
            _check_name(file.name)
            places.create(f"{folder}/{file.name}", file.mode, _content(tx, file))
        tx.execute(scratch.update().where(scratch.c.id == name).values(location=location))
        contents.scratch_folders += 1


def _restore_logs(tx: Transaction, settings: Settings, is_shared: bool, contents: Contents) -> None:
    if backup_file.LOGS not in backup_file.folders(tx):
        return
    for file in backup_file.files(tx, backup_file.LOGS):
        _check_name(file.name)
        contents.logs += 1
        if any((folder / file.name).exists() for folder in settings.log_folders):
            continue
        if settings.keeps_logs_in_pieces(is_shared) and not logs.size(tx, file.name):
            add_log_pieces(tx, file.name, _content(tx, file))
        else:
            places.create(str(settings.log_folder / file.name), file.mode, _content(tx, file))
    # A log would be shown twice if its earlier folder were still read.
    tx.execute(log_folder.delete())
    if settings.logging.base_log_folder and not settings.log_url:
        logs.note_folder(tx, settings.log_folder)


def _content(tx: Transaction, file: backup_file.StoredFile) -> Iterator[bytes]:
    try:
        yield from backup_file.content(tx, file)
    except zlib.error:
        raise WindwardError(f"the backup's copy of {file.name} is damaged") from None


def _check_name(name: str) -> None:
    if {"", ".", ".."} & set(name.split("/")):
        raise WindwardError(f"The backup is damaged: it has a file named {name!r}. Restore another.")


def _follow_on_from(replaced: Transaction, tx: Transaction) -> None:
    """Keep ids rising past those of the replaced database, and list the files that only it owned for sweeping."""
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
