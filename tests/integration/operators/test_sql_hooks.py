"""The hooks, on each database and with each driver. `tests/system/providers` runs these on the real providers too."""

import json
import sys
from datetime import datetime
from importlib.util import find_spec
from uuid import uuid4

import pytest
from airflow.providers.common.sql.hooks.sql import DbApiHook, fetch_all_handler
from airflow.providers.common.sql.operators.sql import (
    SQLColumnCheckOperator,
    SQLExecuteQueryOperator,
    SQLInsertRowsOperator,
    SQLTableCheckOperator,
)
from airflow.providers.mysql.hooks.mysql import MySqlHook
from airflow.providers.mysql.operators.mysql import MySqlOperator
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.providers.postgres.operators.postgres import PostgresOperator
from airflow.providers.sqlite.hooks.sqlite import SqliteHook

from windward import AirflowException, BaseHook, Connection

from support import servers

NASTY = "Robert'); DROP TABLE t; -- 100% \\ 안녕"
POSTGRES = [pytest.param("psycopg2", marks=pytest.mark.built_in), "psycopg"]
MYSQL = [pytest.param("pymysql", marks=pytest.mark.built_in), *["MySQLdb"] * bool(find_spec("MySQLdb"))]
on_postgres = pytest.mark.parametrize("db", POSTGRES, indirect=True)
on_mysql = pytest.mark.parametrize("db", MYSQL, indirect=True)


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with servers.mysql() as server:
        yield server


@pytest.fixture(params=["sqlite", *POSTGRES, *MYSQL])
def db(request, airflow2, monkeypatch, tmp_path):
    """The hook of the connection `db`, with an empty table `t`."""
    if request.param == "sqlite":
        url = json.dumps({"conn_type": "sqlite", "host": f"{tmp_path}/a.db"})
    else:
        kind, preferred = ("postgres", "psycopg2") if "psycopg" in request.param else ("mysql", "MySQLdb")
        url = request.getfixturevalue(kind).url(kind)
        if request.param != preferred:
            monkeypatch.setitem(sys.modules, preferred, None)
    monkeypatch.setenv("AIRFLOW_CONN_DB", url)
    hook = BaseHook.get_hook("db")
    hook.run(["DROP TABLE IF EXISTS t", "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT)"])
    return hook


def rows(db, sql="SELECT * FROM t ORDER BY 1"):
    return list(db.get_records(sql))


def with_extra(db, **extra):
    return type(db)(connection=Connection(**db.connection.to_dict() | {"extra": extra}))


def test_values_travel_as_parameters(db):
    db.run(f"INSERT INTO t VALUES ({db.placeholder}, {db.placeholder})", parameters=(1, NASTY))
    db.insert_rows("t", [(2, NASTY), (3, None)])

    assert rows(db) == [(1, NASTY), (2, NASTY), (3, None)]
    assert db.get_first(f"SELECT MAX(id) FROM t WHERE name = {db.placeholder}", [NASTY]) == (2,)
    assert db.get_first("SELECT '100%'", []) == ("100%",)


@pytest.mark.parametrize(
    ("autocommit", "left"), [(False, []), pytest.param(True, [(1, "a")], marks=pytest.mark.built_in)]
)
def test_a_failure_undoes_earlier_statements_unless_they_autocommit(db, autocommit, left):
    with pytest.raises(Exception, match="nowhere"):
        db.run(["INSERT INTO t VALUES (1, 'a')", "DELETE FROM nowhere"], autocommit)

    assert rows(db) == left


def test_a_split_script_gives_its_last_result_or_all_of_them(db):
    script = "-- first; really\nINSERT INTO t VALUES (1, 'a;b');\nSELECT name FROM t; /* the end */"

    inserted, selected = db.run(script, handler=fetch_all_handler, split_statements=True, return_last=False)
    last = db.run("SELECT 1; SELECT 2 AS two", handler=fetch_all_handler, split_statements=True)

    assert (inserted, list(selected), list(last)) == (None, [("a;b",)], [(2,)])
    assert [description[0][0] for description in db.descriptions] == ["two"]


