"""Convert an Airflow run, with its graph, task instances, tries and XComs, to Windward's records.

No class that an XCom's value names is imported.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from windward.airflow_import import columns, loops
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.columns import UnreadableRowError
from windward.airflow_import.job import ImportJob
from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.logs.reader import imported_log_name
from windward.model import states
from windward.model.dialects import Dialect
from windward.model.ids import digest
from windward.model.loops import Position
from windward.model.reasons import STOPPED, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Attempt, Dag, Run, TaskInstance, stored_secrets
from windward.model.schedules import Never, Timing
from windward.model.spec import SKIP_KEY, DagSpec, GraphSpec, TaskSpec, length_sources
from windward.model.states import ACTIVE_RUN_STATES, TERMINAL_STATES, RunState, TaskState
from windward.protocol.airflow_values import convert_value
from windward.protocol.task_api import MAX_XCOM_BYTES, MAX_XCOM_KEY_LENGTH
from windward.queries import lookups
from windward.sdk.execution.xcoms import RETURN_KEY
from windward.secrets.masking import Masker, secrets_of_xcom
from windward.store import dags, xcoms
from windward.store.db.database import Transaction

#: How many of a task instance's latest tries are imported.
MAX_TRIES = 1000

_STATES: dict[str | None, TaskState] = {str(state): state for state in TaskState}
_STATES |= {None: TaskState.NONE, "shutdown": TaskState.RESTARTING, "sensing": TaskState.DEFERRED}
_NOT_STARTED = (TaskState.SCHEDULED, TaskState.QUEUED)
_STARTED = (TaskState.RUNNING, TaskState.RESTARTING, *states.SUSPENDED_STATES)
_ENDED_TRY = (TaskState.SUCCESS, TaskState.FAILED, TaskState.SKIPPED, TaskState.UP_FOR_RETRY)
_FAILED = Failure("Failed", "in Airflow; its log has the cause")
_INTERRUPTED = Failure(STOPPED, "Airflow had not finished this try")
_NO_RECORD = Failure(STOPPED, "Airflow kept no record of this try")
_BATCH_ROWS, _BATCH_BYTES = 2000, 4 << 20


class HistoricGraphs:
    """Builds graphs for finished runs. A run's graph must have just its tasks, and the DAG may have changed since."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._stored: dict[object, str] = {}

    def graph_for(self, run: Run, dag: Dag, tasks: Iterable[Row]) -> str:
        """Return the digest of a stored graph that has exactly the tasks in these rows."""
        graph, rows = lookups.get_graph(self._tx, dag.graph), [row for row in tasks if row.state != TaskState.REMOVED]
        # Whether each task was mapped, or None if it never got far enough to tell.
        was_mapped: dict[str, bool | None] = {row.task_id: None for row in rows}
        was_mapped |= {row.task_id: False for row in rows if row.state == TaskState.SUCCESS}
        was_mapped |= {row.task_id: True for row in rows if Position.of(row.map_index).map_index != UNMAPPED}
        changed = {name: bool(mapped) for name, mapped in was_mapped.items() if not _matches(graph, name, mapped)}
        missing = graph.tasks.keys() - was_mapped.keys()
        absent = {name for name in missing if run_creation.task_in_date_range(run, dag, graph.tasks[name])}
        keeps_loops = loops.has_same_loops(graph, rows) and graph.gates.keys().isdisjoint(changed)
        if not changed and not absent and keeps_loops:
            return dag.graph
        iterations = (
            frozenset() if keeps_loops else {(row.task_id, Position.of(row.map_index).iteration) for row in rows}
        )
        key = dag.graph, frozenset(changed.items()), frozenset(absent), frozenset(iterations)
        if key not in self._stored:
            spec = _adapt_graph(graph, changed, absent, {row.task_id: str(row.operator or "unknown") for row in rows})
            if not keeps_loops:
                spec = loops.with_loops_of(spec, rows)
            self._stored[key] = dags.graph_digest(spec)
            dags.put_graph(self._tx, self._stored[key], spec)
        return self._stored[key]


