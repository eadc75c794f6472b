"""MySQL, through PyMySQL. Writers take turns by a named lock, which belongs to the connection and must be released."""

import math
import socket
import time
from typing import Any

import pymysql  # type: ignore[import-untyped]
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.db.backends import LOCK_RETRY_INTERVAL, NETWORK_TIMEOUT, Backend

#: Names of locks are shared by all of a server's databases, and have at most 64 characters.
_LOCK = "CONCAT('windward:', CRC32(DATABASE()))"
#: Between statements, in the middle of one, and while a result is sent.
_SILENCES = ("wait_timeout", "net_read_timeout", "net_write_timeout")
#: PyMySQL calls nearly every error operational, so these go by number.
_OUTAGES = {
    *(3, 1021, 1026, 1030, 1037, 1041, 1114, 1180, 1181, 1598),  # The disk, or memory.
    *(1040, 1044, 1045, 1049, 1142, 1143, 1203, 1226),  # A login, a right, or a quota.
    *(1053, 1152, 1158, 1159, 1160, 1161, 1317, 3024),  # The connection, or the operator.
    *(1205, 1213, 1412, 3058, 3100, 3101),  # Another transaction.
    *(1290, 1836, 3032),  # It is read-only or offline, as in a failover.
    *(1054, 1146),  # A table or a column has gone.
    *range(2000, 3000),  # The client's own.
}
_READ_ONLY = (1290, 1836)


class _Connection(pymysql.Connection):  # type: ignore[misc]
    _sock: socket.socket
    _read_timeout: float | None
    largest_packet = math.inf

    def connect(self, sock: socket.socket | None = None) -> None:
        # PyMySQL's `connect_timeout` does not cover the greeting, and its `read_timeout` would cut long statements.
        given, self._read_timeout = self._read_timeout, self.connect_timeout
        super().connect(sock)
        self._read_timeout = given
        wanted = {
            "TCP_USER_TIMEOUT": NETWORK_TIMEOUT * 1000,
            "TCP_KEEPIDLE": NETWORK_TIMEOUT // 2,
            "TCP_KEEPALIVE": NETWORK_TIMEOUT // 2,  # Its name on macOS.
            "TCP_KEEPINTVL": 1,
            "TCP_KEEPCNT": NETWORK_TIMEOUT // 2,
        }
        for name, value in wanted.items():
            if hasattr(socket, name) and not self.unix_socket:
                self._sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def query(self, sql: Any, unbuffered: bool = False) -> int:
        """The server hangs up on a statement that is too long, which would pass for an outage and be tried for ever."""
        statement = sql.encode() if isinstance(sql, str) else sql
        if len(statement) + 2 > self.largest_packet:
            raise WindwardError(
                f"It takes {len(statement):,} bytes to send to MySQL, whose max_allowed_packet is "
                f"{self.largest_packet:,}. Raise that, or store less."
            )
        return int(super().query(statement, unbuffered))


class MySql(Backend):
    def __init__(self, url: sa.URL) -> None:
        super().__init__(url.set(drivername="mysql+pymysql").difference_update_query(["charset", "collation"]))

    def engine(self, **options: Any) -> sa.Engine:
        try:
            engine = sa.create_engine(self.url, pool_recycle=600, **options)  # Servers drop idle connections.
            arguments = engine.dialect.create_connect_args(self.url)[1]
            if self.url.query:
                pymysql.Connection(**arguments, defer_connect=True)
        except (TypeError, ValueError, OSError) as error:
            raise WindwardError(f"The URL of {self} has an option that PyMySQL cannot use: {error}.") from None
        sa.event.listen(engine, "do_connect", self._connect)
        sa.event.listen(engine, "handle_error", _leave_a_replica)
        return engine

    def _connect(self, _dialect: object, _record: object, _words: object, arguments: dict[str, Any]) -> _Connection:
        ours = {"autocommit": True, "charset": "utf8mb4", "sql_mode": "STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION"}
        connection = _Connection(**{"connect_timeout": NETWORK_TIMEOUT} | arguments | ours)
        with connection.cursor() as cursor:
            cursor.execute("SELECT VERSION(), @@max_allowed_packet")
            [(version, connection.largest_packet)] = cursor.fetchall()
            if not cursor.execute("SHOW COLLATION WHERE Collation IN ('utf8mb4_0900_bin', 'utf8mb4_nopad_bin')"):
                connection.close()
                raise WindwardError(f"The server of {self} is MySQL {version}. Windward needs 8.0.17 or newer.")
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        return connection

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        tx.exec_driver_sql("START TRANSACTION READ ONLY")

    def begin_write(self, tx: sa.Connection, patience: float, silence: float) -> None:
        tx.exec_driver_sql("SET " + ", ".join(f"{name} = {math.ceil(silence)}" for name in _SILENCES))
        deadline = time.monotonic() + patience
        while not tx.exec_driver_sql(
            f"SELECT GET_LOCK({_LOCK}, {min(math.ceil(patience), LOCK_RETRY_INTERVAL)})"
        ).scalar():
            if time.monotonic() >= deadline:
                raise sa.exc.OperationalError(None, None, pymysql.OperationalError(1205, "another writer holds it"))
        tx.exec_driver_sql("START TRANSACTION")

    def end_write(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql(
            f"SET @released = RELEASE_LOCK({_LOCK}), " + ", ".join(f"{name} = DEFAULT" for name in _SILENCES)
        )

    def is_outage(self, error: Any) -> bool:
        return _number(error) in _OUTAGES

    def cause(self, error: Any) -> str:
        return super().cause(error.args[-1] or "the connection is closed")

    def analyse(self, tx: sa.Connection, table: sa.Table) -> None:
        tx.exec_driver_sql(f"ANALYZE TABLE {tx.dialect.identifier_preparer.quote(table.name)}")


def _number(error: BaseException) -> object:
    return error.args[0] if isinstance(error, pymysql.Error) and error.args else None


def _leave_a_replica(context: sa.engine.ExceptionContext) -> None:
    """After a failover the same name leads to the new primary, but only for a new connection."""
    if _number(context.original_exception) in _READ_ONLY:
        context.is_disconnect = True
