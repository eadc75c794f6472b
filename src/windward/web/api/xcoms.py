"""Routes for XComs."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Query
from msgspec.structs import replace
from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError
from windward.model.loops import Position
from windward.model.records import UNMAPPED, Run, TaskKey, stored_secrets
from windward.protocol import values
from windward.protocol.commands import SetXCom
from windward.protocol.task_api import XComRow
from windward.protocol.wire import Secrets
from windward.queries import listings, lookups, masking
from windward.queries.listings import Op, Search
from windward.server import xcom_storage
from windward.web.api.common import TASK, Body, Collection, Int32, Listing, api_router
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx

router = api_router("XComs")

_ENTRIES = (
    Listing("key dag_id run_id task_id map_index timestamp run_after", default="dag_id task_id run_id map_index key")
    .equal(str, xcom_key="key")
    .equal(Int32, "map_index", map_index_filter="map_index")
    .patterns("run_id", "task_id", "dag_display_name", xcom_key="key")
    .ranges("logical_date", "run_after")
    .from_query()
)
_ENTRY_PATH = TASK + "/xcomEntries/{xcom_key:path}"


class XComEntry(BaseModel):
    """An XCom without its value."""

    key: str
    timestamp: datetime
    logical_date: datetime | None
    run_after: datetime
    map_index: int
    #: To name its task instance in a request, give this as the map index. It differs from `map_index` only in a loop.
    instance_index: int
    task_id: str
    dag_id: str
    run_id: str
    dag_display_name: str
    task_display_name: str


class XCom(XComEntry):
    """An XCom with its value, masked."""

    value: Any


class XComEntries(Collection):
    xcom_entries: list[XComEntry]


class XComPatch(Body):
    """A new value for an XCom."""

    value: Any
    map_index: Int32 = UNMAPPED


class NewXCom(XComPatch):
    """An XCom to create."""

    key: str


@router.get(TASK + "/xcomEntries", Permission.READ)
def get_xcom_entries(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, search: Search = _ENTRIES) -> XComEntries:
    """List XComs without their values. `~` as the id of the DAG, the run or the task stands for every one."""
    search = _resolve_display_names(ctx, ctx.narrow_to_dag(search, dag_id))
    for field, wanted in (("run_id", dag_run_id), ("task_id", task_id)):
        if wanted != ANY:
            search = search.where(field, Op.EQUAL, wanted)
    page = listings.xcoms(ctx.tx, _without_secret_keys(ctx, search))
    keys = masking.xcom_keys(ctx, page.rows)
    entries = [_entry_response(ctx, row, key) for row, key in zip(page.rows, keys, strict=True)]
    return XComEntries(xcom_entries=entries, total_entries=page.total)


@router.post(TASK + "/xcomEntries", Permission.EDIT, status_code=201)
def create_xcom_entry(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, body: NewXCom) -> XCom:
    command = _delete_command(ctx, dag_id, dag_run_id, task_id, body.map_index, body.key)
    _send_value(ctx, replace(command, value=_encode(body.value), expect="new"))
    return get_xcom_entry(ctx, dag_id, dag_run_id, task_id, body.key, body.map_index)


@router.get(_ENTRY_PATH, Permission.READ)
def get_xcom_entry(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    xcom_key: str,
    map_index: Int32 = UNMAPPED,
    stringify: bool = False,
    deserialize: Annotated[bool, Query(description="Has no effect: the value is always plain JSON.")] = False,
) -> XCom:
    """Return an XCom as plain JSON, masked. A date is text, a tuple or a set is a list, and bytes are base64."""
    entry, row = _find_xcom(ctx, dag_id, dag_run_id, task_id, map_index, xcom_key)
    value, [key] = masking.mask_xcom(ctx, row, entry.key), masking.xcom_keys(ctx, [entry])
    shown = str(value) if stringify and value is not None else value
    return XCom(**dict(_entry_response(ctx, entry, key)), value=shown)


@router.patch(_ENTRY_PATH, Permission.EDIT)
def update_xcom_entry(ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, xcom_key: str, body: XComPatch) -> XCom:
    """Replace an XCom's value. Any part that is sent back as `***` keeps its value."""
    command = _delete_command(ctx, dag_id, dag_run_id, task_id, body.map_index, xcom_key)
    _, row = _find_xcom(ctx, dag_id, dag_run_id, task_id, body.map_index, xcom_key)
    plain = _encode(body.value)
    value = masking.edited_xcom(ctx, row, command.key, body.value) or plain
    _send_value(ctx, replace(command, value=value))
    return get_xcom_entry(ctx, dag_id, dag_run_id, task_id, xcom_key, body.map_index)


