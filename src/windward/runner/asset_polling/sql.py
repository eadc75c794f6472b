"""Poll a SQL query for a change in its rows."""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from windward.model.assets import QuerySource
from windward.model.errors import WindwardError
from windward.runner.asset_polling import PollResult, Update
from windward.sdk.execution.variables_and_connections import BaseHook


def poll_query(source: QuerySource, position: str | None, _: datetime) -> PollResult:
    """Report an update if the query's rows differ from those of the previous poll."""
    found = fingerprint(source)
    return PollResult(found, [] if position in (None, found) else [Update({"fingerprint": found})])


def fingerprint(source: QuerySource) -> str:
    """Run the query, and return a hash of its rows."""
    hook = BaseHook.get_hook(source.conn_id)
    if not hasattr(hook, "get_records"):
        raise WindwardError(
            f"Connection {source.conn_id!r} is not a SQL database: its hook is a {type(hook).__name__}."
        )
    hook.log_sql = False
    # Sorted, since without ORDER BY the same rows can come in any order.
    rows = sorted(ascii([_plain(value) for value in _values(row)]) for row in hook.get_records(source.sql) or ())
    return hashlib.sha256("\n".join(rows).encode()).hexdigest()


def _values(row: Any) -> Iterable[object]:
    return row.values() if isinstance(row, Mapping) else row


def _plain(value: object) -> object:
    """Return a memoryview as bytes, since it would print as its address."""
    return bytes(value) if isinstance(value, memoryview) else value
