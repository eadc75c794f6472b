"""Commands that change how things run, rather than a run."""

from collections.abc import Callable, Collection
from functools import cache

from windward.model.errors import ConflictError, NotFoundError, WindwardError, suggestion
from windward.model.ids import MAX_ID_LENGTH, name_problem
from windward.model.phrases import Phrase
from windward.model.records import Pool
from windward.model.spec import DEFAULT_POOL
from windward.protocol.commands import RotateKey, SetConnection, SetMany, SetPool
from windward.protocol.requests import Expect, SetVariable
from windward.scheduler.handlers import tasks
from windward.scheduler.step import Step
from windward.secrets.masking import secrets_of_connection, secrets_of_variable
from windward.store import etags, ownership, rotation, vault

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
    variables = cache(lambda: set(vault.variable_keys(step.tx)))
    connections = cache(lambda: set(vault.connection_ids(step.tx)))
    for change in command.changes:
        _check(step, change, variables, connections)
    for change in command.changes:
        _apply(step, change)
    ownership.secrets_changed(step.tx)


def rotate_key(step: Step, _: RotateKey) -> None:
    rotation.check(step.flushed())
    step.cipher.add_key()
    rotation.reencrypt(step.tx)
    step.actions.retire_old_keys = step.start_afresh = True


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
            return etags.of_variable(step.tx, key)
        case SetConnection(conn_id):
            return etags.of_connection(step.tx, conn_id)
        case SetPool(name):
            return etags.of_pool(step.tx, step.state.pools.get(name))


def _apply(step: Step, change: Change) -> None:
    more_names, pools = step.settings.core.sensitive_var_conn_names, step.state.pools
    match change:
        case SetVariable(key, value, description):
            step.masker.set_source(vault.variable_source(key), secrets_of_variable(key, value or "", more_names))
            held = step.secrets_in((value or "").encode(), [*change.secrets, *vault.secrets_held(step.tx, key)])
            if description:
                own = [*held, *change.secrets, *secrets_of_variable(key, value or "", more_names)]
                description = step.sealed_text(description, own, vault.variable_description(step.tx, key))
            changed = vault.set_variable(step.tx, step.cipher, key, value, description, held)
            # A file that sets a Variable as it loads would otherwise be loaded for ever.
            step.actions.secrets_changed |= changed and not change.while_loading
        case SetConnection(conn_id, connection):
            secrets = secrets_of_connection(connection, more_names) if connection else []
            step.masker.set_source(vault.connection_source(conn_id), secrets)
            vault.set_connection(step.tx, step.cipher, conn_id, connection)
            step.actions.secrets_changed = True
        case SetPool(name, slots, description):
            description = step.sealed_text(description, old=pools[name].description if name in pools else None)
            if name in pools:  # Replaced, not updated: the default pool has no row at first.
                step.changes.remove(pools.pop(name))
            if slots is not None:
                pools[name] = Pool(
                    name=name, slots=slots, description=description, include_deferred=change.include_deferred
                )
                step.changes.add(pools[name])
            step.state.limits.update_all(lambda task: task.spec.pool == name)


def _check_name(kind: str, name: str, expect: Expect, known: Collection[str]) -> None:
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
