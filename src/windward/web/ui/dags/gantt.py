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

from windward.engine.attempts import retry_delay
from windward.model.access import Right
from windward.model.failures import STOPPED
from windward.model.reasons import Why
from windward.model.records import Attempt, Run, TaskInstance, TaskKey
from windward.model.states import FINAL, TaskState
from windward.scheduler.reading import queries
from windward.store import runs, summaries
from windward.web.guard import needs
from windward.web.pages import dag_page
from windward.web.pages.counts import WORST_FIRST
from windward.web.pages.focus import Focus
from windward.web.pages.paging import window
from windward.web.pages.timescale import Timescale
from windward.web.pages.view import Viewing, routes
from windward.web.run_graphs import RunGraphs

router = routes()

ROWS = 200
RUNS_FOR_MEDIAN = 20
_NEVER_RETRIED = ("AirflowFailException", "AirflowSensorTimeout", STOPPED)


class Bar(NamedTuple):
    """One try: its waits, one after the other, and then its work."""

    #: When its retry delay began. Without one, this is `free`.
    since: datetime
    #: When its wait for its dependencies began.
    free: datetime
    #: When its wait for a slot began.
    ready: datetime
    #: When it had a slot, and began to wait for a worker and for its file to load.
    queued: datetime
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
    rows = _Chart(run, RunGraphs(view.visit, run), runs.tasks(tx, run.id), runs.attempts(tx, run.id), now).rows()
    bars = [bar for row in rows for bar in row.bars]
    start = min((bar.since for bar in bars), default=run.queued_at)
    end = max((bar.end for bar in bars), default=start) if run.ended_at else now
    scale = Timescale(start, end, [(bar.start, bar.end) for bar in bars if bar.try_number])
    page = window(view.form, rows, ROWS, next((at for at, row in enumerate(rows) if focus.shows(row.task)), 0))
    earlier = [each.id for each in summaries.before(tx, dag_id, run, RUNS_FOR_MEDIAN + 1)[:-1]]
    lengths = summaries.durations(tx, earlier, {row.task.task_id for row in page.rows})
    medians = {
        name: timedelta(seconds=statistics.median(each.total_seconds() for each in some))
        for name, some in lengths.items()
    }
    drawn = {bar.state for row in page.rows for bar in row.bars if bar.try_number}
    states = [state for state in reversed(WORST_FIRST) if state in drawn]
    return dag_page.render(
        view, focus, "gantt", page=page, scale=scale, medians=medians, states=states, choices=choices
    )


