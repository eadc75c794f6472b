"""The TaskFlow decorators: `@task` and its variants, `@setup` and `@teardown`."""

from collections.abc import Callable, Collection
from typing import Any, overload

from windward.model.errors import suggestion
from windward.operators.standard.bash import BashOperator
from windward.operators.standard.python import BranchPythonOperator, PythonOperator, ShortCircuitOperator
from windward.operators.standard.sensors import PythonSensor
from windward.operators.virtualenv.operators import (
    BranchExternalPythonOperator,
    BranchPythonVirtualenvOperator,
    ExternalPythonOperator,
    PythonVirtualenvOperator,
)
from windward.sdk import extensions
from windward.sdk.definitions.decorators import (
    DecoratedCallableOperator,
    DecoratedOperator,
    TaskDecorator,
    TaskFactory,
    TaskGroupFactory,
    task_decorator_factory,
)
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.execution.callables import call_with_context
from windward.sdk.execution.context import Context
from windward.sdk.extensions import import_string


class PythonVirtualenvDecoratedOperator(DecoratedCallableOperator, PythonVirtualenvOperator):
    custom_operator_name = "@task.virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class BranchPythonVirtualenvDecoratedOperator(DecoratedCallableOperator, BranchPythonVirtualenvOperator):
    custom_operator_name = "@task.branch_virtualenv"
    template_fields: Collection[str] = PythonVirtualenvOperator.template_fields


class ExternalPythonDecoratedOperator(DecoratedCallableOperator, ExternalPythonOperator):
    custom_operator_name = "@task.external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields


class BranchExternalPythonDecoratedOperator(DecoratedCallableOperator, BranchExternalPythonOperator):
    custom_operator_name = "@task.branch_external_python"
    template_fields: Collection[str] = ExternalPythonOperator.template_fields


_OF_PROVIDERS = {
    "docker": "docker",
    "kubernetes": "cncf-kubernetes",
    "kubernetes_cmd": "cncf-kubernetes",
    "pyspark": "apache-spark",
    "sftp_sensor": "sftp",
    "snowpark": "snowflake",
    "sql": "common-sql",
}


class _PythonDecoratedOperator(DecoratedCallableOperator, PythonOperator):
    custom_operator_name = "@task"


class _BranchPythonDecoratedOperator(DecoratedCallableOperator, BranchPythonOperator):
    custom_operator_name = "@task.branch"


class _ShortCircuitDecoratedOperator(DecoratedCallableOperator, ShortCircuitOperator):
    custom_operator_name = "@task.short_circuit"


class _DecoratedSensorOperator(DecoratedCallableOperator, PythonSensor):
    custom_operator_name = "@task.sensor"


class _BashDecoratedOperator(DecoratedOperator, BashOperator):
    """The function returns the command, which is then rendered."""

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
    sensor = Kind(_DecoratedSensorOperator)
    virtualenv = Kind(PythonVirtualenvDecoratedOperator)
    external_python = Kind(ExternalPythonDecoratedOperator)
    branch_virtualenv = Kind(BranchPythonVirtualenvDecoratedOperator)
    branch_external_python = Kind(BranchExternalPythonDecoratedOperator)

    @staticmethod
    def skip_if(condition: Callable[[Context], Any], skip_message: str | None = None) -> Callable[[Any], TaskFactory]:
        """Goes above `@task`."""

        def guard(context: Context) -> None:
            if condition(context):
                raise AirflowSkipException(skip_message or "Its run_if or skip_if condition says so.")

        def decorate(made: Any) -> TaskFactory:
            if not isinstance(made, TaskFactory):
                raise TypeError("@task.run_if and @task.skip_if go above @task, not below it.")
            return made.with_pre_execute(guard)

        return decorate

    @classmethod
    def run_if(
        cls, condition: Callable[[Context], Any], skip_message: str | None = None
    ) -> Callable[[Any], TaskFactory]:
        return cls.skip_if(lambda context: not condition(context), skip_message)

    def __getattr__(self, name: str) -> Any:
        offered = {} if name.startswith("_") else extensions.decorator_paths()
        if name in offered:
            return import_string(offered[name])
        fix = suggestion(name, [*dir(self), *offered], "If a provider has it, run `windward providers add NAME`.")
        if provider := _OF_PROVIDERS.get(name):
            fix = f"Run `windward providers add {provider}`."
        problems = () if name.startswith("_") else extensions.provider_errors()
        raise AttributeError(" ".join([f"There is no @task.{name}.", fix, *problems]))


task = TaskDecoratorCollection(_PythonDecoratedOperator)

# The names under which each kind can be imported by itself.
python_task, bash_task, sensor_task, short_circuit_task = task.python, task.bash, task.sensor, task.short_circuit
virtualenv_task, external_python_task, branch_task = task.virtualenv, task.external_python, task.branch
branch_virtualenv_task, branch_external_python_task = task.branch_virtualenv, task.branch_external_python
run_if, skip_if = task.run_if, task.skip_if


def setup(func: Callable[..., Any]) -> TaskFactory:
    made = _as_task(func)
    made.is_setup = True
    return made


@overload
def teardown(func: Callable[..., Any], /) -> TaskFactory: ...
@overload
def teardown(*, on_failure_fail_dagrun: bool = False) -> TaskDecorator: ...
def teardown(func: Callable[..., Any] | None = None, *, on_failure_fail_dagrun: bool = False) -> Any:
    def decorate(function: Callable[..., Any]) -> TaskFactory:
        made = _as_task(function)
        made.is_teardown, made.on_failure_fail_dagrun = True, on_failure_fail_dagrun
        return made

    return decorate(func) if func else decorate


def _as_task(function: Callable[..., Any]) -> TaskFactory:
    if isinstance(function, TaskGroupFactory):
        raise AirflowException("A task group cannot be a setup or a teardown. Mark the tasks inside it.")
    return function.override() if isinstance(function, TaskFactory) else task(function)
