"""The in-memory state of a run, the allowed state transitions, and the effects that the engine reports."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from windward.engine.graph import Graph
from windward.model import states
from windward.model.loops import Position
from windward.model.reasons import STOPPED, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Attempt, Callback, Launch, Record, Run, TaskInstance, TaskKey, Wait
from windward.model.spec import Mutation, TaskSpec, mutated
from windward.model.states import SUSPENDED_STATES, TERMINAL_STATES, CallbackEvent, RunState, TaskState
from windward.model.waits import TriggerWait
from windward.protocol.jobs import ClearedXCom, Stop

StateT = TypeVar("StateT", TaskState, RunState)

_S = TaskState
_RESULTS = {_S.SUCCESS, _S.FAILED, _S.SKIPPED}
_ATTEMPT_ENDS = {*_RESULTS, _S.RESTARTING}

#: The states that scheduling can move a task instance to, from each state.
TASK_TRANSITIONS: dict[TaskState, set[TaskState]] = {
    _S.NONE: {_S.SCHEDULED, _S.UPSTREAM_FAILED, _S.REMOVED, *_RESULTS},
    _S.SCHEDULED: {_S.QUEUED, _S.NONE},
    _S.QUEUED: {_S.RUNNING, _S.SCHEDULED, _S.UP_FOR_RETRY, *_RESULTS},
    _S.RUNNING: {_S.SCHEDULED, _S.UP_FOR_RETRY, *SUSPENDED_STATES, *_RESULTS},
    _S.UP_FOR_RETRY: {_S.SCHEDULED, _S.NONE},
    _S.UPSTREAM_FAILED: {_S.SKIPPED},
    **{state: {_S.SCHEDULED} for state in SUSPENDED_STATES},
}
#: The states that a clear, a mark, a backfill or a stopped run can force a task instance into, from any state.
FORCED_TASK_STATES = {_S.NONE, _S.REMOVED, *_RESULTS}

#: An attempt that has ended never changes again, not even by force.
ATTEMPT_TRANSITIONS: dict[TaskState, set[TaskState]] = {
    _S.SCHEDULED: {_S.QUEUED, *_ATTEMPT_ENDS},
    _S.QUEUED: {_S.RUNNING, _S.SCHEDULED, *_ATTEMPT_ENDS},
    _S.RUNNING: {*SUSPENDED_STATES, *_ATTEMPT_ENDS},
    **{state: {_S.QUEUED, *_ATTEMPT_ENDS} for state in SUSPENDED_STATES},
}

RUN_TRANSITIONS: dict[RunState, set[RunState]] = {
    RunState.QUEUED: {RunState.RUNNING},
    RunState.RUNNING: {RunState.QUEUED, RunState.SUCCESS, RunState.FAILED},
}
FORCED_RUN_STATES = {RunState.QUEUED, RunState.SUCCESS, RunState.FAILED}


class InvalidTransitionError(RuntimeError):
    """A state change that the transition tables do not allow. It means a bug in Windward."""


def _check_transition(record: Record, old: StateT, new: StateT, allowed: Iterable[StateT]) -> None:
    if new not in allowed:
        raise InvalidTransitionError(f"{old} -> {new} is not allowed for {record!r}")


class Changes:
    """The records to insert, update and delete at the next flush. Dicts serve as ordered sets."""

    def __init__(self) -> None:
        self.added: dict[Record, None] = {}
        self.changed: dict[Record, None] = {}
        self.removed: dict[Record, None] = {}
        self.dags_with_runs: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.removed)

    def clear(self) -> None:
        for collection in (self.added, self.changed, self.removed, self.dags_with_runs):
            collection.clear()

    def add(self, record: Record) -> None:
        self.added[record] = None
        self.touch(record)

    def touch(self, record: Record) -> None:
        """Note that the record's fields have been modified."""
        if record not in self.added:
            self.changed[record] = None
        if isinstance(record, Run):
            self.dags_with_runs.add(record.dag_id)

    def update(self, record: Record, **fields: object) -> None:
        """Set fields of the record, and write it only if any of them changed."""
        for name, value in fields.items():
            if getattr(record, name) != value:
                setattr(record, name, value)
                self.touch(record)

    def remove(self, record: Record) -> None:
        self.changed.pop(record, None)
        if record in self.added:
            del self.added[record]
        else:
            self.removed[record] = None


class TaskReady(NamedTuple):
    """The task instance's dependencies are met, so it needs only a slot."""

    task: ActiveInstance


class TaskFinished(NamedTuple):
    """The task instance has reached a terminal state."""

    task: ActiveInstance


