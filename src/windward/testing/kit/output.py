"""Keeps what each task prints or logs, and still shows it."""

import contextlib
import io
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from windward.secrets.masking import Masker
from windward.testing import masking


class Logs:
    def __init__(self) -> None:
        #: A trigger keeps the context that it began in. A task's own threads have none, and take the running task's.
        self._own: ContextVar[list[str] | None] = ContextVar("log", default=None)
        self._running: list[str] | None = None

    @contextlib.contextmanager
    def kept(self, masker: Masker) -> Iterator[None]:
        out, err = _Copying(sys.stdout, self), _Copying(sys.stderr, self)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), masking.masked_output(masker):
            yield

    @contextlib.contextmanager
    def going_to(self, log: list[str] | None) -> Iterator[None]:
        token, before, self._running = self._own.set(log), self._running, log
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            self._own.reset(token)
            self._running = before

    def add(self, text: str) -> None:
        own = self._own.get()
        if (log := self._running if own is None else own) is not None:
            log.append(text)


class _Copying(io.StringIO):
    def __init__(self, target: TextIO, logs: Logs) -> None:
        super().__init__()
        self._target, self._logs = target, logs

    def write(self, text: str) -> int:
        self._logs.add(text)
        return self._target.write(text)

    def flush(self) -> None:
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()
