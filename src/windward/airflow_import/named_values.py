"""Import Variables, connections, pools and state store values by a three-way merge."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from windward.airflow_import import columns
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.asset_events import asset_spec
from windward.airflow_import.job import Baseline, ImportJob, fingerprint
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.model.records import TaskKey
from windward.model.spec import DEFAULT_POOL
from windward.protocol.commands import SetConnection, SetPool
from windward.protocol.task_api import AssetScope, SetVariable, StateValue, TaskScope
from windward.scheduler import admin
from windward.scheduler.admin import Change
from windward.secrets.masking import secrets_of_xcom
from windward.store import state_stores, variables_and_connections

T = TypeVar("T")


def merge(
    job: ImportJob,
    kind: str,
    rows: Mapping[str, Row | None],
    read: Callable[[Row], T],
    here: Callable[[str], T | None],
    apply: Callable[[str, T | None], None],
    title: Callable[[str], str],
    never_deleted: frozenset[str] = frozenset(),
) -> None:
    """Follow each change that only Airflow has made. `apply` gets None for a value that is to be deleted."""
    agreed, count = job.memo.agreed.setdefault(kind, {}), job.report.count(f"{kind}s")
    theirs: dict[str, Row | None] = dict.fromkeys(agreed.keys() - never_deleted if job.is_same_source else ())
    theirs |= rows
    for name in agreed.keys() - theirs.keys():
        del agreed[name]
    for name, row in theirs.items():
        with job.reading(title(name)):
            value = read(row) if row else None
            now, before = Baseline(fingerprint(value), fingerprint(here(name))), agreed.get(name, Baseline())
            if now.theirs in (now.ours, before.theirs):
                agreed[name] = now if now.theirs == now.ours else before
                count.unchanged += value is not None
                continue
            winner = "airflow" if now.ours == before.ours else job.settle(title(name))
            if winner == "airflow":
                apply(name, value)
                agreed[name] = Baseline(now.theirs, now.theirs)
                count.removed += value is None
                count.new += not now.ours
                count.changed += value is not None and now.ours is not None
            elif winner:
                agreed[name] = Baseline(now.theirs, before.ours)


_GIVE_A_KEY = "Give the key that Airflow runs with, in AIRFLOW__CORE__FERNET_KEY or with --fernet-key"


def import_variables_connections_and_pools(job: ImportJob) -> None:
    """Each is compared as the command that would set it."""
    source, step, keys = job.source, job.step, _Keys(job)
    descriptions = variables_and_connections.variable_descriptions(step.unflushed_tx)

    def variable_here(key: str) -> Change | None:
        value = variables_and_connections.get_variable(step.unflushed_tx, step.cipher, key)
        return None if value is None else SetVariable(key, value, descriptions.get(key) or "")

    def connection_here(conn_id: str) -> Change | None:
        found = variables_and_connections.get_connection(step.unflushed_tx, step.cipher, conn_id)
        return SetConnection(conn_id, found) if found else None

    def pool_here(name: str) -> Change | None:
        pool = step.state.pools.get(name)
        return SetPool(name, pool.slots, pool.description, include_deferred=pool.include_deferred) if pool else None

    # Nobody has chosen the default pool's size until it differs from the setting's.
    if (default := step.state.pools[DEFAULT_POOL]).slots == step.settings.core.default_pool_task_slot_count:
        job.memo.agreed.setdefault("pool", {}).setdefault(
            default.name, Baseline(None, fingerprint(pool_here(default.name)))
        )
    _merge(
        job,
        "connection",
        source.connections(),
        keys.connection,
        connection_here,
        lambda name: SetConnection(name, None),
    )
    _merge(job, "Variable", source.variables(), keys.variable, variable_here, lambda name: SetVariable(name, None))
    _merge(job, "pool", source.pools(), _pool, pool_here, lambda name: SetPool(name, None))


def _merge(
    job: ImportJob,
    kind: str,
    rows: Iterable[Row],
    read: Callable[[Row], Change],
    here: Callable[[str], Change | None],
    deletion: Callable[[str], Change],
) -> None:
    """A row's first column is its name."""
    merge(
        job,
        kind,
        {row[0]: row for row in rows},
        read,
        here,
        lambda name, change: _apply(job, change or deletion(name)),
        lambda name: f"{kind[0].upper()}{kind[1:]} {name!r}",
        frozenset({DEFAULT_POOL}),
    )


def _apply(job: ImportJob, change: Change) -> None:
    try:
        admin.set_one(job.step, change)
    except WindwardError as refusal:
        raise columns.UnreadableRowError(str(refusal).rstrip(".")) from None


def _pool(row: Row) -> Change:
    return SetPool(
        columns.identifier(row.pool, "name"),
        columns.integer(row.slots, "slots"),
        columns.text(row.description or "", "description"),
        include_deferred=bool(row.include_deferred),
    )


