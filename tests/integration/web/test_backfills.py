"""Backfills, unpausing and the calendar, through the pages and the API of a real server."""

import html
import re

from support.html_pages import page_text, submit

FILES = {
    "filled.py": """
from airflow.timetables.interval import CronDataIntervalTimetable

PAST = dict(schedule="@daily", start_date=datetime(2024, 1, 1), is_paused_upon_creation=True)

with DAG("tuned", params={"rate": 1}, **PAST):
    @task
    def use(params, ds):
        note("rates", params["rate"])
        if params["rate"] == 2 and ds == "2024-01-01":
            raise ValueError("too fast")
    use()

with DAG("chained", **PAST):
    BashOperator(task_id="load", bash_command="false", depends_on_past=True)

with DAG("dropped", **PAST):
    BashOperator(task_id="load", bash_command="true", pool="nowhere")

with DAG("fresh", catchup=False, **PAST):
    EmptyOperator(task_id="nothing")

with DAG("behind", catchup=True, **PAST):
    EmptyOperator(task_id="nothing")

class Daily(CronDataIntervalTimetable):
    def next_dagrun_info(self, **arguments):
        return super().next_dagrun_info(**arguments)

dates = dict(start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 30), catchup=True)
with DAG("custom", schedule=Daily("0 0 * * *", "UTC"), is_paused_upon_creation=True, **dates):
    EmptyOperator(task_id="nothing")

with DAG("busy", schedule=[Asset("s3://busy")], max_active_runs=1):
    BashOperator(task_id="wait", bash_command="true", pool="nowhere")
""",
}
TWO_DAYS = {"from": "2024-01-01", "to": "2024-01-02"}


def fill(windward, admin, dag_id, **fields):
    """Make a backfill through the form, and return its page once it has ended."""
    form = admin.send("GET", "/backfill", params={"dag": dag_id, **TWO_DAYS, **fields})
    path = submit(admin, form, **TWO_DAYS, **fields).headers["Location"].partition("?")[0]
    windward.wait(lambda: admin.get(path[1:])["completed_at"])
    return path


def test_a_run_that_a_cancelled_backfill_dropped_is_not_shown_as_a_failure(windward, admin):
    form = admin.send("GET", "/backfill", params={"dag": "dropped", **TWO_DAYS})
    path = submit(admin, form, **TWO_DAYS).headers["Location"].partition("?")[0]
    windward.wait(lambda: admin.get("dags/dropped/dagRuns")["total_entries"] == 2)
    submit(admin, admin.send("GET", f"{path}/cancel"))
    runs = admin.get("dags/dropped/dagRuns")["dag_runs"]

    assert [run["state"] for run in runs] == ["failed", "failed"]
    for tab in ("grid", "runs", "calendar", "graph"):
        answer = admin.send("GET", f"/dags/dropped/{tab}", params={"run": runs[0]["dag_run_id"]})
        content = answer.text.partition("<main")[2]
        without_legend = re.sub(r'<p id="legend".*?</p>', "", content, flags=re.DOTALL)
        assert "s-cancelled" in without_legend, tab
        assert not re.search(r'class="[^"]*\bfailed', without_legend), tab
    row = admin.send("GET", "/?q=dropped").text.partition('<tr id="dag-dropped"')[2]
    assert "s-cancelled" in row
    assert not re.search(r'class="[^"]*\b(failed|warning)', row)
    assert 'id="dag-dropped"' not in admin.send("GET", "/?show=failed").text


def test_a_second_backfill_gets_what_its_form_showed_and_leaves_the_first_as_it_was(windward, admin):
    first = fill(windward, admin, "tuned", **{"param:rate": "2"})
    form = admin.send("GET", "/backfill", params={"dag": "tuned", "mode": "all", **TWO_DAYS})
    assert "replace those of 2 runs" in page_text(form)

    fill(windward, admin, "tuned", mode="all", **{"param:rate": "1"})

    assert windward.notes("rates") == ["2", "2", "1", "1"]
    page = admin.send("GET", first)
    assert ("1 of 2 failed" in page_text(page), "Retry failed" in page_text(page)) == (True, False)
    [failed] = re.findall(r'href="([^"]*backfill_state=failed[^"]*)"', page.text)
    assert set(re.findall(r"backfill__([\d-]+)", admin.send("GET", html.unescape(failed)).text)) == {"2024-01-01"}


def test_a_backfill_says_what_holds_it_up(windward, admin):
    body = {"dag_id": "chained", "from_date": "2024-01-01T00:00Z", "to_date": "2024-01-02T00:00Z"}
    path = f"backfills/{admin.post('backfills', body)['id']}"

    assert "load: depends_on_past" in windward.wait(lambda: admin.get(path)["reason"])
    for page in (f"/{path}", "/backfills"):
        assert "load: depends_on_past" in page_text(admin.send("GET", page))

    admin.patch("dags/chained", {"is_paused": True})
    assert (admin.get(path)["state"], admin.get(path)["reason"]) == ("paused", "the DAG is paused")
    assert "Paused: 1 of 2 failed" in page_text(admin.send("GET", f"/{path}"))
    admin.call("PUT", f"{path}/cancel")
    assert admin.post("backfills", body)["state"] != "cancelled"
    assert "has been cancelled" in page_text(admin.send("GET", f"/{path}/pause"))


def test_the_preview_of_a_backfill_gives_the_zone_and_ds(admin):
    zone = {"windward_zone": "America/Los_Angeles"}
    form = admin.send("GET", "/backfill?dag=behind&from=2024-01-01&to=2024-01-01", cookies=zone)

    assert "Logical dates are in America/Los_Angeles" in page_text(form)
    assert "2024-01-01 16:00 ds 2024-01-02" in page_text(form)


def test_the_calendar_misses_only_the_dates_that_were_to_have_a_run(windward, admin):
    def missing(dag_id):
        return admin.send("GET", f"/dags/{dag_id}/calendar?at=2024-06-01").text.count(', missing" aria-label')

    assert missing("fresh") == 0
    for dag_id in ("fresh", "behind"):
        submit(admin, admin.send("GET", f"/dags/{dag_id}/unpause"), catch_up="latest")
        windward.wait_for_runs(dag_id)

    assert (missing("fresh"), missing("behind")) == (0, 366)


def test_a_custom_timetable_has_its_true_count_and_the_choice_of_runs(windward, admin):
    windward.wait(lambda: "Paused: 30 runs due" in page_text(admin.send("GET", "/?q=custom")))
    admin.post("dags/custom/dagRuns", {"logical_date": "2024-01-05T00:00:00Z"})
    form = admin.send("GET", "/dags/custom/unpause")
    assert ("Runs due 29 runs" in page_text(form), "Unpause and start 30 runs" in page_text(form)) == (True, True)

    submit(admin, form, catch_up="latest")

    assert sorted(run.logical_date.day for run in windward.wait_for_runs("custom", 2)) == [5, 30]
    assert windward.dag("custom").last_interval.start.day == 30


def test_recording_an_event_for_a_busy_consumer_gives_the_true_reason(admin):
    [asset] = admin.get("assets", uri_pattern="s3://busy")["assets"]
    path = f"/datasets/{asset['id']}"
    form = admin.send("GET", f"{path}/event")
    assert "It starts." in page_text(form)
    submit(admin, form)

    form = admin.send("GET", f"{path}/event")
    submit(admin, form)

    assert "does not start yet: the DAG is at max_active_runs=1" in page_text(form)
    page = page_text(admin.send("GET", path))
    assert "have been updated, but the DAG is at max_active_runs=1" in page
    assert "pending, since the DAG is at max_active_runs=1" in page
