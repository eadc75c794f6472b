"""Variables, connections and hooks. A lookup tries the secrets backend, then the environment, then the database."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import msgspec

from windward.model.connections import ConnectionSpec, connection_uri, parse_connection, parse_extra
from windward.model.errors import suggestion
from windward.protocol.task_api import GetConnection, GetVariable, ListNames, SetVariable
from windward.sdk import exceptions, extensions, parse_context, runtime
from windward.sdk.exceptions import AirflowConfigException, AirflowException, AirflowNotFoundException
from windward.sdk.logs import LoggingMixin, mask_secret, register_secrets, sensitive_names
from windward.sdk.parse_context import NOTSET
from windward.secrets.masking import secrets_of_connection, secrets_of_variable
from windward.settings import secrets_backend

log = logging.getLogger("airflow.task")

E = TypeVar("E", bound=Exception)
Kind = Literal["connection", "Variable"]

_CONNECTION_PREFIX = "AIRFLOW_CONN_"
#: The hook for each connection type. These paths lead to an installed provider's hook if there is one, or else to ours.
_BUILT_IN_HOOKS = {
    "http": "airflow.providers.http.hooks.http.HttpHook",
    "https": "airflow.providers.http.hooks.http.HttpHook",
    "mysql": "airflow.providers.mysql.hooks.mysql.MySqlHook",
    "package_index": "airflow.hooks.package_index.PackageIndexHook",
    "postgres": "airflow.providers.postgres.hooks.postgres.PostgresHook",
    "smtp": "airflow.providers.smtp.hooks.smtp.SmtpHook",
    "sqlite": "airflow.providers.sqlite.hooks.sqlite.SqliteHook",
}

#: True while the backend is being asked. It may read its own login from a connection, which must not recurse into it.
_in_backend = ContextVar("in_backend", default=False)
_bypassed: set[tuple[Kind, str]] = set()


class Variable(LoggingMixin):
    """Reads and writes Variables, which are global key-value settings. An instance only holds values."""

    key: str | None = None
    description: str | None = None
    value: Any = None

    def __init__(
        self, key: str | None = None, value: Any = None, description: str | None = None, *, val: Any = None
    ) -> None:
        self.key, self.value, self.description = key, val if value is None else value, description

    def get_val(self) -> Any:
        return self.value

    def set_val(self, value: Any) -> None:
        self.value = value

    val = property(get_val, set_val)

    def __repr__(self) -> str:
        return f"<Variable: {self.key}>"

    @classmethod
    def get_variable_from_secrets(cls, key: str) -> str | None:
        """Return a Variable's text, or None if it does not exist."""
        text: str | None = cls.get(key, None)
        return text

    @classmethod
    def get(cls, key: str, default: Any = NOTSET, deserialize_json: bool = False, *, default_var: Any = NOTSET) -> Any:
        """Return a Variable's value. Airflow 2 calls the fallback `default_var`, and Airflow 3 calls it `default`."""
        from_backend = _ask_backend("Variable", key)
        text = _stored_variable(key)
        if from_backend.value is not None:
            text = from_backend.value if isinstance(from_backend.value, str) else json.dumps(from_backend.value)
        if text is None:
            fallback = default_var if default is NOTSET else default
            if fallback is NOTSET:
                raise from_backend.annotate(_missing_variable_error(key))
            return fallback
        # The server already knows the secrets of a Variable, unless it comes from a secrets backend.
        register_secrets(secrets_of_variable(key, text, sensitive_names()), everywhere=from_backend.value is not None)
        try:
            return json.loads(text) if deserialize_json else text
        except json.JSONDecodeError as error:
            error.add_note(f"Variable {key!r} is not JSON. Correct it, or read it without deserialize_json.")
            raise

    @classmethod
    def set(
        cls, key: str, value: Any, description: str | None = None, serialize_json: bool = False, session: Any = None
    ) -> None:
        text = json.dumps(value, indent=2) if serialize_json else str(value)
        register_secrets(secrets_of_variable(key, text, sensitive_names()))
        runtime.ask(SetVariable(key, text, description))

    @classmethod
    def update(cls, key: str, value: Any, serialize_json: bool = False, session: Any = None) -> None:
        """Set a Variable that must already exist."""
        cls.get(key)
        cls.set(key, value, serialize_json=serialize_json)

    @classmethod
    def setdefault(cls, key: str, default: Any, description: str | None = None, deserialize_json: bool = False) -> Any:
        """Return a Variable's value, after setting it to `default` if it does not exist."""
        if (found := cls.get(key, None, deserialize_json)) is not None:
            return found
        if default is None:
            raise ValueError(f"Variable.setdefault({key!r}) needs a default other than None.")
        cls.set(key, default, description, serialize_json=deserialize_json)
        return default

    @classmethod
    def delete(cls, key: str, session: Any = None) -> None:
        runtime.ask(SetVariable(key, None))

    @classmethod
    def keys(cls, prefix: str | None = None) -> list[str]:
        """Return the keys of the Variables in the database. Those in the environment are not listed."""
        return [key for key in runtime.ask(ListNames(of_connections=False)) if key.startswith(prefix or "")]

    @classmethod
    async def aget(cls, key: str, default: Any = NOTSET, deserialize_json: bool = False) -> Any:
        return await asyncio.to_thread(cls.get, key, default, deserialize_json)

    @classmethod
    async def aset(cls, key: str, value: Any, description: str | None = None, serialize_json: bool = False) -> None:
        await asyncio.to_thread(cls.set, key, value, description, serialize_json)

    @classmethod
    async def adelete(cls, key: str) -> None:
        await asyncio.to_thread(cls.delete, key)

    @classmethod
    async def akeys(cls, prefix: str | None = None) -> list[str]:
        return await asyncio.to_thread(cls.keys, prefix)


