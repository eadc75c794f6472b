"""Task logging and secret masking: `LoggingMixin`, `mask_secret` and `Secret`."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from windward.protocol import values
from windward.protocol.task_api import MaskSecrets, MaskText
from windward.sdk import runtime
from windward.secrets.masking import MASK, MAX_LENGTH, MAX_PER_VALUE, has_sensitive_name, secrets_in


class LoggingMixin:
    _logger_name: str | None = None

    def __init__(self, context: object = None) -> None:
        super().__init__()

    @classmethod
    def logger(cls) -> logging.Logger:
        return logging.getLogger(f"airflow.task.{cls.__name__}")

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(f"airflow.task.{self._logger_name or type(self).__name__}")


def mask_secret(secret: object, name: str | None = None) -> None:
    """Show text as *** in logs from now on. In a dict, or given a `name`, only what has a sensitive name."""
    name = name or ("" if isinstance(secret, dict) else "secret")
    register_secrets(secrets_in(secret, name, sensitive_names()), everywhere=True)


def is_sensitive(name: str) -> bool:
    return has_sensitive_name(name, sensitive_names())


def redact(text: str) -> str:
    return runtime.ask(MaskText(text.encode(errors="backslashreplace").decode()))


def register_secrets(secrets: Iterable[str], *, everywhere: bool = False) -> None:
    """In this task's log and in whatever it stores; or in every task's."""
    # A lone surrogate cannot be sent, and is written to a log as its escape.
    if found := [secret.encode(errors="backslashreplace").decode() for secret in secrets]:
        runtime.ask(MaskSecrets(found, everywhere))


def sensitive_names() -> str:
    return runtime.settings().core.sensitive_var_conn_names


T = TypeVar("T")


class Secret(values.SecretValue, Generic[T]):
    """Wraps anything that an XCom can hold. It is stored encrypted and reads `***`; `reveal()` gives the value."""

    __slots__ = ("_value",)

    def __init__(self, value: "T | Secret[T]") -> None:
        self._value: T = value.reveal() if isinstance(value, Secret) else value
        # Now rather than when it is stored, since the task still has the bare value and may print it.
        register_secrets(itertools.islice(dict.fromkeys(_texts(self._value)), MAX_PER_VALUE))

    def reveal(self) -> T:
        return self._value

    def __str__(self) -> str:
        return MASK

    def __repr__(self) -> str:
        return f"Secret({MASK})"

    def __format__(self, spec: str) -> str:
        return MASK

    def __eq__(self, other: object) -> bool:
        return bool(self._value == other._value) if isinstance(other, Secret) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through `__init__`, so that the process that gets a copy masks it too."""
        return Secret, (self._value,)


def _texts(value: object) -> Iterator[str]:
    """How its parts would read in a log."""
    match value:
        case None | bool() | Secret():
            pass
        case str():
            yield from (value[start : start + MAX_LENGTH] for start in range(0, len(value), MAX_LENGTH))
        case bytes() | bytearray():
            yield from _texts(value.decode(errors="replace"))
            yield from _texts(repr(bytes(value))[2:-1])
        case Mapping():
            yield from _texts(list(value.values()))
        case list() | tuple() | set() | frozenset():
            for item in value:
                yield from _texts(item)
        case _:
            yield from _texts(fields if (fields := values.init_fields(value)) is not None else str(value))
