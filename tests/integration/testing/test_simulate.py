import json
from datetime import UTC, datetime, timedelta
from operator import attrgetter

import pendulum
import pytest

from windward import DAG
from windward.testing.dag_links import LinkedDags, Notes
from windward.testing.simulate import Simulator

from support.instance import ROOT, WindwardInstance
from support.simulation import Simulation

TWO = """
from datetime import datetime, timedelta
from airflow import DAG, Dataset
from airflow.operators.bash import BashOperator
from airflow.operators.trigger_dagrun import TriggerDagRunOperator

with DAG("daily", schedule_interval="@daily", start_date=datetime(2020, 1, 1)):
    work = BashOperator(task_id="work", bash_command="touch $SIGNALS/ran", outlets=[Dataset("x://b/day")])
    work >> TriggerDagRunOperator(task_id="go", trigger_dag_id="child", execution_date="{{ ds }}")
    work >> TriggerDagRunOperator(task_id="rescue", trigger_dag_id="either", trigger_rule="one_failed")
both = DAG("both", schedule=Dataset("x://b/day") & Dataset("x://b/half"), start_date=datetime(2020, 1, 1))
"""

THREE = """
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.timetables.base import DagRunInfo, DataInterval, Timetable
Variable.set("loaded", "yes")
print("chatter")

class Mondays(Timetable):
    def infer_manual_data_interval(self, *, run_after):
        return DataInterval.exact(run_after)
    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        last = last_automated_data_interval
        start = last.end if last else restriction.earliest.start_of("week")
        return DagRunInfo.interval(start, start.add(weeks=1))

with DAG("halves", schedule="0 6,18 * * *"):
    EmptyOperator(task_id="work", outlets=[Asset("x://b/half")])
either = DAG("either", schedule=Asset("x://b/day") | Asset("x://b/half"))
child = DAG("child")
weekly = DAG("weekly", schedule=Mondays(), start_date=datetime(2024, 1, 1))
ancient = DAG("ancient", schedule=Mondays(), start_date=datetime(1800, 1, 1))
"""

ODD = """
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator as Trigger
from airflow.sdk import AssetAlias
from airflow.timetables.base import Timetable

class Broken(Timetable):
    def next_dagrun_info(self, **_):
        raise KeyError("holidays")

with DAG("odd", schedule="@daily"):
    Trigger(task_id="templated", trigger_dag_id="{{ params.which }}")
    Trigger(task_id="typo", trigger_dag_id="lfet")
    task.branch(lambda: None, task_id="pick")() >> Trigger(task_id="maybe", trigger_dag_id="ping")
    Trigger.partial(task_id="listed").expand(trigger_dag_id=["left", "right", "right"])
    Trigger.partial(task_id="counted", trigger_dag_id="left").expand(conf=task(lambda: [], task_id="confs")())
    Trigger(task_id="fixed", trigger_dag_id="once", trigger_run_id="only")
    EmptyOperator(task_id="aliased", outlets=[AssetAlias("any"), Asset("x://b/some")])
for name, other in (("ping", "pong"), ("pong", "ping")):
    with DAG(name):
        Trigger(task_id="back", trigger_dag_id=other)
with DAG("ouroboros", schedule=Asset("x://b/some") | Asset("x://b/tail")):
    EmptyOperator(task_id="bite", outlets=[Asset("x://b/tail")])
left, right, once = DAG("left"), DAG("right"), DAG("once")
with DAG("starved", schedule=[Asset("x://b/some"), Asset("x://b/outside")]): pass
with DAG("broken", schedule=Broken(), start_date=datetime(2024, 1, 1)): pass
"""

DAY = ("--from", "2024-05-06", "--to", "2024-05-06T23:59")


def simulate(windward, *words):
    done = windward.run("dags", "simulate", *words, "-o", "json", WINDWARD__CORE__DAGS_FOLDER=str(windward.folder))
    return json.loads(done.stdout), done.stderr


