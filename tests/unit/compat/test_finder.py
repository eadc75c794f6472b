import ast
import importlib
import pickle
from pathlib import Path

import pytest

import windward
from windward.compat import import_hints
from windward.compat.import_hints import hint_for_import_error
from windward.compat.names import EXPORTS, airflow_modules
from windward.runner.failures import failure_from_exception


def test_every_name_in_the_table_can_be_imported(empty_home):
    for path, alias in airflow_modules().items():
        module = importlib.import_module(path)

        assert [name for name in alias.names if not hasattr(module, name)] == []


def test_old_and_new_paths_give_the_same_objects():
    import airflow.decorators.task_group
    import airflow.operators.python_operator
    import airflow.sdk
    from airflow.providers.standard.operators.python import PythonOperator

    assert airflow.DAG is airflow.sdk.DAG is airflow.models.DAG is windward.DAG
    assert airflow.operators.python_operator.PythonOperator is PythonOperator
    assert airflow.decorators.task_group is windward.task_group
    assert pickle.loads(b"cairflow.models\nDAG\n.") is windward.DAG


def test_type_checkers_see_exactly_what_windward_exports():
    tree = ast.parse(Path(windward.__file__).read_text())
    declared = {
        name.asname: node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for name in node.names
    }
    del declared[None]

    assert declared.keys() == set(EXPORTS)
    assert all(getattr(importlib.import_module(declared[name]), name) is getattr(windward, name) for name in EXPORTS)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from airflow.operators.bash import BashOperater", "Did you mean 'BashOperator'?"),
        ("from airflow.operators.bash import PythonOperator", "Import it from airflow.operators.python."),
        ("import airflow.operators.pyhton", "Did you mean 'python'?"),
        ("from airflow.ti_deps.deps.base_ti_dep import BaseTIDep", "Use a trigger rule"),
        ("from airflow.models.taskmap import TaskMap", "DagRun.find"),
        ("from airflow.utils.helpers import ask_yesno", "Use the standard library"),
        ("import airflow.sdk.execution_time.tracing", "public names of airflow.sdk"),
        ("import airflow.sdk.coordinators", "Tasks are written in Python"),
        ("from airflow.sdk.importers import AbstractDagImporter", "load without an importer"),
        ("import airflow.providers.nowhere.hooks", "provider"),
        ("from airflow.exceptions import PodReconciliationError", "Use AirflowException"),
        ("from airflow.example_dags.libs.helper import print_stuff", "stands for the DAG folder"),
    ],
)
def test_a_wrong_import_gets_advice(empty_home, statement, advice):
    with pytest.raises(ImportError) as error:
        exec(statement)

    assert advice in hint_for_import_error(error.value)


def test_the_provider_that_spans_versions_gives_the_objects_of_the_sdk():
    import airflow.sdk
    from airflow.providers.common.compat import sdk, version_compat
    from airflow.providers.common.compat.standard.operators import PythonOperator

    shared = [name for name in airflow_modules()["airflow.sdk"].names if not name.startswith("_")]

    assert [name for name in shared if getattr(sdk, name) is not getattr(airflow.sdk, name)] == []
    assert (sdk.AirflowSkipException, PythonOperator) == (windward.AirflowSkipException, windward.PythonOperator)
    assert sdk.timezone.datetime is airflow.sdk.timezone.datetime
    assert (version_compat.AIRFLOW_V_3_3_PLUS, version_compat.AIRFLOW_V_3_4_PLUS) == (True, True)


def test_no_alternative_is_suggested_for_a_supported_name(airflow3):
    paths = {f"airflow.{path}" for listed in import_hints.MODULES for path in listed.split()}
    names = {name for listed in import_hints.NAMES for name in listed.split()}

    assert paths & {path for path, alias in airflow_modules().items() if alias.names} == set()
    assert names & {name for alias in airflow_modules().values() for name in alias.names} == set()


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("dag.partial_subset", "get_flat_relatives"),
        ("dag.tasks[0].run", "dag.test()"),
        ("dag.task_idz", "Did you mean 'task_ids'?"),
        ("airflow.models.Trigger", "DagRun.find"),
    ],
)
def test_a_missing_attribute_gets_advice(airflow3, expression, advice):
    with windward.DAG("d") as dag:
        windward.EmptyOperator(task_id="t")

    with pytest.raises(AttributeError) as error:
        eval(expression, {"dag": dag, "airflow": importlib.import_module("airflow")})

    assert advice in failure_from_exception(error.value).fix
