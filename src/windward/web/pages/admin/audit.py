"""The audit log, whole or of one DAG."""

from fastapi import Response

from windward.model.access import Right
from windward.store import listings
from windward.store.listings import AuditEntry
from windward.store.search import Is, Search
from windward.web.guard import needs
from windward.web.pages import dag_page
from windward.web.pages.admin import sections
from windward.web.pages.focus import Focus
from windward.web.pages.paging import Window
from windward.web.pages.view import View, Viewing, routes

router = routes()

ROWS = 100


@router.get("/admin/audit")
@needs(Right.ADMINISTER)
def audit(view: Viewing) -> Response:
    return sections.render(view, "audit", dag=None, page=_entries(view, Search()))


@router.get("/dags/{dag_id}/audit")
@needs(Right.ADMINISTER)
def audit_of_dag(view: Viewing, dag_id: str) -> Response:
    return dag_page.render(view, Focus.of(view, dag_id), "audit", page=_entries(view, Search.of(dag_id=dag_id)))


def _entries(view: View, search: Search) -> Window[AuditEntry]:
    actor, text, skip = view.form.text("actor")[:250], view.form.text("q")[:250], view.form.offset("skip")
    if actor:
        search = search.where("owner", Is.EQUAL, actor)
    found = listings.audit_entries(view.visit.tx, Search(search.tests, ["-id"], ROWS, skip), text)
    return Window(found.rows, skip, found.total, ROWS)
