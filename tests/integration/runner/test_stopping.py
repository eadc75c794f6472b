"""A supervisor stops many tasks with few scans of the machine, and does not wait for ever for a frozen fork server."""

import asyncio
import contextlib
import os
import signal
import sys
import threading

import msgspec
import psutil
import pytest

from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished, Interrupted, Outcome
from windward.protocol.task_api import Reply
from windward.settings import load_settings
from windward.worker.supervisor import fork_servers, process_tree
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import TaskSupervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS has no fork server")

DAG_FILE = """
import os, pathlib, subprocess, time
from airflow.sdk import DAG, task

def begin(*more):
    folder = pathlib.Path(os.environ["JOURNAL"], os.environ["WINDWARD_JOB"])
    with open(folder / "began", "a") as began:
        began.write(" ".join(map(str, [os.getpid(), os.getppid(), *more])) + "\\n")
    while not (folder / "go").exists():
        time.sleep(0.05)

def fails():
    begin()
    raise KeyError("on purpose")

def crashes():
    begin()
    os._exit(3)

def starts_daemon():
    command = "setsid sleep 600 > /dev/null 2>&1 & echo $!"
    begin(int(subprocess.check_output(command, shell=True)))

with DAG("d"):
    task(lambda: begin(), task_id="succeeds")(), task(fails)(), task(crashes)(), task(starts_daemon)()
"""


class Launch:
    """One launch of a task of `DAG_FILE`. Its body notes its processes, and then waits until `release` is called."""

    def __init__(self, supervisor, root, name, task_id):
        self._folder = root / "journal" / name
        self._folder.mkdir(parents=True)
        (self._folder / "began").touch()
        dates = ("logical_date", "interval_start", "interval_end", "run_after", "queued_at")
        run = {"dag_id": "d", "run_id": "run", "run_type": "manual", "dialect": 3, "state": "running"}
        job = {
            "id": f"{root.name}-{os.getpid()}-{name}",
            "code": {"path": str(root / "dags" / "dag.py")},
            "log": f"{name}.log",
            "run": run | dict.fromkeys(dates, "2024-01-01T00:00:00Z"),
            "task": {"task_id": task_id, "try_number": 1, "max_tries": 0},
        }
        (root / "journal" / job["id"]).symlink_to(self._folder)
        self.supervisor = TaskSupervisor(supervisor.with_link(self), msgspec.convert(job, RunTask))
        self._task = asyncio.create_task(self.supervisor.run())

    def tell(self, report):
        pass

    async def ask(self, report):
        self._report = report
        return Reply()

    @property
    def bodies(self):
        return (self._folder / "began").read_text().splitlines()

    async def processes(self):
        """Wait until the body has begun, and return its process, its fork server and any daemon."""
        while not self.bodies:
            await asyncio.sleep(0.01)
        return [psutil.Process(int(pid)) for pid in self.bodies[0].split()]

    def release(self):
        (self._folder / "go").touch()

    async def last_report(self):
        await self._task
        return self._report


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    monkeypatch.setenv("WINDWARD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WINDWARD__CORE__DAGS_FOLDER", str(tmp_path / "dags"))
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal"))
    monkeypatch.setattr(fork_servers, "CHECK_SECONDS", 0.1)
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "dag.py").write_text(DAG_FILE)
    settings = load_settings()
    settings.make_home()

    async def run(steps):
        supervisor = Supervisor(settings, owner=str(tmp_path))
        with contextlib.closing(supervisor.fork_servers):
            async with asyncio.timeout(60):
                await steps(lambda name, task_id="succeeds": Launch(supervisor, tmp_path, name, task_id))

    return lambda steps: asyncio.run(run(steps))


def test_tasks_that_are_stopped_together_share_scans_in_a_thread_and_spare_the_others(scenario, monkeypatch):
    scans, find_trees = [], process_tree.find_trees

    def counting_find_trees(jobs):
        scans.append((threading.current_thread(), len(jobs)))
        return find_trees(jobs)

    async def steps(launch):
        *stopped, spared = [launch(f"n{number}", "starts_daemon") for number in range(9)]
        trees = [[runner, daemon] for runner, _, daemon in [await task.processes() for task in (*stopped, spared)]]
        monkeypatch.setattr(process_tree, "find_trees", counting_find_trees)

        for task in stopped:
            task.supervisor.stop("it was cleared")
        reports = [await task.last_report() for task in stopped]

        alive = [len(process_tree.living(tree)) for tree in trees]
        spared.supervisor.stop("the test is over")
        await spared.last_report()
        assert {type(report) for report in reports} == {Interrupted}
        assert alive == [0] * 8 + [2]

    scenario(steps)
    assert scans[0][1] == 8
    assert threading.main_thread() not in {thread for thread, _ in scans}


def test_a_task_is_killed_even_if_no_thread_can_be_started(scenario, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def steps(launch):
        task = launch("only", "starts_daemon")
        runner, _, daemon = await task.processes()
        monkeypatch.setattr("windward.worker.supervisor.tree_signaller.start_daemon_thread", refuse)

        task.supervisor.stop("it was cleared")

        assert isinstance(await task.last_report(), Interrupted)
        assert not process_tree.living([runner, daemon])

    scenario(steps)


def test_a_frozen_fork_server_is_replaced_and_runs_no_body_when_it_wakes(scenario):
    async def steps(launch):
        running = launch("running")
        runner, frozen = await running.processes()
        while not (spares := set(frozen.children()) - {runner}):
            await asyncio.sleep(0.01)
        frozen.send_signal(signal.SIGSTOP)

        waiting = launch("waiting")
        _, replacement = await waiting.processes()
        frozen.send_signal(signal.SIGCONT)
        waiting.release()
        while process_tree.living(spares):  # The fork server gives it the request that it had missed.
            await asyncio.sleep(0.01)
        running.release()

        assert replacement != frozen
        assert [(await task.last_report()).outcome for task in (running, waiting)] == [Outcome.SUCCESS] * 2
        assert len(waiting.bodies) == 1

    scenario(steps)


def test_tasks_end_under_a_frozen_fork_server_without_harm_to_the_others(scenario):
    async def steps(launch):
        fails, crashes, succeeds = (launch(name, name) for name in ("fails", "crashes", "succeeds"))
        for fork_server in {(await task.processes())[1] for task in (fails, crashes, succeeds)}:
            fork_server.send_signal(signal.SIGSTOP)

        fails.release(), crashes.release()
        failed, lost = await fails.last_report(), await crashes.last_report()
        succeeds.release()

        assert (type(failed), failed.failure.kind) == (Finished, "KeyError")
        assert isinstance(lost, Interrupted)
        assert (await succeeds.last_report()).outcome is Outcome.SUCCESS

    scenario(steps)
