"""Checks the arguments of `watched()` and `from_instance()`, and finds what an asset's URI names."""

from datetime import timedelta
from urllib.parse import unquote, urlsplit

from windward.model.assets import Files, Peer, Rows
from windward.sdk import dates

Every = timedelta | float | None

LOCAL_SECONDS, PEER_SECONDS, REMOTE_SECONDS = 1, 5, 10
SHORTEST = timedelta(seconds=0.1)


def files(uri: str, conn_id: str | None, every: Every) -> Files:
    if not (place := place_of(uri)):
        raise ValueError(
            f"{uri!r} cannot be watched: it is neither an absolute path nor a URL that fsspec knows. "
            "For a table, write watched(sql=..., conn_id=...)."
        )
    return Files(_period(every, LOCAL_SECONDS if place.startswith("/") else REMOTE_SECONDS), conn_id)


def rows(sql: str, conn_id: str | None, every: Every) -> Rows:
    if not (conn_id and sql.strip()):
        raise ValueError("A watched query needs both, as in watched(sql='SELECT max(id) FROM orders', conn_id='shop').")
    return Rows(_period(every, REMOTE_SECONDS), conn_id, sql)


def peer(conn_id: str, every: Every) -> Peer:
    if not isinstance(conn_id, str) or not conn_id or "://" in conn_id:
        raise ValueError("from_instance() takes the id of an HTTP connection, which has the address and the login.")
    return Peer(_period(every, PEER_SECONDS), conn_id)


def place_of(uri: str) -> str | None:
    """An absolute path or an fsspec URL. Many URIs are only names, and have neither."""
    parts = urlsplit(uri)
    if parts.scheme == "file" or not parts.scheme:
        path = uri.removeprefix("file:").removeprefix("//localhost").removeprefix("//")
        return unquote(path) if path.startswith("/") else None
    from windward.sdk.storage.stores import has_fs  # Importing fsspec takes longer than starting a task.

    if not has_fs(parts.scheme) or "://" not in uri:
        return None
    return uri if parts.scheme in ("http", "https") else unquote(uri)


def _period(given: Every, default: float) -> timedelta:
    period = dates.duration(default if given is None else given, "every")
    if period < SHORTEST:
        raise ValueError(f"every={given!r} is too short. Give at least 0.1 seconds.")
    return period
