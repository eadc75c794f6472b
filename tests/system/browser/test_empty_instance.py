import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.drill

FILES = {"forgot.py": "def make():\n    return DAG('never_made')\n"}


def test_an_empty_folder_explains_itself_and_its_example_appears_once_saved(windward, page):
    page.goto("/")
    expect(page.locator(".empty")).to_contain_text(str(windward.folder))
    expect(page.locator(".empty dd").first).to_contain_text("defines no DAG")

    windward.write("hello.py", page.locator(".empty pre").inner_text())

    expect(page.locator("#dag-hello")).to_contain_text("Every hour")
