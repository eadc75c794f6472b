"""Asset events in a task's context: `inlet_events`, `outlet_events` and the events that triggered the run."""

from __future__ import annotations

import copy
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Self, TypeVar

from windward.model.assets import alias_key, name_key, partition_key_problem, uri_key
from windward.model.loops import Position
from windward.model.states import RunType
from windward.protocol.jobs import RunInfo
from windward.protocol.reports import MAX_EXTRA_BYTES, EmittedEvent
from windward.protocol.task_api import AssetEventInfo, GetAssetEvents, GetTriggeringEvents
from windward.sdk import dates, runtime
from windward.sdk.assets import Asset, AssetAlias, AssetRef, Metadata, normalize_uri
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.logs import register_secrets

log = logging.getLogger("airflow.task")

T = TypeVar("T")
Outlet = Asset | AssetRef | AssetAlias


class AssetEvent:
    """One update of an asset, as a task reads it."""

    def __init__(self, info: AssetEventInfo) -> None:
        self.id = info.id
        self.asset = self.dataset = Asset(info.name, info.uri)
        self.uri = self.dataset_uri = info.uri
        self.extra: dict[str, Any] = json.loads(info.extra)
        register_secrets(info.secrets)
        self.timestamp = dates.convert_to_utc(info.created_at)
        self.partition_key = info.partition_key
        self.source_aliases = [AssetAlias(name) for name in info.aliases]
        self.source_task_id = info.task_id
        self.source_map_index = Position.of(info.map_index).map_index
        self.source_dag_id = info.run and info.run.dag_id
        self.source_run_id = info.run and info.run.run_id
        self.source_dag_run = info.run and DagRun(info.run)

    def model_dump(self, *, mode: str = "python") -> dict[str, Any]:
        """Return the event as a dict, with Airflow's fields. With `mode="json"` its timestamp is text."""
        asset, timestamp = self.asset, dates.to_stdlib_utc(self.timestamp)
        return {
            "id": self.id,
            "timestamp": timestamp.isoformat().replace("+00:00", "Z") if mode == "json" else timestamp,
            "extra": self.extra,
            "asset": {"name": asset.name, "uri": asset.uri, "group": asset.group, "extra": asset.extra},
            "created_dagruns": [],
            "source_task_id": self.source_task_id,
            "source_dag_id": self.source_dag_id,
            "source_run_id": self.source_run_id,
            "source_map_index": self.source_map_index,
            "partition_key": self.partition_key,
        }

    def __repr__(self) -> str:
        return f"AssetEvent(uri={self.uri!r}, extra={self.extra!r}, source_task_id={self.source_task_id!r})"


class _AssetMapping(Mapping[Any, T]):
    """A mapping by asset that also has lookups by name, for code that has no Asset object."""

    def for_asset(self, *, name: str | None = None, uri: str | None = None) -> T:
        if not name and not uri:
            raise ValueError("for_asset() needs name= or uri=.")
        return self[Asset.ref(uri=uri) if uri else Asset.ref(name=name)]

    def for_asset_alias(self, *, name: str) -> T:
        return self[AssetAlias(name)]


