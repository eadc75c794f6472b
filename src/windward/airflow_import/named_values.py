"""Import Variables, connections, pools and state store values.

Each is a three-way merge of Airflow's value, Windward's value, and their fingerprints at the last import.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import TypeVar

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from windward.airflow_import import columns
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.history import asset_spec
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

_COMMANDS: dict[str, type[Change]] = {"connection": SetConnection, "Variable": SetVariable, "pool": SetPool}
_KEY_HINT = "Give the key that Airflow runs with, in AIRFLOW__CORE__FERNET_KEY or with --fernet-key"
_STATE_KIND = "state store value"


class _Decrypter:
    """Converts Variable and connection rows to commands, and decrypts them with Airflow's Fernet keys."""

    def __init__(self, job: ImportJob) -> None:
        self._job = job

    def variable(self, row: Row) -> Change:
        value = self._decrypt_column(row.val, row.is_encrypted, "value", f"Variable {row.key!r}")
        key, description = columns.identifier(row.key, "key"), columns.text(row.description or "", "description")
        return SetVariable(key, value or "", description)

    def connection(self, row: Row) -> Change:
        what, plain = f"connection {row.conn_id!r}", ("conn_type", "description", "host", "login", "schema")
        spec = ConnectionSpec(
            conn_id=columns.identifier(row.conn_id, "id"),
            port=None if row.port in (None, "") else columns.integer(row.port, "port"),
            password=self._decrypt_column(row.password, row.is_encrypted, "password", what),
            extra=self._decrypt_column(row.extra, row.is_extra_encrypted, "extra", what),
            **{name: columns.optional_text(getattr(row, name), name) for name in plain},
        )
        return SetConnection(spec.conn_id, spec)

    def _decrypt_column(self, value: object, is_encrypted: object, column: str, what: str) -> str | None:
        if not (value and is_encrypted):
            return columns.optional_text(value, column)
        if not self._fernet:
            raise WindwardError(f"Airflow has encrypted {what}, and no key is set. Nothing was imported. {_KEY_HINT}.")
        if (plain := self._try_decrypt(value)) is not None:
            return columns.text(plain, column)
        if self._key_fits_any_row:
            raise columns.UnreadableRowError(f"its {column} is damaged, or is encrypted with another Fernet key")
        raise WindwardError(f"The Fernet key is wrong: it does not decrypt {what}. Nothing was imported. {_KEY_HINT}.")

    def _try_decrypt(self, token: object) -> bytes | None:
        with contextlib.suppress(InvalidToken, ValueError, TypeError):
            return self._fernet.decrypt(token if isinstance(token, bytes) else str(token)) if self._fernet else None
        return None

    @functools.cached_property
    def _key_fits_any_row(self) -> bool:
        source = self._job.source
        tokens = [row.val for row in source.variables()]
        tokens += [token for row in source.connections() for token in (row.password, row.extra)]
        return any(self._try_decrypt(token) is not None for token in tokens)

    @functools.cached_property
    def _fernet(self) -> MultiFernet | None:
        """Airflow's keys. They are not read until a row needs them."""
        job = self._job
        given = ",".join(job.options.fernet_keys) or job.home.get_direct(("core", "fernet_key"), "--fernet-key")
        try:
            return MultiFernet([Fernet(key.strip()) for key in given.split(",") if key.strip()]) if given else None
        except ValueError:
            raise WindwardError(f"Airflow's Fernet key is not 32 bytes in URL-safe base64. {_KEY_HINT}.") from None


def import_variables_connections_and_pools(job: ImportJob) -> None:
    """Import Variables, connections and pools. Each is compared in the form of the command that sets it."""
    source, step, decrypter = job.source, job.step, _Decrypter(job)
    descriptions = variables_and_connections.variable_descriptions(step.unflushed_tx)

    def local_variable(key: str) -> Change | None:
        value = variables_and_connections.get_variable(step.unflushed_tx, key)
        return None if value is None else SetVariable(key, value, descriptions.get(key) or "")

    def local_connection(conn_id: str) -> Change | None:
        found = variables_and_connections.get_connection(step.unflushed_tx, conn_id)
        return SetConnection(conn_id, found) if found else None

    def local_pool(name: str) -> Change | None:
        pool = step.state.pools.get(name)
        return SetPool(name, pool.slots, pool.description, include_deferred=pool.include_deferred) if pool else None

    # While the default pool has the size that the setting gives it, it does not count as changed in Windward.
    if step.state.pools[DEFAULT_POOL].slots == step.settings.core.default_pool_task_slot_count:
        baseline = Baseline(None, fingerprint(local_pool(DEFAULT_POOL)))
        job.state.baselines.setdefault("pool", {}).setdefault(DEFAULT_POOL, baseline)
    _merge_commands(job, "connection", source.connections(), decrypter.connection, local_connection)
    _merge_commands(job, "Variable", source.variables(), decrypter.variable, local_variable)
    _merge_commands(job, "pool", source.pools(), _convert_pool, local_pool)


