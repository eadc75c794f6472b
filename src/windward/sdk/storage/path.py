"""`ObjectStoragePath`, and copying and moving files within or between stores."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import posixpath
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from upath import UPath
from upath._stat import UPathStatResult
from upath.extensions import ProxyUPath

from windward.model.dialects import Dialect
from windward.sdk import parse_context
from windward.sdk.storage.stores import CLOUDS, LOCAL_PROTOCOLS, FileSystem, check_known, store_for

_URL = re.compile(r"(?P<protocol>[A-Za-z][A-Za-z0-9+]+)://(?:(?P<conn_id>[^/]*)@)?(?P<rest>.*)", re.DOTALL)
#: In Azure's own URLs, what stands before the @ is the container.
_AZURE_HOST = re.compile(r"[^/]*\.core\.windows\.net(/|$)")


class StatResult(dict[str, Any]):
    """All that the filesystem knows of a file, and the `st_` attributes of `os.stat`."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("st_"):
            raise AttributeError(f"A file's status has no attribute {name!r}.", name=name, obj=self)
        return getattr(UPathStatResult.from_info(self), name)


class _LateFileSystem:
    """Stands in for the filesystem inside a UPath, which hands it on to every path that is derived from it."""

    def __init__(self, protocol: str, conn_id: str | None, options: Mapping[str, Any]) -> None:
        self.real = functools.cache(lambda: store_for(protocol, conn_id, options).fs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real(), name)