class AttemptAborted(NamedTuple):
    """The task instance's attempt was ended from outside, so the slots that it holds must be counted again."""

    task: ActiveInstance


class CheckPreviousRun(NamedTuple):
    """The task instance has `depends_on_past`, and the caller must read the previous run to decide it."""

    task: ActiveInstance


class RunStarted(NamedTuple):
    run: ActiveRun


class RunFinished(NamedTuple):
    run: ActiveRun


class SetTimer(NamedTuple):
    """Evaluate the task instance or the run again at that time."""

    key: ActiveInstance | ActiveRun
    when: datetime


class WaitRemoved(NamedTuple):
    wait: Wait


class CallbackQueued(NamedTuple):
    callback: Callback


class OfferWithdrawn(NamedTuple):
    """A launch was stopped before any worker claimed it, so there is no process to wait for."""

    launch: str


Effect = (
    TaskReady
    | TaskFinished
    | AttemptAborted
    | CheckPreviousRun
    | RunStarted
    | RunFinished
    | SetTimer
    | WaitRemoved
    | CallbackQueued
    | OfferWithdrawn
    | Stop
)


@dataclass
class Effects:
    """The output of the engine: the records to write, and the effects for the caller to handle in order.

    It also carries the current time and a source of ids, so that the engine needs no clock or randomness.
    """

    now: datetime
    new_id: Callable[[], str]
    changes: Changes = field(default_factory=Changes)
    pending: deque[Effect] = field(default_factory=deque)
    #: False while a new leader collects the events of triggers that fired in time while no server was running.
    times_out_triggers: bool = True
    #: True while workers may have results from before an outage of the scheduler. Timeouts and deadlines wait for them.
    awaits_results: bool = False

    def add(self, effect: Effect) -> None:
        self.pending.append(effect)

    def enqueue_callback(
        self, event: CallbackEvent, run: ActiveRun, task: ActiveInstance | None, *, of_dag: bool = True, **fields: Any
    ) -> None:
        """Store a callback to run after the commit. It gets the context of `task`, and writes to its log."""
        callback = Callback(
            id=self.new_id(),
            run=run.record.id,
            of_dag=of_dag,
            task_id=task.spec.task_id if task else "",
            map_index=task.record.map_index if task else UNMAPPED,
            try_number=task.record.try_number if task else 0,
            event=event,
            log=task.attempt.log if task and task.attempt else self.new_log_path(),
            **fields,
        )
        self.changes.add(callback)
        self.add(CallbackQueued(callback))

    def new_log_path(self) -> str:
        """Return a path for a new log. It holds no DAG, run or task id, because users choose those."""
        return f"{self.now:%Y-%m-%d}/{self.new_id()}.log"


def transition_run(
    effects: Effects, run: Run, state: RunState, reason: Reason | None, *, forced: bool = False, **fields: object
) -> None:
    """Change a run's state, reason and any other `fields`. `forced` is for changes from outside scheduling."""
    _check_transition(run, run.state, state, FORCED_RUN_STATES if forced else RUN_TRANSITIONS.get(run.state, ()))
    effects.changes.update(run, state=state, reason=reason, **fields)


def transition_attempt(effects: Effects, attempt: Attempt, state: TaskState, **fields: object) -> None:
    """Change an attempt's state and any other `fields`, and record the time if that ends it."""
    _check_transition(attempt, attempt.state, state, ATTEMPT_TRANSITIONS.get(attempt.state, ()))
    effects.changes.update(attempt, state=state, ended_at=effects.now if state in _ATTEMPT_ENDS else None, **fields)


@dataclass(slots=True)
class StateCounts:
    """The number of task instances in each terminal state, and the number that have not ended."""

    pending: int = 0
    success: int = 0
    failed: int = 0
    upstream_failed: int = 0
    skipped: int = 0

    @classmethod
    def of(cls, states: Iterable[TaskState]) -> StateCounts:
        counts = cls()
        for state in states:
            counts.pending += 1
            if state in TERMINAL_STATES:
                counts.finish(state)
        return counts

    def finish(self, state: TaskState) -> bool:
        """Count one pending instance as ended in `state`, and return whether it is the first in that state."""
        self.pending -= 1
        if state is TaskState.REMOVED:  # Trigger rules ignore removed instances.
            return False
        count: int = getattr(self, state) + 1
        setattr(self, state, count)
        return count == 1

    def reopen(self, state: TaskState) -> None:
        """Count one instance that had ended in `state` as pending again."""
        self.pending += 1
        setattr(self, state, getattr(self, state) - 1)

    def __add__(self, other: StateCounts) -> StateCounts:
        return StateCounts(
            self.pending + other.pending,
            self.success + other.success,
            self.failed + other.failed,
            self.upstream_failed + other.upstream_failed,
            self.skipped + other.skipped,
        )

    @property
    def failures(self) -> int:
        return self.failed + self.upstream_failed

    @property
    def total(self) -> int:
        return self.pending + self.success + self.failures + self.skipped


