"""Each test runs its own interpreter, beside made-up providers, since imports cannot be taken back."""

import os
import subprocess
import sys
import textwrap

import pytest

HTTP = "airflow/providers/http"
REAL_OPERATOR = "from airflow.sdk import BaseOperator\nclass HttpOperator(BaseOperator): pass\n"


@pytest.fixture
def run(empty_home, tmp_path):
    def run(script, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        script = "from windward.compat import finder; finder.activate_airflow_shim()\n" + textwrap.dedent(script)
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip().splitlines()[-1]

    return run


def test_an_installed_provider_wins_on_every_path_and_we_add_only_what_it_lacks(run):
    files = {
        f"{HTTP}/__init__.py": "",
        f"{HTTP}/hooks/__init__.py": "",
        f"{HTTP}/hooks/http.py": "class HttpHook:\n conn_name_attr = 'c'\n def __init__(self, c): pass",
        f"{HTTP}/operators/__init__.py": "",
        f"{HTTP}/operators/http.py": REAL_OPERATOR,
    }
    script = """
        from airflow.hooks.http_hook import HttpHook
        from airflow.operators.http_operator import SimpleHttpOperator
        from airflow.providers.http.sensors.http import HttpSensor
        from airflow.sdk import Connection
        found = HttpHook, type(Connection("a", "http").get_hook()), SimpleHttpOperator.__base__, HttpSensor
        print(*(each.__module__.partition(".")[0] for each in found))
    """

    assert run(script, files) == "airflow airflow airflow windward"


def test_a_provider_that_still_has_a_removed_class_keeps_it(run):
    old = (
        REAL_OPERATOR
        + "def __getattr__(name):\n if name == 'SimpleHttpOperator': return 'its own'\n raise AttributeError"
    )
    files = {f"{HTTP}/__init__.py": "", f"{HTTP}/operators/__init__.py": "", f"{HTTP}/operators/http.py": old}

    assert run("from airflow.operators.http_operator import *; print(SimpleHttpOperator)", files) == "its own"


def test_our_hooks_derive_from_an_installed_base_and_share_its_folder_with_other_providers(run):
    files = {
        "airflow/providers/common/sql/__init__.py": "",
        "airflow/providers/common/sql/hooks/__init__.py": "",
        "airflow/providers/common/sql/hooks/sql.py": "class DbApiHook: pass",
        "airflow/providers/common/other/__init__.py": "",
    }
    script = """
        import airflow.providers.common.other
        from airflow.providers.mysql.hooks.mysql import MySqlHook
        print(MySqlHook.__base__.__module__)
    """

    assert run(script, files) == "airflow.providers.common.sql.hooks.sql"


def test_a_broken_provider_shows_its_error_and_is_not_preloaded(run):
    script = """
        import importlib
        for module in finder.modules_to_preload():
            importlib.import_module(module)
        try:
            from airflow.hooks.http_hook import HttpHook
        except ImportError as error:
            print(error)
    """

    assert run(script, {f"{HTTP}/__init__.py": "import its_driver"}) == "No module named 'its_driver'"


def test_an_installed_compat_provider_wins_on_its_own_paths_and_changes_no_other(run):
    compat = "airflow/providers/common/compat"
    files = {f"{compat}/__init__.py": "", f"{compat}/sdk.py": "DAG = 'its own'"}
    script = """
        import airflow.sdk
        from airflow.providers.common.compat.sdk import DAG, Label
        warmed = finder.modules_to_preload()
        print(DAG, airflow.sdk.DAG.__module__, Label is airflow.sdk.Label, "windward.sdk.definitions.dag" in warmed)
    """

    assert run(script, files) == "its own windward.sdk.definitions.dag True True"


def test_airflows_examples_find_their_neighbours_in_the_dag_folder(run):
    script = "from airflow.example_dags.libs.shared import WORD; print(WORD)"

    assert run(script, {"home/dags/libs/shared.py": "WORD = 'found'"}) == "found"


def test_the_standard_provider_is_always_ours(run):
    script = "from airflow.providers.standard.operators.bash import BashOperator; print(BashOperator.__module__)"

    assert run(script, {"airflow/providers/standard/__init__.py": "1 / 0"}) == "windward.operators.standard.bash"


def test_a_hook_is_found_by_its_providers_entry_point_and_a_miss_is_explained(run):
    files = {
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1",
        "acme-1.dist-info/entry_points.txt": "[apache_airflow_provider]\na = acme:info\nb = gone:info",
        "acme.py": textwrap.dedent("""
            def info():
                return {"connection-types": [{"connection-type": "acme", "hook-class-name": "acme.Hook"}]}
            class Hook(dict):
                conn_name_attr = "acme_conn_id"
        """),
    }
    script = """
        from airflow.sdk import Connection
        hook = Connection("a", "acme").get_hook(hook_params={"size": 2})
        print(hook, Connection("a", "akme").test_connection()[1])
    """

    answer = run(script, files)

    assert answer.startswith("{'acme_conn_id': 'a', 'size': 2} Connection 'a' is of type 'akme'")
    assert "Did you mean 'acme'?" in answer
    assert "The provider at gone cannot be loaded" in answer


def test_the_built_ins_import_no_library_until_they_are_used(run):
    script = """
        import importlib, sys
        warmed = [importlib.import_module(module).__name__ for module in finder.modules_to_preload()]
        heavy = "aiohttp pandas psycopg psycopg2 pymysql requests smtplib sqlalchemy sqlparse tenacity".split()
        print("windward.operators.sql.databases" in warmed, [name for name in heavy if name in sys.modules])
    """

    assert run(script) == "True []"


def test_an_old_path_leads_to_the_installed_successor_or_names_its_provider(run):
    amazon = "airflow/providers/amazon"
    files = {f"{amazon}/{package}__init__.py": "" for package in ("", "aws/", "aws/operators/")}
    files[f"{amazon}/aws/operators/athena.py"] = "class AthenaOperator: pass"
    script = """
        from airflow.contrib.operators.aws_athena_operator import AWSAthenaOperator as oldest
        from airflow.providers.amazon.aws.operators.athena import AthenaOperator, AWSAthenaOperator
        from windward.compat.import_hints import hint_for_import_error
        try:
            from airflow.contrib.operators.kubernetes_pod_operator import KubernetesPodOperator
        except ImportError as error:
            print(oldest is AWSAthenaOperator is AthenaOperator, hint_for_import_error(error))
    """

    assert run(script, files) == "True Its provider is not installed. Run `windward providers add cncf-kubernetes`."


def test_a_providers_views_and_commands_do_not_stop_its_module(run):
    views = """if True:
        from flask_appbuilder.api import expose
        from airflow.cli.cli_config import Arg
        from airflow.www.views import AirflowBaseView

        class Repair(AirflowBaseView):
            @expose("/repair")
            def repair(self): pass

        VIEW, OPTIONS, LINK = Repair(), [Arg("--all")], "its link"
    """
    folder = "site-packages/airflow/providers/jobs"
    files = {f"{folder}/__init__.py": "", f"{folder}/plugins/__init__.py": "", f"{folder}/plugins/views.py": views}
    script = """
        import os, sys
        sys.path.append(os.environ["PYTHONPATH"] + "/site-packages")
        from airflow.providers.jobs.plugins import views
        try:
            views.Arg("--all")
        except Exception as error:
            print(views.LINK, "flask_appbuilder" in sys.modules, error)
    """

    assert (
        run(script, files) == "its link False airflow.cli.cli_config.Arg is not supported. Run the `windward` command."
    )
