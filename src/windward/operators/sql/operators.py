"""The operators, sensor and trigger that run SQL on the database that a connection names."""

import ast
import json
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from windward.async_utils import to_daemon_thread
from windward.operators.sql.hook import (
    DbApiHook,
    Parameters,
    Sql,
    fetch_all_handler,
    quote_identifier,
    return_single_query_results,
)
from windward.protocol.stored_names import stored_name
from windward.sdk.arguments import is_deferrable, iterable_to_list
from windward.sdk.definitions.branching import SkipMixin
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.definitions.xcom_arg import XComArg
from windward.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException, InvalidArgumentError
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.execution.templates import Resolvable, literal
from windward.sdk.execution.variables_and_connections import BaseHook
from windward.sdk.triggers import BaseTrigger, TriggerEvent

_BOOLEAN_WORDS = {
    **dict.fromkeys(["1", "on", "t", "true", "y", "yes"], True),
    **dict.fromkeys(["0", "f", "false", "n", "no", "off"], False),
}


def database_hook(conn_id: str, hook_params: Mapping[str, Any] | None = None) -> DbApiHook:
    """Return the hook for a connection, or raise if it is not a database's."""
    hook = BaseHook.get_hook(conn_id, hook_params=hook_params)
    # Do not check its class, which may derive from an installed provider's base.
    if not hasattr(hook, "get_records"):
        raise AirflowException(
            f"Connection {conn_id!r} gives a {type(hook).__name__}, which runs no SQL. Use a database's connection."
        )
    sql_hook: DbApiHook = hook
    return sql_hook


def first_cell(row: Any) -> Any:
    """Return the first value of a row, which is a sequence or a dict."""
    return next(iter(row.values())) if isinstance(row, Mapping) else row[0]


def default_output_processor(results: list[Any], descriptions: list[Any]) -> list[Any]:
    """Return a query's results unchanged."""
    return results


class BaseSQLOperator(BaseOperator):
    """The base of SQL operators. With `retry_on_failure=False`, a failed check fails the task without retries."""

    conn_id_field = "conn_id"
    template_fields: Collection[str] = ("conn_id", "database", "hook_params")

    def __init__(
        self,
        *,
        conn_id: str | None = None,
        database: str | None = None,
        hook_params: Mapping[str, Any] | None = None,
        retry_on_failure: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.database = database
        self.hook_params = hook_params or {}
        self.retry_on_failure = retry_on_failure

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: Mapping[str, Any] | None = None) -> DbApiHook:
        return database_hook(conn_id, hook_params)

    def get_db_hook(self) -> DbApiHook:
        return self._hook

    @cached_property
    def _hook(self) -> DbApiHook:
        if not (conn_id := getattr(self, self.conn_id_field)):
            raise AirflowException(f"Task {self.task_id!r} has no {self.conn_id_field}. Name a database's connection.")
        hook = self.get_hook(conn_id, self.hook_params)
        if self.database:
            setattr(hook, "database" if getattr(hook, "conn_type", None) == "postgres" else "schema", self.database)
        return hook

    def _raise_exception(self, exception_string: str) -> NoReturn:
        raise (AirflowException if self.retry_on_failure else AirflowFailException)(exception_string)


