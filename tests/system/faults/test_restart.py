"""However the server ends, the next one carries on."""

import contextlib
import signal
import socket
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from support.instance import WindwardInstance

pytestmark = pytest.mark.drill

CHAIN = """
import fcntl

with DAG("chain", schedule="@once", start_date=datetime(2024, 1, 1)):

    @task
    def before():
        note("before")
        return "handed on"

    @task(retries=1, retry_delay=timedelta(0))
    def during(value):
        alone = open(os.environ["SIGNALS"] + "/alone", "w")
        fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
        note("during", os.getpid())
        pass_gate("during")
        return value

    @task
    def after(value):
        note("after", value)

    after(during(before()))
"""


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path) as instance:
        yield instance


def kill_everything(windward):
    family = psutil.Process(windward.server.pid).children(recursive=True)
    windward.stop(signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def press_ctrl_c_twice(windward):
    windward.server.send_signal(signal.SIGINT)
    windward.wait_for_output("Waiting for 1 running task")
    assert windward.stop(signal.SIGINT) == 0


#: Each way to end the server, and the states of the running task's attempts in the end.
ENDINGS = {
    "terminated": (lambda windward: windward.stop(signal.SIGTERM), ["success"]),
    "hung_up_on": (lambda windward: windward.stop(signal.SIGHUP), ["success"]),
    "killed_alone": (lambda windward: windward.stop(signal.SIGKILL), ["success"]),
    "ctrl_c_twice": (press_ctrl_c_twice, ["failed", "success"]),
    "killed_with_its_tasks": (kill_everything, ["failed", "success"]),
}


@pytest.mark.parametrize(("end", "states"), ENDINGS.values(), ids=ENDINGS)
def test_a_running_task_is_adopted_or_else_retried_without_overlap(windward, end, states):
    windward.write_dag("chain.py", CHAIN)
    port = windward.start().port
    windward.wait(lambda: windward.notes("during"))

    end(windward)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert "No server is running" in windward.run("dags", "list-runs", "chain").stderr
    windward.start().wait(lambda: len(windward.notes("during")) == len(states) or windward.runs("chain")[0].ended_at)
    windward.open_gate("during")

    assert [run.state for run in windward.wait_for_runs("chain")] == ["success"]
    assert [attempt.state for attempt in windward.attempts("chain", "during")] == states
    assert (len(windward.notes("before")), len(windward.notes("during"))) == (1, len(states))
    assert windward.notes("after") == ["handed on"]


def test_a_second_ctrl_c_leaves_no_process_behind(windward):
    windward.write_dag(
        "stubborn.py",
        """
        with DAG("stubborn", schedule="@once", start_date=datetime(2024, 1, 1)):
            BashOperator(task_id="deaf", bash_command="trap '' TERM; sleep 600 & echo >> $SIGNALS/deaf.notes; wait")
        """,
    )
    windward.start().wait(lambda: windward.notes("deaf"))
    assert "sleep" in [process.name() for process in windward.processes()]

    press_ctrl_c_twice(windward)

    windward.wait(lambda: not windward.processes())
    assert "Traceback" not in windward.output
    [attempt] = windward.attempts("stubborn", "deaf")
    assert (attempt.state, attempt.failure.message) == ("failed", "the server was stopped")


def test_a_run_that_finished_in_time_without_a_server_is_not_timed_out_by_the_next(windward):
    windward.write_dag(
        "limited.py",
        """
        for name in ("in_time", "late"):
            with DAG(name, schedule="@once", start_date=datetime(2024, 1, 1), dagrun_timeout=timedelta(seconds=8)):
                task(lambda n, dag: (note("began"), pass_gate(dag.dag_id)), task_id="each").expand(n=[1, 2, 3, 4])
        """,
    )
    windward.start().wait(lambda: len(windward.notes("began")) == 8)
    windward.stop(signal.SIGKILL)
    windward.open_gate("in_time")
    started_at = max(windward.runs(name)[0].started_at for name in ("in_time", "late"))
    windward.wait(lambda: datetime.now(UTC) > started_at + timedelta(seconds=8))

    windward.start()

    assert [windward.wait_for_runs(name)[0].state for name in ("in_time", "late")] == ["success", "failed"]


def test_a_run_that_was_triggered_with_no_server_runs_at_the_next_start(windward):
    windward.write_dag("later.py", 'with DAG("later"): task(lambda params: note("got", params), task_id="a")()')
    windward.run("dags", "trigger", "later", "--conf", '{"city": "서울"}')

    assert windward.start().wait_for_runs("later")[0].state == "success"
    assert windward.notes("got") == ["{'city': '서울'}"]


def test_an_interrupted_callback_stays_pending(windward):
    windward.write_dag(
        "owed.py",
        """
        def tell(context):
            note("calling")
            pass_gate("callback")
            note("called")

        with DAG("owed", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(lambda: note("ran"), task_id="a", on_success_callback=tell)()
        """,
    )
    windward.start().wait(lambda: windward.notes("calling"))
    kill_everything(windward)
    windward.open_gate("callback")

    windward.start().wait(lambda: windward.notes("called"))
    assert len(windward.notes("ran")) == 1
