from collections.abc import AsyncIterator, Mapping
from typing import Any

from windward.operators.blocking import in_own_thread
from windward.operators.sql.hook import Parameters, Sql
from windward.operators.sql.operators import database_hook
from windward.protocol.stored_names import stored_name
from windward.sdk.triggers import BaseTrigger, TriggerEvent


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
        rows = await in_own_thread(
            lambda: database_hook(self.conn_id, self.hook_params).get_records(self.sql, self.parameters)
        )
        return list(map(_storable, rows or ()))


def _storable(row: Any) -> Any:
    """psycopg2 gives binary columns as memory views."""
    return tuple(bytes(cell) if isinstance(cell, memoryview) else cell for cell in row) if type(row) is tuple else row
