"""Connections as plain data, and their URI and JSON forms."""

import json
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from msgspec import Struct

from windward.model.errors import WindwardError, not_found
from windward.model.i18n import Phrase

#: The query parameter that holds an extra which is not a flat mapping of strings.
_NESTED_EXTRA = "__extra__"
#: The keys in an HTTP connection's extra that are request options. Any other key is a header.
HTTP_OPTIONS = (
    "allow_redirects",
    "cert",
    "check_response",
    "max_redirects",
    "proxies",
    "stream",
    "timeout",
    "trust_env",
    "verify",
)
HTTP_OPTION_ALIASES = {"proxy": "proxies", "verify_ssl": "verify"}


class ConnectionSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of a connection."""

    conn_id: str
    conn_type: str | None = None
    description: str | None = None
    host: str | None = None
    login: str | None = None
    password: str | None = None
    schema: str | None = None
    port: int | None = None
    extra: str | None = None


def parse_connection(conn_id: str, text: str) -> ConnectionSpec:
    """Parse a connection from a URI or a JSON object. Errors never quote the text, as it may contain a password."""
    try:
        return _from_json(conn_id, text) if text.lstrip().startswith("{") else _from_uri(conn_id, text)
    except (ValueError, TypeError, AttributeError):
        message = Phrase(
            "Connection {conn_id!r} cannot be read. Write it as type://login:password@host:port/schema, with"
            " special characters percent-encoded, or as a JSON object with conn_type, host, login, password,"
            " schema, port and extra.",
            conn_id=conn_id,
        )
        raise WindwardError(message) from None


def _from_json(conn_id: str, text: str) -> ConnectionSpec:
    fields = json.loads(text)
    if uri := fields.get("uri"):
        return _from_uri(conn_id, uri)
    known = ConnectionSpec.__struct_fields__
    for name in fields:
        if name not in known:
            cause = Phrase("Connection {conn_id!r} has an unknown field {name!r}.", conn_id=conn_id, name=name[:50])
            raise WindwardError(*not_found(cause, name, known, Phrase("Move it into its extra.")).args)
    extra, port, conn_type = fields.get("extra"), fields.get("port"), fields.get("conn_type")
    if extra and not isinstance(extra, str):
        extra = json.dumps(extra)
    fields |= {
        "conn_id": conn_id,
        "conn_type": conn_type and _type_name(conn_type),
        "port": int(port) if port or port == 0 else None,
        "extra": extra or None,
    }
    for name in ("description", "host", "login", "password", "schema"):
        value = fields.get(name)
        if isinstance(value, bool | list | dict):
            message = Phrase(
                "The {name} of connection {conn_id!r} is not text. Put it in quotes.", name=name, conn_id=conn_id
            )
            raise WindwardError(message)
        fields[name] = None if value is None else str(value)
    return ConnectionSpec(**fields)


def _from_uri(conn_id: str, text: str) -> ConnectionSpec:
    scheme, separator, rest = text.partition("://")
    # The host may have a protocol of its own, as in http://https://example.com.
    has_protocol = "://" in rest.partition("?")[0]
    if separator:
        text = rest if has_protocol else f"//{rest}"
    parts = urlsplit(text)
    # `parts.hostname` would lowercase socket paths and file names.
    address = parts.netloc.rpartition("@")[2]
    host = address.rpartition(":")[0] if parts.port is not None else address.removesuffix(":")
    host = unquote(host.strip("[]") if "%2f" in host.lower() else host.strip("[]").lower())
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    return ConnectionSpec(
        conn_id=conn_id,
        conn_type=_type_name(scheme if separator else parts.scheme),
        host=f"{parts.scheme}://{host}" if has_protocol else host,
        login=parts.username and unquote(parts.username),
        password=parts.password and unquote(parts.password),
        schema=unquote(parts.path[1:]),
        port=parts.port,
        extra=query.get(_NESTED_EXTRA, json.dumps(query)) if query else None,
    )


def _type_name(scheme: str) -> str:
    return "postgres" if scheme == "postgresql" else scheme.replace("-", "_")


def connection_uri(connection: ConnectionSpec) -> str:
    """Return the connection as a URI in Airflow's format."""
    protocol, separator, host = (connection.host or "").rpartition("://")
    uri = f"{connection.conn_type.lower().replace('_', '-')}://" if connection.conn_type else "//"
    uri += protocol + separator
    user = quote(connection.login or "", safe="")
    if connection.password is not None:
        user += f":{quote(connection.password, safe='')}"
    if user or (connection.port and not host):
        uri += f"{user}@"
    uri += quote(host, safe="") + (f":{connection.port}" if connection.port else "")
    if connection.schema:
        uri += f"/{quote(connection.schema, safe='')}"
    if connection.extra:
        extra = parse_extra(connection)
        flat = extra and all(isinstance(value, str) for value in extra.values())
        query = urlencode(extra if flat else {_NESTED_EXTRA: connection.extra})
        uri += f"?{query}" if connection.schema else f"/?{query}"
    return uri


def parse_extra(connection: ConnectionSpec) -> dict[str, Any]:
    """Return the connection's extra as a dict, which is empty if the extra is not a JSON object."""
    try:
        extra = json.loads(connection.extra or "{}")
    except ValueError:
        return {}
    return extra if isinstance(extra, dict) else {}
