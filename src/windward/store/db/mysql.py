"""The MySQL backend, on PyMySQL. The write lock is a named lock, which must be released explicitly."""

import math
import socket
import time
from typing import Any

import pymysql  # type: ignore[import-untyped]
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.db.backends import LOCK_RETRY_INTERVAL, NETWORK_TIMEOUT, Backend

#: Lock names are shared by all of a server's databases, and have at most 64 characters.
_LOCK = "CONCAT('windward:', CRC32(DATABASE()))"
#: MySQL's timeouts for a client that is idle between statements, within one, and while a result is sent.
_IDLE_TIMEOUTS = ("wait_timeout", "net_read_timeout", "net_write_timeout")
#: PyMySQL raises OperationalError for nearly everything, so outages are told by error code.
_OUTAGE_CODES = {
    *(3, 1021, 1026, 1030, 1037, 1041, 1114, 1180, 1181, 1598),  # The disk, or memory.
    *(1040, 1044, 1045, 1049, 1142, 1143, 1203, 1226),  # Login, privileges or quotas.
    *(1053, 1152, 1158, 1159, 1160, 1161, 1317, 3024),  # A lost connection, a shutdown or a killed query.
    *(1205, 1213, 1412, 3058, 3100, 3101),  # A conflict with another transaction.
    *(1290, 1836, 3032),  # It is read-only or offline, as in a failover.
    *(1054, 1146),  # A missing table or column.
    *range(2000, 3000),  # Errors of the client library.
}
_READ_ONLY_CODES = (1290, 1836)


class _Connection(pymysql.Connection):  # type: ignore[misc]
    """A PyMySQL connection with network timeouts and a check of each statement's size."""

    _sock: socket.socket
    _read_timeout: float | None
    max_packet = math.inf

    def connect(self, sock: socket.socket | None = None) -> None:
        # PyMySQL's `connect_timeout` does not cover the greeting, and its `read_timeout` would cut long statements.
        read_timeout, self._read_timeout = self._read_timeout, self.connect_timeout
        super().connect(sock)
        self._read_timeout = read_timeout
        socket_options = {
            "TCP_USER_TIMEOUT": NETWORK_TIMEOUT * 1000,
            "TCP_KEEPIDLE": NETWORK_TIMEOUT // 2,
            "TCP_KEEPALIVE": NETWORK_TIMEOUT // 2,  # Its name on macOS.
            "TCP_KEEPINTVL": 1,
            "TCP_KEEPCNT": NETWORK_TIMEOUT // 2,
        }
        for name, value in socket_options.items():
            if hasattr(socket, name) and not self.unix_socket:
                self._sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def query(self, sql: Any, unbuffered: bool = False) -> int:
        """Reject a statement that is too long. The server would disconnect, which looks like an outage."""
        statement = sql.encode() if isinstance(sql, str) else sql
        if len(statement) + 2 > self.max_packet:
            raise WindwardError(
                f"It takes {len(statement):,} bytes to send to MySQL, whose max_allowed_packet is "
                f"{self.max_packet:,}. Raise that, or store less."
            )
        return int(super().query(statement, unbuffered))


class MySql(Backend):
    """A MySQL or MariaDB database."""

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
        sa.event.listen(engine, "handle_error", _reconnect_if_read_only)
        return engine

    def _connect(self, _dialect: object, _record: object, _args: object, arguments: dict[str, Any]) -> _Connection:
        required = {"autocommit": True, "charset": "utf8mb4", "sql_mode": "STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION"}
        connection = _Connection(**{"connect_timeout": NETWORK_TIMEOUT} | arguments | required)
        with connection.cursor() as cursor:
            cursor.execute("SELECT VERSION(), @@max_allowed_packet")
            [(version, connection.max_packet)] = cursor.fetchall()
            if not cursor.execute("SHOW COLLATION WHERE Collation IN ('utf8mb4_0900_bin', 'utf8mb4_nopad_bin')"):
                connection.close()
                raise WindwardError(f"The server of {self} is MySQL {version}. Windward needs 8.0.17 or newer.")
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        return connection

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        tx.exec_driver_sql("START TRANSACTION READ ONLY")

    def begin_write(self, tx: sa.Connection, timeout: float, idle_timeout: float) -> None:
        tx.exec_driver_sql("SET " + ", ".join(f"{name} = {math.ceil(idle_timeout)}" for name in _IDLE_TIMEOUTS))
        deadline = time.monotonic() + timeout
        get_lock = f"SELECT GET_LOCK({_LOCK}, {min(math.ceil(timeout), LOCK_RETRY_INTERVAL)})"
        while not tx.exec_driver_sql(get_lock).scalar():
            if time.monotonic() >= deadline:
                raise sa.exc.OperationalError(None, None, pymysql.OperationalError(1205, "another writer holds it"))
        tx.exec_driver_sql("START TRANSACTION")

    def end_write(self, tx: sa.Connection) -> None:
        resets = ", ".join(f"{name} = DEFAULT" for name in _IDLE_TIMEOUTS)
        tx.exec_driver_sql(f"SET @released = RELEASE_LOCK({_LOCK}), {resets}")

    def is_outage(self, error: Any) -> bool:
        return _error_code(error) in _OUTAGE_CODES

    def cause(self, error: Any) -> str:
        return super().cause(error.args[-1] or "the connection is closed")

    def analyze(self, tx: sa.Connection, table: sa.Table) -> None:
        tx.exec_driver_sql(f"ANALYZE TABLE {tx.dialect.identifier_preparer.quote(table.name)}")


def _error_code(error: BaseException) -> object:
    return error.args[0] if isinstance(error, pymysql.Error) and error.args else None


def _reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    """Discard a connection to a replica. After a failover, only a new connection reaches the new primary."""
    if _error_code(context.original_exception) in _READ_ONLY_CODES:
        context.is_disconnect = True
