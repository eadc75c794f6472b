"""Tasks, sensors and triggers outlive their server in its local worker, and the next server adopts them."""

import signal
from datetime import UTC, datetime

import psutil
import pytest

from windward.model.records import Wait
from windward.protocol.commands import TriggerDagRun
from windward.store.db import records

from support.instance import WindwardInstance

PAYMENT = """
def on_failure(context):
    note("callback", context["exception"])

with DAG("payment", schedule=None):
    @task(on_failure_callback=on_failure if os.environ.get("WITH_CALLBACK") else None)
    def pay():
        note("pay", os.getpid())
        print("before the restart")
        pass_gate("pay")
        print("after the restart")
        note("paid")
        return "token-" + "of-the-payment"

    @task
    def report(receipt):
        note("report", f"{receipt} {os.environ.get('RELEASE')}")

    report(pay())
"""

WAITERS = """
import asyncio
from airflow.sdk import BaseOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.triggers.base import BaseTrigger, TriggerEvent

def is_open():
    note("pokes", os.getpid())
    return Path(os.environ["SIGNALS"], "poke.open").exists()

with DAG("poking", schedule=None):
    PythonSensor(task_id="sensor", python_callable=is_open, poke_interval=0.1)

class Gate(BaseTrigger):
    def serialize(self):
        return f"{__name__}.Gate", {}

    async def run(self):
        note("trigger", os.getpid())
        print("the trigger waits")
        while not Path(os.environ["SIGNALS"], "trigger.open").exists():
            await asyncio.sleep(0.05)
        yield TriggerEvent("opened")

class Deferring(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Gate(), method_name="resume", timeout=timedelta(seconds=context["params"]["timeout"]))

    def resume(self, context, event):
        note("resumed", event)

with DAG("deferring", schedule=None, params={"timeout": 600}):
    Deferring(task_id="deferred")
"""


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path) as instance:
        instance.write_dag("payment.py", PAYMENT)
        instance.write_dag("waiters.py", WAITERS)
        yield instance


def start_payment(windward):
    windward.start().send(TriggerDagRun(dag_id="payment"))
    return psutil.Process(int(windward.wait(lambda: windward.notes("pay"))[0]))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_no_processes(windward):
    return not windward.local_workers() and not windward.relays()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_server_adopts_a_running_task_and_runs_new_tasks_with_its_own_environment(windward, number):
    start_payment(windward)

    windward.stop(number)
    windward.environment["RELEASE"] = "new"
    windward.start().open_gate("pay")

    assert windward.wait_for_runs("payment")[0].state == "success"
    assert len(windward.notes("pay")) == 1
    assert windward.notes("report") == ["token-of-the-payment new"]
    [attempt] = windward.attempts("payment", "pay")
    assert attempt.try_number == 1
    log = windward.log("payment", "pay")
    assert (log.count("before the restart"), log.count("after the restart")) == (1, 1)
    windward.wait(lambda: len(windward.local_workers()) == 1, "for the old worker to exit")


def test_a_result_waits_on_disk_encrypted_and_survives_a_key_rotation(windward):
    start_payment(windward)
    [worker] = windward.local_workers()
    processes = [worker, *worker.children(recursive=True)]

    assert windward.stop() == 0
    assert "leaving 1 running task" in windward.output
    windward.open_gate("pay")
    windward.wait(lambda: all(map(has_ended, processes)) and has_no_processes(windward), "for all processes to exit")
    files = [path for path in (windward.home / "nodes").rglob("*") if path.is_file()]
    assert not any(b"token-of-the-payment" in path.read_bytes() for path in files)
    windward.run("db", "rotate-key", "--yes")
    windward.start()

    [run] = windward.wait_for_runs("payment")
    assert (run.state, len(windward.notes("pay"))) == ("success", 1)
    tasks = windward.tasks("payment")
    assert tasks["pay"].ended_at.timestamp() < psutil.Process(windward.server.pid).create_time() + 1
    windward.wait(lambda: len(list((windward.home / "nodes").glob("local-*"))) == 1, "for the old folder to go")


