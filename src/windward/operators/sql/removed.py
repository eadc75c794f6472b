"""The operators for single databases, which Airflow's providers have dropped."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from windward.operators.sql.operators import SQLExecuteQueryOperator
else:  # By its public path, so that it is an installed provider's if there is one.
    from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator


class PostgresOperator(SQLExecuteQueryOperator):
    ui_color = "#ededed"

    def __init__(
        self,
        *,
        postgres_conn_id: str = "postgres_default",
        runtime_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """`runtime_parameters` are settings for the session, such as `{"statement_timeout": "30s"}`."""
        super().__init__(**{"conn_id": postgres_conn_id, **kwargs})
        self.postgres_conn_id = self.conn_id
        self.runtime_parameters = runtime_parameters
        if runtime_parameters:
            # libpq splits its options at spaces, unless a backslash comes first.
            settings = (re.sub(r"[\s\\]", r"\\\g<0>", f"{name}={value}") for name, value in runtime_parameters.items())
            options = [self.hook_params.get("options", ""), *(f"-c {setting}" for setting in settings)]
            self.hook_params = {**self.hook_params, "options": " ".join(options).strip()}


class MySqlOperator(SQLExecuteQueryOperator):
    ui_color = "#ededed"

    def __init__(self, *, mysql_conn_id: str = "mysql_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": mysql_conn_id, **kwargs})
        self.mysql_conn_id = self.conn_id


class SqliteOperator(SQLExecuteQueryOperator):
    ui_color = "#b0f07c"

    def __init__(self, *, sqlite_conn_id: str = "sqlite_default", **kwargs: Any) -> None:
        super().__init__(**{"conn_id": sqlite_conn_id, **kwargs})
        self.sqlite_conn_id = self.conn_id