class SQLExecuteQueryOperator(BaseSQLOperator):
    """Runs `sql`: a statement, a list of them, or the name of a .sql file. Its rows are the result."""

    template_fields: Collection[str] = ("sql", "parameters", *BaseSQLOperator.template_fields)
    template_ext: Sequence[str] = (".sql", ".json")
    template_fields_renderers: Mapping[str, str] = {"sql": "sql", "parameters": "json"}
    ui_color = "#cdaaed"

    def __init__(
        self,
        *,
        sql: Sql,
        autocommit: bool = False,
        parameters: Parameters = None,
        handler: Callable[[Any], Any] | None = fetch_all_handler,
        output_processor: Callable[[list[Any], list[Any]], Any] | None = None,
        split_statements: bool | None = None,
        return_last: bool = True,
        show_return_value_in_logs: bool = False,
        requires_result_fetch: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.autocommit = autocommit
        self.parameters = parameters
        self.handler = handler
        self._output_processor = output_processor or default_output_processor
        self.split_statements = split_statements
        self.return_last = return_last
        self.show_return_value_in_logs = show_return_value_in_logs
        self.requires_result_fetch = requires_result_fetch

    def execute(self, context: Context) -> Any:
        hook, wants_result = self.get_db_hook(), self._should_run_output_processing()
        # Left out when not given, since some hooks split by default.
        splitting = {} if self.split_statements is None else {"split_statements": self.split_statements}
        output = hook.run(
            sql=self.sql,
            autocommit=self.autocommit,
            parameters=_parse_parameters(self.parameters) if isinstance(self.parameters, str) else self.parameters,
            handler=self.handler if wants_result or self.requires_result_fetch else None,
            return_last=self.return_last,
            **splitting,
        )
        if not wants_result:
            return None
        if return_single_query_results(self.sql, self.return_last, self.split_statements):
            return self._process_output([output], hook.descriptions)[-1]
        return self._process_output(output, hook.descriptions)

    def _should_run_output_processing(self) -> bool:
        return self.do_xcom_push

    def _process_output(self, results: list[Any], descriptions: list[Any]) -> Any:
        if self.show_return_value_in_logs:
            self.log.info("Returned: %s", results)
        return self._output_processor(results, descriptions)


class BranchSQLOperator(BaseSQLOperator, SkipMixin):
    """Follows one set of tasks or the other, by whether the query's first value is true."""

    template_fields: Collection[str] = ("sql", *BaseSQLOperator.template_fields)
    template_ext: Sequence[str] = (".sql",)
    template_fields_renderers: Mapping[str, str] = {"sql": "sql"}
    ui_color = "#a22034"
    ui_fgcolor = "#F7F7F7"

    def __init__(
        self,
        *,
        sql: str,
        follow_task_ids_if_true: str | Iterable[str],
        follow_task_ids_if_false: str | Iterable[str],
        parameters: Parameters = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.parameters = parameters
        self.follow_task_ids_if_true = follow_task_ids_if_true
        self.follow_task_ids_if_false = follow_task_ids_if_false

    def execute(self, context: Context) -> None:
        row = self.get_db_hook().get_first(self.sql, self.parameters)
        if not row:
            raise AirflowException(f"The query gave no row to branch on: {self.sql}")
        value = first_cell(row)
        truth = bool(value) if isinstance(value, int) else _BOOLEAN_WORDS.get(str(value).lower())
        if truth is None:
            raise AirflowException(
                f"The query gave {value!r}, which is neither true nor false. "
                "Have it give a boolean, a whole number, or a word such as yes or no."
            )
        self.follow_branch = self.follow_task_ids_if_true if truth else self.follow_task_ids_if_false
        self.skip_all_except(context["ti"], self.follow_branch)


class SqlSensor(BaseSensorOperator):
    """Waits until a query's first value is true, or satisfies `success`.

    `selector` picks the value from the first row. If the value satisfies `failure`, the task fails.
    """

    template_fields: Collection[str] = ("sql", "hook_params", "parameters", "conn_id")
    template_ext: Sequence[str] = (".hql", ".sql")
    template_fields_renderers: Mapping[str, str] = {"sql": "sql"}
    ui_color = "#7c7287"

    def __init__(
        self,
        *,
        conn_id: str,
        sql: str,
        parameters: Parameters = None,
        success: Callable[[Any], object] | None = None,
        failure: Callable[[Any], object] | None = None,
        selector: Callable[[Any], Any] = first_cell,
        fail_on_empty: bool = False,
        hook_params: Mapping[str, Any] | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for name, given in (("success", success), ("failure", failure), ("selector", selector)):
            if given is not None and not callable(given):
                raise InvalidArgumentError(f"Task {self.task_id!r} has {name}={given!r}. Pass a function.")
        self.conn_id = conn_id
        self.sql = sql
        self.parameters = parameters
        self.success = success
        self.failure = failure
        self.selector = selector
        self.fail_on_empty = fail_on_empty
        self.hook_params = hook_params
        self.deferrable = is_deferrable(deferrable)

    def poke(self, context: Context) -> bool:
        rows = self._get_hook().get_records(self.sql, self.parameters)
        if not rows:
            if self.fail_on_empty:
                raise AirflowException(f"The query gave no row, and fail_on_empty is set: {self.sql}")
            return False
        value = self.selector(rows[0])
        if self.failure and self.failure(value):
            raise AirflowException(f"The query gave {value!r}, which `failure` rejects: {self.sql}")
        return bool(self.success(value) if self.success else value)

    def _get_hook(self) -> DbApiHook:
        return database_hook(self.conn_id, self.hook_params)


class SQLExecuteQueryTrigger(BaseTrigger):
    """Runs a query while its task is deferred. Its event has the rows under `results`."""

    def __init__(
        self, sql: Sql, conn_id: str, hook_params: Mapping[str, Any] | None = None, parameters: Parameters = None
    ) -> None:
        super().__init__()
        self.sql = sql
        self.conn_id = conn_id
        self.hook_params = hook_params
        self.parameters = parameters

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("sql", "conn_id", "hook_params", "parameters")
        return stored_name(type(self), "."), {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            event = {"status": "success", "results": await self._results()}
        except Exception as error:
            event = {"status": "failure", "message": f"The query failed: {type(error).__name__}: {error}"}
        yield TriggerEvent(event)

    async def _results(self) -> list[Any]:
        rows = await to_daemon_thread(
            lambda: database_hook(self.conn_id, self.hook_params).get_records(self.sql, self.parameters)
        )
        return list(map(_serializable_row, rows or ()))


class SQLInsertRowsOperator(BaseSQLOperator):
    """Inserts `rows`, which may be another task's result. With no rows, the task is skipped.

    `columns` default to those of the table. `insert_args` go to the hook's `insert_rows`.
    """

    template_fields: Collection[str] = (
        *("table_name", "schema", "columns", "ignored_columns", "rows", "preoperator", "postoperator", "insert_args"),
        *BaseSQLOperator.template_fields,
    )
    template_ext: Sequence[str] = (".sql",)
    template_fields_renderers: Mapping[str, str] = {"preoperator": "sql", "postoperator": "sql"}

    def __init__(
        self,
        *,
        table_name: str,
        schema: str | None = None,
        columns: Iterable[str] | None = None,
        ignored_columns: Collection[str] | None = None,
        rows: Any = None,
        rows_processor: Callable[..., Any] | None = None,
        preoperator: Sql | None = None,
        postoperator: Sql | None = None,
        insert_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.table_name = table_name
        self.schema = schema
        self.columns = columns
        self.ignored_columns = ignored_columns
        # Rows are data, so only another task's result is resolved, and nothing in them is taken for a template.
        self.rows = rows if isinstance(rows, XComArg) else literal(rows)
        self.rows_processor = rows_processor
        self.preoperator = preoperator
        self.postoperator = postoperator
        self.insert_args = insert_args or {}

    @property
    def table_name_with_schema(self) -> str:
        return f"{self.schema}.{self.table_name}" if self.schema else self.table_name

    @property
    def column_names(self) -> list[str]:
        ignored = self.ignored_columns or ()
        if self.columns:
            return [name for name in self.columns if name not in ignored]
        hook, empty_query = self.get_db_hook(), f"SELECT * FROM {self.table_name_with_schema} WHERE 1 = 0"
        names = hook.run(empty_query, handler=lambda cursor: [column[0] for column in cursor.description])
        folds_case = getattr(hook, "conn_type", None) == "postgres"
        return [
            quote_identifier(name) if folds_case and name != name.lower() else name
            for name in names
            if name not in ignored
        ]

    def execute(self, context: Context) -> None:
        rows = self.rows.resolve(context) if isinstance(self.rows, Resolvable) else self.rows
        if not rows:
            raise AirflowSkipException("There are no rows to insert.")
        hook = self.get_db_hook()
        if self.preoperator:
            hook.run(self.preoperator)
        rows = _process_rows(self.rows_processor, rows, context)
        hook.insert_rows(self.table_name_with_schema, rows, self.column_names, **self.insert_args)
        if self.postoperator:
            hook.run(self.postoperator)


class SQLBulkLoadOperator(BaseSQLOperator):
    """Loads a file of tab-separated values with the database's bulk loader."""

    template_fields: Collection[str] = (
        *("table", "tmp_file", "preoperator", "postoperator"),
        *BaseSQLOperator.template_fields,
    )

    def __init__(
        self,
        *,
        table: str,
        tmp_file: str,
        preoperator: Sql | None = None,
        postoperator: Sql | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.tmp_file = tmp_file
        self.preoperator = preoperator
        self.postoperator = postoperator

    def execute(self, context: Context) -> None:
        hook = self.get_db_hook()
        if self.preoperator:
            hook.run(self.preoperator)
        hook.bulk_load(self.table, self.tmp_file)
        if self.postoperator:
            hook.run(self.postoperator)


class GenericTransfer(BaseOperator):
    """Copies a query's rows to a table in another database: all at once, or `page_size` at a time.

    `preoperator` runs on the destination first. With `deferrable`, a trigger reads each page.
    """

    template_fields: Collection[str] = (
        *("source_conn_id", "destination_conn_id", "sql", "destination_table", "preoperator", "insert_args"),
        *("page_size", "paginated_sql_statement_clause"),
    )
    template_ext: Sequence[str] = (".sql", ".hql")
    template_fields_renderers: Mapping[str, str] = {"sql": "sql", "preoperator": "sql"}
    ui_color = "#b0f07c"

    def __init__(
        self,
        *,
        sql: Sql,
        destination_table: str,
        source_conn_id: str,
        destination_conn_id: str,
        source_hook_params: Mapping[str, Any] | None = None,
        destination_hook_params: Mapping[str, Any] | None = None,
        rows_processor: Callable[..., Any] | None = None,
        preoperator: Sql | None = None,
        insert_args: Mapping[str, Any] | None = None,
        page_size: int | str | None = None,
        paginated_sql_statement_clause: str | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sql = sql
        self.destination_table = destination_table
        self.source_conn_id = source_conn_id
        self.destination_conn_id = destination_conn_id
        self.source_hook_params = source_hook_params
        self.destination_hook_params = destination_hook_params
        self.rows_processor = rows_processor
        self.preoperator = preoperator
        self.insert_args = insert_args or {}
        self.page_size = page_size
        self.paginated_sql_statement_clause = paginated_sql_statement_clause or "{} LIMIT {} OFFSET {}"
        self.deferrable = is_deferrable(deferrable)

    @cached_property
    def source_hook(self) -> DbApiHook:
        return database_hook(self.source_conn_id, self.source_hook_params)

    @cached_property
    def destination_hook(self) -> DbApiHook:
        return database_hook(self.destination_conn_id, self.destination_hook_params)

    def get_paginated_sql(self, offset: int) -> str:
        query = str(self.sql).rstrip("; \t\n")
        # A comment on the last line would swallow the paging clause, and the first page would repeat forever.
        if "--" in query or "#" in query:
            query += "\n"
        return self.paginated_sql_statement_clause.format(query, self._rows_per_page, offset)

    def execute(self, context: Context) -> None:
        if self._rows_per_page and not isinstance(self.sql, str):
            raise AirflowException(f"Task {self.task_id!r} has page_size and a list of queries. Give one query.")
        if self.preoperator:
            self.destination_hook.run(self.preoperator)
        if not self._rows_per_page:
            if self.deferrable:
                self.log.info("Not deferring, since there is no page_size.")
            for query in iterable_to_list(self.sql):
                self._insert(self.source_hook.get_records(query), context)
        elif self.deferrable:
            self._defer_for_page(0)
        else:
            offset = 0
            while self._insert_page(self.source_hook.get_records(self.get_paginated_sql(offset)), context):
                offset += self._rows_per_page

    def execute_complete(self, context: Context, event: Mapping[str, Any], offset: int = 0) -> None:
        if event["status"] != "success":
            raise AirflowException(event["message"])
        if self._insert_page(event["results"], context):
            self._defer_for_page(offset + self._rows_per_page)

    @property
    def _rows_per_page(self) -> int:
        return int(self.page_size or 0)

    def _defer_for_page(self, offset: int) -> None:
        trigger = SQLExecuteQueryTrigger(self.get_paginated_sql(offset), self.source_conn_id, self.source_hook_params)
        self.defer(trigger=trigger, method_name="execute_complete", kwargs={"offset": offset})

    def _insert_page(self, rows: Sequence[Any], context: Context) -> bool:
        """Insert one page of rows, and return whether another may follow."""
        full = len(rows) == self._rows_per_page
        self._insert(rows, context)
        return full

    def _insert(self, rows: Any, context: Context) -> None:
        if rows:
            rows = _process_rows(self.rows_processor, rows, context)
            self.destination_hook.insert_rows(self.destination_table, rows, **self.insert_args)


def _parse_parameters(text: str) -> Any:
    """Parse query parameters that came as a string, from a .json file or a template."""
    for parse in (json.loads, ast.literal_eval):
        try:
            parameters = parse(text)
        except (ValueError, SyntaxError):
            continue
        if isinstance(parameters, dict | list | tuple):
            return parameters
    raise ValueError("parameters is text that holds neither a dict nor a list. For one value, write [value].")


def _serializable_row(row: Any) -> Any:
    """Convert the memory views that psycopg2 returns for binary columns to bytes."""
    if type(row) is not tuple:
        return row
    return tuple(bytes(cell) if isinstance(cell, memoryview) else cell for cell in row)


def _process_rows(processor: Callable[..., Any] | None, rows: Any, context: Context) -> Any:
    return processor(rows, **determine_kwargs(processor, [rows], context)) if processor else rows
