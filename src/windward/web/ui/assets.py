"""Datasets: who updates each, who waits for it, and what became of each update."""

import json
from dataclasses import dataclass

from fastapi import Response

from windward.model.access import Right
from windward.model.assets import Updated, keys_of, spell, uri_key
from windward.model.phrases import Phrase
from windward.model.records import AssetEvent, Dag, Fate, Run
from windward.model.spec import WatcherSpec
from windward.protocol.commands import EmitEvent
from windward.scheduler.reading import why_assets
from windward.scheduler.reading.lineage import Declared
from windward.store import assets, listings, runs
from windward.store.search import Search
from windward.web import diagnosis
from windward.web.guard import needs
from windward.web.pages import lineage, status
from windward.web.pages.paging import Window, window
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes
from windward.web.showing import masked

router = routes()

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
@needs(Right.BROWSE)
def list_datasets(view: Viewing) -> Response:
    wanted, every = view.form.text("q").casefold(), view.visit.assets()
    found = [
        each
        for each in every
        if wanted in " ".join([each.asset.title, each.asset.uri, *each.producers, *each.consumers]).casefold()
    ]
    page = window(view.form, found, ROWS)
    latest = {each.asset.uri: view.visit.latest_event(each.asset.uri) for each in page.rows}
    problems = {each.asset.uri: diagnosis.problems_of(view.visit, each) for each in page.rows}
    return view.page(
        "datasets.html",
        page=page,
        latest=latest,
        problems=problems,
        total=len(every),
        **lineage.drawn(view, found, None),
    )


@router.get("/datasets/{number}")
@needs(Right.BROWSE)
def dataset(view: Viewing, number: int) -> Response:
    visit, skip = view.visit, view.form.offset("skip")
    found = visit.asset(number)
    events = listings.events(visit.tx, Search(order=["-id"], limit=EVENTS, offset=skip), uri_key(found.asset.uri))
    producers = dict.fromkeys(dag_id for dag_id, _ in found.tasks("outlet"))
    return view.page(
        "dataset.html",
        dataset=found,
        consumers=_consumers(view, found),
        problems=diagnosis.problems_of(visit, found),
        listeners=dict.fromkeys(map(why_assets.watcher_name, _watchers(view, found))),
        watchers=[
            (dag.dag_id, each)
            for dag in visit.current_dags()
            for each in dag.spec.references
            if each.kind == "watches" and each.name in producers
        ],
        page=Window([_event(view, *each) for each in events.rows], skip, events.total, EVENTS),
        **lineage.drawn(view, lineage.connected(visit.assets(), found), found),
    )


@router.api_route("/datasets/{number}/event", methods=GET_AND_POST)
@needs(Right.EMIT)
def record_event(view: Viewing, number: int) -> Response:
    found = view.visit.asset(number)
    with view.form.attempt():
        extra = json.dumps(view.form.object("extra")).encode()
        if view.form.confirms():
            view.visit.send(
                EmitEvent(found.asset.uri, found.asset.name, extra, view.form.text("partition_key") or None)
            )
            return view.done(Phrase("The event is recorded."))
    return view.page("sheets/event.html", dataset=found, forecasts=_forecasts(view, found))


def _forecasts(view: View, found: Declared) -> list[tuple[Dag, why_assets.Forecast]]:
    """Return what each consumer would do with the event. One whose file has just gone still keeps it."""
    visit, key = view.visit, view.form.text("partition_key") or None
    forecasts = []
    for dag in visit.dags():
        if not set(keys_of(dag.spec.timing.assets)).isdisjoint(found.asset.keys):
            forecast = why_assets.forecast(visit.tx, dag, found.asset, key, visit.now)
            forecasts.append((dag, forecast._replace(text=masked(visit.masker, forecast.text))))
    return forecasts


def _watchers(view: View, found: Declared) -> list[WatcherSpec]:
    return [each for dag in view.visit.dags() for each in dag.spec.watchers if each.asset.uri == found.asset.uri]


def _consumers(view: View, found: Declared) -> list[Consumer]:
    def consumer(dag: Dag) -> Consumer:
        condition, updated = dag.spec.timing.assets, assets.updated_keys(view.visit.tx, dag.dag_id)
        checklist = {spell(Updated(key)): key in updated for key in keys_of(condition)}
        gate = dag.spec.timing.gate_for(found.asset.uri)
        gates = [f"{name}()" for name in ("after_run", "changed", "checked") if getattr(gate, name)]
        return Consumer(dag, checklist, status.of_condition(view.visit, dag), gates)

    return [consumer(view.visit.dag(dag_id)) for dag_id in found.consumers]


def _event(view: View, event: AssetEvent, source: Run | None) -> Event:
    def said(dag_id: str, fate: Fate, run_id: str | None) -> str:
        run = runs.named(view.visit.tx, dag_id, run_id) if run_id else None
        others = assets.count_behind(view.visit.tx, run.id) - 1 if run else 0
        if others > 0:
            words = why_assets.said(
                Phrase("merged with {count:other event} into a run", count=others), details.get(dag_id)
            )
        else:
            words = why_assets.outcome(view.visit.tx, dag_id, fate, details.get(dag_id), view.visit.now)
        return masked(view.visit.masker, words)

    details = assets.details(view.visit.tx, event.id)
    fates = assets.fates(view.visit.tx, event.id)
    return Event(
        event,
        source,
        why_assets.origin_of(event, source),
        [(dag_id, said(dag_id, fate, run_id), run_id) for dag_id, fate, run_id in fates],
    )
