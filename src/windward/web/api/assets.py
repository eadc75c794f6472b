"""Routes for assets and their events."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.assets import expression_keys, uri_key
from windward.model.errors import NotFoundError
from windward.model.ids import numeric_id
from windward.model.loops import Position
from windward.model.records import AssetEvent, DeliveryStatus, Run
from windward.protocol.commands import Batch, DropAssetEvents, EmitAssetEvent
from windward.queries import assets, listings
from windward.queries.assets import DeclaredAsset, assets_of
from windward.queries.listings import Search, paginate
from windward.queries.masking import mask_value
from windward.web.api import runs
from windward.web.api.common import RUN, Body, Collection, Id, Int32, Listing, UtcDatetime, api_router, as_json
from windward.web.core.context import RequestContext
from windward.web.core.security import Ctx

router = api_router("Assets")

_ASSETS = Listing("id name uri created_at updated_at").patterns("name", "uri").among(str, "dag_ids").from_query()
_ALIASES = Listing("id name").patterns("name").from_query()
_EVENTS = (
    Listing("timestamp source_map_index source_dag_id source_task_id source_run_id", default="timestamp")
    .equal(str, "source_dag_id", "source_task_id", "source_run_id")
    .equal(Int32, "source_map_index")
    .patterns("name")
    .ranges("timestamp")
    .from_query()
)


class Timestamps(BaseModel):
    """The times of the first and the latest version of the DAGs concerned."""

    created_at: datetime
    updated_at: datetime


class DagReference(Timestamps):
    """A DAG that is scheduled on an asset."""

    dag_id: str


class TaskReference(DagReference):
    """A task that has an asset as an inlet or an outlet."""

    task_id: str


class Alias(BaseModel):
    """An asset alias."""

    id: int
    name: str
    group: str = "asset"


class Aliases(Collection):
    asset_aliases: list[Alias]


class Watcher(BaseModel):
    """A watcher of an asset."""

    name: str
    trigger_id: int
    created_date: datetime


class LastEvent(BaseModel):
    """An asset's latest event. The fields are null if it has none."""

    id: int | None = None
    timestamp: datetime | None = None


class Asset(Timestamps):
    """An asset, with the DAGs and tasks that use it."""

    id: int
    name: str
    uri: str
    group: str
    extra: dict[str, Any]
    scheduled_dags: list[DagReference]
    producing_tasks: list[TaskReference]
    consuming_tasks: list[TaskReference]
    aliases: list[Alias]
    watchers: list[Watcher]
    last_asset_event: LastEvent
    problems: list[str]


class Assets(Collection):
    assets: list[Asset]


class CreatedRun(BaseModel):
    """A run that an asset event triggered."""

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
    """An asset event. For each consumer, `fates` says what became of the event and `reasons` says why."""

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
    created_dagruns: list[CreatedRun]
    fates: dict[str, DeliveryStatus]
    reasons: dict[str, str]
    timestamp: datetime
    partition_key: str | None = None


class Events(Collection):
    asset_events: list[Event]


class NewEvent(Body):
    """An asset event to record."""

    asset_id: Id
    extra: dict[str, Any] | None = None
    partition_key: str | None = None
    access_control: None = None


class QueuedEvent(BaseModel):
    """An asset with an event that waits for the rest of a DAG's condition."""

    dag_id: str
    dag_display_name: str
    asset_id: int
    created_at: datetime


class QueuedEvents(Collection):
    queued_events: list[QueuedEvent]


@router.get("/assets", Permission.BROWSE)
def get_assets(ctx: Ctx, search: Search = _ASSETS, only_active: bool = True) -> Assets:
    """List assets. An asset is active while a file defines a DAG that names it."""
    ctx.preload([dag.dag_id for dag in ctx.dags() if dag.spec.assets or dag.spec.timing.assets])
    sorts_by_time = any(name.endswith("_at") for name in search.order)

    def fields(declared: DeclaredAsset) -> dict[str, Any]:
        asset, declaring = declared.asset, [dag_id for dag_id, _ in declared.uses]
        dag_ids = [*declared.consumers, *declaring]
        timestamps = _timestamps(ctx, *declaring) if sorts_by_time else {}
        return {"id": numeric_id(asset.uri), "name": asset.name, "uri": asset.uri, "dag_ids": dag_ids, **timestamps}

    page = paginate(ctx.assets() if only_active else assets_of(ctx.dags()), search, fields)
    return Assets(assets=[_asset_response(ctx, declared) for declared in page.rows], total_entries=page.total)


@router.get("/assets/aliases", Permission.BROWSE)
def get_asset_aliases(ctx: Ctx, search: Search = _ALIASES) -> Aliases:
    """List the aliases that a DAG is scheduled on, or that an event has come through."""
    page = paginate(_aliases(ctx), search)
    return Aliases(asset_aliases=page.rows, total_entries=page.total)


