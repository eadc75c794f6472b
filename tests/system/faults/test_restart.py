"""However the server ends, the next one carries on."""

import contextlib
import signal
import socket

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

    @task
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


ENDINGS = {
    "ctrl_c": lambda windward: windward.stop(signal.SIGINT),
    "terminated": lambda windward: windward.stop(signal.SIGTERM),
    "killed_alone": lambda windward: windward.stop(signal.SIGKILL),
    "killed_with_its_tasks": kill_everything,
}


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_interrupted_task_runs_again_without_overlap_or_a_retry(windward, ending):
    windward.write_dag("chain.py", CHAIN)
    port = windward.start().port
    windward.wait(lambda: windward.notes("during"))

    ENDINGS[ending](windward)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    assert "No server is running" in windward.run("dags", "list-runs", "chain").stderr
    windward.start().wait(lambda: len(windward.notes("during")) == 2 or windward.runs("chain")[0].ended_at)
    windward.open_gate("during")

    assert [run.state for run in windward.wait_for_runs("chain")] == ["success"]
    assert len(windward.notes("before")) == 1
    assert windward.notes("after") == ["handed on"]


def test_a_stop_leaves_no_process_behind(windward):
    windward.write_dag(
        "stubborn.py",
        """
        with DAG("stubborn", schedule="@once", start_date=datetime(2024, 1, 1)):
            BashOperator(task_id="deaf", bash_command="trap '' TERM; sleep 600 & echo >> $SIGNALS/deaf.notes; wait")
        """,
    )
    windward.start().wait(lambda: windward.notes("deaf"))
    family = psutil.Process(windward.server.pid).children(recursive=True)

    assert windward.stop() == 0

    windward.wait(lambda: not alive(family))
    assert "Traceback" not in windward.output
    [task] = windward.rows("tasks", "states-for-dag-run", "stubborn")
    assert (task["state"], task["reason"]) == ("scheduled", "the server is not running")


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
