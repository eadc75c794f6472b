"""Assets and their events."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from pydantic import BaseModel

from windward.model.access import Right
from windward.model.assets import keys_of, uri_key
from windward.model.errors import NotFoundError
from windward.model.ids import number_for
from windward.model.records import AssetEvent, Fate, Run
from windward.protocol.commands import DropEvents, EmitEvent, Together
from windward.scheduler.reading.lineage import Declared, declared_by
from windward.scheduler.reading.why_assets import outcome
from windward.store import assets, listings
from windward.store import runs as stored_runs
from windward.store.search import Search
from windward.web import diagnosis
from windward.web.api import runs
from windward.web.api.searching import Listing, among, equal, page_of, patterns, ranges
from windward.web.api.shapes import RUN, Body, Counted, Key, Moment, Whole, as_json, routes
from windward.web.guard import Visiting, needs
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Assets")

_ASSETS = Listing(patterns("name", "uri"), among("dag_ids"), order="id name uri created_at updated_at").from_query()
_ALIASES = Listing(patterns("name"), order="id name").from_query()
_SOURCES = ("source_dag_id", "source_task_id", "source_run_id")
_EVENTS = Listing(
    *map(equal, _SOURCES),
    equal("source_map_index", Whole),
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
    fates: dict[str, Fate]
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
@needs(Right.BROWSE)
def get_assets(visit: Visiting, search: Search = _ASSETS, only_active: bool = True) -> Assets:
    """An asset is active while the file of some DAG that names it is there."""
    visit.load_versions([dag.dag_id for dag in visit.dags() if dag.spec.assets or dag.spec.timing.assets])
    needs_dates = any(name.endswith("_at") for name in search.order)

    def fields(declared: Declared) -> dict[str, Any]:
        asset, naming = declared.asset, [dag_id for dag_id, _ in declared.uses]
        dag_ids = [*declared.consumers, *naming]
        dates = _dates(visit, *naming) if needs_dates else {}
        return {"id": number_for(asset.uri), "name": asset.name, "uri": asset.uri, "dag_ids": dag_ids, **dates}

    page = page_of(visit.assets() if only_active else declared_by(visit.dags()), search, fields)
    return Assets(assets=[_asset(visit, each) for each in page.rows], total_entries=page.total)


@router.get("/assets/aliases")
@needs(Right.BROWSE)
def get_asset_aliases(visit: Visiting, search: Search = _ALIASES) -> Aliases:
    """Those that a DAG is scheduled on, or that an event has come through."""
    page = page_of(_aliases(visit), search)
    return Aliases(asset_aliases=page.rows, total_entries=page.total)


@router.get("/assets/aliases/{asset_alias_id}")
@needs(Right.BROWSE)
def get_asset_alias(visit: Visiting, asset_alias_id: Key) -> Alias:
    for each in _aliases(visit):
        if each.id == asset_alias_id:
            return each
    raise NotFoundError(f"There is no alias with the id {asset_alias_id}.")


@router.get("/assets/events")
@needs(Right.BROWSE)
def get_asset_events(visit: Visiting, search: Search = _EVENTS, asset_id: Key | None = None) -> Events:
    """`fates` says what became of each for each consumer, and `reasons` says why."""
    key = None
    if asset_id is not None:
        uris = {number_for(each.asset.uri): each.asset.uri for each in visit.assets()}
        if asset_id not in uris:
            return Events(asset_events=[], total_entries=0)
        key = uri_key(uris[asset_id])
    page = listings.events(visit.tx, search, key)
    return Events(asset_events=_events(visit, page.rows), total_entries=page.total)


@router.post("/assets/events")
@needs(Right.EMIT)
def create_asset_event(visit: Visiting, body: NewEvent) -> Event:
    """Record that an asset was updated from outside, which can start its consumers."""
    asset = visit.asset(body.asset_id).asset
    key = visit.send(EmitEvent(asset.uri, asset.name, as_json(body.extra or {}), body.partition_key))
    return _events(visit, assets.by_id(visit.tx, key))[0]


@router.get("/assets/{asset_id}")
@needs(Right.BROWSE)
def get_asset(visit: Visiting, asset_id: Key) -> Asset:
    return _asset(visit, visit.asset(asset_id))


@router.post("/assets/{asset_id}/materialize")
@needs(Right.TRIGGER)
def materialize_asset(visit: Visiting, asset_id: Key, body: runs.NewRun | None = None) -> runs.DagRun:
    """Trigger the one DAG that produces the asset."""
    return runs.trigger_dag_run(visit, visit.asset(asset_id).only_producer(), body or runs.NewRun())


@router.get(RUN + "/upstreamAssetEvents")
@needs(Right.READ)
def get_upstream_asset_events(visit: Visiting, dag_id: str, dag_run_id: str) -> Events:
    """The events that made the run."""
    behind = assets.that_triggered(visit.tx, visit.run(dag_id, dag_run_id).id)
    found = _events(visit, behind)
    return Events(asset_events=found, total_entries=len(found))


@router.get("/dags/{dag_id}/assets/queuedEvents")
@needs(Right.READ)
def get_dag_asset_queued_events(visit: Visiting, dag_id: str, before: Moment | None = None) -> QueuedEvents:
    """The assets with an event that waits for the rest of the DAG's condition."""
    return _queued(visit, [visit.dag(dag_id).dag_id], None, before)


@router.get("/assets/{asset_id}/queuedEvents")
@needs(Right.BROWSE)
def get_asset_queued_events(visit: Visiting, asset_id: Key, before: Moment | None = None) -> QueuedEvents:
    return _queued(visit, visit.asset(asset_id).consumers, asset_id, before)


