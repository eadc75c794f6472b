"""The TaskFlow decorators: `@dag`, `@task_group`, `@asset` and the base of every `@task`."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, ParamSpec, overload

from windward.model.errors import suggestion
from windward.sdk import parse_context
from windward.sdk.arguments import NAMED_PARAMETER_KINDS
from windward.sdk.assets import Asset, AssetAll, BaseAsset
from windward.sdk.definitions import mapping
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.edges import DependencyMixin
from windward.sdk.definitions.loops import Condition, LoopTaskGroup
from windward.sdk.definitions.mapping import ExpandInput, MappedArgument, OperatorPartial
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.definitions.task_group import TaskGroup, current_group, get_unique_task_id
from windward.sdk.definitions.xcom_arg import PlainXComArg
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.execution import callables, context
from windward.sdk.execution.context import Context
from windward.sdk.execution.loops import LOOP_KEY
from windward.sdk.execution.xcoms import RETURN_KEY
from windward.sdk.parse_context import NOTSET

P = ParamSpec("P")

_ASSET_OPTIONS = ("watchers", "uri", "group", "extra")
_NOT_INLETS = ("self", "context", "outlet_events")


@overload
def dag(dag_id: Callable[P, Any], /) -> Callable[P, DAG]: ...
@overload
def dag(dag_id: str = "", *args: Any, **options: Any) -> Callable[[Callable[P, Any]], Callable[P, DAG]]: ...
def dag(dag_id: Any = "", *args: Any, **options: Any) -> Any:
    """Decorate a function so that calling it builds a DAG. Its arguments become params; `options` are DAG's."""
    if callable(dag_id):
        return dag(**options)(dag_id)

    def decorate(build: Callable[..., Any]) -> Callable[..., DAG]:
        @functools.wraps(build)
        def make(*values: Any, **named: Any) -> DAG:
            bound = inspect.signature(build).bind(*values, **named)
            bound.apply_defaults()
            with DAG(dag_id or build.__name__, *args, **options) as created:
                created.doc_md = created.doc_md or build.__doc__
                for name, parameter in bound.signature.parameters.items():
                    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                        bound.arguments[name] = created.param(name, bound.arguments[name])
                returned = build(*bound.args, **bound.kwargs)
                if isinstance(returned, PlainXComArg) and returned.key == RETURN_KEY:
                    created.add_result(returned)
            return created

        return make

    return decorate


