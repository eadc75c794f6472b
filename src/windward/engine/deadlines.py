"""A run's deadlines, task SLAs and `dagrun_timeout`. They fire while the run is still late, not when it ends."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from windward.engine.run import postpone_timer, set_run_timer, time_out_run, timeout_at
from windward.engine.state import ActiveRun, Effects
from windward.model.records import Run
from windward.model.spec import DeadlineSpec
from windward.model.states import CallbackEvent, RunType


def due_times(deadlines: Iterable[DeadlineSpec], run: Run, durations: Sequence[timedelta]) -> dict[str, datetime]:
    """Return when each deadline of a new run fires. `durations` are those of the DAG's latest runs, newest first."""
    times = {}
    for deadline in deadlines:
        if reference := _reference_time(deadline, run, durations):
            times[deadline.name] = reference + deadline.after
    return times


def add(effects: Effects, run: ActiveRun, times: Mapping[str, datetime]) -> None:
    """Add deadlines whose times user code has computed."""
    effects.changes.update(run.record, alerts={**run.record.alerts, **times})
    set_run_timer(effects, run)


def fire_due(effects: Effects, run: ActiveRun) -> None:
    """Queue the callbacks of the deadlines that have passed, and fail the run if it has timed out."""
    if effects.awaits_results:
        postpone_timer(effects, run)
        return
    pending = run.record.alerts
    for deadline in run.graph.spec.alerts:
        if deadline.name in pending and pending[deadline.name] <= effects.now:
            _fire(effects, run, deadline)
    effects.changes.update(run.record, alerts={name: when for name, when in pending.items() if when > effects.now})
    timeout = timeout_at(run)
    if timeout and timeout <= effects.now:
        time_out_run(effects, run)
    else:
        set_run_timer(effects, run)


def _reference_time(deadline: DeadlineSpec, run: Run, durations: Sequence[timedelta]) -> datetime | None:
    if deadline.since == "average_end":
        min_runs, max_runs = deadline.runs
        recent = durations[:max_runs]
        if len(recent) < max(min_runs, 1):
            return None
        return run.queued_at + sum(recent, timedelta()) / len(recent)
    if deadline.since == "told":  # A custom reference: a runner computes it and reports it later.
        return None
    if deadline.task_ids and run.run_type is not RunType.SCHEDULED:  # SLAs apply only to scheduled runs.
        return None
    return deadline.moment or getattr(run, deadline.since)


def _fire(effects: Effects, run: ActiveRun, deadline: DeadlineSpec) -> None:
    if not deadline.task_ids:
        effects.enqueue_callback(CallbackEvent.DEADLINE, run, None, late=[deadline.name])
    late = [task for task in run.tasks_named(deadline.task_ids) if task.counts.pending or task.counts.failures]
    if late:
        first = next(iter(late[0].instances.values()))
        effects.enqueue_callback(CallbackEvent.SLA_MISS, run, first, late=[task.spec.task_id for task in late])
