"""Explain why a DAG, run or task instance waits or failed, by following recorded reasons to their root cause."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import unquote

from msgspec.structs import replace

from windward.engine.graph import Graph
from windward.model.assets import expression_keys, is_met, uri_key
from windward.model.i18n import Phrase
from windward.model.reasons import AWAITS_CUT_OVER, NEEDS_ATTENTION, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Dag, Run, TaskInstance, TaskKey
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, TaskState, TriggerRule
from windward.model.waits import ExternalTaskWait, IntervalWait, WaitCondition
from windward.queries import assets, formatting, lookups, pool_usage, visibility, wait_for
from windward.queries.runs import runs_waiting_because
from windward.store import dags, runs
from windward.store.db.database import Transaction

#: A chain that is longer is told by its two ends.
MAX_CAUSES_SHOWN = 6
_MAX_FOLLOWED = 10_000
#: How many waits on other runs are followed, in search of one that will not end by itself.
_MAX_TRIED = 20
EXTERNAL_WAIT_REASONS = (ReasonCode.EXTERNAL_TASK, ReasonCode.WAIT_FOR)
_ABOUT_ANOTHER_RUN = (ReasonCode.PREVIOUS_RUN, *EXTERNAL_WAIT_REASONS)
_ABOUT_A_TASK = (
    ReasonCode.UPSTREAM,
    ReasonCode.TRIGGER_RULE,
    ReasonCode.SKIPPED_BY,
    ReasonCode.SETUP,
    ReasonCode.NO_MAP_INPUT,
    ReasonCode.FAIL_FAST,
)


@dataclass(frozen=True)
class Cause:
    """One link of the chain. Each is explained by the next."""

    dag_id: str
    run_id: str | None = None
    task: TaskInstance | None = None
    state: str = ""
    #: In words; `reason` has the same as data, where the engine recorded one.
    text: str = ""
    reason: Reason | None = None
    failure: Failure | None = None
    #: What is in the way: the holders of a pool, or the assets that have not been updated.
    items: list[str] = field(default_factory=list)
    #: The words after `windward` of a command that would help.
    advice: tuple[str, ...] = ()
    #: What the link before it waits for will never come by itself.
    dead_end: bool = False


def explain_dag(tx: Transaction, dag_id: str, *, server_is_up: bool) -> list[Cause]:
    dag = lookups.get_dag(tx, dag_id)
    if unfinished := runs.list_runs(tx, dag_id, states=ACTIVE_RUN_STATES):
        has_events = assets.count_waiting_partitions(tx, dag_id) or assets.is_condition_met(tx, dag)
        others = [_when_next(tx, dag)] if has_events else []
        return [
            *explain_run(tx, most_urgent_run(tx, unfinished), server_is_up=server_is_up),
            *others,
            *_of_events(tx, dag),
        ]
    chain = [_when_next(tx, dag), *_of_events(tx, dag)]
    latest = runs.list_runs(tx, dag_id, limit=1)
    if latest and latest[0].state is RunState.FAILED:
        chain = [*explain_run(tx, latest[0], server_is_up=True), *chain]
    return chain if server_is_up or dag.paused or dag.problem else [*chain, _no_server(dag_id)]


def most_urgent_run(tx: Transaction, unfinished: Sequence[Run]) -> Run:
    """One that needs a person, or else the oldest that is under way."""
    blocked = _Chain(tx).blocked_task(unfinished) if len(unfinished) > 1 else None
    return blocked[0] if blocked else min(unfinished, key=lambda run: (not run.started_at, run.run_after, run.id))


def possibly_blocked(tx: Transaction, active: Sequence[Run]) -> set[str]:
    """Return, with one query, the ids of the only DAGs for whose active runs `is_blocked` can be true."""
    waiting = runs_waiting_because(tx, [run.id for run in active], [*NEEDS_ATTENTION, *_ABOUT_ANOTHER_RUN])
    return {run.dag_id for run in active if run.id in waiting or (run.reason and run.reason.needs_attention)}


def is_blocked(chain: list[Cause]) -> bool:
    """Whether its first link waits for something that will not happen by itself."""
    if not chain or chain[0].state in TERMINAL_STATES:
        return False
    past = (
        any(each.reason and each.reason.code in _ABOUT_ANOTHER_RUN for each in chain)
        and chain[-1].state in FAILED_STATES
    )
    return past or any(
        (each.reason and each.reason.needs_attention) or each.state in ("paused", "stuck") or each.dead_end
        for each in chain
    )


def explain_run(tx: Transaction, run: Run, *, server_is_up: bool) -> list[Cause]:
    return _finished(_Chain(tx).from_run(run), run, server_is_up)


def explain_task(tx: Transaction, run: Run, task_id: str, map_index: int | None, *, server_is_up: bool) -> list[Cause]:
    """With no index, the instance of a mapped task that best explains its state."""
    task = runs.worst_instance(tx, run.id, task_id) if map_index is None else None
    task = task or lookups.get_instance(tx, run, task_id, UNMAPPED if map_index is None else map_index)[0]
    return _finished(_Chain(tx).from_task(run, task), run, server_is_up or task.state in TERMINAL_STATES)


def describe_external_wait(tx: Transaction, run: Run, task: TaskInstance) -> str:
    """How things stand with what a task watches in another DAG, which may show that it will wait for ever."""
    if not task.reason or task.reason.code not in EXTERNAL_WAIT_REASONS:
        return ""
    causes = itertools.islice(_Chain(tx).from_task(run, task), 1, 2)
    for cause in causes:
        subject = ".".join([cause.dag_id, *([formatting.task_name(cause.task)] if cause.task else [])])
        return ": ".join(filter(None, (subject, cause.state, " ".join([cause.text, *cause.items]).strip())))
    return ""


def with_blocking_upstream(tx: Transaction, run: Run, tasks: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return the tasks of a run, each with the reason that its chain of causes would begin with."""
    chain, named = _Chain(tx), []
    for task in tasks:
        parent = chain.stuck_parent(run, task)
        named.append(_waiting_for(parent, task) if parent else task)
    return named


