"""Queries for runs, task instances, attempts, rendered templates and scratch folders."""

import operator
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime

import sqlalchemy as sa

from windward.model.reasons import ReasonCode
from windward.model.records import UNMAPPED, Attempt, Launch, Run, TaskInstance, TaskKey, Wait
from windward.model.schedules import Interval
from windward.model.states import ACTIVE_RUN_STATES, RunState, RunType, TaskState
from windward.model.waits import ExternalState, ExternalTaskWait
from windward.protocol.reports import Rendering
from windward.protocol.task_api import FindRuns
from windward.store.db.database import Transaction, home_of
from windward.store.db.expressions import among
from windward.store.db.records import batched, fetch, fetch_one, select
from windward.store.db.schema import attempt, dag, launch, rendering, run, scratch, task_instance, wait
from windward.store.objects import object_storage

DATE_OR_DUE = sa.func.coalesce(run.c.logical_date, run.c.run_after)
NEWEST_FIRST = (run.c.run_after.desc(), run.c.id.desc())
_ENDED_WORST_FIRST = [TaskState.FAILED, TaskState.UPSTREAM_FAILED, TaskState.SKIPPED, TaskState.SUCCESS]
_WAITING_WORST_FIRST = [
    *(TaskState.UP_FOR_RETRY, TaskState.AWAITING_INPUT, TaskState.SCHEDULED, TaskState.DEFERRED),
    *(TaskState.UP_FOR_RESCHEDULE, TaskState.RUNNING, TaskState.QUEUED, TaskState.NONE),
]
_OF_DAG = select(Run).where(run.c.dag_id == sa.bindparam("dag"))
_NAMED = _OF_DAG.where(run.c.run_id == sa.bindparam("name"))
_DATED = _OF_DAG.where(run.c.logical_date == sa.bindparam("date"))
_LIVE = sa.select(run.c.id).where(run.c.state.in_(ACTIVE_RUN_STATES)).union(sa.select(launch.c.run))


def live_runs(tx: Transaction) -> list[Run]:
    """Runs that are not over, or that still have a process."""
    return fetch(tx, Run, select(Run).where(run.c.id.in_(_LIVE)).order_by(run.c.id))


def by_id(tx: Transaction, key: int) -> Run:
    return fetch(tx, Run, select(Run).where(run.c.id == key))[0]


def by_run_id(tx: Transaction, dag_id: str, run_id: str) -> Run | None:
    return fetch_one(tx, Run, _NAMED, dag=dag_id, name=run_id)


def by_logical_date(tx: Transaction, dag_id: str, logical_date: datetime) -> Run | None:
    return fetch_one(tx, Run, _DATED, dag=dag_id, date=logical_date)


def for_interval(tx: Transaction, dag_id: str, interval: Interval) -> Run | None:
    """The run that takes the place of a scheduled one: by its logical date, or else by its partition."""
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
    """Newest first. `start` and `end` bound the logical date, or the due time of a run that has none."""
    query = select(Run).where(run.c.dag_id == dag_id)
    if states:
        query = query.where(run.c.state.in_(states))
    if start:
        query = query.where(start <= DATE_OR_DUE)
    if end:
        query = query.where(end >= DATE_OR_DUE)
    return fetch(tx, Run, query.order_by(*NEWEST_FIRST).limit(limit))


def find_runs(tx: Transaction, wanted: FindRuns) -> list[Run]:
    query = select(Run).where(*conditions_of(wanted)).order_by(DATE_OR_DUE.desc(), run.c.id.desc())
    return fetch(tx, Run, query.limit(wanted.last))[::-1]


def conditions_of(wanted: FindRuns) -> Iterator[sa.ColumnElement[bool]]:
    for name in ("dag_id", "run_id", "logical_date", "state", "run_type"):
        if given := getattr(wanted, f"{name}s"):
            yield among(run.c[name], given)
    for bound, holds in ((wanted.start, operator.ge), (wanted.end, operator.le), (wanted.before, operator.lt)):
        if bound:
            yield holds(DATE_OR_DUE, bound)


