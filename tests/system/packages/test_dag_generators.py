"""dag-factory and gusty give the DAGs and the results that Airflow gives. These need the package index."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from windward.packages.uv import find_uv

from support.instance import ROOT, WindwardInstance
from support.web_client import WebClient, create_user
from system.packages.record import ENVIRONMENT, LOGICAL_DATE
from system.providers.environment import call

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("packages")]

HERE = Path(__file__).parent
#: The requirements.txt of each project, as its Airflow image has it.
REQUIREMENTS = {
    "dag_factory_0": "apache-airflow==2.11.2\ndag-factory==0.23.0",
    "dag_factory_1": "apache-airflow==3.4.1\ndag-factory==1.1.0",
    "gusty": "apache-airflow[sqlite]==3.4.1\ngusty==0.23.1",
}
#: A deliberate difference: Airflow 3 stores no result for a branch that skips a task.
KEPT_RESULTS = {("dag_factory_1", "sales"): {"choose[-1]": ["success", "publish"]}}
DESCRIBE = """
import json, sys
from airflow.models import DagBag
from record import describe
print(json.dumps({dag_id: describe(dag) for dag_id, dag in DagBag(sys.argv[1]).dags.items()}))
"""


@pytest.fixture(params=REQUIREMENTS)
def project(request):
    return request.param


@pytest.fixture
def recording(project):
    return json.loads((HERE / "recordings" / f"{project}.json").read_text())


@pytest.fixture
def windward(project, recording, tmp_path):
    python, constraints = tmp_path / "venv/bin/python", HERE / "constraints.txt"
    call(find_uv(), "venv", "--python", sys.executable, tmp_path / "venv")
    call(find_uv(), "pip", "install", "--python", python, "--constraint", constraints, "--editable", ROOT, "uv")
    (tmp_path / "requirements.txt").write_text(REQUIREMENTS[project])
    call(python, "-m", "windward", "install", "-r", tmp_path / "requirements.txt", "-c", constraints)
    call(find_uv(), "pip", "check", "--python", python)

    folder = shutil.copytree(HERE / "dags" / project, tmp_path / "dags")
    settings = {"WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT": "120", **ENVIRONMENT}
    settings["PYTHONDONTWRITEBYTECODE"] = ""  # Otherwise each process compiles the Kubernetes client again.
    if recording["airflow"].startswith("3"):  # Nothing in these files shows it.
        settings["WINDWARD__CORE__DIALECT"] = "3"
    with WindwardInstance(tmp_path, folder=folder, command=[python, "-m", "windward"], **settings) as instance:
        yield instance


def ended_run(windward, dag_id):
    """Return the triggered run, or the first run that an asset has started, if it has ended."""
    return next((run for run in windward.runs(dag_id) if run.run_type != "scheduled" and run.ended_at), None)


def results_of(api, dag_id, run_id):
    """Return the state and the result of each task instance of a run."""
    results = {}
    instances = f"dags/{dag_id}/dagRuns/{run_id}/taskInstances"
    for instance in api.get(instances)["task_instances"]:
        xcoms, index = f"{instances}/{instance['task_id']}/xcomEntries", instance["map_index"]
        has_value = api.get(xcoms, map_index=index, xcom_key="return_value")["total_entries"]
        value = api.get(f"{xcoms}/return_value", map_index=index)["value"] if has_value else None
        results[f"{instance['task_id']}[{index}]"] = [instance["state"], value]
    return results


def test_the_dags_and_their_results_are_airflows(windward, project, recording):
    recorded = recording["dags"]
    script = ("-c", DESCRIBE, windward.folder)
    where = {"PYTHONPATH": str(HERE), "WINDWARD__CORE__DAGS_FOLDER": str(windward.folder)}
    described = windward.run(*script, command=windward.command[:1], **where).stdout.splitlines()[-1]
    assert json.loads(described) == {dag_id: dag["structure"] for dag_id, dag in recorded.items()}

    windward.start().wait(lambda: all(map(windward.dag, recorded)), "for the DAGs")
    api = WebClient(windward, create_user(windward, "root", "Admin"))
    for dag_id, dag in recorded.items():
        if dag["structure"]["schedule"]:
            windward.run("dags", "trigger", dag_id, "--run-id", "compared", "--logical-date", LOGICAL_DATE.isoformat())
    for dag_id, dag in recorded.items():
        run = windward.wait(partial(ended_run, windward, dag_id), f"for {dag_id}")
        assert results_of(api, dag_id, run.run_id) == dag["results"] | KEPT_RESULTS.get((project, dag_id), {})
