import click

from windward.cli import home, options, output
from windward.store import listings
from windward.store.search import Criterion, Is, Search


@click.command("audit", cls=options.Verb)
@click.option("--dag-id", help="Only what was done to this DAG.")
@click.option("--actor", help="Only what was done by those whose name holds this.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, help="By default, 50.")
@options.form
def command(dag_id: str | None, actor: str | None, limit: int, form: str) -> None:
    """List the latest changes, newest first, and who made each."""
    tests = [Criterion("dag_id", Is.EQUAL, dag_id), Criterion("owner", Is.LIKE, actor)]
    with home.opened() as here, here.read() as tx:
        found = listings.audit_entries(tx, Search([each for each in tests if each.value], ["-id"], limit))
    output.show([each._asdict() for each in found.rows], form, if_empty="Nothing has been changed yet.")
