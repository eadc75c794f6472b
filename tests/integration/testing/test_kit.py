import os
import sys
import textwrap
from datetime import UTC, date, datetime

import pytest

from windward import DAG, Connection, Variable, task
from windward.model.errors import WindwardError
from windward.testing import Event, Fail, Kit, Return, Skip

from support.instance import PRELUDE, WindwardInstance

IMPORTS = PRELUDE.partition("; from signals")[0]
SENSORS = """
import asyncio
from airflow.sdk import BaseOperator, BaseSensorOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.providers.standard.triggers.file import FileTrigger
from airflow.triggers.base import BaseTrigger, TriggerEvent

class Never(BaseSensorOperator):
    def poke(self, context):
        return False

class Slow(BaseTrigger):
    def serialize(self):
        return f"{__name__}.Slow", {}
    async def run(self):
        for _ in range(3):
            await asyncio.sleep(3600)
        print("three hours on", await asyncio.wait_for(asyncio.to_thread(sum, range(10**6)), 600))
        yield TriggerEvent("done")

class Defers(BaseOperator):
    def __init__(self, trigger, limit=None, **kwargs):
        super().__init__(**kwargs)
        self.trigger, self.limit = trigger, limit
    def execute(self, context):
        self.defer(trigger=self.trigger, method_name="back", timeout=self.limit)
    def back(self, context, event):
        return event
"""

MAPPED = """
with DAG("sums"):
    @task
    def numbers(): return [1, 2]
    @task
    def square(x): return x * x
    @task(trigger_rule="all_done")
    def total(squares): return sum(squares)
    total(square.expand(x=numbers()))
"""


