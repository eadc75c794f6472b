"""An answer names its question, on the pages, in the API and on the command line."""

import pytest

from support.html_pages import page_text, submit

FILES = {
    "release.py": """
from airflow.providers.standard.operators.hitl import request_input

for dag_id in ("release", "resting"):
    with DAG(dag_id):
        @task
        def deploy():
            request_input(subject="Deploy to staging?", options=["Yes", "No"], timeout=timedelta(days=1))
            print(request_input(subject="Deploy to production?", options=["Yes", "No"])["chosen_options"])

        deploy()
"""
}


class Release:
    def __init__(self, windward, admin, run_id, dag_id="release", **fields):
        self._windward, self._admin, self.run_id = windward, admin, run_id
        self.run = f"dags/{dag_id}/dagRuns/{run_id}"
        self.api = f"{self.run}/taskInstances/deploy/-1/hitlDetails"
        self.dialog = f"/dags/{dag_id}/answer?run={run_id}&task=deploy"
        admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": run_id, **fields})

    def asks(self, place):
        def question():
            found = self._admin.get(f"{self.run}/hitlDetails")["hitl_details"]
            return found and place in found[0]["subject"] and found[0]

        return self._windward.wait(question, f"for the question about {place}")


@pytest.fixture
def release(windward, admin, request):
    return Release(windward, admin, request.node.name[-40:])


def test_a_dialog_that_was_left_open_does_not_answer_the_next_question(admin, release):
    release.asks("staging")
    one_tab, other_tab = (admin.send("GET", release.dialog) for _ in range(2))
    submit(admin, one_tab, option="Yes")
    second = release.asks("production")

    refused = submit(admin, other_tab, option="Yes")

    assert (refused.status_code, "has been answered or asked again" in refused.text) == (409, True)
    assert release.asks("production")["question_id"] == second["question_id"]


def test_the_api_rejects_the_id_of_a_question_from_before_a_clear_and_takes_airflows_body(windward, admin, release):
    stale = release.asks("staging")["question_id"]
    admin.post(f"{release.run}/clear", {"dry_run": False})
    current = release.asks("staging")["question_id"]

    admin.patch(release.api, {"chosen_options": ["Yes"], "question_id": stale}, status=409)
    admin.patch(release.api, {"chosen_options": ["Yes"], "question_id": current})
    release.asks("production")
    admin.patch(release.api, {"chosen_options": ["No"], "params_input": {}})

    windward.wait(lambda: admin.get(release.run)["state"] == "success")
    assert "['No']" in windward.log("release", "deploy", release.run_id)


def test_the_command_line_rejects_an_answer_to_an_earlier_question(windward, release):
    release.asks("staging")
    [listed] = [row for row in windward.rows("tasks", "questions") if row["run_id"] == release.run_id]
    answer = ("tasks", "respond", "release", "deploy", release.run_id, "Yes", "--question", listed["question_id"])
    windward.run(*answer)
    release.asks("production")

    assert "has been answered or asked again" in windward.error_of(*answer)


def test_approvals_shows_the_run_and_its_date_and_that_the_dag_is_paused(windward, admin):
    release = Release(windward, admin, "march", "resting", logical_date="2024-03-05T06:00:00Z")
    release.asks("staging")
    assert "is paused" not in page_text(admin.send("GET", "/approvals"))

    admin.patch("dags/resting", {"is_paused": True})

    listed = page_text(admin.send("GET", "/approvals"))
    assert "resting.deploy march Logical date 2024-03-05 06:00:00" in listed
    assert "Times out" in listed
    assert "resting is paused" in listed
    assert "resting is paused" in page_text(admin.send("GET", release.dialog))
