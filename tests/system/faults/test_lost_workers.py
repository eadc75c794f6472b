"""Workers that die, freeze, repeat themselves or have the wrong time. They share one wait for a lease to end."""

import contextlib
import signal
from http.server import BaseHTTPRequestHandler

import pytest
import requests

from windward.model.assets import name_key
from windward.protocol import values
from windward.store import assets, xcoms

from support import servers, task_journal
from support.celery_workers import CeleryWorker, celery_settings
from support.fake_clock import FakeClock
from support.instance import WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("lost_workers")]

HOUR = 3600

DAGS = """
import subprocess
from task_journal import task_lock, stubborn_child, record_event

def once(dag_id, queue, **arguments):
    arguments.update(queue=queue, on_success_callback=lambda context: record_event("success", context["ti"]))
    return DAG(dag_id, schedule="@once", start_date=datetime(2024, 1, 1), default_args=arguments)

def hold(ti):
    with task_lock(ti, worker=os.environ["WORKER"]):
        pass_gate(ti.dag_id)
        note(ti.dag_id, Variable.get("region"))

if os.environ.get("WORKER") == "doomed":
    note("taken")
    pass_gate("never")

with once("taken", "doomed", pool="one"):
    task(lambda ti: note("tries", ti.try_number), task_id="first", priority_weight=9)()
    task(lambda: None, task_id="next_in_the_pool", queue="spare")()

with once("frozen", "frozen", retries=1, retry_delay=timedelta(0)):
    @task(outlets=[Asset("late")])
    def finishes(ti=None, outlet_events=None):
        with task_lock(ti):
            pass_gate("frozen")
            outlet_events[Asset("late")].extra = {"by": os.environ["WORKER"]}
            return os.environ["WORKER"]

    @task
    def pushes(ti=None):
        with task_lock(ti):
            pass_gate("frozen")
            ti.xcom_push(os.environ["WORKER"], True)

    @task
    def lingers(ti=None):
        with task_lock(ti) as lock:
            if os.environ["WORKER"] == "frozen":
                stubborn_child(lock, stderr=subprocess.DEVNULL)
                note("lingering")
                pass_gate("never")

    @task(queue="spare")
    def reads(result, ti=None):
        note("read", [result, *(ti.xcom_pull("pushes", key=name) for name in ("frozen", "spare"))])

    read = reads(finishes())
    pushes() >> read, lingers()

with once("skewed", "skewed"):
    task(hold)()

with once("waiting", "spare"):
    task(hold)()

with once("repeated", "spare"):
    @task(outlets=[Asset("repeated")])
    def calls_back(ti=None):
        with task_lock(ti):
            print("said once")

    calls_back() >> task(lambda ti: record_event("began", ti), task_id="plain", on_success_callback=None)()
"""


