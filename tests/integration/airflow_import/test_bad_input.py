import contextlib
import shutil
import sqlite3

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet

from windward.airflow_import import airflow_db, importer
from windward.airflow_import.job import ImportOptions
from windward.model.errors import WindwardError
from windward.store import leader_lock, variables_and_connections
from windward.store.db import schema

from integration.airflow_import.record import KEY

OTHER_KEY = Fernet.generate_key().decode()


def is_empty(windward):
    tables = (table for table in schema.metadata.sorted_tables if table is not schema.owner)
    rows = windward.query(lambda tx: [row for table in tables for row in tx.execute(sa.select(table))])
    return not rows and not (windward.home / "windward.cfg").exists()


def test_a_bad_row_is_named_and_nothing_is_imported(make_case):
    case = make_case(files=False)
    faults = {
        "UPDATE alembic_version SET version_num = 'f00'": "schema version 'f00'",
        "ALTER TABLE dag_run DROP COLUMN conf": r"no column dag_run\.conf",
        "DROP TABLE xcom": "no such table: xcom",
        "UPDATE variable SET val = 'gAAAA' WHERE \"key\" = 'api_token'": "Variable 'api_token' cannot be read",
        "UPDATE connection SET host = CAST(x'ff' AS TEXT)": "Connection 'shop' cannot be read: its host is not UTF-8",
        "UPDATE slot_pool SET slots = -7 WHERE pool = 'warehouse'": "Pool 'warehouse' cannot be read",
        "UPDATE dag_run SET end_date = 'soon' WHERE run_id = 'tour'": "Run 'tour' of DAG 'showcase'.*end_date",
        "UPDATE dag_run SET conf = x'8005ff' WHERE run_id = 'tour'": "Run 'tour' of DAG 'showcase'.*conf",
        "UPDATE task_instance SET state = 'odd' WHERE task_id = 'left'": "'tour'.*task 'left', its state is 'odd'",
        "UPDATE xcom SET value = x'7b' WHERE \"key\" = 'day'": "XCom 'day' of task 'numbers' in run 'tour'",
        "UPDATE dataset_event SET extra = '{'": "Dataset event 1 cannot be read: its extra is not JSON",
    }
    for statement, message in faults.items():
        case.airflow.move_to("first")
        case.airflow.sql(statement)

        with pytest.raises(WindwardError, match=message):
            case.run()

        assert is_empty(case.windward), statement
    assert case.run(skip_unreadable=True).unreadable == {"Dataset event 1": "its extra is not JSON"}
    assert len(case.runs()) == len(case.airflow.runs())


def test_a_wrong_key_is_named_but_not_shown_and_any_of_several_may_fit(make_case):
    case = make_case(files=False)
    for key, message in {OTHER_KEY: "key is wrong.*'shop'", "": "no key is set", "short": "not 32 bytes"}.items():
        case.airflow.set("fernet_key", key)

        with pytest.raises(WindwardError, match=message) as refusal:
            case.run(skip_unreadable=True)

        assert OTHER_KEY not in str(refusal.value)
        assert is_empty(case.windward)
    assert case.run(fernet_keys=(f"{OTHER_KEY},{KEY}",)).counts["Variables"].new == 3


def test_a_preview_that_is_declined_or_a_commit_that_fails_leaves_nothing(make_case, monkeypatch):
    case = make_case(files=False)
    order = ImportOptions(home=case.airflow.path)

    assert importer.import_airflow(order, None).counts["runs"].new == len(case.airflow.runs())
    assert not case.windward.home.exists()
    assert not importer.import_airflow(order, lambda _: False).applied
    monkeypatch.setattr(importer.cluster, "fence", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        case.run()
    assert is_empty(case.windward)


def test_an_import_is_rejected_while_a_server_is_the_leader(make_case):
    case = make_case(files=False)
    with (
        leader_lock.hold_leader_lock(case.windward.store, "a test"),
        pytest.raises(WindwardError, match="needs exclusive access"),
    ):
        case.run()


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "Airflow's tables"), (b"x" * 999, "not a database")]
)
def test_a_missing_or_foreign_database_is_named_and_not_made(make_case, content, message):
    case = make_case(files=False)
    file = case.airflow.path / "airflow.db"
    file.unlink() if content is None else file.write_bytes(content)
    before = case.airflow.files()

    with pytest.raises(WindwardError, match=message):
        case.run()

    assert case.airflow.files() == before


def test_a_commit_that_is_only_in_the_wal_is_read_without_touching_it(make_case):
    case = make_case("3.3.2-sqlite", files=False)
    with contextlib.closing(sqlite3.connect(case.airflow.path / "airflow.db", isolation_level=None)) as live:
        live.execute("INSERT INTO variable (\"key\", val) VALUES ('fresh', 'yes')")
        before = case.airflow.files()

        case.run()

        assert case.airflow.files() == before
    assert "fresh" in case.windward.query(variables_and_connections.variable_keys)


def test_a_database_that_is_written_during_the_copy_is_read_under_its_own_locks(make_case, monkeypatch):
    case, copy = make_case(files=False), shutil.copyfile

    def copy_and_write(source, target):
        copy(source, target)
        case.airflow.sql("INSERT INTO variable (\"key\", val) VALUES ('fresh', 'yes')")

    monkeypatch.setattr(airflow_db.shutil, "copyfile", copy_and_write)
    case.run()

    assert "fresh" in case.windward.query(variables_and_connections.variable_keys)


def test_a_copied_home_reads_its_own_database_and_says_so(make_case, tmp_path):
    case = make_case(files=False)
    copy = shutil.copytree(case.airflow.path, tmp_path / "copy")
    case.airflow.sql("DELETE FROM dag_run")

    report = importer.import_airflow(ImportOptions(home=copy), None)

    assert report.database == str(copy / "airflow.db")
    assert report.counts["runs"].new
    assert f"written for a home at {case.airflow.path}" in report.notes[0]
