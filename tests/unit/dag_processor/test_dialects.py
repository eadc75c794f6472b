import pytest

from windward.dag_processor.dialects import DialectChoice, choose_dialect, dialects_among
from windward.model.dialects import Dialect, DialectEvidence, DialectSign

TWO, THREE = Dialect
SDK, OLD = DialectSign(THREE, "airflow.sdk", "/a.py", 3), DialectSign(TWO, "schedule_interval=", "/a.py", 9)


@pytest.mark.parametrize(
    ("marks", "configured", "stored", "neighbours", "expected"),
    [
        (DialectEvidence(SDK), TWO, TWO, {TWO}, THREE),
        (DialectEvidence(), THREE, TWO, {TWO}, THREE),
        (DialectEvidence(hint=SDK), None, TWO, {THREE}, TWO),
        (DialectEvidence(hint=SDK), None, None, {TWO}, THREE),
        (DialectEvidence(), None, None, {THREE}, THREE),
        (DialectEvidence(), None, None, set(), TWO),
    ],
)
def test_the_first_rule_that_applies_decides(marks, configured, stored, neighbours, expected):
    choice = choose_dialect(marks, configured, stored and DialectChoice(stored, "earlier"), frozenset(neighbours))

    assert (choice.dialect, choice.ambiguous) == (expected, False)


def test_neighbours_of_both_dialects_decide_nothing():
    assert choose_dialect(
        DialectEvidence(), None, None, dialects_among([DialectEvidence(SDK), DialectEvidence(OLD)])
    ).ambiguous


def test_windwards_own_import_says_nothing_about_other_files():
    assert (
        dialects_among([DialectEvidence(DialectSign(THREE, "windward.DAG", "/a.py", 1, from_airflow=False))]) == set()
    )
