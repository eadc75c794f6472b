"""Queries on runs and task instances. Each summary is one query that reads only what a page shows."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Attempt, Run, TaskInstance, TaskKey
from windward.model.states import FAILED_STATES, TERMINAL_STATES, RunState, RunType, TaskState
from windward.store.backfills import DateRanges, has_reason, in_ranges
from windward.store.db.columns import SecondsBetween, among, ordered
from windward.store.db.database import Transaction
from windward.store.db.records import build, fetch, fetch_one, select
from windward.store.db.schema import attempt, audit, backfill, dag, dag_file, owner, run, task_instance
from windward.store.runs import (
    DATE_OR_DUE,
    NEWEST_FIRST,
    attempts as attempts,
    by_logical_date as by_logical_date,
    by_run_id as by_run_id,
    count_by_state as count_by_state,
    get_rendering as get_rendering,
    instances_holding_slots as instances_holding_slots,
    instances_in_states as instances_in_states,
    last_attempts as last_attempts,
    latest_by_dag as latest_by_dag,
    list_runs as list_runs,
    live_runs as live_runs,
    on_same_date as on_same_date,
    task_instances as task_instances,
    waits as waits,
    worst_instance as worst_instance,
)

RunKeys = Collection[int] | sa.Select[tuple[int]]
Counts = Counter[TaskState]

_task = task_instance.c
_LAST_ATTEMPT = sa.and_(*(attempt.c[name] == _task[name] for name in (*TaskKey._fields, "try_number")))
#: A run that its backfill's cancellation stopped. It is stored as failed, but is not shown as a failure.
_IS_CANCELLED = sa.and_(run.c.state == RunState.FAILED, has_reason(run, ReasonCode.BACKFILL_CANCELLED))
_HAS_FAILED = sa.and_(run.c.state == RunState.FAILED, ~has_reason(run, ReasonCode.BACKFILL_CANCELLED))
_IS_UNFINISHED = _task.state.in_(set(TaskState) - TERMINAL_STATES)
_FAILED_TRY_STATES = (TaskState.FAILED, TaskState.UP_FOR_RETRY)
_PREVIOUS_TRY_FAILED = sa.exists().where(
    *(attempt.c[name] == _task[name] for name in TaskKey._fields),
    attempt.c.try_number == _task.try_number - 1,
    attempt.c.state.in_(_FAILED_TRY_STATES),
)


class GridCell(NamedTuple):
    """The instances of one task in one run that share a state."""

    run: int
    task_id: str
    state: TaskState
    instances: int
    mapped: bool
    tries: int
    #: Whether the try before the last one failed.
    retried: bool


class FailedTask(NamedTuple):
    """The task instance that failed first in a run."""

    task_id: str
    map_index: int
    failure: Failure | None
    #: How many of its run's tasks have failed.
    failed_count: int = 1


class ChangePosition(NamedTuple):
    """The latest scheduler commit and the latest audit entry. Every change to the store advances one of them."""

    sequence: int
    audit: int


def instances(tx: Transaction, key: int, task_ids: Collection[str]) -> list[TaskInstance]:
    """Return the instances of some tasks in one run."""
    query = select(TaskInstance).where(_task.run == key, among(_task.task_id, task_ids))
    return fetch(tx, TaskInstance, query.order_by(*task_instance.primary_key))


def runs_before(tx: Transaction, dag_id: str, last: Run | None, limit: int, first: Run | None = None) -> list[Run]:
    """Return the newest `limit` runs from `first` to `last` inclusive, oldest first. A bound of None is open."""
    position, query = sa.tuple_(run.c.run_after, run.c.id), select(Run).where(run.c.dag_id == dag_id)
    if last:
        query = query.where(position <= (last.run_after, last.id))
    if first:
        query = query.where(position >= (first.run_after, first.id))
    return fetch(tx, Run, query.order_by(*NEWEST_FIRST).limit(limit))[::-1]


def runs_after(tx: Transaction, start: Run, limit: int) -> list[Run]:
    """Return up to `limit` runs of the same DAG that follow a run, oldest first."""
    later = sa.tuple_(run.c.run_after, run.c.id) > (start.run_after, start.id)
    query = select(Run).where(run.c.dag_id == start.dag_id, later)
    return fetch(tx, Run, query.order_by(run.c.run_after, run.c.id).limit(limit))


def latest_run_with_task(tx: Transaction, dag_id: str, task_id: str) -> Run | None:
    """Return a DAG's latest run that has an instance of a task."""
    has_task = sa.exists().where(_task.run == run.c.id, _task.task_id == task_id)
    query = select(Run).where(run.c.dag_id == dag_id, has_task).order_by(*NEWEST_FIRST)
    return fetch_one(tx, Run, query.limit(1))


