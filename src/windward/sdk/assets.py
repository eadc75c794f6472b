"""Assets (Airflow 2's datasets) with their conditions and watchers, and the lineage entities for inlets and outlets."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from msgspec.structs import replace

from windward.model import assets
from windward.model.assets import AssetExpression, AssetSource, AssetSpec, AssetUpdated, EventFilter
from windward.model.ids import digest
from windward.protocol import values
from windward.sdk import dates, parse_context
from windward.sdk.storage_options import has_fs
from windward.sdk.triggers import BaseEventTrigger

MAX_URI_LENGTH = 3000
MIN_POLL_INTERVAL = timedelta(seconds=0.1)
#: The default seconds between polls of local files, of another instance, and of object stores and databases.
LOCAL_POLL_SECONDS, INSTANCE_POLL_SECONDS, REMOTE_POLL_SECONDS = 1, 5, 10
#: An inlet that stands for the outlets of the tasks directly upstream.
AUTO = "auto"

_CONDITION_METHODS = ("changed", "checked", "after_run", "watched", "from_instance")
_SCHEME_ALIASES = {"postgresql": "postgres", "mariadb": "mysql"}
_DEFAULT_PORTS = {"postgres": 5432, "mysql": 3306}

PollInterval = timedelta | float | None


@dataclass
class AssetWatcher:
    """Turns each event of a trigger into an event of an asset, while an unpaused DAG is scheduled on that asset."""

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
        """A digest of the trigger and its arguments. The arguments may be secret, so they are not stored."""
        try:
            return digest(values.encode(self.trigger.serialize()))
        except (values.UnencodableError, NotImplementedError) as error:
            raise ValueError(f"the trigger of watcher {self.name!r} cannot be described: {error}") from None


class BaseAsset:
    """The base of assets, aliases, references and their `&` and `|` combinations: what a DAG can be scheduled on."""

    def condition(self) -> AssetExpression:
        """Return the expression that the scheduler evaluates."""
        raise NotImplementedError

    def iter_assets(self) -> Iterator[Asset]:
        """Yield the concrete assets in it, without aliases and references."""
        return iter(())

    if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt attribute.

        def __getattr__(self, name: str) -> NoReturn:
            fix = f" Call it on each asset itself, as in Asset(uri).{name}(...)." if name in _CONDITION_METHODS else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}.{fix}", name=name, obj=self)

    def __and__(self, other: BaseAsset) -> AssetAll:
        return AssetAll(self, other)

    def __or__(self, other: BaseAsset) -> AssetAny:
        return AssetAny(self, other)


@dataclass
class AssetAccessControl:
    """Restricts an asset to teams in Airflow. Windward has no teams, so a DAG that uses it gets a warning."""

    producer_teams: list[str] = field(default_factory=list)
    consumer_teams: list[str] | None = None
    allow_global: bool = True

    @property
    def restricts(self) -> bool:
        """Whether it differs from the default, which allows every team."""
        return self != AssetAccessControl()


class Asset(BaseAsset, os.PathLike[str]):
    """Data that tasks update and DAGs are scheduled on, identified by its URI.

    `changed`, `checked`, `after_run`, `watched` and `from_instance` each return a copy with one more condition, which
    applies to the DAG that is scheduled on that copy. Only those conditions ever open the URI.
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
        self.name = _strip_credentials(os.fspath(name or uri or ""))
        self.group = group or self.asset_type
        self.extra = extra or {}
        if not isinstance(access_control, AssetAccessControl | None):
            raise TypeError(f"The access_control of asset {self.name!r} is {access_control!r}. Use AssetAccessControl.")
        self.access_control = access_control or AssetAccessControl()
        self.watchers = list(watchers)
        if not all(isinstance(watcher, AssetWatcher) for watcher in self.watchers):
            raise TypeError(f"The watchers of {self.name!r} must be wrapped, as in AssetWatcher(name, trigger).")
        self.event_filter = EventFilter(uri=self.uri)
        #: The functions given to `checked`.
        self.checks: tuple[Callable[[Any], object], ...] = ()
        #: What `watched` and `from_instance` poll.
        self.sources: tuple[AssetSource, ...] = ()

    def changed(self, *, conn_id: str | None = None) -> Self:
        """Count an event only if its `extra["fingerprint"]`, or else the content at the URI, is new."""
        return self._with(event_filter=replace(self.event_filter, changed=True, conn_id=conn_id))

    def checked(self, check: Callable[[Self], object]) -> Self:
        """Count an event only if `check` returns true for this asset, with the event's `extra` on it."""
        if not callable(check):
            raise TypeError(f"checked() got {check!r}. Give it the function itself, as in orders.checked(has_rows).")
        return self._with(event_filter=replace(self.event_filter, checked=True), checks=(*self.checks, check))

    def after_run(self) -> Self:
        """Count a task's event only once its whole run has succeeded."""
        return self._with(event_filter=replace(self.event_filter, after_run=True))

    def watched(self, *, sql: str | None = None, conn_id: str | None = None, every: PollInterval = None) -> Self:
        """Also create an event when the files at the URI change. With `sql`, watch the query's result instead."""
        source: AssetSource
        if sql is None:
            path = storage_path_of(self.uri)
            if not path:
                raise ValueError(
                    f"{self.uri!r} cannot be watched: it is neither an absolute path nor a URL that fsspec knows. "
                    "For a table, write watched(sql=..., conn_id=...)."
                )
            default = LOCAL_POLL_SECONDS if path.startswith("/") else REMOTE_POLL_SECONDS
            source = assets.FileSource(_poll_interval(every, default), conn_id)
        elif conn_id and sql.strip():
            source = assets.QuerySource(_poll_interval(every, REMOTE_POLL_SECONDS), conn_id, sql)
        else:
            raise ValueError(
                "A watched query needs both, as in watched(sql='SELECT max(id) FROM orders', conn_id='shop')."
            )
        return self._with(sources=(*self.sources, source))

    def from_instance(self, conn_id: str, *, every: PollInterval = None) -> Self:
        """Also receive this URI's events from the Windward or Airflow 3 instance that an HTTP connection points to."""
        if not isinstance(conn_id, str) or not conn_id or "://" in conn_id:
            raise ValueError("from_instance() takes the id of an HTTP connection, which has the address and the login.")
        source = assets.RemoteInstance(_poll_interval(every, INSTANCE_POLL_SECONDS), conn_id)
        return self._with(sources=(*self.sources, source))

    def _with(self, **changes: object) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    @staticmethod
    def ref(*, name: str | None = None, uri: str | None = None) -> AssetRef:
        """Refer by name or URI to an asset that is defined elsewhere."""
        if (name is None) == (uri is None):
            raise TypeError("Asset.ref() takes either name= or uri=.")
        return AssetRef(assets.name_key(name) if name is not None else assets.uri_key(normalize_uri(uri)))

    @property
    def normalized_uri(self) -> str:
        return self.uri

    @property
    def spec(self) -> AssetSpec:
        return AssetSpec(self.uri, self.name)

    def condition(self) -> AssetExpression:
        return AssetUpdated(assets.uri_key(self.uri))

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
    """An asset, with the name and the argument order of Airflow 2."""

    asset_type = "dataset"

    def __init__(self, uri: str | None = None, extra: Any = None, *, name: str | None = None, **more: Any) -> None:
        if isinstance(extra, str):  # Airflow 3 reads two arguments as a name and a URI.
            name, uri, extra = uri, extra, None
        super().__init__(name, uri, extra=extra, **more)


