from datetime import UTC, datetime, timedelta

import pytest

from windward import DAG, Asset
from windward.model.errors import WindwardError
from windward.protocol.commands import (
    BackfillRequest,
    CreateBackfill,
    DropAssetEvents,
    EmitAssetEvent,
    PruneRuns,
    SetPaused,
)
from windward.queries import plans, why
from windward.runner.schedules import evaluate_timetable
from windward.sdk.assets import AssetAccessControl
from windward.sdk.partition_mappers import (
    AllowedKeyMapper,
    DayWindow,
    FanOutMapper,
    FixedKeyMapper,
    MinimumCount,
    MonthWindow,
    PartitionMapper,
    RollupMapper,
    SegmentWindow,
    StartOfDayMapper,
    StartOfWeekMapper,
    WeekWindow,
)
from windward.sdk.serialization import serialize_dag
from windward.sdk.timetables import CronPartitionTimetable, DagRunInfo, PartitionedAssetTimetable, Timetable
from windward.store import assets

from support.simulation import START, work

SALES, STOCK = Asset("sales"), Asset("stock")
WEEK = FanOutMapper(upstream_mapper=StartOfWeekMapper(), window=WeekWindow())
MONDAY = "2024-01-01T00:00:00"


@pytest.fixture
def airflow2(airflow3):
    """Partitions belong to Airflow 3."""


def regions(*names, **options):
    return RollupMapper(upstream_mapper=FixedKeyMapper("all"), window=SegmentWindow(names), **options)


def scheduled(sim, schedule, **options):
    with DAG("d", schedule=schedule, **options) as dag:
        work("a")
    sim.load(dag)
    return dag


def consumer(sim, mapper=None, condition=SALES, config=None):
    return scheduled(sim, PartitionedAssetTimetable(condition, config, mapper))


def emit(sim, key, asset=SALES):
    return sim.ask(EmitAssetEvent(asset.uri, asset.name, partition_key=key))


def answer_all(sim, dag):
    while sim.timetable_calls:
        sim.send(evaluate_timetable(sim.timetable_calls.pop(), dag))


def keys(sim, dag):
    answer_all(sim, dag)
    return [run.partition_key for run in sim.runs(dag)]


def fates(sim, event):
    with sim.store.read() as tx:
        return [delivery.status for delivery, _ in assets.deliveries_of_events(tx, [event])]


def told(sim):
    with sim.store.read() as tx:
        return [line for cause in why.explain_dag(tx, "d", server_is_up=True) for line in (cause.text, *cause.items)]


def test_events_outlive_a_restart_before_and_after_they_are_mapped(sim):
    dag = consumer(sim, regions("eu", "us"))
    first = emit(sim, "eu")
    assert (fates(sim, first), told(sim)) == (["pending"], ["1 event yet to go through its mappers"])

    sim.timetable_calls.clear()
    sim.restart()
    assert (keys(sim, dag), fates(sim, first)) == ([], ["in_partition"])
    sim.restart()
    second = emit(sim, "us")

    assert keys(sim, dag) == ["all"]
    assert fates(sim, first) == fates(sim, second) == ["triggered"]


def test_an_answer_that_comes_twice_counts_once(sim):
    dag = consumer(sim)
    emit(sim, "eu")
    answer = evaluate_timetable(sim.timetable_calls.pop(), dag)

    sim.send(answer)
    sim.send(answer)

    assert keys(sim, dag) == ["eu"]


