from collections.abc import Iterable
from pathlib import Path

import click

from windward.cli import home, import_export, options, output
from windward.cli.output import Row
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.records import Pool, stored_secrets
from windward.protocol.commands import SetPool
from windward.queries.lookups import get_pools, load_masker
from windward.secrets.masking import Masker

command = options.Group("pools", help="Limit how many tasks use something at once.")


@command.command("list")
@options.form
def list_pools(form: str) -> None:
    """List the pools."""
    output.show(_rows(_pools().values()), form)


@command.command()
@click.argument("name")
@options.form
def get(name: str, form: str) -> None:
    """Show one pool."""
    if name not in (pools := _pools()):
        raise NotFoundError(f"There is no pool {name!r}. {suggestion(name, pools)}".strip())
    output.show(_rows([pools[name]]), form)


@command.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("slots", type=click.IntRange(-1, 2**31 - 1))
@click.argument("description", default="")
@click.option("--include-deferred", is_flag=True, help="Tasks that defer from now on keep their slots.")
def set_pool(name: str, slots: int, description: str, include_deferred: bool) -> None:
    """Create or resize a pool. SLOTS is -1 for no limit."""
    with home.opened() as here:
        here.send(SetPool(name, slots, description, include_deferred=include_deferred))
    print(f"Pool {name} is set.")


@command.command()
@click.argument("name")
def delete(name: str) -> None:
    """Delete a pool. Its tasks then wait, with that reason."""
    with home.opened() as here:
        here.send(SetPool(name, None))
    print(f"Pool {name} is deleted.")


@command.command("import")
@click.argument("file", type=options.PATH)
def import_pools(file: Path) -> None:
    """Set the pools of a JSON or YAML file: all of them, or none."""
    from windward.secrets import files  # It brings in YAML.

    entries, changes = files.read_mapping(file), []
    for name, entry in entries.items():
        if not isinstance(entry, dict) or type(entry.get("slots")) is not int:
            raise WindwardError(f'{file}: pool {name!r} needs a whole number of slots, as in {{"slots": 4}}.')
        if not isinstance(counts := entry.get("include_deferred") or False, bool):
            raise WindwardError(f"{file}: include_deferred of pool {name!r} must be true or false, without quotes.")
        changes.append(SetPool(name, entry["slots"], str(entry.get("description") or ""), include_deferred=counts))
    with home.opened() as here:
        import_export.apply(here, file, changes, "pool", [])


@command.command()
@click.argument("file", type=options.PATH)
def export(file: Path) -> None:
    """Write every pool to a JSON or YAML file. FILE may be - for the terminal."""
    from windward.secrets import files

    found = {
        name: {"slots": pool.slots, "description": pool.description, "include_deferred": pool.include_deferred}
        for name, pool in _pools().items()
    }
    import_export.write(file, files.mapping_text(found, files.format_of(file)), len(found), "pool")


def _pools() -> dict[str, Pool]:
    with home.opened() as here, here.read() as tx:
        return get_pools(tx, here.settings)


def _rows(pools: Iterable[Pool]) -> list[Row]:
    with home.opened() as here, here.read() as tx:
        masker = load_masker(tx, here.settings)
    return [_row(pool, masker) for pool in pools]


def _row(pool: Pool, masker: Masker) -> Row:
    return {
        "pool": pool.name,
        "slots": pool.slots,
        "description": Masker(stored_secrets(pool.description), within=masker).mask(pool.description),
        "include_deferred": pool.include_deferred,
    }
