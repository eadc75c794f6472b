"""`windward ... | head`: a command whose reader has gone exits without a word."""

import os
import subprocess

import pytest

from support.instance import WAIT_TIMEOUT, WindwardInstance

DAG = """
with DAG("d", schedule="@daily", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 1)):
    task(lambda: print("a line\\n" * 20_000), task_id="t")()
"""
#: One for each way of printing: rich, print, click, a file, a task's own output and a loop that follows.
QUICK = ["audit", "audit -o json", "dags --help"]
MORE = [
    "--version",
    "variables export -",
    "dags list",
    "why d",
    "check",
    "tasks logs d t",
    "tasks logs d t --follow",
    "tasks test d t",
    "dags test d",
    "dags simulate --from 2024-01-01 --to 2024-01-03",
    "dags backfill d -s 2024-01-01 -e 2024-01-01 --reset-dagruns",
]


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("closed")) as instance:
        instance.write_dag("d.py", DAG)
        instance.run("dags", "backfill", "d", "-s", "2024-01-01", "-e", "2024-01-01")
        yield instance


@pytest.mark.parametrize("words", [*QUICK, *(pytest.param(words, marks=pytest.mark.drill) for words in MORE)])
def test_a_command_whose_output_is_closed_exits_quietly(windward, words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        done = subprocess.run(
            [*windward.command, *words.split()],
            cwd=windward.root,
            env=windward.environment | {"PYTHONUNBUFFERED": ""},
            stdout=closed,
            stderr=subprocess.PIPE,
            text=True,
            timeout=WAIT_TIMEOUT,
        )

    assert "Error" not in done.stderr
    assert "Traceback" not in done.stderr
    assert done.returncode == 141


def test_a_command_that_has_no_output_at_all_does_its_work(windward):
    done = windward.run("-c", '"$@" >&-', "sh", *windward.command, "version", command=["sh"])

    assert done.stderr == ""