@pytest.mark.parametrize("db", POSTGRES + MYSQL, indirect=True)
def test_an_error_late_in_an_unsplit_script_is_not_lost(db):
    db.run("INSERT INTO t VALUES (1, 'a'); INSERT INTO t VALUES (2, 'b');\n")
    with pytest.raises(Exception, match="nowhere"):
        db.run("DELETE FROM t; DELETE FROM nowhere")

    assert len(rows(db)) == 2


@pytest.mark.parametrize(("commit_every", "left"), [(2, 2), pytest.param(0, 0, marks=pytest.mark.built_in)])
def test_insert_rows_keeps_the_batches_that_it_has_committed(db, commit_every, left):
    with pytest.raises(Exception, match=r"(?i)unique|duplicate"):
        db.insert_rows("t", ((n, "a") for n in (1, 2, 3, 1)), commit_every=commit_every)

    assert len(rows(db)) == left


def test_replace_overwrites_the_row_with_the_key_that_is_named(db):
    key = {"replace_index": "id"} if db.conn_type == "postgres" else {}
    db.insert_rows("t", [(1, "old"), (2, "kept")])
    db.insert_rows("t", [(1, "new")], ["id", "name"], replace=True, **key)

    assert rows(db) == [(1, "new"), (2, "kept")]


@pytest.mark.built_in
def test_replace_finds_the_key_by_itself_and_takes_dicts(db):
    db.insert_rows("t", [(1, "old"), (2, "kept")])
    db.insert_rows("t", [{"name": "new", "id": 1}], ["id", "name"], replace=True, fast_executemany=True)

    assert rows(db) == [(1, "new"), (2, "kept")]


@pytest.mark.built_in
def test_columns_may_be_keywords_or_hold_anything(db):
    quote = "`" if db.conn_type == "mysql" else '"'
    db.run([f"ALTER TABLE t ADD {quote}{name}{quote} TEXT" for name in ("order", "% of (all)")])
    db.insert_rows("t", [(1, "a", "b")], ["ID", "order", "% of (all)"])

    assert rows(db) == [(1, None, "a", "b")]


@pytest.mark.built_in
def test_data_frames_come_whole_or_in_chunks(db):
    db.insert_rows("t", [(n, "a") for n in range(5)])
    query = f"SELECT id FROM t WHERE id > {db.placeholder} ORDER BY id"

    assert db.get_pandas_df(query, [2]).to_dict("list") == {"id": [3, 4]}
    assert [len(chunk) for chunk in db.get_pandas_df_by_chunks(query, [-1], chunksize=2)] == [2, 2, 1]


def test_a_query_gives_a_data_frame(db):
    db.insert_rows("t", [(1, "a")])

    assert db.get_df("SELECT * FROM t").to_dict("list") == {"id": [1], "name": ["a"]}


