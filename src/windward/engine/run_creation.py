"""What a new run looks like: its id, its dates and its tasks."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from windward import timetables
from windward.engine.graph import Graph
from windward.engine.run import MAX_INSTANCES
from windward.model.assets import partition_key_problem
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.ids import digest, run_id_problem
from windward.model.params import params_problem
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import UNMAPPED, Backfill, Dag, Run, TaskInstance
from windward.model.schedules import CronTriggers, Custom, Interval
from windward.model.spec import TaskSpec, evaluate_length, length_sources
from windward.model.states import RunState, RunType
from windward.protocol.commands import MAX_CONF_BYTES, BackfillRequest, TriggerDagRun

#: Ids that only the scheduler gives, so that a manual run can never take one that it will need.
_RESERVED_PREFIXES = ("scheduled__", "backfill__", "dataset_triggered__", "asset_triggered__")
MAX_NOTE_LENGTH = 1000


def scheduled_run(dag: Dag, interval: Interval, now: datetime) -> Run:
    named_for = interval.start if dag.spec.dialect.rules.names_runs_by_logical_date else interval.due
    run_id = interval.run_id or f"scheduled__{named_for.isoformat()}"
    key, covered = interval.partition_key, interval if interval.dated else None
    if key and not interval.run_id:
        # The digest tells apart keys that differ only in what an id cannot hold.
        run_id += f"__{re.sub(r'[^A-Za-z0-9_.~:+-]', '_', key)[:180]}__{digest(key)[:8]}"
    run = _run(
        dag, RunType.SCHEDULED, run_id, covered.start if covered else None, covered, run_after=interval.due, now=now
    )
    run.partition_key, run.partition_date = key, interval.partition_date
    return run


def manual_run(dag: Dag, trigger: TriggerDagRun, now: datetime) -> Run:
    rules = dag.spec.dialect.rules
    conf = _checked_conf(dag, trigger.conf)
    logical_date = trigger.logical_date or (now if rules.always_has_logical_date or trigger.backdated else None)
    if logical_date and rules.always_has_logical_date and not trigger.keep_microseconds:
        logical_date = logical_date.replace(microsecond=0)
    dated_back = logical_date if rules.always_has_logical_date or trigger.backdated else None
    run_after, schedule = trigger.run_after or dated_back or now, dag.spec.timing.schedule
    by_task = trigger.launch is not None
    named_for = (logical_date if by_task else None) or run_after
    inferred = logical_date and not isinstance(schedule, Custom) and not trigger.interval
    covered = (logical_date if trigger.interval_from_logical_date else None) or named_for
    interval = timetables.manual_interval(schedule, covered) if inferred else trigger.interval
    if trigger.interval and (not logical_date or trigger.interval.start > trigger.interval.end):
        raise WindwardError("A data interval needs a logical date, and cannot end before it starts.")
    run_id = f"manual__{named_for.isoformat()}" if trigger.run_id is None else _checked_run_id(trigger.run_id)
    kind = RunType.OPERATOR_TRIGGERED if by_task and rules.has_operator_run_type else RunType.MANUAL
    run = _run(dag, kind, run_id, logical_date, interval, run_after=run_after, now=now, conf=conf)
    check_note(trigger.note)
    run.note = trigger.note
    if trigger.partition_key is not None:
        _give_key(run, dag, trigger.partition_key)
    return run


def check_partition_key(key: str) -> None:
    if problem := partition_key_problem(key):
        raise WindwardError(Phrase("The partition key {key!r} {problem}.", key=key[:60], problem=problem))


def _give_key(run: Run, dag: Dag, key: str) -> None:
    check_partition_key(key)
    timing = dag.spec.timing
    if not timing.partitioned:
        raise WindwardError(
            f"DAG {dag.dag_id!r} is not partitioned, so its runs take no partition key. "
            "Leave the key out, or give it schedule=PartitionedAtRuntime()."
        )
    run.partition_key, run.key_unread = key, bool(timing.mappers) or isinstance(timing.schedule, Custom)
    if isinstance(timing.schedule, CronTriggers):
        run.partition_date = timetables.partition_date(timing.schedule, key)


def check_note(note: str | None) -> None:
    if len(note or "") > MAX_NOTE_LENGTH:
        raise WindwardError(
            Phrase(
                "The note has {size} characters, and the limit is {limit}. Shorten it.",
                size=len(note or ""),
                limit=MAX_NOTE_LENGTH,
            )
        )


def backfill_run(dag: Dag, interval: Interval, conf: dict[str, Any], now: datetime) -> Run:
    run = scheduled_run(dag, replace(interval, run_id=None), now)
    run.run_id, run.run_type, run.conf = run.run_id.replace("scheduled", "backfill", 1), RunType.BACKFILL, conf
    return run


def check_backfill(dag: Dag, graph: Graph, order: BackfillRequest) -> None:
    if not allows_run_type(dag, RunType.BACKFILL):
        raise WindwardError(
            Phrase(
                "DAG {dag_id!r} cannot be backfilled: its allowed_run_types leave out 'backfill'.", dag_id=dag.dag_id
            )
        )
    check_tasks_exist(dag, graph, sorted(order.task_ids))
    if order.backwards and (task := next((task for task in graph.spec.tasks if task.depends_on_past), None)):
        raise WindwardError(
            Phrase("It cannot run backwards, since task {task_id!r} has depends_on_past.", task_id=task.task_id)
        )
    if order.max_active_runs is not None and not 0 < order.max_active_runs <= 10_000:
        raise WindwardError(
            Phrase(
                "max_active_runs is {max_active_runs}. Give a number from 1 to 10,000.",
                max_active_runs=str(order.max_active_runs),
            )
        )
    _checked_conf(dag, order.conf)


def check_tasks_exist(dag: Dag, graph: Graph, task_ids: Iterable[str]) -> None:
    for task_id in task_ids:
        if task_id not in graph.tasks:
            fix = suggestion(task_id, graph.tasks)
            raise NotFoundError(f"DAG {dag.dag_id!r} has no task {task_id!r}. {fix}".strip())


def asset_run(dag: Dag, last_event_at: datetime, sources: Sequence[Interval], suffix: str, now: datetime) -> Run:
    """`sources` are the intervals of the runs that produced the events."""
    rules = dag.spec.dialect.rules
    run_id = f"{rules.asset_term}_triggered__{last_event_at.isoformat()}"
    if not rules.always_has_logical_date:
        return _run(dag, RunType.ASSET_TRIGGERED, f"{run_id}_{suffix}", None, None, run_after=last_event_at, now=now)
    interval = Interval(
        min((source.start for source in sources), default=last_event_at),
        max((source.end for source in sources), default=last_event_at),
    )
    return _run(dag, RunType.ASSET_TRIGGERED, run_id, last_event_at, interval, run_after=last_event_at, now=now)


def task_in_date_range(run: Run, dag: Dag, task: TaskSpec) -> bool:
    """Whether the run has the task, given the task's own dates."""
    start, end, date = task.start or dag.spec.timing.start, task.end or dag.spec.timing.end, run.logical_date
    return (
        date is None
        or run.run_type is RunType.BACKFILL
        or ((start is None or start <= date) and (end is None or date <= end))
    )


