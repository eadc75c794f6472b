"""Each recorded case gives the result that Airflow gave, on every database and executor.

The selected cases run together on one server, and each test then compares one case with its recording.
"""

import argparse
import contextlib
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from windward import cli

from support import databases, servers
from support.celery_workers import celery_settings
from support.instance import ROOT, WAIT_TIMEOUT

FOLDER = Path(__file__).parent
SCRIPT = runpy.run_path(str(FOLDER / "run"))
SOURCES = {f"{file.parent.name}/{file.stem}": file for file in sorted(FOLDER.glob("cases/airflow[23]/*.py"))}
WINDWARD = Path(sys.executable).with_name("windward")


class Server(SCRIPT["Instance"]):
    """The script's server, with the commands that poll it called in this process. There are over a thousand."""

    def call(self, *words):
        self.check()
        output, status = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), 0
        with (
            mock.patch.dict(os.environ, self.env, clear=True),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(io.TextIOWrapper(io.BytesIO(), "utf-8")),
        ):
            try:
                cli.main(list(words))
            except SystemExit as end:
                status = int(bool(end.code))
                if status:
                    self.last_error = f"`{' '.join(words)}` exited with {end.code}"
        return status, output.buffer.getvalue().decode()

    def wait_until_started(self):
        """A command that finds no server would parse the DAG folder itself."""
        while "/health" not in (self.home / "standalone.log").read_text("utf-8", "replace"):
            self.check()
            time.sleep(0.1)


def run_cases(names, home, command, environment):
    """Run the cases on one server, and return how each differs from its recording."""
    cases = [SCRIPT["Case"](SOURCES[name]) for name in names]
    options = argparse.Namespace(
        cli=str(command),
        env=[f"{name}={value}" for name, value in environment.items()],
        record=False,
        timeout=1800,
        patience=WAIT_TIMEOUT,
        settle=5,
    )
    server = Server(options, home, cases)
    try:
        server.wait_until_started()
        server.settle()
        return {case.name: SCRIPT["judge"](server, case, "") for case in cases}
    finally:
        SCRIPT["stop"](server.server)


def deployment(database, executor, *marks):
    name = f"{database}-{executor}"
    return pytest.param((database, executor), id=name, marks=[pytest.mark.xdist_group(name), *marks])


@pytest.fixture(
    scope="module",
    params=[
        deployment("sqlite", "local"),
        deployment("mysql", "local", pytest.mark.drill),
        deployment("postgres", "celery", pytest.mark.drill),
    ],
)
def differences(request, tmp_path_factory):
    """The differences of each selected case from its recording, by the case's name."""
    database, executor = request.param
    selected = [item.callspec.params for item in request.session.items if request.fixturename in item.fixturenames]
    names = [params["case"] for params in selected if params["differences"] == request.param]
    command, environment = WINDWARD, databases.environment(database)
    with contextlib.ExitStack() as stack:
        if executor == "celery":
            command = ROOT / "benchmarks/with-worker"
            environment |= {"WINDWARD": WINDWARD, **celery_settings(stack.enter_context(servers.redis()))}
        return run_cases(names, tmp_path_factory.mktemp("conformance").resolve(), command, environment)


@pytest.mark.parametrize("case", SOURCES)
def test_case_matches_its_recording(differences, case):
    assert not differences[case], "\n".join(differences[case])


@pytest.mark.drill
def test_the_script_passes_a_true_recording_and_fails_a_changed_one(tmp_path):
    (folder := tmp_path / "airflow2").mkdir()
    for name in ("bash_exit_codes", "error_cycle"):
        for suffix in (".py", ".json"):
            shutil.copy(FOLDER / f"cases/airflow2/{name}{suffix}", folder)
    changed = folder / "error_cycle.json"
    changed.write_text(json.dumps(json.loads(changed.read_text()) | {"import_error": False}))

    command = [sys.executable, FOLDER / "run", "--cli", WINDWARD, "--cases", tmp_path, "--settle", "1"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert "ok   airflow2/bash_exit_codes\n" in done.stdout
    assert "FAIL airflow2/error_cycle\n    import_error\n" in done.stdout
    assert done.stdout.endswith("1 passed, 1 failed\n")
    assert done.returncode == 1
