"""BashOperator, and the hook that runs a command and copies its output to the task's log."""

import codecs
import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from windward.protocol.fork_server import JOB_VARIABLE, OWNER_VARIABLE
from windward.sdk import parse_context
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.execution.context import Context, context_to_airflow_vars
from windward.sdk.execution.variables_and_connections import BaseHook

#: How long output is still read after the command ends. A background child may hold the pipe open forever.
LINGER_SECONDS = 2.0
MAX_LAST_LINE = 16 << 20
#: A longer command goes in a file, because Linux accepts no single argument of over 128 KiB.
MAX_INLINE_BYTES = 100_000


class SubprocessResult(NamedTuple):
    """The outcome of a command."""

    exit_code: int
    #: The last line of output.
    output: str


class SubprocessHook(BaseHook):
    """Runs a command in its own process group, and copies its output to the task's log."""

    sub_process: subprocess.Popen[bytes] | None = None

    def run_command(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        cwd: str | None = None,
    ) -> SubprocessResult:
        """Run a command to its end. Without a `cwd`, it runs in a temporary folder."""
        env = None if env is None else {**env, **process_tags()}
        with contextlib.ExitStack() as stack:
            if not cwd:
                cwd = stack.enter_context(tempfile.TemporaryDirectory(prefix="windward-", ignore_cleanup_errors=True))
            self.sub_process = process = subprocess.Popen(
                command, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
            )
            assert process.stdout
            stack.enter_context(process.stdout)
            tail = ""
            for text in codecs.iterdecode(_read_output(process), output_encoding, "backslashreplace"):
                sys.stdout.write(text)
                sys.stdout.flush()  # Progress output may have no line end.
                tail = (tail + text)[-MAX_LAST_LINE:]
                tail = tail[tail.rfind("\n", 0, -1) + 1 :]
            if tail and not tail.endswith("\n"):
                sys.stdout.write("\n")
            return SubprocessResult(process.wait(), tail.rstrip())

    def send_sigterm(self) -> None:
        """Send SIGTERM to the running command's process group."""
        if self.sub_process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.sub_process.pid, signal.SIGTERM)


def process_tags() -> dict[str, str]:
    """Return the environment variables by which a task's leftover processes are found and killed after a crash."""
    return {name: os.environ[name] for name in (OWNER_VARIABLE, JOB_VARIABLE) if name in os.environ}


def checked_variables(variables: Mapping[str, Any] | None, argument: str) -> Mapping[str, Any]:
    """Return the environment variables given in `argument`, or raise if a value is not a string."""
    for name, value in (variables or {}).items():
        if not isinstance(value, str | bytes | os.PathLike):
            raise TypeError(f"{argument}[{name!r}] is of type {type(value).__name__}. Convert it with str().")
    return variables or {}


def exit_codes(given: int | Container[int] | None) -> Container[int]:
    """Normalize a `skip_on_exit_code` argument to a container."""
    if isinstance(given, Container):
        return given
    return [] if given is None else [given]


def describe_exit(status: int) -> str:
    """Describe a process's return code, as the end of a sentence."""
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


class BashOperator(BaseOperator):
    """Runs a Bash command. Its last line of output is the result, and exit status 99 skips the task.

    `env` replaces the environment, unless `append_env` is set.
    """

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
        super().__init__(**kwargs)
        if skip_exit_code is not None and "skip_exit_code" not in self.default_args:
            parse_context.record_airflow2_usage("skip_exit_code=", "Write skip_on_exit_code=")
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
        """Return the command's environment, which includes the `AIRFLOW_CTX_*` variables."""
        inherited = os.environ if self.env is None or self.append_env else {}
        task_variables = context_to_airflow_vars(context, in_env_var_format=True)
        return {**inherited, **checked_variables(self.env, "env"), **task_variables, **process_tags()}

    def execute(self, context: Context) -> Any:
        if self.cwd and not os.path.isdir(self.cwd):
            raise AirflowException(f"cwd is {self.cwd!r}, which is not a folder. Create it in an earlier task.")
        if not isinstance(self.bash_command, str):
            raise TypeError(f"bash_command is {self.bash_command!r}. It must be a string.")
        self.log.info("Running: %s", self.bash_command)
        status, last_line = self._run(self.get_env(context))
        if status in self.skip_on_exit_code:
            raise AirflowSkipException(f"The command exited with status {status}, which means skip.")
        if status:
            detail = f" Its last line was: {last_line}" if last_line else ""
            raise AirflowException(f"The command {describe_exit(status)}.{detail}")
        return self.output_processor(last_line) if self.output_processor else last_line

    def on_kill(self) -> None:
        self.subprocess_hook.send_sigterm()

    def _run(self, env: Mapping[str, str]) -> SubprocessResult:
        bash, run = shutil.which("bash") or "bash", self.subprocess_hook.run_command
        script = os.fsencode(self.bash_command)
        if len(script) <= MAX_INLINE_BYTES:
            return run([bash, "-c", self.bash_command], env, self.output_encoding, self.cwd)
        with tempfile.NamedTemporaryFile(suffix=".sh") as file:
            file.write(script)
            file.flush()
            return run([bash, file.name], env, self.output_encoding, self.cwd)


def _read_output(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yield a process's output as it arrives, until the pipe closes or shortly after the process exits."""
    assert process.stdout
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        if poller.poll(200):
            if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                return
            yield data
        if deadline is None and process.poll() is not None:
            deadline = time.monotonic() + LINGER_SECONDS
