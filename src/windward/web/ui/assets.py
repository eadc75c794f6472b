"""The graph across DAGs: their datasets, sensors and triggers."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from windward.model.access import Permission
from windward.model.assets import AssetUpdated, expression_keys, format_expression, uri_key
from windward.model.i18n import Phrase
from windward.model.records import AssetEvent, Dag, DeliveryStatus, Run
from windward.model.spec import WatcherSpec
from windward.protocol.commands import EmitAssetEvent
from windward.queries import assets, listings, runs
from windward.queries.assets import DagDependency, DeclaredAsset
from windward.queries.listings import Search
from windward.web.core.security import requires
from windward.web.ui import links
from windward.web.ui.components import status
from windward.web.ui.components.drawing import Box, Drawing
from windward.web.ui.components.forms import Pagination, paginate
from windward.web.ui.i18n import display_state
from windward.web.ui.view import GET_AND_POST, CurrentView, View, ui_router


def _connected_assets(every: list[DeclaredAsset], centre: DeclaredAsset) -> list[DeclaredAsset]:
    """The datasets that lead to one, or follow from it."""
    made_by: dict[str, list[DeclaredAsset]] = {}
    read_by: dict[str, list[DeclaredAsset]] = {}
    for each in every:
        for dag_id, _ in each.tasks("outlet"):
            made_by.setdefault(dag_id, []).append(each)
        for dag_id in each.consumers:
            read_by.setdefault(dag_id, []).append(each)
    found = {centre.asset.uri: centre}
    for upwards in (True, False):
        line, seen = [centre], set[str]()
        for each in line:
            beside = {dag_id for dag_id, _ in each.tasks("outlet")} if upwards else set(each.consumers)
            for dag_id in beside - seen:
                seen.add(dag_id)
                line += (read_by if upwards else made_by).get(dag_id, ())
        found |= {each.asset.uri: each for each in line}
    return [found[uri] for uri in sorted(found)]


def _lineage_graph(view: View, datasets: Iterable[DeclaredAsset], centre: DeclaredAsset | None) -> dict[str, Any]:
    drawing, latest, placed = Drawing(), runs.latest_by_dag(view.ctx.tx), None

    def dag(dag_id: str) -> str:
        state, paused = display_state(latest[dag_id][-1]) if dag_id in latest else "none", view.ctx.dag(dag_id).paused
        detail = view.words.say("Paused DAG") if paused else "DAG"
        drawing.boxes.setdefault(
            f"dag:{dag_id}", Box(dag_id, view.ctx.display_name(dag_id), ["dag"], links.dag(dag_id), detail, state)
        )
        return f"dag:{dag_id}"

    for each in datasets:
        uri, styles = each.asset.uri, ["dataset", *["chosen"] * (centre is not None and each.asset == centre.asset)]
        drawing.boxes[key := f"dataset:{uri}"] = Box(
            uri, each.asset.title, styles, links.dataset(uri), view.words.say("Dataset")
        )
        for dag_id, _ in each.tasks("outlet"):
            drawing.tie(dag(dag_id), key)
        for dag_id in each.consumers:
            drawing.tie(key, dag(dag_id))
        for dag_id, _ in (task for task in each.tasks("inlet") if task[0] not in each.consumers):
            drawing.tie(key, dag(dag_id)).styles = ["margin"]
    labels: dict[tuple[str, str], dict[str, None]] = {}
    for tie in _ties_to_draw(view, [box.name for box in drawing.boxes.values() if "dag" in box.styles], centre):
        labels.setdefault((dag(tie.upstream), dag(tie.downstream)), {})[dependency_label(view, tie)] = None
    for ends, words in labels.items():
        drawing.tie(*ends, ", ".join(words)).styles = ["margin"]
    drawing.trim(f"dataset:{centre.asset.uri}" if centre else None)
    with view.form.attempt():
        placed = drawing.lay_out() if drawing.boxes else None
    return {"drawing": drawing, "placed": placed}


def visible_dependencies(view: View) -> list[DagDependency]:
    """Less those with a hidden DAG at either end."""
    hidden = set(view.ctx.hidden_dags())
    return [tie for tie in assets.dependencies_of(view.ctx.dags()) if hidden.isdisjoint((tie.upstream, tie.downstream))]


def dependency_label(view: View, tie: DagDependency) -> str:
    return view.words.say("triggers") if tie.triggers else view.words.say("awaited by")


def _ties_to_draw(view: View, drawn_dags: list[str], centre: DeclaredAsset | None) -> list[DagDependency]:
    current = {dag.dag_id for dag in view.ctx.current_dags()}
    every = [tie for tie in visible_dependencies(view) if tie.upstream != tie.downstream]
    every = [tie for tie in every if current.issuperset((tie.upstream, tie.downstream))]
    wanted = view.form.text("q").casefold()
    matching = [] if centre else [dag_id for dag_id in current if wanted in dag_id.casefold()]
    return assets.connected_dependencies(every, [*drawn_dags, *matching])


router = ui_router()

ROWS, EVENTS = 100, 25


@dataclass(frozen=True)
class Consumer:
    dag: Dag
    #: Each part of its condition, and whether an update of that waits.
    checklist: dict[str, bool]
    summary: str
    #: What an event of this dataset must pass, as its file says it.
    gates: list[str]


@dataclass(frozen=True)
class Event:
    event: AssetEvent
    source: Run | None
    origin: str
    #: For each consumer: its id, what became of the event, and the run that it went into.
    fates: list[tuple[str, str, str | None]]


@router.get("/datasets")
@requires(Permission.BROWSE)
def list_datasets(view: CurrentView) -> Response:
    wanted, every = view.form.text("q").casefold(), view.ctx.assets()
    found = [
        each
        for each in every
        if wanted in " ".join([each.asset.title, each.asset.uri, *each.producers, *each.consumers]).casefold()
    ]
    page = paginate(view.form, found, ROWS)
    latest = {each.asset.uri: view.ctx.latest_event(each.asset.uri) for each in page.rows}
    problems = {each.asset.uri: view.ctx.asset_errors(each) for each in page.rows}
    return view.page(
        "datasets.html",
        page=page,
        latest=latest,
        problems=problems,
        total=len(every),
        **_lineage_graph(view, found, None),
    )


@router.get("/datasets/{number}")
@requires(Permission.BROWSE)
def dataset(view: CurrentView, number: int) -> Response:
    ctx, skip = view.ctx, view.form.offset("skip")
    found = ctx.asset(number)
    events = listings.asset_events(ctx.tx, Search(order=["-id"], limit=EVENTS, offset=skip), uri_key(found.asset.uri))
    producers = dict.fromkeys(dag_id for dag_id, _ in found.tasks("outlet"))
    return view.page(
        "dataset.html",
        dataset=found,
        consumers=_consumers(view, found),
        problems=ctx.asset_errors(found),
        listeners=dict.fromkeys(map(assets.watcher_name, _watchers(view, found))),
        watchers=[
            (dag.dag_id, each)
            for dag in ctx.current_dags()
            for each in dag.spec.references
            if each.kind == "watches" and each.name in producers
        ],
        page=Pagination([_event(view, *each) for each in events.rows], skip, events.total, EVENTS),
        **_lineage_graph(view, _connected_assets(ctx.assets(), found), found),
    )


@router.api_route("/datasets/{number}/event", methods=GET_AND_POST)
@requires(Permission.EMIT)
def record_event(view: CurrentView, number: int) -> Response:
    found = view.ctx.asset(number)
    with view.form.attempt():
        extra = json.dumps(view.form.object("extra")).encode()
        if view.form.confirms():
            view.ctx.send(
                EmitAssetEvent(found.asset.uri, found.asset.name, extra, view.form.text("partition_key") or None)
            )
            return view.done(Phrase("The event is recorded."))
    return view.page("sheets/event.html", dataset=found, forecasts=_forecasts(view, found))


def _forecasts(view: View, found: DeclaredAsset) -> list[tuple[Dag, assets.Forecast]]:
    """Return what each consumer would do with the event. One whose file has just gone still keeps it."""
    ctx, key = view.ctx, view.form.text("partition_key") or None
    forecasts = []
    for dag in ctx.dags():
        if not set(expression_keys(dag.spec.timing.assets)).isdisjoint(found.asset.keys):
            forecast = assets.forecast(ctx.tx, dag, found.asset, key, ctx.now)
            forecasts.append((dag, forecast))
    return forecasts


def _watchers(view: View, found: DeclaredAsset) -> list[WatcherSpec]:
    return [each for dag in view.ctx.dags() for each in dag.spec.watchers if each.asset.uri == found.asset.uri]


def _consumers(view: View, found: DeclaredAsset) -> list[Consumer]:
    def consumer(dag: Dag) -> Consumer:
        condition, updated = dag.spec.timing.assets, assets.updated_keys(view.ctx.tx, dag.dag_id)
        checklist = {format_expression(AssetUpdated(key)): key in updated for key in expression_keys(condition)}
        gate = dag.spec.timing.event_filter_for(found.asset.uri)
        gates = [f"{name}()" for name in ("after_run", "changed", "checked") if getattr(gate, name)]
        return Consumer(dag, checklist, status.describe_asset_condition(view.ctx, dag), gates)

    return [consumer(view.ctx.dag(dag_id)) for dag_id in found.consumers]


def _event(view: View, event: AssetEvent, source: Run | None) -> Event:
    def said(dag_id: str, fate: DeliveryStatus, run_id: str | None) -> str:
        run = runs.by_run_id(view.ctx.tx, dag_id, run_id) if run_id else None
        others = assets.count_triggering_events(view.ctx.tx, run.id) - 1 if run else 0
        if others > 0:
            words = assets.with_detail(
                Phrase("merged with {count:other event} into a run", count=others), details.get(dag_id)
            )
        else:
            words = assets.describe_delivery(view.ctx.tx, dag_id, fate, details.get(dag_id), view.ctx.now)
        return words

    details = assets.delivery_details(view.ctx.tx, event.id)
    fates = assets.delivery_statuses(view.ctx.tx, event.id)
    return Event(
        event,
        source,
        assets.describe_source(event, source),
        [(dag_id, said(dag_id, fate, run_id), run_id) for dag_id, fate, run_id in fates],
    )
