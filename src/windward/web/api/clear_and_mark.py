"""Clearing and marking."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from windward.engine.planning import MAX_NOTE_LENGTH
from windward.model.access import Right
from windward.model.errors import ConflictError, NotFoundError, WindwardError, suggestion
from windward.model.plans import Plan, Selection
from windward.model.records import Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import ACTIVE, RunState, TaskState
from windward.protocol.commands import Clear, Mark, MarkRuns, Part, SetNote, Together
from windward.scheduler.reading import plans
from windward.store import runs as stored
from windward.web.api import instances, runs
from windward.web.api.shapes import RUN, TASK, Body, Counted, Mask, Moment, Whole, routes
from windward.web.guard import Visiting, needs
from windward.web.masked_edits import restore
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Clear and mark")

Note = Annotated[str, Field(max_length=MAX_NOTE_LENGTH)]
Tasks = list[tuple[str, int | None]]
_IN_ANY_CASE = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)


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
    new_state: Annotated[Literal["success", "failed", "skipped"], _IN_ANY_CASE] | None = None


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
    plan = visit.plan_clear(selection)
    if not body.dry_run:
        states = {task.state for run in plan.runs for task in run.tasks}
        if body.prevent_running_task and TaskState.RUNNING in states:
            raise ConflictError("Some of those tasks are running, and prevent_running_task is set.")
        if not body.reset_dag_runs and any(run.state not in ACTIVE for run in plan.runs):
            raise WindwardError("A task that is cleared runs again, so its run must too. Leave out reset_dag_runs.")
        # Through a marker, a plan that has changed since could reach a DAG that this user may not change.
        crosses = body.include_downstream and any(
            task.external_marker for task in visit.graph(visit.dag(dag_id)).spec.tasks
        )
        expected = plan.digest if crosses or body.prevent_running_task else None
        plan = visit.send(Clear(selection, expected, note=body.note))
    return _listed(visit, _touched(visit, plan))


@router.post(RUN + "/clear")
@needs(Right.EDIT)
def clear_dag_run(visit: Visiting, dag_id: str, dag_run_id: str, body: ClearRun) -> ToClear | runs.DagRun:
    """Run a run again. By default it is a preview."""
    run = visit.run(dag_id, dag_run_id)
    if body.dry_run:
        return clearing_preview(visit, [run], body)
    visit.send(Together(clearing(visit, run, body)))
    return runs.get_dag_run(visit, dag_id, dag_run_id)


@router.patch(RUN)
@needs(Right.EDIT)
def patch_dag_run(
    visit: Visiting, dag_id: str, dag_run_id: str, body: RunPatch, update_mask: Mask = None
) -> runs.DagRun:
    """Mark a run, or set its note."""
    visit.send(Together(patching(visit, visit.run(dag_id, dag_run_id), body, update_mask)))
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


def clearing(visit: Visit, run: Run, body: ClearRun) -> list[Part]:
    commands: list[Part] = [Clear(_to_clear(visit, run, body))]
    if body.note is not None:
        commands.append(SetNote(run.dag_id, run.run_id, _note(visit, body.note, run.note)))
    return commands


def clearing_preview(visit: Visit, of_runs: Sequence[Run], body: ClearRun) -> ToClear:
    found: list[instances.Instance | NewTask] = []
    for run in of_runs:
        plan = plans.to_clear(visit.tx, _to_clear(visit, run, body))
        planned = {task.task_id for each in plan.runs for task in each.tasks}
        found += instances.described(visit, _touched(visit, plan))
        for spec in _new_tasks(visit, run):
            if spec.task_id in planned:
                found.append(NewTask(task_id=spec.task_id, task_display_name=spec.display_name or spec.task_id))
    return ToClear(task_instances=found, total_entries=len(found))


def patching(visit: Visit, run: Run, body: RunPatch, mask: list[str] | None) -> list[Part]:
    changes = body.changes(mask)
    commands: list[Part] = []
    if changes.get("state"):
        commands.append(MarkRuns(Selection(dag_id=run.dag_id, run_ids=[run.run_id]), RunState(changes["state"])))
    if "note" in changes:
        commands.append(SetNote(run.dag_id, run.run_id, _note(visit, body.note, run.note)))
    return commands


def marking(visit: Visit, run: Run, tasks: Tasks, body: MarkTasks, mask: list[str] | None) -> list[Part]:
    """The mark, if there is one, comes first."""
    changes, named = body.changes(mask), _named(visit, run, tasks)
    if not named:
        task_id, index = tasks[0]
        raise _no_such_task(visit, run, task_id, index)
    commands: list[Part] = []
    if changes.get("new_state"):
        selection = Selection(dag_id=run.dag_id, run_ids=[run.run_id], tasks=tasks, **body.reach())
        commands.append(Mark(selection, TaskState(changes["new_state"]), note=changes.get("note")))
    if "note" in changes:  # A mark passes over the tasks that have its state already.
        commands += [
            SetNote(run.dag_id, run.run_id, _note(visit, body.note, task.note), task.task_id, task.map_index)
            for _, task in named
        ]
    return commands


def _to_clear(visit: Visit, run: Run, body: ClearRun) -> Selection:
    if body.only_failed and body.only_new:
        raise WindwardError("only_failed and only_new exclude each other.")
    return Selection(
        dag_id=run.dag_id,
        run_ids=[run.run_id],
        tasks=[(spec.task_id, None) for spec in _new_tasks(visit, run)] if body.only_new else None,
        only_failed=body.only_failed,
        latest_graph=body.only_new or body.run_on_latest_version is not False,
    )


def _new_tasks(visit: Visit, run: Run) -> list[TaskSpec]:
    latest, known = visit.graph(visit.dag(run.dag_id)), visit.graph(run).tasks
    return [spec for spec in latest.spec.tasks if spec.task_id not in known]


def _mark(
    visit: Visit, run: Run, tasks: Tasks, body: MarkTasks, mask: list[str] | None, *, dry_run: bool
) -> instances.Instances:
    commands = marking(visit, run, tasks, body, mask)
    mark = next((each for each in commands if isinstance(each, Mark)), None)
    if dry_run:
        if mark:
            return _listed(visit, _touched(visit, plans.to_mark(visit.tx, mark.selection, mark.state)))
        return _listed(visit, _named(visit, run, tasks))
    replies = visit.send(Together(commands))
    touched = _touched(visit, replies[0].unwrap(Plan)) if mark else []
    once_each = {task.key: (of, task) for of, task in (*touched, *_named(visit, run, tasks))}
    return _listed(visit, list(once_each.values()))


def _no_such_task(visit: Visit, run: Run, task_id: str, index: int | None) -> NotFoundError:
    known = visit.graph(run).tasks
    if task_id in known and index is not None:
        return NotFoundError(f"Task {task_id!r} has no map index {index} in run {run.run_id}.")
    fix = "" if task_id in known else suggestion(task_id, known)
    return NotFoundError(f"Run {run.run_id} has no task {task_id[:250]!r}. {fix}".strip())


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
        run = visit.run(planned.dag_id, planned.run_id)
        wanted = {(task.task_id, task.map_index) for task in planned.tasks}
        found += [(run, task) for task in stored.tasks(visit.tx, run.id) if (task.task_id, task.map_index) in wanted]
    return found


def _listed(visit: Visit, found: Sequence[tuple[Run, TaskInstance]]) -> instances.Instances:
    return instances.Instances(task_instances=instances.described(visit, found), total_entries=len(found))


def _note(visit: Visit, given: str | None, stored: str | None) -> str | None:
    """Return the note to store. A mask that was sent back never replaces the secret that it stands for."""
    note: str | None = restore(given, shown(visit, stored), stored)
    return note
