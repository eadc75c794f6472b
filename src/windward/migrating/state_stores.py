"""The values that Airflow 3.3 keeps for tasks and assets, such as a watermark or the id of an outside job."""

import json

from windward.migrating import cells
from windward.migrating.events import spec_of
from windward.migrating.job import Job
from windward.migrating.merge import merge
from windward.migrating.source import Row
from windward.model.records import TaskKey
from windward.protocol.requests import Kept, OfAsset, OfTask
from windward.secrets.masking import secrets_of_xcom
from windward.store import state_stores

_KIND = "state store value"


def take_all(job: Job) -> None:
    """Bring over the values of every asset, and of the tasks of each run that is here."""
    if job.source.version < (3, 3):
        return
    step, assets = job.step, job.source.assets()
    # A name is JSON: an asset's URI, or a task's ids and map index, and then the key.
    rows = {_name(spec_of(assets[row.asset_id]).uri, row.key): row for row in job.source.asset_states()}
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
        kept = state_stores.get(step.tx, *place) if place else None
        return kept.value if kept else None

    def apply(name: str, value: bytes | None) -> None:
        place = _place(job, name)
        if place and value is None:
            state_stores.delete(step.tx, *place)
        elif place and value is not None:
            row = rows[name]
            named = secrets_of_xcom(row.key, value, step.settings.core.sensitive_var_conn_names)
            kept = Kept(value, sorted({*named, *step.secrets_in(value)}))
            expires_at = cells.maybe_moment(row.expires_at, "expires_at")
            state_stores.put(step.tx, *place, kept, cells.moment(row.updated_at, "updated_at"), expires_at)

    merge(job, _KIND, rows, _value, here, apply, _title)


def _name(*parts: object) -> str:
    return json.dumps(parts)


def _title(name: str) -> str:
    match json.loads(name):
        case [dag_id, run_id, task_id, _, key]:
            return f"State {key!r} of task {task_id!r} in run {run_id!r} of DAG {dag_id!r}"
        case parts:
            return f"State {parts[1]!r} of asset {parts[0]!r}"


def _place(job: Job, name: str) -> tuple[state_stores.Holder, str] | None:
    """Return the holder and the key, or None if the task's run is not here."""
    *owner, key = json.loads(name)
    holder = state_stores.holder_of(job.step.flushed(), OfAsset(*owner) if len(owner) == 1 else OfTask(*owner))
    return (holder, key) if holder else None


def _value(row: Row) -> bytes:
    return json.dumps(cells.document(row.value, "value")).encode()