@dataclass(eq=False, slots=True)
class ActiveInstance:
    """A task instance of a run that is in memory, with its latest attempt, its launch and its wait."""

    run: ActiveRun
    #: Its task's spec, with its mutation applied.
    spec: TaskSpec
    record: TaskInstance
    #: The instances of its task, in its iteration.
    siblings: TaskInstances = field(repr=False)
    #: In a loop, this differs from the index of its record.
    map_index: int
    attempt: Attempt | None = None
    #: Set for as long as a process may exist, which can be longer than the task runs.
    launch: Launch | None = None
    wait: Wait | None = None
    #: True once the previous run has been found to satisfy `depends_on_past`.
    past_is_met: bool = False
    #: See `RunTask.cleared_xcoms`. They are kept until a launch has started.
    cleared_xcoms: Sequence[ClearedXCom] = ()
    #: True from when it is ready until `task_instance_mutation_hook` has answered for its next try.
    awaits_mutation: bool = False
    #: False once a call of that hook has failed for it. It is then asked about only when it is ready.
    may_mutate_early: bool = True

    @property
    def state(self) -> TaskState:
        return self.record.state

    @property
    def in_flight(self) -> bool:
        """Whether it is queued or running, so that the reports of its launch count."""
        return self.record.state in (TaskState.QUEUED, TaskState.RUNNING)

    @property
    def is_suspended(self) -> bool:
        return self.record.state in SUSPENDED_STATES

    @property
    def next_try_number(self) -> int:
        """The try that its next launch belongs to."""
        is_unfinished = self.attempt is not None and not self.attempt.ended_at
        return self.record.try_number if is_unfinished else self.record.try_number + 1

    @property
    def priority(self) -> int:
        """Its effective priority."""
        if self.record.mutation:
            return self.record.mutation.priority_weight
        return self.run.graph.priority(self.spec.task_id, self.record.try_number)

    def set_mutation(self, effects: Effects, mutation: Mutation | None) -> None:
        effects.changes.update(self.record, mutation=mutation)
        self.spec = mutated(self.run.graph.tasks[self.spec.task_id], mutation)

    def transition(
        self, effects: Effects, state: TaskState, reason: Reason | None = None, *, forced: bool = False
    ) -> None:
        """Change the instance's state and reason. `forced` is for changes from outside scheduling."""
        record = self.record
        allowed = FORCED_TASK_STATES if forced else TASK_TRANSITIONS.get(record.state, ())
        _check_transition(record, record.state, state, allowed)
        record.state, record.reason = state, reason
        if state in TERMINAL_STATES or state is TaskState.UP_FOR_RETRY:
            # Keep an existing end time, so that the duration does not change. A launch or a clear resets it.
            record.ended_at = record.ended_at or effects.now
        effects.changes.touch(record)

    def set_reason(self, effects: Effects, reason: Reason | None) -> None:
        effects.changes.update(self.record, reason=reason)

    def reset(self, effects: Effects, reason: Reason | None) -> None:
        """Reset the instance's state and results, so that it runs again with all its retries."""
        self.transition(effects, TaskState.NONE, reason, forced=True)
        self.past_is_met = False
        if self.record.mutation:  # Its values stay until the hook answers, since its old process may hold their slots.
            self.set_mutation(effects, replace(self.record.mutation, try_number=0))
        effects.changes.update(
            self.record,
            max_tries=self.record.try_number + self.spec.retries,
            relaunches=0,
            suspensions=0,
            skipped_task_ids=[],
            **dict.fromkeys(("not_before", "waiting_since", "result_length", "started_at", "ended_at")),
        )

    def enqueue_callback(self, effects: Effects, state: TaskState, **fields: Any) -> None:
        """Queue the task's callback for reaching `state`, if it has one."""
        event = states.CALLBACK_FOR_STATE[state]
        if event in self.spec.callbacks:
            effects.enqueue_callback(event, self.run, self, of_dag=False, **fields)

    def abort_attempt(self, effects: Effects, state: TaskState, cause: str) -> None:
        """Stop the instance's process or trigger, if it has one, and end its attempt in `state`."""
        if self.launch and self.in_flight:
            effects.add(Stop(self.launch.id, cause))
        if self.wait and isinstance(self.wait.awaited, TriggerWait) and self.is_suspended:
            effects.add(Stop(self.wait.id, cause))
        if self.attempt and not self.attempt.ended_at:
            transition_attempt(effects, self.attempt, state, failure=Failure(STOPPED, cause))
        self.remove_wait(effects)
        effects.add(AttemptAborted(self))

    def remove_wait(self, effects: Effects) -> None:
        if self.wait:
            effects.changes.remove(self.wait)
            effects.add(WaitRemoved(self.wait))
            self.wait = None


