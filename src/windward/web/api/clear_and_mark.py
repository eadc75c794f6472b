"""Routes that clear and mark runs and task instances, one at a time or in bulk."""

from collections.abc import Sequence
from datetime import UTC
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from windward import timetables
from windward.engine.run_creation import MAX_NOTE_LENGTH
from windward.model.access import Permission
from windward.model.errors import ConflictError, NotFoundError, WindwardError, suggestion
from windward.model.loops import Position
from windward.model.plans import Plan, Selection
from windward.model.records import UNMAPPED, Run, TaskInstance
from windward.model.schedules import CronIntervalSchedule, CronTriggerSchedule
from windward.model.spec import TaskSpec
from windward.model.states import ACTIVE_RUN_STATES, RunState, TaskState
from windward.protocol import commands
from windward.protocol.commands import Batch, ClearTaskInstances, DeleteRun, MarkRuns, MarkTaskInstances, SetNote
from windward.queries import listings, plans
from windward.queries.listings import Op, Search
from windward.queries.masking import edited_text
from windward.queries.runs import by_run_id, task_instances
from windward.web.api import common, runs
from windward.web.api.common import RUN, TASK, Body, Collection, Create, Delete, Int32, Update, UtcDatetime
from windward.web.api.task_instances import TaskInstanceDetails, TaskInstances, instance_responses
from windward.web.core.context import ANY, RequestContext
from windward.web.core.security import Ctx

router = common.api_router("Clear and mark")

Note = Annotated[str, Field(max_length=MAX_NOTE_LENGTH)]
_TaskSelector = list[tuple[str, int | None]]
_Commands = list[commands.BatchableCommand]
MAX_RUNS = 1000
_PARTITION_DATE_HELP = "Inclusive. As in Airflow, it is read in the time zone of the schedule, whatever its offset."
_CRON_SCHEDULES = (CronIntervalSchedule, CronTriggerSchedule)
_IN_ANY_CASE = BeforeValidator(lambda state: state.lower() if isinstance(state, str) else state)


class IncludeOptions(Body):
    """The options that extend a clear or a mark to related tasks and runs."""

    note: Note | None = None
    include_upstream: bool = False
    include_downstream: bool = False
    include_future: bool = False
    include_past: bool = False

    def selection_options(self) -> dict[str, Any]:
        """Return the `include_` options as arguments for a `Selection`."""
        return {name: getattr(self, f"include_{name}") for name in ("upstream", "downstream", "future", "past")}


class ClearTasks(IncludeOptions):
    """The task instances to clear."""

    dry_run: bool = True
    dag_run_id: str | None = None
    start_date: UtcDatetime | None = None
    end_date: UtcDatetime | None = None
    task_ids: list[str | tuple[str, Int32]] | None = Field(None, min_length=1)
    only_failed: bool = True
    only_running: bool = False
    reset_dag_runs: bool = True
    run_on_latest_version: bool | None = None
    prevent_running_task: bool = False

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.only_failed and self.only_running:
            raise ValueError("only_failed and only_running exclude each other, and only_failed is true by default")
        if self.start_date and self.end_date and self.start_date > self.end_date:
            raise ValueError("start_date is after end_date")
        if self.dag_run_id is not None and (self.start_date or self.end_date):
            raise ValueError("give dag_run_id, or start_date and end_date, but not both")
        return self


class MarkTasks(IncludeOptions):
    """The state or the note to give task instances."""

    new_state: Annotated[Literal["success", "failed", "skipped"], _IN_ANY_CASE] | None = None


class ClearRun(Body):
    """How to clear a run."""

    dry_run: bool = True
    only_failed: bool = False
    only_new: bool = False
    run_on_latest_version: bool | None = None
    note: Note | None = None


class RunPatch(Body):
    """The state or the note to give a run."""

    state: Literal["queued", "success", "failed"] | None = None
    note: Note | None = None


class NewTask(BaseModel):
    """A task that a run would gain from its DAG's latest version."""

    task_id: str
    task_display_name: str


class ClearPreview(Collection):
    """The task instances that clearing would run."""

    task_instances: list[TaskInstanceDetails | NewTask]


class NamedRun(Body):
    """The ids of a run."""

    dag_run_id: str
    dag_id: str | None = Field(None, description="Needed if the path has `~`.")


class RunChange(NamedRun, RunPatch):
    """A run, and the state or the note to give it."""


