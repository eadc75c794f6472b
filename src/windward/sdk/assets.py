"""Assets (Airflow 2's datasets), their conditions and their watchers."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from msgspec.structs import replace

from windward.model.assets import (
    AllOf,
    AnyOf,
    AssetExpression,
    AssetSource,
    AssetSpec,
    AssetUpdated,
    EventFilter,
    FileSource,
    QuerySource,
    RemoteInstance,
    alias_key,
    name_key,
    uri_key,
)
from windward.model.ids import digest
from windward.protocol import values
from windward.sdk import dates, parse_context
from windward.sdk.triggers import BaseEventTrigger


@dataclass
class AssetWatcher:
    """While an unpaused DAG waits for its asset, each event of its trigger is an event of that asset."""

    name: str
    trigger: BaseEventTrigger

    def __post_init__(self) -> None:
        if not isinstance(self.trigger, BaseEventTrigger):
            raise ValueError(
                f"The trigger of watcher {self.name!r} is a {type(self.trigger).__name__}. It must be a "
                "BaseEventTrigger, such as FileDeleteTrigger, since any other may fire for ever on one condition."
            )

    @property
    def version(self) -> str:
        """Changes with the trigger's arguments, which may be secret and so stay in the file."""
        try:
            return digest(values.encode(self.trigger.serialize()))
        except (values.UnencodableError, NotImplementedError) as error:
            raise ValueError(f"the trigger of watcher {self.name!r} cannot be described: {error}") from None


Every = timedelta | float | None

LOCAL_SECONDS, PEER_SECONDS, REMOTE_SECONDS = 1, 5, 10
SHORTEST = timedelta(seconds=0.1)


def _file_source(uri: str, conn_id: str | None, every: Every) -> FileSource:
    if not (place := storage_path_of(uri)):
        raise ValueError(
            f"{uri!r} cannot be watched: it is neither an absolute path nor a URL that fsspec knows. "
            "For a table, write watched(sql=..., conn_id=...)."
        )
    return FileSource(_period(every, LOCAL_SECONDS if place.startswith("/") else REMOTE_SECONDS), conn_id)


def _query_source(sql: str, conn_id: str | None, every: Every) -> QuerySource:
    if not (conn_id and sql.strip()):
        raise ValueError("A watched query needs both, as in watched(sql='SELECT max(id) FROM orders', conn_id='shop').")
    return QuerySource(_period(every, REMOTE_SECONDS), conn_id, sql)


def _remote_source(conn_id: str, every: Every) -> RemoteInstance:
    if not isinstance(conn_id, str) or not conn_id or "://" in conn_id:
        raise ValueError("from_instance() takes the id of an HTTP connection, which has the address and the login.")
    return RemoteInstance(_period(every, PEER_SECONDS), conn_id)


def storage_path_of(uri: str) -> str | None:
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
    period = dates.to_timedelta(default if given is None else given, "every")
    if period < SHORTEST:
        raise ValueError(f"every={given!r} is too short. Give at least 0.1 seconds.")
    return period


MAX_URI_LENGTH = 3000

_CONDITIONS = ("changed", "checked", "after_run", "watched", "from_instance")
_SAME_SCHEME = {"postgresql": "postgres", "mariadb": "mysql"}
_DEFAULT_PORTS = {"postgres": 5432, "mysql": 3306}


class BaseAsset:
    """Anything that a DAG can be scheduled on."""

    def condition(self) -> AssetExpression:
        raise NotImplementedError

    def iter_assets(self) -> Iterator[Asset]:
        return iter(())

    if not TYPE_CHECKING:  # Or every misspelt attribute would pass.

        def __getattr__(self, name: str) -> NoReturn:
            fix = f" Call it on each asset itself, as in Asset(uri).{name}(...)." if name in _CONDITIONS else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}.{fix}", name=name, obj=self)

    def __and__(self, other: BaseAsset) -> AssetAll:
        return AssetAll(self, other)

    def __or__(self, other: BaseAsset) -> AssetAny:
        return AssetAny(self, other)


@dataclass
class AssetAccessControl:
    """For Airflow's multi-team mode. There are no teams here, so a DAG that restricts an asset is told so."""

    producer_teams: list[str] = field(default_factory=list)
    consumer_teams: list[str] | None = None
    allow_global: bool = True

    @property
    def restricts(self) -> bool:
        return self != AssetAccessControl()


