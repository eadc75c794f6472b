"""The state stores of tasks and assets. A value that holds secrets is encrypted, with a list of those."""

from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from windward.model.ids import digest
from windward.model.records import TaskKey
from windward.protocol.task_api import AssetScope, StateValue, TaskScope
from windward.store import runs
from windward.store.db.columns import cipher_of
from windward.store.db.database import Transaction
from windward.store.db.schema import asset_state, task_state

Owner = TaskKey | AssetScope


def owner_of(tx: Transaction, scope: TaskScope | AssetScope) -> Owner | None:
    """None if the task's run is gone."""
    if isinstance(scope, AssetScope):
        return scope
    run = runs.by_run_id(tx, scope.dag_id, scope.run_id)
    return TaskKey(run.id, scope.task_id, scope.map_index) if run else None


def get(tx: Transaction, holder: Owner, key: str) -> StateValue | None:
    table, owner = _place(holder)
    if not (row := tx.execute(sa.select(table).filter_by(**owner, key=key)).first()):
        return None
    if not row.sealed:
        return StateValue(row.value)
    return msgspec.msgpack.decode(cipher_of(tx).decrypt(row.value, f"The stored state {key!r}"), type=StateValue)


def put(tx: Transaction, holder: Owner, key: str, kept: StateValue, now: datetime, expires_at: datetime | None) -> None:
    table, owner = _place(holder)
    value = cipher_of(tx).encrypt(msgspec.msgpack.encode(kept)) if kept.secrets else kept.value
    expiry = {"expires_at": expires_at} if table is task_state else {}
    delete(tx, holder, key)
    tx.execute(table.insert().values(**owner, **expiry, key=key, value=value, sealed=bool(kept.secrets), set_at=now))


def delete(tx: Transaction, holder: Owner, key: str | None) -> None:
    """With no key, all that it holds."""
    table, owner = _place(holder)
    tx.execute(table.delete().filter_by(**owner, **({} if key is None else {"key": key})))


def count_expired(tx: Transaction, by: datetime) -> int:
    return tx.execute(sa.select(sa.func.count()).where(task_state.c.expires_at <= by)).scalar_one()


def delete_expired(tx: Transaction, by: datetime) -> int:
    return tx.execute(task_state.delete().where(task_state.c.expires_at <= by)).rowcount


def _place(holder: Owner) -> tuple[sa.Table, dict[str, Any]]:
    if isinstance(holder, AssetScope):
        return asset_state, {"asset": digest(holder.uri)}
    return task_state, holder._asdict()