def runs_by_key(tx: Transaction, keys: Collection[int]) -> list[Run]:
    """Return the runs with these database keys."""
    return fetch(tx, Run, select(Run).where(among(run.c.id, keys)).order_by(run.c.id))


def grid_cells(tx: Transaction, keys: RunKeys, task_ids: Collection[str]) -> list[GridCell]:
    """Return the grid's cells for some runs and tasks."""
    group = (_task.run, _task.task_id, _task.state)
    retried = sa.func.max(sa.case((_task.try_number < 2, 0), (_PREVIOUS_TRY_FAILED, 1), else_=0)) == 1
    mapped = sa.func.max(_task.map_index) != UNMAPPED
    query = sa.select(*group, sa.func.count(), mapped, sa.func.max(_task.try_number), retried)
    query = query.where(among(_task.run, keys), among(_task.task_id, task_ids)).group_by(*group).order_by(*group)
    return list(map(GridCell._make, tx.execute(query)))


def retried_instances(tx: Transaction, keys: RunKeys, task_ids: Collection[str]) -> set[TaskKey]:
    """Return the task instances that succeeded after a failed try."""
    query = sa.select(*task_instance.primary_key).where(among(_task.run, keys), among(_task.task_id, task_ids))
    query = query.where(_task.try_number > 1, _task.state == TaskState.SUCCESS, _PREVIOUS_TRY_FAILED)
    return set(map(TaskKey._make, tx.execute(query)))


def removed_task_ids(tx: Transaction, keys: RunKeys) -> list[str]:
    """Return the ids of the tasks that have a removed instance in some runs."""
    query = sa.select(_task.task_id).distinct().where(_task.state == TaskState.REMOVED, among(_task.run, keys))
    return sorted(tx.scalars(query))


def task_counts(tx: Transaction, keys: RunKeys, task_ids: Collection[str] | None = None) -> dict[int, Counts]:
    """Count the task instances of each run by state, optionally only those of some tasks."""
    query = sa.select(_task.run, _task.state, sa.func.count()).where(among(_task.run, keys))
    if task_ids is not None:
        query = query.where(among(_task.task_id, task_ids))
    counts: dict[int, Counts] = defaultdict(Counter)
    for key, state, count in tx.execute(query.group_by(_task.run, _task.state).order_by(_task.run, _task.state)):
        counts[key][state] = count
    return counts


def stuck_tasks(tx: Transaction, keys: Collection[int]) -> set[tuple[int, str]]:
    """Return the run key and task id of each task that cannot continue until a person acts."""
    query = sa.select(_task.run, _task.task_id, _task.reason).distinct()
    found = tx.execute(query.where(among(_task.run, keys), _IS_UNFINISHED))
    return {(key, task_id) for key, task_id, reason in found if isinstance(reason, Reason) and reason.needs_attention}


def runs_waiting_because(tx: Transaction, keys: Collection[int], codes: Collection[ReasonCode]) -> set[int]:
    """Return those of some runs that have an unfinished task instance with one of the reason codes."""
    has_code = sa.or_(*(has_reason(task_instance, code) for code in codes))
    query = sa.select(_task.run).distinct().where(among(_task.run, keys), _IS_UNFINISHED)
    return set(tx.scalars(query.where(has_code)))


def first_waiting_because(
    tx: Transaction, keys: Collection[int], codes: Collection[ReasonCode]
) -> dict[int, TaskInstance]:
    """Return the first unfinished task instance with one of the reason codes, for each of some runs that has one."""
    has_code = sa.or_(*(has_reason(task_instance, code) for code in codes))
    place = sa.func.row_number().over(partition_by=_task.run, order_by=(_task.task_id, _task.map_index))
    query = select(TaskInstance).where(among(_task.run, keys), _IS_UNFINISHED, has_code)
    *columns, ranked = query.add_columns(place.label("place")).subquery().c
    return {task.run: task for task in fetch(tx, TaskInstance, sa.select(*columns).where(ranked == 1))}


