"""Questions for a person: approvals, links to them, and those that a function asks itself."""

from datetime import datetime, timedelta

import pytest
from airflow.providers.standard.operators.hitl import ApprovalOperator, HITLOperator, request_input

from windward import DAG, BaseOperator, EmptyOperator, Param, task

DATE = datetime(2024, 3, 1)


def test_a_function_runs_again_for_each_answer_and_is_asked_nothing_twice(airflow3):
    starts, notified, answers = [], [], []

    with DAG("d") as dag:

        @task
        def refund():
            starts.append(True)
            for key, default in (("first", "yes"), ("second", "no")):
                answer = request_input(
                    subject="Refund?",
                    key=key,
                    options=["yes", "no"],
                    defaults=default,
                    params={"amount": Param(5, type="integer")},
                    notifiers=lambda context: notified.append(
                        HITLOperator.generate_link_to_ui_from_context(context=context, options="yes")
                    ),
                )
                answers.append((answer["chosen_options"], answer["params_input"]))

        refund()

    assert dag.test(DATE).state == "success"
    assert (len(starts), len(notified)) == (3, 2)
    assert answers[-2:] == [(["yes"], {"amount": 5}), (["no"], {"amount": 5})]
    assert dag.task_ids == ["refund"]


def test_a_question_without_defaults_fails_at_its_timeout(airflow3, capsys):
    with DAG("d") as dag:
        task(lambda: request_input(subject="?", options=["a"], timeout=timedelta(microseconds=1)), task_id="a")()

    assert dag.test(DATE).state == "failed"
    assert "HITLTimeoutError: Nobody answered" in capsys.readouterr().out


def test_only_a_function_can_request_input(airflow3, capsys):
    class Own(BaseOperator):
        def execute(self, context):
            request_input(subject="?", options=["a"])

    with DAG("d") as dag:
        Own(task_id="a")

    assert dag.test(DATE).state == "failed"
    assert "Use a HITLOperator" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "start", "end"),
    [
        ({}, "https://flows.example/dags/d/grid?run=manual__2024-03-01T00%3A00%3A00%2B00%3A00", "&task=ask"),
        ({"base_url": "http://other/"}, "http://other/dags/d/grid?", "&task=ask"),
        ({"options": ["a b"], "params_input": {"n": 2}}, "https://", "&option=a+b&params=%7B%22n%22%3A+2%7D"),
        ({"options": "ab"}, "Task 'ask' has no option 'ab'", "Did you mean 'a b'?"),
        ({"params_input": {"size": 2}}, "Task 'ask' has no param 'size'", "It has: n."),
    ],
)
def test_a_link_leads_to_the_tasks_page(airflow3, monkeypatch, given, start, end):
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "https://flows.example/")
    seen = []

    def notify(context):
        try:
            seen.append(HITLOperator.generate_link_to_ui_from_context(context=context, **given))
        except ValueError as error:
            seen.append(str(error))

    with DAG("d") as dag:
        HITLOperator(task_id="ask", subject="?", options=["a b"], defaults="a b", params={"n": 1}, notifiers=notify)
    dag.test(DATE)

    assert seen[0].startswith(start)
    assert seen[0].endswith(end)


def test_a_rejection_skips_what_follows(airflow3, capsys):
    with DAG("d") as dag:
        ApprovalOperator(task_id="ask", subject="Ship?", defaults="Reject") >> EmptyOperator(task_id="ship")

    assert dag.test(DATE).state == "success"
    assert "ship: skipped (skipped by task ask)" in capsys.readouterr().out


def test_a_question_without_defaults_leaves_a_test_stuck_with_its_reason(airflow3, capsys):
    with DAG("d") as dag:
        ApprovalOperator(task_id="ask", subject="Ship {{ ds }}?")

    assert dag.test(DATE).state == "running"
    assert "ask: waits for user input: Ship 2024-03-01?" in capsys.readouterr().out
