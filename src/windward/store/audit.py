"""The audit log. An entry commits with the change that it tells of."""

from datetime import datetime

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
    detail: str = "{}",
) -> None:
    """`detail` is a JSON object, with its secrets masked."""
    names = {"actor": actor, "dag_id": dag_id, "run_id": run_id, "task_id": task_id}
    fitted = {column: name and name[:MAX_ID_LENGTH] for column, name in names.items()}
    detail = detail if len(detail) <= MAX_DETAIL else '{"too_long_to_keep": true}'
    tx.execute(audit.insert().values(at=at, event=event, detail=detail, **fitted))
