"""Airflow's own provider packages on Windward, against servers on loopback. These need the package index."""

import contextlib
import json
import re
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import botocore.session
import pytest

from windward.protocol.commands import TriggerDagRun

from support import kubernetes_api, servers
from support.instance import ROOT, WindwardInstance
from support.kubelet import Kubelet
from support.web_client import WebClient, create_user
from system.providers import environment

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("providers")]

HERE = Path(__file__).parent
DAGS = ("s3", "postgres", "ssh", "backend", "http", "slack", "link", "docker", "kubernetes")
PASSWORD = "kept-in-the-parameter-store"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment.make(tmp_path_factory.mktemp("providers") / "venv")


def recording(posted):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            self.send_response(200)
            self.send_header("Content-Length", len(body := body or self.path.encode()))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.do_GET(b"ok")

        def log_message(self, *_):
            pass

    return Handler


def fill_aws():
    """Gives the ARN of a state machine."""
    client = botocore.session.Session().create_client
    for name, value in (("connections/kept_outside", f"ftp://ada:{PASSWORD}@outside"), ("variables/region", "Seoul")):
        client("ssm").put_parameter(Name=f"/airflow/{name}", Value=value, Type="SecureString")
    definition = json.dumps({"StartAt": "A", "States": {"A": {"Type": "Succeed"}}})
    role = "arn:aws:iam::123456789012:role/any"
    return client("stepfunctions").create_state_machine(name="m", definition=definition, roleArn=role)[
        "stateMachineArn"
    ]


@pytest.fixture(scope="module")
def ran(python, tmp_path_factory):
    root, posted = tmp_path_factory.mktemp("real"), []
    with contextlib.ExitStack() as stack:
        aws, database, box = map(stack.enter_context, (servers.s3(), servers.postgres(), servers.ssh(root)))
        site, cluster = map(stack.enter_context, (servers.http(recording(posted)), kubernetes_api.api_server()))
        stack.enter_context(Kubelet(cluster, root))
        kubeconfig = cluster.settings(root, token=cluster.admin_token)["WINDWARD__KUBERNETES_EXECUTOR__CONFIG_FILE"]
        connections = {
            "AWS_DEFAULT": {"conn_type": "aws", "extra": {"endpoint_url": aws.endpoint}},
            "DB": {"uri": database.url("postgres")},
            "BOX": {"conn_type": "ssh", **box},
            "FILES": {"conn_type": "sftp", **box},
            "SITE": {"conn_type": "http", "host": site},
            "SLACK": {"conn_type": "slackwebhook", "password": f"{site}/services/T/B/X"},
            "CLUSTER": {"conn_type": "kubernetes", "extra": {"kube_config_path": kubeconfig}},
        }
        backend = "airflow.providers.amazon.aws.secrets.systems_manager.SystemsManagerParameterStoreBackend"
        settings = {f"AIRFLOW_CONN_{name}": json.dumps(fields) for name, fields in connections.items()} | {
            "AIRFLOW__SECRETS__BACKEND": backend,
            "AIRFLOW__SECRETS__BACKEND_KWARGS": json.dumps({"endpoint_url": aws.endpoint}),
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "120",
            "AIRFLOW_VAR_SCRATCH": str(root),
            "AIRFLOW_VAR_MACHINE": fill_aws(),
            "HOME": str(root),
            "no_proxy": servers.HOST,
        }
        command = [python, "-m", "windward"]
        windward = stack.enter_context(
            WindwardInstance(root, folder=HERE / "dags", command=command, **settings)
        ).start()
        windward.wait(lambda: windward.import_errors() or all(map(windward.dag, DAGS)))
        assert windward.import_errors() == {}
        for dag_id in DAGS:
            windward.send(TriggerDagRun(dag_id=dag_id, run_id="one"))
        admin = WebClient(windward, create_user(windward, "root", "Admin"))
        yield SimpleNamespace(windward=windward, admin=admin, posted=posted, root=root)


def succeeded(ran, dag_id):
    [run] = ran.windward.wait_for_runs(dag_id)
    assert run.state == "success", [each.failure for _, some in ran.windward.instances(dag_id) for each in some]


@pytest.mark.parametrize(
    ("dag_id", "result"),
    [
        ("s3", ["s3", "AwsGenericHook"]),
        ("postgres", [["7", "postgres"]]),
        ("ssh", "ZnJvbSBhaXJmbG93"),
        ("backend", ["outside", True, "Seoul"]),
        ("http", "/http"),
        ("docker", {"said": "dockerdocker"}),
    ],
)
def test_a_dag_runs_for_real(ran, dag_id, result):
    succeeded(ran, dag_id)

    assert ran.admin.get(f"dags/{dag_id}/dagRuns/one/taskInstances/read/xcomEntries/return_value")["value"] == result


