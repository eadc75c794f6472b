"""The scripts of the pages, behind a proxy that serves Windward under a path."""

import pytest
from playwright.sync_api import expect

from support.http_proxy import reverse_proxy
from support.instance import WAIT_TIMEOUT, WindwardInstance
from support.web_client import PASSWORD, create_user

pytestmark = pytest.mark.drill

DAG = """
with DAG("slow"):
    @task
    def talk():
        print("first line")
        pass_gate("second")
        print("second line")
        pass_gate("end")
    talk()
"""


@pytest.mark.parametrize("strips_path", [False, True])
def test_dialogs_live_updates_and_logins_stay_under_the_path(chromium, tmp_path, strips_path):
    with (
        reverse_proxy("/team/windward", strips_path=strips_path) as proxy,
        WindwardInstance(tmp_path, WINDWARD__API__BASE_URL=proxy.url) as windward,
        chromium.new_context() as context,
    ):
        windward.write_dag("slow.py", DAG)
        windward.start(proxy.server_port).wait(lambda: windward.dag("slow"))
        create_user(windward, "root", "Admin")
        context.set_default_timeout(WAIT_TIMEOUT * 1000)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(str(error)))

        def log_in():
            page.locator("[name=username]").fill("root")
            page.locator("[name=password]").fill(PASSWORD)
            page.keyboard.press("Enter")

        page.goto(proxy.url)
        log_in()
        page.get_by_role("link", name="slow", exact=True).click()
        page.locator('a[href*="/trigger"]').first.click()
        page.get_by_role("dialog").locator("#confirm").click()
        windward.wait(lambda: windward.runs("slow") and windward.tasks("slow")["talk"].state == "running")

        address = f"{proxy.url}/dags/slow/grid?task=talk"
        page.goto(address)
        expect(page.locator(".log")).to_contain_text("first line")
        windward.open_gate("second")
        expect(page.locator(".log")).to_contain_text("second line")

        context.clear_cookies()
        windward.open_gate("end")  # The page hears of it, fetches itself, and finds that its login has ended.
        log_in()
        expect(page.locator("#panel")).to_contain_text("second line")

        assert page.url.startswith(f"{proxy.url}/dags/slow/grid?")
        assert (proxy.strays, errors) == ([], [])
