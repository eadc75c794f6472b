"""Hands `default_args` to every constructor of an operator. Each task runs its DAG file, so this has to be quick."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from windward.model.errors import suggestion
from windward.sdk import authoring
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.groups import group_for

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def merged_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The DAG's `default_args`, then the group's, then the task's own."""
    group = arguments.get("task_group") or group_for(arguments.get("dag"))
    own = arguments.get("default_args") or {}
    return {**group.dag.default_args, **group.default_args, **own} if group else dict(own)


def taking_defaults(init: Callable[..., None]) -> Callable[..., None]:
    parameters = list(inspect.signature(init).parameters.values())[1:]
    named = frozenset(each.name for each in parameters if each.kind in _BY_NAME)
    required = frozenset(each.name for each in parameters if each.kind in _BY_NAME and each.default is each.empty)
    passes_on = "default_args" in named or any(each.kind is each.VAR_KEYWORD for each in parameters)

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if args:
            raise InvalidArgumentError(f"{type(self).__name__} takes only named arguments, as in task_id={args[0]!r}.")
        outermost = "defined_at" not in self.__dict__
        if outermost:
            self.defined_at = authoring.caller()
        defaults = merged_defaults(kwargs)
        for name in named.intersection(defaults):
            kwargs.setdefault(name, defaults[name])
        if missing := required.difference(kwargs):
            raise InvalidArgumentError(
                f"{_called(self, kwargs)} needs {' and '.join(sorted(missing))}.{_typo(missing, kwargs)}"
            )
        if passes_on:
            kwargs["default_args"] = defaults
        init(self, **kwargs)
        if outermost:
            self._constructed()

    construct.takes_defaults = True  # type: ignore[attr-defined]
    return construct


_NAMES: dict[type, set[str]] = {}


def argument_names(kind: type) -> set[str]:
    """Everything that the constructors of a class and its bases take by name."""
    if kind not in _NAMES:
        _NAMES[kind] = {each.name for each in _parameters(kind) if each.kind in _BY_NAME} - {"self"}
    return _NAMES[kind]


def unknown_argument(kind: type, task_id: object, name: str) -> InvalidArgumentError:
    fix = suggestion(name, argument_names(kind), "Remove it.")
    return InvalidArgumentError(f"{kind.__name__} {task_id!r} has no argument {name!r}. {fix}")


def _parameters(kind: type) -> Iterator[inspect.Parameter]:
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            yield from inspect.signature(vars(base)["__init__"]).parameters.values()


def _called(operator: object, arguments: Mapping[str, Any]) -> str:
    return type(operator).__name__ + (f" {arguments['task_id']!r}" if "task_id" in arguments else "")


def _typo(missing: frozenset[str], arguments: Mapping[str, Any]) -> str:
    return next((f" Is {given!r} a slip?" for given in arguments if suggestion(given, missing)), "")
