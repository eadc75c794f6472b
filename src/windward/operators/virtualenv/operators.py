"""PythonVirtualenvOperator and ExternalPythonOperator, and how they pass a call to another interpreter."""

import contextlib
import inspect
import io
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace, TracebackType
from typing import Any, TypedDict

import pendulum

from windward.model.errors import suggestion
from windward.operators.standard.bash import checked_variables, describe_exit, exit_codes
from windward.operators.standard.python import PythonOperator
from windward.operators.virtualenv import environments
from windward.sdk import parse_context, runtime
from windward.sdk.definitions.branching import BranchMixIn
from windward.sdk.definitions.containers import TagList, TagSet
from windward.sdk.exceptions import AirflowException, AirflowSkipException, InvalidArgumentError
from windward.sdk.execution.callables import determine_kwargs, function_source, unwrap_function
from windward.sdk.execution.context import SCRATCH_KEY, Context
from windward.sdk.extensions import import_required
from windward.sdk.logs import register_secrets

SERIALIZERS = ("pickle", "cloudpickle", "dill")
#: The newest pickle protocol that every supported interpreter reads.
PROTOCOL = 4

#: Context keys that are never sent, because they need the task's connection to its supervisor.
_LOCAL_KEYS = frozenset(
    {"ti", "task_instance", "var", "conn", "inlet_events", "outlet_events", "loop"}
    | {"task_state_store", "asset_state_store"}
)
#: Context keys that can be unpickled only where Windward is installed.
_WINDWARD_KEYS = frozenset({"conf", "macros", "triggering_asset_events", "triggering_dataset_events"})
#: Context keys that would bring the whole DAG along, each with the fields that are copied instead.
_COPIED_FIELDS = {
    "dag": "dag_id description fileloc tags owner start_date end_date catchup max_active_runs",
    "task": "task_id dag_id task_type owner retries retry_delay execution_timeout pool queue priority_weight",
    "dag_run": "dag_id run_id run_type state conf external_trigger logical_date execution_date data_interval_start "
    "data_interval_end run_after queued_at start_date end_date",
}


def load_serializer(name: str) -> ModuleType:
    """Import pickle, cloudpickle or dill, or raise an error that says how to install it."""
    module: ModuleType = import_required(name, f"serializer={name!r}")
    return module


class _ContextWriter(pickle.Pickler):
    """Pickles dates as strings and modules by name, since the other interpreter may not have our pendulum."""

    def persistent_id(self, obj: Any) -> tuple[str, str] | None:
        if isinstance(obj, pendulum.DateTime):
            return "date", obj.isoformat()
        return ("module", obj.__name__) if isinstance(obj, ModuleType) else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, TagList | TagSet):
            plain_type = list if isinstance(obj, TagList) else set  # The other interpreter may not have Windward.
            return plain_type, (list(obj),)
        return NotImplemented


class _ErrorReport(TypedDict):
    """The content of the `error.json` that `child.py` writes."""

    stage: str
    subject: str
    kind: str
    message: str
    frames: list[tuple[str, int, str]]