class DecoratedFunction:
    """The base of `@task` and `@task_group` functions: a function, and the options with which it joins a DAG."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TypeError(f"{function!r} is not a function. Give options by name, as in task_id={function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.kwargs = dict(options)
        self._partial_kwargs: dict[str, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<function {getattr(self, '__name__', '?')}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def override(self, **options: Any) -> typing.Self:
        """Return a copy with some options replaced."""
        return self._copy_with(kwargs=self.kwargs | options)

    def partial(self, **shared: Any) -> typing.Self:
        """Return a copy with the arguments that all mapped instances share. `.expand(...)` gives the others."""
        self._check_names("partial", shared)
        return self._copy_with(_partial_kwargs=self._partial_kwargs | shared)

    def expand(self, **mapped: Any) -> Any:
        """Map the function over a list. With several arguments, map it over every combination."""
        self._check_names("expand", mapped)
        return self._expand(mapping.ProductExpandInput(mapped), list(mapped), strict=False)

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> Any:
        """Map the function over a list of dicts of arguments."""
        names = [name for name in inspect.signature(self.function).parameters if name not in self._partial_kwargs]
        return self._expand(mapping.KwargsExpandInput(kwargs), names, strict=strict)

    def _expand(self, expansion: ExpandInput, names: list[str], *, strict: bool) -> Any:
        raise NotImplementedError

    def _check_names(self, method: str, given: Mapping[str, Any]) -> None:
        parameters = inspect.signature(self.function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in given:
            if name in context.CONTEXT_KEYS:
                raise ValueError(f"{method}() cannot set {name}, which is a name in the context. Rename the parameter.")
            if name not in parameters and not takes_any:
                fix = suggestion(name, parameters, "Options of the task itself go in override().")
                raise TypeError(f"{method}() got {name!r}, which {self.function.__name__}() does not take. {fix}")

    def _copy_with(self, **attributes: Any) -> typing.Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **attributes)
        return changed


class TaskGroupFactory(DecoratedFunction, Generic[P]):
    """A function decorated with `@task_group`. Calling it creates the group."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        self._check_options()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call the function inside a new group. Return its result, or the group if that is None."""
        with TaskGroup(**self._group_options()) as group:
            result = self.function(*args, **kwargs)
        return group if result is None else result

    def loop(self, *, max_iterations: int, until: Condition | None = None) -> TaskGroup:
        """Create the group as a loop, which runs until `until` returns True, or else `max_iterations` times."""
        with LoopTaskGroup(max_iterations=max_iterations, until=until, **self._group_options()) as group:
            self.function(**self._partial_kwargs)
            group.add_gate()
        return group

    def _expand(self, expansion: ExpandInput, names: list[str], *, strict: bool) -> Any:
        with TaskGroup(**self._group_options()) as group:
            if group.enclosing_mapped_group:
                raise NotImplementedError(
                    f"Group {group.group_id!r} is mapped inside a mapped group, which is not supported. "
                    "Map over a flat list of the combinations instead."
                )
            group.expansion = expansion
            expansion.mark_map_inputs(group)
            result = self.function(**self._partial_kwargs | {name: MappedArgument(expansion, name) for name in names})
        group.set_upstream([task for task, _ in expansion.references()])
        return group if result is None else result

    def _check_options(self) -> None:
        accepted = argument_names(TaskGroup)
        if unknown := sorted(self.kwargs.keys() - accepted):
            fix = suggestion(unknown[0], accepted, "If it is meant for its tasks, move it into default_args.")
            raise InvalidArgumentError(f"Task group {self.function.__name__!r} has no argument {unknown[0]!r}. {fix}")

    def _group_options(self) -> dict[str, Any]:
        self._check_options()  # `override` may have added options.
        tooltip = inspect.getdoc(self.function) or ""
        return {"group_id": self.function.__name__, "tooltip": tooltip, "add_suffix_on_collision": True, **self.kwargs}


@overload
def task_group(python_callable: Callable[P, Any], /) -> TaskGroupFactory[P]: ...
@overload
def task_group(group_id: str | None = None, **options: Any) -> Callable[[Callable[P, Any]], TaskGroupFactory[P]]: ...
def task_group(group_id: Any = None, **options: Any) -> Any:
    """Decorate a function so that the tasks that it creates are in a TaskGroup."""
    if callable(group_id):
        return TaskGroupFactory(group_id, options)
    if group_id:
        options["group_id"] = group_id
    return lambda function: TaskGroupFactory(function, options)


class DecoratedOperator(BaseOperator):
    """The base that is mixed into the operator behind each kind of `@task`."""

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
        """`kwargs_to_upstream` is passed to the other base class, which may need the function too."""
        task_id = get_unique_task_id(task_id, kwargs.get("dag"), kwargs.get("task_group"))
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        super().__init__(task_id=task_id, **(kwargs_to_upstream or {}), **kwargs)

    def get_python_source(self) -> str:
        """Return the function's source, for a decorator that runs it in another interpreter."""
        return callables.function_source(callables.unwrap_function(self.python_callable, self.task_id))