@dataclass(eq=False)
class IncomingRun:
    """One of Airflow's runs during the import: its rows, and the records that they are converted to."""

    row: Row
    run: Run
    task_rows: list[Row] = field(default_factory=list)
    earlier_rows: list[Row] = field(default_factory=list)
    #: For each XCom: its time, task id, map index, key, and a digest of its value.
    xcom_rows: list[tuple[str, str, int, str, str]] = field(default_factory=list)
    tasks: list[TaskInstance] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    #: The serials of its imported XComs.
    serials: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name under which the run is recorded as imported."""
        return run_digest(self.run.dag_id, self.run.run_id)

    @functools.cached_property
    def airflow_digest(self) -> str:
        """A digest of all the run's rows in Airflow. Do not read it until they have all been added."""
        rows = (self.row, *self.task_rows, *self.earlier_rows, *self.xcom_rows)
        return digest("".join(sorted(repr(tuple(row)) for row in rows)))

    def convert(self, job: ImportJob, graphs: HistoricGraphs) -> None:
        """Complete the run's record, and create its task instances and attempts. An unfinished run is put on hold."""
        step, row, run = job.step, self.row, self.run
        dag = get_or_create_dag(job, run.dag_id)
        run.dialect = dag.spec.dialect if run.logical_date else Dialect.THREE
        run.started_at = columns.optional_timestamp(row.start_date, "start_date")
        run.queued_at = columns.optional_timestamp(row.queued_at, "queued_at") or run.started_at or run.run_after
        run.triggered_by = columns.label(row.triggering_user_name, "triggering_user_name")
        if run.state in ACTIVE_RUN_STATES:
            run.state, run.reason, run.started_at = RunState.QUEUED, Reason(ReasonCode.UNFINISHED_IN_AIRFLOW), None
        else:
            run.ended_at = columns.optional_timestamp(row.end_date, "end_date") or run.started_at or run.queued_at
        run.conf = step.encrypt_if_secret(self._read_conf(job))
        run.note = step.stored_note(run, columns.optional_text(row.note, "note"))
        for task_row in self.task_rows:  # Validate these before they go into a graph.
            columns.identifier(task_row.task_id, "task_id")
            columns.integer(task_row.map_index, "map_index")
        if run.state in ACTIVE_RUN_STATES and not dag.removed_at:
            self._fail_if_loops_differ(job, lookups.get_graph(step.unflushed_tx, dag.graph))
        continues = run.state in ACTIVE_RUN_STATES and not dag.removed_at
        run.graph = dag.graph if continues else graphs.graph_for(run, dag, self.task_rows)
        graph = lookups.get_graph(step.unflushed_tx, run.graph)
        self._convert_instances(job, graph)
        if continues:
            known = {task.task_id for task in self.tasks}
            self.tasks += [task for task in run_creation.create_instances(run, dag, graph) if task.task_id not in known]

    def assign_key(self, key: int) -> None:
        """Give the run and all its records their key in Windward's database."""
        self.run.id = key
        for task in self.tasks:
            task.run = key
        for position, attempt in enumerate(self.attempts):
            attempt.run, attempt.log = key, imported_log_name(key, position)

    def infer_reasons(self, graph: Graph) -> None:
        """Set the reasons that follow from the states. Airflow records none."""
        skipped_by = {(name, task.map_index): task.task_id for task in self.tasks for name in task.skipped_task_ids}
        causes = {
            TaskState.SKIPPED: {task.task_id for task in self.tasks if task.state is TaskState.SKIPPED},
            TaskState.UPSTREAM_FAILED: {task.task_id for task in self.tasks if task.state in states.FAILED_STATES},
        }
        for task in self.tasks:
            if task.state not in causes or task.task_id not in graph.tasks:
                continue
            spec = graph.tasks[task.task_id]
            branch = skipped_by.get((task.task_id, task.map_index)) or skipped_by.get((task.task_id, UNMAPPED))
            if branch and task.state is TaskState.SKIPPED:
                task.reason = Reason(ReasonCode.SKIPPED_BY, branch)
            elif parent := next((name for name in spec.upstream if name in causes[task.state]), None):
                task.reason = Reason(ReasonCode.TRIGGER_RULE, parent, spec.trigger_rule)
        loops.infer_gate_reasons(graph, self.tasks)
        failed = [task.task_id for task in self.tasks if task.state is TaskState.FAILED]
        if failed and self.run.state is RunState.FAILED and not self.run.reason:
            self.run.reason = Reason(ReasonCode.TASK_FAILED, min(failed, key=lambda name: graph.position.get(name, 0)))

    def _fail_if_loops_differ(self, job: ImportJob, graph: Graph) -> None:
        """Fail an unfinished run whose iterations do not fit the DAG's graph, which it would continue on."""
        if loops.has_same_loops(graph, self.task_rows):
            return
        run = self.run
        run.state, run.ended_at = RunState.FAILED, job.step.now
        run.reason = Reason(ReasonCode.UNREADABLE, detail="the loops of its DAG have changed since Airflow started it")
        job.note(
            f"{run_title(run)} cannot continue here, since the loops of its DAG have changed, and shows as failed. "
            "Let Airflow finish it, or clear it."
        )

    def _convert_instances(self, job: ImportJob, graph: Graph) -> None:
        history: dict[tuple[str, int], dict[int, Row]] = defaultdict(dict)
        for row in self.earlier_rows:
            history[row.task_id, row.map_index][row.try_number] = row
        for row in self.task_rows:
            spec, earlier = graph.tasks.get(row.task_id), history.get((row.task_id, row.map_index), {})
            try:
                task, attempts = _convert_instance(job, self.run, spec, row, earlier)
            except columns.UnreadableRowError as error:
                raise columns.UnreadableRowError(f"in task {row.task_id!r}, {error}") from None
            self.tasks.append(task)
            self.attempts += attempts

    def _read_conf(self, job: ImportJob) -> dict[str, Any]:
        """Return the run's conf. If Airflow 2 has pickled objects in it, drop it, and fail the run if unfinished."""
        run, stored = self.run, self.row.conf
        if job.source.dialect is Dialect.THREE or stored is None:
            return columns.json_object(columns.json_value(stored, "conf"), "conf")
        try:
            return columns.json_object(columns.read_plain_pickle(stored if isinstance(stored, bytes) else b""), "conf")
        except ValueError:
            raise columns.UnreadableRowError("its conf is damaged") from None
        except columns.NotPlainDataError:
            job.report.skip("confs that hold pickled objects")
        if run.state in ACTIVE_RUN_STATES:
            run.state, run.ended_at = RunState.FAILED, job.step.now
            run.reason = Reason(ReasonCode.UNREADABLE, detail="its conf in Airflow holds pickled objects")
            job.note(
                f"{run_title(run)} cannot continue here without its pickled conf, and shows as failed. "
                "Let Airflow finish it, or trigger it again."
            )
        return {}


