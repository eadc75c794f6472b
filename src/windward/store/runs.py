"""Queries for runs, task instances, attempts, rendered templates and scratch folders.

A run's `key` is its numeric `Run.id`, as opposed to its `run_id`, which is the name that users see.
"""

import operator
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.reasons import ReasonCode
from windward.model.records import UNMAPPED, Attempt, Launch, Run, TaskInstance, TaskKey, Wait
from windward.model.schedules import Interval
from windward.model.states import ACTIVE_RUN_STATES, RunState, RunType, TaskState
from windward.model.waits import ExternalState, ExternalTaskWait
from windward.protocol.reports import Rendering
from windward.protocol.task_api import FindRuns
from windward.store.backfills import has_reason
from windward.store.db.batches import WriteBatch
from windward.store.db.columns import among
from windward.store.db.database import Transaction, home_of
from windward.store.db.records import fetch, fetch_one, select
from windward.store.db.schema import attempt, dag, launch, rendering, run, scratch, task_instance, wait
from windward.store.objects import object_storage

#: The date that a run is sorted and filtered by: its logical date, or its due time if it has none.
DATE_OR_DUE = sa.func.coalesce(run.c.logical_date, run.c.run_after)
NEWEST_FIRST = (run.c.run_after.desc(), run.c.id.desc())
_FAILED = [TaskState.FAILED, TaskState.UPSTREAM_FAILED]
#: Worst first.
_UNFINISHED = [
    *(TaskState.UP_FOR_RETRY, TaskState.AWAITING_INPUT, TaskState.SCHEDULED, TaskState.DEFERRED),
    *(TaskState.UP_FOR_RESCHEDULE, TaskState.RUNNING, TaskState.QUEUED, TaskState.NONE),
]
_OF_DAG = select(Run).where(run.c.dag_id == sa.bindparam("dag"))
_BY_RUN_ID = _OF_DAG.where(run.c.run_id == sa.bindparam("name"))
_BY_LOGICAL_DATE = _OF_DAG.where(run.c.logical_date == sa.bindparam("date"))
_BY_KEYS = select(Run).where(run.c.id.in_(sa.bindparam("keys", expanding=True)))
_LIVE = sa.select(run.c.id).where(run.c.state.in_(ACTIVE_RUN_STATES)).union(sa.select(launch.c.run))

_EARLIER = _OF_DAG.where(run.c.logical_date < sa.bindparam("before")).order_by(run.c.logical_date.desc()).limit(1)
_PREVIOUS_SUCCESS = _EARLIER.where(run.c.state == RunState.SUCCESS)
_PREVIOUS_SCHEDULED = _EARLIER.where(run.c.run_type.not_in([RunType.MANUAL, RunType.OPERATOR_TRIGGERED]))

#: The rows of one run. A scheduler reads them for each active run as it starts, so the statements are built once.
_OF_RUN = {
    kind: select(kind).where(table.c.run == sa.bindparam("key")).order_by(*order)
    for kind, table, order in (
        (TaskInstance, task_instance, task_instance.primary_key),
        (Attempt, attempt, attempt.primary_key),
        (Launch, launch, (launch.c.task_id, launch.c.map_index)),
        (Wait, wait, (wait.c.task_id, wait.c.map_index)),
    )
}

_RENDERING_OF_TASK = [rendering.c[name] == sa.bindparam(name) for name in TaskKey._fields]


def live_runs(tx: Transaction) -> list[Run]:
    """Return the runs that are unfinished or still have a process."""
    return fetch(tx, Run, select(Run).where(run.c.id.in_(_LIVE)).order_by(run.c.id))


def by_id(tx: Transaction, key: int) -> Run:
    """Return the run with this key, which must exist."""
    return fetch(tx, Run, select(Run).where(run.c.id == key))[0]


def by_keys(tx: Transaction, keys: Sequence[int]) -> list[Run]:
    """Return those of the runs with these keys that exist, in that order."""
    found = {record.id: record for record in fetch(tx, Run, _BY_KEYS, keys=keys)}
    return [found[key] for key in keys if key in found]


def by_run_id(tx: Transaction, dag_id: str, run_id: str) -> Run | None:
    """Return a DAG's run with this run id, or None."""
    return fetch_one(tx, Run, _BY_RUN_ID, dag=dag_id, name=run_id)


