import click

from windward.cli import home, options, output
from windward.protocol.commands import SetPool
from windward.scheduler.state import pools_of

command = options.Verbs("pools", help="Limit how many tasks use something at once.")


@command.command("list")
@options.form
def list_pools(form: str) -> None:
    """List the pools."""
    with home.opened() as here, here.read() as tx:
        pools = pools_of(tx, here.settings).values()
    output.show([{"pool": each.name, "slots": each.slots, "description": each.description} for each in pools], form)


@command.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("slots", type=click.IntRange(-1, 2**31 - 1))
@click.argument("description", default="")
def set_pool(name: str, slots: int, description: str) -> None:
    """Create or resize a pool. SLOTS is -1 for no limit."""
    with home.opened() as here:
        here.send(SetPool(name, slots, description))
    print(f"Pool {name} is set.")
