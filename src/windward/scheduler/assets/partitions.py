"""Tracks the partitions of consumers. An event is pending until a runner has mapped its key to the consumer's keys."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from windward.engine import run_creation
from windward.engine.assets import add_to_partitions, is_partition_complete
from windward.model.assets import KeyedEvent, RequiredKeys
from windward.model.records import Dag, DeliveryStatus
from windward.model.states import RunType
from windward.protocol.jobs import TimetableResult
from windward.scheduler.step import Step
from windward.store import assets

EVENTS_PER_CALL = 1000
MAX_DETAIL_LENGTH = 500


def unmapped_events(step: Step, dag: Dag) -> list[KeyedEvent]:
    """Return the oldest pending events of a partitioned consumer, for a runner to map."""
    if not dag.spec.timing.mappers:
        return []
    keys = {delivery.event: delivery.keys for delivery in step.state.assets.pending[dag.dag_id].deliveries}
    events = assets.unpartitioned_events(step.tx, dag.dag_id, EVENTS_PER_CALL) if keys else []
    return [KeyedEvent(event.id, keys[event.id], event.partition_key or "", event.partition_date) for event in events]


def apply_mapping(step: Step, dag: Dag, result: TimetableResult) -> None:
    """Count events in the partitions that a runner has mapped them to."""
    if not result.mapped_events or result.job.mappers != dag.spec.timing.mappers:
        return  # The parse that changed the mappers has requested a new mapping.
    pending = step.state.assets.pending[dag.dag_id]
    deliveries = {delivery.event: delivery for delivery in pending.deliveries}
    events = {event.id: event for event in result.job.events}
    counted = {(event_id, key) for event_id, key, _ in assets.partitions_of_events(step.tx, dag.dag_id, events)}
    waiting = assets.waiting_partitions(step.tx, dag.dag_id, keys=result.required_keys)
    partitions = {partition.key: (partition, received) for partition, received in waiting}
    closed: list[assets.PartitionWithEvents] = []
    required = {key: _with_masked_problems(step, by_asset) for key, by_asset in result.required_keys.items()}
    new_id = step.state.counters.next_id
    for mapped in result.mapped_events:
        delivery, event = deliveries.get(mapped.event), events[mapped.event]
        if not delivery or delivery.keys != event.assets:  # A result can come twice, or after its event was dropped.
            continue
        if not dag.spec.timing.batches_events:  # Each event opens partitions of its own.
            closed += partitions.values()
            partitions = {}
        keys = add_to_partitions(step.changes, dag, partitions, event, mapped, required, new_id, counted)
        if mapped.error:
            step.changes.update(delivery, status=DeliveryStatus.KEY_REJECTED, detail=_masked(step, mapped.error))
        else:
            step.changes.update(delivery, status=DeliveryStatus.IN_PARTITION if keys else DeliveryStatus.TRIGGERED)
    for partition, received in (*closed, *partitions.values()):
        step.changes.update(partition, complete=is_partition_complete(partition, received, dag.spec.timing.assets))
    pending.prune()
    if pending.deliveries:
        step.evaluate_timetable(dag.dag_id)


def complete_partitions(step: Step, dag: Dag, limit: int) -> list[assets.PartitionWithEvents]:
    """Return up to `limit` of the DAG's partitions that are complete and have no run."""
    if not dag.spec.timing.mappers or not run_creation.allows_run_type(dag, RunType.ASSET_TRIGGERED):
        return []
    return assets.waiting_partitions(step.tx, dag.dag_id, complete=True, limit=limit)


def mark_triggered(step: Step, dag: Dag, run_of_event: Mapping[int, int]) -> None:
    """Mark each event in `run_of_event` as triggered if every partition that it counts for now has a run."""
    counted = assets.partitions_of_events(step.tx, dag.dag_id, run_of_event)
    unfinished = {event_id for event_id, _, run in counted if run is None}
    for delivery in assets.deliveries_in_partitions(step.tx, dag.dag_id, run_of_event.keys() - unfinished):
        step.changes.update(delivery, status=DeliveryStatus.TRIGGERED, run=run_of_event[delivery.event])


def release(step: Step, dag_id: str, event_ids: Collection[int] | None = None) -> None:
    """Remove events from the partitions that have no run, and make them pending again. None means all events."""
    released = set()
    for partition, received in assets.waiting_partitions(step.tx, dag_id):
        kept = []
        for event in received:
            if event_ids is None or event.event in event_ids:
                step.changes.remove(event)
                released.add(event.event)
            else:
                kept.append(event)
        if kept:
            condition = step.state.dags[dag_id].spec.timing.assets
            step.changes.update(partition, complete=is_partition_complete(partition, kept, condition))
        else:
            step.changes.remove(partition)
    for delivery in assets.deliveries_in_partitions(step.tx, dag_id, released):
        step.changes.update(delivery, status=DeliveryStatus.PENDING)
        step.state.assets.pending[dag_id].add(delivery)


def _with_masked_problems(step: Step, by_asset: Mapping[str, RequiredKeys]) -> dict[str, RequiredKeys]:
    return {
        asset: replace(keys, problem=_masked(step, keys.problem)) if keys.problem else keys
        for asset, keys in by_asset.items()
    }


def _masked(step: Step, text: str) -> str:
    return step.masker.mask(text)[:MAX_DETAIL_LENGTH]
