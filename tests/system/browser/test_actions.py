"""Each action, through its preview, and what a page does while things change under it."""

import re
import signal
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("actions")]

FILES = {
    "made.py": """
from datetime import UTC
from airflow.providers.standard.operators.hitl import ApprovalOperator

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)

@task
def once_more(ti):
    if ti.try_number == 1:
        raise ValueError("not yet")

for name in ("weekly", "ranged", "marked", "filled", "first", "second"):
    days = 9 if name in ("weekly", "ranged", "marked") else 0
    with DAG(name, schedule="@daily", start_date=TODAY - timedelta(days), catchup=True):
        EmptyOperator(task_id="begin") >> once_more() >> EmptyOperator(task_id="end")

with DAG("behind", schedule="@daily", start_date=TODAY - timedelta(999), catchup=True, is_paused_upon_creation=True):
    EmptyOperator(task_id="nothing")

params = {"rows": Param(type="integer", minimum=1), "mode": Param("a", enum=["a", "b"]), "tags": ["x"], "dry": True}
with DAG("asked", params=params):
    @task
    def tell(params):
        note("params", dict(params))
    ApprovalOperator(task_id="approve", subject="Go on?") >> tell()

with DAG("wanting"):
    check = "test {{ conn.db.password }} = s3cret -a {{ var.value.city }} = 서울"
    BashOperator(task_id="query", bash_command=check, pool="db")

with DAG("consumer", schedule=[Asset("s3://outside")]):
    EmptyOperator(task_id="nothing")

with DAG("gated"):
    task(lambda: pass_gate("gated"), task_id="hold")()

with DAG("doomed"):
    EmptyOperator(task_id="nothing")

with DAG("wide", schedule="@daily", start_date=TODAY - timedelta(39), catchup=True):
    for number in range(50):
        EmptyOperator(task_id=f"load_partition_{number}")

for number in range(38):
    with DAG(f"zz_filler_{number}", schedule="@daily", start_date=TODAY - timedelta(14), catchup=True, tags=["filler"]):
        EmptyOperator(task_id="nothing")
"""
}


def day(ago):
    return f"{datetime.now(UTC) - timedelta(ago):%Y-%m-%d}"


def confirm(page, words):
    page.get_by_role("dialog").get_by_role("button", name=words, exact=True).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def states(windward, dag_id):
    return "".join(run.state[0] for run in windward.runs(dag_id))


@pytest.mark.parametrize(
    ("path", "most", "items", "visible"), [("/", 100, "tbody tr", 22), ("/dags/wide/grid", 150, "thead a", 40)]
)
def test_an_uncached_page_is_small_and_dense(windward, page, path, most, items, visible):
    windward.wait_for_runs("wide", 40)
    requests = []
    page.on("request", lambda request: requests.append(request))

    with page.expect_request(re.compile("/events")):
        page.goto(path)
    expect(page.locator("[tabindex='0'], [data-row]").first).to_be_visible()

    assert len({request.url.partition("?")[0] for request in requests if request.resource_type != "fetch"}) <= 8
    assert (
        page.evaluate("performance.getEntries().reduce((sum, each) => sum + (each.transferSize ?? 0), 0)") < most * 1000
    )
    expect(page.locator(items).nth(0)).to_be_in_viewport()
    expect(page.locator(items).nth(visible - 1)).to_be_in_viewport(ratio=1)


def test_25_runs_are_in_view_beside_the_panel(windward, page):
    windward.wait_for_runs("wide", 40)
    page.goto("/dags/wide/grid?task=load_partition_3")

    expect(page.locator("thead a").last).to_be_in_viewport(ratio=1)
    assert page.locator("thead a").nth(15).bounding_box()["x"] >= page.locator(".corner").bounding_box()["width"]


def test_what_failed_in_the_last_week_is_offered_in_one_click(windward, page):
    windward.wait_for_runs("weekly", 10)
    page.goto("/")

    page.locator("#dag-weekly").get_by_label("Re-run failed").click()
    expect(page.locator("#confirm")).to_have_text("Re-run 20 tasks in 10 runs")
    page.get_by_label("Also older runs").uncheck()
    confirm(page, "Re-run 16 tasks in 8 runs")

    expect(page.locator("#dag-weekly")).to_contain_text("2 older runs still failed")


def test_a_range_is_run_again_in_four_clicks(windward, page):
    windward.wait_for_runs("ranged", 10)
    page.goto("/")

    page.locator("#dag-ranged").get_by_label("Re-run failed").click()
    page.get_by_label("From").fill(day(8))
    page.get_by_label("To", exact=True).fill(day(6))
    confirm(page, "Re-run 6 tasks in 3 runs")

    windward.wait(lambda: states(windward, "ranged") == "fsssffffff")


