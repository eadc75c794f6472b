"""The graph that each attempt of a run ran on. A re-run can give the run a newer one."""

from datetime import datetime
from itertools import takewhile

from windward.engine.graph import Graph
from windward.model.records import Attempt, Run
from windward.scheduler.reading import graphs
from windward.store import code
from windward.web.visit import Visit


class RunGraphs:
    def __init__(self, visit: Visit, run: Run) -> None:
        self.present = visit.graph(run)
        #: Each with the time at which it was replaced, oldest first.
        self._former = [
            (former.replaced_at, graphs.named(visit.tx, former.graph))
            for former in code.former_graphs(visit.tx, run.id)
        ]

    def of_attempt(self, attempt: Attempt) -> Graph:
        return next((graph for until, graph in self._former if attempt.queued_at < until), self.present)

    def of_task(self, task_id: str, attempt: Attempt | None = None) -> Graph:
        """Return the graph that an attempt ran on, or else the last one that had the task, or else the present one."""
        candidates = [self.present, *(graph for _, graph in reversed(self._former))]
        if attempt:
            candidates.insert(0, self.of_attempt(attempt))
        return next((graph for graph in candidates if task_id in graph.tasks), self.present)

    def added_at(self, task_id: str) -> datetime | None:
        """Return when the run gained a task, or None if it has had it from the start."""
        without_it = takewhile(lambda former: task_id not in former[1].tasks, self._former)
        return max((until for until, _ in without_it), default=None)
