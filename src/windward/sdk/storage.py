"""`ObjectStoragePath`, a pathlib-like path in an object store or on disk, and the fsspec filesystems behind it."""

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

import fsspec  # type: ignore[import-untyped]
from upath import UPath
from upath._stat import UPathStatResult
from upath.extensions import ProxyUPath

from windward.model.dialects import Dialect
from windward.model.errors import suggestion
from windward.sdk import parse_context
from windward.sdk.hook_lineage import get_hook_lineage_collector
from windward.sdk.storage_options import CLOUDS, LOCAL_PROTOCOLS, connection_options, has_fs

#: The package to install for a module, where the two names differ.
_PACKAGES = {"smbclient": "smbprotocol", "libarchive": "libarchive-c"}

#: An fsspec.AbstractFileSystem. fsspec ships no types.
FileSystem = Any
_URL = re.compile(r"(?P<protocol>[A-Za-z][A-Za-z0-9+]+)://(?:(?P<conn_id>[^/]*)@)?(?P<rest>.*)", re.DOTALL)
#: In Azure's own URLs, the part before the @ is the container, not a connection.
_AZURE_HOST = re.compile(r"[^/]*\.core\.windows\.net(/|$)")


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


def get_fs(scheme: str, conn_id: str | None = None, storage_options: Mapping[str, Any] | None = None) -> FileSystem:
    """Create the filesystem for a protocol. `storage_options` override the connection's options."""
    filesystem = _filesystem_class(scheme)
    # A DAG that is tested against a local folder keeps its conn_id, although that connection does not exist.
    options = {} if scheme in LOCAL_PROTOCOLS else connection_options(scheme, conn_id, filesystem)
    return filesystem(**{**options, **(storage_options or {})})


def check_known(protocol: str) -> None:
    """Raise ValueError if fsspec does not know the protocol."""
    if not has_fs(protocol):
        fix = suggestion(protocol, fsspec.available_protocols(), "Install its fsspec package, or attach() one first.")
        raise ValueError(f"No filesystem is known for {protocol}://. {fix}")


