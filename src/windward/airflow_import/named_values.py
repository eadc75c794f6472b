"""Variables, connections and pools."""

import contextlib
import functools
from collections.abc import Callable, Iterable

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from windward.migrating import cells
from windward.migrating.job import Agreed, Job, fingerprint
from windward.migrating.merge import merge
from windward.migrating.source import Row
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.model.spec import DEFAULT_POOL
from windward.protocol.commands import SetConnection, SetPool
from windward.protocol.requests import SetVariable
from windward.scheduler.handlers import admin
from windward.scheduler.handlers.admin import Change
from windward.store import vault

_GIVE_A_KEY = "Give the key that Airflow runs with, in AIRFLOW__CORE__FERNET_KEY or with --fernet-key"


def take_all(job: Job) -> None:
    """Each is compared as the command that would set it."""
    source, step, keys = job.source, job.step, _Keys(job)
    descriptions = vault.variable_descriptions(step.tx)

    def variable_here(key: str) -> Change | None:
        value = vault.get_variable(step.tx, step.cipher, key)
        return None if value is None else SetVariable(key, value, descriptions.get(key) or "")

    def connection_here(conn_id: str) -> Change | None:
        found = vault.get_connection(step.tx, step.cipher, conn_id)
        return SetConnection(conn_id, found) if found else None

    def pool_here(name: str) -> Change | None:
        pool = step.state.pools.get(name)
        return SetPool(name, pool.slots, pool.description, include_deferred=pool.include_deferred) if pool else None

    # Nobody has chosen the default pool's size until it differs from the setting's.
    if (default := step.state.pools[DEFAULT_POOL]).slots == step.settings.core.default_pool_task_slot_count:
        job.memo.agreed.setdefault("pool", {}).setdefault(
            default.name, Agreed(None, fingerprint(pool_here(default.name)))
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
    job: Job,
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


def _apply(job: Job, change: Change) -> None:
    try:
        admin.set_one(job.step, change)
    except WindwardError as refusal:
        raise cells.UnreadableError(str(refusal).rstrip(".")) from None


def _pool(row: Row) -> Change:
    return SetPool(
        cells.name(row.pool, "name"),
        cells.number(row.slots, "slots"),
        cells.text(row.description or "", "description"),
        include_deferred=bool(row.include_deferred),
    )


class _Keys:
    def __init__(self, job: Job) -> None:
        self._job = job

    def variable(self, row: Row) -> Change:
        value = self._opened(row.val, row.is_encrypted, "value", f"Variable {row.key!r}")
        return SetVariable(cells.name(row.key, "key"), value or "", cells.text(row.description or "", "description"))

    def connection(self, row: Row) -> Change:
        what, plain = f"connection {row.conn_id!r}", ("conn_type", "description", "host", "login", "schema")
        spec = ConnectionSpec(
            conn_id=cells.name(row.conn_id, "id"),
            port=None if row.port in (None, "") else cells.number(row.port, "port"),
            password=self._opened(row.password, row.is_encrypted, "password", what),
            extra=self._opened(row.extra, row.is_extra_encrypted, "extra", what),
            **{name: cells.maybe_text(getattr(row, name), name) for name in plain},
        )
        return SetConnection(spec.conn_id, spec)

    def _opened(self, value: object, is_encrypted: object, column: str, what: str) -> str | None:
        if not (value and is_encrypted):
            return cells.maybe_text(value, column)
        if not self._fernet:
            raise WindwardError(
                f"Airflow has encrypted {what}, and no key is set. Nothing was imported. {_GIVE_A_KEY}."
            )
        if (plain := self._decrypted(value)) is not None:
            return cells.text(plain, column)
        if self._opens_any:
            raise cells.UnreadableError(f"its {column} is damaged, or is under another Fernet key than the other rows")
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
