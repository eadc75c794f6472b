"""The import hook that creates the modules under `airflow` on demand."""

import contextlib
import functools
import importlib
import importlib.abc
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from windward.compat.index import AirflowModule, Target, airflow_modules
from windward.compat.names import COMMON_COMPAT, PROVIDER_ROWS
from windward.model.providers import provider_of
from windward.sdk import runtime


@functools.cache
def moved_modules() -> dict[str, AirflowModule]:
    table: dict[str, AirflowModule] = {}
    for line in Path(__file__).with_name("moved.txt").read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        old, new, *listed = line.split()
        table.setdefault(path := _in_full(old), AirflowModule()).add(_in_full(new), listed)
        # A provider's own folders are left out, so that one which is not installed is seen to be missing.
        while (path := path.rpartition(".")[0]) not in ("airflow", provider_of(path)):
            table.setdefault(path, AirflowModule())
    return table


def _in_full(module: str) -> str:
    if module.startswith("windward."):
        return module
    return f"airflow.providers{module}" if module.startswith(".") else f"airflow.{module}"


# Makes the modules under `airflow` on demand.
#
# An installed provider's module always wins, even a broken one, and we supply only the modules and names that it lacks.
# The exception is `airflow.providers.standard`, which is always ours.


_PROVIDERS = "airflow.providers"
#: Airflow's examples import their neighbours through it, so it stands for the DAG folder that they were copied to.
EXAMPLES = "airflow.example_dags"


class AliasModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        alias = _alias(self.__name__)
        if name == "__all__":
            alias = airflow_modules().get(
                self.__name__, alias
            )  # Without what needs a provider, if there is anything else.
            public = [each for home in alias.whole for each in dir(importlib.import_module(home))]
            return [each for each in (*alias.names, *public) if not each.startswith("_")]
        if home := alias.names.get(name):
            return _active(home, self.__name__)
        for module in () if name.startswith("_") else map(_imported, alias.whole):
            if hasattr(module, name):
                return getattr(module, name)
        if f"{self.__name__}.{name}" in airflow_modules():  # Files reach `airflow.utils.dates` without importing it.
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        # `airflow.decorators.task_group` is a function and a module, and importing the one must not hide the other.
        if not (isinstance(value, AliasModule) and name in _alias(self.__name__).names):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*vars(self), *self.__all__]


class CompletingLoader(SourceFileLoader):
    """Loads an installed provider's module, and adds the names of ours that it does not have."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        own = vars(module).get("__getattr__")

        def missing(name: str) -> Any:
            home = _alias(self.name).names.get(name)
            if own:
                with contextlib.suppress(AttributeError) if home else contextlib.nullcontext():
                    return own(name)
            if home:
                return _active(home, self.name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}", name=name, obj=module)

        vars(module)["__getattr__"] = missing


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == EXAMPLES:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(runtime.settings().dags_folder)]
            return spec
        if not name.startswith("airflow.") or not is_served(name):
            return None
        spec = ModuleSpec(name, self, origin="windward", is_package=True)
        if name == _PROVIDERS:
            spec.submodule_search_locations = _provider_folders()
        elif _may_be_installed(name) and path and (found := PathFinder.find_spec(name, path)):
            if not found.origin:  # Only a folder, such as `common`, in which other providers may lie.
                spec.submodule_search_locations = list(found.submodule_search_locations or ())
                return spec
            if _alias(name).names and isinstance(found.loader, SourceFileLoader):
                found.loader = CompletingLoader(name, found.origin)
            return found
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return AliasModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(name: str) -> None:
    """Turn the shim, as it is being imported, into the `airflow` package."""
    shim = sys.modules[name]
    assert shim.__spec__
    # Empty, so that nothing of a real Airflow in site-packages is ever found through it.
    shim.__path__ = shim.__spec__.submodule_search_locations = []
    shim.__class__ = AliasModule
    sys.meta_path.insert(0, Finder())


def activate_airflow_shim() -> None:
    """Make sure that `import airflow` means us in this process, even beside a real one."""
    if "airflow" in sys.modules:
        return
    shim = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_shim")
    sys.path.insert(0, shim)
    try:
        importlib.import_module("airflow")
    finally:
        sys.path.remove(shim)


def is_served(module: str) -> bool:
    return module in airflow_modules() or module in moved_modules()


def modules_to_preload() -> list[str]:
    """Those that a warm parent can import without running an installed provider, which may be broken or unfit."""
    homes = {path: {home.module for home in alias.names.values()} for path, alias in airflow_modules().items()}
    replaceable = [path for path in homes if _may_be_installed(path)]
    packages = (os.path.join(folder, *path.split(".")[2:]) for folder in _provider_folders() for path in replaceable)
    everything = {*homes, *(module for modules in homes.values() for module in modules)}
    if any(os.path.isfile(os.path.join(package, "__init__.py")) for package in packages):
        built_in = (path for path in replaceable if not path.startswith(f"airflow.{COMMON_COMPAT}"))
        everything -= {*replaceable, *(module for path in built_in for module in homes[path])}
    return sorted(everything)


@functools.cache
def _alias(module: str) -> AirflowModule:
    ours, moved = airflow_modules().get(module, AirflowModule()), moved_modules().get(module, AirflowModule())
    return AirflowModule(moved.names | ours.names, ours.whole + moved.whole)


def _active(home: Target, asked_at: str) -> Any:
    """Our object, unless an installed provider has it at its own path."""
    path, name = _own_paths().get(home, home)
    if path == asked_at:
        path, name = home
    module = _imported(path)
    if not hasattr(module, name):  # An AttributeError would be taken to be about the old name.
        raise ImportError(f"cannot import name {name!r} from {path!r}", name=path)
    return getattr(module, name)


def _imported(path: str) -> ModuleType:
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if path.startswith(f"{error.name}."):
            vars(error)["windward_wanted"] = path
        raise


@functools.cache
def _own_paths() -> dict[Target, tuple[str, str]]:
    found: dict[Target, tuple[str, str]] = {}
    for ours, listed, places in PROVIDER_ROWS:
        if (first := places.split()[0]).startswith("providers."):
            for theirs, _, name in (each.partition("=") for each in listed.split()):
                found.setdefault(Target(f"windward.{ours}", name or theirs), (f"airflow.{first}", theirs))
    return found


def _may_be_installed(name: str) -> bool:
    return name.startswith(f"{_PROVIDERS}.") and name.split(".")[2] != "standard"


def _provider_folders() -> list[str]:
    folders = (os.path.join(entry, "airflow", "providers") for entry in sys.path)
    return [folder for folder in folders if os.path.isdir(folder)]
