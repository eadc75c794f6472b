"""The state stores of tasks and assets. A value that holds secrets is encrypted together with a list of them."""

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
from windward.store.db.pages import Pages
from windward.store.db.schema import asset_state, task_state

Owner = TaskKey | AssetScope


def owner_of(tx: Transaction, scope: TaskScope | AssetScope) -> Owner | None:
    """Return the task instance or asset that a scope names, or None if the task's run does not exist."""
    if isinstance(scope, AssetScope):
        return scope
    run = runs.by_run_id(tx, scope.dag_id, scope.run_id)
    return TaskKey(run.id, scope.task_id, scope.map_index) if run else None


def get(tx: Transaction, owner: Owner, key: str) -> StateValue | None:
    """Return a stored value, or None."""
    table, owner_key = _table_and_key(owner)
    row = tx.execute(sa.select(table).filter_by(**owner_key, key=key)).first()
    if not row:
        return None
    if not row.sealed:
        return StateValue(row.value)
    return msgspec.msgpack.decode(cipher_of(tx).decrypt(row.value, f"The stored state {key!r}"), type=StateValue)


def put(tx: Transaction, owner: Owner, key: str, state: StateValue, now: datetime, expires_at: datetime | None) -> None:
    """Store a value. Only a task's values expire."""
    table, owner_key = _table_and_key(owner)
    value = cipher_of(tx).encrypt(msgspec.msgpack.encode(state)) if state.secrets else state.value
    row = {**owner_key, "key": key, "value": value, "sealed": bool(state.secrets), "set_at": now}
    if table is task_state:
        row["expires_at"] = expires_at
    delete(tx, owner, key)
    tx.execute(table.insert().values(row))


def delete(tx: Transaction, owner: Owner, key: str | None) -> None:
    """Delete one of an owner's values, or all of them if `key` is None."""
    table, owner_key = _table_and_key(owner)
    query = table.delete().filter_by(**owner_key)
    tx.execute(query if key is None else query.filter_by(key=key))


def count_expired(tx: Transaction, now: datetime) -> int:
    """Count the task state values that have expired."""
    return tx.execute(sa.select(sa.func.count()).where(task_state.c.expires_at <= now)).scalar_one()


def expired_values(now: datetime) -> Pages:
    """Return the task state values that have expired."""
    return Pages(task_state, only=[task_state.c.expires_at <= now])


def _table_and_key(owner: Owner) -> tuple[sa.Table, dict[str, Any]]:
    if isinstance(owner, AssetScope):
        return asset_state, {"asset": digest(owner.uri)}
    return task_state, owner._asdict()