@dataclass(frozen=True)
class AssetRef(BaseAsset):
    """A reference to an asset by its name or its URI. `Asset.ref()` creates one."""

    key: str

    def condition(self) -> AssetExpression:
        return AssetUpdated(self.key)


@dataclass(frozen=True)
class AssetAlias(BaseAsset):
    """A name for the assets that a task chooses at run time, with `outlet_events[alias].add(asset)`."""

    name: str
    group: str = field(default="asset", compare=False)

    def condition(self) -> AssetExpression:
        return AssetUpdated(assets.alias_key(self.name))


class _Combination(BaseAsset):
    def __init__(self, *objects: BaseAsset) -> None:
        self.objects: list[BaseAsset] = []
        for part in objects:
            if not isinstance(part, BaseAsset):
                term = parse_context.dialect().rules.asset_term.title()
                raise TypeError(f"{part!r} cannot be waited for. If it is a URI, write {term}({part!r}).")
            # Flatten `a & b & c`, so that a long chain does not nest deeply.
            self.objects += part.objects if type(part) is type(self) else [part]

    def iter_assets(self) -> Iterator[Asset]:
        return (asset for part in self.objects for asset in part.iter_assets())


class AssetAll(_Combination):
    """A condition that is met when all of its assets have been updated: `a & b`."""

    def condition(self) -> AssetExpression:
        return assets.AllOf(tuple(part.condition() for part in self.objects))


class AssetAny(_Combination):
    """A condition that is met when any of its assets has been updated: `a | b`."""

    def condition(self) -> AssetExpression:
        return assets.AnyOf(tuple(part.condition() for part in self.objects))


