"""What providers borrow from Airflow to run Python elsewhere: in a container, or in a virtual environment."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from windward.operators.isolated import installers, packing

#: The provider runs it with the file of arguments and the file for the result.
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


class _Serializers(Mapping[str, ModuleType]):
    """Each is imported when it is used, since it may not be installed."""

    def __getitem__(self, name: str) -> ModuleType:
        return packing.load_serializer(name)

    def __contains__(self, name: object) -> bool:
        return name in packing.SERIALIZERS

    def __iter__(self) -> Iterator[str]:
        return iter(packing.SERIALIZERS)

    def __len__(self) -> int:
        return len(packing.SERIALIZERS)


SERIALIZERS = _Serializers()


def write_python_script(
    jinja_context: Mapping[str, Any], filename: str, render_template_as_native_obj: bool = False
) -> None:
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
    """Gives its interpreter."""
    listed = [
        *(requirements or ()),
        *([f"-r {Path(requirements_file_path).absolute()}"] if requirements_file_path else ()),
    ]
    version = python_bin.removeprefix("python")
    recipe = installers.Recipe(listed, version, system_site_packages, list(pip_install_options or ()), index_urls)
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch:
        installers.build(recipe, Path(venv_directory), Path(scratch))
    return str(installers.python_in(Path(venv_directory)))
