"""The audit log, as an admin reads it."""

import json
import re

import pytest

from support.web_client import WebClient, create_user


def details(admin, event):
    return [json.loads(entry["extra"]) for entry in admin.get("eventLogs", event=event, order_by="id")["event_logs"]]


def listed(admin, **query):
    """Return the actor and the event of each row of the page."""
    page = admin.send("GET", "/admin/audit", params=query).text
    return re.findall(r'href="[^"]*actor=[^"]*">([^<]+)</a>.*?<code>(\w+)</code>', page.partition("<tbody>")[2], re.S)


def test_a_large_xcom_leaves_no_password_in_the_log(windward, admin, finish):
    run = finish("etl", "large")
    value = {"password": "hunter2-s3cret", "rows": "x" * 70_000}

    admin.post(f"{run}/taskInstances/extract/xcomEntries", {"key": "large", "value": value})

    assert details(admin, "set_xcom") == [{"key": "large", "map_index": -1}]
    assert b"s3cret" not in b"".join(path.read_bytes() for path in windward.home.glob("windward.db*"))


def test_removed_roles_are_named(windward, admin):
    create_user(windward, "bo", "Viewer")

    windward.run("users", "remove-role", "-u", "bo", "-r", "Viewer")

    assert details(admin, "set_roles") == [{"username": "bo", "roles": [], "added": [], "removed": ["Viewer"]}]


@pytest.fixture(scope="module")
def changes(windward, admin):
    ana, anabel = (WebClient(windward, create_user(windward, name, "Op")) for name in ("ana", "anabel"))
    ana.post("pools", {"name": "ware_house", "slots": 1})
    anabel.post("pools", {"name": "ware-house", "slots": 1})
    anabel.post("variables", {"key": '판매 "50%"', "value": "1"})
    anabel.patch("dags/daily", {"is_paused": True})


def test_the_user_filter_matches_a_whole_name(windward, admin, changes):
    assert listed(admin, actor="ana") == [("ana", "set_pool")]
    assert [row["actor"] for row in windward.rows("audit", "--actor", "ana")] == ["ana"]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("WARE_house", ("ana", "set_pool")),
        ('판매 "50%"', ("anabel", "set_variable")),
        ("daily", ("anabel", "pause")),
        ("set_var", ("anabel", "set_variable")),
    ],
)
def test_the_filter_finds_the_thing_that_changed(admin, changes, text, found):
    assert listed(admin, q=text) == [found]
