"""Decides which ready tasks get a slot, by priority and by fair sharing between DAGs.

A higher priority goes first. At equal priority, tasks of a backfill go after the others, then the DAG that holds the
fewest slots of the pool goes first, then the DAG that has waited longest for one. Within a DAG, the oldest run goes
first.

The tasks are in a tree, with a level for each scope that a limit can have: pool, DAG, task and run. When a limit blocks
one task, the whole branch under that limit is passed over. A long queue therefore costs nothing, and delays no other
task.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from windward.engine.admission import Limits
from windward.engine.keyed_heap import KeyedHeap
from windward.engine.state import ActiveInstance, Effects
from windward.model.reasons import Reason, ReasonCode
from windward.model.states import TaskState

#: The reasons of a long lane's tasks, and of all tasks if there are many lanes, are updated at most this often.
REASON_REFRESH_INTERVAL = timedelta(seconds=1)
LONG_LANE = 16
MANY_LANES = 64
#: The most lanes that one call of `update_reasons` checks again, and the most tasks whose reason it replaces.
MAX_REFRESHES = 500

_AT_ONCE = datetime.min.replace(tzinfo=UTC)
_BACKLOG = Reason(ReasonCode.BACKLOG)
_POOL_CODES = {ReasonCode.POOL_MISSING, ReasonCode.POOL_TOO_SMALL, ReasonCode.POOL_FULL, ReasonCode.POOL_RESERVED}


class Rank(NamedTuple):
    """The sort key of a task among the ready tasks of its DAG. The lowest goes first."""

    negated_priority: int
    in_backfill: bool
    date: datetime
    run: int
    map_index: int
    position: int
    #: Breaks ties, since a run that has ended and been read again can be in the queue twice.
    arrival: int


class PoolKey(NamedTuple):
    """What the tasks of a branch at the top of the tree have in common."""

    pool: str
    slots: int
    is_poke_sensor: bool
    in_backfill: bool
    #: They have kept slots while they were suspended, so some limits may not apply to them.
    resumes: bool


@dataclass(eq=False, slots=True)
class Branch:
    """A node of the tree: the ready tasks that share a limit."""

    key: Any
    parent: Branch | None
    children: dict[Hashable, Any] = field(default_factory=dict)
    #: The children that have a task which is not known to be blocked, by the sort key of the first such task.
    open: KeyedHeap[Any, Any] = field(default_factory=KeyedHeap)
    is_blocked: bool = False


@dataclass(eq=False, slots=True)
class DagBranch(Branch):
    """The tasks of one DAG in one pool. A pool's slots are shared fairly between these."""

    dag_id: str = ""
    pool: str = ""


@dataclass(eq=False, slots=True)
class Lane:
    """A leaf of the tree: ready tasks that are subject to the same limits, so that only the first has to be checked."""

    key: int
    parent: Branch
    heap: list[tuple[Rank, ActiveInstance]] = field(default_factory=list)
    is_blocked: bool = False
    #: Why the lane waits, and when that was last changed.
    reason: Reason | None = None
    reason_set_at: datetime | None = None

    @property
    def first_task(self) -> ActiveInstance:
        return self.heap[0][1]


