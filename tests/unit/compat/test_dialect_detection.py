import ast

import pytest

from windward.lint.syntax import MixedDialectsError, combine_signs, find_signs


def marks(source):
    found = combine_signs(find_signs(ast.parse(source), "/a.py"))
    return tuple(mark and mark.dialect for mark in (found.decisive, found.hint))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from airflow import DAG", (None, None)),
        ("from airflow.sdk import DAG", (3, None)),
        ("from airflow import sdk", (3, None)),
        ("from windward import dag", (3, None)),
        ("from windward import Variable", (None, None)),
        ("from airflow.operators.dummy import DummyOperator", (2, None)),
        ("from airflow.contrib.hooks.x import Y", (2, None)),
        ("import airflow\nairflow.utils.dates.days_ago(1)", (2, None)),
        ("DAG('a', schedule_interval=None)", (2, None)),
        ("make(schedule_interval=None)", (None, None)),
        ("from airflow.providers.standard.operators.bash import BashOperator", (None, 3)),
        ("x = 'day {{ execution_date.day }}'", (None, 2)),
        ("x = '{{ params.execution_date }}'", (None, None)),
        ("try:\n from airflow.sdk import DAG\nexcept ImportError:\n from airflow.datasets import X", (None, None)),
        ("if AIRFLOW_V_3_0_PLUS:\n from airflow.sdk import DAG", (None, None)),
    ],
)
def test_the_dialect_is_detected_from_the_source(source, expected):
    assert marks(source) == expected


def test_signs_of_both_dialects_are_an_error_that_names_both_lines():
    with pytest.raises(MixedDialectsError, match=r"days_ago \(/a.py, line 2\).*airflow.sdk \(/a.py, line 1\)"):
        marks("from airflow.sdk import DAG\nfrom airflow.utils.dates import days_ago")
