"""The small functions that people's own operators, hooks and decorators borrow from Airflow."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from windward.sdk import logs
from windward.sdk.authoring import ArgNotSet
from windward.sdk.calling import determine_kwargs
from windward.sdk.connections import BaseHook, Connection
from windward.sdk.context import Context
from windward.sdk.dag import DAG
from windward.sdk.groups import TaskGroup, group_for
from windward.secrets.masking import MASK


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
    kwargs: Mapping[str, Any]

    @classmethod
    def determine(cls, func: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any]) -> Self:
        return cls(determine_kwargs(func, args, kwargs))

    def unpacking(self) -> Mapping[str, Any]:
        return self.kwargs

    serializing = unpacking


def get_unique_task_id(task_id: str, dag: DAG | None = None, task_group: TaskGroup | None = None) -> str:
    group = task_group or group_for(dag)
    return group.dag.names.free(group.child_id(""), task_id) if group else task_id


def qualname(o: Any) -> str:
    named = o if hasattr(o, "__qualname__") else type(o)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


def redact(value: Any, name: str | None = None) -> Any:
    """A copy with known secrets hidden, and whatever stands under a sensitive name."""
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


Redactable = Redacted = Any


class SecretsMasker:
    """Logs are masked outside the task's process, so every instance knows the same secrets."""

    def add_mask(self, secret: object, name: str | None = None) -> None:
        logs.mask_secret(secret, name)

    def redact(self, item: Any, name: str | None = None, max_depth: int | None = None) -> Any:
        return redact(item, name)


async def get_async_connection(conn_id: str, hook: BaseHook | type[BaseHook] | None = None) -> Connection:
    return await (hook or BaseHook).aget_connection(conn_id)


async def get_async_hook(conn_id: str, hook_params: Mapping[str, Any] | None = None) -> Any:
    return await BaseHook.aget_hook(conn_id, hook_params)
