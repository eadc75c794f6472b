"""Every view of a lifelike installation, and the questions that someone on call puts to it."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("shop")]

SALES = "/dags/daily_sales"
#: Each page, and something that it must show.
VIEWS = {
    "/": "tr#dag-daily_sales .s-failed",
    "/login": "input[name=password]",
    f"{SALES}/grid": "tbody .retried",
    f"{SALES}/grid?task=convert_currency": ".log .error",
    f"{SALES}/grid?task=by_region&tab=details": ".instances .mark",
    f"{SALES}/grid?task=extract.orders&tab=xcom": ".xcom pre",
    "/dags/partner_feed/tree?task=wait_for_file&tab=rendered": ".values pre",
    f"{SALES}/graph": ".box.asset",
    f"{SALES}/tree": "a.again",
    f"{SALES}/gantt": "rect.critical",
    f"{SALES}/calendar": "tbody .s-failed",
    "/dags/clickstream_hourly/calendar": ".by-hour .s-success",
    f"{SALES}/runs?state=failed": ".errors li",
    f"{SALES}/code?task=convert_currency": ".marked",
    f"{SALES}/docs": ".prose table",
    f"{SALES}/audit": ".empty, .list",
    f"{SALES}/trigger": "select",
    "/rerun?dag=daily_sales": ".plan",
    "/backfill?dag=daily_sales": "input[name=from]",
    "/runs": ".list .badge",
    "/datasets": ".box.dag",
    "/backfills": ".empty, .list",
    "/approvals": ".s-awaiting_input",
    "/import-errors": ".source",
    "/search?q=sales": "#found a",
    **{f"/admin/{name}": "h1" for name in ("connections", "variables", "pools", "workers", "users", "audit", "config")},
}


def day(ago):
    return f"{datetime.now(UTC) - timedelta(ago):%Y-%m-%d}"


def serious_findings(page, axe):
    page.evaluate(axe)
    found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
    serious = (each for each in found if each["impact"] in ("serious", "critical"))
    return [
        (page.url, each["id"], each["nodes"][0]["html"][:150], each["nodes"][0]["failureSummary"]) for each in serious
    ]


@pytest.mark.parametrize(("theme", "locale", "width"), [("light", "en-US", 1440), ("dark", "ko-KR", 800)])
def test_every_view_shows_its_content_within_its_width_and_passes_axe(new_page, axe, theme, locale, width):
    page, findings = new_page(color_scheme=theme, locale=locale, viewport={"width": width, "height": 900}), []
    page.goto("/datasets")
    for path, content in (VIEWS | {page.locator("#list th a").nth(1).get_attribute("href"): ".checklist"}).items():
        page.goto(path)
        expect(page.locator(content).locator("visible=true").first).to_be_visible()
        assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= innerWidth)"), (
            path
        )
        assert page.locator("html").get_attribute("lang") == locale[:2]
        findings += serious_findings(page, axe)

    assert findings == []


def test_why_a_run_failed_takes_no_click_and_its_line_and_log_take_one(page):
    page.goto("/")

    page.get_by_text("convert_currency: KeyError 'CHF'").click()

    expect(page.locator("#failure .marked")).to_contain_text("rates[currency]")
    expect(page.locator("#failure")).to_contain_text("failed this way in 3 runs")
    expect(page.locator(".log .error")).to_be_in_viewport()


def test_why_a_task_waits_takes_no_click_and_its_root_takes_one(page):
    page.goto("/")
    expect(page.locator("#dag-warehouse_vacuum")).to_contain_text("pool warehose does not exist")
    expect(page.locator("#dag-finance_report")).to_contain_text("2 of 3, waiting for s3://finance/rates")

    page.locator("#dag-marketing_attribution .status.blocked").click()

    expect(page.locator(".causes li").last).to_contain_text("convert_currency KeyError: 'CHF'", use_inner_text=True)


def test_the_selection_carries_across_tabs_and_back_works(page):
    page.goto(f"{SALES}/grid")
    page.locator("[id='task-extract.payments'] .retried").last.click()
    expect(page.locator(".tries a")).to_have_count(2)
    expect(page.locator(".grid [aria-current]:focus")).to_have_count(1)
    page.keyboard.press("Tab")  # Focus goes on from the grid to the panel in one step.
    expect(page.locator(".grid :focus")).to_have_count(0)
    page.keyboard.press("[")
    expect(page.locator("#failure")).to_contain_text("ConnectionError")

    page.go_back()
    expect(page.locator("#failure")).to_have_count(0)
    page.keyboard.press("2")

    expect(page.locator(".box.chosen")).to_contain_text("payments")
    assert page.locator(".box.dimmed .title").all_text_contents() == ["orders", "customers"]
    expect(page.locator(".arrow.skipped")).to_have_count(2)


def test_the_graph_is_zoomed_panned_searched_and_folded(page):
    page.goto(f"{SALES}/graph")
    box = page.locator("[id='task%3Apublish']")
    fitted = box.bounding_box()

    page.get_by_label("Zoom in").click()
    assert box.bounding_box()["width"] > fitted["width"]
    before = box.bounding_box()["y"]
    page.mouse.move(300, 300), page.mouse.down(), page.mouse.move(300, 400, steps=4), page.mouse.up()
    assert round(box.bounding_box()["y"] - before) == 100
    page.get_by_label("Fit to screen").click()

    page.locator(".frame a", has_text="extract").click()
    expect(page.locator(".box.group")).to_contain_text("3 tasks")
    page.keyboard.press("/")
    page.keyboard.type("ledger")
    expect(page.locator(".box.found")).to_contain_text("totals_match_ledger")


def test_the_keyboard_moves_selects_and_finds(page):
    page.goto(f"{SALES}/grid")
    expect(page.locator(".grid [tabindex='0']")).to_have_count(1)
    for key in ("j", "ArrowDown", "Shift+ArrowDown", "Shift+ArrowLeft", "Shift+ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#block output")).to_have_text("Tasks: 2, runs: 3")
    page.keyboard.press("Escape")
    page.keyboard.press("n")
    expect(page.locator(":focus")).to_have_class(re.compile("s-failed"))

    # As the T key arrives in a Korean input mode.
    page.locator(":focus").dispatch_event("keydown", {"key": "ㅅ", "code": "KeyT", "bubbles": True})
    expect(page.get_by_role("dialog")).to_contain_text("Trigger daily_sales")
    page.keyboard.press("Escape")
    expect(page.locator(":focus")).to_have_class(re.compile("s-failed"))

    page.keyboard.press("Control+k")
    page.get_by_role("dialog").get_by_role("searchbox").fill("reindex")
    page.keyboard.press("Enter")
    expect(page.locator("#panel-title")).to_have_text("reindex")


def test_preferences_and_the_panels_width_are_kept(page):
    page.goto(f"{SALES}/grid?task=publish")
    page.locator("#resize-handle").press("ArrowLeft")
    page.get_by_title("Time zone").click()
    page.get_by_role("dialog").get_by_label("Time zone").fill("Asia/Seoul")
    page.get_by_label("Off", exact=True).check()
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Dark theme").click()
    page.get_by_role("button", name="한국어").click()

    expect(page.locator("#panel-head")).to_contain_text("업스트림 실패")
    expect(page.locator("#panel-head time").first).to_have_text(re.compile("09:00"))
    expect(page.locator("#panel-head time").first).to_have_attribute("title", re.compile("00:00:00 UTC"))
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 28)")
    expect(page.locator("#panel")).to_have_css("width", "720px")
    assert page.evaluate(
        "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 't', bubbles: true, cancelable: true}))"
    )


def test_a_task_that_has_not_run_has_a_labelled_preview(page):
    page.goto("/dags/warehouse_vacuum/grid?task=analyze&tab=rendered")

    expect(page.locator("#rendered")).to_contain_text("This is a preview")
    assert re.search(r"echo analyze {{ ds_nodash }}\s*echo analyze \d{8}", page.locator(".values").inner_text())


def test_a_running_log_is_followed(page):
    page.goto("/dags/image_embeddings/grid?task=embed")
    last = page.locator(".line").last.inner_text()

    expect(page.locator(".line").last).not_to_have_text(last, use_inner_text=True)
    expect(page.locator(".line").last).to_be_in_viewport()
    assert len(set(lines := page.locator(".line span").all_text_contents())) == len(lines)


def test_a_range_of_the_calendar_is_offered_for_rerun(page):
    page.goto(f"{SALES}/calendar")
    page.locator("tbody .s-failed").last.hover()
    page.mouse.down()
    page.locator("tbody td").first.hover()
    page.mouse.up()

    page.locator("#block").get_by_text("Re-run failed").click()

    expect(page.get_by_label("To", exact=True)).to_have_value(day(0))
    expect(page.locator("#confirm")).to_contain_text("Re-run")
