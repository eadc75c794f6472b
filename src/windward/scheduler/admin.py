"""Commands that change how things run, rather than a run."""

from collections.abc import Callable, Collection
from functools import cache

from msgspec.structs import replace

from windward.model.errors import ConflictError, NotFoundError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH, name_problem
from windward.model.records import Pool
from windward.model.spec import DEFAULT_POOL
from windward.model.states import RunState
from windward.protocol.commands import (
    DeleteDag,
    DeleteRun,
    PruneResult,
    PruneRuns,
    RepairRows,
    RotateKey,
    SetConnection,
    SetMany,
    SetPool,
)
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries import etags, lookups
from windward.scheduler import tasks
from windward.scheduler.step import Step
from windward.secrets.masking import secrets_of_connection, secrets_of_variable
from windward.store import cluster, retention, runs, state_stores, variables_and_connections
from windward.store.db import key_rotation, quarantine, schema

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
    set_many(step, SetMany([change]))


def set_many(step: Step, command: SetMany) -> None:
    # Each list of names is read at most once, however many changes need it.
    variables = cache(lambda: set(variables_and_connections.variable_keys(step.tx)))
    connections = cache(lambda: set(variables_and_connections.connection_ids(step.tx)))
    for change in command.changes:
        _check(step, change, variables, connections)
    for change in command.changes:
        _apply(step, change)
    cluster.bump_secrets_version(step.tx)


def rotate_key(step: Step, _: RotateKey) -> None:
    key_rotation.check_decryptable(step.flushed())
    step.cipher.add_key()
    key_rotation.reencrypt(step.tx)
    step.actions.retire_old_keys = step.reload_state = True


def check_sizes(command: object) -> None:
    """A sender checks too, so that what is too large is refused before it has been encrypted and stored."""
    match command:
        case SetVariable(key, value):
            _check_size(Phrase("Variable {key!r}", key=key[:MAX_ID_LENGTH]), value)
        case SetConnection(conn_id, connection) if connection:
            _check_size(
                Phrase("The extra of connection {conn_id!r}", conn_id=conn_id[:MAX_ID_LENGTH]), connection.extra
            )
        case SetMany(changes):
            for change in changes:
                check_sizes(change)


def _check(step: Step, change: Change, variables: Callable[[], set[str]], connections: Callable[[], set[str]]) -> None:
    check_sizes(change)
    match change:
        case SetVariable(key):
            tasks.check_sender(step, change.launch)
            _check_name("Variable", key, change.expect, variables() if change.expect else [])
        case SetConnection(conn_id):
            _check_name("connection", conn_id, change.expect, connections() if change.expect else [])
        case SetPool(name, slots):
            _check_name("pool", name, "existing" if slots is None else change.expect, step.state.pools)
            if slots is None and name == DEFAULT_POOL:
                raise WindwardError(f"{DEFAULT_POOL} cannot be deleted. `windward pools set` changes its size.")
            if slots is not None and not -1 <= slots < 2**31:
                raise WindwardError(
                    Phrase(
                        "Pool '{name}' cannot have {slots} slots. Give 0 or more, or -1 for no limit.",
                        name=name,
                        slots=slots,
                    )
                )
    if change.etag is not None:
        etags.check(change.etag, _current_etag(step, change))


def _current_etag(step: Step, change: Change) -> str:
    match change:
        case SetVariable(key):
            return etags.variable_etag(step.tx, key)
        case SetConnection(conn_id):
            return etags.connection_etag(step.tx, conn_id)
        case SetPool(name):
            return etags.pool_etag(step.tx, step.state.pools.get(name))


