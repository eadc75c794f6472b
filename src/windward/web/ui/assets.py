"""The asset list, the page of one asset, and the lineage graph of assets and DAGs."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastapi import Response

from windward.model.access import Permission
from windward.model.assets import AssetSpec, AssetUpdated, expression_keys, format_expression, uri_key
from windward.model.i18n import Phrase
from windward.model.records import AssetEvent, Dag, Run
from windward.protocol.commands import EmitAssetEvent
from windward.queries import assets, listings, runs
from windward.queries.assets import DagDependency, DeclaredAsset
from windward.queries.listings import Search
from windward.web.ui import links
from windward.web.ui.components import status
from windward.web.ui.components.drawing import Box, Drawing
from windward.web.ui.components.forms import Pagination, paginate
from windward.web.ui.i18n import display_state
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

ROWS, EVENTS = 100, 25


class Consumer(NamedTuple):
    """A DAG that is scheduled on an asset."""

    dag: Dag
    #: For each asset in its condition, whether an event is waiting.
    checklist: dict[str, bool]
    summary: str
    #: The filters that it applies to this asset's events, such as `changed()`.
    event_filters: list[str]


class EventRow(NamedTuple):
    """An asset event in the table."""

    event: AssetEvent
    source: Run | None
    origin: str
    #: For each consumer: its DAG id, what happened to the event, and the run that it triggered.
    deliveries: list[tuple[str, str, str | None]]


def asset_box(view: View, asset: AssetSpec) -> Box:
    """Return the box that stands for an asset in a graph."""
    return Box(asset.uri, asset.title, ["asset"], links.asset(asset.uri), view.i18n.translate("Asset"))


def visible_dependencies(view: View) -> list[DagDependency]:
    """Return the sensors and triggers between DAGs, except those that involve a hidden DAG."""
    hidden = set(view.ctx.hidden_dags())
    found = assets.dependencies_of(view.ctx.dags())
    return [dependency for dependency in found if hidden.isdisjoint((dependency.upstream, dependency.downstream))]


def dependency_label(view: View, dependency: DagDependency) -> str:
    """Return the label of an arrow from one DAG to another."""
    return view.i18n.translate("triggers") if dependency.triggers else view.i18n.translate("awaited by")


@router.get("/datasets", Permission.BROWSE)
def list_assets(view: CurrentView) -> Response:
    ctx, wanted = view.ctx, view.form.text("q").casefold()

    def matches(declared: DeclaredAsset) -> bool:
        names = [declared.asset.title, declared.asset.uri, *declared.producers, *declared.consumers]
        return wanted in " ".join(names).casefold()

    declared_assets = ctx.assets()
    found = list(filter(matches, declared_assets))
    page, drawing = paginate(view.form, found, ROWS), _lineage_graph(view, found, None)
    return view.render("assets.html", page=page, total=len(declared_assets), drawing=drawing)


@router.get("/datasets/{number}", Permission.BROWSE)
def show_asset(view: CurrentView, number: int) -> Response:
    ctx, skip = view.ctx, view.form.offset("skip")
    declared = ctx.asset(number)
    uri = declared.asset.uri
    events = listings.asset_events(ctx.tx, Search(order=["-id"], limit=EVENTS, offset=skip), uri_key(uri))
    producers = {dag_id for dag_id, _ in declared.tasks("outlet")}
    watchers = [watcher for dag in ctx.dags() for watcher in dag.spec.watchers if watcher.asset.uri == uri]
    sensors = [
        (dag.dag_id, reference)
        for dag in ctx.current_dags()
        for reference in dag.spec.references
        if reference.kind == "watches" and reference.name in producers
    ]
    return view.render(
        "asset.html",
        declared=declared,
        consumers=[_consumer(view, ctx.dag(dag_id), uri) for dag_id in declared.consumers],
        watchers=dict.fromkeys(map(assets.watcher_name, watchers)),
        sensors=sensors,
        page=Pagination(_event_rows(view, events.rows), skip, events.total, EVENTS),
        drawing=_lineage_graph(view, _connected_assets(ctx.assets(), declared), declared),
    )


@router.action("/datasets/{number}/event", Permission.EMIT)
def record_event(view: CurrentView, number: int) -> Response:
    ctx, form = view.ctx, view.form
    asset, partition_key = ctx.asset(number).asset, form.text("partition_key") or None
    with form.catch_errors():
        extra = json.dumps(form.json_object("extra")).encode()
        if form.is_confirmed():
            ctx.send(EmitAssetEvent(asset.uri, asset.name, extra, partition_key))
            return view.redirect(Phrase("The event is recorded."))
    # Removed DAGs are included, since one whose file has just gone still keeps the event.
    consumers = [dag for dag in ctx.dags() if set(expression_keys(dag.spec.timing.assets)).intersection(asset.keys)]
    forecasts = [(dag, assets.forecast(ctx.tx, dag, asset, partition_key, ctx.now)) for dag in consumers]
    return view.render("dialogs/event.html", asset=asset, forecasts=forecasts)


def _connected_assets(declared_assets: list[DeclaredAsset], centre: DeclaredAsset) -> list[DeclaredAsset]:
    """Return an asset and all the assets that are upstream or downstream of it."""
    produced_by: dict[str, list[DeclaredAsset]] = defaultdict(list)
    consumed_by: dict[str, list[DeclaredAsset]] = defaultdict(list)
    for declared in declared_assets:
        for dag_id, _ in declared.tasks("outlet"):
            produced_by[dag_id].append(declared)
        for dag_id in declared.consumers:
            consumed_by[dag_id].append(declared)
    found = {}
    for upstream in (True, False):
        queue, seen = [centre], set[str]()
        for declared in queue:
            found[declared.asset.uri] = declared
            dag_ids = {dag_id for dag_id, _ in declared.tasks("outlet")} if upstream else set(declared.consumers)
            for dag_id in dag_ids - seen:
                queue += consumed_by[dag_id] if upstream else produced_by[dag_id]
            seen |= dag_ids
    return [found[uri] for uri in sorted(found)]


def _lineage_graph(view: View, declared_assets: list[DeclaredAsset], centre: DeclaredAsset | None) -> Drawing:
    """Draw assets with the DAGs that use them, and the sensors and triggers between DAGs."""
    drawing, latest = Drawing(), runs.latest_by_dag(view.ctx.tx)

    def add_dag(dag_id: str) -> str:
        state = display_state(latest[dag_id][-1]) if dag_id in latest else "none"
        detail = view.i18n.translate("Paused DAG") if view.ctx.dag(dag_id).paused else "DAG"
        box = Box(dag_id, view.ctx.display_name(dag_id), ["dag"], links.dag(dag_id), detail, state)
        drawing.boxes.setdefault(f"dag:{dag_id}", box)
        return f"dag:{dag_id}"

    for declared in declared_assets:
        key = f"asset:{declared.asset.uri}"
        drawing.boxes[key] = asset_box(view, declared.asset)
        if centre and declared.asset == centre.asset:
            drawing.boxes[key].styles.append("chosen")
        for dag_id, _ in declared.tasks("outlet"):
            drawing.connect(add_dag(dag_id), key)
        for dag_id in declared.consumers:
            drawing.connect(key, add_dag(dag_id))
        for dag_id, _ in declared.tasks("inlet"):
            if dag_id not in declared.consumers:
                drawing.connect(key, add_dag(dag_id)).styles = ["external"]
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    drawn_dags = [box.name for box in drawing.boxes.values() if "dag" in box.styles]
    for dependency in _dependencies_to_draw(view, drawn_dags, centre):
        labels[add_dag(dependency.upstream), add_dag(dependency.downstream)].append(dependency_label(view, dependency))
    for ends, texts in labels.items():
        drawing.connect(*ends, ", ".join(dict.fromkeys(texts))).styles = ["external"]
    drawing.trim(f"asset:{centre.asset.uri}" if centre else None)
    with view.form.catch_errors():
        drawing.lay_out()
    return drawing


def _dependencies_to_draw(view: View, drawn_dags: list[str], centre: DeclaredAsset | None) -> list[DagDependency]:
    """Return the dependencies connected to the drawn DAGs and, in the asset list, to those matching the filter."""
    current = {dag.dag_id for dag in view.ctx.current_dags()}
    between_dags = [edge for edge in visible_dependencies(view) if edge.upstream != edge.downstream]
    candidates = [edge for edge in between_dags if {edge.upstream, edge.downstream} <= current]
    wanted = view.form.text("q").casefold()
    matching = [] if centre else [dag_id for dag_id in current if wanted in dag_id.casefold()]
    return assets.connected_dependencies(candidates, [*drawn_dags, *matching])


def _consumer(view: View, dag: Dag, uri: str) -> Consumer:
    timing, updated = dag.spec.timing, assets.updated_keys(view.ctx.tx, dag.dag_id)
    checklist = {format_expression(AssetUpdated(key)): key in updated for key in expression_keys(timing.assets)}
    event_filter = timing.event_filter_for(uri)
    filters = [f"{name}()" for name in ("after_run", "changed", "checked") if getattr(event_filter, name)]
    return Consumer(dag, checklist, status.describe_asset_condition(view.ctx, dag), filters)


def _event_rows(view: View, events: Sequence[assets.EventWithRun]) -> list[EventRow]:
    outcomes, rows = assets.delivery_outcomes(view.ctx.tx, events, view.ctx.now), []
    created = {outcome.run.id for of_event in outcomes.values() for outcome in of_event if outcome.run}
    event_counts = assets.count_triggering_events(view.ctx.tx, created)
    for event, source in events:
        deliveries = []
        for dag_id, _, detail, run, text in outcomes[event.id]:
            if run and event_counts[run.id] > 1:
                merged = Phrase("merged with {count:other event} into a run", count=event_counts[run.id] - 1)
                text = assets.with_detail(merged, detail)
            deliveries.append((dag_id, text, run.run_id if run else None))
        rows.append(EventRow(event, source, assets.describe_source(event, source), deliveries))
    return rows
