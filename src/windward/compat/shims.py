"""Small stand-ins for the settings, helpers and classes of Airflow that DAG files and providers import."""

import contextlib
import getpass
import hashlib
import inspect
import os
import pkgutil
import re
import secrets
import socket
import string
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar

from windward.model.states import FAILED_STATES, SUCCESS_STATES, TERMINAL_STATES, RunState, TaskState
from windward.model.version import AIRFLOW_VERSION, TASK_SDK_VERSION
from windward.operators.virtualenv import environments, operators
from windward.sdk import dates, extensions, runtime
from windward.sdk.configuration import conf, get_airflow_home
from windward.sdk.exceptions import AirflowException
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.execution.variables_and_connections import BaseHook, Connection
from windward.sdk.parse_context import NOTSET, ArgNotSet

T = TypeVar("T")

#: The Airflow version that we report. Providers choose their code paths by it.
version = AIRFLOW_VERSION

StateChangeCallback = Callable[[Any], None]

TIMEZONE = dates.default_zone()
AIRFLOW_HOME = get_airflow_home()
DAGS_FOLDER = str(runtime.settings().dags_folder)
PLUGINS_FOLDER = str(runtime.settings().plugins_folder)
DEFAULT_QUEUE = runtime.settings().operators.default_queue
#: The version of `airflow.sdk` that came with that Airflow version.
SDK_VERSION = TASK_SDK_VERSION
getuser = getpass.getuser
#: The script that a provider runs, with the paths of the arguments file and the result file.
_SCRIPT = """\
from __future__ import annotations
import os, sys, {pickling_library}
virtualenv_string_args = []
{python_callable_source}

def _windward_call(arguments, result):
    call = {{"args": (), "kwargs": {{}}}}
    if os.path.getsize(arguments):
        with open(arguments, "rb") as file:
            call = {pickling_library}.load(file)
    returned = {python_callable}(*call["args"], **call["kwargs"])
    with open(result, "wb") as file:
        if returned is not None:
            {pickling_library}.dump(returned, file)

_windward_call(*sys.argv[1:3])
"""


def days_ago(n: float, hour: int = 0, minute: int = 0, second: int = 0, microsecond: int = 0) -> datetime:
    """Return the given time of day, in UTC, `n` days before today."""
    today = dates.utcnow().replace(hour=hour, minute=minute, second=second, microsecond=microsecond)
    return today - timedelta(days=n)


def apply_defaults(func: T) -> T:
    """Return the function unchanged: every operator's constructor already receives `default_args`."""
    return func


class State:
    """Airflow's `State`: the task states as constants, and sets of task and run states."""

    NONE = None
    SCHEDULED = TaskState.SCHEDULED
    QUEUED = TaskState.QUEUED
    RUNNING = TaskState.RUNNING
    RESTARTING = TaskState.RESTARTING
    UP_FOR_RETRY = TaskState.UP_FOR_RETRY
    UP_FOR_RESCHEDULE = TaskState.UP_FOR_RESCHEDULE
    DEFERRED = TaskState.DEFERRED
    AWAITING_INPUT = TaskState.AWAITING_INPUT
    SUCCESS = TaskState.SUCCESS
    FAILED = TaskState.FAILED
    UPSTREAM_FAILED = TaskState.UPSTREAM_FAILED
    SKIPPED = TaskState.SKIPPED
    REMOVED = TaskState.REMOVED

    task_states = (None, *(state for state in TaskState if state is not TaskState.NONE))
    dag_states = tuple(RunState)
    finished = TERMINAL_STATES
    unfinished = frozenset(task_states) - TERMINAL_STATES
    success_states = SUCCESS_STATES
    failed_states = FAILED_STATES
    finished_dr_states = frozenset({RunState.SUCCESS, RunState.FAILED})
    unfinished_dr_states = frozenset({RunState.QUEUED, RunState.RUNNING})


def get_base_airflow_version_tuple() -> tuple[int, ...]:
    """Return the reported Airflow version as a tuple of integers."""
    return tuple(map(int, version.split(".")))


AIRFLOW_V_3_0_PLUS, AIRFLOW_V_3_1_PLUS, AIRFLOW_V_3_2_PLUS, AIRFLOW_V_3_3_PLUS, AIRFLOW_V_3_4_PLUS = (
    get_base_airflow_version_tuple() >= (3, minor) for minor in range(5)
)