def import_state_stores(job: ImportJob) -> None:
    """Import the state store values of all assets, and of the tasks in imported runs."""
    if job.source.version < (3, 3):
        return
    step, assets = job.step, job.source.assets()
    # A name is JSON: an asset's URI, or a task's ids and map index, and then the key.
    rows = {json.dumps([asset_spec(assets[row.asset_id]).uri, row.key]): row for row in job.source.asset_states()}
    for row in job.source.task_states():
        name = json.dumps([row.dag_id, row.run_id, row.task_id, row.map_index, row.key])
        address = _state_address(job, name)
        if not address:
            continue
        rows[name] = row
        if isinstance(address[0], TaskKey) and address[0].run in job.replaced_runs:
            job.state.baselines.get(_STATE_KIND, {}).pop(name, None)  # It was deleted with the run's contents.

    def read_local(name: str) -> bytes | None:
        address = _state_address(job, name)
        state = state_stores.get(step.unflushed_tx, *address) if address else None
        return state.value if state else None

    def apply(name: str, value: bytes | None) -> None:
        address = _state_address(job, name)
        if address and value is None:
            state_stores.delete(step.unflushed_tx, *address)
        elif address and value is not None:
            row = rows[name]
            named = secrets_of_xcom(row.key, value, step.settings.core.sensitive_var_conn_names)
            state = StateValue(value, sorted({*named, *step.secrets_in(value)}))
            expires_at = columns.optional_timestamp(row.expires_at, "expires_at")
            updated_at = columns.timestamp(row.updated_at, "updated_at")
            state_stores.put(step.unflushed_tx, *address, state, updated_at, expires_at)

    _merge(job, _STATE_KIND, rows, _state_value, read_local, apply, _state_title)


def _merge(
    job: ImportJob,
    kind: str,
    rows: Mapping[str, Row],
    read: Callable[[Row], T],
    read_local: Callable[[str], T | None],
    apply: Callable[[str, T | None], None],
    title: Callable[[str], str],
) -> None:
    """Apply each change that only Airflow has made to values of one kind. `apply` gets None to delete a value."""
    baselines, count = job.state.baselines.setdefault(kind, {}), job.report.count(f"{kind}s")
    deleted = []
    for name in baselines.keys() - rows.keys():
        if job.is_same_source and (kind, name) != ("pool", DEFAULT_POOL):
            deleted.append(name)
        else:
            del baselines[name]
    for name in (*deleted, *rows):
        with job.reading_row(title(name)):
            value = read(rows[name]) if name in rows else None
            now, before = Baseline(fingerprint(value), fingerprint(read_local(name))), baselines.get(name, Baseline())
            if now.theirs in (now.ours, before.theirs):
                baselines[name] = now if now.theirs == now.ours else before
                count.unchanged += value is not None
                continue
            winner = "airflow" if now.ours == before.ours else job.resolve_conflict(title(name))
            if winner == "airflow":
                apply(name, value)
                baselines[name] = Baseline(now.theirs, now.theirs)
                count.record(existed=now.ours is not None, exists=value is not None)
            elif winner:
                baselines[name] = Baseline(now.theirs, before.ours)


def _merge_commands(
    job: ImportJob, kind: str, rows: list[Row], read: Callable[[Row], Change], local: Callable[[str], Change | None]
) -> None:
    """Merge rows whose first column is their name, and apply changes as the scheduler commands that make them."""

    def apply(name: str, change: Change | None) -> None:
        try:
            admin.set_one(job.step, change or _COMMANDS[kind](name, None))
        except WindwardError as error:
            raise columns.UnreadableRowError(str(error).rstrip(".")) from None

    _merge(job, kind, {row[0]: row for row in rows}, read, local, apply, lambda name: f"{kind.capitalize()} {name!r}")


def _convert_pool(row: Row) -> Change:
    name, slots = columns.identifier(row.pool, "name"), columns.integer(row.slots, "slots")
    description = columns.text(row.description or "", "description")
    return SetPool(name, slots, description, include_deferred=bool(row.include_deferred))


def _state_title(name: str) -> str:
    match json.loads(name):
        case [dag_id, run_id, task_id, _, key]:
            return f"State {key!r} of task {task_id!r} in run {run_id!r} of DAG {dag_id!r}"
        case parts:
            return f"State {parts[1]!r} of asset {parts[0]!r}"


def _state_address(job: ImportJob, name: str) -> tuple[state_stores.Owner, str] | None:
    """Return the owner and the key of a state store value, or None if its task's run has not been imported."""
    *owner, key = json.loads(name)
    found = state_stores.owner_of(job.step.tx, AssetScope(*owner) if len(owner) == 1 else TaskScope(*owner))
    return (found, key) if found else None


def _state_value(row: Row) -> bytes:
    return json.dumps(columns.json_value(row.value, "value")).encode()
