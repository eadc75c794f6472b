"""`@task`, and its kinds."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, overload

from windward.operators.bash import BashOperator
from windward.operators.python import BranchPythonOperator, PythonOperator, ShortCircuitOperator
from windward.sdk.calling import call_with_context
from windward.sdk.context import Context
from windward.sdk.decorators import DecoratedOperator, TaskDecorator, TaskFactory, task_decorator_factory
from windward.sdk.operator import BaseOperator


class _CallsTheFunction(DecoratedOperator):
    """For operators that take `python_callable` themselves."""

    template_fields: Collection[str] = PythonOperator.template_fields

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any],
        op_kwargs: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)  # type: ignore[arg-type]


class _PythonDecoratedOperator(_CallsTheFunction, PythonOperator):
    custom_operator_name = "@task"


class _BranchPythonDecoratedOperator(_CallsTheFunction, BranchPythonOperator):
    custom_operator_name = "@task.branch"


class _ShortCircuitDecoratedOperator(_CallsTheFunction, ShortCircuitOperator):
    custom_operator_name = "@task.short_circuit"


class _BashDecoratedOperator(DecoratedOperator, BashOperator):
    """The function returns the command, which is then rendered."""

    custom_operator_name = "@task.bash"
    template_fields: Collection[str] = (*DecoratedOperator.template_fields, *BashOperator.template_fields)

    def __init__(self, **kwargs: Any) -> None:
        kwargs["multiple_outputs"] = False
        super().__init__(bash_command=None, **kwargs)

    def execute(self, context: Context) -> Any:
        context.update(self.op_kwargs)
        command = call_with_context(self.python_callable, self.op_args, context)
        if not isinstance(command, str) or not command.strip():
            raise TypeError(
                f"A @task.bash function must return its command as text, and this one returned {command!r}."
            )
        self.bash_command = self.render_template(command, context)
        return super().execute(context)


class Kind:
    """A decorator, used bare or with the options of its operator."""

    def __init__(self, operator_class: type[BaseOperator]) -> None:
        self._operator_class = operator_class

    @overload
    def __call__(self, python_callable: Callable[..., Any], **options: Any) -> TaskFactory: ...
    @overload
    def __call__(self, python_callable: None = None, **options: Any) -> TaskDecorator: ...
    def __call__(self, python_callable: Callable[..., Any] | None = None, **options: Any) -> Any:
        return task_decorator_factory(python_callable, decorated_operator_class=self._operator_class, **options)


class TaskDecoratorCollection(Kind):
    python = Kind(_PythonDecoratedOperator)
    branch = Kind(_BranchPythonDecoratedOperator)
    short_circuit = Kind(_ShortCircuitDecoratedOperator)
    bash = Kind(_BashDecoratedOperator)


task = TaskDecoratorCollection(_PythonDecoratedOperator)
