"""Routes for DAG runs and backfills, and for explaining why something waits or failed."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from windward.model import records
from windward.model.access import Permission
from windward.model.actors import trigger_source
from windward.model.errors import NotFoundError, WindwardError
from windward.model.loops import Position
from windward.model.records import UNMAPPED, Reprocess, Run
from windward.model.schedules import Interval
from windward.model.states import RunState, RunType
from windward.protocol.commands import BackfillRequest, CreateBackfill, DeleteRun, TriggerDagRun, UpdateBackfill
from windward.queries import backfills, dag_code, listings, lookups, masking, plans, runs
from windward.queries.formatting import position_fields
from windward.queries.listings import Op, Search, paginate
from windward.queries.masking import mask_value
from windward.web.api import common, dags
from windward.web.api.common import RUN, Body, Collection, CursorCollection, Id, Int32, Listing, UtcDatetime
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx

router = common.api_router("Runs")
why_router = common.api_router("DAGs")
backfills_router = common.api_router("Backfills")

_ORDER = "id state dag_id run_id logical_date partition_date run_after start_date end_date updated_at conf duration"
_COMMON = (
    Listing(_ORDER, dag_run_id="run_id")
    .ranges("run_after", "logical_date", "start_date", "end_date", "duration", "updated_at")
    .contains(conf_contains="conf")
)
_RUNS = (
    _COMMON.equal(str, "bundle_version")
    .ranges("partition_date")
    .among(RunType, "run_type")
    .among(RunState, "state")
    .among(Int32, dag_version="version_number")
    .patterns("partition_key", "run_id", "dag_id", "triggering_user_name")
    .contains(consuming_asset_pattern="consuming_asset")
    .from_query(cursor=True)
)
_BATCH = _COMMON.among(str, dag_ids="dag_id").among(RunState | None, states="state")
RunSearch: Any = _BATCH.body_model("RunSearch")
_Interval = Annotated[float, Query(gt=0, le=3600, description="Seconds between lines.")]
_RESULT_HELP = "Tasks whose results to return. By default, the `@result` tasks."
_ResultTasks = Annotated[list[str] | None, Query(description=_RESULT_HELP)]


_BACKFILLS = Listing("id").from_query()
_REPROCESS = {"none": Reprocess.MISSING, "failed": Reprocess.FAILED, "completed": Reprocess.ALL}


class DagRun(BaseModel):
    """A run of a DAG."""

    dag_run_id: str
    dag_id: str
    dag_display_name: str
    logical_date: datetime | None
    queued_at: datetime
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    run_after: datetime
    run_type: RunType
    state: RunState
    reason: str | None
    triggered_by: str | None
    triggering_user_name: str | None
    conf: dict[str, Any]
    note: str | None
    dag_versions: list[dags.DagVersion]
    last_scheduling_decision: None = None
    bundle_version: None = None
    partition_key: str | None = None
    partition_date: datetime | None = None


class DagRuns(CursorCollection):
    dag_runs: list[DagRun]


class NewRun(Body):
    """A run to trigger."""

    dag_run_id: str | None = None
    logical_date: UtcDatetime | None = None
    data_interval_start: UtcDatetime | None = None
    data_interval_end: UtcDatetime | None = None
    run_after: UtcDatetime | None = None
    conf: dict[str, Any] | None = None
    note: str | None = None
    partition_key: str | None = None


class Cause(BaseModel):
    """One link in a chain of causes. The next link explains it."""

    dag_id: str
    dag_run_id: str | None
    task_id: str | None
    map_index: int | None
    iteration: int | None
    state: str
    reason: str
    error: str | None
    in_the_way: list[str]


class Causes(BaseModel):
    """A chain of causes, from what was asked about to the root cause."""

    causes: list[Cause]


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


def run_responses(ctx: RequestContext, dag_runs: Sequence[Run]) -> list[DagRun]:
    """Return the API's form of some runs."""
    versions = dag_code.versions_of_runs(ctx, dag_runs)
    return [_run_response(ctx, run, versions[run.id]) for run in dag_runs]