class ObjectStoragePath(ProxyUPath):
    """Like `pathlib.Path`. Name a connection with `conn_id`, or as in `s3://conn_id@bucket/key`.

    Making one, or deriving one from it, reads neither the connection nor the store.
    """

    __version__ = 1
    __slots__ = ("_conn_id", "_late")
    sep = root_marker = "/"

    def __init__(
        self, *segments: Any, protocol: str | None = None, conn_id: str | None = None, **storage_options: Any
    ) -> None:
        """`storage_options` go to the filesystem, and override what the connection says."""
        first, *rest = segments or ("",)
        if isinstance(first, ObjectStoragePath):
            conn_id = conn_id or first.conn_id
        elif isinstance(first, str):
            first, conn_id = _split_connection(first, conn_id)
        if protocol:
            check_known(protocol)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "UPath .* filesystem not explicitly implemented")
            wrapped = UPath(_unwrapped(first), *map(_unwrapped, rest), protocol=protocol, **storage_options)
        self._hold(wrapped, conn_id, _LateFileSystem(wrapped.protocol, conn_id, wrapped.storage_options))

    def _hold(self, wrapped: UPath, conn_id: str | None, late: _LateFileSystem) -> None:
        self.__wrapped__, self._conn_id, self._late = wrapped, conn_id, late
        wrapped._fs_cached = late

    def _from_upath(self, upath: UPath, /) -> Self:  # type: ignore[override]
        if upath.protocol != self.protocol:
            return type(self)(upath)
        derived = object.__new__(type(self))
        derived._hold(upath, self._conn_id, self._late)
        return derived

    def joinpath(self, *segments: Any) -> Self:
        return super().joinpath(*map(_unwrapped, segments))

    def __truediv__(self, segment: Any) -> Self:
        return self.joinpath(segment) if isinstance(segment, str | os.PathLike | UPath) else NotImplemented

    def relative_to(self, other: Any, /, *more: Any, walk_up: bool = False) -> Self:
        return super().relative_to(self._beside(other), *more, walk_up=walk_up)

    def is_relative_to(self, other: Any, /, *more: Any) -> bool:
        return self.__wrapped__.is_relative_to(self._beside(other).__wrapped__, *more)

    @property
    def conn_id(self) -> str | None:
        return self._conn_id

    @property
    def fs(self) -> FileSystem:
        return self._late.real()

    @property
    def bucket(self) -> str:
        url = _URL.match(str(self.__wrapped__))
        return url["rest"].partition("/")[0] if url else ""

    container = bucket

    @property
    def key(self) -> str:
        """The path within the bucket."""
        url = _URL.match(str(self.__wrapped__))
        return (url["rest"].partition("/")[2] if url else str(self.__wrapped__)).strip("/")

    @property
    def namespace(self) -> str:
        return f"{self.protocol}://{self.bucket}" if self.bucket else self.protocol

    def samestore(self, other: object) -> bool:
        return isinstance(other, ObjectStoragePath) and self._store == other._store

    def samefile(self, other_path: Any) -> bool:
        other = self._beside(other_path)
        if self.protocol in LOCAL_PROTOCOLS and other.protocol in LOCAL_PROTOCOLS:
            return os.path.samefile(self.path, other.path)
        return self.samestore(other) and self.stat()["name"] == other.stat()["name"]

    def open(self, mode: str = "r", *args: Any, **options: Any) -> Any:
        # On a plain local path, UPath would leave out fsspec's options, such as compression.
        opener = UPath(self.absolute().path, protocol="file") if options and not self.protocol else self.__wrapped__
        return opener.open(mode, *args, **options)

    def stat(self, *, follow_symlinks: bool = True) -> StatResult:
        if not follow_symlinks:
            raise NotImplementedError("ObjectStoragePath.stat() always follows links. Use os.lstat on a local file.")
        return StatResult(self.fs.info(self.path), protocol=self.protocol or "file", conn_id=self.conn_id)

    def size(self) -> int:
        return int(self.fs.size(self.path))

    def ukey(self) -> str:
        """Changes when the file does."""
        return str(self.fs.ukey(self.path))

    def checksum(self) -> int:
        """Changes when the file does. Most stores work it out from the file's status, not its content."""
        return int(self.fs.checksum(self.path))

    def read_block(self, offset: int, length: int | None, delimiter: bytes | None = None) -> bytes:
        """With a `delimiter`, both ends move on to just after the next one."""
        return bytes(self.fs.read_block(self.path, offset, length, delimiter))

    def sign(self, expiration: int = 100, **options: Any) -> str:
        """A URL that needs no login for `expiration` seconds."""
        return str(self.fs.sign(self.path, expiration=expiration, **options))

    def unlink(self, missing_ok: bool = False) -> None:
        # UPath's own would take a name with brackets for a pattern.
        if self.is_dir():
            raise IsADirectoryError(f"{self} is a folder. Use rmdir().")
        if self.exists():
            self.fs.rm_file(self.path)
        elif not missing_ok:
            raise FileNotFoundError(str(self))

    def copy(self, dst: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        """Copy a file, a folder or a pattern's matches to any store. Into `dst`, if that is a folder."""
        _copy(self, _as_path(dst), recursive, **options)

    def move(self, path: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        _move(self, _as_path(path), recursive, **options)

    def copy_into(self, target_dir: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        self.copy(_folder(target_dir) / self.name, recursive, **options)

    def move_into(self, target_dir: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        self.move(_folder(target_dir) / self.name, recursive, **options)

    def replace(self, target: Any) -> Self:
        """Give it another name, overwriting any file of that name."""
        renamed = self._beside(target)
        if renamed != self:
            if renamed.is_dir():
                raise IsADirectoryError(f"{renamed} is a folder. Use move_into() to put {self.name} inside it.")
            if not (
                self.samestore(renamed) or (self.protocol in LOCAL_PROTOCOLS and renamed.protocol in LOCAL_PROTOCOLS)
            ):
                raise ValueError(f"{self} and {renamed} are in different stores. Use move().")
            self.move(renamed, recursive=True)
        return renamed

    rename = replace  # type: ignore[assignment]

    @classmethod
    def cwd(cls) -> Self:
        return cls(os.getcwd())

    @classmethod
    def home(cls) -> Self:
        return cls(os.path.expanduser("~"))

    def serialize(self) -> dict[str, Any]:
        return {"path": str(self), "conn_id": self.conn_id, "kwargs": dict(self.storage_options)}

    @classmethod
    def deserialize(cls, data: Mapping[str, Any], version: int) -> Self:
        if version > cls.__version__:
            raise ValueError(f"This ObjectStoragePath was stored in the newer format {version}. Upgrade Windward.")
        return cls(data["path"], conn_id=data["conn_id"], **data["kwargs"])

    def rendered_by(self, render: Callable[[str], str]) -> Self:
        """The path that this one is a template for."""
        if "{" not in (text := str(self)):
            return self
        # A connection in the text may be a template too.
        conn_id = None if self.protocol else self.conn_id
        return type(self)(render(text), conn_id=conn_id, **self.storage_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).deserialize, (self.serialize(), self.__version__)

    def __str__(self) -> str:
        text = str(self.__wrapped__)
        return text.replace("://", f"://{self.conn_id}@", 1) if self.conn_id else text

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return self.samestore(other) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self))

    @property
    def _store(self) -> tuple[object, ...]:
        return self.protocol, self.conn_id, dict(self.storage_options)

    def _beside(self, other: Any) -> Self:
        """Text that names no other store means a path in this one."""
        if isinstance(other, type(self)):
            return other
        text, conn_id = _split_connection(str(other), None)
        url = _URL.match(text)
        if url and (url["protocol"] != self.protocol or conn_id not in (None, self.conn_id)):
            return type(self)(str(other))
        return self.with_segments(text)


def _split_connection(text: str, conn_id: str | None) -> tuple[str, str | None]:
    """The URL without a connection, and the connection to use."""
    if not (url := _URL.match(text)):
        return text, conn_id
    protocol, named, rest = url.groups()
    check_known(protocol)
    if named is None or _AZURE_HOST.match(rest):
        return text, conn_id
    if ":" in named:
        raise ValueError(
            f"{protocol}://***@{rest} holds a password. Put that in a connection, and write its id before the @."
        )
    # Given both, Airflow 2 goes by the argument and Airflow 3 by the URL.
    argument_wins = conn_id and (not named or named == conn_id or parse_context.dialect() is Dialect.TWO)
    return f"{protocol}://{rest}", conn_id if argument_wins else named or None


def _unwrapped(segment: Any) -> Any:
    return segment.__wrapped__ if isinstance(segment, ProxyUPath) else segment


def _as_path(given: Any) -> ObjectStoragePath:
    return given if isinstance(given, ObjectStoragePath) else ObjectStoragePath(given)


def _folder(given: Any) -> ObjectStoragePath:
    if not (path := _as_path(given)).is_dir():
        raise NotADirectoryError(f"{path} is not a folder. Create it first, or use copy() or move().")
    return path


class _TransferPlan(NamedTuple):
    """Where each thing goes, by the names that the two filesystems use."""

    files: dict[str, str]
    folders: dict[str, str]


def _copy(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool, **options: Any) -> None:
    _carry_out(_plan(source, target, recursive), source, target, options)


def _move(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool, **options: Any) -> None:
    if source.protocol in LOCAL_PROTOCOLS and target.protocol in LOCAL_PROTOCOLS and source.exists() and not options:
        _check_apart(source, target, landing := _landing(source, target))
        source.fs.mv(source.path, landing)
        return
    plan = _plan(source, target, recursive)
    _carry_out(plan, source, target, options)
    # By exact name: fsspec's rm() would take a name such as a[1].csv for a pattern, and delete a1.csv.
    for name in plan.files:
        source.fs.rm_file(name)
    if source.protocol not in CLOUDS:
        for name in sorted(plan.folders, reverse=True):
            with contextlib.suppress(FileNotFoundError):  # Some stores drop a folder with its last file.
                source.fs.rmdir(name)


def _together(source: ObjectStoragePath, target: ObjectStoragePath) -> bool:
    return source.samestore(target) or (source.protocol in LOCAL_PROTOCOLS and target.protocol in LOCAL_PROTOCOLS)


def _name(path: ObjectStoragePath) -> str:
    return str(path.fs._strip_protocol(path.path)).rstrip("/")


def _landing(source: ObjectStoragePath, target: ObjectStoragePath) -> str:
    """As with cp, what is copied to a folder that exists goes inside it."""
    return _name(target / source.name if target.is_dir() else target)


def _check_apart(source: ObjectStoragePath, target: ObjectStoragePath, landing: str) -> None:
    # Whatever their options, or a move between two spellings of one file would delete it.
    alike = (source.protocol, source.conn_id) == (target.protocol, target.conn_id)
    if (alike or _together(source, target)) and f"{landing}/".startswith(f"{_name(source)}/"):
        raise shutil.SameFileError(f"{source} cannot be copied or moved onto itself, or into itself.")


def _plan(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool) -> _TransferPlan:
    plan = _TransferPlan({}, {})
    if source.exists():
        _add(plan, source, target, _landing(source, target), recursive)
    elif glob.has_magic(source.path) and (matches := source.fs.glob(source.path)):
        target.fs.makedirs(_name(target), exist_ok=True)
        for match in map(source.with_segments, matches):
            if recursive or not match.is_dir():
                _add(plan, match, target, _name(target / match.name), recursive)
    else:
        raise FileNotFoundError(f"There is nothing at {source} to copy or move.")
    if len(set(plan.files.values())) < len(plan.files):
        raise FileExistsError(f"{source} matches several files of one name, and {target} can hold only one of them.")
    return plan


def _add(
    plan: _TransferPlan, source: ObjectStoragePath, target: ObjectStoragePath, landing: str, recursive: bool
) -> None:
    _check_apart(source, target, landing)
    root = _name(source)
    if not source.is_dir():
        plan.files[root] = landing
        return
    if not (_together(source, target) or source.protocol in LOCAL_PROTOCOLS or target.protocol in LOCAL_PROTOCOLS):
        # Between two remote stores, Airflow puts each file under its whole key, and needs no `recursive`.
        landing = _name(target / source.key)
    elif not recursive:
        raise IsADirectoryError(f"{source} is a folder. Pass recursive=True to take all that it holds.")
    plan.folders[root] = landing
    for name, info in source.fs.find(root, withdirs=True, detail=True).items():
        if inside := name.removeprefix(root).strip("/"):
            is_folder = info["type"] == "directory" or name.endswith("/")
            (plan.folders if is_folder else plan.files)[name] = posixpath.join(landing, inside)


def _carry_out(
    plan: _TransferPlan, source: ObjectStoragePath, target: ObjectStoragePath, options: dict[str, Any]
) -> None:
    if target.protocol not in CLOUDS:
        for folder in sorted(plan.folders.values()):
            target.fs.makedirs(folder, exist_ok=True)
    if not plan.files:
        return
    # Given two lists, fsspec expands no patterns, and the cloud filesystems work on several files at once.
    lists = list(plan.files), list(plan.files.values())
    if _together(source, target):
        source.fs.copy(*lists, **options)
    elif source.protocol in LOCAL_PROTOCOLS:
        target.fs.put(*lists, **options)
    elif target.protocol in LOCAL_PROTOCOLS:
        source.fs.get(*lists, **options)
    else:
        for old, new in plan.files.items():
            with source.fs.open(old, "rb") as reader, target.fs.open(new, "wb", **options) as writer:
                shutil.copyfileobj(reader, writer, 1 << 20)