class TaskChange(MarkTasks):
    """A task instance, and the state or the note to give it."""

    task_id: str
    map_index: Int32 | None = None
    dag_id: str | None = Field(None, description="Needed if the path has `~`.")
    dag_run_id: str | None = Field(None, description="Needed if the path has `~`.")


class ClearRuns(ClearRun):
    """The runs to clear, by their ids or by their partitions."""

    dag_runs: list[RunChange] = Field([], max_length=MAX_RUNS, description="Only their ids are used.")
    partition_key: str | None = None
    partition_date_start: common.WallClock | None = Field(None, description=_PARTITION_DATE_HELP)
    partition_date_end: common.WallClock | None = Field(None, description=_PARTITION_DATE_HELP)

    @model_validator(mode="after")
    def _check_selector(self) -> Self:
        start, end = self.partition_date_start, self.partition_date_end
        if [bool(self.dag_runs), self.partition_key is not None, bool(start or end)].count(True) != 1:
            raise ValueError("give one of: dag_runs; partition_key; partition_date_start or partition_date_end")
        if start and end and start > end:
            raise ValueError("partition_date_start is after partition_date_end")
        return self


@router.post("/dags/{dag_id}/clearTaskInstances", Permission.EDIT)
def post_clear_task_instances(ctx: Ctx, dag_id: str, body: ClearTasks) -> TaskInstances:
    """Clear task instances so that they run again. By default this only previews, and takes the failed ones."""
    selection = Selection(
        dag_id=ctx.dag(dag_id, Permission.EDIT).dag_id,
        run_ids=[] if body.dag_run_id is None else [body.dag_run_id],
        start=body.start_date,
        end=body.end_date,
        tasks=[(task, None) if isinstance(task, str) else task for task in body.task_ids or ()] or None,
        only_failed=body.only_failed,
        only_running=body.only_running,
        latest_graph=body.run_on_latest_version is not False,
        **body.selection_options(),
    )
    plan = ctx.plan_clear(selection)
    if not body.dry_run:
        states = {task.state for run in plan.runs for task in run.tasks}
        if body.prevent_running_task and TaskState.RUNNING in states:
            raise ConflictError("Some of those tasks are running, and prevent_running_task is set.")
        if not body.reset_dag_runs and any(run.state not in ACTIVE_RUN_STATES for run in plan.runs):
            raise WindwardError("A task that is cleared runs again, so its run must too. Leave out reset_dag_runs.")
        # Through an ExternalTaskMarker, a plan that has changed since could reach a DAG that the user may not edit.
        has_marker = any(task.external_marker for task in ctx.graph(ctx.dag(dag_id)).spec.tasks)
        expected = plan.digest if (has_marker and body.include_downstream) or body.prevent_running_task else None
        plan = ctx.send(ClearTaskInstances(selection, expected, note=body.note))
    return _instances_response(ctx, _planned_instances(ctx, plan))


@router.post(RUN + "/clear", Permission.EDIT)
def clear_dag_run(ctx: Ctx, dag_id: str, dag_run_id: str, body: ClearRun) -> ClearPreview | runs.DagRun:
    """Clear a run so that it runs again. By default this only previews."""
    run = ctx.run(dag_id, dag_run_id)
    if body.dry_run:
        return _preview_clear_runs(ctx, [run], body)
    ctx.send(Batch(_clear_run_commands(ctx, run, body)))
    return runs.get_dag_run(ctx, dag_id, dag_run_id)


@router.patch(RUN, Permission.EDIT)
def patch_dag_run(
    ctx: Ctx, dag_id: str, dag_run_id: str, body: RunPatch, update_mask: common.UpdateMask = None
) -> runs.DagRun:
    """Mark a run, or set its note."""
    ctx.send(Batch(_patch_run_commands(ctx, ctx.run(dag_id, dag_run_id), body, update_mask)))
    return runs.get_dag_run(ctx, dag_id, dag_run_id)


@router.patch(TASK + "/dry_run", Permission.EDIT)
@router.patch(TASK + "/{map_index}/dry_run", Permission.EDIT)
def patch_task_instance_dry_run(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    body: MarkTasks,
    map_index: Int32 | None = None,
    update_mask: common.UpdateMask = None,
) -> TaskInstances:
    """List the task instances that a mark would change."""
    return _mark(ctx, ctx.run(dag_id, dag_run_id), [(task_id, map_index)], body, update_mask, dry_run=True)


