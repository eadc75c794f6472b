"""What a consumer's `after_run()`, `changed()` and `checked()` do with an event, before it is pending."""

import json
from datetime import timedelta

from windward.model.assets import EventFilter, FileSource, QuerySource, RemoteInstance
from windward.model.ids import digest
from windward.model.records import (
    AssetCursor,
    AssetEvent,
    Dag,
    Delivery,
    DeliveryStatus,
    Run,
    backoff_delay,
    stored_secrets,
)
from windward.model.states import ACTIVE_RUN_STATES, RunState
from windward.protocol.jobs import FilterEvents, FilterResult
from windward.scheduler import launches
from windward.scheduler.assets import cursors
from windward.scheduler.step import Step
from windward.store import assets as stored

EVENTS_PER_QUESTION = 500
#: Beyond its period, how long after a write a watch may tell of it.
WATCH_LAG = timedelta(seconds=4)
_AFTER_RUN = (DeliveryStatus.AWAITS_RUN, DeliveryStatus.RUN_FAILED)


def admit(step: Step, delivery: Delivery, event: AssetEvent, source: Run | None) -> None:
    """Take it as far as it can go now."""
    dag = step.state.dags[delivery.dag_id]
    gate = dag.spec.timing.event_filter_for(event.uri)
    if gate.after_run and (obstacle := _of_its_run(step, dag, event, source)):
        step.changes.update(delivery, fate=obstacle[0], detail=obstacle[1])
    elif gate.needs_runner or _may_repeat_a_write(step, dag, event):
        step.changes.update(delivery, fate=DeliveryStatus.AWAITS_FILTER, detail=None)
        step.state.to_examine[_observation(step, dag, gate).id] = None
    else:
        _let_through(step, delivery, None)


def follow_run(step: Step, run: Run) -> None:
    """It has ended, or is to run again. Its events go on together, and so make one run of each consumer."""
    if step.state.with_gates:
        for delivery, event, _ in stored.deliveries_with_status(step.flushed(), _AFTER_RUN, source=run.id):
            admit(step, delivery, event, run)
        for delivery, event, _ in stored.deliveries_with_status(
            step.flushed(), [DeliveryStatus.AWAITS_RUN], watched=True
        ):
            admit(step, delivery, event, None)


def forget_others(step: Step, dag: Dag) -> None:
    """What a gate that is gone had seen must not count if it comes back."""
    kept = {gate.uri for gate in dag.spec.timing.event_filters if gate.needs_runner} | _watched_uris(dag)
    for seen in list(step.state.observations.values()):
        if seen.dag_id == dag.dag_id and seen.uri not in kept:
            cursors.forget(step, seen)


def ask_all(step: Step) -> None:
    """One question for each gate at a time, since each answer moves the baseline of the next."""
    state = step.state
    for key in [each for each in state.to_examine if each not in state.examining]:
        del state.to_examine[key]
        if (seen := state.observations.get(key)) and seen.dag_id and not (dag := state.dags[seen.dag_id]).problem:
            if events := _batch([event for _, event in _unexamined(step, dag, seen.uri)]):
                state.examining.add(key)
                step.actions.examinations.append(_question(step, dag, seen, events))
            else:
                cursors.set_problem(step, seen, None)


def answered(step: Step, answer: FilterResult) -> None:
    question, state = answer.question, step.state
    key = _key(question.dag_id, question.gate.uri)
    state.examining.discard(key)
    if not (seen := state.observations.get(key)):
        return
    dag = state.dags[question.dag_id]
    waiting = {delivery.event: delivery for delivery, _ in _unexamined(step, dag, seen.uri)}
    as_asked = (seen.position, dag.spec.timing.event_filter_for(seen.uri)) == (question.baseline, question.gate)
    if not as_asked or not question.events.keys() <= waiting.keys():
        state.to_examine[key] = None
        return
    for verdict in answer.verdicts:
        if verdict.fate is DeliveryStatus.PENDING:
            _let_through(step, waiting[verdict.event], verdict.detail)
        else:
            step.changes.update(waiting[verdict.event], fate=verdict.fate, detail=verdict.detail)
    if answer.verdicts:
        step.changes.update(seen, position=answer.baseline)
    error = answer.error
    cursors.set_problem(step, seen, f"{error.location}: {error}".removeprefix(": ") if error else None)
    if seen.problem_since:
        state.alarms.set(seen, step.now + backoff_delay(step.now - seen.problem_since))
    elif len(waiting) > len(answer.verdicts):
        state.to_examine[key] = None


