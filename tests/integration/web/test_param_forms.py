"""What is typed into the fields of Params, and what the user is told when it does not fit."""

import html
import re

import pytest

from support.html_pages import submit

FILES = {
    "numbers_asked.py": """
with DAG("numbers", params={
    "rows": Param(5, type="integer", minimum=1, maximum=2**70),
    "share": Param(0.25, type="number"),
    "limit": Param(3, type=["integer", "null"]),
    "plain": 4,
    "code": Param("ab", type="string", pattern="^[a-z]+$"),
    "columns": Param(["a"], type="array", minItems=1),
    "api_token": Param("abcd", type="string", maxLength=5),
}):
    EmptyOperator(task_id="nothing")
"""
}


def trigger(admin, name, text):
    return submit(admin, admin.send("GET", "/dags/numbers/trigger"), **{f"param:{name}": text})


def problem_of(answer):
    assert answer.status_code == 400
    return html.unescape(re.search(r'role="alert">(.*?)</p>', answer.text)[1])


@pytest.mark.parametrize(
    ("name", "text", "sent"),
    [
        ("share", ".5", 0.5),
        ("share", "-1.5e-2", -0.015),
        ("share", "2.0", 2.0),
        ("rows", "007", 7),
        ("rows", "6.0", 6),
        ("rows", "1e3", 1000),
        ("rows", "9007199254740993", 9007199254740993),
        ("plain", "6.0", 6),
        ("limit", "", None),
    ],
)
def test_a_number_arrives_with_the_type_of_its_param(admin, name, text, sent):
    answer = trigger(admin, name, text)

    run_id = answer.headers["Location"].partition("run=")[2]
    assert repr(admin.get(f"dags/numbers/dagRuns/{run_id}")["conf"][name]) == repr(sent)


@pytest.mark.parametrize(
    ("name", "text", "english"),
    [
        ("rows", "", "Give a value for rows."),
        ("columns", "", "Give a value for columns."),
        ("rows", "0", "rows: 0 is less than the minimum of 1."),
        ("rows", "6.5", "rows: 6.5 is not of type 'integer'."),
        ("share", "NaN", "share: 'NaN' is not a number."),
        ("share", "1e999", "share: '1e999' is not a number."),
        ("code", "A1", "code: 'A1' does not match the pattern '^[a-z]+$'."),
        ("columns", "[]", "columns: [] has too few items. The minimum is 1."),
        ("columns", "[1,\n2 3]", "columns: Invalid JSON at line 2, column 3."),
        ("api_token", "much-too-long", "api_token: '***' is too long. The maximum length is 5."),
    ],
)
def test_a_value_that_does_not_fit_is_explained_in_the_readers_language(admin, monkeypatch, name, text, english):
    assert problem_of(trigger(admin, name, text)) == english

    monkeypatch.setitem(admin.session.headers, "Accept-Language", "ko")
    korean = problem_of(trigger(admin, name, text))
    assert re.search("[가-힣]", korean)
    assert not re.search("[a-z] [a-z]", korean)


def test_a_whole_number_may_be_typed_with_zeros(admin):
    submit(admin, admin.send("GET", "/admin/pools/edit"), name="zeros", slots="06.0")

    assert admin.get("pools/zeros")["slots"] == 6
