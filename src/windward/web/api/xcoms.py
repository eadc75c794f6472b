"""XComs."""

import dataclasses
from datetime import datetime
from typing import Annotated, Any

from fastapi import Query
from msgspec.structs import replace
from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import UNMAPPED, TaskKey, stored_secrets
from windward.protocol import values
from windward.protocol.commands import SetXCom
from windward.protocol.task_api import XComRow
from windward.protocol.wire import Secrets
from windward.queries import listings, masking
from windward.queries.listings import Op, Search
from windward.server import xcom_storage
from windward.web.api.common import TASK, Body, Counted, Int32, Listing, api_router, equal, matches, patterns, ranges
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("XComs")

_ENTRIES = Listing(
    equal("xcom_key", field="key"),
    equal("map_index", Int32),
    equal("map_index_filter", Int32, "map_index"),
    patterns("run_id", "task_id", "dag_display_name", xcom_key="key"),
    ranges("logical_date", "run_after"),
    order="key dag_id run_id task_id map_index timestamp run_after",
    default="dag_id task_id run_id map_index key",
).from_query()
_ONE = TASK + "/xcomEntries/{xcom_key:path}"


class Entry(BaseModel):
    key: str
    timestamp: datetime
    logical_date: datetime | None
    run_after: datetime
    map_index: int
    task_id: str
    dag_id: str
    run_id: str
    dag_display_name: str
    task_display_name: str


class XCom(Entry):
    value: Any


class Entries(Counted):
    xcom_entries: list[Entry]


class XComPatch(Body):
    value: Any
    map_index: Int32 = UNMAPPED


class NewXCom(XComPatch):
    key: str


@router.get(TASK + "/xcomEntries")
@requires(Permission.READ)
def get_xcom_entries(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, search: Search = _ENTRIES) -> Entries:
    """Without their values. `~` as the id of the DAG, the run or the task stands for every one."""
    search = _by_title(ctx, ctx.narrow_to_dag(search, dag_id))
    for field, wanted in (("run_id", dag_run_id), ("task_id", task_id)):
        if wanted != ANY:
            search = search.where(field, Op.EQUAL, wanted)
    page = listings.xcoms(ctx.tx, search)
    keys = masking.xcom_keys(ctx, page.rows)
    entries = [_entry(ctx, row, key) for row, key in zip(page.rows, keys, strict=True)]
    return Entries(xcom_entries=entries, total_entries=page.total)


@router.post(TASK + "/xcomEntries", status_code=201)
@requires(Permission.EDIT)
def create_xcom_entry(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, body: NewXCom) -> XCom:
    command = _command(ctx, dag_id, dag_run_id, task_id, body.map_index, body.key)
    _set(ctx, replace(command, value=_encoded(body.value), expect="new"))
    return get_xcom_entry(ctx, dag_id, dag_run_id, task_id, body.key, body.map_index)


@router.get(_ONE)
@requires(Permission.READ)
def get_xcom_entry(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    xcom_key: str,
    map_index: Int32 = UNMAPPED,
    stringify: bool = False,
    deserialize: Annotated[bool, Query(description="Either way, the value is plain JSON.")] = False,
) -> XCom:
    """The value is plain JSON, with secrets masked: a date is text, a tuple or a set a list, and bytes are base64."""
    entry, row = _found(ctx, dag_id, dag_run_id, task_id, map_index, xcom_key)
    value, [key] = masking.mask_xcom(ctx, row, entry.key), masking.xcom_keys(ctx, [entry])
    return XCom(**dict(_entry(ctx, entry, key)), value=str(value) if stringify and value is not None else value)


