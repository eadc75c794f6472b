"""`windward config`."""

import click

from windward.cli import options, output
from windward.model.errors import NotFoundError, suggestion
from windward.settings import KEYS, load_settings, lookup, masked_settings

group = options.Group("config", help="Show the settings, as read from the environment and windward.cfg.")


@group.command("list")
@click.option("--section", help="Only this section.")
@options.output
def list_settings(section: str | None, fmt: str) -> None:
    """List Windward's own settings. Secret values are masked."""
    settings = load_settings()
    if section and section not in KEYS:
        raise NotFoundError(f"There is no section {section!r}. {suggestion(section, KEYS)}".strip())
    rows = [
        {"section": name, "key": key, "value": value}
        for name, values in masked_settings(settings).items()
        for key, value in values.items()
        if section in (None, name)
    ]
    output.print_rows(rows, fmt)


@group.command()
@click.argument("section")
@click.argument("key")
def get_value(section: str, key: str) -> None:
    """Print the value of one setting. This also works for settings that only DAGs read."""
    value, keys = lookup(load_settings(), section, key), KEYS.get(section, ())
    if value is None and key not in keys:
        raise NotFoundError(f"[{section}] {key} is not set. {suggestion(key, keys)}".strip())
    print(value or "")
