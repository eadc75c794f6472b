"""Variables, connections and pools, to and from files."""

import json

import pytest
from instance import Instance

from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.secrets import files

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


def test_a_password_that_yaml_reads_as_false_is_refused(tmp_path):
    with pytest.raises(WindwardError, match=r"c\.yaml: The password of connection 'db' is not text"):
        files.read_connections(as_windows_saves(tmp_path / "c.yaml", "db: {conn_type: x, password: no}"))


def test_exports_move_everything_to_another_home(windward, tmp_path):
    windward.run("variables", "set", "도시", "서울", "--description", "where")
    windward.run("connections", "add", "db", "--conn-type", "mysql", "--conn-password", "open-sesame")
    windward.run("pools", "set", "narrow", "2", "two at once")

    with Instance(tmp_path / "other") as other:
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

    assert "'bad' cannot have -5 slots" in windward.refusal("pools", "import", file)
    assert [row["pool"] for row in windward.rows("pools", "list")] == ["default_pool"]


def test_a_connection_is_never_replaced_unasked(windward, tmp_path):
    windward.run("connections", "add", "db", "--conn-uri", "mysql://first")
    (file := tmp_path / "c.env").write_text("db=mysql://second\n")

    assert "already a connection" in windward.refusal("connections", "add", "db", "--conn-uri", "mysql://second")
    assert "were kept: db" in windward.run("connections", "import", file).stderr
    assert windward.rows("connections", "get", "db")[0]["host"] == "first"
    windward.run("connections", "delete", "db")
    assert windward.rows("connections", "list") == []
