"""The limits on how much runs at once. Each gives its own reason for holding a task back."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from enum import Enum, auto

from windward.engine.planning import backfill_of, held_by_pause
from windward.engine.task import Task
from windward.model.reasons import Reason, Why
from windward.model.records import Backfill, Dag, Pool, Run, TaskInstance
from windward.model.spec import DEFAULT_POOL, TaskSpec
from windward.settings.schema import Core


class Activity(Enum):
    """What a task that takes up room is doing."""

    #: It has a process, or is about to get one.
    WORKING = auto()
    #: It is a sensor whose process sleeps between pokes.
    SLEEPING = auto()
    #: It waits without a process, and keeps its place.
    SUSPENDED = auto()
    #: It is on a queue that no worker serves.
    NO_WORKER = auto()


def activity_of(task: TaskInstance, *, has_launch: bool, keeps_place: bool) -> Activity | None:
    """Return what the task is doing, or None if it takes up no room."""
    if not has_launch:
        return Activity.SUSPENDED if keeps_place else None
    why = task.reason.code if task.reason else None
    if why is Why.ASLEEP:
        return Activity.SLEEPING
    return Activity.NO_WORKER if why is Why.NO_WORKER else Activity.WORKING


def claims_of(run: Run, spec: TaskSpec, activity: Activity, dag: Dag, pool: Pool | None) -> dict[Hashable, int]:
    """Return how much of each limit a task uses. The scheduler and everything that shows usage count with this.

    A task that is not working keeps only what a DAG's author has limited on purpose: a named pool, or a limit that
    was given. One with no worker also keeps its place in its own DAG.
    """
    claims: dict[Hashable, int] = {("task", run.dag_id, spec.task_id): 1, ("task", run.id, spec.task_id): 1}
    is_working = activity is Activity.WORKING
    if is_working:
        claims["all"] = 1
    if is_working or spec.pool != DEFAULT_POOL or (pool and pool.include_deferred):
        claims[pool_key(spec.pool)] = spec.pool_slots
    if is_working or activity is Activity.NO_WORKER or dag.spec.max_active_tasks is not None:
        claims |= {("dag", run.dag_id): 1, ("run", run.id): 1}
    if spec.is_poke_sensor and activity is not Activity.SUSPENDED:
        claims["sleepers"] = 1
    return claims


def pool_key(name: str) -> Hashable:
    return "pool", name


def limit_key(reason: Reason, run: Run, task_id: str) -> Hashable | None:
    """Return the key, in the result of `claims_of`, of the limit that a waiting task has reached."""
    keys: dict[Why, Hashable] = {
        Why.POOL_FULL: pool_key(reason.subject),
        Why.PARALLELISM: "all",
        Why.MAX_ACTIVE_TASKS: _max_active_tasks_key(run),
        Why.MAX_ACTIVE_TIS_PER_DAG: ("task", run.dag_id, task_id),
        Why.MAX_ACTIVE_TIS_PER_DAGRUN: ("task", run.id, task_id),
        Why.SLEEPERS: "sleepers",
    }
    return keys.get(reason.code)


def _max_active_tasks_key(run: Run) -> Hashable:
    return ("dag", run.dag_id) if run.dialect.rules.max_active_tasks_spans_runs else ("run", run.id)


class Limits:
    def __init__(
        self, core: Core, dags: Mapping[str, Dag], pools: Mapping[str, Pool], backfills: Mapping[int, Backfill]
    ) -> None:
        self.stopping = False
        self.disk_shortage: Reason | None = None
        self._core = core
        self._dags = dags
        self._pools = pools
        self._backfills = backfills
        self._used: Counter[Hashable] = Counter()
        self._claims: dict[Task, dict[Hashable, int]] = {}

    @property
    def is_full(self) -> bool:
        return self._used["all"] >= self._core.parallelism

    def take(self, task: Task, activity: Activity = Activity.WORKING) -> None:
        """Count the task under each limit that it uses, in place of what it held before."""
        self.release(task)
        spec, run = task.spec, task.run.record
        claims = claims_of(run, spec, activity, self._dags[run.dag_id], self._pools.get(spec.pool))
        if pool_key(spec.pool) in claims:
            claims["share", run.dag_id, spec.pool] = spec.pool_slots
            if activity is Activity.WORKING and self.in_backfill(task):
                claims["backfills", spec.pool] = spec.pool_slots
        self._claims[task] = claims
        self._used.update(claims)

    def update(self, task: Task) -> None:
        """Have the task hold what its state calls for."""
        keeps_place = task.wait is not None and task.wait.keeps_place
        if activity := activity_of(task.record, has_launch=task.launch is not None, keeps_place=keeps_place):
            self.take(task, activity)
        else:
            self.release(task)

    def update_all(self, matches: Callable[[Task], bool]) -> None:
        """Count some tasks again, after a change to their pool or their DAG."""
        for task in list(filter(matches, self._claims)):
            self.update(task)

    def slots_held(self, dag_id: str, pool: str) -> int:
        return self._used.get(("share", dag_id, pool), 0)

    def holds_pool_slots(self, task: Task) -> bool:
        return pool_key(task.spec.pool) in self._claims.get(task, ())

    def in_backfill(self, task: Task) -> bool:
        run = task.run.record
        return backfill_of(run, self._backfills) is not None

    def fits_without_backfills(self, task: Task) -> bool:
        """Return whether its pool will have room for it once the working tasks of backfills have ended."""
        name = task.spec.pool
        others = self._used[pool_key(name)] - self._used["backfills", name]
        return others + task.spec.pool_slots <= self._pools[name].slots

    def release(self, task: Task) -> None:
        for key, amount in self._claims.pop(task, {}).items():
            self._used[key] -= amount
            if not self._used[key]:
                del self._used[key]

    def obstacle(self, task: Task) -> Reason | None:
        """What keeps the task from starting now. Those that need a person come first."""
        if kept := self._claims.get(task):  # While it waited. It needs only what it gave up.
            return (
                self._dag_state(task)
                or (None if pool_key(task.spec.pool) in kept else self._pool(task))
                or (None if ("run", task.run.record.id) in kept else self._max_active_tasks(task))
                or self._parallelism_left()
            )
        return (
            self._dag_state(task)
            or self._pool(task)
            or self._task_limits(task)
            or self._max_active_tasks(task)
            or self._sleepers(task)
            or self._parallelism_left()
        )

    def lane_of(self, task: Task) -> Hashable:
        """Tasks in one lane meet the same limits, so where one must wait all must."""
        spec = task.spec
        has_own_limit = spec.max_active_per_dag is not None or spec.max_active_per_run is not None
        own = spec.task_id if has_own_limit else None
        return task.run.record.id, spec.pool, spec.pool_slots, spec.is_poke_sensor, own, task in self._claims

    def _dag_state(self, task: Task) -> Reason | None:
        dag = self._dags[task.run.record.dag_id]
        if held_by_pause(task.run.record, dag, backfill_of(task.run.record, self._backfills)):
            return Reason(Why.PAUSED)
        if dag.problem:
            return Reason(Why.NO_CODE, detail=dag.problem)
        return Reason(Why.STOPPING) if self.stopping else self.disk_shortage

    def _pool(self, task: Task) -> Reason | None:
        name, wanted = task.spec.pool, task.spec.pool_slots
        if not (pool := self._pools.get(name)):
            return Reason(Why.POOL_MISSING, name)
        free = pool.slots - self._used[pool_key(name)]
        if pool.slots < 0 or wanted <= free:
            return None
        if wanted > pool.slots:
            return Reason(Why.POOL_TOO_SMALL, name, str(wanted), pool.slots)
        if free > 0:
            return Reason(Why.POOL_FULL, name, str(wanted), pool.slots, free=free)
        return Reason(Why.POOL_FULL, name, limit=pool.slots)

    def _task_limits(self, task: Task) -> Reason | None:
        spec, run = task.spec, task.run.record
        per_dag, per_run = spec.max_active_per_dag, spec.max_active_per_run
        if per_dag is not None and self._used["task", run.dag_id, spec.task_id] >= per_dag:
            return Reason(Why.MAX_ACTIVE_TIS_PER_DAG, limit=per_dag)
        if per_run is not None and self._used["task", run.id, spec.task_id] >= per_run:
            return Reason(Why.MAX_ACTIVE_TIS_PER_DAGRUN, limit=per_run)
        return None

    def _max_active_tasks(self, task: Task) -> Reason | None:
        run = task.run.record
        given = self._dags[run.dag_id].spec.max_active_tasks
        limit = self._core.max_active_tasks_per_dag if given is None else given
        used = self._used[_max_active_tasks_key(run)]
        return Reason(Why.MAX_ACTIVE_TASKS, limit=limit) if used >= limit else None

    def _sleepers(self, task: Task) -> Reason | None:
        limit = self._core.max_sleeping_sensors
        return (
            Reason(Why.SLEEPERS, limit=limit) if task.spec.is_poke_sensor and self._used["sleepers"] >= limit else None
        )

    def _parallelism_left(self) -> Reason | None:
        return Reason(Why.PARALLELISM, limit=self._core.parallelism) if self.is_full else None
