"""One box that finds DAGs, tasks, datasets, pages and actions."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from fastapi import Response

from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.records import Dag
from windward.web.core.security import Open, requires
from windward.web.ui import links
from windward.web.ui.admin.sections import SECTIONS
from windward.web.ui.view import CurrentView, View, ui_router

router = ui_router()

MOST_OF_A_KIND = 8
_PAGES = {
    "/": Phrase("DAGs"),
    "/runs": Phrase("Runs"),
    "/datasets": Phrase("Datasets (assets)"),
    "/backfills": Phrase("Backfills"),
    "/approvals": Phrase("Approvals"),
    "/import-errors": Phrase("Import errors"),
}


class Found(NamedTuple):
    title: str
    link: str
    #: Where it is. This is searched too.
    place: str = ""
    is_action: bool = False


@router.get("/search")
@requires(Open.TO_USERS)
def search(view: CurrentView) -> Response:
    ctx, words = view.ctx, view.form.text("q").casefold().split()
    dags = ctx.current_dags()
    pages = _PAGES | {f"/admin/{name}": title for name, (title, right) in SECTIONS.items() if ctx.may(right)}

    def best(candidates: Iterator[Found]) -> list[Found]:
        texts = ((each, f"{each.title} {view.words.text(each.title)}".casefold()) for each in candidates)
        matching = (
            each
            for each, text in texts
            if all(word in f"{text} {each.place.casefold()}" for word in words)
            and (not words or any(word in text for word in words))
        )
        return list(islice(matching, MOST_OF_A_KIND + 1))  # One more tells the page that the list is cut.

    datasets = ctx.assets() if words and ctx.may(Permission.BROWSE) else []
    groups = {
        Phrase("DAGs"): best(
            Found(" ".join(dict.fromkeys([dag.dag_id, dag.spec.display_name or dag.dag_id])), links.dag(dag.dag_id))
            for dag in dags
        ),
        Phrase("Tasks"): best(each for dag in (dags if words else ()) for each in _tasks(view, dag)),
        Phrase("Datasets"): best(Found(each.asset.title, links.dataset(each.asset.uri)) for each in datasets),
        Phrase("Actions"): best(each for dag in (dags if words else ()) for each in _actions(view, dag)),
        Phrase("Pages"): best(Found(title, path) for path, title in pages.items()),
    }
    with_matches = {title: found for title, found in groups.items() if found}
    return view.page("sheets/search.html", groups=with_matches, most=MOST_OF_A_KIND)


def _tasks(view: View, dag: Dag) -> Iterator[Found]:
    words = view.form.text("q").casefold().split()
    for task_id in view.ctx.graph(dag).tasks:
        if any(word in task_id.casefold() for word in words):
            yield Found(task_id, links.dag(dag.dag_id, task=task_id), dag.dag_id)


def _actions(view: View, dag: Dag) -> Iterator[Found]:
    dag_id = dag.dag_id
    if view.ctx.may(Permission.TRIGGER, dag):
        yield Found(Phrase("Trigger {dag}", dag=dag_id), links.dag(dag_id, "trigger"), is_action=True)
    if view.ctx.may(Permission.EDIT, dag):
        yield Found(Phrase("Re-run failed in {dag}", dag=dag_id), links.to("/rerun", dag=dag_id), is_action=True)
        if run_creation.has_time_schedule(dag):
            yield Found(Phrase("Backfill {dag}", dag=dag_id), links.to("/backfill", dag=dag_id), is_action=True)
        if dag.paused:
            yield Found(Phrase("Unpause {dag}", dag=dag_id), links.dag(dag_id, "unpause"), is_action=True)
        else:
            yield Found(Phrase("Pause {dag}", dag=dag_id), links.to("/pause", dag=dag_id), is_action=True)
