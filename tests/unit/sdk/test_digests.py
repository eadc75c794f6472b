"""Digests and operator names that are made from Windward's own classes stay as release 0.1.0 stored them."""

from airflow.providers.http.triggers.http import HttpEventTrigger
from airflow.sdk import (
    AssetWatcher,
    DayWindow,
    FanOutMapper,
    MinimumCount,
    PartitionedAssetTimetable,
    RollupMapper,
    StartOfDayMapper,
    WeekWindow,
)

from windward import DAG, Asset, task
from windward.sdk.serialization import serialize_dag


def spec_of(schedule):
    return serialize_dag(DAG("d", schedule=schedule)).spec


def test_watchers_keep_their_versions():
    """A polled source that gets another version loses its position."""
    watcher = AssetWatcher("ready", HttpEventTrigger("checks.is_ready"))
    asset = Asset("/data/orders.csv", watchers=[watcher])
    polled = asset.watched().watched(sql="SELECT 'é'", conn_id="shop", every=3).from_instance("east").after_run()

    assert [spec.version for spec in spec_of(polled).watchers] == [
        "5a29d09f57d43ce188059dbe391054e7",
        "7fa741805890b8596fc5fe6f8cd75045",
        "5c2f8842087ab71714c4078990945c23",
        "78ce7b6a17970c9cc9f462b77e929f8d",
    ]


def test_partition_mappers_keep_their_digest():
    """With another digest, the events that wait are mapped again."""
    orders, rates, stock = Asset("orders"), Asset("rates"), Asset("stock")
    mappers = {
        orders: RollupMapper(upstream_mapper=StartOfDayMapper(), window=DayWindow()),
        rates: RollupMapper(upstream_mapper=StartOfDayMapper(), window=DayWindow(), wait_policy=MinimumCount(2)),
        stock: FanOutMapper(upstream_mapper=StartOfDayMapper(timezone="Asia/Seoul"), window=WeekWindow()),
    }
    spec = spec_of(PartitionedAssetTimetable([orders, rates, stock], mappers))

    assert spec.timing.mappers == "617da26335eca5513f889de305ca3b52"


def test_decorated_tasks_keep_their_task_type_and_logger():
    kinds = ["python", "branch", "short_circuit", "sensor", "bash", "virtualenv", "branch_virtualenv"]
    with DAG("d", schedule=None) as dag:
        for kind in kinds:
            getattr(task, kind)(spec_of, task_id=kind)(None)

    assert [operator.task_type for operator in dag.tasks] == [
        "_PythonDecoratedOperator",
        "_BranchPythonDecoratedOperator",
        "_ShortCircuitDecoratedOperator",
        "_DecoratedSensorOperator",
        "_BashDecoratedOperator",
        "PythonVirtualenvDecoratedOperator",
        "BranchPythonVirtualenvDecoratedOperator",
    ]
    assert dag.tasks[0].log.name == "airflow.task._PythonDecoratedOperator"
