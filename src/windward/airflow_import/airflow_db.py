"""Read Airflow's database through one consistent, read-only snapshot.

All SQL on Airflow's tables is here and in `airflow_db_3_4`.
Rows have Airflow 3's names, whichever version they come from.
"""

import contextlib
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.store.db.backends import LOCK_TIMEOUT, Backend, Sqlite

_SQLITE_SUFFIXES = ("", "-wal", "-journal")
#: Longer than the resolution of file times, so that a later write always changes a file's modification time.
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

#: A row of a query on Airflow's tables. Its attributes are the columns that the query selects.
Row = Any

#: Airflow's schema revisions, each with the first version that has it.
REVISIONS = {
    "405de8318b3a": (2, 7),
    "10b52ebd31f7": (2, 8),
    "88344c1d9134": (2, 8),
    "1949afb29106": (2, 9),
    "686269002441": (2, 9),
    "22ed7efa9da2": (2, 10),
    "5f2621c13b39": (2, 10),
    "29ce7909c52b": (3, 0),
    "fe199e1abd77": (3, 0),
    "cc92b33c6709": (3, 1),
    "509b94a1042d": (3, 1),
    "1d6611b6ab7c": (3, 2),
    "d2f4e1b3c5a7": (3, 3),
    "b4f1a7d2c903": (3, 4),
}
#: The types of Airflow's jobs that start or run tasks, each with its name in messages.
JOB_TYPES = {"SchedulerJob": "scheduler", "BackfillJob": "backfill", "LocalTaskJob": "task"}
PAGE_SIZE = 500
#: The `operator` of a loop's gate.
GATE_OPERATOR = "LoopGateOperator"
TRY_COLUMNS = ("task_id", "state", "try_number", "queued_dttm", "start_date", "end_date", "hostname")

_TASK_KEY = ("dag_id", "task_id", "run_id", "map_index")
_EVENT_SOURCE = ("source_dag_id", "source_run_id", "source_task_id", "source_map_index")
_TRY_COLUMNS = (TRY_COLUMNS[0], "map_index", *TRY_COLUMNS[1:])
#: Columns that were added after Airflow 2.7. They read as NULL in earlier versions.
_ADDED_IN = {
    "rendered_map_index": (2, 9),
    "run_after": (3, 0),
    "triggering_user_name": (3, 1),
    "partition_key": (3, 2),
    "partition_date": (3, 3),
    "asset_event_id": (3, 4),
}


