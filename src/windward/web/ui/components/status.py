"""Summarize state for the web UI: task counts, reasons for waiting, and the status line of a DAG or a run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import reduce

from markupsafe import Markup

from windward.model.assets import expression_keys, is_met
from windward.model.i18n import Phrase
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import AssetCursor, Dag, DeliveryStatus, Run, TaskInstance, Wait
from windward.model.schedules import Backlog
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, RunState, TaskState
from windward.model.waits import ExternalTaskWait, IntervalWait
from windward.queries import assets, backfills, formatting, runs, why
from windward.queries.runs import Counts, FailedTask
from windward.queries.why import Cause
from windward.web.core.context import RequestContext
from windward.web.ui import links
from windward.web.ui.i18n import STATE_LABELS, Localizer, display_state
from windward.web.ui.view import first_line

WORST_FIRST = [
    *(TaskState.FAILED, TaskState.UPSTREAM_FAILED, TaskState.UP_FOR_RETRY, TaskState.AWAITING_INPUT),
    *(TaskState.RESTARTING, TaskState.RUNNING, TaskState.DEFERRED, TaskState.UP_FOR_RESCHEDULE, TaskState.QUEUED),
    *(TaskState.SCHEDULED, TaskState.NONE, TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED),
]
_MAX_NAMES_LISTED = 3
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d")
LATE_AFTER = timedelta(minutes=2)


class Severity(StrEnum):
    """How much attention a DAG or a run needs, worst first. The values are CSS classes."""

    BROKEN = "broken"
    FAILED = "failed"
    BLOCKED = "blocked"
    WARNING = "warning"
    ACTIVE = "active"
    OK = "ok"


@dataclass(frozen=True)
class Status:
    """A line that says how a DAG or a run is doing, and links to the details."""

    severity: Severity = Severity.OK
    text: str = ""
    link: str | None = None


class DagStatuses:
    """Computes the status of every DAG from a few queries that all of them share."""

    def __init__(self, ctx: RequestContext) -> None:
        self.ctx, tx = ctx, ctx.tx
        self.latest = {dag_id: found[-1] for dag_id, found in runs.latest_by_dag(tx).items()}
        self.failed_runs = runs.failed_run_counts(tx)
        self.failed_recently = runs.dags_failed_since(tx, self.ctx.now - timedelta(hours=24))
        active_runs = [run for run in runs.live_runs(tx) if run.state in ACTIVE_RUN_STATES]
        self.active: dict[str, list[Run]] = {}
        for run in active_runs:
            self.active.setdefault(run.dag_id, []).append(run)
        self._possibly_blocked = why.possibly_blocked(tx, active_runs)
        runs_to_check = [run for run in active_runs if run.dag_id in self._possibly_blocked]
        self._causes = {cause.dag_id: [cause] for cause in ctx.direct_blockers(runs_to_check)}
        ended = [run.id for run in self.latest.values() if run.state not in ACTIVE_RUN_STATES]
        started = [run.id for run in active_runs if run.started_at]
        self._failures = runs.first_failures(tx, [*ended, *started])

    def causes_for(self, dag: Dag) -> list[Cause]:
        """Return the chain of causes for the DAG's most urgent active run."""
        if dag.dag_id not in self._causes:
            active = self.active.get(dag.dag_id)
            self._causes[dag.dag_id] = self.ctx.explain_run(why.most_urgent_run(self.ctx.tx, active)) if active else []
        return self._causes[dag.dag_id]

    def failing_run(self, dag: Dag) -> Run | None:
        """Return the DAG's latest active run in which a task has failed."""
        found = (run for run in self.active.get(dag.dag_id, ()) if run.id in self._failures)
        return max(found, key=lambda run: run.run_after, default=None)

    def is_blocked(self, dag: Dag) -> bool:
        """Return whether the DAG cannot go on until someone acts."""
        if dag.paused:
            return False
        if self._asset_errors(dag):
            return True
        return dag.dag_id in self._possibly_blocked and why.is_blocked(self.causes_for(dag))

    def _asset_errors(self, dag: Dag) -> list[tuple[AssetCursor, str]]:
        return assets.describe_errors(self.ctx.failing_cursors, dag)

    def is_running(self, dag: Dag) -> bool:
        return any(run.state is RunState.RUNNING for run in self.active.get(dag.dag_id, ()))

    def is_late(self, dag: Dag) -> bool:
        """Return whether the DAG's next scheduled run is overdue. One that waits for assets is not."""
        if dag.spec.timing.waits_for_assets:
            return False
        due = dag.next_interval.due if dag.next_interval and not (dag.paused or dag.removed_at) else None
        return due is not None and due < self.ctx.now - LATE_AFTER

    def severity(self, dag: Dag) -> Severity:
        """Return the DAG's severity. This is cheaper than `status`, so all DAGs can be sorted by it."""
        latest = self.latest.get(dag.dag_id)
        if dag.problem and not dag.removed_at:
            return Severity.BROKEN
        if self.is_blocked(dag):
            return Severity.BLOCKED
        if (latest and display_state(latest) == RunState.FAILED) or self.failing_run(dag):
            return Severity.FAILED
        has_failures = dag.dag_id in self.failed_runs or (latest and latest.id in self._failures)
        return Severity.WARNING if has_failures or self.is_late(dag) or dag.pause_reason else Severity.OK

    def statuses(self, dags: Sequence[Dag]) -> list[Status]:
        """Return each DAG's status line, which names its most serious problem."""
        ctx, unblocked = self.ctx, {dag.dag_id for dag in dags} - self._possibly_blocked
        for cause in ctx.direct_causes([self.active[dag_id] for dag_id in unblocked & self.active.keys()]):
            self._causes[cause.dag_id] = [cause]
        due = backfills.runs_due_by_dag(ctx.tx, [dag for dag in dags if dag.paused], ctx.now)
        return [self._status(dag, due.get(dag.dag_id)) for dag in dags]

    def _status(self, dag: Dag, due: Backlog | None) -> Status:
        ctx, severity, latest = self.ctx, self.severity(dag), self.latest.get(dag.dag_id)
        if dag.removed_at:
            return Status(text=Phrase("No longer defined in its file"))
        if severity is Severity.BROKEN:
            return Status(severity, Phrase("Stale: {problem}", problem=dag.problem), "/import-errors")
        if severity is Severity.FAILED and latest and display_state(latest) == RunState.FAILED:
            return failed_run_status(ctx, latest, self._failures.get(latest.id))
        if run := self.failing_run(dag):
            return _failing_run_status(ctx, run, self._failures[run.id], [] if dag.paused else self.causes_for(dag))
        if severity is Severity.WARNING and latest and latest.id in self._failures and not dag.pause_reason:
            return succeeded_run_status(ctx, latest, self._failures[latest.id])
        if dag.paused:
            return Status(severity, describe_pause(dag, due), links.dag(dag.dag_id))
        if errors := self._asset_errors(dag):
            cursor, error = errors[0]
            return Status(severity, error, links.asset(cursor.uri))
        if causes := self.causes_for(dag):
            return _waiting_status(ctx, causes)
        if count := self.failed_runs.get(dag.dag_id):
            text = Phrase("{count:older run} still failed", count=count)
            return Status(severity, text, links.dag(dag.dag_id, "runs", state="failed"))
        if self.is_late(dag) and dag.next_interval:
            text = Phrase("Late: a run was due at {time}", time=dag.next_interval.due)
            return Status(severity, text, links.dag(dag.dag_id))
        return Status(text=describe_asset_condition(ctx, dag), link=links.dag(dag.dag_id, "graph"))