def chunks(items: Sequence[T], chunk_size: int) -> Iterator[Sequence[T]]:
    """Split a sequence into consecutive slices of up to `chunk_size` items."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}. Use 1 or more.")
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def as_flattened_list(iterable: Iterable[Iterable[T]]) -> list[T]:
    return [item for part in iterable for item in part]


def is_container(obj: object) -> bool:
    """Return whether a value is iterable and not a string."""
    return isinstance(obj, Iterable) and not isinstance(obj, str)


def exactly_one(*args: object) -> bool:
    """Return whether exactly one argument is true."""
    return sum(map(bool, args)) == 1


def at_most_one(*args: object) -> bool:
    """Return whether at most one argument is set and true."""
    return sum(arg is not NOTSET and bool(arg) for arg in args) <= 1


def merge_dicts(dict1: Mapping[Any, Any], dict2: Mapping[Any, Any]) -> dict[Any, Any]:
    """Merge two dicts at every depth. The second one's values win."""
    both = {key for key, value in dict2.items() if isinstance(value, dict) and isinstance(dict1.get(key), dict)}
    return {**dict1, **dict2} | {key: merge_dicts(dict1[key], dict2[key]) for key in both}


def prune_dict(val: Any, mode: str = "strict") -> Any:
    """Return a copy without None values, at every depth. With `mode="truthy"`, drop all false values."""

    def should_keep(value: object) -> bool:
        return bool(value) if mode == "truthy" else value is not None

    if isinstance(val, dict):
        return {key: pruned for key, item in val.items() if should_keep(pruned := prune_dict(item, mode))}
    if isinstance(val, list):
        return [pruned for item in val if should_keep(pruned := prune_dict(item, mode))]
    return val


def md5(data: bytes = b"", /) -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def to_boolean(astring: str | None) -> bool:
    return (astring or "").strip().lower() in ("1", "t", "true", "y", "yes", "on")


def get_random_string(length: int = 8, choices: str = string.ascii_letters + string.digits) -> str:
    return "".join(secrets.choice(choices) for _ in range(length))


