"""The extra links and the menu links of plugins, on a real server."""

import html
import re

import pytest

from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

PLUGIN = """
from airflow.models import BaseOperatorLink, XCom
from airflow.operators.bash import BashOperator
from airflow.plugins_manager import AirflowPlugin
from flask_admin.base import MenuLink

class Logs(BaseOperatorLink):
    name = "Logs"
    def get_link(self, operator, *, ti_key):
        return f"https://logs.example/{operator.task_id}/{ti_key.map_index}"

class Dated(BaseOperatorLink):
    name, operators = "Dated", [BashOperator]
    def get_link(self, operator, dttm):
        return f"https://old.example/{dttm.year}"

class Output(BaseOperatorLink):
    name, operators = "Output", [BashOperator]
    def get_link(self, operator, *, ti_key):
        return "https://output.example/" + XCom.get_value(ti_key=ti_key, key="return_value")

class Broken(BaseOperatorLink):
    name = "Broken"
    def get_link(self, operator, *, ti_key):
        raise SystemExit("no link")

class Links(AirflowPlugin):
    name = "links"
    global_operator_extra_links = [Logs(), Broken()]
    operator_extra_links = [Dated(), Output()]
    menu_links = [MenuLink(category="Docs", name="Wiki", url="https://wiki.example")]
    appbuilder_menu_items = [
        {"name": "Wiki", "href": "https://wiki.example", "category": "Docs"},
        {"name": "<b>당직</b>", "href": "mailto:ops@example.com"},
        {"name": "Script", "href": " JavaScript:alert(1)"},
        {"name": "Elsewhere", "href": "//evil.example"},
        "text",
    ]
    external_views = [
        {"name": "Trace", "href": "https://trace.example/{DAG_ID}/{RUN_ID}/{TASK_ID}", "destination": "task_instance"},
    ]
"""
DAGS = """
with DAG("d"):
    BashOperator.partial(task_id="bash").expand(bash_command=["echo one"])
    task(lambda: pass_gate("go"), task_id="python")()
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("links")) as instance:
        instance.write("../plugins/links.py", PLUGIN)
        instance.write_dag("d.py", DAGS)
        instance.start()
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    client = WebClient(windward, create_user(windward, "root", "Admin"))
    client.post("dags/d/dagRuns", {"dag_run_id": "a+b", "logical_date": "2024-05-06T00:00:00Z"})
    return client


def menu_of(admin, path):
    found = re.search(r'id="plugin-links".*?</details>', admin.session.get(admin.base + path).text, re.DOTALL)
    return found and [(html.unescape(name), url) for url, name in re.findall(r'href="(.*?)".*?>([^<]*) ↗', found[0])]


def test_a_task_gets_the_global_links_while_it_runs_and_those_of_its_class(windward, admin):
    def links(task_id, **query):
        return admin.get(f"dags/d/dagRuns/a%2Bb/taskInstances/{task_id}/links", **query)["extra_links"]

    windward.wait(lambda: windward.tasks("d"))
    assert windward.wait(lambda: links("python")) == {"Logs": "https://logs.example/python/-1"}
    windward.open_gate("go")

    assert windward.wait_for_runs("d")[0].state == "success"
    assert links("bash", map_index=0) == {
        "Logs": "https://logs.example/bash/0",
        "Dated": "https://old.example/2024",
        "Output": "https://output.example/one",
    }
    assert "The link Broken cannot be made: SystemExit('no link')" in windward.log("d", "python")


def test_the_menu_has_the_safe_links_that_apply_to_the_page(windward, admin):
    everywhere = [("<b>당직</b>", "mailto:ops@example.com"), ("Wiki", "https://wiki.example")]

    assert windward.wait(lambda: menu_of(admin, "/")) == everywhere
    assert menu_of(admin, "/dags/d/grid") == everywhere
    assert ("Trace", "https://trace.example/d/a%2Bb/python") in menu_of(admin, "/dags/d/grid?run=a%2Bb&task=python")
    for name in ("Script", "Elsewhere", ""):
        windward.wait_for_output(f"The link '{name}' of its appbuilder_menu_items is skipped")
