import json
from pathlib import Path

import click

from windward.cli import home, import_export, options, output
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries.lookups import load_masker
from windward.store import variables_and_connections

command = options.Group("variables", help="Read, set, import and export Variables.")


@command.command("list")
@options.form
def list_variables(form: str) -> None:
    """List the keys."""
    with home.opened() as here, here.read() as tx:
        output.show(
            [{"key": key} for key in variables_and_connections.variable_keys(tx)],
            form,
            if_empty="There are no Variables.",
        )


@command.command()
@click.argument("key")
@click.option("-d", "--default", help="Print this if there is none.")
def get(key: str, default: str | None) -> None:
    """Print a value."""
    with home.opened() as here, here.read() as tx:
        value = variables_and_connections.get_variable(tx, here.store.cipher, key)
        if value is None and default is None:
            raise NotFoundError(
                f"There is no Variable {key!r}. {suggestion(key, variables_and_connections.variable_keys(tx))}".strip()
            )
    print(default if value is None else value)


@command.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("key")
@click.argument("value")
@click.option("--description")
@click.option("-j", "--json", "as_json", is_flag=True, help="Store the text as a JSON string, as Airflow does.")
def set_variable(key: str, value: str, description: str | None, as_json: bool) -> None:
    """Create or replace a Variable."""
    with home.opened() as here:
        here.send(SetVariable(key, json.dumps(value) if as_json else value, description))
    print(f"Variable {key} is set.")


@command.command()
@click.argument("key")
def delete(key: str) -> None:
    """Delete a Variable."""
    with home.opened() as here:
        here.send(SetVariable(key, None, expect="existing"))
    print(f"Variable {key} is deleted.")


@command.command("import")
@click.argument("file", type=options.PATH)
@click.option(
    "-a",
    "--action-on-existing-key",
    "action",
    type=click.Choice(["overwrite", "skip", "fail"]),
    default="overwrite",
    help="What to do with a key that is set already.",
)
def import_variables(file: Path, action: str) -> None:
    """Set the Variables of a JSON, YAML or .env file: all of them, or none."""
    from windward.secrets import files  # It brings in YAML.

    found = files.read_variables(file)
    with home.opened() as here:
        with here.read() as tx:
            existing = (
                sorted(found.keys() & variables_and_connections.variable_keys(tx)) if action != "overwrite" else []
            )
        if existing and action == "fail":
            raise WindwardError(f"Nothing was imported, since these are set already: {import_export.named(existing)}.")
        expect: Precondition = None if action == "overwrite" else "new"
        changes = [SetVariable(key, *found[key], expect=expect) for key in sorted(found.keys() - existing)]
        import_export.apply(here, file, changes, "Variable", existing)


@command.command()
@click.argument("file", type=options.PATH)
@import_export.without_secrets
def export(file: Path, without_secrets: bool) -> None:
    """Write every Variable, in the clear, to a JSON or YAML file that only you can read. FILE may be -."""
    from windward.queries import exports
    from windward.secrets import files

    if files.format_of(file) == "env":
        raise WindwardError(f"Variables are exported as JSON, so {file} could not be imported. End its name in .json.")
    with home.opened() as here, here.read() as tx:
        if without_secrets:
            masker, more_names = load_masker(tx, here.settings), here.settings.core.sensitive_var_conn_names
            found, left_out = exports.variables_without_secrets(tx, masker, more_names)
        else:
            found, left_out = {}, []
            for key, description in variables_and_connections.variable_descriptions(tx).items():
                found[key] = files.StoredVariable(
                    variables_and_connections.get_variable(tx, here.store.cipher, key) or "", description
                )
    import_export.write(file, files.variables_text(found, files.format_of(file)), len(found), "Variable")
    import_export.note_left_out(left_out)
