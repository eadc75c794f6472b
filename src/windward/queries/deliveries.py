"""What keeps an asset's events from a consumer, in words."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from windward.engine import planning
from windward.engine.assets import fate_on_arrival
from windward.model.assets import AssetSpec, Files, is_met, name_of
from windward.model.phrases import Phrase
from windward.model.reasons import Reason
from windward.model.records import HELD, AssetEvent, Dag, Fate, Observation, Run
from windward.model.spec import WatcherSpec
from windward.model.states import ACTIVE, RunType
from windward.store import assets, backfills, dags, runs
from windward.store.database import Transaction

RECENT_EVENTS = 10
MAX_HELD = 10

FATES = {
    Fate.PENDING: Phrase("pending, until the rest of its condition is met"),
    Fate.TRIGGERED: Phrase("triggered a run"),
    Fate.CONSUMER_PAUSED: Phrase("ignored, since it was paused"),
    Fate.CONSUMER_REMOVED: Phrase("ignored, since no file had defined it for over an hour"),
    Fate.DROPPED: Phrase("dropped by hand"),
    Fate.NO_LONGER_WANTED: Phrase("ignored, since its schedule has changed"),
    Fate.IN_PARTITION: Phrase("counted for a partition"),
    Fate.KEY_REFUSED: Phrase("ignored, since a mapper refused its partition key"),
    Fate.KEY_MISSING: Phrase("ignored, since it has no partition key, and this DAG takes only events that have one"),
    Fate.KEY_UNWANTED: Phrase(
        "ignored, since it has a partition key, and only a PartitionedAssetTimetable takes those"
    ),
    Fate.AWAITS_RUN: Phrase("held, until the run that emitted it has succeeded"),
    Fate.RUN_FAILED: Phrase("blocked, since the run that emitted it did not succeed"),
    Fate.UNEXAMINED: Phrase("held, until it has been examined"),
    Fate.UNCHANGED: Phrase("ignored, since the content is unchanged"),
    Fate.SAME_WRITE: Phrase("ignored, since another event has told of the same write"),
    Fate.CHECK_FAILED: Phrase("blocked, since its check failed"),
    Fate.NOT_WATCHED: Phrase("ignored, since it came from a source that only other DAGs follow"),
}
_TAKEN = (Fate.PENDING, Fate.TRIGGERED, Fate.IN_PARTITION)


class Forecast(NamedTuple):
    text: str
    starts: bool = False


def said(fate: str, detail: str | None) -> str:
    """`fate` is one of `FATES`, or stands for one."""
    return Phrase("{fate}: {detail}", fate=fate, detail=detail) if detail else fate


def outcome(tx: Transaction, dag_id: str, fate: Fate, detail: str | None, now: datetime) -> str:
    """Return in words what became of an event for one consumer, with what holds up a run that it is enough for."""
    dag = dags.named(tx, dag_id) if fate is Fate.PENDING else None
    if dag and is_condition_met(tx, dag):
        reason = why_no_run(tx, dag, now)
        cause = reason.phrase if reason else Phrase("its run is about to be made")
        return said(Phrase("pending, since {cause}", cause=cause), detail)
    return said(FATES[fate], detail)


def is_condition_met(tx: Transaction, dag: Dag, also: Iterable[str] = ()) -> bool:
    """Return whether the consumer's pending events, and those with the keys of `also`, are enough for a run."""
    condition = dag.spec.timing.assets
    if not condition or dag.spec.timing.mappers:
        return False
    return is_met(condition, {*assets.updated_keys(tx, dag.dag_id), *also})


def why_no_run(tx: Transaction, dag: Dag, now: datetime) -> Reason | None:
    """Return what keeps the consumer from getting a run once its condition is met."""
    under_way = {backfill.id: backfill for backfill in backfills.listing(tx, dag.dag_id, under_way=True)}
    active = runs.listing(tx, dag.dag_id, states=ACTIVE)
    return planning.why_no_new_run(dag, RunType.ASSET_TRIGGERED, active, under_way, now)


def met_condition(tx: Transaction, dag: Dag, now: datetime) -> Phrase:
    """Return in words why a consumer whose condition is met has no run for it yet."""
    if reason := why_no_run(tx, dag, now):
        return Phrase("its assets have been updated, but {cause}", cause=reason.phrase)
    return Phrase("its assets have been updated, and its run is about to be made")