def convert_camel_to_snake(camel_str: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", camel_str).lower()


def validate_key(k: str, max_length: int = 250) -> None:
    """Raise unless `k` is a valid id for a DAG or task."""
    if not isinstance(k, str):
        raise TypeError(f"{k!r} is not a string.")
    if len(k) > max_length or not re.fullmatch(r"[\w.-]+", k):
        raise AirflowException(f"{k!r} is not a valid name. Use up to {max_length} letters, digits, `.`, `-` and `_`.")


def is_valid_dotpath(path: object) -> bool:
    return isinstance(path, str) and all(map(str.isidentifier, path.split(".")))


def iter_namespace(ns: ModuleType) -> Iterator[pkgutil.ModuleInfo]:
    return pkgutil.iter_modules(ns.__path__, f"{ns.__name__}.")


@contextlib.contextmanager
def patch_environ(new_env_variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the duration of a block."""
    before = {name: os.environ[name] for name in new_env_variables if name in os.environ}
    os.environ.update(new_env_variables)
    try:
        yield
    finally:
        for name in new_env_variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def add_deprecated_classes(module_imports: Mapping[str, Mapping[str, str]], package: str, **_: Any) -> None:
    """Create deprecated modules of `package` that forward each name to a dotted path. `*` forwards all names."""
    for name, paths in module_imports.items():
        path = package if name == package else f"{package}.{name}"
        vars(sys.modules.setdefault(path, ModuleType(path)))["__getattr__"] = _forwarding_getattr(path, paths)


class _SetDuringExecution(ArgNotSet):
    def __repr__(self) -> str:
        return "(set when the task runs)"


SET_DURING_EXECUTION = _SetDuringExecution()


def is_arg_set(value: object) -> bool:
    return not isinstance(value, ArgNotSet)


def is_async_callable(func: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (func, inspect.unwrap(func), type(func).__call__)))


def context_merge(context: Context, *args: Any, **kwargs: Any) -> None:
    context.update(*args, **kwargs)


@dataclass
class KeywordParameters:
    """The keyword arguments that a function accepts, out of those available."""

    kwargs: Mapping[str, Any]

    @classmethod
    def determine(cls, func: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any]) -> Self:
        return cls(determine_kwargs(func, args, kwargs))

    def unpacking(self) -> Mapping[str, Any]:
        return self.kwargs

    serializing = unpacking


def qualname(o: Any) -> str:
    """Return the dotted import path of a class or function, or of an object's class."""
    named = o if hasattr(o, "__qualname__") else type(o)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


def configure_orm(*args: Any, **kwargs: Any) -> None:
    """Do nothing. A package calls this after a fork, and the child shares the task's socket without it."""


async def get_async_connection(conn_id: str, hook: BaseHook | type[BaseHook] | None = None) -> Connection:
    return await (hook or BaseHook).aget_connection(conn_id)


async def get_async_hook(conn_id: str, hook_params: Mapping[str, Any] | None = None) -> Any:
    return await BaseHook.aget_hook(conn_id, hook_params)


class Timer:
    """Times a block, and sends the duration to StatsD."""

    #: The measured time, in milliseconds.
    duration: float | None = None

    def __init__(self, stat: str | None) -> None:
        self._stat = stat

    def start(self) -> Self:
        self._began = time.perf_counter()
        return self

    def stop(self, send: bool = True) -> None:
        self.duration = 1000 * (time.perf_counter() - self._began)
        if send and self._stat:
            Stats.timing(self._stat, self.duration)

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()


class Stats:
    """Sends metrics to StatsD if `[metrics] statsd_on` is set. Tags and sample rates are ignored."""

    @staticmethod
    def initialize(**_: Any) -> None:
        """Do nothing, since the settings are read for each metric."""

    @staticmethod
    def incr(stat: str, count: int = 1, rate: float = 1, **_: Any) -> None:
        _send(stat, f"{count}|c")

    @staticmethod
    def decr(stat: str, count: int = 1, rate: float = 1, **_: Any) -> None:
        _send(stat, f"{-count}|c")

    @staticmethod
    def gauge(stat: str, value: float, rate: float = 1, delta: bool = False, **_: Any) -> None:
        if value < 0 and not delta:  # StatsD reads a signed value as a change, so reset the gauge first.
            _send(stat, "0|g")
        _send(stat, f"{value:+}|g" if delta else f"{value}|g")

    @staticmethod
    def timing(stat: str, dt: timedelta | float, **_: Any) -> None:
        _send(stat, f"{dt.total_seconds() * 1000 if isinstance(dt, timedelta) else dt}|ms")

    @staticmethod
    def timer(stat: str | None = None, **_: Any) -> Timer:
        return Timer(stat)


def get_stats_factory(*_: Any) -> type[Stats]:
    """Return what a package passes to `Stats.initialize` after a fork."""
    return Stats


class _Serializers(Mapping[str, ModuleType]):
    """Maps each serializer's name to its module, which is imported on use because it may not be installed."""

    def __getitem__(self, name: str) -> ModuleType:
        return operators.load_serializer(name)

    def __contains__(self, name: object) -> bool:
        return name in operators.SERIALIZERS

    def __iter__(self) -> Iterator[str]:
        return iter(operators.SERIALIZERS)

    def __len__(self) -> int:
        return len(operators.SERIALIZERS)


SERIALIZERS = _Serializers()


def write_python_script(
    jinja_context: Mapping[str, Any], filename: str, render_template_as_native_obj: bool = False
) -> None:
    """Write the script that calls a task's function elsewhere, such as in a container."""
    Path(filename).write_text(_SCRIPT.format_map(jinja_context), "utf-8")


def prepare_virtualenv(
    venv_directory: str,
    python_bin: str,
    system_site_packages: bool,
    requirements: Sequence[str] | None = None,
    requirements_file_path: str | None = None,
    pip_install_options: Sequence[str] | None = None,
    index_urls: list[str] | None = None,
) -> str:
    """Build a virtual environment, and return the path of its interpreter."""
    listed = list(requirements or ())
    if requirements_file_path:
        listed.append(f"-r {Path(requirements_file_path).absolute()}")
    version = python_bin.removeprefix("python")
    spec = environments.VenvSpec(listed, version, system_site_packages, list(pip_install_options or ()), index_urls)
    with tempfile.TemporaryDirectory(prefix="windward-") as scratch:
        environments.build_venv(spec, Path(venv_directory), Path(scratch))
    return str(environments.python_in(Path(venv_directory)))


def _forwarding_getattr(module: str, paths: Mapping[str, str]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name in paths:
            return extensions.import_string(paths[name])
        if "*" in paths and not name.startswith("__"):
            return extensions.import_string(f"{paths['*']}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _send(stat: str, value: str) -> None:
    if conf.getboolean("metrics", "statsd_on", False):
        address = conf.get("metrics", "statsd_host", "localhost"), conf.getint("metrics", "statsd_port", 8125)
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.sendto(f"{conf.get('metrics', 'statsd_prefix', 'airflow')}.{stat}:{value}".encode(), address)