@router.delete(_ENTRY_PATH, Permission.EDIT)
def delete_xcom_entry(
    ctx: Ctx, dag_id: str, dag_run_id: str, task_id: str, xcom_key: str, map_index: Int32 = UNMAPPED
) -> None:
    ctx.send(_delete_command(ctx, dag_id, dag_run_id, task_id, map_index, xcom_key))


def _without_secret_keys(ctx: Ctx, search: Search) -> Search:
    """Keep a search by key from matching keys that hold a secret, which it could reveal letter by letter."""
    if all(criterion.field != "key" for criterion in search.criteria):
        return search
    matches = listings.xcoms(ctx.tx, Search(search.where("sealed", Op.EQUAL, True).criteria, limit=2**31 - 1)).rows
    encrypted = list({entry.key: entry for entry in matches}.values())
    shown = masking.xcom_keys(ctx, encrypted)
    secret = {entry.key for entry, key in zip(encrypted, shown, strict=True) if key != entry.key}
    return search.where("key", Op.NOT_AMONG, secret) if secret else search


def _resolve_display_names(ctx: RequestContext, search: Search) -> Search:
    """Replace filters on a DAG's display name, which the database cannot search, with one on DAG ids."""
    by_name, rest = search.split({"dag_display_name"})
    if not by_name.criteria:
        return search
    names = {dag.dag_id: {"dag_display_name": ctx.display_name(dag.dag_id)} for dag in ctx.dags()}
    return rest.where("dag_id", Op.AMONG, [dag_id for dag_id in names if by_name.matches(names[dag_id])])


def _delete_command(ctx: RequestContext, dag_id: str, run_id: str, task_id: str, map_index: int, key: str) -> SetXCom:
    """Return the command that deletes an XCom. With a value added, the same command sets it."""
    dag_id = ctx.dag(dag_id, Permission.EDIT).dag_id
    run = ctx.run(dag_id, run_id)
    task = _task_key(ctx, run, task_id, map_index)
    key = masking.stored_xcom_key(ctx, task, key)
    own_secrets = masking.xcom_secrets(ctx, task, key)
    return SetXCom(
        dag_id=dag_id,
        run_id=run_id,
        task_id=task_id,
        map_index=task.map_index,
        key=key,
        value=None,
        expect="existing",
        secrets=Secrets([*own_secrets, *stored_secrets(run.conf)]),
    )


def _send_value(ctx: RequestContext, command: SetXCom) -> None:
    """Send a command that sets an XCom, after writing a large value to object storage."""
    app, run_secrets = ctx.app, stored_secrets(ctx.run(command.dag_id, command.run_id).conf)
    with xcom_storage.offload_command(app.store, app.settings, ctx.masker, command, run_secrets) as offloaded:
        ctx.send(offloaded)


def _encode(value: Any) -> bytes:
    try:
        # Encoding escapes our own type tags, so that nobody can make a task import a class by naming it.
        return values.encode(value)
    except values.UnencodableError as error:
        raise WindwardError(f"The value cannot be stored: {error}.") from None


def _task_key(ctx: RequestContext, run: Run, task_id: str, map_index: int) -> TaskKey:
    """Return the key of the instance that a request names. In a loop, a plain map index means the latest iteration."""
    if task_id in ctx.graph(run).gates:
        return lookups.get_instance(ctx.tx, run, task_id, map_index)[0].key
    return TaskKey(run.id, task_id, map_index)


def _find_xcom(
    ctx: RequestContext, dag_id: str, run_id: str, task_id: str, map_index: int, key: str
) -> tuple[listings.XComEntry, XComRow]:
    task = _task_key(ctx, ctx.run(dag_id, run_id), task_id, map_index)
    stored_key = masking.stored_xcom_key(ctx, task, key)
    entries = listings.xcoms(ctx.tx, Search.of(**task._asdict(), key=stored_key)).rows
    row = ctx.xcom(task, stored_key) if entries else None
    if not row:
        raise NotFoundError(f"Task {task_id!r} has no XCom {key[:250]!r} at map index {map_index} in run {run_id}.")
    return entries[0], row


def _entry_response(ctx: RequestContext, entry: listings.XComEntry, masked_key: str) -> XComEntry:
    run, task_id = entry.run, entry.task.task_id
    spec = ctx.graph(run).tasks.get(task_id)
    return XComEntry(
        key=masked_key,
        timestamp=entry.created_at,
        logical_date=run.logical_date,
        run_after=run.run_after,
        map_index=Position.of(entry.task.map_index).map_index,
        instance_index=entry.task.map_index,
        task_id=task_id,
        dag_id=run.dag_id,
        run_id=run.run_id,
        dag_display_name=ctx.display_name(run.dag_id),
        task_display_name=(spec and spec.display_name) or task_id,
    )
