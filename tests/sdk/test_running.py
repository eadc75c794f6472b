import sys
import time
from datetime import datetime, timedelta

import pytest

from windward import DAG, BaseHook, BaseOperator, BashOperator, PythonOperator, Variable, literal, task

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


def test_rendering_reaches_into_objects_with_template_fields_but_not_literals(either):
    class Query:
        template_fields = ("text",)
        text = other = "{{ ds }}"

    query, kept = rendered([Query(), literal("{{ ds }}")])

    assert (query.text, query.other, kept) == ("2024-03-01", "{{ ds }}", "{{ ds }}")


def test_other_delimiters_are_honoured(either):
    options = {"variable_start_string": "<<", "variable_end_string": ">>"}

    assert rendered("<< ds >> {{ ds }}", jinja_environment_kwargs=options) == "2024-03-01 {{ ds }}"


def test_a_template_file_with_a_bom_and_crlf_runs_like_a_clean_one(either, tmp_path, capsys):
    (tmp_path / "go.sh").write_bytes("\ufeffecho 안녕 {{ ds }}\r\necho done\r\n".encode())
    with DAG("d", schedule=None) as dag:
        BashOperator(task_id="a", bash_command="go.sh")

    assert dag.test(DATE).state == "success"
    assert "\n안녕 2024-03-01\ndone\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "advice"),
    [("echo {{ ds_nodahs }}", "Did you mean 'ds_nodash'?"), ("./missing.sh", "add a space at its end")],
)
def test_a_template_mistake_names_the_field_and_the_fix(either, capsys, command, advice):
    with DAG("d", schedule=None) as dag:
        BashOperator(task_id="a", bash_command=command)

    assert dag.test(DATE).state == "failed"
    assert advice in capsys.readouterr().out.partition("the template of bash_command")[2]


def test_a_failure_shows_the_users_own_line_first(either, capsys):
    def broken():
        import json

        json.loads("nope")

    assert run(broken) == "failed"
    after = capsys.readouterr().out.partition("Failed: JSONDecodeError")[2].splitlines()
    assert (__file__ in after[1], after[2].strip()) == (True, 'json.loads("nope")')


def test_a_clean_exit_succeeds_only_in_airflow_2(either):
    assert run(lambda: sys.exit(0)) == ("success" if either.dialect == 2 else "failed")


def test_a_timeout_passes_except_exception_and_calls_on_kill(either):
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


def test_a_test_run_skips_the_wait_before_a_retry(either):
    assert run(lambda ti: 1 / (ti.try_number - 1), retries=1, retry_delay=timedelta(days=1)) == "success"


def test_a_test_run_masks_secrets_and_leaves_the_home_untouched(either, own_home, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW_CONN_DB", "postgres://me:hunter2@db/x")

    def leak():
        Variable.set("api_key", "swordfish")
        print(BaseHook.get_connection("db").password, Variable.get("api_key"))

    assert run(leak) == "success"
    assert "*** ***" in capsys.readouterr().out
    assert not own_home.exists()


def test_a_missing_connection_names_the_nearest(either, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", "postgres://db")

    assert run(lambda: BaseHook.get_connection("warehous")) == "failed"
    assert "Did you mean 'warehouse'?" in capsys.readouterr().out


def test_a_failing_callback_changes_nothing_and_the_next_is_called(either):
    seen = []

    assert run(lambda: None, on_success_callback=[lambda _: 1 / 0, lambda c: seen.append(c["ti"].state)]) == "success"
    assert seen == ["success"]


def test_an_async_function_is_awaited(either):
    seen = []

    async def later(ds):
        seen.append(ds)

    assert (run(later), seen) == ("success", ["2024-03-01"])
