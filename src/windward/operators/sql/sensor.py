from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from windward.operators.sql.hook import DbApiHook, Parameters
from windward.operators.sql.operators import database_hook, first_cell
from windward.sdk.arguments import is_deferrable
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowException, InvalidArgumentError
from windward.sdk.sensors import BaseSensorOperator


class SqlSensor(BaseSensorOperator):
    """Waits until the first value that a query gives is true, or satisfies `success`."""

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
        """`selector` picks the value from the first row. If `failure` is true of it, the task fails."""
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
        if not (rows := self._get_hook().get_records(self.sql, self.parameters)):
            if self.fail_on_empty:
                raise AirflowException(f"The query gave no row, and fail_on_empty is set: {self.sql}")
            return False
        value = self.selector(rows[0])
        if self.failure and self.failure(value):
            raise AirflowException(f"The query gave {value!r}, which `failure` rejects: {self.sql}")
        return bool(self.success(value) if self.success else value)

    def _get_hook(self) -> DbApiHook:
        return database_hook(self.conn_id, self.hook_params)
