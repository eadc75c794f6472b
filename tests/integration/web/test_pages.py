"""The pages as a browser without scripts uses them."""

import html
import re
from urllib.parse import urlsplit

import pytest

from support.html_pages import page_text, submit
from support.web_client import PASSWORD, WebClient, create_user

MARKUP = "<img src=x onerror=alert(1)>"
FILES = {
    "hostile.py": f"""
from airflow.sdk import BaseOperatorLink, Label, TaskGroup
from airflow.providers.standard.operators.hitl import HITLOperator

M = {MARKUP!r}

class Link(BaseOperatorLink):
    name = M
    def get_link(self, operator, *, ti_key):
        return "javascript:alert(1)"

class Linked(BashOperator):
    operator_extra_links = [Link()]

with DAG("hostile", dag_display_name=M, description=M, doc_md=M + "[a](javascript:alert(1))",
         tags=[M], params={{M: Param(M, description=M)}},
         default_args={{"owner": M}}, owner_links={{M: "javascript:alert(1)"}}):
    @task(task_display_name=M, doc_md=M, map_index_template=M)
    def boom(n, ti):
        print(M)
        ti.xcom_push(M, M)
        raise ValueError(M)

    with TaskGroup("group", group_display_name=M):
        first = Linked(task_id="echo", bash_command=f"echo '{{M}}'", outlets=[Asset(uri="s3://x", name="<img/src=x>")])
    first >> Label(M) >> boom.expand(n=[1])
    HITLOperator(task_id="ask", subject=M, body=M, options=[M])
""",
    "broken.py": f"raise ValueError({MARKUP!r})  # dag",
    "chatty.py": """
with DAG("chatty"):
    @task
    def talk():
        for number in range(2500):
            print("ERROR - 고장" if number == 700 else f"line {number}")
        return list(range(200_000))
    talk()
""",
}


def test_a_visitor_is_sent_to_log_in_and_then_back(windward, admin):
    browser = WebClient(windward)
    assert (
        browser.send("GET", "/dags/etl/graph?task=clean").headers["Location"]
        == "/login?next=%2Fdags%2Fetl%2Fgraph%3Ftask%3Dclean"
    )

    wrong = browser.send("POST", "/login", data={"username": "root", "password": "guess"})
    right = browser.send("POST", "/login", data={"username": "root", "password": PASSWORD, "next": "/runs"})

    assert (wrong.status_code, 'value="root"' in wrong.text, "guess" in wrong.text) == (401, True, False)
    assert (right.headers["Location"], "HttpOnly" in right.headers["Set-Cookie"]) == ("/runs", True)
    stolen = WebClient(windward, next(iter(browser.session.cookies.values())))
    assert stolen.send("GET", "/runs").status_code == 200
    browser.send("POST", "/logout")
    assert stolen.send("GET", "/runs").status_code == 303


def test_the_printed_link_logs_in_once(windward):
    link = re.search(r"(/login\?token=\S+)", windward.output)[1]
    first, second = WebClient(windward), WebClient(windward)
    WebClient(windward, link.partition("=")[2]).get("dags", status=401)

    assert first.send("GET", link).headers["Location"] == "/"
    assert "etl" in page_text(first.send("GET", "/"))
    assert "used already" in page_text(second.send("GET", link))


@pytest.mark.parametrize(
    "elsewhere", ["//other.invalid", "https://other.invalid/", "/\\other.invalid", "/\t/other.invalid"]
)
def test_no_redirect_leaves_the_server(windward, admin, elsewhere):
    answer = WebClient(windward).send("POST", "/preferences", data={"confirm": "", "back": elsewhere})

    assert answer.headers["Location"] == "/"


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_a_write_from_another_page_is_rejected(windward, admin, headers):
    browser = WebClient(windward)
    browser.send("POST", "/login", data={"username": "root", "password": PASSWORD})

    page = browser.send("POST", "/pause", data={"dag": "daily", "confirm": ""}, headers=headers)
    api = browser.send("PATCH", "dags/daily", {"is_paused": True}, headers=headers)

    assert (page.status_code, api.status_code, windward.dag("daily").paused) == (403, 403, False)


def test_markup_stays_text_on_every_page_that_links_lead_to(windward, admin):
    admin.post("dags/hostile/dagRuns", {"dag_run_id": "one", "note": MARKUP, "conf": {"x": MARKUP}})
    admin.post("variables", {"key": MARKUP, "value": MARKUP, "description": MARKUP})
    admin.post("pools", {"name": MARKUP, "slots": 1, "description": MARKUP})
    windward.wait(lambda: [task.state for task in windward.tasks("hostile").values()].count("failed"))

    line, seen, showing = ["/", "/admin", f"/search?q={MARKUP}"], set(), 0
    for path in line:
        answer = admin.session.get(admin.base + path)
        assert answer.status_code == 200, path
        if answer.headers["Content-Type"].startswith("text/html"):
            assert not re.search(r'<img|href="javascript', answer.text), path
            assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
            showing += "&lt;img" in answer.text
        for link in map(html.unescape, re.findall(r'href="(/(?!static|docs)[^"#]*)', answer.text)):
            kind = (urlsplit(link).path, *re.findall(r"(?:task|tab)=\w+", link))
            if kind not in seen and ("hostile" in link or "/dags/" not in link):
                seen.add(kind)
                line.append(link)

    assert showing > 40


