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
from windward.model.loops import Position
from windward.model.reasons import AWAITS_CUT_OVER, NEEDS_ATTENTION, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Dag, Run, TaskInstance, TaskKey
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, TaskState, TriggerRule
from windward.model.waits import ExternalTaskWait, IntervalWait
from windward.queries import assets, formatting, lookups, pool_usage, visibility, wait_for
from windward.queries.formatting import position_options
from windward.queries.runs import first_waiting_because, runs_waiting_because
from windward.store import dags, runs
from windward.store.db.database import Transaction

#: A longer chain is shown by its two ends.
MAX_CAUSES_SHOWN = 6
_MAX_FOLLOWED = 10_000
#: How many waits on other runs are followed, in search of one that is blocked.
_MAX_WAITS_CHECKED = 20
EXTERNAL_WAIT_REASONS = (ReasonCode.EXTERNAL_TASK, ReasonCode.WAIT_FOR)
_OTHER_RUN_REASONS = (ReasonCode.PREVIOUS_RUN, *EXTERNAL_WAIT_REASONS)
#: The reasons whose subject is another task of the same run.
_OTHER_TASK_REASONS = (
    ReasonCode.UPSTREAM,
    ReasonCode.TRIGGER_RULE,
    ReasonCode.SKIPPED_BY,
    ReasonCode.SETUP,
    ReasonCode.NO_MAP_INPUT,
    ReasonCode.FAIL_FAST,
)

#: With these trigger rules, any one upstream task may be enough, so no single one blocks the task.
_ONE_UPSTREAM_RULES = (TriggerRule.ONE_SUCCESS, TriggerRule.ONE_FAILED, TriggerRule.ONE_DONE)


@dataclass(frozen=True)
class Cause:
    """One link in a chain of causes. The next link explains it."""

    dag_id: str
    run_id: str | None = None
    task: TaskInstance | None = None
    state: str = ""
    #: The cause as a sentence. `reason` has it as data, if the engine recorded one.
    text: str = ""
    reason: Reason | None = None
    failure: Failure | None = None
    #: Details, such as the holders of a pool or the assets that have not been updated.
    items: list[str] = field(default_factory=list)
    #: The arguments of a `windward` command that would help.
    advice: tuple[str, ...] = ()
    #: True if what the previous cause waits for will never happen without help.
    dead_end: bool = False


def explain_dag(tx: Transaction, dag_id: str, *, server_is_up: bool) -> list[Cause]:
    """Return the chain of causes for a DAG's most urgent run, or for why it has no active run."""
    dag = lookups.get_dag(tx, dag_id)
    if unfinished := runs.list_runs(tx, dag_id, states=ACTIVE_RUN_STATES):
        has_events = assets.count_waiting_partitions(tx)[dag_id] or assets.is_condition_met(tx, dag)
        chain = explain_run(tx, most_urgent_run(tx, unfinished), server_is_up=server_is_up)
        if has_events:
            chain.append(_explain_next_run(tx, dag))
        return [*chain, *_explain_events(tx, dag)]
    chain = [_explain_next_run(tx, dag), *_explain_events(tx, dag)]
    latest = runs.list_runs(tx, dag_id, limit=1)
    if latest and latest[0].state is RunState.FAILED:
        chain = [*explain_run(tx, latest[0], server_is_up=True), *chain]
    return chain if server_is_up or dag.paused or dag.problem else [*chain, _no_server(dag_id)]


def most_urgent_run(tx: Transaction, unfinished: Sequence[Run]) -> Run:
    """Return an active run that is blocked, or else the oldest one that has started."""
    blocked = _ChainBuilder(tx).blocked_task(unfinished) if len(unfinished) > 1 else None
    return blocked[0] if blocked else _oldest_started(unfinished)


def direct_causes(tx: Transaction, unblocked: Iterable[Sequence[Run]]) -> list[Cause]:
    """Return, in one query and without details, the cause for each DAG's active runs that one task explains.

    None of the runs may be `possibly_blocked`.
    """
    running = {run.id: run for run in map(_oldest_started, unblocked) if run.state is RunState.RUNNING}
    tasks = runs.worst_unfinished_instances(tx, running)
    # A task with no state waits for another task, which the chain must follow.
    return [_direct_cause(running[task.run], task) for task in tasks if task.state is not TaskState.NONE]