def short(moment):
    return moment and moment[5:16].replace("T", " ")


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path) as instance:
        yield instance


@pytest.fixture
def shop(windward):
    windward.write("two.py", TWO)
    windward.write_dag("three.py", THREE)
    return windward


def test_every_run_of_a_period_has_its_interval_and_its_cause(shop):
    rows, notes = simulate(shop, *DAY)

    found = [
        (short(row["at"]), row["dag_id"], short(row["data_interval_start"]), short(row["data_interval_end"]))
        for row in rows
    ]
    assert found == [
        ("05-06 00:00", "ancient", "04-29 00:00", "05-06 00:00"),
        ("05-06 00:00", "daily", "05-05 00:00", "05-06 00:00"),
        ("05-06 00:00", "weekly", "04-29 00:00", "05-06 00:00"),
        ("05-06 00:00", "child", "05-05 00:00", "05-05 00:00"),
        ("05-06 00:00", "either", None, None),
        ("05-06 06:00", "halves", "05-06 06:00", "05-06 06:00"),
        ("05-06 06:00", "both", "05-05 00:00", "05-06 06:00"),
        ("05-06 06:00", "either", None, None),
        ("05-06 18:00", "halves", "05-06 18:00", "05-06 18:00"),
        ("05-06 18:00", "either", None, None),
    ]
    causes = {row["dag_id"]: row["cause"] for row in rows}
    assert causes["daily"] == "schedule @daily"
    assert causes["child"] == "daily.go triggered it"
    assert causes["both"] == "daily.work updated x://b/day; halves.work updated x://b/half"
    assert rows[3]["caused_by"] == [{"dag_id": "daily", "run_id": rows[1]["run_id"], "task_id": "go", "dataset": None}]
    assert "10 runs of 7 DAGs" in notes
    assert "Assumed: every task succeeds at once" in notes
    assert "both still waits for an update of x://b/day" in notes
    assert not shop.home.exists()
    assert not (shop.root / "ran").exists()


def test_named_dags_come_with_what_they_start(shop):
    rows, _ = simulate(shop, "daily", *DAY)
    assert [row["dag_id"] for row in rows] == ["daily", "child", "either", "both"]


def test_the_simulation_reports_what_it_cannot_know_and_stops_cycles(windward):
    windward.write_dag("odd.py", ODD)
    windward.write_dag("bad.py", "1 / 0")

    rows, notes = simulate(windward, "--from", "2024-05-06", "--to", "2024-05-07")

    first_day = sorted(row["dag_id"] for row in rows if "05-06" in row["at"])
    assert " ".join(first_day) == "left left odd once ouroboros ouroboros ping ping pong right right"
    assert len({(row["dag_id"], row["run_id"]) for row in rows}) == len(rows)
    for expected in (
        "Not known: which DAG odd.templated triggers, since its id is the template '{{ params.which }}'",
        "Not known: whether odd.pick skips maybe",
        "Not known: how many instances odd.counted has",
        "Not known: which datasets odd.aliased updates through the alias 'any'",
        "Not known: when x://b/outside is updated",
        "No run: odd.typo cannot trigger lfet. There is no such DAG here. Did you mean 'left'?",
        "No run: odd.fixed cannot trigger once",
        "Cycle: ping -> pong -> ping.",
        "Cycle: ouroboros -> ouroboros.",
        "bad.py, line 2: ZeroDivisionError",
        "Left out: the runs of broken in the period, since its timetable fails",
    ):
        assert notes.count(expected) == 1, notes


