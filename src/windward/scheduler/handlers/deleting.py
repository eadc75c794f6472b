"""Commands that remove history. Nothing that still has a process is removed."""

from msgspec.structs import replace

from windward.model.errors import ConflictError
from windward.model.phrases import Phrase
from windward.model.states import RunState
from windward.protocol.commands import DeleteDag, DeleteRun, Prune, Pruned
from windward.scheduler.reading import queries
from windward.scheduler.step import Step
from windward.store import history, runs, state_stores

#: Small enough that scheduling does not notice.
RUNS_PER_BATCH = 100


def delete_run(step: Step, command: DeleteRun) -> None:
    run = queries.run(step.flushed(), command.dag_id, command.run_id)
    if run.state is RunState.RUNNING or runs.launches(step.tx, run.id):
        raise ConflictError(
            Phrase("Run {run_id} is still running. Mark it failed first, and let its tasks stop.", run_id=run.run_id)
        )
    step.actions.stale_logs += history.delete_runs(step.tx, [run.id])
    step.start_afresh = True


def delete_dag(step: Step, command: DeleteDag) -> None:
    dag = queries.dag(step.flushed(), command.dag_id)
    if busy := [run for run in runs.live(step.tx) if run.dag_id == dag.dag_id and run.state is not RunState.QUEUED]:
        raise ConflictError(
            Phrase(
                "Run {run_id} of DAG {dag_id!r} is still running. Mark it failed first.",
                run_id=busy[0].run_id,
                dag_id=dag.dag_id,
            )
        )
    step.actions.stale_logs += history.delete_dag(step.tx, dag.dag_id)
    if not dag.removed_at:  # Found anew, it could start on its whole history at once.
        afresh = replace(dag, last_interval=None, next_interval=None, backlog=None)
        step.changes.add(replace(afresh, paused=True, pause_reason="it was deleted, but its file is still there"))
    step.start_afresh = True


def prune(step: Step, command: Prune) -> Pruned:
    old = history.prunable(step.flushed(), command.before, command.dag_ids, RUNS_PER_BATCH)
    logs = history.delete_runs(step.tx, old)
    if len(old) < RUNS_PER_BATCH and not command.dag_ids:
        history.delete_unused(step.tx, command.before)
        state_stores.delete_expired(step.tx, min(command.before, step.now))
    return Pruned(len(old), logs)
