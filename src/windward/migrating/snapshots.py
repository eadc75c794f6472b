"""One read-only view of Airflow's database, as it was at one moment."""

import contextlib
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.backends import BUSY_SECONDS, Backend, Sqlite

_COMPANIONS = ("", "-wal", "-journal")
#: Longer than a tick of the clock that stamps files, so that a later write cannot leave a stamp as it was.
_TICK_SECONDS = 0.02
_BEGIN = {
    "sqlite": ["BEGIN"],
    "postgresql": [
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        "SET LOCAL TimeZone = UTC; SET LOCAL DateStyle = ISO",
        "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0",
    ],
    "mysql": [
        "SET time_zone = '+00:00', net_write_timeout = 3600, wait_timeout = 86400",
        "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
    ],
}


@contextlib.contextmanager
def opened(backend: Backend, scratch: Path) -> Iterator[sa.Connection]:
    """Values come as the driver gives them, and JSON as text."""
    engine = _engine(backend, scratch)
    with contextlib.ExitStack() as stack:
        stack.callback(engine.dispose)
        with blamed_on(backend):
            try:
                connection = stack.enter_context(engine.connect())
            except TypeError as error:  # An option of another driver.
                raise WindwardError(
                    f"The URL of {backend} cannot be used: {error}. Give --database without that."
                ) from None
            for statement in _BEGIN[engine.name]:
                connection.exec_driver_sql(statement)
        yield connection


@contextlib.contextmanager
def blamed_on(backend: Backend) -> Iterator[None]:
    try:
        yield
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        cause = backend.cause(getattr(error, "orig", error))
        raise WindwardError(
            f"Airflow's database {backend} cannot be read: {cause}. Check that, or give another URL with --database."
        ) from None


def _engine(backend: Backend, scratch: Path) -> sa.Engine:
    if isinstance(backend, Sqlite):
        with blamed_on(backend):
            copy = _copied(backend.path, scratch / "airflow.db")
        return sa.create_engine("sqlite://", creator=lambda: _connect(copy), poolclass=sa.NullPool)
    options = {"poolclass": sa.NullPool, "hide_parameters": True}
    arguments = {"autocommit": True, "connect_timeout": BUSY_SECONDS}
    if backend.url.get_backend_name() == "mysql":
        return sa.create_engine(backend.url, connect_args=arguments | {"charset": "utf8mb4"}, **options)
    return sa.create_engine(
        backend.url,
        # Behind PgBouncer, a prepared statement would stay in a session that other clients get.
        connect_args=arguments | {"client_encoding": "utf8", "prepare_threshold": None},
        json_deserializer=bytes,
        use_native_hstore=False,
        **options,
    )


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    connection.text_factory = lambda data: data.decode(errors="surrogateescape")  # So that a bad row can be named.
    return connection


def _copied(path: Path, copy: Path) -> Path:
    """Opening the file itself would leave -wal and -shm files beside it, or keep Airflow from writing for long."""
    try:
        path = path.resolve(strict=True)
        before = _stamps(path)
        time.sleep(_TICK_SECONDS)
        shutil.copyfile(path, copy)
        for ending in _COMPANIONS[1:]:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{ending}", f"{copy}{ending}")
    except OSError as error:
        fix = (
            "Set TMPDIR to a disk with room"
            if path.is_file() and copy.exists()
            else "Give Airflow's home, or --database"
        )
        raise WindwardError(f"Airflow's database {path} cannot be read: {error.strerror}. {fix}.") from None
    if _stamps(path) == before:
        return copy
    # Airflow is writing, so only SQLite's own locks can give a whole copy.
    copy = copy.with_suffix(".live")
    live = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=BUSY_SECONDS)
    with contextlib.closing(live), contextlib.closing(sqlite3.connect(copy)) as target:
        live.execute("BEGIN")
        live.execute("SELECT count(*) FROM sqlite_master")  # Unlike the backup, this does not wait for ever.
        live.backup(target)
    return copy


def _stamps(path: Path) -> dict[str, object]:
    stamps: dict[str, object] = {}
    for ending in _COMPANIONS:
        with contextlib.suppress(FileNotFoundError):
            status = Path(f"{path}{ending}").stat()
            stamps[ending] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps
