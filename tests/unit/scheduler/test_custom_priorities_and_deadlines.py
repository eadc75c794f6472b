"""Priority strategies and deadline references are the user's code, of which the scheduler sees only the answers."""

from datetime import timedelta

import pytest
from airflow.sdk import BaseDeadlineReference, DeadlineAlert, SyncCallback
from airflow.task.priority_strategy import PriorityWeightStrategy

from windward import DAG
from windward.protocol.jobs import RunCallback
from windward.runner.callbacks import run_callback
from windward.sdk.parse_context import InvalidDagError
from windward.sdk.serialization import serialize_dag

from support.simulation import work


class Weighing(PriorityWeightStrategy):
    def __init__(self, weigh):
        self.get_weight = weigh


def test_a_strategy_gives_each_try_its_own_priority(sim):
    with DAG("d", schedule=None, max_active_tasks=1) as dag:
        work("tiring", weight_rule=Weighing(lambda ti: 10 - 4 * ti.try_number), retries=3, retry_delay=0)
        work("steady", priority_weight=5)
    sim.trigger(dag)

    sim.finish("tiring", "failed")
    sim.finish("tiring", "failed")

    assert sim.launched == ["steady"]


def test_a_strategy_that_needs_a_run_is_reported_and_one_that_raises_is_an_error(airflow3):
    with DAG("d") as dag:
        task = work("a", weight_rule=Weighing(lambda ti: ti.dag_run.conf["priority"]))
    assert "cannot read ti.dag_run" in serialize_dag(dag).spec.warnings[0]

    for rule, said in ((Weighing(lambda ti: 1 / 0), "ZeroDivisionError"), ("no.such.Rule", "No module named 'no'")):
        task.weight_rule = rule
        with pytest.raises(InvalidDagError, match=f"Task 'a'.*weight_rule.*{said}"):
            serialize_dag(dag)


class At(BaseDeadlineReference):
    def __init__(self, moment):
        self.moment = moment

    def _evaluate_with(self, *, session, **kwargs):
        return self.moment()


def with_deadline(sim, moment):
    called = []
    alert = DeadlineAlert(At(moment), timedelta(hours=1), SyncCallback(lambda: called.append(sim.now)))
    with DAG("d", schedule=None, deadline=alert) as dag:
        work("a")
    sim.trigger(dag)
    return dag, called


def call_back(sim, dag):
    for job in [job for job in sim.jobs if isinstance(job, RunCallback)]:
        sim.jobs.remove(job)
        sim.send(run_callback(job, dag))


def test_a_reference_is_asked_once_and_its_deadline_survives_a_restart(sim):
    moments = [sim.now + timedelta(days=1)]
    due = moments[0] + timedelta(hours=1)
    dag, called = with_deadline(sim, moments.pop)
    call_back(sim, dag)

    sim.restart()
    for pause in (due - sim.now - timedelta(seconds=1), timedelta(seconds=1), timedelta(days=1)):
        sim.wait(seconds=pause.total_seconds())
        call_back(sim, dag)

    assert called == [due]


@pytest.mark.parametrize(("moment", "failures"), [(lambda: None, 0), (lambda: 1 / 0, 1)])
def test_a_reference_without_a_time_sets_no_deadline_and_harms_no_run(sim, moment, failures):
    dag, _ = with_deadline(sim, moment)

    call_back(sim, dag)

    assert (sim.runs(dag)[0].alerts, sim.launched) == ({}, ["a"])
    assert sum(type(notice).__name__ == "CallbackFailed" for notice in sim.notices) == failures
