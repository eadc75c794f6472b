"""Commands that change how things run, rather than a run."""

from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.ids import MAX_ID_LENGTH
from windward.model.records import Pool
from windward.model.spec import DEFAULT_POOL
from windward.protocol.commands import SetConnection, SetPaused, SetPool
from windward.protocol.requests import SetVariable
from windward.scheduler import runs, tasks
from windward.scheduler.step import Step
from windward.store import vault


def set_paused(step: Step, command: SetPaused) -> None:
    for dag in [step.state.dag(dag_id) for dag_id in command.dag_ids]:
        if dag.paused and not command.paused:
            runs.plan_next(step, dag)
        step.changes.update(dag, paused=command.paused, pause_reason=None)
        step.tend(dag.dag_id)


def set_pool(step: Step, command: SetPool) -> None:
    pools, name = step.state.pools, _checked("A pool's name", command.name)
    if command.slots is None:
        if name == DEFAULT_POOL:
            raise WindwardError(f"{DEFAULT_POOL} cannot be deleted. `windward pools set` changes its size.")
        if name not in pools:
            raise NotFoundError(f"There is no pool {name!r}. {suggestion(name, pools)}".strip())
        step.changes.remove(pools.pop(name))
    elif not -1 <= command.slots < 2**31:
        raise WindwardError(f"A pool cannot have {command.slots} slots. Give 0 or more, or -1 for no limit.")
    else:
        if name in pools:  # Replaced, not updated: the default pool has no row at first.
            step.changes.remove(pools[name])
        pools[name] = Pool(name=name, slots=command.slots, description=command.description)
        step.changes.add(pools[name])


def set_variable(step: Step, command: SetVariable) -> None:
    tasks.check_sender(step, command.launch)
    key = _checked("A Variable's key", command.key)
    changed = vault.set_variable(step.tx, step.cipher, key, command.value, command.description)
    # A file that sets a Variable as it loads would otherwise be loaded for ever.
    step.actions.secrets_changed |= changed and not command.while_loading


def set_connection(step: Step, command: SetConnection) -> None:
    vault.set_connection(step.tx, step.cipher, _checked("A connection's id", command.conn_id), command.connection)
    step.actions.secrets_changed = True


def _checked(what: str, name: str) -> str:
    if not 0 < len(name) <= MAX_ID_LENGTH:
        raise WindwardError(f"{what} must have 1 to {MAX_ID_LENGTH} characters, not {len(name)}.")
    return name