def test_a_task_that_needs_the_server_waits_for_the_next_one(windward):
    windward.write_dag(
        "reader.py",
        """
        with DAG("reader", schedule=None):
            @task(execution_timeout=timedelta(seconds=60))
            def read():
                note("read", "began")
                pass_gate("read")
                note("read", "asks")
                Variable.set("greeting", "hello")
                note("read", Variable.get("greeting"))
            read()
        """,
    )
    windward.start().send(TriggerDagRun(dag_id="reader"))
    windward.wait(lambda: windward.notes("read"))

    windward.stop(signal.SIGKILL)
    windward.open_gate("read")
    windward.wait(lambda: "asks" in windward.notes("read"))
    windward.start()

    assert windward.wait_for_runs("reader")[0].state == "success"
    assert windward.notes("read") == ["began", "asks", "hello"]


def test_a_frozen_server_does_not_block_a_tasks_output_or_time_it_out(windward):
    windward.write_dag(
        "loud.py",
        """
        with DAG("loud", schedule=None):
            @task(execution_timeout=timedelta(seconds=60))
            def shout():
                note("shout", "began")
                pass_gate("shout")
                for _ in range(20_000):
                    print("x" * 100)
                note("shout", "ended")
            shout()
        """,
    )
    windward.start().send(TriggerDagRun(dag_id="loud"))
    windward.wait(lambda: windward.notes("shout"))

    windward.server.send_signal(signal.SIGSTOP)
    try:
        windward.open_gate("shout")
        windward.wait(lambda: "ended" in windward.notes("shout"))
    finally:
        windward.server.send_signal(signal.SIGCONT)

    assert windward.wait_for_runs("loud")[0].state == "success"
    assert windward.log("loud", "shout").count("x" * 100) == 20_000


def test_a_sensor_and_a_trigger_go_on_in_their_processes_through_a_restart(windward):
    windward.start()
    for dag_id in ("poking", "deferring"):
        windward.send(TriggerDagRun(dag_id=dag_id))
    windward.wait(lambda: windward.notes("pokes") and windward.notes("trigger"))

    windward.stop(signal.SIGKILL)
    pokes = len(windward.notes("pokes"))
    windward.wait(lambda: len(windward.notes("pokes")) > pokes + 2)
    windward.start()
    windward.open_gate("poke")
    assert windward.wait_for_runs("poking")[0].state == "success"
    windward.open_gate("trigger")

    assert windward.wait_for_runs("deferring")[0].state == "success"
    assert len(set(windward.notes("pokes"))) == len(windward.notes("trigger")) == 1
    assert windward.log("deferring", "deferred").count("the trigger waits") == 1


def test_a_trigger_that_fired_without_a_server_wins_over_its_timeout(windward):
    windward.start().send(TriggerDagRun(dag_id="deferring", conf=b'{"timeout": 5}'))
    windward.wait(lambda: windward.notes("trigger"))

    windward.stop(signal.SIGKILL)
    windward.open_gate("trigger")
    windward.wait(lambda: has_no_processes(windward))
    [wait] = windward.query(records.fetch, Wait)
    windward.wait(lambda: datetime.now(UTC) > wait.timeout_at)
    windward.start()

    assert windward.wait_for_runs("deferring")[0].state == "success"
    assert (windward.notes("resumed"), len(windward.notes("trigger"))) == (["opened"], 1)


def test_a_task_and_a_trigger_that_were_marked_without_a_server_are_stopped_by_the_next(windward):
    payment = start_payment(windward)
    windward.send(TriggerDagRun(dag_id="deferring"))
    trigger = psutil.Process(int(windward.wait(lambda: windward.notes("trigger"))[0]))

    windward.stop()
    for dag_id in ("payment", "deferring"):
        windward.run("dags", "mark", dag_id, "failed", "--run-id", windward.runs(dag_id)[0].run_id, "--yes")
    windward.start()

    windward.wait(lambda: has_ended(payment) and has_ended(trigger) and len(windward.local_workers()) == 1)
    assert windward.notes("paid") == []


