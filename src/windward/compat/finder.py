"""The import hook that creates the modules under `airflow` on demand.

An installed provider's module always wins, even a broken one, and we supply only the modules and names that it lacks.
The exception is `airflow.providers.standard`, which is always ours.
"""

import contextlib
import functools
import importlib
import importlib.abc
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from windward.compat import version_overrides
from windward.compat.names import COMMON_COMPAT, PROVIDER_ROWS, AirflowModule, Target, airflow_modules, provider_of
from windward.compat.placeholders import UnsupportedPlaceholder, alternative_to
from windward.packages.placeholders import REPLACED, metadata_text
from windward.sdk import plugins, runtime
from windward.sdk.web_placeholders import web_placeholders

_PROVIDERS = "airflow.providers"
_MACRO_PACKAGES = ("airflow.macros", "airflow.sdk.execution_time.macros")
#: Airflow's examples import each other through this package, so it stands for the DAG folder.
EXAMPLES = "airflow.example_dags"
#: The folders in which a provider keeps what only Airflow's servers and command line use.
SERVER_FOLDERS = frozenset({"auth_manager", "bundles", "cli", "executors", "log", "plugins"})


@functools.cache
def moved_modules() -> dict[str, AirflowModule]:
    """Return the module paths that Airflow and its providers have dropped, with their successors, from `moved.txt`."""
    table: dict[str, AirflowModule] = {}
    for line in Path(__file__).with_name("moved.txt").read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        old, new, *listed = line.split()
        path = _full_path(old)
        table.setdefault(path, AirflowModule()).add(_full_path(new), listed)
        # A provider's own folders are left out, so that one which is not installed is seen to be missing.
        while (path := path.rpartition(".")[0]) not in ("airflow", provider_of(path)):
            table.setdefault(path, AirflowModule())
    return table


class AliasModule(ModuleType):
    """A module under `airflow` that imports each of its names on first use."""

    def __getattr__(self, name: str) -> Any:
        served = _served_names(self.__name__)
        if name == "__all__":
            # Leave out the moved names, which need a provider, unless the module has no others.
            served = airflow_modules().get(self.__name__, served)
            wildcard_names = [key for path in served.whole for key in dir(importlib.import_module(path))]
            return [key for key in (*served.names, *wildcard_names) if not key.startswith("_")]
        if target := served.names.get(name):
            return _resolve(target, self.__name__)
        if not name.startswith("_"):
            for module in map(_import_module, served.whole):
                if hasattr(module, name):
                    return getattr(module, name)
        if f"{self.__name__}.{name}" in airflow_modules():  # Files use `airflow.utils.dates` without importing it.
            return importlib.import_module(f"{self.__name__}.{name}")
        if not name.startswith("__") and alternative_to(f"{self.__name__}.{name}"):
            return UnsupportedPlaceholder(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        # `airflow.decorators.task_group` is a function and a module, and importing the one must not hide the other.
        if not (isinstance(value, AliasModule) and name in _served_names(self.__name__).names):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*vars(self), *self.__all__]


class CompletingLoader(SourceFileLoader):
    """Loads an installed provider's module, and adds the names from our tables that it lacks."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        provider_getattr = vars(module).get("__getattr__")

        def getattr_with_fallback(name: str) -> Any:
            target = _served_names(self.name).names.get(name)
            if provider_getattr:
                with contextlib.suppress(AttributeError) if target else contextlib.nullcontext():
                    return provider_getattr(name)
            if target:
                return _resolve(target, self.name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}", name=name, obj=module)

        vars(module)["__getattr__"] = getattr_with_fallback


class WebPlaceholderLoader(SourceFileLoader):
    """Loads a provider's module that may define web views, such as the one with the links of Databricks' operators."""

    def exec_module(self, module: ModuleType) -> None:
        with web_placeholders(self.path):
            super().exec_module(module)


class AirflowMetadata(metadata.Distribution):
    """The metadata of one of Airflow's own packages, with the version that Windward is compatible with."""

    def __init__(self, package: str) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        return metadata_text(self._package, REPLACED[self._package]) if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[2] / path


