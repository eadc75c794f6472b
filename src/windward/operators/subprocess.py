"""Runs a command, and copies its output to the task's log."""

import codecs
import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from windward.protocol.parents import JOB_VARIABLE, OWNER_VARIABLE
from windward.sdk.connections import BaseHook

#: A child left in the background may hold the output open for ever. It gets this long after the command ends.
LINGER_SECONDS = 2.0
MAX_LAST_LINE = 16 << 20


class SubprocessResult(NamedTuple):
    exit_code: int
    #: The last line.
    output: str


class SubprocessHook(BaseHook):
    sub_process: subprocess.Popen[bytes] | None = None

    def run_command(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        cwd: str | None = None,
    ) -> SubprocessResult:
        """Without a `cwd` it runs in a temporary folder."""
        env = None if env is None else {**env, **job_marks()}
        with contextlib.ExitStack() as stack:
            cwd = cwd or stack.enter_context(
                tempfile.TemporaryDirectory(prefix="windward-", ignore_cleanup_errors=True)
            )
            self.sub_process = process = subprocess.Popen(
                command, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
            )
            assert process.stdout
            stack.enter_context(process.stdout)
            tail = ""
            for text in codecs.iterdecode(_output(process), output_encoding, "backslashreplace"):
                sys.stdout.write(text)
                sys.stdout.flush()  # Progress output may have no line end.
                tail = (tail + text)[-MAX_LAST_LINE:]
                tail = tail[tail.rfind("\n", 0, -1) + 1 :]
            if tail and not tail.endswith("\n"):
                sys.stdout.write("\n")
            return SubprocessResult(process.wait(), tail.rstrip())

    def send_sigterm(self) -> None:
        if self.sub_process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.sub_process.pid, signal.SIGTERM)


def job_marks() -> dict[str, str]:
    """By these variables, what a command leaves running after a crash is found and ended before its task runs again."""
    return {name: os.environ[name] for name in (OWNER_VARIABLE, JOB_VARIABLE) if name in os.environ}


def checked_variables(variables: Mapping[str, Any] | None, argument: str) -> Mapping[str, Any]:
    for name, value in (variables or {}).items():
        if not isinstance(value, str | bytes | os.PathLike):
            raise TypeError(f"{argument}[{name!r}] is of type {type(value).__name__}. Make it text, with str().")
    return variables or {}


def exit_codes(given: int | Container[int] | None) -> Container[int]:
    if isinstance(given, Container):
        return given
    return [] if given is None else [given]


def ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


def _output(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    assert process.stdout
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    give_up_at = None
    while give_up_at is None or time.monotonic() < give_up_at:
        if poller.poll(200):
            if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                return
            yield data
        if give_up_at is None and process.poll() is not None:
            give_up_at = time.monotonic() + LINGER_SECONDS
