"""How far the runs of another DAG have come that a `WaitFor` needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from windward import timetables
from windward.engine import covering
from windward.engine.covering import Slot
from windward.model.errors import suggestion
from windward.model.records import Dag, Run
from windward.model.states import FINAL
from windward.model.waits import Coverage, Covering
from windward.scheduler.reading import absences, graphs
from windward.store import dags, runs
from windward.store.database import Transaction
from windward.timetables.periods import Period

#: They are counted anew whenever one of them changes.
MAX_RUNS = 10_000


@dataclass(frozen=True)
class Survey:
    coverage: Coverage
    #: The first run that is not done, if it exists, and the task that it is waiting for.
    run: Run | None = None
    task_id: str | None = None


def survey(tx: Transaction, wanted: Covering) -> Survey:
    if not (dag := dags.named(tx, wanted.dag_id)):  # Its file may be about to load.
        return Survey(Coverage(done=0, total=1))
    known = runs.around(tx, dag.dag_id, *_widened(dag, wanted))
    every = covering.slots(dag, Period(wanted.start, wanted.end), known, absences.backfill_of(tx, dag.dag_id))
    slots = list(itertools.islice(every, MAX_RUNS + 1))
    if len(slots) > MAX_RUNS:
        problem = f"Over {MAX_RUNS:,} runs of DAG {dag.dag_id!r} cover this one. Wait for a DAG that sums them up."
        return Survey(Coverage(done=0, total=len(slots), problem=problem))
    slots = [slot for slot in slots if not (slot.absence and wanted.missing_ok)]
    judge = _Judge(tx, dag, wanted, [slot.run for slot in slots if slot.run])
    lagging = [(slot, tasks) for slot in slots if (tasks := judge.lagging(slot))]
    if not lagging:
        return Survey(Coverage(done=len(slots), total=len(slots)))
    problems = (judge.problem(slot, task_id) for slot, tasks in lagging for task_id in tasks)
    first, tasks = lagging[0]
    coverage = Coverage(
        done=len(slots) - len(lagging),
        total=len(slots),
        subject=".".join(filter(None, (dag.dag_id, tasks[0]))),
        date=first.date,
        problem=next(filter(None, problems), None),
    )
    return Survey(coverage, first.run, tasks[0])


def _widened(dag: Dag, wanted: Covering) -> tuple[datetime, datetime]:
    """By two ticks: a run lies up to a period outside the window, and a manual run for it up to another."""
    schedule, start, end = dag.spec.timing.schedule, wanted.start, wanted.end
    for _ in range(2):
        start, end = timetables.preceding(schedule, start) or start, timetables.due_after(schedule, end) or end
    return start, end


class _Judge:
    """In place of a task's id, None stands for the run itself."""

    def __init__(self, tx: Transaction, dag: Dag, wanted: Covering, found: Sequence[Run]) -> None:
        self._tx, self._dag, self._wanted = tx, dag, wanted
        self._task_ids = {name: self._tasks_in(name) for name in {dag.graph, *(run.graph for run in found)}}
        named = {task_id for each in self._task_ids.values() for task_id in each if task_id}
        self._states = runs.task_states_of(tx, [run.id for run in found], named) if named else {}

    def lagging(self, slot: Slot) -> list[str | None]:
        if not (run := slot.run):
            return self._task_ids[self._dag.graph]
        return [
            task_id
            for task_id in self._task_ids[run.graph]
            if not (states := self._states_of(run, task_id)) or not states.issubset(self._wanted.allowed)
        ]

    def problem(self, slot: Slot, task_id: str | None) -> str | None:
        """Why waiting is of no use."""
        dag, run = self._dag, slot.run
        if slot.absence and slot.date:
            date = slot.date.isoformat()
            return (
                f"DAG {dag.dag_id!r} will get no run for {date}: {absences.cause(dag, slot.absence)}. "
                f"Make one with `windward {' '.join(absences.remedy(dag, slot.date))}`, or pass missing_ok=True."
            )
        if not run:
            return self._unknown(f"DAG {dag.dag_id!r}", dag.graph, task_id)
        place = f"Run {run.run_id} of DAG {dag.dag_id!r}"
        if not (states := self._states_of(run, task_id)):
            return self._unknown(place, run.graph, task_id) or f"{place} was made without task {task_id!r}."
        ended = sorted(each for each in states.difference(self._wanted.allowed) if each in FINAL or run.ended_at)
        if not ended:
            return None
        what = f"has task {task_id!r} in the state {ended[0]}" if task_id else f"ended as {ended[0]}"
        return f"{place} {what}. Clear it and then this task, or add {str(ended[0])!r} to allowed_states."

    def _states_of(self, run: Run, task_id: str | None) -> set[str]:
        return self._states.get((run.id, task_id), set()) if task_id else {run.state}

    def _tasks_in(self, name: str) -> list[str | None]:
        if not (group := self._wanted.group):
            return [*self._wanted.task_ids] or [None]
        return [*graphs.named(self._tx, name).tasks_in(group)] or [group]

    def _unknown(self, place: str, name: str, task_id: str | None) -> str | None:
        graph = graphs.named(self._tx, name)
        if task_id is None or task_id in graph.tasks:
            return None
        kind, known = ("task group", list(graph.groups)) if self._wanted.group else ("task", list(graph.tasks))
        fix = suggestion(task_id, known, f"`windward tasks list {self._dag.dag_id}` shows its tasks.")
        return f"{place} has no {kind} {task_id!r}. {fix}"
