"""The always-deferring operators that the Databricks provider has dropped."""

from typing import Any

from airflow.providers.databricks.operators.databricks import DatabricksRunNowOperator, DatabricksSubmitRunOperator


class DatabricksRunNowDeferrableOperator(DatabricksRunNowOperator):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"deferrable": True})


class DatabricksSubmitRunDeferrableOperator(DatabricksSubmitRunOperator):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"deferrable": True})
