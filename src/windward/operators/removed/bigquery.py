"""The BigQuery operator and sensors that the Google provider has dropped."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from airflow.providers.google.cloud.hooks.bigquery import BigQueryHook
from airflow.providers.google.cloud.operators.bigquery import BigQueryInsertJobOperator
from airflow.providers.google.cloud.sensors.bigquery import (
    BigQueryTableExistenceSensor,
    BigQueryTablePartitionExistenceSensor,
)

from windward.sdk.execution.context import Context


class BigQueryExecuteQueryOperator(BigQueryInsertJobOperator):
    """Runs each statement of `sql` as a BigQuery query job."""

    template_fields: Collection[str] = (
        *("sql", "destination_dataset_table"),
        *("labels", "query_params", "impersonation_chain"),
    )
    template_ext = (".sql",)
    job_id: str | None

    def __init__(
        self,
        *,
        sql: str | Iterable[str],
        destination_dataset_table: str | None = None,
        write_disposition: str = "WRITE_EMPTY",
        create_disposition: str = "CREATE_IF_NEEDED",
        allow_large_results: bool = False,
        flatten_results: bool | None = None,
        use_legacy_sql: bool = True,
        udf_config: list[Any] | None = None,
        maximum_billing_tier: int | None = None,
        maximum_bytes_billed: float | None = None,
        schema_update_options: Iterable[str] | None = None,
        query_params: list[Any] | None = None,
        labels: Mapping[str, str] | None = None,
        priority: str = "INTERACTIVE",
        time_partitioning: Mapping[str, Any] | None = None,
        cluster_fields: list[str] | None = None,
        encryption_configuration: Mapping[str, Any] | None = None,
        api_resource_configs: Mapping[str, Any] | None = None,
        bigquery_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        if bigquery_conn_id:
            kwargs["gcp_conn_id"] = bigquery_conn_id
        super().__init__(configuration={}, **kwargs)
        self.sql, self.destination_dataset_table = sql, destination_dataset_table
        self.labels, self.query_params, self.api_resource_configs = labels, query_params, api_resource_configs or {}
        self._query_options = {
            "useLegacySql": use_legacy_sql,
            "priority": priority,
            "userDefinedFunctionResources": udf_config,
            "maximumBillingTier": maximum_billing_tier,
            "maximumBytesBilled": maximum_bytes_billed and str(int(maximum_bytes_billed)),
            "schemaUpdateOptions": list(schema_update_options) if schema_update_options else None,
            "timePartitioning": time_partitioning or None,
            "clustering": {"fields": cluster_fields} if cluster_fields else None,
            "destinationEncryptionConfiguration": encryption_configuration,
        }
        self._destination_options = {
            "writeDisposition": write_disposition,
            "createDisposition": create_disposition,
            "allowLargeResults": allow_large_results,
            "flattenResults": flatten_results,
        }

    def execute(self, context: Context) -> Any:
        self.deferrable = False  # After a deferral it could not continue with the next statement.
        job_ids, own_id = [], self.job_id
        statements = [self.sql] if isinstance(self.sql, str) else self.sql
        for statement in statements:
            self.configuration, self.job_id = self._configuration(statement), own_id
            job_ids.append(super().execute(context))
        return job_ids[0] if isinstance(self.sql, str) else job_ids

    def _configuration(self, statement: str) -> dict[str, Any]:
        query = self._query_options | {"query": statement, "queryParameters": self.query_params}
        if table := self.destination_dataset_table:
            hook = BigQueryHook(gcp_conn_id=self.gcp_conn_id, impersonation_chain=self.impersonation_chain)
            has_project = table.replace(":", ".").count(".") > 1  # Asking the hook needs a login.
            parts = hook.split_tablename(table, "-" if has_project else self.project_id or hook.project_id)
            query |= self._destination_options
            query["destinationTable"] = dict(zip(("projectId", "datasetId", "tableId"), parts, strict=True))
        given = {name: value for name, value in query.items() if value is not None}
        labels = {"labels": dict(self.labels)} if self.labels else {}
        return {**labels, **self.api_resource_configs, "query": given | self.api_resource_configs.get("query", {})}


class BigQueryTableExistenceAsyncSensor(BigQueryTableExistenceSensor):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"deferrable": True})


class BigQueryTableExistencePartitionAsyncSensor(BigQueryTablePartitionExistenceSensor):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"deferrable": True})
