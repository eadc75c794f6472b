"""The PostgreSQL backend, on psycopg. The write lock is an advisory lock that ends with the transaction.

No state is kept in the session, since a pooler such as PgBouncer may run each transaction in a different one.
"""

import re
import time
from collections.abc import Sequence
from typing import Any, cast

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.psycopg import PGCompiler_psycopg

from windward.model.errors import WindwardError
from windward.store.db.backends import LOCK_RETRY_INTERVAL, NETWORK_TIMEOUT, Backend

#: Any number that no other program in the database uses for an advisory lock.
_LOCK = int.from_bytes(b"windward")
#: SQLSTATE prefixes for: the connection, login or privileges, a standby, a deadlock, a missing table or column,
#: resources, a lock timeout, a shutdown, the disk, and corruption.
_OUTAGE_SQLSTATES = ("08", "28", "3D", "42501", "25006", "25P", "40", "42P01", "42703", "53", "55P03", "57", "58", "XX")
#: Set in each transaction. Floats keep every digit, and JIT compilation would take longer than any of our queries.
_SETTINGS = "SET LOCAL extra_float_digits = 3; SET LOCAL jit = off"
_ERROR_PREFIX = re.compile(r"^(connection failed: )?(connection to server .*? failed: )?(FATAL: +)?")

# The server's idle timeout applies only between statements. A client frozen in the middle of a batch counts as active.
_TERMINATE_FROZEN_WRITER = sa.text(
    """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
       WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32 | objid::bigint) = :lock
         AND datname = current_database() AND usename = current_user
         AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
         AND query_start < clock_timestamp() - make_interval(secs => :idle_timeout)"""
)


class _Compiler(PGCompiler_psycopg):
    def render_bind_cast(self, type_: Any, dbapi_type: Any, sqltext: str) -> str:
        """Leave integer parameters without a cast. A cast to 32 bits would fail for a large offset or index."""
        if isinstance(dbapi_type, sa.Integer):
            return sqltext
        return str(super().render_bind_cast(type_, dbapi_type, sqltext))  # type: ignore[no-untyped-call]


class Postgres(Backend):
    """A PostgreSQL database."""

    def __init__(self, url: sa.URL) -> None:
        super().__init__(url.set(drivername="postgresql+psycopg"))

    def engine(self, **options: Any) -> sa.Engine:
        defaults = {
            "connect_timeout": NETWORK_TIMEOUT,
            "tcp_user_timeout": NETWORK_TIMEOUT * 1000,
            "keepalives_idle": NETWORK_TIMEOUT // 2,
            "keepalives_interval": 1,
            "keepalives_count": NETWORK_TIMEOUT // 2,
            "application_name": "windward",
        }
        arguments = {name: value for name, value in defaults.items() if name not in self.url.query}
        arguments |= {"autocommit": True, "client_encoding": "utf8", "prepare_threshold": None}
        engine = sa.create_engine(self.url, connect_args=arguments, use_native_hstore=False, **options)
        engine.dialect.statement_compiler = _Compiler
        sa.event.listen(engine, "connect", self._configure, insert=True)
        sa.event.listen(engine, "handle_error", _reconnect_if_read_only)
        return engine

    def _configure(self, connection: psycopg.Connection[Any], _: object) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise WindwardError(
                f"The database {self} has the encoding {encoding}, which cannot hold all text. "
                "Create one with CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0."
            )
        # psycopg parses only some date styles. A pooler keeps this particular setting for each client.
        connection.execute("SET DateStyle = ISO")

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SETTINGS}")

    def begin_write(self, tx: sa.Connection, timeout: float, idle_timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            wait = min(deadline - time.monotonic(), LOCK_RETRY_INTERVAL)
            try:
                tx.exec_driver_sql(
                    f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS}; SET LOCAL statement_timeout = 0; "
                    f"SET LOCAL idle_in_transaction_session_timeout = {_milliseconds(idle_timeout)}; "
                    f"SET LOCAL lock_timeout = {_milliseconds(wait)}; SELECT pg_advisory_xact_lock({_LOCK}); "
                    f"SET LOCAL lock_timeout = {_milliseconds(timeout)}"
                )
                return
            except sa.exc.OperationalError as error:
                if not isinstance(error.orig, psycopg.errors.LockNotAvailable) or time.monotonic() >= deadline:
                    raise
            tx.rollback()
            tx.execute(_TERMINATE_FROZEN_WRITER, {"lock": _LOCK, "idle_timeout": idle_timeout})

    def is_outage(self, error: Any) -> bool:
        return (error.sqlstate or "").startswith(_OUTAGE_SQLSTATES)

    def cause(self, error: Any) -> str:
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return "another writer holds it"
        return _ERROR_PREFIX.sub("", super().cause(error))

    def bulk_insert(self, tx: sa.Connection, table: sa.TableClause, rows: Sequence[Sequence[Any]]) -> None:
        quote = tx.dialect.identifier_preparer.quote
        statement = f"COPY {quote(table.name)} ({', '.join(map(quote, table.c.keys()))}) FROM STDIN"
        types = [column.type.dialect_impl(tx.dialect) for column in table.c]
        escaped = [(index, kind) for index, kind in enumerate(types) if isinstance(kind, sa.TypeDecorator)]
        connection = cast(psycopg.Connection[Any], tx.connection.driver_connection)
        try:
            with connection.cursor() as cursor, cursor.copy(statement.encode()) as copy:
                for row in map(list, rows):
                    for index, kind in escaped:
                        row[index] = kind.process_bind_param(row[index], tx.dialect)
                    copy.write_row(row)
        except psycopg.Error as error:
            if connection.closed:
                tx.invalidate()
            raise sa.exc.DBAPIError(statement, None, error, connection_invalidated=connection.closed) from error

    def reset_sequence(self, tx: sa.Connection, column: sa.Column[Any]) -> None:
        sequence = sa.func.pg_get_serial_sequence(column.table.name, column.name)
        tx.execute(sa.select(sa.func.setval(sequence, sa.func.coalesce(sa.func.max(column), 0) + 1, False)))

    def analyze(self, tx: sa.Connection, table: sa.Table) -> None:
        tx.exec_driver_sql(f"VACUUM ANALYZE {tx.dialect.identifier_preparer.quote(table.name)}")


def _reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    """Discard a connection to a standby. After a failover, only a new connection reaches the new primary."""
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 1)  # 0 would disable the timeout.
