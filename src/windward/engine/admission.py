"""The limits on how much runs at once. Each gives its own reason for holding a task back."""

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


class Activity(Enum):
    """What a task that takes up room is doing."""

    #: It has a process, or is about to get one.
    WORKING = auto()
    #: It is a sensor whose process sleeps between pokes.
    SLEEPING = auto()
    #: It waits without a process, and keeps its place.
    SUSPENDED = auto()
    #: It is on a queue that no worker serves.
    NO_WORKER = auto()


def activity_of(task: TaskInstance, *, has_launch: bool, keeps_place: bool) -> Activity | None:
    """Return what the task is doing, or None if it takes up no room."""
    if not has_launch:
        return Activity.SUSPENDED if keeps_place else None
    why = task.reason.code if task.reason else None
    if why is ReasonCode.SENSOR_SLEEPING:
        return Activity.SLEEPING
    return Activity.NO_WORKER if why is ReasonCode.NO_WORKER else Activity.WORKING


def usage_of(run: Run, spec: TaskSpec, activity: Activity, dag: Dag, pool: Pool | None) -> dict[Hashable, int]:
    """Return how much of each limit a task uses. The scheduler and everything that shows usage count with this.

    A task that is not working keeps only what a DAG's author has limited on purpose: a named pool, or a limit that
    was given. One with no worker also keeps its place in its own DAG.
    """
    claims: dict[Hashable, int] = {("task", run.dag_id, spec.task_id): 1, ("task", run.id, spec.task_id): 1}
    is_working = activity is Activity.WORKING
    if is_working:
        claims["all"] = 1
    if is_working or spec.pool != DEFAULT_POOL or (pool and pool.include_deferred):
        claims[pool_key(spec.pool)] = spec.pool_slots
    if is_working or activity is Activity.NO_WORKER or dag.spec.max_active_tasks is not None:
        claims |= {("dag", run.dag_id): 1, ("run", run.id): 1}
    if spec.is_poke_sensor and activity is not Activity.SUSPENDED:
        claims["sleepers"] = 1
    return claims


def pool_key(name: str) -> Hashable:
    return "pool", name


def limit_key(reason: Reason, run: Run, task_id: str) -> Hashable | None:
    """Return the key, in the result of `claims_of`, of the limit that a waiting task has reached."""
    keys: dict[ReasonCode, Hashable] = {
        ReasonCode.POOL_FULL: pool_key(reason.subject),
        ReasonCode.PARALLELISM: "all",
        ReasonCode.MAX_ACTIVE_TASKS: _max_active_tasks_key(run),
        ReasonCode.MAX_ACTIVE_TIS_PER_DAG: ("task", run.dag_id, task_id),
        ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN: ("task", run.id, task_id),
        ReasonCode.MAX_SLEEPING_SENSORS: "sleepers",
    }
    return keys.get(reason.code)


def _max_active_tasks_key(run: Run) -> Hashable:
    return ("dag", run.dag_id) if run.dialect.rules.max_active_tasks_spans_runs else ("run", run.id)


