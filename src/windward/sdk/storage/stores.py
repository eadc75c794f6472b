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

#: The connection type that goes with each protocol whose paths begin with a bucket.
CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), "aws"),
    **dict.fromkeys(("gs", "gcs"), "google_cloud_platform"),
    **dict.fromkeys(("abfs", "abfss", "adl", "az"), "wasb"),
}
DEFAULT_CONNECTIONS = {"aws": "aws_default", "google_cloud_platform": "google_cloud_default", "wasb": "wasb_default"}

Options = dict[str, Any]


def options_from(connection: Connection, protocol: str, filesystem: type) -> Options:
    if protocol in ("http", "https"):
        return _http(connection)
    kind = CLOUDS.get(protocol, connection.conn_type or "")
    if kind not in _MAPPINGS:
        return _generic(connection, filesystem)
    # Older connections have this prefix on every field.
    extra = {name.removeprefix(f"extra__{kind}__"): value for name, value in connection.extra_dejson.items()}
    return _present(_MAPPINGS[kind](connection, _present(extra)))


def _generic(connection: Connection, filesystem: type) -> Options:
    takes = inspect.signature(filesystem.__init__).parameters  # type: ignore[misc]
    login = next((name for name in ("login", "user") if name in takes), "username")
    fields = {"host": connection.host, "port": connection.port, login: connection.login}
    return _present({**fields, "password": connection.password}) | connection.extra_dejson


def _http(connection: Connection) -> Options:
    extra = connection.extra_dejson
    headers = {name: str(extra[name]) for name in extra.keys() - {*HTTP_OPTIONS, *HTTP_OPTION_ALIASES}}
    if connection.login:
        login = base64.b64encode(f"{connection.login}:{connection.password or ''}".encode()).decode()
        headers["Authorization"] = f"Basic {login}"
    return {"headers": headers}


def _aws(connection: Connection, extra: Options) -> Options:
    _refuse(connection, extra, "role_arn assume_role_method session_kwargs", "Name an AWS profile in profile_name")
    service = _decoded(extra.get("service_config", {})).get("s3", {})
    config = dict(_decoded(extra.get("config_kwargs", {})))
    if anonymous := str(config.get("signature_version")).lower() == "unsigned":
        del config["signature_version"]
    return {
        "key": connection.login or extra.get("aws_access_key_id"),
        "secret": connection.password or extra.get("aws_secret_access_key"),
        "token": extra.get("aws_session_token"),
        "profile": extra.get("profile_name"),
        "anon": anonymous or None,
        "endpoint_url": service.get("endpoint_url") or extra.get("endpoint_url"),
        "client_kwargs": _present({"region_name": extra.get("region_name"), "verify": _flag(extra.get("verify"))}),
        "config_kwargs": config,
    }


def _google(connection: Connection, extra: Options) -> Options:
    _refuse(connection, extra, "impersonation_chain key_secret_name credential_config_file", "Use key_path")
    # Left to itself, gcsfs would fall back to no login at all.
    ambient = "anon" if _flag(extra.get("is_anonymous")) else "google_default"
    return {
        "project": extra.get("project"),
        "token": extra.get("key_path") or _decoded(extra.get("keyfile_dict", {})) or ambient,
    }


def _azure(connection: Connection, extra: Options) -> Options:
    _refuse(connection, extra, "managed_identity_client_id workload_identity_tenant_id", "Set AZURE_CLIENT_ID")
    if "connection_string" in extra:
        return {"connection_string": extra["connection_string"]}
    host = connection.host or ""
    host = urlsplit(host).netloc if "://" in host else host
    options = {
        "account_name": extra.get("account_name") or host.partition(".")[0],
        "account_host": extra.get("account_host") or (host if "." in host and ".core.windows.net" not in host else ""),
        "anon": bool(_flag(extra.get("anon"))),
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


_MAPPINGS: dict[str, Callable[[Connection, Options], Options]] = {
    "aws": _aws,
    "google_cloud_platform": _google,
    "wasb": _azure,
}


def _refuse(connection: Connection, extra: Options, names: str, fix: str) -> None:
    """Ignoring one of these would reach the store as somebody else."""
    for name in filter(extra.__contains__, names.split()):
        raise AirflowException(
            f"Connection {connection.conn_id!r} has {name}, which ObjectStoragePath cannot log in with. "
            f"{fix} instead, or build the filesystem yourself and pass it to attach()."
        )


def _present(options: Mapping[str, Any]) -> Options:
    return {name: value for name, value in options.items() if value not in (None, "", {})}


# A connection that is written as a URI has only text in its extra.
def _decoded(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _flag(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


#: An fsspec.AbstractFileSystem. fsspec ships no types.
FileSystem = Any

LOCAL_PROTOCOLS = ("", "file", "local")
#: Where the name to install is not the name to import.
_PACKAGES = {"smbclient": "smbprotocol", "libarchive": "libarchive-c"}


class ObjectStore:
    """A filesystem that is made, and whose connection is read, only when it is first used."""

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
        self._given = fs

    @functools.cached_property
    def fs(self) -> FileSystem:
        return self._given or get_fs(self.protocol, self.conn_id, self.storage_options)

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
    """Make paths with this protocol and connection use `fs`, or these options. With only an alias, look a store up."""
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
    attached = _attached.get(_alias(protocol or "file", conn_id))
    if attached and (attached._given or not storage_options):
        return attached
    options = {**((attached and attached.storage_options) or {}), **storage_options}
    return ObjectStore(protocol, conn_id, None, options or None)


def has_fs(scheme: str) -> bool:
    """Whether fsspec knows the protocol. Its package may still be missing."""
    return scheme in LOCAL_PROTOCOLS or scheme in fsspec.available_protocols() or scheme in fsspec.registry


def get_fs(scheme: str, conn_id: str | None = None, storage_options: Mapping[str, Any] | None = None) -> FileSystem:
    """`storage_options` override what the connection says."""
    kind = _filesystem_class(scheme)
    connection = _connection(scheme, conn_id)
    return kind(**{**(options_from(connection, scheme, kind) if connection else {}), **(storage_options or {})})


def check_known(protocol: str) -> None:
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
        if not isinstance(cause := error.__cause__, ModuleNotFoundError) or not cause.name:
            raise
        module = cause.name.partition(".")[0]
        package = _PACKAGES.get(module, module)
        raise ImportError(f"{protocol}:// paths need the {package} package. Run `pip install {package}`.") from None
    return kind


def _connection(protocol: str, conn_id: str | None) -> Connection | None:
    # A DAG that is pointed at a local folder for a trial keeps its conn_id, but has no such connection.
    if conn_id and protocol not in LOCAL_PROTOCOLS:
        return Connection.get(conn_id)
    if protocol in CLOUDS:
        with contextlib.suppress(AirflowNotFoundException):
            return Connection.get(DEFAULT_CONNECTIONS[CLOUDS[protocol]])
    return None
