import itertools
from datetime import timedelta

import pytest

from windward.engine import assets
from windward.engine.state import Changes
from windward.model.assets import AllOf, AssetUpdated, KeyedEvent, MappedEvent, PartitionTarget, RequiredKeys
from windward.model.records import AssetEvent, DeliveryStatus
from windward.model.schedules import Never, Timing
from windward.model.states import RunState

from support.engine import NOW, day, new_dag, new_graph, new_run

BOTH = AllOf((AssetUpdated("uri:a"), AssetUpdated("uri:b")))
CONSUMERS = {"uri:a": {"d"}, "uri:b": {"d", "other"}}


def consumer(**timing):
    return new_dag(Timing(schedule=Never(), **{"assets": BOTH, **timing}))


def event(uri, **fields):
    return AssetEvent(id=1, uri=uri, name=uri, created_at=NOW, **fields)


@pytest.mark.parametrize(
    ("dag_fields", "event_fields", "status"),
    [
        ({}, {}, DeliveryStatus.PENDING),
        ({"paused": True}, {}, DeliveryStatus.CONSUMER_PAUSED),
        ({"removed_at": NOW - timedelta(minutes=5)}, {}, DeliveryStatus.PENDING),
        ({"removed_at": NOW - timedelta(hours=2)}, {}, DeliveryStatus.CONSUMER_REMOVED),
        ({}, {"partition_key": "eu"}, DeliveryStatus.KEY_UNWANTED),
        ({}, {"watcher": "of another DAG"}, DeliveryStatus.NOT_WATCHED),
    ],
)
def test_a_delivery_starts_with_the_status_that_its_consumer_gives_it(dag_fields, event_fields, status):
    dag = consumer()
    for name, value in dag_fields.items():
        setattr(dag, name, value)

    delivery = assets.new_delivery(dag, event("a", **event_fields), CONSUMERS, NOW)

    assert (delivery.status, delivery.keys) == (status, ["uri:a"])


def test_pending_events_satisfy_a_condition_together_and_only_once():
    dag, pending = consumer(), assets.PendingDeliveries()
    deliveries = [assets.new_delivery(dag, event(uri), CONSUMERS, NOW) for uri in "aab"]
    satisfied = []
    for delivery in deliveries:
        pending.add(delivery)
        satisfied.append(pending.satisfy(dag))
    run = new_run(dag, new_graph()).record

    pending.consume(Changes(), dag, run)

    assert [*satisfied, pending.satisfy(dag)] == [False, False, True, False]
    assert {(delivery.status, delivery.run) for delivery in deliveries} == {(DeliveryStatus.TRIGGERED, run.id)}


@pytest.mark.parametrize(
    ("state", "hold"),
    [
        (RunState.RUNNING, (DeliveryStatus.AWAITS_RUN, None)),
        (RunState.FAILED, (DeliveryStatus.RUN_FAILED, None)),
        (RunState.SUCCESS, None),
    ],
)
def test_after_run_follows_the_state_of_the_producer(state, hold):
    producer = new_run(new_dag(), new_graph()).record
    producer.state = state

    assert assets.check_producer_run(event("a", task_id="write"), producer) == hold


def test_a_partition_is_complete_once_it_has_every_required_key_and_counts_an_event_once():
    dag, partitions, ids = consumer(assets=AssetUpdated("uri:a"), mappers="hours to day"), {}, itertools.count()
    required = {"day": {"uri:a": RequiredKeys(("00", "01"), 2)}}

    def add(event_id, key, already_counted=()):
        keyed = KeyedEvent(event_id, ["uri:a"], key, None)
        mapped = MappedEvent(event_id, [PartitionTarget("day", "uri:a", day(1), False)])
        assets.add_to_partitions(Changes(), dag, partitions, keyed, mapped, required, ids.__next__, already_counted)
        return assets.is_partition_complete(*partitions["day"], dag.spec.timing.assets)

    assert [add(1, "00"), add(2, "01", {(2, "day")}), add(3, "01")] == [False, False, True]
    run = assets.partition_run(dag, *partitions["day"], "suffix", NOW)
    assert (run.partition_key, run.partition_date) == ("day", day(1))
