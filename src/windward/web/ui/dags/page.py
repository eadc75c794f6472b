"""The panel of one task or one run: what happened to it, and why."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from windward.engine.graph import Graph
from windward.model.errors import NotFoundError, suggestion
from windward.model.phrases import Phrase
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance, TaskKey, Wait
from windward.model.spec import TaskSpec
from windward.model.states import FINAL, SUSPENDED, RunState, TaskState
from windward.protocol.reports import Rendering
from windward.scheduler.reading import queries
from windward.scheduler.reading.why import Cause, is_blocked
from windward.store import assets, renderings, runs, summaries
from windward.web import diagnosis, sources
from windward.web.pages import causes, logs, postmortem, status, values
from windward.web.pages.counts import WORST_FIRST, in_order
from windward.web.pages.focus import Focus
from windward.web.pages.view import View
from windward.web.run_graphs import RunGraphs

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
    failure: postmortem.Postmortem | None = None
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
    events: list[assets.Sourced]
    versions: list[int]


def of_run(view: View, run: Run) -> RunPanel:
    visit, tx = view.visit, view.visit.tx
    needs_explaining = run.state is not RunState.SUCCESS or run.reason
    chain = causes.retold(visit, diagnosis.of_run(visit, run)) if needs_explaining else []
    first = summaries.first_failures(tx, [run.id]).get(run.id)
    return RunPanel(
        run,
        chain,
        is_blocked(chain),
        in_order(summaries.task_counts(tx, [run.id])[run.id]),
        status.of_failed(visit, run, first) if first or run.state is RunState.FAILED else None,
        assets.that_triggered(tx, run.id),
        [each.number for each in sources.versions_of(visit, run)],
    )


def of_task(view: View, focus: Focus, task_id: str) -> TaskPanel:
    visit, tx, run = view.visit, view.visit.tx, focus.run
    every = runs.tasks(tx, run.id, task_id) if run else []
    graph = focus.graph if task_id in focus.graph.tasks else visit.graph(focus.dag)
    spec = graph.tasks.get(task_id)
    if not (spec or every or summaries.last_with(tx, focus.dag.dag_id, task_id)):
        fix = suggestion(task_id, focus.graph.tasks)
        raise NotFoundError(f"DAG {focus.dag.dag_id!r} has no task {task_id[:250]!r}. {fix}".strip())
    panel = TaskPanel(spec or TaskSpec(task_id=task_id, operator=""), graph, run)
    if not run or not every:
        return panel

    attempts = runs.attempts(tx, run.id, task_id)
    every += queries.replaced_instances(every, attempts)
    task = panel.task = next((each for each in every if each.map_index == focus.map_index), every[0])
    if task.map_index != UNMAPPED or len(every) > 1:
        panel.retried = summaries.retried(tx, [run.id], [task_id])
        ranked = sorted(every, key=lambda other: (WORST_FIRST.index(other.state), other.key not in panel.retried))
        shown = {each.map_index: each for each in (task, *ranked[:MOST_INSTANCES])}
        panel.instances = [shown[index] for index in sorted(shown)]
        panel.counts = in_order(summaries.Counts(each.state for each in every))
    panel.attempts = attempts.get(task.key, [])
    attempt = panel.attempt = focus.attempt_among(panel.attempts)
    chosen = attempt is not None and attempt.try_number == focus.try_number
    panel.graph = RunGraphs(visit, run).of_task(task_id, attempt if chosen or task.started_at else None)
    panel.spec = panel.graph.tasks.get(task_id, panel.spec)
    panel.version = version.number if (version := sources.version_of(visit, run, attempt)) else None
    panel.rendering = renderings.get(tx, task.key)
    if attempt and attempt.failure and (chosen or task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)):
        panel.failure = postmortem.of(visit, focus.dag, run, attempt, attempt.failure)
    if task.reason:
        panel.chain = causes.retold(visit, diagnosis.of_task(visit, run, task_id, task.map_index))
        panel.blocked = is_blocked(panel.chain)
    if task.state not in FINAL:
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
            return logs.excerpt(view, panel.attempt) if panel.attempt else None
        case "rendered":
            return values.rendered(view, run, task, panel.spec, panel.rendering)
        case "xcom":
            return values.xcoms_of(view, task)
    return None


def _waiting_since(view: View, run: Run, task: TaskInstance, spec: TaskSpec) -> datetime | None:
    if task.state in SUSPENDED or task.state is TaskState.RUNNING:
        return min(filter(None, (task.waiting_since, task.started_at)), default=None)
    if task.state is TaskState.UP_FOR_RETRY:
        return task.ended_at
    parents = summaries.tasks(view.visit.tx, run.id, spec.upstream) if task.state is TaskState.SCHEDULED else []
    return max(filter(None, (run.queued_at, run.started_at, *(each.ended_at for each in parents))))
