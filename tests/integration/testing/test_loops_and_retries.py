"""Loops, reschedules and durable triggers in the test kit, which runs the real scheduler and runner."""

from datetime import timedelta

import pytest

from windward import DAG, task, task_group
from windward.model.errors import WindwardError
from windward.operators.standard.trigger_dagrun import TriggerDagRunOperator
from windward.sdk.definitions.loops import LoopMaxIterationsExceeded
from windward.sdk.definitions.strategies import ExceptionRetryPolicy, RetryAction, RetryRule
from windward.sdk.execution.loops import LoopDecision
from windward.sdk.parse_context import InvalidDagError
from windward.testing import Kit, Return


@pytest.fixture
def kit(airflow3):
    with Kit() as kit:
        yield kit


@task
def count(*, loop):
    return (loop.previous or 0) + 1


@task_group
def body():
    count()


def counting(until=None, after=None, limit=5):
    with DAG("counting") as dag:
        loop = body.loop(max_iterations=limit, until=until)
        if after:
            loop >> task(after, task_id="after")()
    return dag


def test_a_result_names_each_iteration(kit):
    run = kit.run(counting(lambda loop: loop.result >= 12), replace={"body.count#2": Return(10)})

    assert [found.result for found in run.iterations("body.count")] == [1, 10, 11, 12]
    assert (run["body.count#2"].result, run["body.count"].iteration) == (10, 4)
    assert run.states["body.__loop_gate#4"] == "success"
    with pytest.raises(WindwardError, match="its last iteration is 4"):
        run["body.count#5"]


def test_the_limit_fails_the_gate_with_its_last_reason(kit):
    run = kit.run(counting(lambda: LoopDecision(stop=False, reason="too cold"), limit=2))

    error = run["body.__loop_gate"].error
    assert isinstance(error, LoopMaxIterationsExceeded)
    assert str(error).endswith("max_iterations=2: too cold")


@pytest.mark.parametrize(
    "returned", [None, 1, LoopDecision("yes"), LoopDecision(True, 5), LoopDecision(True, "가" * 171)]
)
def test_a_condition_that_returns_no_valid_decision_fails(kit, returned):
    run = kit.run(counting(lambda: returned))

    assert run.states == {"body.count#1": "success", "body.__loop_gate#1": "failed"}


@pytest.mark.parametrize("options", [{"map_indexes": -1}, {"include_prior_dates": True}])
def test_a_pull_of_one_value_from_outside_the_loop_fails(kit, options):
    run = kit.run(counting(after=lambda ti: ti.xcom_pull("body.count", **options), limit=2))

    assert "'body.count' is in a loop" in str(run["after"].error)


def test_the_state_of_a_task_in_a_loop_is_under_its_plain_id(kit):
    run = kit.run(counting(after=lambda ti: ti.get_task_states("counting", task_ids=["body.count"]), limit=2))

    assert run["after"].result == {run.run_id: {"body.count": "success"}}


def test_a_task_that_joins_a_loop_late_cannot_lead_out_of_it(airflow3):
    with DAG("late") as dag:
        loop = body.loop(max_iterations=2)
        late = task(lambda: None, task_id="late")()
        late >> task(lambda: None, task_id="end")()
        loop.add(late.operator)

    with pytest.raises(InvalidDagError, match="joined a loop after its edge"):
        dag.validate()


@pytest.mark.parametrize(("failures", "tries"), [(3, 1), (4, 2)])
def test_a_reschedule_uses_no_try_until_its_timeout(kit, failures, tries):
    rule = RetryRule(OSError, RetryAction.RESCHEDULE, timedelta(hours=1), reschedule_timeout=timedelta(minutes=150))
    errors = [OSError("no capacity")] * failures

    with DAG("waits") as dag:

        @task(retries=1, retry_policy=ExceptionRetryPolicy([rule]))
        def submit():
            if errors:
                raise errors.pop()

        submit()

    assert kit.run(dag)["submit"].tries == tries


@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"logical_date": None}, 1), ({"durable": False}, 2)])
def test_a_retry_of_a_trigger_makes_no_second_run(kit, options, runs):
    def fail_once(context, result):
        if context["ti"].try_number == 1:
            raise OSError("lost")

    with DAG("child") as child:
        task(lambda: None, task_id="work")()
    with DAG("parent") as parent:
        TriggerDagRunOperator(task_id="go", trigger_dag_id="child", retries=1, post_execute=fail_once, **options)
    kit.load(child)

    assert len(kit.run(parent).triggered) == runs
