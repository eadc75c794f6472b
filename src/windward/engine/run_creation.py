"""Builds the records of new DAG runs: when one is due, and its id, dates and tasks. `scheduler.runs` stores them."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from windward import timetables
from windward.engine.graph import Graph
from windward.engine.state import Effects
from windward.model.assets import partition_key_problem
from windward.model.errors import WindwardError, not_found
from windward.model.i18n import Phrase
from windward.model.ids import digest, run_id_problem
from windward.model.loops import Position
from windward.model.params import params_problem
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag, Run, TaskInstance
from windward.model.schedules import Continuous, CronTriggerSchedule, Custom, Interval, ParseDelay
from windward.model.spec import TaskSpec
from windward.model.states import RunState, RunType
from windward.protocol.commands import MAX_CONF_BYTES, TriggerDagRun

MAX_NOTE_LENGTH = 1000
#: A file that has failed to parse for longer than this counts as broken, and `catchup` decides about its missed runs.
MAX_PARSE_DELAY = timedelta(hours=1)

#: Only the scheduler may use these run id prefixes, so that a manual run cannot take an id that the scheduler needs.
_RESERVED_PREFIXES = ("scheduled__", "backfill__", "dataset_triggered__", "asset_triggered__")

#: Returns whether the DAG already has a run with that logical date.
DateIsTaken = Callable[[datetime], object]


def next_interval(dag: Dag, now: datetime) -> Interval | None:
    """Return the DAG's next scheduled run. Return None for a custom timetable, which only a runner can evaluate."""
    if not allows_run_type(dag, RunType.SCHEDULED):
        return None
    return _delayed_interval(dag) or timetables.next_run(dag.spec.timing, dag.last_interval, now)


def interval_to_run(dag: Dag, planned: Interval, now: datetime) -> Interval:
    """Return the interval to create a run for, once `planned` is due. Without catch-up a later one replaces it."""
    timing = dag.spec.timing
    if timing.catchup and not isinstance(timing.schedule, Continuous):
        return planned
    latest = next_interval(dag, now)
    return latest if latest and latest.end <= now else planned


def due_run_type(dag: Dag, now: datetime, *, assets_updated: bool) -> RunType | None:
    """Return the type of the run that the DAG is due for, if any. `assets_updated` says its asset condition is met."""
    if dag.spec.timing.waits_for_assets:
        if not assets_updated:
            return None
    elif assets_updated and allows_run_type(dag, RunType.ASSET_TRIGGERED):
        return RunType.ASSET_TRIGGERED
    if dag.next_interval and dag.next_interval.due <= now:
        return RunType.SCHEDULED
    return None


def creation_blocking_reason(
    dag: Dag, run_type: RunType, active: Iterable[Run], backfills: Mapping[int, Backfill], now: datetime
) -> Reason | None:
    """Return why the scheduler does not create a run that is due, by time or by assets."""
    if dag.problem:
        return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem)
    if dag.paused:
        return Reason(ReasonCode.PAUSED)
    if not allows_run_type(dag, run_type):
        return Reason(ReasonCode.RUN_TYPE_NOT_ALLOWED, run_type)
    # A backfill has its own limit, and a manual run with a future date does not count towards max_active_runs.
    own = (run for run in active if not backfill_of(run, backfills))
    counted = (run for run in own if run.state is RunState.RUNNING or due_at(run) <= now)
    limit = dag.spec.max_active_runs
    if len(list(itertools.islice(counted, max(limit, 0)))) >= limit:
        return Reason(ReasonCode.MAX_ACTIVE_RUNS, limit=limit)
    return None


def begin_parse_delay(effects: Effects, dag: Dag) -> None:
    """Record that the DAG gets no runs until its file has been parsed.

    Without catch-up a schedule skips to its latest run. That is meant for a DAG that was paused or broken, or a server
    that was down. A run that falls due during a slow or retried parse is still created afterwards.
    """
    if has_time_schedule(dag) and not dag.spec.timing.catchup and not dag.paused:
        since = dag.parse_delay.since if dag.parse_delay else effects.now
        effects.changes.update(dag, parse_delay=ParseDelay(since))


def end_parse_delay(effects: Effects, dag: Dag, *, was_broken: bool) -> None:
    """Record that the DAG's file has been parsed. If it `was_broken`, the runs that it missed are not kept."""
    delay = dag.parse_delay
    if not delay or delay.until:
        return
    is_kept = not was_broken and effects.now - delay.since <= MAX_PARSE_DELAY
    effects.changes.update(dag, parse_delay=ParseDelay(delay.since, effects.now) if is_kept else None)
    if not has_custom_timetable(dag):
        drop_parse_delay_if_over(effects, dag, _delayed_interval(dag))