def direct_blockers(tx: Transaction, active: Sequence[Run]) -> list[Cause]:
    """Return, in one query and without details, the cause for each DAG that a task's own reason blocks."""
    tasks = first_waiting_because(tx, [run.id for run in active], NEEDS_ATTENTION)
    oldest: dict[str, Run] = {}
    for run in sorted(active, key=lambda run: run.id):
        if run.id in tasks:
            oldest.setdefault(run.dag_id, run)
    causes = []
    for run in oldest.values():
        task = tasks[run.id]
        # Otherwise the chain may have other links: the run's own reason, or the failed run of a SubDAG.
        if run.state is RunState.RUNNING and not run.reason and task.state is not TaskState.UP_FOR_RETRY:
            causes.append(_direct_cause(run, task))
    return causes


def possibly_blocked(tx: Transaction, active: Sequence[Run]) -> set[str]:
    """Return the ids of the DAGs whose active runs may be blocked. This is a one-query filter before `is_blocked`."""
    waiting = runs_waiting_because(tx, [run.id for run in active], [*NEEDS_ATTENTION, *_OTHER_RUN_REASONS])
    return {run.dag_id for run in active if run.id in waiting or (run.reason and run.reason.needs_attention)}


def is_blocked(chain: list[Cause]) -> bool:
    """Return whether a chain's first link waits for something that will not happen without help."""
    if not chain or chain[0].state in TERMINAL_STATES:
        return False
    codes = {cause.reason.code for cause in chain if cause.reason}
    if chain[-1].state in FAILED_STATES and not codes.isdisjoint(_OTHER_RUN_REASONS):
        return True
    if not codes.isdisjoint(NEEDS_ATTENTION):
        return True
    return any(cause.state in ("paused", "stuck") or cause.dead_end for cause in chain)


def explain_run(tx: Transaction, run: Run, *, server_is_up: bool) -> list[Cause]:
    """Return the chain of causes for a run's state."""
    return _shorten(_ChainBuilder(tx).from_run(run), run, server_is_up)


def explain_task(tx: Transaction, run: Run, task_id: str, map_index: int | None, *, server_is_up: bool) -> list[Cause]:
    """Return the chain of causes for a task instance. With no map index, take the one in the worst state."""
    task = runs.worst_instance(tx, run.id, task_id) if map_index is None else None
    task = task or lookups.get_instance(tx, run, task_id, UNMAPPED if map_index is None else map_index)[0]
    return _shorten(_ChainBuilder(tx).from_task(run, task), run, server_is_up or task.state in TERMINAL_STATES)


def describe_external_wait(tx: Transaction, run: Run, task: TaskInstance) -> str:
    """Describe the state of what a task waits for in another DAG, or return an empty string."""
    if not task.reason or task.reason.code not in EXTERNAL_WAIT_REASONS:
        return ""
    cause = next(itertools.islice(_ChainBuilder(tx).from_task(run, task), 1, None), None)
    if cause is None:
        return ""
    subject = f"{cause.dag_id}.{formatting.task_name(cause.task)}" if cause.task else cause.dag_id
    return ": ".join(filter(None, (subject, cause.state, " ".join([cause.text, *cause.items]).strip())))