@router.get("/assets/aliases/{asset_alias_id}", Permission.BROWSE)
def get_asset_alias(ctx: Ctx, asset_alias_id: Id) -> Alias:
    for alias in _aliases(ctx):
        if alias.id == asset_alias_id:
            return alias
    raise NotFoundError(f"There is no alias with the id {asset_alias_id}.")


@router.get("/assets/events", Permission.BROWSE)
def get_asset_events(ctx: Ctx, search: Search = _EVENTS, asset_id: Id | None = None) -> Events:
    key = None
    if asset_id is not None:
        uris = {numeric_id(declared.asset.uri): declared.asset.uri for declared in ctx.assets()}
        if asset_id not in uris:
            return Events(asset_events=[], total_entries=0)
        key = uri_key(uris[asset_id])
    page = listings.asset_events(ctx.tx, search, key)
    return Events(asset_events=_event_responses(ctx, page.rows), total_entries=page.total)


@router.post("/assets/events", Permission.EMIT)
def create_asset_event(ctx: Ctx, body: NewEvent) -> Event:
    """Record that an asset was updated from outside, which can start its consumers."""
    asset = ctx.asset(body.asset_id).asset
    event_id = ctx.send(EmitAssetEvent(asset.uri, asset.name, as_json(body.extra or {}), body.partition_key))
    return _event_responses(ctx, assets.events_by_id(ctx.tx, event_id))[0]


@router.get("/assets/{asset_id}", Permission.BROWSE)
def get_asset(ctx: Ctx, asset_id: Id) -> Asset:
    return _asset_response(ctx, ctx.asset(asset_id))


@router.post("/assets/{asset_id}/materialize", Permission.TRIGGER)
def materialize_asset(ctx: Ctx, asset_id: Id, body: runs.NewRun | None = None) -> runs.DagRun:
    """Trigger the one DAG that produces the asset."""
    return runs.trigger_dag_run(ctx, ctx.asset(asset_id).only_producer(), body or runs.NewRun())


@router.get(RUN + "/upstreamAssetEvents", Permission.READ)
def get_upstream_asset_events(ctx: Ctx, dag_id: str, dag_run_id: str) -> Events:
    """List the asset events that triggered a run."""
    found = _event_responses(ctx, assets.triggering_events(ctx.tx, ctx.run(dag_id, dag_run_id).id))
    return Events(asset_events=found, total_entries=len(found))


@router.get("/dags/{dag_id}/assets/queuedEvents", Permission.READ)
def get_dag_asset_queued_events(ctx: Ctx, dag_id: str, before: UtcDatetime | None = None) -> QueuedEvents:
    """List the assets with an event that waits for the rest of the DAG's condition."""
    return _queued_events(ctx, [ctx.dag(dag_id).dag_id], None, before)


@router.get("/assets/{asset_id}/queuedEvents", Permission.BROWSE)
def get_asset_queued_events(ctx: Ctx, asset_id: Id, before: UtcDatetime | None = None) -> QueuedEvents:
    return _queued_events(ctx, ctx.asset(asset_id).consumers, asset_id, before)


@router.get("/dags/{dag_id}/assets/{asset_id}/queuedEvents", Permission.READ)
def get_dag_asset_queued_event(ctx: Ctx, dag_id: str, asset_id: Id, before: UtcDatetime | None = None) -> QueuedEvent:
    if not (found := _queued_events(ctx, [ctx.dag(dag_id).dag_id], asset_id, before).queued_events):
        raise NotFoundError(f"No event of asset {asset_id} waits for DAG {dag_id!r}.")
    return found[0]


@router.delete("/dags/{dag_id}/assets/queuedEvents", Permission.EDIT)
def delete_dag_asset_queued_events(ctx: Ctx, dag_id: str, before: UtcDatetime | None = None) -> None:
    _drop_queued_events(ctx, [dag_id], None, before)


@router.delete("/assets/{asset_id}/queuedEvents", Permission.EDIT)
def delete_asset_queued_events(ctx: Ctx, asset_id: Id, before: UtcDatetime | None = None) -> None:
    declared = ctx.asset(asset_id)
    _drop_queued_events(ctx, declared.consumers, declared.asset.uri, before)


@router.delete("/dags/{dag_id}/assets/{asset_id}/queuedEvents", Permission.EDIT)
def delete_dag_asset_queued_event(ctx: Ctx, dag_id: str, asset_id: Id, before: UtcDatetime | None = None) -> None:
    _drop_queued_events(ctx, [dag_id], ctx.asset(asset_id).asset.uri, before)


