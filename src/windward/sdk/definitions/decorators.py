"""What every kind of `@task` is made of."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from windward.sdk import authoring, context, scratch, source
from windward.sdk.authoring import NOTSET
from windward.sdk.decorators import Decorated
from windward.sdk.expansion import Expansion
from windward.sdk.groups import group_for
from windward.sdk.mapping import OperatorPartial
from windward.sdk.operator import BaseOperator
from windward.sdk.wiring import Wired
from windward.sdk.xcom_arg import PlainXComArg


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

    def get_python_source(self) -> str:
        """For a decorator that runs the function elsewhere."""
        return source.definition_of(source.plain_function(self.python_callable, self.task_id))


class PassesTheFunction(DecoratedOperator):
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


class TaskFactory(Decorated):
    """A function under `@task`. Calling it adds a task, and gives that task's result to come."""

    def __init__(self, function: Callable[..., Any], operator_class: type[BaseOperator], options: Mapping[str, Any]):
        super().__init__(function, options)
        self.operator_class = operator_class
        self.is_setup = self.is_teardown = self.on_failure_fail_dagrun = self.returns_dag_result = False
        self.kwargs.setdefault("task_id", getattr(function, "__name__", None))
        if self.kwargs.get("multiple_outputs") is None:
            self.kwargs["multiple_outputs"] = _returns_a_dict(function)
        self._signature = None if authoring.is_for_a_task() else _with_context_optional(inspect.signature(function))

    # Not the function's own signature, since any argument may be another task's result.
    def __call__(self, *args: Any, **kwargs: Any) -> PlainXComArg:
        if self._signature:
            self._check_call(self._signature, args, self._shared | kwargs)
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

    def _check_call(self, signature: inspect.Signature, args: Collection[Any], kwargs: Mapping[str, Any]) -> None:
        for name in context.KEYS.intersection(signature.parameters) - {"exception", "reason"}:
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
        from_context = each.name in context.KEYS or each.name == scratch.NAME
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
