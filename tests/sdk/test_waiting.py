"""Sensors, deferral and the other operators that wait, each through a whole test run."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from airflow.models import DagBag, DagRun
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule
from airflow.sensors.date_time import DateTimeSensor
from airflow.utils.session import provide_session

from windward import DAG, BaseNotifier, BaseOperator, BaseTrigger, EmptyOperator, FileSensor, TriggerEvent, task
from windward.model.errors import WindwardError
from windward.runner.resuming import suspension
from windward.sdk.exceptions import TaskDeferred

DATE = datetime(2024, 3, 1)


class Ticket(BaseTrigger):
    def __init__(self, behaviour):
        self.behaviour = behaviour

    def serialize(self):
        return f"{__name__}.Ticket", {"behaviour": self.behaviour}

    async def run(self):
        if self.behaviour == "raises":
            raise OSError("no tickets")
        await asyncio.sleep(3600 if self.behaviour == "hangs" else 0)
        if self.behaviour == "fires":
            yield TriggerEvent({"at": DATE})


class Waiter(BaseOperator):
    def __init__(self, *, behaviour, **kwargs):
        super().__init__(**kwargs)
        self.behaviour = behaviour

    def execute(self, context):
        context["ti"].xcom_push("job", 7)
        self.defer(trigger=Ticket(self.behaviour), method_name="done", kwargs={"pair": (1, 2)}, timeout=1)

    def done(self, context, event, pair):
        assert (event, pair, context["ti"].xcom_pull(self.task_id, key="job")) == ({"at": DATE}, (1, 2), 7)


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [
        ("fires", "d: success"),
        ("raises", "OSError: no tickets"),
        ("ends", "ended without yielding an event"),
        ("hangs", "did not fire within"),
    ],
)
def test_a_deferred_task_gets_its_event_or_learns_why_not(airflow3, capsys, behaviour, said):
    with DAG("d") as dag:
        Waiter(task_id="a", behaviour=behaviour)

    dag.test(DATE)

    assert said in capsys.readouterr().out.rpartition("\n\n")[2]


def test_a_time_sensor_waits_without_a_process_and_its_hooks_run_once(either, capsys):
    hooks, soon = [], datetime.now(UTC) + timedelta(seconds=1)
    with DAG("d", schedule=None) as dag:
        DateTimeSensor(task_id="a", target_time=soon, on_execute_callback=hooks.append)

    assert dag.test(DATE).state == "success"
    assert (len(hooks), datetime.now(UTC) >= soon) == (1, True)


def test_a_deferrable_file_sensor_sees_a_file_that_comes_later(airflow3, tmp_path):
    with DAG("d") as dag:
        FileSensor(task_id="wait", filepath=str(tmp_path / "*.csv"), deferrable=True, poke_interval=0.05)
        task(lambda: (tmp_path / "a.csv").touch(), task_id="make")()

    assert dag.test(DATE).state == "success"


def test_a_rejection_skips_what_follows(airflow3, capsys):
    with DAG("d") as dag:
        ApprovalOperator(task_id="ask", subject="Ship?", defaults="Reject") >> EmptyOperator(task_id="ship")

    assert dag.test(DATE).state == "success"
    assert "ship: skipped (skipped by task ask)" in capsys.readouterr().out


def test_a_question_without_defaults_leaves_a_test_stuck_with_its_reason(airflow3, capsys):
    with DAG("d") as dag:
        ApprovalOperator(task_id="ask", subject="Ship {{ ds }}?")

    assert dag.test(DATE).state == "running"
    assert "ask: waits for a person to answer: Ship 2024-03-01?" in capsys.readouterr().out


def test_one_notifier_is_rendered_anew_for_each_task(either):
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


def test_a_mapped_result_is_data_and_not_a_template(either):
    seen = []
    with DAG("d", schedule=None) as dag:
        source = task(lambda: ["{{ ds }}"], task_id="source")()
        task(lambda a, b: seen.append((a, b)), task_id="each").expand(a=source, b=["{{ ds }}"])
    dag.test(DATE)

    assert seen == [("{{ ds }}", "2024-03-01")]


def test_a_list_past_the_map_limit_fails_with_the_limit_named(either, capsys):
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


def test_a_dag_bag_loads_a_folder_and_keeps_errors_by_file(own_home, tmp_path):
    (tmp_path / "good.py").write_text("from airflow.sdk import DAG\nwith DAG('good'): pass")
    (tmp_path / "bad.py").write_text(
        "from airflow.operators.subdag import SubDagOperator\nSubDagOperator(task_id='dag')"
    )

    bag = DagBag(tmp_path, include_examples=False)

    assert (bag.dag_ids, bag.get_dag("good").catchup) == (["good"], False)
    assert "line 2: WindwardError: SubDAGs are not supported" in bag.import_errors[str(tmp_path / "bad.py")]


def test_a_wait_shows_only_those_arguments_of_its_trigger_that_name_something(own_home):
    class Job(BaseTrigger):
        def serialize(self):
            telling = {
                "job_ids": [7, "b"],
                "endpoint": "https://me:word@host/jobs?key=abcd",
                "target_date": DATE.date(),
            }
            return "jobs.Job", telling | {"key": "abcd", "secret_name": "abcd", "api_conn_id": "c", "name": {"a": 1}}

    report = suspension("launch", TaskDeferred(trigger=Job(), method_name="done"), None)

    assert report.awaited.about == "job_ids=[7, b], endpoint=https://host/jobs, target_date=2024-03-01"
