"""Forms that edit what is stored: they undo nobody's change, and lose none of the text."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from windward.model.connections import ConnectionSpec
from windward.model.errors import StaleVersionError
from windward.model.ids import digest
from windward.protocol.commands import SetConnection, SetNote, SetPool
from windward.protocol.task_api import SetVariable
from windward.queries.lookups import get_pools
from windward.store import auth, variables_and_connections

from support.html_pages import form_fields, save
from support.web_client import PASSWORD, WebClient, create_user

SECRET = "hunter2-hunter2"
TEXTS = [
    "two\nlines",
    "  indented\r\n\tand CRLF\r\n",
    "\n\nblank first\rold Mac\n mixed\r\n ",
    "한글 </textarea> &amp;",
]


class Kind:
    """One kind of thing with a text: how to store it, where its form is, and what is stored."""

    field = "description"

    def __init__(self, windward, admin, store):
        self.windward, self.admin, self.store = windward, admin, store

    def put(self, text, etag=None):
        self.windward.send(self.command(text, etag))

    def open(self):
        return self.admin.send("GET", self.path)

    def stored(self):
        with self.store.read() as tx:
            return self.read(tx)


class Variable(Kind):
    path = "/admin/variables/edit?id=edited"

    def command(self, text, etag):
        return SetVariable("edited", "value", text, etag=etag)

    def read(self, tx):
        return variables_and_connections.variable_descriptions(tx)["edited"]


class Value(Variable):
    field = "value"

    def command(self, text, etag):
        return SetVariable("edited", text, etag=etag)

    def read(self, tx):
        return variables_and_connections.get_variable(tx, "edited")


class Connection(Kind):
    path = "/admin/connections/edit?id=edited"

    def command(self, text, etag):
        return SetConnection("edited", ConnectionSpec(conn_id="edited", conn_type="http", description=text), etag=etag)

    def read(self, tx):
        return variables_and_connections.get_connection(tx, "edited").description


class Pool(Kind):
    path = "/admin/pools/edit?id=edited"

    def command(self, text, etag):
        return SetPool("edited", 3, text, etag=etag)

    def read(self, tx):
        return get_pools(tx, self.windward.settings)["edited"].description


class RunNote(Kind):
    path, field = "/dags/report/note?run=noted", "note"

    def command(self, text, etag):
        return SetNote("report", "noted", text, etag=etag)

    def read(self, tx):
        return self.windward.runs("report")[0].note


class TaskNote(Kind):
    path, field = "/dags/report/note?run=noted&task=send", "note"

    def command(self, text, etag):
        return SetNote("report", "noted", text, "send", etag=etag)

    def read(self, tx):
        return self.windward.tasks("report", "noted")["send"].note


@pytest.fixture(scope="module")
def store(windward, finish):
    finish("report", "noted")
    return windward.store


@pytest.fixture(params=[Variable, Value, Connection, Pool, RunNote, TaskNote])
def kind(request, windward, admin, store):
    return request.param(windward, admin, store)


def test_a_form_that_was_open_does_not_undo_a_later_change(admin, kind):
    kind.put("first")
    form = kind.open()
    kind.put("theirs")

    refused = save(admin, form, **{kind.field: "mine"})
    assert (refused.status_code, kind.stored()) == (409, "theirs")
    assert dict(form_fields(refused))[kind.field] == "mine"
    assert "<dd>theirs</dd>" in refused.text
    assert (save(admin, refused).status_code, kind.stored()) == (409, "theirs")

    seen = dict(form_fields(kind.open()))["etag"]
    kind.put("later still")
    refused = save(admin, refused, overwrite=seen)
    assert (refused.status_code, kind.stored()) == (409, "later still")

    seen = dict(form_fields(kind.open()))["etag"]
    assert (save(admin, refused, overwrite=seen).status_code, kind.stored()) == (303, "mine")


def test_the_transaction_that_writes_checks_the_version_too(kind):
    kind.put("first")
    etag = dict(form_fields(kind.open()))["etag"]
    kind.put("first")  # The same again is no change.
    kind.put("theirs", etag)

    with pytest.raises(StaleVersionError):
        kind.put("mine", etag)
    assert kind.stored() == "theirs"


def test_any_text_survives_a_save_that_does_not_change_it(admin, kind):
    for text in TEXTS:
        kind.put(text)
        assert (save(admin, kind.open()).status_code, kind.stored()) == (303, text)


def test_an_edited_text_keeps_its_indentation_and_its_line_ends(admin, kind):
    for line_end in ("\n", "\r\n"):
        kind.put(f" one{line_end}two")
        save(admin, kind.open(), **{kind.field: " one\r\n2\r\n"})
        assert kind.stored() == f" one{line_end}2{line_end}"


@pytest.mark.parametrize("of", [Variable, Value, Connection, Pool, RunNote, TaskNote])
def test_a_mask_is_never_saved_over_the_text(windward, admin, store, of):
    kind, secret = of(windward, admin, store), f"{SECRET}-{of.__name__}"
    kind.put(f"log in with {secret}\nplease")
    windward.send(SetVariable(f"password_{of.__name__}", secret))
    form = kind.open()

    assert secret not in form.text
    assert save(admin, form).status_code == 303
    assert save(admin, kind.open(), **{kind.field: "log in with *** today"}).status_code == 400
    assert kind.stored() == f"log in with {secret}\nplease"

    assert save(admin, kind.open(), **{kind.field: f"now {secret}"}).status_code == 303
    assert save(admin, kind.open(), **{kind.field: "no secret"}).status_code == 303
    assert kind.stored() == "no secret"


def test_the_api_does_not_save_a_mask_over_a_description(windward, admin, store):
    kinds = {"variables": Variable(windward, admin, store), "pools": Pool(windward, admin, store)}
    for kind in kinds.values():
        kind.put("it is open-sesame")
    windward.send(SetVariable("cave_password", "open-sesame"))

    for path, kind in kinds.items():
        shown = admin.get(f"{path}/edited")
        assert shown["description"] == "it is ***"
        admin.patch(f"{path}/edited", {name: shown[name] for name in shown.keys() & {"key", "value", "description"}})
        assert kind.stored() == "it is open-sesame"


def test_an_unchanged_connection_comes_back_whole(windward, admin, store):
    extra = '{\r\n  "token": "extra-s3cret",\r\n  "ratio": 1.10\r\n}\r\n'
    spec = ConnectionSpec(
        conn_id="odd", conn_type="fs", host=" a\nb ", login="", port=0, password=" s3cret\nw0rd", extra=extra
    )
    windward.send(SetConnection("odd", spec))

    assert save(admin, admin.send("GET", "/admin/connections/edit?id=odd")).status_code == 303
    with store.read() as tx:
        assert variables_and_connections.get_connection(tx, "odd") == spec


def test_reordering_a_list_in_the_form_keeps_each_password_with_its_entry(windward, admin, store):
    servers = [{"host": "a", "password": "first-secret"}, {"host": "b", "password": "second-secret"}]
    windward.send(SetVariable("servers", json.dumps(servers)))
    form = admin.send("GET", "/admin/variables/edit?id=servers")

    save(admin, form, value=json.dumps(json.loads(dict(form_fields(form))["value"])[::-1]))

    with store.read() as tx:
        assert json.loads(variables_and_connections.get_variable(tx, "servers")) == servers[::-1]


def test_the_version_shows_a_change_of_a_secret_but_cannot_confirm_a_guess(windward, admin):
    etags = set()
    for value in ("123", "456", "123"):
        windward.send(SetVariable("pin_password", value))
        etags.add(dict(form_fields(admin.send("GET", "/admin/variables/edit?id=pin_password")))["etag"])

    assert len(etags) == 3


@pytest.mark.parametrize(("of", "path"), [(Variable, "variables"), (Connection, "connections"), (Pool, "pools")])
def test_a_form_does_not_bring_back_what_was_deleted(windward, admin, store, of, path):
    kind = of(windward, admin, store)
    kind.put("first")
    form = kind.open()
    admin.call("DELETE", f"{path}/edited")

    refused = save(admin, form, description="mine")

    assert (refused.status_code, dict(form_fields(refused))["description"]) == (409, "mine")
    assert kind.open().status_code == 404


def test_updates_of_different_fields_through_the_api_are_all_kept(admin):

    named = {"connection_id": "shared", "conn_type": "http"}
    admin.post("connections", named)
    changes = {"host": "h", "login": "l", "schema": "s", "description": "d", "port": 1}

    with ThreadPoolExecutor(len(changes)) as threads:
        list(threads.map(lambda name: admin.patch("connections/shared", named | {name: changes[name]}), changes))

    assert admin.get("connections/shared").items() >= changes.items()


@pytest.mark.parametrize(
    ("section", "name", "more"),
    [
        ("variables", "taken", {}),
        ("connections", "taken", {"conn_type": "http"}),
        ("pools", "default_pool", {}),
        ("users", "admin", {"password": "another"}),
    ],
)
def test_a_new_form_rejects_a_name_that_is_taken(windward, admin, monkeypatch, section, name, more):
    windward.send(SetVariable("taken", "kept"))
    windward.send(SetConnection("taken", ConnectionSpec(conn_id="taken", conn_type="fs")))
    form = admin.send("GET", f"/admin/{section}/edit")

    refused = save(admin, form, name=name, **more)
    assert (refused.status_code, "There is already a" in refused.text) == (409, True)
    monkeypatch.setitem(admin.session.headers, "Accept-Language", "ko")
    assert "이미 있습니다" in save(admin, form, name=name, **more).text


def test_the_command_line_does_not_replace_the_first_admin(windward, store):
    assert "There is already a user" in windward.error_of("users", "create", "-u", "admin", "-r", "Viewer", "-p", "x")
    assert user(store, "admin").roles == ["Admin"]


def user(store, name):
    with store.read() as tx:
        return auth.get_user(tx, name)


def test_a_users_form_does_not_give_back_a_role_that_was_taken(windward, admin, store):
    create_user(windward, "kim", "Op", "Viewer")
    form = admin.send("GET", "/admin/users/edit?id=kim")
    assert save(admin, form, role="Viewer").status_code == 303

    refused = save(admin, form, email="kim@example.com")

    assert (refused.status_code, dict(form_fields(refused))["email"]) == (409, "kim@example.com")
    assert (user(store, "kim").roles, user(store, "kim").email) == (["Viewer"], "")


def test_a_role_that_no_dag_names_any_longer_survives_a_save(windward, admin, store):
    create_user(windward, "lee", "Viewer")
    with store.write() as tx:
        auth.update_user(tx, "lee", roles=["payroll", "Viewer"])

    save(admin, admin.send("GET", "/admin/users/edit?id=lee"), email="lee@example.com")

    assert (user(store, "lee").roles, user(store, "lee").email) == (["payroll", "Viewer"], "lee@example.com")


def log_in(windward, username, password):
    browser = WebClient(windward)
    return browser if browser.send("POST", "/login", data={"username": username, "password": password}).ok else None


def test_users_change_their_own_password_and_email_and_their_other_sessions_end(windward, store):
    script = WebClient(windward, create_user(windward, "ana", "Viewer"))
    here, elsewhere = log_in(windward, "ana", PASSWORD), log_in(windward, "ana", PASSWORD)
    form, new = here.send("GET", "/account"), {"password": "new one", "repeated": "new one", "email": "a@example.com"}

    assert "current password is wrong" in save(here, form, **new, current_password="guess").text
    assert "passwords do not match" in save(here, form, **new | {"repeated": "typo"}, current_password=PASSWORD).text
    assert (user(store, "ana").email, elsewhere.send("GET", "/").status_code) == ("", 200)

    assert save(here, form, **new, current_password=PASSWORD).status_code == 303
    assert [caller.send("GET", "dags").status_code for caller in (here, elsewhere, script)] == [200, 401, 401]
    assert (log_in(windward, "ana", PASSWORD), user(store, "ana").email) == (None, "a@example.com")
    assert log_in(windward, "ana", "new one")


def test_guessing_the_current_password_is_limited_like_logging_in(windward):
    caller = WebClient(windward, create_user(windward, "guesser", "Viewer"))
    form = caller.send("GET", "/account")

    assert [save(caller, form, current_password="guess").status_code for _ in range(6)] == [400] * 5 + [429]


def test_revoking_names_the_token_and_its_user(windward, admin, store):
    secret = windward.run("tokens", "create", "-u", "root", "--name", "nightly deploys").stdout.strip()
    form = admin.send("GET", f"/admin/tokens/revoke?id={digest(secret)[:12]}")

    assert "Revoke the token nightly deploys of root" in form.text
    save(admin, form)
    assert WebClient(windward, secret).send("GET", "dags").status_code == 401