def external_state(tx: Transaction, watching: ExternalTaskWait) -> ExternalState | None:
    found: list[list[str]] = []
    watched = [by_run_id(tx, watching.dag_id, run_id) for run_id in watching.run_ids]
    for each in (*watched, *(by_logical_date(tx, watching.dag_id, date) for date in watching.logical_dates)):
        if each and watching.task_ids:
            states = task_states(tx, each.id, watching.task_ids)
            found += [[*states.get(task_id, ())] for task_id in watching.task_ids]
        else:
            found.append([each.state] if each else [])
    return watching.evaluate(found)


def runs_around(tx: Transaction, dag_id: str, start: datetime, end: datetime) -> list[Run]:
    """The runs that may touch a stretch of time, and the nearest on either side of it."""
    own, begins = select(Run).where(run.c.dag_id == dag_id), sa.func.coalesce(run.c.interval_start, DATE_OR_DUE)
    found = [
        *fetch(tx, Run, own.where(run.c.run_after < start).order_by(*NEWEST_FIRST).limit(1)),
        *fetch(tx, Run, own.where((run.c.run_after >= start) | (run.c.logical_date >= start), begins <= end)),
        *fetch(tx, Run, own.where(run.c.run_after > end, begins > end).order_by(run.c.run_after, run.c.id).limit(1)),
    ]
    return sorted({each.id: each for each in found}.values(), key=lambda each: each.id)


def previous_run(tx: Transaction, of: Run, *, scheduled_only: bool) -> Run | None:
    query = select(Run).where(run.c.dag_id == of.dag_id, run.c.logical_date < of.logical_date)
    if scheduled_only:
        query = query.where(run.c.run_type.not_in([RunType.MANUAL, RunType.OPERATOR_TRIGGERED]))
    return fetch_one(tx, Run, query.order_by(run.c.logical_date.desc()).limit(1))


_PREVIOUS_SUCCESS = (
    select(Run)
    .where(run.c.dag_id == sa.bindparam("dag"), run.c.logical_date < sa.bindparam("before"))
    .where(run.c.state == RunState.SUCCESS)
    .order_by(run.c.logical_date.desc())
    .limit(1)
)


def previous_success(tx: Transaction, of: Run) -> Run | None:
    return fetch_one(tx, Run, _PREVIOUS_SUCCESS, dag=of.dag_id, before=of.logical_date) if of.logical_date else None


def task_instances(tx: Transaction, key: int, task_id: str | None = None) -> list[TaskInstance]:
    query = select(TaskInstance).where(task_instance.c.run == key)
    if task_id is not None:
        query = query.where(task_instance.c.task_id == task_id)
    return fetch(tx, TaskInstance, query.order_by(task_instance.c.task_id, task_instance.c.map_index))


def task_states(tx: Transaction, key: int, task_ids: Collection[str]) -> dict[str, list[TaskState]]:
    query = sa.select(task_instance.c.task_id, task_instance.c.state).distinct()
    states: dict[str, list[TaskState]] = defaultdict(list)
    for task_id, state in tx.execute(query.where(task_instance.c.run == key, among(task_instance.c.task_id, task_ids))):
        states[task_id] += [state] * (state is not TaskState.REMOVED)
    return {task_id: sorted(some) for task_id, some in states.items()}


def task_states_by_run(
    tx: Transaction, keys: Collection[int], task_ids: Collection[str]
) -> dict[tuple[int, str], set[str]]:
    query = sa.select(task_instance.c.run, task_instance.c.task_id, task_instance.c.state).distinct()
    query = query.where(among(task_instance.c.run, keys), among(task_instance.c.task_id, task_ids))
    states: dict[tuple[int, str], set[str]] = defaultdict(set)
    for key, task_id, state in tx.execute(query.where(task_instance.c.state != TaskState.REMOVED)):
        states[key, task_id].add(state)
    return dict(states)


def task_ran_before(tx: Transaction, of: Run, task_id: str) -> bool:
    earlier = sa.select(run.c.id).join(task_instance).where(task_instance.c.task_id == task_id)
    return (
        tx.scalar(earlier.where(run.c.dag_id == of.dag_id, run.c.logical_date < of.logical_date).limit(1)) is not None
    )


