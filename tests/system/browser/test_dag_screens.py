"""A DAG's tabs and its task panel on small screens, and a log that is followed as it grows."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("dag_screens")]

DAG_ID = "customer_revenue_reconciliation_for_every_region"
TASK_ID = "reconcile_orders_with_settlements_of_the_day"
FILES = {
    "screens.py": f"""
with DAG({DAG_ID!r}, tags=["finance", "매출"], description="Reconciles the orders with the settlements"):
    @task(task_id={TASK_ID!r}, retries=1, retry_delay=timedelta(0))
    def reconcile():
        for number in range(100):
            print("batch", number)
        row = {{"amount": 10}}
        return row["amount"] * row["exchange_rate"]

    reconcile()

with DAG("progress"):
    @task
    def copy():
        print("copying...", end="", flush=True)
        pass_gate("half")
        print(" half", end="", flush=True)
        pass_gate("all")
        print(" done")

    copy()
"""
}
PANEL = f"/dags/{DAG_ID}/grid?task={TASK_ID}"
#: The names and controls that reach past the screen's edge, or whose text is cut off.
CUT_OFF = """() => [...document.querySelectorAll("#about :is(h1, .tabs a), #panel-title, #dag :is(.button, select)")]
    .filter((node) => node.checkVisibility())
    .filter((node) => node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1)
    .map((node) => node.textContent)"""


@pytest.fixture(scope="module")
def failed(windward, admin):
    admin.post(f"dags/{DAG_ID}/dagRuns", {"dag_run_id": "one"})
    windward.wait_for_runs(DAG_ID)


def test_a_failed_tasks_log_has_room_on_a_small_laptop(new_page, failed):
    page = new_page(viewport={"width": 1366, "height": 650})
    page.goto(PANEL)

    expect(page.locator("#failure .marked")).to_be_in_viewport(ratio=1)
    expect(page.locator(".line.error")).to_be_in_viewport(ratio=1)
    log = page.locator(".log").bounding_box()
    assert min(log["height"], 650 - log["y"]) >= 260


@pytest.mark.parametrize("width", [390, 800])
def test_no_name_or_control_is_cut_off_on_a_narrow_screen(new_page, failed, width):
    page = new_page(viewport={"width": width, "height": 844})
    tabs = [f"/dags/{DAG_ID}/{tab}" for tab in ("grid", "graph", "tree", "gantt", "calendar", "code", "docs")]

    for address in [*tabs, PANEL]:
        page.goto(address)
        assert page.evaluate(CUT_OFF) == [], address
        assert page.locator("#about h1").bounding_box()["width"] > 250, address


def test_a_followed_line_grows_in_place(windward, admin, page):
    admin.post("dags/progress/dagRuns", {"dag_run_id": "one"})
    page.goto("/dags/progress/grid?task=copy")
    lines = page.locator(".line span", has_text="copying")

    expect(lines).to_have_text(["copying..."])
    windward.open_gate("half")
    expect(lines).to_have_text(["copying... half"])
    windward.open_gate("all")
    expect(lines).to_have_text(["copying... half done"])
