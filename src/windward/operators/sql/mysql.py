"""The hook for MySQL and MariaDB."""

import json
import os
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from windward.operators.sql.hook import quote_identifier, reject_iam_login
from windward.operators.utils import import_if_installed, import_required
from windward.sdk.exceptions import AirflowException

if TYPE_CHECKING:
    from windward.operators.sql.hook import DbApiHook
else:  # Use Airflow's path, because an installed provider's operators accept only hooks of its own base class.
    from airflow.providers.common.sql.hooks.sql import DbApiHook

_CURSORS = {name.lower(): name for name in ("SSCursor", "DictCursor", "SSDictCursor")}
_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
#: The extras that are passed to the driver, with the types that it expects.
_DRIVER_EXTRAS = {
    **dict.fromkeys(["charset", "collation", "init_command", "sql_mode", "unix_socket"], str),
    **dict.fromkeys(["connect_timeout", "read_timeout", "write_timeout"], int),
}
#: The protocol's flag that lets one call carry a script. mysqlclient sets it by itself.
_MULTI_STATEMENTS = 1 << 16


class MySqlHook(DbApiHook):
    """Runs SQL on MySQL or MariaDB, with mysqlclient if it is installed, or else PyMySQL.

    `local_infile` lets the database read any local file, so only code may set it, and not a connection's extra.
    """

    conn_name_attr = "mysql_conn_id"
    default_conn_name = "mysql_default"
    conn_type = "mysql"
    hook_name = "MySQL"
    supports_autocommit = True
    supports_executemany = True

    def __init__(self, *args: Any, local_infile: bool = False, init_command: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.schema = kwargs.get("schema")
        self.local_infile = local_infile
        self.init_command = init_command

    def get_conn(self) -> Any:
        driver = self._driver()
        options = self._parameters(driver)
        if name := self.connection.extra_dejson.get("cursor"):
            kind = _CURSORS[self._check_extra("cursor", name.lower(), _CURSORS)]
            options["cursorclass"] = getattr(import_if_installed(f"{driver.__name__}.cursors"), kind)
        if driver.__name__ == "pymysql":
            options["client_flag"] = _MULTI_STATEMENTS
        return driver.connect(**options)

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        conn.autocommit(autocommit)

    def get_autocommit(self, conn: Any) -> bool:
        return bool(conn.get_autocommit())

    def get_uri(self) -> str:
        connection, extra = self.connection, self.connection.extra_dejson
        scheme = "mysql+pymysql" if self._driver().__name__ == "pymysql" else "mysql"
        login = quote(connection.login or "", safe="") + (
            f":{quote(connection.password, safe='')}" if connection.password else ""
        )
        host = f"[{connection.host}]" if ":" in (connection.host or "") else connection.host or "localhost"
        address = f"{host}:{connection.port}" if connection.port else host
        netloc = f"{login}@{address}" if login else address
        url = f"{scheme}://{netloc}/{quote(self.schema or connection.schema or '')}"
        query = urlencode({key: extra[key] for key in _DRIVER_EXTRAS if key in extra})
        return f"{url}?{query}" if query else url

    def get_sqlalchemy_engine(self, engine_kwargs: Mapping[str, Any] | None = None) -> Any:
        # A URL cannot carry the TLS settings.
        options = dict(engine_kwargs or {})
        options["connect_args"] = self._parameters(self._driver()) | dict(options.get("connect_args", {}))
        return super().get_sqlalchemy_engine(options)

    def bulk_load(self, table: str, tmp_file: str) -> None:
        """Load a file of tab-separated values into a table."""
        self.bulk_load_custom(table, tmp_file, "")

    def bulk_load_custom(
        self, table: str, tmp_file: str, duplicate_key_handling: str = "IGNORE", extra_options: str = ""
    ) -> None:
        """Load a file with LOAD DATA. `extra_options` is the rest of the statement, such as `IGNORE 1 LINES`."""
        if not self.local_infile:
            raise AirflowException("Loading a file needs MySqlHook(..., local_infile=True).")
        if duplicate_key_handling.upper() not in ("", "IGNORE", "REPLACE"):
            raise ValueError(f"duplicate_key_handling is {duplicate_key_handling!r}. Use 'IGNORE' or 'REPLACE'.")
        rest = f"{duplicate_key_handling} INTO TABLE {_quote_table(table)} {extra_options}".replace("%", "%%")
        self._run_with_path(f"LOAD DATA LOCAL INFILE %s {rest}", tmp_file)

    def bulk_dump(self, table: str, tmp_file: str) -> None:
        """Dump a table to a file on the database server's machine."""
        self._run_with_path(f"SELECT * INTO OUTFILE %s FROM {_quote_table(table).replace('%', '%%')}", tmp_file)

    @staticmethod
    def _serialize_cell(cell: Any, conn: Any = None) -> Any:
        return json.dumps(cell) if isinstance(cell, dict | list) else cell

    def _quote(self, column: str) -> str:
        return quote_identifier(column, "`{}`")

    def _finish_command(self, cursor: Any) -> None:
        # An error in a script's later statements shows only when their results are read.
        while cursor.nextset():
            pass

    def _run_with_path(self, sql: str, path: str) -> None:
        with closing(self.get_conn()) as conn, closing(conn.cursor()) as cursor:
            cursor.execute(sql, [os.fspath(path)])
            conn.commit()

    def _driver(self) -> Any:
        client = self._check_extra("client", self.connection.extra_dejson.get("client"), ["mysqlclient", "pymysql"])
        return (client != "pymysql" and import_if_installed("MySQLdb")) or import_required(
            "pymysql", "MySQL", "windward[mysql]"
        )

    def _parameters(self, driver: Any) -> dict[str, Any]:
        connection = self.connection
        extra = connection.extra_dejson
        reject_iam_login(self.get_conn_id(), extra, "mysql")
        parameters = {key: kind(extra[key]) for key, kind in _DRIVER_EXTRAS.items() if key in extra}
        # PyMySQL would encode a password as Latin-1.
        password = (
            connection.password.encode()
            if connection.password and driver.__name__ == "pymysql"
            else connection.password
        )
        given = {
            "host": connection.host or "localhost",
            "port": connection.port and int(connection.port),
            "user": connection.login,
            "password": password,
            "database": self.schema or connection.schema,
            "local_infile": self.local_infile,
            "init_command": self.init_command,
        }
        return parameters | {key: value for key, value in given.items() if value} | self._tls_parameters(driver, extra)

    def _tls_parameters(self, driver: Any, extra: Mapping[str, Any]) -> dict[str, Any]:
        """Return the driver's TLS arguments for the `ssl` and `ssl_mode` extras."""
        files = json.loads(extra["ssl"]) if isinstance(extra.get("ssl"), str) else extra.get("ssl") or {}
        mode = self._check_extra("ssl_mode", extra.get("ssl_mode", "").upper(), _SSL_MODES)
        mode = mode or ("VERIFY_IDENTITY" if files else "")
        if driver.__name__ != "pymysql":
            return {key: value for key, value in (("ssl", files), ("ssl_mode", mode)) if value}
        if mode == "DISABLED":
            return {"ssl_disabled": True}
        if mode in ("", "PREFERRED") and not files:
            return {}
        import ssl

        context = ssl.create_default_context(cafile=files.get("ca"), capath=files.get("capath"))
        # The certificates that MySQL makes for itself lack extensions which the strict checks ask for.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.check_hostname = mode == "VERIFY_IDENTITY"
        context.verify_mode = ssl.CERT_REQUIRED if mode.startswith("VERIFY") else ssl.CERT_NONE
        if "cert" in files:
            context.load_cert_chain(files["cert"], files.get("key"))
        if "cipher" in files:
            context.set_ciphers(files["cipher"])
        return {"ssl": context}

    def _check_extra(self, name: str, given: Any, known: Any) -> Any:
        if given and given not in known:
            raise ValueError(
                f"Connection {self.get_conn_id()!r} has the unknown {name} {given!r}. Use one of: {', '.join(known)}."
            )
        return given


def _quote_table(name: str) -> str:
    return name if "`" in name else ".".join(quote_identifier(part, "`{}`") for part in name.split("."))
