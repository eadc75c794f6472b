"""Fork servers with preloaded libraries: they are replaced when stale, and keep a runner ready."""

import asyncio
import contextlib
import os
import sys

import msgspec
import psutil
import pytest

from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished
from windward.protocol.task_api import Reply
from windward.protocol.values import decode
from windward.settings import load_settings
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import TaskSupervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS preloads nothing")

DAG_FILE = """
import library, os
from airflow.sdk import DAG, task

with DAG("uses_library"):
    task(lambda: [library.VALUE, os.getpid(), os.getppid()], task_id="only")()
"""


class Tasks:
    """Runs the one task of `DAG_FILE` under a supervisor, and stands in for the server."""

    def __init__(self, root):
        self.packages, self._dag_file = root / "site-packages", root / "dags" / "dag.py"
        self.packages.mkdir()
        self._dag_file.parent.mkdir()
        self._dag_file.write_text(DAG_FILE)
        settings = load_settings()
        settings.make_home()
        self.supervisor = Supervisor(settings, self, owner=str(root))

    def tell(self, report):
        pass

    async def ask(self, report):
        self._result = report
        return Reply()

    async def run(self):
        """Return the library's value, the task's process id and its fork server."""
        dates = ("logical_date", "interval_start", "interval_end", "run_after", "queued_at")
        run = {"dag_id": "uses_library", "run_id": "run", "run_type": "manual", "dialect": 3, "state": "running"}
        job = {
            "id": "launch",
            "code": {"path": str(self._dag_file), "libraries": ["library"]},
            "log": "task.log",
            "run": run | dict.fromkeys(dates, "2024-01-01T00:00:00Z"),
            "task": {"task_id": "only", "try_number": 1, "max_tries": 0},
        }
        await TaskSupervisor(self.supervisor, msgspec.convert(job, RunTask)).run()
        assert isinstance(self._result, Finished)
        value, pid, fork_server = decode(self._result.xcoms["return_value"])
        return value, pid, psutil.Process(fork_server)


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    monkeypatch.setenv("WINDWARD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WINDWARD__CORE__DAGS_FOLDER", str(tmp_path / "dags"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    tasks = Tasks(tmp_path)
    (tasks.packages / "library.py").write_text("VALUE = 'old'")

    async def run(steps):
        with contextlib.closing(tasks.supervisor.fork_servers):
            async with asyncio.timeout(120):
                await steps(tasks)

    return lambda steps: asyncio.run(run(steps))


def preloaded_by(fork_server):
    return fork_server.cmdline()[6:]


async def spare_of(fork_server, used_pid):
    while not (spares := [child for child in fork_server.children() if child.pid != used_pid]):
        await asyncio.sleep(0.01)
    return spares[0]


async def wait_for_exit(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.01)


def test_the_very_next_task_sees_a_library_that_was_edited_in_place(scenario):
    async def steps(tasks):
        assert (await tasks.run())[0] == "old"
        await tasks.run()
        (tasks.packages / "library.py").write_text("VALUE = 'new'")
        value, _, fork_server = await tasks.run()
        assert (value, preloaded_by(fork_server)) == ("new", ["library"])

    scenario(steps)


def test_libraries_are_chosen_again_when_a_module_that_was_not_preloaded_changes(scenario):
    async def steps(tasks):
        (tasks.packages / "base.py").write_text("import os; VALUE = os.environ.get('MODE', 'unset')")
        (tasks.packages / "library.py").write_text("import time; time.time(); from base import VALUE")
        value, _, fork_server = await tasks.run()
        assert (value, preloaded_by(fork_server)) == ("unset", ["base"])
        (tasks.packages / "library.py").write_text("import os; os.environ['MODE'] = 'set'; from base import VALUE")
        assert (await tasks.run())[0] == "set"

    scenario(steps)


def test_the_supervisor_checks_no_package_files_itself(scenario, monkeypatch):
    checked, stat = [], os.stat

    async def steps(tasks):
        await tasks.run()
        monkeypatch.setattr(os, "stat", lambda path, **options: checked.append(str(path)) or stat(path, **options))
        await tasks.run()

    scenario(steps)
    assert [path for path in checked if "site-packages" in path] == []


def test_a_runner_is_forked_ahead_of_its_task_and_is_not_missed_if_it_dies(scenario):
    async def steps(tasks):
        _, pid, fork_server = await tasks.run()
        spare = await spare_of(fork_server, pid)
        assert await tasks.run() == ("old", spare.pid, fork_server)

        killed = await spare_of(fork_server, spare.pid)
        killed.kill()
        await wait_for_exit(killed)
        value, pid, same_server = await tasks.run()
        assert (value, same_server) == ("old", fork_server)

        last = await spare_of(fork_server, pid)
        tasks.supervisor.fork_servers.close()
        await wait_for_exit(last)

    scenario(steps)
