"""Assets and their events."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.assets import expression_keys, uri_key
from windward.model.errors import NotFoundError
from windward.model.ids import numeric_id
from windward.model.records import AssetEvent, DeliveryStatus, Run
from windward.protocol.commands import Batch, DropAssetEvents, EmitAssetEvent
from windward.queries import assets, listings
from windward.queries import runs as stored_runs
from windward.queries.assets import DeclaredAsset, assets_of, describe_delivery
from windward.queries.listings import Search
from windward.queries.masking import mask_value
from windward.web.api import runs
from windward.web.api.common import (
    RUN,
    Body,
    Counted,
    Int32,
    Key,
    Listing,
    UtcDatetime,
    among,
    api_router,
    as_json,
    equal,
    paginate,
    patterns,
    ranges,
)
from windward.web.core.context import RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("Assets")

_ASSETS = Listing(patterns("name", "uri"), among("dag_ids"), order="id name uri created_at updated_at").from_query()
_ALIASES = Listing(patterns("name"), order="id name").from_query()
_SOURCES = ("source_dag_id", "source_task_id", "source_run_id")
_EVENTS = Listing(
    *map(equal, _SOURCES),
    equal("source_map_index", Int32),
    patterns("name"),
    ranges("timestamp"),
    order=" ".join(("timestamp", "source_map_index", *_SOURCES)),
    default="timestamp",
).from_query()


class Dated(BaseModel):
    created_at: datetime
    updated_at: datetime


class DagUse(Dated):
    dag_id: str


class TaskUse(DagUse):
    task_id: str


class Alias(BaseModel):
    id: int
    name: str
    group: str = "asset"


class Aliases(Counted):
    asset_aliases: list[Alias]


class Watcher(BaseModel):
    name: str
    trigger_id: int
    created_date: datetime


class LastEvent(BaseModel):
    id: int | None = None
    timestamp: datetime | None = None


class Asset(Dated):
    id: int
    name: str
    uri: str
    group: str
    extra: dict[str, Any]
    scheduled_dags: list[DagUse]
    producing_tasks: list[TaskUse]
    consuming_tasks: list[TaskUse]
    aliases: list[Alias]
    watchers: list[Watcher]
    last_asset_event: LastEvent
    problems: list[str]


class Assets(Counted):
    assets: list[Asset]


class MadeRun(BaseModel):
    run_id: str
    dag_id: str
    logical_date: datetime | None
    start_date: datetime
    end_date: datetime | None
    state: str
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    partition_key: str | None = None
    triggering: bool = True


class Event(BaseModel):
    id: int
    asset_id: int
    uri: str
    name: str
    group: str
    extra: dict[str, Any]
    source_task_id: str | None
    source_dag_id: str | None
    source_run_id: str | None
    source_map_index: int
    created_dagruns: list[MadeRun]
    fates: dict[str, DeliveryStatus]
    reasons: dict[str, str]
    timestamp: datetime
    partition_key: str | None = None


class Events(Counted):
    asset_events: list[Event]


class NewEvent(Body):
    asset_id: Key
    extra: dict[str, Any] | None = None
    partition_key: str | None = None
    access_control: None = None


class Queued(BaseModel):
    dag_id: str
    dag_display_name: str
    asset_id: int
    created_at: datetime


class QueuedEvents(Counted):
    queued_events: list[Queued]


@router.get("/assets")
@requires(Permission.BROWSE)
def get_assets(ctx: Ctx, search: Search = _ASSETS, only_active: bool = True) -> Assets:
    """An asset is active while the file of some DAG that names it is there."""
    ctx.load_versions([dag.dag_id for dag in ctx.dags() if dag.spec.assets or dag.spec.timing.assets])
    needs_dates = any(name.endswith("_at") for name in search.order)

    def fields(declared: DeclaredAsset) -> dict[str, Any]:
        asset, naming = declared.asset, [dag_id for dag_id, _ in declared.uses]
        dag_ids = [*declared.consumers, *naming]
        dates = _dates(ctx, *naming) if needs_dates else {}
        return {"id": numeric_id(asset.uri), "name": asset.name, "uri": asset.uri, "dag_ids": dag_ids, **dates}

    page = paginate(ctx.assets() if only_active else assets_of(ctx.dags()), search, fields)
    return Assets(assets=[_asset(ctx, each) for each in page.rows], total_entries=page.total)


@router.get("/assets/aliases")
@requires(Permission.BROWSE)
def get_asset_aliases(ctx: Ctx, search: Search = _ALIASES) -> Aliases:
    """Those that a DAG is scheduled on, or that an event has come through."""
    page = paginate(_aliases(ctx), search)
    return Aliases(asset_aliases=page.rows, total_entries=page.total)


@router.get("/assets/aliases/{asset_alias_id}")
@requires(Permission.BROWSE)
def get_asset_alias(ctx: Ctx, asset_alias_id: Key) -> Alias:
    for each in _aliases(ctx):
        if each.id == asset_alias_id:
            return each
    raise NotFoundError(f"There is no alias with the id {asset_alias_id}.")


@router.get("/assets/events")
@requires(Permission.BROWSE)
def get_asset_events(ctx: Ctx, search: Search = _EVENTS, asset_id: Key | None = None) -> Events:
    """`fates` says what became of each for each consumer, and `reasons` says why."""
    key = None
    if asset_id is not None:
        uris = {numeric_id(each.asset.uri): each.asset.uri for each in ctx.assets()}
        if asset_id not in uris:
            return Events(asset_events=[], total_entries=0)
        key = uri_key(uris[asset_id])
    page = listings.asset_events(ctx.tx, search, key)
    return Events(asset_events=_events(ctx, page.rows), total_entries=page.total)


@router.post("/assets/events")
@requires(Permission.EMIT)
def create_asset_event(ctx: Ctx, body: NewEvent) -> Event:
    """Record that an asset was updated from outside, which can start its consumers."""
    asset = ctx.asset(body.asset_id).asset
    key = ctx.send(EmitAssetEvent(asset.uri, asset.name, as_json(body.extra or {}), body.partition_key))
    return _events(ctx, assets.events_by_id(ctx.tx, key))[0]


@router.get("/assets/{asset_id}")
@requires(Permission.BROWSE)
def get_asset(ctx: Ctx, asset_id: Key) -> Asset:
    return _asset(ctx, ctx.asset(asset_id))


@router.post("/assets/{asset_id}/materialize")
@requires(Permission.TRIGGER)
def materialize_asset(ctx: Ctx, asset_id: Key, body: runs.NewRun | None = None) -> runs.DagRun:
    """Trigger the one DAG that produces the asset."""
    return runs.trigger_dag_run(ctx, ctx.asset(asset_id).only_producer(), body or runs.NewRun())


@router.get(RUN + "/upstreamAssetEvents")
@requires(Permission.READ)
def get_upstream_asset_events(ctx: Ctx, dag_id: str, dag_run_id: str) -> Events:
    """The events that made the run."""
    behind = assets.triggering_events(ctx.tx, ctx.run(dag_id, dag_run_id).id)
    found = _events(ctx, behind)
    return Events(asset_events=found, total_entries=len(found))


@router.get("/dags/{dag_id}/assets/queuedEvents")
@requires(Permission.READ)
def get_dag_asset_queued_events(ctx: Ctx, dag_id: str, before: UtcDatetime | None = None) -> QueuedEvents:
    """The assets with an event that waits for the rest of the DAG's condition."""
    return _queued(ctx, [ctx.dag(dag_id).dag_id], None, before)


