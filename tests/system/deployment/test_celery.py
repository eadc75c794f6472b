"""Real Celery workers on a real Redis."""

import base64
import contextlib
import dataclasses
import itertools
import json
import re
import signal
import time
from urllib.parse import urlsplit

import msgspec
import psycopg
import pytest
import redis
import requests

from windward.model.records import DagFile
from windward.protocol import wire
from windward.protocol.reports import Finished, Outcome
from windward.protocol.task_api import GetVariable
from windward.protocol.worker_api import PROTOCOL, Claim, ClaimResponse, TaskMessage
from windward.store.db import records
from windward.store.db.database import Store

from support import servers
from support.celery_workers import CeleryWorker, celery_settings
from support.instance import WindwardInstance
from support.policy_packages import add_policy_package
from support.tcp_proxy import TcpProxy
from support.web_client import WebClient, create_user

pytestmark = pytest.mark.drill

DAGS = """
from airflow.sdk import BaseSensorOperator
from helpers import greeting

def held(run_id):
    note(run_id, os.environ["WORKER"])
    print("waiting")
    pass_gate(run_id)

with DAG("held"):
    task(held)()

with DAG("elsewhere"):
    task(held, queue="그래픽")()

with DAG("tour", template_searchpath=os.path.join(os.environ["SIGNALS"], "scripts")):
    @task
    def first():
        note("tour", sorted(name for name in os.environ if "CONN" in name or "BROKER" in name or "KEY" in name))
        print(greeting(), Variable.get("region"), BaseHook.get_connection("shop").host, "stored-" + "hunter2")
        return {"size": os.path.getsize(Path(__file__).with_name("query.sql")), "file": __file__}

    @task
    def second(given):
        raise KeyError(given["size"])

    second(first()) >> BashOperator(task_id="script", bash_command="run.sh", trigger_rule="all_done")

with DAG("late", template_searchpath=os.path.join(os.environ["SIGNALS"], "scripts")):
    @task
    def reads(run_id):
        held(run_id)
        Path(__file__).parents[1].joinpath("scripts/run.sh").read_text()

    reads()

class Gate(BaseSensorOperator):
    def poke(self, context):
        return Path(os.environ["SIGNALS"], "sensors.open").exists()

with DAG("sensors"):
    [Gate(task_id=f"s{n}", poke_interval=0.2) for n in range(4)]
    task(lambda: Path(os.environ["SIGNALS"], "sensors.open").touch(), task_id="opens", priority_weight=-9)()
"""


def write_dags(instance):
    instance.write("helpers.py", "def greeting(): return 'hello'")
    instance.write("query.sql", "SELECT 1")
    instance.write("../scripts/run.sh", "echo {{ dag.dag_id }} ran")
    instance.write_dag("dags.py", DAGS)


@pytest.fixture(scope="module")
def broker():
    with servers.redis() as url:
        yield url


@pytest.fixture(scope="module")
def windward(tmp_path_factory, broker):
    given = {"AIRFLOW_VAR_REGION": "seoul", "AIRFLOW_CONN_SHOP": "http://shop.example", **celery_settings(broker)}
    with WindwardInstance(tmp_path_factory.mktemp("celery"), **given) as instance:
        write_dags(instance)
        instance.start().wait(lambda: instance.dag("sensors"))
        instance.admin = WebClient(instance, create_user(instance, "root", "Admin"))
        yield instance


def trigger(windward, dag_id, run_id):
    windward.admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": run_id})
    return run_id


def state(windward, dag_id, run_id):
    return windward.wait(lambda: [run.state for run in windward.runs(dag_id) if run.run_id == run_id and run.ended_at])[
        0
    ]


def reason(windward, dag_id, run_id):
    return str(windward.tasks(dag_id, run_id)["held"].reason)


def message_in(windward, broker, queue="default"):
    """Take a message off its queue, as its id and token."""
    with redis.Redis.from_url(broker) as client:
        raw = windward.wait(lambda: client.rpop(f"windward.{queue}"))
    return raw, json.loads(base64.b64decode(json.loads(raw)["body"]))[0]