@dataclass(eq=False, slots=True)
class TaskInstances:
    """All instances of one task in a run, or in one iteration of its loop.

    A mapped task has one placeholder, with index -1, until it is expanded.
    """

    spec: TaskSpec
    #: 0 for a task that is in no loop.
    iteration: int = 0
    instances: dict[int, ActiveInstance] = field(default_factory=dict)
    counts: StateCounts = field(default_factory=StateCounts)
    #: The states of its upstream tasks, except those in its mapped group, which are counted for each index.
    upstream_counts: StateCounts = field(default_factory=StateCounts)
    #: False for a mapped task until the length of its input has been read.
    length_known: bool = False
    #: The position in `spec.upstream` at which to resume the search for an unfinished upstream task.
    upstream_position: int = 0

    @property
    def expanded(self) -> bool:
        return UNMAPPED not in self.instances

    def for_index(self, map_index: int) -> list[ActiveInstance]:
        """Return the instances that correspond to `map_index` of another task in the same mapped group."""
        if map_index == UNMAPPED or not self.expanded:
            return list(self.instances.values())
        return [self.instances[map_index]] if map_index in self.instances else []


class ActiveRun:
    """A DAG run that is in memory, with its graph and its task instances. Iterating yields the instances."""

    def __init__(
        self,
        record: Run,
        graph: Graph,
        instances: Collection[TaskInstance],
        latest_attempts: Mapping[TaskKey, Attempt] | None = None,
    ) -> None:
        self.record = record
        self.graph = graph
        #: For a task in a loop, this has its latest iteration, which is the one that tasks outside the loop wait for.
        self.tasks: dict[str, TaskInstances] = {}
        #: Every iteration of each task that is in a loop, by its number.
        self.iterations: dict[str, dict[int, TaskInstances]] = {}
        self.unfinished: dict[ActiveInstance, None] = {}
        self.removed_instances = [instance for instance in instances if instance.task_id not in graph.tasks]
        #: The work lists of `engine.run`: instances that have ended and are not counted yet, and those to evaluate.
        self.uncounted: list[ActiveInstance] = []
        self.undecided: deque[ActiveInstance] = deque()
        self._latest_attempts = latest_attempts or {}
        in_graph = [instance for instance in instances if instance.task_id in graph.tasks]
        in_graph.sort(key=lambda instance: (graph.position[instance.task_id], instance.map_index))
        for instance in in_graph:
            self.add_instance(instance)
        self.recount()

    def __iter__(self) -> Iterator[ActiveInstance]:
        for task in self.all_tasks():
            yield from task.instances.values()

    def all_tasks(self) -> Collection[TaskInstances]:
        """Return every task, and for a task in a loop every iteration."""
        if not self.iterations:
            return self.tasks.values()
        return [task for task_id in self.tasks for task in self.iterations_of(task_id)]

    def iterations_of(self, task_id: str) -> Iterable[TaskInstances]:
        """Return every iteration of a task in a loop, or else the task itself."""
        return self.iterations[task_id].values() if task_id in self.iterations else self.tasks_named([task_id])

    def find(self, task_id: str, stored_index: int) -> ActiveInstance | None:
        task, map_index = self.tasks.get(task_id), stored_index
        if task_id in self.iterations:
            iteration, map_index = Position.of(stored_index)
            task = self.iterations[task_id].get(iteration)
        return task.instances.get(map_index) if task else None

    def find_dependency(self, own: TaskInstances, task_id: str) -> TaskInstances | None:
        """Return a task that `own` depends on. In the same loop that is the same iteration, and else the latest."""
        if own.iteration and self.graph.same_loop(own.spec.task_id, task_id):
            return self.iterations.get(task_id, {}).get(own.iteration)
        return self.tasks.get(task_id)

    def find_dependencies(self, own: TaskInstances, task_ids: Iterable[str]) -> list[TaskInstances]:
        """Return the tasks that `own` depends on, leaving out any that the run does not have."""
        return [task for task_id in task_ids if (task := self.find_dependency(own, task_id))]

    def dependents(self, own: TaskInstances, task_ids: Iterable[str]) -> list[TaskInstances]:
        """Return the tasks with those ids, or those of their iterations, that see `own`."""
        if not self.iterations:
            return self.tasks_named(task_ids)
        found: list[TaskInstances] = []
        for task_id in task_ids:
            if own.iteration and self.graph.same_loop(own.spec.task_id, task_id):
                found += self.find_dependencies(own, [task_id])
            elif own is self.tasks[own.spec.task_id]:
                found += self.iterations_of(task_id)
        return found

    def tasks_named(self, task_ids: Iterable[str]) -> list[TaskInstances]:
        """Return the tasks with those ids, leaving out any that the run does not have."""
        return [self.tasks[task_id] for task_id in task_ids if task_id in self.tasks]

    def add_instance(self, record: TaskInstance) -> ActiveInstance:
        spec = self.graph.tasks[record.task_id]
        if spec.task_id in self.graph.gates:
            iteration, map_index = Position.of(record.map_index)
            iterations = self.iterations.setdefault(spec.task_id, {})
            siblings = iterations.setdefault(iteration, TaskInstances(spec, iteration))
            self.tasks.setdefault(spec.task_id, siblings)
        else:
            siblings, map_index = self.tasks.setdefault(spec.task_id, TaskInstances(spec)), record.map_index
        task = ActiveInstance(
            self, mutated(spec, record.mutation), record, siblings, map_index, self._latest_attempts.get(record.key)
        )
        siblings.instances[map_index] = task
        # An instance that is created again, after its task was removed or mapped, continues the earlier try numbers.
        if task.attempt and task.attempt.try_number > record.try_number:
            record.max_tries += task.attempt.try_number - record.try_number
            record.try_number = task.attempt.try_number
        return task

    def recount(self) -> None:
        """Compute all that is derived from the instances' states. Call it after they were changed by force."""
        self.unfinished = {task: None for task in self if task.state not in TERMINAL_STATES}
        for task_id, iterations in self.iterations.items():
            for task in iterations.values():
                if not all(is_in_removed_iteration(instance.record) for instance in task.instances.values()):
                    self.tasks[task_id] = task
        self.recount_tasks(self.all_tasks())

    def recount_tasks(self, tasks: Collection[TaskInstances]) -> None:
        """Count the states of these tasks, and of their upstream tasks."""
        for task in tasks:
            task.counts = StateCounts.of(instance.state for instance in task.instances.values())
            task.length_known = task.spec.task_id not in self.graph.lengths
            task.upstream_position = 0
        for task in tasks:
            task.upstream_counts = self.count_upstream(task)

    def count_upstream(self, task: TaskInstances) -> StateCounts:
        """Count the states of a task's upstream tasks outside its mapped group. A missing one counts as pending."""
        counts = StateCounts()
        for parent_id in task.spec.upstream:
            if not self.graph.same_mapped_group(task.spec.task_id, parent_id):
                parent = self.find_dependency(task, parent_id)
                counts += parent.counts if parent else StateCounts(pending=1)
        return counts


def is_in_removed_iteration(instance: TaskInstance) -> bool:
    """Return whether a clear removed the instance's iteration. Only its loop can make it run again."""
    return instance.reason is not None and instance.reason.code is ReasonCode.ITERATION_REMOVED


def validate_state(run: ActiveRun) -> None:
    """Raise AssertionError if a queued or running run is inconsistent. Tests call this; scheduling does not."""
    assert not run.uncounted, run.uncounted
    assert not run.undecided, run.undecided
    assert set(run.unfinished) == {task for task in run if task.state not in TERMINAL_STATES}, run.record
    for task in run.all_tasks():
        assert task.counts == StateCounts.of(instance.state for instance in task.instances.values()), task.spec
        assert task.upstream_counts == run.count_upstream(task), task.spec
    for instance in run:
        record, attempt = instance.record, instance.attempt
        if instance.in_flight:
            assert instance.launch, record
        if instance.is_suspended:
            assert instance.wait, record
        if instance.in_flight or instance.is_suspended:
            assert attempt, record
            assert (attempt.state, attempt.try_number) == (record.state, record.try_number), (record, attempt)
        if instance.state in TERMINAL_STATES:
            assert not instance.wait, record
            assert not attempt or attempt.ended_at, (record, attempt)
