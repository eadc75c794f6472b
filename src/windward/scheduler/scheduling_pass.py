"""The part of a step that follows its messages: fire timers, schedule DAGs, and launch whatever may start.

A pass that has much to do is spread over several steps, with messages in between. It launches tasks only after all its
other work, so tasks that fall due together compete for slots together, however many commits that takes.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from windward.engine import deadlines, state as engine
from windward.engine.run import try_schedule
from windward.engine.trigger_rules import only_waits_for_other_runs
from windward.model.records import AssetCursor, Dag
from windward.protocol.jobs import Stop
from windward.queries.task_api import run_info
from windward.scheduler import (
    backfills,
    callbacks,
    custom_timetables,
    event_stream,
    launches,
    mutations,
    runs,
    tasks,
    waits,
)
from windward.scheduler.assets import filters, watchers
from windward.scheduler.messages import RunnerCall
from windward.scheduler.state import CallKind, Pass, TimerKey
from windward.scheduler.step import Budget, Step

#: When many DAGs are due at once, as at midnight, tasks that are ready wait for only this many of them.
MAX_DAGS_PER_PASS = 250

_EFFECT_HANDLERS: dict[type, Callable[[Step, Any], object]] = {
    engine.TaskReady: lambda step, effect: mutations.on_task_ready(step, effect.task),
    engine.TaskFinished: lambda step, effect: tasks.on_task_finished(step, effect.task),
    engine.AttemptAborted: lambda step, effect: step.state.limits.update(effect.task),
    engine.CheckPreviousRun: tasks.check_depends_on_past,
    engine.RunStarted: lambda step, effect: event_stream.run_started(step, effect.run.record),
    engine.RunFinished: lambda step, effect: _on_run_finished(step, effect.run),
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
    CallKind.MUTATION: mutations.build_call,
}


def apply_effects(step: Step) -> None:
    """Handle the engine's effects in order, including any that those cause."""
    pending = step.effects.pending
    while pending:
        effect = pending.popleft()
        _EFFECT_HANDLERS[type(effect)](step, effect)


def _on_run_finished(step: Step, run: engine.ActiveRun) -> None:
    runs.on_run_finished(step, run)
    event_stream.run_ended(step, run.record)


def run_pass(step: Step) -> None:
    """Do one step's share of all that is due."""
    state = step.state
    current = state.unfinished_pass or Pass()
    current.timers_until = current.timers_until or state.messages_until
    is_spent = step.new_budget()
    while current.phase < len(_PHASES) and _PHASES[current.phase](step, current, is_spent):
        current.phase, current.ids = current.phase + 1, None
    if current.phase < len(_PHASES):
        # Messages are handled before this pass continues, and they may add work to phases that have ended.
        state.unfinished_pass, current.needs_another = current, True
        waits.note_changes(step)
    else:
        state.unfinished_pass = Pass() if current.needs_another else None
    state.queue.update_reasons(step.effects)
    callbacks.launch_pending(step)
    watchers.start_and_stop(step)
    _start_runner_calls(step)


def _fire_timers(step: Step, current: Pass, is_spent: Budget) -> bool:
    # A timeout must not overtake a result that arrived in time, and still waits for a step.
    if not current.timers_until:
        return True
    for key in step.state.timers.pop_due(min(current.timers_until, step.now)):
        _fire_timer(step, key)
        apply_effects(step)
        if is_spent():
            return False
    return True


def _fire_timer(step: Step, key: TimerKey) -> None:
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


def _schedule_dags(step: Step, current: Pass, is_spent: Budget) -> bool:
    if current.ids is None:
        current.ids = deque(step.state.dirty_dags.take(MAX_DAGS_PER_PASS))
    while current.ids:
        dag = step.state.dags.get(current.ids[0])
        if not dag or _schedule_dag(step, dag, is_spent):
            current.ids.popleft()
        apply_effects(step)
        if is_spent():
            break
    return not current.ids


def _schedule_dag(step: Step, dag: Dag, is_spent: Budget) -> bool:
    """Create the DAG's due runs, start its queued ones, and set a timer for when more will be due."""
    if step.state.bulk.holds(dag.dag_id) or dag.is_being_deleted:
        runs.hold_queued_runs(step, dag)
        return True
    active = step.state.runs.active[dag.dag_id]
    runs_before = len(active)
    due_times = runs.create_due_runs(step, dag, is_spent)
    backfills.advance(step, dag)
    if len(active) > runs_before and is_spent():  # There may be more to create, and the oldest run must start first.
        return False
    if not runs.start_queued_runs(step, dag, is_spent):
        return False
    if active.next_due:
        due_times.append(active.next_due)
    if due_times:
        step.state.timers.set(dag.dag_id, min(due_times))
    return True


def _check_waits(step: Step, current: Pass, is_spent: Budget) -> bool:
    state = step.state
    if current.ids is None:
        waits.note_changes(step)
        current.ids, state.waits.to_check = deque(state.waits.to_check), {}
    while current.ids:
        waits.check(step, current.ids.popleft())
        apply_effects(step)
        if current.ids and is_spent():
            return False
    for dag_id, blockers in state.runs.blockers.items():
        if any(map(only_waits_for_other_runs, blockers)):
            step.mark_dirty(dag_id)
    # If runs ended immediately, create their successors in the next pass, so that a long catch-up is not one pass.
    state.dirty_dags.defer()
    return True


def _launch_tasks(step: Step, current: Pass, is_spent: Budget) -> bool:
    cached_run_info = functools.cache(run_info)  # Encode each run's conf once, not once for each task.
    with contextlib.closing(step.state.queue.admit()) as admitted:
        for task in admitted:
            tasks.launch(step, task, cached_run_info)
            current.launches += 1
            if is_spent():
                current.needs_another = True
                # Tasks may end as fast as others start, and the next pass must not wait for all of those.
                return current.launches >= step.settings.core.parallelism
    return True


def _start_triggers(step: Step, current: Pass, is_spent: Budget) -> bool:
    if current.ids is None:
        current.ids = deque([] if step.state.limits.stopping else step.state.waits.unstarted_triggers)
    while current.ids:
        waits.start_trigger(step, current.ids.popleft())
        if is_spent():
            break
    return not current.ids


def _start_runner_calls(step: Step) -> None:
    calls = step.state.runner_calls
    for kind, key in calls.take_startable():
        if job := _CALL_BUILDERS[kind](step, key):
            calls.running.add((kind, key))
            step.actions.runner_calls.append(job)


#: Each returns whether it has ended. If not, the next step calls it again.
_PHASES = _fire_timers, _schedule_dags, _check_waits, _launch_tasks, _start_triggers