class ReadyQueue:
    """The task instances that need only a slot, in the order in which they get one."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._root = Branch(None, None)
        self._lanes: dict[Lane, None] = {}
        self._lane_of: dict[ActiveInstance, Lane] = {}
        self._branches_of_dag: dict[str, dict[DagBranch, None]] = defaultdict(dict)
        self._arrivals = itertools.count()
        #: For each DAG, a serial number of the last time that one of its tasks was admitted.
        self._last_admitted: dict[str, int] = {}
        self._admissions = itertools.count(1)

        #: The tasks that have been added and have no reason yet, and those that still have their lane's former reason.
        self._without_reason: dict[Lane, list[ActiveInstance]] = defaultdict(list)
        self._with_old_reason: dict[Lane, list[ActiveInstance]] = {}
        #: With many lanes, their reasons are checked in rounds. This is the rest of the current round.
        self._to_check: list[Lane] = []
        self._round_started_at = _AT_ONCE
        self._needs_round = False
        self._delayed_until: datetime | None = None
        self._stop_reason: Reason | None = None
        #: Whether `admit` has run to its end since reasons were last updated.
        self._has_admitted_all = False

    @property
    def refresh_at(self) -> datetime | None:
        """When to call `update_reasons` again, even if nothing happens, to bring reasons up to date."""
        if self._to_check or self._with_old_reason:
            return _AT_ONCE
        if self._needs_round and len(self._lanes) > MANY_LANES:
            return self._round_started_at + REASON_REFRESH_INTERVAL
        return self._delayed_until

    def add(self, task: ActiveInstance) -> None:
        # A task that is cleared while it is in the queue keeps its place, but has lost its reason.
        lane = self._lane_of.get(task) or self._enqueue(task)
        self._without_reason[lane].append(task)

    def discard(self, tasks: Iterable[ActiveInstance]) -> None:
        """Remove any of the tasks that are in the queue, so that their pool or priority can change."""
        lanes = {self._lane_of.pop(task): None for task in tasks if task in self._lane_of}
        for lane in lanes:
            lane.heap = [entry for entry in lane.heap if entry[1] in self._lane_of]
            heapq.heapify(lane.heap)
            self._on_lane_shortened(lane)

    def on_change(self) -> None:
        """Note that something has changed, so that waiting tasks may need other reasons."""
        self._needs_round = True

    def on_dag_changed(self, dag_id: str) -> None:
        """Consider a DAG's tasks again. While it is paused or broken, they are not looked at."""
        for branch in self._branches_of_dag.get(dag_id, ()):
            self._set_blocked(branch, False)

    def admit(self) -> Generator[ActiveInstance]:
        """Yield the tasks that may start, with their slots reserved. The caller may close it early."""
        blocked: list[Branch | Lane] = []
        self._has_admitted_all = False
        try:
            yield from self._admit(blocked)
            self._has_admitted_all = True
        finally:
            for node in blocked:
                self._set_blocked(node, False)

    def update_reasons(self, effects: Effects) -> None:
        """Record why new tasks wait, and bring a limited number of other tasks' reasons up to date."""
        self._delayed_until = None
        # While admission is under way, most reasons are about to change again.
        others = self._lanes_to_check(effects.now) if self._has_admitted_all else []
        for lane in [*self._without_reason, *others]:
            self._check_reason(effects, lane)
        remaining = MAX_REFRESHES
        for lane in list(itertools.islice(self._with_old_reason, remaining)):
            tasks = self._with_old_reason[lane]
            while tasks and remaining:
                task = tasks.pop()
                remaining -= 1
                if self._lane_of.get(task) is lane and _is_waiting(task):
                    task.set_reason(effects, lane.reason)
            if not tasks:
                del self._with_old_reason[lane]
        self._has_admitted_all = False

    def validate(self) -> None:
        """Raise AssertionError if a task that may start is in the queue after `admit`. Tests call this."""
        for lane in self._lanes:
            task = lane.first_task
            if _is_waiting(task) and not lane.heap[0][0].in_backfill:
                assert self._limits.blocking_reason(task), task.record

    def _admit(self, blocked: list[Branch | Lane]) -> Iterator[ActiveInstance]:
        """Yield the tasks that may start, and add the nodes that a concurrency limit blocks to `blocked`."""
        reserved_pools: set[str] = set()
        self._reorder_changed_dags()
        while self._root.open and not self._limits.is_full and not self._limits.stop_reason:
            pool_branch = self._root.open.first
            dag_branch = pool_branch.open.first
            lane: Lane = dag_branch.open.first.open.first
            task = lane.first_task
            if not _is_waiting(task):
                self._dequeue(lane)
            elif not (reason := self._blocking_reason(task, pool_branch.key, reserved_pools)):
                self._limits.acquire(task)
                self._last_admitted[dag_branch.dag_id] = next(self._admissions)
                self._dequeue(lane)
                self._reorder_changed_dags()
                yield task
            elif self._limits.blocks_whole_dag(dag_branch.dag_id):
                self._set_blocked(dag_branch, True)
            else:
                blocked.append(self._scope_of(reason, lane, dag_branch, pool_branch))
                self._set_blocked(blocked[-1], True)

    def _enqueue(self, task: ActiveInstance) -> Lane:
        run, graph, spec = task.run.record, task.run.graph, task.spec
        rank = Rank(
            -task.priority,
            self._limits.in_backfill(task),
            run.logical_date or run.run_after,
            run.id,
            task.record.map_index,
            graph.position[spec.task_id],
            next(self._arrivals),
        )
        lane = self._lane_of[task] = self._lane_for(task, rank)
        heapq.heappush(lane.heap, (rank, task))
        if lane.first_task is task:
            self._reorder(lane)
        return lane

    def _lane_for(self, task: ActiveInstance, rank: Rank) -> Lane:
        """Return the lane that a task belongs in, adding it and its branches to the tree if necessary."""
        run, spec = task.run.record, task.spec
        pool_key = PoolKey(spec.pool, spec.pool_slots, spec.is_poke_sensor, rank.in_backfill, self._limits.holds(task))
        pool_branch = _child_of(self._root, pool_key)
        dag_key = run.dag_id, run.dialect  # The dialect decides whether `max_active_tasks` spans runs.
        dag_branch = pool_branch.children.get(dag_key)
        if not dag_branch:
            dag_branch = DagBranch(dag_key, pool_branch, dag_id=run.dag_id, pool=spec.pool)
            pool_branch.children[dag_key] = dag_branch
            self._branches_of_dag[run.dag_id][dag_branch] = None
        has_own_limit = spec.max_active_per_dag is not None or spec.max_active_per_run is not None
        task_branch = _child_of(dag_branch, (spec.task_id, spec.max_active_per_dag) if has_own_limit else None)
        lane: Lane | None = task_branch.children.get(run.id)
        if not lane:
            lane = task_branch.children[run.id] = Lane(run.id, task_branch)
            self._lanes[lane] = None
        return lane

    def _dequeue(self, lane: Lane) -> None:
        """Remove a lane's first task, and the nodes that this leaves empty."""
        _, task = heapq.heappop(lane.heap)
        del self._lane_of[task]
        self._on_lane_shortened(lane)

    def _on_lane_shortened(self, lane: Lane) -> None:
        self._reorder(lane)
        if lane.heap:
            return
        del self._lanes[lane]
        self._without_reason.pop(lane, None)
        self._with_old_reason.pop(lane, None)
        del lane.parent.children[lane.key]
        branch = lane.parent
        while branch.parent and not branch.children:
            del branch.parent.children[branch.key]
            if isinstance(branch, DagBranch):
                del self._branches_of_dag[branch.dag_id][branch]
            branch = branch.parent

    def _set_blocked(self, node: Branch | Lane, is_blocked: bool) -> None:
        if node.is_blocked != is_blocked:
            node.is_blocked = is_blocked
            self._reorder(node)

    def _reorder_changed_dags(self) -> None:
        for dag_id in self._limits.take_changed_dags():
            for branch in self._branches_of_dag.get(dag_id, ()):
                self._reorder(branch)

    def _reorder(self, node: Branch | Lane) -> None:
        """Put a node in its place among its siblings, and do the same for each branch above it."""
        while node.parent:
            if sort_key := self._sort_key(node):
                node.parent.open.set(node, sort_key)
            else:
                node.parent.open.discard(node)
            node = node.parent

    def _sort_key(self, node: Branch | Lane) -> tuple[Any, ...] | None:
        """Return the sort key of the node's next task, or None if it has no task that could start."""
        if node.is_blocked:
            return None
        if isinstance(node, Lane):
            return node.heap[0][0] if node.heap else None
        if not node.open:
            return None
        first: Rank = node.open.first_priority
        if not isinstance(node, DagBranch):
            return first
        held = self._limits.slots_held(node.dag_id, node.pool)
        return first.negated_priority, first.in_backfill, held, self._last_admitted.get(node.dag_id, 0), first

    def _blocking_reason(self, task: ActiveInstance, key: PoolKey, reserved_pools: set[str]) -> Reason | None:
        """Return why the task must wait. If backfills would keep taking the slots that it needs, reserve its pool."""
        reason = self._limits.blocking_reason(task)
        if key.in_backfill:
            if not reason and key.pool in reserved_pools and not self._limits.holds_pool_slots(task):
                return Reason(ReasonCode.POOL_RESERVED, key.pool)
        elif reason and reason.free and self._limits.fits_without_backfills(task):
            reserved_pools.add(key.pool)
        return reason

    def _scope_of(self, reason: Reason, lane: Lane, dag_branch: Branch, pool_branch: Branch) -> Branch | Lane:
        """Return the highest node whose tasks are all blocked, given that the lane's first task is."""
        key: PoolKey = pool_branch.key
        if key.resumes:
            return lane
        if reason.code in _POOL_CODES:
            return pool_branch
        if key.slots > 1 and self._limits.has_backfills:  # Each of these tasks may yet reserve its pool.
            return lane
        if reason.code is ReasonCode.MAX_SLEEPING_SENSORS:
            return pool_branch
        spans_runs = lane.first_task.run.record.dialect.rules.max_active_tasks_spans_runs
        if reason.code is ReasonCode.MAX_ACTIVE_TASKS and spans_runs:
            return dag_branch
        return lane.parent if reason.code is ReasonCode.MAX_ACTIVE_TIS_PER_DAG else lane

    def _lanes_to_check(self, now: datetime) -> list[Lane]:
        """Return all lanes if they are few, and otherwise the next part of a round."""
        if len(self._lanes) <= MANY_LANES:
            self._to_check = []
            return list(self._lanes)
        was_stopped, self._stop_reason = self._stop_reason, self._limits.stop_reason
        is_due = not self._round_started_at <= now < self._round_started_at + REASON_REFRESH_INTERVAL
        if was_stopped != self._stop_reason or (self._needs_round and is_due and not self._to_check):
            self._to_check, self._round_started_at, self._needs_round = list(self._lanes), now, False
        return [self._to_check.pop() for _ in range(min(MAX_REFRESHES, len(self._to_check)))]

    def _check_reason(self, effects: Effects, lane: Lane) -> None:
        while lane.heap and not _is_waiting(lane.first_task):
            self._dequeue(lane)
        if not lane.heap:
            return
        first = lane.first_task
        reason = self._limits.blocking_reason(first)
        if not reason:
            reason = Reason(ReasonCode.POOL_RESERVED, first.spec.pool) if self._has_admitted_all else _BACKLOG
        if reason != lane.reason:
            due = effects.now
            if lane.reason_set_at and lane.reason != _BACKLOG:
                due = lane.reason_set_at + REASON_REFRESH_INTERVAL
            if due <= effects.now or len(lane.heap) < LONG_LANE or self._limits.stopping:
                if lane.reason:
                    self._with_old_reason[lane] = [task for _, task in lane.heap]
                lane.reason, lane.reason_set_at = reason, effects.now
            else:
                self._delayed_until, self._needs_round = min(self._delayed_until or due, due), True
        for task in self._without_reason.pop(lane, ()):
            if self._lane_of.get(task) is lane and _is_waiting(task):
                task.set_reason(effects, lane.reason)


def _child_of(parent: Branch, key: Hashable) -> Branch:
    child: Branch | None = parent.children.get(key)
    if not child:
        child = parent.children[key] = Branch(key, parent)
    return child


def _is_waiting(task: ActiveInstance) -> bool:
    """Return whether a task in the queue still needs a slot. It may have been skipped or cleared meanwhile."""
    return task.state is TaskState.SCHEDULED and not task.launch and not task.awaits_mutation
