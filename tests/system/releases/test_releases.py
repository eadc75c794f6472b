"""Whatever a released version stored opens whole on today's code, and its unfinished runs finish."""

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from windward.store import dags, variables_and_connections
from windward.store.db import schema
from windward.store.db.columns import UnreadableJson

from support import databases
from support.databases import MYSQL, POSTGRES
from support.instance import WindwardInstance
from support.web_client import WebClient
from system.releases.recorded_homes import VERSIONS, Recorded

pytestmark = [
    pytest.mark.parametrize("version", VERSIONS),
    pytest.mark.parametrize("kind", ["sqlite", POSTGRES, MYSQL]),
]

#: Sentences for people, which a later version may word differently.
WORDING = {"reason", "reasons"}
#: At their new path the DAG files are a new code version, which assets and unfinished runs show.
NEW_VERSION = {
    "assets": {"created_at", "updated_at"},
    "dags/approval/dagRuns": {"dag_versions"},
    "dags/approval/dagRuns/open/taskInstances": {"dag_version"},
}


def test_the_upgrade_keeps_every_row_and_gives_the_schema_of_a_new_database(version, kind, tmp_path):
    with (
        Recorded(tmp_path / "old", version, kind).load_database() as old,
        WindwardInstance(tmp_path / "new", **{databases.URL_VARIABLE: databases.fresh(kind)}) as new,
    ):
        tables = sa.MetaData()
        tables.reflect(old.engine())
        before = stored_rows(old.engine(), tables)

        with old.store.read() as tx, new.store.read() as fresh:
            assert schema.revision_of(tx) == schema.REVISION
            assert structure(tx) == structure(fresh)
            assert differences_from_the_code(tx) == differences_from_the_code(fresh)
            assert_every_value_is_readable(tx)
            assert variables_and_connections.get_variable(tx, "api_key") == "variable-secret-3"
        assert stored_rows(old.engine(), tables) == before


@pytest.mark.drill
def test_a_server_shows_what_was_stored_and_finishes_the_runs(version, kind, tmp_path):
    with Recorded(tmp_path, version, kind).load_database() as windward:
        windward.start(command="standalone" if kind == "sqlite" else "server")
        api = log_in(windward)

        assert_same_answers(api, windward.recorded["answers"])
        finish_the_runs(windward, api)


def test_the_backup_restores_as_that_release_documented(version, kind, tmp_path):
    with Recorded(tmp_path, version, kind) as windward:
        (windward.home / "database").unlink(missing_ok=True)
        (tmp_path / "backup.db").replace(windward.home / "windward.db")
        if kind != "sqlite":
            windward.run("db", "copy")

        assert [run.state for run in windward.runs("orders")] == ["success", "failed", "success"]
        assert "주문 2건" in windward.log("orders", "extract")
        windward.query(assert_every_value_is_readable)


@pytest.mark.drill
def test_db_restore_takes_the_backup_and_the_runs_finish(version, kind, tmp_path):
    """The backup of each kind of database is restored to SQLite, in a home that still has its files and its key."""
    with Recorded(tmp_path, version, kind) as windward:
        windward.environment[databases.URL_VARIABLE] = ""
        for name in ("database", "windward.db"):
            (windward.home / name).unlink(missing_ok=True)

        assert "missing" not in windward.run("db", "restore", tmp_path / "backup.db").stderr

        api = log_in(windward.start())
        assert_same_answers(api, windward.recorded["answers"])
        # The backup was made while this task ran, and it has no retries.
        windward.wait(lambda: windward.tasks("waiting")["interrupted"].state == "failed")
        assert [attempt.failure.kind for attempt in windward.attempts("waiting", "interrupted")] == ["Interrupted"]
        windward.run("tasks", "clear", "waiting", "--task-regex", "^interrupted$", "--yes")
        finish_the_runs(windward, api)


def stored_rows(engine, tables):
    with engine.connect() as connection:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET DateStyle = ISO")
        return {
            table.name: connection.execute(sa.select(table).order_by(*table.primary_key)).all()
            for table in tables.tables.values()
            if table.name != schema.VERSION_TABLE
        }


