"""DbApiHook, the base of the hooks for databases that have a DB-API driver."""

import copy
import itertools
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any

from windward.model.errors import suggestion
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.operator import argument_names
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.execution.variables_and_connections import BaseHook, Connection, try_connecting
from windward.sdk.extensions import import_required

_WORD = re.compile(r"[^\W\d][\w$]*")
_QUOTED = re.compile(r'"(?:[^"]|"")+"|`(?:[^`]|``)+`|\[[^\]]+\]')
#: Comments that a database acts on: optimizer hints, and MySQL's and MariaDB's conditional code.
_DIRECTIVES = ("/*+", "/*!", "/*M!")
Sql = str | Iterable[str]
Parameters = Iterable[Any] | Mapping[str, Any] | None


def fetch_all_handler(cursor: Any) -> Any:
    """Return all rows of a cursor, or None after a statement that returns no rows, such as an UPDATE."""
    return None if cursor.description is None else cursor.fetchall()


def fetch_one_handler(cursor: Any) -> Any:
    """Return the first row of a cursor, or None if there is none."""
    return None if cursor.description is None else cursor.fetchone()


def get_row_count(cursor: Any) -> int | None:
    """Return the number of rows that a cursor's statement affected, if the driver knows it."""
    count = getattr(cursor, "rowcount", None)
    return count if isinstance(count, int) and count >= 0 else None


def return_single_query_results(sql: str | Iterable[str], return_last: bool, split_statements: bool | None) -> bool:
    """Return whether `DbApiHook.run` returns one result, and not a list with one for each statement."""
    return isinstance(sql, str) and (return_last or not split_statements)


def split_script(script: str, strip_semicolon: bool = False) -> list[str]:
    """Split a script into statements, without the comments between them."""
    # Only the splitter: sqlparse's formatter is slow on a long script, and gives up on a very long one.
    from sqlparse.engine import FilterStack

    found = []
    for statement in FilterStack().run(script):  # type: ignore[no-untyped-call]
        tokens = statement.tokens
        code = [index for index, token in enumerate(tokens) if _is_code(token)]
        if code:
            ending = ";" if not strip_semicolon and any(token.value == ";" for token in tokens[code[-1] :]) else ""
            found.append("".join(token.value for token in tokens[code[0] : code[-1] + 1]) + ending)
    return found


def quote_identifier(name: str, pattern: str = '"{}"') -> str:
    """Quote an identifier with `pattern`, unless it is already quoted."""
    return name if _QUOTED.fullmatch(name) else pattern.format(name.replace(pattern[-1], pattern[-1] * 2))


def is_word(name: str) -> bool:
    """Return whether an identifier is a plain word, which needs no quotes unless it is a keyword."""
    return bool(_WORD.fullmatch(name))


def column_list(names: str | Iterable[str] | None) -> list[str]:
    """Convert column names, as a list or a comma-separated string, to a list."""
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names or ())


def columns_sql(names: Iterable[str], quote: Callable[[str], str], placeholder: str) -> list[str]:
    """Quote column names, and escape `%` for a driver that reads it as the start of a placeholder."""
    return [quote(name).replace("%", "%%") if placeholder == "%s" else quote(name) for name in names]


