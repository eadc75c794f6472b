"""Queries on assets: who produces and consumes them, what became of their events, and what consumers wait for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from windward.engine import run_creation
from windward.engine.assets import initial_status, received_keys, satisfied_assets
from windward.model import assets as model, records
from windward.model.assets import AssetExpression, AssetSpec, FileSource, expression_keys, format_expression, is_met
from windward.model.errors import ConflictError, NotFoundError, suggestion
from windward.model.i18n import Phrase
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import AssetCursor, AssetEvent, Dag, DeliveryStatus, Partition, PartitionEvent, Run
from windward.model.spec import AssetUse, WatcherSpec
from windward.model.states import ACTIVE_RUN_STATES, RunType
from windward.queries import lookups, visibility
from windward.queries.formatting import pluralize
from windward.store import assets, backfills, dags, runs
from windward.store.assets import (
    EventWithRun as EventWithRun,
    count_triggering_events as count_triggering_events,
    count_waiting_partitions as count_waiting_partitions,
    events_by_id as events_by_id,
    failing_cursors as failing_cursors,
    latest_deliveries as latest_deliveries,
    latest_events as latest_events,
    triggering_events as triggering_events,
    updated_keys as updated_keys,
)
from windward.store.db.database import Transaction
from windward.store.db.schema import delivery

#: How many of a consumer's events, partitions, and missing keys of one partition are described.
MAX_EVENTS, MAX_PARTITIONS, MAX_KEYS = 10, 100, 3

STATUS_TEXT = {
    DeliveryStatus.PENDING: Phrase("pending, until the rest of its condition is met"),
    DeliveryStatus.TRIGGERED: Phrase("triggered a run"),
    DeliveryStatus.CONSUMER_PAUSED: Phrase("ignored, since it was paused"),
    DeliveryStatus.CONSUMER_REMOVED: Phrase("ignored, since no file had defined it for over an hour"),
    DeliveryStatus.DROPPED: Phrase("dropped by hand"),
    DeliveryStatus.NO_LONGER_WANTED: Phrase("ignored, since its schedule has changed"),
    DeliveryStatus.IN_PARTITION: Phrase("counted for a partition"),
    DeliveryStatus.KEY_REJECTED: Phrase("ignored, since a mapper rejected its partition key"),
    DeliveryStatus.KEY_MISSING: Phrase(
        "ignored, since it has no partition key, and this DAG takes only events that have one"
    ),
    DeliveryStatus.KEY_UNWANTED: Phrase(
        "ignored, since it has a partition key, and only a PartitionedAssetTimetable takes those"
    ),
    DeliveryStatus.AWAITS_RUN: Phrase("held, until the run that emitted it has succeeded"),
    DeliveryStatus.RUN_FAILED: Phrase("blocked, since the run that emitted it did not succeed"),
    DeliveryStatus.AWAITS_FILTER: Phrase("held, until its conditions have been checked"),
    DeliveryStatus.UNCHANGED: Phrase("ignored, since the content is unchanged"),
    DeliveryStatus.SAME_WRITE: Phrase("ignored, since another event has reported the same write"),
    DeliveryStatus.CHECK_FAILED: Phrase("blocked, since its check failed"),
    DeliveryStatus.NOT_WATCHED: Phrase("ignored, since it came from a source that only other DAGs follow"),
}
#: The statuses of the events that are not reported as ignored.
_NOT_IGNORED = (
    DeliveryStatus.PENDING,
    DeliveryStatus.TRIGGERED,
    DeliveryStatus.IN_PARTITION,
    DeliveryStatus.NOT_WATCHED,
    *records.HELD_BY_FILTER,
)


@dataclass
class DeclaredAsset:
    """An asset, with the DAGs that name it."""

    asset: AssetSpec
    #: The id of each DAG that names it, and how the DAG uses it.
    uses: list[tuple[str, AssetUse]] = field(default_factory=list)
    #: The ids of the DAGs that are scheduled on it.
    consumers: list[str] = field(default_factory=list)

    def tasks(self, role: str) -> list[tuple[str, str]]:
        """Return the DAG id and task id of each task that has the asset as an `inlet` or an `outlet`."""
        return [(dag_id, use.task_id or "") for dag_id, use in self.uses if use.role == role]

    @property
    def producers(self) -> list[str]:
        """The tasks that have the asset as an outlet, each as `DAG.TASK`."""
        return [f"{dag_id}.{task_id}" for dag_id, task_id in self.tasks("outlet")]

    def only_producer(self) -> str:
        """Return the id of the DAG that produces the asset. Raise unless there is exactly one."""
        name, dag_ids = self.asset.name, sorted({dag_id for dag_id, _ in self.tasks("outlet")})
        if not dag_ids:
            raise NotFoundError(f"No DAG has asset {name!r} as an outlet.")
        if len(dag_ids) > 1:
            raise ConflictError(f"Several DAGs produce asset {name!r}. Trigger one of: {', '.join(dag_ids)}.")
        return dag_ids[0]


@dataclass(frozen=True)
class DagDependency:
    """A sensor that waits for another DAG, or a task that triggers one."""

    upstream: str
    downstream: str
    #: True if the upstream DAG triggers the other, and False if the downstream one waits.
    triggers: bool
    #: The sensor or the triggering task.
    task_id: str
    #: The upstream tasks or groups that a sensor waits for. With none, it waits for the whole run.
    targets: tuple[str, ...]


class Outcome(NamedTuple):
    """What became of an event for one consumer. `text` describes the status and its detail."""

    dag_id: str
    status: DeliveryStatus
    detail: str | None
    run: Run | None
    text: str


class Forecast(NamedTuple):
    """What a consumer would do with a new event: a sentence, and whether a run would start."""

    text: str
    starts: bool = False


def declared_assets(tx: Transaction) -> list[DeclaredAsset]:
    """Return the assets that the current DAGs name."""
    return assets_of(lookups.current_dags(tx))


def assets_of(declaring: Iterable[Dag]) -> list[DeclaredAsset]:
    """Return the assets that some DAGs name, sorted by URI."""
    by_uri: dict[str, DeclaredAsset] = {}
    consumers_by_key = defaultdict(list)
    for dag in declaring:
        for use in dag.spec.assets:
            by_uri.setdefault(use.asset.uri, DeclaredAsset(use.asset)).uses.append((dag.dag_id, use))
        for key in expression_keys(dag.spec.timing.assets):
            consumers_by_key[key].append(dag.dag_id)
    for declared in by_uri.values():
        declared.consumers = sorted({dag_id for key in declared.asset.keys for dag_id in consumers_by_key[key]})
    return [by_uri[uri] for uri in sorted(by_uri)]


def get_asset(tx: Transaction, name: str) -> DeclaredAsset:
    """Return the asset that has this URI, or else this name."""
    declared = declared_assets(tx)
    known = {item.asset.name: item for item in declared} | {item.asset.uri: item for item in declared}
    if name not in known:
        raise NotFoundError(f"No DAG declares an asset {name!r}. {suggestion(name, known)}".strip())
    return known[name]


def producers_by_key(tx: Transaction, keys: Iterable[str]) -> dict[str, list[str]]:
    """Return, for each asset key, the names of the tasks that have it as an outlet."""
    producers: dict[str, list[str]] = {key: [] for key in keys}
    if not producers:
        return producers
    hidden = visibility.hidden_dags(tx)
    for dag in (*dags.list_dags(tx), *hidden.values()):
        outlets = [use for use in dag.spec.assets if use.role == "outlet" and not dag.removed_at]
        for use in outlets:
            name = f"{dag.dag_id}.{use.task_id}"
            if dag.dag_id in hidden:
                name = Phrase("a task that you may not see")
            elif dag.paused:
                name += " (paused)"
            for key in producers.keys() & use.asset.keys:
                producers[key].append(name)
    return producers


def dependencies_of(declaring: Iterable[Dag]) -> list[DagDependency]:
    """Return the dependencies that some DAGs declare. The DAG at the other end may not exist."""
    found = []
    for dag in declaring:
        if dag.removed_at:
            continue
        for reference in dag.spec.references:
            if reference.kind == "triggers":
                found.append(DagDependency(dag.dag_id, reference.name, True, reference.task_id, ()))
            elif reference.kind == "watches":
                found.append(DagDependency(reference.name, dag.dag_id, False, reference.task_id, reference.targets))
    return found


def connected_dependencies(dependencies: list[DagDependency], dag_ids: Iterable[str]) -> list[DagDependency]:
    """Return the dependencies that are upstream or downstream of some DAGs, at any distance."""
    start, found = set(dag_ids), set[DagDependency]()
    for upwards in (True, False):
        by_dag = defaultdict(list)
        for dependency in dependencies:
            by_dag[dependency.downstream if upwards else dependency.upstream].append(dependency)
        pending = list(start)
        while pending:
            for dependency in by_dag.pop(pending.pop(), ()):
                found.add(dependency)
                pending.append(dependency.upstream if upwards else dependency.downstream)
    return [dependency for dependency in dependencies if dependency in found]


def pending_keys_by_dag(tx: Transaction) -> dict[str, set[str]]:
    """Return, for each consumer DAG, the parts of its asset condition that have a pending event."""
    query = sa.select(delivery.c.dag_id, delivery.c["keys"]).distinct().where(delivery.c.fate == DeliveryStatus.PENDING)
    pending = defaultdict(set)
    for dag_id, keys in tx.execute(query):
        pending[dag_id].update(keys)
    return dict(pending)


def is_condition_met(tx: Transaction, dag: Dag, extra_keys: Iterable[str] = ()) -> bool:
    """Return whether a consumer's pending events, with further events for `extra_keys`, are enough for a run."""
    condition = dag.spec.timing.assets
    if not condition or dag.spec.timing.mappers:
        return False
    return is_met(condition, {*updated_keys(tx, dag.dag_id), *extra_keys})