def test_why_names_what_each_partition_lacks_and_what_was_left_out(sim):
    days = RollupMapper(upstream_mapper=StartOfDayMapper(), window=DayWindow())
    dag = consumer(sim, StartOfDayMapper(), SALES & STOCK, {Asset.ref(name="sales"): days})
    _, bad, bare = emit(sim, "2024-01-01T01:00:00"), emit(sim, "noon"), emit(sim, None)
    answer_all(sim, dag)

    assert told(sim) == [
        "1 partition without a run",
        "2024-01-01: 1 of 24 from sales, waiting for 2024-01-01T00:00:00, 2024-01-01T02:00:00, 2024-01-01T03:00:00 "
        "and 20 more; waiting for stock",
        "some of its latest events were left out",
        f"event {bare} of sales, from outside: ignored, since it has no partition key, "
        "and this DAG takes only events that have one",
        f"event {bad} of sales [noon], from outside: ignored, since a mapper rejected its partition key: "
        "ValueError: time data 'noon' does not match format '%Y-%m-%dT%H:%M:%S'",
    ]


@pytest.mark.parametrize(
    ("mapper", "words"),
    [
        (regions("a", wait_policy=MinimumCount(2)), "it needs 2 keys of sales, and the window has only 1"),
        (RollupMapper(upstream_mapper=StartOfDayMapper(), window=MonthWindow()), "starts on the first of a month"),
    ],
)
def test_a_partition_that_can_never_be_complete_says_so(sim, mapper, words):
    dag = consumer(sim, mapper)
    emit(sim, "2024-01-05T00:00:00")

    assert keys(sim, dag) == []
    assert words in told(sim)[1]


@pytest.mark.parametrize("given", [[], 5, "", "x" * 251, "\ud800", [str(n) for n in range(1001)]], ids=range(6))
def test_what_a_mapper_gets_wrong_costs_only_that_event(sim, given):
    class Odd(PartitionMapper):
        def to_downstream(self, key):
            return given if key == "bad" else key

    dag = consumer(sim, Odd())
    bad, _ = emit(sim, "bad"), emit(sim, "good")

    assert (keys(sim, dag), fates(sim, bad)) == (["good"], ["key_refused"])


def test_a_wide_fan_out_is_processed_in_batches_and_loses_nothing(sim, monkeypatch):
    monkeypatch.setattr("windward.runner.schedules.MAX_TARGETS", 5)
    monkeypatch.setattr("windward.scheduler.runs.PARTITION_RUNS_PER_STEP", 3)
    dag = consumer(sim, WEEK)
    events = [emit(sim, f"2024-01-{day:02}T00:00:00") for day in (1, 8, 15)]

    assert keys(sim, dag) == [f"2024-01-{day:02}" for day in range(1, 22)]
    assert [fates(sim, event) for event in events] == [["triggered"] * 7] * 3


def test_new_mappers_take_over_the_events_that_wait(sim):
    dag = consumer(sim, regions("eu", "us", "typo"))
    emit(sim, "eu")
    answer_all(sim, dag)
    emit(sim, "us")
    stale = evaluate_timetable(sim.timetable_calls.pop(), dag)

    dag = consumer(sim, regions("eu", "us"))
    sim.send(stale)

    assert keys(sim, dag) == ["all"]


def test_an_event_that_is_mapped_again_does_not_repeat_its_runs(sim):
    dag = consumer(sim, StartOfDayMapper(), SALES & STOCK, {SALES: WEEK})
    week, _ = emit(sim, MONDAY), emit(sim, MONDAY, STOCK)
    assert (keys(sim, dag), fates(sim, week)) == (["2024-01-01"], ["in_partition"])

    dag = consumer(sim, WEEK)

    assert keys(sim, dag) == [f"2024-01-0{day}" for day in range(1, 8)]


def test_a_consumer_that_stops_being_partitioned_drops_its_pending_events(sim):
    dag = consumer(sim, regions("eu", "us"))
    event = emit(sim, "eu")
    answer_all(sim, dag)

    dag = scheduled(sim, [SALES])
    later = emit(sim, "us")

    assert (keys(sim, dag), fates(sim, event), fates(sim, later)) == ([], ["no_longer_wanted"], ["key_unwanted"])


