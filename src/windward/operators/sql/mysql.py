import json
import os
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from windward.operators.sql import hook
from windward.operators.utils import import_if_installed, import_required
from windward.sdk.exceptions import AirflowException

if TYPE_CHECKING:
    from windward.operators.sql.hook import DbApiHook
else:  # By its public path, since an installed provider's operators accept only hooks of its own base.
    from airflow.providers.common.sql.hooks.sql import DbApiHook

_CURSORS = {name.lower(): name for name in ("SSCursor", "DictCursor", "SSDictCursor")}
_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
#: Extras that go to the driver, with the types that it wants.
_PASSED_ON = {
    **dict.fromkeys(["charset", "collation", "init_command", "sql_mode", "unix_socket"], str),
    **dict.fromkeys(["connect_timeout", "read_timeout", "write_timeout"], int),
}
#: The protocol's flag that lets one call carry a script. mysqlclient sets it by itself.
_MULTI_STATEMENTS = 1 << 16


class MySqlHook(DbApiHook):
    """For MySQL and MariaDB. Uses mysqlclient if it is installed, and else PyMySQL."""

    conn_name_attr = "mysql_conn_id"
    default_conn_name = "mysql_default"
    conn_type = "mysql"
    hook_name = "MySQL"
    supports_autocommit = True
    supports_executemany = True

    def __init__(self, *args: Any, local_infile: bool = False, init_command: str | None = None, **kwargs: Any) -> None:
        """`local_infile` lets the server ask for any file of ours, so only code may set it, and not a connection."""
        super().__init__(*args, **kwargs)
        self.schema = kwargs.get("schema")
        self.local_infile = local_infile
        self.init_command = init_command

    def get_conn(self) -> Any:
        driver = self._driver()
        options = self._parameters(driver)
        if name := self.connection.extra_dejson.get("cursor"):
            kind = _CURSORS[self._one_of("cursor", name.lower(), _CURSORS)]
            options["cursorclass"] = getattr(import_if_installed(f"{driver.__name__}.cursors"), kind)
        if driver.__name__ == "pymysql":
            options["client_flag"] = _MULTI_STATEMENTS
        return driver.connect(**options)

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        conn.autocommit(autocommit)

    def get_autocommit(self, conn: Any) -> bool:
        return bool(conn.get_autocommit())

    def get_uri(self) -> str:
        found, extra = self.connection, self.connection.extra_dejson
        scheme = "mysql+pymysql" if self._driver().__name__ == "pymysql" else "mysql"
        login = quote(found.login or "", safe="") + (f":{quote(found.password, safe='')}" if found.password else "")
        host = f"[{found.host}]" if ":" in (found.host or "") else found.host or "localhost"
        address = f"{login}{'@' * bool(login)}{host}" + (f":{found.port}" if found.port else "")
        query = urlencode({key: extra[key] for key in _PASSED_ON if key in extra})
        return f"{scheme}://{address}/{quote(self.schema or found.schema or '')}{'?' * bool(query)}{query}"

    def get_sqlalchemy_engine(self, engine_kwargs: Mapping[str, Any] | None = None) -> Any:
        # A URL cannot carry the TLS settings.
        options = dict(engine_kwargs or {})
        options["connect_args"] = self._parameters(self._driver()) | dict(options.get("connect_args", {}))
        return super().get_sqlalchemy_engine(options)

    def bulk_load(self, table: str, tmp_file: str) -> None:
        """From a file of tab-separated values."""
        self.bulk_load_custom(table, tmp_file, "")

    def bulk_load_custom(
        self, table: str, tmp_file: str, duplicate_key_handling: str = "IGNORE", extra_options: str = ""
    ) -> None:
        """`extra_options` is the rest of the LOAD DATA statement, such as `FIELDS TERMINATED BY ','`."""
        if not self.local_infile:
            raise AirflowException("Loading a file needs MySqlHook(..., local_infile=True).")
        if duplicate_key_handling.upper() not in ("", "IGNORE", "REPLACE"):
            raise ValueError(f"duplicate_key_handling is {duplicate_key_handling!r}. Use 'IGNORE' or 'REPLACE'.")
        rest = f"{duplicate_key_handling} INTO TABLE {_table(table)} {extra_options}".replace("%", "%%")
        self._with_file(f"LOAD DATA LOCAL INFILE %s {rest}", tmp_file)

    def bulk_dump(self, table: str, tmp_file: str) -> None:
        """The server writes the file, on its own machine."""
        self._with_file(f"SELECT * INTO OUTFILE %s FROM {_table(table).replace('%', '%%')}", tmp_file)

    @staticmethod
    def _serialize_cell(cell: Any, conn: Any = None) -> Any:
        return json.dumps(cell) if isinstance(cell, dict | list) else cell

    def _quote(self, column: str) -> str:
        return hook.quoted(column, "`{}`")

    def _finish_command(self, cursor: Any) -> None:
        # An error in a script's later statements shows only when their results are read.
        while cursor.nextset():
            pass

    def _with_file(self, sql: str, path: str) -> None:
        with closing(self.get_conn()) as conn, closing(conn.cursor()) as cursor:
            cursor.execute(sql, [os.fspath(path)])
            conn.commit()

    def _driver(self) -> Any:
        client = self._one_of("client", self.connection.extra_dejson.get("client"), ["mysqlclient", "pymysql"])
        return (client != "pymysql" and import_if_installed("MySQLdb")) or import_required(
            "pymysql", "MySQL", "windward[mysql]"
        )

    def _parameters(self, driver: Any) -> dict[str, Any]:
        found = self.connection
        extra = found.extra_dejson
        if str(extra.get("iam")).lower() == "true":
            raise AirflowException(
                f"Connection {self.get_conn_id()!r} asks for an IAM login, which is not built in. "
                "Install apache-airflow-providers-mysql, or give it a password."
            )
        parameters = {key: kind(extra[key]) for key, kind in _PASSED_ON.items() if key in extra}
        # PyMySQL would encode a password as Latin-1.
        password = found.password.encode() if found.password and driver.__name__ == "pymysql" else found.password
        given = {
            "host": found.host or "localhost",
            "port": found.port and int(found.port),
            "user": found.login,
            "password": password,
            "database": self.schema or found.schema,
            "local_infile": self.local_infile,
            "init_command": self.init_command,
        }
        return parameters | {key: value for key, value in given.items() if value} | self._tls(driver, extra)

    def _tls(self, driver: Any, extra: Mapping[str, Any]) -> dict[str, Any]:
        files = json.loads(extra["ssl"]) if isinstance(extra.get("ssl"), str) else extra.get("ssl") or {}
        mode = self._one_of("ssl_mode", extra.get("ssl_mode", "").upper(), _SSL_MODES)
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

    def _one_of(self, name: str, given: Any, known: Any) -> Any:
        if given and given not in known:
            raise ValueError(
                f"Connection {self.get_conn_id()!r} has the unknown {name} {given!r}. Use one of: {', '.join(known)}."
            )
        return given


def _table(name: str) -> str:
    return name if "`" in name else ".".join(hook.quoted(part, "`{}`") for part in name.split("."))
