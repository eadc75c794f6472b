"""Task logging and secret masking: `LoggingMixin`, `mask_secret` and `Secret`."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

from windward.protocol import values
from windward.protocol.task_api import MaskSecrets, MaskText
from windward.sdk import runtime
from windward.secrets.masking import MASK, MAX_LENGTH, MAX_PER_VALUE, has_sensitive_name, secrets_in

T = TypeVar("T")

_LOG_OPTIONS = ("exc_info", "extra", "stack_info", "stacklevel")


class FieldLogger(logging.Logger):
    """A logger that also takes fields, as in `log.info("Started", job=7)`, which Airflow 3's loggers do."""

    def bind(self, **fields: Any) -> "FieldLogger":
        """Return a logger that adds the fields to each of its messages."""
        bound = FieldLogger(self.name)
        bound.parent = self
        vars(bound)["_fields"] = {**vars(self).get("_fields", {}), **fields}
        return bound

    def _log(self, level: int, msg: object, args: Any, *others: Any, **keywords: Any) -> None:
        options = {name: keywords.pop(name) for name in _LOG_OPTIONS if name in keywords}
        if fields := {**vars(self).get("_fields", {}), **keywords}:
            listed = " ".join(f"{name}={value}" for name, value in fields.items())
            msg = f"{msg} {listed.replace('%', '%%') if args else listed}"
        options["stacklevel"] = options.get("stacklevel", 1) + 1
        super()._log(level, msg, args, *others, **options)


def _task_logger(name: str) -> FieldLogger:
    logger = logging.getLogger(f"airflow.task.{name}")
    if type(logger) is logging.Logger:  # `setLoggerClass` would change every library's loggers too.
        logger.__class__ = FieldLogger
    return cast(FieldLogger, logger)


class LoggingMixin:
    """Gives a class `self.log`, a logger that writes to the task's log."""

    _logger_name: str | None = None

    def __init__(self, context: object = None) -> None:
        super().__init__()

    @classmethod
    def logger(cls) -> logging.Logger:
        return _task_logger(cls.__name__)

    @property
    def log(self) -> logging.Logger:
        return _task_logger(self._logger_name or type(self).__name__)


def mask_secret(secret: object, name: str | None = None) -> None:
    """Mask a value as *** in every log from now on. In a dict, or with a `name`, only sensitive names are masked."""
    name = name or ("" if isinstance(secret, dict) else "secret")
    register_secrets(secrets_in(secret, name, sensitive_names()), everywhere=True)


def is_sensitive(name: str) -> bool:
    """Return whether a name, such as `password`, suggests that its value is a secret."""
    return has_sensitive_name(name, sensitive_names())


def redact(text: str) -> str:
    """Return the text with every known secret masked."""
    return runtime.ask(MaskText(text.encode(errors="backslashreplace").decode()))


def register_secrets(secrets: Iterable[str], *, everywhere: bool = False) -> None:
    """Mask these strings in this task's log and in what it stores. With `everywhere`, mask them for every task."""
    # A lone surrogate cannot be sent, and is written to a log as its escape.
    if found := [secret.encode(errors="backslashreplace").decode() for secret in secrets]:
        runtime.ask(MaskSecrets(found, everywhere))


def sensitive_names() -> str:
    """Return `[core] sensitive_var_conn_names`, the extra names that mark a value as a secret."""
    return runtime.settings().core.sensitive_var_conn_names


class Secret(values.SecretValue, Generic[T]):
    """Wraps a value that must not be shown. It prints as `***`, is stored encrypted, and `reveal()` returns it."""

    __slots__ = ("_value",)

    def __init__(self, value: "T | Secret[T]") -> None:
        self._value: T = value.reveal() if isinstance(value, Secret) else value
        # Mask it now, not when it is stored: the task still has the bare value and may print it.
        register_secrets(itertools.islice(dict.fromkeys(_printed_forms(self._value)), MAX_PER_VALUE))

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
        """Pickle it as a call of `__init__`, so that the process that gets a copy masks it too."""
        return Secret, (self._value,)


def _printed_forms(value: object) -> Iterator[str]:
    """Yield each string by which a part of the value could appear in a log."""
    match value:
        case None | bool() | Secret():
            pass
        case str():
            yield from (value[start : start + MAX_LENGTH] for start in range(0, len(value), MAX_LENGTH))
        case bytes() | bytearray():
            yield from _printed_forms(value.decode(errors="replace"))
            yield from _printed_forms(repr(bytes(value))[2:-1])
        case Mapping():
            yield from _printed_forms(list(value.values()))
        case list() | tuple() | set() | frozenset():
            for item in value:
                yield from _printed_forms(item)
        case _:
            fields = values.init_fields(value)
            yield from _printed_forms(str(value) if fields is None else fields)