def _waiting_for(parent: TaskInstance, task: TaskInstance) -> TaskInstance:
    return replace(task, reason=Reason(ReasonCode.UPSTREAM, parent.task_id))


def _finished(causes: Iterator[Cause], run: Run, server_is_up: bool) -> list[Cause]:
    chain = list(itertools.islice(causes, _MAX_FOLLOWED))
    if (left_out := len(chain) - MAX_CAUSES_SHOWN) > 1:
        chain[2:-3] = [Cause(run.dag_id, text=Phrase("and so on, through {count} more tasks", count=left_out + 1))]
    return chain if server_is_up or run.ended_at else [*chain, _no_server(run.dag_id)]


class _Chain:
    def __init__(self, tx: Transaction, *, on_trial: bool = False) -> None:
        """One that is on trial takes the first way that it finds, so that trials do not multiply."""
        self._tx, self._on_trial = tx, on_trial
        self._seen: set[object] = set()
        self._stuck_parents: dict[int, dict[TaskKey, TaskInstance]] = {}

    def blocked_task(self, among: Sequence[Run]) -> tuple[Run, TaskInstance] | None:
        by_key = {run.id: run for run in among}
        for whys in () if self._on_trial else (NEEDS_ATTENTION, _ABOUT_ANOTHER_RUN):
            for task in runs.waiting_with_reason(self._tx, list(by_key), whys, _MAX_TRIED):
                if task.key not in self._seen and self._is_stuck(by_key[task.run], task):
                    return by_key[task.run], task
        return None

    def from_run(self, run: Run) -> Iterator[Cause]:
        if run.id in self._seen:
            return
        self._seen.add(run.id)
        reason = run.reason
        yield Cause(
            run.dag_id,
            run.run_id,
            None,
            run.state,
            reason.phrase if reason else "",
            reason,
            advice=_advice(run, reason),
        )
        if reason and reason.code in (ReasonCode.TASK_FAILED, ReasonCode.DEADLOCK):
            yield from self._from_name(run, reason.subject)
        elif reason and reason.code is ReasonCode.MAX_ACTIVE_RUNS:
            for other in runs.list_runs(self._tx, run.dag_id, states=[RunState.RUNNING])[-1:]:
                yield from self.from_run(other)
        elif run.state is RunState.RUNNING and (blocked := self.blocked_task([run])):
            yield from self.from_task(*blocked)
        elif run.state is RunState.RUNNING and (task := runs.worst_instance(self._tx, run.id, unfinished=True)):
            yield from self.from_task(run, task)

    def from_task(self, run: Run, first: TaskInstance) -> Iterator[Cause]:
        task: TaskInstance | None = first
        while task and task.key not in self._seen:  # A loop, since a chain of tasks can be thousands long.
            self._seen.add(task.key)
            if parent := self.stuck_parent(run, task):
                yield self._cause(run, _waiting_for(parent, task))
                task = parent
                continue
            yield self._cause(run, task)
            if not (reason := task.reason):
                return
            if reason.code not in _ABOUT_A_TASK:
                yield from self._beyond(run, task, reason)
                return
            task = runs.worst_instance(
                self._tx, run.id, reason.subject, near=task.map_index, unfinished=reason.code is ReasonCode.UPSTREAM
            )

    def stuck_parent(self, run: Run, task: TaskInstance) -> TaskInstance | None:
        """Return the parent through which the task waits for something that will not happen by itself."""
        if not _waits_for_upstream(task):
            return None
        if run.id not in self._stuck_parents:
            self._stuck_parents[run.id] = self._find_stuck_parents(run)
        return self._stuck_parents[run.id].get(task.key)

    def _find_stuck_parents(self, run: Run) -> dict[TaskKey, TaskInstance]:
        stuck = runs.waiting_with_reason(self._tx, [run.id], NEEDS_ATTENTION, _MAX_FOLLOWED)
        if not self._on_trial:
            others = runs.waiting_with_reason(self._tx, [run.id], _ABOUT_ANOTHER_RUN, _MAX_TRIED)
            stuck += [task for task in others if self._is_stuck(run, task)]
        if not stuck:
            return {}
        return _find_blocking_upstream(
            lookups.get_graph(self._tx, run.graph), runs.task_instances(self._tx, run.id), stuck
        )

    def _is_stuck(self, run: Run, task: TaskInstance) -> bool:
        return is_blocked(list(_Chain(self._tx, on_trial=True).from_task(run, task)))

    def _from_name(self, run: Run, task_id: str) -> Iterator[Cause]:
        if task := runs.worst_instance(self._tx, run.id, task_id):
            yield from self.from_task(run, task)
        else:
            yield Cause(run.dag_id, run.run_id, text=Phrase("that run has no task {task}", task=task_id))

    def _beyond(self, run: Run, task: TaskInstance, reason: Reason) -> Iterator[Cause]:
        if reason.code is ReasonCode.RUN_QUEUED:
            yield from self.from_run(run)
        elif reason.code is ReasonCode.PREVIOUS_RUN and (
            previous := runs.by_run_id(self._tx, run.dag_id, reason.subject)
        ):
            yield from self._from_name(previous, reason.detail)
        elif reason.code in EXTERNAL_WAIT_REASONS:
            for wait in runs.waits(self._tx, run.id):
                if (wait.task_id, wait.map_index) != task.key[1:]:
                    continue
                if getattr(wait.awaited, "dag_id", None) in visibility.hidden_dags(self._tx):
                    return
                if dead_end := self._dead_end(run, wait.awaited):
                    yield dead_end
                elif isinstance(wait.awaited, ExternalTaskWait):
                    yield from self._watched(wait.awaited)
                elif isinstance(wait.awaited, IntervalWait):
                    yield from self._covered(wait.awaited)

    def _dead_end(self, run: Run, awaited: WaitCondition) -> Cause | None:
        if not isinstance(awaited, ExternalTaskWait | IntervalWait):
            return None
        if not (dag := dags.get_dag(self._tx, awaited.dag_id)):
            return Cause(awaited.dag_id, text=Phrase("there is no such DAG"), advice=("dags", "list"), dead_end=True)
        for date in awaited.logical_dates if isinstance(awaited, ExternalTaskWait) else ():
            if not runs.by_logical_date(self._tx, dag.dag_id, date) and (
                found := wait_for.explain_missing_run(self._tx, dag, date, run)
            ):
                schedule = Phrase("its schedule is {schedule}", schedule=formatting.schedule(dag.spec.timing))
                items: list[str] = [] if found[1] else [schedule]
                return Cause(dag.dag_id, text=found[0], items=items, advice=found[1], dead_end=True)
        return None

    def _covered(self, wanted: IntervalWait) -> Iterator[Cause]:
        found = wait_for.wait_progress(self._tx, wanted)
        if not found.run:
            yield _when_next(self._tx, lookups.get_dag(self._tx, wanted.dag_id))
        else:
            yield from self._from_name(found.run, found.task_id) if found.task_id else self.from_run(found.run)

    def _watched(self, watching: ExternalTaskWait) -> Iterator[Cause]:
        tx, dag_id = self._tx, watching.dag_id
        dag = lookups.get_dag(tx, dag_id)
        names: list[str | datetime] = [*watching.run_ids, *watching.logical_dates]
        for name in names:
            run = runs.by_run_id(tx, dag_id, name) if isinstance(name, str) else runs.by_logical_date(tx, dag_id, name)
            if not run:
                latest = [
                    each.logical_date.isoformat() for each in runs.list_runs(tx, dag_id, limit=3) if each.logical_date
                ]
                text = Phrase("it has no run for {run}", run=name if isinstance(name, str) else name.isoformat())
                yield Cause(
                    dag_id, text=Phrase("{cause}; its latest are", cause=text) if latest else text, items=latest
                )
                yield _when_next(tx, dag)
                return
            states = runs.task_states(tx, run.id, watching.task_ids)
            lagging = [each for each in watching.task_ids if not set(states.get(each, [None])) <= set(watching.allowed)]
            if lagging or (not watching.task_ids and run.state not in watching.allowed):
                yield from self._from_name(run, lagging[0]) if lagging else self.from_run(run)
                return

    def _cause(self, run: Run, task: TaskInstance) -> Cause:
        reason, failure, advice = task.reason, None, _advice(run, task.reason)
        if task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY, TaskState.RUNNING) and task.try_number:
            attempts = runs.attempts(self._tx, run.id, task.task_id).get(task.key, [])
            failure = (
                attempts[-1].failure
                if attempts and not (reason and reason.code in (ReasonCode.MARKED, ReasonCode.FAIL_FAST))
                else None
            )
            index = ("--map-index", str(task.map_index)) if task.map_index != UNMAPPED else ()
            advice = ("tasks", "logs", run.dag_id, task.task_id, run.run_id, *index)
        text = reason.phrase if reason else _plain(task)
        return Cause(
            run.dag_id, run.run_id, task, task.state, text, reason, failure, self._in_the_way(run, task), advice
        )

    def _in_the_way(self, run: Run, task: TaskInstance) -> list[str]:
        if task.state is not TaskState.SCHEDULED:
            return []
        return [
            Phrase("held by {task} in {run}", task=f"{other.dag_id}.{formatting.task_name(holder)}", run=other.run_id)
            for other, holder, _ in pool_usage.blocking_holders(self._tx, run, task)
        ]