@pytest.fixture
def write(tmp_path):
    def write(body, name="dag.py", prelude=IMPORTS):
        (path := tmp_path / "dags" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(f"{prelude}\n{textwrap.dedent(body)}")
        return path

    return write


def waiting(body):
    return f'{SENSORS}\nwith DAG("waits"):\n    {body}'


def test_an_installed_windward_gives_pytest_the_fixture_and_leaves_the_home_alone(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        windward.run("variables", "set", "region", "from the home")
        windward.write_dag("report.py", "with DAG('report'): task(lambda: Variable.get('region', None), task_id='t')()")
        (tmp_path / "test_report.py").write_text(
            textwrap.dedent("""
                import sys

                def test_it_costs_nothing_until_it_is_asked_for():
                    ours = {name[9:] for name in sys.modules if name.startswith("windward.")}
                    assert ours == {"model", "model.version", "testing", "testing.plugin"}

                def test_the_home_is_not_read(dag_kit):
                    run = dag_kit.run("dags/report.py")
                    assert (run.state, run["t"].result) == ("success", None)

                def test_later_imports_leave_no_cache_there():
                    import later
            """)
        )
        (tmp_path / "later.py").touch()
        before = {path: path.stat().st_mtime_ns for path in windward.home.rglob("*")}

        assert "3 passed" in windward.python("-m", "pytest", "test_report.py").stdout
        assert {path: path.stat().st_mtime_ns for path in windward.home.rglob("*")} == before


def test_a_dag_object_runs_with_conf_and_a_date(dag_kit):
    with DAG("greet", params={"name": "nobody"}) as dag:
        task(lambda text: text, task_id="say")("{{ params.name }} on {{ ds }}")

    run = dag_kit.run(dag, logical_date=date(2024, 5, 6), conf={"name": "Ada"})

    assert run["say"].result == "Ada on 2024-05-06"
    assert list(run["say"].rendered["op_args"]) == ["Ada on 2024-05-06"]
    assert dag_kit.run(dag, replace={"say": 1})["say"].result == 1
    assert dag_kit.run(dag)["say"].result.startswith("nobody")


@pytest.mark.parametrize(("schedule", "module", "end"), [("schedule_interval", "", 7), ("schedule", ".sdk", 6)])
def test_a_date_of_the_schedule_has_its_dialects_interval(dag_kit, write, schedule, module, end):
    body = f"dag = DAG('d', {schedule}='@daily', start_date=datetime(2024, 1, 1))"
    path = write(body, prelude=f"from datetime import datetime; from airflow{module} import DAG")

    run = dag_kit.run(path, "d", logical_date="2024-05-06")

    assert (run.data_interval_start, run.data_interval_end) == tuple(datetime(2024, 5, d, tzinfo=UTC) for d in (6, end))


def test_variables_and_connections_reach_the_import_and_beat_the_environment(write, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TABLES", '["from the shell"]')
    write("TABLES = Variable.get('tables', deserialize_json=True)", "shared/names.py")
    path = write("""
        from shared.names import TABLES
        HOSTS = [BaseHook.get_connection(name).host for name in "abc"]
        with DAG("copy"):
            for table in TABLES:
                BashOperator(task_id=table, bash_command=f"echo {' '.join(HOSTS)} {{{{ conn.a.password }}}}")
    """)
    connections = {"a": "http://me:hunter22@one", "b": {"host": "two"}, "c": Connection(host="three")}
    before = dict(os.environ), sys.path.copy()

    for tables in (["x", "y"], ["z"]):
        with Kit() as kit:
            run = kit.run(path, variables={"tables": tables}, connections=connections)
        assert list(run.states) == tables

    assert run["z"].rendered["bash_command"] == "echo one two three hunter22"
    assert "one two three ***" in run["z"].log
    assert (dict(os.environ), sys.path) == before
    assert not kit.home.exists()


def test_the_test_itself_reads_what_a_task_stored(dag_kit, write):
    dag_kit.run(write("with DAG('d'): task(lambda: Variable.set('mark', 7), task_id='t')()"))
    assert Variable.get("mark") == "7"


def test_mapped_tasks_are_replaced_all_at_once_or_singly(dag_kit, write):
    replace = {"numbers": [1, 2, 3, 4], "square": lambda x: -x, "square[1]": Skip(), "square[2]": ValueError("no")}

    run = dag_kit.run(write(MAPPED), replace=replace)

    assert [each.state for each in run.mapped("square")] == ["success", "skipped", "failed", "success"]
    assert run["square[3]"].result == -4
    assert run["total"].result == -5
    assert "square[2]: ValueError('no')" in repr(run)


def test_a_function_takes_arguments_that_were_given_by_position(dag_kit, write):
    run = dag_kit.run(write(MAPPED), replace={"total": lambda squares, ti: Return(max(squares), {"by": ti.task_id})})
    assert run["total"].xcoms == {"return_value": 4, "by": "total"}


def test_a_replaced_branch_chooses_and_an_empty_task_can_fail(dag_kit, write):
    path = write("""
        with DAG("d"):
            left, right, last = (EmptyOperator(task_id=name) for name in ("left", "right", "last"))
            task.branch(lambda: "left", task_id="pick")() >> [left, right]
            task.short_circuit(lambda: True, task_id="gate")() >> last
    """)

    run = dag_kit.run(path, replace={"pick": "right", "right": Fail, "gate": False})

    assert [run[name].state for name in ("left", "right", "last")] == ["skipped", "failed", "skipped"]


def test_only_a_task_that_succeeds_emits_events(dag_kit, write):
    path = write("""
        with DAG("d"):
            @task(outlets=[Asset("s3://b/one")], on_success_callback=lambda _: print("called back"))
            def real(outlet_events): outlet_events[Asset("s3://b/one")].extra = {"rows": 3}
            real()
            for name in ("two", "three"):
                BashOperator(task_id=name, bash_command="false", outlets=[Asset(f"s3://b/{name}")])
    """)

    run = dag_kit.run(path, replace={"two": None})

    assert run.events == [Event("s3://b/one", "s3://b/one", {"rows": 3}, "real"), Event(*["s3://b/two"] * 2, {}, "two")]
    assert run["real"].log == "called back\n"


def test_a_consumer_with_conditions_is_run_like_any_dag(dag_kit, write):
    path = write("""
        orders = Asset("file:///nowhere/orders")
        with DAG("d", schedule=orders.watched().changed().after_run()):
            BashOperator(task_id="t", bash_command="true", outlets=[orders])
    """)

    run = dag_kit.run(path)

    assert (run.state, len(run.events), run.triggered) == ("success", 1, [])


def test_retries_wait_in_skipped_time(dag_kit, write):
    path = write(waiting("BashOperator(task_id='t', bash_command='false', retries=3, retry_delay=timedelta(days=1))"))
    then = lambda ti: (ti.start_date - datetime.now(UTC)).total_seconds() / 86400  # noqa: E731

    run = dag_kit.run(path, replace={"t": Fail("down", times=2, then=then)})

    assert (run["t"].tries, round(run["t"].result), run["t"].error) == (3, 2, None)
    assert run["t"].log.count("Failed: AirflowException: down") == 2


@pytest.mark.parametrize(
    "sensor",
    [
        "PythonSensor(task_id='t', python_callable=[1, 0, 0].pop, poke_interval=3600)",
        "PythonSensor(task_id='t', python_callable=[1, 0, 0].pop, poke_interval=3600, mode='reschedule')",
        "WaitSensor(task_id='t', time_to_wait=timedelta(days=2))",
        "WaitSensor(task_id='t', time_to_wait=timedelta(days=2), deferrable=True)",
        "Defers(trigger=Slow(), limit=timedelta(hours=4), task_id='t')",
    ],
)
def test_a_sensor_succeeds_without_real_time(dag_kit, write, sensor):
    run = dag_kit.run(write(waiting(sensor)))

    assert run.state == "success"
    assert ("three hours on" in run["t"].log) == ("Slow" in sensor)


@pytest.mark.parametrize(
    ("sensor", "error"),
    [
        ("Never(task_id='t')", "timeout of 604800 s"),
        ("Never(task_id='t', mode='reschedule')", "timeout of 604800 s"),
        ("Never(task_id='t', execution_timeout=timedelta(hours=1))", "execution_timeout"),
        ("Never(task_id='t', timeout=float('inf'))", "the test gave up"),
        ("ExternalTaskSensor(task_id='t', external_dag_id='elsewhere')", "timeout of 604800 s"),
        ("Defers(trigger=Slow(), limit=timedelta(hours=2), task_id='t')", "did not fire within"),
        ("Defers(trigger=FileTrigger(__file__ + '.never'), task_id='t')", "the test gave up"),
    ],
)
def test_a_wait_that_never_ends_fails_without_real_time(dag_kit, write, sensor, error):
    run = dag_kit.run(write(waiting(sensor)))

    assert run["t"].state == "failed"
    assert error in str(run["t"].error)


def test_a_sensor_sees_an_earlier_run_of_the_test(dag_kit, write):
    dag_kit.run(write(MAPPED, "sums.py"), logical_date="2024-05-06")
    path = write(waiting("ExternalTaskSensor(task_id='t', external_dag_id='sums', external_task_id='total')"))

    assert dag_kit.run(path, logical_date="2024-05-06").state == "success"


def test_a_triggered_dag_runs_too_and_can_have_its_tasks_replaced(dag_kit, write):
    write(MAPPED, "team/sums.py")
    trigger = "TriggerDagRunOperator(task_id='t', trigger_dag_id='sums', conf={'a': 1}, wait_for_completion=True)"

    run = dag_kit.run(write(waiting(trigger)), replace={"sums:numbers": [3]})

    assert run.state == "success"
    assert [(each.dag_id, each.conf, each["total"].result) for each in run.triggered] == [("sums", {"a": 1}, 9)]


def test_a_cycle_of_triggers_ends(dag_kit, write):
    run = dag_kit.run(write(waiting("TriggerDagRunOperator(task_id='t', trigger_dag_id='waits')")))

    assert [each.state for each in run.triggered] == ["success"] * 8 + ["failed"]
    assert "Name 'waits:t' in replace=" in str(run.triggered[-1]["t"].error)


def test_a_failed_run_holds_up_a_task_that_depends_on_the_past(dag_kit, write):
    path = write("""
        with DAG("d", schedule="@daily", start_date=datetime(2024, 1, 1)):
            EmptyOperator(task_id="t", depends_on_past=True, outlets=[Asset("s3://b/one")])
    """)

    assert [event.uri for event in dag_kit.run(path, logical_date="2024-05-05").events] == ["s3://b/one"]
    dag_kit.run(path, logical_date="2024-05-06", replace={"t": Fail()})

    assert "2024-05-06" in dag_kit.run(path, logical_date="2024-05-07")["t"].reason


def test_a_question_without_a_default_is_left_waiting_and_holds_up_no_later_run(dag_kit, write):
    path = write("""
        from airflow.providers.standard.operators.hitl import ApprovalOperator
        with DAG("d", max_active_runs=1):
            ApprovalOperator(task_id="ask", subject="Ship it?")
    """)

    run = dag_kit.run(path, logical_date="2024-05-06")

    assert (run.state, run["ask"].state) == ("running", "awaiting_input")
    assert "Ship it?" in run["ask"].reason
    assert dag_kit.run(path, logical_date="2024-05-07", replace={"ask": None}).state == "success"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda kit, path: kit.run(path, replace={"sqare": 1}), "no task 'sqare'. Did you mean 'square'"),
        (lambda kit, path: kit.run(path)["totl"], "no task 'totl'. Did you mean 'total'"),
        (lambda kit, path: kit.run(path)["square"], r"is mapped. Ask for run\['square\[0\]'\]"),
        (lambda kit, path: kit.run(path, replace={"total[0]": 1}), "'total' is not mapped"),
        (lambda kit, path: kit.run(path, replace={"square[2]": 1}), r"the last instance is square\[1\]"),
        (lambda kit, path: kit.run(path, replace={"sum:total": 1}), "no DAG 'sum'. Did you mean 'sums'"),
        (lambda kit, path: kit.run(path, "sum"), "no DAG 'sum'. Did you mean 'sums'"),
        (lambda kit, path: kit.run(path.with_name("dog.py")), "no file .*dog.py. Did you mean 'dag.py'"),
        (lambda kit, path: kit.run(path, conf={"a": {1}}), "conf must be plain JSON"),
        (lambda kit, path: kit.run(path, logical_date="soon"), "'soon' is not a date"),
        (lambda kit, path: Kit().run(path), "The kit is not open"),
    ],
)
def test_a_mistake_in_the_test_names_its_fix(dag_kit, write, mistake, message):
    with pytest.raises(WindwardError, match=message):
        mistake(dag_kit, write(MAPPED))


