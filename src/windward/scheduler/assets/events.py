"""Asset events. Each gets one delivery row per consumer, in the commit of the result that emitted it."""

import json
from collections.abc import Iterable
from datetime import datetime

from windward.engine import run_creation
from windward.engine.assets import initial_status, mismatch_status
from windward.engine.state import ActiveInstance
from windward.model.assets import AssetSpec, expression_keys, is_met
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.records import HELD_BY_FILTER, AssetEvent, Dag, Delivery, DeliveryStatus, Run
from windward.model.schedules import Interval
from windward.protocol.commands import DropAssetEvents, EmitAssetEvent
from windward.protocol.reports import MAX_EXTRA_BYTES, EmittedEvent
from windward.scheduler.assets import filters, partitions
from windward.scheduler.step import Step
from windward.store import assets as stored


def emit(
    step: Step,
    source: ActiveInstance | None,
    emitted: EmittedEvent,
    secrets: Iterable[str] = (),
    watcher: str | None = None,
) -> int:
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
    run = source.run.record if source else None
    if source and run:
        event.run, event.task_id, event.map_index = source.record.key
        if emitted.partition_key in (None, run.partition_key):
            event.partition_key, event.partition_date = run.partition_key, run.partition_date
    step.changes.add(event)
    for dag_id in sorted({dag_id for key in event.keys for dag_id in step.state.consumers.get(key, ())}):
        _deliver(step, event, run, step.state.dags[dag_id])
    return event.id


def emit_by_hand(step: Step, command: EmitAssetEvent) -> int:
    return emit(step, None, checked(command))


def checked(command: EmitAssetEvent) -> EmittedEvent:
    if len(command.extra) > MAX_EXTRA_BYTES:
        raise WindwardError(
            Phrase(
                "The extra has {size} bytes, and the limit is 1 MiB. Pass a path to the data instead.",
                size=len(command.extra),
            )
        )
    if (key := command.partition_key) is not None:
        run_creation.check_partition_key(key)
    return EmittedEvent(AssetSpec(command.uri, command.name), command.extra, partition_key=key)


def drop_events(step: Step, command: DropAssetEvents) -> int:
    dropped = 0
    consumers = [dag.dag_id for dag in step.state.dags.values() if dag.spec.timing.assets]
    for dag_id in [command.dag_id] if command.dag_id else consumers:
        events = stored.queued_events(step.flushed(), dag_id)
        unwanted = {
            each.id
            for each in events
            if command.uri in (None, each.uri) and not (command.before and each.created_at >= command.before)
        }
        partitions.release(step, dag_id, unwanted)
        held = (each for each, *_ in stored.deliveries_with_status(step.flushed(), HELD_BY_FILTER, dag_id=dag_id))
        for delivery in (*step.state.pending[dag_id], *held):
            if delivery.event in unwanted:
                step.changes.update(delivery, fate=DeliveryStatus.DROPPED)
        filters.examine_again(step, step.state.dags[dag_id])
        step.state.pending[dag_id] = [
            each for each in step.state.pending[dag_id] if each.fate is DeliveryStatus.PENDING
        ]
        dropped += len(unwanted)
    return dropped


def adopt_condition(step: Step, dag: Dag, noticed_at: datetime | None) -> None:
    """Follow a new or changed condition, or other mappers or gates."""
    wanted = set(expression_keys(dag.spec.timing.assets))
    partitions.release(step, dag.dag_id)
    events = stored.unpartitioned_events(step.flushed(), dag.dag_id) if step.state.pending[dag.dag_id] else []
    unfit = {event.id for event in events if mismatch_status(dag, event.partition_key, event.watcher)}
    for delivery in step.state.pending[dag.dag_id]:
        if wanted.isdisjoint(delivery.keys) or delivery.event in unfit:
            step.changes.update(delivery, fate=DeliveryStatus.NO_LONGER_WANTED)
    step.state.pending[dag.dag_id] = [
        each for each in step.state.pending[dag.dag_id] if each.fate is DeliveryStatus.PENDING
    ]
    filters.forget_others(step, dag)
    for delivery, event, source in stored.deliveries_with_status(
        step.flushed(), [*HELD_BY_FILTER, DeliveryStatus.RUN_FAILED], dag_id=dag.dag_id
    ):
        no_longer_gated = (
            delivery.fate is DeliveryStatus.RUN_FAILED and not dag.spec.timing.event_filter_for(event.uri).after_run
        )
        if (
            wanted.isdisjoint(delivery.keys)
            or mismatch_status(dag, event.partition_key, event.watcher)
            or no_longer_gated
        ):
            step.changes.update(delivery, fate=DeliveryStatus.NO_LONGER_WANTED)
        elif delivery.fate in HELD_BY_FILTER:
            filters.admit(step, delivery, event, source)
    # A producer can finish while its consumer's file, saved at the same time, is still loading.
    for key in sorted(wanted) if noticed_at else ():
        for event, source in stored.undelivered_events(step.flushed(), key, dag.dag_id, noticed_at or step.now):
            _deliver(step, event, source, dag)


def condition_is_met(step: Step, dag: Dag) -> bool:
    condition, pending = dag.spec.timing.assets, step.state.pending.get(dag.dag_id)
    if dag.spec.timing.mappers:
        return False
    return bool(condition and pending and is_met(condition, {key for each in pending for key in each.keys}))


def pending_summary(step: Step, dag: Dag) -> tuple[datetime, list[Interval]]:
    """The time of the last waiting event, and the intervals of the runs behind them all."""
    events = stored.pending_events(step.flushed(), dag.dag_id)
    sources = [
        Interval(run.interval_start, run.interval_end)
        for _, run in events
        if run and run.interval_start and run.interval_end
    ]
    # Never ahead of the clock, which may have stepped back since.
    return min(max(event.created_at for event, _ in events), step.now), sources


def consume(step: Step, dag: Dag, run: Run) -> None:
    for delivery in step.state.pending.pop(dag.dag_id):
        step.changes.update(delivery, fate=DeliveryStatus.TRIGGERED, run=run.id)


def _deliver(step: Step, event: AssetEvent, source: Run | None, dag: Dag) -> None:
    keys = [key for key in event.keys if dag.dag_id in step.state.consumers.get(key, ())]
    fate = initial_status(dag, step.now, event.partition_key, event.watcher)
    step.changes.add(delivery := Delivery(event=event.id, dag_id=dag.dag_id, keys=keys, fate=fate))
    if fate is DeliveryStatus.PENDING:
        filters.admit(step, delivery, event, source)
