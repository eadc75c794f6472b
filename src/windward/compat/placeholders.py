"""Placeholders for the parts of Airflow that cannot apply here, such as executors and log handlers.

A module that imports one still loads, so that its other parts work. Using it raises an error that says what to use.
"""

import sys
import traceback
from collections.abc import Iterator
from typing import Any, Self

from windward.compat.provider_names import INAPPLICABLE_PATHS
from windward.model.errors import WindwardError
from windward.sdk.parse_context import is_library


def alternative_to(path: str) -> str | None:
    """Return what to use instead of a module or name that cannot apply here. None for any other."""
    while path and path not in INAPPLICABLE_PATHS:
        path = path.rpartition(".")[0]
    return INAPPLICABLE_PATHS.get(path)


class UnsupportedPlaceholder:
    """Stands for any class, function, module or constant below one of the paths in `INAPPLICABLE_PATHS`."""

    def __init__(self, path: str) -> None:
        self.__path = path

    def __getattr__(self, name: str) -> "UnsupportedPlaceholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return UnsupportedPlaceholder(f"{self.__path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _check_use(self.__path)
        is_decorator = len(args) == 1 and callable(args[0]) and not kwargs
        return args[0] if is_decorator else self

    def __iter__(self) -> Iterator[Any]:
        _check_use(self.__path)
        return iter(())

    def __str__(self) -> str:
        _check_use(self.__path)
        return self.__path

    def __repr__(self) -> str:
        return f"<{self.__path}, which is not supported>"

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[type]:
        def create(cls: type, *args: Any, **kwargs: Any) -> object:
            _check_use(self.__path)
            return object.__new__(cls)

        return (type(self.__path.rpartition(".")[2], (), {"__new__": create}),)

    def __instancecheck__(self, instance: object) -> bool:
        return False

    # Type annotations subscript and combine it.
    def __getitem__(self, key: object) -> Self:
        return self

    __or__ = __ror__ = __getitem__


def _check_use(path: str) -> None:
    """Raise, unless an installed package is being imported: it may declare commands or routes that nobody uses."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            is_being_imported = getattr(frame.f_globals.get("__spec__"), "_initializing", False)
            if is_being_imported and is_library(frame.f_code.co_filename):
                return
            break
    raise WindwardError(f"{path} is not supported. {alternative_to(path)}.")
