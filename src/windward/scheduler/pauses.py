"""Pauses and unpauses DAGs."""

from windward import timetables
from windward.model.records import Dag
from windward.protocol.commands import SetPaused
from windward.scheduler import backfills, runner_calls, runs
from windward.scheduler.step import Step


def set_paused(step: Step, command: SetPaused) -> None:
    for dag in [step.state.dag(dag_id) for dag_id in command.dag_ids]:
        if dag.paused and not command.paused:
            if command.catch_up != "as_specified":
                _skip_due_runs(step, dag, command)
            runs.plan_next_run(step, dag)
        if command.paused or dag.paused:
            backfills.follow_dag_pause(step, dag)
        step.changes.update(dag, paused=command.paused, pause_reason=None)
        step.state.to_consult[dag.dag_id] = None
        step.tend(dag.dag_id)


def _skip_due_runs(step: Step, dag: Dag, command: SetPaused) -> None:
    """Move the schedule past the runs that are due, or past all but the latest."""
    keep_latest, latest = command.catch_up == "latest", command.latest_due
    if not runner_calls.is_custom(dag):
        last = timetables.last_skipped(dag.spec.timing, dag.last_interval, step.now, keep_latest=keep_latest)
        step.changes.update(dag, last_interval=last)
    elif latest and (not dag.last_interval or latest.start > dag.last_interval.start):
        if keep_latest:
            runs.make_scheduled_run(step, dag, latest)
        step.changes.update(dag, last_interval=latest)