def first_failures(tx: Transaction, keys: RunKeys) -> dict[int, FailedTask]:
    """Return the task instance that failed first in each run that has one."""
    query = sa.select(_task.run, _task.task_id, _task.map_index, attempt.c.failure)
    query = query.outerjoin_from(task_instance, attempt, _LAST_ATTEMPT).order_by(*_last_ended_first(tx))
    found = tx.execute(query.where(among(_task.run, keys), _task.state == TaskState.FAILED)).all()
    counts = Counter(key for key, *_ in found)
    return {
        key: FailedTask(task_id, index, failure if isinstance(failure, Failure) else None, counts[key])
        for key, task_id, index, failure in found
    }


def latest_failures(tx: Transaction, since: datetime, limit: int) -> list[tuple[str, str, str, Failure]]:
    """Return the DAG id, run id, task id and error of each task whose last try failed since a time, newest first."""
    query = sa.select(run.c.dag_id, run.c.run_id, _task.task_id, attempt.c.failure)
    query = query.select_from(task_instance.join(run).join(attempt, _LAST_ATTEMPT))
    query = query.where(_task.state.in_(_FAILED_TRY_STATES), _task.ended_at >= since).order_by(*_last_ended_first(tx))
    return [tuple(row) for row in tx.execute(query.limit(limit)) if isinstance(row.failure, Failure)]


def earlier_failures(tx: Transaction, keys: RunKeys, task_id: str, limit: int) -> list[tuple[int, int, Failure]]:
    """Return the run key, map index and error of a task's failed tries, even if a later try succeeded."""
    query = sa.select(attempt.c.run, attempt.c.map_index, attempt.c.failure)
    query = query.order_by(*(column.desc() for column in attempt.primary_key))
    query = query.where(among(attempt.c.run, keys), attempt.c.task_id == task_id)
    found = tx.execute(query.where(attempt.c.state.in_(_FAILED_TRY_STATES)).limit(limit))
    return [(key, index, failure) for key, index, failure in found if isinstance(failure, Failure)]


def runs_with_failures(tx: Transaction, keys: Collection[int]) -> set[int]:
    """Return those of some runs that have a failed or upstream_failed task instance."""
    query = sa.select(_task.run).distinct().where(among(_task.run, keys), _task.state.in_(FAILED_STATES))
    return set(tx.scalars(query))


def earlier_attempts(tx: Transaction, current: Run, task: TaskKey, limit: int) -> Iterator[tuple[Run, Attempt]]:
    """Yield a task's last attempt in each earlier run, with that run, newest first."""
    query = select(Run).add_columns(*select(Attempt).selected_columns)
    query = query.select_from(run.join(task_instance).join(attempt, _LAST_ATTEMPT))
    query = query.where(run.c.dag_id == current.dag_id, run.c.run_after < current.run_after)
    query = query.where(_task.task_id == task.task_id, _task.map_index == task.map_index)
    width = len(Run.__struct_fields__)
    for row in tx.execute(query.order_by(*NEWEST_FIRST).limit(limit)).all():
        yield build(Run, row[:width]), build(Attempt, row[width:])


def durations(tx: Transaction, keys: RunKeys, task_ids: Collection[str]) -> dict[str, list[timedelta]]:
    """Return how long each task's successes took. A mapped task has one average for each run."""
    seconds = sa.func.avg(SecondsBetween(attempt.c.started_at, attempt.c.ended_at))
    query = sa.select(attempt.c.task_id, seconds).where(among(attempt.c.run, keys), among(attempt.c.task_id, task_ids))
    query = query.where(attempt.c.state == TaskState.SUCCESS, attempt.c.started_at.is_not(None))
    found = defaultdict(list)
    for task_id, length in tx.execute(query.group_by(attempt.c.run, attempt.c.task_id)):
        found[task_id].append(timedelta(seconds=float(length)))
    return found