def with_blocking_upstream(tx: Transaction, run: Run, tasks: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return `tasks`, with the reason of each that waits behind a blocked task naming the upstream task to follow."""
    chain, explained = _ChainBuilder(tx), []
    for task in tasks:
        parent = chain.stuck_parent(run, task)
        explained.append(_waiting_for(parent, task) if parent else task)
    return explained


def _direct_cause(run: Run, task: TaskInstance) -> Cause:
    text = task.reason.phrase if task.reason else _describe_state(task)
    return Cause(run.dag_id, run.run_id, task, task.state, text, task.reason)


def _oldest_started(unfinished: Sequence[Run]) -> Run:
    return min(unfinished, key=lambda run: (not run.started_at, run.run_after, run.id))


def _waiting_for(parent: TaskInstance, task: TaskInstance) -> TaskInstance:
    """Return a copy of `task` whose reason names `parent`."""
    return replace(task, reason=Reason(ReasonCode.UPSTREAM, parent.task_id))


def _shorten(causes: Iterator[Cause], run: Run, server_is_up: bool) -> list[Cause]:
    """Return the chain with the middle of a long one left out, and with a last cause if no server is running."""
    chain = list(itertools.islice(causes, _MAX_FOLLOWED))
    if (left_out := len(chain) - MAX_CAUSES_SHOWN) > 1:
        chain[2:-3] = [Cause(run.dag_id, text=Phrase("and so on, through {count} more tasks", count=left_out + 1))]
    return chain if server_is_up or run.ended_at else [*chain, _no_server(run.dag_id)]


class _ChainBuilder:
    """Follow the recorded reasons from a run or a task instance, visiting each at most once."""

    def __init__(self, tx: Transaction, *, shallow: bool = False) -> None:
        """With `shallow`, follow only the first cause at each step, to avoid an exponential search."""
        self._tx, self._shallow = tx, shallow
        self._seen: set[object] = set()
        self._stuck_parents: dict[int, dict[TaskKey, TaskInstance]] = {}

    def blocked_task(self, candidates: Sequence[Run]) -> tuple[Run, TaskInstance] | None:
        """Return a task instance of some runs that is blocked, with its run."""
        if self._shallow:
            return None
        by_key = {run.id: run for run in candidates}
        for codes in (NEEDS_ATTENTION, _OTHER_RUN_REASONS):
            for task in runs.waiting_with_reason(self._tx, list(by_key), codes, _MAX_WAITS_CHECKED):
                if task.key not in self._seen and self._is_stuck(by_key[task.run], task):
                    return by_key[task.run], task
        return None

    def from_run(self, run: Run) -> Iterator[Cause]:
        """Yield the chain of causes that starts at a run."""
        if run.id in self._seen:
            return
        self._seen.add(run.id)
        reason = run.reason
        text = reason.phrase if reason else ""
        yield Cause(run.dag_id, run.run_id, state=run.state, text=text, reason=reason, advice=_advice(run, reason))
        if reason and reason.code in (ReasonCode.TASK_FAILED, ReasonCode.DEADLOCK):
            yield from self._from_run_or_task(run, reason.subject)
        elif reason and reason.code is ReasonCode.PARENT_TASK:
            if parent := runs.on_same_date(self._tx, reason.detail, run):
                yield from self._from_run_or_task(parent, reason.subject)
        elif reason and reason.code is ReasonCode.MAX_ACTIVE_RUNS:
            for other in runs.list_runs(self._tx, run.dag_id, states=[RunState.RUNNING])[-1:]:
                yield from self.from_run(other)
        elif run.state is RunState.RUNNING and (blocked := self.blocked_task([run])):
            yield from self.from_task(*blocked)
        elif run.state is RunState.RUNNING and (task := runs.worst_instance(self._tx, run.id, unfinished=True)):
            yield from self.from_task(run, task)

    def from_task(self, run: Run, first: TaskInstance) -> Iterator[Cause]:
        """Yield the chain of causes that starts at a task instance."""
        task: TaskInstance | None = first
        while task and task.key not in self._seen:  # Not recursive: a chain can be thousands of tasks long.
            self._seen.add(task.key)
            if parent := self.stuck_parent(run, task):
                yield self._cause(run, _waiting_for(parent, task))
                task = parent
                continue
            yield self._cause(run, task)
            if failed_subdag := self._failed_subdag_run(run, task):
                yield from self.from_run(failed_subdag)
                return
            if not (reason := task.reason):
                return
            if reason.code not in _OTHER_TASK_REASONS:
                yield from self._from_reason(run, task, reason)
                return
            unfinished = reason.code is ReasonCode.UPSTREAM
            task = runs.worst_instance(self._tx, run.id, reason.subject, near=task.map_index, unfinished=unfinished)

    def _failed_subdag_run(self, run: Run, task: TaskInstance) -> Run | None:
        """Return the failed run of a SubDAG, if that is why a task failed."""
        if task.state not in (TaskState.FAILED, TaskState.UP_FOR_RETRY):
            return None
        spec = lookups.get_graph(self._tx, run.graph).tasks.get(task.task_id)
        subdag_run = runs.on_same_date(self._tx, spec.subdag, run) if spec and spec.subdag else None
        return subdag_run if subdag_run and subdag_run.state is RunState.FAILED else None

    def stuck_parent(self, run: Run, task: TaskInstance) -> TaskInstance | None:
        """Return the upstream instance through which a task waits for something that is blocked.

        The engine records any unfinished upstream task as the reason, and that one may be running while another is
        blocked.
        """
        if not _waits_for_upstream(task):
            return None
        if run.id not in self._stuck_parents:
            self._stuck_parents[run.id] = self._find_stuck_parents(run)
        return self._stuck_parents[run.id].get(task.key)

    def _find_stuck_parents(self, run: Run) -> dict[TaskKey, TaskInstance]:
        stuck = runs.waiting_with_reason(self._tx, [run.id], NEEDS_ATTENTION, _MAX_FOLLOWED)
        if not self._shallow:
            others = runs.waiting_with_reason(self._tx, [run.id], _OTHER_RUN_REASONS, _MAX_WAITS_CHECKED)
            stuck += [task for task in others if self._is_stuck(run, task)]
        if not stuck:
            return {}
        graph = lookups.get_graph(self._tx, run.graph)
        return _find_blocking_upstream(graph, runs.task_instances(self._tx, run.id), stuck)

    def _is_stuck(self, run: Run, task: TaskInstance) -> bool:
        return is_blocked(list(_ChainBuilder(self._tx, shallow=True).from_task(run, task)))

    def _from_run_or_task(self, run: Run, task_id: str | None) -> Iterator[Cause]:
        if not task_id:
            yield from self.from_run(run)
        elif task := runs.worst_instance(self._tx, run.id, task_id):
            yield from self.from_task(run, task)
        else:
            yield Cause(run.dag_id, run.run_id, text=Phrase("that run has no task {task}", task=task_id))

    def _from_reason(self, run: Run, task: TaskInstance, reason: Reason) -> Iterator[Cause]:
        """Yield the causes behind a reason that is about the task's run, an earlier run or another DAG."""
        if reason.code is ReasonCode.RUN_QUEUED:
            yield from self.from_run(run)
        elif reason.code is ReasonCode.PREVIOUS_RUN:
            if previous := runs.by_run_id(self._tx, run.dag_id, reason.subject):
                yield from self._from_run_or_task(previous, reason.detail)
        elif reason.code in EXTERNAL_WAIT_REASONS:
            for wait in runs.waits(self._tx, run.id):
                is_own = (wait.task_id, wait.map_index) == (task.task_id, task.map_index)
                if is_own and isinstance(wait.awaited, ExternalTaskWait | IntervalWait):
                    yield from self._from_other_dag(run, wait.awaited)

    def _from_other_dag(self, run: Run, wait: ExternalTaskWait | IntervalWait) -> Iterator[Cause]:
        """Yield the causes in the DAG that a task of `run` waits for. A hidden DAG yields none."""
        if wait.dag_id in visibility.hidden_dags(self._tx):
            return
        dag = dags.get_dag(self._tx, wait.dag_id)
        if dag is None:
            yield Cause(wait.dag_id, text=Phrase("there is no such DAG"), advice=("dags", "list"), dead_end=True)
        elif isinstance(wait, IntervalWait):
            progress = wait_for.wait_progress(self._tx, wait)
            if progress.run is None:
                yield _explain_next_run(self._tx, dag)
            else:
                yield from self._from_run_or_task(progress.run, progress.task_id)
        elif dead_end := self._dead_end(run, dag, wait):
            yield dead_end
        else:
            yield from self._from_sensor_target(dag, wait)

    def _dead_end(self, run: Run, dag: Dag, wait: ExternalTaskWait) -> Cause | None:
        """Return the cause if a sensor waits for a logical date that the other DAG will never run."""
        for date in wait.logical_dates:
            if runs.by_logical_date(self._tx, dag.dag_id, date):
                continue
            if explanation := wait_for.explain_missing_run(self._tx, dag, date, run):
                text, advice = explanation
                schedule = Phrase("its schedule is {schedule}", schedule=formatting.schedule(dag.spec.timing))
                return Cause(dag.dag_id, text=text, items=[] if advice else [schedule], advice=advice, dead_end=True)
        return None

    def _from_sensor_target(self, dag: Dag, wait: ExternalTaskWait) -> Iterator[Cause]:
        """Yield the causes for the first run that an ExternalTaskSensor is still waiting for."""
        tx, dag_id = self._tx, dag.dag_id
        names: list[str | datetime] = [*wait.run_ids, *wait.logical_dates]
        for name in names:
            run = runs.by_run_id(tx, dag_id, name) if isinstance(name, str) else runs.by_logical_date(tx, dag_id, name)
            if not run:
                dates = [recent.logical_date for recent in runs.list_runs(tx, dag_id, limit=3)]
                latest = [date.isoformat() for date in dates if date]
                text = Phrase("it has no run for {run}", run=name if isinstance(name, str) else name.isoformat())
                if latest:
                    text = Phrase("{cause}; its latest are", cause=text)
                yield Cause(dag_id, text=text, items=latest)
                yield _explain_next_run(tx, dag)
                return
            states, allowed = runs.task_states(tx, run.id, wait.task_ids), set(wait.allowed)
            pending = [task_id for task_id in wait.task_ids if not allowed.issuperset(states.get(task_id, [None]))]
            if pending or (not wait.task_ids and run.state not in allowed):
                yield from self._from_run_or_task(run, pending[0] if pending else None)
                return

    def _cause(self, run: Run, task: TaskInstance) -> Cause:
        reason, failure, advice = task.reason, None, _advice(run, task.reason)
        if task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY, TaskState.RUNNING) and task.try_number:
            attempts = runs.attempts(self._tx, run.id, task.task_id).get(task.key, [])
            was_stopped = reason and reason.code in (ReasonCode.MARKED, ReasonCode.FAIL_FAST)
            if attempts and not was_stopped:
                failure = attempts[-1].failure
            advice = ("tasks", "logs", run.dag_id, task.task_id, run.run_id, *position_options(task))
        text, holders = reason.phrase if reason else _describe_state(task), self._slot_holders(run, task)
        return Cause(run.dag_id, run.run_id, task, task.state, text, reason, failure, holders, advice)

    def _slot_holders(self, run: Run, task: TaskInstance) -> list[str]:
        """Describe the task instances that use up the limit which a scheduled task waits for."""
        if task.state is not TaskState.SCHEDULED:
            return []
        return [
            Phrase("held by {task} in {run}", task=f"{other.dag_id}.{formatting.task_name(holder)}", run=other.run_id)
            for other, holder, _ in pool_usage.blocking_holders(self._tx, run, task)
        ]


