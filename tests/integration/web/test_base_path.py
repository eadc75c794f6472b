"""Windward behind a proxy, under the path of `[api] base_url`."""

import re
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

import pytest
import requests

from windward.web.core.middleware import base_path_of

from support.http_proxy import reverse_proxy
from support.instance import WAIT_TIMEOUT, WindwardInstance
from support.web_client import PASSWORD, create_user

PATH = "/team/windward"
DAGS = """
from airflow.providers.standard.operators.hitl import ApprovalOperator

with DAG("etl", doc_md="[Charts](/grafana/etl)", owner_links={"airflow": "/people/airflow"}):
    @task(outlets=[Asset("s3://shop/orders")])
    def extract():
        print('<a href="/printed">')
        return 1

    @task
    def load():
        raise KeyError("total")

    extract() >> load()
    ApprovalOperator(task_id="approve", subject="Go on?")
"""
AUTHORS_LINKS = {"/grafana/etl", "/people/airflow"}
#: Attributes whose text may start with a slash, and which no browser or script takes for an address.
NOT_ADDRESSES = {"id", "value", "title", "placeholder", "aria-label", "data-key"}


class Addresses(HTMLParser):
    """Collects each attribute of a page that looks like an address on this host."""

    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name not in NOT_ADDRESSES and value and value.startswith("/"):
                self.found.append((name, value))


@pytest.fixture(scope="module")
def proxy():
    with reverse_proxy(PATH) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def windward(tmp_path_factory, proxy):
    settings = {"WINDWARD__API__BASE_URL": f"{proxy.url}/", "WINDWARD__API__EXPOSE_CONFIG": "True"}
    with WindwardInstance(tmp_path_factory.mktemp("base_path"), **settings) as instance:
        instance.write_dag("etl.py", DAGS)
        instance.start(proxy.server_port).wait(lambda: instance.dag("etl"))
        proxy.caller(create_user(instance, "root", "Admin")).post("dags/etl/dagRuns", {"dag_run_id": "one"})
        instance.wait(lambda: instance.tasks("etl")["load"].state == "failed")
        yield instance


@pytest.fixture
def browser(windward, proxy):
    """A session that is logged in by its cookie."""
    caller = proxy.caller()
    caller.send("POST", "/login", data={"username": "root", "password": PASSWORD})
    return caller


def test_every_address_on_every_page_is_under_the_path(browser, proxy):
    queue, seen, attributes, outside = [PATH], set(), set(), set()
    for address in queue:
        response = browser.session.get(proxy.origin + address, timeout=WAIT_TIMEOUT)
        assert response.status_code == 200, address
        if not response.headers["Content-Type"].startswith("text/html"):
            continue
        for attribute, found in Addresses(response.text).found:
            attributes.add(attribute)
            kind = (urlsplit(found).path, *re.findall(r"(?:task|tab)=\w+", found))
            if not found.startswith(f"{PATH}/"):
                outside.add(found)
            elif attribute in ("href", "src") and kind not in seen:
                seen.add(kind)
                queue.append(found)

    assert outside == AUTHORS_LINKS, "An attribute that holds an address must be in base_path.ADDRESS_ATTRIBUTES."
    assert attributes >= {"href", "src", "action", "data-stream"}
    assert {f"{PATH}{page}" for page in ("/docs", "/admin/users", "/dags/etl/gantt", "/approvals")} <= {
        kind[0] for kind in seen
    }
    assert proxy.strays == []


def test_a_visitor_logs_in_and_out_under_the_path(windward, proxy):
    browser = proxy.caller()
    asked = browser.send("GET", "/dags/etl/graph")
    form = {"username": "root", "password": PASSWORD, "next": "/dags/etl/graph"}
    entered = browser.send("POST", "/login", data=form)

    assert asked.headers["Location"] == f"{PATH}/login?next=%2Fdags%2Fetl%2Fgraph"
    assert entered.headers["Location"] == f"{PATH}/dags/etl/graph"
    assert [cookie.path for cookie in browser.session.cookies] == [PATH]
    assert browser.send("POST", "/logout").headers["Location"] == f"{PATH}/login"
    assert list(browser.session.cookies) == []


@pytest.mark.parametrize(("referer", "back"), [("/runs?state=failed", "/runs?state=failed"), ("?q=e", "/?q=e")])
def test_a_form_leads_back_to_the_page_that_opened_it(browser, proxy, referer, back):
    response = browser.send("POST", "/preferences", data={"confirm": ""}, headers={"Referer": proxy.url + referer})

    assert response.headers["Location"] == PATH + back


def test_airflows_addresses_redirect_under_the_path(browser):
    assert browser.send("GET", "/dags/etl/runs/one").headers["Location"] == f"{PATH}/dags/etl/grid?run=one"


def test_a_tasks_output_is_not_rewritten(browser):
    assert "href=&#34;/printed&#34;" in browser.send("GET", "/dags/etl/grid?run=one&task=extract").text
    assert '<a href="/printed">' in browser.send("GET", "/dags/etl/log?run=one&task=extract").text


def test_the_event_stream_is_not_held_back(browser):
    with browser.send("GET", "/events", stream=True) as response:
        assert next(response.iter_lines(chunk_size=1)) == b"event: beat"


def test_the_api_answers_at_the_address_that_its_description_gives(browser, proxy):
    [server] = browser.get("/openapi.json")["servers"]
    dags = urljoin(proxy.origin, server["url"]) + "/api/v2/dags"

    assert browser.session.get(f"{dags}/etl").json()["dag_id"] == "etl"
    assert "nothing" in browser.session.get(f"{dags}/nothing").json()["detail"]


def test_a_request_without_the_path_is_served_too(windward, proxy):
    """It is what a health probe sends, and a proxy that removes the path."""
    with requests.Session() as session:
        session.trust_env = False
        direct = f"http://127.0.0.1:{proxy.server_port}"

        assert session.get(f"{direct}/health").status_code == 200
        assert f'action="{PATH}/login"' in session.get(f"{direct}/login").text


@pytest.mark.parametrize(
    ("base_url", "path"),
    [
        ("https://example.com", ""),
        ("https://example.com/", ""),
        ("example.com/flow", ""),
        ("/flow/", "/flow"),
        ("https://example.com/작업 a", "/%EC%9E%91%EC%97%85%20a"),
        ("https://example.com/%EC%9E%91", "/%EC%9E%91"),
    ],
)
def test_the_path_is_read_from_the_base_url(base_url, path):
    assert base_path_of(base_url) == path
