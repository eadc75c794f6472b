import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from windward import client
from windward.cli import home, import_export, options, output, previews
from windward.logs.reader import read_log
from windward.logs.writer import remove_logs
from windward.model.errors import NotFoundError, WindwardError
from windward.protocol.commands import PruneRuns, RepairRows, RotateKey
from windward.queries import formatting
from windward.queries.log_reader import LogReader
from windward.secrets.cipher import KEY_FILE, read_keys
from windward.secrets.masking import mask_url_passwords
from windward.server import leader_lock
from windward.settings import Settings, load_settings
from windward.store import auth, backup, cluster, logs, retention
from windward.store.db import copying, database, quarantine
from windward.store.db.backends import SQLITE_FILE, Backend, Sqlite, backend_from_settings, backend_from_url
from windward.store.db.database import Store, cipher_for

command = options.Group("db", help="Back up, restore, copy, clean, repair and upgrade the database.")


@command.command()
def migrate() -> None:
    """Create the database, or bring it up to this version. Any other command does so too."""
    with home.opened() as here:
        print(f"The database {here.store.backend} is up to date.")


@command.command("backup")
@click.argument("file", type=options.PATH)
@click.option("--include-key", is_flag=True, help="Add the key. Whoever has the file can then read every secret.")
@click.option(
    "--exclude", type=click.Choice([backup.LOGS, backup.SCRATCH]), multiple=True, help="Leave these out. Repeatable."
)
def back_up(file: Path, include_key: bool, exclude: tuple[str, ...]) -> None:
    """Write the database, large XComs, logs and scratch folders to one new file. The server may be running."""
    with home.opened() as here:
        settings = here.settings
        contents = backup.back_up(here.store, settings, file, exclude=exclude, include_key=include_key)
    print(f"Backed up {_described(contents)} to {file}.")
    _note_missing(contents)
    if include_key:
        output.note("The backup holds the key to its secrets. Keep it as you would a password.")
    else:
        key = "[core] fernet_key" if settings.core.fernet_key else settings.home / KEY_FILE
        output.note(f"A restore also needs the key, which is not in the backup. Keep a copy of {key} apart from it.")


@command.command("restore")
@click.argument("file", type=options.PATH)
@click.option("--key-file", type=options.PATH, help="The fernet.key of the home that was backed up.")
@click.option("--without-key", is_flag=True, help="Restore although the key is lost, so that no secret can be read.")
@options.yes
def restore_backup(file: Path, key_file: Path | None, without_key: bool, yes: bool) -> None:
    """Restore a backup into the configured database, whichever kind it came from. Stop the servers first."""
    settings, given_keys = load_settings(), read_keys(key_file) if key_file else []
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(backup.open_backup(file, settings))
        keys = backup.keys_to_add(source, settings, given_keys)
        if keys is None and not without_key:
            raise WindwardError(
                f"Nothing was restored, since the secrets in {file} are under another key. Give the {KEY_FILE} "
                "of the time of the backup with --key-file. If that is lost, --without-key restores the rest."
            )
        _move_aside_if_damaged(settings, yes=yes)
        target = stack.enter_context(Store.open(settings))
        stack.enter_context(_sole_use(target, settings))
        with target.read() as tx:
            has_data = copying.table_with_data(tx)
        if has_data:
            previews.confirm("replace", f"all that {target.backend} holds", yes=yes)
        if keys:
            target.cipher.include_keys(keys)
        contents = backup.restore(source, target, settings)
        home.Home(settings, target).sweep()
    print(f"Restored {_described(contents)} from {file}.")
    _note_missing(contents)
    output.note("A server will now run what was unfinished at the time of the backup, and what has fallen due since.")


def _move_aside_if_damaged(settings: Settings, *, yes: bool) -> None:
    backend = backend_from_settings(settings)
    if not isinstance(backend, Sqlite) or not backup.integrity_error(backend.path):
        return
    with Store(backend, settings.home, cipher_for(settings)) as damaged, _sole_use(damaged, settings):
        previews.confirm("replace", f"{backend}, which is damaged", yes=yes)
        output.note(f"The damaged database is now {backup.rename_damaged_file(backend.path)}.")


@contextlib.contextmanager
def _sole_use(store: Store, settings: Settings) -> Iterator[None]:
    with leader_lock.try_leader_lock(store, settings) as held:
        if not held:
            raise WindwardError(f"A server or a command is using {store.backend}. Stop it first.")
        yield


def _described(contents: backup.BackupContents) -> str:
    counts = [(contents.xcoms, "large XCom"), (contents.logs, "log"), (contents.scratch_folders, "scratch folder")]
    *first, last = ["the database", *(formatting.pluralize(count, what) for count, what in counts if count)]
    return f"{', '.join(first)} and {last}" if first else last


def _note_missing(contents: backup.BackupContents) -> None:
    if contents.missing:
        places = import_export.named([mask_url_passwords(place) for place in contents.missing])
        output.note(f"These files of XComs or logs are missing: {places}. Put them back, or clear their tasks.")


