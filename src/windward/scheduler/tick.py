"""What a step does besides its messages: ring alarms, follow up the engine's decisions, and start what may start."""

import itertools
from typing import TypeVar

from windward.engine import deadlines
from windward.engine.run import ActiveRun
from windward.engine.state import ActiveInstance
from windward.model.records import AssetCursor
from windward.scheduler import callbacks, launches, runner_calls, runs, tasks, waits
from windward.scheduler.assets import filters, watchers
from windward.scheduler.step import Role, Step

T = TypeVar("T")

MAX_TENDED = 250


def advance(step: Step) -> None:
    state = step.state
    for sleeper in list(state.alarms.due(step.now)):
        if isinstance(sleeper, ActiveInstance):
            sleeper.run.offer(step.turn, sleeper)
        elif isinstance(sleeper, ActiveRun):
            deadlines.ring(step.turn, sleeper)
        elif isinstance(sleeper, AssetCursor):
            state.to_examine[sleeper.id] = None
        elif isinstance(sleeper, str):
            step.tend(sleeper)
        else:
            state.watchers_due = True
    follow_up(step)
    # At midnight every DAG is due, and that must not be one commit that all other work waits for.
    due = [*itertools.islice(step.to_tend, MAX_TENDED), *itertools.islice(state.untended, MAX_TENDED)]
    state.untended |= step.to_tend
    step.to_tend = {}
    for dag_id in dict.fromkeys(due):
        del state.untended[dag_id]
        runs.tend(step, state.dags[dag_id])
        follow_up(step)
    # Runs that ended as they began make room for more, in the next step: a long catch-up must not be one commit.
    state.untended |= step.to_tend
    waits.review(step)
    follow_up(step)
    runs.review_later_runs(step)
    tasks.launch_ready(step)
    callbacks.launch_owed(step)
    waits.start_triggers(step)
    watchers.review(step)
    runner_calls.ask_all(step)
    filters.ask_all(step)


def follow_up(step: Step) -> None:
    """Act on what the engine has decided, until that leads to nothing more."""
    turn, state = step.turn, step.state
    while True:
        for when, sleeper in _drain(turn.alarms):
            state.alarms.set(sleeper, when)
        for wait in _drain(turn.dropped_waits):
            waits.forget(step, wait)
        for task in _drain(turn.abandoned):
            state.limits.update(task)
        for task in _drain(turn.ready):
            state.queue.add(task)
        for task in _drain(turn.settled):
            tasks.settled(step, task)
            tasks.clear_state_on_success(step, task)
        for run in _drain(turn.ended):
            runs.ended(step, run)
        for callback in _drain(turn.callbacks):
            callbacks.take_on(step, callback)
        for order in _drain(turn.stops):
            launches.stop(step, order)
        withdrawn = _drain(state.withdrawn) if step.role is not Role.CLERK else []
        if not (withdrawn or turn.need_past):
            return
        for launch in withdrawn:
            tasks.close(step, launch)
        for task in _drain(turn.need_past):
            tasks.consult_past(step, task)


def _drain(items: list[T]) -> list[T]:
    taken = items.copy()
    items.clear()
    return taken