def blocking_reason(tx: Transaction, dag: Dag, now: datetime) -> Reason | None:
    """Return what keeps a consumer from getting a run once its condition is met."""
    active_backfills = {backfill.id: backfill for backfill in backfills.list_backfills(tx, dag.dag_id, active=True)}
    active_runs = runs.list_runs(tx, dag.dag_id, states=ACTIVE_RUN_STATES)
    if not dag.spec.timing.waits_for_assets:
        return run_creation.creation_blocking_reason(dag, RunType.ASSET_TRIGGERED, active_runs, active_backfills, now)
    if reason := run_creation.creation_blocking_reason(dag, RunType.SCHEDULED, active_runs, active_backfills, now):
        return reason
    if not dag.next_interval:
        return Reason(ReasonCode.SCHEDULE_ENDED)
    return Reason(ReasonCode.NOT_DUE, until=dag.next_interval.due) if dag.next_interval.due > now else None


def forecast(tx: Transaction, dag: Dag, asset: AssetSpec, partition_key: str | None, now: datetime) -> Forecast:
    """Return what a consumer would do with an event that is recorded now."""
    status = initial_status(dag, now, partition_key)
    if status is DeliveryStatus.CONSUMER_PAUSED:
        return Forecast(Phrase("It is paused, so it ignores the event."))
    if status is not DeliveryStatus.PENDING:
        return Forecast(Phrase("The event is {fate}.", fate=STATUS_TEXT[status]))
    if dag.spec.timing.mappers and not dag.problem:
        return Forecast(Phrase("Its mappers decide, by the partition key."))
    if not dag.spec.timing.mappers and not is_condition_met(tx, dag, asset.keys):
        return Forecast(Phrase("It keeps the event, and waits for its other datasets."))
    if reason := blocking_reason(tx, dag, now):
        return Forecast(Phrase("It keeps the event, and does not start yet: {cause}.", cause=reason.phrase))
    if dag.spec.timing.event_filter_for(asset.uri).needs_runner:
        return Forecast(Phrase("It starts, if the event passes its conditions."), starts=True)
    return Forecast(Phrase("It starts."), starts=True)


