"""The forms of Admin in a real browser, which changes line ends, keeps typed text and moves the focus."""

import pytest
from playwright.sync_api import expect

from windward.store import variables_and_connections

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("admin")]

FILES = {
    "one.py": """
with DAG("one", params={"share": 0.25, "rows": Param(5, type="integer")}):
    EmptyOperator(task_id="nothing")
"""
}


def stored_variable(windward, key):
    value = windward.query(variables_and_connections.get_variable, key)
    return value, windward.query(variables_and_connections.variable_descriptions)[key]


def save(page):
    page.locator("#confirm").click()
    expect(page.locator("dialog")).to_be_hidden()


def test_text_survives_the_browser(windward, admin, page):
    value, description = "\n  first\r\nsecond\rthird\0\t \n", "\r\n two\r\nlines "
    admin.post("variables", {"key": "text", "value": value, "description": description})
    page.goto("/admin/variables")

    page.get_by_role("link", name="text", exact=True).click()
    save(page)

    assert stored_variable(windward, "text") == (value, description)


def test_a_conflict_keeps_what_was_typed_and_overwrites_only_when_asked(windward, admin, page):
    admin.post("variables", {"key": "shared", "value": "first"})
    page.goto("/admin/variables")
    page.get_by_role("link", name="shared", exact=True).click()
    page.locator("#field-value").fill("mine")
    admin.patch("variables/shared", {"key": "shared", "value": "theirs"})

    page.locator("#confirm").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing was saved")
    expect(page.locator(".conflict")).to_contain_text("theirs")
    expect(page.locator("#field-value")).to_have_value("mine")
    assert "409" in page.errors.pop()
    assert stored_variable(windward, "shared")[0] == "theirs"

    page.get_by_label("Replace this with what I typed").check()
    save(page)
    assert stored_variable(windward, "shared")[0] == "mine"


def test_the_answer_of_a_connection_test_goes_when_it_is_out_of_date(windward, admin, page):
    admin.post(
        "connections",
        {"connection_id": "db", "conn_type": "sqlite", "host": str(windward.root / "x.db"), "password": "s3cret"},
    )
    page.goto("/admin/connections")
    page.get_by_role("link", name="db", exact=True).click()
    answer, held = page.locator("dialog #preview"), []
    page.get_by_role("button", name="Test").click()
    expect(answer).to_have_text("The connection works.")

    page.route("**/admin/connections/edit", lambda route: held.append(route), times=1)
    with page.expect_request("**/admin/connections/edit"):
        page.get_by_role("button", name="Test").click()
    expect(answer).to_have_text("Testing…")
    held.pop().continue_()
    expect(answer).to_have_text("The connection works.")

    page.locator("#field-password").fill("another")
    expect(answer).to_be_hidden()


def test_the_focus_goes_to_a_neighbour_after_a_delete_by_keyboard(admin, page):
    for key in ("row_a", "row_b", "row_c"):
        admin.post("variables", {"key": key, "value": ""})
    page.goto("/admin/variables?q=row_")

    for deleted, focused in (("row_b", "#row-row_c th a"), ("row_c", "#row-row_a th a"), ("row_a", "main")):
        page.get_by_label(f"Delete {deleted}").press("Enter")
        expect(page.locator("#field-name")).to_be_focused()
        page.keyboard.type(deleted)
        page.keyboard.press("Enter")
        expect(page.locator(focused)).to_be_focused()


def test_the_focus_returns_to_the_menu_that_opened_a_dialog(page):
    page.goto("/")
    menu = page.locator("#dag-one summary")
    menu.press("Enter")
    page.locator("#dag-one").get_by_text("Delete").press("Enter")
    expect(page.locator("#field-name")).to_be_focused()

    page.keyboard.press("Escape")

    expect(menu).to_be_focused()


def test_numbers_are_sent_as_they_were_meant(windward, page):
    page.goto("/")
    page.locator("#dag-one").get_by_label("Trigger").click()
    page.get_by_label("share").fill(".5")
    page.get_by_label("rows").fill("06.0")
    save(page)

    assert repr(windward.runs("one")[0].conf) == "{'share': 0.5, 'rows': 6}"
