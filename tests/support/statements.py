"""Record the SQL statements that a store executes, for tests that bound its work."""

import contextlib
import threading
from typing import NamedTuple

import sqlalchemy as sa


class Statement(NamedTuple):
    sql: str
    thread: threading.Thread


@contextlib.contextmanager
def recorded_statements(store):
    """Yield a list that gets each statement which is executed during the block."""
    statements = []

    def record(_connection, _cursor, sql, *_):
        statements.append(Statement(sql, threading.current_thread()))

    sa.event.listen(store._engine, "before_cursor_execute", record)
    try:
        yield statements
    finally:
        sa.event.remove(store._engine, "before_cursor_execute", record)