def _explain_next_run(tx: Transaction, dag: Dag) -> Cause:
    condition, dag_id = dag.spec.timing.assets, dag.dag_id
    if dag.problem:
        return Cause(dag_id, state="stuck", text=dag.problem, advice=("dags", "list-import-errors"))
    if dag.paused:
        awaits_cut_over = dag.pause_reason == AWAITS_CUT_OVER
        advice = ("import-airflow", "--cut-over") if awaits_cut_over else ("dags", "unpause", dag_id)
        return Cause(dag_id, state="paused", text=dag.pause_reason or Phrase("it gets no runs"), advice=advice)
    by_time = Phrase("its next run is due at {time}", time=dag.next_interval.due) if dag.next_interval else ""
    if not condition:
        if by_time:
            return Cause(dag_id, state="idle", text=by_time)
        if parent := dag.spec.parent:
            text = Phrase("it is a SubDAG, which task {task} of DAG {dag} runs", task=parent.task_id, dag=parent.dag_id)
            return Cause(dag_id, state="idle", text=text, advice=("why", parent.dag_id))
        is_manual = formatting.schedule(dag.spec.timing) == "manual"
        text = Phrase("it has no schedule") if is_manual else Phrase("its schedule has no more runs")
        return Cause(dag_id, state="idle", text=text, advice=("dags", "trigger", dag_id))
    if dag.spec.timing.mappers:
        summary, partitions = assets.describe_waiting_partitions(tx, dag_id, condition)
        return Cause(dag_id, state="waiting", text=summary, items=partitions)
    required, updated = list(dict.fromkeys(expression_keys(condition))), assets.updated_keys(tx, dag_id)
    missing = {key: key.partition(":")[2] for key in required if key not in updated}
    if is_met(condition, updated):
        text = assets.describe_met_condition(tx, dag, datetime.now(UTC))
    else:
        text = formatting.asset_progress(len(required), list(missing.values()))
    if by_time and not dag.spec.timing.waits_for_assets:
        text = Phrase("{one}, or {other}", one=text, other=by_time)
    elif by_time and not is_met(condition, updated):
        text = Phrase("{one}, and then {other}", one=text, other=by_time)
    producers = assets.producers_by_key(tx, missing)
    for watcher in dag.spec.watchers:
        producers.setdefault(uri_key(watcher.asset.uri), []).append(assets.watcher_name(watcher))
    items: list[str] = [
        Phrase("{asset} comes from {tasks}", asset=unquote(name), tasks=_join_names(producers[key]))
        for key, name in missing.items()
    ]
    return Cause(dag_id, state="waiting", text=text, items=items)


