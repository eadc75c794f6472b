"""The search dialog, which finds DAGs, tasks, assets, pages and actions."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from fastapi import Response

from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.records import Dag
from windward.web.core.security import Open
from windward.web.ui import links
from windward.web.ui.admin.sections import SECTIONS
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

MAX_PER_GROUP = 8
_PAGES = {
    "/": Phrase("DAGs"),
    "/runs": Phrase("Runs"),
    "/datasets": Phrase("Assets (datasets)"),
    "/backfills": Phrase("Backfills"),
    "/approvals": Phrase("Approvals"),
    "/import-errors": Phrase("Import errors"),
}


class SearchResult(NamedTuple):
    """One link in the search results."""

    title: str
    link: str
    #: The DAG of a task. It is searched too.
    dag_id: str = ""
    is_action: bool = False


@router.page("/search", Open.TO_USERS)
def search(view: CurrentView) -> Response:
    ctx, terms = view.ctx, view.form.text("q").casefold().split()
    dags = ctx.current_dags()
    pages = _PAGES | {f"/admin/{name}": title for name, (title, permission) in SECTIONS.items() if ctx.may(permission)}
    candidates = {Phrase("DAGs"): (SearchResult(_dag_title(dag), links.dag(dag.dag_id)) for dag in dags)}
    if terms:
        assets = [declared.asset for declared in ctx.assets()] if ctx.may(Permission.BROWSE) else []
        candidates[Phrase("Tasks")] = (result for dag in dags for result in _task_results(view, dag, terms))
        candidates[Phrase("Assets")] = (SearchResult(asset.title, links.asset(asset.uri)) for asset in assets)
        candidates[Phrase("Actions")] = (result for dag in dags for result in _action_results(view, dag))
    candidates[Phrase("Pages")] = (SearchResult(title, path) for path, title in pages.items())

    def matches(result: SearchResult) -> bool:
        title = f"{result.title} {view.i18n.to_text(result.title)}".casefold()
        has_all = all(term in f"{title} {result.dag_id.casefold()}" for term in terms)
        return has_all and (not terms or any(term in title for term in terms))

    # The extra result tells the template that there are more.
    groups = {title: list(islice(filter(matches, found), MAX_PER_GROUP + 1)) for title, found in candidates.items()}
    return view.render("dialogs/search.html", groups=groups, max_per_group=MAX_PER_GROUP)


def _dag_title(dag: Dag) -> str:
    return " ".join(dict.fromkeys([dag.dag_id, dag.spec.display_name or dag.dag_id]))


def _task_results(view: View, dag: Dag, terms: list[str]) -> Iterator[SearchResult]:
    for task_id in view.ctx.graph(dag).tasks:
        if any(term in task_id.casefold() for term in terms):
            yield SearchResult(task_id, links.dag(dag.dag_id, task=task_id), dag.dag_id)


def _action_results(view: View, dag: Dag) -> Iterator[SearchResult]:
    dag_id = dag.dag_id
    if view.ctx.may(Permission.TRIGGER, dag):
        yield SearchResult(Phrase("Trigger {dag}", dag=dag_id), links.dag(dag_id, "trigger"), is_action=True)
    if view.ctx.may(Permission.EDIT, dag):
        yield SearchResult(Phrase("Re-run failed in {dag}", dag=dag_id), links.to("/rerun", dag=dag_id), is_action=True)
        if run_creation.has_time_schedule(dag):
            yield SearchResult(Phrase("Backfill {dag}", dag=dag_id), links.to("/backfill", dag=dag_id), is_action=True)
        if dag.paused:
            yield SearchResult(Phrase("Unpause {dag}", dag=dag_id), links.dag(dag_id, "unpause"), is_action=True)
        else:
            yield SearchResult(Phrase("Pause {dag}", dag=dag_id), links.to("/pause", dag=dag_id), is_action=True)
