"""Turns functions into DAGs and task groups."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, overload

from windward.model.errors import suggestion
from windward.sdk import context
from windward.sdk.dag import DAG
from windward.sdk.defaults import argument_names
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.expansion import EachMapping, EveryCombination, Expansion, MappedArgument
from windward.sdk.groups import TaskGroup
from windward.sdk.xcom_arg import RETURN_KEY, PlainXComArg

P = ParamSpec("P")


@overload
def dag(dag_id: Callable[P, Any], /) -> Callable[P, DAG]: ...
@overload
def dag(dag_id: str = "", *args: Any, **options: Any) -> Callable[[Callable[P, Any]], Callable[P, DAG]]: ...
def dag(dag_id: Any = "", *args: Any, **options: Any) -> Any:
    """Make a function build a DAG when it is called. Its arguments become params; `options` are those of DAG."""
    if callable(dag_id):
        return dag(**options)(dag_id)

    def decorate(build: Callable[..., Any]) -> Callable[..., DAG]:
        @functools.wraps(build)
        def make(*values: Any, **named: Any) -> DAG:
            bound = inspect.signature(build).bind(*values, **named)
            bound.apply_defaults()
            with DAG(dag_id or build.__name__, *args, **options) as made:
                made.doc_md = made.doc_md or build.__doc__
                for name, parameter in bound.signature.parameters.items():
                    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                        bound.arguments[name] = made.param(name, bound.arguments[name])
                returned = build(*bound.args, **bound.kwargs)
                if isinstance(returned, PlainXComArg) and returned.key == RETURN_KEY:
                    made.add_result(returned)
            return made

        return make

    return decorate


class Decorated:
    """A function, and the options with which a call adds it to the DAG."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TypeError(f"{function!r} is not a function. Give options by name, as in task_id={function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.kwargs = dict(options)
        self._shared: dict[str, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<function {getattr(self, '__name__', '?')}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def override(self, **options: Any) -> typing.Self:
        """The same function with other options."""
        return self._changed(kwargs=self.kwargs | options)

    def partial(self, **shared: Any) -> typing.Self:
        """The function's arguments that all instances share. `.expand(...)` then gives those that differ."""
        self._check_names("partial", shared)
        return self._changed(_shared=self._shared | shared)

    def expand(self, **mapped: Any) -> Any:
        """Run it once for each item; with several arguments, once for each combination."""
        self._check_names("expand", mapped)
        return self._expanded(EveryCombination(mapped), list(mapped), strict=False)

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> Any:
        """Run it once for each dict of arguments."""
        names = [name for name in inspect.signature(self.function).parameters if name not in self._shared]
        return self._expanded(EachMapping(kwargs), names, strict=strict)

    def _expanded(self, expansion: Expansion, names: list[str], *, strict: bool) -> Any:
        raise NotImplementedError

    def _check_names(self, method: str, given: Mapping[str, Any]) -> None:
        parameters = inspect.signature(self.function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name in given:
            if name in context.KEYS:
                raise ValueError(f"{method}() cannot set {name}, which is a name in the context. Rename the parameter.")
            if name not in parameters and not takes_any:
                fix = suggestion(name, parameters, "Options of the task itself go in override().")
                raise TypeError(f"{method}() got {name!r}, which {self.function.__name__}() does not take. {fix}")

    def _changed(self, **attributes: Any) -> typing.Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **attributes)
        return changed


class TaskGroupFactory(Decorated, Generic[P]):
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        self._check_options()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """What the function returns, or else the group."""
        with TaskGroup(**self._options()) as group:
            result = self.function(*args, **kwargs)
        return group if result is None else result

    def _expanded(self, expansion: Expansion, names: list[str], *, strict: bool) -> Any:
        with TaskGroup(**self._options()) as group:
            if group.mapped_by:
                raise NotImplementedError(
                    f"Group {group.group_id!r} is mapped inside a mapped group, which is not supported. "
                    "Map over a flat list of the combinations instead."
                )
            group.expansion = expansion
            expansion.note_sources()
            result = self.function(**self._shared | {name: MappedArgument(expansion, name) for name in names})
        group.set_upstream([task for task, _ in expansion.references()])
        return group if result is None else result

    def _check_options(self) -> None:
        for name in sorted(self.kwargs.keys() - argument_names(TaskGroup)):
            fix = suggestion(
                name, argument_names(TaskGroup), "If it is meant for its tasks, move it into default_args."
            )
            raise InvalidArgumentError(f"Task group {self.function.__name__!r} has no argument {name!r}. {fix}")

    def _options(self) -> dict[str, Any]:
        self._check_options()  # Again, for those of `override`.
        tooltip = inspect.getdoc(self.function) or ""
        return {"group_id": self.function.__name__, "tooltip": tooltip, "add_suffix_on_collision": True, **self.kwargs}


@overload
def task_group(python_callable: Callable[P, Any], /) -> TaskGroupFactory[P]: ...
@overload
def task_group(group_id: str | None = None, **options: Any) -> Callable[[Callable[P, Any]], TaskGroupFactory[P]]: ...
def task_group(group_id: Any = None, **options: Any) -> Any:
    """Make a function put the tasks that it creates into a TaskGroup."""
    if callable(group_id):
        return TaskGroupFactory(group_id, options)
    return lambda function: TaskGroupFactory(function, options | ({"group_id": group_id} if group_id else {}))
