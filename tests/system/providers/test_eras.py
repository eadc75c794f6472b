"""The providers of `versions.txt`, as they were in each era of Airflow. These need the package index."""

import functools
import json
import os
import re
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import redis

from windward.compat.names import short_name
from windward.sdk.renamed_arguments import successor_of

from support import servers
from support.instance import WindwardInstance
from system.providers import arguments, environment, imported_names

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("eras")]

HERE = Path(__file__).parent
RUN_PROVIDERS = {"apache-spark", "common-compat", "common-messaging", "common-sql", "redis", "trino"}
#: What those need in order to run, beyond Windward's test environment.
LIBRARIES = """
    asgiref==3.14.0 deprecated==1.3.1 lz4==4.4.5 methodtools==0.4.7 more-itertools==11.2.1 pytz==2026.6
    six==1.17.0 trino==0.341.0 tzlocal==5.4.5 wirerope==1.0.0 wrapt==2.5.2 zstandard==0.26.0
"""
#: The day of the newest libraries that are installed with an era's providers.
LIBRARIES_AS_OF = "2027-01-04"
#: The errors of a module that needs a provider or a library beyond those that its own provider requires.
NEEDS_ANOTHER_PACKAGE = re.compile(
    r"No module named '(airflow\.providers\.|(?!airflow|windward))|^AirflowOptionalProviderFeatureException"
    r"|libodbc|tqdm is not installed"
)
#: Arguments that were dropped with nothing in their place, so that "Remove it" is the right advice.
WITHOUT_SUCCESSOR = {
    *("api_type", "autocommit", "page_size", "parameters", "pod_context", "pod_username", "status_retries", "sync"),
    *("wait_for_completion", "waiter_delay", "waiter_max_attempts"),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return functools.cache(lambda era: environment.unpack(environment.ERAS[era], tmp_path_factory.mktemp("era")))


@pytest.mark.parametrize("era", environment.ERAS)
def test_every_name_that_providers_use_is_supplied_or_left_out_by_a_rule(empty_home, unpacked, era):
    names, findings = imported_names.check(unpacked(era))

    assert len(names) > 190
    assert [finding for finding in findings if not finding.rule] == []


def test_every_argument_that_an_operator_has_lost_has_its_successor_named(unpacked):
    *older, newest = (arguments.operator_arguments(unpacked(era)) for era in environment.ERAS)

    lost = {pair for old in older for pair in arguments.lost_arguments(old, newest)}

    assert len(lost) > 40
    assert {name for operator, name in lost if not successor_of(name, newest[operator])} == WITHOUT_SUCCESSOR


@pytest.mark.soak
@pytest.mark.parametrize("era", environment.ERAS)
def test_every_hook_and_operator_is_imported_with_its_real_libraries(tmp_path, era):
    # Apache Beam's own bounds conflict with those of other providers.
    pins = [pin for pin in environment.ERAS[era] if "apache-beam" not in pin]
    # The Dataproc operators of this era need OpenLineage, and do not say so.
    others = ["openlineage==2.0.0"] if era == "2.10" else []
    python = environment.make(tmp_path / "venv", pins + others, UV_EXCLUDE_NEWER=LIBRARIES_AS_OF)
    names = [short_name(pin.partition("==")[0]) for pin in pins]
    # Cloud libraries look for their metadata servers, so they get no network.
    offline = [servers.find_program("unshare", ["unshare"]), "--net", "--map-root-user"]

    printed = environment.call(*offline, python, HERE / "import_all.py", *names, WINDWARD_HOME=tmp_path)

    found = json.loads(printed.splitlines()[-1])
    print(len(found["modules"]), "modules, of which these fail:", json.dumps(found["failed"], indent=1))
    assert len(found["failed"]) < len(found["modules"]) / 20
    assert {name: why for name, why in found["failed"].items() if not NEEDS_ANOTHER_PACKAGE.search(why)} == {}


def instance_with_providers(root, era, **options):
    """Return an instance whose processes find the era's `RUN_PROVIDERS`."""
    pins = [pin for pin in environment.ERAS[era] if short_name(pin.partition("==")[0]) in RUN_PROVIDERS]
    packages = environment.unpack([*pins, *LIBRARIES.split()], root / "site-packages")
    return WindwardInstance(root, PYTHONPATH=str(packages), no_proxy=servers.HOST, **options)


def trino_server(queries):
    """Return a handler that answers each query with its own text, and records it with its client's description."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sql = self.rfile.read(int(self.headers["Content-Length"])).decode()
            queries.append((sql, json.loads(self.headers["X-Trino-Client-Info"])))
            column = {"name": "a", "type": "json", "typeSignature": {"rawType": "json", "arguments": []}}
            body = json.dumps({"id": "1", "infoUri": "", "stats": {}, "columns": [column], "data": [[sql]]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler


@pytest.mark.parametrize("era", environment.ERAS)
def test_spark_submit_gets_its_arguments_and_trino_is_told_which_task_asks(tmp_path, era):
    queries, program = [], tmp_path / "spark-submit"
    program.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" > '{tmp_path}/arguments'\necho 'Counted 7 words'\n")
    program.chmod(0o755)
    with servers.http(trino_server(queries)) as url:
        settings = {
            "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
            "AIRFLOW_CONN_SPARK": json.dumps({"conn_type": "spark", "host": "local[2]"}),
            "AIRFLOW_CONN_TRINO": url.replace("http://", "trino://ada@"),
        }
        with instance_with_providers(tmp_path, era, folder=HERE / "era_dags", **settings) as windward:
            printed = windward.run("dags", "test", "jobs", "-S", windward.folder).stdout

    assert (tmp_path / "arguments").read_text().splitlines() == [
        *("--master", "local[2]", "--conf", "spark.executor.cores=2", "--keytab", "/keys/etl.keytab"),
        *("--principal", "etl@EXAMPLE.COM", "--name", "arrow-spark", "/jobs/count.py", "jobs", "서울 역"),
    ]
    assert "Counted 7 words" in printed
    assert """Rows: [["SELECT 'query'"], ["SELECT 'hook'"]]""" in printed
    assert [(sql, client["dag_id"], client["task_id"], client["try_number"]) for sql, client in queries] == [
        ("SELECT 'query'", "jobs", "query", "1"),
        ("SELECT 'hook'", "jobs", "read", "1"),
    ]


def test_a_message_in_redis_starts_a_run_through_message_queue_trigger(tmp_path):
    body = """
        from airflow.providers.common.messaging.triggers.msg_queue import MessageQueueTrigger
        from airflow.sdk import DAG, Asset, AssetWatcher, task
        from signals import note

        trigger = MessageQueueTrigger(scheme="redis+pubsub", channels=["orders"], redis_conn_id="q", poll_interval=0.05)
        orders = Asset("orders", watchers=[AssetWatcher(name="queue", trigger=trigger)])

        with DAG("consumer", schedule=[orders]):

            @task
            def read(triggering_asset_events):
                for event in triggering_asset_events[orders]:
                    note("orders", event.extra["payload"]["data"])

            read()
    """
    with servers.redis() as url, instance_with_providers(tmp_path, "newest", AIRFLOW_CONN_Q=url) as windward:
        windward.write("consumer.py", body)
        windward.start()
        with redis.Redis.from_url(url) as broker:
            windward.wait(lambda: windward.import_errors() or broker.publish("orders", "주문 1"))
        assert windward.import_errors() == {}

        [run] = windward.wait_for_runs("consumer")

        assert (run.state, windward.notes("orders")) == ("success", ["주문 1"])
