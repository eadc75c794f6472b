"""Clock changes, clocks that step or are wrong, and times at the edge of what a database can hold."""

import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

from windward.protocol.commands import TriggerDagRun
from windward.store import runs
from windward.store.db import schema

from support import databases
from support.fake_clock import FakeClock
from support.instance import WindwardInstance

pytestmark = pytest.mark.drill

HOUR = 3600
NEW_YORK, ZURICH = "America/New_York", "Europe/Zurich"

#: A schedule, its zone, its first and last day or time, and the local times of its runs.
CHANGES = {
    "gap": ("30 2 * * *", NEW_YORK, (2024, 3, 9), (2024, 3, 12), ["09 02:30", "10 03:30", "11 02:30"]),
    "fold": ("30 1 * * *", NEW_YORK, (2024, 11, 2), (2024, 11, 5), ["02 01:30", "03 01:30", "04 01:30"]),
    "autumn": ("0 7-8 * * *", ZURICH, (2023, 10, 28), (2023, 10, 30), ["28 07:00", "28 08:00", "29 07:00", "29 08:00"]),
    "spring": ("0 7-8 * * *", ZURICH, (2023, 3, 25), (2023, 3, 27), ["25 07:00", "25 08:00", "26 07:00", "26 08:00"]),
    "often": (
        "*/5 * * * *",
        ZURICH,
        (2023, 10, 29, 1),
        (2023, 10, 29, 3, 59),
        [f"29 {hour:02}:{minute:02}" for hour in (1, 2, 2, 3) for minute in range(0, 60, 5)],
    ),
}
TIMETABLES = ("CronTriggerTimetable", "CronDataIntervalTimetable")


@pytest.fixture(scope="module")
def caught_up(tmp_path_factory):
    body = f"""
        import pendulum
        from airflow.timetables.interval import CronDataIntervalTimetable
        from airflow.timetables.trigger import CronTriggerTimetable

        for name, (cron, zone, first, last, _) in {CHANGES}.items():
            for kind in ({", ".join(TIMETABLES)}):
                with DAG(f"{{name}}_{{kind.__name__}}", schedule=kind(cron, timezone=zone), catchup=True,
                         start_date=pendulum.datetime(*first, tz=zone), end_date=pendulum.datetime(*last, tz=zone)):
                    EmptyOperator(task_id="work")
    """
    with WindwardInstance(tmp_path_factory.mktemp("changes")) as windward:
        windward.write_dag("changes.py", body)
        yield windward.start()


@pytest.mark.xdist_group("clock_changes")
@pytest.mark.parametrize("timetable", TIMETABLES)
@pytest.mark.parametrize("name", CHANGES)
def test_a_clock_change_loses_and_doubles_no_run(caught_up, name, timetable):
    _, zone, _, _, expected = CHANGES[name]
    dag_id = f"{name}_{timetable}"

    caught_up.wait(lambda: (dag := caught_up.dag(dag_id)) and dag.last_interval and not dag.next_interval)

    assert [f"{run.logical_date.astimezone(ZoneInfo(zone)):%d %H:%M}" for run in caught_up.runs(dag_id)] == expected


def test_a_wall_clock_that_steps_back_and_forth_doubles_no_run_and_times_out_no_task(tmp_path):
    body = """
        for name, schedule, catchup in (("cron", "@hourly", False), ("delta", timedelta(hours=1), False),
                                        ("catching_up", "@hourly", True)):
            with DAG(name, schedule=schedule, start_date=datetime(2030, 1, 1, 12), catchup=catchup):
                EmptyOperator(task_id="work")

        with DAG("long", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(lambda: (note("long"), pass_gate("long")), task_id="a", execution_timeout=timedelta(minutes=30))()
    """
    clock = FakeClock(tmp_path / "clock", off_by=datetime(2030, 1, 1, 12, 10, tzinfo=UTC).timestamp() - time.time())

    def hours(count):
        return [
            [run.logical_date.hour for run in windward.wait_for_runs(dag_id, count)]
            for dag_id in ("cron", "delta", "catching_up")
        ]

    with WindwardInstance(tmp_path, **clock.environment) as windward:
        windward.write_dag("hourly.py", body)
        windward.start().wait(lambda: windward.notes("long"))
        hours(1)
        clock.step(HOUR)
        hours(2)
        clock.step(-HOUR)
        windward.open_gate("long")
        assert [run.state for run in windward.wait_for_runs("long")] == ["success"]
        windward.stop()
        windward.start().run("dags", "trigger", "long", "-l", "2024-02-01")
        windward.wait_for_runs("long", 2)
        clock.step(2 * HOUR)

        assert hours(3) == [[12, 13, 14]] * 3
        assert len(windward.notes("long")) == 2