class TriggeringEvents(_AssetMapping[list[AssetEvent]]):
    """The events that triggered the run, by asset or URI. Its keys are URIs in Airflow 2, assets and aliases in 3."""

    def __init__(self, run: RunInfo) -> None:
        self._run = run

    @cached_property
    def _events(self) -> dict[Asset, list[AssetEvent]]:
        found: dict[Asset, list[AssetEvent]] = {}
        if self._run.run_type in (RunType.ASSET_TRIGGERED, RunType.SCHEDULED):  # See AssetAndTimeSchedule.
            for event in map(AssetEvent, runtime.ask(GetTriggeringEvents(self._run.dag_id, self._run.run_id))):
                found.setdefault(event.asset, []).append(event)
        return found

    def __getitem__(self, key: Any) -> list[AssetEvent]:
        if isinstance(key, AssetAlias):
            return [event for events in self._events.values() for event in events if key in event.source_aliases]
        return next((events for asset, events in self._events.items() if _refers_to(key, asset)), [])

    def __contains__(self, key: object) -> bool:
        return bool(self[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] or default

    def __iter__(self) -> Iterator[Any]:
        if self._run.dialect.rules.legacy_context:
            return (asset.uri for asset in self._events)
        aliases = (alias for events in self._events.values() for event in events for alias in event.source_aliases)
        return iter([*self._events, *dict.fromkeys(aliases)])

    def __len__(self) -> int:
        return len([*iter(self)])

    def __repr__(self) -> str:
        return repr(dict(self))


class PastEvents(list[AssetEvent]):
    """An inlet's events, oldest first. Each method sets one filter, changes the list to match, and returns it."""

    def __init__(self, events: Iterable[AssetEvent] = ()) -> None:
        super().__init__(events)
        self._all = list(self)
        self._filters: dict[str, Callable[[AssetEvent], object]] = {}
        self._ascending = True
        self._limit: int | None = None

    def after(self, after: datetime | str) -> Self:
        moment = dates.coerce_datetime(after)
        return self._filter("after", lambda event: event.timestamp >= moment)

    def before(self, before: datetime | str) -> Self:
        moment = dates.coerce_datetime(before)
        return self._filter("before", lambda event: event.timestamp <= moment)

    def partition_key(self, key: str) -> Self:
        return self._filter("partition_key", lambda event: event.partition_key == key)

    def partition_key_regexp_pattern(self, pattern: str) -> Self:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise ValueError(f"The partition key pattern {pattern!r} is not a regular expression: {error}.") from None
        return self._filter("pattern", lambda event: event.partition_key is not None and search(event.partition_key))

    def extra(self, key: str, value: str) -> Self:
        """Keep the events whose extra has this text under `key`. As in Airflow, a number does not match."""
        return self._filter(f"extra {key}", lambda event: event.extra.get(key) == str(value))

    def ascending(self, ascending: bool = True) -> Self:
        self._ascending = ascending
        return self._refresh()

    def limit(self, limit: int) -> Self:
        self._limit = limit
        return self._refresh()

    def _filter(self, name: str, matches: Callable[[AssetEvent], object]) -> Self:
        self._filters[name] = matches
        return self._refresh()

    def _refresh(self) -> Self:
        found = [event for event in self._all if all(matches(event) for matches in self._filters.values())]
        self[:] = sorted(found, key=lambda event: event.id, reverse=not self._ascending)[: self._limit]
        return self


class InletEvents(_AssetMapping[PastEvents]):
    """`inlet_events`: the past events of each inlet, by asset, name or position."""

    def __init__(self, inlets: Sequence[Any]) -> None:
        self._inlets = inlets

    def __getitem__(self, key: Any) -> PastEvents:
        inlet = self._inlets[key] if isinstance(key, int) else key
        declared = next((other for other in self._inlets if _refers_to(inlet, other)), inlet)
        return PastEvents(map(AssetEvent, runtime.ask(GetAssetEvents(_asset_key(declared)))))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inlets)

    def __len__(self) -> int:
        return len(self._inlets)

    def find_asset(self, name: str) -> Asset:
        """Return the asset with this name, and the URI of its latest event."""
        events = self[Asset.ref(name=name)]
        return events[-1].asset if events else Asset(name)


