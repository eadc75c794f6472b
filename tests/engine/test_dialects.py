import pytest

from windward.engine.dialects import Choice, choose, dialects_among
from windward.model.dialects import Dialect, Mark, Marks

TWO, THREE = Dialect
SDK, OLD = Mark(THREE, "airflow.sdk", "/a.py", 3), Mark(TWO, "schedule_interval=", "/a.py", 9)


@pytest.mark.parametrize(
    ("marks", "configured", "stored", "neighbours", "expected"),
    [
        (Marks(SDK), TWO, TWO, {TWO}, THREE),
        (Marks(), THREE, TWO, {TWO}, THREE),
        (Marks(hint=SDK), None, TWO, {THREE}, TWO),
        (Marks(hint=SDK), None, None, {TWO}, THREE),
        (Marks(), None, None, {THREE}, THREE),
        (Marks(), None, None, set(), TWO),
    ],
)
def test_the_first_rule_that_applies_decides(marks, configured, stored, neighbours, expected):
    choice = choose(marks, configured, stored and Choice(stored, "earlier"), frozenset(neighbours))

    assert (choice.dialect, choice.doubtful) == (expected, False)


def test_neighbours_of_both_styles_leave_it_in_doubt():
    assert choose(Marks(), None, None, dialects_among([Marks(SDK), Marks(OLD)])).doubtful


def test_windwards_own_import_says_nothing_about_other_files():
    assert dialects_among([Marks(Mark(THREE, "windward.DAG", "/a.py", 1, from_airflow=False))]) == set()