def latest_run_that_tried(tx: Transaction, dag_id: str, task_id: str) -> Run | None:
    tried = sa.exists().where(attempt.c.run == run.c.id, attempt.c.task_id == task_id)
    return fetch_one(tx, Run, select(Run).where(run.c.dag_id == dag_id, tried).order_by(*NEWEST_FIRST).limit(1))


def attempts(tx: Transaction, key: int, task_id: str | None = None) -> dict[TaskKey, list[Attempt]]:
    """Each task's attempts, oldest first."""
    query = select(Attempt).where(attempt.c.run == key)
    if task_id is not None:
        query = query.where(attempt.c.task_id == task_id)
    found = defaultdict(list)
    for each in fetch(tx, Attempt, query.order_by(*attempt.primary_key)):
        found[TaskKey(each.run, each.task_id, each.map_index)].append(each)
    return dict(found)


def worst_instance(
    tx: Transaction, key: int, task_id: str | None = None, *, near: int = UNMAPPED, unfinished: bool = False
) -> TaskInstance | None:
    """The instance that says most about a task or a run: the one in the worst state, at index `near` if it can."""
    order = (
        [*_WAITING_WORST_FIRST, *_ENDED_WORST_FIRST]
        if unfinished
        else [*_ENDED_WORST_FIRST[:2], *_WAITING_WORST_FIRST, *_ENDED_WORST_FIRST[2:]]
    )
    query = select(TaskInstance).where(task_instance.c.run == key)
    query = query if task_id is None else query.where(task_instance.c.task_id == task_id)
    rank = sa.case(*((task_instance.c.state == state, place) for place, state in enumerate(order)), else_=len(order))
    query = query.order_by(rank, task_instance.c.map_index != near, task_instance.c.map_index, task_instance.c.task_id)
    return fetch_one(tx, TaskInstance, query.limit(1))


def waiting_with_reason(
    tx: Transaction, keys: Collection[int], whys: Collection[ReasonCode], limit: int
) -> list[TaskInstance]:
    """Unfinished tasks of some runs, the oldest run's first."""
    reason = sa.type_coerce(task_instance.c.reason, sa.Text)
    query = select(TaskInstance).where(
        among(task_instance.c.run, keys), task_instance.c.state.in_(_WAITING_WORST_FIRST)
    )
    query = query.where(sa.or_(*(reason.startswith(f'{{"why":"{why}"', autoescape=True) for why in whys)))
    return fetch(tx, TaskInstance, query.order_by(*task_instance.primary_key).limit(limit))


def instances_holding_slots(tx: Transaction) -> list[tuple[Run, TaskInstance]]:
    """Tasks that have a process, or that keep the place of one while they wait."""
    found = []
    for table, holds in ((launch, sa.true()), (wait, wait.c.keeps_place)):
        # Naming the runs keeps the database from reading every task to find these few.
        query = select(TaskInstance).where(task_instance.c.run.in_(sa.select(table.c.run).correlate(None)))
        found += fetch(tx, TaskInstance, query.where(sa.exists().where(_same_task(table), holds)))
    return _with_their_runs(tx, {task.key: task for task in found}.values())


def instances_in_states(tx: Transaction, states: Collection[TaskState]) -> list[tuple[Run, TaskInstance]]:
    """Of every run, so ask only for states that tasks pass through."""
    return _with_their_runs(tx, fetch(tx, TaskInstance, select(TaskInstance).where(task_instance.c.state.in_(states))))


def last_attempts(tx: Transaction, of: Collection[TaskInstance]) -> dict[TaskKey, Attempt]:
    query = select(Attempt).where(among(attempt.c.run, {task.run for task in of}))
    query = query.where(among(attempt.c.task_id, {task.task_id for task in of}))
    query = query.where(among(attempt.c.map_index, {task.map_index for task in of})).order_by(attempt.c.try_number)
    return {TaskKey(each.run, each.task_id, each.map_index): each for each in fetch(tx, Attempt, query)}