class _Keys:
    def __init__(self, job: ImportJob) -> None:
        self._job = job

    def variable(self, row: Row) -> Change:
        value = self._opened(row.val, row.is_encrypted, "value", f"Variable {row.key!r}")
        return SetVariable(
            columns.identifier(row.key, "key"), value or "", columns.text(row.description or "", "description")
        )

    def connection(self, row: Row) -> Change:
        what, plain = f"connection {row.conn_id!r}", ("conn_type", "description", "host", "login", "schema")
        spec = ConnectionSpec(
            conn_id=columns.identifier(row.conn_id, "id"),
            port=None if row.port in (None, "") else columns.integer(row.port, "port"),
            password=self._opened(row.password, row.is_encrypted, "password", what),
            extra=self._opened(row.extra, row.is_extra_encrypted, "extra", what),
            **{name: columns.optional_text(getattr(row, name), name) for name in plain},
        )
        return SetConnection(spec.conn_id, spec)

    def _opened(self, value: object, is_encrypted: object, column: str, what: str) -> str | None:
        if not (value and is_encrypted):
            return columns.optional_text(value, column)
        if not self._fernet:
            raise WindwardError(
                f"Airflow has encrypted {what}, and no key is set. Nothing was imported. {_GIVE_A_KEY}."
            )
        if (plain := self._decrypted(value)) is not None:
            return columns.text(plain, column)
        if self._opens_any:
            raise columns.UnreadableRowError(
                f"its {column} is damaged, or is under another Fernet key than the other rows"
            )
        raise WindwardError(
            f"The Fernet key is wrong: it does not decrypt {what}. Nothing was imported. {_GIVE_A_KEY}."
        )

    def _decrypted(self, token: object) -> bytes | None:
        with contextlib.suppress(InvalidToken, ValueError, TypeError):
            return self._fernet.decrypt(token if isinstance(token, bytes) else str(token)) if self._fernet else None
        return None

    @functools.cached_property
    def _opens_any(self) -> bool:
        source = self._job.source
        tokens = [row.val for row in source.variables()]
        tokens += [token for row in source.connections() for token in (row.password, row.extra)]
        return any(self._decrypted(token) is not None for token in tokens)

    @functools.cached_property
    def _fernet(self) -> MultiFernet | None:
        """Not asked for until a row needs it."""
        given = ",".join(self._job.order.fernet_keys) or self._job.home.guarded(("core", "fernet_key"), "--fernet-key")
        try:
            return MultiFernet([Fernet(key.strip()) for key in given.split(",") if key.strip()]) if given else None
        except ValueError:
            raise WindwardError(f"Airflow's Fernet key is not 32 bytes in URL-safe base64. {_GIVE_A_KEY}.") from None


_KIND = "state store value"


def import_state_stores(job: ImportJob) -> None:
    """Bring over the values of every asset, and of the tasks of each run that is here."""
    if job.source.version < (3, 3):
        return
    step, assets = job.step, job.source.assets()
    # A name is JSON: an asset's URI, or a task's ids and map index, and then the key.
    rows = {_name(asset_spec(assets[row.asset_id]).uri, row.key): row for row in job.source.asset_states()}
    for row in job.source.task_states():
        name = _name(row.dag_id, row.run_id, row.task_id, row.map_index, row.key)
        place = _place(job, name)
        if not place:
            continue
        rows[name] = row
        if isinstance(place[0], TaskKey) and place[0].run in job.replaced:
            job.memo.agreed.get(_KIND, {}).pop(name, None)  # It went with the run's old contents, and is new again.

    def here(name: str) -> bytes | None:
        place = _place(job, name)
        kept = state_stores.get(step.unflushed_tx, *place) if place else None
        return kept.value if kept else None

    def apply(name: str, value: bytes | None) -> None:
        place = _place(job, name)
        if place and value is None:
            state_stores.delete(step.unflushed_tx, *place)
        elif place and value is not None:
            row = rows[name]
            named = secrets_of_xcom(row.key, value, step.settings.core.sensitive_var_conn_names)
            kept = StateValue(value, sorted({*named, *step.secrets_in(value)}))
            expires_at = columns.optional_timestamp(row.expires_at, "expires_at")
            state_stores.put(
                step.unflushed_tx, *place, kept, columns.timestamp(row.updated_at, "updated_at"), expires_at
            )

    merge(job, _KIND, rows, _value, here, apply, _title)


def _name(*parts: object) -> str:
    return json.dumps(parts)


def _title(name: str) -> str:
    match json.loads(name):
        case [dag_id, run_id, task_id, _, key]:
            return f"State {key!r} of task {task_id!r} in run {run_id!r} of DAG {dag_id!r}"
        case parts:
            return f"State {parts[1]!r} of asset {parts[0]!r}"


def _place(job: ImportJob, name: str) -> tuple[state_stores.Owner, str] | None:
    """Return the holder and the key, or None if the task's run is not here."""
    *owner, key = json.loads(name)
    holder = state_stores.owner_of(job.step.tx, AssetScope(*owner) if len(owner) == 1 else TaskScope(*owner))
    return (holder, key) if holder else None


def _value(row: Row) -> bytes:
    return json.dumps(columns.json_value(row.value, "value")).encode()