class Connection(LoggingMixin):
    """The address and the credentials of an external system."""

    #: The query parameter of a URI that holds the whole `extra` as JSON.
    EXTRA_KEY = "__extra__"

    def __init__(
        self,
        conn_id: str | None = None,
        conn_type: str | None = None,
        description: str | None = None,
        host: str | None = None,
        login: str | None = None,
        password: str | None = None,
        schema: str | None = None,
        port: int | None = None,
        extra: str | dict[str, Any] | None = None,
        uri: str | None = None,
    ) -> None:
        self.conn_id = conn_id
        self.conn_type = conn_type
        self.description = description
        self.host = host
        self.login = login
        self.password = password
        self.schema = schema
        self.port = port
        self.extra = json.dumps(extra) if isinstance(extra, dict) else extra
        if uri:
            if conn_type or host or login or password or schema or port or extra:
                raise AirflowException(f"Connection {conn_id!r} has both a uri and its parts. Give one or the other.")
            self.parse_from_uri(uri=uri)

    def parse_from_uri(self, *, uri: str) -> None:
        """Replace the connection's parts with those of a URI."""
        parts = msgspec.structs.asdict(parse_connection(self.conn_id or "", uri))
        vars(self).update(parts, conn_id=self.conn_id, description=self.description)

    @classmethod
    def get(cls, conn_id: str) -> Self:
        """Look up a connection by its id, and mask its secrets. Raises AirflowNotFoundException."""
        text = os.environ.get(f"{_CONNECTION_PREFIX}{str(conn_id).upper()}")
        spec = parse_connection(conn_id, text) if text else runtime.ask(GetConnection(str(conn_id)))
        from_backend = _ask_backend("connection", str(conn_id))
        spec = from_backend.value.spec if from_backend.value else spec
        if spec is None:
            raise from_backend.annotate(_missing_connection_error(str(conn_id)))
        register_secrets(secrets_of_connection(spec, sensitive_names()), everywhere=bool(from_backend.value))
        return cls(**msgspec.structs.asdict(spec))

    @classmethod
    def get_connection_from_secrets(cls, conn_id: str) -> Self:
        return cls.get(conn_id)

    @classmethod
    async def async_get(cls, conn_id: str) -> Self:
        return await asyncio.to_thread(cls.get, conn_id)

    @classmethod
    def from_json(cls, value: str, conn_id: str | None = None) -> Self:
        return cls(**msgspec.structs.asdict(parse_connection(conn_id or "", value)))

    @classmethod
    def from_uri(cls, uri: str, conn_id: str) -> Self:
        return cls(conn_id, uri=uri)

    @property
    def spec(self) -> ConnectionSpec:
        return ConnectionSpec(**{name: getattr(self, name) for name in ConnectionSpec.__struct_fields__})

    @property
    def extra_dejson(self) -> dict[str, Any]:
        return parse_extra(self.spec)

    def get_extra_dejson(self, nested: bool = False) -> dict[str, Any]:
        """Return `extra` as a dict. With `nested`, values that are JSON strings are decoded too."""
        return {key: _try_json(value) if nested else value for key, value in self.extra_dejson.items()}

    def get_uri(self) -> str:
        return connection_uri(self.spec)

    async def aget_uri(self) -> str:
        return self.get_uri()

    async def aextra_dejson(self) -> dict[str, Any]:
        return self.extra_dejson

    def log_info(self) -> str:
        """Describe the connection for a log, without its password and its extra."""
        return self._describe("XXXXXXXX" if self.extra_dejson else None)

    def debug_info(self) -> str:
        """Describe the connection with its extra, but without its password."""
        return self._describe(self.extra_dejson)

    def _describe(self, extra: object) -> str:
        return (
            f"id: {self.conn_id}. Host: {self.host}, Port: {self.port}, Schema: {self.schema}, Login: {self.login}, "
            f"Password: {'XXXXXXXX' if self.password else None}, extra: {extra}"
        )

    def get_hook(self, *, hook_params: Mapping[str, Any] | None = None) -> Any:
        """Create the hook for this connection's type, with `hook_params` as extra arguments."""
        kind = extensions.import_string(_hook_path(self))
        return kind(**{kind.conn_name_attr: self.conn_id, **(hook_params or {})})

    def test_connection(self) -> tuple[bool, str]:
        try:
            works, message = self.get_hook().test_connection()
        except Exception as error:
            return False, str(error)
        return works, message

    def get_password(self) -> str | None:
        return self.password

    def get_extra(self) -> str | None:
        return self.extra

    def set_password(self, value: str | None) -> None:
        self.password = value

    def set_extra(self, value: str | None) -> None:
        self.extra = value

    def to_dict(self, *, prune_empty: bool = False, validate: bool = True) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self.spec) | {"extra": self.extra_dejson}
        return {name: value for name, value in fields.items() if value or not prune_empty}

    def as_json(self) -> str:
        return json.dumps({name: value for name, value in self.to_dict(prune_empty=True).items() if name != "conn_id"})

    def __repr__(self) -> str:
        return self.conn_id or ""