@dataclass
class Metadata:
    """Sets `extra` on the event of an outlet, when a task yields it."""

    asset: Any
    extra: dict[str, Any] = field(default_factory=dict)
    alias: Any = None


class LineageEntity:
    """The base of inlets and outlets that describe data, but do not schedule anything."""

    template_fields: ClassVar[tuple[str, ...]]


@dataclass
class File(LineageEntity):
    """A file, as a lineage entity."""

    template_fields = ("url",)
    url: str
    type_hint: str | None = None


@dataclass(kw_only=True)
class Tag(LineageEntity):
    """A label on a lineage table or column."""

    template_fields = ("tag_name",)
    tag_name: str


@dataclass(kw_only=True)
class User(LineageEntity):
    """An owner of a lineage table."""

    template_fields = ("email", "first_name", "last_name")
    email: str
    first_name: str | None = None
    last_name: str | None = None


@dataclass(kw_only=True)
class Column(LineageEntity):
    """A column of a lineage table."""

    template_fields = ("name", "description", "data_type", "tags")
    name: str
    description: str | None = None
    data_type: str
    tags: list[Tag] = field(default_factory=list)


@dataclass(kw_only=True)
class Table(LineageEntity):
    """A database table, as a lineage entity."""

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


def resolve_inlets(task: Any) -> list[Any]:
    """Return a task's inlets, with AUTO and the ids of upstream tasks replaced by those tasks' outlets."""
    names = {inlet for inlet in task.inlets if isinstance(inlet, str)}
    if not names:
        return list(task.inlets)
    task_ids = names & task.get_flat_relative_ids(upstream=True)
    if AUTO in names:
        task_ids |= task.upstream_task_ids
    inlets = [inlet for inlet in task.inlets if not isinstance(inlet, str)]
    return inlets + [outlet for task_id in sorted(task_ids) for outlet in task.dag.task_dict[task_id].outlets]


@dataclass
class HookLineage:
    """The assets that hooks have reported."""

    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    extra: list[Any] = field(default_factory=list)


def normalize_uri(given: Any) -> str:
    """Validate an asset URI, and return its canonical spelling. Only the scheme ignores letter case."""
    uri = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(uri, str) or not uri.strip():
        raise ValueError(f"{uri!r} is not an asset URI. Use text, such as 's3://bucket/orders.csv'.")
    if len(uri) > MAX_URI_LENGTH:
        raise ValueError(
            f"The asset URI {uri[:60]!r}... is over the limit of {MAX_URI_LENGTH:,} characters. Shorten it."
        )
    uri = _strip_credentials(uri)
    if not uri.isascii():
        raise ValueError(f"The asset URI {uri!r} is not ASCII. Percent-encode it, with urllib.parse.quote.")
    parts = urlsplit(uri)
    if parts.scheme == "airflow":
        raise ValueError(f"The asset URI {uri!r} uses the reserved scheme airflow://. Choose another.")
    if not parts.scheme or parts.scheme.startswith("x-"):
        return uri
    scheme = _SCHEME_ALIASES.get(parts.scheme, parts.scheme)
    if scheme in _DEFAULT_PORTS and parts.netloc:
        port = "" if parts.port else f":{_DEFAULT_PORTS[scheme]}"
        parts = parts._replace(scheme=scheme, netloc=parts.netloc.rstrip(":") + port)
    query = urlencode(sorted(parse_qsl(parts.query)))
    return parts._replace(path=parts.path.rstrip("/") or "/", query=query, fragment="").geturl()


def uri_scheme(uri: str) -> str:
    """Return the scheme of an asset's URI, in lower case."""
    return urlsplit(uri).scheme


def storage_path_of(uri: str) -> str | None:
    """Return the absolute path or fsspec URL that an asset's URI names, or None if the URI is only a name."""
    parts = urlsplit(uri)
    if parts.scheme == "file" or not parts.scheme:
        path = uri.removeprefix("file:").removeprefix("//localhost").removeprefix("//")
        return unquote(path) if path.startswith("/") else None
    if not has_fs(parts.scheme) or "://" not in uri:
        return None
    return uri if parts.scheme in ("http", "https") else unquote(uri)


def _strip_credentials(uri: str) -> str:
    """Remove a `user:password@` part from a URI, because URIs are stored and shown."""
    login, at, _ = urlsplit(uri).netloc.rpartition("@")
    return uri.replace(login + at, "", 1) if ":" in login else uri


def _poll_interval(given: PollInterval, default: float) -> timedelta:
    period = dates.to_timedelta(default if given is None else given, "every")
    if period < MIN_POLL_INTERVAL:
        raise ValueError(f"every={given!r} is too short. Give at least 0.1 seconds.")
    return period