def _when_next(tx: Transaction, dag: Dag) -> Cause:
    condition, dag_id = dag.spec.timing.assets, dag.dag_id
    if dag.problem:
        return Cause(dag_id, state="stuck", text=dag.problem, advice=("dags", "list-import-errors"))
    if dag.paused:
        return Cause(
            dag_id,
            state="paused",
            text=dag.pause_reason or Phrase("it gets no runs"),
            advice=("import-airflow", "--cut-over")
            if dag.pause_reason == AWAITS_CUT_OVER
            else ("dags", "unpause", dag_id),
        )
    by_time = Phrase("its next run is due at {time}", time=dag.next_interval.due) if dag.next_interval else ""
    if not condition:
        ended = (
            Phrase("its schedule has no more runs")
            if formatting.schedule(dag.spec.timing) != "manual"
            else Phrase("it has no schedule")
        )
        return Cause(dag_id, state="idle", text=by_time or ended, advice=() if by_time else ("dags", "trigger", dag_id))
    if dag.spec.timing.mappers:
        text, lacking = assets.describe_waiting_partitions(tx, dag_id, condition)
        return Cause(dag_id, state="waiting", text=text, items=lacking)
    wanted, updated = list(dict.fromkeys(expression_keys(condition))), assets.updated_keys(tx, dag_id)
    missing = [key.partition(":")[2] for key in wanted if key not in updated]
    text = formatting.asset_progress(len(wanted), missing)
    if is_met(condition, updated):
        text = assets.describe_met_condition(tx, dag, datetime.now(UTC))
    producers = assets.producers_by_key(tx, set(wanted) - updated)
    for watcher in dag.spec.watchers:
        producers.setdefault(uri_key(watcher.asset.uri), []).append(assets.watcher_name(watcher))
    items: list[str] = [
        Phrase("{asset} comes from {tasks}", asset=unquote(name), tasks=_listed(producers[key]))
        for key in wanted
        if (name := key.partition(":")[2]) in missing
    ]
    return Cause(
        dag_id,
        state="waiting",
        text=Phrase("{one}, or {other}", one=text, other=by_time) if by_time else text,
        items=items,
    )


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else ", ".join(names) or Phrase("no DAG")