@pytest.mark.xdist_group("celery")
def test_a_worker_needs_only_the_broker_and_the_server(windward):
    windward.admin.post("variables", {"key": "api_token", "value": "stored-hunter2"})
    with CeleryWorker(windward, "plain") as worker:
        state(windward, "tour", trigger(windward, "tour", "one"))
        windward.write("helpers.py", "def greeting(): return 'edited'")
        state(windward, "tour", trigger(windward, "tour", "two"))
        assert worker.stop() == 0

    assert "hello seoul shop.example ***" in windward.log("tour", "first", "one")
    assert "edited seoul" in windward.log("tour", "first", "two")
    assert (worker.home / f"nodes/worker-0/code{windward.root}/scripts/run.sh").exists()
    assert "tour ran" in windward.log("tour", "script", "one")
    assert not any("WINDWARD" in line or "AIRFLOW" in line for line in windward.notes("tour"))
    returned = windward.admin.get("dags/tour/dagRuns/one/taskInstances/first/xcomEntries/return_value")["value"]
    assert returned["file"].startswith(str(worker.home))
    [attempt] = windward.attempts("tour", "second", "two")
    assert (attempt.failure.message, attempt.failure.frames[0].path) == ("8", str(windward.folder / "dags.py"))
    with Store.open(windward.settings) as store, store.read() as tx:
        assert attempt.code_version in [file.version for file in records.fetch(tx, DagFile)]


@pytest.mark.xdist_group("celery")
def test_a_queue_with_no_worker_says_so_until_one_serves_it(windward):
    with CeleryWorker(windward, "plain"):
        windward.open_gate(trigger(windward, "elsewhere", "routed"))
        windward.wait(lambda: "no worker" in reason(windward, "elsewhere", "routed"))
        assert re.search(
            r"no worker serves queue 그래픽.*celery worker --queues '?그래픽",
            windward.run("why", "elsewhere").stdout,
            re.S,
        )

        with CeleryWorker(windward, "special", "--queues", "other,그래픽", "--concurrency", "3"):
            assert state(windward, "elsewhere", "routed") == "success"
            page = windward.wait(
                lambda: "special" in (text := windward.admin.send("GET", "/admin/workers").text) and text
            )

    assert windward.notes("routed") == ["special"]
    assert "other, 그래픽" in page


POLICIES = """
def task_instance_mutation_hook(task_instance):
    task_instance.queue = "retries" if task_instance.try_number >= 1 else "first"
"""
BACKEND = """
import os
from airflow.sdk.bases.xcom import BaseXCom
from signals import note

class Reversed(BaseXCom):
    @staticmethod
    def serialize_value(value, **where):
        return value[::-1]

    @staticmethod
    def deserialize_value(result):
        return result.value[::-1]

    @staticmethod
    def purge(xcom):
        note("purged", f"{xcom.value} on {os.environ['WORKER']}")
"""
EXTENDED_DAG = """
with DAG("d", schedule="@once", start_date=datetime(2024, 1, 1)):
    @task(retries=1, retry_delay=0)
    def push(ti):
        ti.xcom_push("draft", "early")
        note("tasks", f"{ti.queue} on {os.environ['WORKER']}")
        assert ti.try_number == 2
        return "stored"

    @task
    def pull(value):
        note("tasks", f"{value} on {os.environ['WORKER']}")

    pull(push())
"""


def test_workers_get_the_policies_and_the_xcom_backend_and_skip_a_package_that_crashes(tmp_path):
    add_policy_package(tmp_path, "crashes", "import os\nos._exit(3)")
    with (
        servers.redis() as url,
        WindwardInstance(tmp_path, AIRFLOW__CORE__XCOM_BACKEND="backend.Reversed", **celery_settings(url)) as windward,
    ):
        windward.write("../config/airflow_local_settings.py", POLICIES)
        windward.write("../plugins/backend.py", BACKEND)
        windward.write_dag("dags.py", EXTENDED_DAG)
        windward.start()
        with (
            CeleryWorker(windward, "one", "--queues", "first"),
            CeleryWorker(windward, "two", "--queues", "retries", PYTHONPATH=str(tmp_path)) as second,
        ):
            [run] = windward.wait_for_runs("d")

        assert run.state == "success"
        assert windward.notes("tasks") == ["first on one", "retries on two", "stored on one"]
        assert windward.notes("purged") == ["ylrae on two"]
        assert "package crashes are skipped" in second.output
        assert "package crashes are skipped" in windward.log("d", "push")


@pytest.mark.xdist_group("celery")
def test_sleeping_sensors_leave_a_workers_slots_free(windward):
    with CeleryWorker(windward, "small", "--concurrency", "1"):
        assert state(windward, "sensors", trigger(windward, "sensors", "run")) == "success"


