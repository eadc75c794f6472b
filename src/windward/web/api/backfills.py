"""Routes for backfills."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from windward.model import records
from windward.model.access import Permission
from windward.model.records import Reprocess
from windward.protocol.commands import BackfillRequest, CreateBackfill, UpdateBackfill
from windward.queries import backfills, plans
from windward.queries.listings import Search, paginate
from windward.queries.masking import mask_value
from windward.web.api.common import Body, Collection, Id, Int32, Listing, UtcDatetime, api_router
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx, requires

router = api_router("Backfills")

_BACKFILLS = Listing("id").from_query()
_REPROCESS = {"none": Reprocess.MISSING, "failed": Reprocess.FAILED, "completed": Reprocess.ALL}


class Backfill(BaseModel):
    """A backfill, with its progress."""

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
    reason: str | None = Field(description="What blocks the backfill, if anything does.")


class Backfills(Collection):
    backfills: list[Backfill]


class NewBackfill(Body):
    """A backfill to create."""

    dag_id: str
    from_date: UtcDatetime
    to_date: UtcDatetime
    run_backwards: bool = False
    dag_run_conf: dict[str, Any] | None = None
    reprocess_behavior: Literal["none", "failed", "completed"] = "none"
    max_active_runs: Int32 | None = None
    run_on_latest_version: Literal[True] | None = Field(None, description="A backfill always runs the latest version.")
    task_ids: list[str] = Field([], description="Run only these tasks and their upstream tasks.")


class PlannedDate(BaseModel):
    """A date that a backfill would run."""

    logical_date: datetime | None
    partition_key: str | None
    partition_date: datetime | None


class PlannedDates(Collection):
    backfills: list[PlannedDate]


@router.get("/backfills")
@requires(Permission.READ)
def list_backfills(ctx: Ctx, dag_id: Annotated[str, Query()] = ANY, search: Search = _BACKFILLS) -> Backfills:
    page = paginate(backfills.list_backfills(ctx.tx), ctx.narrow_to_dag(search, dag_id), asdict)
    return Backfills(backfills=[_backfill_response(ctx, backfill) for backfill in page.rows], total_entries=page.total)


@router.post("/backfills")
@requires(Permission.EDIT)
def create_backfill(ctx: Ctx, body: NewBackfill) -> Backfill:
    return get_backfill(ctx, ctx.send(CreateBackfill(_backfill_request(ctx, body))))


@router.post("/backfills/dry_run")
@requires(Permission.EDIT)
def create_backfill_dry_run(ctx: Ctx, body: NewBackfill) -> PlannedDates:
    """List the dates that a backfill would run, in order."""
    request = _backfill_request(ctx, body)
    dates = [
        PlannedDate(logical_date=run.logical_date, partition_key=run.partition_key, partition_date=run.partition_date)
        for run in plans.plan_backfill(ctx.tx, request, ctx.now).runs
    ]
    return PlannedDates(backfills=dates, total_entries=len(dates))


@router.get("/backfills/{backfill_id}")
@requires(Permission.READ)
def get_backfill(ctx: Ctx, backfill_id: Id) -> Backfill:
    return _backfill_response(ctx, ctx.backfill(backfill_id))


@router.put("/backfills/{backfill_id}/{action}")
@requires(Permission.EDIT)
def steer_backfill(ctx: Ctx, backfill_id: Id, action: Literal["pause", "unpause", "cancel", "retry"]) -> Backfill:
    """Pause, unpause or cancel a backfill, or retry its failed dates."""
    ctx.send(UpdateBackfill(ctx.backfill(backfill_id, Permission.EDIT).id, action))
    return get_backfill(ctx, backfill_id)


def _backfill_request(ctx: RequestContext, body: NewBackfill) -> BackfillRequest:
    return ctx.backfill_request(
        ctx.dag(body.dag_id, Permission.EDIT),
        start=body.from_date,
        end=body.to_date,
        task_ids=body.task_ids,
        conf=body.dag_run_conf,
        reprocess=_REPROCESS[body.reprocess_behavior],
        max_active_runs=body.max_active_runs,
        backwards=body.run_backwards,
    )


def _backfill_response(ctx: RequestContext, backfill: records.Backfill) -> Backfill:
    status = backfills.backfill_status(ctx.tx, backfill)
    return Backfill(
        id=backfill.id,
        dag_id=backfill.dag_id,
        dag_display_name=ctx.display_name(backfill.dag_id),
        from_date=backfill.start,
        to_date=backfill.end,
        dag_run_conf=mask_value(ctx, backfill.conf),
        is_paused=backfill.paused,
        reprocess_behavior=next(name for name, reprocess in _REPROCESS.items() if reprocess is backfill.reprocess),
        max_active_runs=backfill.max_active_runs,
        created_at=backfill.created_at,
        completed_at=backfill.ended_at,
        updated_at=backfill.ended_at or backfill.created_at,
        state=status.name,
        progress=asdict(status.progress),
        reason=status.reason,
    )
