"""Handles administrative commands: Variables, connections, pools, the encryption key, and damaged rows."""

from collections.abc import Callable, Collection, Iterator
from functools import cache

from windward.model.errors import ConflictError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH, name_problem
from windward.model.nodes import ExecutorName
from windward.model.records import Pool, Record
from windward.model.spec import DEFAULT_POOL
from windward.protocol import commands
from windward.protocol.commands import SetConnection, SetPool
from windward.protocol.task_api import GetConnection, GetVariable, Precondition, SetVariable, secret_name
from windward.queries import etags, lookups
from windward.scheduler import audit, launches, tasks
from windward.scheduler.operation import Operation, Planning, SplitOperation, WorkPlan
from windward.scheduler.step import Step
from windward.secrets.masking import secrets_of_connection, secrets_of_variable
from windward.store import cluster, variables_and_connections as stored
from windward.store.db import maintenance, schema

MAX_VALUE_BYTES = 16 << 20

Change = SetVariable | SetConnection | SetPool

_NAME_IS_TAKEN: dict[str, Callable[[str], Phrase]] = {
    "Variable": lambda name: Phrase(
        "There is already a Variable '{name}'. Edit it, or choose another name.", name=name
    ),
    "connection": lambda name: Phrase(
        "There is already a connection '{name}'. Edit it, or choose another name.", name=name
    ),
    "pool": lambda name: Phrase("There is already a pool '{name}'. Edit it, or choose another name.", name=name),
}


def set_one(step: Step, change: Change) -> None:
    """Set or delete a Variable, a connection or a pool."""
    _check_change(step, change, lambda: stored.variable_keys(step.tx), lambda: stored.connection_ids(step.tx))
    if _apply_change(step, change):
        _note_change(step, change)


class SetMany(SplitOperation[commands.SetMany]):
    """Sets or deletes Variables, connections and pools. If one change is invalid, none is applied."""

    def prepare(self) -> Planning:
        # Each list of names is read at most once, however many changes need it.
        variable_keys = cache(lambda: set(stored.variable_keys(self.step.tx)))
        connection_ids = cache(lambda: set(stored.connection_ids(self.step.tx)))
        for change in self.command.changes:
            _check_change(self.step, change, variable_keys, connection_ids)
            self.step.add_work(rows_read=1)
            yield
        return WorkPlan(items=list(range(len(self.command.changes))))

    def apply(self, position: int, item: int) -> None:
        change = self.command.changes[item]
        _apply_change(self.step, change)
        audit.record(self.step, change)

    def finish(self) -> Iterator[int]:
        # Files are parsed again only now, so that they see all the changes. A new leader parses them anyway.
        for change in self.command.changes:
            _note_change(self.step, change)
        yield from ()