@router.get("/dags/{dag_id}/dagRuns", Permission.READ)
def get_dag_runs(ctx: Ctx, dag_id: str, search: Search = _RUNS) -> DagRuns:
    """List a DAG's runs. `~` as its id lists the runs of every DAG."""
    if search.cursor is not None and {"conf", "-conf"} & set(search.order):
        raise WindwardError("order_by=conf cannot be paged by cursor, since a conf may be secret. Use offset.")
    if any(criterion.field == "triggering_user_name" for criterion in search.criteria) and ctx.hidden_dags():
        # Otherwise a pattern could be used to guess the name of a hidden DAG that has triggered a run.
        hidden = [name for name in listings.triggering_users(ctx.tx) if ctx.visible_actor(name) != name]
        search = search.where("triggering_user_name", Op.NOT_AMONG, hidden)
    page = listings.runs(ctx.tx, ctx.narrow_to_dag(search, dag_id))
    return DagRuns(dag_runs=run_responses(ctx, page.rows), **common.paging(page))


@router.post("/dags/{dag_id}/dagRuns/list", Permission.READ)
def get_list_dag_runs_batch(ctx: Ctx, dag_id: str, body: RunSearch) -> DagRuns:
    """List runs, with the filters in the body."""
    return get_dag_runs(ctx, dag_id, _BATCH.from_body(ctx, body))


@router.post("/dags/{dag_id}/dagRuns", Permission.TRIGGER)
def trigger_dag_run(ctx: Ctx, dag_id: str, body: NewRun) -> DagRun:
    start, end = body.data_interval_start, body.data_interval_end
    if (start is None) != (end is None):
        raise WindwardError("Give both data_interval_start and data_interval_end, or neither.")
    command = TriggerDagRun(
        dag_id=ctx.dag(dag_id, Permission.TRIGGER).dag_id,
        run_id=body.dag_run_id or None,
        logical_date=body.logical_date,
        keep_microseconds=body.logical_date is not None,
        interval_from_logical_date=body.logical_date is not None,
        interval=Interval(start, end) if start and end else None,
        run_after=body.run_after,
        partition_key=body.partition_key,
        conf=common.as_json(body.conf or {}),
        note=body.note,
    )
    return get_dag_run(ctx, dag_id, ctx.send(command).run_id)


@router.get(RUN, Permission.READ)
def get_dag_run(ctx: Ctx, dag_id: str, dag_run_id: str) -> DagRun:
    return run_responses(ctx, [ctx.run(dag_id, dag_run_id)])[0]


@router.delete(RUN, Permission.DELETE_RUNS)
def delete_dag_run(ctx: Ctx, dag_id: str, dag_run_id: str) -> None:
    """Delete a run with its task instances, XComs and logs."""
    ctx.send(DeleteRun(ctx.dag(dag_id, Permission.DELETE_RUNS).dag_id, dag_run_id))


@router.get(RUN + "/wait", Permission.READ, response_class=StreamingResponse)
def wait_dag_run_until_finished(
    ctx: Ctx, dag_id: str, dag_run_id: str, interval: _Interval, result: _ResultTasks = None
) -> StreamingResponse:
    """Stream a line of JSON with the run's state at each interval, until the run has ended."""
    run_id = ctx.run(dag_id, dag_run_id).run_id
    ctx.close()

    def poll() -> tuple[bool, dict[str, Any]]:
        """Return whether the run has ended, and the line to send."""
        try:
            run = ctx.run(dag_id, run_id)
            line: dict[str, Any] = {"state": run.state}
            task_ids = result or [task.task_id for task in ctx.graph(run).spec.tasks if task.returns_dag_result]
            if run.ended_at and task_ids:
                line["results"] = _task_results(ctx, run, task_ids)
            return run.ended_at is not None, line
        except NotFoundError as error:
            return True, {"detail": str(error)}
        finally:
            ctx.close()

    async def lines() -> AsyncIterator[bytes]:
        while True:
            ended, line = await run_in_threadpool(poll)
            yield common.as_json(line) + b"\n"
            if ended:
                return
            await asyncio.sleep(max(interval, 0.05))

    # No Content-Type, as in Airflow: its client cannot read one for lines of JSON.
    return StreamingResponse(lines())