@router.patch(TASK, Permission.EDIT)
@router.patch(TASK + "/{map_index}", Permission.EDIT)
def patch_task_instance(
    ctx: Ctx,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    body: MarkTasks,
    map_index: Int32 | None = None,
    update_mask: common.UpdateMask = None,
) -> TaskInstances:
    """Mark a task instance, or set its note. With no map index, this applies to all instances of the task."""
    return _mark(ctx, ctx.run(dag_id, dag_run_id), [(task_id, map_index)], body, update_mask, dry_run=False)


@router.patch(RUN + "/taskGroupInstances/{group_id}/dry_run", Permission.EDIT)
def patch_task_group_instances_dry_run(
    ctx: Ctx, dag_id: str, dag_run_id: str, group_id: str, body: MarkTasks
) -> TaskInstances:
    run = ctx.run(dag_id, dag_run_id)
    return _mark(ctx, run, _tasks_in_group(ctx, run, group_id), body, None, dry_run=True)


@router.patch(RUN + "/taskGroupInstances/{group_id}", Permission.EDIT)
def patch_task_group_instances(
    ctx: Ctx, dag_id: str, dag_run_id: str, group_id: str, body: MarkTasks, update_mask: common.UpdateMask = None
) -> TaskInstances:
    """Mark every task of a group."""
    run = ctx.run(dag_id, dag_run_id)
    return _mark(ctx, run, _tasks_in_group(ctx, run, group_id), body, update_mask, dry_run=False)


@router.post("/dags/{dag_id}/clearDagRuns", Permission.EDIT)
def clear_dag_runs(ctx: Ctx, dag_id: str, body: ClearRuns) -> ClearPreview | runs.DagRuns:
    """Clear runs by their ids or by their partitions. By default this only previews."""
    if body.dag_runs:
        named = [_find_run(ctx, dag_id, entry.dag_id, entry.dag_run_id) for entry in body.dag_runs]
        found = list({run.id: run for run in named}.values())
    else:
        found = _runs_of_partitions(ctx, dag_id, body)
    if body.dry_run:
        return _preview_clear_runs(ctx, found, body)
    ctx.send(Batch([command for run in found for command in _clear_run_commands(ctx, run, body)]))
    cleared = runs.run_responses(ctx, [ctx.run(run.dag_id, run.run_id) for run in found])
    return runs.DagRuns(dag_runs=cleared, total_entries=len(cleared))


@router.patch("/dags/{dag_id}/dagRuns", Permission.EDIT)
def bulk_dag_runs(ctx: Ctx, dag_id: str, body: common.Bulk[RunChange]) -> common.BulkResults:
    """Mark or delete runs."""

    def apply(action: Create[RunChange] | Update[RunChange] | Delete[RunChange]) -> list[str]:
        if isinstance(action, Create):
            raise WindwardError("Runs cannot be created in bulk. Trigger each one, or create a backfill.")
        permission = Permission.DELETE_RUNS if isinstance(action, Delete) else Permission.EDIT
        changes = [RunChange(dag_run_id=run, dag_id=None) if isinstance(run, str) else run for run in action.entities]
        found = common.find_existing(
            action, changes, lambda entry: _find_run(ctx, dag_id, entry.dag_id, entry.dag_run_id, permission)
        )
        names = list(dict.fromkeys((run.dag_id, run.run_id) for _, run in found))
        batch: _Commands = []
        if isinstance(action, Delete):
            batch += [DeleteRun(*name) for name in names]
        else:
            for change, run in found:
                batch += _patch_run_commands(ctx, run, change, action.update_mask)
        ctx.send(Batch(batch))
        return [".".join(name) for name in names]

    return common.apply_actions(body, apply)


@router.patch(RUN + "/taskInstances", Permission.EDIT)
def bulk_task_instances(ctx: Ctx, dag_id: str, dag_run_id: str, body: common.Bulk[TaskChange]) -> common.BulkResults:
    """Mark tasks, or set their notes."""

    def plan_change(change: TaskChange, mask: list[str] | None) -> tuple[str, _Commands]:
        run = _find_run(ctx, dag_id, change.dag_id, _path_or_body("dag_run_id", dag_run_id, change.dag_run_id))
        index = UNMAPPED if change.map_index is None else change.map_index
        name = f"{run.dag_id}.{run.run_id}.{change.task_id}[{index}]"
        return name, _mark_commands(ctx, run, [(change.task_id, change.map_index)], change, mask)

    def apply(action: Create[TaskChange] | Update[TaskChange] | Delete[TaskChange]) -> list[str]:
        if not isinstance(action, Update):
            raise WindwardError("A task instance cannot be created or deleted by itself. Clear it, or delete its run.")
        found = common.find_existing(action, action.entities, lambda change: plan_change(change, action.update_mask))
        ctx.send(Batch([command for _, (_, batch) in found for command in batch]))
        return [name for _, (name, _) in found]

    return common.apply_actions(body, apply)