class Limits:
    def __init__(
        self, core: Core, dags: Mapping[str, Dag], pools: Mapping[str, Pool], backfills: Mapping[int, Backfill]
    ) -> None:
        self.stopping = False
        self.disk_shortage: Reason | None = None
        self._core = core
        self._dags = dags
        self._pools = pools
        self._backfills = backfills
        self._used: Counter[Hashable] = Counter()
        self._claims: dict[ActiveInstance, dict[Hashable, int]] = {}

    @property
    def is_full(self) -> bool:
        return self._used["all"] >= self._core.parallelism

    def take(self, task: ActiveInstance, activity: Activity = Activity.WORKING) -> None:
        """Count the task under each limit that it uses, in place of what it held before."""
        self.release(task)
        spec, run = task.spec, task.run.record
        claims = usage_of(run, spec, activity, self._dags[run.dag_id], self._pools.get(spec.pool))
        if pool_key(spec.pool) in claims:
            claims["share", run.dag_id, spec.pool] = spec.pool_slots
            if activity is Activity.WORKING and self.in_backfill(task):
                claims["backfills", spec.pool] = spec.pool_slots
        self._claims[task] = claims
        self._used.update(claims)

    def update(self, task: ActiveInstance) -> None:
        """Have the task hold what its state calls for."""
        keeps_place = task.wait is not None and task.wait.keeps_place
        if activity := activity_of(task.record, has_launch=task.launch is not None, keeps_place=keeps_place):
            self.take(task, activity)
        else:
            self.release(task)

    def update_all(self, matches: Callable[[ActiveInstance], bool]) -> None:
        """Count some tasks again, after a change to their pool or their DAG."""
        for task in list(filter(matches, self._claims)):
            self.update(task)

    def slots_held(self, dag_id: str, pool: str) -> int:
        return self._used.get(("share", dag_id, pool), 0)

    def holds_pool_slots(self, task: ActiveInstance) -> bool:
        return pool_key(task.spec.pool) in self._claims.get(task, ())

    def in_backfill(self, task: ActiveInstance) -> bool:
        run = task.run.record
        return backfill_of(run, self._backfills) is not None

    def fits_without_backfills(self, task: ActiveInstance) -> bool:
        """Return whether its pool will have room for it once the working tasks of backfills have ended."""
        name = task.spec.pool
        others = self._used[pool_key(name)] - self._used["backfills", name]
        return others + task.spec.pool_slots <= self._pools[name].slots

    def release(self, task: ActiveInstance) -> None:
        for key, amount in self._claims.pop(task, {}).items():
            self._used[key] -= amount
            if not self._used[key]:
                del self._used[key]

    def obstacle(self, task: ActiveInstance) -> Reason | None:
        """What keeps the task from starting now. Those that need a person come first."""
        if kept := self._claims.get(task):  # While it waited. It needs only what it gave up.
            return (
                self._dag_state(task)
                or (None if pool_key(task.spec.pool) in kept else self._pool(task))
                or (None if ("run", task.run.record.id) in kept else self._max_active_tasks(task))
                or self._parallelism_left()
            )
        return (
            self._dag_state(task)
            or self._pool(task)
            or self._task_limits(task)
            or self._max_active_tasks(task)
            or self._sleepers(task)
            or self._parallelism_left()
        )

    def lane_of(self, task: ActiveInstance) -> Hashable:
        """Tasks in one lane meet the same limits, so where one must wait all must."""
        spec = task.spec
        has_own_limit = spec.max_active_per_dag is not None or spec.max_active_per_run is not None
        own = spec.task_id if has_own_limit else None
        return task.run.record.id, spec.pool, spec.pool_slots, spec.is_poke_sensor, own, task in self._claims

    def _dag_state(self, task: ActiveInstance) -> Reason | None:
        dag = self._dags[task.run.record.dag_id]
        if is_blocked_by_pause(task.run.record, dag, backfill_of(task.run.record, self._backfills)):
            return Reason(ReasonCode.PAUSED)
        if dag.problem:
            return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem)
        return Reason(ReasonCode.STOPPING) if self.stopping else self.disk_shortage

    def _pool(self, task: ActiveInstance) -> Reason | None:
        name, wanted = task.spec.pool, task.spec.pool_slots
        if not (pool := self._pools.get(name)):
            return Reason(ReasonCode.POOL_MISSING, name)
        free = pool.slots - self._used[pool_key(name)]
        if pool.slots < 0 or wanted <= free:
            return None
        if wanted > pool.slots:
            return Reason(ReasonCode.POOL_TOO_SMALL, name, str(wanted), pool.slots)
        if free > 0:
            return Reason(ReasonCode.POOL_FULL, name, str(wanted), pool.slots, free=free)
        return Reason(ReasonCode.POOL_FULL, name, limit=pool.slots)

    def _task_limits(self, task: ActiveInstance) -> Reason | None:
        spec, run = task.spec, task.run.record
        per_dag, per_run = spec.max_active_per_dag, spec.max_active_per_run
        if per_dag is not None and self._used["task", run.dag_id, spec.task_id] >= per_dag:
            return Reason(ReasonCode.MAX_ACTIVE_TIS_PER_DAG, limit=per_dag)
        if per_run is not None and self._used["task", run.id, spec.task_id] >= per_run:
            return Reason(ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN, limit=per_run)
        return None

    def _max_active_tasks(self, task: ActiveInstance) -> Reason | None:
        run = task.run.record
        given = self._dags[run.dag_id].spec.max_active_tasks
        limit = self._core.max_active_tasks_per_dag if given is None else given
        used = self._used[_max_active_tasks_key(run)]
        return Reason(ReasonCode.MAX_ACTIVE_TASKS, limit=limit) if used >= limit else None

    def _sleepers(self, task: ActiveInstance) -> Reason | None:
        limit = self._core.max_sleeping_sensors
        return (
            Reason(ReasonCode.MAX_SLEEPING_SENSORS, limit=limit)
            if task.spec.is_poke_sensor and self._used["sleepers"] >= limit
            else None
        )

    def _parallelism_left(self) -> Reason | None:
        return Reason(ReasonCode.PARALLELISM, limit=self._core.parallelism) if self.is_full else None


