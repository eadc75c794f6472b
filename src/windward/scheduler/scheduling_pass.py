"""The part of a step that follows its messages: fire timers, schedule DAGs, and launch whatever may start."""

from collections.abc import Callable
from typing import Any

from windward.engine import deadlines, state as engine
from windward.engine.run import try_schedule
from windward.engine.trigger_rules import only_waits_for_other_runs
from windward.model.records import AssetCursor
from windward.protocol.jobs import Stop
from windward.scheduler import backfills, callbacks, custom_timetables, launches, runs, tasks, waits
from windward.scheduler.assets import filters, watchers
from windward.scheduler.messages import RunnerCall
from windward.scheduler.state import CallKind
from windward.scheduler.step import Step

#: Limits the size of a commit when many DAGs are due at once, as at midnight, so that other work is not blocked.
MAX_DAGS_PER_STEP = 250

_EFFECT_HANDLERS: dict[type, Callable[[Step, Any], object]] = {
    engine.TaskReady: lambda step, effect: tasks.on_task_ready(step, effect.task),
    engine.TaskFinished: lambda step, effect: tasks.on_task_finished(step, effect.task),
    engine.AttemptAborted: lambda step, effect: step.state.limits.update(effect.task),
    engine.CheckPreviousRun: lambda step, effect: tasks.check_depends_on_past(step, effect.task),
    engine.RunFinished: lambda step, effect: runs.on_run_finished(step, effect.run),
    engine.SetTimer: lambda step, effect: step.state.timers.set(effect.key, effect.when),
    engine.WaitRemoved: lambda step, effect: waits.unregister(step, effect.wait),
    engine.CallbackQueued: lambda step, effect: callbacks.register(step, effect.callback),
    engine.OfferWithdrawn: lambda step, effect: tasks.close_launch(step, effect.launch),
    Stop: launches.stop,
}

#: For each kind of runner call, the function that builds its job. It returns None if there is nothing to evaluate.
_CALL_BUILDERS: dict[CallKind, Callable[[Step, str], RunnerCall | None]] = {
    CallKind.TIMETABLE: custom_timetables.build_call,
    CallKind.EVENT_FILTER: filters.build_call,
}


def apply_effects(step: Step) -> None:
    """Handle the engine's effects in order, including any that those cause."""
    pending = step.effects.pending
    while pending:
        effect = pending.popleft()
        _EFFECT_HANDLERS[type(effect)](step, effect)


def run_pass(step: Step) -> None:
    """Do all that is due: fire timers, create and start runs, end waits, and launch tasks, callbacks and triggers."""
    state = step.state
    _fire_timers(step)
    apply_effects(step)
    for dag_id in state.dirty_dags.take(MAX_DAGS_PER_STEP):
        _schedule_dag(step, dag_id)
        apply_effects(step)
    waits.check_changed(step)
    apply_effects(step)
    for dag_id, blockers in state.runs.blockers.items():
        if any(map(only_waits_for_other_runs, blockers)):
            step.mark_dirty(dag_id)
    # If runs ended immediately, create their successors in the next step, so that a long catch-up is not one commit.
    state.dirty_dags.defer()
    tasks.launch_ready(step)
    callbacks.launch_pending(step)
    waits.start_triggers(step)
    watchers.start_and_stop(step)
    _start_runner_calls(step)


def _fire_timers(step: Step) -> None:
    for key in list(step.state.timers.pop_due(step.now)):
        if isinstance(key, engine.ActiveInstance):
            try_schedule(step.effects, key)
        elif isinstance(key, engine.ActiveRun):
            deadlines.fire_due(step.effects, key)
        elif isinstance(key, AssetCursor):
            step.state.runner_calls.request(CallKind.EVENT_FILTER, key.id)
        elif isinstance(key, str):
            step.mark_dirty(key)
        else:
            step.state.watchers.is_stale = True


def _schedule_dag(step: Step, dag_id: str) -> None:
    """Create the DAG's due runs, start its queued ones, and set a timer for when more will be due."""
    dag = step.state.dags.get(dag_id)
    if not dag:  # It has been deleted.
        return
    if step.state.bulk.holds(dag_id) or dag.is_being_deleted:
        runs.hold_queued_runs(step, dag)
        return
    due_times = runs.create_due_runs(step, dag)
    backfills.advance(step, dag)
    due_times += runs.start_queued_runs(step, dag)
    if due_times:
        step.state.timers.set(dag_id, min(due_times))


def _start_runner_calls(step: Step) -> None:
    calls = step.state.runner_calls
    for kind, key in calls.take_startable():
        if job := _CALL_BUILDERS[kind](step, key):
            calls.running.add((kind, key))
            step.actions.runner_calls.append(job)
