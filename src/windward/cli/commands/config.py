import click

from windward.cli import options, output
from windward.model.errors import NotFoundError, suggestion
from windward.settings import KEYS, load_settings, lookup, masked_settings

command = options.Group("config", help="Show the settings, as this terminal's environment and windward.cfg give them.")


@command.command("list")
@click.option("--section", help="Only this section.")
@options.form
def list_settings(section: str | None, form: str) -> None:
    """List Windward's own settings, with the secret ones hidden."""
    settings = load_settings()
    if section and section not in KEYS:
        raise NotFoundError(f"There is no section {section!r}. {suggestion(section, KEYS)}".strip())
    found = [
        {"section": name, "key": key, "value": value}
        for name, values in masked_settings(settings).items()
        for key, value in values.items()
        if section in (None, name)
    ]
    output.show(found, form)


@command.command()
@click.argument("section")
@click.argument("key")
def get_value(section: str, key: str) -> None:
    """Print one setting, also one that only a DAG reads."""
    value, keys = lookup(load_settings(), section, key), KEYS.get(section, ())
    if value is None and key not in keys:
        raise NotFoundError(f"[{section}] {key} is not set. {suggestion(key, keys)}".strip())
    print(value or "")
