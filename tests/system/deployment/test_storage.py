"""Logs, large XComs and scratch, among machines that share only a database or a bucket."""

import contextlib
import http.client
import signal
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import psutil
import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet

from windward.store.db import schema
from windward.store.db.database import Store

from support import servers
from support.celery_workers import CeleryWorker, celery_settings
from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("storage")]

TRIGGER = """
from airflow.triggers.base import BaseTrigger, TriggerEvent
from airflow.sdk import BaseOperator

class Talker(BaseTrigger):
    def serialize(self):
        return "talkers.Talker", {}

    async def run(self):
        print("said by the trigger")
        yield TriggerEvent(None)

class Silent(BaseOperator):
    def execute(self, context):
        pass

class Defers(BaseOperator):
    def execute(self, context):
        print("said before")
        self.defer(trigger=Talker(), method_name="go_on")

    def go_on(self, context, event):
        print("said after")
"""

DAGS = """
from talkers import Defers, Silent

with DAG("live"):
    @task
    def talk():
        print("said first", Variable.get("api_key", "nothing"))
        pass_gate("talk")
        print("said last")
    talk()

with DAG("empty", on_success_callback=lambda context: print("said by the DAG")):
    EmptyOperator(task_id="nothing")

with DAG("defers"):
    Defers(task_id="wait", on_success_callback=lambda context: print("said by the callback"))

with DAG("large"):
    @task
    def make():
        note("make")
        print("said with the push")
        return "x" * 3_000_000

    @task
    def use(value):
        note("use", len(value))
    use(make()) >> Silent(task_id="silent")

with DAG("files"):
    @task
    def put(scratch):
        (scratch / "a.txt").write_text("handed on")

    @task
    def get(scratch):
        note("get", (scratch / "a.txt").read_text())
    put() >> get()
"""


@pytest.fixture(scope="module")
def bucket():
    with servers.s3() as bucket:
        yield bucket


def with_dags(instance):
    instance.write("talkers.py", TRIGGER)
    instance.write_dag("dags.py", DAGS)
    return instance


def started(instance, verb):
    instance.start(command=verb)
    instance.wait(lambda: instance.dag("files"), "for the DAGs")
    return WebClient(instance, create_user(instance, instance.root.name[-20:], "Admin"))


def trigger(caller, dag_id, run_id="r"):
    caller.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": run_id})


def log_of(dag_id, task_id, run_id="r"):
    return f"dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}/logs/1"


def said(caller, *task):
    answer = caller.send("GET", log_of(*task))
    lines = [each["event"] for each in answer.json().get("content", [])]
    return [line[line.index("said") :] for line in lines if "said " in line]


def panel(caller, dag_id, task_id):
    page = caller.send("GET", f"/dags/{dag_id}/grid?run=r&task={task_id}&tab=logs")
    assert page.status_code == 200
    return page.text


def rows(instance, table):
    with Store.open(instance.settings) as store, store.read() as tx:
        return tx.scalar(sa.select(sa.func.count()).select_from(table))


def losing_an_answer(instance):
    """A proxy for a server, which kills it once it has accepted a large value, and keeps that answer to itself."""
    port = instance.port

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(servers.HOST, port)) as on:
                on.request("POST", self.path, body, dict(self.headers))
                content = (answer := on.getresponse()).read()
                if len(body) > 1 << 20:
                    instance.stop(signal.SIGKILL)
                    return
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    return servers.http(Proxy)


@contextlib.contextmanager
def hanging(bucket):
    port = bucket.endpoint.rpartition(":")[2]
    [moto] = [each for each in psutil.Process().children() if each.cmdline()[-2:] == ["--port", port]]
    moto.suspend()
    try:
        yield
    finally:
        moto.resume()


