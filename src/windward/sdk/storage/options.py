"""Turns a connection into the options of an fsspec filesystem."""

import base64
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from windward.model.connections import HTTP_OPTIONS, OTHER_HTTP_NAMES
from windward.sdk.connections import Connection
from windward.sdk.exceptions import AirflowException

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
    headers = {name: str(extra[name]) for name in extra.keys() - {*HTTP_OPTIONS, *OTHER_HTTP_NAMES}}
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
