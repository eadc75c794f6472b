"""Variables, connections and pools, to and from files."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.model.records import SecretText
from windward.protocol.commands import SetConnection, SetMany
from windward.protocol.task_api import SetVariable
from windward.secrets import files
from windward.store import variables_and_connections

from support.instance import WindwardInstance

CONNECTION = ConnectionSpec(
    conn_id="창고", conn_type="postgres", host="db", login="me", password="p@ss 비밀=#", schema="shop", port=5432,
    extra='{"sslmode": "require"}',
)  # fmt: skip


def as_windows_saves(path, text):
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


@pytest.mark.parametrize(("name", "as_uris"), [("c.json", True), ("c.yml", True), ("c.env", True), (".env", False)])
def test_a_connection_comes_back_whole_from_each_format_as_windows_saves_it(tmp_path, name, as_uris):
    text = files.connections_text([CONNECTION], files.format_of(tmp_path / name), as_uris=as_uris)

    assert files.read_connections(as_windows_saves(tmp_path / name, text)) == [CONNECTION]


TEXT = st.text(st.sampled_from("aZ09 #=:/@%?&'\"\\{[,-.\t\r\n\x00\x7f\x85\u2028\ufeff한🚚"), max_size=6)
TEXTS = TEXT | st.sampled_from(
    ["Sales.db", "https://API.example.com/V1", "no", "~", "012", "1e+20", "NaN", '"\\ud800"']
)
CONNECTIONS = st.builds(
    ConnectionSpec,
    conn_id=st.sampled_from(["Sales.db", "no", "7", "창 고"]),
    conn_type=st.sampled_from([None, "sqlite", "google_cloud_platform", "Custom"]),
    port=st.sampled_from([None, 0, 5432]),
    extra=st.none() | TEXTS.filter(bool) | st.dictionaries(TEXT, TEXTS | st.integers(), max_size=2).map(json.dumps),
    **dict.fromkeys(["description", "host", "login", "password", "schema"], st.none() | TEXTS),
)


def saved(form, text):
    return files.InMemoryFile(f"export.{form}", text.replace("\n", "\r\n").encode("utf-8-sig"))


@pytest.mark.parametrize("form", ["json", "yaml", "env"])
@settings(max_examples=60)
@given(CONNECTIONS)
def test_any_connection_comes_back_exactly_from_each_format(form, connection):
    assert files.read_connections(saved(form, files.connections_text([connection], form))) == [connection]
    assert files.changed_by_export([connection], form) == []


@pytest.mark.parametrize("form", ["json", "yaml"])
@settings(max_examples=60)
@given(TEXT, TEXTS | st.just('{\n  "a": 1e+20\n}'), st.none() | TEXTS.filter(bool))
def test_any_variable_comes_back_exactly_from_each_format(form, key, value, description):
    variables = {key: files.StoredVariable(value, description)}

    assert files.read_variables(saved(form, files.variables_text(variables, form))) == variables


def test_an_env_file_has_a_uri_where_that_loses_nothing_and_says_what_a_forced_one_loses(windward):
    windward.run("connections", "add", "plain", "--conn-uri", "mysql://me:pw@db/shop")
    sales = {"conn_type": "sqlite", "host": "Sales.db", "description": "매출"}
    windward.run("connections", "add", "sales", "--conn-json", json.dumps(sales))

    whole = windward.run("connections", "export", "-", "--format", "env")
    forced = windward.run("connections", "export", "-", "--format", "env", "--serialization-format", "uri")

    assert whole.stdout.startswith("plain=mysql://me:pw@db/shop\nsales={")
    assert files.read_connections(saved("env", whole.stdout))[1] == ConnectionSpec(conn_id="sales", **sales)
    assert whole.stderr == ""
    assert "exactly: sales (description, host)." in forced.stderr


@pytest.mark.parametrize("conn_id", ["a=b", "#a", "export a", " a"])
def test_an_id_that_an_env_file_cannot_hold_is_rejected(conn_id):
    with pytest.raises(WindwardError, match="cannot hold the id"):
        files.connections_text([ConnectionSpec(conn_id=conn_id)], "env")


def test_a_description_that_held_a_secret_is_exported_only_with_the_secrets(windward, tmp_path):
    description = SecretText("was plum-tree-71")
    description.secrets = ["plum-tree-71"]
    with windward.store.write() as tx:
        variables_and_connections.set_variable(tx, "city", "서울", description)

    windward.run("variables", "export", tmp_path / "v.yaml")

    assert files.read_variables(tmp_path / "v.yaml") == {"city": ("서울", "was plum-tree-71")}
    assert windward.run("variables", "export", "-", "--without-secrets").stdout == "{}\n"


def test_an_export_without_secrets_lists_what_it_left_out(windward):
    windward.send(
        SetMany([SetVariable("city", "서울"), SetVariable("api_key", "k"), SetConnection("창고", CONNECTION)])
    )
    plain = '{"url":"http://db:5432","owner":"me@example.com"}'
    windward.send(SetMany([SetVariable("db_url", "postgresql://me:s3cret@db/shop"), SetVariable("site", plain)]))

    variables = windward.run("variables", "export", "-", "--without-secrets")
    connections = windward.run("connections", "export", "-", "--without-secrets")

    assert json.loads(variables.stdout) == {"city": "서울", "site": plain}
    assert "Omitted, as secret or unreadable: api_key, db_url." in variables.stderr
    assert json.loads(connections.stdout)["창고"]["password"] == "***"
    assert "창고 (password)." in connections.stderr


@pytest.mark.parametrize("description", [None, "설명"])
@pytest.mark.parametrize("value", ["1.10", '"quoted"', "7", "", '{"a":1}', '{"value": 1, "description": 2}', "null"])
def test_a_variable_comes_back_as_the_same_text(tmp_path, value, description):
    variables = {"key": files.StoredVariable(value, description)}

    assert files.read_variables(as_windows_saves(tmp_path / "v.json", files.variables_text(variables))) == variables


@pytest.mark.parametrize(
    ("name", "text", "password"),
    [
        ("c.yaml", "db: {conn_type: x, password: 012345}", "012345"),
        ("c.yaml", "db: {conn_type: x, password: 1.10}", "1.10"),
        ("c.yaml", "db: {conn_type: x, password: 2024-01-01}", "2024-01-01"),
        ("c.json", '{"db": {"conn_type": "x", "password": 1234}}', "1234"),
        ("c.env", 'export db="x://me:pw@"  # the warehouse', "pw"),
        ("c.env", "db = x://me:pw@ # the warehouse", "pw"),
        ("c.env", 'db={"conn_type": "x", "password": "a #b"}', "a #b"),
    ],
)
def test_a_connection_written_by_hand_is_read_as_it_was_meant(tmp_path, name, text, password):
    (found,) = files.read_connections(as_windows_saves(tmp_path / name, text))

    assert (found.conn_id, found.conn_type, found.password, found.host or None) == ("db", "x", password, None)


def test_a_password_that_yaml_reads_as_false_is_rejected(tmp_path):
    with pytest.raises(WindwardError, match=r"c\.yaml: The password of connection 'db' is not text"):
        files.read_connections(as_windows_saves(tmp_path / "c.yaml", "db: {conn_type: x, password: no}"))


def test_exports_move_everything_to_another_home(windward, tmp_path):
    windward.run("variables", "set", "도시", "서울", "--description", "where")
    windward.run("connections", "add", "db", "--conn-type", "mysql", "--conn-password", "open-sesame")
    windward.run("pools", "set", "narrow", "2", "two at once")

    with WindwardInstance(tmp_path / "other") as other:
        for kind in ("variables", "connections", "pools"):
            file = tmp_path / f"{kind}.json"
            windward.run(kind, "export", file)
            other.run(kind, "import", file)

            assert file.stat().st_mode & 0o777 == 0o600
            assert other.run(kind, "export", "-").stdout == file.read_text("utf-8")
        assert other.rows("connections", "get", "db", "--show-values")[0]["password"] == "open-sesame"
        assert "open-sesame" not in json.dumps(
            other.rows("connections", "list") + other.rows("connections", "get", "db")
        )


def test_an_import_with_one_bad_entry_changes_nothing(windward, tmp_path):
    (file := tmp_path / "pools.json").write_text(json.dumps({"good": {"slots": 1}, "bad": {"slots": -5}}))

    assert "'bad' cannot have -5 slots" in windward.error_of("pools", "import", file)
    assert [row["pool"] for row in windward.rows("pools", "list")] == ["default_pool"]


def test_a_connection_is_never_replaced_unasked(windward, tmp_path):
    windward.run("connections", "add", "db", "--conn-uri", "mysql://first")
    (file := tmp_path / "c.env").write_text("db=mysql://second\n")

    assert "already a connection" in windward.error_of("connections", "add", "db", "--conn-uri", "mysql://second")
    assert "were kept: db" in windward.run("connections", "import", file).stderr
    assert windward.rows("connections", "get", "db")[0]["host"] == "first"
    windward.run("connections", "delete", "db")
    assert windward.rows("connections", "list") == []