def _of_events(tx: Transaction, dag: Dag) -> Iterator[Cause]:
    if not dag.spec.timing.assets:
        return
    for _, trouble in assets.describe_errors(assets.failing_cursors(tx), dag):
        yield Cause(dag.dag_id, state="retrying", text=trouble)
    for watcher in assets.watchers_without_files(tx, dag):
        yield Cause(dag.dag_id, text=Phrase("there is no file at {asset} now", asset=unquote(watcher.asset.uri)))
    if held := assets.describe_held_events(tx, dag):
        yield Cause(dag.dag_id, text=Phrase("some events are on their way to it"), items=held)
    if kept_out := assets.describe_ignored_events(tx, dag):
        yield Cause(dag.dag_id, text=Phrase("some of its latest events were left out"), items=kept_out)


def _plain(task: TaskInstance) -> str:
    if task.state is TaskState.RUNNING and task.started_at:
        return Phrase("since {time}", time=task.started_at)
    if task.state in FAILED_STATES and task.try_number:
        return Phrase("after {count} tries", count=task.try_number) if task.try_number > 1 else ""
    return Phrase("it skipped itself") if task.state is TaskState.SKIPPED else ""


def _advice(run: Run, reason: Reason | None) -> tuple[str, ...]:
    match reason:
        case Reason(ReasonCode.PAUSED):
            return "dags", "unpause", run.dag_id
        case Reason(ReasonCode.UNFINISHED_IN_AIRFLOW):
            return ("import-airflow",)
        case Reason(ReasonCode.POOL_MISSING):
            return "pools", "set", reason.subject, "1"
        case Reason(ReasonCode.POOL_TOO_SMALL):
            return "pools", "set", reason.subject, reason.detail
        case Reason(ReasonCode.DAG_BROKEN):
            return "dags", "list-import-errors"
        case Reason(ReasonCode.NO_WORKER):
            return "celery", "worker", "--queues", reason.subject
        case Reason(ReasonCode.AWAITING_INPUT):
            return "tasks", "questions"
    return ()