def count_by_state(
    tx: Transaction, dag_id: str | None = None, states: Collection[RunState] = ()
) -> dict[tuple[str, RunState], int]:
    query = sa.select(run.c.dag_id, run.c.state, sa.func.count()).group_by(run.c.dag_id, run.c.state)
    query = query.where(run.c.state.in_(states)) if states else query
    found = tx.execute(query if dag_id is None else query.where(run.c.dag_id == dag_id))
    return {(name, state): count for name, state, count in found}


def latest_by_dag(tx: Transaction, how_many: int = 1, dag_ids: Collection[str] | None = None) -> dict[str, list[Run]]:
    """For each DAG, oldest first."""
    newest = sa.select(run.c.id).where(run.c.dag_id == dag.c.dag_id).order_by(*NEWEST_FIRST).limit(1)
    # A subquery for each place is the one form that every database answers from the index.
    query = sa.select(dag.c.dag_id, *(newest.offset(place).scalar_subquery() for place in range(how_many)))
    rows = tx.execute(query if dag_ids is None else query.where(among(dag.c.dag_id, dag_ids)))
    keys = [key for row in rows for key in row[1:] if key is not None]
    latest = [each for some in batched(keys) for each in fetch(tx, Run, select(Run).where(run.c.id.in_(some)))]
    found = defaultdict(list)
    for each in sorted(latest, key=lambda each: (each.dag_id, each.run_after, each.id)):
        found[each.dag_id].append(each)
    return dict(found)


def of_backfill(tx: Transaction, key: int, states: Collection[RunState]) -> list[Run]:
    return fetch(tx, Run, select(Run).where(run.c.backfill == key, run.c.state.in_(states)).order_by(run.c.id))


def launches(tx: Transaction, key: int) -> list[Launch]:
    return fetch(tx, Launch, select(Launch).where(launch.c.run == key).order_by(launch.c.task_id, launch.c.map_index))


def waits(tx: Transaction, key: int) -> list[Wait]:
    return fetch(tx, Wait, select(Wait).where(wait.c.run == key).order_by(wait.c.task_id, wait.c.map_index))


def waits_in_state(tx: Transaction, state: TaskState) -> list[Wait]:
    query = select(Wait).join_from(wait, task_instance, _same_task(wait)).where(task_instance.c.state == state)
    return fetch(tx, Wait, query.order_by(wait.c.created_at, *task_instance.primary_key))


def _same_task(table: sa.Table) -> sa.ColumnElement[bool]:
    return sa.and_(*(table.c[name] == task_instance.c[name] for name in TaskKey._fields))


def _with_their_runs(tx: Transaction, some: Collection[TaskInstance]) -> list[tuple[Run, TaskInstance]]:
    owners = fetch(tx, Run, select(Run).where(among(run.c.id, {task.run for task in some})))
    by_key = {owner.id: owner for owner in owners}
    return [(by_key[task.run], task) for task in sorted(some, key=lambda task: task.key)]


_TASK = [rendering.c[name] == sa.bindparam(name) for name in TaskKey._fields]
_DELETE, _INSERT, _SELECT = (
    rendering.delete().where(*_TASK),
    rendering.insert(),
    sa.select(rendering.c.content).where(*_TASK),
)


def put_rendering(tx: Transaction, task: TaskKey, content: Rendering) -> None:
    tx.execute(_DELETE, task._asdict())
    tx.execute(_INSERT, task._asdict() | {"content": content})


def get_rendering(tx: Transaction, task: TaskKey) -> Rendering | None:
    content = tx.scalar(_SELECT, task._asdict())
    return content if isinstance(content, Rendering) else None


def claim_scratch_folder(tx: Transaction, run: int, root: str) -> str:
    """The same place for as long as the run exists, even if `root` changes."""
    if not (location := tx.scalar(sa.select(scratch.c.location).where(scratch.c.run == run))):
        name = uuid.uuid4().hex  # Not the run's id, which another home with the same root may have too.
        tx.execute(scratch.insert().values(id=name, run=run, location=(location := f"{root}/{name}")))
    return object_storage.resolve(home_of(tx), location)


def release_scratch_folders(tx: Transaction) -> None:
    tx.execute(scratch.update().values(run=None))
