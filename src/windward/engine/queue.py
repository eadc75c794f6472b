"""Ready tasks, in order of priority. A long line behind one limit costs nothing and holds up nobody else."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from windward.engine.limits import Limits
from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.model.reasons import Reason
from windward.model.states import TaskState

#: Where two limits take turns to be the tighter one, a long lane's rows are rewritten at most this often.
RELABEL_EVERY = timedelta(seconds=1)
LONG_LANE, MANY_LANES = 16, 64

Rank = tuple[int, datetime, int, int, int, int]


@dataclass(eq=False)
class Lane:
    heap: list[tuple[Rank, Task]] = field(default_factory=list)
    unexplained: list[Task] = field(default_factory=list)
    reason: Reason | None = None
    explained_at: datetime | None = None


class ReadyQueue:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lanes: dict[Hashable, Lane] = {}
        self._members: dict[Task, Lane] = {}
        self._arrivals = itertools.count()
        #: When `admit` should be called again, even if nothing happens, to correct reasons.
        self.relabel_at: datetime | None = None
        self._swept_at: datetime | None = None

    def add(self, task: Task) -> None:
        # One that is cleared while it stands in line keeps its place, but has lost its reason.
        if not (lane := self._members.get(task)):
            lane = self._members[task] = self._lanes.setdefault(self._limits.lane_of(task), Lane())
            heapq.heappush(lane.heap, (_rank(task, next(self._arrivals)), task))
        lane.unexplained.append(task)

    def admit(self, turn: Turn) -> Iterator[Task]:
        """Yield the tasks that may start, with their slots taken, and give each of the rest its reason."""
        self.relabel_at = None
        heads = [(lane.heap[0][0], key) for key, lane in self._lanes.items()]
        heapq.heapify(heads)
        while heads and not (len(heads) > MANY_LANES and self._limits.is_full):
            key = heapq.heappop(heads)[1]
            lane = self._lanes[key]
            task = lane.heap[0][1]
            # It may have been skipped while it stood in line.
            if task.state is TaskState.SCHEDULED and not task.launch:
                if reason := self._limits.obstacle(task):
                    self._explain(turn, lane, reason)
                    continue
                self._limits.take(task)
                yield task
            del self._members[heapq.heappop(lane.heap)[1]]
            if lane.heap:
                heapq.heappush(heads, (lane.heap[0][0], key))
            else:
                del self._lanes[key]
        if heads:
            self._explain_the_rest(turn, [self._lanes[key] for _, key in heads])

    def _explain_the_rest(self, turn: Turn, lanes: list[Lane]) -> None:
        """None of them can start, so those that have a reason are looked at only now and then."""
        if is_due := self._swept_at is None or not self._swept_at <= turn.now < self._swept_at + RELABEL_EVERY:
            self._swept_at = turn.now
        elif self._swept_at:
            self.relabel_at = self._swept_at + RELABEL_EVERY
        for lane in lanes:
            if (is_due or lane.unexplained) and (reason := self._limits.obstacle(lane.heap[0][1])):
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


def _rank(task: Task, arrival: int) -> Rank:
    """A run that has ended and been read again can stand in line twice, so `arrival` breaks ties."""
    run, graph, task_id = task.run.record, task.run.graph, task.spec.task_id
    return (
        -graph.priority(task_id, task.record.try_number),
        run.logical_date or run.run_after,
        run.id,
        task.record.map_index,
        graph.position[task_id],
        arrival,
    )
