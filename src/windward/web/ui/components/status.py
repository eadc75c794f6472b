"""Tasks counted by state: as a list, in words and as a bar."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import reduce

from markupsafe import Markup

from windward.model.assets import expression_keys, is_met
from windward.model.i18n import Phrase
from windward.model.reasons import REASON_TEMPLATES, Reason, ReasonCode
from windward.model.records import AssetCursor, Dag, DeliveryStatus, Run, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, RunState, TaskState
from windward.model.waits import ExternalTaskWait, IntervalWait
from windward.queries import assets, backfills, formatting, runs, why
from windward.queries.runs import Counts, FailedTask
from windward.queries.why import Cause
from windward.web.core.context import RequestContext
from windward.web.ui import links
from windward.web.ui.i18n import STATE_LABELS, Localizer, display_state
from windward.web.ui.templating import first_line

#: The order of a stacked bar, and of a row of counts.
WORST_FIRST = [
    *(TaskState.FAILED, TaskState.UPSTREAM_FAILED, TaskState.UP_FOR_RETRY, TaskState.AWAITING_INPUT),
    *(TaskState.RESTARTING, TaskState.RUNNING, TaskState.DEFERRED, TaskState.UP_FOR_RESCHEDULE, TaskState.QUEUED),
    *(TaskState.SCHEDULED, TaskState.NONE, TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED),
]


def sorted_counts(counts: Counts) -> list[tuple[TaskState, int]]:
    return [(state, counts[state]) for state in WORST_FIRST if counts[state]]


def describe_counts(words: Localizer, counts: Counts) -> str:
    return ", ".join(f"{words.state(state)} {count:,}" for state, count in sorted_counts(counts))


def stacked_bar(counts: Counts, worst_share: float = 0) -> Markup:
    """Return a bar in which even one instance in a thousand shows. The worst state fills at least `worst_share`."""
    widths = {state: max(count, counts.total() / 8) for state, count in sorted_counts(counts)}
    if worst_share:
        worst, *others = widths
        widths[worst] = max(widths[worst], sum(widths[state] for state in others) * worst_share / (1 - worst_share))
    parts, x = [], 0.0
    for state, width in widths.items():
        parts.append(f'<rect class="s-{state}" x="{x:g}" width="{width:g}" height="1"/>')
        x += width
    return Markup(f'<svg class="stack" viewBox="0 0 {x:g} 1" preserveAspectRatio="none">{"".join(parts)}</svg>')


_MOST_NAMED = 3
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d")


def localize_causes(ctx: RequestContext, chain: list[Cause]) -> list[Cause]:
    return [
        replace(
            cause,
            text=(localize_reason(ctx, cause.task) if cause.task else None) or _timed(cause.text),
            items=[_timed(item) for item in cause.items],
        )
        for cause in chain
    ]


def localize_reason(ctx: RequestContext, task: TaskInstance) -> str | None:
    """A task's reason, if it is one that is stored with a part in English."""
    visible = ctx.visible_reason(task.reason)
    if visible and visible != task.reason:
        return visible.phrase
    match task.reason:
        case Reason(ReasonCode.SENSOR_SLEEPING, since=datetime() as since, until=datetime() as until):
            return Phrase(REASON_TEMPLATES[ReasonCode.SENSOR_SLEEPING], detail=until - since)
        case Reason(ReasonCode.EXTERNAL_TASK):
            return _watching(ctx, task)
    return None


def _watching(ctx: RequestContext, task: TaskInstance) -> str | None:
    waits = (each for each in runs.waits(ctx.tx, task.run) if (each.task_id, each.map_index) == task.key[1:])
    match next((each.awaited for each in waits), None):
        case IntervalWait(dag_id=dag_id, start=start, end=end):
            return Phrase("waits for the runs of {dag} that cover {start} to {end}", dag=dag_id, start=start, end=end)
        case ExternalTaskWait() as wanted:
            states = [STATE_LABELS.get(state, state) for state in wanted.allowed] or [""]
            return Phrase(
                "waits for {subject} of {runs} to reach {states}",
                subject=_listed([f"{wanted.dag_id}.{task_id}" for task_id in wanted.task_ids] or [wanted.dag_id]),
                runs=_listed([*wanted.run_ids, *wanted.logical_dates]),
                states=reduce(lambda one, other: Phrase("{one} or {other}", one=one, other=other), states),
            )
    return None


def _listed(names: Sequence[object]) -> object:
    shown = reduce(lambda one, other: Phrase("{one}, {other}", one=one, other=other), names[:_MOST_NAMED] or [""])
    more = len(names) - _MOST_NAMED
    return Phrase("{names} and {count} more", names=shown, count=more) if more > 0 else shown


def _timed(text: str) -> str:
    """The command line gives logical dates as they are typed. On a page they are times like any other."""
    if isinstance(text, Phrase):
        values = {name: _timed(each) if isinstance(each, str) else each for name, each in text.values.items()}
        return Phrase(text.template, **values)
    return Phrase("{time}", time=datetime.fromisoformat(text)) if _ISO_TIME.fullmatch(text) else text


