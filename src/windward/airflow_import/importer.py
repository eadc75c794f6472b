"""Run an import as one transaction, under the leader lock. The preview is that transaction before its commit."""

import asyncio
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
from windward.airflow_import import airflow_db, named_values, schedules
from windward.airflow_import.airflow_db import AirflowDatabase
from windward.airflow_import.airflow_db_3_4 import Airflow34Database
from windward.airflow_import.airflow_home import AirflowHome
from windward.airflow_import.history import EventImporter, RunImporter
from windward.airflow_import.job import ImportJob, ImportOptions, ImportState, OnProgress, Report
from windward.airflow_import.schedules import RunIndex
from windward.airflow_import.settings import SettingsFile, import_settings, replace_file
from windward.dag_processor import discovery
from windward.engine.state import Effects
from windward.model.errors import WindwardError
from windward.queries import lookups
from windward.scheduler import dag_sync
from windward.scheduler.messages import FileParsed, FileRemoved
from windward.scheduler.recovery import Recovery
from windward.scheduler.state import State
from windward.scheduler.step import OFFLINE, Step
from windward.settings import Settings, load_settings
from windward.settings.schema import Database
from windward.store import airflow_imports, auth, bulk_commands, cluster, leader_lock, variables_and_connections
from windward.store.db.backends import Backend, Sqlite, backend_from_settings, backend_from_url
from windward.store.db.database import Store, Transaction

_SETTINGS_FILE = "windward.cfg"


class _DeclinedError(Exception):
    """Raised to roll the transaction back after a dry run or a declined preview."""


def import_airflow(
    options: ImportOptions,
    confirm: Callable[[Report], bool] | None,
    on_progress: OnProgress = lambda *_: None,
    now: datetime | None = None,
) -> Report:
    """Import from Airflow, and commit only if `confirm` accepts the report. Without `confirm` it is a dry run."""
    settings, home = load_settings(), AirflowHome(options.home)
    theirs = _airflow_backend(options, home, settings)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="windward-")))
        snapshot = stack.enter_context(contextlib.ExitStack())
        connection = snapshot.enter_context(airflow_db.open_snapshot(theirs, scratch))
        schema = (home.get("database", "sql_alchemy_schema") or None) if theirs.is_shared else None
        revision = airflow_db.read_revision(connection, theirs, schema)
        queries = Airflow34Database if airflow_db.REVISIONS[revision] >= (3, 4) else AirflowDatabase
        source = queries(connection, theirs, schema, revision)
        report = Report(airflow=source.title, schema_version=source.revision, database=str(theirs))
        store = stack.enter_context(_open_store(settings, scratch, dry_run=confirm is None))
        with contextlib.suppress(_DeclinedError), contextlib.ExitStack() as files, store.long_write() as tx:
            epoch = cluster.take_leadership(tx, None, settings.scheduler.lease_timeout)
            step = _begin_step(tx, store, settings, now or datetime.now(UTC))
            state = msgspec.json.decode(airflow_imports.get_state(tx) or b"{}", type=ImportState)
            job = ImportJob(options, home, source, step, state, report, on_progress)
            file = SettingsFile(settings.home / _SETTINGS_FILE)
            _import_all(job, file, scratch / "home")
            snapshot.close()  # Do not hold Airflow's database while the user reads the preview.
            if not confirm or not confirm(report):
                raise _DeclinedError
            files.enter_context(replace_file(settings.home / _SETTINGS_FILE, file.content))
            if options.dags_folder:
                files.enter_context(replace_file(settings.dags_folder_pointer, os.fsencode(options.dags_folder)))
            detail = {"cut_over": options.cut_over, "database": report.database, **report.counts}
            auth.add_audit_entry(tx, step.now, client.local_user(), "import_airflow", detail=detail)
            cluster.fence(step.tx, epoch, step.state.counters)
            report.applied = True
    return report


def _import_all(job: ImportJob, file: SettingsFile, scratch: Path) -> None:
    step, state = job.step, job.state
    alive = None if job.options.ignore_heartbeat else schedules.live_heartbeat(job)
    if alive and job.options.cut_over:
        raise WindwardError(
            f"{alive}. Nothing was changed. Stop it, or let it end, and try again. "
            "If you know that it has stopped, add --ignore-heartbeat."
        )
    _add_source_notes(job)
    is_first = not state.database
    awaits = not job.options.cut_over and bool(alive or is_first or airflow_imports.awaits_cut_over(step.tx))
    state.since = job.options.since or state.since
    # Set before the DAG files are parsed, so that no new DAG starts unpaused.
    airflow_imports.put_state(step.tx, b"{}", awaits_cut_over=awaits or job.options.cut_over)
    import_settings(job, file)
    step.settings = _future_settings(file, job, scratch)
    named_values.import_variables_connections_and_pools(job)
    _parse_dag_folder(job, scratch)
    index = RunIndex(job)
    RunImporter(job, index).run()
    EventImporter(job, index).run()
    schedules.update_schedules(job, index, airflow_is_alive=bool(alive))
    named_values.import_state_stores(job)
    state.database = job.source.location
    airflow_imports.put_state(step.tx, msgspec.json.encode(state), awaits_cut_over=awaits)


