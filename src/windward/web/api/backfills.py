"""Backfills."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from windward.model import records
from windward.model.access import Right
from windward.model.records import Reprocess
from windward.protocol.commands import BackfillOrder, CreateBackfill, SteerBackfill
from windward.scheduler import backfill_orders
from windward.scheduler.reading import plans
from windward.scheduler.reading.backfills import status_of
from windward.store import backfills
from windward.store.search import Search
from windward.web.api.searching import Listing, page_of
from windward.web.api.shapes import Body, Counted, Key, Moment, Whole, routes
from windward.web.guard import Visiting, needs
from windward.web.showing import shown
from windward.web.visit import ANY, Visit

router = routes("Backfills")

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
    from_date: Moment
    to_date: Moment
    run_backwards: bool = False
    dag_run_conf: dict[str, Any] | None = None
    reprocess_behavior: Literal["none", "failed", "completed"] = "none"
    max_active_runs: Whole | None = None
    run_on_latest_version: Literal[True] | None = Field(None, description="A backfill always runs the latest.")
    task_ids: list[str] = Field([], description="Only these, with what leads to them.")


class PlannedDate(BaseModel):
    logical_date: datetime | None
    partition_key: str | None
    partition_date: datetime | None


class PlannedDates(Counted):
    backfills: list[PlannedDate]


@router.get("/backfills")
@needs(Right.READ)
def list_backfills(visit: Visiting, dag_id: Annotated[str, Query()] = ANY, search: Search = _BACKFILLS) -> Backfills:
    page = page_of(backfills.listing(visit.tx), visit.within(search, dag_id), asdict)
    return Backfills(backfills=[_described(visit, each) for each in page.rows], total_entries=page.total)


@router.post("/backfills")
@needs(Right.EDIT)
def create_backfill(visit: Visiting, body: NewBackfill) -> Backfill:
    return get_backfill(visit, visit.send(CreateBackfill(_order(visit, body))))


@router.post("/backfills/dry_run")
@needs(Right.EDIT)
def create_backfill_dry_run(visit: Visiting, body: NewBackfill) -> PlannedDates:
    """The dates that it would run, in their order."""
    order = _order(visit, body)
    dates = [
        PlannedDate(logical_date=run.logical_date, partition_key=run.partition_key, partition_date=run.partition_date)
        for run in plans.to_backfill(visit.tx, order, visit.now).runs
    ]
    return PlannedDates(backfills=dates, total_entries=len(dates))


@router.get("/backfills/{backfill_id}")
@needs(Right.READ)
def get_backfill(visit: Visiting, backfill_id: Key) -> Backfill:
    return _described(visit, visit.backfill(backfill_id))


@router.put("/backfills/{backfill_id}/{action}")
@needs(Right.EDIT)
def steer_backfill(
    visit: Visiting, backfill_id: Key, action: Literal["pause", "unpause", "cancel", "retry"]
) -> Backfill:
    """`retry` runs its failed dates again, and no others."""
    visit.send(SteerBackfill(visit.backfill(backfill_id, Right.EDIT).id, action))
    return get_backfill(visit, backfill_id)


def _order(visit: Visit, body: NewBackfill) -> BackfillOrder:
    return backfill_orders.backfill(
        visit.site.store,
        visit.site.settings,
        visit.dag(body.dag_id, Right.EDIT),
        start=body.from_date,
        end=body.to_date,
        task_ids=body.task_ids,
        conf=body.dag_run_conf,
        reprocess=_REPROCESS[body.reprocess_behavior],
        max_active_runs=body.max_active_runs,
        backwards=body.run_backwards,
    )


def _described(visit: Visit, backfill: records.Backfill) -> Backfill:
    status = status_of(visit.tx, backfill)
    return Backfill(
        id=backfill.id,
        dag_id=backfill.dag_id,
        dag_display_name=visit.title_of(backfill.dag_id),
        from_date=backfill.start,
        to_date=backfill.end,
        dag_run_conf=shown(visit, backfill.conf),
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
