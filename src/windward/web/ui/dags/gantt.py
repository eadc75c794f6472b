"""Time along the Gantt chart, with long stretches in which nothing ran folded short."""

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from fastapi import Response

from windward.engine.attempts import retry_delay
from windward.model.access import Permission
from windward.model.reasons import STOPPED, ReasonCode
from windward.model.records import Attempt, Run, TaskInstance, TaskKey
from windward.model.states import TERMINAL_STATES, TaskState
from windward.queries import lookups, runs
from windward.queries.dag_code import RunGraphs
from windward.web.core.security import requires
from windward.web.ui.components.forms import paginate
from windward.web.ui.components.status import WORST_FIRST
from windward.web.ui.dags import page as dag_page
from windward.web.ui.dags.selection import PageSelection
from windward.web.ui.view import CurrentView, ui_router

#: A pause is folded if it is this many times as long as all the work, and long in itself.
_TIMES_THE_WORK, _LEAST_PAUSE = 0.5, timedelta(seconds=10)
_FOLDED_SHARE = 0.06
#: Seconds between two ticks.
_STEPS = [
    *(0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5),
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 6, 24)),
]


class Timescale:
    def __init__(self, start: datetime, end: datetime, busy: Iterable[tuple[datetime, datetime]]) -> None:
        self.start, end = start, max(end, start + timedelta(milliseconds=1))
        pauses, reached = [], start
        for begin, finish in (*sorted(busy), (end, end)):
            pauses += [(reached, begin)] * (begin > reached)
            reached = max(reached, finish)
        work = end - start - sum((finish - begin for begin, finish in pauses), timedelta())
        self.folds = [each for each in pauses if work and each[1] - each[0] > max(work * _TIMES_THE_WORK, _LEAST_PAUSE)]
        self._moments = [start, *(moment for fold in self.folds for moment in fold), end]
        self._shown = (end - start - sum((finish - begin for begin, finish in self.folds), timedelta())).total_seconds()
        fold_length = self._shown * min(_FOLDED_SHARE, 0.4 / max(len(self.folds), 1))
        self._places = [0.0]
        for at, (begin, finish) in enumerate(pairwise(self._moments)):
            self._places.append(self._places[-1] + (fold_length if at % 2 else (finish - begin).total_seconds()))

    def x(self, moment: datetime) -> float:
        """In percent."""
        at = min(max(bisect_right(self._moments, moment) - 1, 0), len(self._moments) - 2)
        begin, finish = self._moments[at : at + 2]
        share = min(max((moment - begin) / (finish - begin), 0), 1) if finish > begin else 0
        return round(100 * (self._places[at] + share * (self._places[at + 1] - self._places[at])) / self._places[-1], 2)

    def ticks(self) -> list[tuple[float, timedelta]]:
        """Round times since the start, outside the folds."""
        step = timedelta(seconds=next((each for each in _STEPS if each >= self._shown / 8), self._shown / 8))
        found: list[tuple[float, timedelta]] = []
        for begin, finish in zip(self._moments[::2], self._moments[1::2], strict=True):
            for count in range(-((self.start - begin) // step), (finish - self.start) // step + 1):
                if (x := self.x(self.start + count * step)) < 95 and (not found or x - found[-1][0] > 7):
                    found.append((x, count * step))
        return found


router = ui_router()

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
@requires(Permission.READ)
def gantt(view: CurrentView, dag_id: str) -> Response:
    focus, tx, now = PageSelection.of(view, dag_id, with_panel=True), view.ctx.tx, view.ctx.now
    choices = dag_page.nearby_runs(view, focus)
    if not (run := focus.run):
        return dag_page.render_dag_tab(view, focus, "gantt", page=None, choices=choices)
    rows = _Chart(run, RunGraphs(view.ctx, run), runs.task_instances(tx, run.id), runs.attempts(tx, run.id), now).rows()
    bars = [bar for row in rows for bar in row.bars]
    start = min((bar.since for bar in bars), default=run.queued_at)
    end = max((bar.end for bar in bars), default=start) if run.ended_at else now
    scale = Timescale(start, end, [(bar.start, bar.end) for bar in bars if bar.try_number])
    page = paginate(view.form, rows, ROWS, next((at for at, row in enumerate(rows) if focus.shows(row.task)), 0))
    earlier = [each.id for each in runs.runs_before(tx, dag_id, run, RUNS_FOR_MEDIAN + 1)[:-1]]
    lengths = runs.durations(tx, earlier, {row.task.task_id for row in page.rows})
    medians = {
        name: timedelta(seconds=statistics.median(each.total_seconds() for each in some))
        for name, some in lengths.items()
    }
    drawn = {bar.state for row in page.rows for bar in row.bars if bar.try_number}
    states = [state for state in reversed(WORST_FIRST) if state in drawn]
    return dag_page.render_dag_tab(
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
        shown += lookups.replaced_instances(tasks, attempts)
        self._tasks = sorted(shown, key=self._position)
        self._start = min([run.started_at or run.queued_at, *(tries[0].queued_at for tries in attempts.values())])
        #: For each task: when any try of it ended or it was marked, and of which instance.
        self._ends: dict[str, list[tuple[datetime, TaskKey]]] = defaultdict(list)
        for task in self._tasks:
            ends = {task.ended_at, *(attempt.ended_at for attempt in attempts.get(task.key, ()))}
            if task.reason and task.reason.code is ReasonCode.MARKED:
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
        if task.state not in TERMINAL_STATES and not self._run.ended_at:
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
