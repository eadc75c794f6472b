"""Chromium, on a server that has the made-up shop of the README's screenshots."""

import os
import shutil

import pytest
from callers import PASSWORD, Caller, enrol
from instance import PATIENCE, ROOT, Instance
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=PATIENCE * 1000)


def required(found, name):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


@pytest.fixture(scope="module")
def chromium():
    program = required(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture(scope="module")
def axe():
    path = ROOT / ".venv/axe.min.js"
    return required(path.exists() and path, "axe-core").read_text("utf-8")


@pytest.fixture(scope="module")
def windward(tmp_path_factory, request, chromium):
    """With a module's `FILES`, or else the shop."""
    settings = {"WINDWARD__API__EXPOSE_CONFIG": "True", "WINDWARD__CORE__TEST_CONNECTION": "Enabled"}
    with Instance(tmp_path_factory.mktemp("browser"), **settings) as instance:
        files = getattr(request.module, "FILES", None)
        for name, body in (files or {"churn.py": "import panads  # dag"}).items():
            instance.write_dag(name, body)
        if not files:
            shutil.copytree(ROOT / "docs/screenshots/dags", instance.folder, dirs_exist_ok=True)
        instance.start()
        if files:
            instance.wait(lambda: len(instance.files()) >= len(files))
        else:
            instance.wait_for_runs("daily_sales", 44)
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    return Caller(windward, enrol(windward, "root", "Admin"))


@pytest.fixture
def new_page(chromium, admin):
    """Logged in. A test fails if any of its pages logs an error that it has not taken out of `page.errors`."""
    pages = []

    def make(**options):
        context = chromium.new_context(**{"base_url": admin.base, "viewport": {"width": 1440, "height": 900}} | options)
        context.set_default_timeout(PATIENCE * 1000)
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
