"""The TaskFlow decorators: `@task` and its variants, `@setup` and `@teardown`."""

from collections.abc import Callable, Collection
from typing import Any, overload

from windward.model.errors import suggestion
from windward.operators.standard.bash import BashOperator
from windward.operators.standard.python import BranchPythonOperator, PythonOperator, ShortCircuitOperator
from windward.operators.standard.sensors import PythonSensor
from windward.operators.virtualenv import operators
from windward.operators.virtualenv.operators import ExternalPythonOperator, PythonVirtualenvOperator
from windward.sdk import extensions
from windward.sdk.definitions import decorators
from windward.sdk.definitions.decorators import DecoratedCallableOperator, DecoratedOperator, TaskDecorator, TaskFactory
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.execution.callables import call_with_context
from windward.sdk.execution.context import Context

_PROVIDER_DECORATORS = {
    "docker": "docker",
    "kubernetes": "cncf-kubernetes",
    "kubernetes_cmd": "cncf-kubernetes",
    "pyspark": "apache-spark",
    "sftp_sensor": "sftp",
    "snowpark": "snowflake",
    "sql": "common-sql",
}


class PythonVirtualenvDecoratedOperator(DecoratedCallableOperator, PythonVirtualenvOperator):
    custom_operator_name = "@task.virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class BranchPythonVirtualenvDecoratedOperator(DecoratedCallableOperator, operators.BranchPythonVirtualenvOperator):
    custom_operator_name = "@task.branch_virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class ExternalPythonDecoratedOperator(DecoratedCallableOperator, ExternalPythonOperator):
    custom_operator_name = "@task.external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields


class BranchExternalPythonDecoratedOperator(DecoratedCallableOperator, operators.BranchExternalPythonOperator):
    custom_operator_name = "@task.branch_external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields


class _PythonDecoratedOperator(DecoratedCallableOperator, PythonOperator):
    custom_operator_name = "@task"


class _BranchPythonDecoratedOperator(DecoratedCallableOperator, BranchPythonOperator):
    custom_operator_name = "@task.branch"


class _ShortCircuitDecoratedOperator(DecoratedCallableOperator, ShortCircuitOperator):
    custom_operator_name = "@task.short_circuit"


class _DecoratedSensorOperator(DecoratedCallableOperator, PythonSensor):
    custom_operator_name = "@task.sensor"


class _BashDecoratedOperator(DecoratedOperator, BashOperator):
    """Calls a function, renders the string that it returns as a template, and runs that as a Bash command."""

    custom_operator_name = "@task.bash"
    template_fields: Collection[str] = (*DecoratedOperator.template_fields, *BashOperator.template_fields)

    def __init__(self, **kwargs: Any) -> None:
        if not (kwargs.get("output_processor") or kwargs["default_args"].get("output_processor")):
            kwargs["multiple_outputs"] = False  # The result is a line of text.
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


class OperatorDecorator:
    """A task decorator for one operator class. It is used bare, or with that operator's arguments."""

    def __init__(self, operator_class: type[BaseOperator]) -> None:
        self._operator_class = operator_class

    @overload
    def __call__(self, python_callable: Callable[..., Any], **options: Any) -> TaskFactory: ...
    @overload
    def __call__(self, python_callable: None = None, **options: Any) -> TaskDecorator: ...
    def __call__(self, python_callable: Callable[..., Any] | None = None, **options: Any) -> Any:
        kind = self._operator_class
        return decorators.task_decorator_factory(python_callable, decorated_operator_class=kind, **options)


class TaskDecoratorCollection(OperatorDecorator):
    """The type of `task`: the `@task` decorator itself, with its variants as attributes."""

    python = OperatorDecorator(_PythonDecoratedOperator)
    branch = OperatorDecorator(_BranchPythonDecoratedOperator)
    short_circuit = OperatorDecorator(_ShortCircuitDecoratedOperator)
    bash = OperatorDecorator(_BashDecoratedOperator)
    sensor = OperatorDecorator(_DecoratedSensorOperator)
    virtualenv = OperatorDecorator(PythonVirtualenvDecoratedOperator)
    external_python = OperatorDecorator(ExternalPythonDecoratedOperator)
    branch_virtualenv = OperatorDecorator(BranchPythonVirtualenvDecoratedOperator)
    branch_external_python = OperatorDecorator(BranchExternalPythonDecoratedOperator)

    @staticmethod
    def skip_if(condition: Callable[[Context], Any], skip_message: str | None = None) -> Callable[[Any], TaskFactory]:
        """Skip the task when `condition(context)` is true. Put it above `@task`."""

        def skip_if_true(context: Context) -> None:
            if condition(context):
                raise AirflowSkipException(skip_message or "Skipped by its run_if or skip_if condition.")

        def decorate(factory: Any) -> TaskFactory:
            if not isinstance(factory, TaskFactory):
                raise TypeError("@task.run_if and @task.skip_if go above @task, not below it.")
            return factory.with_pre_execute(skip_if_true)

        return decorate

    @classmethod
    def run_if(
        cls, condition: Callable[[Context], Any], skip_message: str | None = None
    ) -> Callable[[Any], TaskFactory]:
        """Skip the task unless `condition(context)` is true. Put it above `@task`."""
        return cls.skip_if(lambda context: not condition(context), skip_message)

    def __getattr__(self, name: str) -> Any:
        """Find a decorator that an installed provider supplies, such as `@task.docker`."""
        if name.startswith("_"):
            raise AttributeError(f"There is no @task.{name}.")
        paths = extensions.decorator_paths()
        if name in paths:
            return extensions.import_string(paths[name])
        fix = suggestion(name, [*dir(self), *paths], "If a provider has it, run `windward providers add NAME`.")
        if provider := _PROVIDER_DECORATORS.get(name):
            fix = f"Run `windward providers add {provider}`."
        raise AttributeError(" ".join([f"There is no @task.{name}.", fix, *extensions.provider_errors()]))


task = TaskDecoratorCollection(_PythonDecoratedOperator)

# The names under which each decorator can be imported by itself.
python_task, bash_task, sensor_task, short_circuit_task = task.python, task.bash, task.sensor, task.short_circuit
virtualenv_task, external_python_task, branch_task = task.virtualenv, task.external_python, task.branch
branch_virtualenv_task, branch_external_python_task = task.branch_virtualenv, task.branch_external_python
run_if, skip_if = task.run_if, task.skip_if


def setup(func: Callable[..., Any]) -> TaskFactory:
    """Make a function or a `@task` a setup task."""
    factory = _as_task(func)
    factory.is_setup = True
    return factory


@overload
def teardown(func: Callable[..., Any], /) -> TaskFactory: ...
@overload
def teardown(*, on_failure_fail_dagrun: bool = False) -> TaskDecorator: ...
def teardown(func: Callable[..., Any] | None = None, *, on_failure_fail_dagrun: bool = False) -> Any:
    """Make a function or a `@task` a teardown task."""

    def decorate(function: Callable[..., Any]) -> TaskFactory:
        factory = _as_task(function)
        factory.is_teardown, factory.on_failure_fail_dagrun = True, on_failure_fail_dagrun
        return factory

    return decorate(func) if func else decorate


def _as_task(function: Callable[..., Any]) -> TaskFactory:
    if isinstance(function, decorators.TaskGroupFactory):
        raise AirflowException("A task group cannot be a setup or a teardown. Mark the tasks inside it.")
    return function.override() if isinstance(function, TaskFactory) else task(function)
