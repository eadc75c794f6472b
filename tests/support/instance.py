"""A Windward installation for one test: a home, a DAG folder, the real command and, if started, a server."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from windward import client
from windward.logs.reader import read_log
from windward.model.errors import NotFoundError
from windward.queries import lookups
from windward.queries.log_reader import LogReader
from windward.settings import load_settings
from windward.store import dags, runs
from windward.store.db.database import Store

from support import databases

ROOT = Path(__file__).resolve().parents[2]
#: Seconds to wait for anything. Only a failing test waits this long.
WAIT_TIMEOUT = int(os.environ.get("TEST_TIMEOUT", 120))

#: What `WindwardInstance.write_dag` puts before a DAG's body, on one line so that line numbers are easy to count.
PRELUDE = (
    "import os, sys, time; from datetime import datetime, timedelta; from pathlib import Path; "
    "from airflow.sdk import DAG, Asset, BaseHook, Param, Variable, task; "
    "from airflow.providers.standard.operators.bash import BashOperator; "
    "from airflow.providers.standard.operators.empty import EmptyOperator; "
    "from signals import note, pass_gate\n"
)

_SIGNALS = """
import os, time
from pathlib import Path

def note(name, line=""):
    with open(Path(os.environ["SIGNALS"], name + ".notes"), "a", encoding="utf-8") as file:
        file.write(f"{line}\\n")

def pass_gate(name):
    deadline = time.monotonic() + 600
    while not Path(os.environ["SIGNALS"], name + ".open").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
"""


def clean_environment():
    """Return this process's environment without the variables that configure Windward or colour its output."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AIRFLOW", "WINDWARD", "FORCE_COLOR", "TTY_", "PYTHONPATH", "PYTEST_ADDOPTS"))
    }