def test_unpausing_shows_what_is_due_and_takes_two_clicks(windward, page):
    page.goto("/")
    expect(page.locator("#dag-behind")).to_contain_text("Paused: 1,000 runs due")
    switch = page.locator("#dag-behind").get_by_role("switch")

    switch.click()
    expect(page.locator("#confirm")).to_have_text("Unpause and start 1,000 runs")
    page.get_by_label("Only the latest").check()
    confirm(page, "Unpause and start 1 run")
    assert [f"{run.logical_date:%Y-%m-%d}" for run in windward.wait_for_runs("behind")] == [day(0)]

    for state in ("false", "true"):  # With nothing due, there is no dialog.
        switch.click()
        expect(switch).to_have_attribute("aria-checked", state)


def test_a_block_of_the_grid_is_marked_and_a_run_is_noted_and_deleted(windward, page):
    windward.wait_for_runs("marked", 10)
    page.goto("/dags/marked/grid")
    cells = page.locator("#task-once_more td a")

    cells.nth(1).drag_to(cells.nth(3))
    page.locator("#block").get_by_text("Mark").click()
    confirm(page, "Mark 3 tasks in 3 runs as success")
    expect(page.locator("thead .mark.s-success")).to_have_count(3)

    page.locator("thead a").first.click()
    page.locator("#panel").get_by_role("link", name="Note").click()
    page.get_by_role("textbox", name="Note").fill("<b>known</b>")
    confirm(page, "Save")
    expect(page.locator(".note")).to_have_text("<b>known</b>")

    page.locator("#panel").get_by_label("More").click()
    page.locator("#panel").get_by_text("Delete").click()
    page.get_by_label("Type marked to confirm").fill("marked")
    confirm(page, "Delete the run")
    expect(page.locator("thead a")).to_have_count(9)


