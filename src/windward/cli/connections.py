"""Add and list connections."""

from typing import Annotated

import typer

from windward.cli import output
from windward.cli.options import Format, Output, Verbose

app = typer.Typer()


@app.command("list")
def list_connections(format: Output = Format.TABLE, _verbose: Verbose = False) -> None:
    """List the ids."""
    from windward.cli import home
    from windward.store import vault

    with home.opened() as here, here.read() as tx:
        found = [{"conn_id": conn_id} for conn_id in vault.connection_ids(tx)]
    output.show(found, format, if_empty="There are no connections.")


@app.command()
def add(
    conn_id: str,
    text: Annotated[str, typer.Option("--conn-uri", "--conn-json", help="A URI, or a JSON object.")],
    _verbose: Verbose = False,
) -> None:
    """Create or replace a connection."""
    from windward.cli import home
    from windward.model.connections import parse_connection
    from windward.protocol.commands import SetConnection

    with home.opened() as here:
        here.send(SetConnection(conn_id, parse_connection(conn_id, text)))
    print(f"Connection {conn_id} is set.")
