"""`dags test`, `tasks test`, `dag.test()` and `dag.cli()`: no server and no set-up."""

PIPELINE = """
with DAG("pipeline", params={"factor": 2}) as dag:

    @task(retries=1, retry_delay=timedelta(days=1))
    def extract(ti=None):
        assert ti.try_number > 1
        return 21

    @task
    def load(number, params=None):
        print("loaded", 84 // params["factor"], "of", number)

    load(extract()) >> BashOperator(task_id="announce", bash_command="echo done with {{ ds }}")
"""


def test_a_file_runs_with_progress_and_a_summary_and_leaves_no_home(windward):
    file = windward.write_dag("pipeline.py", PIPELINE)

    shown = windward.run("dags", "test", file, "2024-05-06").stdout

    assert "--> extract (try 2)" in shown
    assert "loaded 42 of 21" in shown
    assert shown.endswith("pipeline: success (3 success)\n")
    assert not windward.home.exists()


def test_a_failed_run_ends_with_its_cause_and_status_1(windward):
    windward.write_dag("pipeline.py", PIPELINE)

    shown = windward.run("dags", "test", "pipeline", "-c", '{"factor": 0}', status=1).stdout

    summary = shown[shown.index("pipeline: failed") :]
    assert "load: ZeroDivisionError" in summary
    assert "pipeline.py, line 11" in summary
    assert windward.runs("pipeline") == []


def test_a_dry_run_renders_a_task_and_does_not_run_it(windward):
    windward.write("day.sh", "echo {{ ds }} >> $SIGNALS/ran.notes")
    windward.write_dag("dry.py", 'with DAG("dry"): BashOperator(task_id="day", bash_command="day.sh")')

    assert "echo 2024-05-06" in windward.run("tasks", "test", "dry", "day", "2024-05-06", "--dry-run").stdout
    assert windward.notes("ran") == []
    windward.run("tasks", "test", "dry", "day", "2024-05-07")
    assert windward.notes("ran") == ["2024-05-07"]


def test_a_test_reads_the_homes_variables_masks_them_and_writes_none_back(windward):
    file = windward.write_dag(
        "vault.py",
        """
        with DAG("vault"):
            @task
            def use():
                note("token", Variable.get("api_token"))
                print("the token is", Variable.get("api_token"))
                Variable.set("api_token", "replaced")
            use()
        """,
    )
    windward.run("variables", "set", "api_token", "open-sesame")

    assert "the token is ***" in windward.run("dags", "test", file).stdout
    assert windward.notes("token") == ["open-sesame"]
    assert windward.run("variables", "get", "api_token").stdout == "open-sesame\n"


def test_a_plain_script_can_test_its_dag(windward):
    file = windward.write_dag("script.py", PIPELINE + 'if __name__ == "__main__": print("ended in", dag.test().state)')

    shown = windward.python(file).stdout

    assert "loaded 42 of 21" in shown
    assert shown.endswith("ended in success\n")


def test_a_plain_script_can_be_its_own_command(windward):
    file = windward.write_dag("elsewhere/script.py", PIPELINE + 'if __name__ == "__main__": dag.cli()')
    beside = {"PYTHONPATH": str(windward.folder)}

    assert windward.python(file, "tasks", "list", **beside).stdout.split() == ["announce", "extract", "load"]
    assert "pipeline" in windward.python(file, "dags", "list", **beside).stdout
    assert "for 2024-05-06" in windward.python(file, "dags", "test", "2024-05-06", **beside).stdout


def test_a_task_that_exits_the_process_has_failed_whatever_its_status(windward):
    windward.write_dag(
        "quits.py",
        """
        import contextlib, os, threading

        def hidden():
            with contextlib.suppress(BaseException):
                os._exit(0)

        def in_a_thread():
            thread = threading.Thread(target=os._exit, args=[0])
            thread.start()
            thread.join()

        def in_a_fork():
            assert os.waitpid(os.fork() or os._exit(0), 0)[1] == 0

        with DAG("quits"):
            for function in (hidden, in_a_thread, in_a_fork):
                task(function)()
            task(lambda: os._exit(0), task_id="plain")()
        """,
    )

    for name in ("plain", "hidden", "in_a_thread"):
        shown = windward.run("tasks", "test", "quits", name, status=1)
        assert "os._exit(0) was called" in shown.stdout + shown.stderr
    windward.run("tasks", "test", "quits", "in_a_fork")


def test_a_task_tested_for_a_run_gets_the_context_that_it_had_in_that_run(windward):
    windward.write_dag(
        "context.py",
        """
        from datetime import UTC
        from airflow.timetables.interval import CronDataIntervalTimetable
        orders = Asset("s3://shop/orders")

        @task(inlets=[orders])
        def look(**context):
            names = "run_id logical_date data_interval_start data_interval_end prev_data_interval_end_success"
            run = context["dag_run"]
            note(run.dag_id, [
                [str(context.get(name)) for name in names.split()],
                [run.run_type, run.run_after, run.start_date, run.get_task_instance("emit").state],
                [event.extra for event in context["triggering_asset_events"][orders]],
                context["ti"].xcom_pull("emit", include_prior_dates=True),
            ])

        @task
        def emit(outlet_events=None, run_id=None):
            outlet_events[orders].extra = {"of": run_id}
            return run_id

        dates = {"start_date": datetime(2024, 1, 1, tzinfo=UTC), "end_date": datetime(2024, 1, 2, tzinfo=UTC)}
        daily = CronDataIntervalTimetable("@daily", timezone="UTC")
        with DAG("daily", schedule=daily, catchup=True, max_active_runs=1, **dates):
            emit.override(outlets=[orders])() >> look()
        with DAG("consumer", schedule=[orders], max_active_runs=1):
            emit() >> look()
        """,
    )
    windward.start()
    scheduled = max(windward.wait_for_runs("daily", 2), key=lambda run: run.logical_date)
    windward.wait(lambda: any(run.ended_at for run in windward.runs("consumer")))
    windward.stop()
    by_event = min(windward.runs("consumer"), key=lambda run: run.id)

    for run in (scheduled, by_event):
        windward.run("tasks", "test", run.dag_id, "look", run.run_id)

        *real, tested = windward.notes(run.dag_id)
        assert tested == next(line for line in real if line.startswith(f"[['{run.run_id}'"))
    assert "'None'" in tested
    assert "{'of': 'scheduled__2024-01-0" in tested


def test_an_executor_that_is_not_configured_is_an_import_error_but_a_test_runs_the_task(windward):
    file = windward.write_dag(
        "pods.py", 'with DAG("pods"): task(lambda: note("ran"), task_id="t", executor="KubernetesExecutor")()'
    )

    windward.run("dags", "test", file)
    windward.run("tasks", "test", "pods", "t")

    [error] = windward.import_errors().values()
    assert "has executor='KubernetesExecutor', but [core] executor is 'LocalExecutor'" in str(error)
    assert (len(windward.notes("ran")), windward.dag("pods")) == (2, None)
