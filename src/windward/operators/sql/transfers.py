"""Operators that put rows into a table."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from windward.operators.sql.hook import DbApiHook, Sql, quote_identifier
from windward.operators.sql.operators import BaseSQLOperator, SQLExecuteQueryTrigger, database_hook
from windward.sdk.arguments import is_deferrable
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.xcom_arg import XComArg
from windward.sdk.exceptions import AirflowException, AirflowSkipException
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.execution.templates import Resolvable, literal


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
            queries = [self.sql] if isinstance(self.sql, str) else self.sql
            for query in queries:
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


def _process_rows(processor: Callable[..., Any] | None, rows: Any, context: Context) -> Any:
    return processor(rows, **determine_kwargs(processor, [rows], context)) if processor else rows
