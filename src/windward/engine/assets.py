"""What a consumer does with an asset event. The scheduler and the preview of an event both decide it here."""

from datetime import datetime, timedelta

from windward.model.records import Dag, Fate

#: A deploy can take a consumer's file away for a while. Its events wait for it this long.
ABSENCE_ALLOWED = timedelta(hours=1)


def fate_on_arrival(dag: Dag, now: datetime, partition_key: str | None, watcher: str | None = None) -> Fate:
    """Return `PENDING` if the consumer takes the event, and otherwise why it does not."""
    if dag.removed_at and now - dag.removed_at >= ABSENCE_ALLOWED:
        return Fate.CONSUMER_REMOVED
    # A watched source catches up after a pause, also while another DAG keeps it going.
    if dag.paused and not watcher:
        return Fate.CONSUMER_PAUSED
    return mismatch(dag, partition_key, watcher) or Fate.PENDING


def mismatch(dag: Dag, partition_key: str | None, watcher: str | None) -> Fate | None:
    """Return why the consumer's schedule does not take events of this kind, or None if it does."""
    if watcher and all(own.key != watcher for own in dag.spec.watchers):
        return Fate.NOT_WATCHED
    # Events with a partition key and those without have separate consumers.
    if dag.spec.timing.mappers:
        return None if partition_key else Fate.KEY_MISSING
    return Fate.KEY_UNWANTED if partition_key else None
