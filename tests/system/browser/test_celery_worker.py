"""A running task's page, when its log is in PostgreSQL and it runs on a Celery worker behind a proxy."""

import psutil
import pytest
from playwright.sync_api import expect

from support import databases, servers
from support.celery_workers import CeleryWorker, celery_settings
from support.http_proxy import reverse_proxy
from support.instance import WAIT_TIMEOUT, WindwardInstance
from support.web_client import PASSWORD, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("postgres")]

DAG = """
with DAG("remote"):
    @task
    def talk():
        note("pid", os.getpid())
        print("주문 needle")
        for number in range(1500):
            print(f"line {number}")
        pass_gate("more")
        print("a later line")
        pass_gate("never")

    talk() >> EmptyOperator(task_id="after")
"""


def test_a_log_is_followed_searched_and_downloaded_and_its_task_is_marked(chromium, tmp_path):
    with (
        servers.redis() as broker,
        reverse_proxy("/windward") as proxy,
        WindwardInstance(tmp_path, **databases.environment("postgres"), **celery_settings(broker)) as windward,
        chromium.new_context(viewport={"width": 1440, "height": 900}) as context,
    ):
        windward.environment["WINDWARD__API__BASE_URL"] = proxy.url
        windward.write_dag("remote.py", DAG)
        windward.start(proxy.server_port, "server").wait(lambda: windward.dag("remote"))
        admin = proxy.caller(create_user(windward, "root", "Admin"))
        context.set_default_timeout(WAIT_TIMEOUT * 1000)
        context.request.post(f"{proxy.url}/login", form={"username": "root", "password": PASSWORD}, max_redirects=0)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(str(error)))
        log = page.locator(".log")

        with CeleryWorker(windward, "far", server=proxy.url):
            admin.post("dags/remote/dagRuns", {"dag_run_id": "one"})
            [pid] = windward.wait(lambda: windward.notes("pid"))
            page.goto(f"{proxy.url}/dags/remote/grid?run=one&task=talk")
            expect(log).to_contain_text("line 1499")
            windward.open_gate("more")
            expect(log).to_contain_text("a later line")

            page.get_by_role("searchbox", name="Search the whole log").fill("NEEDLE")
            expect(log.locator(".line span")).to_have_text(["주문 needle"])

            with page.expect_download() as download:
                page.get_by_role("link", name="Download").click()
            text = download.value.path().read_text("utf-8")
            assert (text.count(" line "), "주문 needle" in text, "a later line" in text) == (1500, True, True)

            page.locator('#panel a[href*="/mark"]').first.click()
            dialog = page.get_by_role("dialog")
            dialog.get_by_role("button", name="Mark 1 task in 1 run as success").click()
            expect(dialog).to_be_hidden()

            assert windward.wait_for_runs("remote")[0].state == "success"
            windward.wait(lambda: not psutil.pid_exists(int(pid)), "for the worker to stop the task")

        assert [attempt.state for attempt in windward.attempts("remote", "talk")] == ["success"]
        assert not list(windward.home.glob("logs/**/*.log"))
        assert (proxy.strays, errors) == ([], [])
