"""What keeps an asset's events from a consumer, in words."""

from collections.abc import Iterable

from windward.model.assets import AssetSpec, Files, name_of
from windward.model.phrases import Phrase
from windward.model.records import HELD, AssetEvent, Dag, Fate, Observation, Run
from windward.model.spec import WatcherSpec
from windward.store import assets
from windward.store.database import Transaction

RECENT_EVENTS = 10
MAX_HELD = 10

FATES = {
    Fate.PENDING: Phrase("pending, until the rest of its condition is met"),
    Fate.TRIGGERED: Phrase("triggered a run"),
    Fate.CONSUMER_PAUSED: Phrase("ignored, since it was paused"),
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
    Fate.CHECK_FAILED: Phrase("blocked, since its check failed"),
    Fate.NOT_WATCHED: Phrase("ignored, since it came from a source that only other DAGs follow"),
}
_TAKEN = (Fate.PENDING, Fate.TRIGGERED, Fate.IN_PARTITION)


def said(fate: str, detail: str | None) -> str:
    """`fate` is one of `FATES`, or stands for one."""
    return Phrase("{fate}: {detail}", fate=fate, detail=detail) if detail else fate


def held(tx: Transaction, dag: Dag) -> list[str]:
    found = assets.with_fate(tx, HELD, dag_id=dag.dag_id) if dag.spec.timing.gates else []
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
