import click

from windward.cli import home, options, output
from windward.client import COMMAND_LINE_SUFFIX
from windward.queries import listings
from windward.queries.listings import Op, Search


@click.command("audit", cls=options.Command)
@click.option("--dag-id", help="Only what was done to this DAG.")
@click.option("--actor", help="Only what this user or task did. `command line` stands for every user of the CLI.")
@click.option("--search", default="", help="Only entries with this text in their event or in what changed.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, help="By default, 50.")
@options.form
def command(dag_id: str | None, actor: str | None, search: str, limit: int, form: str) -> None:
    """List the latest changes, newest first, and who made each."""
    wanted = Search(order=["-id"], limit=limit)
    if dag_id:
        wanted = wanted.where("dag_id", Op.EQUAL, dag_id)
    if actor and f"({actor})" == COMMAND_LINE_SUFFIX:
        wanted = wanted.where("owner", Op.LIKE, COMMAND_LINE_SUFFIX)
    elif actor:
        wanted = wanted.where("owner", Op.AMONG, [actor, f"{actor} {COMMAND_LINE_SUFFIX}", f"task {actor}"])
    with home.opened() as here, here.read() as tx:
        found = listings.audit_entries(tx, wanted, search)
    output.show([each._asdict() for each in found.rows], form, if_empty="Nothing has been changed yet.")
