"""Pools."""

from typing import Annotated, Any

from msgspec.structs import asdict
from pydantic import BaseModel, Field

from windward.model import records
from windward.model.access import Right
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.ids import MAX_ID_LENGTH
from windward.model.states import SUSPENDED, TaskState
from windward.protocol.commands import SetPool
from windward.protocol.requests import Expect
from windward.scheduler.reading import occupancy
from windward.store import etags
from windward.store.search import Search
from windward.web.api import bulk, updates
from windward.web.api.searching import Listing, page_of, patterns
from windward.web.api.shapes import Body, Counted, Mask, Whole, routes
from windward.web.guard import Visiting, needs
from windward.web.masked_edits import restore
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Pools")

_POOLS = Listing(patterns(pool_name="name"), order="name", id="name", pool="name").from_query()

Slots = Annotated[Whole, Field(ge=-1, description="-1 is no limit.")]


class Pool(BaseModel):
    name: str
    slots: int
    description: str | None
    include_deferred: bool
    occupied_slots: int
    running_slots: int
    queued_slots: int
    scheduled_slots: int
    deferred_slots: int
    open_slots: int
    team_name: None = None


class Pools(Counted):
    pools: list[Pool]


class PoolBody(Body):
    name: str
    slots: Slots
    description: str | None = None
    include_deferred: bool = False
    team_name: None = None


class PoolPatch(Body):
    pool: str | None = Field(None, description="Its name, which cannot change.")
    name: str | None = Field(None, description="The same.")
    slots: Slots | None = None
    description: str | None = None
    include_deferred: bool | None = None
    team_name: None = None


@router.get("/pools")
@needs(Right.BROWSE)
def get_pools(visit: Visiting, search: Search = _POOLS) -> Pools:
    usage = visit.usage()
    page = page_of((_described(visit, each, usage[name]) for name, each in visit.pools().items()), search)
    return Pools(pools=page.rows, total_entries=page.total)


@router.post("/pools", status_code=201)
@needs(Right.OPERATE)
def post_pool(visit: Visiting, body: PoolBody) -> Pool:
    visit.send(_created(body, "new"))
    return get_pool(visit, body.name)


@router.patch("/pools")
@needs(Right.OPERATE)
def bulk_pools(visit: Visiting, body: bulk.Bulk[PoolBody]) -> bulk.Outcomes:
    return bulk.of_named(
        visit,
        body,
        name_of=lambda each: each.name,
        known=lambda: list(visit.pools()),
        created=_created,
        updated=lambda each, mask: _updated(visit, each.name, each.changes(mask)),
        deleted=lambda name: SetPool(name, None),
    )


@router.get("/pools/{pool_name:path}")
@needs(Right.BROWSE)
def get_pool(visit: Visiting, pool_name: str) -> Pool:
    return _described(visit, _named(visit, pool_name), visit.usage()[pool_name])


@router.patch("/pools/{pool_name:path}")
@needs(Right.OPERATE)
def patch_pool(visit: Visiting, pool_name: str, body: PoolPatch, update_mask: Mask = None) -> Pool:
    if body.pool not in (None, pool_name) or body.name not in (None, pool_name):
        raise WindwardError("The name in the body is not the one in the path. A pool cannot be renamed.")
    updates.send(visit, lambda: _updated(visit, pool_name, body.changes(update_mask)))
    return get_pool(visit, pool_name)


@router.delete("/pools/{pool_name:path}", status_code=204)
@needs(Right.OPERATE)
def delete_pool(visit: Visiting, pool_name: str) -> None:
    visit.send(SetPool(pool_name, None))


def _named(visit: Visit, name: str) -> records.Pool:
    if name not in (pools := visit.pools()):
        raise NotFoundError(f"There is no pool {name[:MAX_ID_LENGTH]!r}. {suggestion(name, pools)}".strip())
    return pools[name]


def _created(body: PoolBody, expect: Expect = None) -> SetPool:
    return SetPool(body.name, body.slots, body.description or "", expect, body.include_deferred)


def _updated(visit: Visit, name: str, changes: dict[str, Any]) -> SetPool:
    given = {key: value for key, value in changes.items() if value is not None or key == "description"}
    stored = _named(visit, name)
    pool = asdict(stored) | given
    description = stored.description
    if "description" in given:
        description = restore(given["description"] or "", shown(visit, description), description)
    etag = etags.of_pool(visit.tx, stored)
    return SetPool(name, pool["slots"], description, "existing", pool["include_deferred"], etag)


def _described(visit: Visit, pool: records.Pool, usage: occupancy.Usage) -> Pool:
    return Pool(
        name=pool.name,
        slots=pool.slots,
        description=shown(visit, pool.description) or None,
        include_deferred=pool.include_deferred,
        occupied_slots=usage.occupied,
        running_slots=usage.slots[TaskState.RUNNING],
        queued_slots=usage.slots[TaskState.QUEUED],
        scheduled_slots=usage.slots[TaskState.SCHEDULED],
        deferred_slots=sum(usage.slots[state] for state in SUSPENDED - {TaskState.UP_FOR_RESCHEDULE}),
        open_slots=occupancy.open_slots(pool, usage),
    )
