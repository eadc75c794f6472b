"""Secrets backends: stores outside Windward that are asked first for a connection or a Variable."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import msgspec

from windward.sdk import runtime
from windward.sdk.exceptions import AirflowConfigException
from windward.sdk.importing import import_string
from windward.sdk.logs import LoggingMixin, mask_secret
from windward.settings import secrets_backend

if TYPE_CHECKING:
    from windward.sdk.connections import Connection

log = logging.getLogger("airflow.task")

E = TypeVar("E", bound=Exception)
Kind = Literal["connection", "Variable"]

#: A backend may read its own login from a connection, which it must not be asked for.
_is_asking = ContextVar("is_asking", default=False)
_outranked: set[tuple[Kind, str]] = set()


class BaseSecretsBackend:
    """Subclass it, and define `get_conn_value`, `get_variable` or both."""

    @staticmethod
    def build_path(path_prefix: str, secret_id: str, sep: str = "/") -> str:
        return path_prefix + sep + secret_id

    def get_conn_value(self, conn_id: str, team_name: str | None = None) -> str | None:
        """As a URI or as JSON."""
        older = getattr(self, "get_conn_uri", None)
        return older(conn_id) if older else None

    def deserialize_connection(self, conn_id: str, value: str) -> Connection:
        from windward.sdk.connections import Connection  # It imports this module.

        return Connection.from_json(value.strip(), conn_id)

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        value = self.get_conn_value(conn_id)
        return self.deserialize_connection(conn_id, value) if value else None

    def get_variable(self, key: str, team_name: str | None = None) -> str | None:
        return None

    def get_config(self, key: str) -> str | None:
        return None


class LocalFilesystemBackend(BaseSecretsBackend, LoggingMixin):
    """Reads the files that `variables import` and `connections import` take."""

    def __init__(
        self, variables_file_path: str | None = None, connections_file_path: str | None = None, **_: Any
    ) -> None:
        self.variables_file, self.connections_file = variables_file_path, connections_file_path

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        from windward.sdk.connections import Connection
        from windward.secrets import files  # It brings YAML, which tasks do without.

        specs = files.read_connections(Path(self.connections_file)) if self.connections_file else ()
        return next((Connection(**msgspec.structs.asdict(each)) for each in specs if each.conn_id == conn_id), None)

    def get_variable(self, key: str, team_name: str | None = None) -> str | None:
        from windward.secrets import files

        found = files.read_variables(Path(self.variables_file)).get(key) if self.variables_file else None
        return found.value if found else None


class Answer(NamedTuple):
    value: Any = None
    trouble: str = ""

    def noted_on(self, missing: E) -> E:
        if self.trouble:
            missing.add_note(self.trouble)
        return missing


def look_up(kind: Kind, name: str) -> Answer:
    """As in Airflow, a backend that fails is passed over."""
    if not (named := secrets_backend(runtime.settings())) or _is_asking.get() or (kind, name) in _outranked:
        return Answer()
    token = _is_asking.set(True)
    try:
        backend = _made(*named)
        try:
            return Answer(backend.get_connection(name) if kind == "connection" else backend.get_variable(name))
        except Exception as error:
            log.warning("%s", trouble := f"{type(backend).__name__} failed to look up {kind} {name!r}: {error!r}.")
            return Answer(trouble=trouble)
    finally:
        _is_asking.reset(token)


@contextlib.contextmanager
def outranked(kind: Kind, names: Iterable[str]) -> Iterator[None]:
    """What a test brings along must not give way to the real thing."""
    added = {(kind, name) for name in names} - _outranked
    _outranked.update(added)
    try:
        yield
    finally:
        _outranked.difference_update(added)


@functools.cache
def _made(setting: str, path: str, arguments: str) -> BaseSecretsBackend:
    try:
        given = dict(json.loads(arguments))
    except (TypeError, ValueError):  # Not quoted, since it may hold a token.
        raise AirflowConfigException(f"{setting}_kwargs is not a JSON object. Correct it.") from None
    mask_secret(given)
    try:
        backend: BaseSecretsBackend = import_string(path)(**given)
    except Exception as error:
        raise AirflowConfigException(
            f"{setting} is {path}, which cannot be set up: {type(error).__name__}: {error}. "
            "Install its provider with `windward providers add NAME`, or correct the setting."
        ) from error
    return backend