class IsolatedOperator(PythonOperator):
    """The base of operators that call a function in another interpreter.

    Only the function's own source is sent, so it must import or define all that it uses. It finds `string_args` in
    the global `virtualenv_string_args`.
    """

    expect_pendulum = False
    _install_hint = ""

    def __init__(
        self,
        *,
        serializer: str | None = None,
        use_dill: bool | None = None,
        string_args: Iterable[object] | None = None,
        expect_airflow: bool = True,
        skip_on_exit_code: int | Container[int] | None = None,
        env_vars: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        unwrap_function(self.python_callable, self.task_id)
        if use_dill is not None and "use_dill" not in self.default_args:
            parse_context.record_airflow2_usage("use_dill=", 'Write serializer="dill"')
        if use_dill and serializer not in (None, "dill"):
            raise InvalidArgumentError(f"Task {self.task_id!r} has both use_dill and a serializer. Remove use_dill.")
        self.serializer = "dill" if use_dill else serializer or "pickle"
        if self.serializer not in SERIALIZERS:
            fix = suggestion(str(serializer), SERIALIZERS, f"Use one of: {', '.join(SERIALIZERS)}.")
            raise InvalidArgumentError(f"Task {self.task_id!r} has the unknown serializer {serializer!r}. {fix}")
        self.skip_on_exit_code = exit_codes(skip_on_exit_code)
        self.string_args = [string_args] if isinstance(string_args, str) else list(string_args or ())
        self.expect_airflow = expect_airflow
        self.env_vars = env_vars
        self.inherit_env = inherit_env

    def execute_callable(self) -> Any:
        serializer, environment = load_serializer(self.serializer), self._environment()
        with tempfile.TemporaryDirectory(prefix="windward-", ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch, "call")
            # Do this first, so that a bad argument is reported before minutes of installing.
            script = self._write_call(folder, serializer)
            status, last_line = environments.run_command([self._interpreter(Path(scratch)), "-u", script], environment)
            if status:
                raise self._failure(folder, status, last_line)
            return self._result(folder / "result", serializer)

    def get_python_source(self) -> str:
        """Return the source code that defines the function in the other interpreter."""
        return function_source(unwrap_function(self.python_callable, self.task_id))

    @property
    def pickling_library(self) -> ModuleType:
        return load_serializer(self.serializer)

    def _interpreter(self, scratch: Path) -> str:
        """Return the path of the interpreter to run. `scratch` is deleted after the call."""
        raise NotImplementedError

    def _environment(self) -> dict[str, str]:
        return {**(os.environ if self.inherit_env else {}), **checked_variables(self.env_vars, "env_vars")}

    def _write_call(self, folder: Path, serializer: ModuleType) -> str:
        """Write the function and its arguments to `folder`, and return the path of the script that calls it."""
        function = unwrap_function(self.python_callable, self.task_id)
        if function is not getattr(self.python_callable, "function", self.python_callable):
            self.log.warning("%s() runs without its decorators, which are not sent with it.", function.__name__)
        kwargs = {**self.op_kwargs, "templates_dict": self.templates_dict}
        arguments = _serialize_arguments(
            function, self.op_args, kwargs, self._context, serializer, expect_airflow=self.expect_airflow
        )
        settings = runtime.settings()
        libraries = folder / "libraries"
        call = {
            "source": self.get_python_source(),
            "path": function.__code__.co_filename,
            "name": function.__code__.co_name,
            "needed": _required_names(function, len(self.op_args)),
            "serializer": self.serializer,
            "protocol": PROTOCOL,
            "string_args": [line.strip() for arg in self.string_args for line in str(arg).split("\n")],
            "expect_pendulum": self.expect_pendulum,
            "search_path": [str(path) for path in (libraries, settings.dags_folder, settings.plugins_folder)],
        }
        libraries.mkdir(parents=True)
        # cloudpickle and dill are pure Python, so an interpreter that lacks them can use ours.
        for package in getattr(serializer, "__path__", ()):
            (libraries / self.serializer).symlink_to(package)
        (folder / "arguments").write_bytes(arguments)
        (folder / "call.json").write_text(json.dumps(call))
        # Run a copy, or the modules beside the script would hide the user's own.
        return str(shutil.copyfile(Path(__file__).with_name("child.py"), folder / "windward_call.py"))

    def _failure(self, folder: Path, status: int, last_line: str) -> AirflowException:
        function = unwrap_function(self.python_callable, self.task_id)
        ended = f"The interpreter of {function.__name__}() {describe_exit(status)}"
        if status in self.skip_on_exit_code:
            return AirflowSkipException(f"{ended}, which means skip.")
        report = folder / "error.json"
        if report.exists():
            return _exception_from_report(json.loads(report.read_text()), function, self._install_hint)
        return AirflowException(f"{ended}." + (f" Its last line was: {last_line}" if last_line else ""))

    def _result(self, file: Path, serializer: ModuleType) -> Any:
        if not file.exists():  # The function called sys.exit(0).
            return None
        try:
            return serializer.loads(file.read_bytes())
        except Exception as error:
            raise AirflowException(
                f"What the function returned cannot be rebuilt outside its interpreter: {type(error).__name__}: "
                f"{error}. Return plain data, or install the same package beside Windward."
            ) from None


class PythonVirtualenvOperator(IsolatedOperator):
    """Calls a function in a virtual environment, which is built for each attempt or kept in `venv_cache_path`.

    A requirement that ends in .txt is a requirements file. The first index is the main one, and `[]` means no index.
    """

    template_fields: Collection[str] = (
        *("requirements", "index_urls", "index_urls_from_connection_ids", "venv_cache_path"),
        *IsolatedOperator.template_fields,
    )
    template_ext: Sequence[str] = (".txt",)
    _install_hint = "Add its package to requirements."

    def __init__(
        self,
        *,
        requirements: str | Iterable[str] | None = None,
        python_version: str | float | None = None,
        system_site_packages: bool = True,
        pip_install_options: Iterable[str] | None = None,
        index_urls: str | Iterable[str] | None = None,
        index_urls_from_connection_ids: str | Iterable[str] | None = None,
        venv_cache_path: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.python_version = str(python_version) if python_version else None
        if self.python_version and not re.match(r"3(?!\d|\.[0-6]\b)", self.python_version):
            raise InvalidArgumentError(
                f"Task {self.task_id!r} has python_version={python_version!r}. Use 3.7 or later, in quotes: '3.10'."
            )
        self.requirements = _to_list(requirements)
        self.system_site_packages = system_site_packages
        self.pip_install_options = _to_list(pip_install_options)
        self.index_urls = None if index_urls is None else _to_list(index_urls)
        self.index_urls_from_connection_ids = _to_list(index_urls_from_connection_ids)
        self.venv_cache_path = os.fspath(venv_cache_path) if isinstance(venv_cache_path, Path) else venv_cache_path

    def _interpreter(self, scratch: Path) -> str:
        spec = self._venv_spec()
        register_secrets(environments.passwords_in([*spec.requirements, *spec.options, *(spec.index_urls or ())]))
        if self.venv_cache_path:
            folder = environments.cached_venv(spec, Path(self.venv_cache_path).expanduser().absolute(), scratch)
        else:
            folder = scratch / "venv"
            environments.build_venv(spec, folder, scratch)
        return str(environments.python_in(folder))

    def _venv_spec(self) -> environments.VenvSpec:
        urls = _to_strings(self.index_urls)
        urls += map(environments.index_url, _to_strings(self.index_urls_from_connection_ids))
        return environments.VenvSpec(
            # Sorted, since the order of a set differs between processes.
            requirements=sorted(_to_strings(self.requirements)),
            python_version=self.python_version,
            system_site_packages=bool(self.system_site_packages),
            options=_to_strings(self.pip_install_options),
            index_urls=urls if urls or self.index_urls is not None else None,
        )


class BranchPythonVirtualenvOperator(PythonVirtualenvOperator, BranchMixIn):
    """Follows the tasks whose ids the function returns, and skips the other children."""

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, super().execute(context))


class ExternalPythonOperator(IsolatedOperator):
    """Calls a function in an installed interpreter, whose full path is `python`."""

    template_fields: Collection[str] = ("python", *IsolatedOperator.template_fields)
    _install_hint = "Install it for the interpreter that python= names."

    def __init__(self, *, python: str | os.PathLike[str], expect_pendulum: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not python:
            raise InvalidArgumentError(f"Task {self.task_id!r} has python={python!r}. Give an interpreter's path.")
        self.python = python
        self.expect_pendulum = expect_pendulum

    def _interpreter(self, scratch: Path) -> str:
        path = os.fspath(self.python)
        if not os.path.isabs(path):
            problem, fix = "is not a full path", f"Write one, such as {shutil.which(path) or '/usr/bin/python3'}."
        elif os.path.isdir(path):
            problem, fix = "is a folder", f"Name the program, such as {os.path.join(path, 'bin', 'python')}."
        elif not os.path.exists(path):
            problem, fix = "does not exist", "Install it on every machine that runs this task."
        elif not os.access(path, os.X_OK):
            problem, fix = "cannot be run", "Check its permissions."
        else:
            return path
        raise AirflowException(f"python is {path!r}, which {problem}. {fix}")


class BranchExternalPythonOperator(ExternalPythonOperator, BranchMixIn):
    """Follows the tasks whose ids the function returns, and skips the other children."""

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, super().execute(context))


def _required_names(function: FunctionType, positional_count: int) -> list[str]:
    """Return the names of a function's parameters that have no default and are not passed by position."""
    names = []
    for index, param in enumerate(inspect.signature(function).parameters.values()):
        is_unfilled = param.kind is param.POSITIONAL_OR_KEYWORD and index >= positional_count
        if param.default is param.empty and (is_unfilled or param.kind is param.KEYWORD_ONLY):
            names.append(param.name)
    return names


def _serialize_arguments(
    function: FunctionType,
    args: Collection[Any],
    kwargs: Mapping[str, Any],
    context: Mapping[str, Any],
    serializer: ModuleType,
    *,
    expect_airflow: bool,
) -> bytes:
    """Serialize a call's arguments, and the context values that the function accepts."""
    withheld = (_LOCAL_KEYS if expect_airflow else _LOCAL_KEYS | _WINDWARD_KEYS).difference(kwargs)
    if SCRATCH_KEY not in {*inspect.signature(function).parameters, *kwargs}:
        withheld |= {SCRATCH_KEY}  # Sending `scratch` creates its folder, so `**kwargs` does not get it.
    needed = _required_names(function, len(args))
    if blocked := withheld.intersection(needed):
        name = min(blocked)
        fix = "Pass what it needs from it as a templated argument" if name in _LOCAL_KEYS else "Set expect_airflow=True"
        raise AirflowException(f"{function.__name__}() takes {name!r}, which cannot go to another interpreter. {fix}.")
    available = {name: value for name, value in {**context, **kwargs}.items() if name not in withheld}
    accepted = determine_kwargs(function, args, available)
    user_kwargs = {name: _materialize(value) for name, value in accepted.items() if name in kwargs}
    # Pickle each context value on its own, so that one which cannot be loaded does not affect the others.
    pickled_context = {}
    for name in accepted.keys() - user_kwargs.keys():
        try:
            pickled_context[name] = _pickle_context_value(name, accepted[name])
        except Exception as error:
            if name in needed:
                raise _pickling_error(function, repr(name), accepted[name], pickle, error) from None
    with _pickle_by_value(function, serializer):
        return _dump_arguments(function, list(map(_materialize, args)), user_kwargs, pickled_context, serializer)


def _exception_from_report(report: _ErrorReport, function: FunctionType, install_hint: str) -> AirflowException:
    """Return the exception to raise for a failure in the other interpreter."""
    name, cause = f"{function.__name__}()", f"{report['kind']}: {report['message']}".removesuffix(": ")
    match report["stage"]:
        case "arguments":
            return AirflowException(
                f"The other interpreter cannot rebuild the arguments of {name}: {cause}. Pass plain data, or give it "
                "the package that they come from. A class from the DAG file needs serializer='cloudpickle'."
            )
        case "context":
            return AirflowException(
                f"{name} takes {report['subject']!r}, which the other interpreter cannot rebuild: {cause}. "
                "Pass what it needs from it as a templated argument."
            )
        case "result":
            return AirflowException(f"What {name} returned cannot be sent back: {cause}. Return plain data.")
    error = AirflowException(cause)
    if hint := _hint(report, function, install_hint):
        error.add_note(hint)
    path = function.__code__.co_filename
    return error.with_traceback(_build_traceback([frame for frame in report["frames"] if frame[0] == path]))


def _dump_arguments(
    function: FunctionType, args: list[Any], kwargs: dict[str, Any], context: dict[str, bytes], serializer: ModuleType
) -> bytes:
    """Serialize the arguments together. If that fails, raise an error that names the one at fault."""
    # Otherwise dill sends all the globals of a function's file with it.
    options = {"recurse": True} if serializer.__name__ == "dill" else {}
    try:
        data: bytes = serializer.dumps((args, kwargs, context), PROTOCOL, **options)
    except Exception:
        for label, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                serializer.dumps(value, PROTOCOL, **options)
            except Exception as error:
                raise _pickling_error(function, repr(label), value, serializer, error) from None
        raise
    return data


def _pickling_error(
    function: FunctionType, label: str, value: object, serializer: ModuleType, error: Exception
) -> AirflowException:
    fix = ", or try serializer='cloudpickle'" if serializer is pickle else ""
    return AirflowException(
        f"Argument {label} of {function.__name__}() is a {type(value).__name__} that {serializer.__name__} cannot "
        f"send to another interpreter: {error}. Pass plain data and build it inside the function{fix}."
    )


@contextlib.contextmanager
def _pickle_by_value(function: FunctionType, serializer: ModuleType) -> Iterator[None]:
    """Hide the DAG file's module, so that cloudpickle and dill send its objects by value and not by name."""
    name = function.__module__
    if serializer is pickle or name == "__main__" or "." in name or name not in sys.modules:
        yield
        return
    # None in sys.modules also stops dill from importing the module again.
    hidden, sys.modules[name] = sys.modules[name], None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules[name] = hidden


def _materialize(value: Any) -> Any:
    """Convert a lazy sequence of a mapped task's results to a list."""
    return list(value) if isinstance(value, Sequence) and type(value).__module__.startswith("windward.") else value


def _pickle_context_value(name: str, value: Any) -> bytes:
    if name in _COPIED_FIELDS:
        fields = {field: getattr(value, field, None) for field in _COPIED_FIELDS[name].split()}
        value = SimpleNamespace(**{field: getattr(item, "value", item) for field, item in fields.items()})
    elif isinstance(value, Mapping):
        value = dict(value)
    buffer = io.BytesIO()
    _ContextWriter(buffer, PROTOCOL).dump(value)
    return buffer.getvalue()


def _hint(report: _ErrorReport, function: FunctionType, install_hint: str) -> str:
    match report["kind"]:
        case "ModuleNotFoundError":
            return install_hint
        case "AirflowSkipException":
            return "To skip from another interpreter, call sys.exit() with a status that is in skip_on_exit_code."
        case "NameError" if found := re.search(r"'(\w+)'", report["message"]):
            if found[1] in function.__globals__ or found[1] in function.__code__.co_freevars:
                return f"Only the function's own source is sent. Import or define {found[1]} inside it, or pass it in."
    return ""


def _build_traceback(frames: list[tuple[str, int, str]]) -> TracebackType | None:
    """Build a traceback from the user's frames, so that the failure is shown at their line like any other."""
    below = None
    for path, line, name in reversed(frames):
        code = compile("here()", path, "eval").replace(co_name=name, co_firstlineno=line)
        below = TracebackType(below, eval(code, {"here": sys._getframe}), -1, line)
    return below


def _to_list(value: Any) -> list[Any]:
    if (isinstance(value, Collection) and not isinstance(value, str)) or hasattr(value, "__next__"):
        return list(value)
    return [] if value is None else [value]


def _to_strings(value: Any) -> list[str]:
    """Flatten a rendered argument to non-empty strings. An item can be a list, such as another task's result."""
    texts = [str(part).strip() for item in _to_list(value) for part in _to_list(item)]
    return [text for text in texts if text]
