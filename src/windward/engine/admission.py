"""Counts the slots that tasks use, under pools and the other concurrency limits, and says which limit blocks a task."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from windward.engine.run_creation import backfill_of, is_blocked_by_pause
from windward.engine.state import ActiveInstance
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag, Pool, Run, TaskInstance
from windward.model.spec import DEFAULT_POOL, TaskSpec
from windward.settings.schema import Core

_PARALLELISM_KEY = "parallelism"
_SENSORS_KEY = "sleeping sensors"


class Activity(Enum):
    """What a task instance that counts against a limit is doing."""

    #: It has a process, or is about to get one.
    WORKING = auto()
    #: It is a sensor whose process sleeps between pokes.
    SLEEPING = auto()
    #: It waits without a process, and keeps its slots.
    SUSPENDED = auto()
    #: It is on a queue that no worker serves.
    NO_WORKER = auto()


def activity_of(task: TaskInstance, *, has_launch: bool, holds_slots: bool) -> Activity | None:
    """Return what the task instance is doing, or None if it counts against no limit."""
    if not has_launch:
        return Activity.SUSPENDED if holds_slots else None
    code = task.reason.code if task.reason else None
    if code is ReasonCode.SENSOR_SLEEPING:
        return Activity.SLEEPING
    return Activity.NO_WORKER if code is ReasonCode.NO_WORKER else Activity.WORKING


def usage_of(run: Run, spec: TaskSpec, activity: Activity, dag: Dag, pool: Pool | None) -> dict[Hashable, int]:
    """Return how many slots a task instance uses under each limit, for both scheduling and the displays of usage.

    A sleeping or suspended task is exempt from `parallelism`, the default pool (unless `include_deferred`) and a
    default `max_active_tasks`. A task on a queue with no worker is exempt from only the first two.
    """
    usage: dict[Hashable, int] = {("task", run.dag_id, spec.task_id): 1, ("task", run.id, spec.task_id): 1}
    is_working = activity is Activity.WORKING
    if is_working:
        usage[_PARALLELISM_KEY] = 1
    if is_working or spec.pool != DEFAULT_POOL or (pool and pool.include_deferred):
        usage[pool_key(spec.pool)] = spec.pool_slots
    if is_working or activity is Activity.NO_WORKER or dag.spec.max_active_tasks is not None:
        usage |= {("dag", run.dag_id): 1, ("run", run.id): 1}
    if spec.is_poke_sensor and activity is not Activity.SUSPENDED:
        usage[_SENSORS_KEY] = 1
    return usage


def pool_key(name: str) -> Hashable:
    """Return the key of a pool in the result of `usage_of`."""
    return "pool", name


def limit_key(reason: Reason, run: Run, task_id: str) -> Hashable | None:
    """Return the key, in the result of `usage_of`, of the limit that a waiting task has reached."""
    keys: dict[ReasonCode, Hashable] = {
        ReasonCode.POOL_FULL: pool_key(reason.subject),
        ReasonCode.PARALLELISM: _PARALLELISM_KEY,
        ReasonCode.MAX_ACTIVE_TASKS: _max_active_tasks_key(run),
        ReasonCode.MAX_ACTIVE_TIS_PER_DAG: ("task", run.dag_id, task_id),
        ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN: ("task", run.id, task_id),
        ReasonCode.MAX_SLEEPING_SENSORS: _SENSORS_KEY,
    }
    return keys.get(reason.code)


def _max_active_tasks_key(run: Run) -> Hashable:
    return ("dag", run.dag_id) if run.dialect.rules.max_active_tasks_spans_runs else ("run", run.id)


@dataclass(eq=False, repr=False)
class Limits:
    """Counts the slots in use under every concurrency limit, and says which limit blocks a task."""

    _core: Core
    _dags: Mapping[str, Dag]
    _pools: Mapping[str, Pool]
    _backfills: Mapping[int, Backfill]
    #: While either is set, no task starts.
    stopping: bool = False
    disk_shortage: Reason | None = None
    _used: Counter[Hashable] = field(default_factory=Counter)
    _held: dict[ActiveInstance, dict[Hashable, int]] = field(default_factory=dict)
    _changed_dags: set[str] = field(default_factory=set)

    @property
    def stop_reason(self) -> Reason | None:
        """Why no task at all may start, whatever the slots in use."""
        return Reason(ReasonCode.STOPPING) if self.stopping else self.disk_shortage

    @property
    def has_backfills(self) -> bool:
        return bool(self._backfills)

    @property
    def is_full(self) -> bool:
        """Whether `[core] parallelism` has been reached."""
        return self._used[_PARALLELISM_KEY] >= self._core.parallelism

    def acquire(self, task: ActiveInstance, activity: Activity = Activity.WORKING) -> None:
        """Reserve the task's slots under each limit, in place of any that it held before."""
        self._release(task)
        spec, run = task.spec, task.run.record
        usage = usage_of(run, spec, activity, self._dags[run.dag_id], self._pools.get(spec.pool))
        if pool_key(spec.pool) in usage:
            usage["share", run.dag_id, spec.pool] = spec.pool_slots
            if activity is Activity.WORKING and self.in_backfill(task):
                usage["backfills", spec.pool] = spec.pool_slots
        self._held[task] = usage
        self._used.update(usage)

    def update(self, task: ActiveInstance) -> None:
        """Reserve or release the task's slots to match what it is doing now."""
        holds_slots = task.wait is not None and task.wait.holds_slots
        if activity := activity_of(task.record, has_launch=task.launch is not None, holds_slots=holds_slots):
            self.acquire(task, activity)
        else:
            self._release(task)

    def update_all(self, matches: Callable[[ActiveInstance], bool]) -> None:
        """Update the matching tasks that hold slots, after a change to their pool or their DAG."""
        for task in list(filter(matches, self._held)):
            self.update(task)

    def take_changed_dags(self) -> set[str]:
        """Return the ids of the DAGs whose tasks have taken or released slots since the last call."""
        changed, self._changed_dags = self._changed_dags, set()
        return changed

    def holds(self, task: ActiveInstance) -> bool:
        return task in self._held

    def slots_held(self, dag_id: str, pool: str) -> int:
        return self._used.get(("share", dag_id, pool), 0)

    def holds_pool_slots(self, task: ActiveInstance) -> bool:
        return pool_key(task.spec.pool) in self._held.get(task, ())

    def in_backfill(self, task: ActiveInstance) -> bool:
        return backfill_of(task.run.record, self._backfills) is not None

    def fits_without_backfills(self, task: ActiveInstance) -> bool:
        """Return whether the task's pool will have room for it once the working tasks of backfills have ended."""
        name = task.spec.pool
        used_by_others = self._used[pool_key(name)] - self._used["backfills", name]
        return used_by_others + task.spec.pool_slots <= self._pools[name].slots

    def blocking_reason(self, task: ActiveInstance) -> Reason | None:
        """Return why the task cannot start now, or None if it can. Reasons that need a user's action come first."""
        if held := self._held.get(task):  # A resuming task needs only the slots that it released.
            return (
                self._check_dag(task)
                or (None if pool_key(task.spec.pool) in held else self._check_pool(task))
                or (None if ("run", task.run.record.id) in held else self._check_max_active_tasks(task))
                or self._check_parallelism()
            )
        return (
            self._check_dag(task)
            or self._check_pool(task)
            or self._check_task_limits(task)
            or self._check_max_active_tasks(task)
            or self._check_sleeping_sensors(task)
            or self._check_parallelism()
        )

    def blocks_whole_dag(self, dag_id: str) -> bool:
        """Return whether none of the DAG's tasks can start until the DAG or one of its backfills changes."""
        dag = self._dags[dag_id]
        if dag.paused and not dag.problem and not dag.spec.parent:
            return not any(other.despite_pause and other.dag_id == dag_id for other in self._backfills.values())
        return bool(dag.problem)

    def _release(self, task: ActiveInstance) -> None:
        self._changed_dags.add(task.run.record.dag_id)
        for key, amount in self._held.pop(task, {}).items():
            self._used[key] -= amount
            if not self._used[key]:
                del self._used[key]

    def _check_dag(self, task: ActiveInstance) -> Reason | None:
        run = task.run.record
        dag = self._dags[run.dag_id]
        if is_blocked_by_pause(run, dag, backfill_of(run, self._backfills)):
            return Reason(ReasonCode.PAUSED)
        if dag.problem:
            return Reason(ReasonCode.DAG_BROKEN, detail=dag.problem)
        return self.stop_reason

    def _check_pool(self, task: ActiveInstance) -> Reason | None:
        name, needed = task.spec.pool, task.spec.pool_slots
        pool = self._pools.get(name)
        if not pool:
            return Reason(ReasonCode.POOL_MISSING, name)
        free = pool.slots - self._used[pool_key(name)]
        if pool.slots < 0 or needed <= free:
            return None
        if needed > pool.slots:
            return Reason(ReasonCode.POOL_TOO_SMALL, name, str(needed), pool.slots)
        if free > 0:
            return Reason(ReasonCode.POOL_FULL, name, str(needed), pool.slots, free=free)
        return Reason(ReasonCode.POOL_FULL, name, limit=pool.slots)

    def _check_task_limits(self, task: ActiveInstance) -> Reason | None:
        spec, run = task.spec, task.run.record
        per_dag, per_run = spec.max_active_per_dag, spec.max_active_per_run
        if per_dag is not None and self._used["task", run.dag_id, spec.task_id] >= per_dag:
            return Reason(ReasonCode.MAX_ACTIVE_TIS_PER_DAG, limit=per_dag)
        if per_run is not None and self._used["task", run.id, spec.task_id] >= per_run:
            return Reason(ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN, limit=per_run)
        return None

    def _check_max_active_tasks(self, task: ActiveInstance) -> Reason | None:
        run = task.run.record
        limit = self._dags[run.dag_id].spec.max_active_tasks
        if limit is None:
            limit = self._core.max_active_tasks_per_dag
        if self._used[_max_active_tasks_key(run)] >= limit:
            return Reason(ReasonCode.MAX_ACTIVE_TASKS, limit=limit)
        return None

    def _check_sleeping_sensors(self, task: ActiveInstance) -> Reason | None:
        limit = self._core.max_sleeping_sensors
        if task.spec.is_poke_sensor and self._used[_SENSORS_KEY] >= limit:
            return Reason(ReasonCode.MAX_SLEEPING_SENSORS, limit=limit)
        return None

    def _check_parallelism(self) -> Reason | None:
        return Reason(ReasonCode.PARALLELISM, limit=self._core.parallelism) if self.is_full else None