def _clear_run_commands(ctx: RequestContext, run: Run, body: ClearRun) -> _Commands:
    batch: _Commands = [ClearTaskInstances(_run_selection(ctx, run, body))]
    if body.note is not None:
        batch.append(SetNote(run.dag_id, run.run_id, edited_text(ctx, body.note, run.note)))
    return batch


def _preview_clear_runs(ctx: RequestContext, dag_runs: Sequence[Run], body: ClearRun) -> ClearPreview:
    found: list[TaskInstanceDetails | NewTask] = []
    for run in dag_runs:
        plan = ctx.plan_clear(_run_selection(ctx, run, body))
        planned = {task.task_id for planned_run in plan.runs for task in planned_run.tasks}
        found += instance_responses(ctx, _planned_instances(ctx, plan))
        for spec in _new_tasks(ctx, run):
            if spec.task_id in planned:
                found.append(NewTask(task_id=spec.task_id, task_display_name=spec.display_name or spec.task_id))
    return ClearPreview(task_instances=found, total_entries=len(found))


def _patch_run_commands(ctx: RequestContext, run: Run, body: RunPatch, mask: list[str] | None) -> _Commands:
    changes = body.changes(mask)
    batch: _Commands = []
    if changes.get("state"):
        batch.append(MarkRuns(Selection(dag_id=run.dag_id, run_ids=[run.run_id]), RunState(changes["state"])))
    if "note" in changes:
        batch.append(SetNote(run.dag_id, run.run_id, edited_text(ctx, body.note, run.note)))
    return batch


def _mark_commands(
    ctx: RequestContext, run: Run, tasks: _TaskSelector, body: MarkTasks, mask: list[str] | None
) -> _Commands:
    """Return the commands that mark task instances and set their notes. The mark, if there is one, comes first."""
    changes, instances = body.changes(mask), _find_instances(ctx, run, tasks)
    if not instances:
        raise _no_such_task(ctx, run, *tasks[0])
    batch: _Commands = []
    if changes.get("new_state"):
        selection = Selection(dag_id=run.dag_id, run_ids=[run.run_id], tasks=tasks, **body.selection_options())
        batch.append(MarkTaskInstances(selection, TaskState(changes["new_state"]), note=changes.get("note")))
    if "note" in changes:  # The mark would not set the note of a task that has its state already.
        for _, task in instances:
            note = edited_text(ctx, body.note, task.note)
            batch.append(SetNote(run.dag_id, run.run_id, note, task.task_id, task.map_index))
    return batch


def _run_selection(ctx: RequestContext, run: Run, body: ClearRun) -> Selection:
    if body.only_failed and body.only_new:
        raise WindwardError("only_failed and only_new exclude each other.")
    return Selection(
        dag_id=run.dag_id,
        run_ids=[run.run_id],
        tasks=[(spec.task_id, None) for spec in _new_tasks(ctx, run)] if body.only_new else None,
        only_failed=body.only_failed,
        latest_graph=body.only_new or body.run_on_latest_version is not False,
    )


def _new_tasks(ctx: RequestContext, run: Run) -> list[TaskSpec]:
    """Return the tasks of a DAG's latest version that a run does not have."""
    latest, known = ctx.graph(ctx.dag(run.dag_id)), ctx.graph(run).tasks
    return [spec for spec in latest.spec.tasks if spec.task_id not in known]


def _mark(
    ctx: RequestContext, run: Run, tasks: _TaskSelector, body: MarkTasks, mask: list[str] | None, *, dry_run: bool
) -> TaskInstances:
    """Mark task instances or set their notes, and return those that change. A dry run only returns them."""
    batch = _mark_commands(ctx, run, tasks, body, mask)
    mark = next((command for command in batch if isinstance(command, MarkTaskInstances)), None)
    if dry_run and mark:
        plan = plans.plan_mark(ctx.tx, mark.selection, mark.state)
        return _instances_response(ctx, _planned_instances(ctx, plan))
    if dry_run:
        return _instances_response(ctx, _find_instances(ctx, run, tasks))
    replies = ctx.send(Batch(batch))
    marked = _planned_instances(ctx, replies[0].unwrap(Plan)) if mark else []
    by_key = {task.key: (owner, task) for owner, task in (*marked, *_find_instances(ctx, run, tasks))}
    return _instances_response(ctx, list(by_key.values()))


