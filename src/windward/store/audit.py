"""The audit log. An entry commits with the change that it tells of."""

from collections.abc import Mapping
from datetime import datetime

import msgspec

from windward.model.ids import MAX_ID_LENGTH
from windward.store.database import Transaction
from windward.store.schema import audit

MAX_DETAIL = 4096


def record(
    tx: Transaction,
    at: datetime,
    actor: str,
    event: str,
    *,
    dag_id: str | None = None,
    run_id: str | None = None,
    task_id: str | None = None,
    detail: Mapping[str, object] = {},
) -> None:
    """Add an entry. `detail` is stored in clear, so it must hold no secret."""
    names = {"actor": actor, "dag_id": dag_id, "run_id": run_id, "task_id": task_id}
    fitted = {column: name and name[:MAX_ID_LENGTH] for column, name in names.items()}
    tx.execute(audit.insert().values(at=at, event=event, detail=_encode_detail(detail), **fitted))


def _encode_detail(detail: Mapping[str, object]) -> str:
    """Return the detail as JSON. If it is too long, drop its longest values, and so keep the name of what changed."""
    fields = dict(detail)
    longest_last = sorted(fields, key=lambda name: len(msgspec.json.encode(fields[name])))
    while len(text := msgspec.json.encode(fields).decode()) > MAX_DETAIL:
        del fields[longest_last.pop()]
        fields["too_long_to_keep"] = True
    return text
