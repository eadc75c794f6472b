"""The hook for PostgreSQL."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from windward.operators.sql.hook import (
    Parameters,
    column_list,
    columns_sql,
    is_word,
    quote_identifier,
    reject_iam_login,
    row_values,
)
from windward.operators.utils import import_if_installed, import_required

if TYPE_CHECKING:
    from windward.operators.sql.hook import DbApiHook
else:  # Use Airflow's path, because an installed provider's operators accept only hooks of its own base class.
    from airflow.providers.common.sql.hooks.sql import DbApiHook

#: The extras that are not passed to libpq, which rejects unknown parameters.
_HOOK_EXTRAS = frozenset(
    """
    aws_conn_id azure_conn_id cluster-identifier cursor dialect escape_column_names iam insert_statement_format
    placeholder redshift redshift-serverless sqlalchemy_query sqlalchemy_scheme workgroup-name
    """.split()  # noqa: SIM905
)
#: For each value of the `cursor` extra: psycopg2's cursor class, and psycopg 3's row factory.
_CURSORS = {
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
        driver, rows = _driver(), self._cursor_kind()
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
        return self._url("postgresql" if has_default_driver else f"postgresql+{_driver().__name__}", {})

    @property
    def sqlalchemy_url(self) -> Any:
        scheme = self._configured_scheme() or f"postgresql+{_driver().__name__}"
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
        return cell.item() if _is_numpy(cell) else cell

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
        driver = _driver()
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
        reject_iam_login(self.get_conn_id(), extra, "postgres")
        own = {
            "host": connection.host,
            "port": connection.port,
            "user": connection.login,
            "password": connection.password,
        }
        parameters = {**own, "dbname": database, **{key: extra[key] for key in extra if key not in _HOOK_EXTRAS}}
        parameters["options"] = " ".join(filter(None, [extra.get("options"), self.options]))
        return {key: value for key, value in parameters.items() if value not in (None, "")}

    def _url(self, scheme: str, more: Mapping[str, Any]) -> str:
        query = self._parameters(self._database()) | dict(more)
        login = quote(query.pop("user", ""), safe="")
        login += f":{quote(query.pop('password'), safe='')}" if "password" in query else ""
        # A socket's folder can be given only in the query.
        host = "" if query.get("host", "/").startswith("/") else query.pop("host")
        address = f"[{host}]" if ":" in host else host
        address += f":{query.pop('port')}" if host and "port" in query else ""
        netloc = f"{login}@{address}" if login else address
        url = f"{scheme}://{netloc}/{quote(query.pop('dbname', ''))}"
        return f"{url}?{urlencode(query, doseq=True, quote_via=quote)}" if query else url

    def _configured_scheme(self) -> str | None:
        return self._sqlalchemy_scheme or self.connection.extra_dejson.get("sqlalchemy_scheme")

    def _cursor_kind(self) -> tuple[str, str] | None:
        if (name := self.connection.extra_dejson.get("cursor")) and name.lower() not in _CURSORS:
            raise ValueError(
                f"Connection {self.get_conn_id()!r} has the unknown cursor {name!r}. Use one of: {', '.join(_CURSORS)}."
            )
        return _CURSORS[name.lower()] if name else None


def _driver() -> Any:
    return import_if_installed("psycopg2") or import_required("psycopg", "PostgreSQL", "windward[postgres]")


def _is_numpy(cell: object) -> bool:
    return type(cell).__module__ == "numpy" and type(cell).__name__.startswith(("int", "uint", "float", "bool"))