def test_a_file_that_does_not_parse_names_its_line(dag_kit, write):
    with pytest.raises(WindwardError, match=r"dag.py, line 2: .*Variable absent does not exist"):
        dag_kit.load(write("Variable.get('absent')"))


def test_large_xcoms_and_scratch_files_stay_in_the_kits_home(write, monkeypatch, tmp_path):
    monkeypatch.setenv("WINDWARD__STORAGE__XCOM_PATH", str(tmp_path / "real"))
    monkeypatch.setenv("AIRFLOW__STORAGE__SCRATCH_PATH", str(tmp_path / "real"))
    path = write("""
        from windward import Secret
        with DAG("d"):
            task(lambda: os.urandom(1 << 20), task_id="large")()
            task(lambda: Secret("hunter22"), task_id="token")()
            task(lambda scratch: (scratch / "a").write_text("abc"), task_id="file")()
    """)

    with Kit() as kit:
        run = kit.run(path)

    assert (len(run["large"].result), run["token"].result.reveal(), run["file"].result) == (1 << 20, "hunter22", 3)
    assert not (tmp_path / "real").exists()


def test_execution_timeout_counts_through_a_wait_that_has_no_process(dag_kit, write):
    path = write("""
        from windward import WaitFor
        with DAG("d"):
            WaitFor(task_id="wait", external_dag_id="absent", execution_timeout=timedelta(minutes=5))
    """)

    assert "execution_timeout" in str(dag_kit.run(path)["wait"].error)
