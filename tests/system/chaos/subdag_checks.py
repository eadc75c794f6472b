"""Invariants of SubDAGs."""

from system.chaos.invariants import require
from system.chaos.snapshot import spec_of


def check(commit):
    after = commit.after
    for dag in after.dags.values():
        parent = spec_of(dag).parent
        if parent:
            require(dag.paused == after.dags[parent.dag_id].paused, "a SubDAG is paused with its parent", dag.dag_id)
    for run in commit.runs:
        parent = spec_of(after.dags[run.dag_id]).parent
        if parent and run.id not in commit.before.runs:
            parent_run = after.run_on(parent.dag_id, run.logical_date)
            require(parent_run and parent_run.run_id == run.run_id, "a SubDAG's run has its parent's id and date", run)
            tasks = commit.before.instances[parent_run.id, parent.task_id]
            require(any(task.state in ("queued", "running") for task in tasks), "only its task starts a SubDAG", run)