def test_a_task_may_run_or_wait_for_its_turn_for_25_hours(tmp_path):
    body = """
        with DAG("patient", schedule="@once", start_date=datetime(2024, 1, 1), max_active_tasks=1):
            @task
            def work(number, ti=None):
                Variable.get("region", default="none")  # By now its supervisor knows that the file has loaded.
                note("began", number)
                while not Path(os.environ["SIGNALS"], "patient.open").exists():  # A gate would give up.
                    time.sleep(0.05)
                ti.xcom_push("region", Variable.get("region", default="none"))

            work.expand(number=[0, 1])
    """
    clock = FakeClock(tmp_path / "clock")
    with WindwardInstance(tmp_path, **clock.environment) as windward:
        windward.write_dag("patient.py", body)
        windward.start().wait(lambda: windward.notes("began"))

        clock.let_pass(25 * HOUR)
        windward.write_dag("later.py", 'dag = DAG("later")')
        windward.wait(lambda: windward.dag("later"))
        assert windward.notes("began") == ["0"]
        windward.open_gate("patient")

        [run] = windward.wait_for_runs("patient")
        assert (run.state, windward.notes("began")) == ("success", ["0", "1"])
        assert run.ended_at - run.started_at > timedelta(hours=25)


@pytest.fixture(scope="module", params=["sqlite", databases.POSTGRES, databases.MYSQL])
def windward(request, tmp_path_factory):
    body = """
        from airflow.exceptions import AirflowRescheduleException

        with DAG("exact"):
            EmptyOperator(task_id="work")

        with DAG("far", schedule="@once", start_date=datetime(2024, 1, 1)):
            @task
            def later(when):
                raise AirflowRescheduleException(datetime.fromisoformat(when))

            later.expand(when=["2038-01-19T03:14:08.000001+00:00", "9000-12-31T23:59:59.999999+00:00"])
    """
    given = {databases.URL_VARIABLE: databases.fresh(request.param)}
    with WindwardInstance(tmp_path_factory.mktemp("times"), **given) as instance:
        instance.write_dag("times.py", body)
        yield instance.start()


def test_a_reschedule_after_2038_is_stored_exactly(windward):
    windward.wait(lambda: [task.state for task, _ in windward.instances("far")] == ["up_for_reschedule"] * 2)

    waits = windward.query(runs.waits, windward.runs("far")[0].id)
    assert sorted(wait.awaited.moment.isoformat() for wait in waits) == [
        "2038-01-19T03:14:08.000001+00:00",
        "9000-12-31T23:59:59.999999+00:00",
    ]


def test_runs_a_microsecond_apart_are_two_and_the_database_rejects_two_of_one_date(windward):
    dates = [datetime(2024, 1, 1, 0, 0, 0, each, UTC) for each in (999_998, 999_999)]
    for number, date in enumerate(dates):
        windward.send(TriggerDagRun(dag_id="exact", run_id=f"run{number}", logical_date=date, keep_microseconds=True))

    assert [run.logical_date for run in windward.wait_for_runs("exact", 2)] == dates
    with pytest.raises(sa.exc.IntegrityError), windward.store.write() as tx:
        tx.execute(schema.run.update().filter_by(run_id="run0").values(logical_date=dates[1]))


@pytest.mark.parametrize("kind", [databases.POSTGRES])
def test_a_command_from_a_machine_whose_clock_is_wrong_is_obeyed(tmp_path, kind):
    with WindwardInstance(tmp_path, **databases.environment(kind)) as windward:
        windward.write_dag("asked.py", 'with DAG("asked"): EmptyOperator(task_id="work")')
        windward.start()

        for count, seconds in enumerate((-300, 300), 1):
            windward.run("dags", "trigger", "asked", **FakeClock(tmp_path / f"clock{count}", seconds).environment)

            assert windward.wait_for_runs("asked", count)[-1].state == "success"