def drop_parse_delay_if_over(effects: Effects, dag: Dag, upcoming: Interval | None) -> None:
    """Clear `dag.parse_delay` once the parse has ended, unless the next run, `upcoming`, was due by that time."""
    delay = dag.parse_delay
    if delay and delay.until and not (upcoming and upcoming.due <= delay.until):
        effects.changes.update(dag, parse_delay=None)


def _delayed_interval(dag: Dag) -> Interval | None:
    """Return the next interval that became due while the DAG's file was being parsed or failed to parse, if any."""
    timing, last, delay = dag.spec.timing, dag.last_interval, dag.parse_delay
    if not delay or not delay.until or not timetables.is_periodic(timing.schedule):
        return None
    interval = timetables.next_run(timing, last, max(delay.since, last.due) if last else delay.since)
    return interval if interval and interval.due <= delay.until else None


def scheduled_run(dag: Dag, interval: Interval, now: datetime) -> Run:
    """Return a new run for an interval of the DAG's timetable."""
    id_date = interval.start if dag.spec.dialect.rules.names_runs_by_logical_date else interval.due
    run_id = interval.run_id or f"scheduled__{id_date.isoformat()}"
    key = interval.partition_key
    if key and not interval.run_id:
        # The digest tells apart keys that differ only in characters that an id cannot hold.
        run_id += f"__{re.sub(r'[^A-Za-z0-9_.~:+-]', '_', key)[:180]}__{digest(key)[:8]}"
    run = _new_run(dag, RunType.SCHEDULED, run_id, interval.due, now)
    if interval.dated:
        _set_dates(run, interval.start, interval)
    run.partition_key, run.partition_date = key, interval.partition_date
    return run


def backfill_run(dag: Dag, interval: Interval, conf: dict[str, Any], now: datetime) -> Run:
    """Return a new run for one date of a backfill."""
    run = scheduled_run(dag, replace(interval, run_id=None), now)
    run.run_id = run.run_id.replace("scheduled", "backfill", 1)
    run.run_type, run.conf = RunType.BACKFILL, conf
    return run


def asset_run(dag: Dag, last_event_at: datetime, producers: Iterable[Run], suffix: str, now: datetime) -> Run:
    """Return a new run for asset events. `producers` are the runs that emitted them."""
    rules = dag.spec.dialect.rules
    run_id = f"{rules.asset_term}_triggered__{last_event_at.isoformat()}"
    if not rules.always_has_logical_date:
        return _new_run(dag, RunType.ASSET_TRIGGERED, f"{run_id}_{suffix}", last_event_at, now)
    intervals = [(run.interval_start, run.interval_end) for run in producers if run.interval_start and run.interval_end]
    start = min((start for start, _ in intervals), default=last_event_at)
    end = max((end for _, end in intervals), default=last_event_at)
    run = _new_run(dag, RunType.ASSET_TRIGGERED, run_id, last_event_at, now)
    _set_dates(run, last_event_at, Interval(start, end))
    return run


def manual_run(dag: Dag, trigger: TriggerDagRun, now: datetime) -> Run:
    """Return a new run that a user or a TriggerDagRunOperator asks for, or raise if the request is invalid."""
    rules, schedule = dag.spec.dialect.rules, dag.spec.timing.schedule
    conf = parse_conf(dag, trigger.conf)
    logical_date, run_after = trigger.logical_date, now
    if rules.always_has_logical_date or trigger.backdated:
        logical_date = logical_date or now
        if rules.always_has_logical_date and not trigger.keep_microseconds:
            logical_date = logical_date.replace(microsecond=0)
        run_after = logical_date
    run_after = trigger.run_after or run_after
    by_task = trigger.launch is not None
    id_date = logical_date if by_task and logical_date else run_after

    interval = trigger.interval
    if interval and (not logical_date or interval.start > interval.end):
        raise WindwardError(Phrase("A data interval needs a logical date, and cannot end before it starts."))
    if logical_date and not interval and not isinstance(schedule, Custom):
        interval = timetables.manual_interval(schedule, logical_date if trigger.interval_from_logical_date else id_date)

    if trigger.run_id is not None:
        _check_run_id(trigger.run_id)
    check_note(trigger.note)
    run_type = RunType.OPERATOR_TRIGGERED if by_task and rules.has_operator_run_type else RunType.MANUAL
    run = _new_run(dag, run_type, trigger.run_id or f"manual__{id_date.isoformat()}", run_after, now)
    _set_dates(run, logical_date, interval)
    run.conf, run.note = conf, trigger.note
    if trigger.partition_key is not None:
        _set_partition_key(run, dag, trigger.partition_key)
    return run