@why_router.get("/dags/{dag_id}/why", Permission.READ)
def get_why(
    ctx: Ctx, dag_id: str, dag_run_id: str | None = None, task_id: str | None = None, map_index: Int32 | None = None
) -> Causes:
    """Explain why a DAG, run or task waits or failed. A task with no run id is looked up in the latest run."""
    ctx.dag(dag_id)
    if task_id is not None:
        chain = ctx.explain_task(lookups.get_run(ctx.tx, dag_id, dag_run_id), task_id, map_index)
    elif dag_run_id is not None:
        chain = ctx.explain_run(ctx.run(dag_id, dag_run_id))
    else:
        chain = ctx.explain_dag(dag_id)
    causes = [
        Cause(
            dag_id=cause.dag_id,
            dag_run_id=cause.run_id,
            task_id=cause.task.task_id if cause.task else None,
            map_index=Position.of(cause.task.map_index).map_index if cause.task else None,
            iteration=position_fields(cause.task)["iteration"],
            state=cause.state,
            reason=cause.text,
            error=str(cause.failure) if cause.failure else None,
            in_the_way=cause.items,
        )
        for cause in chain
    ]
    return Causes(causes=causes)


@backfills_router.get("/backfills", Permission.READ)
def list_backfills(ctx: Ctx, dag_id: Annotated[str, Query()] = ANY, search: Search = _BACKFILLS) -> Backfills:
    page = paginate(backfills.list_backfills(ctx.tx), ctx.narrow_to_dag(search, dag_id), asdict)
    return Backfills(backfills=[_backfill_response(ctx, backfill) for backfill in page.rows], total_entries=page.total)


@backfills_router.post("/backfills", Permission.EDIT)
def create_backfill(ctx: Ctx, body: NewBackfill) -> Backfill:
    return get_backfill(ctx, ctx.send(CreateBackfill(_backfill_request(ctx, body))))


@backfills_router.post("/backfills/dry_run", Permission.EDIT)
def create_backfill_dry_run(ctx: Ctx, body: NewBackfill) -> PlannedDates:
    """List the dates that a backfill would run, in order."""
    request = _backfill_request(ctx, body)
    dates = [
        PlannedDate(logical_date=run.logical_date, partition_key=run.partition_key, partition_date=run.partition_date)
        for run in plans.plan_backfill(ctx.tx, request, ctx.now).runs
    ]
    return PlannedDates(backfills=dates, total_entries=len(dates))


@backfills_router.get("/backfills/{backfill_id}", Permission.READ)
def get_backfill(ctx: Ctx, backfill_id: Id) -> Backfill:
    return _backfill_response(ctx, ctx.backfill(backfill_id))


@backfills_router.put("/backfills/{backfill_id}/{action}", Permission.EDIT)
def steer_backfill(ctx: Ctx, backfill_id: Id, action: Literal["pause", "unpause", "cancel", "retry"]) -> Backfill:
    """Pause, unpause or cancel a backfill, or retry its failed dates."""
    ctx.send(UpdateBackfill(ctx.backfill(backfill_id, Permission.EDIT).id, action))
    return get_backfill(ctx, backfill_id)


def _run_response(ctx: RequestContext, run: Run, versions: list[lookups.DagVersion]) -> DagRun:
    return DagRun(
        dag_run_id=run.run_id,
        dag_id=run.dag_id,
        dag_display_name=ctx.display_name(run.dag_id),
        logical_date=run.logical_date,
        queued_at=run.queued_at,
        start_date=run.started_at,
        end_date=run.ended_at,
        duration=common.duration(run.started_at, run.ended_at),
        data_interval_start=run.interval_start,
        data_interval_end=run.interval_end,
        run_after=run.run_after,
        partition_key=run.partition_key,
        partition_date=run.partition_date,
        run_type=run.run_type,
        state=run.state,
        reason=mask_value(ctx, run.reason and str(run.reason)),
        triggered_by=trigger_source(run.run_type, run.triggered_by),
        triggering_user_name=ctx.visible_actor(run.triggered_by),
        conf=mask_value(ctx, run.conf),
        note=mask_value(ctx, run.note),
        dag_versions=[dags.version_response(ctx, version) for version in versions],
    )


def _task_results(ctx: RequestContext, run: Run, task_ids: list[str]) -> dict[str, Any]:
    """Return the masked return values of some tasks, by task id. A mapped task has a list of them."""
    results: dict[str, Any] = {}
    for task_id in dict.fromkeys(task_ids):
        for instance in runs.task_instances(ctx.tx, run.id, task_id):
            if row := ctx.xcom(instance.key, "return_value"):
                value = masking.mask_xcom(ctx, row, "return_value")
                if instance.map_index == UNMAPPED:
                    results[task_id] = value
                else:
                    results.setdefault(task_id, []).append(value)
    return results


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
