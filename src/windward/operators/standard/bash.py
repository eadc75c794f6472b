import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from functools import cached_property
from typing import Any

from windward.operators.subprocess import (
    SubprocessHook,
    SubprocessResult,
    checked_variables,
    ending,
    exit_codes,
    job_marks,
)
from windward.sdk import authoring
from windward.sdk.context import Context, environment_of
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.operator import BaseOperator

#: Linux takes no single argument of over 128 KiB.
MAX_INLINE_BYTES = 100_000


class BashOperator(BaseOperator):
    """Runs a command. Its last line of output is the result, and exit status 99 skips the task."""

    template_fields: Collection[str] = ("bash_command", "env", "cwd")
    template_ext: Sequence[str] = (".sh", ".bash")
    template_fields_renderers: Mapping[str, str] = {"bash_command": "bash", "env": "json"}
    ui_color = "#f0ede4"

    def __init__(
        self,
        *,
        bash_command: Any,
        env: Mapping[str, Any] | None = None,
        append_env: bool = False,
        cwd: str | None = None,
        output_encoding: str = "utf-8",
        output_processor: Callable[[str], Any] | None = None,
        skip_on_exit_code: int | Container[int] | None = 99,
        skip_exit_code: int | None = None,
        **kwargs: Any,
    ) -> None:
        """`env` replaces the environment, unless `append_env` is set."""
        super().__init__(**kwargs)
        if skip_exit_code is not None and "skip_exit_code" not in self.default_args:
            authoring.note_removed("skip_exit_code=", "Write skip_on_exit_code=")
        self.bash_command = bash_command
        self.env = env
        self.append_env = append_env
        self.cwd = cwd
        self.output_encoding = output_encoding
        self.output_processor = output_processor
        self.skip_on_exit_code = exit_codes(skip_on_exit_code if skip_exit_code is None else skip_exit_code)

    @cached_property
    def subprocess_hook(self) -> SubprocessHook:
        return SubprocessHook()

    def get_env(self, context: Context) -> dict[str, str]:
        inherited = os.environ if self.env is None or self.append_env else {}
        return {**inherited, **checked_variables(self.env, "env"), **environment_of(context), **job_marks()}

    def execute(self, context: Context) -> Any:
        if self.cwd and not os.path.isdir(self.cwd):
            raise AirflowException(f"cwd is {self.cwd!r}, which is not a folder. Create it in an earlier task.")
        if not isinstance(self.bash_command, str):
            raise TypeError(f"bash_command is {self.bash_command!r}. It must be text.")
        self.log.info("Running: %s", self.bash_command)
        status, last_line = self._run(self.get_env(context))
        if status in self.skip_on_exit_code:
            raise AirflowSkipException(f"The command exited with status {status}, which means skip.")
        if status:
            said = f" Its last line was: {last_line}" if last_line else ""
            raise AirflowException(f"The command {ending(status)}.{said}")
        return self.output_processor(last_line) if self.output_processor else last_line

    def on_kill(self) -> None:
        self.subprocess_hook.send_sigterm()

    def _run(self, env: Mapping[str, str]) -> SubprocessResult:
        bash, run = shutil.which("bash") or "bash", self.subprocess_hook.run_command
        if len(script := os.fsencode(self.bash_command)) <= MAX_INLINE_BYTES:
            return run([bash, "-c", self.bash_command], env, self.output_encoding, self.cwd)
        with tempfile.NamedTemporaryFile(suffix=".sh") as file:
            file.write(script)
            file.flush()
            return run([bash, file.name], env, self.output_encoding, self.cwd)