def no_tasks_reason(run: Run, dag: Dag, graph: Graph) -> Reason | None:
    """Return why the run has none of the DAG's tasks, or None if it has some."""
    tasks, timing, date = graph.spec.tasks, dag.spec.timing, run.logical_date
    if not tasks or not date or any(task_in_date_range(run, dag, task) for task in tasks):
        return None
    first_start = min(task.start or timing.start or date for task in tasks)
    last_end = max(task.end or timing.end or date for task in tasks)
    if date < first_start:
        return Reason(ReasonCode.BEFORE_START_DATE, until=first_start)
    if date > last_end:
        return Reason(ReasonCode.AFTER_END_DATE, until=last_end)
    return Reason(ReasonCode.NO_TASKS)


def create_instances(run: Run, dag: Dag, graph: Graph) -> list[TaskInstance]:
    def indexes(task: TaskSpec) -> Sequence[int]:
        """A task that is mapped over what the file itself holds is expanded from the start."""
        length = graph.lengths.get(task.task_id)
        known = 0 if length is None or any(length_sources(length)) else evaluate_length(length, {})
        return range(known) if 0 < known <= MAX_INSTANCES else [UNMAPPED]

    queued = Reason(ReasonCode.RUN_QUEUED)
    return [
        TaskInstance(run=run.id, task_id=task.task_id, map_index=index, max_tries=task.retries, reason=queued)
        for task in graph.spec.tasks
        if task_in_date_range(run, dag, task)
        for index in indexes(task)
    ]


def blocking_reason(run: Run, dag: Dag, backfill: Backfill | None, running: int, now: datetime) -> Reason | None:
    """What keeps a queued run from starting. `running` counts those of its backfill, or those of none."""
    if is_running_in_airflow(run):
        return run.reason
    if is_blocked_by_pause(run, dag, backfill):
        return Reason(ReasonCode.PAUSED)
    if (due := due_at(run)) > now:
        return Reason(ReasonCode.NOT_DUE, until=due)
    if run.logical_date and not run.interval_start and isinstance(dag.spec.timing.schedule, Custom):
        return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem) if dag.problem else Reason(ReasonCode.TIMETABLE)
    if run.key_unread:
        return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem) if dag.problem else Reason(ReasonCode.PARTITION_DATE)
    if backfill and belongs_to(run, backfill):
        return (
            Reason(ReasonCode.BACKFILL_FULL, limit=backfill.max_active_runs)
            if running >= backfill.max_active_runs
            else None
        )
    return (
        Reason(ReasonCode.MAX_ACTIVE_RUNS, limit=dag.spec.max_active_runs)
        if running >= dag.spec.max_active_runs
        else None
    )


