import asyncio
import base64
import json
from datetime import datetime
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import pytest
import requests
import tenacity
from airflow.providers.http.exceptions import HttpErrorException, HttpMethodException
from airflow.providers.http.hooks.http import HttpAsyncHook, HttpHook
from airflow.providers.http.operators.http import HttpOperator, SimpleHttpOperator
from airflow.providers.http.sensors.http import HttpSensor

from windward import DAG, AirflowException, task

from support import servers

DATE = datetime(2024, 3, 1)


def recorder():
    """A handler that answers with the query, and notes each request. `statuses` are for the first ones."""
    site = SimpleNamespace(seen=[], statuses=[])

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url = urlsplit(self.path)
            query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            site.seen.append(
                SimpleNamespace(method=self.command, path=url.path, query=query, body=body, headers=self.headers)
            )
            self.send_response(site.statuses.pop(0) if site.statuses else 302 if "to" in query else 200)
            self.send_header("Location", query.get("to", "/"))
            self.end_headers()
            self.wfile.write(json.dumps(query).encode())

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    return Handler, site


@pytest.fixture
def connect(airflow2, monkeypatch):
    monkeypatch.setenv("no_proxy", servers.HOST)

    def connect(**fields):
        monkeypatch.setenv("AIRFLOW_CONN_HTTP_DEFAULT", json.dumps({"conn_type": "http", **fields}))

    return connect


@pytest.fixture
def site(connect):
    handler, site = recorder()
    with servers.http(handler) as site.url:
        connect(host=site.url)
        yield site


def result_of(kind, **arguments):
    seen = []
    with DAG("d", schedule=None) as dag:
        first = kind(task_id="a", **arguments)
        first >> task(lambda ti: seen.append(ti.xcom_pull(task_ids="a")), task_id="b")()
    dag.test(DATE)
    return seen[0] if seen else "failed"


@pytest.mark.built_in
def test_data_is_the_query_of_a_get_and_the_body_of_anything_else(site):
    HttpHook("get").run("a", {"x": 1}, params={"y": 2})
    HttpHook().run("/b", {"x": 1})
    HttpHook("PUT").run("c", json={"x": 1})

    assert [(each.method, each.path, each.query, each.body) for each in site.seen] == [
        ("GET", "/a", {"x": "1", "y": "2"}, b""),
        ("POST", "/b", {}, b"x=1"),
        ("PUT", "/c", {}, b'{"x": 1}'),
    ]


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"host": "h", "schema": "https", "port": 8443}, "https://h:8443/a"),
        pytest.param({"host": "https://h/v1", "port": 8443}, "https://h:8443/v1/a", marks=pytest.mark.built_in),
        pytest.param({"uri": "https://h/v1"}, "https://h/v1/a", marks=pytest.mark.built_in),
        pytest.param({"uri": "http://[::1]:81"}, "http://[::1]:81/a", marks=pytest.mark.built_in),
    ],
)
def test_the_url_is_put_together_from_the_connection(connect, fields, url):
    connect(**fields)

    assert HttpHook().url_from_endpoint("a") == url


@pytest.mark.built_in
def test_there_is_no_default_connection_but_a_whole_url_needs_none(site, monkeypatch):
    monkeypatch.delenv("AIRFLOW_CONN_HTTP_DEFAULT")

    with pytest.raises(AirflowException, match="no connection 'http_default'"):
        HttpHook().run("a")
    assert HttpHook("GET", None).run(f"{site.url}/a?x=1").json() == {"x": "1"}


@pytest.mark.built_in
def test_a_connection_gives_the_login_and_headers_but_keeps_its_options(site, connect):
    connect(host=site.url, login="ada", password="pass", extra={"X-Key": "k", "X-Version": 2, "timeout": "30"})
    HttpHook().run(headers={"X-Key": "mine"})
    headers = site.seen[0].headers

    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"ada:pass"
    assert (headers["X-Key"], headers["X-Version"], headers["timeout"]) == ("mine", "2", None)


@pytest.mark.parametrize("get", [HttpHook("GET").run, lambda **how: asyncio.run(HttpAsyncHook("GET").run(**how))])
@pytest.mark.built_in
def test_a_redirect_to_another_host_does_not_take_the_connections_key(site, connect, get):
    connect(host=site.url, extra={"X-Key": "k"})
    handler, other = recorder()
    with servers.http(handler) as elsewhere:
        get(data={"to": "/moved"})
        get(data={"to": elsewhere})

    assert [each.headers["X-Key"] for each in site.seen + other.seen] == ["k", "k", "k", None]


def test_an_error_status_raises_unless_checking_is_off(site):
    site.statuses += [404, 404]

    with pytest.raises(HttpErrorException, match=r"^404:Not Found") as raised:
        HttpHook().run()
    assert raised.value.__cause__.response.status_code == 404
    assert HttpHook().run(extra_options={"check_response": False}).status_code == 404


