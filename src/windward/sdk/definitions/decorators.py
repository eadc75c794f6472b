"""The TaskFlow decorators: `@dag`, `@task_group`, `@asset` and the base of every `@task`."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Generic, ParamSpec, overload

from windward.model.assets import AssetExpression
from windward.model.errors import suggestion
from windward.sdk import parse_context
from windward.sdk.assets import Asset, AssetAll, BaseAsset
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.edges import DependencyMixin
from windward.sdk.definitions.mapping import (
    ExpandInput,
    KwargsExpandInput,
    MappedArgument,
    OperatorPartial,
    ProductExpandInput,
)
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.definitions.task_group import TaskGroup, current_group
from windward.sdk.definitions.xcom_arg import RETURN_KEY, PlainXComArg
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.execution import callables, context, scratch
from windward.sdk.execution.callables import run_to_completion
from windward.sdk.execution.context import Context
from windward.sdk.parse_context import NOTSET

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


class DecoratedFunction:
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
        return self._expanded(ProductExpandInput(mapped), list(mapped), strict=False)

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> Any:
        """Run it once for each dict of arguments."""
        names = [name for name in inspect.signature(self.function).parameters if name not in self._shared]
        return self._expanded(KwargsExpandInput(kwargs), names, strict=strict)

    def _expanded(self, expansion: ExpandInput, names: list[str], *, strict: bool) -> Any:
        raise NotImplementedError

    def _check_names(self, method: str, given: Mapping[str, Any]) -> None:
        parameters = inspect.signature(self.function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name in given:
            if name in context.CONTEXT_KEYS:
                raise ValueError(f"{method}() cannot set {name}, which is a name in the context. Rename the parameter.")
            if name not in parameters and not takes_any:
                fix = suggestion(name, parameters, "Options of the task itself go in override().")
                raise TypeError(f"{method}() got {name!r}, which {self.function.__name__}() does not take. {fix}")

    def _changed(self, **attributes: Any) -> typing.Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **attributes)
        return changed


class TaskGroupFactory(DecoratedFunction, Generic[P]):
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        self._check_options()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """What the function returns, or else the group."""
        with TaskGroup(**self._options()) as group:
            result = self.function(*args, **kwargs)
        return group if result is None else result

    def _expanded(self, expansion: ExpandInput, names: list[str], *, strict: bool) -> Any:
        with TaskGroup(**self._options()) as group:
            if group.enclosing_mapped_group:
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
        if group := kwargs.get("task_group") or current_group(kwargs.get("dag")):
            task_id = group.dag.names.unique_id(group.child_id(""), task_id)
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        super().__init__(task_id=task_id, **(kwargs_to_upstream or {}), **kwargs)

    def get_python_source(self) -> str:
        """For a decorator that runs the function elsewhere."""
        return callables.function_source(callables.unwrap_function(self.python_callable, self.task_id))


class DecoratedCallableOperator(DecoratedOperator):
    """For an operator that takes `python_callable` and its arguments itself."""

    template_fields: Collection[str] = ("templates_dict", "op_args", "op_kwargs")

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        call: dict[str, Any] = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)


class TaskFactory(DecoratedFunction):
    """A function under `@task`. Calling it adds a task, and gives that task's result to come."""

    def __init__(self, function: Callable[..., Any], operator_class: type[BaseOperator], options: Mapping[str, Any]):
        super().__init__(function, options)
        self.operator_class = operator_class
        self.is_setup = self.is_teardown = self.on_failure_fail_dagrun = self.returns_dag_result = False
        self.kwargs.setdefault("task_id", getattr(function, "__name__", None))
        if self.kwargs.get("multiple_outputs") is None:
            self.kwargs["multiple_outputs"] = _returns_a_dict(function)
        self._signature = (
            None if parse_context.is_parsing_for_task() else _with_context_optional(inspect.signature(function))
        )

    # Not the function's own signature, since any argument may be another task's result.
    def __call__(self, *args: Any, **kwargs: Any) -> PlainXComArg:
        if self._signature:
            self._check_call(self._signature, args, self._shared | kwargs)
        return self._finished(self.operator_class(**self._arguments(op_args=args, op_kwargs=self._shared | kwargs)))

    def _expanded(self, expansion: ExpandInput, names: list[str], *, strict: bool) -> PlainXComArg:
        arguments = self._arguments(op_args=(), op_kwargs=self._shared)
        if group := arguments.get("task_group") or current_group(arguments.get("dag")):
            arguments["task_id"] = group.dag.names.unique_id(group.child_id(""), arguments["task_id"])
        partial = OperatorPartial(self.operator_class, arguments)
        return self._finished(partial.expanded(expansion, strict=strict, into="op_kwargs"))

    def with_pre_execute(self, guard: Callable[[Any], None]) -> TaskFactory:
        """The same task, with `guard` called before its own `pre_execute`."""
        inner = self.kwargs.get("pre_execute")

        def pre_execute(context: Any) -> Any:
            guard(context)
            return inner(context) if inner else None

        return self.override(pre_execute=pre_execute)

    def __rshift__(self, other: object) -> DependencyMixin:
        name = self.kwargs["task_id"]
        raise TypeError(f"{name} is still a function. Call it to make the task, as in {name}().")

    __lshift__ = __rrshift__ = __rlshift__ = __rshift__

    def _check_call(self, signature: inspect.Signature, args: Collection[Any], kwargs: Mapping[str, Any]) -> None:
        for name in context.CONTEXT_KEYS.intersection(signature.parameters) - {"exception", "reason"}:
            if (default := signature.parameters[name].default) is not None and default is not NOTSET:
                raise ValueError(
                    f"The default of {name} in task {self.kwargs['task_id']!r} would never be used, since the context "
                    "has that name. Make it None, or rename the parameter."
                )
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"Task {self.kwargs['task_id']!r} cannot be called like this: {error}.") from None

    def _arguments(self, **more: Any) -> dict[str, Any]:
        options = {name: value for name, value in self.kwargs.items() if name != "on_failure_fail_dagrun"}
        return {"python_callable": self.function, **more, **options}

    def _finished(self, operator: BaseOperator) -> PlainXComArg:
        if not (operator.doc or operator.doc_md or operator.doc_json or operator.doc_rst or operator.doc_yaml):
            operator.doc_md = self.function.__doc__
        if self.returns_dag_result:
            operator.returns_dag_result = True
        if self.is_setup:
            operator.as_setup()
        if self.is_teardown and "trigger_rule" in self.kwargs:
            raise ValueError(
                f"Task {operator.task_id!r} is a teardown, which has a trigger rule of its own. Remove yours."
            )
        if self.is_teardown:
            operator.as_teardown(
                on_failure_fail_dagrun=self.kwargs.get("on_failure_fail_dagrun", self.on_failure_fail_dagrun)
            )
        return PlainXComArg(operator)