def by_logical_date(tx: Transaction, dag_id: str, logical_date: datetime) -> Run | None:
    """Return a DAG's run with this logical date, or None."""
    return fetch_one(tx, Run, _BY_LOGICAL_DATE, dag=dag_id, date=logical_date)


def for_interval(tx: Transaction, dag_id: str, interval: Interval) -> Run | None:
    """Return the run that covers a scheduled interval: by its logical date, or else by its partition."""
    if interval.dated:
        return by_logical_date(tx, dag_id, interval.start)
    date = interval.partition_date
    query = select(Run).where(run.c.dag_id == dag_id, run.c.partition_key == interval.partition_key)
    query = query.where(run.c.partition_date == date if date else run.c.run_after == interval.due)
    return fetch_one(tx, Run, query.where(run.c.run_type.in_([RunType.SCHEDULED, RunType.BACKFILL])).limit(1))


def list_runs(
    tx: Transaction,
    dag_id: str,
    *,
    states: Collection[RunState] = (),
    start: datetime | None = None,
    end: datetime | None = None,
    limit: int | None = None,
) -> list[Run]:
    """Return a DAG's runs, newest first. `start` and `end` bound the logical date, or else the due time."""
    query = select(Run).where(run.c.dag_id == dag_id)
    if states:
        query = query.where(run.c.state.in_(states))
    if start:
        query = query.where(start <= DATE_OR_DUE)
    if end:
        query = query.where(end >= DATE_OR_DUE)
    return fetch(tx, Run, query.order_by(*NEWEST_FIRST).limit(limit))


def on_same_date(tx: Transaction, dag_id: str, other: Run) -> Run | None:
    """Return a DAG's run with the logical date of another run. That is how a SubDAG and its parent are linked."""
    return by_logical_date(tx, dag_id, other.logical_date) if other.logical_date else None


def find_runs(tx: Transaction, wanted: FindRuns) -> list[Run]:
    """Return the runs that a task's request asks for, oldest first."""
    return fetch(tx, Run, _newest_matching(wanted))[::-1]


def graphs_by_key(tx: Transaction, wanted: FindRuns) -> dict[int, str]:
    """Return only the key and the graph's digest of each run that `find_runs` returns."""
    return dict(tx.execute(_newest_matching(wanted).with_only_columns(run.c.id, run.c.graph)).all()[::-1])


def conditions_of(wanted: FindRuns) -> Iterator[sa.ColumnElement[bool]]:
    """Yield the SQL conditions for the runs that a task's request asks for."""
    for name in ("dag_id", "run_id", "logical_date", "state", "run_type"):
        if given := getattr(wanted, f"{name}s"):
            yield among(run.c[name], given)
    for bound, compare in ((wanted.start, operator.ge), (wanted.end, operator.le), (wanted.before, operator.lt)):
        if bound:
            yield compare(DATE_OR_DUE, bound)


def external_state(tx: Transaction, wait_for: ExternalTaskWait) -> ExternalState | None:
    """Evaluate an external task sensor's condition against the stored states of the runs or tasks that it names."""
    watched = [by_run_id(tx, wait_for.dag_id, run_id) for run_id in wait_for.run_ids]
    watched += [by_logical_date(tx, wait_for.dag_id, date) for date in wait_for.logical_dates]
    found: list[list[str]] = []
    for record in watched:
        if record and wait_for.task_ids:
            states = task_states(tx, record.id, wait_for.task_ids)
            found += [list(states.get(task_id, ())) for task_id in wait_for.task_ids]
        else:
            found.append([record.state] if record else [])
    return wait_for.evaluate(found)


def runs_around(tx: Transaction, dag_id: str, start: datetime, end: datetime) -> list[Run]:
    """Return a DAG's runs that may overlap a time range, and the nearest run on either side of it."""
    runs, begins = select(Run).where(run.c.dag_id == dag_id), sa.func.coalesce(run.c.interval_start, DATE_OR_DUE)
    found = [
        *fetch(tx, Run, runs.where(run.c.run_after < start).order_by(*NEWEST_FIRST).limit(1)),
        *fetch(tx, Run, runs.where((run.c.run_after >= start) | (run.c.logical_date >= start), begins <= end)),
        *fetch(tx, Run, runs.where(run.c.run_after > end, begins > end).order_by(run.c.run_after, run.c.id).limit(1)),
    ]
    return sorted({record.id: record for record in found}.values(), key=lambda record: record.id)