def test_two_servers_with_homes_of_their_own_share_logs_and_large_values(tmp_path):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        settings = celery_settings(enter(servers.redis())) | {
            "WINDWARD__DATABASE__SQL_ALCHEMY_CONN": enter(servers.postgres()).url("postgresql"),
            "WINDWARD__CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "WINDWARD__SCHEDULER__LEASE_TIMEOUT": "3",
        }
        first = enter(with_dags(WindwardInstance(tmp_path / "first", **settings)))
        (tmp_path / "second").mkdir()
        second = enter(WindwardInstance(tmp_path / "second", folder=first.folder, SIGNALS=str(first.root), **settings))
        started(first, "server").post("variables", {"key": "api_key", "value": "hunter2-hunter2"})
        caller = started(second, "server")
        enter(CeleryWorker(first, "worker", server=enter(losing_an_answer(first))))

        for dag_id in ("live", "defers", "empty", "files"):
            trigger(caller, dag_id)
        assert second.wait(lambda: said(caller, "live", "talk")) == ["said first ***"]
        follow = "/dags/live/log?run=r&task=talk&after="
        so_far = caller.send("GET", f"{follow}0")
        assert ("said first" in so_far.text, so_far.headers["Log-Over"]) == (True, "False")
        first.open_gate("talk")
        second.wait_for_runs("live")
        rest = caller.send("GET", follow + so_far.headers["Log-End"])
        assert ("said first" in rest.text, "said last" in rest.text, rest.headers["Log-Over"]) == (False, True, "True")

        order = ["said before", "said by the trigger", "said after", "said by the callback"]
        second.wait(lambda: said(caller, "defers", "wait") == order, "for each line in its place")
        name = second.wait(lambda: second.run("db", "logs").stdout.strip())
        second.wait(lambda: "said by the DAG" in second.run("db", "logs", name).stdout)
        second.wait_for_runs("files")
        assert "Set the server's [storage] scratch_path" in str(second.attempts("files", "put")[0].failure)

        trigger(caller, "large")
        assert second.wait_for_runs("large")[0].state == "success"
        assert (first.server, first.notes("make"), first.notes("use")) == (None, [""], ["3000000"])
        assert said(caller, "large", "make") == ["said with the push"]
        second.wait(lambda: rows(second, schema.blob) == 1, "for the second copy to be swept")
        assert "The task wrote nothing" in panel(caller, "large", "silent")
        elsewhere = {"WINDWARD_HOME": str(tmp_path / "laptop")}
        assert "said last" in second.run("tasks", "logs", "live", "talk", **elsewhere).stdout
        assert [each for name in ("logs", "xcoms") for each in tmp_path.glob(f"*/home/{name}")] == []

        for dag_id in ("live", "defers", "files", "large"):
            caller.call("DELETE", f"dags/{dag_id}/dagRuns/r")
        second.run("db", "clean", "--before", "2999-01-01", "--yes")
        second.wait(lambda: not rows(second, schema.log_piece) and not rows(second, schema.blob_piece))


def test_logs_reach_s3_through_an_outage_and_a_worker_finds_scratch_there(tmp_path, bucket):
    with contextlib.ExitStack() as stack:
        settings = celery_settings(stack.enter_context(servers.redis())) | {
            "WINDWARD__CORE__EXECUTOR": "LocalExecutor,CeleryExecutor",
            "WINDWARD__LOGGING__BASE_LOG_FOLDER": f"{bucket.url}/logs",
            "WINDWARD__STORAGE__SCRATCH_PATH": f"{bucket.url}/scratch",
            "WINDWARD__STORAGE__TIMEOUT": "4",
        }
        windward = stack.enter_context(with_dags(WindwardInstance(tmp_path, **settings)))
        windward.write_dag("dags.py", DAGS.replace('"files"', '"files", default_args={"executor": "CeleryExecutor"}'))
        caller = started(windward, "standalone")
        stack.enter_context(CeleryWorker(windward, "worker"))

        def objects(folder):
            return bucket.files.find(f"{bucket.name}/{folder}")

        def wait_until_moved():
            windward.wait(lambda: not rows(windward, schema.log_piece), "for the logs to move")

        trigger(caller, "files")
        trigger(caller, "defers")
        assert [windward.wait_for_runs(each)[0].state for each in ("files", "defers")] == ["success"] * 2
        assert (windward.notes("get"), len(objects("scratch"))) == (["handed on"], 1)
        wait_until_moved()
        windward.wait(lambda: len(objects("logs")) == 3, "for an object for each log")
        order = ["said before", "said by the trigger", "said after", "said by the callback"]
        windward.wait(lambda: said(caller, "defers", "wait") == order, "for each line in its place")

        def read(_):
            return WebClient(windward, caller.token).send("GET", log_of("defers", "wait"))

        with hanging(bucket), ThreadPoolExecutor(50) as pool:
            readers = pool.map(read, range(50))  # More than the server has threads for requests.
            trigger(caller, "live")
            assert windward.wait(lambda: said(caller, "live", "talk")) == ["said first nothing"]
            windward.open_gate("talk")
            assert windward.wait_for_runs("live")[0].state == "success"
            assert "The log cannot be read" in panel(caller, "defers", "wait")
            assert {(each.status_code, "has not answered" in each.text) for each in readers} == {(503, True)}
            caller.call("DELETE", "dags/files/dagRuns/r")

        wait_until_moved()
        assert "said last" in caller.send("GET", "/dags/live/log?run=r&task=talk").text
        assert "said last" in windward.run("tasks", "logs", "live", "talk").stdout
        windward.wait(lambda: len(objects("logs")) == 2 and not objects("scratch"), "for the deleted run's to go")
        assert sum(b"said first nothing\n" in bucket.files.cat_file(each) for each in objects("logs")) == 1
        assert not (windward.home / "logs").exists()