def test_a_run_is_triggered_from_its_params_and_its_question_answered(windward, page):
    page.goto("/dags/asked/grid")
    page.keyboard.press("t")
    page.get_by_label("rows *").fill("0")
    expect(page.get_by_role("alert")).to_contain_text("less than the minimum")
    expect(page.get_by_label("rows *")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("rows *").fill("7")
    page.get_by_label("mode").select_option("b")
    page.get_by_label("dry").uncheck()
    page.get_by_text("Date, id, conf and note").click()
    page.get_by_label("Logical date").fill("2024-05-06T07:00")
    expect(page.locator("#preview")).to_contain_text(re.compile(r"ds\s*2024-05-06"))
    confirm(page, "Trigger 1 run")

    page.get_by_role("link", name="Approvals").click()
    page.get_by_role("link", name="Answer").click()
    page.get_by_label("Approve").check()
    confirm(page, "Send the answer")

    windward.wait_for_runs("asked")
    assert windward.notes("params") == ["{'rows': 7, 'mode': 'b', 'tags': ['x'], 'dry': False}"]


def test_a_backfill_is_previewed_shows_its_real_state_and_is_retried(page):
    page.goto("/backfills")
    page.get_by_label("DAG", exact=True).select_option("filled")
    page.get_by_text("New backfill").click()
    page.get_by_label("From").fill("2024-03-01")
    page.get_by_label("To", exact=True).fill("2024-03-08")
    confirm(page, "Backfill 24 tasks in 8 runs")

    expect(page.get_by_text("Finished: 8 of 8 failed")).to_be_visible()
    expect(page.locator(".errors")).to_contain_text("once_more: ValueError not yet")
    page.get_by_text("Retry failed").click()
    confirm(page, "Retry 8 failed dates")
    expect(page.get_by_text("Finished: 8 of 8 succeeded")).to_be_visible()


def test_a_preview_that_was_cut_off_says_so_and_catches_up_by_itself(page):
    page.goto("/dags/first/grid")
    page.get_by_role("link", name="Backfill", exact=True).click()
    page.get_by_label("From").fill("2024-03-01")
    page.get_by_label("To", exact=True).fill("2024-03-02")
    expect(page.get_by_role("button", name="Backfill 6 tasks in 2 runs")).to_be_enabled()

    page.context.set_offline(True)
    page.get_by_label("To", exact=True).fill("2024-03-03")
    expect(page.get_by_text("this preview is out of date")).to_be_visible()
    expect(page.locator("#confirm")).to_be_disabled()
    page.context.set_offline(False)

    expect(page.get_by_role("button", name="Backfill 9 tasks in 3 runs")).to_be_enabled()
    expect(page.get_by_text("this preview is out of date")).to_be_hidden()
    page.errors[:] = [error for error in page.errors if "ERR_INTERNET_DISCONNECTED" not in error]


def test_what_a_task_lacks_is_created_from_its_panel(windward, admin, page):
    admin.post("dags/wanting/dagRuns", {})
    page.goto("/dags/wanting/grid?task=query")
    panel = page.locator("#panel")

    panel.get_by_text("Create pool db").click()
    confirm(page, "Save")
    panel.get_by_text("Create connection db").click()
    page.get_by_label("Type").fill("sqlite")
    page.get_by_label("Path").fill(str(windward.root / "no/such/folder.db"))
    page.get_by_role("button", name="Test").click()
    expect(page.locator("#preview .failed")).to_contain_text("unable to open")
    page.get_by_label("Type").fill("postgres")
    page.get_by_label("Password").fill("s3cret")
    confirm(page, "Save")
    panel.get_by_role("link", name="Re-run").click()
    confirm(page, "Re-run 1 task in 1 run")
    panel.get_by_text("Create Variable city").click()
    page.get_by_label("Value").fill("서울")
    confirm(page, "Save")
    panel.get_by_role("link", name="Re-run").click()
    confirm(page, "Re-run 1 task in 1 run")

    expect(panel.locator("#panel-head .badge")).to_have_text("success")


def test_an_event_is_recorded_with_a_preview(page):
    page.goto("/datasets")
    page.locator("#list").get_by_text("s3://outside").click()
    page.get_by_text("Record an update").click()
    confirm(page, "Record it and start 1 DAG")

    expect(page.locator("#list")).to_contain_text("consumer: triggered a run")


def test_several_dags_are_paused_and_one_is_deleted_by_its_name(windward, page):
    page.goto("/")
    for name in ("first", "second"):
        page.get_by_label(f"Select {name}").check()
    page.locator("#chosen").get_by_text("Pause").click()
    confirm(page, "Pause 2 DAGs")
    assert [windward.dag(name).paused for name in ("first", "second", "doomed")] == [True, True, False]

    page.locator("#dag-doomed").get_by_label("More").click()
    page.locator("#dag-doomed").get_by_text("Delete").click()
    page.get_by_label("Type doomed to confirm").fill("doom")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("nothing was deleted")
    assert "400" in page.errors.pop()
    page.get_by_label("Type doomed to confirm").fill("doomed")
    confirm(page, "Delete the DAG and 0 runs")
    assert windward.dag("doomed").paused


def test_a_user_is_created_and_logs_in(page):
    page.goto("/admin/users")
    page.get_by_text("New user").click()
    page.get_by_label("Username").fill("ana")
    page.get_by_label("Password").fill("her own")
    confirm(page, "Save")
    page.locator("#account summary").click()
    page.get_by_text("Log out").click()

    page.get_by_label("Username").fill("ana")
    page.get_by_label("Password").fill("her own")
    page.keyboard.press("Enter")

    expect(page.locator("#dag-wide").get_by_role("switch")).to_be_disabled()


def test_updates_move_no_focus_scroll_or_row(windward, admin, page):
    page.goto("/")
    order = page.locator("tbody th a[data-open]").all_text_contents()
    page.locator("#dag-zz_filler_9 [data-open]").focus()
    scroll = page.evaluate("document.querySelector('main').scrollTop")

    admin.post("dags/gated/dagRuns", {"dag_run_id": "one"})
    expect(page.locator("#dag-gated")).to_contain_text("hold: running")
    admin.patch("dags/gated/dagRuns/one", {"state": "failed"})
    expect(page.locator("#dag-gated .status.failed")).to_be_attached()

    assert page.locator("tbody th a[data-open]").all_text_contents() == order
    assert page.evaluate("document.querySelector('main').scrollTop") == scroll > 0
    expect(page.locator("#dag-zz_filler_9 [data-open]")).to_be_focused()


def test_a_new_run_joins_the_grid_and_pushes_none_out(windward, admin, page):
    windward.wait_for_runs("wide", 40)
    page.goto("/dags/wide/grid")
    cell = page.locator("#task-load_partition_2 td a").nth(5)
    cell.focus()
    place, label = cell.bounding_box(), cell.get_attribute("aria-label")

    admin.post("dags/wide/dagRuns", {"dag_run_id": "extra"})
    expect(page.locator("thead a")).to_have_count(41)

    expect(cell).to_be_focused()
    assert (cell.bounding_box(), cell.get_attribute("aria-label")) == (place, label)
    windward.wait_for_runs("wide", 41)
    admin.call("DELETE", "dags/wide/dagRuns/extra")
    expect(page.locator("thead a")).to_have_count(40)


def test_an_edit_is_a_version_with_a_diff_and_a_break_leaves_the_dag_stale(windward, page):
    source = "with DAG('edited'):\n    BashOperator(task_id='say', bash_command='echo {}', queue='gpu')\n"
    page.goto("/")
    windward.write_dag("edited.py", source.format("one"))
    page.locator("#dag-edited [data-open]").click()
    page.get_by_role("link", name="Code").click()
    expect(page.locator("#L3 + .callout")).to_contain_text("queue has no effect")

    windward.write_dag("edited.py", source.format("two"))
    page.get_by_label("Compare").select_option("1")
    expect(page.locator(".deleted")).to_contain_text("echo one")
    expect(page.locator(".added")).to_contain_text("echo two")

    windward.write_dag("edited.py", source + "oops(")
    expect(page.locator("#about")).to_contain_text("Stale")


def test_a_lost_event_stream_is_announced_and_reconnected(windward, page):
    with page.expect_response(re.compile("/events")):
        page.goto("/")
    banner = page.get_by_text("The server is unreachable. This page")

    windward.server.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_be_visible()
    finally:
        windward.server.send_signal(signal.SIGCONT)

    expect(banner).to_be_hidden()
