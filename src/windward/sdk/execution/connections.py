"""Connections (a secrets backend, `AIRFLOW_CONN_<ID>`, then the database), and the base of hooks."""

import asyncio
import json
import os
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from windward.model.connections import ConnectionSpec, connection_uri, extra_of, parse_connection
from windward.model.errors import suggestion
from windward.protocol.requests import GetConnection, ListNames
from windward.sdk import backends, providers, runtime
from windward.sdk.exceptions import AirflowException, AirflowNotFoundException
from windward.sdk.importing import import_string
from windward.sdk.logs import LoggingMixin, hide, sensitive_names
from windward.secrets.masking import secrets_of_connection

_PREFIX = "AIRFLOW_CONN_"

#: By their public paths, which lead to an installed provider's hook if there is one, and else to ours.
_BUILT_IN_HOOKS = {
    "http": "airflow.providers.http.hooks.http.HttpHook",
    "https": "airflow.providers.http.hooks.http.HttpHook",
    "mysql": "airflow.providers.mysql.hooks.mysql.MySqlHook",
    "package_index": "airflow.hooks.package_index.PackageIndexHook",
    "postgres": "airflow.providers.postgres.hooks.postgres.PostgresHook",
    "smtp": "airflow.providers.smtp.hooks.smtp.SmtpHook",
    "sqlite": "airflow.providers.sqlite.hooks.sqlite.SqliteHook",
}


class Connection(LoggingMixin):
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
            parts = msgspec.structs.asdict(parse_connection(conn_id or "", uri))
            vars(self).update(parts, conn_id=conn_id, description=description)

    @classmethod
    def get(cls, conn_id: str) -> Self:
        text = os.environ.get(f"{_PREFIX}{str(conn_id).upper()}")
        spec = parse_connection(conn_id, text) if text else runtime.ask(GetConnection(str(conn_id)))
        outside = backends.look_up("connection", str(conn_id))
        spec = outside.value.spec if outside.value else spec
        if spec is None:
            raise outside.noted_on(_missing(str(conn_id)))
        hide(secrets_of_connection(spec, sensitive_names()), everywhere=bool(outside.value))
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
        return extra_of(self.spec)

    def get_extra_dejson(self, nested: bool = False) -> dict[str, Any]:
        """With `nested`, a field that holds JSON as text is decoded too."""
        return {key: _decoded(value) if nested else value for key, value in self.extra_dejson.items()}

    def get_uri(self) -> str:
        return connection_uri(self.spec)

    def get_hook(self, *, hook_params: Mapping[str, Any] | None = None) -> Any:
        """The hook for this type of connection, made with `hook_params` as its further arguments."""
        kind = import_string(_hook_path(self))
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
    """Wraps access to an outside system, with its address and login taken from a connection."""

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


def _hook_path(connection: Connection) -> str:
    conn_type = connection.conn_type or ""
    if path := _BUILT_IN_HOOKS.get(conn_type):
        return path
    installed = providers.hook_paths()
    if path := installed.get(conn_type):
        return path
    known = ", ".join(sorted({*_BUILT_IN_HOOKS, *installed}))
    fix = f"Install its provider with `windward providers add NAME`, or use one of: {known}."
    near = suggestion(conn_type, [*_BUILT_IN_HOOKS, *installed])
    message = f"Connection {connection.conn_id!r} is of type {conn_type!r}, for which there is no hook."
    raise AirflowException(" ".join(filter(None, [message, near, fix, *providers.problems()])))


def _decoded(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _missing(conn_id: str) -> AirflowNotFoundException:
    known = [name.removeprefix(_PREFIX).lower() for name in os.environ if name.startswith(_PREFIX)]
    known += runtime.ask(ListNames(of_connections=True))
    fix = f"Create it with `windward connections add`, or set {_PREFIX}{conn_id.upper()}."
    error = AirflowNotFoundException(f"There is no connection {conn_id!r}. {suggestion(conn_id, known, fix)}")
    vars(error)["windward_missing"] = "connection", str(conn_id)
    return error
