"""The state of the DAG file that is being parsed: its dialect, its DAGs and the calling line."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from windward.model.dialects import Dialect, DialectSign
from windward.sdk import runtime
from windward.sdk.exceptions import InvalidArgumentError

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.definitions.task_group import TaskGroup

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep


class ArgNotSet:
    """The type of `NOTSET`, for arguments to which None means something."""

    def __repr__(self) -> str:
        return "NOTSET"

    def __reduce__(self) -> str:
        return "NOTSET"


NOTSET: Any = ArgNotSet()


class SourceLine(NamedTuple):
    path: str
    line: int


@dataclass
class ParseContext:
    """One run of a DAG file."""

    path: str
    dialect: Dialect
    #: What has shown the file's dialect for certain, if anything has.
    dialect_sign: DialectSign | None = None
    #: DAGs made by `with` or `@dag`, which count even when no variable holds them.
    dags: list[DAG] = field(default_factory=list)
    #: The DAG and task that the file is being run for, unless it is only being loaded.
    target: tuple[str, str] | None = None


_readings: list[ParseContext] = []

#: The `with` blocks that are open, innermost last. A DAG stands here as its root group.
open_groups: list[TaskGroup] = []
detached = ContextVar("detached", default=False)


@contextlib.contextmanager
def outside_any_dag() -> Iterator[None]:
    """A task made here joins no DAG, not even that of a result among its arguments."""
    groups, open_groups[:] = open_groups[:], []
    token = detached.set(True)
    try:
        yield
    finally:
        detached.reset(token)
        open_groups[:] = groups


@contextlib.contextmanager
def parsing(reading: ParseContext) -> Iterator[ParseContext]:
    _readings.append(reading)
    try:
        yield reading
    finally:
        _readings.pop()


def current_parse() -> ParseContext | None:
    return _readings[-1] if _readings else None


def is_parsing_for_task() -> bool:
    """Then the file's load has already made its checks, and each task need not pay for them again."""
    return bool(_readings and _readings[-1].target)


def dialect(path: str | None = None) -> Dialect:
    return _readings[-1].dialect if _readings else runtime.current().dialect_of(path or calling_line().path)


def record_airflow2_usage(what: str, instead: str) -> None:
    """Record the use of something that only Airflow 2 has."""
    if not (now := current_parse()) or now.target:
        return
    if now.dialect_sign and now.dialect_sign.dialect is not Dialect.TWO:
        raise InvalidArgumentError(
            mixed_dialects_message(DialectSign(Dialect.TWO, what, *calling_line()), now.dialect_sign, instead)
        )
    now.dialect, now.dialect_sign = Dialect.TWO, now.dialect_sign or DialectSign(Dialect.TWO, what, *calling_line())


def mixed_dialects_message(two: DialectSign, three: DialectSign, instead: str = "") -> str:
    return (
        f"{two.what} ({two.path}, line {two.line}) exists only in Airflow 2, but {three.what} ({three.path}, line "
        f"{three.line}) means Airflow 3, and the two schedule differently. {instead or 'Keep to one of them'}."
    )


def calling_line() -> SourceLine:
    """The innermost line that is not Windward's own."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_DIR):
        frame = frame.f_back
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


def importing_file() -> str | None:
    """The file whose top level is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_code.co_filename if frame else None


class ParsingContext(NamedTuple):
    dag_id: str | None
    task_id: str | None


def get_parsing_context() -> ParsingContext:
    """Lets a file that makes many DAGs build only the one whose task is about to run."""
    now = current_parse()
    return ParsingContext(*(now.target if now and now.target else (None, None)))
