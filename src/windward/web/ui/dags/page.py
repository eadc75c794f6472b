"""What all tabs of a DAG share: the header, and the side panel for the selected run or task."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from fastapi import Response

from windward.engine.graph import Graph
from windward.model.errors import NotFoundError, suggestion
from windward.model.i18n import Phrase
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance, TaskKey, Wait
from windward.model.spec import TaskSpec
from windward.model.states import SUSPENDED_STATES, TERMINAL_STATES, RunState, TaskState
from windward.protocol.reports import Rendering
from windward.queries import assets, dag_code, lookups, runs
from windward.queries.dag_code import RunGraphs
from windward.queries.why import Cause, is_blocked
from windward.web.ui.components import status
from windward.web.ui.components.status import WORST_FIRST, sorted_counts
from windward.web.ui.dags import task_details
from windward.web.ui.dags.selection import PageSelection, selection_link
from windward.web.ui.view import View

TABS = {"logs": Phrase("Logs"), "rendered": Phrase("Rendered"), "xcom": Phrase("XCom"), "details": Phrase("Details")}
MAX_INSTANCES = 120
_TABS_WITH_TASK_PANEL = ("grid", "graph", "tree", "gantt")
_TABS_WITH_RUN_PANEL = ("grid", "tree")


@dataclass
class TaskPanel:
    """The side panel for a task, or for one of its instances in a run."""

    template = "panel/task.html"
    tabs = TABS
    #: The task and its graph, as they were when the shown attempt ran.
    spec: TaskSpec
    graph: Graph
    run: Run | None
    task: TaskInstance | None = None
    tab: str = "details"
    #: For a mapped task: the instances to show, and the counts of all instances.
    instances: list[TaskInstance] = field(default_factory=list)
    counts: list[tuple[TaskState, int]] = field(default_factory=list)
    #: The instances that succeeded after a failed attempt.
    retried: set[TaskKey] = field(default_factory=set)
    attempts: list[Attempt] = field(default_factory=list)
    #: The attempt that is shown, and the number of the code version that it ran.
    attempt: Attempt | None = None
    version: int | None = None
    causes: list[Cause] = field(default_factory=list)
    blocked: bool = False
    waiting_since: datetime | None = None
    wait: Wait | None = None
    failure: task_details.FailureDetails | None = None
    rendering: Rendering | None = None
    #: The data for the panel's current tab.
    content: Any = None


@dataclass
class RunPanel:
    """The side panel for a run."""

    template = "panel/run.html"
    run: Run
    causes: list[Cause]
    blocked: bool
    counts: list[tuple[TaskState, int]]
    has_failures: bool
    events: list[assets.EventWithRun]
    versions: list[int]


def render_dag_tab(view: View, selection: PageSelection, tab: str, **context: Any) -> Response:
    """Render one of a DAG's tabs, with its header and any side panel."""
    dag = selection.dag
    panel: TaskPanel | RunPanel | None = None
    if selection.task_id and tab in _TABS_WITH_TASK_PANEL:
        panel = _task_panel(view, selection, selection.task_id)
    elif selection.run and selection.run_is_explicit and tab in _TABS_WITH_RUN_PANEL:
        panel = _run_panel(view, selection.run)
    return view.render(
        f"dag/{tab}.html",
        dag=dag,
        selection=selection,
        current_tab=tab,
        panel=panel,
        pause_status=status.describe_pause(view.ctx, dag) if dag.paused else None,
        asset_condition=status.describe_asset_condition(view.ctx, dag),
        no_run_causes=[] if selection.run else view.ctx.explain_dag(dag.dag_id),
        selection_link=partial(selection_link, view),
        **context,
    )


def nearby_runs(view: View, selection: PageSelection) -> list[Run]:
    """Return the runs around the selected one, newest first, for the run picker."""
    if not selection.run:
        return []
    before = runs.runs_before(view.ctx.tx, selection.dag.dag_id, selection.run, 15)
    after = runs.runs_after(view.ctx.tx, selection.run, 10)
    return [*before, *after][::-1]


