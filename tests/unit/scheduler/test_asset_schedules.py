"""Schedules that wait for assets, and schedules that give each event a run."""

from datetime import timedelta

import pytest

from windward import DAG, Asset
from windward.protocol.commands import EmitAssetEvent
from windward.queries import why
from windward.runner.schedules import evaluate_timetable
from windward.sdk import runtime
from windward.sdk.exceptions import AirflowTimetableInvalid
from windward.sdk.partition_mappers import DayWindow, RollupMapper, StartOfDayMapper
from windward.sdk.serialization import serialize_timing
from windward.sdk.timetables import (
    AssetAndTimeSchedule,
    AssetTriggeredTimetable,
    CronTriggerTimetable,
    PartitionedAssetTimetable,
)
from windward.store import assets
from windward.testing.dag_links import LinkedDags, Notes
from windward.testing.simulate import Simulator

from support.simulation import START, work

SALES, STOCK = Asset("sales"), Asset("stock")


@pytest.fixture
def airflow2(airflow3):
    """These schedules belong to Airflow 3."""


def consumer(schedule, **options):
    with DAG("d", schedule=schedule, **options) as dag:
        work("a")
    return dag


def gated(**options):
    daily = CronTriggerTimetable("0 6 * * *", timezone="UTC")
    return consumer(AssetAndTimeSchedule(timetable=daily, assets=[SALES]), start_date=START, **options)


def emit(sim, **options):
    return sim.ask(EmitAssetEvent(SALES.uri, SALES.name, **options))


def days(sim, dag):
    return [(run.logical_date - START).days for run in sim.runs(dag)]


def event_counts(sim, dag):
    with sim.store.read() as tx:
        return [len(assets.triggering_events(tx, run.id)) for run in sim.runs(dag)]


def test_a_due_run_waits_for_its_assets_and_takes_their_events(sim):
    sim.load(dag := gated(catchup=True))
    sim.wait(days=1)
    with sim.store.read() as tx:
        assert "sales" in why.explain_dag(tx, "d", server_is_up=True)[0].text
    assert days(sim, dag) == []

    emit(sim)
    sim.restart()
    assert days(sim, dag) == [0]

    emit(sim)
    assert (days(sim, dag), event_counts(sim, dag)) == ([0, 1], [1, 1])


def test_updated_assets_wait_for_the_time_and_no_catchup_skips_what_was_missed(sim):
    sim.load(dag := gated(catchup=False))
    sim.wait(days=2)
    emit(sim)
    emit(sim)
    emit(sim)
    assert days(sim, dag) == [12]

    sim.wait(days=1)

    assert (days(sim, dag), event_counts(sim, dag)) == ([12, 13], [1, 2])


def test_without_batching_each_event_gets_a_run_within_max_active_runs(sim):
    sim.load(dag := consumer(AssetTriggeredTimetable([SALES], batch_asset_events=False), max_active_runs=1))
    for _ in range(3):
        emit(sim)
    sim.restart()
    assert event_counts(sim, dag) == [1]

    sim.finish("a")
    sim.finish("a")

    assert event_counts(sim, dag) == [1, 1, 1]


@pytest.mark.parametrize(("batches", "counts"), [(True, [2]), (False, [1, 1])])
def test_without_batching_each_event_of_a_partition_gets_a_run(sim, batches, counts):
    sim.load(dag := consumer(PartitionedAssetTimetable(SALES, batch_asset_events=batches)))
    emit(sim, partition_key="other")
    emit(sim, partition_key="eu")
    emit(sim, partition_key="eu")

    while sim.timetable_calls:
        sim.send(evaluate_timetable(sim.timetable_calls.pop(0), dag))

    assert sorted(event_counts(sim, dag)) == sorted([1, *counts])


def test_the_setting_turns_batching_off_except_where_a_run_needs_several_events(airflow3, monkeypatch):
    monkeypatch.setenv("AIRFLOW__SCHEDULER__BATCH_ASSET_EVENTS", "False")
    runtime.settings.cache_clear()
    rollup = RollupMapper(upstream_mapper=StartOfDayMapper(), window=DayWindow())
    schedules = [[SALES], SALES | STOCK, [SALES, STOCK], PartitionedAssetTimetable(SALES, None, rollup)]

    assert [serialize_timing(consumer(given)).batches_events for given in schedules] == [False, False, True, True]
    with pytest.raises(AirflowTimetableInvalid, match="needs several events"):
        PartitionedAssetTimetable(SALES, None, rollup, batch_asset_events=False)


def test_a_simulation_holds_a_run_until_its_assets_are_updated(airflow3):
    with DAG("producer", schedule="0 9 */2 * *", start_date=START) as producer:
        work("p", outlets=[SALES])
    notes = Notes()
    links = LinkedDags({"producer": producer, "d": gated(catchup=False)}, notes)

    runs = Simulator(links, {"producer", "d"}, START, START + timedelta(days=4), notes).run()

    started = [(found.at.day, found.at.hour, found.run.logical_date.day) for found in runs if found.run.dag_id == "d"]
    assert started == [(1, 9, 1), (3, 9, 3)]
