"""The panel of one task or one run: what happened to it, and why."""

from dataclasses import dataclass, field
from datetime import datetime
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
MOST_INSTANCES = 120


@dataclass
class TaskPanel:
    template = "panel/task.html"
    tabs = TABS

    #: The task, and the graph around it, as the try on show knew them.
    spec: TaskSpec
    graph: Graph
    run: Run | None
    task: TaskInstance | None = None
    tab: str = "details"
    #: Of a mapped task: some of its instances, and all of them counted.
    instances: list[TaskInstance] = field(default_factory=list)
    counts: list[tuple[TaskState, int]] = field(default_factory=list)
    #: Those that succeeded after a failed try.
    retried: set[TaskKey] = field(default_factory=set)
    attempts: list[Attempt] = field(default_factory=list)
    #: The one on show.
    attempt: Attempt | None = None
    version: int | None = None
    chain: list[Cause] = field(default_factory=list)
    blocked: bool = False
    since: datetime | None = None
    wait: Wait | None = None
    failure: task_details.FailureDetails | None = None
    rendering: Rendering | None = None
    #: Whatever its tab shows.
    content: Any = None


@dataclass
class RunPanel:
    template = "panel/run.html"

    run: Run
    chain: list[Cause]
    blocked: bool
    counts: list[tuple[TaskState, int]]
    error: status.Status | None
    events: list[assets.EventWithRun]
    versions: list[int]


def _run_panel(view: View, run: Run) -> RunPanel:
    ctx, tx = view.ctx, view.ctx.tx
    needs_explaining = run.state is not RunState.SUCCESS or run.reason
    chain = status.localize_causes(ctx, ctx.explain_run(run)) if needs_explaining else []
    first = runs.first_failures(tx, [run.id]).get(run.id)
    return RunPanel(
        run,
        chain,
        is_blocked(chain),
        sorted_counts(runs.task_counts(tx, [run.id])[run.id]),
        status.failed_run_status(ctx, run, first) if first or run.state is RunState.FAILED else None,
        assets.triggering_events(tx, run.id),
        [each.number for each in dag_code.versions_of_run(ctx, run)],
    )


def _task_panel(view: View, focus: PageSelection, task_id: str) -> TaskPanel:
    ctx, tx, run = view.ctx, view.ctx.tx, focus.run
    every = runs.task_instances(tx, run.id, task_id) if run else []
    graph = focus.graph if task_id in focus.graph.tasks else ctx.graph(focus.dag)
    spec = graph.tasks.get(task_id)
    if not (spec or every or runs.latest_run_with_task(tx, focus.dag.dag_id, task_id)):
        fix = suggestion(task_id, focus.graph.tasks)
        raise NotFoundError(f"DAG {focus.dag.dag_id!r} has no task {task_id[:250]!r}. {fix}".strip())
    panel = TaskPanel(spec or TaskSpec(task_id=task_id, operator=""), graph, run)
    if not run or not every:
        return panel

    attempts = runs.attempts(tx, run.id, task_id)
    every += lookups.replaced_instances(every, attempts)
    task = panel.task = next((each for each in every if each.map_index == focus.map_index), every[0])
    if task.map_index != UNMAPPED or len(every) > 1:
        panel.retried = runs.retried_instances(tx, [run.id], [task_id])
        ranked = sorted(every, key=lambda other: (WORST_FIRST.index(other.state), other.key not in panel.retried))
        shown = {each.map_index: each for each in (task, *ranked[:MOST_INSTANCES])}
        panel.instances = [shown[index] for index in sorted(shown)]
        panel.counts = sorted_counts(runs.Counts(each.state for each in every))
    panel.attempts = attempts.get(task.key, [])
    attempt = panel.attempt = focus.attempt_among(panel.attempts)
    chosen = attempt is not None and attempt.try_number == focus.try_number
    panel.graph = RunGraphs(ctx, run).of_task(task_id, attempt if chosen or task.started_at else None)
    panel.spec = panel.graph.tasks.get(task_id, panel.spec)
    panel.version = version.number if (version := dag_code.version_of_attempt(ctx, run, attempt)) else None
    panel.rendering = runs.get_rendering(tx, task.key)
    if attempt and attempt.failure and (chosen or task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)):
        panel.failure = task_details.failure_details(ctx, focus.dag, run, attempt, attempt.failure)
    if task.reason:
        panel.chain = status.localize_causes(ctx, ctx.explain_task(run, task_id, task.map_index))
        panel.blocked = is_blocked(panel.chain)
    if task.state not in TERMINAL_STATES:
        panel.since = _waiting_since(view, run, task, panel.spec)
        panel.wait = next(
            (each for each in runs.waits(tx, run.id) if (each.task_id, each.map_index) == task.key[1:]), None
        )
    panel.tab = view.form.choice("tab", TABS)
    panel.content = _content(view, panel, run, task)
    return panel


def _content(view: View, panel: TaskPanel, run: Run, task: TaskInstance) -> Any:
    match panel.tab:
        case "logs":
            return task_details.log_excerpt(view, panel.attempt) if panel.attempt else None
        case "rendered":
            return task_details.rendered_templates(view, run, task, panel.spec, panel.rendering)
        case "xcom":
            return task_details.xcom_page(view, task)
    return None


def _waiting_since(view: View, run: Run, task: TaskInstance, spec: TaskSpec) -> datetime | None:
    if task.state in SUSPENDED_STATES or task.state is TaskState.RUNNING:
        return min(filter(None, (task.waiting_since, task.started_at)), default=None)
    if task.state is TaskState.UP_FOR_RETRY:
        return task.ended_at
    parents = runs.instances(view.ctx.tx, run.id, spec.upstream) if task.state is TaskState.SCHEDULED else []
    return max(filter(None, (run.queued_at, run.started_at, *(each.ended_at for each in parents))))


_WITH_TASK_PANEL = ("grid", "graph", "tree", "gantt")
_WITH_RUN_PANEL = ("grid", "tree")


def render_dag_tab(view: View, focus: PageSelection, tab: str, **context: Any) -> Response:
    dag = focus.dag
    shown: TaskPanel | RunPanel | None = None
    if focus.task_id and tab in _WITH_TASK_PANEL:
        shown = _task_panel(view, focus, focus.task_id)
    elif focus.run and focus.run_is_chosen and tab in _WITH_RUN_PANEL:
        shown = _run_panel(view, focus.run)
    return view.page(
        f"dag/{tab}.html",
        dag=dag,
        focus=focus,
        current_tab=tab,
        panel=shown,
        pause=status.describe_pause(view.ctx, dag) if dag.paused else None,
        condition=status.describe_asset_condition(view.ctx, dag),
        why_idle=[] if focus.run else view.ctx.explain_dag(dag.dag_id),
        select=lambda **chosen: selection_link(view, **chosen),
        **context,
    )


def nearby_runs(view: View, focus: PageSelection) -> list[Run]:
    """To choose from on a tab that shows one run. Newest first."""
    if not focus.run:
        return []
    tx = view.ctx.tx
    return [*runs.runs_before(tx, focus.dag.dag_id, focus.run, 15), *runs.runs_after(tx, focus.run, 10)][::-1]