def _run_panel(view: View, run: Run) -> RunPanel:
    ctx, tx = view.ctx, view.ctx.tx
    needs_explaining = run.state is not RunState.SUCCESS or run.reason
    causes = status.localize_causes(ctx, ctx.explain_run(run)) if needs_explaining else []
    return RunPanel(
        run,
        causes,
        is_blocked(causes),
        sorted_counts(runs.task_counts(tx, [run.id])[run.id]),
        run.state is RunState.FAILED or bool(runs.first_failures(tx, [run.id])),
        assets.triggering_events(tx, run.id),
        [version.number for version in dag_code.versions_of_run(ctx, run)],
    )


def _task_panel(view: View, selection: PageSelection, task_id: str) -> TaskPanel:
    ctx, tx, run = view.ctx, view.ctx.tx, selection.run
    instances = runs.task_instances(tx, run.id, task_id) if run else []
    graph = selection.graph if task_id in selection.graph.tasks else ctx.graph(selection.dag)
    spec = graph.tasks.get(task_id)
    if not (spec or instances or runs.latest_run_with_task(tx, selection.dag.dag_id, task_id)):
        fix = suggestion(task_id, selection.graph.tasks)
        raise NotFoundError(f"DAG {selection.dag.dag_id!r} has no task {task_id[:250]!r}. {fix}".strip())
    panel = TaskPanel(spec or TaskSpec(task_id=task_id, operator=""), graph, run)
    if not run or not instances:
        return panel
    attempts = runs.attempts(tx, run.id, task_id)
    instances += lookups.replaced_instances(instances, attempts)
    task = next((instance for instance in instances if instance.map_index == selection.map_index), instances[0])
    panel.task = task
    if task.map_index != UNMAPPED or len(instances) > 1:
        panel.retried = runs.retried_instances(tx, [run.id], [task_id])
        ranked = sorted(instances, key=lambda other: (WORST_FIRST.index(other.state), other.key not in panel.retried))
        shown = {instance.map_index: instance for instance in (task, *ranked[:MAX_INSTANCES])}
        panel.instances = [shown[index] for index in sorted(shown)]
        panel.counts = sorted_counts(runs.Counts(instance.state for instance in instances))
    panel.attempts = attempts.get(task.key, [])
    attempt = panel.attempt = selection.attempt_among(panel.attempts)
    is_selected = attempt is not None and attempt.try_number == selection.try_number
    panel.graph = RunGraphs(ctx, run).of_task(task_id, attempt if is_selected or task.started_at else None)
    panel.spec = panel.graph.tasks.get(task_id, panel.spec)
    version = dag_code.version_of_attempt(ctx, run, attempt)
    panel.version = version.number if version else None
    panel.rendering = runs.get_rendering(tx, task.key)
    if attempt and attempt.failure and (is_selected or task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)):
        panel.failure = task_details.failure_details(ctx, selection.dag, run, attempt, attempt.failure)
    if task.reason:
        panel.causes = status.localize_causes(ctx, ctx.explain_task(run, task_id, task.map_index))
        panel.blocked = is_blocked(panel.causes)
    if task.state not in TERMINAL_STATES:
        panel.waiting_since = _waiting_since(view, run, task, panel.spec)
        panel.wait = status.find_wait(ctx, task)
    panel.tab = view.form.choice("tab", TABS)
    panel.content = _tab_content(view, panel, run, task)
    return panel


def _tab_content(view: View, panel: TaskPanel, run: Run, task: TaskInstance) -> Any:
    match panel.tab:
        case "logs":
            return task_details.log_excerpt(view, panel.attempt) if panel.attempt else None
        case "rendered":
            return task_details.rendered_templates(view, run, task, panel.spec, panel.rendering)
        case "xcom":
            return task_details.xcom_page(view, task)
    return None


def _waiting_since(view: View, run: Run, task: TaskInstance, spec: TaskSpec) -> datetime | None:
    """Return when an unfinished task instance began its current wait."""
    if task.state in SUSPENDED_STATES or task.state is TaskState.RUNNING:
        return min(filter(None, (task.waiting_since, task.started_at)), default=None)
    if task.state is TaskState.UP_FOR_RETRY:
        return task.ended_at
    parents = runs.instances(view.ctx.tx, run.id, spec.upstream) if task.state is TaskState.SCHEDULED else []
    return max(filter(None, (run.queued_at, run.started_at, *(parent.ended_at for parent in parents))))
