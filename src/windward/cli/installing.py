"""Installs provider packages. Each requires Airflow, which has to be left out."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from windward.model.errors import WindwardError
from windward.model.providers import PACKAGE_PREFIX, short_name
from windward.model.version import AIRFLOW_VERSION
from windward.operators.virtualenv.environments import find_uv, index_environment

#: Each with the version that Windward stands in for.
_CORE = {"apache-airflow": AIRFLOW_VERSION, "apache-airflow-core": AIRFLOW_VERSION, "apache-airflow-task-sdk": "1.3.0"}
#: Providers import these without requiring them, since Airflow does.
_TAKEN_FOR_GRANTED = (
    "asgiref attrs deprecated dill httpx lazy-object-proxy methodtools pygtrie python-slugify structlog tabulate"
)
#: Without this its deferrable tasks cannot run.
_EXTRAS = {"amazon": {"aiobotocore"}}
_IF_IT_FAILS = {
    "mysql": "mysqlclient needs a compiler, pkg-config and MySQL's headers. Without it, the built-in hook is used.",
}


def add(names: Sequence[str], installer: str | None) -> list[str]:
    """Says what is there now, a line for each name."""
    wanted = [_requirement(name) for name in names]
    requirements = [*map(str, wanted), *_TAKEN_FOR_GRANTED.split()]
    uv = None if installer == "pip" else find_uv()
    if not uv and (installer == "uv" or not importlib.util.find_spec("pip")):
        raise WindwardError(f"This environment has no {installer or 'uv and no pip'}. Install one, and try again.")
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch:
        try:
            _install(uv, requirements, Path(scratch))
        except subprocess.CalledProcessError:
            hints = [_IF_IT_FAILS.get(short_name(each.name), "") for each in wanted]
            fix = " ".join(filter(None, hints)) or "Check the name, as in amazon or cncf-kubernetes."
            raise WindwardError(f"{'uv' if uv else 'pip'} could not install that, and says why above. {fix}") from None
    return _as_loaded([each.name for each in wanted])


def _requirement(given: str) -> Requirement:
    try:
        requirement = Requirement(given)
    except InvalidRequirement:
        raise WindwardError(f"{given!r} is no provider's name. Write it as in amazon or 'amazon==9.2.0'.") from None
    if (name := short_name(requirement.name)) == "standard":
        raise WindwardError("The standard provider is built in, so there is nothing to add.")
    requirement.name = PACKAGE_PREFIX + name
    requirement.extras |= _EXTRAS.get(name, set())
    return requirement


def _install(uv: str | None, requirements: list[str], scratch: Path) -> None:
    # So that no provider takes a library to a version that Windward cannot work with.
    ours = [each for each in metadata.requires("windward") or () if "extra ==" not in each]
    (bounds := scratch / "bounds.txt").write_text("\n".join(ours))
    # To uv the option takes the place of its variable.
    theirs = os.environ.get("UV_CONSTRAINT", "").split() if uv else []
    requirements = [*requirements, *(f"--constraint={each}" for each in (bounds, *theirs))]
    install = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    if real := [f"{each.name}=={each.version}" for name in _CORE for each in metadata.distributions(name=name)]:
        _run(*install, *requirements, *real)
    elif uv:
        (overrides := scratch / "overrides.txt").write_text("".join(f"{name}; os_name == 'none'\n" for name in _CORE))
        _run(*install, "--override", overrides, *requirements)
    else:
        # pip cannot leave a requirement out. So it plans with empty stand-ins, and then installs the rest of its plan.
        stand_ins = [_empty_wheel(scratch, name, version) for name, version in _CORE.items()]
        _run(*install, "--dry-run", "--quiet", "--report", scratch / "plan.json", *stand_ins, *requirements)
        planned = (each["metadata"] for each in json.loads((scratch / "plan.json").read_bytes())["install"])
        if pins := [f"{each['name']}=={each['version']}" for each in planned if each["name"] not in _CORE]:
            _run(*install, "--no-deps", *pins)


def _empty_wheel(folder: Path, name: str, version: str) -> Path:
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=index_environment(None, for_uv=True))


def _as_loaded(packages: list[str]) -> list[str]:
    """Asked of a new process, since libraries that this one has imported may just have changed."""
    listing = subprocess.check_output([sys.executable, "-P", "-m", "windward", "providers", "list", "-o", "json"])
    rows = {row["name"]: row for row in json.loads(listing)}
    for name in map(short_name, packages):
        if problem := rows[name]["note"] if name in rows else "It does not announce itself as a provider.":
            raise WindwardError(f"{PACKAGE_PREFIX}{name} is installed, but does not load. {problem}")
    return [f"{name} {rows[name]['version']} is installed." for name in map(short_name, packages)]
