"""Collect the assets that hooks read and write, for a plugin such as OpenLineage's to report."""

import contextlib
import functools
import json
import logging
from dataclasses import dataclass
from typing import Any

from windward.sdk import extensions, plugins
from windward.sdk.assets import Asset, HookLineage

log = logging.getLogger("airflow.task")

#: A hook that is used in a loop must not fill the memory, or the event that reports it.
MAX_COLLECTED_ASSETS, MAX_COLLECTED_EXTRA = 100, 200


@dataclass
class AssetLineageInfo:
    """An asset, how often it was used, and the hook or path that used it."""

    asset: Asset
    count: int
    context: Any


@dataclass
class ExtraLineageInfo:
    """Something other than an asset that a hook has reported, such as a SQL statement."""

    key: str
    value: Any
    count: int
    context: Any


class HookLineageCollector:
    """Keeps what hooks report in this process."""

    def __init__(self) -> None:
        self._inputs: dict[object, AssetLineageInfo] = {}
        self._outputs: dict[object, AssetLineageInfo] = {}
        # The common.compat provider patches a collector that lacks this name.
        self._extra: dict[object, ExtraLineageInfo] = {}

    @property
    def collected_assets(self) -> HookLineage:
        return HookLineage([*self._inputs.values()], [*self._outputs.values()], [*self._extra.values()])

    @property
    def has_collected(self) -> bool:
        return bool(self._inputs or self._outputs or self._extra)

    def create_asset(
        self,
        *,
        scheme: str | None = None,
        uri: str | None = None,
        name: str | None = None,
        group: str | None = None,
        asset_kwargs: dict[str, Any] | None = None,
        asset_extra: dict[str, Any] | None = None,
    ) -> Asset | None:
        """Return an asset by its URI or name, or from the factory that a provider has for a scheme. None if invalid."""
        with contextlib.suppress(Exception):  # Lineage must not fail the hook's own work.
            if uri or name:
                return Asset(name, uri, group=group, extra=asset_extra)
            factory = extensions.asset_uri_functions("factory")[scheme or ""]
            asset: Asset = factory(**asset_kwargs or {}, extra=asset_extra)
            return asset
        return None

    def add_input_asset(self, context: Any, scheme: str | None = None, uri: str | None = None, **more: Any) -> None:
        """Record that a hook has read an asset. The other arguments are those of `create_asset`."""
        self._add_asset(self._inputs, context, scheme=scheme, uri=uri, **more)

    def add_output_asset(self, context: Any, scheme: str | None = None, uri: str | None = None, **more: Any) -> None:
        """Record that a hook has written an asset."""
        self._add_asset(self._outputs, context, scheme=scheme, uri=uri, **more)

    def add_extra(self, context: Any, key: str, value: Any) -> None:
        """Record any other fact about a hook's work."""
        if key and value:
            identity = key, _as_text(value), id(context)
            _count_use(self._extra, identity, ExtraLineageInfo(key, value, 0, context), MAX_COLLECTED_EXTRA)

    # Airflow 2's names.
    add_input_dataset, add_output_dataset, collected_datasets = add_input_asset, add_output_asset, collected_assets

    def _add_asset(self, collected: dict[object, AssetLineageInfo], context: Any, **arguments: Any) -> None:
        if asset := self.create_asset(**{name.replace("dataset", "asset"): arguments[name] for name in arguments}):
            identity = asset.uri, _as_text(asset.extra), id(context)
            _count_use(collected, identity, AssetLineageInfo(asset, 0, context), MAX_COLLECTED_ASSETS)


class NoOpCollector(HookLineageCollector):
    """Discards what hooks report, since no plugin reads it."""

    def create_asset(self, **_: Any) -> None:
        pass

    def add_extra(self, context: Any, key: str, value: Any) -> None:
        pass


class HookLineageReader:
    """A plugin lists this class, or a subclass, in `hook_lineage_readers` to have lineage collected."""

    def __init__(self, **_: Any) -> None:
        self.lineage_collector = get_hook_lineage_collector()

    def retrieve_hook_lineage(self) -> HookLineage:
        return self.lineage_collector.collected_assets


def get_hook_lineage_collector() -> HookLineageCollector:
    """Return the collector to which hooks report what they read and write."""
    is_read = any(plugin.hook_lineage_readers for plugin in plugins.loaded_plugins())
    return _collector() if is_read else NoOpCollector()


@functools.cache
def _collector() -> HookLineageCollector:
    return HookLineageCollector()


def _count_use(collected: dict[object, Any], identity: object, new: object, limit: int) -> None:
    """Count one use of an item. If it is not in `collected` yet, add it as `new`, unless the limit is reached."""
    if identity not in collected and len(collected) < limit:
        collected[identity] = new
        if len(collected) == limit:
            log.warning("Hooks have reported %d items of lineage of one kind. Any more are left out.", limit)
    if identity in collected:
        collected[identity].count += 1


def _as_text(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, default=str)
    except (TypeError, ValueError):
        return repr(value)