class AirflowDatabase:
    """The queries on an Airflow database, of any version from 2.7 to 3.3."""

    def __init__(self, connection: sa.Connection, backend: Backend, schema: str | None, revision: str) -> None:
        self._connection, self.backend = connection, backend
        self._schema = schema
        self._tables: dict[str, sa.TableClause] = {}
        self.revision = revision
        self.version = REVISIONS[self.revision]
        self.dialect = Dialect(self.version[0])

    @property
    def title(self) -> str:
        """The Airflow version, as text for the report."""
        return "Airflow 2.10 or 2.11" if self.revision == "5f2621c13b39" else "Airflow {}.{}".format(*self.version)

    @property
    def location(self) -> str:
        """The database's address without the login, by which a later import recognizes it."""
        url = self.backend.url
        return f"{url.host or ''}:{url.port or ''}/{url.database}" if self.backend.is_shared else str(self.backend)

    def variables(self) -> list[Row]:
        """Return all Variables, with their values as stored."""
        return self._all(self._select("variable", "key", "val", "description", "is_encrypted"))

    def connections(self) -> list[Row]:
        """Return all connections, with their passwords and extras as stored."""
        fields = ("conn_id", "conn_type", "description", "host", "login", "password", "schema", "port", "extra")
        return self._all(self._select("connection", *fields, "is_encrypted", "is_extra_encrypted"))

    def pools(self) -> list[Row]:
        """Return all pools."""
        return self._all(self._select("slot_pool", "pool", "slots", "description", "include_deferred"))

    def dags(self) -> list[Row]:
        """Return all DAGs. `is_stale` means that Airflow no longer finds the DAG's file."""
        is_stale = self._column("dag", "is_stale") if self.dialect == 3 else sa.not_(self._column("dag", "is_active"))
        query = self._select("dag", "dag_id", "is_paused", "fileloc", "next_dagrun")
        return self._all(query.add_columns(is_stale.label("is_stale")))

    def heartbeats(self) -> list[Row]:
        """Return the last heartbeats of the schedulers, backfills and tasks that are recorded as running."""
        query = self._select("job", "job_type", "hostname", "latest_heartbeat").filter_by(state="running")
        found = self._all(query.where(self._column("job", "job_type").in_(JOB_TYPES)))
        if self.dialect == 3:
            heartbeat = self._column("task_instance", "last_heartbeat_at").label("latest_heartbeat")
            query = self._select("task_instance", "hostname").filter_by(state="running")
            found += self._all(query.add_columns(heartbeat, sa.literal("LocalTaskJob").label("job_type")))
        return found

    def log_templates(self) -> dict[int, str]:
        """Return the templates for log file names, by id."""
        return {row.id: row.filename for row in self._all(self._select("log_template", "id", "filename"))}

    def count(self, table: str) -> int:
        """Return the number of rows in a table."""
        return int(self._all(sa.select(sa.func.count()).select_from(self._table(table)))[0][0])

    def run_outlines(self) -> Iterator[Row]:
        """Stream the ids, dates and states of all runs, oldest first. No other query can run until the end."""
        date = sa.func.coalesce(self._column("dag_run", "logical_date"), self._column("dag_run", "run_after"))
        return self._stream(self._runs().order_by(date, self._column("dag_run", "id")), 2000)

    def run_pages(self) -> Iterator[list[Row]]:
        """Yield all runs with their conf and note, a page at a time."""
        more = ("queued_at", "start_date", "end_date", "conf", "triggering_user_name", "log_template_id")
        key, note = self._column("dag_run", "id"), self._table("dag_run_note")
        query = self._runs(*more).add_columns(self._column("dag_run_note", "content").label("note"))
        return self._pages(query.outerjoin_from(self._table("dag_run"), note, note.c.dag_run_id == key), key)

    def task_counts(self, runs: Collection[int]) -> dict[int, int]:
        """Return the number of task instances in each of these runs."""
        query = self._select_instances(runs).add_columns(sa.func.count()).group_by(self._column("dag_run", "id"))
        return dict(self._all(query))

    def tasks(self, runs: Collection[int]) -> list[Row]:
        """Return the task instances of these runs, with their notes and map lengths."""
        fields = (*_TRY_COLUMNS, "max_tries", "operator", "next_method", "rendered_map_index")
        task, note, lengths = map(self._table, ("task_instance", "task_instance_note", "task_map"))
        query = self._select_instances(runs).add_columns(*self._select("task_instance", *fields).selected_columns)
        query = query.outerjoin(note, note.c.ti_id == task.c.id if self.dialect == 3 else _same_task(note, task))
        query = query.outerjoin(lengths, _same_task(lengths, task))
        return self._all(query.add_columns(note.c.content.label("note"), lengths.c.length))

    def earlier_tries(self, runs: Collection[int]) -> list[Row]:
        """Return the earlier tries of these runs' task instances, which Airflow keeps since 2.10."""
        if self.version < (2, 10):
            return []
        # Join through the task instance, since Airflow 2 has no index on the history by run.
        history = self._table("task_instance_history")
        query = self._select_instances(runs).join(history, _same_task(history, self._table("task_instance")))
        return self._all(query.add_columns(*self._select("task_instance_history", *_TRY_COLUMNS).selected_columns))

    def left_out(self, runs: Collection[int]) -> dict[str, int]:
        """Count what Airflow keeps about these runs and Windward has no place for, by its description."""
        return {}

    def xcoms(self, runs: Collection[int]) -> Iterator[Row]:
        """Stream the XComs of these runs. No other query can run until the end."""
        query = self._select("xcom", "dag_run_id", "task_id", "map_index", "key", "timestamp", "value")
        return self._stream(query.where(self._column("xcom", "dag_run_id").in_(runs)), 50)

    def assets(self) -> dict[int, Row]:
        """Return all assets, by id."""
        name = self._column("asset", "name" if self.dialect == 3 else "uri").label("name")
        return {row.id: row for row in self._all(self._select("asset", "id", "uri").add_columns(name))}

    def asset_states(self) -> list[Row]:
        """Return the values in the state stores of assets."""
        query = self._select("asset_state_store", "asset_id", "key", "value", "updated_at")
        return self._all(query.add_columns(sa.null().label("expires_at")))

    def task_states(self) -> list[Row]:
        """Return the values in the state stores of tasks."""
        return self._all(self._select("task_state_store", *_TASK_KEY, "key", "value", "updated_at", "expires_at"))

    def event_pages(self) -> Iterator[list[Row]]:
        """Yield all asset events, a page at a time."""
        query = self._select("asset_event", "id", "asset_id", "extra", "timestamp", "partition_key", *_EVENT_SOURCE)
        return self._pages(query, self._column("asset_event", "id"))

    def aliases(self, events: Collection[int]) -> list[Row]:
        """Return (event id, alias name) for each alias that one of these events was emitted through."""
        if self.version < (2, 10):
            return []
        link, alias = self._table("asset_alias_asset_event"), self._table("asset_alias")
        query = sa.select(link.c.event_id, alias.c.name).join(alias, alias.c.id == link.c.alias_id)
        return self._all(query.where(link.c.event_id.in_(events)))

    def triggered_runs(self, events: Collection[int]) -> list[Row]:
        """Return the runs that these events triggered."""
        link, run = self._table("dagrun_asset_event"), self._table("dag_run")
        query = sa.select(link.c.event_id, run.c.dag_id, run.c.run_id).join(run, run.c.id == link.c.dag_run_id)
        return self._all(query.where(link.c.event_id.in_(events)).order_by(run.c.id))

    def asset_queue(self) -> list[Row]:
        """Return the assets that have been updated since each consumer's last run, from 3.4 on with their events."""
        columns = ("asset_id", "target_dag_id", "created_at", "asset_event_id")
        return self._all(self._select("asset_dag_run_queue", *columns))

    def placeholder_event(self, entry: Row) -> Row:
        """Return a made-up event for a queue entry whose real events have been deleted."""
        blank = ("extra", "partition_key", *_EVENT_SOURCE)
        known = {"id": -entry.asset_id, "asset_id": entry.asset_id, "timestamp": str(entry.created_at)}
        columns = [sa.literal(value).label(name) for name, value in known.items()]
        return self._all(sa.select(*columns, *(sa.null().label(name) for name in blank)))[0]

    def events_in_open_partitions(self) -> list[Row]:
        """Return (event id, consumer DAG id) for each event in a partition that has no run yet."""
        if self.version < (3, 2):
            return []
        log, partition = self._table("partitioned_asset_key_log"), self._table("asset_partition_dag_run")
        query = sa.select(log.c.asset_event_id, log.c.target_dag_id).distinct()
        query = query.join(partition, partition.c.id == log.c.asset_partition_dag_run_id)
        return self._all(query.where(partition.c.created_dag_run_id.is_(None)))

    def _runs(self, *more: str) -> sa.Select[Any]:
        dates = ("logical_date", "run_after", "data_interval_start", "data_interval_end", "partition_date")
        return self._select("dag_run", "id", "dag_id", "run_id", "run_type", "state", "partition_key", *dates, *more)

    def _select_instances(self, runs: Collection[int]) -> sa.Select[Any]:
        run, task = self._table("dag_run"), self._table("task_instance")
        same_run = (task.c.dag_id == run.c.dag_id) & (task.c.run_id == run.c.run_id)
        return sa.select(run.c.id.label("run")).select_from(run).join(task, same_run).where(run.c.id.in_(runs))

    def _pages(self, query: sa.Select[Any], key: sa.ColumnElement[Any]) -> Iterator[list[Row]]:
        query = query.order_by(key).limit(PAGE_SIZE)
        page = self._all(query)
        while page:
            yield page
            page = self._all(query.where(key > page[-1].id))

    def _select(self, table: str, *names: str) -> sa.Select[Any]:
        return sa.select(*(self._column(table, name).label(name) for name in names)).select_from(self._table(table))

    def _column(self, table: str, name: str) -> sa.ColumnElement[Any]:
        if (column := self._table(table).c.get(self._airflow_name(name))) is not None:
            return column
        if self.version < _ADDED_IN.get(name, (0, 0)):
            return sa.null()
        raise WindwardError(
            f"{self.backend} has no column {self._airflow_name(table)}.{self._airflow_name(name)}, though its schema "
            f"version is that of {self.title}. Finish or undo the upgrade with Airflow's own `airflow db`."
        )

    def _table(self, name: str) -> sa.TableClause:
        if name not in self._tables:
            table = sa.table(self._airflow_name(name), schema=self._schema)
            with _translate_errors(self.backend):
                names = self._connection.execute(sa.select(sa.text("*")).select_from(table).limit(0)).keys()
            self._tables[name] = sa.table(table.name, *map(sa.column, names), schema=self._schema)
        return self._tables[name]

    def _airflow_name(self, name: str) -> str:
        """Return the name that this version of Airflow has for one of Airflow 3's tables or columns."""
        return name if self.dialect == 3 else name.replace("asset", "dataset").replace("logical_", "execution_")

    def _all(self, query: sa.Select[Any]) -> list[Row]:
        with _translate_errors(self.backend):
            return list(self._connection.execute(query))

    def _stream(self, query: sa.Select[Any], batch_size: int) -> Iterator[Row]:
        query = query.execution_options(yield_per=batch_size)
        with _translate_errors(self.backend), self._connection.execute(query) as rows:
            yield from rows


