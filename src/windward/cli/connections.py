import click

from windward.cli import home, options, output
from windward.model.connections import parse_connection
from windward.protocol.commands import SetConnection
from windward.store import vault

command = options.Verbs("connections", help="Add and list connections.")


@command.command("list")
@options.form
def list_connections(form: str) -> None:
    """List the ids."""
    with home.opened() as here, here.read() as tx:
        found = [{"conn_id": conn_id} for conn_id in vault.connection_ids(tx)]
    output.show(found, form, if_empty="There are no connections.")


@command.command()
@click.argument("conn_id")
@click.option("--conn-uri", "--conn-json", "text", required=True, help="A URI, or a JSON object.")
def add(conn_id: str, text: str) -> None:
    """Create or replace a connection."""
    with home.opened() as here:
        here.send(SetConnection(conn_id, parse_connection(conn_id, text)))
    print(f"Connection {conn_id} is set.")
