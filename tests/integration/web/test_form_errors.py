"""An error in a form is shown in the reader's language, whichever layer finds it."""

import html
import re

import pytest

from support.html_pages import submit

RANGE = {"dag": "daily", "from": "2024-01-01", "to": "2024-01-01"}


def korean_error(answer):
    error = html.unescape(re.search(r'<p id="problem"[^>]*>(.*?)</p>', answer.text, re.DOTALL)[1])
    error = re.sub("`.*?`", "", error)  # Commands are not translated.
    return bool(re.search("[가-힣]", error)) and not re.search("[a-z]{2} [a-z]{2}", error)


@pytest.fixture(autouse=True)
def in_korean(admin, monkeypatch):
    monkeypatch.setitem(admin.session.headers, "Accept-Language", "ko")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/dags/etl/trigger", {"logical_date": "soon"}),
        ("/dags/etl/trigger", {"run_id": "a/b"}),
        ("/dags/etl/trigger", {"run_id": "scheduled__1"}),
        ("/dags/etl/trigger", {"note": "n" * 1001}),
        ("/dags/etl/trigger", {"conf": '{"fail": 1}'}),
        ("/dags/etl/trigger", {"partition_key": "a"}),
        ("/admin/pools/delete?id=default_pool", {"name": "default_pool"}),
        ("/admin/pools/delete?id=default_poo", {"name": "default_poo"}),
        ("/admin/variables/delete?id=gone", {"name": "gone"}),
        ("/admin/connections/delete?id=gone", {"name": "gone"}),
        ("/admin/users/delete?id=gone", {"name": "gone"}),
        ("/admin/users/edit", {"name": "new", "password": "long enough", "role": "Viewr"}),
        ("/backfill?dag=daily", RANGE | {"at_once": "0"}),
        ("/backfill?dag=daily", RANGE | {"from": "2999-01-01", "to": "2999-01-02"}),
        ("/backfill?dag=etl", RANGE | {"dag": "etl"}),
        ("/admin/variables/edit", {"name": "..", "value": "1"}),
        ("/admin/pools/edit", {"name": "p" * 300, "slots": "1"}),
        ("/admin/users/edit", {"name": "new", "password": "long enough", "email": "e" * 300}),
    ],
)
def test_an_error_in_a_field_is_translated(admin, path, fields):
    assert korean_error(submit(admin, admin.send("GET", path), **fields))


@pytest.mark.parametrize(("name", "content"), [("a.env", "no value"), ("a.yaml", "a: ["), ("a.json", '{"a": "{"}')])
def test_an_error_in_an_imported_file_is_translated(admin, name, content):
    answer = admin.send("POST", "/admin/connections/import", data={"confirm": ""}, files={"file": (name, content)})

    assert korean_error(answer)
