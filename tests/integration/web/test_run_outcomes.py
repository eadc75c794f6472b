"""What the pages, the API and the command line say of runs that end, or wait, in a way that is easy to misread."""

import html
import re

from support.html_pages import page_text, submit

FILES = {
    "outcomes.py": """
with DAG("green"):
    BashOperator(task_id="load", bash_command="exit 3") >> EmptyOperator(task_id="tidy", trigger_rule="all_done")

with DAG("late", dagrun_timeout=timedelta(seconds=1)):
    EmptyOperator(task_id="done") >> BashOperator(task_id="held", bash_command="true", pool="none_yet")

with DAG("joined"):
    busy = task(lambda: pass_gate("joined"), task_id="busy")()
    [busy, BashOperator(task_id="query", bash_command="true", pool="nowhere")] >> EmptyOperator(task_id="join")

with DAG("dated", start_date=datetime(2024, 6, 1)):
    EmptyOperator(task_id="only")
"""
}


def test_a_failed_task_in_a_run_that_succeeded_is_named_in_the_lists(admin, finish):
    assert admin.get(finish("green", "one"))["state"] == "success"

    for path in ("/", "/runs"):
        assert "The run succeeded, but 1 task failed. load: " in page_text(admin.send("GET", path))


def test_the_tasks_that_a_timeout_stopped_are_offered_for_a_re_run(windward, admin, finish):
    finish("late", "one")
    panel = admin.send("GET", "/dags/late/grid?run=one").text.partition('id="panel-head"')[2]
    dialog = page_text(admin.send("GET", html.unescape(re.search(r'href="(/rerun[^"]*)"', panel)[1])))

    by_api = admin.post("dags/late/clearTaskInstances", {"dry_run": True, "only_failed": True})["task_instances"]
    [by_cli] = windward.rows("tasks", "clear", "late", "--run", "one", "--only-failed", "--dry-run")

    assert "Re-run 1 task in 1 run" in dialog
    assert [task["task_id"] for task in by_api] == by_cli["tasks"] == ["held"]


def test_a_waiting_task_names_its_stuck_upstream_task_everywhere(windward, admin):
    admin.post("dags/joined/dagRuns", {"dag_run_id": "one"})
    windward.wait(lambda: admin.get("dags/joined/dagRuns/one/taskInstances/busy")["state"] == "running")

    said = [page_text(admin.send("GET", f"/dags/joined/grid{query}")) for query in ("", "?task=join&tab=logs")]
    said += [
        windward.run(*verb).stdout for verb in [("why", "joined", "join"), ("tasks", "states-for-dag-run", "joined")]
    ]
    windward.open_gate("joined")

    assert [set(re.findall(r"upstream task (\w+)", text)) for text in said] == [{"query"}] * 4


def test_a_trigger_before_the_start_date_says_that_no_task_will_run(windward, admin):
    why = "no task will run, since the logical date is before the start_date of 2024-06-01"
    preview = admin.send("GET", "/dags/dated/trigger?seen=yes&logical_date=2024-01-01T00:00")
    assert why in page_text(preview)
    assert "no task will run" not in page_text(admin.send("GET", "/dags/dated/trigger"))

    submit(admin, preview, logical_date="2024-01-01T00:00", run_id="early")

    assert why in page_text(admin.send("GET", "/dags/dated/grid?run=early"))
    assert why in windward.run("dags", "trigger", "dated", "-l", "2024-01-02").stderr
    assert why in windward.run("why", "dated", "early").stdout
