"""Runs."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Annotated, Any

from fastapi import Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from windward.model.access import Right
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import UNMAPPED, Run
from windward.model.schedules import Interval
from windward.model.states import RunState, RunType
from windward.protocol.commands import DeleteRun, Trigger
from windward.scheduler.client import COMMAND_LINE
from windward.store import listings, runs, xcoms
from windward.store.search import Is, Search
from windward.store.versions import Version
from windward.web import showing, sources
from windward.web.api import files
from windward.web.api.searching import Filter, Listing, Pattern, among, equal, patterns, ranges
from windward.web.api.shapes import RUN, Body, Moment, Paged, Whole, as_json, paging, routes, seconds
from windward.web.guard import Visiting, needs
from windward.web.visit import Visit

router = routes("Runs")

_TIMES = ranges("run_after", "logical_date", "start_date", "end_date", "duration", "updated_at")
_CONF = [Filter("conf_contains", "conf", Is.LIKE, Pattern)]
_ORDER = "id state dag_id run_id logical_date partition_date run_after start_date end_date updated_at conf duration"
_RUNS = Listing(
    _TIMES,
    _CONF,
    equal("bundle_version"),
    patterns("partition_key"),
    ranges("partition_date"),
    among("run_type", RunType),
    among("state", RunState),
    among("dag_version", Whole, "version_number"),
    patterns("run_id", "dag_id", "triggering_user_name"),
    [Filter("consuming_asset_pattern", "consuming_asset", Is.LIKE, Pattern)],
    order=_ORDER,
    dag_run_id="run_id",
).from_query(cursor=True)
_BATCH = Listing(
    _TIMES,
    _CONF,
    among("dag_ids", field="dag_id"),
    among("states", RunState | None, "state"),
    order=_ORDER,
    dag_run_id="run_id",
)
RunSearch: Any = _BATCH.as_body("RunSearch")

_TRIGGERED_BY = {
    RunType.SCHEDULED: "timetable",
    RunType.BACKFILL: "backfill",
    RunType.OPERATOR_TRIGGERED: "operator",
    RunType.ASSET_TRIGGERED: "asset",
}


class DagRun(BaseModel):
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
    dag_versions: list[files.DagVersion]
    last_scheduling_decision: None = None
    bundle_version: None = None
    partition_key: str | None = None
    partition_date: datetime | None = None


class DagRuns(Paged):
    dag_runs: list[DagRun]


class NewRun(Body):
    dag_run_id: str | None = None
    logical_date: Moment | None = None
    data_interval_start: Moment | None = None
    data_interval_end: Moment | None = None
    run_after: Moment | None = None
    conf: dict[str, Any] | None = None
    note: str | None = None
    partition_key: str | None = None


def described(visit: Visit, found: Sequence[Run]) -> list[DagRun]:
    versions = sources.versions_of_runs(visit, found)
    return [_described(visit, run, versions[run.id]) for run in found]


def _described(visit: Visit, run: Run, versions: list[Version]) -> DagRun:
    return DagRun(
        dag_run_id=run.run_id,
        dag_id=run.dag_id,
        dag_display_name=visit.title_of(run.dag_id),
        logical_date=run.logical_date,
        queued_at=run.queued_at,
        start_date=run.started_at,
        end_date=run.ended_at,
        duration=seconds(run.started_at, run.ended_at),
        data_interval_start=run.interval_start,
        data_interval_end=run.interval_end,
        run_after=run.run_after,
        partition_key=run.partition_key,
        partition_date=run.partition_date,
        run_type=run.run_type,
        state=run.state,
        reason=showing.shown(visit, run.reason and str(run.reason)),
        triggered_by=_origin(run),
        triggering_user_name=visit.actor(run.triggered_by),
        conf=showing.shown(visit, run.conf),
        note=showing.shown(visit, run.note),
        dag_versions=[files.described(visit, version) for version in versions],
    )


def _origin(run: Run) -> str | None:
    if run.run_type in _TRIGGERED_BY:
        return _TRIGGERED_BY[run.run_type]
    if not run.triggered_by:
        return None
    if run.triggered_by.endswith(COMMAND_LINE):
        return "cli"
    # In Airflow 2, a run that a task triggers is a manual one too.
    return "operator" if re.fullmatch(r"task \S+\.\S+", run.triggered_by) else "rest_api"


@router.get("/dags/{dag_id}/dagRuns")
@needs(Right.READ)
def get_dag_runs(visit: Visiting, dag_id: str, search: Search = _RUNS) -> DagRuns:
    """`~` as the DAG's id lists the runs of every DAG."""
    if search.cursor is not None and {"conf", "-conf"} & set(search.order):
        raise WindwardError("order_by=conf cannot be paged by cursor, since a conf may be secret. Use offset.")
    if any(test.field == "triggering_user_name" for test in search.tests) and visit.hidden_dags():
        hidden = [name for name in listings.triggering_users(visit.tx) if visit.actor(name) != name]
        search = search.where("triggering_user_name", Is.NOT_AMONG, hidden)
    page = listings.runs(visit.tx, visit.within(search, dag_id))
    return DagRuns(dag_runs=described(visit, page.rows), **paging(page))