def with_detail(status_text: str, detail: str | None) -> str:
    """Return the text of a delivery's status, followed by its detail if it has one."""
    return Phrase("{fate}: {detail}", fate=status_text, detail=detail) if detail else status_text


def delivery_outcomes(tx: Transaction, events: Sequence[EventWithRun], now: datetime) -> dict[int, list[Outcome]]:
    """Return what became of events for each consumer, by event id. If one is enough for a run, say what blocks that."""
    deliveries = assets.deliveries_of_events(tx, [event.id for event, _ in events])
    blocked = {}
    for dag in dags.list_dags(tx, {item.dag_id for item, _ in deliveries if item.status is DeliveryStatus.PENDING}):
        if is_condition_met(tx, dag):
            reason = blocking_reason(tx, dag, now)
            cause = reason.phrase if reason else Phrase("its run is about to be created")
            blocked[dag.dag_id, DeliveryStatus.PENDING] = Phrase("pending, since {cause}", cause=cause)
    outcomes = defaultdict(list)
    for item, run in deliveries:
        text = with_detail(blocked.get((item.dag_id, item.status), STATUS_TEXT[item.status]), item.detail)
        outcomes[item.event].append(Outcome(item.dag_id, item.status, item.detail, run, text))
    return outcomes


def describe_met_condition(tx: Transaction, dag: Dag, now: datetime) -> Phrase:
    """Describe why a consumer whose condition is met has no run for it yet."""
    if reason := blocking_reason(tx, dag, now):
        return Phrase("its assets have been updated, but {cause}", cause=reason.phrase)
    return Phrase("its assets have been updated, and its run is about to be created")


