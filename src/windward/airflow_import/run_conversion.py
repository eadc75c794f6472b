"""Convert an Airflow run, with its task instances and tries, to Windward's records."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from windward.airflow_import import columns, dag_graphs
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.dag_graphs import HistoricGraphs
from windward.airflow_import.job import ImportJob
from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.logs import airflow
from windward.model.dialects import Dialect
from windward.model.ids import digest
from windward.model.reasons import STOPPED, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, SUSPENDED_STATES, TERMINAL_STATES, RunState
from windward.model.states import TaskState as S
from windward.queries import lookups

#: How many of a task's latest tries are kept.
MAX_TRIES = 1000

_STATES = {str(each): each for each in S} | {None: S.NONE, "shutdown": S.RESTARTING, "sensing": S.DEFERRED}
_LINED_UP = (S.SCHEDULED, S.QUEUED)
_UNDER_WAY = (S.RUNNING, S.RESTARTING, *SUSPENDED_STATES)
_FAILED = Failure("Failed", "in Airflow; its log has the cause")
_CUT_OFF = Failure(STOPPED, "Airflow had not finished this try")
_FORGOTTEN = Failure(STOPPED, "Airflow kept no record of this try")


def convert_instances(
    job: ImportJob, run: Run, graph: Graph, rows: Sequence[Row], earlier: Iterable[Row]
) -> tuple[list[TaskInstance], list[Attempt]]:
    history: dict[tuple[str, int], dict[int, Row]] = defaultdict(dict)
    for row in earlier:
        history[row.task_id, row.map_index][row.try_number] = row
    tasks, attempts = [], list[Attempt]()
    for row in rows:
        try:
            task, tries = _task(
                job, run, graph.tasks.get(row.task_id), row, history.get((row.task_id, row.map_index), {})
            )
        except columns.UnreadableRowError as error:
            raise columns.UnreadableRowError(f"in task {row.task_id!r}, {error}") from None
        tasks.append(task)
        attempts += tries
    return tasks, attempts


def assign_run_key(run: Run, key: int, tasks: Iterable[TaskInstance], attempts: Iterable[Attempt]) -> None:
    run.id = key
    for task in tasks:
        task.run = key
    for position, attempt in enumerate(attempts):
        attempt.run, attempt.log = key, airflow.log_name(key, position)


def apply_branch_choice(task: TaskInstance, graph: Graph, choice: object) -> None:
    """`choice` is what a branch or a short-circuit left in its XCom."""
    match choice:
        case {"followed": list(followed)}:
            task.ruled_out = sorted(graph.unchosen_children(task.task_id, followed))
        case {"skipped": list(skipped)}:
            task.ruled_out = [name for name in skipped if isinstance(name, str)]


def infer_reasons(run: Run, graph: Graph, tasks: Sequence[TaskInstance]) -> None:
    """Airflow records no reasons, so these are the ones that follow from the states."""
    skippers = {(name, task.map_index): task.task_id for task in tasks for name in task.ruled_out}
    bad, skipped = ({task.task_id for task in tasks if task.state in states} for states in (FAILED_STATES, [S.SKIPPED]))
    for task in (
        each for each in tasks if each.state in (S.SKIPPED, S.UPSTREAM_FAILED) and each.task_id in graph.tasks
    ):
        spec, causes = graph.tasks[task.task_id], skipped if task.state is S.SKIPPED else bad
        by = skippers.get((task.task_id, task.map_index)) or skippers.get((task.task_id, UNMAPPED))
        if by and task.state is S.SKIPPED:
            task.reason = Reason(ReasonCode.SKIPPED_BY, by)
        elif parent := next((name for name in spec.upstream if name in causes), None):
            task.reason = Reason(ReasonCode.TRIGGER_RULE, parent, spec.trigger_rule)
    failed = [task.task_id for task in tasks if task.state is S.FAILED]
    if failed and run.state is RunState.FAILED and not run.reason:
        run.reason = Reason(ReasonCode.TASK_FAILED, min(failed, key=lambda name: graph.position.get(name, 0)))


def _task(
    job: ImportJob, run: Run, spec: TaskSpec | None, row: Row, history: dict[int, Row]
) -> tuple[TaskInstance, list[Attempt]]:
    theirs, now = columns.choice(row.state, "state", _STATES), job.step.now
    is_cut_off = theirs in _UNDER_WAY or (theirs in _LINED_UP and bool(row.next_method))
    tries = columns.integer(row.try_number or 0, "try_number")
    if job.source.version >= (2, 10):  # From then on a try is counted when it is scheduled.
        tries -= theirs in _LINED_UP and not is_cut_off
    else:  # Before, it was counted when it started, and taken back while it waited.
        tries += is_cut_off and theirs not in (S.RUNNING, S.RESTARTING)
    max_tries = columns.integer(row.max_tries or 0, "max_tries")
    task = TaskInstance(
        run=run.id,
        task_id=columns.identifier(row.task_id, "task_id"),
        map_index=columns.integer(row.map_index, "map_index"),
        try_number=max(tries, 0),
        max_tries=max_tries + is_cut_off,  # As after a crash, it runs again without using a retry.
        result_length=columns.integer(row.length, "map length")
        if theirs is S.SUCCESS and row.length is not None
        else None,
        label=columns.label(row.rendered_map_index, "rendered_map_index"),
        note=job.step.stored_note(run, columns.optional_text(row.note, "note")),
    )
    is_open = run.state in ACTIVE_RUN_STATES
    if theirs in TERMINAL_STATES or (theirs is S.UP_FOR_RETRY and is_open and spec):
        task.state, task.started_at = theirs, columns.optional_timestamp(row.start_date, "start_date")
        task.ended_at = columns.optional_timestamp(row.end_date, "end_date") or task.started_at or run.ended_at or now
        if theirs is S.UP_FOR_RETRY and spec:
            task.not_before = min(task.ended_at, now) + spec.retry_delay
    elif is_open and not spec:
        task.state, task.ended_at = S.REMOVED, now
    if task.state not in TERMINAL_STATES and is_open:
        task.reason = Reason(ReasonCode.RUN_QUEUED)
    elif task.state is S.REMOVED:
        task.reason = Reason(ReasonCode.MAP_SHRANK if spec else ReasonCode.NOT_IN_DAG)
    if spec and spec.is_noop and not row.hostname:
        return task, []
    has_own = row.start_date and (is_cut_off or theirs in (S.SUCCESS, S.FAILED, S.SKIPPED, S.UP_FOR_RETRY))
    known = {task.try_number: row} | history if has_own else history
    # Clearing raises max_tries. If that never happened, only a failure can have led to another try.
    assumed = S.FAILED if spec and max_tries == spec.retries else S.RESTARTING
    numbers = range(max(task.try_number - MAX_TRIES, 0) + 1, task.try_number + 1)
    return task, [_attempt(run, task, number, known.get(number), assumed) for number in numbers]


def _attempt(run: Run, task: TaskInstance, number: int, row: Row | None, assumed: S) -> Attempt:
    state, started, ended, queued = assumed, None, None, None
    if row:
        state = columns.choice(row.state, "state", _STATES)
        state = S.FAILED if state is S.UP_FOR_RETRY else state if state in TERMINAL_STATES else S.RESTARTING
        started, ended = (
            columns.optional_timestamp(row.start_date, "start_date"),
            columns.optional_timestamp(row.end_date, "end_date"),
        )
        queued = columns.optional_timestamp(row.queued_dttm, "queued_dttm")
    return Attempt(
        run=run.id,
        task_id=task.task_id,
        map_index=task.map_index,
        try_number=number,
        state=state,
        log="",
        queued_at=queued or started or run.queued_at,
        started_at=started,
        ended_at=ended or started or run.queued_at,
        hostname=columns.label(row.hostname, "hostname") if row else None,
        failure={S.FAILED: _FAILED, S.RESTARTING: _CUT_OFF if row else _FORGOTTEN}.get(state),
    )


def run_digest(dag_id: object, run_id: object) -> str:
    return digest(repr((dag_id, run_id)))


def run_title(run: Run) -> str:
    return f"Run {run.run_id!r} of DAG {run.dag_id!r}"


def local_state_digest(run: Run, instances: Iterable[TaskInstance], serials: Iterable[int]) -> str:
    """A digest that changes with whatever a person or a task does to a run here, but not with a reason."""
    states = sorted((task.task_id, task.map_index, str(task.state), task.try_number, task.note) for task in instances)
    return digest(repr((str(run.state), run.note, states, sorted(serials))))


@dataclass(eq=False)
class IncomingRun:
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
        return run_digest(self.run.dag_id, self.run.run_id)

    def state_in_airflow(self) -> str:
        rows = (self.row, *self.task_rows, *self.earlier_rows, *self.xcom_rows)
        return digest("".join(sorted(repr(tuple(row)) for row in rows)))

    def convert(self, job: ImportJob, shapes: HistoricGraphs) -> None:
        step, row, run = job.step, self.row, self.run
        dag = dag_graphs.get_or_create_dag(job, run.dag_id)
        run.dialect = dag.spec.dialect if run.logical_date else Dialect.THREE
        run.started_at = columns.optional_timestamp(row.start_date, "start_date")
        run.queued_at = columns.optional_timestamp(row.queued_at, "queued_at") or run.started_at or run.run_after
        run.triggered_by = columns.label(row.triggering_user_name, "triggering_user_name")
        if run.state in ACTIVE_RUN_STATES:
            run.state, run.reason, run.started_at = RunState.QUEUED, Reason(ReasonCode.UNFINISHED_IN_AIRFLOW), None
        else:
            run.ended_at = columns.optional_timestamp(row.end_date, "end_date") or run.started_at or run.queued_at
        run.conf = step.encrypt_if_secret(self._conf(job))
        run.note = step.stored_note(run, columns.optional_text(row.note, "note"))
        goes_on = run.state in ACTIVE_RUN_STATES and not dag.removed_at
        for each in self.task_rows:
            columns.identifier(each.task_id, "task_id")
        run.graph = dag.graph if goes_on else shapes.graph_for(run, dag, self.task_rows)
        graph = lookups.get_graph(step.unflushed_tx, run.graph)
        self.tasks, self.attempts = convert_instances(job, run, graph, self.task_rows, self.earlier_rows)
        if goes_on:
            known = {task.task_id for task in self.tasks}
            self.tasks += [task for task in run_creation.create_instances(run, dag, graph) if task.task_id not in known]

    def _conf(self, job: ImportJob) -> dict[str, Any]:
        given = self.row.conf
        if job.source.dialect is Dialect.THREE or given is None:
            return columns.json_object(columns.json_value(given, "conf"), "conf")
        try:
            with contextlib.suppress(columns.NotPlainDataError):
                return columns.json_object(
                    columns.read_plain_pickle(given if isinstance(given, bytes) else b""), "conf"
                )
        except ValueError:
            raise columns.UnreadableRowError("its conf is damaged") from None
        job.report.skip("confs that hold pickled objects")
        if self.run.state in ACTIVE_RUN_STATES:
            self._give_up(job.step.now)
            job.report.notes.append(
                f"{run_title(self.run)} cannot go on here without its pickled conf, and shows as failed. "
                "Let Airflow finish it, or trigger it anew."
            )
        return {}

    def _give_up(self, now: datetime) -> None:
        self.run.state, self.run.ended_at = RunState.FAILED, now
        self.run.reason = Reason(ReasonCode.UNREADABLE, detail="its conf in Airflow holds pickled objects")