def test_a_changed_plan_needs_confirmation_again(windward, admin, finish):
    finish("etl", "first", fail=True)
    preview = admin.send("GET", "/rerun?dag=etl")
    assert "Re-run 3 tasks in 1 run" in page_text(preview)
    finish("etl", "second", fail=True)

    again = submit(admin, preview)
    assert (again.status_code, "Re-run 6 tasks in 2 runs" in again.text) == (409, True)
    assert {run.state for run in windward.runs("etl")} == {"failed"}

    assert submit(admin, again).status_code == 303
    windward.wait(lambda: {run.state for run in windward.runs("etl")} == {"success"})


def test_a_rejected_form_keeps_its_input_and_marks_the_field(admin):
    answer = submit(admin, admin.send("GET", "/dags/etl/trigger"), conf="{oops", run_id="mine")

    assert answer.status_code == 400
    assert re.search(r'name="conf" aria-invalid="true".*\n{oops', answer.text)
    assert 'value="mine"' in answer.text


def test_a_long_log_is_paged_filtered_and_searched_on_the_server(admin, finish):
    finish("chatty", "one")

    def lines(query=""):
        page = admin.send("GET", f"/dags/chatty/grid?task=talk&{query}").text
        return re.findall(r'id="at-(\d+)">.*?<span>(.*?)</span>', page)

    tail = lines()
    earlier = lines(f"before={tail[0][0]}")
    assert [text for _, text in earlier[-1:] + tail[:1]] == ["line 1500", "line 1501"]
    assert (len(tail), len(earlier)) == (1000, 1000)
    [(at, text)] = lines("level=error")
    assert lines("find=고장") == [(at, text)] == lines(f"line={at}")[200:201]
    assert admin.send("GET", "/dags/chatty/log?run=one&task=talk").text.count("\n") == 2501

    xcom = admin.send("GET", "/dags/chatty/grid?task=talk&tab=xcom")
    assert (len(xcom.text) < 30_000, "return_value list 1." in page_text(xcom)) == (True, True)
    assert len(admin.send("GET", "/dags/chatty/xcom?run=one&task=talk&key=return_value").json()) == 200_000


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("/home", "/"),
        ("/dags/etl", "/dags/etl/grid"),
        ("/dags/etl/runs/r/tasks/load/mapped/1/xcom", "/dags/etl/grid?run=r&task=load&map=1&tab=xcom"),
        ("/dags/etl/grid?dag_run_id=a+b&task_id=clean&tab=graph", "/dags/etl/graph?run=a%2Bb&task=clean"),
        ("/tree?dag_id=etl", "/dags/etl/tree"),
        ("/connection/list/", "/admin/connections"),
    ],
)
def test_airflows_addresses_lead_to_ours(admin, old, new):
    assert admin.send("GET", old).headers["Location"] == new


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/dags/elt/grid", 404, "Did you mean &#39;etl&#39;?"),
        ("/dags/etl/grid?task=claen", 404, "Did you mean &#39;clean&#39;?"),
        ("/dags/etl/grid?until=x", 400, "not a whole number"),
        ("/dags/etl/calendar?at=0001-01-01", 400, "year"),
        ("/datasets/99999999999999999999999", 404, "No DAG declares"),
        ("/runs?from=2024-02-01&to=2024-01-01", 200, "reversed"),
        ("/?q=zzz", 200, "Clear the filters"),
        ("/dags/report/grid", 200, "waiting for"),
        ("/admin/config", 200, "not exposed"),
    ],
)
def test_a_broken_or_empty_page_says_what_happened(admin, path, status, words):
    answer = admin.send("GET", path)

    assert (answer.status_code, words in answer.text) == (status, True)


def test_a_viewer_is_offered_no_action_and_is_told_the_role(windward):
    viewer = WebClient(windward, create_user(windward, "viewer", "Viewer"))

    assert "/trigger" not in viewer.send("GET", "/").text
    assert "That requires the role User" in viewer.send("GET", "/dags/etl/trigger").text


@pytest.mark.parametrize(
    ("name", "content"),
    [("v.json", '\ufeff{\r\n"도시": "서울"}'), ("v.env", "\ufeff도시=서울\r\n"), ("v.yaml", "도시: 서울\r\n")],
)
def test_variables_are_imported_as_people_save_them_and_exported_without_secrets(admin, name, content):
    admin.patch(
        "variables",
        {
            "actions": [
                {
                    "action": "create",
                    "action_on_existence": "overwrite",
                    "entities": [{"key": "도시", "value": "old"}, {"key": "api_token", "value": "s3cret"}],
                }
            ]
        },
    )

    admin.send(
        "POST",
        "/admin/variables/import",
        data={"confirm": "", "overwrite": "on"},
        files={"file": (name, content.encode())},
    )

    exported = admin.send("GET", "/admin/variables/export").json()
    assert (exported["도시"], "api_token" in exported) == ("서울", False)


def test_testing_a_connection_is_off_by_default(admin):
    assert (
        "test_connection"
        in admin.post("connections/test", {"connection_id": "c", "conn_type": "sqlite"}, status=403)["detail"]
    )