def read_revision(connection: sa.Connection, backend: Backend, schema: str | None) -> str:
    """Return the database's schema revision. Raise if it is not one of `REVISIONS`."""
    with _translate_errors(backend):
        inspector = sa.inspect(connection)
        if not all(inspector.has_table(table, schema) for table in ("alembic_version", "dag_run")):
            raise WindwardError(f"{backend} does not have Airflow's tables. Give their URL with --database.")
        query = sa.select(sa.table("alembic_version", sa.column("version_num"), schema=schema))
        found = [str(revision) for revision in connection.scalars(query)]
    if len(found) != 1 or found[0] not in REVISIONS:
        raise WindwardError(
            f"{backend} has the schema version {', '.join(map(repr, found)) or 'none'}, which is not that "
            "of Airflow 2.7 to 3.4. If it is older or half upgraded, run `airflow db migrate` with one of those. "
            "If it is newer, upgrade Windward."
        )
    return found[0]


@contextlib.contextmanager
def open_snapshot(backend: Backend, scratch: Path) -> Iterator[sa.Connection]:
    """Yield a read-only connection to a snapshot. Values are as the driver returns them, and JSON is not decoded."""
    engine = _engine(backend, scratch)
    with contextlib.ExitStack() as stack:
        stack.callback(engine.dispose)
        with _translate_errors(backend):
            try:
                connection = stack.enter_context(engine.connect())
            except TypeError as error:  # The URL has an option that is meant for another driver.
                raise WindwardError(
                    f"The URL of {backend} cannot be used: {error}. Give --database without that option."
                ) from None
            for statement in _BEGIN[engine.name]:
                connection.exec_driver_sql(statement)
        yield connection


