"""Applies a consumer's event filters, `after_run()`, `changed()` and `checked()`, before an event can trigger it.

The last two read data or run user code, so a runner evaluates them. A cursor stores what it last saw of the asset.
"""

import json
from datetime import timedelta

from windward.engine.assets import Hold, check_possible_writers, check_producer_run, data_watchers
from windward.model import records
from windward.model.assets import RemoteInstance
from windward.model.ids import digest
from windward.protocol.jobs import FilterEvents, FilterResult
from windward.scheduler import launches
from windward.scheduler.messages import AssetProblem
from windward.scheduler.state import CallKind
from windward.scheduler.step import Step
from windward.store import assets

EVENTS_PER_CALL = 500
#: How long after a write, beyond its polling interval, a watcher may report it.
WATCHER_LAG = timedelta(seconds=4)


def apply(step: Step, delivery: records.Delivery, event: records.AssetEvent, producer: records.Run | None) -> None:
    """Hold a delivery until its producer's run has succeeded or a runner has checked it, or else accept it."""
    dag = step.state.dags[delivery.dag_id]
    event_filter = dag.spec.timing.event_filter_for(event.uri)
    if event_filter.after_run and (hold := _after_run_hold(step, dag, event, producer)):
        status, detail = hold
        step.changes.update(delivery, status=status, detail=detail)
    elif event_filter.needs_runner or _may_be_duplicate(step, dag, event):
        step.changes.update(delivery, status=records.DeliveryStatus.AWAITS_FILTER, detail=None)
        cursor = get_or_create_cursor(step, _cursor_id(dag.dag_id, event.uri), event.uri, dag.dag_id)
        step.state.runner_calls.request(CallKind.EVENT_FILTER, cursor.id)
    else:
        _accept(step, delivery, None)


def on_producer_changed(step: Step, run: records.Run) -> None:
    """Apply `after_run()` again after a run has ended or been cleared. Its events pass together, as one trigger."""
    if not step.state.dag_index.with_event_filters:
        return
    statuses = [records.DeliveryStatus.AWAITS_RUN, records.DeliveryStatus.RUN_FAILED]
    for delivery, event, _ in assets.deliveries_with_status(step.tx, statuses, source=run.id):
        apply(step, delivery, event, run)
    for delivery, event, _ in assets.deliveries_with_status(step.tx, [records.DeliveryStatus.AWAITS_RUN], watched=True):
        apply(step, delivery, event, None)


def build_call(step: Step, cursor_id: str) -> FilterEvents | None:
    """Return a runner job that applies one event filter to its oldest waiting events, or None if there are none."""
    cursor = step.state.assets.cursors.get(cursor_id)
    if not cursor or not cursor.dag_id:
        return None
    dag = step.state.dags[cursor.dag_id]
    if dag.problem:
        return None
    events = _first_batch([event for _, event in _awaiting_filter(step, dag, cursor.uri)])
    if not events:
        set_cursor_problem(step, cursor, None)
        return None
    watcher_keys = {watcher.key for watcher in data_watchers(dag)}
    return FilterEvents(
        code=launches.dag_code(step, dag.dag_id),
        dag_id=dag.dag_id,
        dialect=dag.spec.dialect,
        event_filter=dag.spec.timing.event_filter_for(cursor.uri),
        baseline=cursor.position,
        events={event.id: json.dumps(event.extra).encode() for event in events},
        watched_at={event.id: event.created_at for event in events if event.watcher in watcher_keys},
        task_started_at=assets.producer_start_times(step.tx, [event.id for event in events]) if watcher_keys else {},
        secrets=sorted({secret for event in events for secret in records.stored_secrets(event.extra)}),
    )


def on_result(step: Step, result: FilterResult) -> None:
    """Accept or reject events as a runner has decided, unless the filter or its events have changed meanwhile."""
    call, state = result.job, step.state
    cursor_id = _cursor_id(call.dag_id, call.event_filter.uri)
    state.runner_calls.finish(CallKind.EVENT_FILTER, cursor_id)
    cursor = state.assets.cursors.get(cursor_id)
    if not cursor:
        return
    dag = state.dags[call.dag_id]
    waiting = {delivery.event: delivery for delivery, _ in _awaiting_filter(step, dag, cursor.uri)}
    is_current = cursor.position == call.baseline and dag.spec.timing.event_filter_for(cursor.uri) == call.event_filter
    if not is_current or not call.events.keys() <= waiting.keys():
        state.runner_calls.request(CallKind.EVENT_FILTER, cursor_id)
        return
    for decision in result.decisions:
        if decision.status is records.DeliveryStatus.PENDING:
            _accept(step, waiting[decision.event], decision.detail)
        else:
            step.changes.update(waiting[decision.event], status=decision.status, detail=decision.detail)
    if result.decisions:
        step.changes.update(cursor, position=result.baseline)
    set_cursor_problem(step, cursor, result.error.with_location if result.error else None)
    if cursor.problem_since:
        state.timers.set(cursor, step.now + records.backoff_delay(step.now - cursor.problem_since))
    elif len(waiting) > len(result.decisions):
        state.runner_calls.request(CallKind.EVENT_FILTER, cursor_id)


