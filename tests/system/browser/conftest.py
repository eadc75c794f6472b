"""Chromium, and a server with the sample DAGs of the README's screenshots."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.instance import ROOT, WAIT_TIMEOUT, WindwardInstance
from support.servers import find_program, skip_or_fail
from support.web_client import PASSWORD, WebClient, create_user

expect.set_options(timeout=WAIT_TIMEOUT * 1000)


@pytest.fixture(scope="module")
def chromium():
    path = find_program("Chromium", ["chromium"])
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture(scope="module")
def axe():
    path = ROOT / ".venv/axe.min.js"
    return (
        path.read_text("utf-8")
        if path.exists()
        else skip_or_fail("axe-core is not there: `make drills` gets it with npm.")
    )


@pytest.fixture(scope="module")
def windward(tmp_path_factory, request, chromium):
    """A running server for a whole module, with the module's `FILES`, or else the sample DAGs."""
    settings = {"WINDWARD__API__EXPOSE_CONFIG": "True", "WINDWARD__CORE__TEST_CONNECTION": "Enabled"}
    settings |= getattr(request.module, "SETTINGS", {})
    with WindwardInstance(tmp_path_factory.mktemp("browser"), **settings) as instance:
        files = getattr(request.module, "FILES", None)
        for name, body in (files or {"churn.py": "import panads  # dag"}).items():
            instance.write_dag(name, body)
        if not files:
            shutil.copytree(ROOT / "docs/screenshots/dags", instance.folder, dirs_exist_ok=True)
        instance.start()
        if files:
            instance.wait(lambda: len(instance.files()) >= len(files))
        else:
            for count in (11, 22, 33, 44):  # In steps, so that each gets the whole timeout.
                instance.wait_for_runs("daily_sales", count)
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    return WebClient(windward, create_user(windward, "root", "Admin"))


@pytest.fixture
def new_page(chromium, admin):
    """A function that opens a page that is logged in. The test fails if a console error is left in `page.errors`."""
    pages = []

    def make(**options):
        context = chromium.new_context(**{"base_url": admin.base, "viewport": {"width": 1440, "height": 900}} | options)
        context.set_default_timeout(WAIT_TIMEOUT * 1000)
        context.request.post("/login", form={"username": "root", "password": PASSWORD}, max_redirects=0)
        pages.append(page := context.new_page())
        page.errors = []
        page.on("console", lambda message: page.errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        return page

    yield make
    for page in pages:
        page.context.close()
    assert [error for page in pages for error in page.errors] == []


@pytest.fixture
def page(new_page):
    return new_page()