@router.get("/dags/{dag_id}/assets/{asset_id}/queuedEvents")
@needs(Right.READ)
def get_dag_asset_queued_event(visit: Visiting, dag_id: str, asset_id: Key, before: Moment | None = None) -> Queued:
    if not (found := _queued(visit, [visit.dag(dag_id).dag_id], asset_id, before).queued_events):
        raise NotFoundError(f"No event of asset {asset_id} waits for DAG {dag_id!r}.")
    return found[0]


@router.delete("/dags/{dag_id}/assets/queuedEvents", status_code=204)
@needs(Right.EDIT)
def delete_dag_asset_queued_events(visit: Visiting, dag_id: str, before: Moment | None = None) -> None:
    _drop(visit, [dag_id], None, before)


@router.delete("/assets/{asset_id}/queuedEvents", status_code=204)
@needs(Right.EDIT)
def delete_asset_queued_events(visit: Visiting, asset_id: Key, before: Moment | None = None) -> None:
    found = visit.asset(asset_id)
    _drop(visit, found.consumers, found.asset.uri, before)


@router.delete("/dags/{dag_id}/assets/{asset_id}/queuedEvents", status_code=204)
@needs(Right.EDIT)
def delete_dag_asset_queued_event(visit: Visiting, dag_id: str, asset_id: Key, before: Moment | None = None) -> None:
    _drop(visit, [dag_id], visit.asset(asset_id).asset.uri, before)


def _drop(visit: Visit, dag_ids: list[str], uri: str | None, before: datetime | None) -> None:
    commands = [DropEvents(visit.dag(dag_id, Right.EDIT).dag_id, uri, before) for dag_id in dag_ids]
    if not _queued(visit, dag_ids, None if uri is None else number_for(uri), before).queued_events:
        raise NotFoundError("No such event is waiting.")
    visit.send(Together(commands))


def _queued(visit: Visit, dag_ids: list[str], asset_id: int | None, before: datetime | None) -> QueuedEvents:
    first = {
        (dag_id, number_for(uri)): created_at
        for dag_id in dag_ids
        for uri, created_at in reversed(visit.queued_events(dag_id))
        if not before or created_at < before
    }
    found = [
        Queued(dag_id=dag_id, dag_display_name=visit.title_of(dag_id), asset_id=number, created_at=at)
        for (dag_id, number), at in first.items()
        if asset_id in (None, number)
    ]
    return QueuedEvents(queued_events=found, total_entries=len(found))


def _aliases(visit: Visit) -> list[Alias]:
    keys = {key for dag in visit.dags() for key in keys_of(dag.spec.timing.assets) if key.startswith("alias:")}
    scheduled_on = {key.removeprefix("alias:") for key in keys}
    return [_alias(name) for name in scheduled_on | listings.aliases(visit.tx)]


def _alias(name: str) -> Alias:
    return Alias(id=number_for(name), name=name)


def _dates(visit: Visit, *dag_ids: str) -> dict[str, Any]:
    """Return the times of the first and the latest version of these DAGs."""
    times = [version.created_at for dag_id in dag_ids for version in visit.versions(dag_id)] or [visit.now]
    return {"created_at": min(times), "updated_at": max(times)}


def _asset(visit: Visit, found: Declared) -> Asset:
    dates = partial(_dates, visit)

    def tasks(role: str) -> list[TaskUse]:
        return [TaskUse(dag_id=dag_id, task_id=task_id, **dates(dag_id)) for dag_id, task_id in found.tasks(role)]

    latest = visit.latest_event(found.asset.uri)
    return Asset(
        id=number_for(found.asset.uri),
        name=found.asset.name,
        uri=found.asset.uri,
        group=found.uses[0][1].group,
        extra=shown(visit, next((use.extra for _, use in found.uses if use.extra), {})),
        scheduled_dags=[DagUse(dag_id=dag_id, **dates(dag_id)) for dag_id in found.consumers],
        producing_tasks=tasks("outlet"),
        consuming_tasks=tasks("inlet"),
        aliases=[_alias(name) for name in latest.aliases] if latest else [],
        watchers=[
            Watcher(name=each.name, trigger_id=number_for(each.version), created_date=dates(dag.dag_id)["created_at"])
            for dag in map(visit.dag, found.consumers)
            for each in dag.spec.watchers
            if each.asset == found.asset
        ],
        problems=diagnosis.problems_of(visit, found),
        last_asset_event=LastEvent(id=latest.id, timestamp=latest.created_at) if latest else LastEvent(),
        **dates(*(dag_id for dag_id, _ in found.uses)),
    )


def _events(visit: Visit, events: Sequence[assets.Sourced]) -> list[Event]:
    groups = {declared.asset.uri: declared.uses[0][1].group for declared in declared_by(visit.dags())}
    return [_event(visit, event, source, groups.get(event.uri, "asset")) for event, source in events]


def _event(visit: Visit, event: AssetEvent, source: Run | None, group: str) -> Event:
    fates = assets.fates(visit.tx, event.id)
    made = (stored_runs.named(visit.tx, dag_id, run_id) for dag_id, _, run_id in fates if run_id)
    details = assets.details(visit.tx, event.id)
    return Event(
        id=event.id,
        asset_id=number_for(event.uri),
        uri=event.uri,
        name=event.name,
        group=group,
        extra=shown(visit, event.extra),
        source_task_id=event.task_id,
        source_dag_id=source.dag_id if source else None,
        source_run_id=source.run_id if source else None,
        source_map_index=event.map_index,
        created_dagruns=[_made(run) for run in made if run],
        fates={dag_id: fate for dag_id, fate, _ in fates},
        reasons={
            dag_id: visit.masker.mask(outcome(visit.tx, dag_id, fate, details.get(dag_id), visit.now))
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
