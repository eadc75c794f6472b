"""Every recorded case gives the same result on PostgreSQL, with its tasks on a Celery worker."""

import subprocess
import sys

import pytest
import servers
import warm_cli
from instance import ROOT
from workers import celery_settings

pytestmark = pytest.mark.drill

SUITE = ROOT / "tests/conformance"
CASES = sorted(f"{file.parent.name}/{file.stem}" for file in SUITE.glob("cases/airflow[23]/*.py"))
SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_matches_its_recording(shard):
    cases = CASES[shard::SHARDS]
    with servers.postgres() as database, servers.redis() as broker, warm_cli.command() as windward:
        given = {"WINDWARD__DATABASE__SQL_ALCHEMY_CONN": database.url("postgresql"), **celery_settings(broker)}
        given["WINDWARD"] = windward
        words = [*(f"--env={name}={value}" for name, value in given.items()), *(f"--only={case}" for case in cases)]

        done = subprocess.run(
            [sys.executable, SUITE / "run", "--cli", ROOT / "benchmarks/with-worker", *words],
            capture_output=True,
            text=True,
        )

    report = "\n".join(line for line in done.stdout.splitlines() if not line.startswith("ok "))
    assert report.endswith(f"{len(cases)} passed, 0 failed"), f"{report}\n{done.stderr}"
