"""What `DbApiHook.run` can do with a cursor once a statement has run."""

from collections.abc import Iterable
from typing import Any


def fetch_all_handler(cursor: Any) -> Any:
    """Every row, or None after a statement that gives no rows, such as an UPDATE."""
    return None if cursor.description is None else cursor.fetchall()


def fetch_one_handler(cursor: Any) -> Any:
    return None if cursor.description is None else cursor.fetchone()


def get_row_count(cursor: Any) -> int | None:
    count = getattr(cursor, "rowcount", None)
    return count if isinstance(count, int) and count >= 0 else None


def return_single_query_results(sql: str | Iterable[str], return_last: bool, split_statements: bool | None) -> bool:
    """Whether `run` gives one result, rather than a list with one for each statement."""
    return isinstance(sql, str) and (return_last or not split_statements)
