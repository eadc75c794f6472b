"""Fork servers with preloaded libraries: they are replaced when stale, and keep a runner ready."""

import asyncio
import contextlib
import math
import os
import re
import subprocess
import sys

import psutil
import pytest

from windward.worker.supervisor import preloaded_files

from support.supervised_tasks import SupervisedTasks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS preloads nothing")

DAG_FILE = """
import library, os
from airflow.sdk import DAG, task

with DAG("example"):
    task(lambda: [library.VALUE, os.getpid(), os.getppid()], task_id="only")()
"""


class Tasks(SupervisedTasks):
    async def run(self):
        """Return the library's value, the task's process id and its fork server."""
        value, pid, fork_server = await super().run(libraries=["library"])
        return value, pid, psutil.Process(fork_server)


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    monkeypatch.setattr(preloaded_files, "LAUNCHES_BEFORE_PRELOAD", math.inf)
    tasks = Tasks(tmp_path, monkeypatch)
    tasks.dag_file.write_text(DAG_FILE)
    (tasks.packages / "library.py").write_text("VALUE = 'old'")
    return tasks.scenario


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


def test_a_runner_copies_the_pages_that_an_earlier_one_has_written_to():
    script = """
import os, resource, socket
from windward.runner.hot_pages import HotPages

data = bytearray(b"x" * 2000 * resource.getpagesize())
hot_pages = HotPages()
for _ in range(2):
    if not os.fork():
        waiting, _other = socket.socketpair()
        hot_pages.copy_until_readable(waiting)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert data[:: resource.getpagesize()] == b"x" * 2000
        data[:: resource.getpagesize()] = b"y" * 2000
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, flush=True)
        hot_pages.record()
        os._exit(0)
    os.wait()
"""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
        pytest.skip("This kernel cannot copy pages early")

    first, second = map(int, subprocess.check_output([sys.executable, "-c", script]).split())

    assert first >= 2000 > 10 * second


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