def _apply(step: Step, change: Change) -> None:
    more_names, pools = step.settings.core.sensitive_var_conn_names, step.state.pools
    match change:
        case SetVariable(key, value, description):
            step.masker.set_source(
                variables_and_connections.variable_source(key), secrets_of_variable(key, value or "", more_names)
            )
            held = step.secrets_in(
                (value or "").encode(), [*change.secrets, *variables_and_connections.variable_secrets(step.tx, key)]
            )
            if description:
                own = [*held, *change.secrets, *secrets_of_variable(key, value or "", more_names)]
                description = step.stored_text(
                    description, own, variables_and_connections.variable_description(step.tx, key)
                )
            changed = variables_and_connections.set_variable(step.tx, step.cipher, key, value, description, held)
            # A file that sets a Variable as it loads would otherwise be loaded for ever.
            step.actions.secrets_changed |= changed and not change.while_loading
        case SetConnection(conn_id, connection):
            secrets = secrets_of_connection(connection, more_names) if connection else []
            step.masker.set_source(variables_and_connections.connection_source(conn_id), secrets)
            variables_and_connections.set_connection(step.tx, step.cipher, conn_id, connection)
            step.actions.secrets_changed = True
        case SetPool(name, slots, description):
            description = step.stored_text(description, old=pools[name].description if name in pools else None)
            if name in pools:  # Replaced, not updated: the default pool has no row at first.
                step.changes.remove(pools.pop(name))
            if slots is not None:
                pools[name] = Pool(
                    name=name, slots=slots, description=description, include_deferred=change.include_deferred
                )
                step.changes.add(pools[name])
            step.state.limits.update_all(lambda task: task.spec.pool == name)


def _check_name(kind: str, name: str, expect: Precondition, known: Collection[str]) -> None:
    if expect == "existing" and name not in known:
        raise NotFoundError(f"There is no {kind} {name[:MAX_ID_LENGTH]!r}. {suggestion(name, known)}".strip())
    if expect == "new" and name in known:
        raise ConflictError(_NAME_IS_TAKEN[kind](name))
    if not 0 < len(name) <= MAX_ID_LENGTH:
        raise WindwardError(
            Phrase("The name of a {kind} must have 1 to {limit} characters.", kind=kind, limit=MAX_ID_LENGTH)
        )
    if problem := name_problem(name):
        raise WindwardError(Phrase("The name of a {kind} {problem}: {name!r}.", kind=kind, problem=problem, name=name))


def _check_size(what: str, text: str | None) -> None:
    if (size := len((text or "").encode(errors="replace"))) > MAX_VALUE_BYTES:
        raise WindwardError(
            Phrase("{what} has {size} bytes, and the limit is 16 MiB. Keep it in a file.", what=what, size=size)
        )


#: Small enough that scheduling does not notice.
RUNS_PER_BATCH = 100


def delete_run(step: Step, command: DeleteRun) -> None:
    run = lookups.get_run(step.flushed(), command.dag_id, command.run_id)
    if run.state is RunState.RUNNING or runs.launches(step.tx, run.id):
        raise ConflictError(
            Phrase("Run {run_id} is still running. Mark it failed first, and let its tasks stop.", run_id=run.run_id)
        )
    step.actions.stale_logs += retention.delete_runs(step.tx, [run.id])
    step.reload_state = True


def delete_dag(step: Step, command: DeleteDag) -> None:
    dag = lookups.get_dag(step.flushed(), command.dag_id)
    if busy := [
        run for run in runs.live_runs(step.tx) if run.dag_id == dag.dag_id and run.state is not RunState.QUEUED
    ]:
        raise ConflictError(
            Phrase(
                "Run {run_id} of DAG {dag_id!r} is still running. Mark it failed first.",
                run_id=busy[0].run_id,
                dag_id=dag.dag_id,
            )
        )
    step.actions.stale_logs += retention.delete_dag(step.tx, dag.dag_id)
    if not dag.removed_at:  # Found anew, it could start on its whole history at once.
        afresh = replace(dag, last_interval=None, next_interval=None, backlog=None)
        step.changes.add(replace(afresh, paused=True, pause_reason="it was deleted, but its file is still there"))
    step.reload_state = True


def prune(step: Step, command: PruneRuns) -> PruneResult:
    old = retention.prunable_runs(step.flushed(), command.before, command.dag_ids, RUNS_PER_BATCH)
    logs = retention.delete_runs(step.tx, old)
    if len(old) < RUNS_PER_BATCH and not command.dag_ids:
        retention.delete_unused(step.tx, command.before)
        state_stores.delete_expired(step.tx, min(command.before, step.now))
    return PruneResult(len(old), logs)


def repair_rows(step: Step, command: RepairRows) -> int:
    """Set the damaged values aside, and return their number."""
    places = [(schema.metadata.tables[table].c[column], key) for table, column, key in command.places]
    count = quarantine.quarantine_values(step.flushed(), places)
    step.reload_state = True  # Runs that are in memory may have been failed in the database.
    return count
