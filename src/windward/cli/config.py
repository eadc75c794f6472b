import click
from msgspec.structs import fields

from windward.cli import options, output
from windward.model.errors import NotFoundError, suggestion
from windward.settings import load_settings, lookup

command = options.Verbs("config", help="Show the settings, as this terminal's environment and windward.cfg give them.")

_SECRET = ("fernet_key",)


@command.command("list")
@click.option("--section", help="Only this section.")
@options.form
def list_settings(section: str | None, form: str) -> None:
    """List Windward's own settings, with the secret ones hidden."""
    settings, sections = load_settings(), _sections()
    if section and section not in sections:
        raise NotFoundError(f"There is no section {section!r}. {suggestion(section, sections)}".strip())
    values = ((name, key, lookup(settings, name, key)) for name in sections for key in sections[name])
    found = [
        {"section": name, "key": key, "value": "***" if value and key in _SECRET else value}
        for name, key, value in values
        if section in (None, name)
    ]
    output.show(found, form)


@command.command()
@click.argument("section")
@click.argument("key")
def get_value(section: str, key: str) -> None:
    """Print one setting, also one that only a DAG reads."""
    value, keys = lookup(load_settings(), section, key), _sections().get(section, [])
    if value is None and key not in keys:
        raise NotFoundError(f"[{section}] {key} is not set. {suggestion(key, keys)}".strip())
    print(value or "")


def _sections() -> dict[str, list[str]]:
    sections = (each for each in fields(load_settings()) if each.name != "home")
    return {each.name: [field.name for field in fields(each.type)] for each in sections}
