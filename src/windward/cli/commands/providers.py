import click

from windward.cli import installing, options, output
from windward.compat.finder import activate_airflow_shim
from windward.model.providers import short_name
from windward.sdk import extensions

command = options.Group("providers", help="Install and list Airflow's provider packages.")

#: An installed package takes the place of each but the first.
_BUILT_IN = ("standard", "common-compat", "common-sql", "http", "mysql", "postgres", "smtp", "sqlite")


@command.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--installer", type=click.Choice(["uv", "pip"]), help="By default uv, if there is one.")
def add(names: tuple[str, ...], installer: str | None) -> None:
    """Install providers into this environment, without Airflow.

    A NAME is as in amazon, cncf-kubernetes, 'google==19.0.0' or 'amazon[s3fs]'.
    """
    for line in installing.add(names, installer):
        output.say(line)


@command.command("list")
@options.form
def list_providers(form: str) -> None:
    """List the installed providers, and those that are built in."""
    activate_airflow_shim()
    rows = {name: _row(name, "built in") for name in _BUILT_IN}
    for each in extensions.installed_providers():
        if (name := short_name(each.package)) == "standard":
            rows[name]["note"] = f"the installed {each.version} is not used"
            continue
        rows[name] = _row(name, each.version, each.package) | {
            "connection_types": [kind["connection-type"] for kind in each.data.get("connection-types") or ()],
            "note": each.problem,
        }
    output.show([rows[name] for name in sorted(rows)], form, ("name", "version", "note"))


def _row(name: str, version: str, package: str | None = None) -> dict[str, object]:
    return {"name": name, "package_name": package, "version": version, "connection_types": [], "note": ""}
