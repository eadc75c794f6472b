"""The local worker when it is frozen or stopped, in a container, after a reboot, and in a home with an unusual path."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from windward.protocol.commands import TriggerDagRun

from support import servers, task_journal
from support.instance import WAIT_TIMEOUT, WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("local_worker")]

DAGS = """
import subprocess
from task_journal import task_lock, stubborn_child

def hold(ti):
    with task_lock(ti) as lock:
        child = stubborn_child(lock, stderr=subprocess.DEVNULL)
        print("before")
        note("holding", ti.task_id)
        pass_gate("hold")
        print("after")
        child.kill(), child.wait()

with DAG("held"):
    task(hold, task_id="once")()
    task(hold, task_id="retried", retries=1, retry_delay=timedelta(0))()

with DAG("daily", schedule="@daily", start_date=datetime(2024, 1, 1), is_paused_upon_creation=True):
    task(lambda ds: note("backfilled", ds), task_id="a")()
"""


def hold_tasks(windward):
    """Start a server, and return when both tasks of `held` are running."""
    task_journal.install(windward)
    windward.write_dag("dags.py", DAGS)
    windward.start().wait(lambda: windward.dag("held"))
    windward.send(TriggerDagRun(dag_id="held"))
    windward.wait(lambda: len(windward.notes("holding")) == 2)


def check_interrupted(windward, cause):
    """Both tasks fail with the cause, and only the one with a retry runs again, once its first process is dead."""
    windward.wait(lambda: len(windward.notes("holding")) > 2, "for the retry")
    windward.open_gate("hold")
    windward.wait_for_runs("held")

    [lost], [also_lost, retry] = windward.attempts("held", "once"), windward.attempts("held", "retried")
    assert [lost.state, also_lost.state, retry.state] == ["failed", "failed", "success"]
    assert [lost.failure.message, also_lost.failure.message] == [cause, cause]
    assert sorted(windward.notes("holding")) == ["once", "retried", "retried"]
    assert task_journal.seen(windward.root, "overlapped", "held") == []
    assert "Traceback" not in windward.output
    assert windward.stop() == 0
    windward.wait(lambda: not windward.processes(), "for every process to end")


def check_undisturbed(windward):
    assert windward.wait_for_runs("held")[0].state == "success"
    assert sorted(windward.notes("holding")) == ["once", "retried"]
    for task_id in ("once", "retried"):
        log = windward.log("held", task_id)
        assert (log.count("before"), log.count("after")) == (1, 1)


def test_the_server_kills_a_worker_that_stays_frozen(tmp_path):
    with WindwardInstance(tmp_path, WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT="20") as windward:
        hold_tasks(windward)

        windward.local_workers()[0].suspend()

        check_interrupted(windward, "its local worker was killed after 20 s without a heartbeat")


@pytest.mark.parametrize("has_server", [True, False])
def test_sigterm_to_the_worker_stops_its_tasks(tmp_path, has_server):
    with WindwardInstance(tmp_path) as windward:
        hold_tasks(windward)
        if not has_server:
            windward.stop()

        windward.local_workers()[0].terminate()

        if not has_server:
            windward.wait(lambda: not windward.processes(), "for every process to end")
            windward.start()
        check_interrupted(windward, "its local worker was stopped")


def test_a_worker_without_a_server_ends_with_its_tasks_when_the_home_is_deleted(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        hold_tasks(windward)
        windward.stop()

        shutil.rmtree(windward.home)

        windward.wait(lambda: not windward.processes(), "for every process to end")


def in_container(root, init):
    """Return an instance whose server is the first process of a PID namespace, or the child of the program `init`."""
    prefix = [servers.find_program("util-linux", ["unshare"]), "--pid", "--fork", "--mount-proc", "--kill-child"]
    if os.geteuid() or subprocess.run([*prefix, "true"]).returncode:
        servers.skip_or_fail("This makes a PID namespace, so run it as root on Linux.")
    if init:
        prefix += [servers.find_program(init, [init]), "--"]
    return WindwardInstance(root, command=[*prefix, sys.executable, "-m", "windward"])


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.parametrize("init", [None, "tini"])
def test_a_containers_server_drains_on_sigterm_and_stops_its_tasks_on_a_second(tmp_path, init, signals):
    with in_container(tmp_path, init) as windward:
        hold_tasks(windward)
        container, windward.server = windward.server, None
        try:
            [first] = psutil.Process(container.pid).children()
            first.terminate()
            windward.wait_for_output("Waiting for 2 running tasks")
            if signals == 1:
                windward.open_gate("hold")
            else:
                first.terminate()
            assert container.wait(WAIT_TIMEOUT) == 0
        finally:
            container.kill()

        ends = [
            (attempt.state, attempt.failure and attempt.failure.message) for _, [attempt] in windward.instances("held")
        ]
        assert ends == [("success", None) if signals == 1 else ("failed", "the server was stopped")] * 2


@pytest.mark.parametrize("has_rebooted", [False, True])
def test_after_a_reboot_a_launch_counts_as_started_since_its_journal_may_be_lost(tmp_path, has_rebooted):
    body = """
        if "WINDWARD_JOB" in os.environ:
            note("loading")
            pass_gate("load")
        with DAG("slow", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(lambda: note("ran"), task_id="only")()
    """
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("slow.py", body)
        windward.start().wait(lambda: windward.notes("loading"))
        [worker] = windward.local_workers()
        worker.suspend()  # On a shared database, it would start a relay.
        windward.stop(signal.SIGKILL)
        worker.kill()
        windward.wait(lambda: not windward.processes())
        if has_rebooted:
            [info] = windward.home.glob("nodes/local-*/info")
            info.write_text(json.dumps(json.loads(info.read_text()) | {"boot_id": "another"}))
        windward.open_gate("load")

        windward.start().wait_for_runs("slow")

        [attempt] = windward.attempts("slow", "only")
        if has_rebooted:
            assert (attempt.state, attempt.failure.message) == ("failed", "its machine was restarted or replaced")
            assert windward.notes("ran") == []
        else:
            assert (attempt.state, len(windward.notes("ran"))) == ("success", 1)


def test_a_backfill_without_a_server_neither_waits_for_nor_disturbs_an_earlier_servers_tasks(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        hold_tasks(windward)
        windward.stop()

        windward.run("dags", "backfill", "daily", "-s", "2024-01-01", "-e", "2024-01-02")

        assert sorted(windward.notes("backfilled")) == ["2024-01-01", "2024-01-02"]
        assert {task.state for task in windward.tasks("held").values()} == {"running"}
        windward.open_gate("hold")
        windward.wait(lambda: not windward.processes(), "for every process to end")
        check_undisturbed(windward.start())


@pytest.mark.parametrize(
    ("folder", "environment"),
    [
        pytest.param("/".join(["long" * 30] * 2), {}, id="long"),
        pytest.param("작업 흐름 [1]", {}, id="korean"),
        pytest.param("작업 흐름", {"LC_ALL": "C"}, id="korean_in_the_c_locale"),
    ],
)
def test_a_server_reaches_an_earlier_servers_worker_whatever_the_homes_path(tmp_path, folder, environment):
    with WindwardInstance(tmp_path / folder, **environment) as windward:
        hold_tasks(windward)
        windward.stop(signal.SIGKILL)

        windward.start().server.send_signal(signal.SIGINT)
        windward.wait_for_output("Waiting for 2 running tasks")
        assert windward.stop(signal.SIGINT) == 0

        check_interrupted(windward.start(), "the server was stopped")