def previous_run(tx: Transaction, current: Run, *, scheduled_only: bool) -> Run | None:
    """Return the run with the latest logical date before this run's. `scheduled_only` skips triggered runs."""
    query = _PREVIOUS_SCHEDULED if scheduled_only else _EARLIER
    return fetch_one(tx, Run, query, dag=current.dag_id, before=current.logical_date)


def previous_success(tx: Transaction, current: Run) -> Run | None:
    """Return the successful run with the latest logical date before this run's."""
    if not current.logical_date:
        return None
    return fetch_one(tx, Run, _PREVIOUS_SUCCESS, dag=current.dag_id, before=current.logical_date)


def task_instances(tx: Transaction, key: int, task_id: str | None = None) -> list[TaskInstance]:
    """Return the task instances of a run, or of one task in it."""
    query = _OF_RUN[TaskInstance]
    if task_id is not None:
        query = query.where(task_instance.c.task_id == task_id)
    return fetch(tx, TaskInstance, query, key=key)


def task_instance_of(tx: Transaction, task: TaskKey) -> TaskInstance | None:
    """Return one task instance, or None."""
    is_wanted = (task_instance.c.task_id == task.task_id) & (task_instance.c.map_index == task.map_index)
    return fetch_one(tx, TaskInstance, _OF_RUN[TaskInstance].where(is_wanted), key=task.run)


def task_states(tx: Transaction, key: int, task_ids: Collection[str]) -> dict[str, list[TaskState]]:
    """Return the distinct states of the instances of these tasks in a run, by task id, without `removed`."""
    query = sa.select(task_instance.c.task_id, task_instance.c.state).distinct()
    states: dict[str, set[TaskState]] = defaultdict(set)
    for task_id, state in tx.execute(query.where(task_instance.c.run == key, among(task_instance.c.task_id, task_ids))):
        states[task_id].add(state)
    return {task_id: sorted(found - {TaskState.REMOVED}) for task_id, found in states.items()}


def task_states_by_run(
    tx: Transaction, keys: Collection[int], task_ids: Collection[str]
) -> dict[tuple[int, str], set[str]]:
    """Return the distinct states of these tasks in these runs, by run key and task id, without `removed`."""
    query = sa.select(task_instance.c.run, task_instance.c.task_id, task_instance.c.state).distinct()
    query = query.where(among(task_instance.c.run, keys), among(task_instance.c.task_id, task_ids))
    states: dict[tuple[int, str], set[str]] = defaultdict(set)
    for key, task_id, state in tx.execute(query.where(task_instance.c.state != TaskState.REMOVED)):
        states[key, task_id].add(state)
    return dict(states)


def task_ran_before(tx: Transaction, current: Run, task_id: str) -> bool:
    """Return whether a run with an earlier logical date has an instance of this task."""
    query = sa.select(run.c.id).join(task_instance).where(task_instance.c.task_id == task_id)
    query = query.where(run.c.dag_id == current.dag_id, run.c.logical_date < current.logical_date)
    return tx.scalar(query.limit(1)) is not None


def latest_run_that_tried(tx: Transaction, dag_id: str, task_id: str) -> Run | None:
    """Return the latest run in which a task has made an attempt."""
    tried = sa.exists().where(attempt.c.run == run.c.id, attempt.c.task_id == task_id)
    return fetch_one(tx, Run, select(Run).where(run.c.dag_id == dag_id, tried).order_by(*NEWEST_FIRST).limit(1))


def attempts(tx: Transaction, key: int, task_id: str | None = None) -> dict[TaskKey, list[Attempt]]:
    """Return the attempts in a run, or of one task in it, by task instance and oldest first."""
    query = _OF_RUN[Attempt]
    if task_id is not None:
        query = query.where(attempt.c.task_id == task_id)
    found = defaultdict(list)
    for record in fetch(tx, Attempt, query, key=key):
        found[TaskKey(record.run, record.task_id, record.map_index)].append(record)
    return dict(found)


