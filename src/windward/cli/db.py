from datetime import datetime
from pathlib import Path

import click

from windward.cli import home, options, output, previews
from windward.logs.files import remove_logs
from windward.protocol.commands import Prune, RotateKey
from windward.scheduler import wording
from windward.store import blobs, history, scratches

command = options.Verbs("db", help="Back up, clean and upgrade the database.")


@command.command()
def migrate() -> None:
    """Create the database, or bring it up to this version. Any other command does so too."""
    with home.opened() as here:
        print(f"The database {here.store.backend} is up to date.")


@command.command()
@click.argument("file", type=options.PATH)
def backup(file: Path) -> None:
    """Copy the database as it is at one moment to a new file. The server may be running."""
    with home.opened() as here:
        here.store.copy_to(file)
        with here.read() as tx:
            apart = [(blobs.count(tx), "large XCom"), (scratches.count(tx), "scratch folder")]
    print(f"The database is copied to {file}.")
    output.note("The copy has no logs, and not the key without which its secrets cannot be read. Keep that apart.")
    if missing := " and ".join(wording.counted(count, what) for count, what in apart if count):
        output.note(
            f"It only refers to {missing}. Copy those next: xcoms/ and scratch/ in the home, or where [storage] says."
        )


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
            remove_logs(here.settings.log_folder, batch.logs)
            deleted += batch.runs
        here.sweep()
    print(f"Deleted {wording.counted(deleted, 'run')}.")


@command.command()
@options.yes
def rotate_key(yes: bool) -> None:
    """Encrypt every secret anew, under a new key, and forget the old one."""
    with home.opened() as here:
        if not (configured := here.settings.core.fernet_key):
            previews.confirm("replace", "the key, which earlier backups need", yes=yes)
        here.send(RotateKey())
    print(f"Every secret is under {'the first key of [core] fernet_key' if configured else 'a new key'}.")