class Asset(BaseAsset, os.PathLike[str]):
    """Data that tasks update and DAGs wait for. Its URI identifies it, and is opened only if a DAG asks for that.

    `changed`, `checked`, `after_run`, `watched` and `from_instance` each give a copy with one more condition, which
    holds for the DAG that is scheduled on that copy.
    """

    asset_type = "asset"

    def __init__(
        self,
        name: str | None = None,
        uri: str | None = None,
        *,
        group: str | None = None,
        extra: dict[str, Any] | None = None,
        access_control: AssetAccessControl | None = None,
        watchers: Iterable[AssetWatcher] = (),
    ) -> None:
        if name is None and uri is None:
            raise TypeError("An asset needs a URI or a name, as in Asset('s3://bucket/orders.csv').")
        self.uri = normalize_uri(name if uri is None else uri)
        self.name = _without_login(os.fspath(name or uri or ""))
        self.group = group or self.asset_type
        self.extra = extra or {}
        if not isinstance(access_control, AssetAccessControl | None):
            raise TypeError(f"The access_control of asset {self.name!r} is {access_control!r}. Use AssetAccessControl.")
        self.access_control = access_control or AssetAccessControl()
        self.watchers = list(watchers)
        if not all(isinstance(each, AssetWatcher) for each in self.watchers):
            raise TypeError(f"The watchers of {self.name!r} must be wrapped, as in AssetWatcher(name, trigger).")
        self.gate = EventFilter(uri=self.uri)
        self.checks: tuple[Callable[[Any], object], ...] = ()
        self.sources: tuple[AssetSource, ...] = ()

    def changed(self, *, conn_id: str | None = None) -> Self:
        """Count an event only if its `extra["fingerprint"]`, or else the content at the URI, is new."""
        return self._with(gate=replace(self.gate, changed=True, conn_id=conn_id))

    def checked(self, check: Callable[[Self], object]) -> Self:
        """Count an event only if `check` returns true for this asset, with the event's `extra` on it."""
        if not callable(check):
            raise TypeError(f"checked() got {check!r}. Give it the function itself, as in orders.checked(has_rows).")
        return self._with(gate=replace(self.gate, checked=True), checks=(*self.checks, check))

    def after_run(self) -> Self:
        """Count a task's event only once its whole run has succeeded."""
        return self._with(gate=replace(self.gate, after_run=True))

    def watched(
        self, *, sql: str | None = None, conn_id: str | None = None, every: timedelta | float | None = None
    ) -> Self:
        """Also take a change of the files at the URI, or of the result of `sql`, for an update."""
        source = _file_source(self.uri, conn_id, every) if sql is None else _query_source(sql, conn_id, every)
        return self._with(sources=(*self.sources, source))

    def from_instance(self, conn_id: str, *, every: timedelta | float | None = None) -> Self:
        """Also take the events of this URI in the Windward or Airflow 3 that an HTTP connection leads to."""
        return self._with(sources=(*self.sources, _remote_source(conn_id, every)))

    def _with(self, **changes: object) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    @staticmethod
    def ref(*, name: str | None = None, uri: str | None = None) -> AssetRef:
        """An asset that is defined elsewhere."""
        if (name is None) == (uri is None):
            raise TypeError("Asset.ref() takes either name= or uri=.")
        return AssetRef(name_key(name) if name is not None else uri_key(normalize_uri(uri)))

    @property
    def normalized_uri(self) -> str:
        return self.uri

    @property
    def spec(self) -> AssetSpec:
        return AssetSpec(self.uri, self.name)

    def condition(self) -> AssetExpression:
        return AssetUpdated(uri_key(self.uri))

    def iter_assets(self) -> Iterator[Asset]:
        yield self

    def serialize(self) -> dict[str, Any]:
        return {"name": self.name, "uri": self.uri, "group": self.group, "extra": self.extra}

    @classmethod
    def deserialize(cls, data: dict[str, Any], version: int) -> Asset:
        return cls(**data)

    def __fspath__(self) -> str:
        return self.uri

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Asset) and other.uri == self.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    def __repr__(self) -> str:
        name = "" if self.name == self.uri else f"name={self.name!r}, "
        return f"{type(self).__name__}({name}uri={self.uri!r}, extra={self.extra!r})"


class Dataset(Asset):
    asset_type = "dataset"

    def __init__(self, uri: str | None = None, extra: Any = None, *, name: str | None = None, **more: Any) -> None:
        if isinstance(extra, str):  # Airflow 3 reads two arguments as a name and a URI.
            name, uri, extra = uri, extra, None
        super().__init__(name, uri, extra=extra, **more)


@dataclass(frozen=True)
class AssetRef(BaseAsset):
    key: str

    def condition(self) -> AssetExpression:
        return AssetUpdated(self.key)


@dataclass(frozen=True)
class AssetAlias(BaseAsset):
    """Stands for whatever assets a task names through it as it runs: `outlet_events[alias].add(asset)`."""

    name: str
    group: str = field(default="asset", compare=False)

    def condition(self) -> AssetExpression:
        return AssetUpdated(alias_key(self.name))


class _Combination(BaseAsset):
    def __init__(self, *objects: BaseAsset) -> None:
        for each in objects:
            if not isinstance(each, BaseAsset):
                word = parse_context.dialect().rules.asset_term.title()
                raise TypeError(f"{each!r} cannot be waited for. If it is a URI, write {word}({each!r}).")
        # `a & b & c` is one condition of three, however long the row gets.
        self.objects: list[BaseAsset] = [
            part for each in objects for part in (each.objects if type(each) is type(self) else [each])
        ]

    def iter_assets(self) -> Iterator[Asset]:
        return (asset for each in self.objects for asset in each.iter_assets())