def test_dataset_conditions_are_taken_to_pass(windward):
    windward.write_dag(
        "gated.py",
        """
        orders = Asset("file:///nowhere/orders")
        with DAG("export", schedule="@daily"):
            EmptyOperator(task_id="work", outlets=[orders])
        gated = orders.watched().changed().checked(lambda _: note("checked"))
        report = DAG("report", schedule=gated | Asset("x://b/far").from_instance("peer"))
        """,
    )

    rows, notes = simulate(windward, *DAY)

    assert [row["dag_id"] for row in rows] == ["export", "report"]
    assert "Assumed: every update of file:///nowhere/orders passes changed() and checked() for report." in notes
    assert "Not known: when file:///nowhere/orders is updated from outside" in notes
    assert "Not known: when x://b/far is updated from outside" in notes
    assert not (windward.root / "checked.notes").exists()


def test_partitions_are_rolled_up(windward):
    windward.write_dag(
        "sales.py",
        """
        from airflow.sdk import *
        with DAG("hourly", schedule=CronPartitionTimetable("0 * * * *", timezone="UTC")):
            EmptyOperator(task_id="work", outlets=[Asset("x://b/sales")])
        mapper = RollupMapper(upstream_mapper=StartOfDayMapper(), window=DayWindow())
        rollup = PartitionedAssetTimetable(assets=Asset("x://b/sales"), default_partition_mapper=mapper)
        daily = DAG("daily", schedule=rollup)
        """,
    )

    rows, notes = simulate(windward, "daily", "--from", "2024-05-06", "--to", "2024-05-07T05:00")

    assert [(short(row["at"]), row["partition_key"], row["cause"]) for row in rows] == [
        ("05-06 23:00", "2024-05-06", "hourly.work updated x://b/sales 24 times")
    ]
    assert "daily still waits for the rest of partition 2024-05-07" in notes


def test_the_examples_are_shown_as_a_table(windward):
    shown = windward.run("dags", "simulate", "weather_etl", "-S", ROOT / "examples", "--from=2024-1-1", "--to=2025-1-1")

    head, *lines = shown.stdout.splitlines()
    assert head.split() == ["at", "dag_id", "logical_date", "data_interval_start", "data_interval_end", "cause"]
    assert [line[:10] for line in lines] == [f"2024-03-0{day}" for day in range(2, 7)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--from=2024-1-1", "--to=2999-1-1"), "more than 20,000 runs, which is the limit. At least 20,001 are of"),
        (("--from=2024-1-2", "--to=2024-1-1"), "before --from"),
        (("bussy", *DAY), "Did you mean 'busy'?"),
    ],
)
def test_a_bad_simulation_is_rejected_with_the_fix(windward, words, message):
    path = windward.write_dag("busy.py", "dag = DAG('busy', schedule='* * * * *')")
    assert message in windward.error_of("dags", "simulate", "-S", path, *words)


@pytest.mark.parametrize("catchup", [True, False])
@pytest.mark.parametrize("schedule", ["30 2 * * *", "0 */9 * * *", timedelta(hours=7), "@once"])
def test_the_simulated_runs_are_those_that_the_scheduler_creates(both_dialects, tmp_path, schedule, catchup):
    """Across a change of the clocks."""
    dag = DAG("d", schedule=schedule, catchup=catchup, start_date=pendulum.datetime(2024, 3, 20, tz="Europe/Berlin"))
    start, end, notes = datetime(2024, 3, 29, 5, tzinfo=UTC), datetime(2024, 4, 2, tzinfo=UTC), Notes()
    server = Simulation(tmp_path, dags_are_paused_at_creation=False)
    with server.store:
        server.now = start
        server.load(dag)
        while (alarm := server.scheduler.next_timer()) and alarm <= end:
            server.wait(seconds=(alarm - server.now).total_seconds())
        made = [run for run in server.runs(dag) if run.run_after >= start]

    shown = [each.run for each in Simulator(LinkedDags({"d": dag}, notes), {"d"}, start, end, notes).run()]

    dates = attrgetter("run_id", "logical_date", "interval_start", "interval_end", "run_after")
    assert list(map(dates, shown)) == list(map(dates, made))
    assert bool(made) == (schedule != "@once")
