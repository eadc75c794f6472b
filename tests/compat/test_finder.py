import ast
import importlib
import pickle
from pathlib import Path

import pytest

import windward
from windward.compat.advice import advice_on
from windward.compat.names import EXPORTS
from windward.compat.table import aliases


def test_every_name_in_the_table_can_be_imported(own_home):
    for path, alias in aliases().items():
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
        ("import airflow.providers.nowhere.hooks", "provider"),
    ],
)
def test_a_wrong_import_gets_advice(statement, advice):
    with pytest.raises(ImportError) as error:
        exec(statement)

    assert advice in advice_on(error.value)