def test_ctrl_c_names_the_running_tasks_and_waits_for_them_but_not_for_sensors_or_triggers(windward):
    start_payment(windward)
    for dag_id in ("poking", "deferring"):
        windward.send(TriggerDagRun(dag_id=dag_id))
    windward.wait(lambda: len(windward.notes("pokes")) > 1 and windward.notes("trigger"))

    windward.server.send_signal(signal.SIGINT)
    windward.wait_for_output(r"Waiting for 2 running tasks.*\n  payment\.pay  manual__")
    server, windward.server = windward.server, None
    assert server.poll() is None
    windward.open_gate("pay")

    assert server.wait(120) == 0
    assert has_no_processes(windward)
    assert {name: task.state for name, task in windward.tasks("payment").items()} == {
        "pay": "success",
        "report": "scheduled",
    }
    windward.open_gate("poke")
    windward.open_gate("trigger")
    windward.start()
    for dag_id in ("payment", "poking", "deferring"):
        assert windward.wait_for_runs(dag_id)[0].state == "success"
    assert len(windward.notes("pay")) == 1


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        ("second Ctrl-C", "the server was stopped"),
        ("worker", "its local worker died"),
        ("server and worker", "its local worker died"),
        ("fork server", "its fork server died"),
    ],
)
def test_a_lost_attempt_without_retries_fails_with_its_cause_and_callback_and_never_runs_again(windward, victim, cause):
    windward.environment["WITH_CALLBACK"] = "1"
    payment = start_payment(windward)
    [worker] = windward.local_workers()

    if victim == "second Ctrl-C":
        windward.server.send_signal(signal.SIGINT)
        windward.wait_for_output("Waiting for 1 running task")
        assert windward.stop(signal.SIGINT) == 0
        assert has_no_processes(windward)
    elif victim == "fork server":
        payment.parent().kill()
    else:
        if victim == "server and worker":
            windward.stop(signal.SIGKILL)
        worker.kill()
    if not windward.server:
        windward.start()

    assert windward.wait_for_runs("payment")[0].state == "failed"
    assert has_ended(payment)
    [attempt] = windward.attempts("payment", "pay")
    assert (attempt.state, attempt.failure.message) == ("failed", cause)
    assert cause in windward.wait(lambda: windward.notes("callback"))[0]
    assert len(windward.notes("pay")) == 1


def test_a_dead_worker_costs_no_try_of_a_waiting_sensor_a_trigger_or_a_launch_that_had_not_begun(windward):
    windward.write_dag(
        "slow.py",
        """
        if "WINDWARD_JOB" in os.environ:
            note("loads")
            pass_gate("load")
        with DAG("slow", schedule=None):
            task(lambda: note("ran"), task_id="only")()
        """,
    )
    windward.start()
    for dag_id in ("slow", "poking", "deferring"):
        windward.send(TriggerDagRun(dag_id=dag_id))
    windward.wait(lambda: windward.notes("loads") and len(windward.notes("pokes")) > 1 and windward.notes("trigger"))

    windward.local_workers()[0].kill()
    windward.wait(lambda: len(windward.notes("loads")) == len(windward.notes("trigger")) == 2)
    for gate in ("load", "poke", "trigger"):
        windward.open_gate(gate)

    for dag_id in ("slow", "poking", "deferring"):
        assert windward.wait_for_runs(dag_id)[0].state == "success"
    assert len(windward.notes("ran")) == 1


def test_a_task_that_kills_its_worker_before_its_start_is_committed_does_not_run_again(windward):
    windward.write_dag(
        "killer.py",
        """
        import psutil, signal
        with DAG("killer", schedule=None):
            @task
            def kill():
                note("kill")
                psutil.Process().parent().parent().kill()
                time.sleep(600)
            kill()
        """,
    )
    windward.start().send(TriggerDagRun(dag_id="killer"))

    assert windward.wait_for_runs("killer")[0].state == "failed"
    assert len(windward.notes("kill")) == 1
