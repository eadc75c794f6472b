"""`windward db`: maintenance of the database."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from windward import client
from windward.cli import options, output
from windward.cli.home import Home, open_home
from windward.logs.reader import read_log
from windward.model.errors import NotFoundError, WindwardError
from windward.protocol.commands import PruneRuns, RepairRows, RotateKey
from windward.queries.formatting import pluralize
from windward.queries.log_reader import LogReader
from windward.secrets.cipher import KEY_FILE, read_keys
from windward.secrets.masking import mask_url_passwords
from windward.settings import Settings, load_settings
from windward.store import auth, backup, cluster, leader_lock, logs, retention, upgrade
from windward.store.db import database, maintenance
from windward.store.db.backends import SQLITE_FILE, Backend, Sqlite, backend_from_settings, backend_from_url
from windward.store.db.database import Store, cipher_for

group = options.Group("db", help="Back up, restore, copy, clean, repair and upgrade the database.")


@group.command()
@click.option("--no-backup", is_flag=True, help="Do not back up a SQLite database first.")
def migrate(no_backup: bool) -> None:
    """Create the database, or migrate it to this version. Stop the servers of the older version first."""
    settings = load_settings()
    with Store.open(settings, migrate=False) as store:
        upgrade.migrate_if_no_server(store, settings, back_up=not no_backup)
    print(f"The database {store.backend} is up to date.")


@group.command("backup")
@options.file
@click.option("--include-key", is_flag=True, help="Include the key. Anyone with the file can then read every secret.")
@click.option("--exclude", type=click.Choice([backup.LOGS, backup.SCRATCH]), multiple=True, help="Omit these files.")
def back_up(file: Path, include_key: bool, exclude: tuple[str, ...]) -> None:
    """Back up the database, large XComs, logs and scratch folders to a new file. The server may be running."""
    with open_home() as home:
        contents = backup.back_up(home.store, home.settings, file, exclude=exclude, include_key=include_key)
    print(f"Backed up {_describe_contents(contents)} to {file}.")
    _note_missing_files(contents)
    if include_key:
        output.note("The backup contains the key to its secrets. Protect it as you would a password.")
    else:
        key = "[core] fernet_key" if home.settings.core.fernet_key else home.settings.home / KEY_FILE
        output.note(f"A restore also needs the key, which is not in the backup. Keep a separate copy of {key}.")


@group.command("restore")
@options.file
@click.option("--key-file", type=options.PATH, help="The fernet.key of the home that was backed up.")
@click.option("--without-key", is_flag=True, help="Restore without the key. The secrets will be unreadable.")
@options.yes
def restore_backup(file: Path, key_file: Path | None, without_key: bool, yes: bool) -> None:
    """Restore a backup into the configured database, which may be of another kind. Stop the servers first."""
    settings = load_settings()
    given_keys = read_keys(key_file) if key_file else []
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(backup.open_backup(file, settings))
        keys = backup.keys_to_add(source, settings, given_keys)
        if keys is None and not without_key:
            raise WindwardError(
                f"Nothing was restored, since the secrets in {file} are encrypted with another key. Give the "
                f"{KEY_FILE} of the time of the backup with --key-file. If it is lost, --without-key restores the rest."
            )
        _move_aside_if_damaged(settings, yes=yes)
        target = stack.enter_context(Store.open(settings))
        stack.enter_context(_exclusive_use(target, settings))
        with target.read() as tx:
            has_data = maintenance.table_with_data(tx)
        if has_data:
            output.confirm("replace", f"all the data in {target.backend}", yes=yes)
        if keys:
            target.cipher.include_keys(keys)
        elif keys is None:
            target.cipher.ensure_key(old_key_is_lost=True)
        contents = backup.restore(source, target, settings)
        Home(settings, target).delete_orphans()
    print(f"Restored {_describe_contents(contents)} from {file}.")
    _note_missing_files(contents)
    output.note("A server will now resume the runs that were unfinished in the backup, and create those due since.")


def _move_aside_if_damaged(settings: Settings, *, yes: bool) -> None:
    """Rename a corrupt SQLite file, so that a backup can be restored in its place."""
    backend = backend_from_settings(settings)
    if not isinstance(backend, Sqlite) or not backup.integrity_error(backend.path):
        return
    with Store(backend, settings.home, cipher_for(settings)) as damaged, _exclusive_use(damaged, settings):
        output.confirm("replace", f"{backend}, which is damaged", yes=yes)
        output.note(f"The damaged database is now {backup.rename_damaged_file(backend.path)}.")


@contextlib.contextmanager
def _exclusive_use(store: Store, settings: Settings) -> Iterator[None]:
    """Hold the leader lock, or raise if a server or another command has it."""
    with leader_lock.try_leader_lock(store, settings) as held:
        if not held:
            raise WindwardError(f"A server or a command is using {store.backend}. Stop it first.")
        yield


def _describe_contents(contents: backup.BackupContents) -> str:
    counts = [(contents.xcoms, "large XCom"), (contents.logs, "log"), (contents.scratch_folders, "scratch folder")]
    *first, last = ["the database", *(pluralize(count, noun) for count, noun in counts if count)]
    return f"{', '.join(first)} and {last}" if first else last


def _note_missing_files(contents: backup.BackupContents) -> None:
    if contents.missing:
        paths = output.join_names([mask_url_passwords(path) for path in contents.missing])
        output.note(f"These XCom or log files are missing: {paths}. Put them back, or clear their tasks.")


@group.command()
@click.argument("url", required=False)
@click.option("--to", metavar="URL", help="The same as the URL argument.")
def copy(url: str | None, to: str | None) -> None:
    """Copy the SQLite database to an empty PostgreSQL or MySQL one. URL defaults to the configured database."""
    if url and to and url != to:
        raise click.UsageError("Give the target once: as an argument, or with --to.")
    settings = load_settings()
    origin, destination = _copy_backends(settings, url or to)
    with (
        Store.open(settings, origin) as source,
        _exclusive_use(source, settings),
        Store.open(settings, destination) as target,
    ):
        rows = maintenance.copy_database(source, target, _print_table_copied)
    print(f"Copied {rows:,} rows to {destination}, and verified them. {origin} is unchanged.")
    output.note("Set [database] sql_alchemy_conn to use it. Keep this home, which has the key and the logs so far.")


def _copy_backends(settings: Settings, url: str | None) -> tuple[Sqlite, Backend]:
    """Return the source and the target of `db copy`, after checking them."""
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


def _print_table_copied(name: str, rows: int) -> None:
    if rows:
        print(f"{rows:12,}  {name}", flush=True)


@group.command()
@click.option("--clean-before-timestamp", "--before", "before", type=options.DATE, required=True)
@click.option("--dag-id", "dag_ids", multiple=True, help="Only this DAG's runs. Repeatable.")
@options.dry_run
@options.yes
@options.ignored("--skip-archive")
def clean(before: datetime, dag_ids: tuple[str, ...], dry_run: bool, yes: bool) -> None:
    """Delete the runs that ended before a date, with their files. Each DAG keeps its last run and last success."""
    with open_home() as home:
        for dag_id in dag_ids:
            home.get_dag(dag_id)
        with home.read() as tx:
            summary = pluralize(retention.count_prunable_runs(tx, before, dag_ids), "run")
        if not dag_ids:
            summary += ", and older asset events and audit entries"
        if dry_run:
            print(f"This would delete {summary}.")
            return
        output.confirm("delete", summary, yes=yes)
        deleted = home.send(PruneRuns(before, dag_ids))
        if not dag_ids:
            logs.mark_non_task_logs(home.store, before)
        home.delete_orphans()
    print(f"Deleted {pluralize(deleted, 'run')}.")


@group.command()
@options.dry_run
@options.yes
def repair(dry_run: bool, yes: bool) -> None:
    """List the stored values that cannot be read, and replace them. An unfinished run that has one is failed."""
    with open_home() as home:
        with home.read() as tx:
            cells = maintenance.find_unreadable(tx)
        if not cells:
            print("Every stored value can be read.")
            return
        for cell in cells:
            print(output.escape(maintenance.describe_cell(cell)))
        if dry_run:
            return
        damaged = pluralize(len(cells), "damaged value")
        output.confirm("replace", f"{damaged}, which fails any unfinished run that has one", yes=yes)
        count = _quarantine(home, cells)
    print(f"Replaced {pluralize(count, 'value')}. The original rows are in the table set_aside.")


def _quarantine(home: Home, cells: list[maintenance.Cell]) -> int:
    """Quarantine the cells through the running server, or directly if there is none. Return their number."""
    with leader_lock.try_leader_lock(home.store, home.settings) as held:
        if held:  # `home.send` would start a scheduler here, which first reads rows that may be damaged.
            with home.store.long_write() as tx:
                cluster.take_leadership(tx, None, home.settings.scheduler.lease_timeout)
                count = maintenance.quarantine_values(tx, cells)
                auth.add_audit_entry(tx, datetime.now(UTC), client.local_user(), "repair_rows")
            return count
    return home.send(RepairRows([(str(column.table.name), str(column.name), key) for column, key in cells]))


@group.command("logs")
@click.argument("name", required=False)
def show_logs(name: str | None) -> None:
    """List the logs of asset watchers and DAG callbacks that are not local files, or print the one called NAME."""
    with open_home() as home:
        if name is None:
            with home.read() as tx:
                log_names = logs.non_task_logs(tx)
            for log_name in log_names:
                print(log_name)
            return
        log = LogReader(home.store, home.settings, name)
        if not log.exists():
            raise NotFoundError(f"There is no log {name!r}. `windward db logs` lists them.")
        for text in read_log(log):
            print(text, end="")


@group.command()
@click.option("--without-key", is_flag=True, help="Only replace a key that is lost. Its secrets stay unreadable.")
@options.yes
def rotate_key(without_key: bool, yes: bool) -> None:
    """Re-encrypt every secret with a new key, and discard the old key."""
    with open_home() as home:
        if without_key:
            if home.store.cipher.keys():
                raise WindwardError("The home has a key, so nothing was changed. To replace it, omit --without-key.")
            home.store.cipher.ensure_key(old_key_is_lost=True)
            print("The home has a new key. Set the Variables and connections again.")
            return
        configured = home.settings.core.fernet_key
        if not configured:
            output.confirm("replace", "the key, which earlier backups need", yes=yes)
        home.send(RotateKey())
    print(f"Every secret is now encrypted with {'the first key of [core] fernet_key' if configured else 'a new key'}.")