@contextlib.contextmanager
def _translate_errors(backend: Backend) -> Iterator[None]:
    try:
        yield
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        cause = backend.cause(getattr(error, "orig", error))
        raise WindwardError(
            f"Airflow's database {backend} cannot be read: {cause}. Fix that, or give another URL with --database."
        ) from None


def _engine(backend: Backend, scratch: Path) -> sa.Engine:
    if isinstance(backend, Sqlite):
        with _translate_errors(backend):
            copy = _copy_sqlite_file(backend.path, scratch / "airflow.db")
        return sa.create_engine("sqlite://", creator=lambda: _connect(copy), poolclass=sa.NullPool)
    options = {"poolclass": sa.NullPool, "hide_parameters": True}
    arguments = {"autocommit": True, "connect_timeout": LOCK_TIMEOUT}
    if backend.url.get_backend_name() == "mysql":
        return sa.create_engine(backend.url, connect_args=arguments | {"charset": "utf8mb4"}, **options)
    # Behind PgBouncer, a prepared statement would stay in a session that other clients get.
    options["connect_args"] = arguments | {"client_encoding": "utf8", "prepare_threshold": None}
    return sa.create_engine(backend.url, json_deserializer=bytes, use_native_hstore=False, **options)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    # Invalid UTF-8 is kept, so that an error can name its row.
    connection.text_factory = lambda data: data.decode(errors="surrogateescape")
    return connection


def _copy_sqlite_file(path: Path, copy: Path) -> Path:
    """Copy a SQLite database. Opening the original would leave -wal and -shm files, or block Airflow's writes."""
    try:
        path = path.resolve(strict=True)
        before = _file_versions(path)
        time.sleep(_TICK_SECONDS)
        shutil.copyfile(path, copy)
        for suffix in _SQLITE_SUFFIXES[1:]:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
    except OSError as error:
        copy_began = path.is_file() and copy.exists()
        fix = "Set TMPDIR to a disk with room" if copy_began else "Give Airflow's home, or --database"
        raise WindwardError(f"Airflow's database {path} cannot be read: {error.strerror}. {fix}.") from None
    if _file_versions(path) == before:
        return copy
    # Airflow is writing, so only SQLite's own locks can give a consistent copy.
    copy = copy.with_suffix(".live")
    live = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=LOCK_TIMEOUT)
    with contextlib.closing(live), contextlib.closing(sqlite3.connect(copy)) as target:
        live.execute("BEGIN")
        live.execute("SELECT count(*) FROM sqlite_master")  # Takes the lock with a timeout, which `backup` lacks.
        live.backup(target)
    return copy


def _file_versions(path: Path) -> dict[str, object]:
    versions: dict[str, object] = {}
    for suffix in _SQLITE_SUFFIXES:
        with contextlib.suppress(FileNotFoundError):
            status = Path(f"{path}{suffix}").stat()
            versions[suffix] = status.st_ino, status.st_size, status.st_mtime_ns
    return versions


def _same_task(one: sa.TableClause, other: sa.TableClause) -> sa.ColumnElement[bool]:
    return sa.and_(*(one.c[name] == other.c[name] for name in _TASK_KEY))
