"""Limit how many tasks use something at once."""

from typing import Annotated

import typer

from windward.cli import output
from windward.cli.options import Format, Output, Verbose

app = typer.Typer()


@app.command("list")
def list_pools(format: Output = Format.TABLE, _verbose: Verbose = False) -> None:
    """List the pools."""
    from windward.cli import home
    from windward.scheduler.state import pools_of

    with home.opened() as here, here.read() as tx:
        pools = pools_of(tx, here.settings).values()
    output.show([{"pool": each.name, "slots": each.slots, "description": each.description} for each in pools], format)


@app.command("set", context_settings={"ignore_unknown_options": True})
def set_pool(
    name: str,
    slots: Annotated[int, typer.Argument(help="-1 for no limit.")],
    description: Annotated[str, typer.Argument()] = "",
) -> None:
    """Create or resize a pool."""
    from windward.cli import home
    from windward.protocol.commands import SetPool

    with home.opened() as here:
        here.send(SetPool(name, slots, description))
    print(f"Pool {name} is set.")
