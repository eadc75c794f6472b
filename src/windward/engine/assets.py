"""Decides what an asset event does to each consumer: whether it is delivered, filtered, or counted in a partition."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from windward.engine.run_creation import asset_run
from windward.engine.state import Changes
from windward.model import assets
from windward.model.records import AssetEvent, Dag, Delivery, DeliveryStatus, Partition, PartitionEvent, Run
from windward.model.spec import WatcherSpec
from windward.model.states import ACTIVE_RUN_STATES, RunState

#: A deploy can remove a consumer's file for a while. Its events are kept for this long.
REMOVED_CONSUMER_GRACE = timedelta(hours=1)

#: For each asset key, the ids of the DAGs whose schedule names it.
ConsumerIndex = Mapping[str, Collection[str]]
#: A consumer's partitions that have no run yet, by partition key, each with the events that it has received.
OpenPartitions = dict[str, tuple[Partition, list[PartitionEvent]]]
#: Why an event is held back or rejected: its status, and a detail for the user.
Hold = tuple[DeliveryStatus, str | None]


def consumers_of(event: AssetEvent, consumers: ConsumerIndex) -> list[str]:
    """Return the ids of the DAGs whose schedule names the event's asset or one of its aliases."""
    return sorted({dag_id for key in event.keys for dag_id in consumers.get(key, ())})


def new_delivery(dag: Dag, event: AssetEvent, consumers: ConsumerIndex, now: datetime) -> Delivery:
    """Return the record of an event's arrival at one consumer, with its initial status."""
    keys = [key for key in event.keys if dag.dag_id in consumers.get(key, ())]
    status = initial_status(dag, now, event.partition_key, event.watcher)
    return Delivery(event=event.id, dag_id=dag.dag_id, keys=keys, status=status)


def initial_status(dag: Dag, now: datetime, partition_key: str | None, watcher: str | None = None) -> DeliveryStatus:
    """Return `PENDING` if the consumer accepts a new event, and otherwise why it does not."""
    if dag.removed_at and now - dag.removed_at >= REMOVED_CONSUMER_GRACE:
        return DeliveryStatus.CONSUMER_REMOVED
    # A paused DAG keeps watcher events, so that it catches up even if another DAG kept the watcher running.
    if dag.paused and not watcher:
        return DeliveryStatus.CONSUMER_PAUSED
    return mismatch_status(dag, partition_key, watcher) or DeliveryStatus.PENDING


def mismatch_status(dag: Dag, partition_key: str | None, watcher: str | None) -> DeliveryStatus | None:
    """Return why the consumer's schedule does not accept events of this kind, or None if it does."""
    if watcher and all(own.key != watcher for own in dag.spec.watchers):
        return DeliveryStatus.NOT_WATCHED
    # Events with a partition key and those without have separate consumers.
    if dag.spec.timing.mappers:
        return None if partition_key else DeliveryStatus.KEY_MISSING
    return DeliveryStatus.KEY_UNWANTED if partition_key else None


class PendingDeliveries:
    """The events that one consumer has accepted and that have not triggered a run yet."""

    def __init__(self) -> None:
        self.deliveries: list[Delivery] = []
        #: The asset keys that they update.
        self.keys: set[str] = set()

    def add(self, delivery: Delivery) -> None:
        self.deliveries.append(delivery)
        self.keys.update(delivery.keys)

    def prune(self) -> None:
        """Forget the deliveries whose status is no longer `PENDING`."""
        self.deliveries = [delivery for delivery in self.deliveries if delivery.status is DeliveryStatus.PENDING]
        self.keys = {key for delivery in self.deliveries for key in delivery.keys}

    def satisfy(self, dag: Dag) -> bool:
        """Return whether the pending events meet the DAG's asset condition. Always False for a partitioned DAG."""
        timing = dag.spec.timing
        if timing.assets is None or timing.mappers or not self.deliveries:
            return False
        return assets.is_met(timing.assets, self.keys)

    def for_next_run(self, dag: Dag) -> list[Delivery]:
        """Return the deliveries that the DAG's next run takes: all of them, or without batching the oldest."""
        if dag.spec.timing.batches_events:
            return self.deliveries
        return [min(self.deliveries, key=lambda delivery: delivery.event)]

    def consume(self, changes: Changes, dag: Dag, run: Run) -> None:
        """Record that the events for the DAG's next run have triggered `run`, and forget them."""
        for delivery in self.for_next_run(dag):
            changes.update(delivery, status=DeliveryStatus.TRIGGERED, run=run.id)
        self.prune()