def forecast(tx: Transaction, dag: Dag, asset: AssetSpec, partition_key: str | None, now: datetime) -> Forecast:
    """Return what the consumer would do with an event that is recorded now."""
    fate = fate_on_arrival(dag, now, partition_key)
    if fate is Fate.CONSUMER_PAUSED:
        return Forecast(Phrase("It is paused, so it ignores the event."))
    if fate is not Fate.PENDING:
        return Forecast(Phrase("The event is {fate}.", fate=FATES[fate]))
    if dag.spec.timing.mappers and not dag.problem:
        return Forecast(Phrase("Its mappers decide, by the partition key."))
    if not dag.spec.timing.mappers and not is_condition_met(tx, dag, asset.keys):
        return Forecast(Phrase("It keeps the event, and waits for its other datasets."))
    if reason := why_no_run(tx, dag, now):
        return Forecast(Phrase("It keeps the event, and does not start yet: {cause}.", cause=reason.phrase))
    if dag.spec.timing.gate_for(asset.uri).needs_a_runner:
        return Forecast(Phrase("It starts, if the event passes its conditions."), starts=True)
    return Forecast(Phrase("It starts."), starts=True)


def held(tx: Transaction, dag: Dag) -> list[str]:
    found = assets.with_fate(tx, HELD, dag_id=dag.dag_id) if dag.spec.timing.event_filters or dag.spec.watchers else []
    more = [Phrase("and {count:more event}", count=len(found) - MAX_HELD)] if len(found) > MAX_HELD else []
    return [*map(_line, found[:MAX_HELD]), *more]


def kept_out(tx: Transaction, dag: Dag) -> list[str]:
    """Of its latest events, those that did not count."""
    latest = assets.latest_for(tx, dag.dag_id, RECENT_EVENTS)
    return [_line(each) for each in latest if each[0].fate not in (*_TAKEN, *HELD, Fate.NOT_WATCHED)]


def troubles(troubled: Iterable[Observation], dag: Dag) -> list[tuple[Observation, str]]:
    """Those of its gates and its watchers, each with a sentence."""
    watchers = {each.key: each for each in dag.spec.watchers}
    return [
        (seen, _trouble(seen, watchers.get(seen.id)))
        for seen in troubled
        if seen.dag_id == dag.dag_id or seen.id in watchers
    ]


def seeing_nothing(tx: Transaction, dag: Dag) -> list[WatcherSpec]:
    """That may be as it should, or the path may be misspelt."""
    of_files = ((each, assets.observed(tx, each.key)) for each in dag.spec.watchers if isinstance(each.source, Files))
    return [watcher for watcher, seen in of_files if seen and seen.position == "" and not seen.problem]


def origin_of(event: AssetEvent, run: Run | None) -> str:
    if run or event.task_id:
        return f"{run.dag_id}.{event.task_id} in {run.run_id}" if run else str(event.task_id)
    if event.watcher and (peer := event.extra.get("from_instance")):
        return Phrase("the instance at {connection}", connection=peer["conn_id"])
    return Phrase("a watch") if event.watcher else Phrase("outside")


def watcher_name(watcher: WatcherSpec) -> str:
    return name_of(watcher.source) if watcher.source else Phrase("the watcher {name}", name=watcher.name)


def _trouble(seen: Observation, watcher: WatcherSpec | None) -> str:
    if watcher:
        subject = Phrase("{watcher} fails for {asset}", watcher=watcher_name(watcher), asset=watcher.asset.title)
    else:
        subject = Phrase("the events of {asset} cannot be examined for {dag}", asset=seen.uri, dag=seen.dag_id)
    return Phrase("{subject}, since {time}: {problem}", subject=subject, time=seen.problem_since, problem=seen.problem)


def _line(found: assets.Delivered) -> str:
    delivery, event, run = found
    name = AssetSpec(event.uri, event.name).title + f" [{event.partition_key}]" * bool(event.partition_key)
    source = origin_of(event, run)
    fate = said(FATES[delivery.fate], delivery.detail)
    return Phrase(
        "event {id} of {asset}, from {source}: {fate}", id=str(event.id), asset=name, source=source, fate=fate
    )