@router.get("/assets/{asset_id}/queuedEvents")
@requires(Permission.BROWSE)
def get_asset_queued_events(ctx: Ctx, asset_id: Key, before: UtcDatetime | None = None) -> QueuedEvents:
    return _queued(ctx, ctx.asset(asset_id).consumers, asset_id, before)


@router.get("/dags/{dag_id}/assets/{asset_id}/queuedEvents")
@requires(Permission.READ)
def get_dag_asset_queued_event(ctx: Ctx, dag_id: str, asset_id: Key, before: UtcDatetime | None = None) -> Queued:
    if not (found := _queued(ctx, [ctx.dag(dag_id).dag_id], asset_id, before).queued_events):
        raise NotFoundError(f"No event of asset {asset_id} waits for DAG {dag_id!r}.")
    return found[0]


@router.delete("/dags/{dag_id}/assets/queuedEvents", status_code=204)
@requires(Permission.EDIT)
def delete_dag_asset_queued_events(ctx: Ctx, dag_id: str, before: UtcDatetime | None = None) -> None:
    _drop(ctx, [dag_id], None, before)


@router.delete("/assets/{asset_id}/queuedEvents", status_code=204)
@requires(Permission.EDIT)
def delete_asset_queued_events(ctx: Ctx, asset_id: Key, before: UtcDatetime | None = None) -> None:
    found = ctx.asset(asset_id)
    _drop(ctx, found.consumers, found.asset.uri, before)


@router.delete("/dags/{dag_id}/assets/{asset_id}/queuedEvents", status_code=204)
@requires(Permission.EDIT)
def delete_dag_asset_queued_event(ctx: Ctx, dag_id: str, asset_id: Key, before: UtcDatetime | None = None) -> None:
    _drop(ctx, [dag_id], ctx.asset(asset_id).asset.uri, before)


def _drop(ctx: RequestContext, dag_ids: list[str], uri: str | None, before: datetime | None) -> None:
    commands = [DropAssetEvents(ctx.dag(dag_id, Permission.EDIT).dag_id, uri, before) for dag_id in dag_ids]
    if not _queued(ctx, dag_ids, None if uri is None else numeric_id(uri), before).queued_events:
        raise NotFoundError("No such event is waiting.")
    ctx.send(Batch(commands))