def _join_names(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]  # It may be a phrase, which stays translatable.
    return ", ".join(names) or Phrase("no DAG")


def _explain_events(tx: Transaction, dag: Dag) -> Iterator[Cause]:
    """Yield a cause for each problem with a consumer's asset events."""
    if not dag.spec.timing.assets:
        return
    for _, error in assets.describe_errors(assets.failing_cursors(tx), dag):
        yield Cause(dag.dag_id, state="retrying", text=error)
    for watcher in assets.watchers_without_files(tx, dag):
        yield Cause(dag.dag_id, text=Phrase("there is no file at {asset} now", asset=unquote(watcher.asset.uri)))
    if held := assets.describe_held_events(tx, dag):
        yield Cause(dag.dag_id, text=Phrase("some events are held by its conditions"), items=held)
    if ignored := assets.describe_ignored_events(tx, dag):
        yield Cause(dag.dag_id, text=Phrase("some of its latest events were left out"), items=ignored)


def _describe_state(task: TaskInstance) -> str:
    """Describe the state of a task instance that has no recorded reason."""
    if task.state is TaskState.RUNNING and task.started_at:
        return Phrase("since {time}", time=task.started_at)
    if task.state in FAILED_STATES and task.try_number:
        return Phrase("after {count} tries", count=task.try_number) if task.try_number > 1 else ""
    return Phrase("it skipped itself") if task.state is TaskState.SKIPPED else ""


