"""Convert a connection to the options of an fsspec filesystem: S3, Google Cloud Storage, Azure, HTTP or any other."""

import base64
import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from windward.model.connections import HTTP_OPTION_ALIASES, HTTP_OPTIONS
from windward.sdk.exceptions import AirflowException, AirflowNotFoundException
from windward.sdk.execution.variables_and_connections import Connection

#: The connection type for each protocol whose paths begin with a bucket.
CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), "aws"),
    **dict.fromkeys(("gs", "gcs"), "google_cloud_platform"),
    **dict.fromkeys(("abfs", "abfss", "adl", "az"), "wasb"),
}
DEFAULT_CONNECTIONS = {"aws": "aws_default", "google_cloud_platform": "google_cloud_default", "wasb": "wasb_default"}

Options = dict[str, Any]
LOCAL_PROTOCOLS = ("", "file", "local")


def has_fs(scheme: str) -> bool:
    """Return whether fsspec knows the protocol. Its package may still be missing."""
    # Importing it takes longer than starting a task.
    import fsspec  # type: ignore[import-untyped]

    return scheme in LOCAL_PROTOCOLS or scheme in fsspec.available_protocols() or scheme in fsspec.registry


def connection_options(protocol: str, conn_id: str | None, filesystem: type) -> Options:
    """Return a filesystem's options from the named connection, or else from the default one for its cloud."""
    connection = _find_connection(protocol, conn_id)
    if not connection:
        return {}
    if protocol in ("http", "https"):
        return _http_options(connection)
    kind = CLOUDS.get(protocol, connection.conn_type or "")
    if kind not in _OPTION_BUILDERS:
        return _generic_options(connection, filesystem)
    # Older connections have this prefix on every field.
    extra = {name.removeprefix(f"extra__{kind}__"): value for name, value in connection.extra_dejson.items()}
    return _without_empty(_OPTION_BUILDERS[kind](connection, _without_empty(extra)))


def _find_connection(protocol: str, conn_id: str | None) -> Connection | None:
    if conn_id:
        return Connection.get(conn_id)
    if protocol in CLOUDS:
        with contextlib.suppress(AirflowNotFoundException):
            return Connection.get(DEFAULT_CONNECTIONS[CLOUDS[protocol]])
    return None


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
    client = {"region_name": extra.get("region_name"), "verify": _parse_bool(extra.get("verify"))}
    return {
        "key": connection.login or extra.get("aws_access_key_id"),
        "secret": connection.password or extra.get("aws_secret_access_key"),
        "token": extra.get("aws_session_token"),
        "profile": extra.get("profile_name"),
        "anon": anonymous or None,
        "endpoint_url": service.get("endpoint_url") or extra.get("endpoint_url"),
        "client_kwargs": _without_empty(client),
        "config_kwargs": config,
    }


def _google_options(connection: Connection, extra: Options) -> Options:
    _reject_unsupported(connection, extra, "impersonation_chain key_secret_name credential_config_file", "Use key_path")
    # Without a token, gcsfs would fall back to anonymous access.
    ambient = "anon" if _parse_bool(extra.get("is_anonymous")) else "google_default"
    token = extra.get("key_path") or _parse_json(extra.get("keyfile_dict", {})) or ambient
    return {"project": extra.get("project"), "token": token}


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


_OPTION_BUILDERS: dict[str, Callable[[Connection, Options], Options]] = {
    "aws": _aws_options,
    "google_cloud_platform": _google_options,
    "wasb": _azure_options,
}
