"""A DAG whose task records the names of the public members of one object of each kind. See README.md."""

import json
import os
from datetime import UTC, datetime, time, timedelta
from importlib import import_module

import airflow
from airflow.decorators import task, task_group
from airflow.models import DAG, BaseOperator, Connection, DagBag, Param, Variable
from airflow.sensors.base import BaseSensorOperator
from airflow.utils.task_group import TaskGroup

STANDARD, TIME = "airflow", "sensors.time_sensor"
if os.environ["MEMBERS_DIALECT"] == "3":
    # Imported by name, since an import statement would choose the file's dialect.
    Connection, Variable = import_module("airflow.sdk").Connection, import_module("airflow.sdk").Variable
    STANDARD, TIME = "airflow.providers.standard", "sensors.time"

START = datetime(2024, 1, 1, tzinfo=UTC)
BRANCHES = {"follow_task_ids_if_true": "a", "follow_task_ids_if_false": "b"}
EXTERNAL = {"external_dag_id": "other", "external_task_id": "load"}


def work():
    return [1]


#: The standard operators and sensors: the module, the class and the required arguments.
OPERATORS = [
    ("operators.empty", "EmptyOperator", {}),
    ("operators.bash", "BashOperator", {"bash_command": "true"}),
    ("operators.python", "PythonOperator", {"python_callable": work}),
    ("operators.python", "BranchPythonOperator", {"python_callable": work}),
    ("operators.python", "ShortCircuitOperator", {"python_callable": work}),
    ("operators.python", "PythonVirtualenvOperator", {"python_callable": work}),
    ("operators.python", "ExternalPythonOperator", {"python_callable": work, "python": "python3"}),
    ("operators.latest_only", "LatestOnlyOperator", {}),
    ("operators.datetime", "BranchDateTimeOperator", {**BRANCHES, "target_lower": time(1), "target_upper": time(2)}),
    ("operators.weekday", "BranchDayOfWeekOperator", {**BRANCHES, "week_day": "Monday"}),
    ("operators.trigger_dagrun", "TriggerDagRunOperator", {"trigger_dag_id": "other"}),
    ("sensors.bash", "BashSensor", {"bash_command": "true"}),
    ("sensors.python", "PythonSensor", {"python_callable": work}),
    ("sensors.filesystem", "FileSensor", {"filepath": "data.csv"}),
    ("sensors.date_time", "DateTimeSensor", {"target_time": START}),
    (TIME, "TimeSensor", {"target_time": time(1)}),
    ("sensors.time_delta", "TimeDeltaSensor", {"delta": timedelta(hours=1)}),
    ("sensors.weekday", "DayOfWeekSensor", {"week_day": "Monday"}),
    ("sensors.external_task", "ExternalTaskSensor", EXTERNAL),
    ("sensors.external_task", "ExternalTaskMarker", EXTERNAL),
]
if STANDARD != "airflow":
    OPERATORS.append(("sensors.time_delta", "WaitSensor", {"time_to_wait": timedelta(hours=1)}))


def definitions():
    """Return the objects that a DAG file makes, by the name of their kind."""
    with DAG("sample", schedule="@daily", start_date=START, tags=["a"], params={"size": 1}) as dag:
        found = {"DAG": dag, "BaseOperator": BaseOperator(task_id="base")}
        found["BaseSensorOperator"] = BaseSensorOperator(task_id="sensor")
        with TaskGroup("group") as found["TaskGroup"]:
            found["XComArg"] = task(work)()
        for module, name, arguments in OPERATORS:
            found[name] = getattr(import_module(f"{STANDARD}.{module}"), name)(task_id=name, **arguments)
        found["MappedOperator"] = type(found["BashOperator"]).partial(task_id="mapped").expand(bash_command=["true"])
        found["DecoratedOperator"] = found["XComArg"].operator

        @task_group
        def mapped_group(item):
            task(work)()

        found["MappedTaskGroup"] = mapped_group.expand(item=[1, 2])
    found["Param"], found["ParamsDict"] = Param(1), dag.params
    found["Variable"], found["Connection"] = Variable, Connection(conn_id="db", conn_type="http", host="example.com")
    found["DagBag"] = DagBag(os.path.dirname(__file__), collect_dags=False)
    return found


def all_objects(context):
    """Return one object of each kind, including those that only a running task has."""
    return definitions() | {"TaskInstance": context["ti"], "DagRun": context["dag_run"], "macros": context["macros"]}


with DAG("members", schedule=None, start_date=START):

    @task
    def record(**context):
        names = {kind: {name for name in dir(found) if name[0] != "_"} for kind, found in all_objects(context).items()}
        inherited = names["BaseOperator"]
        with open(os.environ["MEMBERS_OUTPUT"], "a") as output:
            for kind, own in names.items():
                listed = own - inherited if kind != "BaseOperator" and own >= inherited else own
                row = {"version": airflow.__version__, "kind": kind, "names": " ".join(sorted(listed))}
                print(json.dumps(row), file=output)

    record()