def _airflow_backend(options: ImportOptions, home: AirflowHome, settings: Settings) -> Backend:
    if settings.home.resolve() == home.path.resolve():
        raise WindwardError(f"{home.path} is Airflow's home, which must stay as it is. Set WINDWARD_HOME to another.")
    if options.dags_folder and not options.dags_folder.is_dir():
        raise WindwardError(f"--dags-folder: {options.dags_folder} is not a folder. Give the one with the DAG files.")
    what = "--database" if options.database else "Airflow's sql_alchemy_conn"
    given = options.database or home.database()
    theirs = Sqlite(given) if isinstance(given, Path) else backend_from_url(given, Path.cwd(), what)
    if str(theirs) == str(backend_from_settings(settings)):
        raise WindwardError(f"{theirs} is both Airflow's database and Windward's. Give Windward one of its own.")
    return theirs


@contextlib.contextmanager
def _open_store(settings: Settings, scratch: Path, *, dry_run: bool) -> Iterator[Store]:
    """Open Windward's database and take the leader lock. A dry run with no home uses a temporary database."""
    is_new = dry_run and not Store.exists(settings)
    store = Store.scratch(scratch, settings) if is_new else Store.open(settings)
    with store, leader_lock.try_leader_lock(store, settings) as held:
        if not held:
            raise WindwardError(
                f"A Windward server or command is using {store.backend}, and the import needs exclusive access. "
                "Stop it, run the import, and start it again."
            )
        yield store


def _begin_step(tx: Transaction, store: Store, settings: Settings, now: datetime) -> Step:
    if bulk_commands.unfinished(tx):
        raise WindwardError("A bulk command is partly done. Start the server until it has finished, and import then.")
    state, effects = State(tx, settings), Effects(now, lambda: uuid.uuid4().hex)
    state.counters.sequence += 1
    step = Step(tx, effects, state, OFFLINE, settings, store.cipher, lookups.load_masker(tx, settings), {})
    Recovery(step).advance(step)  # An offline scheduler reads no runs, so one call is enough.
    return step


def _future_settings(file: SettingsFile, job: ImportJob, scratch: Path) -> Settings:
    """Return the settings as they will be after the import. `scratch` becomes a home with them, for runners."""
    current, folder = job.step.settings, job.options.dags_folder
    scratch.mkdir()
    (scratch / _SETTINGS_FILE).write_bytes(file.text.encode())
    if not folder and current.dags_folder_pointer.is_file():
        folder = current.dags_folder
    settings = load_settings(dags_folder=folder, environ={**os.environ, "WINDWARD_HOME": str(scratch)})
    return replace(settings, home=current.home)


def _parse_dag_folder(job: ImportJob, scratch: Path) -> None:
    """Parse the DAG folder in the home `scratch`, with the imported settings and Variables, which are not committed."""
    step, folder = job.step, job.step.settings.dags_folder
    job.report.dags_folder = str(folder)
    if any(bundle is None or (bundle and Path(bundle) != folder) for bundle in job.home.bundles()):
        job.note(f"Airflow has DAG bundles. Windward reads one folder: put their files in {folder}.")
    for notice in discovery.importer_notices(job.home.get).values():
        job.note(notice)
    if not folder.is_dir():
        job.note(f"The DAG folder {folder} does not exist. Give it with --dags-folder.")
        return
    job.on_progress("DAG files", 0, 0)
    core = replace(step.settings.core, dags_folder=str(folder), plugins_folder=str(step.settings.plugins_folder))
    settings = replace(step.settings, home=scratch, core=core, database=Database())
    with Store.scratch(scratch, settings) as store:
        with store.write() as tx:
            variables_and_connections.copy_all(step.tx, tx)
        messages = asyncio.run(client.parse_dag_folder(store, settings, None, None))
    parsed = [message for message in messages if isinstance(message, FileParsed)]
    for path in sorted(step.state.files.keys() - {message.result.path for message in parsed}):
        dag_sync.on_file_removed(step, FileRemoved(path))
    for message in sorted(parsed, key=lambda message: message.result.path):
        dag_sync.on_file_parsed(step, FileParsed(message.result, message.folder_dialects))
    for file in step.state.files.values():
        if file.error:
            job.note(step.masker.mask(f"{file.error.location or file.path} does not load: {file.error}"))
    job.on_progress("DAG files", len(parsed), len(parsed))


def _add_source_notes(job: ImportJob) -> None:
    if former := job.home.former_path:
        job.note(
            f"{job.home.file} was written for a home at {former}. The database that is read is {job.report.database}. "
            "If that is a copy, it cannot show what Airflow has done since, or whether it still runs."
        )
    if job.state.database and not job.is_same_source:
        job.note(f"The last import read {job.state.database}. Nothing that came from it is removed.")