def retry_all(step: Step, dag: records.Dag) -> None:
    """Evaluate all of a DAG's event filters again without waiting, as after an edit that may have fixed them."""
    uris = {event_filter.uri for event_filter in dag.spec.timing.event_filters} | _watched_uris(dag)
    for uri in sorted(uris):
        if _cursor_id(dag.dag_id, uri) in step.state.assets.cursors:
            step.state.runner_calls.request(CallKind.EVENT_FILTER, _cursor_id(dag.dag_id, uri))


def get_or_create_cursor(step: Step, cursor_id: str, uri: str, dag_id: str | None = None) -> records.AssetCursor:
    """Return the cursor of a watcher or, with `dag_id`, of that DAG's event filter."""
    cursors = step.state.assets.cursors
    if cursor_id not in cursors:
        cursors[cursor_id] = records.AssetCursor(id=cursor_id, uri=uri, dag_id=dag_id, since=step.now)
        step.changes.add(cursors[cursor_id])
    return cursors[cursor_id]


def set_cursor_problem(step: Step, cursor: records.AssetCursor, problem: str | None) -> None:
    """Record why the asset cannot be read, or with None that it can be again."""
    if bool(problem) != bool(cursor.problem):
        step.actions.notices.append(AssetProblem(cursor.uri, problem))
    step.changes.update(cursor, problem=problem, problem_since=(cursor.problem_since or step.now) if problem else None)


def delete_cursor(step: Step, cursor: records.AssetCursor) -> None:
    step.changes.remove(step.state.assets.cursors.pop(cursor.id))
    step.state.timers.cancel(cursor)


def delete_unused_cursors(step: Step, dag: records.Dag) -> None:
    """Delete the cursors of filters that the DAG no longer has, so that one which is added again starts fresh."""
    filtered = {event_filter.uri for event_filter in dag.spec.timing.event_filters if event_filter.needs_runner}
    used = filtered | _watched_uris(dag)
    for cursor in list(step.state.assets.cursors.values()):
        if cursor.dag_id == dag.dag_id and cursor.uri not in used:
            delete_cursor(step, cursor)


def _accept(step: Step, delivery: records.Delivery, detail: str | None) -> None:
    step.changes.update(delivery, status=records.DeliveryStatus.PENDING, detail=detail)
    step.state.assets.pending[delivery.dag_id].add(delivery)
    step.mark_dirty(delivery.dag_id)
    if step.state.dags[delivery.dag_id].spec.timing.mappers:
        step.evaluate_timetable(delivery.dag_id)


def _after_run_hold(
    step: Step, dag: records.Dag, event: records.AssetEvent, producer: records.Run | None
) -> Hold | None:
    """Return why `after_run()` holds or rejects the event, or None if there is no run to wait for."""
    source = next((watcher.source for watcher in dag.spec.watchers if watcher.key == event.watcher), None)
    if not source:
        return check_producer_run(event, producer)
    if isinstance(source, RemoteInstance):
        return (records.DeliveryStatus.RUN_FAILED, None) if event.extra["from_instance"].get("run_failed") else None
    # A watcher cannot tell who wrote the data, so consider every active run that has the asset as an outlet.
    since = event.created_at - source.every - WATCHER_LAG
    writers = assets.runs_active_between(step.tx, _producer_dag_ids(step, event.uri), since, event.created_at)
    return check_possible_writers(writers)


def _may_be_duplicate(step: Step, dag: records.Dag, event: records.AssetEvent) -> bool:
    """Return whether both a task and the consumer's watcher can report one write, so that a runner must compare."""
    if event.uri not in _watched_uris(dag):
        return False
    return bool(event.task_id or (event.watcher and _producer_dag_ids(step, event.uri)))


def _watched_uris(dag: records.Dag) -> set[str]:
    return {watcher.asset.uri for watcher in data_watchers(dag)}


def _producer_dag_ids(step: Step, uri: str) -> set[str]:
    return {
        dag.dag_id
        for dag in step.state.dags.values()
        if any(use.role == "outlet" and use.asset.uri == uri for use in dag.spec.assets)
    }


def _cursor_id(dag_id: str, uri: str) -> str:
    return digest(repr((dag_id, uri)))


def _awaiting_filter(step: Step, dag: records.Dag, uri: str) -> list[tuple[records.Delivery, records.AssetEvent]]:
    found = assets.deliveries_with_status(step.tx, [records.DeliveryStatus.AWAITS_FILTER], dag_id=dag.dag_id)
    return [(delivery, event) for delivery, event, _ in found if event.uri == uri]


def _first_batch(events: list[records.AssetEvent]) -> list[records.AssetEvent]:
    """Return the oldest events, and all later ones from the same runs, so that no run's events are split."""
    oldest, later = events[:EVENTS_PER_CALL], events[EVENTS_PER_CALL:]
    producers = {event.run for event in oldest if event.run}
    return oldest + [event for event in later if event.run in producers]
