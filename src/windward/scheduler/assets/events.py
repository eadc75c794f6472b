"""Stores asset events, and delivers each to its consumers in the commit of the result that emitted it."""

import json
from collections.abc import Iterable
from datetime import datetime

from windward.engine import run_creation
from windward.engine.assets import consumers_of, mismatch_status, new_delivery
from windward.engine.state import ActiveInstance
from windward.model.assets import AssetSpec, expression_keys
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.records import HELD_BY_FILTER, AssetEvent, Dag, DeliveryStatus, Run
from windward.protocol.commands import DropAssetEvents, EmitAssetEvent
from windward.protocol.reports import MAX_EXTRA_BYTES, EmittedEvent
from windward.scheduler import event_stream
from windward.scheduler.assets import filters, partitions
from windward.scheduler.step import Step
from windward.store import assets


def emit(
    step: Step,
    task: ActiveInstance | None,
    emitted: EmittedEvent,
    secrets: Iterable[str] = (),
    watcher: str | None = None,
) -> int:
    """Store an event from a task, a watcher or a user, deliver it, and return its id."""
    event = AssetEvent(
        id=step.state.counters.next_id(),
        uri=emitted.asset.uri,
        name=emitted.asset.name,
        aliases=list(emitted.aliases),
        extra=step.encrypt_if_secret(json.loads(emitted.extra), secrets),
        created_at=step.now,
        partition_key=emitted.partition_key,
        watcher=watcher,
    )
    producer = None
    if task:
        producer = task.run.record
        event.run, event.task_id, event.map_index = task.record.key
        if emitted.partition_key in (None, producer.partition_key):
            event.partition_key, event.partition_date = producer.partition_key, producer.partition_date
    step.changes.add(event)
    event_stream.asset_updated(step, event, producer)
    for dag_id in consumers_of(event, step.state.dag_index.consumers):
        _deliver(step, event, producer, step.state.dags[dag_id])
    return event.id


def emit_manually(step: Step, command: EmitAssetEvent) -> int:
    return emit(step, None, validated_event(command))


def validated_event(command: EmitAssetEvent) -> EmittedEvent:
    """Return the event that a command describes, or raise if its extra or its partition key is invalid."""
    if len(command.extra) > MAX_EXTRA_BYTES:
        message = Phrase(
            "The extra has {size} bytes, and the limit is 1 MiB. Pass a path to the data instead.",
            size=len(command.extra),
        )
        raise WindwardError(message)
    if command.partition_key is not None:
        run_creation.check_partition_key(command.partition_key)
    return EmittedEvent(AssetSpec(command.uri, command.name), command.extra, partition_key=command.partition_key)


def drop_events(step: Step, command: DropAssetEvents) -> int:
    """Drop matching events that have not triggered a run yet, and return how many deliveries that was."""
    dropped = 0
    consumers = [dag.dag_id for dag in step.state.dags.values() if dag.spec.timing.assets]
    for dag_id in [command.dag_id] if command.dag_id else consumers:
        event_ids = {
            event.id
            for event in assets.queued_events(step.tx, dag_id)
            if command.uri in (None, event.uri) and (not command.before or event.created_at < command.before)
        }
        partitions.release(step, dag_id, event_ids)
        pending = step.state.assets.pending[dag_id]
        held = [delivery for delivery, _, _ in assets.deliveries_with_status(step.tx, HELD_BY_FILTER, dag_id=dag_id)]
        for delivery in pending.deliveries + held:
            if delivery.event in event_ids:
                step.changes.update(delivery, status=DeliveryStatus.DROPPED)
        pending.prune()
        filters.retry_all(step, step.state.dags[dag_id])
        dropped += len(event_ids)
    return dropped


def on_condition_changed(step: Step, dag: Dag, noticed_at: datetime | None) -> None:
    """Check a DAG's waiting events against its new asset condition, mappers or event filters.

    Also deliver the events that the DAG has missed since `noticed_at`, the time when its file was seen to change.
    """
    timing, pending = dag.spec.timing, step.state.assets.pending[dag.dag_id]
    wanted_keys = set(expression_keys(timing.assets))
    partitions.release(step, dag.dag_id)
    events = assets.unpartitioned_events(step.tx, dag.dag_id) if pending.deliveries else []
    mismatched = {event.id for event in events if mismatch_status(dag, event.partition_key, event.watcher)}
    for delivery in pending.deliveries:
        if wanted_keys.isdisjoint(delivery.keys) or delivery.event in mismatched:
            step.changes.update(delivery, status=DeliveryStatus.NO_LONGER_WANTED)
    pending.prune()

    filters.delete_unused_cursors(step, dag)
    statuses = [*HELD_BY_FILTER, DeliveryStatus.RUN_FAILED]
    for delivery, event, producer in assets.deliveries_with_status(step.tx, statuses, dag_id=dag.dag_id):
        is_unwanted = wanted_keys.isdisjoint(delivery.keys) or mismatch_status(dag, event.partition_key, event.watcher)
        lost_filter = delivery.status is DeliveryStatus.RUN_FAILED and not timing.event_filter_for(event.uri).after_run
        if is_unwanted or lost_filter:
            step.changes.update(delivery, status=DeliveryStatus.NO_LONGER_WANTED)
        elif delivery.status in HELD_BY_FILTER:
            filters.apply(step, delivery, event, producer)

    # A producer can finish while its consumer's file, saved at the same time, is still being parsed.
    if noticed_at:
        for key in sorted(wanted_keys):
            for event, producer in assets.undelivered_events(step.tx, key, dag.dag_id, noticed_at):
                _deliver(step, event, producer, dag)


def _deliver(step: Step, event: AssetEvent, producer: Run | None, dag: Dag) -> None:
    delivery = new_delivery(dag, event, step.state.dag_index.consumers, step.now)
    step.changes.add(delivery)
    if delivery.status is DeliveryStatus.PENDING:
        filters.apply(step, delivery, event, producer)
