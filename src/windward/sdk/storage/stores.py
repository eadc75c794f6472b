"""Finds the filesystem for a protocol and a connection."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import fsspec  # type: ignore[import-untyped]

from windward.model.errors import suggestion
from windward.sdk.connections import Connection
from windward.sdk.exceptions import AirflowNotFoundException
from windward.sdk.storage.options import CLOUDS, DEFAULT_CONNECTIONS, options_from

#: An fsspec.AbstractFileSystem. fsspec ships no types.
FileSystem = Any

LOCAL = ("", "file", "local")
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
    return scheme in LOCAL or scheme in fsspec.available_protocols() or scheme in fsspec.registry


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
    if conn_id and protocol not in LOCAL:
        return Connection.get(conn_id)
    if protocol in CLOUDS:
        with contextlib.suppress(AirflowNotFoundException):
            return Connection.get(DEFAULT_CONNECTIONS[CLOUDS[protocol]])
    return None
