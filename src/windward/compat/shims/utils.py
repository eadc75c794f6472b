"""Stand-ins for `airflow.stats` and the helpers of `airflow.utils` that operators and providers import."""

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
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import ModuleType
from typing import Any, Self, TypeVar

from windward.sdk import logs
from windward.sdk.configuration import conf
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.task_group import TaskGroup, current_group
from windward.sdk.exceptions import AirflowException
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.execution.variables_and_connections import BaseHook, Connection
from windward.sdk.extensions import import_string
from windward.sdk.parse_context import NOTSET, ArgNotSet
from windward.secrets.masking import MASK

T = TypeVar("T")
getuser = getpass.getuser
Redactable = Redacted = Any


def chunks(items: Sequence[T], chunk_size: int) -> Iterator[Sequence[T]]:
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}. Use 1 or more.")
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def as_flattened_list(iterable: Iterable[Iterable[T]]) -> list[T]:
    return [item for part in iterable for item in part]


def is_container(obj: object) -> bool:
    return isinstance(obj, Iterable) and not isinstance(obj, str)


def exactly_one(*args: object) -> bool:
    return sum(map(bool, args)) == 1


def at_most_one(*args: object) -> bool:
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
    if not isinstance(k, str):
        raise TypeError(f"{k!r} is not text.")
    if len(k) > max_length or not re.fullmatch(r"[\w.-]+", k):
        raise AirflowException(f"{k!r} is no valid name. Use up to {max_length} letters, digits, `.`, `-` and `_`.")


def is_valid_dotpath(path: object) -> bool:
    return isinstance(path, str) and all(map(str.isidentifier, path.split(".")))


def iter_namespace(ns: ModuleType) -> Iterator[pkgutil.ModuleInfo]:
    return pkgutil.iter_modules(ns.__path__, f"{ns.__name__}.")


@contextlib.contextmanager
def patch_environ(new_env_variables: Mapping[str, str]) -> Iterator[None]:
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


def get_unique_task_id(task_id: str, dag: DAG | None = None, task_group: TaskGroup | None = None) -> str:
    """Return `task_id`, with a numeric suffix if it is already in use."""
    group = task_group or current_group(dag)
    return group.dag.names.unique_id(group.child_id(""), task_id) if group else task_id


def qualname(o: Any) -> str:
    named = o if hasattr(o, "__qualname__") else type(o)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


def redact(value: Any, name: str | None = None) -> Any:
    """Return a copy of a value with known secrets, and values under sensitive names, masked."""
    if logs.is_sensitive(name or ""):
        return MASK
    match value:
        case str():
            return logs.redact(value)
        case Mapping():
            return {key: redact(item, str(key)) for key, item in value.items()}
        case list() | tuple() | set():
            return (list if isinstance(value, list) else tuple)(map(redact, value))
    return value


class SecretsMasker:
    """Airflow's interface for masking secrets. All instances share the task's secrets."""

    def add_mask(self, secret: object, name: str | None = None) -> None:
        logs.mask_secret(secret, name)

    def redact(self, item: Any, name: str | None = None, max_depth: int | None = None) -> Any:
        return redact(item, name)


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


def _forwarding_getattr(module: str, paths: Mapping[str, str]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name in paths:
            return import_string(paths[name])
        if "*" in paths and not name.startswith("__"):
            return import_string(f"{paths['*']}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _send(stat: str, value: str) -> None:
    if conf.getboolean("metrics", "statsd_on", False):
        address = conf.get("metrics", "statsd_host", "localhost"), conf.getint("metrics", "statsd_port", 8125)
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.sendto(f"{conf.get('metrics', 'statsd_prefix', 'airflow')}.{stat}:{value}".encode(), address)
