"""Stand-ins for `ProvidersManager` and the virtualenv helpers that providers import."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from windward.operators.virtualenv import environments, serialization
from windward.sdk import extensions

#: The script that a provider runs, with the paths of the arguments file and the result file.
_SCRIPT = """\
from __future__ import annotations
import os, sys, {pickling_library}
virtualenv_string_args = []
{python_callable_source}

def _windward_call(arguments, result):
    call = {{"args": (), "kwargs": {{}}}}
    if os.path.getsize(arguments):
        with open(arguments, "rb") as file:
            call = {pickling_library}.load(file)
    returned = {python_callable}(*call["args"], **call["kwargs"])
    with open(result, "wb") as file:
        if returned is not None:
            {pickling_library}.dump(returned, file)

_windward_call(*sys.argv[1:3])
"""


class HookInfo(NamedTuple):
    hook_class_name: str
    package_name: str
    connection_type: str


class DialectInfo(NamedTuple):
    name: str
    dialect_class_name: str
    provider_name: str


class ProvidersManager:
    """Lists the installed providers, and the connection types and SQL dialects that they declare."""

    @property
    def providers(self) -> dict[str, extensions.Provider]:
        return {provider.package: provider for provider in extensions.installed_providers() if not provider.problem}

    @property
    def hooks(self) -> dict[str, HookInfo]:
        return {
            entry["connection-type"]: HookInfo(entry["hook-class-name"], provider.package, entry["connection-type"])
            for provider, entry in extensions.provider_entries("connection-types")
        }

    @property
    def dialects(self) -> dict[str, DialectInfo]:
        return {
            entry["dialect-type"]: DialectInfo(entry["dialect-type"], entry["dialect-class-name"], provider.package)
            for provider, entry in extensions.provider_entries("dialects")
        }


class _Serializers(Mapping[str, ModuleType]):
    """Maps each serializer's name to its module, which is imported on use because it may not be installed."""

    def __getitem__(self, name: str) -> ModuleType:
        return serialization.load_serializer(name)

    def __contains__(self, name: object) -> bool:
        return name in serialization.SERIALIZERS

    def __iter__(self) -> Iterator[str]:
        return iter(serialization.SERIALIZERS)

    def __len__(self) -> int:
        return len(serialization.SERIALIZERS)


SERIALIZERS = _Serializers()


def write_python_script(
    jinja_context: Mapping[str, Any], filename: str, render_template_as_native_obj: bool = False
) -> None:
    """Write the script that calls a task's function elsewhere, such as in a container."""
    Path(filename).write_text(_SCRIPT.format_map(jinja_context), "utf-8")


def prepare_virtualenv(
    venv_directory: str,
    python_bin: str,
    system_site_packages: bool,
    requirements: Sequence[str] | None = None,
    requirements_file_path: str | None = None,
    pip_install_options: Sequence[str] | None = None,
    index_urls: list[str] | None = None,
) -> str:
    """Build a virtual environment, and return the path of its interpreter."""
    listed = list(requirements or ())
    if requirements_file_path:
        listed.append(f"-r {Path(requirements_file_path).absolute()}")
    version = python_bin.removeprefix("python")
    spec = environments.VenvSpec(listed, version, system_site_packages, list(pip_install_options or ()), index_urls)
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch:
        environments.build_venv(spec, Path(venv_directory), Path(scratch))
    return str(environments.python_in(Path(venv_directory)))