class DecoratedCallableOperator(DecoratedOperator):
    """A DecoratedOperator whose other base class also takes `python_callable`, `op_args` and `op_kwargs`."""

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
    """A function decorated with `@task`. Calling it adds a task to the DAG, and returns an XComArg."""

    def __init__(self, function: Callable[..., Any], operator_class: type[BaseOperator], options: Mapping[str, Any]):
        super().__init__(function, options)
        self.operator_class = operator_class
        self.is_setup = self.is_teardown = self.on_failure_fail_dagrun = self.returns_dag_result = False
        self.kwargs.setdefault("task_id", getattr(function, "__name__", None))
        if self.kwargs.get("multiple_outputs") is None:
            self.kwargs["multiple_outputs"] = _returns_a_dict(function)
        self._signature = None if parse_context.is_parsing_for_task() else _with_context_optional(function)

    # This is not typed like the function, since any argument may be an XComArg.
    def __call__(self, *args: Any, **kwargs: Any) -> PlainXComArg:
        kwargs = self._partial_kwargs | kwargs
        if self._signature:
            self._check_call(self._signature, args, kwargs)
        return self._finish_task(self.operator_class(**self._operator_arguments(op_args=args, op_kwargs=kwargs)))

    def _expand(self, expansion: ExpandInput, names: list[str], *, strict: bool) -> PlainXComArg:
        arguments = self._operator_arguments(op_args=(), op_kwargs=self._partial_kwargs)
        task_id = get_unique_task_id(arguments["task_id"], arguments.get("dag"), arguments.get("task_group"))
        partial = OperatorPartial(self.operator_class, arguments | {"task_id": task_id})
        return self._finish_task(partial.to_mapped_operator(expansion, strict=strict, into="op_kwargs"))

    def with_pre_execute(self, guard: Callable[[Any], None]) -> TaskFactory:
        """Return a copy that calls `guard` before the task's own `pre_execute`."""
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
            default = signature.parameters[name].default
            if default is not None and default is not NOTSET:
                raise ValueError(
                    f"The default of {name} in task {self.kwargs['task_id']!r} would never be used, since the context "
                    "has that name. Make it None, or rename the parameter."
                )
        if LOOP_KEY in signature.parameters and self._is_in_loop():
            if signature.parameters[LOOP_KEY].kind is not inspect.Parameter.KEYWORD_ONLY:
                raise ValueError(
                    f"Task {self.kwargs['task_id']!r} is in a loop, so its parameter {LOOP_KEY} must be keyword-only. "
                    f"Write `*, {LOOP_KEY}`."
                )
            kwargs = {LOOP_KEY: None, **kwargs}
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"Task {self.kwargs['task_id']!r} cannot be called like this: {error}.") from None

    def _is_in_loop(self) -> bool:
        group = self.kwargs.get("task_group") or current_group(self.kwargs.get("dag"))
        return bool(group and group.enclosing_loop)

    def _operator_arguments(self, **more: Any) -> dict[str, Any]:
        options = {name: value for name, value in self.kwargs.items() if name != "on_failure_fail_dagrun"}
        return {"python_callable": self.function, **more, **options}

    def _finish_task(self, operator: BaseOperator) -> PlainXComArg:
        """Apply the function's docstring, `@result`, `@setup` and `@teardown` to a new task, and return its XComArg."""
        if not (operator.doc or operator.doc_md or operator.doc_json or operator.doc_rst or operator.doc_yaml):
            operator.doc_md = self.function.__doc__
        if self.returns_dag_result:
            operator.returns_dag_result = True
        if self.is_setup:
            operator.as_setup()
        if self.is_teardown:
            if "trigger_rule" in self.kwargs:
                raise ValueError(
                    f"Task {operator.task_id!r} is a teardown, which has a trigger rule of its own. Remove yours."
                )
            fails_run = self.kwargs.get("on_failure_fail_dagrun", self.on_failure_fail_dagrun)
            operator.as_teardown(on_failure_fail_dagrun=fails_run)
        return PlainXComArg(operator)


TaskDecorator = Callable[[Callable[..., Any]], TaskFactory]


def result(t: TaskFactory) -> TaskFactory:
    """Make a task's return value the result of the DAG run too. Put this decorator above `@task`."""
    if not isinstance(t, TaskFactory):
        raise TypeError("@result takes a task. Put it above @task.")
    return t._copy_with(returns_dag_result=True)


