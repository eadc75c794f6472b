"""Find the task instances that hold a pool's slots or count towards another limit, and those that wait for a pool."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from windward.engine import admission
from windward.model.reasons import ReasonCode
from windward.model.records import Launch, Pool, Run, TaskInstance, TaskKey
from windward.model.spec import mutated
from windward.model.states import SUSPENDED_STATES, TaskState
from windward.queries import lookups
from windward.store import runs
from windward.store.db import records
from windward.store.db.database import Transaction

_WAITS_FOR_POOL = (ReasonCode.POOL_FULL, ReasonCode.POOL_TOO_SMALL, ReasonCode.POOL_RESERVED)


@dataclass
class PoolUsage:
    """The task instances that hold a pool's slots, and those that wait for them."""

    holders: list[tuple[Run, TaskInstance]] = field(default_factory=list)
    waiters: list[tuple[Run, TaskInstance]] = field(default_factory=list)
    occupied: int = 0
    #: The slots that the pool's task instances hold or wait for, by their state.
    slots: Counter[TaskState] = field(default_factory=Counter)


class SlotHolder(NamedTuple):
    """A task instance that counts towards concurrency limits."""

    run: Run
    task: TaskInstance
    #: How much of each limit it uses, by the limit's key.
    claims: dict[Hashable, int]


def slot_holders(tx: Transaction, pools: Mapping[str, Pool]) -> list[SlotHolder]:
    """Return the task instances that count towards concurrency limits."""
    launched = {TaskKey(launch.run, launch.task_id, launch.map_index) for launch in records.fetch(tx, Launch)}
    holding = runs.instances_holding_slots(tx)
    dags = {dag_id: lookups.get_dag(tx, dag_id) for dag_id in {run.dag_id for run, _ in holding}}
    found = []
    for run, task in holding:
        spec = mutated(lookups.get_graph(tx, run.graph).tasks[task.task_id], task.mutation)
        # An instance with no launch is here because it keeps its slots while it waits.
        activity = admission.activity_of(task, has_launch=task.key in launched, holds_slots=True)
        assert activity
        claims = admission.usage_of(run, spec, activity, dags[run.dag_id], pools.get(spec.pool))
        found.append(SlotHolder(run, task, claims))
    return found


def blocking_holders(tx: Transaction, run: Run, task: TaskInstance) -> list[SlotHolder]:
    """Return the tasks that use up the limit which a scheduled task waits for."""
    key = admission.limit_key(task.reason, run, task.task_id) if task.reason else None
    if not key:
        return []
    pools = {pool.name: pool for pool in records.fetch(tx, Pool)}
    return [holder for holder in slot_holders(tx, pools) if key in holder.claims]


def usage_by_pool(tx: Transaction, pools: Mapping[str, Pool]) -> defaultdict[str, PoolUsage]:
    """Return the usage of each pool, by its name."""
    usage: defaultdict[str, PoolUsage] = defaultdict(PoolUsage)
    found = {holder.task.key: holder for holder in slot_holders(tx, pools)}
    for run, task in runs.instances_in_states(tx, [TaskState.SCHEDULED, *SUSPENDED_STATES]):
        found.setdefault(task.key, SlotHolder(run, task, {}))
    for run, task, claims in found.values():
        spec = mutated(lookups.get_graph(tx, run.graph).tasks[task.task_id], task.mutation)
        pool, held = usage[spec.pool], claims.get(admission.pool_key(spec.pool), 0)
        # As in Airflow's API, the running and queued slots are a part of the occupied ones.
        if held or task.state not in (TaskState.RUNNING, TaskState.QUEUED):
            pool.slots[task.state] += spec.pool_slots
        if held:
            pool.holders.append((run, task))
            pool.occupied += held
        elif task.reason and task.reason.code in _WAITS_FOR_POOL:
            pool.waiters.append((run, task))
    return usage


def open_slots(pool: Pool, usage: PoolUsage) -> int:
    """Return how many of a pool's slots are free, or -1 if it has no limit."""
    return -1 if pool.slots < 0 else max(pool.slots - usage.occupied, 0)
