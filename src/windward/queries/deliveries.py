"""Explain what became of asset events, and what a consumer DAG or its partitions still wait for."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from windward.engine import assets as partitions
from windward.engine import run_creation
from windward.engine.assets import initial_status
from windward.model.assets import AssetExpression, AssetSpec, FileSource, expression_keys, format_expression, is_met
from windward.model.assets import describe_source as name_of
from windward.model.i18n import Phrase
from windward.model.reasons import Reason
from windward.model.records import (
    HELD_BY_FILTER,
    AssetCursor,
    AssetEvent,
    Dag,
    DeliveryStatus,
    Partition,
    PartitionEvent,
    Run,
)
from windward.model.spec import WatcherSpec
from windward.model.states import ACTIVE_RUN_STATES, RunType
from windward.queries import formatting
from windward.store import assets, backfills, dags, runs
from windward.store import assets as stored
from windward.store.db.database import Transaction

RECENT_EVENTS = 10
MAX_HELD = 10

STATUS_TEXT = {
    DeliveryStatus.PENDING: Phrase("pending, until the rest of its condition is met"),
    DeliveryStatus.TRIGGERED: Phrase("triggered a run"),
    DeliveryStatus.CONSUMER_PAUSED: Phrase("ignored, since it was paused"),
    DeliveryStatus.CONSUMER_REMOVED: Phrase("ignored, since no file had defined it for over an hour"),
    DeliveryStatus.DROPPED: Phrase("dropped by hand"),
    DeliveryStatus.NO_LONGER_WANTED: Phrase("ignored, since its schedule has changed"),
    DeliveryStatus.IN_PARTITION: Phrase("counted for a partition"),
    DeliveryStatus.KEY_REJECTED: Phrase("ignored, since a mapper refused its partition key"),
    DeliveryStatus.KEY_MISSING: Phrase(
        "ignored, since it has no partition key, and this DAG takes only events that have one"
    ),
    DeliveryStatus.KEY_UNWANTED: Phrase(
        "ignored, since it has a partition key, and only a PartitionedAssetTimetable takes those"
    ),
    DeliveryStatus.AWAITS_RUN: Phrase("held, until the run that emitted it has succeeded"),
    DeliveryStatus.RUN_FAILED: Phrase("blocked, since the run that emitted it did not succeed"),
    DeliveryStatus.AWAITS_FILTER: Phrase("held, until it has been examined"),
    DeliveryStatus.UNCHANGED: Phrase("ignored, since the content is unchanged"),
    DeliveryStatus.SAME_WRITE: Phrase("ignored, since another event has told of the same write"),
    DeliveryStatus.CHECK_FAILED: Phrase("blocked, since its check failed"),
    DeliveryStatus.NOT_WATCHED: Phrase("ignored, since it came from a source that only other DAGs follow"),
}
_TAKEN = (DeliveryStatus.PENDING, DeliveryStatus.TRIGGERED, DeliveryStatus.IN_PARTITION)


class Forecast(NamedTuple):
    text: str
    starts: bool = False


def with_detail(fate: str, detail: str | None) -> str:
    """`fate` is one of `FATES`, or stands for one."""
    return Phrase("{fate}: {detail}", fate=fate, detail=detail) if detail else fate


def describe_delivery(tx: Transaction, dag_id: str, fate: DeliveryStatus, detail: str | None, now: datetime) -> str:
    """Return in words what became of an event for one consumer, with what holds up a run that it is enough for."""
    dag = dags.get_dag(tx, dag_id) if fate is DeliveryStatus.PENDING else None
    if dag and is_condition_met(tx, dag):
        reason = blocking_reason(tx, dag, now)
        cause = reason.phrase if reason else Phrase("its run is about to be made")
        return with_detail(Phrase("pending, since {cause}", cause=cause), detail)
    return with_detail(STATUS_TEXT[fate], detail)


def is_condition_met(tx: Transaction, dag: Dag, also: Iterable[str] = ()) -> bool:
    """Return whether the consumer's pending events, and those with the keys of `also`, are enough for a run."""
    condition = dag.spec.timing.assets
    if not condition or dag.spec.timing.mappers:
        return False
    return is_met(condition, {*assets.updated_keys(tx, dag.dag_id), *also})