class WindwardInstance:
    """Runs `windward` commands and a server in a home under `root`. Keyword arguments are environment variables.

    Its DAG files can call `note` to write a line that `notes` returns, and `pass_gate` to wait for `open_gate`.
    """

    def __init__(self, root, *, folder=None, command=(sys.executable, "-m", "windward"), **environment):
        self.root, self.home, self.folder = root, root / "home", folder or root / "dags"
        self.command = [str(word) for word in command]
        self.environment = clean_environment() | {
            "WINDWARD_HOME": str(self.home),
            "WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "SIGNALS": str(root),
            **({} if databases.URL_VARIABLE in environment else databases.environment()),
            **environment,
        }
        self.server = None
        self._store = None
        if folder is None:
            self.write("signals.py", _SIGNALS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.server:
            self.stop()
        # Tasks outlive their server. The fork servers of a killed worker stop them.
        for process in self.local_workers() + self.relays():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._store:
            self._store.close()

    def write(self, name, content):
        """Write a file in the DAG folder atomically, and return its path."""
        path, draft = self.folder / name, self.root / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        draft.replace(path)
        return Path(os.path.abspath(path))

    def write_dag(self, name, body):
        """Write a DAG file that starts with `PRELUDE`. The body starts on line 2."""
        return self.write(name, PRELUDE + textwrap.dedent(body).lstrip("\n"))

    def run(self, *words, status=0, command=None, **environment):
        """Run a `windward` command, check its exit status, and return the completed process."""
        done = subprocess.run(
            [*map(str, command or self.command), *map(str, words)],
            cwd=self.root,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=WAIT_TIMEOUT,
        )
        assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def python(self, *words, **options):
        """Run Python in the instance's environment."""
        return self.run(*words, command=[sys.executable], **options)

    def rows(self, *words, **options):
        """Run a command with `-o json`, and return the parsed output."""
        return json.loads(self.run(*words, "-o", "json", **options).stdout)

    def error_of(self, *words, **environment):
        """Run a command that must fail with a one-line error, and return that line."""
        done = self.run(*words, status=1, **environment)
        assert done.stdout == ""
        assert re.fullmatch(r"Error: .+\n", done.stderr), done.stderr
        return done.stderr

    @property
    def settings(self):
        return load_settings(environ=self.environment)

    def start(self, port=0, command="standalone"):
        """Start a server, and wait until it listens."""
        self.spawn(port, command)
        self.wait_for_output("/health")
        return self

    def spawn(self, port=0, command="standalone"):
        """Start a server without waiting for it."""
        with open(self.root / "server.log", "wb") as log:
            self.server = subprocess.Popen(
                [*self.command, command, self.folder, "--port", str(port)],
                cwd=self.root,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, number=signal.SIGTERM):
        """Send a signal to the server's process only, and return its exit status."""
        server, self.server = self.server, None
        server.send_signal(number)
        try:
            return server.wait(WAIT_TIMEOUT)
        finally:
            server.kill()

    def local_workers(self):
        """Return the processes of this home's local workers, oldest first."""
        return self._processes("windward.worker.local")

    def relays(self):
        return self._processes("windward.server.relay")

    def fork_servers(self):
        """Return the fork servers of this home's local workers."""
        found = []
        for worker in self.local_workers():
            with contextlib.suppress(psutil.Error):
                found += worker.children()
        relays = self.relays()
        return [process for process in found if process not in relays]

    def processes(self):
        """Return every living process that has this instance's environment, even if it has lost its parent."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SIGNALS") == str(self.root):
                    found.append(process)
        return found

    def _processes(self, module):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if module in words and words[-1].startswith(f"{self.home}/nodes/"):
                    found.append(process)
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    @property
    def output(self):
        """What the server has printed."""
        log = self.root / "server.log"
        return log.read_text("utf-8", "replace") if log.exists() else ""

    @property
    def port(self):
        return int(re.search(r":(\d+)/health", self.output)[1])

    def notes(self, name):
        """Return the lines that tasks have written with `note(name, line)`."""
        path = self.root / f"{name}.notes"
        return path.read_text("utf-8").splitlines() if path.exists() else []

    def open_gate(self, name):
        """Release the tasks that wait in `pass_gate(name)`."""
        (self.root / f"{name}.open").touch()

    def wait(self, condition, what=""):
        """Poll `condition()`, and return its first true value. Fail on a timeout, or if the server exits."""
        deadline = time.monotonic() + WAIT_TIMEOUT
        while not (value := condition()):
            assert not self.server or self.server.poll() is None, f"the server has ended:\n{self.output}"
            assert time.monotonic() < deadline, f"gave up waiting {what}:\n{self.output}"
            time.sleep(0.1)
        return value

    def wait_for_output(self, pattern):
        return self.wait(lambda: re.search(pattern, self.output), f"for {pattern!r}")

    def wait_for_runs(self, dag_id, count=1):
        """Wait until `count` runs of the DAG have ended, and return the ended runs, oldest first."""

        def ended():
            found = [run for run in self.runs(dag_id) if run.ended_at]
            return found if len(found) >= count else None

        return self.wait(ended, f"for {count} runs of {dag_id}")

    # The following methods read the store directly, because a command for each poll would be too slow.

    def dag(self, dag_id):
        with self._read() as tx:
            return dags.get_dag(tx, dag_id)

    def files(self):
        """Return the paths of the DAG files that have been parsed."""
        with self._read() as tx:
            return list(lookups.stored_files(tx))

    def import_errors(self):
        """Return the import errors by path, relative to the DAG folder."""
        with self._read() as tx:
            return {os.path.relpath(file.path, self.folder): file.error for file in dags.broken_files(tx)}

    def runs(self, dag_id):
        """Return the DAG's runs, oldest first."""
        with self._read() as tx:
            return runs.list_runs(tx, dag_id)[::-1]

    def tasks(self, dag_id, run_id=None):
        """Return a run's task instances by task id. The default is the latest run."""
        return {task.task_id: task for task, _ in self.instances(dag_id, run_id)}

    def attempts(self, dag_id, task_id, run_id=None):
        return next(attempts for task, attempts in self.instances(dag_id, run_id) if task.task_id == task_id)

    def log(self, dag_id, task_id, run_id=None):
        """Return the log of the task's last attempt."""
        name = self.attempts(dag_id, task_id, run_id)[-1].log
        log = LogReader(self._store, self.settings, name)
        assert log.exists() or not log.must_exist, f"{task_id} has no log"
        return "".join(read_log(log))

    def query(self, function, *arguments):
        """Call a function of the store in a read transaction, and return its result."""
        with self._read() as tx:
            return function(tx, *arguments)

    def send(self, command):
        """Send a scheduler command as the CLI would, without the cost of starting a process."""
        return client.send(self.store, self.settings, command)

    def instances(self, dag_id, run_id=None):
        """Return a run's task instances, each with its attempts. The default is the latest run."""
        with self._read() as tx, contextlib.suppress(NotFoundError):
            return lookups.instances_with_attempts(tx, lookups.get_run(tx, dag_id, run_id))
        return []

    def _read(self):
        return self.store.read()

    @property
    def store(self):
        self._store = self._store or Store.open(self.settings)
        return self._store
