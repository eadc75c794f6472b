"""Metadata that stands for Airflow's own packages, so that installers and libraries find them installed.

Every command imports this module, so it reads folder names instead of using `importlib.metadata`.
"""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from windward.model.version import AIRFLOW_VERSION, STANDARD_PROVIDER_VERSION, TASK_SDK_VERSION

STANDARD_PROVIDER = "apache-airflow-providers-standard"
#: The packages that Windward replaces, with the version of each that it is compatible with.
REPLACED = {
    "apache-airflow": AIRFLOW_VERSION,
    "apache-airflow-core": AIRFLOW_VERSION,
    "apache-airflow-task-sdk": TASK_SDK_VERSION,
    STANDARD_PROVIDER: STANDARD_PROVIDER_VERSION,
}
#: The file that tells a placeholder's metadata from a real package's.
_MARKER = "WINDWARD_PLACEHOLDER"


class AirflowPackage(NamedTuple):
    """The installed metadata of a package that Windward replaces."""

    name: str
    version: str
    folder: Path
    is_placeholder: bool


def find_airflow_packages(folders: Iterable[str | Path] | None = None) -> list[AirflowPackage]:
    """Return the real packages and the placeholders in some folders, or else on `sys.path`, sorted by name."""
    found = []
    for folder in dict.fromkeys(sys.path if folders is None else folders):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder):
                if not (entry.startswith("apache_airflow") and entry.endswith(".dist-info")):
                    continue
                stem, _, version = entry.removesuffix(".dist-info").partition("-")
                name, path = stem.replace("_", "-"), Path(folder, entry)
                if name in REPLACED:
                    found.append(AirflowPackage(name, version, path, (path / _MARKER).exists()))
    return sorted(found)


def real_airflow(packages: Iterable[AirflowPackage]) -> AirflowPackage | None:
    """Return the package that shows that Apache Airflow itself is installed, if there is one."""
    real = (package for package in packages if not package.is_placeholder and package.name != STANDARD_PROVIDER)
    return next(real, None)


def metadata_text(name: str, version: str) -> str:
    """Return the METADATA file of a placeholder."""
    summary = "A placeholder without code. Windward provides the airflow package"
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n"


def placeholder_files(name: str, version: str) -> dict[str, str]:
    """Return the content of each file of a placeholder, by its path in site-packages or in a wheel."""
    files = {
        _MARKER: "",
        "METADATA": metadata_text(name, version),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    files["RECORD"] = "".join(f"{folder}/{file},,\n" for file in (*files, "RECORD"))
    return {f"{folder}/{file}": text for file, text in files.items()}


def write_placeholders(site_packages: Path) -> None:
    """Give each replaced package that is not really installed a placeholder with the current version."""
    missing = dict(REPLACED)
    for package in find_airflow_packages([site_packages]):
        if package.is_placeholder:
            import shutil

            shutil.rmtree(package.folder)
        else:
            missing.pop(package.name, None)
    for name, version in missing.items():
        for path, text in placeholder_files(name, version).items():
            (site_packages / path).parent.mkdir(exist_ok=True)
            (site_packages / path).write_text(text, "utf-8")


def update_placeholders(packages: Iterable[AirflowPackage]) -> None:
    """Rewrite the placeholders that another version of Windward wrote, if their folder can be written."""
    for package in packages:
        if package.is_placeholder and package.version != REPLACED[package.name]:
            with contextlib.suppress(OSError):
                write_placeholders(package.folder.parent)
            return
