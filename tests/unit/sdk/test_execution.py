import json
import sys
import time
from datetime import datetime, timedelta
from unittest.mock import Mock

import pytest
from airflow.models import DagBag, DagRun, XCom
from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule
from airflow.utils.session import provide_session

from windward import (
    DAG,
    Asset,
    BaseHook,
    BaseNotifier,
    BaseOperator,
    BashOperator,
    EmptyOperator,
    PythonOperator,
    Variable,
    literal,
    task,
)
from windward.model.errors import WindwardError
from windward.model.states import RunState, RunType
from windward.protocol.jobs import DagCode, RunInfo, RunTask, TaskInfo
from windward.runner.attempt import run_task

DATE = datetime(2024, 3, 1)


def rendered(value, **dag_options):
    seen = []
    with DAG("d", schedule=None, **dag_options) as dag:
        PythonOperator(task_id="a", python_callable=lambda x: seen.append(x), op_args=[value])
    dag.test(DATE)
    return seen[0]


def run(function, **options):
    with DAG("d", schedule=None) as dag:
        task(function, task_id="a", **options)()
    return dag.test(DATE).state


def test_rendering_reaches_into_objects_with_template_fields_but_not_literals(both_dialects):
    class Query:
        template_fields = ("text",)
        text = other = "{{ ds }}"

    query, kept = rendered([Query(), literal("{{ ds }}")])

    assert (query.text, query.other, kept) == ("2024-03-01", "{{ ds }}", "{{ ds }}")


def test_other_delimiters_are_honoured(both_dialects):
    options = {"variable_start_string": "<<", "variable_end_string": ">>"}

    assert rendered("<< ds >> {{ ds }}", jinja_environment_kwargs=options) == "2024-03-01 {{ ds }}"


def test_a_template_file_with_a_bom_and_crlf_runs_like_a_clean_one(both_dialects, tmp_path, capsys):
    (tmp_path / "go.sh").write_bytes("\ufeffecho 안녕 {{ ds }}\r\necho done\r\n".encode())
    with DAG("d", schedule=None) as dag:
        BashOperator(task_id="a", bash_command="go.sh")

    assert dag.test(DATE).state == "success"
    assert "\n안녕 2024-03-01\ndone\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "advice"),
    [("echo {{ ds_nodahs }}", "Did you mean 'ds_nodash'?"), ("./missing.sh", "add a space at its end")],
)
def test_a_template_mistake_names_the_field_and_the_fix(both_dialects, capsys, command, advice):
    with DAG("d", schedule=None) as dag:
        BashOperator(task_id="a", bash_command=command)

    assert dag.test(DATE).state == "failed"
    assert advice in capsys.readouterr().out.partition("the template of bash_command")[2]


def test_a_failure_shows_the_users_own_line_first(both_dialects, capsys):
    def broken():
        import json

        json.loads("nope")

    assert run(broken) == "failed"
    after = capsys.readouterr().out.partition("Failed: JSONDecodeError")[2].splitlines()
    assert (__file__ in after[1], after[2].strip()) == (True, 'json.loads("nope")')


def test_a_clean_exit_succeeds_only_in_airflow_2(both_dialects):
    assert run(lambda: sys.exit(0)) == ("success" if both_dialects.dialect == 2 else "failed")


def test_a_timeout_passes_except_exception_and_calls_on_kill(both_dialects):
    calls = []

    class Stubborn(BaseOperator):
        def execute(self, context):
            while True:
                try:
                    time.sleep(1)
                except Exception:
                    continue

        def on_kill(self):
            calls.append("on_kill")

    with DAG("d", schedule=None) as dag:
        Stubborn(task_id="a", execution_timeout=timedelta(seconds=0.3))

    assert dag.test(DATE).state == "failed"
    assert calls == ["on_kill"]


def test_a_test_run_skips_the_wait_before_a_retry(both_dialects):
    assert run(lambda ti: 1 / (ti.try_number - 1), retries=1, retry_delay=timedelta(days=1)) == "success"


