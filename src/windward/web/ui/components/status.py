"""How a DAG or a run stands, in one sentence."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import StrEnum

from windward.model.assets import is_met, keys_of
from windward.model.phrases import Phrase
from windward.model.reasons import Why
from windward.model.records import Dag, Fate, Observation, Run
from windward.model.states import ACTIVE, BAD, RunState
from windward.scheduler import catch_up
from windward.scheduler.reading import why, why_assets, wording
from windward.scheduler.reading.why import Cause
from windward.store import assets, partitions, runs, summaries
from windward.store.records import in_parts
from windward.store.summaries import Failed
from windward.web import diagnosis
from windward.web.pages import causes, links
from windward.web.pages.prose import brief
from windward.web.pages.words import display_state
from windward.web.showing import masked
from windward.web.visit import Visit

LATE = timedelta(minutes=2)


class Tone(StrEnum):
    """The worst first."""

    BROKEN = "broken"
    FAILED = "failed"
    BLOCKED = "blocked"
    WARNING = "warning"
    BUSY = "busy"
    CALM = "calm"


@dataclass(frozen=True)
class Status:
    tone: Tone = Tone.CALM
    text: str = ""
    link: str | None = None


@dataclass
class Standings:
    """What the statuses of all DAGs need, fetched once."""

    visit: Visit
    active: dict[str, list[Run]] = field(default_factory=dict)
    _chains: dict[str, list[Cause]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tx = self.visit.tx
        self.latest = {dag_id: found[-1] for dag_id, found in runs.latest_of_each(tx).items()}
        self.failed_runs = summaries.failed_run_counts(tx)
        self.failed_lately = summaries.failed_since(tx, self.visit.now - timedelta(hours=24))
        for run in (each for each in runs.live(tx) if each.state in ACTIVE):
            self.active.setdefault(run.dag_id, []).append(run)
        self._possibly_blocked = why.possibly_blocked(tx, [run for some in self.active.values() for run in some])
        ended = [run.id for run in self.latest.values() if run.state not in ACTIVE]
        started = [run.id for some in self.active.values() for run in some if run.started_at]
        self._failures: dict[int, Failed] = {}
        for keys in in_parts([*ended, *started]):
            self._failures |= summaries.first_failures(tx, keys)

    def chain(self, dag: Dag) -> list[Cause]:
        """Of the run that most needs looking at."""
        if dag.dag_id not in self._chains:
            active = self.active.get(dag.dag_id)
            self._chains[dag.dag_id] = (
                diagnosis.of_run(self.visit, why.most_pressing(self.visit.tx, active)) if active else []
            )
        return self._chains[dag.dag_id]

    def failing(self, dag: Dag) -> Run | None:
        """Its latest run that is still under way, but in which a task has failed."""
        found = (run for run in self.active.get(dag.dag_id, ()) if run.id in self._failures)
        return max(found, key=lambda run: run.run_after, default=None)

    def is_blocked(self, dag: Dag) -> bool:
        if dag.paused:
            return False
        return bool(self._troubles(dag)) or (dag.dag_id in self._possibly_blocked and why.is_blocked(self.chain(dag)))

    def _troubles(self, dag: Dag) -> list[tuple[Observation, str]]:
        return why_assets.troubles(self.visit.troubled_assets, dag)

    def is_late(self, dag: Dag) -> bool:
        due = dag.next_interval.due if dag.next_interval and not (dag.paused or dag.removed_at) else None
        return due is not None and due < self.visit.now - LATE

    def tone(self, dag: Dag) -> Tone:
        latest = self.latest.get(dag.dag_id)
        if dag.problem and not dag.removed_at:
            return Tone.BROKEN
        if self.is_blocked(dag):
            return Tone.BLOCKED
        if (latest and display_state(latest) == RunState.FAILED) or self.failing(dag):
            return Tone.FAILED
        has_failures = dag.dag_id in self.failed_runs or (latest and latest.id in self._failures)
        return Tone.WARNING if has_failures or self.is_late(dag) or dag.pause_reason else Tone.CALM

    def status(self, dag: Dag) -> Status:
        visit, tone, latest = self.visit, self.tone(dag), self.latest.get(dag.dag_id)
        if dag.removed_at:
            return Status(text=Phrase("Its file no longer defines it"))
        if tone is Tone.BROKEN:
            return Status(
                tone, Phrase("Stale: {problem}", problem=visit.masker.mask(dag.problem or "")), "/import-errors"
            )
        if tone is Tone.FAILED and latest and display_state(latest) == RunState.FAILED:
            return of_failed(visit, latest, self._failures.get(latest.id))
        if run := self.failing(dag):
            return of_failing(visit, run, self._failures[run.id], [] if dag.paused else self.chain(dag))
        if tone is Tone.WARNING and latest and latest.id in self._failures and not dag.pause_reason:
            return of_succeeded(visit, latest, self._failures[latest.id])
        if dag.paused:
            return Status(tone, of_paused(visit, dag), links.dag(dag.dag_id))
        if troubles := self._troubles(dag):
            seen, trouble = troubles[0]
            return Status(tone, masked(visit.masker, trouble), links.dataset(seen.uri))
        if chain := self.chain(dag):
            return of_waiting(visit, chain)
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
        return Status(text=of_condition(visit, dag), link=links.dag(dag.dag_id, "graph"))


def of_failed(visit: Visit, run: Run, first: Failed | None) -> Status:
    if not first or (run.reason and run.reason.code is not Why.TASK_FAILED):
        return Status(Tone.FAILED, run.reason.phrase if run.reason else Phrase("failed"), links.run(run))
    return Status(Tone.FAILED, error_of(visit, first), links.run(run, first.task_id, first.map_index))


def of_succeeded(visit: Visit, run: Run, first: Failed) -> Status:
    """Return the status of a run that succeeded although a task failed, as under an `all_done` last task."""
    text = Phrase("The run succeeded, but {count:task} failed. {error}", count=first.of, error=error_of(visit, first))
    return Status(Tone.WARNING, text, links.run(run, first.task_id, first.map_index))


def of_failing(visit: Visit, run: Run, first: Failed, chain: list[Cause]) -> Status:
    """Of a run that goes on after a task has failed. If it is blocked too, both are told."""
    if why.is_blocked(chain):
        blocked, more = of_waiting(visit, chain), first.of - 1
        names = Phrase("{names} and {count} more", names=first.task_id, count=more) if more else first.task_id
        return replace(blocked, text=Phrase("{names} failed; {cause}", names=names, cause=blocked.text))
    text = Phrase("{count:task} failed so far. {error}", count=first.of, error=error_of(visit, first))
    return Status(Tone.FAILED, text, links.run(run, first.task_id, first.map_index))


def of_running(visit: Visit, run: Run, first: Failed | None) -> Status:
    chain = diagnosis.of_run(visit, run)
    return of_failing(visit, run, first, chain) if first else of_waiting(visit, chain)


def error_of(visit: Visit, failed: Failed) -> str:
    if not failed.failure:
        return Phrase("{task}: {cause}", task=failed.task_id, cause=Phrase("it was marked so by hand"))
    return f"{failed.task_id}: {failed.failure.kind} {brief(visit.masker.mask(failed.failure.message))}".strip()


def of_waiting(visit: Visit, chain: list[Cause]) -> Status:
    """The cause at the root, with a link to the first task, whose panel has the whole chain."""
    chain = causes.retold(visit, chain)
    first, blocked = next((each for each in chain if each.task), chain[0]), why.is_blocked(chain)
    own = [each for each in chain if (each.dag_id, each.run_id) == (first.dag_id, first.run_id)]
    root, task = own[-1], first.task
    link = links.dag(first.dag_id, run=first.run_id, task=task.task_id if task else None)
    cause = root.text if root.reason or not root.task else Phrase("running")
    if (last := chain[-1]) is not root and last.task and last.state in BAD:
        cause = Phrase("waits on {task}, which failed", task=f"{last.dag_id}.{wording.task_name(last.task)}")
    elif last.dag_id != root.dag_id and (last.state == "paused" or (last.reason and last.reason.code is Why.PAUSED)):
        cause = Phrase("{dag} is paused", dag=last.dag_id)
    elif last.dead_end or (last.dag_id != root.dag_id and why.is_blocked([last])):
        cause = Phrase("waits on {dag}, but {cause}", dag=last.dag_id, cause=last.text)
    text = Phrase("{task}: {cause}", task=wording.task_name(root.task), cause=cause) if root.task else cause
    return Status(Tone.BLOCKED if blocked else Tone.BUSY, text, link)


def of_paused(visit: Visit, dag: Dag) -> str:
    if dag.pause_reason:
        return Phrase("Paused: {reason}", reason=dag.pause_reason)
    due = catch_up.runs_due(visit.tx, dag, visit.now)
    if due and due.truncated:
        return Phrase("Paused: over {count:run} due", count=due.runs)
    return Phrase("Paused: {count:run} due", count=due.runs) if due else Phrase("Paused")


def of_condition(visit: Visit, dag: Dag) -> str:
    if not (wanted := list(dict.fromkeys(keys_of(dag.spec.timing.assets)))):
        return ""
    if dag.spec.timing.mappers:
        return Phrase("{count:partition} without a run", count=partitions.count_waiting(visit.tx, dag.dag_id))
    updated = visit.pending_asset_keys.get(dag.dag_id, set())
    if dag.spec.timing.assets and is_met(dag.spec.timing.assets, updated):
        return masked(visit.masker, why_assets.met_condition(visit.tx, dag, visit.now))
    summary = wording.condition(len(wanted), [key.partition(":")[2] for key in wanted if key not in updated])
    for last, *_ in assets.latest_for(visit.tx, dag.dag_id, 1) if dag.spec.timing.event_filters else ():
        if last.fate not in (Fate.PENDING, Fate.TRIGGERED):
            return Phrase("{summary}. Its last event: {fate}", summary=summary, fate=why_assets.FATES[last.fate])
    return summary
