"""Run user code in this process: parse DAG files, and do the masking and exit handling of a supervisor."""

import contextlib
import functools
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn, TextIO

from windward.dag_processor.dialects import DialectChoice, choose_dialect, dialects_among
from windward.lint import syntax
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.errors import WindwardError
from windward.protocol.reports import Finished, Outcome, Report
from windward.protocol.task_api import MaskSecrets, MaskText, Reply
from windward.queries import lookups
from windward.runner import dag_files
from windward.runner.dag_files import execute_dag_file
from windward.runner.failures import failure_from_exception
from windward.sdk import parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.sdk.parse_context import ParseContext, is_user_file, search_path
from windward.sdk.serialization import serialize_dag
from windward.secrets.masking import Masker, secrets_of_environment
from windward.settings import environment_with_file
from windward.store.db.database import Store


class Exited(BaseException):
    """Raised in place of `os._exit()`, which would end the whole test, possibly with a status of success."""


#: The calls of `os._exit()` in the current attempt. They count even if the task caught the exception.
_exits: list[Exited] = []
#: The folders in which the parsed files look for their local modules.
_search_folders: set[str] = set()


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
def masked_output(masker: Masker, copy: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """Mask secrets in standard output and error, and print log records. `copy` also gets the masked text."""
    out, err = _MaskedStream(sys.stdout, masker, copy), _MaskedStream(sys.stderr, masker, copy)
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


@functools.cache
def dialect_of(path: str) -> Dialect:
    """Choose a file's dialect as the server would, but with only the files in the same folder as its neighbours."""
    settings, evidence = runtime.settings(), syntax.dialect_evidence(path)
    if evidence.decisive or settings.core.dialect:
        return choose_dialect(evidence, settings.core.dialect, None, frozenset()).dialect
    if stored := stored_dialects().get(path):
        return stored
    neighbours = (syntax.dialect_evidence_if_consistent(str(file)) for file in Path(path).parent.glob("*.py"))
    return choose_dialect(evidence, None, None, dialects_among(neighbours)).dialect


def dialect_from_evidence(evidence: DialectEvidence, stored: Dialect | None, neighbours: frozenset[Dialect]) -> Dialect:
    """Choose a file's dialect from its own evidence, the setting, its stored dialect and its neighbours' dialects."""
    previous = DialectChoice(stored, "") if stored else None
    return choose_dialect(evidence, runtime.settings().core.dialect, previous, neighbours).dialect


def stored_dialects() -> Mapping[str, Dialect | None]:
    """Return the dialect that the home has stored for each file, by path."""
    settings = runtime.settings()
    if not Store.exists(settings):
        return {}
    with Store.open(settings) as store, store.read() as tx:
        return lookups.stored_files(tx)


def parse_dags(path: str, dialect: Dialect) -> dict[str, DAG]:
    """Run a DAG file and return its DAGs by id. `dialect` applies unless the file shows its own."""
    _search_folders.update(search_path(path))
    try:
        sign = syntax.dialect_evidence(path).decisive
        with parse_context.parsing(ParseContext(path, sign.dialect if sign else dialect, sign)) as context:
            dags = execute_dag_file(context)
            for dag in dags:
                dag.dialect = context.dialect
                serialize_dag(dag)
    except (Exception, SystemExit, Exited, AirflowTaskTimeout) as error:
        failure = failure_from_exception(error)
        raise WindwardError(f"{failure.location or path}: {failure}") from error
    return {dag.dag_id: dag for dag in dags}


@contextlib.contextmanager
def isolated_imports() -> Iterator[None]:
    """At the end of the block, unload the local modules that DAG files imported, and restore `sys.path`."""
    path, known = sys.path.copy(), set(sys.modules)
    try:
        yield
    finally:
        folders = tuple(os.path.join(folder, "") for folder in _search_folders)
        _search_folders.clear()
        for name in [name for name in sys.modules.keys() - known if _is_local_module(sys.modules[name], folders)]:
            module = sys.modules.pop(name)
            package, _, attribute = name.rpartition(".")
            if getattr(sys.modules.get(package), "__dict__", {}).get(attribute) is module:
                delattr(sys.modules[package], attribute)
        sys.path[:] = path
        dag_files.remove_loader()  # It keeps compiled files in the home.


def _is_local_module(module: object, folders: tuple[str, ...]) -> bool:
    names = getattr(module, "__dict__", {})  # Reading its attributes could make a lazy module import.
    if file := names.get("__file__"):
        return str(file).endswith(".py") and str(file).startswith(folders) and is_user_file(str(file))
    # A namespace package computes `__path__` from its parent, which may be unloaded already.
    package_folders = getattr(names.get("__path__"), "_path", ())
    return any(os.path.join(folder, "").startswith(folders) and is_user_file(folder) for folder in package_folders)


class _MaskedStream(io.TextIOBase):
    """A stream that masks secrets a whole line at a time."""

    encoding = "utf-8"

    def __init__(self, target: TextIO, masker: Masker, copy: Callable[[str], None]) -> None:
        self._target, self._masker, self._copy = target, masker, copy
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        self._emit(lines + newline)
        return len(text)

    def flush(self) -> None:
        """Write the unfinished line too, so that a debugger's prompt appears."""
        self._emit(self._unfinished)
        self._unfinished = ""

    def _emit(self, text: str) -> None:
        masked = self._masker.mask(text)
        self._copy(masked)
        self._target.write(masked)
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()

    def close(self) -> None:
        pass
