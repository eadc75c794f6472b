"""`windward variables`, `connections` and `pools`, which share the code for import and export.

The modules for files are imported inside functions, since YAML is slow to import.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import asdict, replace

from windward.cli import options, output
from windward.cli.home import Home, open_home, send
from windward.model.connections import ConnectionSpec, connection_uri, parse_connection, parse_extra
from windward.model.errors import WindwardError
from windward.model.records import stored_secrets
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries.formatting import pluralize
from windward.queries.lookups import get_pools, load_masker, unknown_name_error, variable_descriptions
from windward.secrets.masking import MASK, Masker, mask_url_passwords, secrets_of_connection
from windward.store import variables_and_connections
from windward.store.variables_and_connections import connection_ids, get_connection, get_variable, variable_keys

_CONNECTION_COLUMNS = ("conn_id", "conn_type", "host", "port", "schema", "login", "description")

variables = options.Group("variables", help="Read, set, import and export Variables.")
connections = options.Group("connections", help="Add, read, test, import and export connections.")
pools = options.Group("pools", help="Manage pools, which limit how many tasks use a resource at once.")

without_secrets_option = click.option("--without-secrets", is_flag=True, help="Omit secrets, and list what is omitted.")


@variables.command("list")
@options.output
def list_variables(fmt: str) -> None:
    """List the keys of all Variables."""
    with open_home() as home, home.read() as tx:
        output.print_rows([{"key": key} for key in variable_keys(tx)], fmt, if_empty="There are no Variables.")


@variables.command("get")
@click.argument("key")
@click.option("-d", "--default", help="The value to print if the Variable does not exist.")
def print_variable(key: str, default: str | None) -> None:
    """Print the value of a Variable."""
    with open_home() as home, home.read() as tx:
        value = get_variable(tx, key)
        if value is None and default is None:
            raise unknown_name_error("Variable", key, variable_keys(tx))
    print(default if value is None else value)


@variables.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("key")
@click.argument("value")
@click.option("--description")
@click.option("-j", "--json", "as_json", is_flag=True, help="Store the text as a JSON string, as Airflow does.")
def set_variable(key: str, value: str, description: str | None, as_json: bool) -> None:
    """Create or replace a Variable."""
    send(SetVariable(key, json.dumps(value) if as_json else value, description))
    print(f"Variable {key} is set.")


@variables.command("delete")
@click.argument("key")
def delete_variable(key: str) -> None:
    """Delete a Variable."""
    send(SetVariable(key, None, expect="existing"))
    print(f"Variable {key} is deleted.")


@variables.command("import")
@options.file
@click.option(
    "-a",
    "--action-on-existing-key",
    "action",
    type=click.Choice(["overwrite", "skip", "fail"]),
    default="overwrite",
    help="What to do with a key that already exists.",
)
def import_variables(file: Path, action: str) -> None:
    """Import Variables from a JSON, YAML or .env file. If one is invalid, none are imported."""
    from windward.secrets import files

    entries = files.read_variables(file)
    with open_home() as home:
        with home.read() as tx:
            existing = [] if action == "overwrite" else sorted(entries.keys() & variable_keys(tx))
        if existing and action == "fail":
            raise WindwardError(f"Nothing was imported, since these already exist: {output.join_names(existing)}.")
        expect: Precondition = None if action == "overwrite" else "new"
        changes = [SetVariable(key, *entries[key], expect=expect) for key in sorted(entries.keys() - existing)]
        _apply_import(home, file, changes, "Variable", existing)


@variables.command("export")
@options.file
@without_secrets_option
def export_variables(file: Path, without_secrets: bool) -> None:
    """Export all Variables, unencrypted, to a JSON or YAML file that only you can read. Use - for stdout."""
    from windward.queries import exports
    from windward.secrets import files

    if files.format_of(file) == "env":
        raise WindwardError(f"Variables are exported as JSON, so {file} could not be imported. End its name in .json.")
    with open_home() as home, home.read() as tx:
        if without_secrets:
            masker, sensitive_names = load_masker(tx, home.settings), home.settings.core.sensitive_var_conn_names
            entries, omitted = exports.variables_without_secrets(tx, masker, sensitive_names)
        else:
            entries, omitted = {}, []
            for key, description in variable_descriptions(tx).items():
                entries[key] = files.StoredVariable(get_variable(tx, key) or "", description)
    _write_export(file, files.variables_text(entries, files.format_of(file)), len(entries), "Variable", omitted)


@connections.command("list")
@options.output
def list_connections(fmt: str) -> None:
    """List the connections. Passwords and the values of extras are masked."""
    with open_home() as home, home.read() as tx:
        rows = [_masked_connection_row(stored) for stored in variables_and_connections.list_connections(tx).values()]
    output.print_rows(rows, fmt, _CONNECTION_COLUMNS, if_empty="There are no connections.")


@connections.command("get")
@click.argument("conn_id")
@click.option("--show-values", is_flag=True, help="Show the password, the extra and the URI unmasked.")
@options.output
def print_connection(conn_id: str, show_values: bool, fmt: str) -> None:
    """Show one connection."""
    with open_home() as home, home.read() as tx:
        connection = get_connection(tx, conn_id)
        if not connection:
            raise unknown_name_error("connection", conn_id, connection_ids(tx))
    if show_values:
        output.print_rows([asdict(connection) | {"get_uri": connection_uri(connection)}], fmt)
    else:
        output.print_rows([_masked_connection_row(connection)], fmt)


@connections.command("add")
@click.argument("conn_id")
@click.option("--conn-uri", "--conn-json", "text", help="The whole connection, as a URI or a JSON object.")
@click.option("--conn-type")
@click.option("--conn-host", "host")
@click.option("--conn-port", "port", type=click.IntRange(0, 65535))
@click.option("--conn-schema", "schema")
@click.option("--conn-login", "login")
@click.option("--conn-password", "password")
@click.option("--conn-extra", "extra", type=options.JSON, help="A JSON object.")
@click.option("--conn-description", "description")
@click.option("--overwrite", is_flag=True, help="Replace the connection if it already exists.")
def add_connection(conn_id: str, text: str | None, overwrite: bool, **fields: object) -> None:
    """Create a connection from a URI, a JSON object, or separate fields."""
    given = {name: value for name, value in fields.items() if value is not None}
    if text and given.keys() - {"extra", "description"}:
        raise WindwardError("Give the connection with --conn-uri or --conn-json, or as separate fields, but not both.")
    if not text and "conn_type" not in given:
        raise WindwardError("Give --conn-uri, --conn-json, or --conn-type with the other fields.")
    connection = parse_connection(conn_id, json.dumps(given))
    if text:
        connection = replace(parse_connection(conn_id, text), **{name: getattr(connection, name) for name in given})
    send(SetConnection(conn_id, connection, None if overwrite else "new"))
    print(f"Connection {conn_id} is set.")


@connections.command("delete")
@click.argument("conn_id")
def delete_connection(conn_id: str) -> None:
    """Delete a connection."""
    send(SetConnection(conn_id, None, "existing"))
    print(f"Connection {conn_id} is deleted.")


@connections.command("test")
@click.argument("conn_id")
@options.output
def test_connection(conn_id: str, fmt: str) -> None:
    """Test a connection with its hook. The exit status is 1 if it does not work."""
    from windward.testing import dag_test  # Slow, since it imports the SDK.

    with output.stdout_to_stderr():
        works, message = dag_test.run_connection_test(conn_id)
    output.print_rows([{"conn_id": conn_id, "works": works, "message": message}], fmt)
    sys.exit(0 if works else 1)


@connections.command("import")
@options.file
@click.option("--overwrite", is_flag=True, help="Replace existing connections. By default, they are kept.")
def import_connections(file: Path, overwrite: bool) -> None:
    """Import connections from a JSON, YAML or .env file. If one is invalid, none are imported."""
    from windward.queries import exports
    from windward.secrets import files

    entries = files.read_connections(file)
    with open_home() as home:
        with home.read() as tx:
            plan = exports.plan_import(tx, entries, overwrite=overwrite)
        _apply_import(home, file, plan.changes, "connection", plan.kept)
    if plan.incomplete:
        output.note(f"The file has no secrets for these, so set them: {', '.join(plan.incomplete)}.")


@connections.command("export")
@options.file
@click.option(
    "--file-format", "--format", type=click.Choice(["json", "yaml", "env"]), help="Default: FILE's extension."
)
@click.option(
    "--serialization-format",
    type=click.Choice(["uri", "json"]),
    help="The format of each line of an .env file. Default: a URI, or JSON if a URI would change the connection.",
)
@without_secrets_option
def export_connections(
    file: Path, file_format: str | None, serialization_format: str | None, without_secrets: bool
) -> None:
    """Export all connections, unencrypted, to a file that only you can read. Use - for stdout."""
    from windward.queries import exports
    from windward.secrets import files

    with open_home() as home, home.read() as tx:
        if without_secrets:
            masker, sensitive_names = load_masker(tx, home.settings), home.settings.core.sensitive_var_conn_names
            entries, omitted = exports.connections_without_secrets(tx, masker, sensitive_names)
        else:
            stored = [get_connection(tx, conn_id) for conn_id in connection_ids(tx)]
            entries, omitted = list(filter(None, stored)), []
    file_format = file_format or files.format_of(file)
    as_uris = None if serialization_format is None else serialization_format == "uri"
    text = files.connections_text(entries, file_format, as_uris=as_uris)
    _write_export(file, text, len(entries), "connection", omitted)
    if changed := files.changed_by_export(entries, file_format, as_uris=as_uris):
        wrote_uris = as_uris and file_format == "env"
        fix = " A URI cannot represent them, so omit --serialization-format." if wrote_uris else ""
        output.note(f"An import will not restore these exactly: {', '.join(changed)}.{fix}")


def _masked_connection_row(connection: ConnectionSpec) -> output.Row:
    row = asdict(connection)
    row["host"] = connection.host and mask_url_passwords(connection.host)
    masker = Masker(secrets_of_connection(connection))
    for name in ("description", "host", "login", "schema"):
        row[name] = row[name] and masker.mask(row[name])
    if connection.password:
        row["password"] = MASK
    if connection.extra:
        row["extra"] = json.dumps(dict.fromkeys(parse_extra(connection), MASK) or MASK, ensure_ascii=False)
    return row


@pools.command("list")
@options.output
def list_pools(fmt: str) -> None:
    """List the pools."""
    output.print_rows(list(_pool_rows().values()), fmt)


@pools.command("get")
@click.argument("name")
@options.output
def print_pool(name: str, fmt: str) -> None:
    """Show one pool."""
    rows = _pool_rows()
    if name not in rows:
        raise unknown_name_error("pool", name, rows)
    output.print_rows([rows[name]], fmt)


@pools.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("slots", type=click.IntRange(-1, 2**31 - 1))
@click.argument("description", default="")
@click.option("--include-deferred", is_flag=True, help="Tasks that defer from now on keep their slots.")
def set_pool(name: str, slots: int, description: str, include_deferred: bool) -> None:
    """Create or resize a pool. Set SLOTS to -1 for no limit."""
    send(SetPool(name, slots, description, include_deferred=include_deferred))
    print(f"Pool {name} is set.")


@pools.command("delete")
@click.argument("name")
def delete_pool(name: str) -> None:
    """Delete a pool. Tasks that use it wait until it is created again."""
    send(SetPool(name, None))
    print(f"Pool {name} is deleted.")


@pools.command("import")
@options.file
def import_pools(file: Path) -> None:
    """Import pools from a JSON or YAML file. If one is invalid, none are imported."""
    from windward.secrets import files

    changes = []
    for name, entry in files.read_mapping(file).items():
        if not isinstance(entry, dict) or type(entry.get("slots")) is not int:
            raise WindwardError(f'{file}: pool {name!r} needs a whole number of slots, as in {{"slots": 4}}.')
        deferred = entry.get("include_deferred") or False
        if not isinstance(deferred, bool):
            raise WindwardError(f"{file}: include_deferred of pool {name!r} must be true or false, without quotes.")
        changes.append(SetPool(name, entry["slots"], str(entry.get("description") or ""), include_deferred=deferred))
    with open_home() as home:
        _apply_import(home, file, changes, "pool", [])


@pools.command("export")
@options.file
def export_pools(file: Path) -> None:
    """Export all pools to a JSON or YAML file. Use - for stdout."""
    from windward.secrets import files

    with open_home() as home, home.read() as tx:
        entries = {
            name: {"slots": pool.slots, "description": pool.description, "include_deferred": pool.include_deferred}
            for name, pool in get_pools(tx, home.settings).items()
        }
    _write_export(file, files.mapping_text(entries, files.format_of(file)), len(entries), "pool", [])


def _pool_rows() -> dict[str, output.Row]:
    with open_home() as home, home.read() as tx:
        by_name, masker = get_pools(tx, home.settings), load_masker(tx, home.settings)
    rows: dict[str, output.Row] = {}
    for name, pool in by_name.items():
        text = Masker(stored_secrets(pool.description), parent=masker).mask(pool.description)
        rows[name] = {"pool": name, "slots": pool.slots, "description": text, "include_deferred": pool.include_deferred}
    return rows


def _apply_import(
    home: Home, file: Path, changes: Sequence[SetVariable | SetConnection | SetPool], noun: str, kept: list[str]
) -> None:
    """Apply the changes from a file atomically, and report them and the existing entries that were `kept`."""
    try:
        home.send(SetMany(list(changes)))
    except WindwardError as error:
        raise WindwardError(f"Nothing was imported from {file}. {error}") from None
    print(f"Imported {pluralize(len(changes), noun)}.")
    if kept:
        output.note(f"These already exist, and were kept: {output.join_names(kept)}.")


def _write_export(file: Path, text: str, count: int, noun: str, omitted: Sequence[str]) -> None:
    """Write an export to stdout, or to a file that only its owner can read, and report what was `omitted`."""
    if str(file) == "-":
        sys.stdout.write(text)
    else:
        try:
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as stream:
                if file.is_file():  # An existing file would otherwise keep its mode.
                    os.fchmod(stream.fileno(), 0o600)
                stream.write(text)
        except OSError as error:
            raise WindwardError(f"{file} cannot be written: {error.strerror}. Choose another path.") from None
        output.note(f"Exported {pluralize(count, noun)} to {file}.")
    if omitted:
        output.note(f"Omitted, as secret or unreadable: {', '.join(omitted)}.")