@pytest.mark.xdist_group("celery")
def test_a_lost_message_is_sent_again_and_a_repeated_one_does_nothing(windward, broker):
    redis.Redis.from_url(broker).delete("windward.default")
    run_id = trigger(windward, "held", "lost")
    raw, _ = message_in(windward, broker)

    with CeleryWorker(windward, "first"), CeleryWorker(windward, "second"), redis.Redis.from_url(broker) as client:
        windward.wait(lambda: windward.notes(run_id))
        client.lpush("windward.default", raw, raw, raw, raw)
        windward.wait(lambda: not client.llen("windward.default"))
        windward.open_gate(run_id)

        assert (state(windward, "held", run_id), len(windward.notes(run_id))) == ("success", 1)


@pytest.mark.xdist_group("celery")
def test_a_task_that_waits_for_a_worker_outlives_a_rotation_of_the_key(windward, broker):
    windward.open_gate(trigger(windward, "held", "rotated"))
    windward.wait(lambda: "worker" in reason(windward, "held", "rotated"))
    windward.run("db", "rotate-key", "--yes")

    with CeleryWorker(windward, "plain") as worker:
        assert state(windward, "held", "rotated") == "success"

    assert "refuses a task: The launch's token was not made with this server's key" in worker.output


@pytest.mark.xdist_group("celery")
def test_a_server_that_did_not_start_a_task_leaves_it_the_files_from_beside_the_folder(windward):
    with CeleryWorker(windward, "plain"):
        trigger(windward, "late", "reading")
        windward.wait(lambda: windward.notes("reading"))
        windward.stop()
        windward.start(windward.port)
        windward.open_gate(trigger(windward, "held", "meanwhile"))
        state(windward, "held", "meanwhile")
        windward.open_gate("reading")

        assert state(windward, "late", "reading") == "success"


@pytest.mark.xdist_group("celery")
def test_a_token_opens_one_launch_for_one_node_while_it_lives(windward, broker):
    def call(what, body, secret="mine", launch=None):
        headers = {
            "Authorization": f"Bearer {secret}",
            "Windward-Protocol": str(PROTOCOL),
            "Windward-Launch": launch or body.launch,
        }
        return requests.post(f"{windward.admin.base}/workers/{what}", wire.encode(body), headers=headers)

    redis.Redis.from_url(broker).delete("windward.default")
    trigger(windward, "held", "played"), trigger(windward, "held", "other")
    (_, (launch, token)), (_, (other, other_token)) = message_in(windward, broker), message_in(windward, broker)
    question = TaskMessage(launch=launch, serial=0, request=GetVariable("region"))

    assert [call("post", question, secret).status_code for secret in ("mine", token, windward.admin.token)] == [403] * 3
    assert call("claim", Claim(other, token=token)).status_code == 403
    assert (
        msgspec.msgpack.decode(call("claim", Claim(launch, token=token)).content, type=ClaimResponse).job.run.run_id
        == "played"
    )
    assert msgspec.msgpack.decode(call("claim", Claim(launch, token=token), "theirs").content) is None
    assert [call("post", question, secret).status_code for secret in ("mine", "theirs")] == [200, 403]
    assert WebClient(windward, "mine").send("GET", "variables").status_code == 401

    def finish(which, by, secret="mine"):
        return call(
            "post", TaskMessage(launch=by, serial=1, request=Finished(launch=which, outcome=Outcome.SUCCESS)), secret
        ).status_code

    call("claim", Claim(other, token=other_token), "theirs")
    assert [finish(other, launch), finish(other, other), finish(launch, launch), finish(other, other, "theirs")] == [
        403,
        403,
        200,
        200,
    ]
    assert call("post", question).status_code == 403


@pytest.mark.xdist_group("celery")
def test_a_worker_drains_on_sigterm_and_its_log_is_live(windward):
    with CeleryWorker(windward, "leaving") as worker:
        first = trigger(windward, "held", "draining")
        path = f"dags/held/dagRuns/{first}/taskInstances/held/logs/1"
        windward.wait(lambda: "waiting" in windward.admin.send("GET", path).text)
        worker.process.terminate()
        worker.wait_for_output("Draining")
        windward.wait(lambda: "Draining" in windward.admin.send("GET", "/admin/workers").text)
        windward.open_gate(second := trigger(windward, "held", "after"))
        windward.wait(lambda: "no worker" in reason(windward, "held", second))
        windward.open_gate(first)

        assert worker.process.wait() == 0
    with CeleryWorker(windward, "next"):
        assert [state(windward, "held", each) for each in (first, second)] == ["success"] * 2
    assert [windward.notes(each) for each in (first, second)] == [["leaving"], ["next"]]