def _drop_queued_events(ctx: RequestContext, dag_ids: list[str], uri: str | None, before: datetime | None) -> None:
    commands = [DropAssetEvents(ctx.dag(dag_id, Permission.EDIT).dag_id, uri, before) for dag_id in dag_ids]
    if not _queued_events(ctx, dag_ids, None if uri is None else numeric_id(uri), before).queued_events:
        raise NotFoundError("No such event is waiting.")
    ctx.send(Batch(commands))


def _queued_events(
    ctx: RequestContext, dag_ids: list[str], asset_id: int | None, before: datetime | None
) -> QueuedEvents:
    """Return the oldest waiting event of each asset, for each of some consumers."""
    oldest = {
        (dag_id, numeric_id(uri)): created_at
        for dag_id in dag_ids
        for uri, created_at in reversed(ctx.queued_events(dag_id))
        if not before or created_at < before
    }
    found = [
        QueuedEvent(dag_id=dag_id, dag_display_name=ctx.display_name(dag_id), asset_id=number, created_at=created_at)
        for (dag_id, number), created_at in oldest.items()
        if asset_id in (None, number)
    ]
    return QueuedEvents(queued_events=found, total_entries=len(found))


def _aliases(ctx: RequestContext) -> list[Alias]:
    keys = {key for dag in ctx.dags() for key in expression_keys(dag.spec.timing.assets) if key.startswith("alias:")}
    scheduled_on = {key.removeprefix("alias:") for key in keys}
    return [_alias(name) for name in scheduled_on | listings.aliases(ctx.tx)]


def _alias(name: str) -> Alias:
    return Alias(id=numeric_id(name), name=name)


def _timestamps(ctx: RequestContext, *dag_ids: str) -> dict[str, Any]:
    """Return the times of the first and the latest version of these DAGs."""
    times = [version.created_at for dag_id in dag_ids for version in ctx.versions(dag_id)] or [ctx.now]
    return {"created_at": min(times), "updated_at": max(times)}


def _asset_response(ctx: RequestContext, declared: DeclaredAsset) -> Asset:
    timestamps = partial(_timestamps, ctx)

    def tasks(role: str) -> list[TaskReference]:
        found = declared.tasks(role)
        return [TaskReference(dag_id=dag_id, task_id=task_id, **timestamps(dag_id)) for dag_id, task_id in found]

    watchers = []
    for dag_id in declared.consumers:
        for watcher in ctx.dag(dag_id).spec.watchers:
            if watcher.asset == declared.asset:
                trigger_id, created = numeric_id(watcher.version), timestamps(dag_id)["created_at"]
                watchers.append(Watcher(name=watcher.name, trigger_id=trigger_id, created_date=created))
    latest = ctx.latest_event(declared.asset.uri)
    return Asset(
        id=numeric_id(declared.asset.uri),
        name=declared.asset.name,
        uri=declared.asset.uri,
        group=declared.uses[0][1].group,
        extra=mask_value(ctx, next((use.extra for _, use in declared.uses if use.extra), {})),
        scheduled_dags=[DagReference(dag_id=dag_id, **timestamps(dag_id)) for dag_id in declared.consumers],
        producing_tasks=tasks("outlet"),
        consuming_tasks=tasks("inlet"),
        aliases=[_alias(name) for name in latest.aliases] if latest else [],
        watchers=watchers,
        problems=ctx.asset_errors(declared),
        last_asset_event=LastEvent(id=latest.id, timestamp=latest.created_at) if latest else LastEvent(),
        **timestamps(*(dag_id for dag_id, _ in declared.uses)),
    )


def _event_responses(ctx: RequestContext, events: Sequence[assets.EventWithRun]) -> list[Event]:
    groups = {declared.asset.uri: declared.uses[0][1].group for declared in assets_of(ctx.dags())}
    outcomes = assets.delivery_outcomes(ctx.tx, events, ctx.now)
    return [
        _event_response(ctx, event, source, groups.get(event.uri, "asset"), outcomes[event.id])
        for event, source in events
    ]


def _event_response(
    ctx: RequestContext, event: AssetEvent, source: Run | None, group: str, outcomes: list[assets.Outcome]
) -> Event:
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
        source_map_index=Position.of(event.map_index).map_index,
        created_dagruns=[_created_run(outcome.run) for outcome in outcomes if outcome.run],
        fates={outcome.dag_id: outcome.status for outcome in outcomes},
        # The response masking skips a field that is named like an identifier, as a DAG id such as `user_id` is.
        reasons={outcome.dag_id: ctx.masker.mask(outcome.text) for outcome in outcomes},
        timestamp=event.created_at,
        partition_key=event.partition_key,
    )


def _created_run(run: Run) -> CreatedRun:
    return CreatedRun(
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