def test_a_password_from_a_secrets_backend_is_masked(ran):
    succeeded(ran, "backend")

    assert "The password is ***" in ran.windward.log("backend", "read")


def test_an_operator_and_a_notifier_post_to_a_slack_webhook(ran):
    succeeded(ran, "slack")

    assert ran.windward.wait(lambda: ran.posted[1:] and ran.posted) == ["안녕 from post", "slack is done"]


def test_an_operators_extra_links_are_shown(ran):
    succeeded(ran, "link")

    links = ran.admin.get("dags/link/dagRuns/one/taskInstances/start/links")["extra_links"]

    assert [url.startswith("https://console.aws.amazon.com/states/") for url in links.values()] == [True, True]


def test_pods_run_with_what_the_cluster_policy_has_added(ran):
    succeeded(ran, "kubernetes")

    assert [(ran.root / name).read_text() for name in ("pod.txt", "function.txt")] == ["data\n", "from a function"]


def test_every_module_imports_and_every_old_path_leads_to_a_successor_or_to_advice(python, tmp_path):
    printed = environment.call(python, HERE / "import_all.py", *environment.PROVIDERS.split(), WINDWARD_HOME=tmp_path)
    found = json.loads(printed.splitlines()[-1])

    assert len(found["modules"]) > 500
    # A transfer to a further system needs that system's provider or driver.
    lacking = re.compile(r"No module named '(airflow\.providers\.|(?!airflow|windward))")
    assert {
        name: why for name, why in found["failed"].items() if not (".transfers." in name and lacking.search(why))
    } == {}
    assert len(found["moved"]) > 300
    assert {name: why for name, why in found["moved"].items() if why and " Use " not in why} == {}


def test_the_built_ins_tests_pass_on_the_real_providers_too(python):
    files = [ROOT / f"tests/integration/operators/test_{name}.py" for name in ("sql_hooks", "sql_operators", "http")]

    printed = environment.call(python, "-m", "pytest", "-p", "no:cacheprovider", "-m", "not built_in", *files)

    assert int(re.search(r"(\d+) passed", printed)[1]) > 75


def test_the_list_has_versions_and_airflow_is_not_installed(python, tmp_path):
    rows = json.loads(
        environment.call(python, "-m", "windward", "providers", "list", "-o", "json", WINDWARD_HOME=tmp_path)
    )
    versions = {row["name"]: row["version"] for row in rows}

    assert f"apache-airflow-providers-amazon=={versions['amazon']}\n" in (HERE / "constraints.txt").read_text()
    assert (versions["standard"], versions["smtp"], {row["note"] for row in rows if row["name"] != "standard"}) == (
        "built in",
        "built in",
        {""},
    )
    assert not [*python.parent.parent.glob("lib/*/site-packages/airflow/__init__.py")]


def test_removed_classes_hand_their_arguments_to_their_successors(python, tmp_path):
    script = """if True:
        import json
        from airflow.contrib.operators.bigquery_operator import BigQueryOperator
        from airflow.providers.google.cloud.operators.bigquery import BigQueryInsertJobOperator
        from airflow.providers.snowflake.operators.snowflake import SnowflakeOperator

        BigQueryInsertJobOperator.execute = lambda self, context: self.configuration
        query = BigQueryOperator(task_id="a", sql="SELECT 1", destination_dataset_table="p.d.t", use_legacy_sql=False)
        hook = SnowflakeOperator(task_id="b", sql="SELECT 1", snowflake_conn_id="snow", role="r").get_db_hook()
        print(json.dumps([query.execute({})["query"], type(hook).__name__, hook.role]))
    """
    connections = {
        "AIRFLOW_CONN_SNOW": "snowflake://",
        "AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT": "google-cloud-platform://?is_anonymous=true&project=x",
    }

    printed = environment.call(python, "-c", script, WINDWARD_HOME=tmp_path, **connections)

    query, *snowflake = json.loads(printed.splitlines()[-1])
    assert snowflake == ["SnowflakeHook", "r"]
    assert (query["query"], query["useLegacySql"], query["writeDisposition"]) == ("SELECT 1", False, "WRITE_EMPTY")
    assert query["destinationTable"] == {"projectId": "p", "datasetId": "d", "tableId": "t"}