def examine_again(step: Step, dag: Dag) -> None:
    """Its file has loaded, which may be the fix."""
    for uri in sorted({gate.uri for gate in dag.spec.timing.event_filters} | _watched_uris(dag)):
        if (key := _key(dag.dag_id, uri)) in step.state.observations:
            step.state.to_examine[key] = None


def _of_its_run(
    step: Step, dag: Dag, event: AssetEvent, source: Run | None
) -> tuple[DeliveryStatus, str | None] | None:
    """None once there is no run to wait for."""
    polled = next((each.source for each in dag.spec.watchers if each.key == event.watcher), None)
    if isinstance(polled, RemoteInstance):
        return (DeliveryStatus.RUN_FAILED, None) if event.extra["from_instance"].get("run_failed") else None
    if polled:
        return _of_its_writers(step, event, polled.every + WATCH_LAG)
    if not event.task_id or (source and source.state is RunState.SUCCESS):
        return None
    if not source:
        return DeliveryStatus.RUN_FAILED, "its run has been deleted"
    return DeliveryStatus.AWAITS_RUN if source.state in ACTIVE_RUN_STATES else DeliveryStatus.RUN_FAILED, None


def _of_its_writers(step: Step, event: AssetEvent, lag: timedelta) -> tuple[DeliveryStatus, str] | None:
    """A watch cannot tell who wrote, so any run that has the asset as an outlet and was under way may have."""
    writers = stored.runs_active_between(
        step.flushed(), _producers(step, event.uri), event.created_at - lag, event.created_at
    )
    for states, fate in (
        (ACTIVE_RUN_STATES, DeliveryStatus.AWAITS_RUN),
        ({RunState.FAILED}, DeliveryStatus.RUN_FAILED),
    ):
        if run := next((each for each in writers if each.state in states), None):
            return fate, f"the change was seen during {run.run_id} of {run.dag_id}"
    return None


def _may_repeat_a_write(step: Step, dag: Dag, event: AssetEvent) -> bool:
    """Return whether both a task and the consumer's watch can tell of one write, so that a runner must compare."""
    if event.uri not in _watched_uris(dag):
        return False
    return bool(event.task_id or (event.watcher and _producers(step, event.uri)))


def _watched_uris(dag: Dag) -> set[str]:
    return {watcher.asset.uri for watcher in dag.spec.watchers if isinstance(watcher.source, FileSource | QuerySource)}


def _producers(step: Step, uri: str) -> set[str]:
    uses = ((dag.dag_id, use) for dag in step.state.dags.values() for use in dag.spec.assets)
    return {dag_id for dag_id, use in uses if use.role == "outlet" and use.asset.uri == uri}


def _let_through(step: Step, delivery: Delivery, detail: str | None) -> None:
    step.changes.update(delivery, fate=DeliveryStatus.PENDING, detail=detail)
    step.state.pending[delivery.dag_id].append(delivery)
    step.tend(delivery.dag_id)
    if step.state.dags[delivery.dag_id].spec.timing.mappers:
        step.state.to_consult[delivery.dag_id] = None


def _key(dag_id: str, uri: str) -> str:
    return digest(repr((dag_id, uri)))


def _observation(step: Step, dag: Dag, gate: EventFilter) -> AssetCursor:
    return cursors.begun(step, _key(dag.dag_id, gate.uri), gate.uri, dag.dag_id)


def _unexamined(step: Step, dag: Dag, uri: str) -> list[tuple[Delivery, AssetEvent]]:
    found = stored.deliveries_with_status(step.flushed(), [DeliveryStatus.AWAITS_FILTER], dag_id=dag.dag_id)
    return [(delivery, event) for delivery, event, _ in found if event.uri == uri]


def _batch(events: list[AssetEvent]) -> list[AssetEvent]:
    """The oldest, and all others of their runs."""
    sources = {event.run for event in events[:EVENTS_PER_QUESTION] if event.run}
    return [event for place, event in enumerate(events) if place < EVENTS_PER_QUESTION or event.run in sources]


def _question(step: Step, dag: Dag, seen: AssetCursor, events: list[AssetEvent]) -> FilterEvents:
    watches = {watcher.key for watcher in dag.spec.watchers if isinstance(watcher.source, FileSource | QuerySource)}
    return FilterEvents(
        code=launches.code_of(step, dag.dag_id),
        dag_id=dag.dag_id,
        dialect=dag.spec.dialect,
        gate=dag.spec.timing.event_filter_for(seen.uri),
        baseline=seen.position,
        events={event.id: json.dumps(event.extra).encode() for event in events},
        watched_at={event.id: event.created_at for event in events if event.watcher in watches},
        task_started_at=stored.producer_start_times(step.tx, [event.id for event in events]) if watches else {},
        secrets=sorted({secret for event in events for secret in stored_secrets(event.extra)}),
    )
