"""Every recorded case gives the result that Airflow gave, whatever the database and the executor."""

import contextlib
import subprocess
import sys

import pytest

from support import databases, preloaded_cli, servers
from support.celery_workers import celery_settings
from support.instance import ROOT

pytestmark = pytest.mark.drill

SUITE = ROOT / "tests/conformance"
CASES = sorted(f"{file.parent.name}/{file.stem}" for file in SUITE.glob("cases/airflow[23]/*.py"))
SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(("database", "executor"), [("sqlite", "local"), ("mysql", "local"), ("postgres", "celery")])
def test_every_case_matches_its_recording(database, executor, shard):
    cases, given = CASES[shard::SHARDS], databases.environment(database)
    with contextlib.ExitStack() as stack:
        cli = stack.enter_context(preloaded_cli.command())
        if executor == "celery":
            given |= {"WINDWARD": cli, **celery_settings(stack.enter_context(servers.redis()))}
            cli = ROOT / "benchmarks/with-worker"
        options = [*(f"--only={case}" for case in cases), *(f"--env={name}={value}" for name, value in given.items())]

        done = subprocess.run([sys.executable, SUITE / "run", "--cli", cli, *options], capture_output=True, text=True)

    report = "\n".join(line for line in done.stdout.splitlines() if not line.startswith("ok "))
    assert report.endswith(f"{len(cases)} passed, 0 failed"), f"{report}\n{done.stderr}"
    assert done.returncode == 0
