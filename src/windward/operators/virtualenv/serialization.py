"""Serialize a function's arguments for another interpreter, and turn its error report into an exception."""

import contextlib
import importlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType, SimpleNamespace, TracebackType
from typing import Any, TypedDict

import pendulum

from windward.sdk.exceptions import AirflowException
from windward.sdk.execution import scratch
from windward.sdk.execution.callables import determine_kwargs

SERIALIZERS = ("pickle", "cloudpickle", "dill")
#: The newest pickle protocol that every supported interpreter reads.
PROTOCOL = 4

#: Context keys that are never sent, because they need the task's connection to its supervisor.
_LOCAL_KEYS = frozenset(
    {"ti", "task_instance", "var", "conn", "inlet_events", "outlet_events", "task_state_store", "asset_state_store"}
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
    try:
        return importlib.import_module(name)
    except ImportError:
        raise AirflowException(
            f"serializer={name!r} needs that package beside Windward. Run `pip install {name}`."
        ) from None


def required_names(function: FunctionType, positional_count: int) -> list[str]:
    """Return the names of a function's parameters that have no default and are not passed by position."""
    names = []
    for index, param in enumerate(inspect.signature(function).parameters.values()):
        is_unfilled = param.kind is param.POSITIONAL_OR_KEYWORD and index >= positional_count
        if param.default is param.empty and (is_unfilled or param.kind is param.KEYWORD_ONLY):
            names.append(param.name)
    return names


def serialize_arguments(
    function: FunctionType,
    args: Collection[Any],
    kwargs: Mapping[str, Any],
    context: Mapping[str, Any],
    serializer: ModuleType,
    *,
    expect_airflow: bool,
) -> bytes:
    """Serialize a call's arguments, and the context values that the function accepts.

    Each context value is pickled on its own, so that one which cannot be loaded does not affect the others.
    """
    withheld = (_LOCAL_KEYS if expect_airflow else _LOCAL_KEYS | _WINDWARD_KEYS).difference(kwargs)
    if scratch.SCRATCH_KEY not in {*inspect.signature(function).parameters, *kwargs}:
        withheld |= {scratch.SCRATCH_KEY}  # Sending it creates the folder, so `**kwargs` alone does not get it.
    needed = required_names(function, len(args))
    if blocked := withheld.intersection(needed):
        name = min(blocked)
        fix = "Pass what it needs from it as a templated argument" if name in _LOCAL_KEYS else "Set expect_airflow=True"
        raise AirflowException(f"{function.__name__}() takes {name!r}, which cannot go to another interpreter. {fix}.")
    available = {name: value for name, value in {**context, **kwargs}.items() if name not in withheld}
    accepted = determine_kwargs(function, args, available)
    user_kwargs = {name: _materialize(value) for name, value in accepted.items() if name in kwargs}
    pickled_context = {}
    for name in accepted.keys() - user_kwargs.keys():
        try:
            pickled_context[name] = _pickle_context_value(name, accepted[name])
        except Exception as error:
            if name in needed:
                raise _pickling_error(function, repr(name), accepted[name], pickle, error) from None
    with _pickle_by_value(function, serializer):
        return _dump_arguments(
            function, [_materialize(value) for value in args], user_kwargs, pickled_context, serializer
        )


class _ContextWriter(pickle.Pickler):
    """Pickles dates as strings and modules by name, since the other interpreter may not have our pendulum."""

    def persistent_id(self, obj: Any) -> tuple[str, str] | None:
        if isinstance(obj, pendulum.DateTime):
            return "date", obj.isoformat()
        return ("module", obj.__name__) if isinstance(obj, ModuleType) else None


class ErrorReport(TypedDict):
    """The content of the `error.json` that `child.py` writes."""

    stage: str
    subject: str
    kind: str
    message: str
    frames: list[tuple[str, int, str]]


def exception_from_report(report: ErrorReport, function: FunctionType, how_to_install: str) -> AirflowException:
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
    if hint := _hint(report, function, how_to_install):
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
    # None also stops dill from importing it a second time.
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


def _hint(report: ErrorReport, function: FunctionType, how_to_install: str) -> str:
    match report["kind"]:
        case "ModuleNotFoundError":
            return how_to_install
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
