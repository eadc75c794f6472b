"""A mapper and a window of the user's own."""

from datetime import datetime

import probe
from a3_own_mappers import Country, TwoShifts
from airflow.sdk import DAG, Asset, IdentityMapper, PartitionedAssetTimetable, RollupMapper, StartOfDayMapper, task

cities, shifts = Asset("a3_pown_cities"), Asset("a3_pown_shifts")

with DAG("a3_pown", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[cities, shifts])
    def make(outlet_events=None):
        outlet_events[cities].add_partitions(["fr-lyon", "fr-nice", "no-oslo", "nowhere"])
        outlet_events[shifts].add_partitions(["2024-05-08T06:00:00", "2024-05-08T14:00:00", "2024-05-09T06:00:00"])

    make()


def consumer(name, assets, mapper=None, config=None, **options):
    mappers = {"default_partition_mapper": mapper or IdentityMapper(), "partition_mapper_config": config or {}}
    with DAG(f"a3_pown_{name}", schedule=PartitionedAssetTimetable(assets=assets, **mappers), **options):

        @task
        def look(dag_run=None, triggering_asset_events=None):
            keys = sorted({event.partition_key for events in triggering_asset_events.values() for event in events})
            probe.record(f"{name} {dag_run.partition_key}", [dag_run.partition_date, keys])

        look()


consumer("country", cities, Country())
consumer("day", shifts, RollupMapper(upstream_mapper=StartOfDayMapper(), window=TwoShifts()))