def describe_held_events(tx: Transaction, dag: Dag) -> list[str]:
    """Return a line for each event that a consumer's event filters are still holding."""
    if not dag.spec.timing.event_filters and not dag.spec.watchers:
        return []
    held = assets.deliveries_with_status(tx, records.HELD_BY_FILTER, dag_id=dag.dag_id)
    lines = [_describe_event(item) for item in held[:MAX_EVENTS]]
    if len(held) > MAX_EVENTS:
        lines.append(Phrase("and {count:more event}", count=len(held) - MAX_EVENTS))
    return lines


def describe_ignored_events(tx: Transaction, dag: Dag) -> list[str]:
    """Return a line for each of a consumer's latest events that did not count towards a run."""
    latest = latest_deliveries(tx, dag.dag_id, MAX_EVENTS)
    return [_describe_event(item) for item in latest if item[0].status not in _NOT_IGNORED]


def describe_errors(failing: Iterable[AssetCursor], dag: Dag) -> list[tuple[AssetCursor, str]]:
    """Return the failing cursors that belong to a DAG's event filters and watchers, each with a sentence."""
    watchers = {watcher.key: watcher for watcher in dag.spec.watchers}
    own = [cursor for cursor in failing if cursor.dag_id == dag.dag_id or cursor.id in watchers]
    return [(cursor, _describe_error(cursor, watchers.get(cursor.id))) for cursor in own]


def describe_source(event: AssetEvent, run: Run | None) -> str:
    """Describe where an event came from: a task, another instance, a watcher or an outside caller."""
    if run:
        return f"{run.dag_id}.{event.task_id} in {run.run_id}"
    if event.task_id:
        return event.task_id
    if event.watcher and (remote := event.extra.get("from_instance")):
        return Phrase("the instance at {connection}", connection=remote["conn_id"])
    return Phrase("a watcher") if event.watcher else Phrase("outside")


