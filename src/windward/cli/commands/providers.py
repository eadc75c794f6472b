"""`windward providers`: list provider packages, and install them without the Airflow that they require."""

import json
import subprocess
import sys

import click
from packaging.requirements import InvalidRequirement, Requirement

from windward.cli import options, output
from windward.cli.commands.install import install_here, installer_option
from windward.compat.finder import activate_airflow_shim
from windward.compat.names import PACKAGE_PREFIX, short_name
from windward.model.errors import WindwardError
from windward.packages.requirements import COMMAND_LINE, Entry, Requirements
from windward.sdk import extensions

#: The providers that Windward implements itself. An installed package replaces any of them but `standard`.
_BUILT_IN = ("standard", "common-compat", "common-sql", "http", "mysql", "postgres", "smtp", "sqlite")
#: The extras that a provider needs for its deferrable tasks.
_EXTRAS = {"amazon": {"aiobotocore"}}

group = options.Group("providers", help="Install and list Airflow's provider packages.")


@group.command("list")
@options.output
def list_providers(fmt: str) -> None:
    """List the installed and the built-in providers."""
    activate_airflow_shim()
    rows = {name: _row(name, "built in") for name in _BUILT_IN}
    for provider in extensions.installed_providers():
        name = short_name(provider.package)
        if name == "standard":
            rows[name]["note"] = f"the installed {provider.version} is not used"
            continue
        rows[name] = _row(name, provider.version, provider.package) | {
            "connection_types": [kind["connection-type"] for kind in provider.data.get("connection-types") or ()],
            "note": provider.problem,
        }
    output.print_rows([rows[name] for name in sorted(rows)], fmt, ("name", "version", "note"))


def _row(name: str, version: str, package: str | None = None) -> dict[str, object]:
    return {"name": name, "package_name": package, "version": version, "connection_types": [], "note": ""}


@group.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@installer_option
def add(names: tuple[str, ...], installer: str | None) -> None:
    """Install providers into this environment, without installing Airflow.

    Examples of NAME: amazon, cncf-kubernetes, 'google==19.0.0', 'amazon[s3fs]'.
    """
    providers = [_parse_requirement(name) for name in names]
    requirements = Requirements([Entry.of(provider, COMMAND_LINE) for provider in providers])
    install_here(requirements, installer, keep_airflow=True)
    _report_installed([short_name(provider.name) for provider in providers])


def _parse_requirement(text: str) -> Requirement:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise WindwardError(f"{text!r} is not a provider name. Write it as in amazon or 'amazon==9.2.0'.") from None
    name = short_name(requirement.name)
    if name == "standard":
        raise WindwardError("The standard provider is built in, so there is nothing to add.")
    requirement.name = PACKAGE_PREFIX + name
    requirement.extras |= _EXTRAS.get(name, set())
    return requirement


def _report_installed(names: list[str]) -> None:
    """Check that the providers load, and print their versions. A new process checks, as libraries may have changed."""
    listing = subprocess.check_output([sys.executable, "-P", "-m", "windward", "providers", "list", "-o", "json"])
    rows = {row["name"]: row for row in json.loads(listing)}
    for name in names:
        problem = rows[name]["note"] if name in rows else "It does not register itself as a provider."
        if problem:
            raise WindwardError(f"{PACKAGE_PREFIX}{name} is installed, but does not load. {problem}")
    for name in names:
        print(f"{name} {rows[name]['version']} is installed.")