def structure(tx):
    inspector = sa.inspect(tx)
    kinds = ("columns", "pk_constraint", "foreign_keys", "indexes", "unique_constraints", "check_constraints")
    found = {}
    for kind in kinds:
        for (_, table), parts in getattr(inspector, f"get_multi_{kind}")().items():
            described = sorted(map(repr, parts)) if isinstance(parts, list) else parts
            # MySQL spells out a column's charset once the table has been through a dump.
            found[table, kind] = str(described).replace("charset='utf8mb4', ", "")
    return found


def differences_from_the_code(tx):
    context = MigrationContext.configure(tx, opts={"version_table": schema.VERSION_TABLE})
    return sorted((change[0], change[1].name) for change in compare_metadata(context, schema.metadata))


def assert_every_value_is_readable(tx):
    for table in schema.metadata.sorted_tables:
        for row in tx.execute(sa.select(table)):
            assert not any(isinstance(value, UnreadableJson) for value in row), f"{table.name}: {row}"
    assert tx.execute(sa.select(schema.set_aside)).all() == []
    graphs = tx.execute(sa.select(schema.graph.c.digest, schema.graph.c.spec)).all()
    assert len(graphs) == 6
    assert [dags.graph_digest(spec) for _, spec in graphs] == [digest for digest, _ in graphs]


def log_in(windward):
    """Log in with the stored passwords, and return a caller with the stored token."""
    password = windward.recorded["password"]
    for username, status in [(windward.recorded["username"], 200), ("reader", 403)]:
        token = WebClient(windward).post("/auth/token", {"username": username, "password": password})["access_token"]
        assert WebClient(windward, token).send("GET", "variables").status_code == status
    return WebClient(windward, windward.recorded["token"])


def assert_same_answers(api, answers):
    for path, recorded in answers.items():
        answer = api.get(path)
        if path.startswith("eventLogs"):
            answer["total_entries"] = recorded["total_entries"]  # The logins above are entries too.
        if path == "assets":  # 0.1.0 listed them by URI, where Airflow and later versions go by id.
            answer["assets"].sort(key=lambda asset: asset["uri"])
        assert_contains(answer, recorded, path, WORDING | NEW_VERSION.get(path, set()))


def assert_contains(answer, recorded, place, ignored):
    """Fields may be added, and one that was null may gain a value."""
    if isinstance(recorded, dict):
        for name, value in recorded.items():
            if name not in ignored and value is not None:
                assert_contains(answer[name], value, f"{place} {name}", ignored)
    elif isinstance(recorded, list):
        assert len(answer) == len(recorded), place
        for position, value in enumerate(recorded):
            assert_contains(answer[position], value, f"{place} {position}", ignored)
    else:
        assert answer == recorded, place


def finish_the_runs(windward, api):
    def result(dag_id, run_id, task_id):
        return api.get(f"dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}/xcomEntries/return_value")["value"]

    def assert_all_succeed(dag_id, count=1):
        runs = windward.wait_for_runs(dag_id, count)
        assert [run.state for run in runs] == ["success"] * count, windward.run("why", dag_id).stdout
        return runs

    windward.open_gate("second_date")
    windward.open_gate("upgraded")
    api.patch("dags/approval/dagRuns/open/taskInstances/approve/-1/hitlDetails", {"chosen_options": ["Approve"]})
    [rates] = api.get("assets", uri_pattern="rates")["assets"]
    api.post("assets/events", {"asset_id": rates["id"]})
    [backfill] = api.get("backfills", dag_id="ledger")["backfills"]
    api.call("PUT", f"backfills/{backfill['id']}/unpause")

    assert_all_succeed("approval")
    assert result("approval", "open", "consume") == "all whole"
    [valuation] = assert_all_succeed("valuation")
    assert result("valuation", valuation.run_id, "value") == [{"rows": 7}, 7]
    assert_all_succeed("waiting")
    assert result("waiting", "open", "deferred") == "upgraded since 2024-03-01"
    assert result("waiting", "open", "interrupted") is True
    assert windward.tasks("waiting")["deferred"].try_number == 1
    booked = [result("ledger", run.run_id, "book") for run in assert_all_succeed("ledger", 4)]
    assert booked == [f"2024-03-0{day} main" for day in (1, 2, 3, 4)]
    assert len(windward.runs("orders")) == 3
