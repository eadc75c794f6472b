"""Handles administrative commands: Variables, connections, pools, the encryption key, and deleting history."""

from collections.abc import Callable, Collection
from functools import cache

from msgspec.structs import replace

from windward.model.errors import ConflictError, WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH, name_problem
from windward.model.records import Pool
from windward.model.spec import DEFAULT_POOL
from windward.model.states import RunState
from windward.protocol import commands
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries import etags, lookups
from windward.scheduler import tasks
from windward.scheduler.step import Step
from windward.secrets.masking import secrets_of_connection, secrets_of_variable
from windward.store import cluster, retention, runs, state_stores, variables_and_connections as stored
from windward.store.db import maintenance, schema

MAX_VALUE_BYTES = 16 << 20
#: How many runs one prune command deletes. It is small, so that scheduling is not held up.
RUNS_PER_PRUNE = 100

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
    set_many(step, SetMany([change]))


def set_many(step: Step, command: SetMany) -> None:
    """Set or delete Variables, connections and pools. If one change is invalid, none is applied."""
    # Each list of names is read at most once, however many changes need it.
    variable_keys = cache(lambda: set(stored.variable_keys(step.tx)))
    connection_ids = cache(lambda: set(stored.connection_ids(step.tx)))
    for change in command.changes:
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
            etags.check(change.etag, _current_etag(step, change))
    for change in command.changes:
        match change:
            case SetVariable():
                _set_variable(step, change)
            case SetConnection():
                _set_connection(step, change)
            case SetPool():
                _set_pool(step, change)
    cluster.bump_secrets_version(step.unflushed_tx)


def check_sizes(command: object) -> None:
    """Raise if a command holds too large a value. Senders call this too, before they encrypt and store it."""
    match command:
        case SetVariable(key, value):
            _check_size(Phrase("Variable {key!r}", key=key[:MAX_ID_LENGTH]), value)
        case SetConnection(conn_id, connection) if connection:
            what = Phrase("The extra of connection {conn_id!r}", conn_id=conn_id[:MAX_ID_LENGTH])
            _check_size(what, connection.extra)
        case SetMany(changes):
            for change in changes:
                check_sizes(change)


def rotate_key(step: Step, _: commands.RotateKey) -> None:
    """Encrypt all stored secrets with a new key. The old keys are retired only after the commit."""
    maintenance.check_decryptable(step.tx)
    step.cipher.add_key()
    maintenance.reencrypt(step.tx)
    step.actions.retire_old_keys = True
    step.reload_state = True


def delete_run(step: Step, command: commands.DeleteRun) -> None:
    """Delete a run with its history and logs, unless it is running or still has a process."""
    run = lookups.get_run(step.tx, command.dag_id, command.run_id)
    if run.state is RunState.RUNNING or runs.launches(step.tx, run.id):
        raise ConflictError(
            Phrase("Run {run_id} is still running. Mark it failed first, and let its tasks stop.", run_id=run.run_id)
        )
    step.actions.logs_to_delete += retention.delete_runs(step.tx, [run.id])
    step.reload_state = True


def delete_dag(step: Step, command: commands.DeleteDag) -> None:
    """Delete a DAG's history and logs, unless one of its runs is running."""
    dag = lookups.get_dag(step.tx, command.dag_id)
    for run in runs.live_runs(step.tx):
        if run.dag_id == dag.dag_id and run.state is not RunState.QUEUED:
            message = Phrase(
                "Run {run_id} of DAG {dag_id!r} is still running. Mark it failed first.",
                run_id=run.run_id,
                dag_id=dag.dag_id,
            )
            raise ConflictError(message)
    step.actions.logs_to_delete += retention.delete_dag(step.tx, dag.dag_id)
    if not dag.removed_at:  # Keep it paused, or it could come back as a new DAG and catch up on all its history.
        reset = replace(dag, last_interval=None, next_interval=None, backlog=None, parse_delay=None)
        step.changes.add(replace(reset, paused=True, pause_reason="it was deleted, but its file is still there"))
    step.reload_state = True


def prune(step: Step, command: commands.PruneRuns) -> commands.PruneResult:
    """Delete one batch of old runs. After the last batch, also delete the rows that no run uses any more."""
    old = retention.prunable_runs(step.tx, command.before, command.dag_ids, RUNS_PER_PRUNE)
    logs = retention.delete_runs(step.tx, old)
    if len(old) < RUNS_PER_PRUNE and not command.dag_ids:
        retention.delete_unused(step.tx, command.before)
        state_stores.delete_expired(step.tx, min(command.before, step.now))
    return commands.PruneResult(len(old), logs)


def drop_expired_state(step: Step, _: commands.DropExpiredState) -> int:
    return state_stores.delete_expired(step.tx, step.now)


def repair_rows(step: Step, command: commands.RepairRows) -> int:
    """Quarantine stored values that cannot be decoded, and return their number."""
    cells = [(schema.metadata.tables[table].c[column], key) for table, column, key in command.places]
    count = maintenance.quarantine_values(step.tx, cells)
    step.reload_state = True  # Runs that are in memory may have been failed in the database.
    return count


def _set_variable(step: Step, change: SetVariable) -> None:
    tx, key, value, description = step.unflushed_tx, change.key, change.value, change.description
    by_name = secrets_of_variable(key, value or "", step.settings.core.sensitive_var_conn_names)
    step.masker.set_source(stored.variable_source(key), by_name)
    secrets = step.secrets_in((value or "").encode(), [*change.secrets, *stored.variable_secrets(tx, key)])
    if description:
        old = stored.variable_description(tx, key)
        description = step.stored_text(description, [*secrets, *change.secrets, *by_name], old)
    has_changed = stored.set_variable(tx, key, value, description, secrets)
    if has_changed and not change.while_loading:  # Otherwise a file that sets a Variable is parsed in a loop.
        step.actions.secrets_changed = True


def _set_connection(step: Step, change: SetConnection) -> None:
    connection = change.connection
    secrets = secrets_of_connection(connection, step.settings.core.sensitive_var_conn_names) if connection else []
    step.masker.set_source(stored.connection_source(change.conn_id), secrets)
    stored.set_connection(step.unflushed_tx, change.conn_id, connection)
    step.actions.secrets_changed = True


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
