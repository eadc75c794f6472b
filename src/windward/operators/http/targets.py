"""What an HTTP connection says: where to send, with which headers, and how."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from windward.model.connections import HTTP_OPTIONS, OTHER_HTTP_NAMES
from windward.model.errors import suggestion
from windward.operators.http.errors import HttpSrvLookupException
from windward.sdk.connections import Connection
from windward.sdk.exceptions import AirflowException, InvalidArgumentError


def base_url_of(connection: Connection, default_host: str = "") -> str:
    host, schema = connection.host or default_host, connection.schema or ""
    scheme, separator, rest = host.rpartition("://")
    address, slash, path = rest.partition("/")
    if not separator:
        # Written as a URI, https://example.com/v1 has its scheme in the type, and its path in the schema.
        is_scheme = schema.lower().partition("+")[0] in ("http", "https")
        scheme = schema if is_scheme else "https" if connection.conn_type == "https" else "http"
        if schema and not is_scheme:
            slash, path = "/", f"{path}/{schema}".strip("/")
    if address.count(":") > 1 and "[" not in address and "@" not in address:
        address = f"[{address}]"
    port = f":{connection.port}" if connection.port and not address.endswith(f":{connection.port}") else ""
    return f"{scheme}://{address}{port}{slash}{path}" if address else ""


def url_of(base_url: str, endpoint: str | None, conn_id: str | None) -> str:
    """An endpoint cannot lead away from a connection's host, which would take its login along."""
    endpoint = endpoint or ""
    if base_url:
        return base_url + "/" * bool(endpoint and base_url[-1] != "/" and endpoint[0] != "/") + endpoint
    if not endpoint:
        raise AirflowException(f"Connection {conn_id!r} has no host. Give it one, or make the endpoint a whole URL.")
    return endpoint if "://" in endpoint else f"http://{endpoint}"


def headers_and_options(connection: Connection) -> tuple[dict[str, str], dict[str, Any]]:
    headers, options = {}, {}
    for name, value in connection.extra_dejson.items():
        if name.startswith("srv_"):
            raise HttpSrvLookupException(
                f"Connection {connection.conn_id!r} has {name}, but SRV look-ups are not built in. "
                "Install apache-airflow-providers-http, or name the host itself."
            )
        if is_option(name):
            options[name] = _typed(value)
        elif value is not None:
            headers[name] = value if isinstance(value, str) else json.dumps(value)
    return headers, checked_options(options)


def is_option(name: str) -> bool:
    return name in HTTP_OPTIONS or name in OTHER_HTTP_NAMES


def checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    options = {OTHER_HTTP_NAMES.get(name, name): value for name, value in (given or {}).items()}
    for name in options.keys() - HTTP_OPTIONS:
        fix = suggestion(name, HTTP_OPTIONS, f"Use one of: {', '.join(HTTP_OPTIONS)}.")
        raise InvalidArgumentError(f"extra_options has the unknown option {name!r}. {fix}")
    if isinstance(options.get("proxies"), str):
        options["proxies"] = dict.fromkeys(["http", "https"], options["proxies"])
    # JSON has no tuples, and requests takes no lists.
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}


def _typed(value: Any) -> Any:
    """In a URI, every extra is text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return value
