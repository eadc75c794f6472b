"""Scheduled partitions have a key and a date but no logical date, and their events carry the key downstream."""

from datetime import datetime

import probe
from airflow.sdk import (
    DAG,
    Asset,
    CronPartitionTimetable,
    IdentityMapper,
    MinimumCount,
    MonthWindow,
    PartitionedAssetTimetable,
    RollupMapper,
    StartOfDayMapper,
    StartOfMonthMapper,
    task,
)

days, twin, renamed = Asset("a3_pcron_days"), Asset("a3_pcron_twin"), Asset("a3_pcron_renamed")
yesterday = CronPartitionTimetable("0 0 * * *", timezone="America/New_York", run_offset=-1)

with DAG("a3_pcron", schedule=yesterday, start_date=datetime(2024, 3, 10), end_date=datetime(2024, 3, 12, 12), catchup=True):

    @task(outlets=[days, twin, renamed])
    def make(dag_run=None, outlet_events=None, **context):
        outlet_events[renamed].add_partitions(f"day-{context['partition_key'][8:10]}")
        seen = [dag_run.run_id.rpartition("__")[0], dag_run.run_after, dag_run.data_interval_start, "ds" in context]
        probe.record(f"made {context['partition_key']}", [*seen, dag_run.partition_date, context["partition_date"]])

    make()


def consumer(name, assets, mapper=None, config=None, **options):
    mappers = {"default_partition_mapper": mapper or IdentityMapper(), "partition_mapper_config": config or {}}
    with DAG(f"a3_pcron_{name}", schedule=PartitionedAssetTimetable(assets=assets, **mappers), **options):

        @task
        def look(dag_run=None, triggering_asset_events=None):
            keys = sorted({event.partition_key for events in triggering_asset_events.values() for event in events})
            probe.record(f"{name} {dag_run.partition_key}", [dag_run.partition_date, keys])

        look()


three_days = RollupMapper(upstream_mapper=StartOfMonthMapper(), window=MonthWindow(), wait_policy=MinimumCount(3))
consumer("same", days)
consumer("renamed", renamed)
consumer("seoul", days, StartOfDayMapper(timezone="Asia/Seoul"))
consumer("two_zones", days & twin, StartOfDayMapper(), {twin: StartOfDayMapper(timezone="Asia/Seoul")})
consumer("one_dated", days & twin, config={twin: StartOfDayMapper(output_format="%Y-%m-%dT%H:%M:%S")})
consumer("three_days", days, three_days)
consumer("whole_month", days, RollupMapper(upstream_mapper=StartOfMonthMapper(), window=MonthWindow()))

with DAG("a3_pcron_unpartitioned", schedule=[days]):
    task(lambda: None, task_id="never")()