LATE = timedelta(minutes=2)


class Severity(StrEnum):
    """The worst first."""

    BROKEN = "broken"
    FAILED = "failed"
    BLOCKED = "blocked"
    WARNING = "warning"
    BUSY = "busy"
    CALM = "calm"


@dataclass(frozen=True)
class Status:
    tone: Severity = Severity.CALM
    text: str = ""
    link: str | None = None


@dataclass
class DagStatuses:
    """What the statuses of all DAGs need, fetched once."""

    ctx: RequestContext
    active: dict[str, list[Run]] = field(default_factory=dict)
    _chains: dict[str, list[Cause]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tx = self.ctx.tx
        self.latest = {dag_id: found[-1] for dag_id, found in runs.latest_by_dag(tx).items()}
        self.failed_runs = runs.failed_run_counts(tx)
        self.failed_lately = runs.dags_failed_since(tx, self.ctx.now - timedelta(hours=24))
        for run in (each for each in runs.live_runs(tx) if each.state in ACTIVE_RUN_STATES):
            self.active.setdefault(run.dag_id, []).append(run)
        self._possibly_blocked = why.possibly_blocked(tx, [run for some in self.active.values() for run in some])
        ended = [run.id for run in self.latest.values() if run.state not in ACTIVE_RUN_STATES]
        started = [run.id for some in self.active.values() for run in some if run.started_at]
        self._failures = runs.first_failures(tx, [*ended, *started])

    def chain(self, dag: Dag) -> list[Cause]:
        """Of the run that most needs looking at."""
        if dag.dag_id not in self._chains:
            active = self.active.get(dag.dag_id)
            self._chains[dag.dag_id] = self.ctx.explain_run(why.most_urgent_run(self.ctx.tx, active)) if active else []
        return self._chains[dag.dag_id]

    def failing(self, dag: Dag) -> Run | None:
        """Its latest run that is still under way, but in which a task has failed."""
        found = (run for run in self.active.get(dag.dag_id, ()) if run.id in self._failures)
        return max(found, key=lambda run: run.run_after, default=None)

    def is_blocked(self, dag: Dag) -> bool:
        if dag.paused:
            return False
        return bool(self._troubles(dag)) or (dag.dag_id in self._possibly_blocked and why.is_blocked(self.chain(dag)))

    def _troubles(self, dag: Dag) -> list[tuple[AssetCursor, str]]:
        return assets.describe_errors(self.ctx.failing_cursors, dag)

    def is_late(self, dag: Dag) -> bool:
        due = dag.next_interval.due if dag.next_interval and not (dag.paused or dag.removed_at) else None
        return due is not None and due < self.ctx.now - LATE

    def tone(self, dag: Dag) -> Severity:
        latest = self.latest.get(dag.dag_id)
        if dag.problem and not dag.removed_at:
            return Severity.BROKEN
        if self.is_blocked(dag):
            return Severity.BLOCKED
        if (latest and display_state(latest) == RunState.FAILED) or self.failing(dag):
            return Severity.FAILED
        has_failures = dag.dag_id in self.failed_runs or (latest and latest.id in self._failures)
        return Severity.WARNING if has_failures or self.is_late(dag) or dag.pause_reason else Severity.CALM

    def status(self, dag: Dag) -> Status:
        ctx, tone, latest = self.ctx, self.tone(dag), self.latest.get(dag.dag_id)
        if dag.removed_at:
            return Status(text=Phrase("Its file no longer defines it"))
        if tone is Severity.BROKEN:
            return Status(tone, Phrase("Stale: {problem}", problem=dag.problem), "/import-errors")
        if tone is Severity.FAILED and latest and display_state(latest) == RunState.FAILED:
            return failed_run_status(ctx, latest, self._failures.get(latest.id))
        if run := self.failing(dag):
            return _failing_run_status(ctx, run, self._failures[run.id], [] if dag.paused else self.chain(dag))
        if tone is Severity.WARNING and latest and latest.id in self._failures and not dag.pause_reason:
            return succeeded_run_status(ctx, latest, self._failures[latest.id])
        if dag.paused:
            return Status(tone, describe_pause(ctx, dag), links.dag(dag.dag_id))
        if troubles := self._troubles(dag):
            seen, trouble = troubles[0]
            return Status(tone, trouble, links.dataset(seen.uri))
        if chain := self.chain(dag):
            return _waiting_status(ctx, chain)
        if count := self.failed_runs.get(dag.dag_id):
            return Status(
                tone,
                Phrase("{count:older run} still failed", count=count),
                links.dag(dag.dag_id, "runs", state="failed"),
            )
        if self.is_late(dag) and dag.next_interval:
            return Status(
                tone, Phrase("Late: a run was due at {time}", time=dag.next_interval.due), links.dag(dag.dag_id)
            )
        return Status(text=describe_asset_condition(ctx, dag), link=links.dag(dag.dag_id, "graph"))


def failed_run_status(ctx: RequestContext, run: Run, first: FailedTask | None) -> Status:
    if not first or (run.reason and run.reason.code is not ReasonCode.TASK_FAILED):
        return Status(Severity.FAILED, run.reason.phrase if run.reason else Phrase("failed"), links.run(run))
    return Status(Severity.FAILED, describe_failure(ctx, first), links.run(run, first.task_id, first.map_index))


def succeeded_run_status(ctx: RequestContext, run: Run, first: FailedTask) -> Status:
    """Return the status of a run that succeeded although a task failed, as under an `all_done` last task."""
    text = Phrase(
        "The run succeeded, but {count:task} failed. {error}", count=first.of, error=describe_failure(ctx, first)
    )
    return Status(Severity.WARNING, text, links.run(run, first.task_id, first.map_index))


def _failing_run_status(ctx: RequestContext, run: Run, first: FailedTask, chain: list[Cause]) -> Status:
    """Of a run that goes on after a task has failed. If it is blocked too, both are told."""
    if why.is_blocked(chain):
        blocked, more = _waiting_status(ctx, chain), first.of - 1
        names = Phrase("{names} and {count} more", names=first.task_id, count=more) if more else first.task_id
        return replace(blocked, text=Phrase("{names} failed; {cause}", names=names, cause=blocked.text))
    text = Phrase("{count:task} failed so far. {error}", count=first.of, error=describe_failure(ctx, first))
    return Status(Severity.FAILED, text, links.run(run, first.task_id, first.map_index))


def running_run_status(ctx: RequestContext, run: Run, first: FailedTask | None) -> Status:
    chain = ctx.explain_run(run)
    return _failing_run_status(ctx, run, first, chain) if first else _waiting_status(ctx, chain)


def describe_failure(ctx: RequestContext, failed: FailedTask) -> str:
    if not failed.failure:
        return Phrase("{task}: {cause}", task=failed.task_id, cause=Phrase("it was marked so by hand"))
    return f"{failed.task_id}: {failed.failure.kind} {first_line(ctx.masker.mask(failed.failure.message))}".strip()


def _waiting_status(ctx: RequestContext, chain: list[Cause]) -> Status:
    """The cause at the root, with a link to the first task, whose panel has the whole chain."""
    chain = localize_causes(ctx, chain)
    first, blocked = next((each for each in chain if each.task), chain[0]), why.is_blocked(chain)
    own = [each for each in chain if (each.dag_id, each.run_id) == (first.dag_id, first.run_id)]
    root, task = own[-1], first.task
    link = links.dag(first.dag_id, run=first.run_id, task=task.task_id if task else None)
    cause = root.text if root.reason or not root.task else Phrase("running")
    if (last := chain[-1]) is not root and last.task and last.state in FAILED_STATES:
        cause = Phrase("waits on {task}, which failed", task=f"{last.dag_id}.{formatting.task_name(last.task)}")
    elif last.dag_id != root.dag_id and (
        last.state == "paused" or (last.reason and last.reason.code is ReasonCode.PAUSED)
    ):
        cause = Phrase("{dag} is paused", dag=last.dag_id)
    elif last.dead_end or (last.dag_id != root.dag_id and why.is_blocked([last])):
        cause = Phrase("waits on {dag}, but {cause}", dag=last.dag_id, cause=last.text)
    text = Phrase("{task}: {cause}", task=formatting.task_name(root.task), cause=cause) if root.task else cause
    return Status(Severity.BLOCKED if blocked else Severity.BUSY, text, link)


def describe_pause(ctx: RequestContext, dag: Dag) -> str:
    if dag.pause_reason:
        return Phrase("Paused: {reason}", reason=dag.pause_reason)
    due = backfills.runs_due(ctx.tx, dag, ctx.now)
    if due and due.truncated:
        return Phrase("Paused: over {count:run} due", count=due.runs)
    return Phrase("Paused: {count:run} due", count=due.runs) if due else Phrase("Paused")


def describe_asset_condition(ctx: RequestContext, dag: Dag) -> str:
    if not (wanted := list(dict.fromkeys(expression_keys(dag.spec.timing.assets)))):
        return ""
    if dag.spec.timing.mappers:
        return Phrase("{count:partition} without a run", count=assets.count_waiting_partitions(ctx.tx, dag.dag_id))
    updated = ctx.pending_asset_keys.get(dag.dag_id, set())
    if dag.spec.timing.assets and is_met(dag.spec.timing.assets, updated):
        return assets.describe_met_condition(ctx.tx, dag, ctx.now)
    summary = formatting.asset_progress(len(wanted), [key.partition(":")[2] for key in wanted if key not in updated])
    for last, *_ in assets.latest_deliveries(ctx.tx, dag.dag_id, 1) if dag.spec.timing.event_filters else ():
        if last.fate not in (DeliveryStatus.PENDING, DeliveryStatus.TRIGGERED):
            return Phrase("{summary}. Its last event: {fate}", summary=summary, fate=assets.STATUS_TEXT[last.fate])
    return summary