@pytest.mark.built_in
def test_a_sqlite_uri_may_have_its_path_as_sqlalchemy_writes_it(empty_home, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_DB", f"sqlite:///{tmp_path}/a.db")

    BaseHook.get_hook("db").run("CREATE TABLE t (a)")

    assert (tmp_path / "a.db").stat().st_size


def test_the_engine_and_the_uri_reach_the_same_database(db):
    import sqlalchemy

    db.insert_rows("t", [(1, "a")])

    for engine in (db.get_sqlalchemy_engine(), sqlalchemy.create_engine(db.get_uri())):
        with engine.connect() as connection:
            assert connection.exec_driver_sql("SELECT name FROM t").scalar() == "a"
        engine.dispose()


@pytest.mark.built_in
def test_the_generated_checks_run_on_every_database(db):
    db.insert_rows("t", [(1, "a"), (2, "a"), (3, None)])
    columns = {
        "id": {"min": {"equal_to": 1}, "max": {"less_than": 3}, "unique_check": {"equal_to": 0}},
        "name": {"null_check": {"leq_to": 1}, "distinct_check": {"equal_to": 1}, "min": {"equal_to": "a"}},
    }
    checks = {"three rows": {"check_statement": "COUNT(*) = 3"}, "named": {"check_statement": "name LIKE 'a%'"}}

    with pytest.raises(AirflowException, match=r"failed: max of id is 3, but must be less_than 3\.$"):
        SQLColumnCheckOperator(task_id="a", conn_id="db", table="t", column_mapping=columns).execute({})
    with pytest.raises(AirflowException, match=r"failed: named \(name LIKE 'a%'\) does not hold\.$"):
        SQLTableCheckOperator(task_id="a", conn_id="db", table="t", checks=checks).execute({})


@pytest.mark.built_in
def test_rows_go_to_the_columns_that_the_table_has(db):
    db.run("ALTER TABLE t ADD size INTEGER")
    SQLInsertRowsOperator(task_id="a", conn_id="db", table_name="t", rows=[(1, 5)], ignored_columns=["name"]).execute(
        {}
    )

    assert rows(db) == [(1, None, 5)]


@pytest.mark.parametrize("db", POSTGRES + MYSQL, indirect=True)
def test_database_overrides_that_of_the_connection(db):
    name, current = f"d{uuid4().hex}", "current_database()" if db.conn_type == "postgres" else "DATABASE()"
    db.run(f"CREATE DATABASE {name}", autocommit=True)
    task = SQLExecuteQueryOperator(task_id="a", conn_id="db", sql=f"SELECT {current}", database=name)

    assert list(task.execute({})) == [(name,)]


@on_postgres
@pytest.mark.built_in
def test_schema_is_the_database_if_there_is_one_of_that_name(db, caplog):
    found = [PostgresHook("db", schema=name).get_first("SELECT current_database()") for name in ("postgres", "public")]

    assert found == [("postgres",), ("windward",)]
    assert "schema='public' names no database" in caplog.text


@on_postgres
def test_a_table_survives_a_dump_and_a_load(db, tmp_path):
    db.insert_rows("t", [(1, NASTY + "\t\n"), (2, None)])
    before = rows(db)
    (tmp_path / "t.tsv").write_text("longer than the dump\n" * 50)

    db.bulk_dump("t", tmp_path / "t.tsv")
    db.run("DELETE FROM t")
    db.bulk_load("t", tmp_path / "t.tsv")

    assert rows(db) == before


@on_postgres
@pytest.mark.built_in
def test_a_copy_from_a_missing_file_fails(db, tmp_path):
    with pytest.raises(FileNotFoundError):
        db.copy_expert("COPY t FROM STDIN CSV", tmp_path / "absent.csv")


@on_postgres
@pytest.mark.built_in
def test_a_list_becomes_json_or_an_array_as_its_column_needs(db):
    db.run("ALTER TABLE t ADD doc JSONB, ADD tags INTEGER[], ADD at TIMESTAMP")
    given = [(1, "a", {"a": 1}, [1, 2], datetime(2024, 1, 1)), (2, "b", [{"a": 1}], [], None)]
    db.insert_rows("t", given)

    assert rows(db) == given


@on_postgres
def test_an_upsert_changes_only_the_named_fields(db):
    db.run("ALTER TABLE t ADD size INTEGER, ADD UNIQUE (name)")
    db.insert_rows("t", [(1, "a", 1)])
    db.upsert_rows("t", [(7, "a", 2)], ["id", "name", "size"], ["name"], ["size"])
    db.upsert_rows("t", [(8, "a", 3)], ["id", "name", "size"], ["name"], [])

    assert rows(db) == [(1, "a", 2)]
    assert db.get_table_primary_key("t") == ["id"]


@on_postgres
@pytest.mark.built_in
def test_extras_choose_the_cursor_and_reach_libpq(db):
    hook = with_extra(db, cursor="realdictcursor", application_name="nightly")

    assert hook.get_first("SELECT 1; SHOW application_name") == {"application_name": "nightly"}


@on_postgres
def test_the_servers_notices_are_logged_when_asked_for(db, caplog):
    caplog.set_level("INFO")
    PostgresHook("db", enable_log_db_messages=True, log_sql=False).run("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")

    assert "hello" in caplog.text
    assert "RAISE" not in caplog.text


@on_postgres
def test_the_removed_operator_sets_its_runtime_parameters(db):
    settings = {"search_path": "a, public"}
    task = PostgresOperator(task_id="a", postgres_conn_id="db", sql="SHOW search_path", runtime_parameters=settings)

    assert task.execute({}) == [("a, public",)]


@pytest.mark.parametrize("db", ["psycopg2"], indirect=True)
@pytest.mark.built_in
def test_the_connection_suits_psycopg2_extras(db):
    from psycopg2.extras import execute_values

    with db.get_conn() as connection, connection.cursor() as cursor:
        execute_values(cursor, "INSERT INTO t VALUES %s", [(1, "a")])
    connection.close()

    assert rows(db) == [(1, "a")]


@on_mysql
@pytest.mark.built_in
def test_mysql_loads_a_file_only_when_the_code_allows_it(db, tmp_path):
    (path := tmp_path / "it's.tsv").write_text("1\ta\n2\t\\N\n")

    with pytest.raises(AirflowException, match="local_infile=True"):
        with_extra(db, local_infile=True).bulk_load("t", path)
    MySqlHook("db", local_infile=True).bulk_load("t", path)

    assert list(MySqlOperator(task_id="a", mysql_conn_id="db", sql="SELECT * FROM t").execute({})) == [
        (1, "a"),
        (2, None),
    ]


@on_mysql
def test_the_mysql_server_writes_a_dump_itself(db):
    db.insert_rows("t", [(1, "a")])
    path = f"{db.get_first('SELECT @@tmpdir')[0]}/{uuid4().hex}"

    db.bulk_dump("t", path)

    assert db.get_first("SELECT LOAD_FILE(%s)", [path]) == (b"1\ta\n",)


@pytest.mark.parametrize("db", ["pymysql"], indirect=True)
@pytest.mark.built_in
def test_mysql_rejects_a_server_that_it_was_told_to_verify_and_cannot(db):
    works, message = with_extra(db, ssl_mode="VERIFY_IDENTITY").test_connection()

    assert (works, "SSL" in message) == (False, True)
    assert with_extra(db, cursor="dictcursor").get_first("SELECT 1 AS a") == {"a": 1}


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.built_in
def test_sqlite_explains_a_script_and_can_be_read_only(db):
    with pytest.raises(Exception, match="split_statements=True"):
        db.run("SELECT 1; SELECT 2")
    with pytest.raises(Exception, match="readonly"):
        with_extra(db, mode="ro").run("DELETE FROM t")
    with pytest.raises(ValueError, match="no statement"):
        db.run(" -- nothing", split_statements=True)


@pytest.mark.built_in
def test_splitting_leaves_bodies_and_directives_whole():
    function = "CREATE FUNCTION f() RETURNS int AS $$ BEGIN PERFORM 1; RETURN 2; END $$ LANGUAGE plpgsql"
    long = "INSERT INTO t VALUES " + ", ".join(["(1, 'a')"] * 2500)
    parts = ["BEGIN", function, "/*!40101 SET NAMES utf8 */", long, "COMMIT"]

    assert DbApiHook.split_sql_string(";\n".join(parts), strip_semicolon=True) == parts


@pytest.mark.built_in
def test_a_users_own_hook_needs_only_a_connection(empty_home, tmp_path, monkeypatch):
    import sqlite3

    class Mine(DbApiHook):
        conn_name_attr = "mine_conn_id"

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.file = kwargs.pop("file")

        def get_conn(self):
            return sqlite3.connect(self.file)

    monkeypatch.setenv("AIRFLOW_CONN_M", json.dumps({"conn_type": "mine", "extra": {"placeholder": "?"}}))
    hook = Mine(mine_conn_id="m", file=tmp_path / "a.db")
    hook.run("CREATE TABLE t (a, b)")
    hook.insert_rows("t", [(datetime(2024, 1, 1), b"\0")], ["a", "b"])

    assert rows(hook) == [("2024-01-01T00:00:00", b"\0")]


@pytest.mark.parametrize(
    ("kind", "drivers", "extra"),
    [(PostgresHook, ["psycopg2", "psycopg"], "postgres"), (MySqlHook, ["MySQLdb", "pymysql"], "mysql")],
)
@pytest.mark.built_in
def test_a_missing_driver_names_the_extra(monkeypatch, kind, drivers, extra):
    for driver in drivers:
        monkeypatch.setitem(sys.modules, driver, None)

    with pytest.raises(AirflowException, match=rf"windward\[{extra}\]"):
        kind(connection=Connection("db")).get_conn()


@pytest.mark.built_in
def test_a_wrong_hook_argument_is_rejected():
    with pytest.raises(TypeError, match="Did you mean 'sqlite_conn_id'"):
        SqliteHook(conn_id="db")