def _no_server(dag_id: str) -> Cause:
    return Cause(dag_id, state="stopped", text="no server is running, so there is no worker", advice=("standalone",))


# Finds, for each waiting task, the parent that leads to a task which will not go on by itself.
#
# The engine records any unfinished parent as a task's reason, and that one may be running while another is stuck.


#: With these, any one parent may be enough, so no single parent holds the task back.
_NEED_ONE_PARENT = (TriggerRule.ONE_SUCCESS, TriggerRule.ONE_FAILED, TriggerRule.ONE_DONE)


def _waits_for_upstream(task: TaskInstance) -> bool:
    return task.reason is not None and task.reason.code is ReasonCode.UPSTREAM


def _find_blocking_upstream(
    graph: Graph, instances: Iterable[TaskInstance], stuck: Iterable[TaskInstance]
) -> dict[TaskKey, TaskInstance]:
    """Return, for each task that cannot start before one of `stuck`, its parent on the shortest way there."""
    waiting: dict[str, dict[int, TaskInstance]] = defaultdict(dict)
    for task in filter(_waits_for_upstream, instances):
        waiting[task.task_id][task.map_index] = task
    parents: dict[TaskKey, TaskInstance] = {}
    pending = deque(stuck)
    while pending:
        parent = pending.popleft()
        for name in graph.children.get(parent.task_id, ()):
            if graph.tasks[name].trigger_rule in _NEED_ONE_PARENT:
                continue
            by_index = parent.map_index != UNMAPPED and graph.same_mapped_group(name, parent.task_id)
            for index in (parent.map_index, UNMAPPED) if by_index else list(waiting[name]):
                if child := waiting[name].pop(index, None):
                    parents[child.key] = parent
                    pending.append(child)
    return parents
