"""The Gantt tab: how long each attempt of a run waited and ran, and the run's critical path."""

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from fastapi import Response

from windward.engine.attempts import retry_delay
from windward.model.access import Permission
from windward.model.loops import Position
from windward.model.reasons import STOPPED, ReasonCode
from windward.model.records import Attempt, Run, TaskInstance, TaskKey
from windward.model.states import TERMINAL_STATES, TaskState
from windward.queries import lookups, runs
from windward.queries.dag_code import RunGraphs
from windward.web.core.context import RequestContext
from windward.web.ui.components.forms import paginate
from windward.web.ui.components.status import WORST_FIRST
from windward.web.ui.dags.page import PageSelection, render_dag_tab
from windward.web.ui.view import CurrentView, UiRouter

router = UiRouter()

#: An idle stretch is compressed if it is longer than both this share of the busy time and this minimum.
_MIN_FOLD_RATIO, _MIN_FOLD = 0.5, timedelta(seconds=10)
#: The width of a compressed stretch, as a share of the uncompressed time.
_FOLDED_SHARE = 0.06
#: The possible distances between two ticks of the axis, in seconds.
_TICK_STEPS = [
    *(0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5),
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 6, 24)),
]
ROWS = 200
RUNS_FOR_MEDIAN = 20
_NEVER_RETRIED = ("AirflowFailException", "AirflowSensorTimeout", STOPPED)


