"""The command itself, and a real server on what it imported."""

import json
from datetime import UTC, datetime

import pytest
import requests

from windward.model.plans import Selection
from windward.model.states import RunState
from windward.protocol.commands import ClearTaskInstances, EmitAssetEvent, SetPaused
from windward.protocol.task_api import SetVariable
from windward.store import airflow_imports, assets

from integration.airflow_import.record import KEY
from support import databases

WATCHER = """
from datetime import datetime
from airflow import DAG
from airflow.sensors.external_task import ExternalTaskSensor

with DAG("watcher", schedule="@once", start_date=datetime(2024, 1, 1), is_paused_upon_creation=False):
    ExternalTaskSensor(task_id="wait", external_dag_id="ledger", external_task_id="load")
"""


def test_the_command_previews_asks_for_confirmation_and_shows_no_secret(make_case):
    case = make_case(files=False)

    asked = case.windward.run("import-airflow", case.airflow.path, status=1)
    done = case.windward.run("import-airflow", "--yes", "-o", "json", AIRFLOW_HOME=str(case.airflow.path))

    assert "task instances" in asked.stdout
    assert "Add --yes" in asked.stderr
    assert json.loads(done.stdout)["counts"]["runs"]["new"] == len(case.airflow.runs())
    assert " runs\n" in done.stderr
    assert [each for each in (KEY, "p@ss-word", "tok-") if each in asked.stdout + done.stdout + done.stderr] == []


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("2.11.2-sqlite", "sqlite"),
        pytest.param("3.3.2-sqlite", "postgres", marks=databases.POSTGRES.marks),
        pytest.param("2.7.3-sqlite", "mysql", marks=databases.MYSQL.marks),
    ],
)
def test_nothing_runs_before_the_cut_over_and_then_just_what_airflow_left(make_case, name, ours):
    case = make_case(name, **databases.environment(ours))
    airflow, windward = case.airflow, case.windward
    log = airflow.path / "logs/dag_id=showcase/run_id=tour/task_id=double/map_index=1/attempt=1.log"
    log.parent.mkdir(parents=True)
    log.write_text("what Airflow wrote\n")
    case.run()
    windward.send(SetPaused(["slow"], paused=False))
    windward.write("watcher.py", WATCHER)

    windward.start()
    windward.wait(lambda: windward.dag("watcher"), "for the new file")
    check_pages(windward)
    windward.stop()

    assert windward.dag("watcher").paused
    assert windward.notes("ran") == []
    assert windward.query(airflow_imports.runs_changed_locally) == []

    windward.send(SetVariable("closed_from", "2025"))
    windward.send(SetVariable("retry_seconds", "0"))
    windward.open_gate("slow")
    airflow.sql("UPDATE dag SET is_paused = 1 WHERE dag_id IN ('latest', 'delta', 'seoul', 'plain')")
    case.run(cut_over=True, ignore_heartbeat=True, now=datetime.now(UTC))
    windward.send(SetPaused(["watcher"], paused=False))
    windward.send(ClearTaskInstances(Selection(dag_id="showcase", tasks=[("double", None), ("right", None)])))
    windward.send(EmitAssetEvent("s3://shop/rates", "s3://shop/rates"))
    windward.start()
    for dag_id, count in {"ledger": 5, "slow": 1, "showcase": 1, "both": 1, "watcher": 1}.items():
        ended = windward.wait_for_runs(dag_id, count)
        assert [run.state is RunState.SUCCESS for run in ended] == [dag_id != "showcase"] * count

    days = [f"{verb} 2024-01-0{day}" for verb, first in (("extract", 3), ("load", 2)) for day in range(first, 6)]
    assert sorted(windward.notes("ran")) == ["double 1", "double 2", *days, "wait east"]
    assert windward.tasks("showcase")["right"].state == "skipped"
    assert [each.state for each in windward.attempts("slow", "wait")] == ["restarting", "success"]
    assert windward.query(assets.count_triggering_events, [windward.runs("both")[0].id]).total() == 2
    assert len(windward.runs("consumer")) == 1
    made = [(run.dag_id, known) for run, known in windward.query(airflow_imports.runs_changed_locally)]
    assert sorted(made) == [
        ("both", False),
        *[("ledger", False)] * 3,
        *((dag_id, True) for dag_id in ("ledger", "showcase", "slow")),
        ("watcher", False),
    ]
    assert log.read_text() == "what Airflow wrote\n"


def check_pages(windward):
    with requests.Session() as browser:
        browser.trust_env = False
        browser.get(windward.wait_for_output(r"http://\S+token=\S+")[0]).raise_for_status()

        def page(path):
            response = browser.get(f"http://127.0.0.1:{windward.port}{path}")
            assert response.status_code == 200, path
            return response.text

        tasks = "/api/v2/dags/showcase/dagRuns/tour/taskInstances"
        assert "what Airflow wrote" in page(f"{tasks}/double/logs/1?map_index=1")
        assert "task_id=broken/attempt=2.log" in page(f"{tasks}/broken/logs/2")
        assert "waits for the cut-over" in page("/dags/slow/grid?run=long&task=wait")
        assert "its log has the cause" in page("/dags/showcase/grid?run=tour&task=broken")
        assert "second" in page("/dags/retired")
        assert "import-airflow --cut-over" in page("/")
