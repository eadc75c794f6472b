"""What people build their own operators from."""

import asyncio
import copy
import signal
from datetime import datetime

import pytest
from airflow.exceptions import AirflowTaskTimeout
from airflow.hooks.package_index import PackageIndexHook
from airflow.lineage import AUTO
from airflow.lineage.entities import File
from airflow.providers.common.compat.sdk import (
    BaseAsyncOperator,
    BaseOperator,
    ChainRetryPolicy,
    ExceptionRetryPolicy,
    RetryAction,
    RetryRule,
    get_unique_task_id,
    mask_secret,
    redact,
    timeout,
)
from airflow.utils.module_loading import import_string, qualname

from windward import DAG, Connection, EmptyOperator, task

DATE = datetime(2024, 3, 1)


def test_an_async_operator_is_awaited_for_its_result(airflow3):
    seen = []

    class Both(BaseAsyncOperator):
        async def aexecute(self, context):
            return await asyncio.gather(asyncio.sleep(0, context["ds"]), asyncio.sleep(0, 2))

    with DAG("d") as dag:
        task(lambda value: seen.append(value), task_id="b")(Both(task_id="a").output)
    dag.test(DATE)

    assert seen == [["2024-03-01", 2]]


def test_lineage_entities_are_rendered_and_reach_the_tasks_that_ask_for_them(airflow2):
    seen = {}

    def note(ti, inlets):
        seen[ti.task_id] = [each.url for each in inlets]

    with DAG("d", schedule=None) as dag:
        first = task(note, task_id="first", outlets=File("/in/{{ ds }}"))()
        second = task(note, task_id="second", inlets=AUTO, outlets=File("/out"))()
        first >> second >> task(note, task_id="third", inlets=["first", File("/own")])()
    dag.test(DATE)

    assert seen == {"first": [], "second": ["/in/2024-03-01"], "third": ["/own", "/in/2024-03-01"]}
    assert first.operator.outlets == [File("/in/{{ ds }}")]


def test_a_block_that_times_out_gives_the_tasks_own_timer_back():
    signal.setitimer(signal.ITIMER_REAL, 3600)
    try:
        with pytest.raises(AirflowTaskTimeout, match="too slow"), timeout(0.01, "too slow"):
            signal.pause()

        assert signal.getitimer(signal.ITIMER_REAL)[0] > 60
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def test_the_first_policy_of_a_chain_with_an_opinion_decides():
    rules = RetryRule(KeyError, RetryAction.FAIL), RetryRule(LookupError, RetryAction.RETRY)
    chain = ChainRetryPolicy([ExceptionRetryPolicy([rule]) for rule in rules])

    decided = [chain.evaluate(error, 1, 3).action for error in (KeyError(), IndexError(), OSError())]

    assert decided == ["fail", "retry", "default"]


def test_redact_hides_known_secrets_and_sensitive_names(empty_home):
    mask_secret("hunter22")

    assert redact({"password": "x", "rows": [1, "is hunter22"]}) == {"password": "***", "rows": [1, "is ***"]}


def test_a_class_is_found_again_by_its_name():
    assert import_string(qualname(File("/a"))) is File
    with pytest.raises(ImportError, match="Fyle"):
        import_string("airflow.lineage.entities.Fyle")


def test_a_taken_task_id_gets_a_number(airflow3):
    with DAG("d"):
        EmptyOperator(task_id="a")

        assert [get_unique_task_id("a"), get_unique_task_id("b")] == ["a__1", "b"]


def test_a_package_index_has_its_login_in_its_url(airflow3, monkeypatch):
    fields = '{"conn_type": "package_index", "host": "https://h/simple", "login": "u@x", "password": "word"}'
    monkeypatch.setenv("AIRFLOW_CONN_INDEX", fields)

    hook = Connection.get("index").get_hook()

    assert (type(hook), hook.get_connection_url()) == (PackageIndexHook, "https://u%40x:word@h/simple")


def test_a_dag_may_run_from_the_first_date_to_the_last(both_dialects):
    with DAG("d", schedule="@daily", catchup=False, start_date=datetime.min, end_date=datetime.max) as dag:
        EmptyOperator(task_id="t")

    assert dag.test(DATE).state == "success"


def test_a_subclass_can_extend_deep_copying_and_keep_attributes_shallow():
    class Cloudy(BaseOperator):
        shallow_copy_attrs = ("clients",)

        def __deepcopy__(self, memo):
            return super().__deepcopy__(memo)

    with DAG("copied") as dag:
        task = Cloudy(task_id="a")
        task.clients, task.rows = [object()], [[1]]

    copied = copy.deepcopy(dag).get_task("a")

    assert copied.dag.get_task("a") is copied is not task
    assert copied.clients[0] is task.clients[0]
    assert copied.rows == task.rows
    assert copied.rows[0] is not task.rows[0]
