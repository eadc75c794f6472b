"""Makes the modules under `airflow` on demand. Installed providers keep their own files."""

import importlib
import importlib.abc
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from windward.compat.table import aliases

_PROVIDERS = "airflow.providers"


class AliasModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        alias = aliases()[self.__name__]
        if name == "__all__":
            public = [each for home in alias.whole for each in dir(importlib.import_module(home))]
            return [each for each in (*alias.names, *public) if not each.startswith("_")]
        if home := alias.names.get(name):
            return getattr(importlib.import_module(home.module), home.name)
        for module in () if name.startswith("_") else map(importlib.import_module, alias.whole):
            if hasattr(module, name):
                return getattr(module, name)
        if f"{self.__name__}.{name}" in aliases():  # Files reach `airflow.utils.dates` without importing it.
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        # `airflow.decorators.task_group` is a function and a module, and importing the one must not hide the other.
        if not (isinstance(value, AliasModule) and name in aliases()[self.__name__].names):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*vars(self), *self.__all__]


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("airflow.") or name not in aliases():
            return None
        spec = ModuleSpec(name, self, origin="windward", is_package=True)
        if name == _PROVIDERS:
            folders = (os.path.join(entry, "airflow", "providers") for entry in sys.path)
            spec.submodule_search_locations = [folder for folder in folders if os.path.isdir(folder)]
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


def answer_for_airflow() -> None:
    """Make sure that `import airflow` means us in this process, even beside a real one."""
    shim = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_shim")
    sys.path.insert(0, shim)
    try:
        importlib.import_module("airflow")
    finally:
        sys.path.remove(shim)