def get_or_create_dag(job: ImportJob, dag_id: str) -> Dag:
    """Return a DAG. If no file defines it, create it as a removed DAG, so that its history can be imported."""
    step = job.step
    if dag_id not in step.state.dags:
        graph = dags.graph_digest(GraphSpec())
        dags.put_graph(step.unflushed_tx, graph, GraphSpec())
        dag = Dag(
            dag_id=dag_id,
            path="",
            spec=DagSpec(dag_id=dag_id, dialect=job.source.dialect, timing=Timing(schedule=Never())),
            graph=graph,
            dialect_reason="",
            paused=True,
            problem="no file that loads defines it",
            removed_at=step.now,
        )
        step.changes.add(dag)
        step.state.dags[dag_id] = dag
        step.state.dag_index.add(dag)
    return step.state.dags[dag_id]


def _apply_branch_choice(task: TaskInstance, graph: Graph, choice: object) -> None:
    """Record which downstream tasks a branch or a short-circuit skipped, from the `choice` in its XCom."""
    match choice:
        case {"followed": list(followed)}:
            task.skipped_task_ids = sorted(graph.unchosen_children(task.task_id, followed))
        case {"skipped": list(skipped)}:
            task.skipped_task_ids = [name for name in skipped if isinstance(name, str)]


