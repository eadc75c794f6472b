"""The S3 sensor that the Amazon provider has dropped."""

from collections.abc import Collection
from typing import Any

from airflow.providers.amazon.aws.hooks.s3 import S3Hook

from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.execution.context import Context


class S3PrefixSensor(BaseSensorOperator):
    """Waits until each of the given prefixes exists in a bucket."""

    template_fields: Collection[str] = ("prefix", "bucket_name")

    def __init__(
        self,
        *,
        bucket_name: str,
        prefix: str | list[str],
        delimiter: str = "/",
        aws_conn_id: str = "aws_default",
        verify: str | bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bucket_name, self.prefix, self.delimiter = bucket_name, prefix, delimiter
        self.aws_conn_id, self.verify = aws_conn_id, verify

    def poke(self, context: Context) -> bool:
        hook = S3Hook(aws_conn_id=self.aws_conn_id, verify=self.verify)
        prefixes = iterable_to_list(self.prefix)
        return all(hook.check_for_prefix(prefix, self.delimiter, self.bucket_name) for prefix in prefixes)