def sorted_counts(counts: Counts) -> list[tuple[TaskState, int]]:
    """Return the non-zero counts, worst state first."""
    return [(state, counts[state]) for state in WORST_FIRST if counts[state]]


def describe_counts(i18n: Localizer, counts: Counts) -> str:
    """Return counts as text, such as "failed 2, success 10"."""
    return ", ".join(f"{i18n.state(state)} {count:,}" for state, count in sorted_counts(counts))


def stacked_bar(counts: Counts, worst_share: float = 0) -> Markup:
    """Return counts as an SVG bar in which even a rare state is visible. The worst fills at least `worst_share`."""
    widths = {state: max(count, counts.total() / 8) for state, count in sorted_counts(counts)}
    if worst_share:
        worst, *others = widths
        widths[worst] = max(widths[worst], sum(widths[state] for state in others) * worst_share / (1 - worst_share))
    parts, x = [], 0.0
    for state, width in widths.items():
        parts.append(f'<rect class="s-{state}" x="{x:g}" width="{width:g}" height="1"/>')
        x += width
    return Markup(f'<svg class="stack" viewBox="0 0 {x:g} 1" preserveAspectRatio="none">{"".join(parts)}</svg>')


def localize_causes(ctx: RequestContext, causes: list[Cause]) -> list[Cause]:
    """Return a chain of causes with texts that can be shown in the user's language and time zone."""
    return [
        replace(
            cause,
            text=(localize_reason(ctx, cause.task) if cause.task else None) or _localize_times(cause.text),
            items=[_localize_times(item) for item in cause.items],
        )
        for cause in causes
    ]