class DbApiHook(BaseHook):
    """The base of database hooks. A subclass sets `conn_name_attr`, and sets `connector` or defines `get_conn`."""

    #: The name of the argument, and of the attribute, that holds the connection's id.
    conn_name_attr = "conn_id"
    default_conn_name = "default_conn_id"
    connector: Any = None
    strip_semicolon = False
    supports_autocommit = False
    supports_executemany = False
    _placeholder = "%s"
    _escape_word_format = '"{}"'
    _insert_statement_format = "INSERT INTO {} {} VALUES ({})"
    _replace_statement_format = "REPLACE INTO {} {} VALUES ({})"
    _test_connection_sql = "SELECT 1"
    _connection: Connection | None = None

    def __init__(self, *args: Any, schema: str | None = None, log_sql: bool = True, **kwargs: Any) -> None:
        super().__init__(kwargs.pop("logger_name", None))
        name = self.conn_name_attr
        if len(args) > 1:
            raise InvalidArgumentError(f"{type(self).__name__} takes only {name} by position. Name the others.")
        setattr(self, name, args[0] if args else kwargs.pop(name, self.default_conn_name))
        self._connection = kwargs.pop("connection", None)
        # A user's subclass often passes all arguments to `super()`, and picks out its own arguments afterwards.
        if kwargs and type(self).__module__.startswith("windward."):
            unknown = next(iter(kwargs))
            known = argument_names(type(self)) | {name}
            fix = suggestion(name if unknown.endswith("conn_id") else unknown, known, "Remove it.")
            raise InvalidArgumentError(f"{type(self).__name__} has no argument {unknown!r}. {fix}")
        self.schema = schema
        self.log_sql = log_sql
        self.descriptions: list[Any] = []

    # The connection

    def get_conn_id(self) -> str:
        conn_id: str = getattr(self, self.conn_name_attr)
        return conn_id

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            self._connection = self.get_connection(self.get_conn_id())
        return self._connection

    @connection.setter
    def connection(self, connection: Connection | None) -> None:
        self._connection = connection

    @property
    def connection_extra(self) -> dict[str, Any]:
        return self.connection.extra_dejson

    @property
    def connection_extra_lower(self) -> dict[str, Any]:
        return {key.lower(): value for key, value in self.connection_extra.items()}

    def get_conn(self) -> Any:
        """Open a new driver connection, which the caller must close."""
        if self.connector is None:
            raise NotImplementedError(f"{type(self).__name__} must define get_conn, or set connector.")
        conn = self.connection
        schema = self.schema or conn.schema
        return self.connector.connect(host=conn.host, port=conn.port, username=conn.login, schema=schema)

    def get_cursor(self) -> Any:
        return self.get_conn().cursor()

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        conn.autocommit = autocommit

    def get_autocommit(self, conn: Any) -> bool:
        return self.supports_autocommit and bool(getattr(conn, "autocommit", False))

    def get_db_log_messages(self, conn: Any) -> None:
        """Log the notices that the database sent while statements ran."""

    def test_connection(self) -> tuple[bool, str]:
        return try_connecting(lambda: self.get_first(self._test_connection_sql))

    # SQLAlchemy is imported by name, so that only the tasks that use it pay for its import.

    def get_uri(self) -> str:
        connection = copy.copy(self.connection)
        connection.schema = self.schema or connection.schema
        return connection.get_uri()

    @property
    def sqlalchemy_url(self) -> Any:
        return pkgutil.resolve_name("sqlalchemy:make_url")(self.get_uri())

    def get_sqlalchemy_engine(self, engine_kwargs: Mapping[str, Any] | None = None) -> Any:
        return pkgutil.resolve_name("sqlalchemy:create_engine")(self.sqlalchemy_url, **(engine_kwargs or {}))

    @cached_property
    def inspector(self) -> Any:
        return pkgutil.resolve_name("sqlalchemy:inspect")(self.get_sqlalchemy_engine())

    @property
    def dialect_name(self) -> str:
        return str(self.sqlalchemy_url.get_backend_name())

    def get_table_schema(self, table_name: str, schema: str | None = None) -> list[dict[str, str]]:
        columns = self.inspector.get_columns(table_name, schema=schema)
        return [{"name": column["name"], "type": str(column["type"])} for column in columns]

    # Statements

    def run(
        self,
        sql: Sql,
        autocommit: bool = False,
        parameters: Parameters = None,
        handler: Callable[[Any], Any] | None = None,
        split_statements: bool = False,
        return_last: bool = True,
    ) -> Any:
        """Run a statement or a list of them, in one transaction unless `autocommit` is set.

        Return the result of `handler(cursor)`. That is a list of results for a list of statements, and for a script
        that is split with `return_last=False`.
        """
        statements = self._split_statements(sql, split_statements)
        results, self.descriptions = [], []
        with self._create_autocommit_connection(autocommit) as conn:
            with closing(conn.cursor()) as cursor:
                for statement, keep_result in statements:
                    self._run_command(cursor, statement, parameters)
                    if handler:
                        result = self._make_common_data_structure(handler(cursor))
                        if keep_result:
                            results.append(result)
                            self.descriptions.append(cursor.description)
                    self._finish_command(cursor)
            self._commit(conn)
            self.get_db_log_messages(conn)
        if not handler:
            return None
        if return_single_query_results(sql, return_last, split_statements):
            del self.descriptions[:-1]
            return results[-1]
        return results

    def get_records(self, sql: Sql, parameters: Parameters = None) -> Any:
        """Run a query and return all its rows."""
        return self.run(sql=sql, parameters=parameters, handler=fetch_all_handler)

    def get_first(self, sql: Sql, parameters: Parameters = None) -> Any:
        """Run a query and return its first row."""
        return self.run(sql=sql, parameters=parameters, handler=fetch_one_handler)

    @property
    def last_description(self) -> Any:
        return self.descriptions[-1] if self.descriptions else None

    @staticmethod
    def strip_sql_string(sql: str) -> str:
        return sql.strip().rstrip(";")

    @staticmethod
    def split_sql_string(sql: str, strip_semicolon: bool = False) -> list[str]:
        return split_script(sql, strip_semicolon)

    # Data frames

    def get_df(self, sql: str, parameters: Parameters = None, *, df_type: str = "pandas", **kwargs: Any) -> Any:
        """Run a query and return a data frame. `kwargs` go to `pandas.read_sql` or `polars.read_database`."""
        if kwargs.get("chunksize"):
            return self.get_df_by_chunks(sql, parameters, df_type=df_type, **kwargs)
        with closing(self.get_conn()) as conn:
            return _read_frame(df_type, conn, sql, parameters, kwargs)

    def get_df_by_chunks(
        self, sql: str, parameters: Parameters = None, *, chunksize: int, df_type: str = "pandas", **kwargs: Any
    ) -> Iterator[Any]:
        kwargs |= {"iter_batches": True, "batch_size": chunksize} if df_type == "polars" else {"chunksize": chunksize}
        with closing(self.get_conn()) as conn, closing(_read_frame(df_type, conn, sql, parameters, kwargs)) as frames:
            yield from frames

    def get_pandas_df(self, sql: str, parameters: Parameters = None, **kwargs: Any) -> Any:
        return self.get_df(sql, parameters, **kwargs)

    def get_pandas_df_by_chunks(
        self, sql: str, parameters: Parameters = None, *, chunksize: int, **kwargs: Any
    ) -> Iterator[Any]:
        return self.get_df_by_chunks(sql, parameters, chunksize=chunksize, **kwargs)

    # Loading rows

    @cached_property
    def placeholder(self) -> str:
        given: str = self.connection_extra.get("placeholder", self._placeholder)
        if given not in ("%s", "?", self._placeholder):
            raise ValueError(f"Connection {self.get_conn_id()!r} has the placeholder {given!r}. Use '%s' or '?'.")
        return given

    def insert_rows(
        self,
        table: str,
        rows: Iterable[Iterable[Any]],
        target_fields: Iterable[str] | None = None,
        commit_every: int = 1000,
        replace: bool = False,
        *,
        executemany: bool = False,
        fast_executemany: bool = False,
        autocommit: bool = False,
        **kwargs: Any,
    ) -> None:
        """Insert rows. `commit_every=0` uses one transaction, and `replace` overwrites rows that have the same key."""
        columns, remaining = column_list(target_fields), iter(rows)
        total, sql = 0, None
        use_executemany = executemany or fast_executemany or self.supports_executemany
        with self._create_autocommit_connection(autocommit) as conn, closing(conn.cursor()) as cursor:
            while batch := list(itertools.islice(remaining, commit_every or 1000)):
                values = [tuple(self._serialize_cell(cell, conn) for cell in row_values(row, columns)) for row in batch]
                sql = sql or self._generate_insert_sql(table, values[0], columns, replace, **kwargs)
                if use_executemany:
                    self._execute_many(cursor, sql, values, fast_executemany)
                else:
                    for row in values:
                        cursor.execute(sql, row)
                if commit_every:
                    self._commit(conn)
                total += len(values)
            self._commit(conn)
        self.log.info("Rows written to %s: %d", table, total)

    def bulk_load(self, table: str, tmp_file: str) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot load a file. Use insert_rows.")

    def bulk_dump(self, table: str, tmp_file: str) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot dump a table. Use get_records.")

    # Users' hooks override the next five, so they keep Airflow's names.

    def _run_command(self, cur: Any, sql_statement: str, parameters: Parameters) -> None:
        if self.log_sql:
            self.log.info("Running: %s%s", sql_statement, f"\nParameters: {parameters}" if parameters else "")
        # Pass no empty parameter list, or the driver would treat % as a placeholder.
        cur.execute(sql_statement, *([parameters] if parameters else []))
        if cur.description is None and (count := getattr(cur, "rowcount", -1)) > 0:
            self.log.info("Rows affected: %d", count)

    def _make_common_data_structure(self, result: Any) -> Any:
        return result

    @contextmanager
    def _create_autocommit_connection(self, autocommit: bool = False) -> Iterator[Any]:
        with closing(self.get_conn()) as conn:
            if self.supports_autocommit:
                self.set_autocommit(conn, autocommit)
            elif autocommit:
                self.log.warning("%s has no autocommit, so it commits at the end.", type(self).__name__)
            yield conn

    @staticmethod
    def _serialize_cell(cell: Any, conn: Any = None) -> Any:
        if cell is None or isinstance(cell, bytes | bytearray | memoryview):
            return cell
        return cell.isoformat() if isinstance(cell, datetime) else str(cell)

    def _generate_insert_sql(
        self,
        table: str,
        values: Sequence[Any],
        target_fields: Iterable[str] | None = None,
        replace: bool = False,
        **kwargs: Any,
    ) -> str:
        if kwargs:
            name = next(iter(kwargs))
            fix = "Only PostgreSQL takes it." if name in ("replace_index", "replace_target") else "Remove it."
            raise InvalidArgumentError(f"{type(self).__name__}.insert_rows has no argument {name!r}. {fix}")
        setting = "replace_statement_format" if replace else "insert_statement_format"
        pattern: str = self.connection_extra.get(setting) or getattr(self, f"_{setting}")
        columns = columns_sql(target_fields or (), self._quote, self.placeholder)
        names = f"({', '.join(columns)})" if columns else ""
        return pattern.format(table, names, ",".join([self.placeholder] * len(values)))

    def _quote(self, column: str) -> str:
        """Quote a column name only if needed, since quoting a plain word can change its case in some databases."""
        if is_word(column) and not self.connection_extra.get("escape_column_names"):
            return column
        return quote_identifier(column, self.connection_extra.get("escape_word_format", self._escape_word_format))

    def _split_statements(self, sql: Sql, split: bool) -> list[tuple[str, bool]]:
        """Return each statement, and whether to keep its result. An item of a list keeps only that of its last one."""
        statements = []
        for text in iterable_to_list(sql):
            if not isinstance(text, str):
                raise TypeError(f"sql holds a {type(text).__name__}. Give a string, or a list of strings.")
            whole = self.strip_sql_string(text) if self.strip_semicolon else text
            parts = self.split_sql_string(text, self.strip_semicolon) if split else [whole]
            statements += [(part, isinstance(sql, str) or count == len(parts)) for count, part in enumerate(parts, 1)]
        if not any(statement.strip() for statement, _ in statements):
            raise ValueError("sql holds no statement. If it is a template, check what it renders to.")
        return statements

    def _finish_command(self, cursor: Any) -> None:
        """Finish a statement after its handler has run, for drivers that report a script's errors late."""

    def _execute_many(self, cursor: Any, sql: str, values: list[tuple[Any, ...]], fast: bool) -> None:
        if fast and hasattr(cursor, "fast_executemany"):
            cursor.fast_executemany = True
        cursor.executemany(sql, values)

    def _commit(self, conn: Any) -> None:
        if not self.get_autocommit(conn):
            conn.commit()