@pytest.mark.built_in
def test_a_certificate_is_verified_unless_the_connection_says_otherwise(connect, tmp_path):
    context, trusted = servers.certificate(tmp_path)
    with servers.http(recorder()[0], tls=context) as url:
        connect(uri=url)
        with pytest.raises(requests.exceptions.SSLError):
            HttpHook().run()
        assert HttpHook().run(extra_options={"verify": trusted}).ok
        assert asyncio.run(HttpAsyncHook().run(extra_options={"verify": trusted})).ok
        connect(uri=f"{url}?verify=False")
        with pytest.warns(match="Unverified"):
            assert HttpHook().run().ok


@pytest.mark.built_in
def test_a_subclass_may_bring_its_own_session(site):
    class WithToken(HttpHook):
        def get_conn(self, headers):
            session = super().get_conn(headers)
            session.headers["Authorization"] = "Bearer t"
            return session

    WithToken().run("a")

    assert site.seen[0].headers["Authorization"] == "Bearer t"


@pytest.mark.parametrize("deferrable", [False, True])
def test_the_result_is_the_text_or_what_the_filter_makes_of_it(site, deferrable):
    request = {"method": "GET", "data": {"day": "{{ ds }}"}, "deferrable": deferrable}

    assert result_of(SimpleHttpOperator, **request) == '{"day": "2024-03-01"}'
    assert result_of(HttpOperator, response_filter=lambda r, ds: r.json() == {"day": ds}, **request) is True
    assert result_of(HttpOperator, response_check=lambda response: "x" in response.json(), **request) == "failed"


@pytest.mark.parametrize("deferrable", [False, pytest.param(True, marks=pytest.mark.built_in)])
def test_each_page_changes_the_first_request(site, deferrable):
    def following(response):
        page = int(response.json().get("page", 1))
        return {"data": {"page": page + 1}} if page < 3 else None

    pages = result_of(HttpOperator, method="GET", data={"q": "a"}, pagination_function=following, deferrable=deferrable)

    assert list(map(json.loads, pages)) == [{"q": "a"}, {"q": "a", "page": "2"}, {"q": "a", "page": "3"}]


def test_a_deferred_request_that_fails_fails_the_task(site, capsys):
    site.statuses += [503] * 3

    assert result_of(HttpOperator, deferrable=True) == "failed"
    assert "503:Service Unavailable" in capsys.readouterr().out


def test_retry_args_repeat_a_request_even_if_it_was_to_be_deferred(site):
    site.statuses += [500, 500]

    assert result_of(HttpOperator, retry_args={"stop": tenacity.stop_after_attempt(3)}, deferrable=True) == "{}"
    assert len(site.seen) == 3


@pytest.mark.built_in
def test_an_unknown_option_is_rejected_at_once(airflow2):
    with pytest.raises(TypeError, match="Did you mean 'timeout'"):
        HttpOperator(task_id="a", extra_options={"timout": 1})


@pytest.mark.parametrize(
    ("statuses", "options", "result"),
    [
        ([404, 404], {}, None),
        ([404, 404], {"deferrable": True}, None),
        ([404, 500], {}, "failed"),
        pytest.param([503, 502], {"response_error_codes_allowlist": ["502", 503]}, None, marks=pytest.mark.built_in),
        ([202, 202], {"response_check": lambda response: response.status_code == 200}, None),
    ],
)
def test_a_sensor_waits_through_the_statuses_that_mean_not_yet(site, statuses, options, result):
    site.statuses += statuses

    assert result_of(HttpSensor, endpoint="a", poke_interval=0.01, **options) == result
    assert len(site.seen) == (2 if result else 3)


@pytest.mark.built_in
def test_the_async_hook_retries_only_the_servers_own_errors(site):
    async def fetch():
        return await (await HttpAsyncHook("GET", retry_delay=0).run(data={"x": "1"})).text()

    site.statuses += [500, 502, 200, 400]

    assert asyncio.run(fetch()) == '{"x": "1"}'
    with pytest.raises(HttpErrorException, match=r"^400") as raised:
        asyncio.run(fetch())
    assert (len(site.seen), raised.value.__cause__.status) == (4, 400)


def test_the_async_hook_rejects_an_unknown_method(site):
    async def fetch():
        async with aiohttp.ClientSession() as session:
            await HttpAsyncHook("FETCH").run(session=session)

    with pytest.raises(HttpMethodException, match="FETCH"):
        asyncio.run(fetch())
    assert site.seen == []


@pytest.mark.built_in
def test_the_cause_of_an_http_error_does_not_show_the_query(site):
    site.statuses += [404, 404]

    with pytest.raises(HttpErrorException) as blocking:
        HttpHook("GET").run("a?key=hunter22")
    with pytest.raises(HttpErrorException) as awaited:
        asyncio.run(HttpAsyncHook("GET").run(endpoint="a?key=hunter22"))

    assert "hunter22" not in f"{blocking.value.__cause__} {awaited.value.__cause__}"
