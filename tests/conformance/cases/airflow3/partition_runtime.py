"""Keys that a task chooses are mapped, gathered and fanned out. One that a mapper refuses starts nothing."""

from datetime import datetime

import probe
from airflow.sdk import (
    DAG,
    AllowedKeyMapper,
    Asset,
    AssetAccessControl,
    ChainMapper,
    FanOutMapper,
    FixedKeyMapper,
    IdentityMapper,
    MinimumCount,
    PartitionedAssetTimetable,
    ProductMapper,
    QuarterWindow,
    RollupMapper,
    SegmentWindow,
    StartOfDayMapper,
    StartOfQuarterMapper,
    StartOfWeekMapper,
    StartOfYearMapper,
    Window,
    task,
)

shops = Asset("a3_prun_shops", access_control=AssetAccessControl(producer_teams=["sales"], allow_global=False))
stock, times, pairs, keyless = (Asset(f"a3_prun_{name}") for name in ("stock", "times", "pairs", "keyless"))

with DAG("a3_prun", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(outlets=[shops, stock, times, pairs, keyless])
    def make(outlet_events=None):
        outlet_events[shops].add_partitions(["lyon", "oslo", "lyon"])
        outlet_events[stock].add_partitions(["oslo", "riga"])
        outlet_events[times].add_partitions("2024-05-08T09:30:00")
        outlet_events[pairs].add_partitions(["lyon|2024-05-08T09:30:00", "lyon|2024-05-08T10:30:00", "odd"])

    make()


def consumer(name, assets, mapper=None, config=None, **options):
    mappers = {"default_partition_mapper": mapper or IdentityMapper(), "partition_mapper_config": config or {}}
    with DAG(f"a3_prun_{name}", schedule=PartitionedAssetTimetable(assets=assets, **mappers), **options):

        @task
        def look(dag_run=None, triggering_asset_events=None):
            keys = sorted({event.partition_key for events in triggering_asset_events.values() for event in events})
            probe.record(f"{name} {dag_run.partition_key}", [dag_run.partition_date, keys])

        look()


def all_of(segments, **options):
    return RollupMapper(upstream_mapper=FixedKeyMapper("all"), window=SegmentWindow(segments), **options)


def months(direction=Window.Direction.FORWARD, **options):
    return FanOutMapper(upstream_mapper=StartOfQuarterMapper(), window=QuarterWindow(direction=direction), **options)


consumer("both", shops & stock)
consumer("either", shops | keyless, AllowedKeyMapper(["oslo"]))
consumer("by_name", Asset.ref(name=stock.name) & shops, FixedKeyMapper("x"), {Asset.ref(name=stock.name): FixedKeyMapper("x")})
consumer("product", pairs, ProductMapper(IdentityMapper(), StartOfWeekMapper()))
consumer("chain", times, ChainMapper(StartOfDayMapper(), StartOfYearMapper(input_format="%Y-%m-%d")))
consumer("gathered", shops, all_of(["lyon", "oslo"]))
consumer("incomplete", shops, all_of(["lyon", "riga"]))
consumer("all_but_one", shops, all_of(["lyon", "riga"], wait_policy=MinimumCount(-1)))
consumer("fanned", times, months(Window.Direction.BACKWARD, max_downstream_keys=3), max_active_runs=1)
consumer("too_wide", times, months(max_downstream_keys=2))