@dataclass
class OutletEvent:
    """What a task has set on the event of one outlet."""

    extra: dict[str, Any] = field(default_factory=dict)
    #: For an alias: the assets that were added to it, each with the extra of its event.
    added: list[tuple[Asset, dict[str, Any]]] = field(default_factory=list)
    partition_keys: set[str] = field(default_factory=set)
    of_alias: bool = False

    def add_partitions(self, keys: str | Iterable[str]) -> None:
        """Emit an event for each of these partition keys, instead of one with the run's key."""
        if self.of_alias:
            raise TypeError("An alias takes no partitions. Make the asset itself an outlet, and add them to that.")
        new_keys = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
        for key in new_keys:
            if problem := partition_key_problem(key):
                raise ValueError(f"The partition key {key!r:.60} {problem}.")
        self.partition_keys.update(map(str.__str__, new_keys))

    def add(self, asset: Asset | str, extra: dict[str, Any] | None = None) -> None:
        """Emit an event for an asset through this alias."""
        self.added.append((Asset(asset) if isinstance(asset, str) else asset, extra or {}))


class OutletEvents(_AssetMapping[OutletEvent]):
    """`outlet_events`: the events that the task emits when it succeeds, by asset or alias.

    It accepts any asset or alias as a key, since a task may add to its outlets until it ends.
    """

    def __init__(self, outlets: Sequence[Any]) -> None:
        self._events: dict[Outlet | str, OutletEvent] = {
            outlet: OutletEvent(of_alias=isinstance(outlet, AssetAlias)) for outlet in _event_outlets(outlets)
        }

    def __getitem__(self, key: Any) -> OutletEvent:
        if isinstance(key, os.PathLike) and not isinstance(key, Asset):
            key = os.fspath(key)
        if not isinstance(key, Outlet | str):
            raise KeyError(f"outlet_events takes an asset or an alias, not {key!r}.")
        if key in self._events:
            return self._events[key]
        for known, event in self._events.items():
            if _refers_to(key, known) or (isinstance(known, str) and _refers_to(known, key)):
                return event
        event = self._events[key] = OutletEvent(of_alias=isinstance(key, AssetAlias))
        return event

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._events))

    def __len__(self) -> int:
        return len(self._events)

    def add_metadata(self, metadata: Metadata) -> None:
        """Apply a Metadata object that the task yielded."""
        self[metadata.asset].extra.update(metadata.extra)
        if metadata.alias:
            self[metadata.alias].add(metadata.asset, metadata.extra)

    def snapshot(self) -> list[tuple[Any, OutletEvent]]:
        """Return a storable copy of each event that the task has changed, with its key."""
        copies = []
        for key, event in self._events.items():
            if event.extra or event.added or event.partition_keys:
                added = [(_storable(asset), copy.copy(extra)) for asset, extra in event.added]
                duplicate = OutletEvent(copy.copy(event.extra), added, set(event.partition_keys), event.of_alias)
                copies.append((_storable(key), duplicate))
        return copies

    def restore(self, snapshot: Iterable[tuple[Any, OutletEvent]]) -> None:
        """Restore the `snapshot` that an earlier process of this attempt took."""
        for key, event in snapshot:
            vars(self[key]).update(vars(event))

    def to_emitted(self, outlets: Sequence[Any]) -> list[EmittedEvent]:
        """Return the events of the task's final outlets, and log a warning for what it set that no event carries."""
        events = {outlet: self[outlet] for outlet in _event_outlets(outlets)}
        direct: list[EmittedEvent] = []
        # One event serves all the aliases that name the same asset with the same extra.
        by_alias: dict[tuple[Asset, bytes], list[str]] = {}
        for outlet, event in events.items():
            if isinstance(outlet, AssetAlias):
                for asset, extra in event.added:
                    by_alias.setdefault((asset, _encode_extra(asset, extra)), []).append(outlet.name)
            else:
                direct += _events_per_partition(_resolve_asset(outlet), event)
        self._log_dropped(events, {asset for asset, _ in by_alias})
        for outlet in outlets:
            if isinstance(outlet, str):
                log.warning("No event for the outlet %r, which is text. Make it an asset.", outlet)
        aliased = [
            EmittedEvent(asset.spec, extra, tuple(dict.fromkeys(names))) for (asset, extra), names in by_alias.items()
        ]
        return direct + aliased

    def _log_dropped(self, emitting: Mapping[Outlet, OutletEvent], aliased: Collection[Asset]) -> None:
        outlet_of = {id(event): outlet for outlet, event in emitting.items()}
        for key, event in self._events.items():
            outlet = outlet_of.get(id(event))
            if outlet is None:
                # `Metadata(asset, extra, alias)` puts its extra on both, and the alias's event carries it.
                has_own_extra = event.extra and not any(_refers_to(key, asset) for asset in aliased)
                if has_own_extra or event.added or event.partition_keys:
                    log.warning("No event for %s, which is not an outlet. Add it to the task's outlets.", _label(key))
            elif isinstance(outlet, AssetAlias) and event.extra:
                log.warning("No event carries the extra of %s. Pass it to add(asset, extra=...).", _label(outlet))
            elif not isinstance(outlet, AssetAlias) and event.added:
                log.warning("No event for what was added to %s. Only an alias takes add().", _label(outlet))


