"""The ready queue, which decides the order in which tasks get slots.

A higher priority goes first. At equal priority, tasks of a backfill go after the others, then the DAG that holds the
fewest slots of the pool goes first, then the DAG that has waited longest for one. Within a DAG, the oldest run goes
first. A long line behind one limit costs nothing and holds up no other task.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from windward.engine.limits import Limits
from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.model.reasons import Reason, Why
from windward.model.states import TaskState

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
    heap: list[tuple[Rank, Task]] = field(default_factory=list)
    unexplained: list[Task] = field(default_factory=list)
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
        self._members: dict[Task, Lane] = {}
        self._lane_count = 0
        self._unexplained: dict[Lane, None] = {}
        self._arrivals = itertools.count()
        #: For each DAG, a serial number of the last time that one of its tasks was admitted.
        self._last_admitted: dict[str, int] = {}
        self._admissions = itertools.count(1)
        #: When `admit` should be called again, even if nothing happens, to correct reasons.
        self.relabel_at: datetime | None = None
        self._swept_at: datetime | None = None

    def add(self, task: Task) -> None:
        # One that is cleared while it stands in line keeps its place, but has lost its reason.
        lane = self._members.get(task) or self._enqueue(task)
        lane.unexplained.append(task)
        self._unexplained[lane] = None

    def admit(self, turn: Turn) -> Iterator[Task]:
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

    def _enqueue(self, task: Task) -> Lane:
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

    def _obstacle(self, task: Task, rank: Rank, reserved_pools: set[str]) -> Reason | None:
        """Return why the task must wait, and reserve its pool if a backfill would take each slot that comes free."""
        reason, pool = self._limits.obstacle(task), task.spec.pool
        if rank.in_backfill:
            if not reason and pool in reserved_pools and not self._limits.holds_pool_slots(task):
                return Reason(Why.POOL_RESERVED, pool)
        elif reason and reason.free and self._limits.fits_without_backfills(task):
            reserved_pools.add(pool)
        return reason

    def _explain_the_rest(self, turn: Turn) -> None:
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

    def _explain(self, turn: Turn, lane: Lane, reason: Reason) -> None:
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
