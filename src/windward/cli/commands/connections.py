import json
import sys
from pathlib import Path

import click
from msgspec.structs import asdict, replace

from windward.cli import home, import_export, options, output
from windward.cli.output import Row
from windward.model.connections import ConnectionSpec, connection_uri, parse_connection, parse_extra
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.protocol.commands import SetConnection
from windward.queries.lookups import load_masker
from windward.secrets.masking import Masker, mask_url_passwords, secrets_of_connection
from windward.store import variables_and_connections
from windward.store.db.database import Transaction

command = options.Group("connections", help="Add, read, import and export connections.")

_COLUMNS = ("conn_id", "conn_type", "host", "port", "schema", "login", "description")
_HIDDEN = "***"


@command.command("list")
@options.form
def list_connections(form: str) -> None:
    """List the connections, with their passwords and the values of their extras hidden."""
    with home.opened() as here, here.read() as tx:
        found = [_listed(here, tx, conn_id) for conn_id in variables_and_connections.connection_ids(tx)]
    output.show(found, form, _COLUMNS, if_empty="There are no connections.")


@command.command()
@click.argument("conn_id")
@click.option("--show-values", is_flag=True, help="Show its password, its extra and its URI in the clear.")
@options.form
def get(conn_id: str, show_values: bool, form: str) -> None:
    """Show one connection."""
    with home.opened() as here, here.read() as tx:
        if not (found := variables_and_connections.get_connection(tx, here.store.cipher, conn_id)):
            fix = suggestion(conn_id, variables_and_connections.connection_ids(tx))
            raise NotFoundError(f"There is no connection {conn_id!r}. {fix}".strip())
    output.show([asdict(found) | {"get_uri": connection_uri(found)} if show_values else _hidden(found)], form)


@command.command()
@click.argument("conn_id")
@click.option("--conn-uri", "--conn-json", "text", help="A URI, or a JSON object.")
@click.option("--conn-type")
@click.option("--conn-host", "host")
@click.option("--conn-port", "port", type=click.IntRange(0, 65535))
@click.option("--conn-schema", "schema")
@click.option("--conn-login", "login")
@click.option("--conn-password", "password")
@click.option("--conn-extra", "extra", type=options.JSON, help="A JSON object.")
@click.option("--conn-description", "description")
@click.option("--overwrite", is_flag=True, help="Replace a connection of that id.")
def add(conn_id: str, text: str | None, overwrite: bool, **fields: object) -> None:
    """Create a connection, from a URI, a JSON object, or its parts."""
    given = {name: value for name, value in fields.items() if value is not None}
    if text and given.keys() - {"extra", "description"}:
        raise WindwardError("Give the connection whole, with --conn-uri or --conn-json, or in parts, but not both.")
    if not text and "conn_type" not in given:
        raise WindwardError("Give --conn-uri, --conn-json, or --conn-type with the other parts.")
    parts = parse_connection(conn_id, json.dumps(given))
    whole = (
        replace(parse_connection(conn_id, text), **{name: getattr(parts, name) for name in given}) if text else parts
    )
    with home.opened() as here:
        here.send(SetConnection(conn_id, whole, None if overwrite else "new"))
    print(f"Connection {conn_id} is set.")


@command.command()
@click.argument("conn_id")
def delete(conn_id: str) -> None:
    """Delete a connection."""
    with home.opened() as here:
        here.send(SetConnection(conn_id, None, "existing"))
    print(f"Connection {conn_id} is deleted.")


@command.command()
@click.argument("conn_id")
@options.form
def test(conn_id: str, form: str) -> None:
    """Try a connection with its hook. The exit status is 1 if it does not work."""
    from windward.testing import dag_test  # It brings in the SDK.

    with output.aside():
        works, message = dag_test.run_connection_test(conn_id)
    output.show([{"conn_id": conn_id, "works": works, "message": message}], form)
    sys.exit(0 if works else 1)


@command.command("import")
@click.argument("file", type=options.PATH)
@click.option("--overwrite", is_flag=True, help="Replace the connections that exist, rather than keep them.")
def import_connections(file: Path, overwrite: bool) -> None:
    """Add the connections of a JSON, YAML or .env file: all of them, or none."""
    from windward.queries import exports
    from windward.secrets import files  # It brings in YAML.

    found = files.read_connections(file)
    with home.opened() as here:
        with here.read() as tx:
            plan = exports.plan_import(tx, found, overwrite=overwrite)
        import_export.apply(here, file, plan.changes, "connection", plan.kept)
    if plan.incomplete:
        output.note(f"The file has no secrets for these, so set them: {', '.join(plan.incomplete)}.")


@command.command()
@click.argument("file", type=options.PATH)
@click.option("--file-format", "--format", type=click.Choice(["json", "yaml", "env"]), help="By default, as FILE ends.")
@click.option(
    "--serialization-format",
    type=click.Choice(["uri", "json"]),
    help="Of an .env line. By default a URI, or JSON if a URI would change the connection.",
)
@import_export.without_secrets
def export(file: Path, file_format: str | None, serialization_format: str | None, without_secrets: bool) -> None:
    """Write every connection, in the clear, to a file that only you can read. FILE may be - for the terminal."""
    from windward.queries import exports
    from windward.secrets import files

    with home.opened() as here, here.read() as tx:
        if without_secrets:
            masker, more_names = load_masker(tx, here.settings), here.settings.core.sensitive_var_conn_names
            found, left_out = exports.connections_without_secrets(tx, masker, more_names)
        else:
            stored = (
                variables_and_connections.get_connection(tx, here.store.cipher, conn_id)
                for conn_id in variables_and_connections.connection_ids(tx)
            )
            found, left_out = list(filter(None, stored)), []
    form = file_format or files.format_of(file)
    as_uris = None if serialization_format is None else serialization_format == "uri"
    import_export.write(file, files.connections_text(found, form, as_uris=as_uris), len(found), "connection")
    import_export.note_left_out(left_out)
    if changed := files.changed_by_export(found, form, as_uris=as_uris):
        fix = " A URI cannot hold them, so leave out --serialization-format." if as_uris and form == "env" else ""
        output.note(f"An import will not give these back as they are: {', '.join(changed)}.{fix}")


def _listed(here: home.Home, tx: Transaction, conn_id: str) -> Row:
    try:
        found = variables_and_connections.get_connection(tx, here.store.cipher, conn_id)
    except WindwardError as error:  # One under a lost key must not hide the others.
        found = ConnectionSpec(conn_id=conn_id, description=str(error))
    return _hidden(found or ConnectionSpec(conn_id=conn_id))


def _hidden(connection: ConnectionSpec) -> Row:
    extra = connection.extra and json.dumps(
        dict.fromkeys(parse_extra(connection), _HIDDEN) or _HIDDEN, ensure_ascii=False
    )
    masker = Masker(secrets_of_connection(connection))
    texts = {name: getattr(connection, name) for name in ("description", "login", "schema")}
    texts["host"] = connection.host and mask_url_passwords(connection.host)
    masked = {name: text and masker.mask(text) for name, text in texts.items()}
    return asdict(connection) | masked | {"password": connection.password and _HIDDEN, "extra": extra}