def added_outlets(outlets: Sequence[Any], declared: Sequence[Any]) -> list[Outlet]:
    """Return the outlets that a task has gained while it ran, in a form that can be stored."""
    return [_storable(outlet) for outlet in _event_outlets(outlets) if outlet not in declared]


def _event_outlets(outlets: Iterable[Any]) -> list[Outlet]:
    return [outlet for outlet in outlets if isinstance(outlet, Outlet)]


def _storable(key: Any) -> Any:
    """Return an asset without its watchers and conditions, which cannot be stored."""
    return Asset(key.name, key.uri) if isinstance(key, Asset) else key


def _label(key: Outlet | str) -> str:
    if isinstance(key, AssetAlias):
        return f"alias {key.name!r}"
    if isinstance(key, Asset):
        return f"asset {key.name!r}"
    return repr(key.key.partition(":")[2] if isinstance(key, AssetRef) else key)


def _events_per_partition(asset: Asset, event: OutletEvent) -> list[EmittedEvent]:
    extra, keys = _encode_extra(asset, event.extra), sorted(event.partition_keys)
    return [EmittedEvent(asset.spec, extra, partition_key=key) for key in keys] or [EmittedEvent(asset.spec, extra)]


def _resolve_asset(outlet: Asset | AssetRef) -> Asset:
    if isinstance(outlet, Asset):
        return outlet
    earlier = runtime.ask(GetAssetEvents(outlet.key))
    return Asset(earlier[-1].name, earlier[-1].uri) if earlier else Asset(outlet.key.partition(":")[2])


def _asset_key(target: Any) -> str:
    if isinstance(target, AssetAlias):
        return alias_key(target.name)
    if isinstance(target, AssetRef):
        return target.key
    return uri_key(target.uri if isinstance(target, Asset) else normalize_uri(target))


def _refers_to(key: Any, declared: Any) -> bool:
    """Return whether `key`, which may be a name or a URI as a string, refers to the declared asset or alias."""
    if not isinstance(declared, Outlet):
        return False
    keys = declared.spec.keys if isinstance(declared, Asset) else [_asset_key(declared)]
    if isinstance(key, str):
        return name_key(key) in keys or alias_key(key) in keys or (key.isascii() and _asset_key(key) in keys)
    if isinstance(key, Asset) and isinstance(declared, AssetRef):
        return declared.key in key.spec.keys
    return _asset_key(key) in keys


def _encode_extra(asset: Asset, extra: object) -> bytes:
    if not isinstance(extra, dict):
        raise TypeError(f"The extra for {asset.uri} is a {type(extra).__name__}. Use a dict.")
    try:
        text = json.dumps(extra).encode()
    except TypeError as error:
        raise TypeError(f"The extra for {asset.uri} must be plain JSON: {error}.") from None
    if len(text) > MAX_EXTRA_BYTES:
        raise ValueError(f"The extra for {asset.uri} has {len(text):,} bytes, and the limit is 1 MiB. Use an XCom.")
    return text