def worst_instance(
    tx: Transaction, key: int, task_id: str | None = None, *, near: int = UNMAPPED, unfinished: bool = False
) -> TaskInstance | None:
    """Return the instance of a run or a task that is in the worst state, preferring the map index `near`.

    Failures count as worst, or with `unfinished`, instances that have not ended.
    """
    order = [*_UNFINISHED, *_FAILED] if unfinished else [*_FAILED, *_UNFINISHED]
    order += [TaskState.SKIPPED, TaskState.SUCCESS]
    query = select(TaskInstance).where(task_instance.c.run == key)
    if task_id is not None:
        query = query.where(task_instance.c.task_id == task_id)
    return fetch_one(tx, TaskInstance, query.order_by(*_worst_first(order, near)).limit(1))


def worst_unfinished_instances(tx: Transaction, keys: Collection[int]) -> list[TaskInstance]:
    """Return the unfinished instance that is in the worst state, for each of some runs that has one."""
    place = sa.func.row_number().over(partition_by=task_instance.c.run, order_by=_worst_first(_UNFINISHED, UNMAPPED))
    query = select(TaskInstance).where(among(task_instance.c.run, keys), task_instance.c.state.in_(_UNFINISHED))
    *columns, ranked = query.add_columns(place.label("place")).subquery().c
    return fetch(tx, TaskInstance, sa.select(*columns).where(ranked == 1))


def waiting_with_reason(
    tx: Transaction, keys: Collection[int], codes: Collection[ReasonCode], limit: int
) -> list[TaskInstance]:
    """Return the unfinished instances in these runs that wait for one of these reasons, oldest run first."""
    query = select(TaskInstance).where(among(task_instance.c.run, keys), task_instance.c.state.in_(_UNFINISHED))
    query = query.where(sa.or_(*(has_reason(task_instance, code) for code in codes)))
    return fetch(tx, TaskInstance, query.order_by(*task_instance.primary_key).limit(limit))


def instances_holding_slots(tx: Transaction) -> list[tuple[Run, TaskInstance]]:
    """Return the instances that have a process, or keep their slots while they wait, each with its run."""
    found = []
    for table, holds in ((launch, sa.true()), (wait, wait.c.keeps_place)):
        # Filtering by run first keeps the database from scanning every task instance.
        query = select(TaskInstance).where(task_instance.c.run.in_(sa.select(table.c.run).correlate(None)))
        found += fetch(tx, TaskInstance, query.where(sa.exists().where(_same_task(table), holds)))
    return _with_their_runs(tx, {task.key: task for task in found}.values())


def instances_in_states(tx: Transaction, states: Collection[TaskState]) -> list[tuple[Run, TaskInstance]]:
    """Return the instances of all runs in these states, each with its run. Ask only for non-terminal states."""
    return _with_their_runs(tx, fetch(tx, TaskInstance, select(TaskInstance).where(task_instance.c.state.in_(states))))


def last_attempts(tx: Transaction, instances: Collection[TaskInstance]) -> dict[TaskKey, Attempt]:
    """Return the latest attempt of each of these task instances. The result may cover other instances too."""
    query = select(Attempt).order_by(attempt.c.try_number)
    for name in TaskKey._fields:
        query = query.where(among(attempt.c[name], {getattr(instance, name) for instance in instances}))
    return {TaskKey(record.run, record.task_id, record.map_index): record for record in fetch(tx, Attempt, query)}


def count_by_state(
    tx: Transaction, dag_id: str | None = None, states: Collection[RunState] = ()
) -> dict[tuple[str, RunState], int]:
    """Count the runs of one DAG or of all, by DAG id and state."""
    query = sa.select(run.c.dag_id, run.c.state, sa.func.count()).group_by(run.c.dag_id, run.c.state)
    if states:
        query = query.where(run.c.state.in_(states))
    if dag_id is not None:
        query = query.where(run.c.dag_id == dag_id)
    return {(name, state): count for name, state, count in tx.execute(query)}