@router.post("/dags/{dag_id}/dagRuns/list")
@needs(Right.READ)
def get_list_dag_runs_batch(visit: Visiting, dag_id: str, body: RunSearch) -> DagRuns:
    """The same list, with its filters in the body."""
    return get_dag_runs(visit, dag_id, _BATCH.from_body(body, visit.site.settings.api.maximum_page_limit))


@router.post("/dags/{dag_id}/dagRuns")
@needs(Right.TRIGGER)
def trigger_dag_run(visit: Visiting, dag_id: str, body: NewRun) -> DagRun:
    start, end = body.data_interval_start, body.data_interval_end
    if (start is None) != (end is None):
        raise WindwardError("Give both data_interval_start and data_interval_end, or neither.")
    command = Trigger(
        dag_id=visit.dag(dag_id, Right.TRIGGER).dag_id,
        run_id=body.dag_run_id or None,
        logical_date=body.logical_date,
        keep_microseconds=body.logical_date is not None,
        interval_from_logical_date=body.logical_date is not None,
        interval=Interval(start, end) if start and end else None,
        run_after=body.run_after,
        partition_key=body.partition_key,
        conf=as_json(body.conf or {}),
        note=body.note,
    )
    return get_dag_run(visit, dag_id, visit.send(command).run_id)


@router.get(RUN)
@needs(Right.READ)
def get_dag_run(visit: Visiting, dag_id: str, dag_run_id: str) -> DagRun:
    return described(visit, [visit.run(dag_id, dag_run_id)])[0]


@router.delete(RUN, status_code=204)
@needs(Right.DELETE_RUNS)
def delete_dag_run(visit: Visiting, dag_id: str, dag_run_id: str) -> None:
    """With its tasks, XComs and logs."""
    visit.send(DeleteRun(visit.dag(dag_id, Right.DELETE_RUNS).dag_id, dag_run_id))


@router.get(RUN + "/wait", response_class=StreamingResponse)
@needs(Right.READ)
def wait_dag_run_until_finished(
    visit: Visiting,
    dag_id: str,
    dag_run_id: str,
    interval: Annotated[float, Query(gt=0, le=3600, description="Seconds between lines.")],
    result: Annotated[
        list[str] | None, Query(description="Tasks whose results end it; else those with `@result`.")
    ] = None,
) -> StreamingResponse:
    """A line of JSON with the run's state, again and again until it is over."""
    run_id = visit.run(dag_id, dag_run_id).run_id
    visit.close()

    def look() -> tuple[bool, dict[str, Any]]:
        try:
            run = visit.run(dag_id, run_id)
            line: dict[str, Any] = {"state": run.state}
            wanted = result or [task.task_id for task in visit.graph(run).spec.tasks if task.returns_dag_result]
            if run.ended_at and wanted:
                line["results"] = _results(visit, run, wanted)
            return run.ended_at is not None, line
        except NotFoundError as error:
            return True, {"detail": str(error)}
        finally:
            visit.close()

    async def lines() -> AsyncIterator[bytes]:
        while True:
            ended, line = await run_in_threadpool(look)
            yield as_json(line) + b"\n"
            if ended:
                return
            await asyncio.sleep(max(interval, 0.05))

    # No Content-Type, as in Airflow: its client cannot read one for lines of JSON.
    return StreamingResponse(lines())


def _results(visit: Visit, run: Run, task_ids: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    wanted = [task for task_id in dict.fromkeys(task_ids) for task in runs.tasks(visit.tx, run.id, task_id)]
    for task in wanted:
        if row := xcoms.get(visit.tx, task.key, "return_value"):
            value = showing.xcom(visit, row, "return_value")
            if task.map_index == UNMAPPED:
                results[task.task_id] = value
            else:
                results.setdefault(task.task_id, []).append(value)
    return results
