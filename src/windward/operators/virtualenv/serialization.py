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
#: The newest that every supported interpreter reads.
PROTOCOL = 4

#: These work only through the task's own line to its supervisor.
_STAYING = frozenset(
    {"ti", "task_instance", "var", "conn", "inlet_events", "outlet_events", "task_state_store", "asset_state_store"}
)
#: These can be rebuilt only where Windward is installed.
_OUR_OBJECTS = frozenset({"conf", "macros", "triggering_asset_events", "triggering_dataset_events"})
#: These would bring every function of the DAG along, so a copy of some fields goes instead.
_FIELDS = {
    "dag": "dag_id description fileloc tags owner start_date end_date catchup max_active_runs",
    "task": "task_id dag_id task_type owner retries retry_delay execution_timeout pool queue priority_weight",
    "dag_run": "dag_id run_id run_type state conf external_trigger logical_date execution_date data_interval_start "
    "data_interval_end run_after queued_at start_date end_date",
}


def load_serializer(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise AirflowException(
            f"serializer={name!r} needs that package beside Windward. Run `pip install {name}`."
        ) from None


def required_names(function: FunctionType, given_by_position: int) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())
    return [
        each.name
        for index, each in enumerate(parameters)
        if each.default is each.empty
        and (each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and index >= given_by_position))
    ]


def serialize_arguments(
    function: FunctionType,
    args: Collection[Any],
    kwargs: Mapping[str, Any],
    context: Mapping[str, Any],
    serializer: ModuleType,
    *,
    expect_airflow: bool,
) -> bytes:
    """The arguments, and the context values that the function asks for. Each of those can fail to load alone."""
    held_back = (_STAYING if expect_airflow else _STAYING | _OUR_OBJECTS).difference(kwargs)
    if scratch.SCRATCH_KEY not in {*inspect.signature(function).parameters, *kwargs}:
        held_back |= {scratch.SCRATCH_KEY}  # Sending it makes the folder, and `**` alone is no sign that it is wanted.
    needed = required_names(function, len(args))
    for name in held_back.intersection(needed):
        fix = "Pass what it needs from it as a templated argument" if name in _STAYING else "Set expect_airflow=True"
        raise AirflowException(f"{function.__name__}() takes {name!r}, which cannot go to another interpreter. {fix}.")
    offered = {name: value for name, value in {**context, **kwargs}.items() if name not in held_back}
    taken = determine_kwargs(function, args, offered)
    own = {name: _loaded(value) for name, value in taken.items() if name in kwargs}
    travelling = {}
    for name in taken.keys() - own.keys():
        try:
            travelling[name] = _context_value(name, taken[name])
        except Exception as error:
            if name in needed:
                raise _unpicklable(function, repr(name), taken[name], pickle, error) from None
    with _by_value(function, serializer):
        return _dumped(function, [_loaded(each) for each in args], own, travelling, serializer)


def _dumped(
    function: FunctionType, args: list[Any], kwargs: dict[str, Any], context: dict[str, bytes], serializer: ModuleType
) -> bytes:
    # Otherwise dill sends all the globals of a function's file with it.
    options = {"recurse": True} if serializer.__name__ == "dill" else {}
    try:
        data: bytes = serializer.dumps((args, kwargs, context), PROTOCOL, **options)
    except Exception:
        for label, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                serializer.dumps(value, PROTOCOL, **options)
            except Exception as error:
                raise _unpicklable(function, repr(label), value, serializer, error) from None
        raise
    return data


def _unpicklable(
    function: FunctionType, label: str, value: object, serializer: ModuleType, error: Exception
) -> AirflowException:
    fix = ", or try serializer='cloudpickle'" if serializer is pickle else ""
    return AirflowException(
        f"Argument {label} of {function.__name__}() is a {type(value).__name__} that {serializer.__name__} cannot "
        f"send to another interpreter: {error}. Pass plain data and build it inside the function{fix}."
    )


@contextlib.contextmanager
def _by_value(function: FunctionType, serializer: ModuleType) -> Iterator[None]:
    """The other side cannot import the DAG file. cloudpickle and dill send whole whatever they cannot look up."""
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


def _loaded(value: Any) -> Any:
    """The results of a mapped task may be a view that fetches them."""
    return list(value) if isinstance(value, Sequence) and type(value).__module__.startswith("windward.") else value


def _context_value(name: str, value: Any) -> bytes:
    if name in _FIELDS:
        fields = {field: getattr(value, field, None) for field in _FIELDS[name].split()}
        value = SimpleNamespace(**{field: getattr(item, "value", item) for field, item in fields.items()})
    elif isinstance(value, Mapping):
        value = dict(value)
    _ContextWriter(buffer := io.BytesIO(), PROTOCOL).dump(value)
    return buffer.getvalue()


class _ContextWriter(pickle.Pickler):
    """Writes dates as text, since the other side may have another pendulum, or none."""

    def persistent_id(self, obj: Any) -> tuple[str, str] | None:
        if isinstance(obj, pendulum.DateTime):
            return "date", obj.isoformat()
        return ("module", obj.__name__) if isinstance(obj, ModuleType) else None


class ErrorReport(TypedDict):
    stage: str
    subject: str
    kind: str
    message: str
    frames: list[tuple[str, int, str]]


def exception_from_report(report: ErrorReport, function: FunctionType, how_to_install: str) -> AirflowException:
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
    if advice := _advice(report, function, how_to_install):
        error.add_note(advice)
    path = function.__code__.co_filename
    return error.with_traceback(_traceback([frame for frame in report["frames"] if frame[0] == path]))


def _advice(report: ErrorReport, function: FunctionType, how_to_install: str) -> str:
    match report["kind"]:
        case "ModuleNotFoundError":
            return how_to_install
        case "AirflowSkipException":
            return "To skip from another interpreter, call sys.exit() with a status that is in skip_on_exit_code."
        case "NameError" if found := re.search(r"'(\w+)'", report["message"]):
            if found[1] in function.__globals__ or found[1] in function.__code__.co_freevars:
                return f"Only the function's own source is sent. Import or define {found[1]} inside it, or pass it in."
    return ""


def _traceback(frames: list[tuple[str, int, str]]) -> TracebackType | None:
    """Stand-ins for the user's frames, so that the failure is shown at their line like any other."""
    below = None
    for path, line, name in reversed(frames):
        code = compile("here()", path, "eval").replace(co_name=name, co_firstlineno=line)
        below = TracebackType(below, eval(code, {"here": sys._getframe}), -1, line)
    return below
