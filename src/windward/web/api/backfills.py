"""Backfills."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from windward.model import records
from windward.model.access import Permission
from windward.model.records import Reprocess
from windward.protocol.commands import BackfillRequest, CreateBackfill, UpdateBackfill
from windward.queries import backfills as backfill_orders
from windward.queries import plans
from windward.queries.backfills import backfill_status
from windward.queries.listings import Search
from windward.store import backfills
from windward.web.api.common import Body, Counted, Int32, Key, Listing, UtcDatetime, api_router, paginate
from windward.web.core.context import ANY, RequestContext
from windward.web.core.masking import mask_value
from windward.web.core.security import Ctx, requires

router = api_router("Backfills")

_BACKFILLS = Listing(order="id").from_query()
_REPROCESS = {"none": Reprocess.MISSING, "failed": Reprocess.FAILED, "completed": Reprocess.ALL}


class Backfill(BaseModel):
    id: int
    dag_id: str
    dag_display_name: str
    from_date: datetime
    to_date: datetime
    dag_run_conf: dict[str, Any]
    is_paused: bool
    reprocess_behavior: str
    max_active_runs: int
    created_at: datetime
    completed_at: datetime | None
    updated_at: datetime
    state: str
    progress: dict[str, int]
    reason: str | None = Field(description="What holds it up, if anything does.")


class Backfills(Counted):
    backfills: list[Backfill]


class NewBackfill(Body):
    dag_id: str
    from_date: UtcDatetime
    to_date: UtcDatetime
    run_backwards: bool = False
    dag_run_conf: dict[str, Any] | None = None
    reprocess_behavior: Literal["none", "failed", "completed"] = "none"
    max_active_runs: Int32 | None = None
    run_on_latest_version: Literal[True] | None = Field(None, description="A backfill always runs the latest.")
    task_ids: list[str] = Field([], description="Only these, with what leads to them.")


class PlannedDate(BaseModel):
    logical_date: datetime | None
    partition_key: str | None
    partition_date: datetime | None


class PlannedDates(Counted):
    backfills: list[PlannedDate]


@router.get("/backfills")
@requires(Permission.READ)
def list_backfills(visit: Ctx, dag_id: Annotated[str, Query()] = ANY, search: Search = _BACKFILLS) -> Backfills:
    page = paginate(backfills.list_backfills(visit.tx), visit.within(search, dag_id), asdict)
    return Backfills(backfills=[_described(visit, each) for each in page.rows], total_entries=page.total)


@router.post("/backfills")
@requires(Permission.EDIT)
def create_backfill(visit: Ctx, body: NewBackfill) -> Backfill:
    return get_backfill(visit, visit.send(CreateBackfill(_order(visit, body))))


@router.post("/backfills/dry_run")
@requires(Permission.EDIT)
def create_backfill_dry_run(visit: Ctx, body: NewBackfill) -> PlannedDates:
    """The dates that it would run, in their order."""
    order = _order(visit, body)
    dates = [
        PlannedDate(logical_date=run.logical_date, partition_key=run.partition_key, partition_date=run.partition_date)
        for run in plans.plan_backfill(visit.tx, order, visit.now).runs
    ]
    return PlannedDates(backfills=dates, total_entries=len(dates))


@router.get("/backfills/{backfill_id}")
@requires(Permission.READ)
def get_backfill(visit: Ctx, backfill_id: Key) -> Backfill:
    return _described(visit, visit.backfill(backfill_id))


@router.put("/backfills/{backfill_id}/{action}")
@requires(Permission.EDIT)
def steer_backfill(visit: Ctx, backfill_id: Key, action: Literal["pause", "unpause", "cancel", "retry"]) -> Backfill:
    """`retry` runs its failed dates again, and no others."""
    visit.send(UpdateBackfill(visit.backfill(backfill_id, Permission.EDIT).id, action))
    return get_backfill(visit, backfill_id)


def _order(visit: RequestContext, body: NewBackfill) -> BackfillRequest:
    return backfill_orders.build_request(
        visit.site.store,
        visit.site.settings,
        visit.dag(body.dag_id, Permission.EDIT),
        start=body.from_date,
        end=body.to_date,
        task_ids=body.task_ids,
        conf=body.dag_run_conf,
        reprocess=_REPROCESS[body.reprocess_behavior],
        max_active_runs=body.max_active_runs,
        backwards=body.run_backwards,
    )


def _described(visit: RequestContext, backfill: records.Backfill) -> Backfill:
    status = backfill_status(visit.tx, backfill)
    return Backfill(
        id=backfill.id,
        dag_id=backfill.dag_id,
        dag_display_name=visit.title_of(backfill.dag_id),
        from_date=backfill.start,
        to_date=backfill.end,
        dag_run_conf=mask_value(visit, backfill.conf),
        is_paused=backfill.paused,
        reprocess_behavior=next(word for word, meaning in _REPROCESS.items() if meaning is backfill.reprocess),
        max_active_runs=backfill.max_active_runs,
        created_at=backfill.created_at,
        completed_at=backfill.ended_at,
        updated_at=backfill.ended_at or backfill.created_at,
        state=status.name,
        progress=asdict(status.progress),
        reason=visit.masker.mask(status.reason) if status.reason else None,
    )
