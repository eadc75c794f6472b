import pytest

from support.instance import WindwardInstance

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


def with_policies(root, source):
    (root / "config").mkdir()
    (root / "config/airflow_local_settings.py").write_text(source.lstrip())
    return WindwardInstance(root)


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


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def task_instance_mutation_hook(task_instance): ...", "task_instance_mutation_hook (/"),
        ("import absent", "airflow_local_settings.py, line 1: ModuleNotFoundError"),
    ],
)
def test_a_policy_that_cannot_run_stops_the_start_and_fails_the_check(tmp_path, source, reason):
    windward = with_policies(tmp_path, source)
    windward.write_dag("dags.py", "dag = DAG('any')")

    refused = windward.run("standalone", windward.folder, "--port", 0, status=1)

    assert reason in refused.stderr
    assert "Traceback" not in refused.stderr
    assert "does not load" in windward.run("check", windward.folder, status=1).stdout
    assert windward.rows("users", "list") == [], "the first password would never be shown"


def test_a_package_can_bring_policies(tmp_path):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1")
    (info / "entry_points.txt").write_text("[airflow.policy]\n_ = acme")
    (tmp_path / "acme.py").write_text(
        "from airflow.policies import hookimpl\n@hookimpl\ndef dag_policy(dag): dag.tags.add('acme')"
    )
    windward = WindwardInstance(tmp_path, PYTHONPATH=str(tmp_path))
    windward.write_dag("dags.py", "dag = DAG('any', tags=['own'])")

    assert windward.rows("dags", "list")[0]["tags"] == ["acme", "own"]


def test_a_package_whose_policy_does_not_load_is_skipped_and_reported(tmp_path):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1")
    (info / "entry_points.txt").write_text("[airflow.policy]\nacme = acme")
    (tmp_path / "acme.py").write_text("import absent")
    with WindwardInstance(tmp_path, PYTHONPATH=str(tmp_path)) as windward:
        windward.write_dag(
            "dags.py",
            "with DAG('any', schedule='@once', start_date=datetime(2024, 1, 1)):\n    EmptyOperator(task_id='a')",
        )
        windward.start().wait_for_runs("any")

        assert "No module named 'absent'" in windward.output
