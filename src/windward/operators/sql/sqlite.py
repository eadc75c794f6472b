"""The hook for SQLite."""

import sqlite3
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from windward.operators.sql.hook import (
    Parameters,
    quote_identifier,
)

if TYPE_CHECKING:
    from windward.operators.sql.hook import DbApiHook
else:  # Use Airflow's path, because an installed provider's operators accept only hooks of its own base class.
    from airflow.providers.common.sql.hooks.sql import DbApiHook

_URI_OPTIONS = ("cache", "immutable", "mode", "modeof", "nolock", "psow", "vfs")


class SqliteHook(DbApiHook):
    """Runs SQL on the SQLite file whose path is the connection's host."""

    conn_name_attr = "sqlite_conn_id"
    default_conn_name = "sqlite_default"
    conn_type = "sqlite"
    hook_name = "Sqlite"
    supports_autocommit = True
    supports_executemany = True
    _placeholder = "?"

    def get_conn(self) -> sqlite3.Connection:
        if schema := getattr(self, "schema", None):
            self.log.warning("%r is not used: a SQLite connection has one database, the file that it names.", schema)
        location, timeout = self._location(), float(self.connection.extra_dejson.get("timeout", 5))
        try:
            return sqlite3.connect(location, timeout, uri=location.startswith("file:"))
        except sqlite3.OperationalError as error:
            error.add_note(f"Connection {self.get_conn_id()!r} names {location}. Check that its folder exists.")
            raise

    def get_uri(self) -> str:
        location = self._location()
        if location.startswith("file:"):
            location += f"{'&' if '?' in location else '?'}uri=true"
        return f"sqlite:///{location}"

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        if autocommit:
            conn.isolation_level = None

    def get_autocommit(self, conn: Any) -> bool:
        # Always commit: even in autocommit mode, a script may have left its own transaction open.
        return False

    def _location(self) -> str:
        connection = self.connection
        # Written as a URI, sqlite:///data/a.db has its path in the schema, less the first slash.
        path = "/".join([connection.host or "", connection.schema]) if connection.schema else connection.host or ""
        if path == "/:memory:":
            path = ":memory:"
        elif path.startswith("//"):
            path = f"/{path.lstrip('/')}"
        if options := {key: value for key, value in connection.extra_dejson.items() if key in _URI_OPTIONS}:
            path = path if path.startswith("file:") else f"file:{quote(path)}"
            path += f"{'&' if '?' in path else '?'}{urlencode(options)}"
        return path

    def _run_command(self, cur: Any, sql_statement: str, parameters: Parameters) -> None:
        try:
            super()._run_command(cur, sql_statement, parameters)
        except sqlite3.ProgrammingError as error:
            if "one statement" in str(error):
                error.add_note("Pass split_statements=True, or give the statements as a list.")
            raise

    def _quote(self, column: str) -> str:
        return quote_identifier(column)