@command.command()
@click.argument("url", required=False)
@click.option("--to", metavar="URL", help="The same as the argument.")
def copy(url: str | None, to: str | None) -> None:
    """Copy the home's SQLite database to an empty one on PostgreSQL or MySQL: at URL, or else the configured one."""
    if url and to and url != to:
        raise click.UsageError("Give the target once: as an argument, or with --to.")
    settings = load_settings()
    origin, destination = _ends_of_copy(settings, url or to)
    with Store.open(settings, origin) as source, leader_lock.try_leader_lock(source, settings) as held:
        if not held:
            raise WindwardError(f"A server or a command is using {origin}. Stop it first, so that nothing is missed.")
        with Store.open(settings, destination) as target:
            rows = copying.copy_database(source, target, _tell_of_table)
    print(f"Copied {rows:,} rows to {destination}, and read each back. {origin} is as it was.")
    output.note("Set [database] sql_alchemy_conn to use it. Keep this home, which has the key and the logs so far.")


def _ends_of_copy(settings: Settings, url: str | None) -> tuple[Sqlite, Backend]:
    configured = backend_from_settings(settings)
    origin = configured if isinstance(configured, Sqlite) else Sqlite(settings.home / SQLITE_FILE)
    destination = backend_from_url(url, settings.home, "The target") if url else configured
    if not destination.is_shared:
        raise WindwardError(
            "Give a target on PostgreSQL or MySQL, as in `windward db copy postgresql://user:password@host/windward`. "
            "For a copy in a file, use `windward db backup`."
        )
    if not origin.path.exists():
        raise WindwardError(f"{origin} does not exist. Set WINDWARD_HOME to the home that is to be copied.")
    if database.read_database_pointer(settings) not in (str(origin), str(destination)):
        database._check_default_is_current(settings)
    return origin, destination


def _tell_of_table(name: str, rows: int) -> None:
    if rows:
        print(f"{rows:12,}  {name}", flush=True)


@command.command()
@click.option("--clean-before-timestamp", "--before", "before", type=options.DATE, required=True)
@click.option("--dag-id", "dag_ids", multiple=True, help="Only this DAG's runs. Repeatable.")
@options.dry_run
@options.yes
@options.without_effect("--skip-archive")
def clean(before: datetime, dag_ids: tuple[str, ...], dry_run: bool, yes: bool) -> None:
    """Delete the runs that ended before a date, with their files. Each DAG keeps the last, and the last success."""
    with home.opened() as here:
        for dag_id in dag_ids:
            here.dag(dag_id)
        with here.read() as tx:
            doomed = formatting.pluralize(len(retention.prunable_runs(tx, before, dag_ids, None)), "run")
        doomed += ", and older asset events and audit entries" * (not dag_ids)
        if dry_run:
            print(f"This would delete {doomed}.")
            return
        previews.confirm("delete", doomed, yes=yes)
        deleted = 0
        while (batch := here.send(PruneRuns(before, dag_ids))).runs:
            remove_logs(here.settings.log_folders, batch.logs)
            deleted += batch.runs
        here.sweep()
    print(f"Deleted {formatting.pluralize(deleted, 'run')}.")


@command.command()
@options.dry_run
@options.yes
def repair(dry_run: bool, yes: bool) -> None:
    """List the stored values that cannot be read, and replace them. An unfinished run that has one fails."""
    with home.opened() as here:
        with here.read() as tx:
            places = quarantine.find_unreadable(tx)
        if not places:
            print("Every stored value can be read.")
            return
        for place in places:
            print(output.safe(quarantine.describe(place)))
        if dry_run:
            return
        damaged = formatting.pluralize(len(places), "damaged value")
        previews.confirm("replace", f"{damaged}, which fails any unfinished run that has one", yes=yes)
        count = _set_aside(here, places)
    print(f"Replaced {formatting.pluralize(count, 'value')}. The table set_aside has the rows as they were.")


def _set_aside(here: home.Home, places: list[quarantine.Cell]) -> int:
    with leader_lock.try_leader_lock(here.store, here.settings) as held:
        if held:  # Not as other commands are applied, since that begins by reading rows that may be damaged.
            with here.store.long_write() as tx:
                cluster.take_leadership(tx, None, here.settings.scheduler.lease_timeout)
                count = quarantine.quarantine_values(tx, places)
                auth.add_audit_entry(tx, datetime.now(UTC), client.local_user(), "repair_rows")
            return count
    return here.send(RepairRows([(str(column.table.name), str(column.name), key) for column, key in places]))


@command.command("logs")
@click.argument("name", required=False)
def show_logs(name: str | None) -> None:
    """List the logs of watchers and of DAGs' own callbacks that are not files, or print the one with that NAME."""
    with home.opened() as here:
        if name is None:
            with here.read() as tx:
                names = logs.non_task_logs(tx)
            print(*names, sep="\n", end="\n" * bool(names))
            return
        if not (log := LogReader(here.store, here.settings, name)).exists():
            raise NotFoundError(f"There is no log {name!r}. `windward db logs` lists them.")
        for text in read_log(log):
            print(text, end="")


@command.command()
@options.yes
def rotate_key(yes: bool) -> None:
    """Encrypt every secret anew, under a new key, and forget the old one."""
    with home.opened() as here:
        if not (configured := here.settings.core.fernet_key):
            previews.confirm("replace", "the key, which earlier backups need", yes=yes)
        here.send(RotateKey())
    print(f"Every secret is under {'the first key of [core] fernet_key' if configured else 'a new key'}.")