def run_digest(dag_id: object, run_id: object) -> str:
    """Return the name under which an Airflow run is recorded as imported."""
    return digest(repr((dag_id, run_id)))


def run_title(run: Run) -> str:
    """Return how messages name a run."""
    return f"Run {run.run_id!r} of DAG {run.dag_id!r}"


def local_state_digest(run: Run, instances: Iterable[TaskInstance], serials: Iterable[int]) -> str:
    """Return a digest of a run's state in Windward. It changes with states, tries, notes and XComs, not reasons."""
    tasks = sorted((task.task_id, task.map_index, str(task.state), task.try_number, task.note) for task in instances)
    return digest(repr((str(run.state), run.note, tasks, sorted(serials))))


def _matches(graph: Graph, name: str, mapped: bool | None) -> bool:
    """Return whether a graph has a task, and agrees on whether it is mapped if that is known."""
    return name in graph.tasks and mapped in (None, name in graph.lengths)


def _adapt_graph(graph: Graph, changed: dict[str, bool], absent: set[str], operators: dict[str, str]) -> GraphSpec:
    """Return a graph without the `absent` tasks, and with the `changed` ones added, or marked as mapped or not.

    An unknown map length is given as 0, which only marks the task as mapped.
    """

    def adapt(task: TaskSpec) -> TaskSpec:
        task = replace(task, upstream=tuple(name for name in task.upstream if name not in absent))
        if task.task_id in changed:
            return replace(task, map_length=0 if changed[task.task_id] else None, group=None)
        return task if absent.isdisjoint(length_sources(task.map_length)) else replace(task, map_length=0)

    tasks = [adapt(task) for task in graph.spec.tasks if task.task_id not in absent]
    tasks += [
        TaskSpec(task_id=name, operator=operators[name], map_length=0 if changed[name] else None)
        for name in sorted(changed.keys() - graph.tasks.keys())
    ]
    used = {group.group_id for task in tasks if task.group for group in graph.groups_of(task.task_id)}
    groups = [
        group if absent.isdisjoint(length_sources(group.map_length)) else replace(group, map_length=0)
        for group in graph.spec.groups
        if group.group_id in used
    ]
    gone = absent | (graph.groups.keys() - used)
    labels = [label for label in graph.spec.labels if gone.isdisjoint((label.upstream, label.downstream))]
    return replace(graph.spec, tasks=tuple(tasks), groups=tuple(groups), labels=tuple(labels))


