"""Every recorded case gives the result that Airflow gave."""

import shlex
import subprocess
import sys

import pytest
from instance import ROOT

pytestmark = pytest.mark.drill

SUITE = ROOT / "tests/conformance"
CASES = sorted(f"{file.parent.name}/{file.stem}" for file in SUITE.glob("cases/airflow[23]/*.py"))
SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_matches_its_recording(shard):
    cases = CASES[shard::SHARDS]
    cli = shlex.join([sys.executable, "-m", "windward"])
    only = [f"--only={case}" for case in cases]

    done = subprocess.run([sys.executable, SUITE / "run", "--cli", cli, *only], capture_output=True, text=True)

    report = "\n".join(line for line in done.stdout.splitlines() if not line.startswith("ok "))
    assert report.endswith(f"{len(cases)} passed, 0 failed"), f"{report}\n{done.stderr}"
    assert done.returncode == 0
