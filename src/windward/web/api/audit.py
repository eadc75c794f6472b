"""The audit log."""

from datetime import datetime

from pydantic import BaseModel

from windward.model.access import Right
from windward.model.errors import NotFoundError
from windward.store import listings, runs
from windward.store.search import Is, Search
from windward.web.api.searching import Filter, Listing, among, equal, patterns, unsupported
from windward.web.api.shapes import Counted, Key, Moment, routes
from windward.web.guard import Visiting, needs
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Audit log")

_NAMES = ("dag_id", "task_id", "run_id", "owner", "event")
_ENTRIES = Listing(
    *map(equal, _NAMES),
    patterns(*_NAMES),
    among("included_events", field="event"),
    [Filter("excluded_events", "event", Is.NOT_AMONG, list[str])],
    [Filter("before", "when", Is.LT, Moment), Filter("after", "when", Is.GT, Moment)],
    order=" ".join(("id", "when", "extra", "logical_date", *_NAMES)),
    event_log_id="id",
    dttm="when",
).from_query()


class EventLog(BaseModel):
    event_log_id: int
    when: datetime
    owner: str
    event: str
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    extra: str
    map_index: None = None
    try_number: None = None
    logical_date: datetime | None
    dag_display_name: str | None
    task_display_name: str | None


class EventLogs(Counted):
    event_logs: list[EventLog]


@router.get("/eventLogs", dependencies=[unsupported("map_index", "try_number", why="an entry is of no one attempt")])
@needs(Right.ADMINISTER)
def get_event_logs(visit: Visiting, search: Search = _ENTRIES) -> EventLogs:
    """Every change, and who made it."""
    page = listings.audit_entries(visit.tx, search)
    found = [
        EventLog(
            event_log_id=each.id,
            when=each.at,
            owner=each.actor,
            event=each.event,
            dag_id=each.dag_id,
            run_id=each.run_id,
            task_id=each.task_id,
            extra=shown(visit, each.detail),
            logical_date=_logical_date(visit, each),
            dag_display_name=each.dag_id and visit.title_of(each.dag_id),
            task_display_name=_task_display_name(visit, each),
        )
        for each in page.rows
    ]
    return EventLogs(event_logs=found, total_entries=page.total)


@router.get("/eventLogs/{event_log_id}")
@needs(Right.ADMINISTER)
def get_event_log(visit: Visiting, event_log_id: Key) -> EventLog:
    if not (found := get_event_logs(visit, Search.of(id=event_log_id)).event_logs):
        raise NotFoundError(f"The audit log has no entry {event_log_id}.")
    return found[0]


def _logical_date(visit: Visit, entry: listings.AuditEntry) -> datetime | None:
    if not entry.dag_id or not entry.run_id:
        return None
    run = runs.named(visit.tx, entry.dag_id, entry.run_id)
    return run.logical_date if run else None


def _task_display_name(visit: Visit, entry: listings.AuditEntry) -> str | None:
    if not entry.dag_id or not entry.task_id:
        return None
    dag = visit.find_dag(entry.dag_id)
    task = visit.graph(dag).tasks.get(entry.task_id) if dag else None
    return task.display_name if task and task.display_name else entry.task_id