def _convert_instance(
    job: ImportJob, run: Run, spec: TaskSpec | None, row: Row, history: dict[int, Row]
) -> tuple[TaskInstance, list[Attempt]]:
    """Return a task instance and its attempts. `history` has the rows of its earlier tries, by try number."""
    theirs, now = columns.choice(row.state, "state", _STATES), job.step.now
    was_interrupted = theirs in _STARTED or (theirs in _NOT_STARTED and bool(row.next_method))
    tries = columns.integer(row.try_number or 0, "try_number")
    row_is_a_try = row.start_date and (was_interrupted or theirs in _ENDED_TRY)
    if job.source.version >= (3, 4) and not row_is_a_try and tries - 1 in history and tries not in history:
        tries -= 1  # Since 3.4, a retry or a clear gives the next try its number at once.
    elif job.source.version >= (2, 10) and theirs in _NOT_STARTED and not was_interrupted:
        tries -= 1  # Since 2.10, Airflow counts a try when it is scheduled.
    elif job.source.version < (2, 10) and was_interrupted and theirs not in (TaskState.RUNNING, TaskState.RESTARTING):
        tries += 1  # Before, it counted a try when it started, and uncounted it while it was suspended.
    max_tries = columns.integer(row.max_tries or 0, "max_tries")
    task = TaskInstance(
        run=run.id,
        task_id=columns.identifier(row.task_id, "task_id"),
        map_index=columns.integer(row.map_index, "map_index"),
        try_number=max(tries, 0),
        max_tries=max_tries + 1 if was_interrupted else max_tries,  # It runs again without using a retry.
        label=columns.label(row.rendered_map_index, "rendered_map_index"),
        note=job.step.stored_note(run, columns.optional_text(row.note, "note")),
    )
    if theirs is TaskState.SUCCESS and row.length is not None:
        task.result_length = columns.integer(row.length, "map length")
    run_is_active = run.state in ACTIVE_RUN_STATES
    if theirs in TERMINAL_STATES or (theirs is TaskState.UP_FOR_RETRY and run_is_active and spec):
        # Since 3.4, the row of a task that is up for retry is that of its next try.
        is_next_try = theirs is TaskState.UP_FOR_RETRY and not row.start_date and tries in history
        last = history[tries] if is_next_try else row
        task.state, task.started_at = theirs, columns.optional_timestamp(last.start_date, "start_date")
        task.ended_at = columns.optional_timestamp(last.end_date, "end_date") or task.started_at or run.ended_at or now
        if theirs is TaskState.UP_FOR_RETRY and spec:
            task.not_before = min(task.ended_at, now) + spec.retry_delay
    elif run_is_active and not spec:
        task.state, task.ended_at = TaskState.REMOVED, now
    if task.state not in TERMINAL_STATES and run_is_active:
        task.reason = Reason(ReasonCode.RUN_QUEUED)
    elif task.state is TaskState.REMOVED:
        task.reason = Reason(ReasonCode.MAP_SHRANK if spec else ReasonCode.NOT_IN_DAG)
    if spec and spec.is_noop and not row.hostname:
        return task, []
    known = {task.try_number: row} | history if row_is_a_try else history
    # Clearing raises max_tries. If that never happened, only a failure can have led to another try.
    assumed = TaskState.FAILED if spec and max_tries == spec.retries else TaskState.RESTARTING
    numbers = range(max(task.try_number - MAX_TRIES, 0) + 1, task.try_number + 1)
    return task, [_convert_attempt(run, task, number, known.get(number), assumed) for number in numbers]


def _convert_attempt(run: Run, task: TaskInstance, number: int, row: Row | None, assumed: TaskState) -> Attempt:
    """Return one attempt. If Airflow has no `row` for it, it gets the `assumed` state."""
    state, started, ended, queued = assumed, None, None, None
    if row:
        state = columns.choice(row.state, "state", _STATES)
        if state not in TERMINAL_STATES:
            state = TaskState.FAILED if state is TaskState.UP_FOR_RETRY else TaskState.RESTARTING
        started = columns.optional_timestamp(row.start_date, "start_date")
        ended = columns.optional_timestamp(row.end_date, "end_date")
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
        failure={TaskState.FAILED: _FAILED, TaskState.RESTARTING: _INTERRUPTED if row else _NO_RECORD}.get(state),
    )


def read_xcom_digests(job: ImportJob, batch: Mapping[int, IncomingRun]) -> None:
    """Add the times and digests of their XComs to runs. They show changes, and the order of the pushes."""
    for row in job.source.xcoms(list(batch)):
        value = digest(row.value if isinstance(row.value, bytes) else str(row.value))
        batch[row.dag_run_id].xcom_rows.append((str(row.timestamp), row.task_id, row.map_index, row.key, value))


