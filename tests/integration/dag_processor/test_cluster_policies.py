from datetime import UTC, datetime

import pytest

from windward.protocol.commands import SetPool, TriggerDagRun

from support.instance import WindwardInstance
from support.policy_packages import add_policy_package
from support.web_client import WebClient, create_user

POLICIES = """
from airflow.exceptions import AirflowClusterPolicySkipDag, AirflowClusterPolicyViolation
from airflow.sdk import DAG
from signals import note

def dag_policy(dag):
    if dag.dag_id == "hidden":
        raise AirflowClusterPolicySkipDag
    if not dag.tags:
        raise AirflowClusterPolicyViolation("it has no tags")

def task_policy(task):
    task.retries = 3
    task.on_success_callback = lambda context: note("policed", context["ti"].task_id)
    {"fragile": lambda: 1 / 0}.get(task.task_id, int)()

def get_airflow_context_vars(context):
    return {"team": "data"}
"""


def with_policies(root, source, **environment):
    (root / "config").mkdir()
    (root / "config/airflow_local_settings.py").write_text(source.lstrip())
    return WindwardInstance(root, **environment)


def test_policies_change_skip_and_refuse_dags_and_hold_in_tasks(tmp_path):
    with with_policies(tmp_path, POLICIES) as windward:
        windward.write(
            "dags.py",
            """
            from datetime import datetime
            from airflow import DAG
            from airflow.operators.bash_operator import BashOperator
            with DAG("good", schedule="@once", start_date=datetime(2024, 1, 1), tags=["a"]):
                BashOperator(task_id="say", bash_command="echo team $AIRFLOW_CTX_TEAM")
            with DAG("hidden", schedule=None): ...
            with DAG("bare", schedule=None): ...
            """,
        )
        windward.write_dag("other.py", "with DAG('other', tags=['a']):\n    EmptyOperator(task_id='fragile')")
        windward.start().wait_for_runs("good")
        errors = windward.wait(lambda: len(found := windward.import_errors()) == 2 and found)

        assert windward.wait(lambda: windward.notes("policed")) == ["say"]
        assert (windward.tasks("good")["say"].max_tries, windward.dag("good").spec.dialect) == (3, 2)
        assert "team data" in windward.log("good", "say")
        assert (windward.dag("hidden"), windward.dag("bare")) == (None, None)
        assert errors["dags.py"].message == "DAG 'bare' breaks a cluster policy: it has no tags"
        assert errors["dags.py"].frames[0].line == 7
        assert "makes a cluster policy fail: ZeroDivisionError" in errors["other.py"].message
        assert "airflow_local_settings.py, line 14" in errors["other.py"].message


def test_local_settings_keep_their_policies_beside_banners_and_a_logging_config(tmp_path):
    source = """
from copy import deepcopy
from airflow.api_fastapi.common.types import UIAlert as NewAlert
from airflow.config_templates.airflow_local_settings import DEFAULT_LOGGING_CONFIG
from airflow.www.utils import UIAlert

DASHBOARD_UIALERTS = [UIAlert("Staging", roles=["Admin"]), NewAlert(text="Staging", category="info")]
LOGGING_CONFIG = deepcopy(DEFAULT_LOGGING_CONFIG)
LOGGING_CONFIG["loggers"]["airflow.task"]["handlers"].append("console")

def dag_policy(dag):
    raise ValueError("policed")
"""
    windward = with_policies(tmp_path, source)
    windward.write_dag("dags.py", "dag = DAG('any')")

    assert "makes a cluster policy fail: ValueError('policed')" in windward.run("check", status=1).stdout


def test_local_settings_that_do_not_load_stop_the_start_and_fail_the_check(tmp_path):
    windward = with_policies(tmp_path, "import absent")
    windward.write_dag("dags.py", "dag = DAG('any')")

    refused = windward.run("standalone", windward.folder, "--port", 0, status=1)

    assert "airflow_local_settings.py, line 1: ModuleNotFoundError" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert "does not load" in windward.run("check", windward.folder, status=1).stdout
    assert windward.rows("users", "list") == [], "the first password would never be shown"


def test_the_policies_of_packages_follow_the_local_ones_and_those_that_do_not_load_are_skipped(tmp_path):
    add_policy_package(tmp_path, "acme", "@hookimpl\ndef dag_policy(dag): dag.description += ' acme'")
    add_policy_package(
        tmp_path,
        "early",
        "@hookimpl(tryfirst=True, specname='dag_policy')\ndef first(dag): dag.description += ' early'",
    )
    add_policy_package(tmp_path, "broken", "import absent")
    add_policy_package(
        tmp_path, "misnamed", "@hookimpl\ndef dag_policy(dag): 1 / 0\n@hookimpl\ndef task_policy(operator): ..."
    )
    local = "def dag_policy(any_name): any_name.description += ' local'"
    with with_policies(tmp_path, local, PYTHONPATH=str(tmp_path)) as windward:
        windward.write_dag("dags.py", "dag = DAG('any', description='own')")

        assert windward.start().wait(lambda: windward.dag("any")).spec.description == "own early local acme"
        assert "of package broken are skipped. ModuleNotFoundError: No module named 'absent'" in windward.output
        assert "of package misnamed are skipped. PluginValidationError" in windward.output


