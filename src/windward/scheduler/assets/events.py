"""Asset events. Each gets one delivery row per consumer, in the commit of the result that emitted it."""

import json
from collections.abc import Iterable
from datetime import datetime

from windward.engine import planning
from windward.engine.assets import fate_on_arrival, mismatch
from windward.engine.task import Task
from windward.model.assets import AssetSpec, is_met, keys_of
from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.model.records import HELD, AssetEvent, Dag, Delivery, Fate, Run
from windward.model.schedules import Interval
from windward.protocol.commands import DropEvents, EmitEvent
from windward.protocol.reports import MAX_EXTRA_BYTES, Emitted
from windward.scheduler.handlers import gates, partitions
from windward.scheduler.step import Step
from windward.store import assets as stored


def emit(
    step: Step, source: Task | None, emitted: Emitted, secrets: Iterable[str] = (), watcher: str | None = None
) -> int:
    event = AssetEvent(
        id=step.state.counters.next_id(),
        uri=emitted.asset.uri,
        name=emitted.asset.name,
        aliases=list(emitted.aliases),
        extra=step.kept_safe(json.loads(emitted.extra), secrets),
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


def emit_by_hand(step: Step, command: EmitEvent) -> int:
    return emit(step, None, checked(command))


def checked(command: EmitEvent) -> Emitted:
    if len(command.extra) > MAX_EXTRA_BYTES:
        raise WindwardError(
            Phrase(
                "The extra has {size} bytes, and the limit is 1 MiB. Pass a path to the data instead.",
                size=len(command.extra),
            )
        )
    if (key := command.partition_key) is not None:
        planning.check_partition_key(key)
    return Emitted(AssetSpec(command.uri, command.name), command.extra, partition_key=key)


def drop_events(step: Step, command: DropEvents) -> int:
    dropped = 0
    consumers = [dag.dag_id for dag in step.state.dags.values() if dag.spec.timing.assets]
    for dag_id in [command.dag_id] if command.dag_id else consumers:
        events = stored.queued_for(step.flushed(), dag_id)
        unwanted = {
            each.id
            for each in events
            if command.uri in (None, each.uri) and not (command.before and each.created_at >= command.before)
        }
        partitions.release(step, dag_id, unwanted)
        held = (each for each, *_ in stored.with_fate(step.flushed(), HELD, dag_id=dag_id))
        for delivery in (*step.state.pending[dag_id], *held):
            if delivery.event in unwanted:
                step.changes.update(delivery, fate=Fate.DROPPED)
        gates.examine_again(step, step.state.dags[dag_id])
        step.state.pending[dag_id] = [each for each in step.state.pending[dag_id] if each.fate is Fate.PENDING]
        dropped += len(unwanted)
    return dropped


def adopt_condition(step: Step, dag: Dag, noticed_at: datetime | None) -> None:
    """Follow a new or changed condition, or other mappers or gates."""
    wanted = set(keys_of(dag.spec.timing.assets))
    partitions.release(step, dag.dag_id)
    events = stored.unmapped(step.flushed(), dag.dag_id) if step.state.pending[dag.dag_id] else []
    unfit = {event.id for event in events if mismatch(dag, event.partition_key, event.watcher)}
    for delivery in step.state.pending[dag.dag_id]:
        if wanted.isdisjoint(delivery.keys) or delivery.event in unfit:
            step.changes.update(delivery, fate=Fate.NO_LONGER_WANTED)
    step.state.pending[dag.dag_id] = [each for each in step.state.pending[dag.dag_id] if each.fate is Fate.PENDING]
    gates.forget_others(step, dag)
    for delivery, event, source in stored.with_fate(step.flushed(), [*HELD, Fate.RUN_FAILED], dag_id=dag.dag_id):
        no_longer_gated = delivery.fate is Fate.RUN_FAILED and not dag.spec.timing.gate_for(event.uri).after_run
        if wanted.isdisjoint(delivery.keys) or mismatch(dag, event.partition_key, event.watcher) or no_longer_gated:
            step.changes.update(delivery, fate=Fate.NO_LONGER_WANTED)
        elif delivery.fate in HELD:
            gates.admit(step, delivery, event, source)
    # A producer can finish while its consumer's file, saved at the same time, is still loading.
    for key in sorted(wanted) if noticed_at else ():
        for event, source in stored.undelivered_since(step.flushed(), key, dag.dag_id, noticed_at or step.now):
            _deliver(step, event, source, dag)


def condition_is_met(step: Step, dag: Dag) -> bool:
    condition, pending = dag.spec.timing.assets, step.state.pending.get(dag.dag_id)
    if dag.spec.timing.mappers:
        return False
    return bool(condition and pending and is_met(condition, {key for each in pending for key in each.keys}))


def pending_summary(step: Step, dag: Dag) -> tuple[datetime, list[Interval]]:
    """The time of the last waiting event, and the intervals of the runs behind them all."""
    events = stored.pending_for(step.flushed(), dag.dag_id)
    sources = [
        Interval(run.interval_start, run.interval_end)
        for _, run in events
        if run and run.interval_start and run.interval_end
    ]
    # Never ahead of the clock, which may have stepped back since.
    return min(max(event.created_at for event, _ in events), step.now), sources


def consume(step: Step, dag: Dag, run: Run) -> None:
    for delivery in step.state.pending.pop(dag.dag_id):
        step.changes.update(delivery, fate=Fate.TRIGGERED, run=run.id)


def _deliver(step: Step, event: AssetEvent, source: Run | None, dag: Dag) -> None:
    keys = [key for key in event.keys if dag.dag_id in step.state.consumers.get(key, ())]
    fate = fate_on_arrival(dag, step.now, event.partition_key, event.watcher)
    step.changes.add(delivery := Delivery(event=event.id, dag_id=dag.dag_id, keys=keys, fate=fate))
    if fate is Fate.PENDING:
        gates.admit(step, delivery, event, source)
