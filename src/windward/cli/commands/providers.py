"""`windward providers`: list provider packages, and install them without the Airflow that they require."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

import click
from packaging.requirements import InvalidRequirement, Requirement

from windward.cli import options, output
from windward.compat.finder import activate_airflow_shim
from windward.compat.names import PACKAGE_PREFIX, short_name
from windward.model.errors import WindwardError
from windward.model.version import AIRFLOW_VERSION, TASK_SDK_VERSION
from windward.operators.virtualenv.environments import find_uv, index_environment
from windward.sdk import extensions

#: The providers that Windward implements itself. An installed package replaces any of them but `standard`.
_BUILT_IN = ("standard", "common-compat", "common-sql", "http", "mysql", "postgres", "smtp", "sqlite")
#: The Airflow packages that Windward replaces, and the versions that it is compatible with.
_CORE = {
    "apache-airflow": AIRFLOW_VERSION,
    "apache-airflow-core": AIRFLOW_VERSION,
    "apache-airflow-task-sdk": TASK_SDK_VERSION,
}
#: Packages that providers import without requiring them, because Airflow requires them.
_IMPLICIT_REQUIREMENTS = (
    "asgiref attrs deprecated dill httpx lazy-object-proxy methodtools pygtrie python-slugify structlog tabulate"
)
#: The extras that a provider needs for its deferrable tasks.
_EXTRAS = {"amazon": {"aiobotocore"}}
_FAILURE_HINTS = {
    "mysql": "mysqlclient needs a compiler, pkg-config and MySQL's headers. Without it, the built-in hook is used.",
}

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
@click.option("--installer", type=click.Choice(["uv", "pip"]), help="Default: uv if it is installed, or else pip.")
def add(names: tuple[str, ...], installer: str | None) -> None:
    """Install providers into this environment, without installing Airflow.

    Examples of NAME: amazon, cncf-kubernetes, 'google==19.0.0', 'amazon[s3fs]'.
    """
    providers = [_parse_requirement(name) for name in names]
    short_names = [short_name(provider.name) for provider in providers]
    uv = None if installer == "pip" else find_uv()
    if not uv and (installer == "uv" or not importlib.util.find_spec("pip")):
        raise WindwardError(f"This environment has no {installer or 'uv and no pip'}. Install one, and try again.")
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch:
        try:
            _install(uv, [*map(str, providers), *_IMPLICIT_REQUIREMENTS.split()], Path(scratch))
        except subprocess.CalledProcessError:
            hints = [_FAILURE_HINTS[name] for name in short_names if name in _FAILURE_HINTS]
            fix = " ".join(hints) or "Check the name, as in amazon or cncf-kubernetes."
            raise WindwardError(f"{'uv' if uv else 'pip'} could not install that; its error is above. {fix}") from None
    _report_installed(short_names)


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


def _install(uv: str | None, requirements: list[str], scratch: Path) -> None:
    """Install the requirements with uv or pip, leaving out Airflow unless it is already installed."""
    # Windward's own requirements are constraints, so that no provider moves a library to an incompatible version.
    own_constraints = scratch / "bounds.txt"
    own_requirements = [line for line in metadata.requires("windward") or () if "extra ==" not in line]
    own_constraints.write_text("\n".join(own_requirements))
    # In uv, --constraint replaces UV_CONSTRAINT instead of adding to it.
    user_constraints = os.environ.get("UV_CONSTRAINT", "").split() if uv else []
    requirements = [*requirements, *(f"--constraint={path}" for path in (own_constraints, *user_constraints))]
    install = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    installed_airflow = [f"{dist.name}=={dist.version}" for name in _CORE for dist in metadata.distributions(name=name)]
    if installed_airflow:
        _run(*install, *requirements, *installed_airflow)
    elif uv:
        overrides = scratch / "overrides.txt"
        overrides.write_text("".join(f"{name}; os_name == 'none'\n" for name in _CORE))
        _run(*install, "--override", overrides, *requirements)
    else:
        # pip cannot omit a requirement. So it resolves with empty wheels for Airflow, and then installs all the rest.
        wheels = [_write_empty_wheel(scratch, name, version) for name, version in _CORE.items()]
        _run(*install, "--dry-run", "--quiet", "--report", scratch / "plan.json", *wheels, *requirements)
        planned = [item["metadata"] for item in json.loads((scratch / "plan.json").read_bytes())["install"]]
        if pins := [f"{package['name']}=={package['version']}" for package in planned if package["name"] not in _CORE]:
            _run(*install, "--no-deps", *pins)


def _write_empty_wheel(folder: Path, name: str, version: str) -> Path:
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=index_environment(None, for_uv=True))


def _report_installed(names: list[str]) -> None:
    """Check that the providers load, and print their versions. A new process checks, as libraries may have changed."""
    listing = subprocess.check_output([sys.executable, "-P", "-m", "windward", "providers", "list", "-o", "json"])
    rows = {row["name"]: row for row in json.loads(listing)}
    for name in names:
        problem = rows[name]["note"] if name in rows else "It does not register itself as a provider."
        if problem:
            raise WindwardError(f"{PACKAGE_PREFIX}{name} is installed, but does not load. {problem}")
    for name in names:
        output.print_line(f"{name} {rows[name]['version']} is installed.")