def import_xcoms(job: ImportJob, batch: Mapping[int, IncomingRun]) -> None:
    """Store the XComs of runs. Call it before their task instances are stored, which get map lengths from here."""
    pending, size = list[xcoms.NewXCom](), 0
    for new in _convert_xcoms(job, batch):
        pending.append(new)
        size += len(new.value)
        if size > _BATCH_BYTES or len(pending) == _BATCH_ROWS:
            _store_xcoms(job, pending)
            pending, size = [], 0
    _store_xcoms(job, pending)


def _convert_xcoms(job: ImportJob, batch: Mapping[int, IncomingRun]) -> Iterator[xcoms.NewXCom]:
    """Yield the runs' XComs one at a time, since each can be large."""
    tasks: dict[tuple[int, str, int], TaskInstance] = {}
    serials = {}
    for run, incoming in batch.items():
        tasks |= {(run, task.task_id, task.map_index): task for task in incoming.tasks}
        for _, task_id, map_index, key, _ in sorted(incoming.xcom_rows, key=lambda row: row[0]):
            serials[run, task_id, map_index, key] = job.step.state.counters.next_id()
    for row in job.source.xcoms([run for run, incoming in batch.items() if incoming.xcom_rows]):
        incoming, task = batch[row.dag_run_id], tasks.get((row.dag_run_id, row.task_id, row.map_index))
        try:
            value = _read_value(job, incoming, task, row) if task else None
            if task and value is not None:
                key, serial = columns.identifier(row.key, "key", MAX_XCOM_KEY_LENGTH), serials[tuple(row[:4])]
                created_at = columns.timestamp(row.timestamp, "timestamp")
                secrets = secrets_of_xcom(key, value, job.step.settings.core.sensitive_var_conn_names)
                conf_masker = Masker(stored_secrets(incoming.run.conf))
                secrets += conf_masker.found_in(key.encode()) + conf_masker.found_in(value)
                yield xcoms.NewXCom(task.key, key, value, serial, created_at, secrets)
                incoming.serials.append(serial)
        except UnreadableRowError as error:
            title = run_title(incoming.run).replace("Run", "run", 1)
            job.report_unreadable(f"XCom {row.key!r} of task {row.task_id!r} in {title}", error)


def _read_value(job: ImportJob, incoming: IncomingRun, task: TaskInstance, row: Row) -> bytes | None:
    """Return an XCom's converted value, or None to skip it. Record a map length or a branch choice in `task`."""
    if columns.is_pickle(row.value):
        job.report.skip("pickled XComs")
        if incoming.run.state in ACTIVE_RUN_STATES:
            job.note(
                f"{run_title(incoming.run)} is unfinished, and is imported without the pickled XCom {row.key!r} "
                f"of task {row.task_id!r}. Let Airflow finish it, or clear that task after the cut-over."
            )
        return None
    document = columns.json_value(row.value, "value")
    try:
        value, length, is_complete = convert_value(document)
    except RecursionError:
        raise UnreadableRowError("its value is nested too deeply") from None
    if len(value) > MAX_XCOM_BYTES:
        job.report.skip("XComs over 256 MiB")
        return None
    if not is_complete:
        job.report.skip("classes of XComs that cannot be rebuilt, whose values come as plain JSON")
    if task.state is TaskState.SUCCESS and row.key == RETURN_KEY and task.result_length is None:
        task.result_length = length
    elif task.state is TaskState.SUCCESS and row.key == SKIP_KEY:
        _apply_branch_choice(task, lookups.get_graph(job.step.unflushed_tx, incoming.run.graph), document)
    return value


def _store_xcoms(job: ImportJob, batch: list[xcoms.NewXCom]) -> None:
    # One search of the whole batch, since there can be hundreds of secrets and few XComs hold any.
    present = Masker(job.step.secrets_in(b"\n".join(new.value for new in batch)))
    present.add(job.step.secrets_in("\n".join(new.key for new in batch).encode()))
    for new in batch:
        new.secrets = sorted({*new.secrets, *present.found_in(new.key.encode()), *present.found_in(new.value)})
    xcoms.add_all(job.step.unflushed_tx, batch)