def dags_failed_since(tx: Transaction, moment: datetime) -> set[str]:
    """Return the ids of the DAGs with a run that failed since a time, whatever its logical date."""
    return set(tx.scalars(sa.select(run.c.dag_id).distinct().where(_HAS_FAILED, run.c.ended_at >= moment)))


def failed_run_counts(tx: Transaction) -> Counter[str]:
    """Return the number of failed runs of each DAG that has any, without cancelled ones."""

    def count(*conditions: sa.ColumnElement[bool]) -> Counter[str]:
        query = sa.select(run.c.dag_id, sa.func.count()).where(*conditions).group_by(run.c.dag_id)
        return Counter(dict(tx.execute(query).all()))

    # Two queries, so that only the runs of backfills have their reasons read.
    return count(run.c.state == RunState.FAILED) - count(run.c.backfill.is_not(None), _IS_CANCELLED)


def states_by_date(tx: Transaction, dag_id: str, start: datetime, end: datetime) -> list[tuple[datetime, str, str]]:
    """Return the date, state and id of each run in a range. The state of a cancelled run is `cancelled`."""
    shown = sa.case((_IS_CANCELLED, "cancelled"), else_=sa.type_coerce(run.c.state, sa.String))
    query = sa.select(DATE_OR_DUE, shown, run.c.run_id).where(run.c.dag_id == dag_id)
    query = query.where(start <= DATE_OR_DUE, end > DATE_OR_DUE)
    return [(date, state, run_id) for date, state, run_id in tx.execute(query.order_by(run.c.run_after, run.c.id))]


def triggered_dates(tx: Transaction, ranges: DateRanges) -> dict[str, list[datetime]]:
    """Return the logical dates in each DAG's range that have a run which a person or a task triggered."""
    is_triggered, dates = run.c.run_type.in_([RunType.MANUAL, RunType.OPERATOR_TRIGGERED]), defaultdict(list)
    for dag_id, date in tx.execute(sa.select(run.c.dag_id, run.c.logical_date).where(is_triggered, in_ranges(ranges))):
        dates[dag_id].append(date)
    return dates


def first_scheduled_date(tx: Transaction, dag_id: str) -> datetime | None:
    """Return the date of the oldest run that the DAG's schedule has made."""
    query = sa.select(DATE_OR_DUE).where(run.c.dag_id == dag_id, run.c.run_type == RunType.SCHEDULED)
    oldest: datetime | None = tx.scalar(query.order_by(run.c.run_after).limit(1))
    return oldest


def counts_by_dag(tx: Transaction, state: TaskState) -> dict[str, int]:
    """Return how many task instances each DAG has in a state."""
    query = sa.select(run.c.dag_id, sa.func.count()).join_from(task_instance, run, _task.run == run.c.id)
    return dict(tx.execute(query.where(_task.state == state).group_by(run.c.dag_id)).all())


def change_position(tx: Transaction) -> ChangePosition:
    """Return the store's current change position."""
    last_entry = sa.select(sa.func.coalesce(sa.func.max(audit.c.id), 0)).scalar_subquery()
    return ChangePosition(*tx.execute(sa.select(owner.c.sequence, last_entry)).one())


def has_changed(tx: Transaction, dag_id: str, since: ChangePosition) -> bool:
    """Return whether anything that a DAG's pages show has changed since a position."""
    tasks = sa.select(_task.run).where(_task.sequence > since.sequence)
    changes = [
        sa.exists().where(audit.c.id > since.audit, audit.c.dag_id.is_(None) | (audit.c.dag_id == dag_id)),
        sa.exists().where(dag_file.c.sequence > since.sequence, dag_file.c.path == dag.c.path, dag.c.dag_id == dag_id),
        sa.exists().where(run.c.id.in_(tasks), run.c.dag_id == dag_id),
    ]
    for table in (run, dag, backfill):
        changes.append(sa.exists().where(table.c.sequence > since.sequence, table.c.dag_id == dag_id))
    return bool(tx.scalar(sa.select(sa.or_(*changes))))


def _last_ended_first(tx: Transaction) -> list[sa.ColumnElement[Any]]:
    return [ordered(tx, _task[name], descends=True) for name in ("ended_at", *TaskKey._fields)]
