"""Why, clear, mark and backfill, as someone on call types them."""

import pytest

ETL = """
with DAG("etl", start_date=datetime(2024, 1, 1), schedule="@daily", catchup=False, is_paused_upon_creation=True):
    @task
    def extract(ds=None):
        note("extract", ds)

    @task
    def clean():
        if not Path(os.environ["SIGNALS"], "fixed.open").exists():
            raise ValueError("no such column")

    @task(outlets=[Asset("s3://orders")])
    def load(ds=None):
        note("load", ds)

    extract() >> clean() >> load()

with DAG("report", schedule=[Asset("s3://orders"), Asset("s3://prices")]):
    EmptyOperator(task_id="send")
"""
THREE_DAYS = ("-s", "2024-03-01", "-e", "2024-03-03")


@pytest.fixture
def etl(windward):
    windward.write_dag("etl.py", ETL)
    return windward


def test_a_failed_backfill_is_explained_and_fixed_with_no_server(etl):
    failed = etl.run("dags", "backfill", "etl", *THREE_DAYS, status=1)
    assert "3 of 3 failed" in failed.stdout

    causes = etl.rows("why", "etl", "load", "2024-03-02")
    assert [(cause["task_id"], cause["state"]) for cause in causes] == [
        ("load", "upstream_failed"),
        ("clean", "failed"),
    ]
    assert "no such column" in causes[-1]["failure"]
    assert "ValueError: no such column" in etl.run("why", "etl", "2024-03-02").stdout

    assert "had failed before" in etl.run("dags", "backfill", "etl", *THREE_DAYS, status=1).stderr
    etl.open_gate("fixed")
    assert "3 of 3 succeeded" in etl.run("dags", "backfill", "etl", *THREE_DAYS, "--rerun-failed-tasks").stdout
    assert sorted(etl.notes("extract")) == sorted(etl.notes("load")) == ["2024-03-01", "2024-03-02", "2024-03-03"]
    assert "1 of 2, waiting for s3://prices" in etl.run("why", "report").stdout


def test_clear_shows_its_plan_and_keeps_the_earlier_attempt(etl):
    etl.write_dag("etl.py", ETL.replace('"@daily"', "None").replace("creation=True", "creation=False"))
    etl.start().run("dags", "trigger", "etl", "-r", "one")
    etl.wait_for_runs("etl")
    clear = ("tasks", "clear", "etl", "-T", "clean", "--downstream")

    preview = etl.run(*clear, "--dry-run")
    assert "clean, load" in preview.stdout
    assert "can trigger: report" in preview.stderr
    assert "Add --yes" in etl.run(*clear, status=1).stderr
    assert etl.tasks("etl")["clean"].state == "failed"

    etl.open_gate("fixed")
    etl.run(*clear, "--yes")

    assert etl.wait_for_runs("etl")[0].state == "success"
    assert [attempt.state for attempt in etl.attempts("etl", "clean")] == ["failed", "success"]
    assert len(etl.notes("extract")) == 1
    assert "no such column" in etl.run("tasks", "logs", "etl", "clean", "--try", "1").stdout


def test_marking_a_failure_as_success_lets_the_rest_run(etl):
    etl.write_dag("etl.py", ETL.replace('"@daily"', "None").replace("creation=True", "creation=False"))
    etl.start().run("dags", "trigger", "etl", "-r", "one", "-l", "2024-03-01")
    etl.wait_for_runs("etl")

    (planned,) = etl.rows("tasks", "mark", "etl", "success", "--run", "one", "--task", "clean", "--yes")

    assert (planned["tasks"], planned["unblocked"]) == (["clean"], ["load"])
    assert etl.wait_for_runs("etl")[0].state == "success"
    etl.run("dags", "mark", "etl", "failed", "--run", "2024-03-01", "--yes")
    assert etl.runs("etl")[0].state == "failed"


def test_previews_and_mistakes_change_nothing(etl):
    create = ("backfill", "create", "--dag-id", "etl", "--from-date", "2024-03-01", "--to-date")

    assert [run["tasks"] for run in etl.rows(*create, "2024-03-02", "-t", "clean", "-n")] == [["extract", "clean"]] * 2
    assert [run["state"] for run in etl.rows("dags", "unpause", "etl", "--dry-run")] == ["new"]
    assert "reversed" in etl.error_of(*create, "2024-02-01")
    assert "Did you mean 'clean'" in etl.error_of("why", "etl", "claen")
    assert "Select the runs to mark" in etl.error_of("tasks", "mark", "etl", "success", "--yes")
    assert "There is no backfill 7" in etl.error_of("backfill", "cancel", "7")
    assert "windward dags unpause etl" in etl.run("why", "etl").stdout
    assert etl.runs("etl") == []


def test_a_dag_with_its_own_timetable_is_backfilled(windward):
    windward.write_dag(
        "own.py",
        """
        from airflow.timetables.base import DagRunInfo, DataInterval, Timetable

        class EveryOtherDay(Timetable):
            def infer_manual_data_interval(self, *, run_after):
                return DataInterval(run_after, run_after)

            def next_dagrun_info(self, *, last_automated_data_interval, restriction):
                last = last_automated_data_interval
                start = last.end if last else restriction.earliest
                beyond = restriction.latest and start > restriction.latest
                return None if beyond else DagRunInfo.interval(start, start + timedelta(days=2))

        with DAG("own", start_date=datetime(2024, 1, 1), schedule=EveryOtherDay(), is_paused_upon_creation=True):
            task(lambda ds=None: note("dates", ds), task_id="tell")()
        """,
    )

    windward.run("dags", "backfill", "own", *THREE_DAYS)

    assert sorted(windward.notes("dates")) == ["2024-03-01", "2024-03-03"]


def test_the_preview_of_an_unpause_says_when_the_dag_cannot_run(windward):
    body = "dag = DAG('gone', schedule='@daily', start_date=datetime(2024, 1, 1), is_paused_upon_creation=True)"
    windward.write_dag("gone.py", body)
    windward.start().wait(lambda: windward.dag("gone"))
    windward.write_dag("gone.py", f"{body}; raise KeyError")
    windward.wait(lambda: windward.dag("gone").problem)

    assert "gets no runs for now, since its file does not load" in windward.run("dags", "unpause", "gone", "-n").stderr


def test_unpausing_a_dag_with_a_custom_timetable_lists_every_run_and_can_skip_them(windward):
    windward.write_dag(
        "own.py",
        """
        from airflow.timetables.interval import CronDataIntervalTimetable

        class Daily(CronDataIntervalTimetable):
            def next_dagrun_info(self, **arguments):
                return super().next_dagrun_info(**arguments)

        dates = dict(start_date=datetime(2024, 1, 1), end_date=datetime(2024, 9, 18), catchup=True)
        with DAG("own", schedule=Daily("0 0 * * *", "UTC"), is_paused_upon_creation=True, **dates):
            EmptyOperator(task_id="nothing")
        """,
    )

    assert len(windward.rows("dags", "unpause", "own", "--dry-run")) == 262
    windward.run("dags", "unpause", "own", "--catch-up", "latest")

    assert [str(run.logical_date.date()) for run in windward.runs("own")] == ["2024-09-18"]