@pytest.mark.xdist_group("celery")
def test_clearing_stops_a_task_on_its_worker_and_a_restarted_worker_reports_its_lost_tasks(windward):
    run_id = trigger(windward, "held", "cleared")
    with CeleryWorker(windward, "twice") as worker:
        windward.wait(lambda: windward.tasks("held", run_id)["held"].state == "running")
        windward.run("tasks", "clear", "held", "--run-id", run_id, "--yes")
        windward.wait(
            lambda: len(windward.notes(run_id)) == 2 and windward.tasks("held", run_id)["held"].state == "running"
        )
        worker.stop(signal.SIGKILL)
    with CeleryWorker(windward, "twice"):
        assert state(windward, "held", run_id) == "failed"

    cleared, lost = windward.attempts("held", "held", run_id)
    assert (cleared.state, lost.state, lost.failure.message) == ("restarting", "failed", "its worker died")
    assert len(windward.notes(run_id)) == 2


def test_a_minute_without_the_database_the_broker_or_the_server_costs_no_task_and_no_process(tmp_path):
    """Three installations, to share the minute. Each has a task that ends meanwhile, and one that does not."""
    with contextlib.ExitStack() as stack:
        database, port = stack.enter_context(servers.postgres()), urlsplit(stack.enter_context(servers.redis())).port
        sites = []
        for number, name in enumerate(("database", "broker", "server")):
            with psycopg.connect(database.url("postgresql"), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE of_{name}")
            links = {
                "database": stack.enter_context(TcpProxy(database.port)),
                "broker": stack.enter_context(TcpProxy(port)),
            }
            url = dataclasses.replace(database, port=links["database"].port).url("postgresql", f"of_{name}")
            given = celery_settings(f"redis://127.0.0.1:{links['broker'].port}/{number}")
            site = stack.enter_context(
                WindwardInstance(tmp_path / name, WINDWARD__DATABASE__SQL_ALCHEMY_CONN=url, **given)
            )
            write_dags(site)
            site.start(servers.free_port(), "server")
            site.worker, site.link = stack.enter_context(CeleryWorker(site, "worker")), links.get(name)
            sites.append(site)
        for site, run_id in itertools.product(sites, ("ends", "stays")):
            site.run("dags", "trigger", "held", "-r", run_id)
            site.wait(lambda site=site, run_id=run_id: site.notes(run_id))

        with sites[0].link.cut(), sites[1].link.cut():
            sites[2].stop(signal.SIGKILL)
            over = time.monotonic() + 60
            for site in sites:
                site.open_gate("ends")
            sites[1].run("dags", "trigger", "held", "-r", "later")
            sites[1].wait(lambda: "the broker is unreachable" in reason(sites[1], "held", "later"))
            time.sleep(over - time.monotonic())
        sites[2].start(sites[2].port, "server")

        for site in sites:
            site.open_gate("stays"), site.open_gate("later")
            if site is not sites[1]:
                site.run("dags", "trigger", "held", "-r", "later")
        for site in sites:
            assert [run.state for run in site.wait_for_runs("held", 3)] == ["success"] * 3
            assert [site.notes(each) for each in ("ends", "stays", "later")] == [["worker"]] * 3
            assert site.worker.process.poll() is None
            assert "Traceback" not in site.output + site.worker.output


@pytest.mark.parametrize(
    ("words", "given", "message"),
    [
        ("standalone", {"CORE__EXECUTOR": "CeleryExecutor"}, "needs a URL in [celery] broker_url"),
        ("standalone", {"CORE__EXECUTOR": "Celery"}, "is not an executor"),
        ("celery worker", {"CELERY__BROKER_URL": "redis://:hunter2@127.0.0.1:CLOSED/0"}, "Connection refused"),
        ("celery worker", {"CELERY__BROKER_URL": "nonsense://host"}, "cannot be used"),
        ("celery worker", {"CELERY__BROKER_URL": "BROKER", "API__BASE_URL": "no-scheme"}, "not an http://"),
        ("celery worker", {"CELERY__BROKER_URL": "BROKER", "API__BASE_URL": "SERVER/wrong"}, "it answered 40"),
    ],
)
@pytest.mark.xdist_group("celery")
def test_a_wrong_setting_stops_start_up_with_one_line(windward, broker, tmp_path, words, given, message):
    known = {"CLOSED": str(servers.free_port()), "BROKER": broker, "SERVER": windward.admin.base}
    settings = {
        f"WINDWARD__{name}": re.sub("|".join(known), lambda found: known[found[0]], text)
        for name, text in given.items()
    }

    with WindwardInstance(tmp_path, WINDWARD__API__PORT="0", **settings) as instance:
        said = instance.error_of(*words.split())

    assert message in said
    assert "hunter2" not in said
