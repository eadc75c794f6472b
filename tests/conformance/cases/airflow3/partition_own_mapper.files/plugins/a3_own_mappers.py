from datetime import datetime, timedelta

from airflow.partition_mappers.base import PartitionMapper
from airflow.partition_mappers.window import Window
from airflow.plugins_manager import AirflowPlugin


class Country(PartitionMapper):
    def to_downstream(self, key):
        country, _ = key.split("-")
        return country


class TwoShifts(Window):
    expected_decoded_type = datetime

    def to_upstream(self, decoded_downstream):
        return [decoded_downstream + timedelta(hours=hour) for hour in (6, 14)]


class Plugin(AirflowPlugin):
    name = "a3_own_mappers"
    partition_mappers = [Country]
    windows = [TwoShifts]
