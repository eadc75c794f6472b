"""Decides which ready tasks get a slot: pools, concurrency limits, priorities and fair sharing between DAGs.

A higher priority goes first. At equal priority, tasks of a backfill go after the others, then the DAG that holds the
fewest slots of the pool goes first, then the DAG that has waited longest for one. Within a DAG, the oldest run goes
first. A long queue behind one limit costs nothing and delays no other task.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from windward.engine.run_creation import backfill_of, is_blocked_by_pause
from windward.engine.state import ActiveInstance, Effects
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag, Pool, Run, TaskInstance
from windward.model.spec import DEFAULT_POOL, TaskSpec
from windward.model.states import TaskState
from windward.settings.schema import Core

#: If the limit that blocks a long lane keeps changing, its tasks' reasons are updated at most this often.
REASON_REFRESH_INTERVAL = timedelta(seconds=1)
LONG_LANE = 16
MANY_LANES = 64

_PARALLELISM_KEY = "parallelism"
_SENSORS_KEY = "sleeping sensors"


class Activity(Enum):
    """What a task instance that counts against a limit is doing."""

    #: It has a process, or is about to get one.
    WORKING = auto()
    #: It is a sensor whose process sleeps between pokes.
    SLEEPING = auto()
    #: It waits without a process, and keeps its slots.
    SUSPENDED = auto()
    #: It is on a queue that no worker serves.
    NO_WORKER = auto()


def activity_of(task: TaskInstance, *, has_launch: bool, holds_slots: bool) -> Activity | None:
    """Return what the task instance is doing, or None if it counts against no limit."""
    if not has_launch:
        return Activity.SUSPENDED if holds_slots else None
    code = task.reason.code if task.reason else None
    if code is ReasonCode.SENSOR_SLEEPING:
        return Activity.SLEEPING
    return Activity.NO_WORKER if code is ReasonCode.NO_WORKER else Activity.WORKING


def usage_of(run: Run, spec: TaskSpec, activity: Activity, dag: Dag, pool: Pool | None) -> dict[Hashable, int]:
    """Return how many slots a task instance uses under each limit, for both scheduling and the displays of usage.

    A sleeping or suspended task is exempt from `parallelism`, the default pool (unless `include_deferred`) and a
    default `max_active_tasks`. A task on a queue with no worker is exempt from only the first two.
    """
    usage: dict[Hashable, int] = {("task", run.dag_id, spec.task_id): 1, ("task", run.id, spec.task_id): 1}
    is_working = activity is Activity.WORKING
    if is_working:
        usage[_PARALLELISM_KEY] = 1
    if is_working or spec.pool != DEFAULT_POOL or (pool and pool.include_deferred):
        usage[pool_key(spec.pool)] = spec.pool_slots
    if is_working or activity is Activity.NO_WORKER or dag.spec.max_active_tasks is not None:
        usage |= {("dag", run.dag_id): 1, ("run", run.id): 1}
    if spec.is_poke_sensor and activity is not Activity.SUSPENDED:
        usage[_SENSORS_KEY] = 1
    return usage


def pool_key(name: str) -> Hashable:
    """Return the key of a pool in the result of `usage_of`."""
    return "pool", name


def limit_key(reason: Reason, run: Run, task_id: str) -> Hashable | None:
    """Return the key, in the result of `usage_of`, of the limit that a waiting task has reached."""
    keys: dict[ReasonCode, Hashable] = {
        ReasonCode.POOL_FULL: pool_key(reason.subject),
        ReasonCode.PARALLELISM: _PARALLELISM_KEY,
        ReasonCode.MAX_ACTIVE_TASKS: _max_active_tasks_key(run),
        ReasonCode.MAX_ACTIVE_TIS_PER_DAG: ("task", run.dag_id, task_id),
        ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN: ("task", run.id, task_id),
        ReasonCode.MAX_SLEEPING_SENSORS: _SENSORS_KEY,
    }
    return keys.get(reason.code)


def _max_active_tasks_key(run: Run) -> Hashable:
    return ("dag", run.dag_id) if run.dialect.rules.max_active_tasks_spans_runs else ("run", run.id)


@dataclass(eq=False, repr=False)
class Limits:
    """Counts the slots in use under every concurrency limit, and says which limit blocks a task."""

    _core: Core
    _dags: Mapping[str, Dag]
    _pools: Mapping[str, Pool]
    _backfills: Mapping[int, Backfill]
    #: While either is set, no task starts.
    stopping: bool = False
    disk_shortage: Reason | None = None
    _used: Counter[Hashable] = field(default_factory=Counter)
    _held: dict[ActiveInstance, dict[Hashable, int]] = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        """Whether `[core] parallelism` has been reached."""
        return self._used[_PARALLELISM_KEY] >= self._core.parallelism

    def acquire(self, task: ActiveInstance, activity: Activity = Activity.WORKING) -> None:
        """Reserve the task's slots under each limit, in place of any that it held before."""
        self._release(task)
        spec, run = task.spec, task.run.record
        usage = usage_of(run, spec, activity, self._dags[run.dag_id], self._pools.get(spec.pool))
        if pool_key(spec.pool) in usage:
            usage["share", run.dag_id, spec.pool] = spec.pool_slots
            if activity is Activity.WORKING and self.in_backfill(task):
                usage["backfills", spec.pool] = spec.pool_slots
        self._held[task] = usage
        self._used.update(usage)

    def update(self, task: ActiveInstance) -> None:
        """Reserve or release the task's slots to match what it is doing now."""
        holds_slots = task.wait is not None and task.wait.holds_slots
        if activity := activity_of(task.record, has_launch=task.launch is not None, holds_slots=holds_slots):
            self.acquire(task, activity)
        else:
            self._release(task)

    def update_all(self, matches: Callable[[ActiveInstance], bool]) -> None:
        """Update the matching tasks that hold slots, after a change to their pool or their DAG."""
        for task in list(filter(matches, self._held)):
            self.update(task)

    def slots_held(self, dag_id: str, pool: str) -> int:
        return self._used.get(("share", dag_id, pool), 0)

    def holds_pool_slots(self, task: ActiveInstance) -> bool:
        return pool_key(task.spec.pool) in self._held.get(task, ())

    def in_backfill(self, task: ActiveInstance) -> bool:
        return backfill_of(task.run.record, self._backfills) is not None

    def fits_without_backfills(self, task: ActiveInstance) -> bool:
        """Return whether the task's pool will have room for it once the working tasks of backfills have ended."""
        name = task.spec.pool
        used_by_others = self._used[pool_key(name)] - self._used["backfills", name]
        return used_by_others + task.spec.pool_slots <= self._pools[name].slots

    def blocking_reason(self, task: ActiveInstance) -> Reason | None:
        """Return why the task cannot start now, or None if it can. Reasons that need a user's action come first."""
        if held := self._held.get(task):  # A resuming task needs only the slots that it released.
            return (
                self._check_dag(task)
                or (None if pool_key(task.spec.pool) in held else self._check_pool(task))
                or (None if ("run", task.run.record.id) in held else self._check_max_active_tasks(task))
                or self._check_parallelism()
            )
        return (
            self._check_dag(task)
            or self._check_pool(task)
            or self._check_task_limits(task)
            or self._check_max_active_tasks(task)
            or self._check_sleeping_sensors(task)
            or self._check_parallelism()
        )

    def lane_key(self, task: ActiveInstance) -> Hashable:
        """Return a key that is equal for tasks which are subject to the same limits."""
        spec = task.spec
        has_own_limit = spec.max_active_per_dag is not None or spec.max_active_per_run is not None
        task_id = spec.task_id if has_own_limit else None
        return task.run.record.id, spec.pool, spec.pool_slots, spec.is_poke_sensor, task_id, task in self._held

    def _release(self, task: ActiveInstance) -> None:
        for key, amount in self._held.pop(task, {}).items():
            self._used[key] -= amount
            if not self._used[key]:
                del self._used[key]

    def _check_dag(self, task: ActiveInstance) -> Reason | None:
        run = task.run.record
        dag = self._dags[run.dag_id]
        if is_blocked_by_pause(run, dag, backfill_of(run, self._backfills)):
            return Reason(ReasonCode.PAUSED)
        if dag.problem:
            return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem)
        return Reason(ReasonCode.STOPPING) if self.stopping else self.disk_shortage

    def _check_pool(self, task: ActiveInstance) -> Reason | None:
        name, needed = task.spec.pool, task.spec.pool_slots
        pool = self._pools.get(name)
        if not pool:
            return Reason(ReasonCode.POOL_MISSING, name)
        free = pool.slots - self._used[pool_key(name)]
        if pool.slots < 0 or needed <= free:
            return None
        if needed > pool.slots:
            return Reason(ReasonCode.POOL_TOO_SMALL, name, str(needed), pool.slots)
        if free > 0:
            return Reason(ReasonCode.POOL_FULL, name, str(needed), pool.slots, free=free)
        return Reason(ReasonCode.POOL_FULL, name, limit=pool.slots)

    def _check_task_limits(self, task: ActiveInstance) -> Reason | None:
        spec, run = task.spec, task.run.record
        per_dag, per_run = spec.max_active_per_dag, spec.max_active_per_run
        if per_dag is not None and self._used["task", run.dag_id, spec.task_id] >= per_dag:
            return Reason(ReasonCode.MAX_ACTIVE_TIS_PER_DAG, limit=per_dag)
        if per_run is not None and self._used["task", run.id, spec.task_id] >= per_run:
            return Reason(ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN, limit=per_run)
        return None

    def _check_max_active_tasks(self, task: ActiveInstance) -> Reason | None:
        run = task.run.record
        limit = self._dags[run.dag_id].spec.max_active_tasks
        if limit is None:
            limit = self._core.max_active_tasks_per_dag
        if self._used[_max_active_tasks_key(run)] >= limit:
            return Reason(ReasonCode.MAX_ACTIVE_TASKS, limit=limit)
        return None

    def _check_sleeping_sensors(self, task: ActiveInstance) -> Reason | None:
        limit = self._core.max_sleeping_sensors
        if task.spec.is_poke_sensor and self._used[_SENSORS_KEY] >= limit:
            return Reason(ReasonCode.MAX_SLEEPING_SENSORS, limit=limit)
        return None

    def _check_parallelism(self) -> Reason | None:
        return Reason(ReasonCode.PARALLELISM, limit=self._core.parallelism) if self.is_full else None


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


