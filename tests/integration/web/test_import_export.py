"""The import and export of Variables and connections in the pages."""

import html
import json
import re
from urllib.parse import unquote

import pytest
from msgspec.structs import replace

from windward.model.connections import ConnectionSpec
from windward.protocol.commands import SetConnection, SetMany
from windward.protocol.task_api import SetVariable
from windward.store import variables_and_connections

from support.web_client import WebClient, create_user

SALES = ConnectionSpec(
    conn_id="Sales.db",
    conn_type="postgres",
    description="*** 매출 ***\nsecond line",
    host="DB.example.com",
    password="plum-tree-71",
    extra='{"sslmode":"require","api_key":"pear-tree-72","proxy":"http://me:fig@proxy"}',
)
HOOK = ConnectionSpec(conn_id="<b>hook", conn_type="http", host="https://me:lime-73@example.com", extra="free text 74")


def upload(caller, name, content, **fields):
    return caller.send(
        "POST", "/admin/connections/import", data={"confirm": "", **fields}, files={"file": (name, content)}
    )


def notice(answer):
    assert answer.status_code == 303, answer.text
    return unquote(answer.headers["set-cookie"])


def left_out(caller, section):
    page = caller.send("GET", f"/admin/{section}/export/preview").text
    assert f'href="/admin/{section}/export" download' in page
    assert f"/admin/{section}/export/preview" in caller.send("GET", f"/admin/{section}").text
    return [html.unescape(name) for name in re.findall(r"<li><code>([^<]*)</code>", page)]


def stored(windward, conn_id):
    return windward.query(variables_and_connections.get_connection, conn_id)


@pytest.fixture
def connections(windward):
    gone = [SetConnection(conn_id, None) for conn_id in windward.query(variables_and_connections.connection_ids)]
    windward.send(SetMany([*gone, SetConnection(SALES.conn_id, SALES), SetConnection(HOOK.conn_id, HOOK)]))


def test_the_export_of_variables_names_each_that_it_leaves_out(windward, admin, connections):
    secret = [
        SetVariable("api_token", "x"),
        SetVariable("copied", "uses plum-tree-71"),
        SetVariable("described", "plain", "will be kiwi-tree-75"),
        SetVariable("settings", '{"password": "kiwi-tree-75"}'),
    ]
    windward.send(SetMany([*secret, SetVariable("도시", "서울")]))

    assert left_out(admin, "variables") == [variable.key for variable in secret]
    assert admin.send("GET", "/admin/variables/export").json() == {"도시": "서울"}


def test_the_export_of_connections_has_no_secret_and_its_import_keeps_the_stored_ones(windward, admin, connections):
    exported = admin.send("GET", "/admin/connections/export").text

    assert left_out(admin, "connections") == [
        "<b>hook (host, extra)",
        "Sales.db (password, extra.api_key, extra.proxy)",
    ]
    assert not re.search("plum|pear|fig|lime|free", exported)
    done = upload(admin, "connections.json", exported.replace("DB.example", "DB2.example"), overwrite="on")
    assert "Imported 2 connections. Unchanged: 0.;" in notice(done)
    assert stored(windward, "Sales.db") == replace(SALES, host="DB2.example.com")
    assert stored(windward, "<b>hook") == HOOK


def test_a_masked_field_with_no_stored_value_is_left_empty_and_named(windward, admin, connections):
    exported = admin.send("GET", "/admin/connections/export").json()

    done = upload(admin, "c.json", json.dumps({"copy": exported["Sales.db"]}))

    assert "set them by hand: copy (password, extra.api_key, extra.proxy)" in notice(done)
    assert stored(windward, "copy") == replace(SALES, conn_id="copy", password=None, extra='{"sslmode": "require"}')


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.json", '{\r\n"창고": "mysql://me:비밀@db", "Sales.db": "mysql://other"}'),
        ("c.env", "창고=mysql://me:비밀@db\r\nSales.db=mysql://other\r\n"),
        ("c.yaml", "창고: {conn_type: mysql, password: 비밀}\r\nSales.db: mysql://other\r\n"),
    ],
)
def test_connections_are_imported_as_people_save_them_and_none_is_replaced_unasked(
    windward, admin, connections, name, content
):
    assert "Imported 1 connection. Unchanged: 1." in notice(upload(admin, name, content.encode("utf-8-sig")))
    assert stored(windward, "창고").password == "비밀"
    assert stored(windward, "Sales.db") == SALES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"good": "mysql://db", "bad": {"port": "hunter-two"}}', "cannot be read"),
        ('{"good": "mysql://db", "..": "mysql://db"}', "cannot be"),
        ('{"good": "mysql://me:hunter-two@db"', "line 1, is not valid JSON"),
        ('{"창고": "mysql://db"}'.encode("cp949"), "is not UTF-8"),
    ],
)
def test_a_bad_file_imports_nothing_and_is_not_quoted(windward, admin, connections, content, message):
    page = upload(admin, "c.json", content).text

    assert message in page
    assert "hunter-two" not in page
    assert stored(windward, "good") is None


def test_only_an_op_imports_or_exports(windward):
    user = WebClient(windward, create_user(windward, "user", "User"))
    paths = [f"/admin/{section}/export{more}" for section in ("connections", "variables") for more in ("", "/preview")]

    assert {user.send("GET", path).status_code for path in paths} == {403}
    assert upload(user, "c.json", "{}").status_code == 403
