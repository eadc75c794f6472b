import click

from windward.cli import home, options, output
from windward.model.errors import NotFoundError, suggestion
from windward.protocol.requests import SetVariable
from windward.store import vault

command = options.Verbs("variables", help="Read and set Variables.")


@command.command("list")
@options.form
def list_variables(form: str) -> None:
    """List the keys."""
    with home.opened() as here, here.read() as tx:
        output.show([{"key": key} for key in vault.variable_keys(tx)], form, if_empty="There are no Variables.")


@command.command()
@click.argument("key")
@click.option("-d", "--default", help="Print this if there is none.")
def get(key: str, default: str | None) -> None:
    """Print a value."""
    with home.opened() as here, here.read() as tx:
        value = vault.get_variable(tx, here.store.cipher, key)
        if value is None and default is None:
            raise NotFoundError(f"There is no Variable {key!r}. {suggestion(key, vault.variable_keys(tx))}".strip())
    print(default if value is None else value)


@command.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("key")
@click.argument("value")
@click.option("--description")
def set_variable(key: str, value: str, description: str | None) -> None:
    """Create or replace a Variable."""
    with home.opened() as here:
        here.send(SetVariable(key, value, description))
    print(f"Variable {key} is set.")