class BaseHook(LoggingMixin):
    """The base of hooks, which access an external system with the address and credentials of a connection."""

    def __init__(self, logger_name: str | None = None) -> None:
        self._logger_name = logger_name

    @classmethod
    def get_connection(cls, conn_id: str) -> Connection:
        return Connection.get(conn_id)

    @classmethod
    def get_connections(cls, conn_id: str) -> list[Connection]:
        return [cls.get_connection(conn_id)]

    @classmethod
    async def aget_connection(cls, conn_id: str) -> Connection:
        return await asyncio.to_thread(cls.get_connection, conn_id)

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: Mapping[str, Any] | None = None) -> Any:
        return cls.get_connection(conn_id).get_hook(hook_params=hook_params)

    @classmethod
    async def aget_hook(cls, conn_id: str, hook_params: Mapping[str, Any] | None = None) -> Any:
        return await asyncio.to_thread(cls.get_hook, conn_id, hook_params)

    def get_conn(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define get_conn.")


class BaseSecretsBackend:
    """The base of secrets backends. Subclass it, and define `get_conn_value`, `get_variable` or both."""

    @staticmethod
    def build_path(path_prefix: str, secret_id: str, sep: str = "/") -> str:
        return path_prefix + sep + secret_id

    def get_conn_value(self, conn_id: str, team_name: str | None = None) -> str | None:
        """Return a connection as a URI or as JSON, or None if the backend does not have it."""
        older = getattr(self, "get_conn_uri", None)
        return older(conn_id) if older else None

    def deserialize_connection(self, conn_id: str, value: str) -> Connection:
        return Connection.from_json(value.strip(), conn_id)

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        value = self.get_conn_value(conn_id)
        return self.deserialize_connection(conn_id, value) if value else None

    def get_variable(self, key: str, team_name: str | None = None) -> str | None:
        return None

    def get_config(self, key: str) -> str | None:
        return None


class LocalFilesystemBackend(BaseSecretsBackend, LoggingMixin):
    """A secrets backend that reads files in the formats of `variables import` and `connections import`."""

    def __init__(
        self, variables_file_path: str | None = None, connections_file_path: str | None = None, **_: Any
    ) -> None:
        self.variables_file, self.connections_file = variables_file_path, connections_file_path

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        from windward.secrets import files  # It imports YAML, which most tasks do not need.

        specs = files.read_connections(Path(self.connections_file)) if self.connections_file else ()
        return next((Connection(**msgspec.structs.asdict(spec)) for spec in specs if spec.conn_id == conn_id), None)

    def get_variable(self, key: str, team_name: str | None = None) -> str | None:
        from windward.secrets import files

        found = files.read_variables(Path(self.variables_file)).get(key) if self.variables_file else None
        return found.value if found else None


def try_connecting(connect: Callable[[], object]) -> tuple[bool, str]:
    """Call `connect`, and return the result for a hook's `test_connection`: whether it worked, and a message."""
    try:
        connect()
    except Exception as error:
        return False, str(error)
    return True, "The connection works."


@contextlib.contextmanager
def bypass_secrets_backend(kind: Kind, names: Iterable[str]) -> Iterator[None]:
    """Skip the secrets backend for these names within a `with` block, so that a test's own values win."""
    added = {(kind, name) for name in names} - _bypassed
    _bypassed.update(added)
    try:
        yield
    finally:
        _bypassed.difference_update(added)


class _BackendResult(NamedTuple):
    value: Any = None
    error: str = ""

    def annotate(self, missing: E) -> E:
        """Add the backend's error, if any, to the exception for a missing connection or Variable."""
        if self.error:
            missing.add_note(self.error)
        return missing


def _ask_backend(kind: Kind, name: str) -> _BackendResult:
    """Ask the configured secrets backend for a connection or a Variable. As in Airflow, its failure is only logged."""
    configured = secrets_backend(runtime.settings())
    if not configured or _in_backend.get() or (kind, name) in _bypassed:
        return _BackendResult()
    token = _in_backend.set(True)
    try:
        backend = _create_backend(*configured)
        try:
            return _BackendResult(backend.get_connection(name) if kind == "connection" else backend.get_variable(name))
        except Exception as error:
            message = f"{type(backend).__name__} failed to look up {kind} {name!r}: {error!r}."
            log.warning("%s", message)
            return _BackendResult(error=message)
    finally:
        _in_backend.reset(token)


@functools.cache
def _create_backend(setting: str, path: str, arguments: str) -> BaseSecretsBackend:
    try:
        given = dict(json.loads(arguments))
    except (TypeError, ValueError):  # The message leaves the text out, since it may hold a token.
        raise AirflowConfigException(f"{setting}_kwargs is not a JSON object. Correct it.") from None
    mask_secret(given)
    try:
        backend: BaseSecretsBackend = extensions.import_string(path)(**given)
    except Exception as error:
        raise AirflowConfigException(
            f"{setting} is {path}, which cannot be set up: {type(error).__name__}: {error}. "
            "Install its provider with `windward providers add NAME`, or correct the setting."
        ) from error
    return backend


def _stored_variable(key: str) -> str | None:
    """Return a Variable from the environment or the database."""
    text = os.environ.get(f"AIRFLOW_VAR_{key.upper()}")
    if text is not None:
        return text
    row = runtime.ask(GetVariable(key))
    if row is None:
        return None
    register_secrets(row.secrets)
    return row.text


def _missing_variable_error(key: str) -> Exception:
    kind = KeyError if parse_context.dialect().rules.missing_variable_is_key_error else exceptions.AirflowRuntimeError
    error = kind(f"Variable {key} does not exist")
    fix = f"Create it with `windward variables set`, or set AIRFLOW_VAR_{key.upper()}."
    error.add_note(suggestion(key, Variable.keys(), fix))
    vars(error)["windward_missing"] = "Variable", str(key)
    return error


def _missing_connection_error(conn_id: str) -> AirflowNotFoundException:
    variables = [name for name in os.environ if name.startswith(_CONNECTION_PREFIX)]
    known = [name.removeprefix(_CONNECTION_PREFIX).lower() for name in variables]
    known += runtime.ask(ListNames(of_connections=True))
    fix = f"Create it with `windward connections add`, or set {_CONNECTION_PREFIX}{conn_id.upper()}."
    error = AirflowNotFoundException(f"There is no connection {conn_id!r}. {suggestion(conn_id, known, fix)}")
    vars(error)["windward_missing"] = "connection", str(conn_id)
    return error


def _hook_path(connection: Connection) -> str:
    conn_type = connection.conn_type or ""
    if path := _BUILT_IN_HOOKS.get(conn_type) or extensions.hook_paths().get(conn_type):
        return path
    known = sorted({*_BUILT_IN_HOOKS, *extensions.hook_paths()})
    fix = f"Install its provider with `windward providers add NAME`, or use one of: {', '.join(known)}."
    near = suggestion(conn_type, known)
    message = f"Connection {connection.conn_id!r} is of type {conn_type!r}, for which there is no hook."
    raise AirflowException(" ".join(filter(None, [message, near, fix, *extensions.provider_errors()])))


def _try_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