# The ready queue, which decides the order in which tasks get slots.
#
# A higher priority goes first. At equal priority, tasks of a backfill go after the others, then the DAG that holds the
# fewest slots of the pool goes first, then the DAG that has waited longest for one. Within a DAG, the oldest run goes
# first. A long line behind one limit costs nothing and holds up no other task.


#: Where two limits take turns to be the tighter one, a long lane's rows are rewritten at most this often.
RELABEL_EVERY = timedelta(seconds=1)
LONG_LANE, MANY_LANES = 16, 64


class Rank(NamedTuple):
    """A task's place among the tasks of its DAG. The lowest goes first."""

    negated_priority: int
    in_backfill: bool
    date: datetime
    run: int
    map_index: int
    position: int
    #: A run that has ended and been read again can stand in line twice, so this breaks ties.
    arrival: int


@dataclass(eq=False, slots=True)
class Lane:
    """Ready tasks that meet the same limits, so that only the first has to be checked."""

    key: Hashable
    heap: list[tuple[Rank, ActiveInstance]] = field(default_factory=list)
    unexplained: list[ActiveInstance] = field(default_factory=list)
    reason: Reason | None = None
    explained_at: datetime | None = None


@dataclass(eq=False, slots=True)
class DagQueue:
    """The lanes of one DAG in one pool. Slots are shared fairly between these."""

    dag_id: str
    pool: str
    #: The lowest rank in its lanes.
    first: Rank
    lanes: dict[Hashable, Lane] = field(default_factory=dict)


