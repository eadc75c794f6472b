"""Clearing and marking."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from windward.engine.planning import MAX_NOTE_LENGTH
from windward.model.access import Right
from windward.model.errors import ConflictError, NotFoundError, WindwardError, suggestion
from windward.model.plans import Plan, Selection
from windward.model.records import Run, TaskInstance
from windward.model.states import ACTIVE, RunState, TaskState
from windward.protocol.commands import Clear, Mark, MarkRuns, SetNote
from windward.scheduler import plans
from windward.store import runs as stored
from windward.web.api import instances, runs
from windward.web.api.shapes import RUN, TASK, Body, Counted, Mask, Moment, Whole, routes
from windward.web.guard import Visiting, needs
from windward.web.visit import Visit

router = routes("Clear and mark")

Note = Annotated[str, Field(max_length=MAX_NOTE_LENGTH)]
Tasks = list[tuple[str, int | None]]


class Reaching(Body):
    note: Note | None = None
    include_upstream: bool = False
    include_downstream: bool = False
    include_future: bool = False
    include_past: bool = False

    def reach(self) -> dict[str, Any]:
        return {name: getattr(self, f"include_{name}") for name in ("upstream", "downstream", "future", "past")}


class ClearTasks(Reaching):
    dry_run: bool = True
    dag_run_id: str | None = None
    start_date: Moment | None = None
    end_date: Moment | None = None
    task_ids: list[str | tuple[str, Whole]] | None = Field(None, min_length=1)
    only_failed: bool = True
    only_running: bool = False
    reset_dag_runs: bool = True
    run_on_latest_version: bool | None = None
    prevent_running_task: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.only_failed and self.only_running:
            raise ValueError("only_failed and only_running exclude each other, and only_failed is true by default")
        if self.start_date and self.end_date and self.start_date > self.end_date:
            raise ValueError("start_date is after end_date")
        if self.dag_run_id is not None and (self.start_date or self.end_date):
            raise ValueError("give dag_run_id, or start_date and end_date, but not both")
        return self


class MarkTasks(Reaching):
    new_state: Literal["success", "failed", "skipped"] | None = None


class ClearRun(Body):
    dry_run: bool = True
    only_failed: bool = False
    only_new: bool = False
    run_on_latest_version: bool | None = None
    note: Note | None = None


class RunPatch(Body):
    state: Literal["queued", "success", "failed"] | None = None
    note: Note | None = None


class NewTask(BaseModel):
    task_id: str
    task_display_name: str


class ToClear(Counted):
    task_instances: list[instances.Instance | NewTask]


@router.post("/dags/{dag_id}/clearTaskInstances")
@needs(Right.EDIT)
def post_clear_task_instances(visit: Visiting, dag_id: str, body: ClearTasks) -> instances.Instances:
    """Run tasks again. By default it is a preview, and of the failed ones."""
    selection = Selection(
        dag_id=visit.dag(dag_id, Right.EDIT).dag_id,
        run_ids=[] if body.dag_run_id is None else [body.dag_run_id],
        start=body.start_date,
        end=body.end_date,
        tasks=[(each, None) if isinstance(each, str) else each for each in body.task_ids or ()] or None,
        only_failed=body.only_failed,
        only_running=body.only_running,
        latest_graph=body.run_on_latest_version is not False,
        **body.reach(),
    )
    plan = visit.allowed(plans.to_clear(visit.tx, selection))
    if not body.dry_run:
        if body.prevent_running_task and any(
            task.state is TaskState.RUNNING for run in plan.runs for task in run.tasks
        ):
            raise ConflictError("Some of those tasks are running, and prevent_running_task is set.")
        if not body.reset_dag_runs and any(run.state not in ACTIVE for run in plan.runs):
            raise WindwardError("A task that is cleared runs again, so its run must too. Leave out reset_dag_runs.")
        # Through a marker, a plan that has changed since could reach a DAG that this user may not change.
        crosses = body.include_downstream and any(task.marks for task in visit.graph(visit.dag(dag_id)).spec.tasks)
        plan = visit.send(
            Clear(selection, plan.digest if crosses or body.prevent_running_task else None, note=body.note)
        )
    return _listed(visit, _touched(visit, plan))


@router.post(RUN + "/clear")
@needs(Right.EDIT)
def clear_dag_run(visit: Visiting, dag_id: str, dag_run_id: str, body: ClearRun) -> ToClear | runs.DagRun:
    """Run a run again. By default it is a preview."""
    run, latest = visit.run(dag_id, dag_run_id), visit.graph(visit.dag(dag_id))
    if body.only_failed and body.only_new:
        raise WindwardError("only_failed and only_new exclude each other.")
    new = [spec for spec in latest.spec.tasks if spec.task_id not in visit.graph(run).tasks]
    selection = Selection(
        dag_id=dag_id,
        run_ids=[run.run_id],
        tasks=[(spec.task_id, None) for spec in new] if body.only_new else None,
        only_failed=body.only_failed,
        latest_graph=body.only_new or body.run_on_latest_version is not False,
    )
    if body.dry_run:
        plan = plans.to_clear(visit.tx, selection)
        planned = {task.task_id for each in plan.runs for task in each.tasks}
        added = (
            NewTask(task_id=spec.task_id, task_display_name=spec.display_name or spec.task_id)
            for spec in new
            if spec.task_id in planned
        )
        found: list[instances.Instance | NewTask] = [*instances.described(visit, _touched(visit, plan)), *added]
        return ToClear(task_instances=found, total_entries=len(found))
    visit.send(Clear(selection))
    if body.note is not None:
        visit.send(SetNote(dag_id, run.run_id, body.note))
    return runs.get_dag_run(visit, dag_id, dag_run_id)


@router.patch(RUN)
@needs(Right.EDIT)
def patch_dag_run(
    visit: Visiting, dag_id: str, dag_run_id: str, body: RunPatch, update_mask: Mask = None
) -> runs.DagRun:
    """Mark a run, or set its note."""
    run, changes = visit.run(dag_id, dag_run_id), body.changes(update_mask)
    if changes.get("state"):
        visit.send(MarkRuns(Selection(dag_id=dag_id, run_ids=[run.run_id]), RunState(changes["state"])))
    if "note" in changes:
        visit.send(SetNote(dag_id, run.run_id, body.note))
    return runs.get_dag_run(visit, dag_id, dag_run_id)


@router.patch(TASK + "/dry_run")
@router.patch(TASK + "/{map_index}/dry_run")
@needs(Right.EDIT)
def patch_task_instance_dry_run(
    visit: Visiting,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    body: MarkTasks,
    map_index: Whole | None = None,
    update_mask: Mask = None,
) -> instances.Instances:
    """The tasks that a mark would touch."""
    return _mark(visit, visit.run(dag_id, dag_run_id), [(task_id, map_index)], body, update_mask, dry_run=True)


@router.patch(TASK)
@router.patch(TASK + "/{map_index}")
@needs(Right.EDIT)
def patch_task_instance(
    visit: Visiting,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    body: MarkTasks,
    map_index: Whole | None = None,
    update_mask: Mask = None,
) -> instances.Instances:
    """Mark a task, or set its note. With no map index, every instance of it."""
    return _mark(visit, visit.run(dag_id, dag_run_id), [(task_id, map_index)], body, update_mask, dry_run=False)


@router.patch(RUN + "/taskGroupInstances/{group_id}/dry_run")
@needs(Right.EDIT)
def patch_task_group_instances_dry_run(
    visit: Visiting, dag_id: str, dag_run_id: str, group_id: str, body: MarkTasks
) -> instances.Instances:
    run = visit.run(dag_id, dag_run_id)
    return _mark(visit, run, _in_group(visit, run, group_id), body, None, dry_run=True)


@router.patch(RUN + "/taskGroupInstances/{group_id}")
@needs(Right.EDIT)
def patch_task_group_instances(
    visit: Visiting, dag_id: str, dag_run_id: str, group_id: str, body: MarkTasks, update_mask: Mask = None
) -> instances.Instances:
    """Mark every task of a group."""
    run = visit.run(dag_id, dag_run_id)
    return _mark(visit, run, _in_group(visit, run, group_id), body, update_mask, dry_run=False)


def _mark(
    visit: Visit, run: Run, tasks: Tasks, body: MarkTasks, mask: list[str] | None, *, dry_run: bool
) -> instances.Instances:
    changes = body.changes(mask)
    if not (named := _named(visit, run, tasks)):
        task_id, index = tasks[0]
        instances.named(visit, run.dag_id, run.run_id, task_id, -1 if index is None else index)
    touched: list[tuple[Run, TaskInstance]] = []
    if changes.get("new_state"):
        selection, state = (
            Selection(dag_id=run.dag_id, run_ids=[run.run_id], tasks=tasks, **body.reach()),
            TaskState(changes["new_state"]),
        )
        plan = (
            plans.to_mark(visit.tx, selection, state)
            if dry_run
            else visit.send(Mark(selection, state, note=changes.get("note")))
        )
        touched = _touched(visit, plan)
        if dry_run:
            return _listed(visit, touched)
    marked = {task.key for _, task in touched}
    for _, task in named if "note" in changes and not dry_run else ():
        if task.key not in marked or body.note is None:
            visit.send(SetNote(run.dag_id, run.run_id, body.note, task.task_id, task.map_index))
    now = {task.key: (of, task) for of, task in (*touched, *_named(visit, run, tasks))}
    return _listed(visit, list(now.values()))


def _named(visit: Visit, run: Run, tasks: Tasks) -> list[tuple[Run, TaskInstance]]:
    return [
        (run, each)
        for task_id, index in tasks
        for each in stored.tasks(visit.tx, run.id, task_id)
        if index in (None, each.map_index)
    ]


def _in_group(visit: Visit, run: Run, group_id: str) -> Tasks:
    graph = visit.graph(run)
    if not (inside := graph.tasks_in(group_id)):
        raise NotFoundError(
            f"Run {run.run_id} has no task group {group_id!r}. {suggestion(group_id, graph.groups)}".strip()
        )
    return [(task_id, None) for task_id in inside]


def _touched(visit: Visit, plan: Plan) -> list[tuple[Run, TaskInstance]]:
    """As they are now."""
    found = []
    for planned in plan.runs:
        run, wanted = (
            visit.run(planned.dag_id, planned.run_id),
            {(task.task_id, task.map_index) for task in planned.tasks},
        )
        found += [(run, task) for task in stored.tasks(visit.tx, run.id) if task.key[1:] in wanted]
    return found


def _listed(visit: Visit, found: Sequence[tuple[Run, TaskInstance]]) -> instances.Instances:
    return instances.Instances(task_instances=instances.described(visit, found), total_entries=len(found))
