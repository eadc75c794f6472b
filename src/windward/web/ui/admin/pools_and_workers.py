"""Pools: who has each slot, and who waits for one."""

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
from windward.web.core.security import requires
from windward.web.ui.admin import sections
from windward.web.ui.components.forms import EditForm, paginate
from windward.web.ui.view import GET_AND_POST, CurrentView, View, ui_router

router = ui_router()


@router.get("/admin/pools")
@requires(Permission.BROWSE)
def list_pools(view: CurrentView) -> Response:
    every = view.ctx.pools()
    page = paginate(view.form, [every[name] for name in sections.filter_names(view, sorted(every))], 100)
    return sections.render_section(
        view,
        "pools",
        page=page,
        usage=view.ctx.usage_by_pool(),
        undefined=sections.undefined_names(view, "pool", list(every)),
    )


@router.api_route("/admin/pools/edit", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def edit(view: CurrentView) -> Response:
    form, name = view.form, view.form.raw("id")
    stored = view.ctx.pools().get(name)
    if name and not stored and not form.posted:
        raise NotFoundError(Phrase("There is no pool '{name}'.", name=name[:250]))
    current = stored or Pool(name=name, slots=1)
    etag = etags.pool_etag(view.ctx.tx, stored) if stored else None
    edit = EditForm(form, etag, {"description": view.masked(current.description)})
    with form.attempt():
        if form.confirms():
            form.needed("slots")
            command = SetPool(
                etag=edit.checked_etag() if name else None,
                expect=None if name else "new",
                name=name or form.needed("name"),
                slots=form.number("slots"),
                description=edit.unmasked("description", current.description),
                include_deferred=form.flag("include_deferred"),
            )
            view.ctx.send(command)
            return view.done(Phrase("Saved {name}.", name=command.name))
    return view.page("sheets/pool.html", edit=edit, current=current)


@router.api_route("/admin/pools/delete", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def delete(view: CurrentView) -> Response:
    return sections.delete_form(view, "pool", lambda name: view.ctx.send(SetPool(name, None)))


workers_router = ui_router()


class Row(NamedTuple):
    node: Node
    #: As a task's state, for its mark.
    look: str
    standing: str
    processes: int


@workers_router.get("/admin/workers")
@requires(Permission.BROWSE)
def list_workers(view: CurrentView) -> Response:
    tx, app = view.ctx.tx, view.app
    every = lookups.list_nodes(tx)
    if not app.store.backend.is_shared:  # Its one server has no row.
        own = Node(
            id="",
            kind=NodeKind.SERVER,
            name=socket.gethostname(),
            started_at=app.started_at,
            url=app.settings.base_url,
        )
        every.insert(0, lookups.NodeStatus(own, view.ctx.now, app.heartbeat_age, is_leader=True, proof=None))
    names, holders = {each.node.id: each.node.name for each in every}, lookups.lease_holders(tx)
    at_work = [
        (run, task, holders.get(task.key, ""))
        for run, task in runs.instances_holding_slots(tx)
        if task.state in (TaskState.QUEUED, TaskState.RUNNING)
    ]
    counts = Counter(holder for *_, holder in at_work)
    shown = [(run, task, names.get(holder) if holder is not None else None) for run, task, holder in at_work]
    rows = [
        Row(each.node, *_standing(view, each), counts[each.node.id])
        for each in every
        if each.node.kind is not NodeKind.POD
    ]
    return sections.render_section(view, "workers", nodes=rows, page=paginate(view.form, shown, 100))


def _standing(view: View, seen: lookups.NodeStatus) -> tuple[str, str]:
    is_server = seen.node.kind is NodeKind.SERVER
    limit = view.app.settings.scheduler.lease_timeout if is_server else lookups.HEARTBEAT_TIMEOUT.total_seconds()
    if seen.silence.total_seconds() > limit:
        return "failed", Phrase("Silent since {time}", time=seen.at)
    if is_server:
        return ("running", Phrase("Schedules")) if seen.is_leader else ("scheduled", Phrase("Stands by"))
    return ("up_for_retry", Phrase("Draining")) if seen.node.draining else ("running", Phrase("Takes tasks"))