def check_producer_run(event: AssetEvent, producer: Run | None) -> Hold | None:
    """Return why the `after_run()` filter holds or rejects an event, given its producer's run. None if it passes."""
    if not event.task_id or (producer and producer.state is RunState.SUCCESS):
        return None
    if not producer:
        return DeliveryStatus.RUN_FAILED, "its run has been deleted"
    return DeliveryStatus.AWAITS_RUN if producer.state in ACTIVE_RUN_STATES else DeliveryStatus.RUN_FAILED, None


def check_possible_writers(writers: Sequence[Run]) -> Hold | None:
    """Return why `after_run()` holds or rejects a watcher's event: a run that may be its cause is active or failed."""
    statuses = [(ACTIVE_RUN_STATES, DeliveryStatus.AWAITS_RUN), ({RunState.FAILED}, DeliveryStatus.RUN_FAILED)]
    for states, status in statuses:
        for run in writers:
            if run.state in states:
                return status, f"the change was seen during {run.run_id} of {run.dag_id}"
    return None


def data_watchers(dag: Dag) -> list[WatcherSpec]:
    """Return the DAG's watchers that poll files or a query, and so can see a write that a task reports too."""
    data_sources = (assets.FileSource, assets.QuerySource)
    return [watcher for watcher in dag.spec.watchers if isinstance(watcher.source, data_sources)]


def add_to_partitions(
    changes: Changes,
    dag: Dag,
    partitions: OpenPartitions,
    event: assets.KeyedEvent,
    mapped: assets.MappedEvent,
    required: Mapping[str, dict[str, assets.RequiredKeys]],
    new_id: Callable[[], int],
    already_counted: Container[tuple[int, str]] = (),
) -> list[str]:
    """Count an event in each partition that it was mapped to, opening new ones, and return their keys.

    `already_counted` has the (event id, partition key) pairs to skip, so that an event which is mapped a second time
    does not trigger a second run.
    """
    targets: dict[str, list[assets.PartitionTarget]] = defaultdict(list)
    for target in mapped.targets:
        if (event.id, target.partition) not in already_counted:
            targets[target.partition].append(target)
    for key, same_partition in targets.items():
        if key not in partitions:
            partitions[key] = Partition(id=new_id(), dag_id=dag.dag_id, key=key, needs=required[key]), []
            changes.add(partitions[key][0])
        partition, received = partitions[key]
        record = PartitionEvent(
            partition=partition.id,
            event=event.id,
            assets=[target.asset for target in same_partition],  # The condition can name an asset twice.
            key=event.key,
            date=same_partition[0].date,
            carried=same_partition[0].carried,
        )
        received.append(record)
        changes.add(record)
    return list(targets)


def received_keys(events: Iterable[PartitionEvent]) -> dict[str, set[str]]:
    """Return the upstream partition keys that have arrived from each asset."""
    keys = defaultdict(set)
    for event in events:
        for asset in event.assets:
            keys[asset].add(event.key)
    return dict(keys)


def satisfied_assets(partition: Partition, events: Iterable[PartitionEvent]) -> set[str]:
    """Return the assets from which a partition has all the events that it needs."""
    needs = partition.needs
    return {asset for asset, keys in received_keys(events).items() if asset not in needs or needs[asset].is_met(keys)}


def is_partition_complete(
    partition: Partition, events: Iterable[PartitionEvent], condition: assets.AssetExpression | None
) -> bool:
    return condition is not None and assets.is_met(condition, satisfied_assets(partition, events))


def partition_date(events: Sequence[PartitionEvent]) -> datetime | None:
    """Return the partition date, or None if the events disagree. A date read from a key overrides a producer's."""
    from_keys = {event.date for event in events if event.date and not event.carried}
    dates = from_keys or {event.date for event in events if event.date}
    return dates.pop() if len(dates) == 1 else None


def partition_run(dag: Dag, partition: Partition, events: Sequence[PartitionEvent], suffix: str, now: datetime) -> Run:
    """Return a new run for a partition that is complete."""
    run = asset_run(dag, now, [], suffix, now)
    run.partition_key, run.partition_date = partition.key, partition_date(events)
    return run
