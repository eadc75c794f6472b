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

from windward.engine.turn import Turn
from windward.migrating import loading, schedules, snapshots, state_stores, vault
from windward.migrating import settings as their_settings
from windward.migrating.airflow_home import AirflowHome
from windward.migrating.events import Events
from windward.migrating.history import History
from windward.migrating.job import Job, Memo, OnProgress, Order
from windward.migrating.outlines import Survey
from windward.migrating.report import Report
from windward.migrating.settings_file import SettingsFile, replaced
from windward.migrating.source import Source
from windward.model.errors import WindwardError
from windward.scheduler import client, lease
from windward.scheduler.reading import queries
from windward.scheduler.restore import restore
from windward.scheduler.state import State
from windward.scheduler.step import Role, Step
from windward.settings import Settings, load_settings
from windward.store import audit, imports, ownership
from windward.store.backends import Backend, Sqlite, backend_at, backend_for
from windward.store.database import Store, Transaction

_SETTINGS_FILE = "windward.cfg"


class _DeclinedError(Exception):
    """Rolls the transaction back."""


def run(
    order: Order,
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
        connection = snapshot.enter_context(snapshots.opened(theirs, scratch))
        source = Source(connection, theirs, home.get("database", "sql_alchemy_schema") or None)
        report = Report(airflow=source.title, schema_version=source.revision, database=str(theirs))
        store = stack.enter_context(_our_store(settings, scratch, is_dry=agree is None))
        with contextlib.suppress(_DeclinedError), contextlib.ExitStack() as files, store.long_write() as tx:
            epoch = ownership.take_over(tx, None, settings.scheduler.lease_timeout)
            step = _step(tx, store, settings, now or datetime.now(UTC))
            memo = msgspec.json.decode(imports.memo(tx) or b"{}", type=Memo)
            job, file = (
                Job(order, home, source, step, memo, report, on_progress),
                SettingsFile(settings.home / _SETTINGS_FILE),
            )
            _bring_over(job, file, scratch / "home")
            snapshot.close()  # Airflow's database must not wait for a person.
            if not agree or not agree(report):
                raise _DeclinedError
            files.enter_context(replaced(settings.home / _SETTINGS_FILE, file.content))
            if order.dags_folder:
                files.enter_context(replaced(settings.folder_note, os.fsencode(order.dags_folder)))
            detail = {"cut_over": order.cut_over, "database": report.database, **report.counts}
            audit.record(tx, step.now, client.local_user(), "import_airflow", detail=detail)
            ownership.seal(step.flushed(), epoch, step.state.counters)
            report.applied = True
    return report


def _bring_over(job: Job, file: SettingsFile, scratch: Path) -> None:
    step, memo = job.step, job.memo
    alive = None if job.order.ignore_heartbeat else schedules.sign_of_life(job)
    if alive and job.order.cut_over:
        raise WindwardError(
            f"{alive}. Nothing was changed. Stop it, or let it end, and try again. "
            "If you know that it has stopped, add --ignore-heartbeat."
        )
    _tell_of_the_source(job)
    awaits = not job.order.cut_over and bool(alive or not memo.database or imports.awaits_cut_over(step.tx))
    memo.since = job.order.since or memo.since
    imports.put_memo(step.tx, b"{}", awaits_cut_over=awaits or job.order.cut_over)  # So that loading turns no DAG on.
    their_settings.choose(job, file)
    step.settings = _settings_with(file, job, scratch)
    vault.take_all(job)
    loading.load_folder(job, scratch)
    survey = Survey(job)
    History(job, survey).take_all()
    Events(job, survey).take_all()
    schedules.settle_all(job, survey, airflow_is_alive=bool(alive))
    state_stores.take_all(job)
    memo.database = job.source.place
    imports.put_memo(step.flushed(), msgspec.json.encode(memo), awaits_cut_over=awaits)


def _their_database(order: Order, home: AirflowHome, settings: Settings) -> Backend:
    if settings.home.resolve() == home.path.resolve():
        raise WindwardError(f"{home.path} is Airflow's home, which must stay as it is. Set WINDWARD_HOME to another.")
    if order.dags_folder and not order.dags_folder.is_dir():
        raise WindwardError(f"--dags-folder: {order.dags_folder} is not a folder. Give the one with the DAG files.")
    what = "--database" if order.database else "Airflow's sql_alchemy_conn"
    given = order.database or home.database()
    theirs = Sqlite(given) if isinstance(given, Path) else backend_at(given, Path.cwd(), what)
    if str(theirs) == str(backend_for(settings)):
        raise WindwardError(f"{theirs} is both Airflow's database and Windward's. Give Windward one of its own.")
    return theirs


@contextlib.contextmanager
def _our_store(settings: Settings, scratch: Path, *, is_dry: bool) -> Iterator[Store]:
    """A dry run does not even make a home."""
    is_new = is_dry and not Store.exists(settings)
    store = Store.scratch(scratch, settings) if is_new else Store.open(settings)
    with store, lease.try_lease(store, settings) as held:
        if not held:
            raise WindwardError(
                f"A Windward server or command is using {store.backend}, and the import needs it to itself. "
                "Stop that, import, and start it again."
            )
        yield store


def _step(tx: Transaction, store: Store, settings: Settings, now: datetime) -> Step:
    state, turn = State(tx, settings), Turn(now, lambda: uuid.uuid4().hex)
    state.counters.sequence += 1
    step = Step(tx, turn, state, Role.CLERK, settings, store.cipher, queries.known_secrets(tx, settings), {})
    restore(step)
    return step


def _settings_with(file: SettingsFile, job: Job, scratch: Path) -> Settings:
    """As they will be. `scratch` becomes a home that has them, for the processes that load DAG files."""
    old = job.step.settings
    scratch.mkdir()
    (scratch / _SETTINGS_FILE).write_bytes(file.text.encode())
    folder = job.order.dags_folder or (old.dags_folder if old.folder_note.is_file() else None)
    return replace(
        load_settings(dags_folder=folder, environ={**os.environ, "WINDWARD_HOME": str(scratch)}), home=old.home
    )


def _tell_of_the_source(job: Job) -> None:
    if former := job.home.former_path:
        job.report.notes.append(
            f"{job.home.file} was written for a home at {former}. The database that is read is {job.report.database}. "
            "If that is a copy, it cannot show what Airflow has done since, or whether it still runs."
        )
    if job.memo.database and not job.is_same_source:
        job.report.notes.append(f"The last import read {job.memo.database}. Nothing that came from it is removed.")
