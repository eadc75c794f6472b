"""Asset events as a task sees them: those that it reads, those that started its run, and those that it emits."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from windward.model.assets import name_key, uri_key
from windward.model.states import RunType
from windward.protocol.jobs import RunInfo
from windward.protocol.reports import MAX_EXTRA_BYTES, Emitted
from windward.protocol.requests import EventInfo, GetAssetEvents, GetTriggeringEvents
from windward.sdk import dates, runtime
from windward.sdk.assets import Asset, AssetRef, Metadata, normalized
from windward.sdk.instances import DagRun


class AssetEvent:
    def __init__(self, info: EventInfo) -> None:
        self.id = info.id
        self.asset = self.dataset = Asset(info.name, info.uri)
        self.uri = self.dataset_uri = info.uri
        self.extra: dict[str, Any] = json.loads(info.extra)
        self.timestamp = dates.convert_to_utc(info.created_at)
        self.source_task_id = info.task_id
        self.source_map_index = info.map_index
        self.source_dag_id = info.run and info.run.dag_id
        self.source_run_id = info.run and info.run.run_id
        self.source_dag_run = info.run and DagRun(info.run)

    def __repr__(self) -> str:
        return f"AssetEvent(uri={self.uri!r}, extra={self.extra!r}, source_task_id={self.source_task_id!r})"


class TriggeringEvents(Mapping[Any, list[AssetEvent]]):
    """By asset, or by URI. Airflow 2 lists the keys as URIs."""

    def __init__(self, run: RunInfo) -> None:
        self._run = run

    @cached_property
    def _events(self) -> dict[Asset, list[AssetEvent]]:
        found: dict[Asset, list[AssetEvent]] = {}
        if self._run.run_type is RunType.ASSET_TRIGGERED:
            for event in map(AssetEvent, runtime.ask(GetTriggeringEvents(self._run.dag_id, self._run.run_id))):
                found.setdefault(event.asset, []).append(event)
        return found

    def __getitem__(self, key: Any) -> list[AssetEvent]:
        return next((events for asset, events in self._events.items() if _means(key, asset)), [])

    def __contains__(self, key: object) -> bool:
        return bool(self[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] or default

    def __iter__(self) -> Iterator[Any]:
        return (asset.uri if self._run.dialect.rules.legacy_context else asset for asset in self._events)

    def __len__(self) -> int:
        return len(self._events)

    def __repr__(self) -> str:
        return repr(dict(self))


class InletEvents(Mapping[Any, list[AssetEvent]]):
    """Every past event of each of a task's inlets, oldest first."""

    def __init__(self, inlets: Sequence[Any]) -> None:
        self._inlets = inlets

    def __getitem__(self, key: Any) -> list[AssetEvent]:
        inlet = self._inlets[key] if isinstance(key, int) else key
        declared = next((each for each in self._inlets if isinstance(each, Asset) and _means(inlet, each)), inlet)
        return [AssetEvent(info) for info in runtime.ask(GetAssetEvents(_key_of(declared)))]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inlets)

    def __len__(self) -> int:
        return len(self._inlets)


@dataclass
class OutletEvent:
    extra: dict[str, Any] = field(default_factory=dict)


class OutletEvents(Mapping[Any, OutletEvent]):
    """`outlet_events[asset].extra` goes with the event when the task succeeds."""

    def __init__(self, outlets: Sequence[Any]) -> None:
        self._events = {outlet: OutletEvent() for outlet in outlets if isinstance(outlet, Asset)}

    def __getitem__(self, key: Any) -> OutletEvent:
        # Only outlets emit, so what is set on any other asset goes nowhere.
        return next((event for asset, event in self._events.items() if _means(key, asset)), OutletEvent())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._events)

    def __len__(self) -> int:
        return len(self._events)

    def take(self, metadata: Metadata) -> None:
        self[metadata.asset].extra.update(metadata.extra)

    def emitted(self) -> list[Emitted]:
        return [Emitted(asset.spec, _encoded(asset, event.extra)) for asset, event in self._events.items()]


def _key_of(target: Any) -> str:
    if isinstance(target, AssetRef):
        return target.key
    return uri_key(target.uri if isinstance(target, Asset) else normalized(target))


def _means(key: Any, asset: Asset) -> bool:
    if isinstance(key, str) and name_key(key) in asset.spec.keys:
        return True
    return _key_of(key) in asset.spec.keys


def _encoded(asset: Asset, extra: object) -> bytes:
    if not isinstance(extra, dict):
        raise TypeError(f"The extra for {asset.uri} is a {type(extra).__name__}. Use a dict.")
    try:
        text = json.dumps(extra).encode()
    except TypeError as error:
        raise TypeError(f"The extra for {asset.uri} must be plain JSON: {error}.") from None
    if len(text) > MAX_EXTRA_BYTES:
        raise ValueError(f"The extra for {asset.uri} has {len(text):,} bytes, and the limit is 1 MiB. Use an XCom.")
    return text
