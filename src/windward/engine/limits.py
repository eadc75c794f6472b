"""The limits on how much runs at once. Each gives its own reason for holding a task back."""

from collections import Counter
from collections.abc import Hashable, Mapping

from windward.engine.planning import held_by_pause
from windward.engine.task import Task
from windward.model.reasons import Reason, Why
from windward.model.records import Backfill, Dag, Pool
from windward.model.spec import DEFAULT_POOL
from windward.settings.schema import Core


def counts_sleepers(name: str, pool: Pool | None) -> bool:
    return name != DEFAULT_POOL or bool(pool and pool.include_deferred)


class Limits:
    def __init__(
        self, core: Core, dags: Mapping[str, Dag], pools: Mapping[str, Pool], backfills: Mapping[str, Backfill]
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

    def take(self, task: Task, *, asleep: bool = False, stranded: bool = False) -> None:
        """Asleep, it keeps only what a DAG's author has limited on purpose: a named pool, or a limit that was given.

        Stranded on a queue with no worker, it must not keep the tasks of other queues from starting.
        """
        self.release(task)
        spec, run = task.spec, task.run.record
        claims: dict[Hashable, int] = {("task", run.dag_id, spec.task_id): 1, ("task", run.id, spec.task_id): 1}
        if not (asleep or stranded):
            claims["all"] = 1
        if not (asleep or stranded) or counts_sleepers(spec.pool, self._pools.get(spec.pool)):
            claims["pool", spec.pool] = spec.pool_slots
        if not asleep or self._dags[run.dag_id].spec.max_active_tasks is not None:
            claims |= {("dag", run.dag_id): 1, ("run", run.id): 1}
        if spec.sleeps and (task.launch or not asleep):
            claims["sleepers"] = 1
        self._claims[task] = claims
        self._used.update(claims)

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
                or (None if ("pool", task.spec.pool) in kept else self._pool(task))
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
        return task.run.record.id, spec.pool, spec.pool_slots, spec.sleeps, own, task in self._claims

    def _dag_state(self, task: Task) -> Reason | None:
        dag = self._dags[task.run.record.dag_id]
        if held_by_pause(task.run.record, dag, self._backfills.get(dag.dag_id)):
            return Reason(Why.PAUSED)
        if dag.problem:
            return Reason(Why.NO_CODE, detail=dag.problem)
        return Reason(Why.STOPPING) if self.stopping else self.disk_shortage

    def _pool(self, task: Task) -> Reason | None:
        name, wanted = task.spec.pool, task.spec.pool_slots
        if not (pool := self._pools.get(name)):
            return Reason(Why.POOL_MISSING, name)
        if pool.slots < 0 or self._used["pool", name] + wanted <= pool.slots:
            return None
        if wanted > pool.slots:
            return Reason(Why.POOL_TOO_SMALL, name, str(wanted), pool.slots)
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
        used = self._used[("dag", run.dag_id) if run.dialect.rules.max_active_tasks_spans_runs else ("run", run.id)]
        return Reason(Why.MAX_ACTIVE_TASKS, limit=limit) if used >= limit else None

    def _sleepers(self, task: Task) -> Reason | None:
        limit = self._core.max_sleeping_sensors
        return Reason(Why.SLEEPERS, limit=limit) if task.spec.sleeps and self._used["sleepers"] >= limit else None

    def _parallelism_left(self) -> Reason | None:
        return Reason(Why.PARALLELISM, limit=self._core.parallelism) if self.is_full else None
