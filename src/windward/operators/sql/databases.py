"""The hooks for PostgreSQL, MySQL and SQLite."""

import json
import os
import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from windward.operators.sql.hook import Parameters, column_list, columns_sql, is_word, quote_identifier, row_values
from windward.sdk.exceptions import AirflowException
from windward.sdk.extensions import import_if_installed, import_required

if TYPE_CHECKING:
    from windward.operators.sql.hook import DbApiHook
else:  # Use Airflow's path, because an installed provider's operators accept only hooks of its own base class.
    from airflow.providers.common.sql.hooks.sql import DbApiHook

#: The extras that are not passed to libpq, which rejects unknown parameters.
_POSTGRES_HOOK_EXTRAS = frozenset(
    """
    aws_conn_id azure_conn_id cluster-identifier cursor dialect escape_column_names iam insert_statement_format
    placeholder redshift redshift-serverless sqlalchemy_query sqlalchemy_scheme workgroup-name
    """.split()  # noqa: SIM905
)
#: For each value of the `cursor` extra: psycopg2's cursor class, and psycopg 3's row factory.
_POSTGRES_CURSORS = {
    "dictcursor": ("DictCursor", "dict_row"),
    "realdictcursor": ("RealDictCursor", "dict_row"),
    "namedtuplecursor": ("NamedTupleCursor", "namedtuple_row"),
}
#: The type ids of json, jsonb, text and varchar.
_JSON_TYPE_IDS = (114, 3802, 25, 1043)
_COPY_TO_STDOUT = re.compile(r"\bTO\s+STDOUT\b", re.IGNORECASE)
_PRIMARY_KEY_QUERY = """
    SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
    WHERE indisprimary AND indrelid = to_regclass(%s) ORDER BY array_position(indkey::smallint[], attnum)
"""
_MYSQL_CURSORS = {name.lower(): name for name in ("SSCursor", "DictCursor", "SSDictCursor")}
_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
#: The extras that are passed to the driver, with the types that it expects.
_MYSQL_DRIVER_EXTRAS = {
    **dict.fromkeys(["charset", "collation", "init_command", "sql_mode", "unix_socket"], str),
    **dict.fromkeys(["connect_timeout", "read_timeout", "write_timeout"], int),
}
#: The protocol's flag that lets one call carry a script. mysqlclient sets it by itself.
_MULTI_STATEMENTS = 1 << 16
_SQLITE_URI_OPTIONS = ("cache", "immutable", "mode", "modeof", "nolock", "psow", "vfs")


