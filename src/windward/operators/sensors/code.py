"""Sensors that ask a function or a command."""

import shutil
from collections.abc import Callable, Collection, Mapping
from typing import Any

from windward.operators.subprocess import SubprocessHook
from windward.sdk.calling import call_with_context
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowFailException
from windward.sdk.sensors import BaseSensorOperator, PokeReturnValue


class PythonSensor(BaseSensorOperator):
    template_fields: Collection[str] = ("templates_dict", "op_args", "op_kwargs")

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        templates_dict: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        self.templates_dict = templates_dict

    def poke(self, context: Context) -> bool | PokeReturnValue:
        context.update(self.op_kwargs, templates_dict=self.templates_dict)
        answer = call_with_context(self.python_callable, self.op_args, context)
        return answer if isinstance(answer, PokeReturnValue) else bool(answer)


class BashSensor(BaseSensorOperator):
    """Exit status 0 is a yes. Any other is a no, unless `retry_exit_code` names the only one that is."""

    template_fields: Collection[str] = ("bash_command", "env")

    def __init__(
        self,
        *,
        bash_command: str,
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        retry_exit_code: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command = bash_command
        self.env = env
        self.output_encoding = output_encoding
        self.retry_exit_code = retry_exit_code

    def poke(self, context: Context) -> bool:
        command = [shutil.which("bash") or "bash", "-c", self.bash_command]
        status = SubprocessHook().run_command(command, self.env, self.output_encoding).exit_code
        if status and self.retry_exit_code not in (None, status):
            raise AirflowFailException(
                f"The command exited with status {status}; only {self.retry_exit_code} means wait."
            )
        return not status