def task_decorator_factory(
    python_callable: Callable[..., Any] | None = None, *, decorated_operator_class: type[BaseOperator], **options: Any
) -> Any:
    """Implement a `@task`-style decorator for an operator class. It works both bare and with options."""
    if python_callable is None:
        return lambda function: TaskFactory(function, decorated_operator_class, options)
    return TaskFactory(python_callable, decorated_operator_class, options)


class _AssetMainOperator(BaseOperator):
    custom_operator_name = "@asset"

    def __init__(self, *, function: Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.python_callable = function

    def execute(self, context: Context) -> Any:
        """Call the function. Each parameter but `self`, `context` and `outlet_events` gets the asset of its name."""
        given = {"self": self.outlets[0], "context": context, "outlet_events": context["outlet_events"]}
        arguments = {name: given[name] for name in inspect.signature(self.python_callable).parameters if name in given}
        for name in _inlet_names(self.python_callable):
            arguments[name] = context["inlet_events"].find_asset(name)
        return callables.run_to_completion(self.python_callable(**arguments), context)


class MultiAssetDefinition(AssetAll):
    """What `@asset.multi` returns. A DAG that is scheduled on it waits for all of the assets."""


class AssetDecorator:
    """`@asset`, which defines an asset, the DAG that produces it and that DAG's one task from a function."""

    def __call__(self, *, schedule: Any, name: str | None = None, **options: Any) -> Callable[[Any], Asset]:
        """`options` are the arguments of Asset and of DAG."""
        asset_options = {key: options.pop(key) for key in _ASSET_OPTIONS if key in options}

        def decorate(function: Any) -> Asset:
            outlet = Asset(name or function.__name__, **asset_options)
            _build_asset_dag(function, [outlet], schedule, {"dag_id": outlet.name, **options})
            return outlet

        return decorate

    def multi(self, *, schedule: Any, outlets: Collection[Asset], **options: Any) -> Callable[[Any], BaseAsset]:
        """Decorate a function that produces several assets."""

        def decorate(function: Any) -> BaseAsset:
            _build_asset_dag(function, outlets, schedule, {"dag_id": function.__name__, **options})
            return MultiAssetDefinition(*outlets)

        return decorate


asset = AssetDecorator()


def _build_asset_dag(function: Any, outlets: Collection[Asset], schedule: Any, options: dict[str, Any]) -> None:
    with DAG(schedule=schedule, **options):
        if isinstance(function, TaskFactory):
            function.override(outlets=[*outlets])()
        else:
            inlets = [Asset.ref(name=name) for name in _inlet_names(function)]
            _AssetMainOperator(task_id=function.__name__, function=function, inlets=inlets, outlets=[*outlets])


def _inlet_names(function: Callable[..., Any]) -> list[str]:
    """Return the required parameters of an `@asset` function, each of which names an inlet."""
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in NAMED_PARAMETER_KINDS and parameter.default is parameter.empty and name not in _NOT_INLETS
    ]


def _with_context_optional(function: Callable[..., Any]) -> inspect.Signature:
    """Return the function's signature, with a default for each parameter that the context can supply."""
    signature = inspect.signature(function)
    parameters = []
    follows_optional = False
    for parameter in signature.parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        from_context = parameter.name in context.CONTEXT_KEYS or parameter.name == context.SCRATCH_KEY
        # Python allows no required positional parameter after an optional one.
        must_be_optional = follows_optional and parameter.kind is not parameter.KEYWORD_ONLY
        if parameter.default is parameter.empty and not is_variadic and (from_context or must_be_optional):
            parameter = parameter.replace(default=NOTSET)
            follows_optional = True
        parameters.append(parameter)
    return signature.replace(parameters=parameters)


def _returns_a_dict(function: Callable[..., Any]) -> bool:
    """Return whether the function's return annotation is a mapping, which implies `multiple_outputs`."""
    annotation = getattr(function, "__annotations__", {}).get("return")
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation.partition("[")[0], getattr(inspect.unwrap(function), "__globals__", {}))
        except Exception:  # It may name what is imported only for type checkers.
            return False
    kind = typing.get_origin(annotation) or annotation
    return isinstance(kind, type) and issubclass(kind, Mapping)