def localize_reason(ctx: RequestContext, task: TaskInstance) -> str | None:
    """Return a translatable text for a task's reason, or None if the reason's own phrase will do."""
    visible = ctx.visible_reason(task.reason)
    if visible and visible != task.reason:
        return visible.phrase
    match task.reason:
        case Reason(ReasonCode.SENSOR_SLEEPING, since=datetime() as since, until=datetime() as until):
            return Phrase(ReasonCode.SENSOR_SLEEPING.template, detail=until - since)
        case Reason(ReasonCode.EXTERNAL_TASK):
            return _describe_external_wait(ctx, task)
    return None


def failed_run_status(ctx: RequestContext, run: Run, first: FailedTask | None) -> Status:
    """Return the status of a failed run, given its first failed task."""
    if not first or (run.reason and run.reason.code is not ReasonCode.TASK_FAILED):
        return Status(Severity.FAILED, run.reason.phrase if run.reason else Phrase("failed"), links.run(run))
    return Status(Severity.FAILED, describe_failure(ctx, first), links.run(run, first.task_id, first.map_index))


def succeeded_run_status(ctx: RequestContext, run: Run, first: FailedTask) -> Status:
    """Return the status of a run that succeeded although a task failed, as under an `all_done` last task."""
    error = describe_failure(ctx, first)
    text = Phrase("The run succeeded, but {count:task} failed. {error}", count=first.failed_count, error=error)
    return Status(Severity.WARNING, text, links.run(run, first.task_id, first.map_index))


def running_run_status(ctx: RequestContext, run: Run, first: FailedTask | None) -> Status:
    """Return the status of a running run, given its first failed task if it has one."""
    causes = ctx.explain_run(run)
    return _failing_run_status(ctx, run, first, causes) if first else _waiting_status(ctx, causes)


def describe_failure(ctx: RequestContext, failed: FailedTask) -> str:
    """Return one line with a failed task's id and its masked error."""
    if not failed.failure:
        return Phrase("{task}: {cause}", task=failed.task_id, cause=Phrase("its state was set manually"))
    return f"{failed.task_id}: {failed.failure.kind} {first_line(ctx.masker.mask(failed.failure.message))}".strip()


def describe_pause(dag: Dag, due: Backlog | None) -> str:
    """Return a paused DAG's status text, with the reason for the pause or the number of runs due."""
    if dag.pause_reason:
        return Phrase("Paused: {reason}", reason=dag.pause_reason)
    if due and due.truncated:
        return Phrase("Paused: over {count:run} due", count=due.runs)
    return Phrase("Paused: {count:run} due", count=due.runs) if due else Phrase("Paused")


def describe_asset_condition(ctx: RequestContext, dag: Dag) -> str:
    """Return how far a DAG's asset condition is met, or an empty string if it has none."""
    if not (wanted := list(dict.fromkeys(expression_keys(dag.spec.timing.assets)))):
        return ""
    if dag.spec.timing.mappers:
        return Phrase("{count:partition} without a run", count=ctx.partition_counts[dag.dag_id])
    updated = ctx.pending_asset_keys.get(dag.dag_id, set())
    if dag.spec.timing.assets and is_met(dag.spec.timing.assets, updated):
        return assets.describe_met_condition(ctx.tx, dag, ctx.now)
    summary = formatting.asset_progress(len(wanted), [key.partition(":")[2] for key in wanted if key not in updated])
    if not dag.spec.timing.event_filters:
        return summary
    for last, *_ in assets.latest_deliveries(ctx.tx, dag.dag_id, 1):
        if last.status not in (DeliveryStatus.PENDING, DeliveryStatus.TRIGGERED):
            return Phrase("{summary}. Last event: {status}", summary=summary, status=assets.STATUS_TEXT[last.status])
    return summary


