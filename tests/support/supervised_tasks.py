"""Run a DAG file's tasks and parses under a real supervisor, with a stand-in for the server."""

import asyncio
import contextlib
import itertools
import time
from pathlib import Path

import msgspec

from windward.model.connections import ConnectionSpec
from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished
from windward.protocol.task_api import GetConnection, GetVariable, Reply, VariableRow
from windward.protocol.values import decode
from windward.secrets.masking import SharedMasker
from windward.settings import load_settings
from windward.worker.supervisor.short_jobs import ShortJobs
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import TaskSupervisor


class SupervisedTasks:
    """A supervisor with the DAG folder `root/dags`, and with `root/site-packages` on the import path."""

    def __init__(self, root: Path, monkeypatch, **core):
        self.packages, self.dags = root / "site-packages", root / "dags"
        self.dag_file = self.dags / "dag.py"
        for folder in (self.packages, self.dags):
            folder.mkdir(exist_ok=True)
        monkeypatch.setenv("WINDWARD_HOME", str(root / "home"))
        monkeypatch.setenv("PYTHONPATH", str(self.packages))
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        for name, value in {"dags_folder": self.dags, **core}.items():
            monkeypatch.setenv(f"WINDWARD__CORE__{name.upper()}", str(value))
        self.settings = load_settings()
        self.settings.make_home()
        self.supervisor = Supervisor(self.settings, self, owner=str(root))
        self.jobs = ShortJobs(self.settings, SharedMasker(), self.supervisor.run_short_job, self)
        #: The values of Variables by key, and the passwords of connections by id.
        self.variables, self.passwords = {}, {}
        self._numbers = itertools.count()

    def tell(self, report):
        pass

    async def ask(self, message):
        if isinstance(message, GetVariable):
            return Reply.of(VariableRow(self.variables[message.key]) if message.key in self.variables else None)
        if isinstance(message, GetConnection):
            return Reply.of(
                ConnectionSpec(conn_id=message.conn_id, conn_type="http", password=self.passwords[message.conn_id])
            )
        self._result = message
        return Reply()

    async def run(self, task_id="only", **code):
        """Run a task of the DAG `example`, and any preload that it starts. Return its result, and set `log`."""
        dates = ("logical_date", "interval_start", "interval_end", "run_after", "queued_at")
        run = {"dag_id": "example", "run_id": "run", "run_type": "manual", "dialect": 2, "state": "running"}
        number = next(self._numbers)
        job = {
            "id": f"launch-{number}",
            "code": {"path": str(self.dag_file), **code},
            "log": f"{id(self)}-{number}.log",
            "run": run | dict.fromkeys(dates, "2024-01-01T00:00:00Z"),
            "task": {"task_id": task_id, "try_number": 1, "max_tries": 0},
        }
        await TaskSupervisor(self.supervisor, msgspec.convert(job, RunTask)).run()
        await asyncio.gather(*self.supervisor.fork_servers.preloads)
        log = self.settings.log_folder / job["log"]
        self.log = log.read_text() if log.exists() else ""
        assert isinstance(self._result, Finished), (self._result, self.log)
        assert not self._result.failure, (self._result, self.log)
        return decode(self._result.xcoms["return_value"])

    async def run_until(self, condition, *arguments, **code):
        """Run a task until its result meets the condition, and return that result."""
        while not condition(result := await self.run(*arguments, **code)):
            await asyncio.sleep(0.01)
        return result

    def scenario(self, steps, seconds=120):
        """Run the coroutine function `steps`, and then end the fork servers."""

        async def run():
            with contextlib.closing(self.supervisor.fork_servers):
                async with asyncio.timeout(seconds):
                    await steps(self)

        asyncio.run(run())


def wait_until_settled(folder):
    """Wait until a folder's files are too old to change again without getting a new timestamp."""
    changed_at = max(path.lstat().st_ctime for path in (folder, *folder.rglob("*")))
    time.sleep(max(changed_at + 0.06 - time.time(), 0))