def repeater(server):
    """Passes on each request twice, as if the first answer had been lost."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            for _ in range(2):
                answer = requests.request(self.command, server + self.path, data=body, headers=dict(self.headers))
            self.send_response(answer.status_code)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    return servers.http(Handler)


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    """After all the faults, with every run at its end."""
    root = tmp_path_factory.mktemp("workers")
    clock, slow = FakeClock(root / "clock"), FakeClock(root / "slow_clock", off_by=-300)
    with contextlib.ExitStack() as stack:
        given = celery_settings(stack.enter_context(servers.redis())) | {"AIRFLOW_VAR_REGION": "seoul"}
        windward = stack.enter_context(WindwardInstance(root, WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT="20", **given))
        task_journal.install(windward)
        windward.write_dag("dags.py", DAGS)
        windward.run("pools", "set", "one", 1, "")
        windward.environment |= clock.environment
        windward.start()
        doomed, frozen, skewed = (
            stack.enter_context(CeleryWorker(windward, name, "--queues", name, "--concurrency", "4", prefix=prefix))
            for name, prefix in (("doomed", ()), ("frozen", ()), ("skewed", slow.prefix))
        )
        stack.callback(lambda: (windward.open_gate("skewed"), skewed.stop()))
        windward.wait(lambda: windward.notes("taken") and windward.notes("lingering"))
        windward.wait(lambda: sum(each.state == "running" for each in windward.tasks("frozen").values()) == 3)
        windward.wait(lambda: windward.tasks("skewed")["hold"].state == "running")

        doomed.stop(signal.SIGKILL)
        frozen.process.send_signal(signal.SIGSTOP)
        windward.open_gate("frozen")
        clock.step(25 * HOUR), slow.step(25 * HOUR + 600)
        windward.wait(lambda: all(task.state != "running" for task in windward.tasks("frozen").values()))
        clock.step(-HOUR), slow.step(-HOUR)

        proxy = stack.enter_context(repeater(f"http://127.0.0.1:{windward.port}"))
        windward.spare = stack.enter_context(
            CeleryWorker(windward, "spare", "--queues", "spare,doomed,frozen", server=proxy)
        )
        windward.wait(lambda: windward.notes("read"))
        frozen.process.send_signal(signal.SIGCONT)
        windward.frozen_status = frozen.stop()  # It drains, and so has said all that it had to say.
        for dag_id in ("skewed", "waiting"):
            windward.open_gate(dag_id)
        for dag_id in ("taken", "frozen", "skewed", "waiting", "repeated"):
            windward.wait_for_runs(dag_id)
        yield windward


def history(windward, dag_id):
    return {task.task_id: [each.state for each in attempts] for task, attempts in windward.instances(dag_id)}


def test_a_task_whose_worker_died_before_starting_it_is_offered_again_and_frees_its_pool(windward):
    assert history(windward, "taken") == {"first": ["success"], "next_in_the_pool": ["success"]}
    assert windward.notes("tries") == ["1"]


def test_a_frozen_workers_reports_are_rejected_after_its_lease_expires(windward):
    assert history(windward, "frozen")["finishes"] == ["failed", "success"]
    assert len(task_journal.seen(windward.root, "ended", "frozen", "finishes")) == 2
    assert windward.notes("read") == ["['spare', None, True]"]
    stored = windward.query(xcoms.of_run, windward.runs("frozen")[0].id)
    assert sorted((row.task_id, key, values.decode(row.value)) for key, row in stored) == [
        ("finishes", "return_value", "spare"),
        ("pushes", "spare", True),
    ]
    assert [event.extra for event, _ in windward.query(assets.events_of_asset, name_key("late"))] == [{"by": "spare"}]
    assert {line["attempt"] for line in task_journal.seen(windward.root, "success", "frozen", "finishes")} <= {2}
    assert windward.frozen_status == 0


def test_a_frozen_workers_tasks_and_their_commands_are_dead_before_they_start_elsewhere(windward):
    assert history(windward, "frozen")["lingers"] == ["failed", "success"]
    assert task_journal.seen(windward.root, "overlapped", "frozen") == []


@pytest.mark.parametrize(("dag_id", "worker"), [("skewed", "skewed"), ("waiting", "spare")], ids=["running", "queued"])
def test_no_wall_clock_ends_a_lease_or_a_token(windward, dag_id, worker):
    """The server's has stepped 25 hours on and one back, and the worker's was 5 minutes slow, then 5 fast."""
    assert history(windward, dag_id) == {"hold": ["success"]}
    assert [line["worker"] for line in task_journal.seen(windward.root, "began", dag_id)] == [worker]
    assert windward.notes(dag_id) == ["seoul"]


def test_a_message_that_arrives_twice_counts_once_and_is_no_error(windward):
    windward.wait(lambda: task_journal.seen(windward.root, "success", "repeated"))

    assert history(windward, "repeated") == {"calls_back": ["success"], "plain": ["success"]}
    assert [len(task_journal.seen(windward.root, what, "repeated")) for what in ("began", "success")] == [2, 1]
    assert len(windward.query(assets.events_of_asset, name_key("repeated"))) == 1
    assert windward.log("repeated", "calls_back").count("said once") == 1
    assert "Traceback" not in windward.output + windward.spare.output
