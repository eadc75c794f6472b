"""Exporting connections, and importing that file again."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("transfers")]

FILES = {"d.py": 'with DAG("d"): EmptyOperator(task_id="t")'}


def test_an_export_lists_what_it_leaves_out_and_can_be_imported(page, admin, tmp_path):
    admin.post("connections", {"connection_id": "Sales.db", "conn_type": "postgres", "password": "plum-tree-71"})
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto("/admin/connections")

    page.get_by_role("link", name="Export, without secrets").click()
    expect(page.locator("#left-out")).to_have_text("Sales.db (password)")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    exported = json.loads(download.value.path().read_text("utf-8"))
    (tmp_path / "c.json").write_text(json.dumps({"copy": exported["Sales.db"]}))
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Import", exact=True).click()
    page.get_by_label("File").set_input_files(tmp_path / "c.json")
    page.locator("#confirm").click()

    expect(page.get_by_text("set them by hand: copy (password)")).to_be_visible()
    expect(page.locator("#row-copy")).to_be_visible()