def test_a_test_run_masks_secrets_and_leaves_the_home_untouched(both_dialects, empty_home, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW_CONN_DB", "postgres://me:hunter2@db/x")

    def leak():
        Variable.set("api_key", "swordfish")
        print(BaseHook.get_connection("db").password, Variable.get("api_key"))

    assert run(leak) == "success"
    assert "*** ***" in capsys.readouterr().out
    assert not empty_home.exists()


def test_a_missing_connection_names_the_nearest(both_dialects, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", "postgres://db")

    assert run(lambda: BaseHook.get_connection("warehous")) == "failed"
    assert "Did you mean 'warehouse'?" in capsys.readouterr().out


def test_a_failing_callback_changes_nothing_and_the_next_is_called(both_dialects):
    seen = []

    assert run(lambda: None, on_success_callback=[lambda _: 1 / 0, lambda c: seen.append(c["ti"].state)]) == "success"
    assert seen == ["success"]


def test_an_async_function_is_awaited(both_dialects):
    seen = []

    async def later(ds):
        seen.append(ds)

    assert (run(later), seen) == ("success", ["2024-03-01"])


def test_results_can_be_zipped_and_concatenated_with_plain_lists(both_dialects):
    seen = {}

    @task
    def note(value, ti=None):
        seen.setdefault(ti.task_id, []).append(value)

    with DAG("d", schedule=None) as dag:
        letters = task(lambda: ["a", "b"], task_id="letters")()
        note.override(task_id="zip").expand(value=letters.zip([1, 2, 3]))
        note.override(task_id="concat").expand(value=letters.concat(["c"]))
        note.override(task_id="whole")(letters.zip([1], fillvalue=0))
        with pytest.raises(TypeError, match="not a str"):
            letters.zip("ab")
        with pytest.raises(TypeError, match="cannot hold a task's result"):
            letters.concat([letters])
    dag.test()

    assert seen == {"zip": [("a", 1), ("b", 2)], "concat": ["a", "b", "c"], "whole": [[("a", 1), ("b", 0)]]}


@pytest.mark.parametrize("kind", ["Asset", "Dataset"])
def test_a_template_can_name_an_asset(both_dialects, kind):
    seen, orders = [], Asset("s3://shop/orders")

    with DAG("d", schedule=None) as dag:
        emit = task(lambda outlet_events: outlet_events[orders].extra.update(rows=3), task_id="emit", outlets=orders)
        read = task(lambda text: seen.append(text), task_id="read", inlets=orders)
        emit() >> read(f"{{{{ inlet_events[{kind}('s3://shop/orders')][-1].extra.rows }}}}")
    dag.test()

    assert seen == ["3"]


def test_a_task_cannot_set_the_xcom_of_another(airflow3, capsys):
    with DAG("d") as dag:
        task(lambda run_id: XCom.set("k", 1, task_id="other", dag_id="d", run_id=run_id), task_id="a")()

    assert dag.test().state == "failed"
    assert "only the XComs of its own instance" in capsys.readouterr().out


def test_a_command_whose_output_is_made_a_dict_can_have_multiple_outputs(airflow3):
    seen = []

    with DAG("d") as dag:
        made = task.bash(
            lambda: """echo '{"rows": 3}'""", task_id="a", multiple_outputs=True, output_processor=json.loads
        )
        task(lambda rows: seen.append(rows), task_id="b")(made()["rows"])
    dag.test()

    assert seen == [3]


def test_a_function_that_wants_a_date_is_told_when_its_run_has_none(airflow3):
    with DAG("d") as dag:
        task(lambda ds: None, task_id="parameter")()
        task(lambda **context: context["logical_date"], task_id="key")()
        task(lambda: {}["other"], task_id="other")()
    run = RunInfo(
        **dict.fromkeys(("logical_date", "interval_start", "interval_end")),
        **dict.fromkeys(("run_after", "queued_at"), DATE),
        dag_id="d",
        run_id="r",
        run_type=RunType.MANUAL,
        dialect=dag.dialect,
        state=RunState.RUNNING,
    )

    def fix(task_id):
        info = TaskInfo(task_id=task_id, try_number=1, max_tries=0)
        return run_task(RunTask(id="", code=DagCode(path=""), log="", run=run, task=info), dag, Mock()).failure.fix

    assert ["no logical date" in fix(each) for each in dag.task_ids] == [True, True, False]


def test_a_log_url_selects_the_instance_of_a_mapped_task(airflow3):
    urls = []
    with DAG("d") as dag:
        task(lambda ti: urls.append(ti.log_url), task_id="one")()
        task(lambda x, ti: urls.append(ti.log_url), task_id="each").expand(x=[5, 6])
    dag.test(DATE)

    assert sorted(url.partition("&")[2] for url in urls) == [
        "task=each&map=0&tab=logs",
        "task=each&map=1&tab=logs",
        "task=one&tab=logs",
    ]


def test_one_notifier_is_rendered_anew_for_each_task(both_dialects):
    sent = []

    class Note(BaseNotifier):
        template_fields = ("text",)
        text = "{{ ti.task_id }}"

        def notify(self, context):
            sent.append(self.text)

    with DAG("d", schedule=None, default_args={"on_success_callback": Note()}) as dag:
        EmptyOperator(task_id="a") >> EmptyOperator(task_id="b")
    dag.test(DATE)

    assert sent == ["a", "b"]


def test_a_retry_policy_can_forgo_retries(airflow3):
    tries = []
    policy = ExceptionRetryPolicy([RetryRule("builtins.ZeroDivisionError", RetryAction.FAIL)])
    with DAG("d") as dag:
        task(lambda ti: tries.append(ti.try_number) or 1 / 0, task_id="a", retries=3, retry_policy=policy)()

    assert (dag.test(DATE).state, tries) == ("failed", [1])


def test_a_mapped_result_is_data_and_not_a_template(both_dialects):
    seen = []
    with DAG("d", schedule=None) as dag:
        source = task(lambda: ["{{ ds }}"], task_id="source")()
        task(lambda a, b: seen.append((a, b)), task_id="each").expand(a=source, b=["{{ ds }}"])
    dag.test(DATE)

    assert seen == [("{{ ds }}", "2024-03-01")]


def test_a_list_past_the_map_limit_fails_with_the_limit_named(both_dialects, capsys):
    with DAG("d", schedule=None) as dag:
        task(lambda x: x, task_id="each").expand(x=task(lambda: [0] * 1025, task_id="source")())

    assert dag.test(DATE).state == "failed"
    assert "1,025 items, and [core] max_map_length is 1024" in capsys.readouterr().out


def test_reads_work_with_a_session_and_raw_queries_say_what_to_write(airflow2):
    seen = []

    @provide_session
    def look(dag_run, session=None):
        seen.append([run.run_id for run in DagRun.find("d", session=session)] == [dag_run.run_id])
        seen.append([(ti.task_id, ti.state) for ti in dag_run.get_task_instances(session=session)])
        with pytest.raises(WindwardError, match=r"Read with DagRun\.find"):
            session.query(DagRun)

    with DAG("d", schedule=None) as dag:
        task(look)()

    assert dag.test(DATE).state == "success"
    assert seen == [True, [("look", "running")]]


def test_a_dag_bag_loads_a_folder_and_keeps_errors_by_file(empty_home, tmp_path):
    (tmp_path / "good.py").write_text("from airflow.sdk import DAG\nwith DAG('good'): pass")
    (tmp_path / "bad.py").write_text("from airflow.models import DagTag\nDagTag(name='a')")

    bag = DagBag(tmp_path, include_examples=False)

    assert (bag.dag_ids, bag.get_dag("good").catchup) == (["good"], False)
    assert (
        "line 2: WindwardError: Airflow's table DagTag is not supported" in bag.import_errors[str(tmp_path / "bad.py")]
    )
