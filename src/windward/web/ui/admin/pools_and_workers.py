"""The Admin pages for pools, and for servers and workers."""

import socket
from collections import Counter
from typing import NamedTuple

from fastapi import Response

from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.i18n import Phrase
from windward.model.nodes import Node, NodeKind
from windward.model.records import Pool
from windward.model.states import TaskState
from windward.protocol.commands import SetPool
from windward.queries import etags, lookups, runs
from windward.web.ui.admin import sections
from windward.web.ui.components.forms import EditForm, paginate
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()


class NodeRow(NamedTuple):
    """A server or a worker in the table."""

    node: Node
    #: The task state whose icon to show.
    icon_state: str
    status: str
    task_count: int


@router.page("/admin/pools", Permission.BROWSE)
def list_pools(view: CurrentView) -> Response:
    pools = view.ctx.pools()
    page, undefined = sections.page_of_names(view, sorted(pools)), sections.undefined_names(view, "pool", list(pools))
    usage = view.ctx.usage_by_pool()
    return sections.render_section(view, "pools", page=page, pools=pools, usage=usage, undefined=undefined)


@router.action("/admin/pools/edit", Permission.OPERATE)
def edit_pool(view: CurrentView) -> Response:
    form, name = view.form, view.form.raw("id")
    stored = view.ctx.pools().get(name)
    if name and not stored and not form.posted:
        raise NotFoundError(Phrase("There is no pool '{name}'.", name=name[:250]))
    current = stored or Pool(name=name, slots=1)
    etag = etags.pool_etag(view.ctx.tx, stored) if stored else None
    edit = EditForm(form, etag, {"description": view.mask(current.description)})
    with form.catch_errors():
        if form.is_confirmed():
            form.required("slots")
            command = SetPool(
                etag=edit.checked_etag() if name else None,
                expect=None if name else "new",
                name=name or form.required("name"),
                slots=form.number("slots"),
                description=edit.unmasked("description", current.description),
                include_deferred=form.flag("include_deferred"),
            )
            view.ctx.send(command)
            return view.redirect(Phrase("Saved {name}.", name=command.name))
    return view.render("dialogs/pool.html", edit=edit, current=current)


@router.action("/admin/pools/delete", Permission.OPERATE)
def delete_pool(view: CurrentView) -> Response:
    return sections.delete_form(view, "pool", lambda name: view.ctx.send(SetPool(name, None)))


@router.page("/admin/workers", Permission.BROWSE)
def list_workers(view: CurrentView) -> Response:
    tx, app = view.ctx.tx, view.app
    nodes = lookups.list_nodes(tx)
    if not app.store.backend.is_shared:  # On SQLite the only server is not in the node table.
        local_server = Node(
            id="",
            kind=NodeKind.SERVER,
            name=socket.gethostname(),
            started_at=app.started_at,
            url=app.settings.base_url,
        )
        nodes.insert(0, lookups.NodeStatus(local_server, view.ctx.now, app.heartbeat_age, is_leader=True, proof=None))
    names, holders = {status.node.id: status.node.name for status in nodes}, lookups.lease_holders(tx)
    active = [
        (run, task, holders.get(task.key, ""))
        for run, task in runs.instances_holding_slots(tx)
        if task.state in (TaskState.QUEUED, TaskState.RUNNING)
    ]
    counts = Counter(holder for *_, holder in active)
    shown = [(run, task, names.get(holder) if holder is not None else None) for run, task, holder in active]
    rows = [
        NodeRow(status.node, *_describe_node(view, status), counts[status.node.id])
        for status in nodes
        if status.node.kind is not NodeKind.POD
    ]
    return sections.render_section(view, "workers", nodes=rows, page=paginate(view.form, shown, sections.ROWS))


def _describe_node(view: View, status: lookups.NodeStatus) -> tuple[str, str]:
    """Return the task state whose icon stands for a node's health, and a label for it."""
    is_server = status.node.kind is NodeKind.SERVER
    limit = view.app.settings.scheduler.lease_timeout if is_server else lookups.HEARTBEAT_TIMEOUT.total_seconds()
    if status.heartbeat_age.total_seconds() > limit:
        return "failed", Phrase("No heartbeat since {time}", time=status.seen_at)
    if is_server:
        return ("running", Phrase("Leader")) if status.is_leader else ("scheduled", Phrase("Standby"))
    return ("up_for_retry", Phrase("Draining")) if status.node.draining else ("running", Phrase("Accepting tasks"))
