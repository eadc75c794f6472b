"""`self.log`, and keeping secrets out of what it writes."""

import logging
from collections.abc import Iterable

from windward.protocol.requests import Mask, Redact
from windward.sdk import runtime
from windward.secrets.masking import has_sensitive_name, secrets_in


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
    hide(secrets_in(secret, name, sensitive_names()), everywhere=True)


def is_sensitive(name: str) -> bool:
    return has_sensitive_name(name, sensitive_names())


def redact(text: str) -> str:
    return runtime.ask(Redact(text.encode(errors="backslashreplace").decode()))


def hide(secrets: Iterable[str], *, everywhere: bool = False) -> None:
    """In this task's log and in whatever it stores; or in every task's."""
    # A lone surrogate cannot be sent, and is written to a log as its escape.
    if found := [secret.encode(errors="backslashreplace").decode() for secret in secrets]:
        runtime.ask(Mask(found, everywhere))


def sensitive_names() -> str:
    return runtime.settings().core.sensitive_var_conn_names