class StatResult(dict[str, Any]):
    """The filesystem's details of a file, as a dict that also has the `st_` attributes of `os.stat`."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("st_"):
            raise AttributeError(f"A file's status has no attribute {name!r}.", name=name, obj=self)
        return getattr(UPathStatResult.from_info(self), name)


class _LazyFileSystem:
    """A proxy that creates the filesystem on first use. UPath shares it with every derived path."""

    def __init__(self, protocol: str, conn_id: str | None, options: Mapping[str, Any]) -> None:
        self.real = functools.cache(lambda: store_for(protocol, conn_id, options).fs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real(), name)


class ObjectStoragePath(ProxyUPath):
    """A `pathlib`-like path in an object store. Name a connection with `conn_id`, or as `s3://conn_id@bucket/key`.

    Creating or deriving a path reads neither the connection nor the store.
    """

    __version__ = 1
    __slots__ = ("_conn_id", "_lazy_fs")
    sep = root_marker = "/"

    def __init__(
        self, *segments: Any, protocol: str | None = None, conn_id: str | None = None, **storage_options: Any
    ) -> None:
        """`storage_options` go to the filesystem, and override the connection's options."""
        first, *rest = segments or ("",)
        if isinstance(first, ObjectStoragePath):
            conn_id = conn_id or first.conn_id
        elif isinstance(first, str):
            first, conn_id = _split_connection(first, conn_id)
        if protocol:
            check_known(protocol)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "UPath .* filesystem not explicitly implemented")
            wrapped = UPath(_unwrap(first), *map(_unwrap, rest), protocol=protocol, **storage_options)
        self._wrap(wrapped, conn_id, _LazyFileSystem(wrapped.protocol, conn_id, wrapped.storage_options))

    def _wrap(self, wrapped: UPath, conn_id: str | None, lazy_fs: _LazyFileSystem) -> None:
        self.__wrapped__, self._conn_id, self._lazy_fs = wrapped, conn_id, lazy_fs
        wrapped._fs_cached = lazy_fs

    def _from_upath(self, upath: UPath, /) -> Self:  # type: ignore[override]
        if upath.protocol != self.protocol:
            return type(self)(upath)
        derived = object.__new__(type(self))
        derived._wrap(upath, self._conn_id, self._lazy_fs)
        return derived

    def joinpath(self, *segments: Any) -> Self:
        return super().joinpath(*map(_unwrap, segments))

    def __truediv__(self, segment: Any) -> Self:
        return self.joinpath(segment) if isinstance(segment, str | os.PathLike | UPath) else NotImplemented

    def relative_to(self, other: Any, /, *more: Any, walk_up: bool = False) -> Self:
        return super().relative_to(self._in_same_store(other), *more, walk_up=walk_up)

    def is_relative_to(self, other: Any, /, *more: Any) -> bool:
        return self.__wrapped__.is_relative_to(self._in_same_store(other).__wrapped__, *more)

    @property
    def conn_id(self) -> str | None:
        return self._conn_id

    @property
    def fs(self) -> FileSystem:
        return self._lazy_fs.real()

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
        """Return whether another path has the same protocol, connection and options."""
        return isinstance(other, ObjectStoragePath) and self._store == other._store

    def samefile(self, other_path: Any) -> bool:
        other = self._in_same_store(other_path)
        if _both_local(self, other):
            return os.path.samefile(self.path, other.path)
        return self.samestore(other) and self.stat()["name"] == other.stat()["name"]

    def open(self, mode: str = "r", *args: Any, **options: Any) -> Any:
        # On a plain local path, UPath would leave out fsspec's options, such as compression.
        opener = UPath(self.absolute().path, protocol="file") if options and not self.protocol else self.__wrapped__
        file = opener.open(mode, *args, **options)
        collector, uri = get_hook_lineage_collector(), f"{self.protocol or 'file'}://{self.absolute().path}"
        if "r" in mode:
            collector.add_input_asset(self, uri=uri)
        if any(letter in mode for letter in "wax+"):
            collector.add_output_asset(self, uri=uri)
        return file

    def stat(self, *, follow_symlinks: bool = True) -> StatResult:
        if not follow_symlinks:
            raise NotImplementedError("ObjectStoragePath.stat() always follows links. Use os.lstat on a local file.")
        return StatResult(self.fs.info(self.path), protocol=self.protocol or "file", conn_id=self.conn_id)

    def size(self) -> int:
        return int(self.fs.size(self.path))

    def ukey(self) -> str:
        """Return a string that changes when the file does."""
        return str(self.fs.ukey(self.path))

    def checksum(self) -> int:
        """Return a number that changes when the file does. Most stores derive it from metadata, not content."""
        return int(self.fs.checksum(self.path))

    def read_block(self, offset: int, length: int | None, delimiter: bytes | None = None) -> bytes:
        """Read a range of bytes. With a `delimiter`, both ends move to just after its next occurrence."""
        return bytes(self.fs.read_block(self.path, offset, length, delimiter))

    def sign(self, expiration: int = 100, **options: Any) -> str:
        """Return a URL that works without a login for `expiration` seconds."""
        return str(self.fs.sign(self.path, expiration=expiration, **options))

    def unlink(self, missing_ok: bool = False) -> None:
        # UPath.unlink() would treat a name with brackets as a glob pattern.
        if self.is_dir():
            raise IsADirectoryError(f"{self} is a folder. Use rmdir().")
        if self.exists():
            self.fs.rm_file(self.path)
        elif not missing_ok:
            raise FileNotFoundError(str(self))

    def copy(self, dst: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        """Copy a file, a folder or the matches of a glob to any store. If `dst` is a folder, copy into it."""
        target = _as_path(dst)
        _transfer(_plan_transfer(self, target, recursive), self, target, options)

    def move(self, path: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        """Copy like `copy`, and delete the source. Between local paths this is a rename."""
        target = _as_path(path)
        if _both_local(self, target) and self.exists() and not options:
            destination = _destination(self, target)
            _check_not_into_itself(self, target, destination)
            self.fs.mv(self.path, destination)
            return
        plan = _plan_transfer(self, target, recursive)
        _transfer(plan, self, target, options)
        # By exact name: fsspec's rm() would treat a name such as a[1].csv as a pattern, and delete a1.csv.
        for name in plan.files:
            self.fs.rm_file(name)
        if self.protocol not in CLOUDS:
            for name in sorted(plan.folders, reverse=True):
                with contextlib.suppress(FileNotFoundError):  # Some stores drop a folder with its last file.
                    self.fs.rmdir(name)

    def copy_into(self, target_dir: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        self.copy(_existing_folder(target_dir) / self.name, recursive, **options)

    def move_into(self, target_dir: Any, recursive: bool = False, **options: Any) -> None:  # type: ignore[override]
        self.move(_existing_folder(target_dir) / self.name, recursive, **options)

    def replace(self, target: Any) -> Self:
        """Rename it within its store, overwriting any file of that name."""
        renamed = self._in_same_store(target)
        if renamed != self:
            if renamed.is_dir():
                raise IsADirectoryError(f"{renamed} is a folder. Use move_into() to put {self.name} inside it.")
            if not _same_filesystem(self, renamed):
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
        """Return the path that results from rendering this one as a template."""
        text = str(self)
        if "{" not in text:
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

    def _in_same_store(self, other: Any) -> Self:
        """Convert a value to a path. It is in this path's store, unless it names another."""
        if isinstance(other, type(self)):
            return other
        text, conn_id = _split_connection(str(other), None)
        url = _URL.match(text)
        if url and (url["protocol"] != self.protocol or conn_id not in (None, self.conn_id)):
            return type(self)(str(other))
        return self.with_segments(text)


class _TransferPlan(NamedTuple):
    """The destination of each file and folder to copy, by the paths that the two filesystems use."""

    files: dict[str, str]
    folders: dict[str, str]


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


def _split_connection(text: str, conn_id: str | None) -> tuple[str, str | None]:
    """Return a URL without its `conn_id@` part, and the connection to use."""
    if (url := _URL.match(text)) is None:
        return text, conn_id
    protocol, named, rest = url.groups()
    check_known(protocol)
    if named is None or _AZURE_HOST.match(rest):
        return text, conn_id
    if ":" in named:
        raise ValueError(
            f"{protocol}://***@{rest} holds a password. Put that in a connection, and write its id before the @."
        )
    # If both name a connection, Airflow 2 uses the argument and Airflow 3 uses the URL.
    if conn_id and (not named or named == conn_id or parse_context.dialect() is Dialect.TWO):
        return f"{protocol}://{rest}", conn_id
    return f"{protocol}://{rest}", named or None


def _unwrap(segment: Any) -> Any:
    return segment.__wrapped__ if isinstance(segment, ProxyUPath) else segment


def _as_path(given: Any) -> ObjectStoragePath:
    return given if isinstance(given, ObjectStoragePath) else ObjectStoragePath(given)


def _existing_folder(given: Any) -> ObjectStoragePath:
    path = _as_path(given)
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder. Create it first, or use copy() or move().")
    return path


def _both_local(first: ObjectStoragePath, second: ObjectStoragePath) -> bool:
    return first.protocol in LOCAL_PROTOCOLS and second.protocol in LOCAL_PROTOCOLS


def _same_filesystem(first: ObjectStoragePath, second: ObjectStoragePath) -> bool:
    return first.samestore(second) or _both_local(first, second)


def _fs_path(path: ObjectStoragePath) -> str:
    return str(path.fs._strip_protocol(path.path)).rstrip("/")


def _destination(source: ObjectStoragePath, target: ObjectStoragePath) -> str:
    """Return the path that `source` gets. As with cp, it goes inside a target folder that exists."""
    return _fs_path(target / source.name if target.is_dir() else target)


def _check_not_into_itself(source: ObjectStoragePath, target: ObjectStoragePath, destination: str) -> None:
    # Ignore the storage options: otherwise a move between two spellings of one file would delete it.
    alike = (source.protocol, source.conn_id) == (target.protocol, target.conn_id)
    if (alike or _same_filesystem(source, target)) and f"{destination}/".startswith(f"{_fs_path(source)}/"):
        raise shutil.SameFileError(f"{source} cannot be copied or moved onto itself, or into itself.")


def _plan_transfer(source: ObjectStoragePath, target: ObjectStoragePath, recursive: bool) -> _TransferPlan:
    plan = _TransferPlan({}, {})
    if source.exists():
        _add_to_plan(plan, source, target, _destination(source, target), recursive)
    elif matches := glob.has_magic(source.path) and source.fs.glob(source.path):
        target.fs.makedirs(_fs_path(target), exist_ok=True)
        for match in map(source.with_segments, matches):
            if recursive or not match.is_dir():
                _add_to_plan(plan, match, target, _fs_path(target / match.name), recursive)
    else:
        raise FileNotFoundError(f"There is nothing at {source} to copy or move.")
    if len(set(plan.files.values())) < len(plan.files):
        raise FileExistsError(f"{source} matches several files of one name, and {target} can hold only one of them.")
    return plan


def _add_to_plan(
    plan: _TransferPlan, source: ObjectStoragePath, target: ObjectStoragePath, destination: str, recursive: bool
) -> None:
    _check_not_into_itself(source, target, destination)
    root = _fs_path(source)
    if not source.is_dir():
        plan.files[root] = destination
        return
    both_remote = source.protocol not in LOCAL_PROTOCOLS and target.protocol not in LOCAL_PROTOCOLS
    if both_remote and not source.samestore(target):
        # Between two remote stores, Airflow puts each file under its whole key, and needs no `recursive`.
        destination = _fs_path(target / source.key)
    elif not recursive:
        raise IsADirectoryError(f"{source} is a folder. Pass recursive=True to take all that it holds.")
    plan.folders[root] = destination
    for name, info in source.fs.find(root, withdirs=True, detail=True).items():
        if inside := name.removeprefix(root).strip("/"):
            is_folder = info["type"] == "directory" or name.endswith("/")
            entries = plan.folders if is_folder else plan.files
            entries[name] = posixpath.join(destination, inside)


def _transfer(
    plan: _TransferPlan, source: ObjectStoragePath, target: ObjectStoragePath, options: dict[str, Any]
) -> None:
    if target.protocol not in CLOUDS:
        for folder in sorted(plan.folders.values()):
            target.fs.makedirs(folder, exist_ok=True)
    if not plan.files:
        return
    # Given two lists, fsspec expands no patterns, and the cloud filesystems work on several files at once.
    lists = list(plan.files), list(plan.files.values())
    if _same_filesystem(source, target):
        source.fs.copy(*lists, **options)
    elif source.protocol in LOCAL_PROTOCOLS:
        target.fs.put(*lists, **options)
    elif target.protocol in LOCAL_PROTOCOLS:
        source.fs.get(*lists, **options)
    else:
        for old, new in plan.files.items():
            with source.fs.open(old, "rb") as reader, target.fs.open(new, "wb", **options) as writer:
                shutil.copyfileobj(reader, writer, 1 << 20)