def _queued(ctx: RequestContext, dag_ids: list[str], asset_id: int | None, before: datetime | None) -> QueuedEvents:
    first = {
        (dag_id, numeric_id(uri)): created_at
        for dag_id in dag_ids
        for uri, created_at in reversed(ctx.queued_events(dag_id))
        if not before or created_at < before
    }
    found = [
        Queued(dag_id=dag_id, dag_display_name=ctx.display_name(dag_id), asset_id=number, created_at=at)
        for (dag_id, number), at in first.items()
        if asset_id in (None, number)
    ]
    return QueuedEvents(queued_events=found, total_entries=len(found))


def _aliases(ctx: RequestContext) -> list[Alias]:
    keys = {key for dag in ctx.dags() for key in expression_keys(dag.spec.timing.assets) if key.startswith("alias:")}
    scheduled_on = {key.removeprefix("alias:") for key in keys}
    return [_alias(name) for name in scheduled_on | listings.aliases(ctx.tx)]


def _alias(name: str) -> Alias:
    return Alias(id=numeric_id(name), name=name)


def _dates(ctx: RequestContext, *dag_ids: str) -> dict[str, Any]:
    """Return the times of the first and the latest version of these DAGs."""
    times = [version.created_at for dag_id in dag_ids for version in ctx.versions(dag_id)] or [ctx.now]
    return {"created_at": min(times), "updated_at": max(times)}


def _asset(ctx: RequestContext, found: DeclaredAsset) -> Asset:
    dates = partial(_dates, ctx)

    def tasks(role: str) -> list[TaskUse]:
        return [TaskUse(dag_id=dag_id, task_id=task_id, **dates(dag_id)) for dag_id, task_id in found.tasks(role)]

    latest = ctx.latest_event(found.asset.uri)
    return Asset(
        id=numeric_id(found.asset.uri),
        name=found.asset.name,
        uri=found.asset.uri,
        group=found.uses[0][1].group,
        extra=mask_value(ctx, next((use.extra for _, use in found.uses if use.extra), {})),
        scheduled_dags=[DagUse(dag_id=dag_id, **dates(dag_id)) for dag_id in found.consumers],
        producing_tasks=tasks("outlet"),
        consuming_tasks=tasks("inlet"),
        aliases=[_alias(name) for name in latest.aliases] if latest else [],
        watchers=[
            Watcher(name=each.name, trigger_id=numeric_id(each.version), created_date=dates(dag.dag_id)["created_at"])
            for dag in map(ctx.dag, found.consumers)
            for each in dag.spec.watchers
            if each.asset == found.asset
        ],
        problems=ctx.asset_errors(found),
        last_asset_event=LastEvent(id=latest.id, timestamp=latest.created_at) if latest else LastEvent(),
        **dates(*(dag_id for dag_id, _ in found.uses)),
    )


def _events(ctx: RequestContext, events: Sequence[assets.EventWithRun]) -> list[Event]:
    groups = {declared.asset.uri: declared.uses[0][1].group for declared in assets_of(ctx.dags())}
    return [_event(ctx, event, source, groups.get(event.uri, "asset")) for event, source in events]


def _event(ctx: RequestContext, event: AssetEvent, source: Run | None, group: str) -> Event:
    fates = assets.delivery_statuses(ctx.tx, event.id)
    made = (stored_runs.by_run_id(ctx.tx, dag_id, run_id) for dag_id, _, run_id in fates if run_id)
    details = assets.delivery_details(ctx.tx, event.id)
    return Event(
        id=event.id,
        asset_id=numeric_id(event.uri),
        uri=event.uri,
        name=event.name,
        group=group,
        extra=mask_value(ctx, event.extra),
        source_task_id=event.task_id,
        source_dag_id=source.dag_id if source else None,
        source_run_id=source.run_id if source else None,
        source_map_index=event.map_index,
        created_dagruns=[_made(run) for run in made if run],
        fates={dag_id: fate for dag_id, fate, _ in fates},
        reasons={
            dag_id: ctx.masker.mask(describe_delivery(ctx.tx, dag_id, fate, details.get(dag_id), ctx.now))
            for dag_id, fate, _ in fates
        },
        timestamp=event.created_at,
        partition_key=event.partition_key,
    )


def _made(run: Run) -> MadeRun:
    return MadeRun(
        run_id=run.run_id,
        dag_id=run.dag_id,
        logical_date=run.logical_date,
        start_date=run.started_at or run.queued_at,
        end_date=run.ended_at,
        state=run.state,
        data_interval_start=run.interval_start,
        data_interval_end=run.interval_end,
        partition_key=run.partition_key,
    )
