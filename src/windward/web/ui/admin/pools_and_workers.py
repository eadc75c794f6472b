"""The servers and workers, and what each is running."""

import socket
from collections import Counter
from typing import NamedTuple

from fastapi import Response

from windward.model.access import Right
from windward.model.fleet import Node, NodeKind
from windward.model.phrases import Phrase
from windward.model.states import TaskState
from windward.store import nodes, runs
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.paging import window
from windward.web.pages.view import View, Viewing, routes

router = routes()


class Row(NamedTuple):
    node: Node
    #: As a task's state, for its mark.
    look: str
    standing: str
    processes: int


@router.get("/admin/workers")
@needs(Right.BROWSE)
def workers(view: Viewing) -> Response:
    tx, site = view.visit.tx, view.site
    every = nodes.listing(tx)
    if not site.store.backend.is_shared:  # Its one server has no row.
        own = Node(
            id="",
            kind=NodeKind.SERVER,
            name=socket.gethostname(),
            started_at=site.started_at,
            url=site.settings.base_url,
        )
        every.insert(0, nodes.Seen(own, view.visit.now, site.silence, schedules=True, proof=None))
    names, holders = {each.node.id: each.node.name for each in every}, nodes.holders(tx)
    at_work = [
        (run, task, holders.get(task.key, ""))
        for run, task in runs.holding_places(tx)
        if task.state in (TaskState.QUEUED, TaskState.RUNNING)
    ]
    counts = Counter(holder for *_, holder in at_work)
    shown = [(run, task, names.get(holder) if holder is not None else None) for run, task, holder in at_work]
    rows = [
        Row(each.node, *_standing(view, each), counts[each.node.id])
        for each in every
        if each.node.kind is not NodeKind.POD
    ]
    return sections.render(view, "workers", nodes=rows, page=window(view.form, shown, 100))


def _standing(view: View, seen: nodes.Seen) -> tuple[str, str]:
    is_server = seen.node.kind is NodeKind.SERVER
    limit = view.site.settings.scheduler.lease_timeout if is_server else nodes.SILENT_AFTER.total_seconds()
    if seen.silence.total_seconds() > limit:
        return "failed", Phrase("Silent since {time}", time=seen.at)
    if is_server:
        return ("running", Phrase("Schedules")) if seen.schedules else ("scheduled", Phrase("Stands by"))
    return ("up_for_retry", Phrase("Draining")) if seen.node.draining else ("running", Phrase("Takes tasks"))