def _no_such_task(ctx: RequestContext, run: Run, task_id: str, index: int | None) -> NotFoundError:
    known = ctx.graph(run).tasks
    if task_id in known and index is not None:
        return NotFoundError(f"Task {task_id!r} has no map index {index} in run {run.run_id}.")
    fix = "" if task_id in known else suggestion(task_id, known)
    return NotFoundError(f"Run {run.run_id} has no task {task_id[:250]!r}. {fix}".strip())


def _find_instances(ctx: RequestContext, run: Run, tasks: _TaskSelector) -> list[tuple[Run, TaskInstance]]:
    return [
        (run, instance)
        for task_id, index in tasks
        for instance in task_instances(ctx.tx, run.id, task_id)
        if index in (None, instance.map_index, Position.of(instance.map_index).map_index)
    ]


def _tasks_in_group(ctx: RequestContext, run: Run, group_id: str) -> _TaskSelector:
    graph = ctx.graph(run)
    if not (task_ids := graph.tasks_in(group_id)):
        fix = suggestion(group_id, graph.groups)
        raise NotFoundError(f"Run {run.run_id} has no task group {group_id!r}. {fix}".strip())
    return [(task_id, None) for task_id in task_ids]


def _planned_instances(ctx: RequestContext, plan: Plan) -> list[tuple[Run, TaskInstance]]:
    """Return the task instances of a plan in their current state."""
    found = []
    for planned in plan.runs:
        run = ctx.run(planned.dag_id, planned.run_id)
        wanted = {(task.task_id, task.map_index) for task in planned.tasks}
        found += [(run, task) for task in task_instances(ctx.tx, run.id) if (task.task_id, task.map_index) in wanted]
    return found


def _instances_response(ctx: RequestContext, found: Sequence[tuple[Run, TaskInstance]]) -> TaskInstances:
    return TaskInstances(task_instances=instance_responses(ctx, found), total_entries=len(found))


def _runs_of_partitions(ctx: RequestContext, dag_id: str, body: ClearRuns) -> list[Run]:
    if dag_id == ANY:
        raise WindwardError("Partitions belong to one DAG. Name it in the path, in place of `~`.")
    schedule = ctx.dag(dag_id, Permission.EDIT).spec.timing.schedule
    zone = timetables.tzinfo_of(schedule.zone) if isinstance(schedule, _CRON_SCHEDULES) else UTC
    search = Search(order=["partition_date", "run_id"], limit=MAX_RUNS).where("dag_id", Op.EQUAL, dag_id)
    if body.partition_key is not None:
        search = search.where("partition_key", Op.EQUAL, body.partition_key)
    for comparison, bound in ((Op.GTE, body.partition_date_start), (Op.LTE, body.partition_date_end)):
        if bound:
            search = search.where("partition_date", comparison, bound.replace(tzinfo=zone).astimezone(UTC))
    page = listings.runs(ctx.tx, search)
    if page.total > MAX_RUNS:
        raise WindwardError(f"That is {page.total:,} runs, and a request clears up to {MAX_RUNS:,}. Narrow the dates.")
    return page.rows


def _find_run(
    ctx: RequestContext, in_path: str, in_body: str | None, run_id: str, permission: Permission = Permission.EDIT
) -> Run:
    dag = ctx.dag(_path_or_body("dag_id", in_path, in_body), permission)
    if not (run := by_run_id(ctx.tx, dag.dag_id, run_id)):
        raise NotFoundError(f"DAG {dag.dag_id!r} has no run {run_id[:250]!r}, so nothing was changed.")
    return run


def _path_or_body(name: str, in_path: str, in_body: str | None) -> str:
    """Return an id that is given either in the path or, with `~` there, in an entry of the body."""
    values = {value for value in (in_path, in_body) if value and value != ANY}
    if len(values) != 1:
        raise WindwardError(f"Give one {name}: in the path, or with `~` there, in each entry.")
    return values.pop()