class PostgresHook(DbApiHook):
    """Runs SQL on PostgreSQL. It prefers psycopg2 to psycopg 3, since DAGs pass its connection to `psycopg2.extras`."""

    conn_name_attr = "postgres_conn_id"
    default_conn_name = "postgres_default"
    conn_type = "postgres"
    hook_name = "Postgres"
    supports_autocommit = True
    supports_executemany = True

    def __init__(
        self,
        *args: Any,
        database: str | None = None,
        options: str | None = None,
        enable_log_db_messages: bool = False,
        sqlalchemy_scheme: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.schema = kwargs.get("schema")
        self.database = database
        self.options = options
        self.enable_log_db_messages = enable_log_db_messages
        self.conn: Any = None
        self._sqlalchemy_scheme = sqlalchemy_scheme

    def get_conn(self) -> Any:
        driver, name = _postgres_driver(), self.connection.extra_dejson.get("cursor")
        rows = _POSTGRES_CURSORS[_check_extra(self, "cursor", name.lower(), _POSTGRES_CURSORS)] if name else None
        options: dict[str, Any] = {}
        if driver.__name__ == "psycopg2":
            if rows:
                options["cursor_factory"] = getattr(import_if_installed("psycopg2.extras"), rows[0])
        else:
            # Like psycopg2's cursor, this one accepts parameters in any statement, and in a script.
            options["cursor_factory"] = driver.ClientCursor
            if rows:
                options["row_factory"] = getattr(import_if_installed("psycopg.rows"), rows[1])
        self.conn = driver.connect(**self._parameters(self._database()), **options)
        if self.enable_log_db_messages and hasattr(self.conn, "add_notice_handler"):
            self.conn.add_notice_handler(
                lambda notice: self.log.info("%s: %s", notice.severity, notice.message_primary)
            )
        return self.conn

    def get_db_log_messages(self, conn: Any) -> None:
        if self.enable_log_db_messages:
            for notice in getattr(conn, "notices", ()):
                self.log.info("%s", notice.strip())

    def get_uri(self) -> str:
        """Return the connection's URI. It names a driver, which psql rejects, only if SQLAlchemy's is missing."""
        if scheme := self._configured_scheme():
            return self._url(scheme, {})
        version = tuple(map(int, import_required("sqlalchemy", "get_uri").__version__.split(".")[:2]))
        has_default_driver = import_if_installed("psycopg" if version >= (2, 1) else "psycopg2")
        return self._url("postgresql" if has_default_driver else f"postgresql+{_postgres_driver().__name__}", {})

    @property
    def sqlalchemy_url(self) -> Any:
        scheme = self._configured_scheme() or f"postgresql+{_postgres_driver().__name__}"
        url = self._url(scheme, self.connection.extra_dejson.get("sqlalchemy_query", {}))
        return import_if_installed("sqlalchemy").make_url(url)

    def copy_expert(self, sql: str, filename: str) -> None:
        """Run a COPY that reads the file FROM STDIN, or writes it TO STDOUT."""
        self.log.info("Running: %s\nFile: %s", sql, filename)
        is_export = bool(_COPY_TO_STDOUT.search(sql))
        with closing(self.get_conn()) as conn, open(filename, "wb" if is_export else "rb") as file:
            cursor = conn.cursor()
            if hasattr(cursor, "copy_expert"):
                cursor.copy_expert(sql, file)
            else:
                with cursor.copy(sql) as copy:
                    if is_export:
                        file.writelines(copy)
                    else:
                        while block := file.read(1 << 16):
                            copy.write(block)
            conn.commit()

    def bulk_load(self, table: str, tmp_file: str) -> None:
        """Load a file of tab-separated values into a table."""
        self.copy_expert(f"COPY {table} FROM STDIN", tmp_file)

    def bulk_dump(self, table: str, tmp_file: str) -> None:
        self.copy_expert(f"COPY {table} TO STDOUT", tmp_file)

    def get_table_primary_key(self, table: str, schema: str | None = "public") -> list[str] | None:
        return self._primary_key(".".join(quote_identifier(name) for name in (schema, table) if name)) or None

    def insert_rows(
        self,
        table: str,
        rows: Iterable[Iterable[Any]],
        target_fields: Iterable[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Insert rows. With `replace`, update a row that has the same `replace_index`, by default the primary key."""
        columns = column_list(target_fields)
        super().insert_rows(table, self._encode_json_lists(table, rows, columns), columns, *args, **kwargs)

    def upsert_rows(
        self,
        table: str,
        rows: Iterable[Iterable[Any]],
        target_fields: Iterable[str],
        conflict_fields: Iterable[str],
        update_fields: Iterable[str] | None = None,
        commit_every: int = 1000,
        *,
        fast_executemany: bool = False,
        autocommit: bool = False,
    ) -> None:
        """Insert rows, and on a conflict update `update_fields`, which by default are all the other columns."""
        self.insert_rows(
            table,
            rows,
            target_fields,
            commit_every,
            replace=True,
            replace_index=conflict_fields,
            replace_target=update_fields,
            fast_executemany=fast_executemany,
            autocommit=autocommit,
        )

    @staticmethod
    def _serialize_cell(cell: Any, conn: Any = None) -> Any:
        if isinstance(cell, dict):
            return json.dumps(cell)
        kind = type(cell)
        is_numpy_number = kind.__module__ == "numpy" and kind.__name__.startswith(("int", "uint", "float", "bool"))
        return cell.item() if is_numpy_number else cell

    def _generate_insert_sql(
        self,
        table: str,
        values: Sequence[Any],
        target_fields: Iterable[str] | None = None,
        replace: bool = False,
        **kwargs: Any,
    ) -> str:
        def quote_all(names: str | Iterable[str] | None) -> list[str]:
            return columns_sql(column_list(names), self._quote, self.placeholder)

        index, target = kwargs.pop("replace_index", None), kwargs.pop("replace_target", None)
        sql = super()._generate_insert_sql(table, values, target_fields, False, **kwargs)
        if not replace:
            return sql
        if not target_fields:
            raise ValueError(f"replace=True needs the names of the columns of {table}. Pass target_fields.")
        keys = quote_all(index or map(quote_identifier, self._primary_key(table)))
        if not keys:
            raise ValueError(f"{table} has no primary key to replace rows by. Name a unique key in replace_index.")
        changed = (
            [name for name in quote_all(target_fields) if name not in keys] if target is None else quote_all(target)
        )
        updates = ", ".join(f"{name} = excluded.{name}" for name in changed)
        action = f"UPDATE SET {updates}" if updates else "NOTHING"
        return f"{sql} ON CONFLICT ({', '.join(keys)}) DO {action}"

    def _quote(self, column: str) -> str:
        """Quote a column name. A plain word is first lowercased, as PostgreSQL would do without the quotes."""
        if not is_word(column) or self.connection.extra_dejson.get("escape_column_names"):
            return quote_identifier(column)
        return quote_identifier(column.lower()) if column.isascii() else column

    def _run_command(self, cur: Any, sql_statement: str, parameters: Parameters) -> None:
        super()._run_command(cur, sql_statement, parameters)
        # After a script, psycopg2's cursor is at the last result, and psycopg 3's at the first.
        while hasattr(cur, "pgresult") and cur.nextset():
            pass

    def _execute_many(self, cursor: Any, sql: str, values: list[tuple[Any, ...]], fast: bool) -> None:
        if fast and hasattr(cursor, "copy_expert"):
            import_if_installed("psycopg2.extras").execute_batch(cursor, sql, values, len(values))
        else:
            cursor.executemany(sql, values)

    def _encode_json_lists(self, table: str, rows: Iterable[Iterable[Any]], columns: list[str]) -> Iterator[list[Any]]:
        """Yield the rows, with each list encoded as JSON if its column is JSON or text, and not an array."""
        json_columns: set[int] | None = None
        for cells in (list(row_values(row, columns)) for row in rows):
            if json_columns is None and any(isinstance(cell, list) for cell in cells):
                with closing(self.get_conn()) as conn, conn.cursor() as cursor:
                    cursor.execute(f"SELECT {', '.join(map(self._quote, columns)) or '*'} FROM {table} LIMIT 0")
                    json_columns = {
                        index for index, column in enumerate(cursor.description) if column[1] in _JSON_TYPE_IDS
                    }
            for index in json_columns or ():
                if index < len(cells) and isinstance(cells[index], list):
                    cells[index] = json.dumps(cells[index])
            yield cells

    def _primary_key(self, table: str) -> list[str]:
        with closing(self.get_conn()) as conn, conn.cursor() as cursor:
            cursor.execute(_PRIMARY_KEY_QUERY, [table])
            return [row["attname"] if isinstance(row, Mapping) else row[0] for row in cursor]

    def _database(self) -> str | None:
        return self.database or (self.schema and self._schema_as_database) or self.connection.schema

    @cached_property
    def _schema_as_database(self) -> str | None:
        """The `schema` argument if it names a database, as older providers read it. Newer ones ignore it."""
        driver = _postgres_driver()
        try:
            driver.connect(**self._parameters(self.schema)).close()
        except driver.OperationalError as error:
            if f'database "{self.schema}" does not exist' not in str(error):
                raise
            self.log.warning("schema=%r names no database, and is not used. Name the schema in the SQL.", self.schema)
            return None
        return self.schema

    def _parameters(self, database: str | None) -> dict[str, Any]:
        connection = self.connection
        extra = connection.extra_dejson
        _reject_iam_login(self.get_conn_id(), extra, "postgres")
        parameters = {
            "host": connection.host,
            "port": connection.port,
            "user": connection.login,
            "password": connection.password,
            "dbname": database,
            **{key: extra[key] for key in extra if key not in _POSTGRES_HOOK_EXTRAS},
        }
        parameters["options"] = " ".join(filter(None, [extra.get("options"), self.options]))
        return {key: value for key, value in parameters.items() if value not in (None, "")}

    def _url(self, scheme: str, more: Mapping[str, Any]) -> str:
        query = self._parameters(self._database()) | dict(more)
        login, password, database = query.pop("user", None), query.pop("password", None), query.pop("dbname", None)
        # A socket's folder can be given only in the query.
        host = "" if query.get("host", "/").startswith("/") else query.pop("host")
        port = query.pop("port", None) if host else None
        url = _database_url(scheme, login, password, host, port, database)
        return f"{url}?{urlencode(query, doseq=True, quote_via=quote)}" if query else url

    def _configured_scheme(self) -> str | None:
        return self._sqlalchemy_scheme or self.connection.extra_dejson.get("sqlalchemy_scheme")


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
            kind = _MYSQL_CURSORS[_check_extra(self, "cursor", name.lower(), _MYSQL_CURSORS)]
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
        host, database = connection.host or "localhost", self.schema or connection.schema
        url = _database_url(scheme, connection.login, connection.password, host, connection.port, database)
        query = urlencode({key: extra[key] for key in _MYSQL_DRIVER_EXTRAS if key in extra})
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
        client = _check_extra(self, "client", self.connection.extra_dejson.get("client"), ["mysqlclient", "pymysql"])
        mysqlclient = None if client == "pymysql" else import_if_installed("MySQLdb")
        return mysqlclient or import_required("pymysql", "MySQL", "windward[mysql]")

    def _parameters(self, driver: Any) -> dict[str, Any]:
        connection = self.connection
        extra = connection.extra_dejson
        _reject_iam_login(self.get_conn_id(), extra, "mysql")
        parameters = {key: kind(extra[key]) for key, kind in _MYSQL_DRIVER_EXTRAS.items() if key in extra}
        password = connection.password or ""
        given = {
            "host": connection.host or "localhost",
            "port": connection.port and int(connection.port),
            "user": connection.login,
            # PyMySQL would encode text as Latin-1.
            "password": password.encode() if driver.__name__ == "pymysql" else password,
            "database": self.schema or connection.schema,
            "local_infile": self.local_infile,
            "init_command": self.init_command,
        }
        return parameters | {key: value for key, value in given.items() if value} | self._tls_parameters(driver, extra)

    def _tls_parameters(self, driver: Any, extra: Mapping[str, Any]) -> dict[str, Any]:
        files = json.loads(extra["ssl"]) if isinstance(extra.get("ssl"), str) else extra.get("ssl") or {}
        mode = _check_extra(self, "ssl_mode", extra.get("ssl_mode", "").upper(), _SSL_MODES)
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
        if options := {key: value for key, value in connection.extra_dejson.items() if key in _SQLITE_URI_OPTIONS}:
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


def _postgres_driver() -> Any:
    return import_if_installed("psycopg2") or import_required("psycopg", "PostgreSQL", "windward[postgres]")


def _database_url(
    scheme: str, user: str | None, password: str | None, host: str, port: int | None, database: str | None
) -> str:
    login = quote(user or "", safe="")
    if password:
        login += f":{quote(password, safe='')}"
    address = f"[{host}]" if ":" in host else host
    if port:
        address += f":{port}"
    netloc = f"{login}@{address}" if login else address
    return f"{scheme}://{netloc}/{quote(database or '')}"


def _check_extra(hook: DbApiHook, name: str, given: Any, known: Collection[str]) -> Any:
    """Return the value of a connection's extra, or raise if it is set and not one of `known`."""
    if given and given not in known:
        fix = f"Use one of: {', '.join(known)}."
        raise ValueError(f"Connection {hook.get_conn_id()!r} has the unknown {name} {given!r}. {fix}")
    return given


def _reject_iam_login(conn_id: str, extra: Mapping[str, Any], provider: str) -> None:
    """Raise if a connection's extra asks for an IAM login, which only the installed provider supports."""
    if str(extra.get("iam")).lower() == "true":
        raise AirflowException(
            f"Connection {conn_id!r} asks for an IAM login, which is not built in. "
            f"Install apache-airflow-providers-{provider}, or give it a password."
        )


def _quote_table(name: str) -> str:
    return name if "`" in name else ".".join(quote_identifier(part, "`{}`") for part in name.split("."))