def describe_waiting_partitions(tx: Transaction, dag_id: str, condition: AssetExpression) -> tuple[str, list[str]]:
    """Return a summary of a consumer's partitions that have no run, and a line for each of the oldest."""
    parts = []
    if count := count_waiting_partitions(tx)[dag_id]:
        parts.append(f"{pluralize(count, 'partition')} without a run")
    if unpartitioned := assets.unpartitioned_events(tx, dag_id):
        parts.append(f"{pluralize(len(unpartitioned), 'event')} yet to go through its mappers")
    if count > MAX_PARTITIONS:
        parts.append(f"these are the oldest {MAX_PARTITIONS}")
    lines = [
        f"{partition.key}: {_describe_partition(partition, events, condition)}"
        for partition, events in assets.waiting_partitions(tx, dag_id, limit=MAX_PARTITIONS)
    ]
    return ", and ".join(parts) or f"for a partition of {format_expression(condition)}", lines


def watchers_without_files(tx: Transaction, dag: Dag) -> list[WatcherSpec]:
    """Return a DAG's file watchers that find no file. That may be normal, or the path may be misspelt."""
    found = []
    for watcher in dag.spec.watchers:
        cursor = assets.get_cursor(tx, watcher.key) if isinstance(watcher.source, FileSource) else None
        if cursor and cursor.position == "" and not cursor.problem:
            found.append(watcher)
    return found


def watcher_name(watcher: WatcherSpec) -> str:
    """Return what to call a watcher in a sentence."""
    return model.describe_source(watcher.source) if watcher.source else Phrase("the watcher {name}", name=watcher.name)


def _describe_error(cursor: AssetCursor, watcher: WatcherSpec | None) -> str:
    if watcher:
        subject = Phrase("{watcher} fails for {asset}", watcher=watcher_name(watcher), asset=watcher.asset.title)
    else:
        subject = Phrase("the events of {asset} cannot be checked for {dag}", asset=cursor.uri, dag=cursor.dag_id)
    since = cursor.problem_since
    return Phrase("{subject}, since {time}: {problem}", subject=subject, time=since, problem=cursor.problem)


def _describe_event(item: assets.DeliveryWithEvent) -> str:
    delivered, event, run = item
    name = AssetSpec(event.uri, event.name).title
    if event.partition_key:
        name += f" [{event.partition_key}]"
    status, source = with_detail(STATUS_TEXT[delivered.status], delivered.detail), describe_source(event, run)
    return Phrase(
        "event {id} of {asset}, from {source}: {fate}", id=str(event.id), asset=name, source=source, fate=status
    )


def _describe_partition(partition: Partition, events: Sequence[PartitionEvent], condition: AssetExpression) -> str:
    if partition.complete:
        return "complete, and its run is about to be created"
    received, satisfied = received_keys(events), satisfied_assets(partition, events)
    parts = []
    for asset in dict.fromkeys(expression_keys(condition)):
        if asset in satisfied:
            continue
        name, required = asset.partition(":")[2], partition.needs.get(asset)
        if not required:
            parts.append(f"waiting for {name}")
        elif required.problem:
            parts.append(f"the window for {name} fails ({required.problem})")
        elif required.count > len(required.keys):
            parts.append(f"it needs {required.count:,} keys of {name}, and the window has only {len(required.keys):,}")
        else:
            missing = [key for key in required.keys if key not in received.get(asset, ())]
            listed = ", ".join(missing[:MAX_KEYS])
            if len(missing) > MAX_KEYS:
                listed += f" and {len(missing) - MAX_KEYS:,} more"
            arrived = len(required.keys) - len(missing)
            parts.append(f"{arrived:,} of {required.count:,} from {name}, waiting for {listed}")
    return "; ".join(parts)