class ReadyQueue:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._dag_queues: dict[tuple[str, str], DagQueue] = {}
        self._members: dict[ActiveInstance, Lane] = {}
        self._lane_count = 0
        self._unexplained: dict[Lane, None] = {}
        self._arrivals = itertools.count()
        #: For each DAG, a serial number of the last time that one of its tasks was admitted.
        self._last_admitted: dict[str, int] = {}
        self._admissions = itertools.count(1)
        #: When `admit` should be called again, even if nothing happens, to correct reasons.
        self.relabel_at: datetime | None = None
        self._swept_at: datetime | None = None

    def add(self, task: ActiveInstance) -> None:
        # One that is cleared while it stands in line keeps its place, but has lost its reason.
        lane = self._members.get(task) or self._enqueue(task)
        lane.unexplained.append(task)
        self._unexplained[lane] = None

    def admit(self, turn: Effects) -> Iterator[ActiveInstance]:
        """Yield the tasks that may start, with their slots taken, and give each of the rest its reason."""
        self.relabel_at = None
        order = [self._place(queue, queue.first) for queue in self._dag_queues.values()]
        heapq.heapify(order)
        # For each DAG queue that has been reached: the first task of each lane that is not blocked.
        heads: dict[DagQueue, list[tuple[Rank, Lane]]] = {}
        blocked: dict[Lane, Reason] = {}
        reserved_pools: set[str] = set()
        while order and not (self._lane_count - len(blocked) > MANY_LANES and self._limits.is_full):
            queue = heapq.heappop(order)[-1]
            if queue not in heads:
                heads[queue] = [(lane.heap[0][0], lane) for lane in queue.lanes.values()]
                heapq.heapify(heads[queue])
            rank, lane = heapq.heappop(heads[queue])
            task = lane.heap[0][1]
            # It may have been skipped while it stood in line.
            if task.state is TaskState.SCHEDULED and not task.launch:
                if reason := self._obstacle(task, rank, reserved_pools):
                    blocked[lane] = reason
                else:
                    self._limits.take(task)
                    self._last_admitted[queue.dag_id] = next(self._admissions)
                    yield task
            if lane not in blocked:
                self._dequeue(queue, lane)
                if lane.heap:
                    heapq.heappush(heads[queue], (lane.heap[0][0], lane))
            if heads[queue]:
                heapq.heappush(order, self._place(queue, heads[queue][0][0]))
        for queue in heads:
            if queue.lanes:
                queue.first = min(lane.heap[0][0] for lane in queue.lanes.values())
            else:
                del self._dag_queues[queue.dag_id, queue.pool]
        for lane, reason in blocked.items():
            # Smaller tasks behind it may have taken some of the slots that were free.
            latest = self._limits.obstacle(lane.heap[0][1]) if reason.free else None
            self._explain(turn, lane, latest or reason)
        if order:
            self._explain_the_rest(turn)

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
        queue.first = min(queue.first, rank)
        key = self._limits.lane_of(task)
        if key not in queue.lanes:
            queue.lanes[key] = Lane(key)
            self._lane_count += 1
        lane = self._members[task] = queue.lanes[key]
        heapq.heappush(lane.heap, (rank, task))
        return lane

    def _dequeue(self, queue: DagQueue, lane: Lane) -> None:
        del self._members[heapq.heappop(lane.heap)[1]]
        if not lane.heap:
            del queue.lanes[lane.key]
            self._unexplained.pop(lane, None)
            self._lane_count -= 1

    def _place(self, queue: DagQueue, rank: Rank) -> tuple[int, bool, int, int, Rank, DagQueue]:
        """Return the place of a DAG queue among the others, given the rank of its next task."""
        held = self._limits.slots_held(queue.dag_id, queue.pool)
        return rank.negated_priority, rank.in_backfill, held, self._last_admitted.get(queue.dag_id, 0), rank, queue

    def _obstacle(self, task: ActiveInstance, rank: Rank, reserved_pools: set[str]) -> Reason | None:
        """Return why the task must wait, and reserve its pool if a backfill would take each slot that comes free."""
        reason, pool = self._limits.obstacle(task), task.spec.pool
        if rank.in_backfill:
            if not reason and pool in reserved_pools and not self._limits.holds_pool_slots(task):
                return Reason(ReasonCode.POOL_RESERVED, pool)
        elif reason and reason.free and self._limits.fits_without_backfills(task):
            reserved_pools.add(pool)
        return reason

    def _explain_the_rest(self, turn: Effects) -> None:
        """None of them can start, so those that have a reason are looked at only now and then."""
        if self._swept_at and self._swept_at <= turn.now < self._swept_at + RELABEL_EVERY:
            self.relabel_at = self._swept_at + RELABEL_EVERY
            lanes = list(self._unexplained)
        else:
            self._swept_at = turn.now
            lanes = [lane for queue in self._dag_queues.values() for lane in queue.lanes.values()]
        for lane in lanes:
            if reason := self._limits.obstacle(lane.heap[0][1]):
                self._explain(turn, lane, reason)

    def _explain(self, turn: Effects, lane: Lane, reason: Reason) -> None:
        if reason != lane.reason:
            due = lane.explained_at + RELABEL_EVERY if lane.explained_at else turn.now
            if due <= turn.now or len(lane.heap) < LONG_LANE or self._limits.stopping:
                lane.reason, lane.explained_at = reason, turn.now
                lane.unexplained = [task for _, task in lane.heap]
            else:
                self.relabel_at = min(self.relabel_at or due, due)
        for task in lane.unexplained:
            if task.state is TaskState.SCHEDULED:
                task.explain(turn, lane.reason or reason)
        lane.unexplained.clear()
        self._unexplained.pop(lane, None)
