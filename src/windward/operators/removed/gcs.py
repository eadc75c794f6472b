"""The always-deferring Cloud Storage sensor that the Google provider has dropped."""

from typing import Any

from airflow.providers.google.cloud.sensors.gcs import GCSObjectExistenceSensor


class GCSObjectExistenceAsyncSensor(GCSObjectExistenceSensor):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"deferrable": True})
