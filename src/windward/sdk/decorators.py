"""Turns functions into DAGs, task groups and tasks."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, ParamSpec, overload

from windward.model.errors import suggestion
from windward.sdk import context
from windward.sdk.authoring import NOTSET
from windward.sdk.dag import DAG
from windward.sdk.expansion import EachMapping, EveryCombination, Expansion, MappedArgument
from windward.sdk.groups import TaskGroup, group_for
from windward.sdk.mapping import OperatorPartial
from windward.sdk.operator import BaseOperator
from windward.sdk.wiring import Wired
from windward.sdk.xcom_arg import PlainXComArg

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
                build(*bound.args, **bound.kwargs)
            return made

        return make

    return decorate


class _Decorated:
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
        return self._expanded(EveryCombination(mapped), list(mapped), strict=True)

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
            if name in self._shared:
                raise TypeError(f"{name} is given to partial() and again to {method}(). Remove it from one.")
            if name in context.KEYS:
                raise ValueError(f"{method}() cannot set {name}, which is a name in the context. Rename the parameter.")
            if name not in parameters and not takes_any:
                fix = suggestion(name, parameters, "Options of the task itself go in override().")
                raise TypeError(f"{method}() got {name!r}, which {self.function.__name__}() does not take. {fix}")

    def _changed(self, **attributes: Any) -> typing.Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **attributes)
        return changed


class TaskGroupFactory(_Decorated, Generic[P]):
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
            result = self.function(**self._shared, **{name: MappedArgument(expansion, name) for name in names})
        group.set_upstream([task for task, _ in expansion.references()])
        return group if result is None else result

    def _options(self) -> dict[str, Any]:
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


class DecoratedOperator(BaseOperator):
    """Mixed into the operator behind each kind of `@task`."""

    template_fields: Collection[str] = ("op_args", "op_kwargs")

    def __init__(
        self,
        *,
        task_id: str,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        kwargs_to_upstream: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs_to_upstream` goes to the other base, which may want the function too."""
        if group := kwargs.get("task_group") or group_for(kwargs.get("dag")):
            task_id = group.dag.names.free(group.child_id(""), task_id)
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        super().__init__(task_id=task_id, **(kwargs_to_upstream or {}), **kwargs)


class TaskFactory(_Decorated):
    """A function under `@task`. Calling it adds a task, and gives that task's result to come."""

    def __init__(self, function: Callable[..., Any], operator_class: type[BaseOperator], options: Mapping[str, Any]):
        super().__init__(function, options)
        self.operator_class = operator_class
        self.is_setup = self.is_teardown = self.on_failure_fail_dagrun = False
        self.kwargs.setdefault("task_id", getattr(function, "__name__", None))
        if self.kwargs.get("multiple_outputs") is None:
            self.kwargs["multiple_outputs"] = _returns_a_dict(function)
        self._signature = _with_context_optional(inspect.signature(function))

    # Not the function's own signature, since any argument may be another task's result.
    def __call__(self, *args: Any, **kwargs: Any) -> PlainXComArg:
        try:
            self._signature.bind(*args, **self._shared | kwargs)
        except TypeError as error:
            raise TypeError(f"Task {self.kwargs['task_id']!r} cannot be called like this: {error}.") from None
        return self._finished(self.operator_class(**self._arguments(op_args=args, op_kwargs=self._shared | kwargs)))

    def _expanded(self, expansion: Expansion, names: list[str], *, strict: bool) -> PlainXComArg:
        arguments = self._arguments(op_args=(), op_kwargs=self._shared)
        if group := arguments.get("task_group") or group_for(arguments.get("dag")):
            arguments["task_id"] = group.dag.names.free(group.child_id(""), arguments["task_id"])
        partial = OperatorPartial(self.operator_class, arguments)
        return self._finished(partial.expanded(expansion, strict=strict, into="op_kwargs"))

    def guarded(self, guard: Callable[[Any], None]) -> TaskFactory:
        """The same task, with `guard` called before its own `pre_execute`."""
        inner = self.kwargs.get("pre_execute")

        def pre_execute(context: Any) -> Any:
            guard(context)
            return inner(context) if inner else None

        return self.override(pre_execute=pre_execute)

    def __rshift__(self, other: object) -> Wired:
        name = self.kwargs["task_id"]
        raise TypeError(f"{name} is still a function. Call it to make the task, as in {name}().")

    __lshift__ = __rrshift__ = __rlshift__ = __rshift__

    def _arguments(self, **more: Any) -> dict[str, Any]:
        options = {name: value for name, value in self.kwargs.items() if name != "on_failure_fail_dagrun"}
        return {"python_callable": self.function, **more, **options}

    def _finished(self, operator: BaseOperator) -> PlainXComArg:
        if not (operator.doc or operator.doc_md or operator.doc_json or operator.doc_rst or operator.doc_yaml):
            operator.doc_md = self.function.__doc__
        if self.is_setup:
            operator.as_setup()
        if self.is_teardown:
            operator.as_teardown(
                on_failure_fail_dagrun=self.kwargs.get("on_failure_fail_dagrun", self.on_failure_fail_dagrun)
            )
        return PlainXComArg(operator)


TaskDecorator = Callable[[Callable[..., Any]], TaskFactory]


def task_decorator_factory(
    python_callable: Callable[..., Any] | None = None, *, decorated_operator_class: type[BaseOperator], **options: Any
) -> Any:
    """The body of a decorator that can be used bare or with options."""
    if python_callable is None:
        return lambda function: TaskFactory(function, decorated_operator_class, options)
    return TaskFactory(python_callable, decorated_operator_class, options)


def _with_context_optional(signature: inspect.Signature) -> inspect.Signature:
    parameters, optional_from_here = [], False
    for each in signature.parameters.values():
        required = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.default is each.empty
        # Python allows no required positional parameter after an optional one.
        if required and (each.name in context.KEYS or (optional_from_here and each.kind is not each.KEYWORD_ONLY)):
            each, optional_from_here = each.replace(default=NOTSET), True
        parameters.append(each)
    return signature.replace(parameters=parameters)


def _returns_a_dict(function: Callable[..., Any]) -> bool:
    annotation = getattr(function, "__annotations__", {}).get("return")
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation.partition("[")[0], getattr(inspect.unwrap(function), "__globals__", {}))
        except Exception:  # It may name what is imported only for type checkers.
            return False
    kind = typing.get_origin(annotation) or annotation
    return isinstance(kind, type) and issubclass(kind, Mapping)