def unique_manual_run(dag: Dag, trigger: TriggerDagRun, now: datetime, is_taken: DateIsTaken) -> Run:
    """Return a `manual_run` whose default logical date is free. Airflow 2 would reject two triggers in one second."""
    run = manual_run(dag, trigger, now)
    if trigger.logical_date is None and run.logical_date and is_taken(run.logical_date):
        return manual_run(dag, replace(trigger, keep_microseconds=True), unused_date(now, is_taken))
    return run


def subdag_run(dag: Dag, parent: Run, conf: dict[str, Any], now: datetime) -> Run:
    """Return a new run of a SubDAG, with the id and the dates of its parent's run.

    `conf` is the operator's. As in Airflow, the conf of a manual run or a backfill reaches the SubDAG too.
    """
    run = _new_run(dag, subdag_run_type(parent), parent.run_id, parent.run_after, now)
    run.logical_date = parent.logical_date
    run.interval_start, run.interval_end = parent.interval_start, parent.interval_end
    run.conf = conf if run.run_type is RunType.SCHEDULED else conf | parent.conf
    run.triggered_by = parent.triggered_by
    return run


def subdag_run_type(parent: Run) -> RunType:
    """Return the type of a SubDAG's run. That of a backfill lets it run while its DAG is paused."""
    return RunType.BACKFILL if parent.backfill else parent.run_type


def unused_date(moment: datetime, is_taken: DateIsTaken) -> datetime:
    """Return the first logical date from `moment` on that no run has."""
    while is_taken(moment):
        moment += timetables.MICROSECOND
    return moment


def create_instances(run: Run, dag: Dag, graph: Graph) -> list[TaskInstance]:
    """Return the task instances of a new run. A task that is mapped over literal values is expanded at once."""
    queued = Reason(ReasonCode.RUN_QUEUED)
    return [
        TaskInstance(run=run.id, task_id=task.task_id, map_index=index, max_tries=task.retries, reason=queued)
        for task in graph.spec.tasks
        if task_in_date_range(run, dag, task)
        for index in _initial_indexes(graph, task.task_id)
    ]


def _initial_indexes(graph: Graph, task_id: str) -> Sequence[int]:
    indexes = graph.initial_map_indexes(task_id)
    return [Position(1, index).stored_index for index in indexes] if task_id in graph.gates else indexes


def task_in_date_range(run: Run, dag: Dag, task: TaskSpec) -> bool:
    """Return whether the run includes the task, given the task's `start_date` and `end_date`."""
    if run.logical_date is None or run.run_type is RunType.BACKFILL:
        return True
    start, end = task.start or dag.spec.timing.start, task.end or dag.spec.timing.end
    return (start is None or start <= run.logical_date) and (end is None or run.logical_date <= end)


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


def blocking_reason(run: Run, dag: Dag, backfill: Backfill | None, running: int, now: datetime) -> Reason | None:
    """Return why a queued run cannot start, or None. `running` counts the runs under the same `max_active_runs`."""
    if is_running_in_airflow(run) or waits_for_parent_task(run):
        return run.reason
    if is_blocked_by_pause(run, dag, backfill):
        return Reason(ReasonCode.PAUSED)
    if dag.spec.parent:  # The limits of its parent DAG have been applied.
        return None
    if due_at(run) > now:
        return Reason(ReasonCode.NOT_DUE, until=due_at(run))
    needs_interval = run.logical_date and not run.interval_start and has_custom_timetable(dag)
    if needs_interval or run.partition_date_pending:  # A runner must evaluate the timetable first.
        if dag.problem:
            return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem)
        return Reason(ReasonCode.TIMETABLE if needs_interval else ReasonCode.PARTITION_DATE)
    if backfill and run.backfill == backfill.id:
        code, limit = ReasonCode.BACKFILL_FULL, backfill.max_active_runs
    else:
        code, limit = ReasonCode.MAX_ACTIVE_RUNS, dag.spec.max_active_runs
    return Reason(code, limit=limit) if running >= limit else None


def due_at(run: Run) -> datetime:
    """Return the earliest time at which the run may start."""
    return max(run.run_after, run.logical_date or run.run_after)


def backfill_of(run: Run, active_backfills: Mapping[int, Backfill]) -> Backfill | None:
    """Return the backfill that the run belongs to, unless that has ended."""
    return active_backfills.get(run.backfill) if run.backfill else None


def is_running_in_airflow(run: Run) -> bool:
    """Return whether the run was imported while Airflow was still running it. It is blocked until a later import."""
    return run.reason is not None and run.reason.code is ReasonCode.UNFINISHED_IN_AIRFLOW