def blocking_reason(tx: Transaction, dag: Dag, now: datetime) -> Reason | None:
    """Return what keeps the consumer from getting a run once its condition is met."""
    under_way = {backfill.id: backfill for backfill in backfills.list_backfills(tx, dag.dag_id, under_way=True)}
    active = runs.list_runs(tx, dag.dag_id, states=ACTIVE_RUN_STATES)
    return run_creation.creation_blocking_reason(dag, RunType.ASSET_TRIGGERED, active, under_way, now)


def describe_met_condition(tx: Transaction, dag: Dag, now: datetime) -> Phrase:
    """Return in words why a consumer whose condition is met has no run for it yet."""
    if reason := blocking_reason(tx, dag, now):
        return Phrase("its assets have been updated, but {cause}", cause=reason.phrase)
    return Phrase("its assets have been updated, and its run is about to be made")


def forecast(tx: Transaction, dag: Dag, asset: AssetSpec, partition_key: str | None, now: datetime) -> Forecast:
    """Return what the consumer would do with an event that is recorded now."""
    fate = initial_status(dag, now, partition_key)
    if fate is DeliveryStatus.CONSUMER_PAUSED:
        return Forecast(Phrase("It is paused, so it ignores the event."))
    if fate is not DeliveryStatus.PENDING:
        return Forecast(Phrase("The event is {fate}.", fate=STATUS_TEXT[fate]))
    if dag.spec.timing.mappers and not dag.problem:
        return Forecast(Phrase("Its mappers decide, by the partition key."))
    if not dag.spec.timing.mappers and not is_condition_met(tx, dag, asset.keys):
        return Forecast(Phrase("It keeps the event, and waits for its other datasets."))
    if reason := blocking_reason(tx, dag, now):
        return Forecast(Phrase("It keeps the event, and does not start yet: {cause}.", cause=reason.phrase))
    if dag.spec.timing.event_filter_for(asset.uri).needs_runner:
        return Forecast(Phrase("It starts, if the event passes its conditions."), starts=True)
    return Forecast(Phrase("It starts."), starts=True)


def describe_held_events(tx: Transaction, dag: Dag) -> list[str]:
    found = (
        assets.deliveries_with_status(tx, HELD_BY_FILTER, dag_id=dag.dag_id)
        if dag.spec.timing.event_filters or dag.spec.watchers
        else []
    )
    more = [Phrase("and {count:more event}", count=len(found) - MAX_HELD)] if len(found) > MAX_HELD else []
    return [*map(_line, found[:MAX_HELD]), *more]


def describe_ignored_events(tx: Transaction, dag: Dag) -> list[str]:
    """Of its latest events, those that did not count."""
    latest = assets.latest_deliveries(tx, dag.dag_id, RECENT_EVENTS)
    return [
        _line(each) for each in latest if each[0].fate not in (*_TAKEN, *HELD_BY_FILTER, DeliveryStatus.NOT_WATCHED)
    ]


def describe_errors(troubled: Iterable[AssetCursor], dag: Dag) -> list[tuple[AssetCursor, str]]:
    """Those of its gates and its watchers, each with a sentence."""
    watchers = {each.key: each for each in dag.spec.watchers}
    return [
        (seen, _trouble(seen, watchers.get(seen.id)))
        for seen in troubled
        if seen.dag_id == dag.dag_id or seen.id in watchers
    ]