def latest_by_dag(tx: Transaction, how_many: int = 1, dag_ids: Collection[str] | None = None) -> dict[str, list[Run]]:
    """Return the latest runs of these DAGs or of all, by DAG id and oldest first."""
    newest = sa.select(run.c.id).where(run.c.dag_id == dag.c.dag_id).order_by(*NEWEST_FIRST).limit(1)
    # One subquery for each position is the only form that every database answers from the index.
    query = sa.select(dag.c.dag_id, *(newest.offset(index).scalar_subquery() for index in range(how_many)))
    rows = tx.execute(query if dag_ids is None else query.where(among(dag.c.dag_id, dag_ids)))
    keys = [key for row in rows for key in row[1:] if key is not None]
    latest = fetch(tx, Run, select(Run).where(among(run.c.id, keys)))
    found = defaultdict(list)
    for record in sorted(latest, key=lambda record: (record.dag_id, record.run_after, record.id)):
        found[record.dag_id].append(record)
    return dict(found)


def of_backfill(tx: Transaction, backfill_id: int, states: Collection[RunState]) -> list[Run]:
    """Return a backfill's runs in these states."""
    return fetch(tx, Run, select(Run).where(run.c.backfill == backfill_id, run.c.state.in_(states)).order_by(run.c.id))


def run_ids_of_backfill(tx: Transaction, backfill_id: int, states: Collection[RunState]) -> list[str]:
    """Return only the run ids of the runs that `of_backfill` returns."""
    query = sa.select(run.c.run_id).where(run.c.backfill == backfill_id, run.c.state.in_(states))
    return list(tx.scalars(query.order_by(run.c.id)))


def launches(tx: Transaction, key: int) -> list[Launch]:
    """Return the current launches of a run."""
    return fetch(tx, Launch, _OF_RUN[Launch], key=key)


def waits(tx: Transaction, key: int) -> list[Wait]:
    """Return what the deferred, rescheduled and input-awaiting instances of a run are waiting for."""
    return fetch(tx, Wait, _OF_RUN[Wait], key=key)


def waits_in_state(tx: Transaction, state: TaskState) -> list[Wait]:
    """Return the waits of all task instances in this state, oldest first."""
    query = select(Wait).join_from(wait, task_instance, _same_task(wait)).where(task_instance.c.state == state)
    return fetch(tx, Wait, query.order_by(wait.c.created_at, *task_instance.primary_key))


def put_rendering(batch: WriteBatch, task: TaskKey, content: Rendering) -> None:
    """Store the rendered templates and links of a task instance's latest attempt."""
    batch.replace(rendering, task._asdict() | {"content": content})


def get_rendering(tx: Transaction, task: TaskKey) -> Rendering | None:
    """Return the rendered templates and links of a task instance's latest attempt, or None."""
    content = tx.scalar(sa.select(rendering.c.content).where(*_RENDERING_OF_TASK), task._asdict())
    return content if isinstance(content, Rendering) else None


def claim_scratch_folder(tx: Transaction, key: int, root: str) -> str:
    """Return a run's scratch folder, choosing one under `root` the first time. It stays even if `root` changes."""
    location = tx.scalar(sa.select(scratch.c.location).where(scratch.c.run == key))
    if not location:
        name = uuid.uuid4().hex  # Not the run's key, which another home with the same root may use too.
        location = f"{root}/{name}"
        tx.execute(scratch.insert().values(id=name, run=key, location=location))
    return object_storage.resolve(home_of(tx), location)


def release_scratch_folders(tx: Transaction) -> None:
    """Leave all scratch folders to garbage collection."""
    tx.execute(scratch.update().values(run=None))


def _newest_matching(wanted: FindRuns) -> sa.Select[Any]:
    return select(Run).where(*conditions_of(wanted)).order_by(DATE_OR_DUE.desc(), run.c.id.desc()).limit(wanted.last)


def _same_task(table: sa.Table) -> sa.ColumnElement[bool]:
    return sa.and_(*(table.c[name] == task_instance.c[name] for name in TaskKey._fields))


def _with_their_runs(tx: Transaction, instances: Collection[TaskInstance]) -> list[tuple[Run, TaskInstance]]:
    runs = fetch(tx, Run, select(Run).where(among(run.c.id, {instance.run for instance in instances})))
    by_key = {record.id: record for record in runs}
    return [(by_key[instance.run], instance) for instance in sorted(instances, key=lambda instance: instance.key)]


def _worst_first(states: list[TaskState], near: int) -> list[sa.ColumnElement[Any]]:
    rank = sa.case(*((task_instance.c.state == state, index) for index, state in enumerate(states)), else_=len(states))
    return [rank, task_instance.c.map_index != near, task_instance.c.map_index, task_instance.c.task_id]
