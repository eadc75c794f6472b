"""The limits on how much runs at once. Each gives its own reason for holding a task back."""

from collections import Counter
from collections.abc import Hashable, Mapping

from windward.engine.task import Task
from windward.model.reasons import Reason, Why
from windward.model.records import Dag, Pool


class Limits:
    def __init__(self, parallelism: int, dags: Mapping[str, Dag], pools: Mapping[str, Pool]) -> None:
        self.stopping = False
        self._parallelism = parallelism
        self._dags = dags
        self._pools = pools
        self._used: Counter[Hashable] = Counter()

    def take(self, task: Task) -> None:
        self._used.update(_claims(task))

    def release(self, task: Task) -> None:
        for key, amount in _claims(task).items():
            self._used[key] -= amount
            if not self._used[key]:
                del self._used[key]

    def obstacle(self, task: Task) -> Reason | None:
        """What keeps the task from starting now. Those that need a person come first."""
        return (
            self._dag_state(task)
            or self._pool(task)
            or self._task_limits(task)
            or self._max_active_tasks(task)
            or self._parallelism_left()
        )

    def _dag_state(self, task: Task) -> Reason | None:
        dag = self._dags[task.run.record.dag_id]
        if dag.paused:
            return Reason(Why.PAUSED)
        if dag.problem:
            return Reason(Why.NO_CODE, detail=dag.problem)
        return Reason(Why.STOPPING) if self.stopping else None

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
        limit = self._dags[run.dag_id].spec.max_active_tasks
        used = (
            self._used["dag", run.dag_id]
            if run.dialect.rules.max_active_tasks_spans_runs
            else self._used["run", run.id]
        )
        return Reason(Why.MAX_ACTIVE_TASKS, limit=limit) if used >= limit else None

    def _parallelism_left(self) -> Reason | None:
        return Reason(Why.PARALLELISM, limit=self._parallelism) if self._used["all"] >= self._parallelism else None


def lane_of(task: Task) -> Hashable:
    """Tasks in one lane meet the same limits, so where one must wait all must."""
    spec = task.spec
    has_own_limit = spec.max_active_per_dag is not None or spec.max_active_per_run is not None
    return task.run.record.id, spec.pool, spec.pool_slots, spec.task_id if has_own_limit else None


def _claims(task: Task) -> dict[Hashable, int]:
    spec, run = task.spec, task.run.record
    return {
        "all": 1,
        ("pool", spec.pool): spec.pool_slots,
        ("dag", run.dag_id): 1,
        ("run", run.id): 1,
        ("task", run.dag_id, spec.task_id): 1,
        ("task", run.id, spec.task_id): 1,
    }
