"""Which tasks take up a pool's slots, and which wait for them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from windward.engine.limits import counts_sleepers
from windward.model.reasons import Why
from windward.model.records import Pool, Run, TaskInstance
from windward.model.states import SUSPENDED, TaskState
from windward.scheduler.reading import graphs
from windward.store import runs
from windward.store.database import Transaction


@dataclass
class Usage:
    holders: list[tuple[Run, TaskInstance]] = field(default_factory=list)
    waiters: list[tuple[Run, TaskInstance]] = field(default_factory=list)
    occupied: int = 0
    #: What the pool's tasks have or want, by their state.
    slots: Counter[TaskState] = field(default_factory=Counter)


def holders(tx: Transaction) -> list[tuple[Run, TaskInstance, str]]:
    """The tasks that take up room, each with its pool."""
    return [(run, task, graphs.named(tx, run.graph).tasks[task.task_id].pool) for run, task in runs.holding_places(tx)]


def of_pools(tx: Transaction, pools: Mapping[str, Pool]) -> defaultdict[str, Usage]:
    usage: defaultdict[str, Usage] = defaultdict(Usage)
    holding = {task.key: (run, task) for run, task in runs.holding_places(tx)}
    others = runs.tasks_in(tx, [TaskState.SCHEDULED, *SUSPENDED])
    for run, task in (holding | {task.key: (run, task) for run, task in others}).values():
        spec = graphs.named(tx, run.graph).tasks[task.task_id]
        pool = usage[spec.pool]
        pool.slots[task.state] += spec.pool_slots
        asleep = task.state in SUSPENDED or (task.state is TaskState.RUNNING and task.reason)
        if task.key in holding and (not asleep or counts_sleepers(spec.pool, pools.get(spec.pool))):
            pool.holders.append((run, task))
            pool.occupied += spec.pool_slots
        elif task.reason and task.reason.why in (Why.POOL_FULL, Why.POOL_TOO_SMALL):
            pool.waiters.append((run, task))
    return usage


def open_slots(pool: Pool, usage: Usage) -> int:
    """-1 if it has no limit."""
    return -1 if pool.slots < 0 else max(pool.slots - usage.occupied, 0)
