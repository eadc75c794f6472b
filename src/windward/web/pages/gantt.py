"""One run along a line of time: what each try waited for, and what made the run as long as it was."""

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import itemgetter
from typing import NamedTuple

from fastapi import Response

from windward.engine.graph import Graph
from windward.model.access import Right
from windward.model.records import Attempt, Run, TaskInstance, TaskKey
from windward.model.states import FINAL, TaskState
from windward.store import runs, summaries
from windward.web.guard import needs
from windward.web.pages import dag_page
from windward.web.pages.focus import Focus
from windward.web.pages.paging import window
from windward.web.pages.timescale import Timescale
from windward.web.pages.view import Viewing, routes

router = routes()

ROWS = 200
RUNS_FOR_MEDIAN = 20


class Bar(NamedTuple):
    """One try. It could start from `free`, but for its dependencies; from `ready`, but for a slot."""

    free: datetime
    ready: datetime
    start: datetime
    end: datetime
    state: TaskState
    #: None until it has started.
    try_number: int | None


@dataclass(frozen=True)
class Row:
    task: TaskInstance
    bars: list[Bar]
    is_critical: bool


@router.get("/dags/{dag_id}/gantt")
@needs(Right.READ)
def gantt(view: Viewing, dag_id: str) -> Response:
    focus, tx, now = Focus.of(view, dag_id, with_panel=True), view.visit.tx, view.visit.now
    choices = dag_page.runs_near(view, focus)
    if not (run := focus.run):
        return dag_page.render(view, focus, "gantt", page=None, choices=choices)
    rows = _Chart(run, view.visit.graph(run), runs.tasks(tx, run.id), runs.attempts(tx, run.id), now).rows()
    bars = [bar for row in rows for bar in row.bars]
    start = min((bar.free for bar in bars), default=run.queued_at)
    end = max((bar.end for bar in bars), default=start) if run.ended_at else now
    scale = Timescale(start, end, [(bar.start, bar.end) for bar in bars if bar.try_number])
    page = window(
        view.form, rows, ROWS, next((at for at, row in enumerate(rows) if row.task.task_id == focus.task_id), 0)
    )
    earlier = [each.id for each in summaries.before(tx, dag_id, run, RUNS_FOR_MEDIAN + 1)[:-1]]
    lengths = summaries.durations(tx, earlier, {row.task.task_id for row in page.rows})
    medians = {
        name: timedelta(seconds=statistics.median(each.total_seconds() for each in some))
        for name, some in lengths.items()
    }
    return dag_page.render(view, focus, "gantt", page=page, scale=scale, medians=medians, choices=choices)


class _Chart:
    def __init__(
        self, run: Run, graph: Graph, tasks: list[TaskInstance], attempts: dict[TaskKey, list[Attempt]], now: datetime
    ) -> None:
        self._run, self._graph, self._attempts, self._now = run, graph, attempts, now
        self._tasks = sorted(
            (each for each in tasks if each.task_id in graph.tasks),
            key=lambda each: (graph.position[each.task_id], each.map_index),
        )
        self._start = min(
            filter(None, (run.started_at or run.queued_at, *(each[0].queued_at for each in attempts.values())))
        )
        #: For each task: when any try of it ended, and of which instance.
        self._ends: dict[str, list[tuple[datetime, TaskKey]]] = defaultdict(list)
        for task in self._tasks:
            ends = {task.ended_at, *(each.ended_at for each in attempts.get(task.key, ()))}
            self._ends[task.task_id] += [(end, task.key) for end in ends if end]
        for each in self._ends.values():
            each.sort()

    def rows(self) -> list[Row]:
        critical = set(self._critical_path())
        return [Row(task, list(self._bars(task)), task.key in critical) for task in self._tasks]

    def _last_parent(self, task_id: str, by: datetime) -> tuple[datetime, TaskKey] | None:
        """The upstream instance that ended last before then."""
        ends = (self._ends[parent] for parent in self._graph.parents[task_id])
        return max((each[at - 1] for each in ends if (at := bisect_right(each, by, key=itemgetter(0)))), default=None)

    def _bars(self, task: TaskInstance) -> Iterator[Bar]:
        free = self._start
        for attempt in self._attempts.get(task.key, ()):
            parent = self._last_parent(task.task_id, attempt.queued_at)
            # What a later try waits for is its delay, or a person.
            ready = attempt.queued_at if attempt.try_number > 1 else max(parent[0] if parent else free, free)
            end = attempt.ended_at or self._now
            state = attempt.state if attempt.ended_at else task.state
            if attempt.state is TaskState.UP_FOR_RETRY:
                state = TaskState.FAILED
            yield Bar(free, ready, attempt.started_at or end, end, state, attempt.try_number)
            if not attempt.ended_at:
                return
            free = end
        if task.state not in FINAL and not self._run.ended_at:
            parent = self._last_parent(task.task_id, self._now)
            ready = max(parent[0] if parent else free, free) if task.state is TaskState.SCHEDULED else self._now
            yield Bar(free, ready, self._now, self._now, task.state, None)

    def _critical_path(self) -> Iterator[TaskKey]:
        """From the task that ran last, back through whichever upstream task held up each."""
        ran = [
            (each[-1].ended_at or self._now, key)
            for key, each in self._attempts.items()
            if key.task_id in self._graph.tasks
        ]
        step = max(ran, default=None)
        while step:
            end, key = step
            yield key
            step = self._last_parent(key.task_id, self._attempts[key][-1].queued_at if key in self._attempts else end)
