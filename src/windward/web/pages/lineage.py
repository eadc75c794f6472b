"""The graph across DAGs: their datasets, sensors and triggers."""

from collections.abc import Iterable
from typing import Any

from windward.scheduler.reading import ties
from windward.scheduler.reading.lineage import Declared
from windward.scheduler.reading.ties import Tie
from windward.store import runs
from windward.web.pages import links
from windward.web.pages.drawing import Box, Drawing
from windward.web.pages.view import View
from windward.web.pages.words import display_state


def connected(every: list[Declared], centre: Declared) -> list[Declared]:
    """The datasets that lead to one, or follow from it."""
    made_by: dict[str, list[Declared]] = {}
    read_by: dict[str, list[Declared]] = {}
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


def drawn(view: View, datasets: Iterable[Declared], centre: Declared | None) -> dict[str, Any]:
    drawing, latest, placed = Drawing(), runs.latest_of_each(view.visit.tx), None

    def dag(dag_id: str) -> str:
        state, paused = display_state(latest[dag_id][-1]) if dag_id in latest else "none", view.visit.dag(dag_id).paused
        detail = view.words.say("Paused DAG") if paused else "DAG"
        drawing.boxes.setdefault(
            f"dag:{dag_id}", Box(dag_id, view.visit.title_of(dag_id), ["dag"], links.dag(dag_id), detail, state)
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
        labels.setdefault((dag(tie.upstream), dag(tie.downstream)), {})[label_of(view, tie)] = None
    for ends, words in labels.items():
        drawing.tie(*ends, ", ".join(words)).styles = ["margin"]
    drawing.trim(f"dataset:{centre.asset.uri}" if centre else None)
    with view.form.attempt():
        placed = drawing.lay_out() if drawing.boxes else None
    return {"drawing": drawing, "placed": placed}


def visible_ties(view: View) -> list[Tie]:
    """Less those with a hidden DAG at either end."""
    hidden = set(view.visit.hidden_dags())
    return [tie for tie in ties.declared_by(view.visit.dags()) if hidden.isdisjoint((tie.upstream, tie.downstream))]


def label_of(view: View, tie: Tie) -> str:
    return view.words.say("triggers") if tie.triggers else view.words.say("awaited by")


def _ties_to_draw(view: View, drawn_dags: list[str], centre: Declared | None) -> list[Tie]:
    current = {dag.dag_id for dag in view.visit.current_dags()}
    every = [tie for tie in visible_ties(view) if tie.upstream != tie.downstream]
    every = [tie for tie in every if current.issuperset((tie.upstream, tie.downstream))]
    wanted = view.form.text("q").casefold()
    matching = [] if centre else [dag_id for dag_id in current if wanted in dag_id.casefold()]
    return ties.around(every, [*drawn_dags, *matching])
