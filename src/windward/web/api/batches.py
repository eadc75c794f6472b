"""Clearing, marking and deleting many runs or tasks in one request."""

from datetime import UTC
from typing import Self

from pydantic import Field, model_validator

from windward import timetables
from windward.model.access import Right
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import UNMAPPED, Run
from windward.model.schedules import CronIntervals, CronTriggers
from windward.protocol.commands import DeleteRun, Part, Together
from windward.store import listings
from windward.store import runs as stored
from windward.store.search import Is, Search
from windward.web.api import bulk, repairs, runs
from windward.web.api.shapes import RUN, Body, WallClock, Whole, routes
from windward.web.guard import Visiting, needs
from windward.web.visit import ANY, Visit

router = routes("Clear and mark")

MAX_RUNS = 1000
_IN_SCHEDULES_ZONE = "Inclusive. As in Airflow, it is read in the time zone of the schedule, whatever its offset."


class NamedRun(Body):
    dag_run_id: str
    dag_id: str | None = Field(None, description="Needed if the path has `~`.")


class RunChange(NamedRun, repairs.RunPatch):
    pass


class TaskChange(repairs.MarkTasks):
    task_id: str
    map_index: Whole | None = None
    dag_id: str | None = Field(None, description="Needed if the path has `~`.")
    dag_run_id: str | None = Field(None, description="The same.")


class ClearRuns(repairs.ClearRun):
    dag_runs: list[RunChange] = Field([], max_length=MAX_RUNS, description="Only their ids count.")
    partition_key: str | None = None
    partition_date_start: WallClock | None = Field(None, description=_IN_SCHEDULES_ZONE)
    partition_date_end: WallClock | None = Field(None, description=_IN_SCHEDULES_ZONE)

    @model_validator(mode="after")
    def _one_selector(self) -> Self:
        start, end = self.partition_date_start, self.partition_date_end
        if [bool(self.dag_runs), self.partition_key is not None, bool(start or end)].count(True) != 1:
            raise ValueError("give one of: dag_runs; partition_key; partition_date_start or partition_date_end")
        if start and end and start > end:
            raise ValueError("partition_date_start is after partition_date_end")
        return self


@router.post("/dags/{dag_id}/clearDagRuns")
@needs(Right.EDIT)
def clear_dag_runs(visit: Visiting, dag_id: str, body: ClearRuns) -> repairs.ToClear | runs.DagRuns:
    """Clear runs by their ids, or by their partitions. By default it is a preview."""
    if body.dag_runs:
        named = [_run(visit, dag_id, entry.dag_id, entry.dag_run_id) for entry in body.dag_runs]
        found = list({run.id: run for run in named}.values())
    else:
        found = _runs_of_partitions(visit, dag_id, body)
    if body.dry_run:
        return repairs.clearing_preview(visit, found, body)
    visit.send(Together([command for run in found for command in repairs.clearing(visit, run, body)]))
    cleared = [runs.get_dag_run(visit, run.dag_id, run.run_id) for run in found]
    return runs.DagRuns(dag_runs=cleared, total_entries=len(cleared))


@router.patch("/dags/{dag_id}/dagRuns")
@needs(Right.EDIT)
def bulk_dag_runs(visit: Visiting, dag_id: str, body: bulk.Bulk[RunChange]) -> bulk.Outcomes:
    """Mark or delete runs."""

    def act(action: bulk.Create[RunChange] | bulk.Update[RunChange] | bulk.Delete[RunChange]) -> list[str]:
        if isinstance(action, bulk.Create):
            raise WindwardError("Runs are not made in bulk. Trigger each, or create a backfill.")
        right = Right.DELETE_RUNS if isinstance(action, bulk.Delete) else Right.EDIT
        changes = [
            RunChange(dag_run_id=each, dag_id=None) if isinstance(each, str) else each for each in action.entities
        ]
        found = bulk.existing(action, changes, lambda each: _run(visit, dag_id, each.dag_id, each.dag_run_id, right))
        names = list(dict.fromkeys((run.dag_id, run.run_id) for _, run in found))
        commands: list[Part] = []
        if isinstance(action, bulk.Delete):
            commands += [DeleteRun(*name) for name in names]
        else:
            for change, run in found:
                commands += repairs.patching(visit, run, change, action.update_mask)
        visit.send(Together(commands))
        return [".".join(name) for name in names]

    return bulk.each_action(visit, body, act)


@router.patch(RUN + "/taskInstances")
@needs(Right.EDIT)
def bulk_task_instances(visit: Visiting, dag_id: str, dag_run_id: str, body: bulk.Bulk[TaskChange]) -> bulk.Outcomes:
    """Mark tasks, or set their notes."""

    def planned(change: TaskChange, mask: list[str] | None) -> tuple[str, list[Part]]:
        run = _run(visit, dag_id, change.dag_id, _either("dag_run_id", dag_run_id, change.dag_run_id))
        index = UNMAPPED if change.map_index is None else change.map_index
        name = f"{run.dag_id}.{run.run_id}.{change.task_id}[{index}]"
        return name, repairs.marking(visit, run, [(change.task_id, change.map_index)], change, mask)

    def act(action: bulk.Create[TaskChange] | bulk.Update[TaskChange] | bulk.Delete[TaskChange]) -> list[str]:
        if not isinstance(action, bulk.Update):
            raise WindwardError("A task instance comes and goes with its run. Clear it, or delete the run.")
        found = bulk.existing(action, action.entities, lambda change: planned(change, action.update_mask))
        visit.send(Together([command for _, (_, commands) in found for command in commands]))
        return [name for _, (name, _) in found]

    return bulk.each_action(visit, body, act)


def _runs_of_partitions(visit: Visit, dag_id: str, body: ClearRuns) -> list[Run]:
    if dag_id == ANY:
        raise WindwardError("Partitions belong to one DAG. Name it in the path, in place of `~`.")
    schedule = visit.dag(dag_id, Right.EDIT).spec.timing.schedule
    zone = timetables.tzinfo_of(schedule.zone) if isinstance(schedule, CronIntervals | CronTriggers) else UTC
    search = Search(order=["partition_date", "run_id"], limit=MAX_RUNS).where("dag_id", Is.EQUAL, dag_id)
    if body.partition_key is not None:
        search = search.where("partition_key", Is.EQUAL, body.partition_key)
    for comparison, bound in ((Is.GTE, body.partition_date_start), (Is.LTE, body.partition_date_end)):
        if bound:
            search = search.where("partition_date", comparison, bound.replace(tzinfo=zone).astimezone(UTC))
    page = listings.runs(visit.tx, search)
    if page.total > MAX_RUNS:
        raise WindwardError(f"That is {page.total:,} runs, and a request clears up to {MAX_RUNS:,}. Narrow the dates.")
    return page.rows


def _run(visit: Visit, in_path: str, in_body: str | None, run_id: str, right: Right = Right.EDIT) -> Run:
    dag = visit.dag(_either("dag_id", in_path, in_body), right)
    if not (run := stored.named(visit.tx, dag.dag_id, run_id)):
        raise NotFoundError(f"DAG {dag.dag_id!r} has no run {run_id[:250]!r}, so nothing was changed.")
    return run


def _either(name: str, in_path: str, in_body: str | None) -> str:
    given = {each for each in (in_path, in_body) if each and each != ANY}
    if len(given) != 1:
        raise WindwardError(f"Give one {name}: in the path, or with `~` there, in each entry.")
    return given.pop()
