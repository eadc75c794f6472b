"""The DAG file that is being parsed: its dialect, its DAGs, the calling line and its local imports."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from windward.model.dialects import Dialect, DialectSign
from windward.sdk import runtime
from windward.sdk.exceptions import AirflowException, InvalidArgumentError

PACKAGE_DIR = os.path.dirname(os.path.dirname(__file__)) + os.sep

#: The TaskGroups whose `with` blocks are open, innermost last. A DAG is represented by its root group.
open_groups: list[Any] = []
#: True within `outside_any_dag`.
detached = ContextVar("detached", default=False)
_STANDARD_LIBRARY = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib")})


class ArgNotSet:
    """The type of `NOTSET`, the default of arguments for which None is a meaningful value."""

    def __repr__(self) -> str:
        return "NOTSET"

    def __reduce__(self) -> str:
        return "NOTSET"


NOTSET: Any = ArgNotSet()


class SourceLine(NamedTuple):
    """A line of a source file."""

    path: str
    line: int


@dataclass
class ParseContext:
    """The state of one execution of a DAG file."""

    path: str
    dialect: Dialect
    #: The first usage that proved the file's dialect, if there has been one.
    dialect_sign: DialectSign | None = None
    #: The DAGs created by `with` or `@dag`, which count even when no variable holds them.
    dags: list[Any] = field(default_factory=list)
    #: The DAG id and task id that the file is executed for. None when it is only being parsed.
    target: tuple[str, str] | None = None
    #: True once the file has read a setting whose default depends on the dialect.
    reads_dialect_default: bool = False


class ParsingContext(NamedTuple):
    """The DAG and task that a file is executed for. Both are None when it is only being parsed."""

    dag_id: str | None
    task_id: str | None


class InvalidDagError(AirflowException):
    """An error in a DAG that is found after its file has run. It carries the line, which no traceback shows."""

    def __init__(self, message: str, place: SourceLine) -> None:
        super().__init__(message)
        self.place = place


_parses: list[ParseContext] = []


@contextlib.contextmanager
def outside_any_dag() -> Iterator[None]:
    """Keep tasks that are created within the block out of every DAG, even that of an XComArg argument."""
    groups, open_groups[:] = open_groups[:], []
    token = detached.set(True)
    try:
        yield
    finally:
        detached.reset(token)
        open_groups[:] = groups


def parsing(parse: ParseContext) -> contextlib.AbstractContextManager[ParseContext]:
    """Make `parse` the current parse context within a `with` block."""
    return runtime.pushed(_parses, parse)


def current_parse() -> ParseContext | None:
    """Return the context of the DAG file that is being executed, if there is one."""
    return _parses[-1] if _parses else None


def is_parsing_for_task() -> bool:
    """Return whether the file is executed to run a task. Checks that parsing has already made can then be skipped."""
    return bool(_parses and _parses[-1].target)


def dialect(path: str | None = None) -> Dialect:
    """Return the dialect of the file being parsed, or else that of `path` or of the calling file."""
    return _parses[-1].dialect if _parses else runtime.current().dialect_of(path or calling_line().path)


def record_airflow2_usage(what: str, instead: str) -> None:
    """Record that the file uses something that only Airflow 2 has. Raises if it is known to be for Airflow 3."""
    parse = current_parse()
    if not parse or parse.target:
        return
    sign = DialectSign(Dialect.TWO, what, *calling_line())
    if parse.dialect_sign and parse.dialect_sign.dialect is not Dialect.TWO:
        raise InvalidArgumentError(mixed_dialects_message(sign, parse.dialect_sign, instead))
    parse.dialect = Dialect.TWO
    parse.dialect_sign = parse.dialect_sign or sign


def mixed_dialects_message(two: DialectSign, three: DialectSign, instead: str = "") -> str:
    """Return the error message for a file that has signs of both Airflow 2 and Airflow 3."""
    return (
        f"{two.what} ({two.path}, line {two.line}) exists only in Airflow 2, but {three.what} ({three.path}, line "
        f"{three.line}) means Airflow 3, and the two schedule differently. {instead or 'Keep to one of them'}."
    )


def calling_line() -> SourceLine:
    """Return the innermost line on the call stack that is not in Windward's own code.

    If that is in a library that the user's code has called, such as a DAG generator, return the user's line.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_DIR):
        frame = frame.f_back
    if is_library(frame.f_code.co_filename):
        caller = frame
        while caller.f_back and caller.f_code.co_name != "<module>" and not is_user_file(caller.f_code.co_filename):
            caller = caller.f_back
        if is_user_file(caller.f_code.co_filename):
            frame = caller
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


def importing_file() -> str | None:
    """Return the path of the innermost module whose top-level code is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_code.co_filename if frame else None


def get_parsing_context() -> ParsingContext:
    """Return the task that is about to run, so that a file with many DAGs can build only that task's DAG."""
    parse = current_parse()
    return ParsingContext(*parse.target) if parse and parse.target else ParsingContext(None, None)


def is_library(path: str) -> bool:
    """Return whether the file belongs to an installed package. An editable install does not count."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_user_file(path: str) -> bool:
    """Return whether the file is the user's own: not Windward's, the standard library's or a package's."""
    return path.startswith(os.sep) and not is_library(path) and not path.startswith((PACKAGE_DIR, *_STANDARD_LIBRARY))


def search_path(dag_file: str) -> list[str]:
    """Return the folders that are searched for a DAG file's local imports, after all installed packages."""
    settings = runtime.settings()
    folder = str(settings.dags_folder)
    project = os.path.dirname(folder) if os.path.basename(folder) == "dags" else folder
    beside = (os.path.join(project, name) for name in ("dags", "config"))
    places = (folder, str(settings.plugins_folder), str(settings.config_folder), *beside, project)
    return list(filter(os.path.isdir, dict.fromkeys([*places, os.path.dirname(dag_file)])))