class RotateKey(Operation[commands.RotateKey]):
    """Encrypts all stored secrets with a new key. The old keys are retired only after the last commit."""

    def prepare(self) -> Planning:
        for rows in maintenance.named_secrets():
            while rows:
                maintenance.check_decryptable(self.step.tx, rows)
                self.step.add_work(statements=2, rows_read=rows.size // 2)
                yield
        return WorkPlan(finish_size=len(maintenance.encrypted_values()))

    def begin(self) -> None:
        self.step.cipher.add_key()

    def finish(self) -> Iterator[int]:
        for column, rows in maintenance.encrypted_values():
            while rows:
                self.step.add_work(statements=2, rows_scanned=rows.size)
                for key in maintenance.next_keys(self.step.tx, rows):
                    size = maintenance.reencrypt(self.step.tx, (column, key))
                    self.step.add_work(statements=4, kib=size >> 9)
                    yield 0
                yield 0
            yield 1
        # Memory goes last, since a record that is saved meanwhile brings its old ciphertext back to the store.
        state = self.step.state
        for run in [run for active in state.runs.active.values() for run in active.values()]:
            self.step.add_work(rows_scanned=len(run.unfinished))
            for task in list(run.unfinished):
                if task.wait:
                    self._rotate_fields(task.wait, "resume_state", "event")
                    yield 0
        for lease in state.leases.values():
            self._rotate_fields(lease, "reply")
            if (
                lease.executor is not ExecutorName.LOCAL
                and lease.id in state.launches
                and self.step.mode.uses_executors
            ):
                launches.send_offer(self.step, state.launches[lease.id], lease)  # Its token has the old key.
        self.step.actions.retire_old_keys = True

    def _rotate_fields(self, record: Record, *names: str) -> None:
        for name in names:
            if token := getattr(record, name):
                self.step.changes.update(record, **{name: self.step.cipher.rotate(token)})
                self.step.add_work(statements=1)


def check_sizes(command: object) -> None:
    """Raise if a command holds too large a value. Senders call this too, before they encrypt and store it."""
    match command:
        case SetVariable(key, value):
            _check_size(Phrase("Variable {key!r}", key=key[:MAX_ID_LENGTH]), value)
        case SetConnection(conn_id, connection) if connection:
            what = Phrase("The extra of connection {conn_id!r}", conn_id=conn_id[:MAX_ID_LENGTH])
            _check_size(what, connection.extra)
        case commands.SetMany(changes):
            for change in changes:
                check_sizes(change)


def repair_rows(step: Step, command: commands.RepairRows) -> int:
    """Quarantine stored values that cannot be decoded, and return their number."""
    cells = [(schema.metadata.tables[table].c[column], key) for table, column, key in command.places]
    count = maintenance.quarantine_values(step.tx, cells)
    step.reload_state = True  # Runs that are in memory may have been failed in the database.
    return count


def _check_change(
    step: Step,
    change: Change,
    variable_keys: Callable[[], Collection[str]],
    connection_ids: Callable[[], Collection[str]],
) -> None:
    check_sizes(change)
    match change:
        case SetVariable(key):
            tasks.check_sender(step, change.launch)
            _check_name("Variable", key, change.expect, variable_keys() if change.expect else [])
        case SetConnection(conn_id):
            _check_name("connection", conn_id, change.expect, connection_ids() if change.expect else [])
        case SetPool():
            _check_pool(step, change)
    if change.etag is not None:
        step.add_work(statements=2)
        etags.check(change.etag, _current_etag(step, change))


def _note_change(step: Step, change: Change) -> None:
    """Tell the DAG processor about a changed Variable or connection."""
    if isinstance(change, SetConnection):
        step.actions.changed_secrets.add(secret_name(GetConnection(change.conn_id)))
    elif isinstance(change, SetVariable):
        names = step.actions.secrets_set_by_parse if change.while_loading else step.actions.changed_secrets
        names.add(secret_name(GetVariable(change.key)))


def _apply_change(step: Step, change: Change) -> bool:
    """Apply a change, and return whether a DAG file that reads the Variable or connection may now see another value."""
    cluster.bump_secrets_version(step.unflushed_tx)
    step.add_work(statements=6)
    match change:
        case SetVariable():
            step.add_work(kib=len(change.value or "") >> 8)
            return _set_variable(step, change)
        case SetConnection():
            _set_connection(step, change)
            return True
        case SetPool():
            _set_pool(step, change)
            return False


def _set_variable(step: Step, change: SetVariable) -> bool:
    tx, key, value, description = step.unflushed_tx, change.key, change.value, change.description
    by_name = secrets_of_variable(key, value or "", step.settings.core.sensitive_var_conn_names)
    step.masker.set_source(stored.variable_source(key), by_name)
    secrets = step.secrets_in((value or "").encode(), [*change.secrets, *stored.variable_secrets(tx, key)])
    if description:
        old = stored.variable_description(tx, key)
        description = step.stored_text(description, [*secrets, *change.secrets, *by_name], old)
    return stored.set_variable(tx, key, value, description, secrets)


def _set_connection(step: Step, change: SetConnection) -> None:
    connection = change.connection
    secrets = secrets_of_connection(connection, step.settings.core.sensitive_var_conn_names) if connection else []
    step.masker.set_source(stored.connection_source(change.conn_id), secrets)
    stored.set_connection(step.unflushed_tx, change.conn_id, connection)


def _set_pool(step: Step, change: SetPool) -> None:
    old = step.state.pools.pop(change.name, None)
    if old:  # Replace the row instead of updating it, because the default pool has no row at first.
        step.changes.remove(old)
    if change.slots is not None:
        description = step.stored_text(change.description, old=old.description if old else None)
        pool = Pool(
            name=change.name, slots=change.slots, description=description, include_deferred=change.include_deferred
        )
        step.state.pools[pool.name] = pool
        step.changes.add(pool)
    step.state.limits.update_all(lambda task: task.spec.pool == change.name)


def _check_pool(step: Step, change: SetPool) -> None:
    name, slots = change.name, change.slots
    _check_name("pool", name, "existing" if slots is None else change.expect, step.state.pools)
    if slots is None and name == DEFAULT_POOL:
        raise WindwardError(Phrase("{pool} cannot be deleted. `windward pools set` changes its size.", pool=name))
    if slots is not None and not -1 <= slots < 2**31:
        message = Phrase(
            "Pool '{name}' cannot have {slots} slots. Give 0 or more, or -1 for no limit.", name=name, slots=slots
        )
        raise WindwardError(message)


def _check_name(kind: str, name: str, expect: Precondition, known: Collection[str]) -> None:
    if expect == "existing" and name not in known:
        raise lookups.unknown_name_error(kind, name, known)
    if expect == "new" and name in known:
        raise ConflictError(_NAME_IS_TAKEN[kind](name))
    if not 0 < len(name) <= MAX_ID_LENGTH:
        raise WindwardError(
            Phrase("The name of a {kind} must have 1 to {limit} characters.", kind=kind, limit=MAX_ID_LENGTH)
        )
    if problem := name_problem(name):
        raise WindwardError(Phrase("The name of a {kind} {problem}: {name!r}.", kind=kind, problem=problem, name=name))


def _check_size(what: str, text: str | None) -> None:
    size = len((text or "").encode(errors="replace"))
    if size > MAX_VALUE_BYTES:
        raise WindwardError(
            Phrase("{what} has {size} bytes, and the limit is 16 MiB. Keep it in a file.", what=what, size=size)
        )


def _current_etag(step: Step, change: Change) -> str:
    match change:
        case SetVariable(key):
            return etags.variable_etag(step.tx, key)
        case SetConnection(conn_id):
            return etags.connection_etag(step.tx, conn_id)
        case SetPool(name):
            return etags.pool_etag(step.tx, step.state.pools.get(name))