def find_wait(ctx: RequestContext, task: TaskInstance) -> Wait | None:
    """Return the stored wait of a suspended task instance."""
    return next((wait for wait in runs.waits(ctx.tx, task.run) if (wait.task_id, wait.map_index) == task.key[1:]), None)


def _describe_external_wait(ctx: RequestContext, task: TaskInstance) -> str | None:
    wait = find_wait(ctx, task)
    match wait.awaited if wait else None:
        case IntervalWait(dag_id=dag_id, start=start, end=end):
            return Phrase("waits for the runs of {dag} that cover {start} to {end}", dag=dag_id, start=start, end=end)
        case ExternalTaskWait() as wanted:
            states = [STATE_LABELS.get(state, state) for state in wanted.allowed] or [""]
            return Phrase(
                "waits for {subject} of {runs} to reach {states}",
                subject=_join_names([f"{wanted.dag_id}.{task_id}" for task_id in wanted.task_ids] or [wanted.dag_id]),
                runs=_join_names([*wanted.run_ids, *wanted.logical_dates]),
                states=reduce(lambda one, other: Phrase("{one} or {other}", one=one, other=other), states),
            )
    return None


def _join_names(names: Sequence[object]) -> object:
    shown = reduce(lambda one, other: Phrase("{one}, {other}", one=one, other=other), names[:_MAX_NAMES_LISTED] or [""])
    more = len(names) - _MAX_NAMES_LISTED
    return Phrase("{names} and {count} more", names=shown, count=more) if more > 0 else shown


def _localize_times(text: str) -> str:
    """Replace the ISO times in a phrase's values by datetimes, which are shown in the user's time zone."""
    if isinstance(text, Phrase):
        texts = {name: _localize_times(value) for name, value in text.values.items() if isinstance(value, str)}
        return Phrase(text.template, **text.values | texts)
    return Phrase("{time}", time=datetime.fromisoformat(text)) if _ISO_TIME.fullmatch(text) else text


def _failing_run_status(ctx: RequestContext, run: Run, first: FailedTask, causes: list[Cause]) -> Status:
    """Return the status of an active run with a failed task. If it is also blocked, say both."""
    if why.is_blocked(causes):
        blocked, more = _waiting_status(ctx, causes), first.failed_count - 1
        names = Phrase("{names} and {count} more", names=first.task_id, count=more) if more else first.task_id
        return replace(blocked, text=Phrase("{names} failed; {cause}", names=names, cause=blocked.text))
    text = Phrase("{count:task} failed so far. {error}", count=first.failed_count, error=describe_failure(ctx, first))
    return Status(Severity.FAILED, text, links.run(run, first.task_id, first.map_index))


def _waiting_status(ctx: RequestContext, causes: list[Cause]) -> Status:
    """Return a status that names the root cause of a wait, and links to the first waiting task."""
    causes = localize_causes(ctx, causes)
    first, blocked = next((cause for cause in causes if cause.task), causes[0]), why.is_blocked(causes)
    own = [cause for cause in causes if (cause.dag_id, cause.run_id) == (first.dag_id, first.run_id)]
    root, task = own[-1], first.task
    link = links.dag(first.dag_id, run=first.run_id, task=task.task_id if task else None)
    cause = root.text if root.reason or not root.task else Phrase("running")
    last = causes[-1]
    is_paused = last.state == "paused" or (last.reason and last.reason.code is ReasonCode.PAUSED)
    if last is not root and last.task and last.state in FAILED_STATES:
        cause = Phrase("waits on {task}, which failed", task=f"{last.dag_id}.{formatting.task_name(last.task)}")
    elif last.dag_id != root.dag_id and is_paused:
        cause = Phrase("{dag} is paused", dag=last.dag_id)
    elif last.dead_end or (last.dag_id != root.dag_id and why.is_blocked([last])):
        cause = Phrase("waits on {dag}, but {cause}", dag=last.dag_id, cause=last.text)
    text = Phrase("{task}: {cause}", task=formatting.task_name(root.task), cause=cause) if root.task else cause
    return Status(Severity.BLOCKED if blocked else Severity.ACTIVE, text, link)