def row_values(row: Iterable[Any], columns: Sequence[str]) -> Iterable[Any]:
    """Return a row's values, in the order of `columns` if the row is a dict."""
    if not isinstance(row, Mapping):
        return row
    if not columns:
        raise ValueError("A row is a dict, so its columns must be named. Pass target_fields.")
    return [row[column] for column in columns]


def _is_code(token: Any) -> bool:
    if token.ttype[:1] == ("Comment",):
        return bool(token.value.startswith(_DIRECTIVES))
    return not token.is_whitespace and token.value != ";"


def _read_frame(kind: str, connection: Any, sql: str, parameters: Any, options: dict[str, Any]) -> Any:
    if kind == "polars":
        polars = import_required("polars", "A polars data frame")
        # polars passes the parameters as a keyword argument, whose name differs between drivers.
        names = {"psycopg2": "vars", "psycopg": "params", "pymysql": "args", "MySQLdb": "args"}
        name = names.get(type(connection).__module__.partition(".")[0], "parameters")
        binding = {} if parameters is None else {"execute_options": {name: parameters}}
        return polars.read_database(sql, connection, **binding, **options)
    if kind != "pandas":
        raise ValueError(f"df_type is {kind!r}. Use 'pandas' or 'polars'.")
    pandas = import_required("pandas", "A pandas data frame")
    with warnings.catch_warnings():
        # pandas warns about every driver except sqlite3, but works with them anyway.
        warnings.filterwarnings("ignore", "pandas only supports SQLAlchemy")
        return pandas.read_sql(sql, connection, params=parameters, **options)