def _advice(run: Run, reason: Reason | None) -> tuple[str, ...]:
    """Return the arguments of a `windward` command that would remove a reason, if there is one."""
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
    text = "no server is running, so no task starts and no result is stored"
    return Cause(dag_id, state="stopped", text=text, advice=("standalone",))


def _waits_for_upstream(task: TaskInstance) -> bool:
    return task.reason is not None and task.reason.code is ReasonCode.UPSTREAM


def _find_blocking_upstream(
    graph: Graph, instances: Iterable[TaskInstance], stuck: Iterable[TaskInstance]
) -> dict[TaskKey, TaskInstance]:
    """Map each task instance that waits behind one of `stuck` to its direct upstream on the shortest path to that."""
    waiting: dict[str, dict[int, TaskInstance]] = defaultdict(dict)
    for task in filter(_waits_for_upstream, instances):
        waiting[task.task_id][task.map_index] = task
    parents: dict[TaskKey, TaskInstance] = {}
    pending = deque(stuck)
    while pending:
        parent = pending.popleft()
        for name in graph.children.get(parent.task_id, ()):
            if graph.tasks[name].trigger_rule in _ONE_UPSTREAM_RULES:
                continue
            iteration, map_index = Position.of(parent.map_index)
            placeholder = Position(iteration).stored_index
            same_index = map_index != UNMAPPED and graph.same_mapped_group(name, parent.task_id)
            indexes = [parent.map_index, placeholder] if same_index else list(waiting[name])
            for index in indexes:
                if child := waiting[name].pop(index, None):
                    parents[child.key] = parent
                    pending.append(child)
    return parents