def waits_for_parent_task(run: Run) -> bool:
    """Return whether it is a SubDAG's run that was cleared with its parent's task, which has yet to start again."""
    return run.reason is not None and run.reason.code is ReasonCode.PARENT_TASK


def is_blocked_by_pause(run: Run, dag: Dag, backfill: Backfill | None) -> bool:
    """Return whether the DAG is paused, and the run is not in a backfill that was started in spite of that."""
    if dag.spec.parent and run.run_type is RunType.BACKFILL:
        return False
    return dag.paused and not (backfill and backfill.despite_pause and run.backfill == backfill.id)


def has_custom_timetable(dag: Dag) -> bool:
    return isinstance(dag.spec.timing.schedule, Custom)


def has_time_schedule(dag: Dag) -> bool:
    """Return whether the DAG's schedule produces dates, which a backfill can fill."""
    return has_custom_timetable(dag) or timetables.is_periodic(dag.spec.timing.schedule)


def allows_run_type(dag: Dag, run_type: RunType) -> bool:
    return dag.spec.allowed_run_types is None or run_type in dag.spec.allowed_run_types


def check_allowed(dag: Dag, run: Run) -> None:
    """Raise if the DAG's `allowed_run_types` do not include the run's type."""
    if not allows_run_type(dag, run.run_type):
        message = Phrase(
            "DAG {dag_id!r} was not triggered: its allowed_run_types does not include '{run_type}'.",
            dag_id=dag.dag_id,
            run_type=run.run_type,
        )
        raise WindwardError(message)


def check_tasks_exist(dag: Dag, graph: Graph, task_ids: Iterable[str]) -> None:
    for task_id in task_ids:
        if task_id not in graph.tasks:
            raise not_found(
                Phrase("DAG {dag!r} has no task {task!r}.", dag=dag.dag_id, task=task_id), task_id, graph.tasks
            )


def check_note(note: str | None) -> None:
    size = len(note or "")
    if size > MAX_NOTE_LENGTH:
        message = Phrase(
            "The note has {size} characters, and the limit is {limit}. Shorten it.", size=size, limit=MAX_NOTE_LENGTH
        )
        raise WindwardError(message)


def check_partition_key(key: str) -> None:
    if problem := partition_key_problem(key):
        raise WindwardError(Phrase("The partition key {key!r} {problem}.", key=key[:60], problem=problem))


def parse_conf(dag: Dag, text: bytes) -> dict[str, Any]:
    """Return a run's conf from its JSON, or raise if it is too large or violates the DAG's params."""
    if len(text) > MAX_CONF_BYTES:
        message = Phrase(
            "The conf has {size} bytes, and the limit is 1 MiB. Pass a path to the data instead.", size=len(text)
        )
        raise WindwardError(message)
    conf: dict[str, Any] = json.loads(text)
    if problem := params_problem(dag.spec.params, conf):
        raise WindwardError(Phrase("DAG {dag_id!r} was not triggered: {problem}.", dag_id=dag.dag_id, problem=problem))
    return conf


def _check_run_id(run_id: str) -> None:
    if problem := run_id_problem(run_id):
        raise WindwardError(Phrase("Run id {run_id!r} {problem}.", run_id=run_id[:80], problem=problem))
    if run_id.startswith(_RESERVED_PREFIXES):
        message = Phrase(
            "Run id {run_id!r} starts with a prefix that is reserved for the scheduler. Choose another.", run_id=run_id
        )
        raise WindwardError(message)


def _set_partition_key(run: Run, dag: Dag, key: str) -> None:
    check_partition_key(key)
    timing = dag.spec.timing
    if not timing.partitioned:
        raise WindwardError(
            Phrase(
                "DAG {dag!r} is not partitioned, so its runs take no partition key. "
                "Leave the key out, or give it schedule=PartitionedAtRuntime().",
                dag=dag.dag_id,
            )
        )
    run.partition_key = key
    run.partition_date_pending = bool(timing.mappers) or has_custom_timetable(dag)
    if isinstance(timing.schedule, CronTriggerSchedule):
        run.partition_date = timetables.partition_date(timing.schedule, key)


def _set_dates(run: Run, logical_date: datetime | None, interval: Interval | None) -> None:
    run.logical_date = logical_date
    if interval:
        run.interval_start, run.interval_end = interval.start, interval.end


def _new_run(dag: Dag, run_type: RunType, run_id: str, run_after: datetime, now: datetime) -> Run:
    return Run(
        id=0,  # The scheduler assigns it when the run is stored.
        dag_id=dag.dag_id,
        run_id=run_id,
        run_type=run_type,
        dialect=dag.spec.dialect,
        graph=dag.graph,
        logical_date=None,
        interval_start=None,
        interval_end=None,
        run_after=run_after,
        queued_at=now,
    )