def test_a_dropped_event_no_longer_counts_and_cleaning_spares_one_that_waits(sim):
    dag = consumer(sim, condition=SALES & STOCK)
    dropped, _ = emit(sim, "eu"), emit(sim, "us", STOCK)
    answer_all(sim, dag)

    assert sim.ask(DropAssetEvents("d", SALES.uri)) == 1
    assert fates(sim, dropped) == ["dropped"]
    sim.ask(PruneRuns(sim.now + timedelta(days=1)))
    emit(sim, "eu", STOCK)
    emit(sim, "us")

    assert keys(sim, dag) == ["us"]


def test_a_pause_keeps_earlier_events_and_ignores_new_ones(sim):
    dag = consumer(sim)
    emit(sim, "before")
    sim.ask(SetPaused(["d"], paused=True))
    during = emit(sim, "during")
    assert (keys(sim, dag), fates(sim, during)) == ([], ["consumer_paused"])

    sim.ask(SetPaused(["d"], paused=False))

    assert keys(sim, dag) == ["before"]


def test_a_manual_run_gets_its_date_from_the_mappers_or_fails(sim):
    dag = consumer(sim, StartOfDayMapper())
    sim.trigger(dag, partition_key="2024-03-09")
    sim.trigger(dag, partition_key="noon")
    assert sim.launched == []

    sim.restart()
    answer_all(sim, dag)

    good, bad = sim.runs(dag)
    assert (good.state, good.partition_date) == ("running", datetime(2024, 3, 9, tzinfo=UTC))
    assert (bad.state, "rejected its partition key" in str(bad.reason)) == ("failed", True)


@pytest.mark.parametrize(
    ("schedule", "key", "message"),
    [
        (None, "eu", "is not partitioned"),
        (CronPartitionTimetable("@daily", timezone="UTC"), "eu", "Write it as %Y-%m-%dT%H:%M:%S"),
        (CronPartitionTimetable("@daily", timezone="UTC"), " ", "not only spaces"),
    ],
)
def test_a_trigger_is_rejected_a_key_that_does_not_fit(sim, schedule, key, message):
    with pytest.raises(WindwardError, match=message):
        sim.trigger(scheduled(sim, schedule), partition_key=key)


def test_a_backfill_fills_the_partitions_that_are_over_and_have_no_run(sim):
    yesterday = CronPartitionTimetable("@daily", timezone="America/New_York", run_offset=-1, key_format="%d/%m")
    dag = scheduled(sim, yesterday, start_date=START)
    assert keys(sim, dag) == ["10/01"]
    start, end = START + timedelta(days=7), START + timedelta(days=20)

    intervals = plans.backfill_intervals(sim.dag("d"), start, end, sim.now, None)
    sim.ask(CreateBackfill(BackfillRequest(dag_id="d", start=start, end=end, intervals=intervals)))
    sim.restart()
    sim.wait(days=1)

    assert keys(sim, dag) == ["08/01", "09/01", "10/01", "11/01"]
    assert {run.logical_date for run in sim.runs(dag)} == {None}


def test_a_timetable_of_the_users_own_can_give_keys(sim):
    class Numbered(Timetable):
        partitioned = True

        def next_dagrun_info_v2(self, *, last_dagrun_info, restriction):
            number = int(last_dagrun_info.partition_key) + 1 if last_dagrun_info else 1
            return DagRunInfo(restriction.earliest.add(days=4 * number), None, None, str(number))

    dag = scheduled(sim, Numbered(), start_date=START, catchup=True)

    assert keys(sim, dag) == ["1", "2"]


def test_arguments_without_effect_are_reported():
    guarded = Asset("guarded", access_control=AssetAccessControl(producer_teams=["sales"]))

    dag = DAG("d", schedule=PartitionedAssetTimetable(guarded, {STOCK: AllowedKeyMapper(["eu"])}))

    first, second = serialize_dag(dag).spec.warnings
    assert "the access_control of asset 'guarded' has no effect" in first
    assert "the mapper for stock has no effect" in second