@dataclass(eq=False, slots=True)
class Lane:
    """Ready tasks that are subject to the same limits, so that only the first has to be checked."""

    key: Hashable
    heap: list[tuple[Rank, ActiveInstance]] = field(default_factory=list)
    #: Why the lane is blocked, when that was last changed, and the tasks that do not have that reason yet.
    reason: Reason | None = None
    reason_set_at: datetime | None = None
    without_reason: list[ActiveInstance] = field(default_factory=list)

    @property
    def first_rank(self) -> Rank:
        return self.heap[0][0]

    @property
    def first_task(self) -> ActiveInstance:
        return self.heap[0][1]


@dataclass(eq=False, slots=True)
class DagQueue:
    """The lanes of one DAG in one pool. A pool's slots are shared fairly between its DAG queues."""

    dag_id: str
    pool: str
    first_rank: Rank
    lanes: dict[Hashable, Lane] = field(default_factory=dict)


class ReadyQueue:
    """The task instances that need only a slot, in the order in which they get one."""

    def __init__(self, limits: Limits) -> None:
        #: When to call `admit` again, even if nothing happens, to bring reasons up to date.
        self.refresh_at: datetime | None = None
        self._limits = limits
        self._dag_queues: dict[tuple[str, str], DagQueue] = {}
        self._lane_of: dict[ActiveInstance, Lane] = {}
        self._lane_count = 0
        self._lanes_without_reason: dict[Lane, None] = {}
        self._arrivals = itertools.count()
        #: For each DAG, a serial number of the last time that one of its tasks was admitted.
        self._last_admitted: dict[str, int] = {}
        self._admissions = itertools.count(1)
        self._all_refreshed_at: datetime | None = None

    def add(self, task: ActiveInstance) -> None:
        # A task that is cleared while it is in the queue keeps its place, but has lost its reason.
        lane = self._lane_of.get(task) or self._enqueue(task)
        lane.without_reason.append(task)
        self._lanes_without_reason[lane] = None

    def admit(self, effects: Effects) -> Iterator[ActiveInstance]:
        """Yield the tasks that may start, with their slots reserved, and give each of the others its reason."""
        self.refresh_at = None
        order = [self._sort_key(queue, queue.first_rank) for queue in self._dag_queues.values()]
        heapq.heapify(order)
        # For each DAG queue that has been reached: a heap of its lanes that are not blocked.
        open_lanes: dict[DagQueue, list[tuple[Rank, Lane]]] = {}
        blocked: dict[Lane, Reason] = {}
        reserved_pools: set[str] = set()
        while order and not (self._lane_count - len(blocked) > MANY_LANES and self._limits.is_full):
            queue = heapq.heappop(order)[-1]
            if queue not in open_lanes:
                open_lanes[queue] = [(lane.first_rank, lane) for lane in queue.lanes.values()]
                heapq.heapify(open_lanes[queue])
            lanes = open_lanes[queue]
            rank, lane = heapq.heappop(lanes)
            task = lane.first_task
            # The task may have been skipped while it was in the queue.
            if task.state is TaskState.SCHEDULED and not task.launch:
                if reason := self._blocking_reason(task, rank, reserved_pools):
                    blocked[lane] = reason
                else:
                    self._limits.acquire(task)
                    self._last_admitted[queue.dag_id] = next(self._admissions)
                    yield task
            if lane not in blocked:
                self._dequeue(queue, lane)
                if lane.heap:
                    heapq.heappush(lanes, (lane.first_rank, lane))
            if lanes:
                heapq.heappush(order, self._sort_key(queue, lanes[0][0]))
        for queue in open_lanes:
            if queue.lanes:
                queue.first_rank = min(lane.first_rank for lane in queue.lanes.values())
            else:
                del self._dag_queues[queue.dag_id, queue.pool]
        for lane, reason in blocked.items():
            # Smaller tasks behind this lane may have taken some of the slots that were free.
            latest = self._limits.blocking_reason(lane.first_task) if reason.free else None
            self._set_lane_reason(effects, lane, latest or reason)
        if order:
            self._refresh_unchecked_lanes(effects)

    def _enqueue(self, task: ActiveInstance) -> Lane:
        run, graph, spec = task.run.record, task.run.graph, task.spec
        rank = Rank(
            -graph.priority(spec.task_id, task.record.try_number),
            self._limits.in_backfill(task),
            run.logical_date or run.run_after,
            run.id,
            task.record.map_index,
            graph.position[spec.task_id],
            next(self._arrivals),
        )
        if (run.dag_id, spec.pool) not in self._dag_queues:
            self._dag_queues[run.dag_id, spec.pool] = DagQueue(run.dag_id, spec.pool, rank)
        queue = self._dag_queues[run.dag_id, spec.pool]
        queue.first_rank = min(queue.first_rank, rank)
        key = self._limits.lane_key(task)
        if key not in queue.lanes:
            queue.lanes[key] = Lane(key)
            self._lane_count += 1
        lane = self._lane_of[task] = queue.lanes[key]
        heapq.heappush(lane.heap, (rank, task))
        return lane

    def _dequeue(self, queue: DagQueue, lane: Lane) -> None:
        _, task = heapq.heappop(lane.heap)
        del self._lane_of[task]
        if not lane.heap:
            del queue.lanes[lane.key]
            self._lanes_without_reason.pop(lane, None)
            self._lane_count -= 1

    def _sort_key(self, queue: DagQueue, rank: Rank) -> tuple[int, bool, int, int, Rank, DagQueue]:
        """Return the key that orders a DAG queue among the others, given the rank of its next task."""
        held = self._limits.slots_held(queue.dag_id, queue.pool)
        return rank.negated_priority, rank.in_backfill, held, self._last_admitted.get(queue.dag_id, 0), rank, queue

    def _blocking_reason(self, task: ActiveInstance, rank: Rank, reserved_pools: set[str]) -> Reason | None:
        """Return why the task must wait. If backfills would keep taking the slots that it needs, reserve its pool."""
        reason, pool = self._limits.blocking_reason(task), task.spec.pool
        if rank.in_backfill:
            if not reason and pool in reserved_pools and not self._limits.holds_pool_slots(task):
                return Reason(ReasonCode.POOL_RESERVED, pool)
        elif reason and reason.free and self._limits.fits_without_backfills(task):
            reserved_pools.add(pool)
        return reason

    def _refresh_unchecked_lanes(self, effects: Effects) -> None:
        """Record why the lanes that `admit` did not check are waiting. Existing reasons are updated once a second."""
        last = self._all_refreshed_at
        if last and last <= effects.now < last + REASON_REFRESH_INTERVAL:
            self.refresh_at = last + REASON_REFRESH_INTERVAL
            lanes = list(self._lanes_without_reason)
        else:
            self._all_refreshed_at = effects.now
            lanes = [lane for queue in self._dag_queues.values() for lane in queue.lanes.values()]
        for lane in lanes:
            if reason := self._limits.blocking_reason(lane.first_task):
                self._set_lane_reason(effects, lane, reason)

    def _set_lane_reason(self, effects: Effects, lane: Lane, reason: Reason) -> None:
        if reason != lane.reason:
            due = lane.reason_set_at + REASON_REFRESH_INTERVAL if lane.reason_set_at else effects.now
            if due <= effects.now or len(lane.heap) < LONG_LANE or self._limits.stopping:
                lane.reason, lane.reason_set_at = reason, effects.now
                lane.without_reason = [task for _, task in lane.heap]
            else:
                self.refresh_at = min(self.refresh_at or due, due)
        for task in lane.without_reason:
            if task.state is TaskState.SCHEDULED:
                task.set_reason(effects, lane.reason or reason)
        lane.without_reason.clear()
        self._lanes_without_reason.pop(lane, None)
