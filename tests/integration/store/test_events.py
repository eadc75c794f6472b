"""The event stream's table and cursors."""

from datetime import UTC, datetime, timedelta

from windward.engine.state import Changes
from windward.model.events import AssetAliasDeclared
from windward.model.records import Event
from windward.store import events
from windward.store.db import records
from windward.store.db.batches import WriteBatch


def append(store, ids, age=timedelta()):
    changes, batch = Changes(), WriteBatch()
    for event_id in ids:
        changes.add(
            Event(id=event_id, created_at=datetime.now(UTC) - age, change=AssetAliasDeclared(f"별칭 {event_id}"))
        )
    records.save(batch, changes, sequence=1)
    with store.write() as tx:
        batch.write(tx)


def stored_ids(store):
    with store.read() as tx:
        return [event.id for event in events.read_after(tx, 0, 10_000)]


def test_events_are_read_in_order_and_pruned_behind_the_slowest_consumer(store):
    append(store, range(1, 2501))
    events.set_position(store, "slow", 0)
    events.set_position(store, "fast", 2500)
    with store.read() as tx:
        assert [event.change.name for event in events.read_after(tx, 7, 2)] == ["별칭 8", "별칭 9"]
        assert [events.position_of(tx, name) for name in ("fast", "new")] == [2500, 0]
    assert len(stored_ids(store)) == 2500

    events.set_position(store, "slow", 2498)

    assert stored_ids(store) == [2499, 2500]


def test_an_old_event_is_deleted_although_nobody_has_read_it(store):
    append(store, [1, 2], age=events.MAX_AGE + timedelta(hours=1))
    append(store, [3])

    assert events.delete_expired(store) == 2
    assert stored_ids(store) == [3]