class AssetAll(_Combination):
    def condition(self) -> AssetExpression:
        return AllOf(tuple(each.condition() for each in self.objects))


class AssetAny(_Combination):
    def condition(self) -> AssetExpression:
        return AnyOf(tuple(each.condition() for each in self.objects))


@dataclass
class Metadata:
    """Yield one from a task to put `extra` on the event of one of its outlets."""

    asset: Any
    extra: dict[str, Any] = field(default_factory=dict)
    alias: Any = None


def normalize_uri(given: Any) -> str:
    """One spelling for URIs that mean the same. Only the scheme ignores letter case."""
    uri = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(uri, str) or not uri.strip():
        raise ValueError(f"{uri!r} is not an asset URI. Use text, such as 's3://bucket/orders.csv'.")
    if len(uri) > MAX_URI_LENGTH:
        raise ValueError(
            f"The asset URI {uri[:60]!r}... is over the limit of {MAX_URI_LENGTH:,} characters. Shorten it."
        )
    uri = _without_login(uri)
    if not uri.isascii():
        raise ValueError(f"The asset URI {uri!r} is not ASCII. Percent-encode it, with urllib.parse.quote.")
    parts = urlsplit(uri)
    if parts.scheme == "airflow":
        raise ValueError(f"The asset URI {uri!r} uses the reserved scheme airflow://. Choose another.")
    if not parts.scheme or parts.scheme.startswith("x-"):
        return uri
    scheme = _SAME_SCHEME.get(parts.scheme, parts.scheme)
    if scheme in _DEFAULT_PORTS and parts.netloc:
        port = "" if parts.port else f":{_DEFAULT_PORTS[scheme]}"
        parts = parts._replace(scheme=scheme, netloc=parts.netloc.rstrip(":") + port)
    query = urlencode(sorted(parse_qsl(parts.query)))
    return parts._replace(path=parts.path.rstrip("/") or "/", query=query, fragment="").geturl()


def _without_login(uri: str) -> str:
    """A URI is stored and shown, so a password must not stay in it."""
    login, at, _ = urlsplit(uri).netloc.rpartition("@")
    return uri.replace(login + at, "", 1) if ":" in login else uri


#: As an inlet: the outlets of the tasks directly upstream.
AUTO = "auto"


class LineageEntity:
    template_fields: ClassVar[tuple[str, ...]]


@dataclass
class File(LineageEntity):
    template_fields = ("url",)
    url: str
    type_hint: str | None = None


@dataclass(kw_only=True)
class Tag(LineageEntity):
    template_fields = ("tag_name",)
    tag_name: str


@dataclass(kw_only=True)
class User(LineageEntity):
    template_fields = ("email", "first_name", "last_name")
    email: str
    first_name: str | None = None
    last_name: str | None = None


@dataclass(kw_only=True)
class Column(LineageEntity):
    template_fields = ("name", "description", "data_type", "tags")
    name: str
    description: str | None = None
    data_type: str
    tags: list[Tag] = field(default_factory=list)


@dataclass(kw_only=True)
class Table(LineageEntity):
    template_fields = ("database", "cluster", "name", "tags", "description", "columns", "owners", "extra")
    database: str
    cluster: str
    name: str
    tags: list[Tag] = field(default_factory=list)
    description: str | None = None
    columns: list[Column] = field(default_factory=list)
    owners: list[User] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    type_hint: str | None = None


def resolve_inlets(task: Any) -> Iterator[Any]:
    """Its inlets, with AUTO and the ids of upstream tasks replaced by those tasks' outlets."""
    named = {each for each in task.inlets if isinstance(each, str)}
    sources = (named & task.get_flat_relative_ids(upstream=True)) | (task.upstream_task_ids if AUTO in named else set())
    yield from (each for each in task.inlets if not isinstance(each, str))
    for task_id in sorted(sources):
        yield from task.dag.task_dict[task_id].outlets


@dataclass
class HookLineage:
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    extra: list[Any] = field(default_factory=list)


class HookLineageCollector:
    """It keeps nothing, as in an Airflow where no plugin reads it. Such a plugin is refused."""

    has_collected = False
    # The common.compat provider patches a collector that lacks this.
    _extra: ClassVar[dict[str, Any]] = {}

    @property
    def collected_assets(self) -> HookLineage:
        return HookLineage()

    def create_asset(self, *args: Any, **kwargs: Any) -> None:
        pass

    add_input_asset = add_output_asset = add_extra = create_asset
    add_input_dataset = add_output_dataset = create_dataset = create_asset
    collected_datasets = collected_assets


@functools.cache
def get_hook_lineage_collector() -> HookLineageCollector:
    return HookLineageCollector()
