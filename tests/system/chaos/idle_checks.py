"""Invariants that hold whenever the scheduler is idle."""

import json

from windward.queries import lookups, pool_usage

from system.chaos.invariants import require
from system.chaos.snapshot import why


def check_free_slots(world):
    """Check that a waiting task's reason and the web UI give the same number of free slots in a pool."""
    with world.store.read() as tx:
        pools = lookups.get_pools(tx, world.settings)
        usage = pool_usage.usage_by_pool(tx, pools)
    for task in world.stored.tasks.values():
        if why(task) == "pool_full":
            reason = json.loads(task.reason)
            shown = pool_usage.open_slots(pools[reason["subject"]], usage[reason["subject"]])
            require(reason.get("free", 0) == shown, "a pool's free slots are counted in one way", task, shown)


def check_no_deadlock(stored):
    """Check that, once no task can progress, only earlier runs keep a run queued."""
    dated = [run for run in stored.runs.values() if run.logical_date]
    for run in dated:
        if run.state == "queued" and why(run) in ("max_active_runs", "backfill_full"):
            running = [other for other in dated if other.dag_id == run.dag_id and other.state == "running"]
            earlier = [other for other in running if other.logical_date < run.logical_date]
            require(len(earlier) >= json.loads(run.reason)["limit"], "no run waits for one that waits for it", run)
