"""Record what real Airflow makes of a folder of `dags`, in `recordings`.

Run `python record.py FOLDER` with the Python of an Airflow that has the folder's packages, and the sqlite provider.
"""

import json
import os
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

HERE = Path(__file__).parent
LOGICAL_DATE = datetime(2024, 3, 1, 3, tzinfo=UTC)
#: dag-factory reports its use to its makers unless it is told not to.
ENVIRONMENT = {"DO_NOT_TRACK": "true", "AIRFLOW_CONN_SHOP": '{"conn_type": "sqlite", "host": ":memory:"}'}


def describe(dag):
    """Return the structure of a DAG. It works with Airflow's classes and with Windward's."""
    return {
        "catchup": dag.catchup,
        "schedule": getattr(dag.timetable, "expression", None) or getattr(dag.timetable, "_expression", None),
        "tags": sorted(dag.tags),
        "downstream": {task.task_id: sorted(task.downstream_task_ids) for task in dag.tasks},
        "groups": {task.task_id: task.task_group.group_id for task in dag.tasks},
    }


def run(dag):
    """Run a DAG in Airflow, and return the state and the result of each task instance."""
    from airflow import __version__

    dag_run = dag.test(**{"execution_date" if __version__ < "3" else "logical_date": LOGICAL_DATE})
    results = {}
    for ti in dag_run.get_task_instances():
        value = ti.xcom_pull(task_ids=ti.task_id, map_indexes=ti.map_index)
        results[f"{ti.task_id}[{ti.map_index}]"] = [ti.state, json.loads(json.dumps(value), object_hook=untagged)]
    return results


def untagged(value):
    """Return a tuple that Airflow 3 has stored as a list."""
    return value["__data__"] if value.get("__classname__") == "builtins.tuple" else value


def record(name, home):
    folder = HERE / "dags" / name
    os.environ.update(ENVIRONMENT, AIRFLOW_HOME=home, AIRFLOW__CORE__DAGS_FOLDER=str(folder))
    os.environ.update(AIRFLOW__CORE__LOAD_EXAMPLES="False", PYTHONPATH=str(folder), PYTHONDONTWRITEBYTECODE="1")
    os.environ.update(AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT="300")
    sys.path.append(str(folder))
    subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True)

    from airflow import __version__
    from airflow.models.dagbag import DagBag

    bag = DagBag(str(folder))
    assert not bag.import_errors, bag.import_errors
    dags = {dag_id: {"structure": describe(dag), "results": run(dag)} for dag_id, dag in bag.dags.items()}
    text = json.dumps({"airflow": __version__, "dags": dags}, indent=1, sort_keys=True, ensure_ascii=False)
    (HERE / "recordings" / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], scratch)