TaskDecorator = Callable[[Callable[..., Any]], TaskFactory]


def result(t: TaskFactory) -> TaskFactory:
    """Above `@task`: the task's result is that of the run too."""
    if not isinstance(t, TaskFactory):
        raise TypeError("@result takes a task. Put it above @task.")
    return t._changed(returns_dag_result=True)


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
        from_context = each.name in context.CONTEXT_KEYS or each.name == scratch.SCRATCH_KEY
        if required and (from_context or (optional_from_here and each.kind is not each.KEYWORD_ONLY)):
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


_OF_ASSET = ("watchers", "uri", "group", "extra")
_NOT_INLETS = ("self", "context", "outlet_events")


class _AssetMainOperator(BaseOperator):
    custom_operator_name = "@asset"

    def __init__(self, *, function: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.python_callable = function

    def execute(self, context: Context) -> Any:
        """A parameter gets the asset of that name, unless it is `self`, `context` or `outlet_events`."""
        given = {"self": self.outlets[0], "context": context, "outlet_events": context["outlet_events"]}
        arguments = {name: given[name] for name in inspect.signature(self.python_callable).parameters if name in given}
        for name in _inlet_names(self.python_callable):
            arguments[name] = context["inlet_events"].asset_named(name)
        return run_to_completion(self.python_callable(**arguments), context)


class MultiAssetDefinition(BaseAsset):
    def __init__(self, outlets: Collection[Asset]) -> None:
        self._all = AssetAll(*outlets)

    def condition(self) -> AssetExpression:
        return self._all.condition()

    def iter_assets(self) -> Iterator[Asset]:
        return self._all.iter_assets()


class AssetDecorator:
    def __call__(self, *, schedule: Any, name: str | None = None, **options: Any) -> Callable[[Any], Asset]:
        """`options` are those of Asset and of DAG."""

        def decorate(function: Any) -> Asset:
            own = {key: options[key] for key in _OF_ASSET if key in options}
            made = Asset(name or function.__name__, **own)
            _build(function, [made], schedule, {"dag_id": made.name, **{k: options[k] for k in options.keys() - own}})
            return made

        return decorate

    def multi(self, *, schedule: Any, outlets: Collection[Asset], **options: Any) -> Callable[[Any], BaseAsset]:
        """For a function that makes several assets."""

        def decorate(function: Any) -> BaseAsset:
            _build(function, outlets, schedule, {"dag_id": function.__name__, **options})
            return MultiAssetDefinition(outlets)

        return decorate


asset = AssetDecorator()


def _build(function: Any, outlets: Collection[Asset], schedule: Any, options: dict[str, Any]) -> None:
    with DAG(schedule=schedule, **options):
        if isinstance(function, TaskFactory):
            function.override(outlets=[*outlets])()
        else:
            inlets = [Asset.ref(name=name) for name in _inlet_names(function)]
            _AssetMainOperator(task_id=function.__name__, function=function, inlets=inlets, outlets=[*outlets])


def _inlet_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [each.name for each in named if each.name not in _NOT_INLETS and each.default is each.empty]
