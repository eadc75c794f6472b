"""Runs a command that must not outlive its task."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from windward.operators.subprocess import SubprocessHook, SubprocessResult

#: Between SIGTERM and SIGKILL. The supervisor gives the task itself 5 s.
GRACE_SECONDS = 2.0


def run(command: Sequence[str], env: Mapping[str, str]) -> SubprocessResult:
    """If interrupted, end it before going on. `on_kill` would come after its folder is deleted and its lock freed."""
    hook = SubprocessHook()
    try:
        return hook.run_command(command, env, cwd=os.getcwd())
    except BaseException:
        if process := hook.sub_process:
            hook.send_sigterm()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        raise
