from datetime import datetime
from pathlib import Path

import click

from windward.cli import home, options, output, previews
from windward.logs.files import remove_logs
from windward.logs.sources import read_log
from windward.model.errors import NotFoundError, WindwardError
from windward.protocol.commands import Prune, RotateKey
from windward.scheduler import lease
from windward.scheduler.reading import wording
from windward.settings import Settings, load_settings
from windward.store import blobs, copying, history, logs, scratches, whereabouts
from windward.store.backends import FILE_NAME, Backend, Sqlite, backend_at, backend_for
from windward.store.database import Store
from windward.store.log_reading import Log

command = options.Verbs("db", help="Back up, copy, clean and upgrade the database.")


@command.command()
def migrate() -> None:
    """Create the database, or bring it up to this version. Any other command does so too."""
    with home.opened() as here:
        print(f"The database {here.store.backend} is up to date.")


@command.command()
@click.argument("file", type=options.PATH)
def backup(file: Path) -> None:
    """Copy the database as it is at one moment to a new SQLite file. The server may be running."""
    with home.opened() as here:
        copying.back_up(here.store, here.settings, file)
        with here.read() as tx:
            apart = [(blobs.count(tx), "large XCom"), (scratches.count(tx), "scratch folder")]
    print(f"The database is copied to {file}.")
    output.note("The copy has no log files, and not the key without which its secrets cannot be read. Keep that apart.")
    if missing := " and ".join(wording.counted(count, what) for count, what in apart if count):
        output.note(
            f"It only refers to {missing}. Copy those next: xcoms/ and scratch/ in the home, or where [storage] says."
        )


@command.command()
@click.argument("url", required=False)
@click.option("--to", metavar="URL", help="The same as the argument.")
def copy(url: str | None, to: str | None) -> None:
    """Copy the home's SQLite database to an empty one on PostgreSQL or MySQL: at URL, or else the configured one."""
    if url and to and url != to:
        raise click.UsageError("Give the target once: as an argument, or with --to.")
    settings = load_settings()
    origin, destination = _ends_of_copy(settings, url or to)
    with Store.open(settings, origin) as source, lease.try_lease(source, settings) as held:
        if not held:
            raise WindwardError(f"A server or a command is using {origin}. Stop it first, so that nothing is missed.")
        with Store.open(settings, destination) as target:
            rows = copying.copy(source, target, _tell_of_table)
    print(f"Copied {rows:,} rows to {destination}, and read each back. {origin} is as it was.")
    output.note("Set [database] sql_alchemy_conn to use it. Keep this home, which has the key and the logs so far.")


def _ends_of_copy(settings: Settings, url: str | None) -> tuple[Sqlite, Backend]:
    configured = backend_for(settings)
    origin = configured if isinstance(configured, Sqlite) else Sqlite(settings.home / FILE_NAME)
    destination = backend_at(url, settings.home, "The target") if url else configured
    if not destination.is_shared:
        raise WindwardError(
            "Give a target on PostgreSQL or MySQL, as in `windward db copy postgresql://user:password@host/windward`. "
            "For a copy in a file, use `windward db backup`."
        )
    if not origin.path.exists():
        raise WindwardError(f"{origin} does not exist. Set WINDWARD_HOME to the home that is to be copied.")
    if whereabouts.elsewhere(settings) not in (str(origin), str(destination)):
        whereabouts.check_default_is_current(settings)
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
            doomed = wording.counted(len(history.prunable(tx, before, dag_ids, None)), "run")
        doomed += ", and older asset events and audit entries" * (not dag_ids)
        if dry_run:
            print(f"This would delete {doomed}.")
            return
        previews.confirm("delete", doomed, yes=yes)
        deleted = 0
        while (batch := here.send(Prune(before, dag_ids))).runs:
            remove_logs(here.settings.log_folders, batch.logs)
            deleted += batch.runs
        here.sweep()
    print(f"Deleted {wording.counted(deleted, 'run')}.")


@command.command("logs")
@click.argument("name", required=False)
def show_logs(name: str | None) -> None:
    """List the logs of watchers and of DAGs' own callbacks that are not files, or print the one with that NAME."""
    with home.opened() as here:
        if name is None:
            with here.read() as tx:
                names = logs.names_of_no_task(tx)
            print(*names, sep="\n", end="\n" * bool(names))
            return
        if not (log := Log(here.store, here.settings, name)).exists():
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