class PluginMacroLoader(importlib.abc.Loader):
    """Loads a plugin's macros as a module, for `from airflow.macros.my_plugin import my_macro`."""

    def __init__(self, macros: dict[str, Any]) -> None:
        self._macros = macros

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._macros)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds and loads the modules under `airflow` that our tables list."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == EXAMPLES:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(runtime.settings().dags_folder)]
            return spec
        if name in version_overrides.LOADERS and (found := PathFinder.find_spec(name, path)) and found.origin:
            found.loader = version_overrides.LOADERS[name](name, found.origin)
            return found
        if not name.startswith("airflow."):
            return None
        if not is_served(name):
            package, _, plugin = name.rpartition(".")
            if package in _MACRO_PACKAGES and (macros := plugins.plugin_macros(plugin)):
                return ModuleSpec(name, PluginMacroLoader(vars(macros)))
            return _find_server_module(name, path)
        spec = ModuleSpec(name, self, origin="windward", is_package=True)
        if name == _PROVIDERS:
            spec.submodule_search_locations = _provider_folders()
        elif _may_be_installed(name) and path and (found := PathFinder.find_spec(name, path)):
            if not found.origin:  # Only a folder, such as `common`, in which other providers may lie.
                spec.submodule_search_locations = list(found.submodule_search_locations or ())
                return spec
            if _served_names(name).names and isinstance(found.loader, SourceFileLoader):
                found.loader = CompletingLoader(name, found.origin)
            return found
        return spec

    def find_distributions(self, context: metadata.DistributionFinder.Context | None = None) -> list[AirflowMetadata]:
        """Answer `importlib.metadata` for Airflow's own packages, whether or not anything is installed for them."""
        if not context or not context.name or context.path is not sys.path:
            return []
        name = re.sub(r"[-_.]+", "-", context.name.lower())
        return [AirflowMetadata(name)] if name in REPLACED else []

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return AliasModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install(name: str) -> None:
    """Turn the shim, as it is being imported, into the `airflow` package."""
    shim = sys.modules[name]
    assert shim.__spec__
    # An empty path, so that no module of a real Airflow in site-packages is ever found through it.
    shim.__path__ = shim.__spec__.submodule_search_locations = []
    shim.__class__ = AliasModule
    sys.meta_path.insert(0, Finder())


def activate_airflow_shim() -> None:
    """Make `import airflow` give our shim in this process, even if a real Airflow is installed."""
    if "airflow" in sys.modules:
        return
    shim = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_shim")
    sys.path.insert(0, shim)
    try:
        importlib.import_module("airflow")
    finally:
        sys.path.remove(shim)


def is_served(module: str) -> bool:
    """Return whether our tables list a module path, or a path above it that cannot apply here."""
    return module in airflow_modules() or module in moved_modules() or bool(alternative_to(module))


def is_placeholder(path: str) -> bool:
    """Return whether the dotted path of a module or name leads to a placeholder."""
    module, _, name = path.rpartition(".")
    is_real = path in airflow_modules() or name in _served_names(module).names
    return bool(alternative_to(path)) and not is_real


def modules_to_preload() -> list[str]:
    """Return the modules that a fork server can import without running an installed provider's code."""
    targets = {path: {target.module for target in served.names.values()} for path, served in airflow_modules().items()}
    replaceable = [path for path in targets if _may_be_installed(path)]
    packages = (os.path.join(folder, *path.split(".")[2:]) for folder in _provider_folders() for path in replaceable)
    everything = {*targets, *(module for modules in targets.values() for module in modules)}
    if any(os.path.isfile(os.path.join(package, "__init__.py")) for package in packages):
        built_in = (path for path in replaceable if not path.startswith(f"airflow.{COMMON_COMPAT}"))
        everything -= {*replaceable, *(module for path in built_in for module in targets[path])}
    return sorted(everything)


def _find_server_module(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Find an installed provider's module that is in one of `SERVER_FOLDERS`. None for any other module."""
    if not (path and _may_be_installed(name) and SERVER_FOLDERS.intersection(name.split("."))):
        return None
    found = PathFinder.find_spec(name, path)
    if found and found.origin and isinstance(found.loader, SourceFileLoader):
        found.loader = WebPlaceholderLoader(name, found.origin)
    return found


def _full_path(module: str) -> str:
    if module.startswith("windward."):
        return module
    return f"airflow.providers{module}" if module.startswith(".") else f"airflow.{module}"


@functools.cache
def _served_names(module: str) -> AirflowModule:
    current = airflow_modules().get(module, AirflowModule())
    moved = moved_modules().get(module, AirflowModule())
    return AirflowModule(moved.names | current.names, current.whole + moved.whole)


def _resolve(target: Target, asked_at: str) -> Any:
    """Return the object for a name that `asked_at` serves: an installed provider's if there is one, or else ours."""
    path, name = _primary_paths().get(target, target)
    if path == asked_at:
        path, name = target
    module = _import_module(path)
    if not hasattr(module, name):  # An AttributeError would be taken to be about the old name.
        raise ImportError(f"cannot import name {name!r} from {path!r}", name=path)
    return getattr(module, name)


def _import_module(path: str) -> ModuleType:
    """Import a module. If a parent package is missing, record the whole path on the error, for its hint."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if path.startswith(f"{error.name}."):
            vars(error)["windward_wanted"] = path
        raise


@functools.cache
def _primary_paths() -> dict[Target, tuple[str, str]]:
    """Return the provider module and name where Airflow defines each of our built-in provider classes."""
    found: dict[Target, tuple[str, str]] = {}
    for our_module, listed, places in PROVIDER_ROWS:
        first = places.split()[0]
        if first.startswith("providers."):
            for entry in listed.split():
                airflow_name, _, name = entry.partition("=")
                target = Target(f"windward.{our_module}", name or airflow_name)
                found.setdefault(target, (f"airflow.{first}", airflow_name))
    return found


def _may_be_installed(name: str) -> bool:
    return name.startswith(f"{_PROVIDERS}.") and name.split(".")[2] != "standard"


def _provider_folders() -> list[str]:
    folders = (os.path.join(entry, "airflow", "providers") for entry in sys.path)
    return [folder for folder in folders if os.path.isdir(folder)]
