"""The masking that a supervisor does on a server, for code that runs in this process."""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator
from typing import TextIO

from windward.protocol.requests import Mask, Redact, Reply
from windward.sdk import runtime
from windward.secrets.masking import Masker, secrets_of_environment
from windward.settings import environment_with_file


def new_masker() -> Masker:
    """It begins with the secrets of the environment, which any task can print."""
    settings = runtime.settings()
    return Masker(secrets_of_environment(environment_with_file(settings), settings.core.sensitive_var_conn_names))


def reply_to(question: Mask | Redact, masker: Masker) -> Reply:
    if isinstance(question, Redact):
        return Reply.of(masker.mask(question.text))
    masker.add(question.secrets)
    return Reply()


class MaskedStream(io.TextIOBase):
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
        """A debugger's prompt has no end of line."""
        self._target.write(self._masker.mask(self._unfinished))
        self._unfinished = ""
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()

    def close(self) -> None:
        pass


@contextlib.contextmanager
def masked_output(masker: Masker) -> Iterator[None]:
    out, err = MaskedStream(sys.stdout, masker), MaskedStream(sys.stderr, masker)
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