@router.patch(_ONE)
@requires(Permission.EDIT)
def update_xcom_entry(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, xcom_key: str, body: XComPatch) -> XCom:
    """Whatever is sent back as `***` keeps its value."""
    command = _command(ctx, dag_id, dag_run_id, task_id, body.map_index, xcom_key)
    _, row = _found(ctx, dag_id, dag_run_id, task_id, body.map_index, xcom_key)
    plain = _encoded(body.value)
    value = masking.edited_xcom(ctx, row, command.key, body.value) or plain
    _set(ctx, replace(command, value=value))
    return get_xcom_entry(ctx, dag_id, dag_run_id, task_id, xcom_key, body.map_index)


@router.delete(_ONE, status_code=204)
@requires(Permission.EDIT)
def delete_xcom_entry(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, xcom_key: str, map_index: Int32 = UNMAPPED
) -> None:
    ctx.send(_command(ctx, dag_id, dag_run_id, task_id, map_index, xcom_key))


def _by_title(ctx: RequestContext, search: Search) -> Search:
    """A display name is in its DAG's spec, where the database cannot search it."""
    if not (tests := [test for test in search.tests if test.field == "dag_display_name"]):
        return search
    titles = {dag.dag_id: ctx.display_name(dag.dag_id) for dag in ctx.dags()}
    dag_ids = [dag_id for dag_id, title in titles.items() if all(matches(title, test) for test in tests)]
    rest = dataclasses.replace(search, tests=[test for test in search.tests if test not in tests])
    return rest.where("dag_id", Op.AMONG, dag_ids)


def _command(ctx: RequestContext, dag_id: str, run_id: str, task_id: str, map_index: int, key: str) -> SetXCom:
    """With no value yet, so as it stands it deletes."""
    dag_id = ctx.dag(dag_id, Permission.EDIT).dag_id
    run = ctx.run(dag_id, run_id)
    task = TaskKey(run.id, task_id, map_index)
    key = masking.stored_xcom_key(ctx, task, key)
    held = masking.xcom_secrets(ctx, task, key)
    return SetXCom(
        dag_id=dag_id,
        run_id=run_id,
        task_id=task_id,
        map_index=map_index,
        key=key,
        value=None,
        expect="existing",
        secrets=Secrets([*held, *stored_secrets(run.conf)]),
    )


def _set(ctx: RequestContext, command: SetXCom) -> None:
    app, of_run = ctx.app, stored_secrets(ctx.run(command.dag_id, command.run_id).conf)
    with xcom_storage.offload_command(app.store, app.settings, ctx.masker, command, of_run) as to_send:
        ctx.send(to_send)


def _encoded(value: Any) -> bytes:
    try:
        # Encoding escapes our own type tags, so that nobody can make a task import a class by naming it.
        return values.encode(value)
    except values.UnencodableError as error:
        raise WindwardError(f"The value cannot be stored: {error}.") from None


def _found(
    ctx: RequestContext, dag_id: str, run_id: str, task_id: str, map_index: int, key: str
) -> tuple[listings.XComEntry, XComRow]:
    task = TaskKey(ctx.run(dag_id, run_id).id, task_id, map_index)
    stored_key = masking.stored_xcom_key(ctx, task, key)
    entries = listings.xcoms(ctx.tx, Search.of(**task._asdict(), key=stored_key)).rows
    row = ctx.xcom(task, stored_key) if entries else None
    if not row:
        raise NotFoundError(f"Task {task_id!r} has no XCom {key[:250]!r} at map index {map_index} in run {run_id}.")
    return entries[0], row


def _entry(ctx: RequestContext, found: listings.XComEntry, shown_key: str) -> Entry:
    run, task_id = found.run, found.task.task_id
    spec = ctx.graph(run).tasks.get(task_id)
    return Entry(
        key=shown_key,
        timestamp=found.created_at,
        logical_date=run.logical_date,
        run_after=run.run_after,
        map_index=found.task.map_index,
        task_id=task_id,
        dag_id=run.dag_id,
        run_id=run.run_id,
        dag_display_name=ctx.display_name(run.dag_id),
        task_display_name=(spec and spec.display_name) or task_id,
    )
