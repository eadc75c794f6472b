"""Asset events. Each gets one delivery row per consumer, in the commit of the result that emitted it."""

import json
from datetime import datetime, timedelta

from windward.model.assets import is_met, keys_of
from windward.model.records import AssetEvent, Dag, Delivery, Fate, Run, TaskInstance
from windward.model.schedules import Interval
from windward.protocol.reports import Emitted
from windward.scheduler.step import Step
from windward.store import assets as stored

#: A deploy can take a consumer's file away for a while. Its events wait for it this long.
ABSENCE_ALLOWED = timedelta(hours=1)


def emit(step: Step, source: TaskInstance, emitted: Emitted) -> None:
    event = AssetEvent(
        id=step.state.counters.next_id(),
        uri=emitted.asset.uri,
        name=emitted.asset.name,
        aliases=list(emitted.aliases),
        extra=json.loads(emitted.extra),
        created_at=step.now,
        run=source.run,
        task_id=source.task_id,
        map_index=source.map_index,
    )
    step.changes.add(event)
    for dag_id in sorted({dag_id for key in event.keys for dag_id in step.state.consumers.get(key, ())}):
        dag = step.state.dags[dag_id]
        if not dag.removed_at or step.now - dag.removed_at < ABSENCE_ALLOWED:
            _deliver(step, event, dag)


def adopt_condition(step: Step, dag: Dag, noticed_at: datetime | None) -> None:
    """Follow a new or changed condition."""
    wanted = set(keys_of(dag.spec.timing.assets))
    for delivery in step.state.pending[dag.dag_id]:
        if wanted.isdisjoint(delivery.keys):
            step.changes.update(delivery, fate=Fate.NO_LONGER_WANTED)
    step.state.pending[dag.dag_id] = [each for each in step.state.pending[dag.dag_id] if each.fate is Fate.PENDING]
    # A producer can finish while its consumer's file, saved at the same time, is still loading.
    for key in sorted(wanted) if noticed_at else ():
        for event in stored.undelivered_since(step.flushed(), key, dag.dag_id, noticed_at or step.now):
            _deliver(step, event, dag)


def condition_is_met(step: Step, dag: Dag) -> bool:
    condition, pending = dag.spec.timing.assets, step.state.pending.get(dag.dag_id)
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


def _deliver(step: Step, event: AssetEvent, dag: Dag) -> None:
    keys = [key for key in event.keys if dag.dag_id in step.state.consumers.get(key, ())]
    delivery = Delivery(
        event=event.id, dag_id=dag.dag_id, keys=keys, fate=Fate.CONSUMER_PAUSED if dag.paused else Fate.PENDING
    )
    step.changes.add(delivery)
    if not dag.paused:
        step.state.pending[dag.dag_id].append(delivery)
        step.tend(dag.dag_id)