class _Chart:
    """Works out the bars of a run. Each try is measured against the graph that the run had at the time."""

    def __init__(
        self,
        run: Run,
        graphs: RunGraphs,
        tasks: list[TaskInstance],
        attempts: dict[TaskKey, list[Attempt]],
        now: datetime,
    ) -> None:
        self._run, self._graphs, self._attempts, self._now = run, graphs, attempts, now
        shown = [task for task in tasks if task.task_id in graphs.present.tasks or task.key in attempts]
        shown += queries.replaced_instances(tasks, attempts)
        self._tasks = sorted(shown, key=self._position)
        self._start = min([run.started_at or run.queued_at, *(tries[0].queued_at for tries in attempts.values())])
        #: For each task: when any try of it ended or it was marked, and of which instance.
        self._ends: dict[str, list[tuple[datetime, TaskKey]]] = defaultdict(list)
        for task in self._tasks:
            ends = {task.ended_at, *(attempt.ended_at for attempt in attempts.get(task.key, ()))}
            if task.reason and task.reason.code is Why.MARKED:
                ends.add(task.reason.since)  # Its downstream tasks waited for the mark, not for a slot.
            self._ends[task.task_id] += [(end, task.key) for end in ends if end]
        for of_task in self._ends.values():
            of_task.sort()

    def rows(self) -> list[Row]:
        critical = set(self._critical_path())
        return [Row(task, list(self._bars(task)), task.key in critical) for task in self._tasks]

    def _position(self, task: TaskInstance) -> tuple[int, bool, str, int]:
        """A removed task stands where it stood in its own graph."""
        graph = self._graphs.of_task(task.task_id)
        position = graph.position.get(task.task_id, len(graph.tasks))
        return position, graph is self._graphs.present, task.task_id, task.map_index

    def _last_parent(self, task_id: str, attempt: Attempt | None, by: datetime) -> tuple[datetime, TaskKey] | None:
        """Return the upstream instance that ended last before then."""
        found = []
        for parent in self._graphs.of_task(task_id, attempt).parents.get(task_id, ()):
            ends = self._ends[parent]
            if count := bisect_right(ends, by, key=itemgetter(0)):
                found.append(ends[count - 1])
        return max(found, default=None)

    def _bars(self, task: TaskInstance) -> Iterator[Bar]:
        previous, delay, retries_used = None, None, 0
        for attempt in self._attempts.get(task.key, ()):
            end = attempt.ended_at or self._now
            state = attempt.state if attempt.ended_at else task.state
            if attempt.state is TaskState.UP_FOR_RETRY:
                state = TaskState.FAILED
            waits = self._waits(task, attempt, previous, delay)
            yield Bar(*waits, attempt.queued_at, attempt.started_at or end, end, state, attempt.try_number)
            if not attempt.ended_at:
                return
            previous, delay = attempt, self._retry_delay(task, attempt, retries_used)
            retries_used = 0 if delay is None else retries_used + 1
        if task.state not in FINAL and not self._run.ended_at:
            since, free, ready = self._waits(task, None, previous, delay)
            if task.state is TaskState.NONE:
                ready = self._now
            yield Bar(since, free, ready, self._now, self._now, self._now, task.state, None)

    def _waits(
        self, task: TaskInstance, attempt: Attempt | None, previous: Attempt | None, delay: timedelta | None
    ) -> tuple[datetime, datetime, datetime]:
        """Return when a try's retry delay, its wait for its dependencies and its wait for a slot began."""
        queued_at = attempt.queued_at if attempt else self._now
        if not previous or not previous.ended_at:
            began = min(self._graphs.added_at(task.task_id) or self._start, queued_at)
            if began < self._run.queued_at <= queued_at:
                began = self._run.queued_at  # The run had ended, until a mark or a re-run queued it again.
            since = free = began
        elif delay is not None:
            since, free = previous.ended_at, previous.ended_at + min(delay, queued_at - previous.ended_at)
        elif previous.ended_at <= self._run.queued_at <= queued_at:
            since = free = self._run.queued_at  # It waited for nothing until somebody asked for the re-run.
        else:
            since = free = queued_at
        parent = self._last_parent(task.task_id, attempt, queued_at)
        return since, free, max(parent[0], free) if parent else free

    def _retry_delay(self, task: TaskInstance, attempt: Attempt, retries_used: int) -> timedelta | None:
        """Return the delay after an attempt, or None if no automatic retry followed it."""
        spec = self._graphs.of_task(task.task_id, attempt).tasks.get(task.task_id)
        if not spec or attempt.state not in (TaskState.FAILED, TaskState.UP_FOR_RETRY):
            return None
        if attempt.try_number == task.try_number:
            if task.not_before and attempt.ended_at:
                return task.not_before - attempt.ended_at
            return None
        if attempt.failure and attempt.failure.kind in _NEVER_RETRIED:
            return None
        # A clear gives a task all its retries again, and `max_tries` tells after which try the last clear came.
        follows_last_clear = attempt.try_number > task.max_tries - spec.retries
        if retries_used < spec.retries or follows_last_clear:
            return retry_delay(spec, task.key, attempt.try_number)
        return None

    def _critical_path(self) -> Iterator[TaskKey]:
        """Yield the task that ran last, and then whichever upstream task held up each one."""
        step = max(((tries[-1].ended_at or self._now, key) for key, tries in self._attempts.items()), default=None)
        seen = set()  # Edges from two graphs can form a cycle.
        while step and step[1] not in seen:
            end, key = step
            seen.add(key)
            yield key
            tries = [attempt for attempt in self._attempts.get(key, ()) if attempt.queued_at <= end]
            step = self._last_parent(key.task_id, tries[-1] if tries else None, tries[-1].queued_at if tries else end)