def start_order(run: Run) -> tuple[datetime, int]:
    """Return the key by which a DAG's queued runs are started."""
    return run.logical_date or run.run_after, run.id


def creation_blocking_reason(
    dag: Dag, run_type: RunType, active: Iterable[Run], backfills: Mapping[int, Backfill], now: datetime
) -> Reason | None:
    """Return what keeps the scheduler from making a run that is due, by time or by assets."""
    if dag.problem:
        return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem)
    if dag.paused:
        return Reason(ReasonCode.PAUSED)
    if not allows_run_type(dag, run_type):
        return Reason(ReasonCode.RUN_TYPE_NOT_ALLOWED, run_type)
    # A backfill has its own limit, and a manual run for next week takes no place from the schedule.
    own = [run for run in active if not backfill_of(run, backfills)]
    if sum(run.state is RunState.RUNNING or due_at(run) <= now for run in own) >= dag.spec.max_active_runs:
        return Reason(ReasonCode.MAX_ACTIVE_RUNS, limit=dag.spec.max_active_runs)
    return None


def due_at(run: Run) -> datetime:
    return max(run.run_after, run.logical_date or run.run_after)


def backfill_of(run: Run, under_way: Mapping[int, Backfill]) -> Backfill | None:
    """Return the backfill that has the run, if that has not ended."""
    return under_way.get(run.backfill) if run.backfill else None


def belongs_to(run: Run, backfill: Backfill | None) -> bool:
    return backfill is not None and run.backfill == backfill.id


def is_running_in_airflow(run: Run) -> bool:
    """Only an import gives this reason, and only an import takes it away."""
    return run.reason is not None and run.reason.code is ReasonCode.UNFINISHED_IN_AIRFLOW


def is_blocked_by_pause(run: Run, dag: Dag, backfill: Backfill | None) -> bool:
    return dag.paused and not (backfill and backfill.despite_pause and belongs_to(run, backfill))


def has_time_schedule(dag: Dag) -> bool:
    """Whether its schedule has dates of its own, which a backfill can fill."""
    schedule = dag.spec.timing.schedule
    return isinstance(schedule, Custom) or timetables.is_periodic(schedule)


def allows_run_type(dag: Dag, run_type: RunType) -> bool:
    return dag.spec.allowed_run_types is None or run_type in dag.spec.allowed_run_types


def check_allowed(dag: Dag, run: Run) -> None:
    if not allows_run_type(dag, run.run_type):
        raise WindwardError(
            Phrase(
                "DAG {dag_id!r} was not triggered: its allowed_run_types leave out '{run_type}'.",
                dag_id=dag.dag_id,
                run_type=run.run_type,
            )
        )


def _checked_conf(dag: Dag, text: bytes) -> dict[str, Any]:
    if len(text) > MAX_CONF_BYTES:
        raise WindwardError(
            Phrase(
                "The conf has {size} bytes, and the limit is 1 MiB. Pass a path to the data instead.", size=len(text)
            )
        )
    conf: dict[str, Any] = json.loads(text)
    if problem := params_problem(dag.spec.params, conf):
        raise WindwardError(Phrase("DAG {dag_id!r} was not triggered: {problem}.", dag_id=dag.dag_id, problem=problem))
    return conf


def _checked_run_id(run_id: str) -> str:
    if problem := run_id_problem(run_id):
        raise WindwardError(Phrase("Run id {run_id!r} {problem}.", run_id=run_id[:80], problem=problem))
    if run_id.startswith(_RESERVED_PREFIXES):
        raise WindwardError(
            Phrase(
                "Run id {run_id!r} starts with a prefix that is kept for the scheduler. Choose another.", run_id=run_id
            )
        )
    return run_id


def _run(
    dag: Dag,
    run_type: RunType,
    run_id: str,
    logical_date: datetime | None,
    interval: Interval | None,
    *,
    run_after: datetime,
    now: datetime,
    conf: dict[str, Any] | None = None,
) -> Run:
    return Run(
        id=0,  # Given when it is stored.
        dag_id=dag.dag_id,
        run_id=run_id,
        run_type=run_type,
        dialect=dag.spec.dialect,
        graph=dag.graph,
        logical_date=logical_date,
        interval_start=interval.start if interval else None,
        interval_end=interval.end if interval else None,
        run_after=run_after,
        conf=conf or {},
        queued_at=now,
    )