class Timescale:
    """Maps times to positions in the chart. Long stretches in which nothing ran are compressed into `folds`."""

    def __init__(self, start: datetime, end: datetime, busy: Iterable[tuple[datetime, datetime]]) -> None:
        self.start, end = start, max(end, start + timedelta(milliseconds=1))
        pauses, reached = [], start
        for begin, finish in (*sorted(busy), (end, end)):
            if begin > reached:
                pauses.append((reached, begin))
            reached = max(reached, finish)
        work = end - start - sum((finish - begin for begin, finish in pauses), timedelta())
        min_fold = max(work * _MIN_FOLD_RATIO, _MIN_FOLD)
        self.folds = [(begin, finish) for begin, finish in pauses if work and finish - begin > min_fold]
        #: The boundaries of the stretches, which are alternately normal and compressed.
        self._moments = [start, *(moment for fold in self.folds for moment in fold), end]
        folded = sum((finish - begin for begin, finish in self.folds), timedelta())
        self._unfolded_seconds = (end - start - folded).total_seconds()
        fold_length = self._unfolded_seconds * min(_FOLDED_SHARE, 0.4 / max(len(self.folds), 1))
        self._positions = [0.0]
        for index, (begin, finish) in enumerate(pairwise(self._moments)):
            length = fold_length if index % 2 else (finish - begin).total_seconds()
            self._positions.append(self._positions[-1] + length)

    def x(self, moment: datetime) -> float:
        """Return the position of a time, as a percentage of the chart's width."""
        index = min(max(bisect_right(self._moments, moment) - 1, 0), len(self._moments) - 2)
        begin, finish = self._moments[index : index + 2]
        share = min(max((moment - begin) / (finish - begin), 0), 1) if finish > begin else 0
        left, right = self._positions[index : index + 2]
        return round(100 * (left + share * (right - left)) / self._positions[-1], 2)

    def ticks(self) -> list[tuple[float, timedelta]]:
        """Return the axis labels, as positions and round times since the start. Folds get no labels."""
        min_step = self._unfolded_seconds / 8
        step = timedelta(seconds=next((seconds for seconds in _TICK_STEPS if seconds >= min_step), min_step))
        found: list[tuple[float, timedelta]] = []
        for begin, finish in zip(self._moments[::2], self._moments[1::2], strict=True):
            for count in range(-((self.start - begin) // step), (finish - self.start) // step + 1):
                x = self.x(self.start + count * step)
                if x < 95 and (not found or x - found[-1][0] > 7):
                    found.append((x, count * step))
        return found


class Bar(NamedTuple):
    """The times at which the phases of one attempt began. A phase that did not happen has no length."""

    delay_start: datetime
    dependency_wait_start: datetime
    slot_wait_start: datetime
    #: From here it has a slot, and waits for a worker and for its file to be parsed.
    queued: datetime
    start: datetime
    end: datetime
    state: TaskState
    #: None for an attempt that has not been queued yet.
    try_number: int | None


class Row(NamedTuple):
    """One task instance in the chart."""

    task: TaskInstance
    bars: list[Bar]
    is_critical: bool


class _ChartBuilder:
    """Computes the bars of a run. Each attempt uses the dependencies that the run had when it was made."""

    def __init__(self, ctx: RequestContext, run: Run) -> None:
        graphs = RunGraphs(ctx, run)
        tasks, attempts = runs.task_instances(ctx.tx, run.id), runs.attempts(ctx.tx, run.id)
        self._run, self._graphs, self._attempts, self._now = run, graphs, attempts, ctx.now
        shown = [task for task in tasks if task.task_id in graphs.present.tasks or task.key in attempts]
        shown += lookups.replaced_instances(tasks, attempts)
        self._tasks = sorted(shown, key=self._position)
        self._start = min([run.started_at or run.queued_at, *(tries[0].queued_at for tries in attempts.values())])
        #: For each task id: the sorted times at which an instance ended or was marked, with that instance's key.
        self._ends: dict[str, list[tuple[datetime, TaskKey]]] = defaultdict(list)
        #: The ids of the tasks with a mark whose time is unknown, since an earlier version made it.
        self._untimed_marks: set[str] = set()
        for task in self._tasks:
            attempt_ends = {attempt.ended_at for attempt in attempts.get(task.key, ())}
            ends = {task.ended_at, *attempt_ends}
            if task.reason and task.reason.code is ReasonCode.MARKED:
                ends.add(task.reason.since)  # Its downstream tasks waited for the mark, not for a slot.
                # An end that is later than those of its attempts is the time of the mark.
                if not task.reason.since and (not attempt_ends or task.ended_at in attempt_ends):
                    self._untimed_marks.add(task.task_id)
            self._ends[task.task_id] += [(end, task.key) for end in ends if end]
        for task_ends in self._ends.values():
            task_ends.sort()

    def rows(self) -> list[Row]:
        critical = set(self._critical_path())
        return [Row(task, list(self._bars(task)), task.key in critical) for task in self._tasks]

    def _position(self, task: TaskInstance) -> tuple[int, int, int, bool, str, int]:
        """Return a row's sort key. A removed task keeps its position in its own graph, and a loop goes by iteration."""
        graph = self._graphs.of_task(task.task_id)
        position = graph.position.get(task.task_id, len(graph.tasks))
        gate = graph.gates.get(task.task_id)
        section = graph.position[graph.loops[gate][0]] if gate else position
        iteration = Position.of(task.map_index).iteration
        return section, iteration, position, graph is self._graphs.present, task.task_id, task.map_index

    def _last_parent(self, key: TaskKey, attempt: Attempt | None, before: datetime) -> tuple[datetime, TaskKey] | None:
        """Return the end time and key of the upstream instance that ended last before a time."""
        found = []
        graph = self._graphs.of_task(key.task_id, attempt)
        parents = list(graph.parents.get(key.task_id, ()))
        if key.task_id in graph.gates and Position.of(key.map_index).iteration > 1:
            parents.append(graph.gates[key.task_id])  # The gate of the previous iteration has started this one.
        for parent in parents:
            ends = self._ends[parent]
            if count := bisect_right(ends, before, key=itemgetter(0)):
                found.append(ends[count - 1])
        return max(found, default=None)

    def _bars(self, task: TaskInstance) -> Iterator[Bar]:
        previous, delay, retries_used = None, None, 0
        for attempt in self._attempts.get(task.key, ()):
            end = attempt.ended_at or self._now
            state = attempt.state if attempt.ended_at else task.state
            if attempt.state is TaskState.UP_FOR_RETRY:
                state = TaskState.FAILED
            waits = self._wait_starts(task, attempt, previous, delay)
            yield Bar(*waits, attempt.queued_at, attempt.started_at or end, end, state, attempt.try_number)
            if not attempt.ended_at:
                return
            previous, delay = attempt, self._retry_delay(task, attempt, retries_used)
            retries_used = 0 if delay is None else retries_used + 1
        if task.state not in TERMINAL_STATES and not self._run.ended_at:
            waits = self._wait_starts(task, None, previous, delay)
            bar = Bar(*waits, self._now, self._now, self._now, task.state, None)
            yield bar._replace(slot_wait_start=self._now) if task.state is TaskState.NONE else bar

    def _wait_starts(
        self, task: TaskInstance, attempt: Attempt | None, previous: Attempt | None, delay: timedelta | None
    ) -> tuple[datetime, datetime, datetime]:
        """Return when an attempt's retry delay, its wait for dependencies and its wait for a slot began."""
        queued_at = attempt.queued_at if attempt else self._now
        if not previous or not previous.ended_at:
            began = min(self._graphs.added_at(task.task_id) or self._start, queued_at)
            if began < self._run.queued_at <= queued_at:
                began = self._run.queued_at  # The run had ended, until a mark or a re-run queued it again.
            delay_start = dependency_wait_start = began
        elif delay is not None:
            delay_start = previous.ended_at
            dependency_wait_start = delay_start + min(delay, queued_at - delay_start)
        elif previous.ended_at <= self._run.queued_at <= queued_at:
            delay_start = dependency_wait_start = self._run.queued_at  # It was not waiting before the re-run.
        else:
            delay_start = dependency_wait_start = queued_at
        if self._untimed_marks.intersection(self._graphs.of_task(task.task_id, attempt).parents.get(task.task_id, ())):
            return delay_start, dependency_wait_start, queued_at
        parent = self._last_parent(task.key, attempt, queued_at)
        slot_wait_start = max(parent[0], dependency_wait_start) if parent else dependency_wait_start
        return delay_start, dependency_wait_start, slot_wait_start

    def _retry_delay(self, task: TaskInstance, attempt: Attempt, retries_used: int) -> timedelta | None:
        """Return the delay after an attempt, or None if no automatic retry followed it."""
        spec = self._graphs.of_task(task.task_id, attempt).tasks.get(task.task_id)
        if not spec or attempt.state not in (TaskState.FAILED, TaskState.UP_FOR_RETRY):
            return None
        if attempt.try_number == task.try_number:
            return task.not_before - attempt.ended_at if task.not_before and attempt.ended_at else None
        if attempt.failure and attempt.failure.kind in _NEVER_RETRIED:
            return None
        # Clearing a task resets its retries, so `max_tries` shows which attempt the last clear followed.
        follows_last_clear = attempt.try_number > task.max_tries - spec.retries
        is_retried = retries_used < spec.retries or follows_last_clear
        return retry_delay(spec, task.key, attempt.try_number) if is_retried else None

    def _critical_path(self) -> Iterator[TaskKey]:
        """Yield the instance that ended last, then the upstream instance that it waited for longest, and so on."""
        step = max(((tries[-1].ended_at or self._now, key) for key, tries in self._attempts.items()), default=None)
        seen = set()  # Edges from two graphs can form a cycle.
        while step and step[1] not in seen:
            end, key = step
            seen.add(key)
            yield key
            tries = [attempt for attempt in self._attempts.get(key, ()) if attempt.queued_at <= end]
            last = tries[-1] if tries else None
            step = self._last_parent(key, last, last.queued_at if last else end)


@router.get("/dags/{dag_id}/gantt", Permission.READ)
def gantt(view: CurrentView, dag_id: str) -> Response:
    selection, tx, now = PageSelection.of(view, dag_id, with_panel=True), view.ctx.tx, view.ctx.now
    render = partial(render_dag_tab, view, selection, "gantt", nearby_runs=selection.nearby_runs(view))
    if not (run := selection.run):
        return render(page=None)
    rows = _ChartBuilder(view.ctx, run).rows()
    bars = [bar for row in rows for bar in row.bars]
    start = min((bar.delay_start for bar in bars), default=run.queued_at)
    end = max((bar.end for bar in bars), default=start) if run.ended_at else now
    scale = Timescale(start, end, [(bar.start, bar.end) for bar in bars if bar.try_number])
    selected_index = next((index for index, row in enumerate(rows) if selection.shows(row.task)), 0)
    page = paginate(view.form, rows, ROWS, selected_index)
    earlier = [other.id for other in runs.runs_before(tx, dag_id, run, RUNS_FOR_MEDIAN + 1)[:-1]]
    durations = runs.durations(tx, earlier, {row.task.task_id for row in page.rows})
    medians = {
        task_id: timedelta(seconds=statistics.median(map(timedelta.total_seconds, values)))
        for task_id, values in durations.items()
    }
    drawn = {bar.state for row in page.rows for bar in row.bars if bar.try_number}
    states = [state for state in reversed(WORST_FIRST) if state in drawn]
    return render(page=page, scale=scale, medians=medians, states=states)
