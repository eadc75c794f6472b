"""What a supervisor does on a server, for tasks that run in this process: mask their output and catch their exit."""

import contextlib
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn, TextIO

from windward.protocol.reports import Finished, Outcome, Report
from windward.protocol.task_api import MaskSecrets, MaskText, Reply
from windward.runner.failures import failure_from_exception
from windward.sdk import runtime
from windward.secrets.masking import Masker, secrets_of_environment
from windward.settings import environment_with_file


class Exited(BaseException):
    """Raised in place of `os._exit()`, which would end the whole test, possibly with a status of success."""


#: The calls of `os._exit()` in the current attempt. They count even if the task caught the exception.
_exits: list[Exited] = []


def new_masker() -> Masker:
    """Return a masker that knows the secrets in the environment, since any task can print them."""
    settings = runtime.settings()
    return Masker(secrets_of_environment(environment_with_file(settings), settings.core.sensitive_var_conn_names))


def answer_mask_request(request: MaskSecrets | MaskText, masker: Masker) -> Reply:
    """Mask a text, or register new secrets, as a task requests."""
    if isinstance(request, MaskText):
        return Reply.of(masker.mask(request.text))
    masker.add(request.secrets)
    return Reply()


@contextlib.contextmanager
def masked_output(masker: Masker) -> Iterator[None]:
    """Mask secrets in standard output and standard error, and send log records to standard output."""
    out, err = _MaskedStream(sys.stdout, masker), _MaskedStream(sys.stderr, masker)
    root, handler = logging.getLogger(), logging.StreamHandler(out)
    handler.setFormatter(logging.Formatter("%(levelname)s - %(message)s"))
    level = root.level
    root.setLevel(runtime.settings().logging.logging_level)
    root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
        out.flush()
        err.flush()


@contextlib.contextmanager
def intercept_os_exit() -> Iterator[None]:
    """Make `os._exit()` raise `Exited` in this thread."""
    real_exit, pid, thread = os._exit, os.getpid(), threading.current_thread()

    def fake_exit(status: int) -> NoReturn:
        if os.getpid() != pid:  # A forked child is meant to end this way.
            real_exit(status)
        error = Exited(f"os._exit({status}) was called before the task had a result. Return instead.")
        if threading.current_thread() is not thread:
            print(f"Failed: {error}", file=sys.stderr, flush=True)
            real_exit(1)
        _exits.append(error)
        raise error

    os._exit = fake_exit
    try:
        yield
    finally:
        os._exit = real_exit
        _exits.clear()


def fail_if_exited(launch: str, run_attempt: Callable[[], Report]) -> Report:
    """Run an attempt and return its report, or a failure if the task called `os._exit()`."""
    _exits.clear()
    report = run_attempt()
    if _exits and not (isinstance(report, Finished) and report.failure):
        return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure_from_exception(_exits[0]))
    return report


class _MaskedStream(io.TextIOBase):
    """A stream that masks secrets a whole line at a time."""

    encoding = "utf-8"

    def __init__(self, target: TextIO, masker: Masker) -> None:
        self._target, self._masker = target, masker
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        self._target.write(self._masker.mask(lines + newline))
        self._target.flush()
        return len(text)

    def flush(self) -> None:
        """Write the unfinished line too, so that a debugger's prompt appears."""
        self._target.write(self._masker.mask(self._unfinished))
        self._unfinished = ""
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()

    def close(self) -> None:
        pass
