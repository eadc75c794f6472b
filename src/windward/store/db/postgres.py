"""PostgreSQL, through psycopg. Writers take turns by an advisory lock that ends with the transaction.

Nothing is kept in a session, since a pooler such as PgBouncer may run each transaction in another.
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
#: Starts of SQLSTATEs: the connection, a login or a right, a standby, a deadlock, a missing table or column,
#: resources, a lock, the operator, the disk, and damage.
_OUTAGES = ("08", "28", "3D", "42501", "25006", "25P", "40", "42P01", "42703", "53", "55P03", "57", "58", "XX")
#: For each transaction. Floats keep every digit, and compiling a query would take longer than running any of ours.
_SETTINGS = "SET LOCAL extra_float_digits = 3; SET LOCAL jit = off"
_PREAMBLE = re.compile(r"^(connection failed: )?(connection to server .*? failed: )?(FATAL: +)?")

# The server's own timeout runs only between statements. One that is frozen in the middle of a batch counts as active.
_END_FROZEN_HOLDER = sa.text(
    """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
       WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32 | objid::bigint) = :lock
         AND datname = current_database() AND usename = current_user
         AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
         AND query_start < clock_timestamp() - make_interval(secs => :silence)"""
)


class _Compiler(PGCompiler_psycopg):
    def render_bind_cast(self, type_: Any, dbapi_type: Any, sqltext: str) -> str:
        """psycopg gives an integer the width that it needs. Cast to 32 bits, a large offset or index would raise."""
        if isinstance(dbapi_type, sa.Integer):
            return sqltext
        return str(super().render_bind_cast(type_, dbapi_type, sqltext))  # type: ignore[no-untyped-call]


class Postgres(Backend):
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
        sa.event.listen(engine, "handle_error", _leave_a_standby)
        return engine

    def _configure(self, connection: psycopg.Connection[Any], _: object) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise WindwardError(
                f"The database {self} has the encoding {encoding}, which cannot hold all text. "
                "Make one with CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0."
            )
        # psycopg reads times in some styles only. A pooler carries this one setting along with its client.
        connection.execute("SET DateStyle = ISO")

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SETTINGS}")

    def begin_write(self, tx: sa.Connection, patience: float, silence: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            wait = min(deadline - time.monotonic(), LOCK_RETRY_INTERVAL)
            try:
                tx.exec_driver_sql(
                    f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS}; SET LOCAL statement_timeout = 0; "
                    f"SET LOCAL idle_in_transaction_session_timeout = {_milliseconds(silence)}; "
                    f"SET LOCAL lock_timeout = {_milliseconds(wait)}; SELECT pg_advisory_xact_lock({_LOCK}); "
                    f"SET LOCAL lock_timeout = {_milliseconds(patience)}"
                )
                return
            except sa.exc.OperationalError as error:
                if not isinstance(error.orig, psycopg.errors.LockNotAvailable) or time.monotonic() >= deadline:
                    raise
            tx.rollback()
            tx.execute(_END_FROZEN_HOLDER, {"lock": _LOCK, "silence": silence})

    def is_outage(self, error: Any) -> bool:
        return (error.sqlstate or "").startswith(_OUTAGES)

    def cause(self, error: Any) -> str:
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return "another writer holds it"
        return _PREAMBLE.sub("", super().cause(error))

    def load(self, tx: sa.Connection, table: sa.TableClause, rows: Sequence[Sequence[Any]]) -> None:
        quote = tx.dialect.identifier_preparer.quote
        statement = f"COPY {quote(table.name)} ({', '.join(map(quote, table.c.keys()))}) FROM STDIN"
        kinds = [each.type.dialect_impl(tx.dialect) for each in table.c]
        escaped = [(at, kind) for at, kind in enumerate(kinds) if isinstance(kind, sa.TypeDecorator)]
        connection = cast(psycopg.Connection[Any], tx.connection.driver_connection)
        try:
            with connection.cursor() as cursor, cursor.copy(statement.encode()) as copy:
                for row in map(list, rows):
                    for at, kind in escaped:
                        row[at] = kind.process_bind_param(row[at], tx.dialect)
                    copy.write_row(row)
        except psycopg.Error as error:
            if lost := connection.closed:
                tx.invalidate()
            raise sa.exc.DBAPIError(statement, None, error, connection_invalidated=lost) from error

    def count_on(self, tx: sa.Connection, column: sa.Column[Any]) -> None:
        sequence = sa.func.pg_get_serial_sequence(column.table.name, column.name)
        tx.execute(sa.select(sa.func.setval(sequence, sa.func.coalesce(sa.func.max(column), 0) + 1, False)))

    def analyse(self, tx: sa.Connection, table: sa.Table) -> None:
        tx.exec_driver_sql(f"VACUUM ANALYZE {tx.dialect.identifier_preparer.quote(table.name)}")


def _leave_a_standby(context: sa.engine.ExceptionContext) -> None:
    """After a failover the same name leads to the new primary, but only for a new connection."""
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 1)  # 0 would mean for ever.
