"""Read and set Variables."""

from typing import Annotated

import typer

from windward.cli import output
from windward.cli.options import Format, Output, Verbose
from windward.model.errors import NotFoundError, suggestion

app = typer.Typer()


@app.command("list")
def list_variables(format: Output = Format.TABLE, _verbose: Verbose = False) -> None:
    """List the keys."""
    from windward.cli import home
    from windward.store import vault

    with home.opened() as here, here.read() as tx:
        output.show([{"key": key} for key in vault.variable_keys(tx)], format, if_empty="There are no Variables.")


@app.command()
def get(
    key: str,
    default: Annotated[str | None, typer.Option("-d", "--default", help="Print this if there is none.")] = None,
    _verbose: Verbose = False,
) -> None:
    """Print a value."""
    from windward.cli import home
    from windward.store import vault

    with home.opened() as here, here.read() as tx:
        value = vault.get_variable(tx, here.store.cipher, key)
        if value is None and default is None:
            raise NotFoundError(f"There is no Variable {key!r}. {suggestion(key, vault.variable_keys(tx))}".strip())
    print(default if value is None else value)


@app.command("set")
def set_variable(
    key: str, value: str, description: Annotated[str | None, typer.Option()] = None, _verbose: Verbose = False
) -> None:
    """Create or replace a Variable."""
    from windward.cli import home
    from windward.protocol.requests import SetVariable

    with home.opened() as here:
        here.send(SetVariable(key, value, description))
    print(f"Variable {key} is set.")
