"""A preview promises only what its action will do."""

import pytest

from support.html_pages import page_text, submit

FAILS = """
with DAG("{dag}", schedule="@daily", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 2), catchup=True):
    EmptyOperator(task_id="first") >> BashOperator(task_id="{task}", bash_command="{command}")
"""
FILES = {
    **{
        f"{name}.py": FAILS.format(dag=name, task="old", command="false")
        for name in ("renamed", "shortened", "broken", "ancient")
    },
    "removed.py": FAILS.format(dag="removed", task="old", command="false")
    + 'with DAG("later", schedule="@daily", start_date=datetime(2999, 1, 1)): EmptyOperator(task_id="nothing")',
    "other.py": """
with DAG("asking", params={"free": None, "rows": Param(type="integer")}):
    EmptyOperator(task_id="nothing")

with DAG("endless", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=False, is_paused_upon_creation=True):
    BashOperator(task_id="query", bash_command="true", pool="nowhere")
""",
}
DATES = "from=2024-01-01&to=2024-01-03"


def change(windward, dag_id, body):
    windward.wait_for_runs(dag_id, 2)
    before = windward.dag(dag_id)
    windward.write_dag(f"{dag_id}.py", body)
    windward.wait(lambda: (now := windward.dag(dag_id)).problem or now.graph != before.graph)


def test_re_running_includes_old_dates_that_have_just_failed(windward, admin):
    windward.wait_for_runs("ancient", 2)

    by_default = page_text(admin.send("GET", "/rerun?dag=ancient"))
    by_date = page_text(admin.send("GET", "/rerun?dag=ancient&from=2024-01-02"))

    assert ("Re-run 2 tasks in 2 runs" in by_default, "before this range" in by_default) == (True, False)
    assert ("Re-run 1 task in 1 run" in by_date, "before this range: 1" in by_date) == (True, True)


def test_a_renamed_task_that_failed_is_still_shown_and_is_run_again_under_its_new_name(windward, admin):
    change(windward, "renamed", FAILS.format(dag="renamed", task="new", command="true"))
    admin.post("dags/renamed/dagRuns", {"dag_run_id": "later"})
    runs = windward.wait_for_runs("renamed", 3)

    assert "exited with status 1" in page_text(admin.send("GET", "/dags/renamed/grid?task=old"))
    assert "not in that run" in page_text(admin.send("GET", "/dags/renamed/grid?task=old&run=later"))
    of_task = admin.send("GET", "/rerun", params={"dag": "renamed", "task": "old", "run": runs[0].run_id})
    assert "Re-run 1 task in 1 run" in page_text(of_task)
    preview = admin.send("GET", "/rerun?dag=renamed")
    assert "No longer in the DAG: old" in page_text(preview)

    assert submit(admin, preview, ran="on").status_code == 303
    windward.wait(lambda: {run.state for run in windward.runs("renamed")} == {"success"})
    assert windward.tasks("renamed", runs[0].run_id)["new"].state == "success"


def test_a_failed_task_that_is_gone_without_a_successor_is_named(windward, admin):
    change(windward, "shortened", FAILS.partition(" >>")[0].format(dag="shortened"))

    assert "old. No task replaces them" in page_text(admin.send("GET", "/rerun?dag=shortened"))


def test_previews_show_no_runs_for_a_removed_dag(windward, admin):
    assert "Next run" in page_text(admin.send("GET", "/dags/later/docs"))
    change(windward, "removed", "")

    for path in ("/rerun?dag=removed", "/dags/removed/trigger", f"/backfill?dag=removed&{DATES}"):
        answer = admin.send("GET", path)
        assert ("No file defines removed" in page_text(answer), 'name="confirm" disabled' in answer.text) == (
            True,
            True,
        )
    assert "no file defines them any more: removed" in page_text(admin.send("GET", "/rerun?matching=all&state=failed"))
    assert not {"Next", "Backfill", "Re-run"} & set(page_text(admin.send("GET", "/dags/later/docs")).split())


def test_previews_warn_that_a_file_does_not_load(windward, admin):
    change(windward, "broken", "oops(")

    for path in ("/rerun?dag=broken", "/dags/broken/trigger", f"/backfill?dag=broken&{DATES}"):
        text = page_text(admin.send("GET", path))
        assert ("No task of broken can start until" in text, "latest code" in text) == (True, False)


@pytest.mark.parametrize(
    ("given", "words"),
    [("logical_date=2024-01-02T00:00", "for that logical date"), ("run_id=taken", "already has a run 'taken'")],
)
def test_the_preview_of_a_trigger_reports_a_conflict(windward, admin, given, words):
    admin.send("POST", "dags/daily/dagRuns", {"dag_run_id": "taken", "logical_date": "2024-01-02T00:00:00Z"})

    assert words in page_text(admin.send("GET", f"/dags/daily/trigger?{given}"))


def test_the_preview_of_a_backfill_reports_an_active_one(admin):
    admin.post("backfills", {"dag_id": "endless", "from_date": "2024-01-01T00:00Z", "to_date": "2024-01-02T00:00Z"})

    assert "is still active" in page_text(admin.send("GET", "/backfill?dag=endless"))


def test_a_required_param_is_asked_for_and_is_an_error_only_once_confirmed(admin):
    form = admin.send("GET", "/dags/asking/trigger")
    refused = submit(admin, form)

    assert ("Give a value for rows" in form.text, 'role="alert"' in form.text) == (True, False)
    assert 'name="param:rows" autofocus' in form.text
    assert (refused.status_code, 'name="param:rows" aria-invalid' in refused.text) == (400, True)


def test_an_untyped_param_takes_plain_words_and_is_named_when_its_json_is_broken(windward, admin):
    form = admin.send("GET", "/dags/asking/trigger")

    assert "free: Invalid JSON" in submit(admin, form, **{"param:rows": "1", "param:free": "{oops"}).text
    submit(admin, form, **{"param:rows": "1", "param:free": "hello"})
    assert [run.conf for run in windward.runs("asking")] == [{"free": "hello", "rows": 1}]
