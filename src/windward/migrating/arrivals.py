"""One of Airflow's runs on its way here: its rows, and the records that they become."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from windward.engine import planning
from windward.migrating import cells, loading, pickles, tasks
from windward.migrating.job import Job
from windward.migrating.shapes import Shapes
from windward.migrating.source import Row
from windward.model.dialects import Dialect
from windward.model.ids import digest
from windward.model.reasons import Reason, Why
from windward.model.records import Attempt, Run, TaskInstance
from windward.model.states import ACTIVE, RunState
from windward.scheduler.reading import graphs


def name_of(dag_id: object, run_id: object) -> str:
    return digest(repr((dag_id, run_id)))


def title_of(run: Run) -> str:
    return f"Run {run.run_id!r} of DAG {run.dag_id!r}"


def state_here(run: Run, instances: Iterable[TaskInstance], serials: Iterable[int]) -> str:
    """A digest that changes with whatever a person or a task does to a run here, but not with a reason."""
    states = sorted((task.task_id, task.map_index, str(task.state), task.try_number, task.note) for task in instances)
    return digest(repr((str(run.state), run.note, states, sorted(serials))))


@dataclass(eq=False)
class Arrival:
    row: Row
    run: Run
    task_rows: list[Row] = field(default_factory=list)
    earlier_rows: list[Row] = field(default_factory=list)
    #: Each with its time, its task, its index, its key and a digest of its value.
    xcom_rows: list[tuple[str, str, int, str, str]] = field(default_factory=list)
    tasks: list[TaskInstance] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    serials: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of(self.run.dag_id, self.run.run_id)

    def state_in_airflow(self) -> str:
        rows = (self.row, *self.task_rows, *self.earlier_rows, *self.xcom_rows)
        return digest("".join(sorted(repr(tuple(row)) for row in rows)))

    def convert(self, job: Job, shapes: Shapes) -> None:
        step, row, run = job.step, self.row, self.run
        dag = loading.dag_named(job, run.dag_id)
        run.dialect = dag.spec.dialect if run.logical_date else Dialect.THREE
        run.started_at = cells.maybe_moment(row.start_date, "start_date")
        run.queued_at = cells.maybe_moment(row.queued_at, "queued_at") or run.started_at or run.run_after
        run.triggered_by = cells.label(row.triggering_user_name, "triggering_user_name")
        if run.state in ACTIVE:
            run.state, run.reason, run.started_at = RunState.QUEUED, Reason(Why.IN_AIRFLOW), None
        else:
            run.ended_at = cells.maybe_moment(row.end_date, "end_date") or run.started_at or run.queued_at
        run.conf = step.kept_safe(self._conf(job))
        run.note = step.note_on(run, cells.maybe_text(row.note, "note"))
        goes_on = run.state in ACTIVE and not dag.removed_at
        for each in self.task_rows:
            cells.name(each.task_id, "task_id")
        run.graph = dag.graph if goes_on else shapes.graph_for(run, dag, self.task_rows)
        graph = graphs.named(step.tx, run.graph)
        self.tasks, self.attempts = tasks.converted(job, run, graph, self.task_rows, self.earlier_rows)
        if goes_on:
            known = {task.task_id for task in self.tasks}
            self.tasks += [task for task in planning.tasks_of(run, dag, graph) if task.task_id not in known]

    def _conf(self, job: Job) -> dict[str, Any]:
        given = self.row.conf
        if job.source.dialect is Dialect.THREE or given is None:
            return cells.fields(cells.document(given, "conf"), "conf")
        try:
            with contextlib.suppress(pickles.NotPlainError):
                return cells.fields(pickles.plain_data(given if isinstance(given, bytes) else b""), "conf")
        except ValueError:
            raise cells.UnreadableError("its conf is damaged") from None
        job.report.skip("confs that hold pickled objects")
        if self.run.state in ACTIVE:
            self._give_up(job.step.now)
            job.report.notes.append(
                f"{title_of(self.run)} cannot go on here without its pickled conf, and shows as failed. "
                "Let Airflow finish it, or trigger it anew."
            )
        return {}

    def _give_up(self, now: datetime) -> None:
        self.run.state, self.run.ended_at = RunState.FAILED, now
        self.run.reason = Reason(Why.UNREADABLE, detail="its conf in Airflow holds pickled objects")
