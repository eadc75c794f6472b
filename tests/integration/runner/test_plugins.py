"""Loading plugins, through the commands that need no server."""

import json

import pytest

PLUGIN = "from airflow.plugins_manager import AirflowPlugin\nclass Plugin(AirflowPlugin):\n    name = {!r}\n"

WEB_PLUGIN = """
from airflow.plugins_manager import AirflowPlugin
from airflow.www.auth import has_access
from flask_admin import AdminIndexView, BaseView, expose
from flask_wtf import csrf

class Page(BaseView, AdminIndexView):
    @expose("/")
    @has_access([])
    @csrf.exempt
    def index(self):
        return "page"

def shout(text):
    return text.upper()

class Web(AirflowPlugin):
    name = "web"
    macros = [shout]
    appbuilder_views = [{"name": "Page", "view": Page()}]
"""


def uses_macro(windward, macro):
    command = f"test {{{{ macros.{macro}('a') }}}} = A"
    windward.write_dag("d.py", f'with DAG("d"): BashOperator(task_id="t", bash_command="{command}")')


def test_a_plugins_views_are_skipped_with_a_warning_and_its_macros_work(windward):
    windward.write("../plugins/web.py", WEB_PLUGIN)
    uses_macro(windward, "web.shout")

    files = json.loads(windward.run("check", "-o", "json").stdout)

    (finding,) = [finding for file in files for finding in file["findings"]]
    assert (finding["severity"], finding["file"].rpartition("/")[2]) == ("warning", "web.py")
    assert "appbuilder_views are skipped" in finding["message"]
    assert "d: success" in windward.run("dags", "test", "d").stdout


def test_check_does_not_blame_the_web_frameworks_of_a_plugin_that_fails_for_another_reason(windward):
    windward.write("../plugins/web.py", WEB_PLUGIN + "1 / 0\n")
    windward.write_dag("d.py", 'dag = DAG("d")')

    files = json.loads(windward.run("check", "-o", "json", status=1).stdout)

    assert [finding["kind"] for file in files for finding in file["findings"] if finding["severity"] == "error"] == [
        "does-not-load"
    ]


def test_a_task_gets_no_placeholder_for_a_missing_web_framework(windward):
    windward.write("../plugins/web.py", WEB_PLUGIN)
    windward.write_dag("d.py", 'import web\nimport flask_admin\nDAG("d")')

    (broken,) = windward.rows("dags", "list-import-errors", status=1)

    assert "No module named 'flask_admin'" in broken["error"]


def test_a_broken_plugin_is_an_import_error_and_spares_the_others(windward):
    windward.write("../plugins/a_broken.py", PLUGIN.format("broken") + "raise SystemExit(3)\n")
    windward.write("../plugins/mine.py", PLUGIN.format("mine") + "    macros = [str.upper]\n")
    uses_macro(windward, "mine.upper")

    (broken,) = windward.rows("dags", "list-import-errors", status=1)

    assert "sys.exit(3)" in broken["error"]
    assert "d: success" in windward.run("dags", "test", "d").stdout


def test_a_plugin_is_found_through_a_base_class_and_in_a_file_named_like_a_library(windward):
    windward.write("../plugins/base.py", "from airflow.plugins_manager import AirflowPlugin as CompanyPlugin\n")
    code = "from base import CompanyPlugin\nclass Mine(CompanyPlugin):\n    name = 'mine'\n    macros = [str.upper]\n"
    windward.write("../plugins/email.py", code)
    uses_macro(windward, "mine.upper")

    assert "d: success" in windward.run("dags", "test", "d").stdout


def test_check_warns_of_a_listener_that_would_be_rejected(windward):
    listener = "from airflow.listeners import hookimpl\nclass L:\n    @hookimpl\n    def on_starting(self): pass\n"
    windward.write("../plugins/mine.py", listener + PLUGIN.format("mine") + "    listeners = [L]\n")
    windward.write_dag("d.py", 'DAG("d").__enter__()')

    assert "Give an instance: L()" in windward.run("check").stdout


def test_a_plugins_macros_are_also_a_module_and_a_broken_plugin_is_a_missing_attribute(windward):
    windward.write("../plugins/a_broken.py", PLUGIN.format("broken") + "1 / 0\n")
    windward.write("../plugins/mine.py", PLUGIN.format("mine") + "    macros = [str.upper]\n")
    code = "from airflow import macros; from airflow.macros.mine import upper; print(upper('a'), hasattr(macros, 'no'))"

    assert windward.python("-c", code, WINDWARD__CORE__DAGS_FOLDER=str(windward.folder)).stdout == "A False\n"


@pytest.mark.parametrize(
    ("code", "place", "cause"),
    [
        ("class Backend: ...", "AIRFLOW__CORE__XCOM_BACKEND", "is not a subclass of BaseXCom. Name one that is."),
        ("\nimport absent", "mine.py:2", "No module named 'absent'). Install its package"),
        (
            "import os\nos._exit(3)",
            "AIRFLOW__CORE__XCOM_BACKEND",
            "During its import, the process exited with status 3",
        ),
    ],
)
def test_check_fails_for_an_xcom_backend_that_cannot_be_used(windward, code, place, cause):
    windward.write("mine.py", code.encode())
    windward.write_dag("d.py", 'dag = DAG("d")')
    windward.environment["AIRFLOW__CORE__XCOM_BACKEND"] = "mine.Backend"

    report = windward.run("check", status=1).stdout

    assert f"{place}: error: [core] xcom_backend is 'mine.Backend'" in report
    assert cause in report
    assert "1 file, 1 DAG, 1 error" in report
