"""The import, as one transaction under the scheduler's lease. Its preview is that transaction, not yet committed."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from windward import client
from windward.airflow_import import airflow_db, dag_graphs, named_values, schedules
from windward.airflow_import import settings as their_settings
from windward.airflow_import.airflow_db import AirflowDatabase
from windward.airflow_import.airflow_home import AirflowHome
from windward.airflow_import.asset_events import EventImporter
from windward.airflow_import.history import RunImporter
from windward.airflow_import.job import ImportJob, ImportOptions, ImportState, OnProgress, Report
from windward.airflow_import.schedules import RunIndex
from windward.airflow_import.settings import SettingsFile, replace_file
from windward.engine.state import Effects
from windward.model.errors import WindwardError
from windward.queries import lookups
from windward.scheduler.recovery import recover
from windward.scheduler.state import State
from windward.scheduler.step import OFFLINE, Step
from windward.settings import Settings, load_settings
from windward.store import airflow_imports, auth, cluster, leader_lock
from windward.store.db.backends import Backend, Sqlite, backend_from_settings, backend_from_url
from windward.store.db.database import Store, Transaction

_SETTINGS_FILE = "windward.cfg"


class _DeclinedError(Exception):
    """Rolls the transaction back."""


def import_airflow(
    order: ImportOptions,
    agree: Callable[[Report], bool] | None,
    on_progress: OnProgress = lambda *_: None,
    now: datetime | None = None,
) -> Report:
    """Nothing is kept unless `agree` says so. Without one it is a dry run."""
    settings, home = load_settings(), AirflowHome(order.home)
    theirs = _their_database(order, home, settings)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="windward-")))
        snapshot = stack.enter_context(contextlib.ExitStack())
        connection = snapshot.enter_context(airflow_db.open_snapshot(theirs, scratch))
        source = AirflowDatabase(connection, theirs, home.get("database", "sql_alchemy_schema") or None)
        report = Report(airflow=source.title, schema_version=source.revision, database=str(theirs))
        store = stack.enter_context(_our_store(settings, scratch, is_dry=agree is None))
        with contextlib.suppress(_DeclinedError), contextlib.ExitStack() as files, store.long_write() as tx:
            epoch = cluster.take_leadership(tx, None, settings.scheduler.lease_timeout)
            step = _step(tx, store, settings, now or datetime.now(UTC))
            memo = msgspec.json.decode(airflow_imports.get_state(tx) or b"{}", type=ImportState)
            job, file = (
                ImportJob(order, home, source, step, memo, report, on_progress),
                SettingsFile(settings.home / _SETTINGS_FILE),
            )
            _bring_over(job, file, scratch / "home")
            snapshot.close()  # Airflow's database must not wait for a person.
            if not agree or not agree(report):
                raise _DeclinedError
            files.enter_context(replace_file(settings.home / _SETTINGS_FILE, file.content))
            if order.dags_folder:
                files.enter_context(replace_file(settings.dags_folder_pointer, os.fsencode(order.dags_folder)))
            detail = {"cut_over": order.cut_over, "database": report.database, **report.counts}
            auth.add_audit_entry(tx, step.now, client.local_user(), "import_airflow", detail=detail)
            cluster.fence(step.tx, epoch, step.state.counters)
            report.applied = True
    return report


def _bring_over(job: ImportJob, file: SettingsFile, scratch: Path) -> None:
    step, memo = job.step, job.memo
    alive = None if job.order.ignore_heartbeat else schedules.live_heartbeat(job)
    if alive and job.order.cut_over:
        raise WindwardError(
            f"{alive}. Nothing was changed. Stop it, or let it end, and try again. "
            "If you know that it has stopped, add --ignore-heartbeat."
        )
    _tell_of_the_source(job)
    awaits = not job.order.cut_over and bool(alive or not memo.database or airflow_imports.awaits_cut_over(step.tx))
    memo.since = job.order.since or memo.since
    airflow_imports.put_state(
        step.tx, b"{}", awaits_cut_over=awaits or job.order.cut_over
    )  # So that loading turns no DAG on.
    their_settings.import_settings(job, file)
    step.settings = _settings_with(file, job, scratch)
    named_values.import_variables_connections_and_pools(job)
    dag_graphs.parse_dag_folder(job, scratch)
    survey = RunIndex(job)
    RunImporter(job, survey).take_all()
    EventImporter(job, survey).take_all()
    schedules.update_schedules(job, survey, airflow_is_alive=bool(alive))
    named_values.import_state_stores(job)
    memo.database = job.source.place
    airflow_imports.put_state(step.tx, msgspec.json.encode(memo), awaits_cut_over=awaits)


def _their_database(order: ImportOptions, home: AirflowHome, settings: Settings) -> Backend:
    if settings.home.resolve() == home.path.resolve():
        raise WindwardError(f"{home.path} is Airflow's home, which must stay as it is. Set WINDWARD_HOME to another.")
    if order.dags_folder and not order.dags_folder.is_dir():
        raise WindwardError(f"--dags-folder: {order.dags_folder} is not a folder. Give the one with the DAG files.")
    what = "--database" if order.database else "Airflow's sql_alchemy_conn"
    given = order.database or home.database()
    theirs = Sqlite(given) if isinstance(given, Path) else backend_from_url(given, Path.cwd(), what)
    if str(theirs) == str(backend_from_settings(settings)):
        raise WindwardError(f"{theirs} is both Airflow's database and Windward's. Give Windward one of its own.")
    return theirs


@contextlib.contextmanager
def _our_store(settings: Settings, scratch: Path, *, is_dry: bool) -> Iterator[Store]:
    """A dry run does not even make a home."""
    is_new = is_dry and not Store.exists(settings)
    store = Store.scratch(scratch, settings) if is_new else Store.open(settings)
    with store, leader_lock.try_leader_lock(store, settings) as held:
        if not held:
            raise WindwardError(
                f"A Windward server or command is using {store.backend}, and the import needs it to itself. "
                "Stop that, import, and start it again."
            )
        yield store


def _step(tx: Transaction, store: Store, settings: Settings, now: datetime) -> Step:
    state, effects = State(tx, settings), Effects(now, lambda: uuid.uuid4().hex)
    state.counters.sequence += 1
    step = Step(tx, effects, state, OFFLINE, settings, store.cipher, lookups.load_masker(tx, settings), {})
    recover(step)
    return step


def _settings_with(file: SettingsFile, job: ImportJob, scratch: Path) -> Settings:
    """As they will be. `scratch` becomes a home that has them, for the processes that load DAG files."""
    old = job.step.settings
    scratch.mkdir()
    (scratch / _SETTINGS_FILE).write_bytes(file.text.encode())
    folder = job.order.dags_folder or (old.dags_folder if old.dags_folder_pointer.is_file() else None)
    return replace(
        load_settings(dags_folder=folder, environ={**os.environ, "WINDWARD_HOME": str(scratch)}), home=old.home
    )


def _tell_of_the_source(job: ImportJob) -> None:
    if former := job.home.former_path:
        job.report.notes.append(
            f"{job.home.file} was written for a home at {former}. The database that is read is {job.report.database}. "
            "If that is a copy, it cannot show what Airflow has done since, or whether it still runs."
        )
    if job.memo.database and not job.is_same_source:
        job.report.notes.append(f"The last import read {job.memo.database}. Nothing that came from it is removed.")