def watchers_without_files(tx: Transaction, dag: Dag) -> list[WatcherSpec]:
    """That may be as it should, or the path may be misspelt."""
    of_files = (
        (each, assets.get_cursor(tx, each.key)) for each in dag.spec.watchers if isinstance(each.source, FileSource)
    )
    return [watcher for watcher, seen in of_files if seen and seen.position == "" and not seen.problem]


def describe_source(event: AssetEvent, run: Run | None) -> str:
    if run or event.task_id:
        return f"{run.dag_id}.{event.task_id} in {run.run_id}" if run else str(event.task_id)
    if event.watcher and (peer := event.extra.get("from_instance")):
        return Phrase("the instance at {connection}", connection=peer["conn_id"])
    return Phrase("a watch") if event.watcher else Phrase("outside")


def watcher_name(watcher: WatcherSpec) -> str:
    return name_of(watcher.source) if watcher.source else Phrase("the watcher {name}", name=watcher.name)


def _trouble(seen: AssetCursor, watcher: WatcherSpec | None) -> str:
    if watcher:
        subject = Phrase("{watcher} fails for {asset}", watcher=watcher_name(watcher), asset=watcher.asset.title)
    else:
        subject = Phrase("the events of {asset} cannot be examined for {dag}", asset=seen.uri, dag=seen.dag_id)
    return Phrase("{subject}, since {time}: {problem}", subject=subject, time=seen.problem_since, problem=seen.problem)


def _line(found: assets.DeliveryWithEvent) -> str:
    delivery, event, run = found
    name = AssetSpec(event.uri, event.name).title + f" [{event.partition_key}]" * bool(event.partition_key)
    source = describe_source(event, run)
    fate = with_detail(STATUS_TEXT[delivery.fate], delivery.detail)
    return Phrase(
        "event {id} of {asset}, from {source}: {fate}", id=str(event.id), asset=name, source=source, fate=fate
    )


MAX_PARTITIONS = 100
MAX_KEYS = 3


def describe_waiting_partitions(tx: Transaction, dag_id: str, condition: AssetExpression) -> tuple[str, list[str]]:
    """A summary, and a line for each of the oldest partitions."""
    count, unmapped = stored.count_waiting_partitions(tx, dag_id), len(assets.unpartitioned_events(tx, dag_id))
    parts = [
        f"{formatting.pluralize(count, 'partition')} without a run" * bool(count),
        f"{formatting.pluralize(unmapped, 'event')} yet to go through its mappers" * bool(unmapped),
        f"these are the oldest {MAX_PARTITIONS}" * (count > MAX_PARTITIONS),
    ]
    lines = [
        f"{partition.key}: {'; '.join(_lacking(partition, shares, condition))}"
        for partition, shares in stored.waiting_partitions(tx, dag_id, limit=MAX_PARTITIONS)
    ]
    return ", and ".join(filter(None, parts)) or f"for a partition of {format_expression(condition)}", lines


def _lacking(partition: Partition, shares: Sequence[PartitionEvent], condition: AssetExpression) -> Iterator[str]:
    if partition.complete:
        yield "complete, and its run is about to be made"
        return
    arrived, satisfied = partitions.received_keys(shares), partitions.satisfied_assets(partition, shares)
    for asset in (each for each in dict.fromkeys(expression_keys(condition)) if each not in satisfied):
        name, need = asset.partition(":")[2], partition.needs.get(asset)
        if not need:
            yield f"waiting for {name}"
        elif need.problem:
            yield f"the window for {name} fails ({need.problem})"
        elif need.count > len(need.keys):
            yield f"it needs {need.count:,} keys of {name}, and the window has only {len(need.keys):,}"
        else:
            missing = [key for key in need.keys if key not in arrived.get(asset, ())]
            more = f" and {len(missing) - MAX_KEYS:,} more" * (len(missing) > MAX_KEYS)
            have = len(need.keys) - len(missing)
            yield f"{have:,} of {need.count:,} from {name}, waiting for {', '.join(missing[:MAX_KEYS])}{more}"
