"""Consumers of partitions. An event is pending until a runner has mapped it, and then has a share in each of those."""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from windward.engine import assets as partitions
from windward.engine import run_creation
from windward.model.assets import KeyedEvent, MappedEvent, RequiredKeys
from windward.model.records import Dag, DeliveryStatus, Partition, PartitionEvent
from windward.model.states import RunType
from windward.protocol.jobs import TimetableResult
from windward.scheduler.creation import create_run
from windward.scheduler.step import Step
from windward.store import assets
from windward.store import assets as stored

EVENTS_PER_QUESTION = 1000
RUNS_PER_STEP = 100
MAX_DETAIL_LENGTH = 500


def unmapped(step: Step, dag: Dag) -> list[KeyedEvent]:
    if not dag.spec.timing.mappers or not (pending := step.state.pending.get(dag.dag_id)):
        return []
    keys = {each.event: each.keys for each in pending}
    events = assets.unpartitioned_events(step.flushed(), dag.dag_id, EVENTS_PER_QUESTION)
    return [KeyedEvent(each.id, keys[each.id], each.partition_key or "", each.partition_date) for each in events]


def take_in(step: Step, dag: Dag, answer: TimetableResult) -> None:
    """Only for events that are still pending, since an answer can come twice, or after a drop."""
    if not answer.placed or answer.question.mappers != dag.spec.timing.mappers:
        return  # The load that changed the mappers asks again.
    pending = {each.event: each for each in step.state.pending[dag.dag_id]}
    asked = {each.id: each for each in answer.question.events}
    placed = [
        each for each in answer.placed if each.event in pending and pending[each.event].keys == asked[each.event].assets
    ]
    # An event that is mapped again must not start again what it has started.
    made = {(event, key): run for event, key, run in stored.partitions_of_events(step.flushed(), dag.dag_id, asked)}
    gathered = {
        each.key: (each, shares) for each, shares in stored.waiting_partitions(step.tx, dag.dag_id, keys=answer.needs)
    }
    for each in placed:
        shares = {
            key: share for key, share in _shares(each, asked[each.event]).items() if (each.event, key) not in made
        }
        for key, share in shares.items():
            if key not in gathered:
                gathered[key] = _open(step, dag, key, answer.needs[key]), []
            share.partition = gathered[key][0].id
            gathered[key][1].append(share)
            step.changes.add(share)
        delivery = pending.pop(each.event)
        if each.error:
            step.changes.update(delivery, fate=DeliveryStatus.KEY_REJECTED, detail=_shown(step, each.error))
        else:
            step.changes.update(delivery, fate=DeliveryStatus.IN_PARTITION if shares else DeliveryStatus.TRIGGERED)
    for partition, its_shares in gathered.values():
        step.changes.update(
            partition, complete=partitions.is_partition_complete(partition, its_shares, dag.spec.timing.assets)
        )
    step.state.pending[dag.dag_id] = list(pending.values())
    if pending:
        step.state.to_consult[dag.dag_id] = None


def complete(step: Step, dag: Dag) -> list[stored.PartitionWithEvents]:
    if not dag.spec.timing.mappers or not run_creation.allows_run_type(dag, RunType.ASSET_TRIGGERED):
        return []
    return stored.waiting_partitions(step.flushed(), dag.dag_id, complete=True, limit=RUNS_PER_STEP)


def make_runs(step: Step, dag: Dag, gathered: list[stored.PartitionWithEvents]) -> None:
    """Beyond `max_active_runs` they are queued, so that a key which comes again gets a run of its own."""
    latest: dict[int, int] = {}
    for partition, shares in gathered:
        run = run_creation.asset_run(dag, step.now, [], step.turn.new_id()[:8], step.now)
        run.partition_key, run.partition_date = partition.key, partitions.partition_date(shares)
        create_run(step, dag, run)
        step.changes.update(partition, run=run.id, needs={})
        latest |= {share.event: run.id for share in shares}
    unfinished = {
        event for event, _, run in stored.partitions_of_events(step.flushed(), dag.dag_id, latest) if run is None
    }
    for delivery in stored.deliveries_in_partitions(step.tx, dag.dag_id, latest.keys() - unfinished):
        step.changes.update(delivery, fate=DeliveryStatus.TRIGGERED, run=latest[delivery.event])


def release(step: Step, dag_id: str, events: Collection[int] | None = None) -> None:
    """Take events, or all of them, out of the partitions that have no run. They are pending again."""
    released = set()
    for partition, shares in stored.waiting_partitions(step.flushed(), dag_id):
        kept = [share for share in shares if events is not None and share.event not in events]
        for share in set(shares).difference(kept):
            step.changes.remove(share)
            released.add(share.event)
        if kept:
            condition = step.state.dags[dag_id].spec.timing.assets
            step.changes.update(partition, complete=partitions.is_partition_complete(partition, kept, condition))
        else:
            step.changes.remove(partition)
    for delivery in stored.deliveries_in_partitions(step.tx, dag_id, released):
        step.changes.update(delivery, fate=DeliveryStatus.PENDING)
        step.state.pending[dag_id].append(delivery)


def _open(step: Step, dag: Dag, key: str, needs: dict[str, RequiredKeys]) -> Partition:
    needs = {asset: replace(need, problem=need.problem and _shown(step, need.problem)) for asset, need in needs.items()}
    partition = Partition(id=step.state.counters.next_id(), dag_id=dag.dag_id, key=key, needs=needs)
    step.changes.add(partition)
    return partition


def _shares(placed: MappedEvent, event: KeyedEvent) -> dict[str, PartitionEvent]:
    """One for each partition, even if the condition names the event's asset twice."""
    places = defaultdict(list)
    for place in placed.targets:
        places[place.partition].append(place)
    return {
        key: PartitionEvent(
            partition=0,
            event=event.id,
            assets=[place.asset for place in some],
            key=event.key,
            date=some[0].date,
            carried=some[0].carried,
        )
        for key, some in places.items()
    }


def _shown(step: Step, text: str) -> str:
    return step.masker.mask(text)[:MAX_DETAIL_LENGTH]
