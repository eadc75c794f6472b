"""Create the fsspec filesystem for a protocol, with the credentials of a connection."""

from __future__ import annotations

import base64
import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec  # type: ignore[import-untyped]

from windward.model.connections import HTTP_OPTION_ALIASES, HTTP_OPTIONS
from windward.model.errors import suggestion
from windward.sdk.exceptions import AirflowException, AirflowNotFoundException
from windward.sdk.execution.variables_and_connections import Connection

LOCAL_PROTOCOLS = ("", "file", "local")
#: The connection type for each protocol whose paths begin with a bucket.
CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), "aws"),
    **dict.fromkeys(("gs", "gcs"), "google_cloud_platform"),
    **dict.fromkeys(("abfs", "abfss", "adl", "az"), "wasb"),
}
DEFAULT_CONNECTIONS = {"aws": "aws_default", "google_cloud_platform": "google_cloud_default", "wasb": "wasb_default"}
#: The package to install for a module, where the two names differ.
_PACKAGES = {"smbclient": "smbprotocol", "libarchive": "libarchive-c"}

#: An fsspec.AbstractFileSystem. fsspec ships no types.
FileSystem = Any
Options = dict[str, Any]


class ObjectStore:
    """A protocol and a connection. The connection is read, and the filesystem created, on first use."""

    __version__ = 1

    def __init__(
        self,
        protocol: str,
        conn_id: str | None,
        fs: FileSystem | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.protocol = protocol
        self.conn_id = conn_id
        self.storage_options = storage_options
        self._explicit_fs = fs

    @functools.cached_property
    def fs(self) -> FileSystem:
        return self._explicit_fs or get_fs(self.protocol, self.conn_id, self.storage_options)

    @property
    def fsid(self) -> str:
        try:
            return str(self.fs.fsid)
        except NotImplementedError:
            return f"{self.protocol}-{self.conn_id or 'env'}"

    def serialize(self) -> dict[str, Any]:
        return {"protocol": self.protocol, "conn_id": self.conn_id, "storage_options": self.storage_options}

    @classmethod
    def deserialize(cls, data: Mapping[str, Any], version: int) -> ObjectStore:
        return store_for(data["protocol"], data["conn_id"], data["storage_options"] or {})

    def __str__(self) -> str:
        return _alias(self.protocol, self.conn_id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectStore) and self.serialize() == other.serialize()

    def __hash__(self) -> int:
        return hash((self.protocol, self.conn_id))


_attached: dict[str, ObjectStore] = {}


def attach(
    protocol: str | None = None,
    conn_id: str | None = None,
    alias: str | None = None,
    encryption_type: str | None = "",
    fs: FileSystem | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ObjectStore:
    """Make paths with this protocol and connection use `fs` or these options. With only an alias, look up a store."""
    if encryption_type:
        raise ValueError("attach() cannot apply encryption_type. Put the filesystem's own option in storage_options.")
    name = alias or _alias(protocol or "", conn_id)
    if name in _attached and fs is None and not storage_options:
        return _attached[name]
    if not protocol:
        raise ValueError(f"No store is attached as {alias!r}. Give attach() a protocol, such as 's3'.")
    if fs is not None and not has_fs(protocol):
        fsspec.register_implementation(protocol, type(fs))
    _attached[name] = ObjectStore(protocol, conn_id, fs, storage_options)
    return _attached[name]


def store_for(protocol: str, conn_id: str | None, storage_options: Mapping[str, Any]) -> ObjectStore:
    """Return the attached store for a protocol and a connection, or else a new one."""
    attached = _attached.get(_alias(protocol or "file", conn_id))
    if attached and (attached._explicit_fs or not storage_options):
        return attached
    options = {**((attached and attached.storage_options) or {}), **storage_options}
    return ObjectStore(protocol, conn_id, None, options or None)


def has_fs(scheme: str) -> bool:
    """Return whether fsspec knows the protocol. Its package may still be missing."""
    return scheme in LOCAL_PROTOCOLS or scheme in fsspec.available_protocols() or scheme in fsspec.registry


def get_fs(scheme: str, conn_id: str | None = None, storage_options: Mapping[str, Any] | None = None) -> FileSystem:
    """Create the filesystem for a protocol. `storage_options` override the connection's options."""
    filesystem = _filesystem_class(scheme)
    connection = _find_connection(scheme, conn_id)
    options = options_from(connection, scheme, filesystem) if connection else {}
    return filesystem(**{**options, **(storage_options or {})})


def check_known(protocol: str) -> None:
    """Raise ValueError if fsspec does not know the protocol."""
    if not has_fs(protocol):
        fix = suggestion(protocol, fsspec.available_protocols(), "Install its fsspec package, or attach() one first.")
        raise ValueError(f"No filesystem is known for {protocol}://. {fix}")


def _alias(protocol: str, conn_id: str | None) -> str:
    return f"{protocol}-{conn_id}" if conn_id else protocol


def _filesystem_class(protocol: str) -> type:
    check_known(protocol)
    try:
        kind: type = fsspec.get_filesystem_class(protocol or "file")
    except ImportError as error:
        cause = error.__cause__
        if not isinstance(cause, ModuleNotFoundError) or not cause.name:
            raise
        module = cause.name.partition(".")[0]
        package = _PACKAGES.get(module, module)
        raise ImportError(f"{protocol}:// paths need the {package} package. Run `pip install {package}`.") from None
    return kind


def _find_connection(protocol: str, conn_id: str | None) -> Connection | None:
    # A DAG that is tested against a local folder keeps its conn_id, although that connection does not exist.
    if conn_id and protocol not in LOCAL_PROTOCOLS:
        return Connection.get(conn_id)
    if protocol in CLOUDS:
        with contextlib.suppress(AirflowNotFoundException):
            return Connection.get(DEFAULT_CONNECTIONS[CLOUDS[protocol]])
    return None


def options_from(connection: Connection, protocol: str, filesystem: type) -> Options:
    """Convert a connection to the options of an fsspec filesystem."""
    if protocol in ("http", "https"):
        return _http_options(connection)
    kind = CLOUDS.get(protocol, connection.conn_type or "")
    if kind not in _OPTION_BUILDERS:
        return _generic_options(connection, filesystem)
    # Older connections have this prefix on every field.
    extra = {name.removeprefix(f"extra__{kind}__"): value for name, value in connection.extra_dejson.items()}
    return _without_empty(_OPTION_BUILDERS[kind](connection, _without_empty(extra)))


def _generic_options(connection: Connection, filesystem: type) -> Options:
    takes = inspect.signature(filesystem.__init__).parameters  # type: ignore[misc]
    login = next((name for name in ("login", "user") if name in takes), "username")
    fields = {"host": connection.host, "port": connection.port, login: connection.login}
    return _without_empty({**fields, "password": connection.password}) | connection.extra_dejson


def _http_options(connection: Connection) -> Options:
    extra = connection.extra_dejson
    headers = {name: str(extra[name]) for name in extra.keys() - {*HTTP_OPTIONS, *HTTP_OPTION_ALIASES}}
    if connection.login:
        login = base64.b64encode(f"{connection.login}:{connection.password or ''}".encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    return {"headers": headers}


def _aws_options(connection: Connection, extra: Options) -> Options:
    _reject_unsupported(
        connection, extra, "role_arn assume_role_method session_kwargs", "Name an AWS profile in profile_name"
    )
    service = _parse_json(extra.get("service_config", {})).get("s3", {})
    config = dict(_parse_json(extra.get("config_kwargs", {})))
    anonymous = str(config.get("signature_version")).lower() == "unsigned"
    if anonymous:
        del config["signature_version"]
    return {
        "key": connection.login or extra.get("aws_access_key_id"),
        "secret": connection.password or extra.get("aws_secret_access_key"),
        "token": extra.get("aws_session_token"),
        "profile": extra.get("profile_name"),
        "anon": anonymous or None,
        "endpoint_url": service.get("endpoint_url") or extra.get("endpoint_url"),
        "client_kwargs": _without_empty(
            {"region_name": extra.get("region_name"), "verify": _parse_bool(extra.get("verify"))}
        ),
        "config_kwargs": config,
    }


def _google_options(connection: Connection, extra: Options) -> Options:
    _reject_unsupported(connection, extra, "impersonation_chain key_secret_name credential_config_file", "Use key_path")
    # Without a token, gcsfs would fall back to anonymous access.
    ambient = "anon" if _parse_bool(extra.get("is_anonymous")) else "google_default"
    return {
        "project": extra.get("project"),
        "token": extra.get("key_path") or _parse_json(extra.get("keyfile_dict", {})) or ambient,
    }


def _azure_options(connection: Connection, extra: Options) -> Options:
    _reject_unsupported(
        connection, extra, "managed_identity_client_id workload_identity_tenant_id", "Set AZURE_CLIENT_ID"
    )
    if "connection_string" in extra:
        return {"connection_string": extra["connection_string"]}
    host = connection.host or ""
    host = urlsplit(host).netloc if "://" in host else host
    options = {
        "account_name": extra.get("account_name") or host.partition(".")[0],
        "account_host": extra.get("account_host") or (host if "." in host and ".core.windows.net" not in host else ""),
        "anon": bool(_parse_bool(extra.get("anon"))),
    }
    if "tenant_id" in extra:
        secret = extra.get("client_secret") or connection.password
        client = extra.get("client_id") or connection.login
        return options | {"tenant_id": extra["tenant_id"], "client_id": client, "client_secret": secret}
    return options | {
        "account_name": extra.get("account_name") or connection.login or options["account_name"],
        "account_key": extra.get("shared_access_key") or extra.get("account_key") or connection.password,
        "sas_token": extra.get("sas_token"),
    }


_OPTION_BUILDERS: dict[str, Callable[[Connection, Options], Options]] = {
    "aws": _aws_options,
    "google_cloud_platform": _google_options,
    "wasb": _azure_options,
}


def _reject_unsupported(connection: Connection, extra: Options, names: str, fix: str) -> None:
    """Raise if the connection has one of these fields. Ignoring it would log in with another identity."""
    for name in names.split():
        if name in extra:
            raise AirflowException(
                f"Connection {connection.conn_id!r} has {name}, which ObjectStoragePath cannot log in with. "
                f"{fix} instead, or build the filesystem yourself and pass it to attach()."
            )


def _without_empty(options: Mapping[str, Any]) -> Options:
    return {name: value for name, value in options.items() if value not in (None, "", {})}


# A connection that is written as a URI has only text in its extra.
def _parse_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _parse_bool(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
