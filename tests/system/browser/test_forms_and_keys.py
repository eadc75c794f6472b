"""What only a browser shows: the values that a form sends, keys, and what fits."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("details")]

LONG = "very_long_name_" * 8
FILES = {
    "made.py": rf"""
import pendulum
from airflow.providers.standard.sensors.python import PythonSensor

params = dict(
    own=Param(["z", "a"], type="array", examples=["a", "b"]),
    many=Param(None, type=["null", "array"], examples=["a", "b"]),
    maybe=Param(None, type=["null", "boolean"]),
    optional=Param("x", type=["null", "string"]),
    pick=Param(None, enum=["a", None]),
    day=Param(None, type=["null", "string"], format="date"),
    lines="\none\r\ntwo",
    plain="x",
    free=None,
    ratio=1e-7,
)
with DAG("formal", schedule="@daily", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 1), params=params):
    EmptyOperator(task_id="nothing")

with DAG("fine"):
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")

ONCE = dict(schedule="@once", start_date=datetime(2024, 1, 1))

with DAG("{LONG}", **ONCE):
    BashOperator(task_id="bad", bash_command="false")

with DAG("motley", **ONCE):
    BashOperator(task_id="bad", bash_command="false") >> EmptyOperator(task_id="blocked")
    BashOperator(task_id="skip", bash_command="exit 99")
    BashOperator(task_id="retry", bash_command="false", retries=1, retry_delay=timedelta(hours=1))
    poke = PythonSensor(task_id="poke", python_callable=lambda: False)
    EmptyOperator(task_id="good") >> poke >> EmptyOperator(task_id="then")

with DAG("seoul", schedule="15 9-17 * * 1-5", start_date=pendulum.datetime(2999, 1, 1, tz="Asia/Seoul")):
    EmptyOperator(task_id="nothing")
"""
}
FITS = "(each) => each.scrollWidth <= each.clientWidth && each.scrollHeight <= each.clientHeight"


def confirm(page):
    page.locator("#confirm").click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_params_keep_their_defaults_until_they_are_touched(windward, page):
    defaults = {name: each.default for name, each in windward.dag("formal").spec.params.items()}
    page.goto("/dags/formal/grid")

    page.keyboard.press("t")
    confirm(page)
    assert windward.runs("formal")[-1].conf == defaults

    page.keyboard.press("t")
    page.get_by_label("optional").fill("")
    page.get_by_label("plain").fill("")
    page.get_by_label("maybe").select_option("false")
    page.get_by_role("group", name="own").get_by_label("a").uncheck()
    confirm(page)
    assert windward.runs("formal")[-1].conf == defaults | {"optional": None, "plain": "", "maybe": False, "own": ["z"]}

    page.keyboard.press("b")
    page.get_by_label("From").fill("2023-01-01")
    page.get_by_label("To", exact=True).fill("2023-01-01")
    confirm(page)
    assert windward.wait(lambda: [run for run in windward.runs("formal") if run.backfill])[0].conf == defaults


@pytest.mark.parametrize("tab", ["grid", "graph"])
def test_a_new_run_does_not_replace_the_one_being_read(windward, admin, page, tab):
    admin.post("dags/fine/dagRuns", {"dag_run_id": f"read_{tab}"})
    page.goto(f"/dags/fine/{tab}?task=first")
    expect(page).to_have_url(f"/dags/fine/{tab}?task=first&run=read_{tab}")

    admin.post("dags/fine/dagRuns", {"dag_run_id": f"new_{tab}"})
    expect(page.locator(f"thead a[href*=new_{tab}], option[value=new_{tab}]")).to_be_attached()

    expect(page.locator("#panel-head dd a")).to_have_attribute("title", f"read_{tab}")


def test_a_block_that_succeeded_is_planned_at_once(windward, admin, page):
    admin.post("dags/fine/dagRuns", {"dag_run_id": "block"})
    windward.wait(lambda: all(run.ended_at for run in windward.runs("fine")))
    page.goto("/dags/fine/grid")
    expect(page.locator(".grid [tabindex='0']")).to_be_visible()

    page.locator("#task-first td a").last.drag_to(page.locator("#task-second td a").last)
    page.keyboard.press("r")

    expect(page.locator("#confirm")).to_have_text("Re-run 2 tasks in 1 run")
    expect(page.get_by_label("Everything")).to_be_checked()


@pytest.mark.parametrize(("key", "named"), [("r", "#dialog-title"), ("p", "#dialog-form")])
def test_a_key_acts_on_the_dags_that_are_ticked(page, key, named):
    page.goto("/")
    for name in ("fine", "formal"):
        page.get_by_label(f"Select {name}").check()

    page.keyboard.press(key)

    for name in ("fine", "formal"):
        expect(page.locator(named)).to_contain_text(name)


def test_the_list_shows_every_state_and_the_whole_schedule_with_its_zone(page):
    page.goto("/")

    expect(page.locator("#dag-motley .counts a")).to_have_count(7)
    expect(page.locator("#dag-seoul .schedule")).to_contain_text("Friday, Asia/Seoul")
    assert page.locator("#dag-motley .tasks").evaluate(FITS)
    assert page.locator("#dag-seoul .schedule > div").evaluate(FITS)


def test_a_long_dag_id_leaves_room_for_its_error(windward, new_page):
    windward.wait_for_runs(LONG)
    page = new_page(viewport={"width": 800, "height": 900})
    page.goto("/runs?state=failed")

    error = page.locator("#errors span").last
    expect(error).to_be_in_viewport(ratio=1)
    assert error.evaluate(FITS)


def test_the_gantts_legend_has_the_colours_of_its_bars(page):
    page.goto("/dags/motley/gantt")

    for state in ("running", "failed"):
        fill = page.locator(f"rect.work.s-{state}").first.evaluate("(bar) => getComputedStyle(bar).fill")
        expect(page.locator(f".key.s-{state}")).to_have_css("background-color", fill)