CRASH = "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)"


def test_a_package_that_crashes_on_import_is_skipped_by_commands_and_local_settings_never_are(tmp_path):
    add_policy_package(tmp_path, "crashes", CRASH)
    local = "def task_policy(task): task.bash_command = 'true'"
    windward = with_policies(tmp_path, local, PYTHONPATH=str(tmp_path))
    windward.write_dag("dags.py", "with DAG('d'): BashOperator(task_id='t', bash_command='false')")

    report = windward.run("check", "--strict", status=1).stdout

    assert "dags.py loads" in report
    assert "warning: The cluster policies in crashes of package crashes are skipped. During their import" in report
    assert "d: success" in windward.run("dags", "test", "d").stdout

    (tmp_path / "config/airflow_local_settings.py").write_text(CRASH)

    assert "dags.py does not load" in windward.run("check", status=1).stdout


@pytest.mark.drill
def test_a_package_that_hangs_on_import_is_skipped_by_the_server(tmp_path):
    add_policy_package(tmp_path, "hangs", "import time\ntime.sleep(600)")
    local = "def dag_policy(dag): dag.description = 'policed'"
    with with_policies(
        tmp_path, local, PYTHONPATH=str(tmp_path), WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT="4"
    ) as windward:
        windward.write_dag("dags.py", "dag = DAG('any')")

        assert windward.start().wait(lambda: windward.dag("any")).spec.description == "policed"
        windward.wait(lambda: "package hangs are skipped. Their import was still running after" in windward.output)


MUTATIONS = """
import time

def task_instance_mutation_hook(ti):
    if ti.dag_run.conf.get("hang"):
        time.sleep(600)
    ti.queue = "retries" if ti.try_number >= 1 else "first"
    ti.pool, ti.priority_weight, ti.max_tries = "special", 7, 1
    ti.task.doc = "seen by the hook"
"""
MUTATED_DAG = """
from airflow import DAG
from airflow.decorators import task
from signals import note

with DAG("d", schedule_interval=None):
    @task(retry_delay=0)
    def flaky(ti=None):
        note("tries", f"{ti.queue} {ti.pool} {ti.priority_weight} {ti.task.doc}")
        assert ti.try_number == 2
    flaky()
"""
TRIES = ["first special 7 seen by the hook", "retries special 7 seen by the hook"]


def test_the_mutation_hook_applies_in_dags_test(tmp_path):
    windward = with_policies(tmp_path, MUTATIONS)

    windward.run("dags", "test", windward.write("dags.py", MUTATED_DAG))

    assert windward.notes("tries") == TRIES


@pytest.mark.drill
def test_the_mutation_hook_applies_on_a_server_and_one_that_hangs_fails_only_its_run(tmp_path):
    with with_policies(tmp_path, MUTATIONS, WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT="8") as windward:
        windward.write("dags.py", MUTATED_DAG)
        windward.start().send(SetPool("special", slots=1))
        windward.send(TriggerDagRun(dag_id="d", run_id="hangs", conf=b'{"hang": true}'))
        windward.send(TriggerDagRun(dag_id="d", run_id="works", logical_date=datetime(2024, 1, 1, tzinfo=UTC)))

        assert {run.run_id: run.state for run in windward.wait_for_runs("d", 2)} == {
            "hangs": "failed",
            "works": "success",
        }
        assert windward.notes("tries") == TRIES
        failure = windward.attempts("d", "flaky", "hangs")[0].failure
        assert "the cluster policy task_instance_mutation_hook was still running after 8 s" in failure.message
        assert failure.location.endswith("airflow_local_settings.py, line 5")
        admin = WebClient(windward, create_user(windward, "root", "Admin"))
        tries = admin.get("dags/d/dagRuns/works/taskInstances/flaky/tries")["task_instances"]
        assert [(each["queue"], each["priority_weight"]) for each in tries] == [("first", 7), ("retries", 7)]


@pytest.mark.drill
def test_a_policy_sets_the_import_timeout_of_each_file_for_parses_and_tasks(tmp_path):
    limits = {"slow": 0, "endless": 0.5, "wrong": "long"}
    policy = f"import pathlib\ndef get_dagbag_import_timeout(path): return {limits}.get(pathlib.Path(path).stem)"
    with with_policies(tmp_path, policy, WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT="5") as windward:
        once = "with DAG('slow', schedule='@once', start_date=datetime(2024, 1, 1)): task(lambda: 1, task_id='a')()"
        windward.write_dag("slow.py", f"time.sleep(8)\n{once}")
        windward.write_dag("endless.py", "time.sleep(2)\ndag = DAG('endless')")
        windward.write_dag("wrong.py", "dag = DAG('wrong')")

        assert windward.start().wait_for_runs("slow")[0].state == "success"
        errors = windward.import_errors()
        assert "after 0.5 s. Move slow or endless work into a task, or raise the limit that" in str(
            errors["endless.py"]
        )
        assert "get_dagbag_import_timeout returned 'long' for" in errors["wrong.py"].message
