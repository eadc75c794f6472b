"""`db backup` and `db restore`."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet

from windward.cli import main
from windward.logs.reader import read_log
from windward.model.records import TaskKey
from windward.queries.log_reader import LogReader
from windward.server import log_storage
from windward.settings import load_settings
from windward.store import leader_lock, logs, runs, variables_and_connections
from windward.store.db import schema
from windward.store.db.database import Store
from windward.store.objects import blobs, object_storage

from support import databases, servers
from support.instance import WindwardInstance
from support.sample_rows import add

LARGE = os.urandom(1_500_000)
LOG, LINES = "2024-03-01/0a.log", "2024-03-01T00:00:00.000Z 적재 done\n"

DAG = """
with DAG("적재"):
    @task
    def make(scratch):
        (scratch / "notes.txt").write_text("kept")
        print("made 🚚")
        return "가" * 500_000

    @task
    def use(value, scratch):
        note("used", f"{len(value)} {Variable.get('api_key')} {(scratch / 'notes.txt').read_text()}")

    use(make())
"""


class Home:
    """A home whose commands run in this process."""

    def __init__(self, path, monkeypatch, capsys, **environment):
        self.path, self._monkeypatch, self._capsys = path, monkeypatch, capsys
        self.environment = {"WINDWARD_HOME": str(path), **environment}

    @property
    def settings(self):
        return load_settings(environ=self.environment)

    def run(self, *words):
        with self._monkeypatch.context() as patch:
            for name, value in self.environment.items():
                patch.setenv(name, value)
            with pytest.raises(SystemExit) as ended:
                main(list(map(str, words)))
        return ended.value.code or "".join(self._capsys.readouterr())

    def fill(self, value="swordfish"):
        """Store a Variable, and a run with a large XCom, a log and a scratch folder."""
        with Store.open(self.settings) as store:
            blobs.write(store, self.settings.xcom_root, name := blobs.new_name(), LARGE)
            with store.write() as tx:
                variables_and_connections.set_variable(tx, "api_key", value, None)
                for table in (schema.dag, schema.run):
                    add(tx, table)
                task = {"run": tx.scalar(sa.select(schema.run.c.id)), "task_id": "make", "map_index": -1}
                add(tx, schema.xcom, **task, key="large", blob=name, sealed=False)
                blobs.attach(tx, name, TaskKey(**task), "large")
                folder = runs.claim_scratch_folder(tx, task["run"], self.settings.scratch_root)
            object_storage.write(f"{folder}/폴더/notes.txt", b"kept")
            if self.settings.log_url:
                logs.append(store, LOG, LINES.encode(), "a source")
                log_storage.archive_log(store, self.settings.log_url, LOG)
            else:
                object_storage.write(str(self.settings.log_folder / LOG), LINES.encode())
        return self

    def scratch_folder(self):
        with Store.open(self.settings) as store, store.read() as tx:
            return object_storage.resolve(
                self.path, tx.scalar(sa.select(schema.scratch.c.location).where(schema.scratch.c.run.is_not(None)))
            )

    def assert_whole(self):
        with Store.open(self.settings) as store, store.read() as tx:
            assert variables_and_connections.get_variable(tx, "api_key") == "swordfish"
            assert blobs.read(tx, tx.scalar(sa.select(schema.xcom.c.blob)), "It") == LARGE
            assert "".join(read_log(LogReader(store, self.settings, LOG))) == LINES
        assert object_storage.read(f"{self.scratch_folder()}/폴더/notes.txt") == b"kept"


@pytest.fixture
def home(empty_home, tmp_path, monkeypatch, capsys):
    return lambda name, **environment: Home(tmp_path / name, monkeypatch, capsys, **environment)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "백업 1.db"


def test_one_file_and_the_key_restore_everything_on_any_database(home, kind, file, tmp_path):
    first = home("first").fill()
    assert "the database, 1 large XCom, 1 log and 1 scratch folder" in first.run("db", "backup", file)
    key = shutil.move(first.path / "fernet.key", tmp_path)
    shutil.rmtree(first.path)
    stored = file.read_bytes()
    assert Path(key).read_bytes() not in stored
    assert file.stat().st_mode & 0o777 == 0o600

    second = home("second", **databases.environment(kind))
    assert "Restored the database, 1 large XCom" in second.run("db", "restore", file, "--key-file", key)

    second.assert_whole()
    assert file.read_bytes() == stored
    assert (second.path / "xcoms").exists() == (second.path / "logs").exists() == (kind == "sqlite")
    second.run("db", "backup", "--include-key", tmp_path / "again.db")
    third = home("third")
    third.run("db", "restore", tmp_path / "again.db")
    third.assert_whole()
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_file()) == ["again.db", "fernet.key", file.name]


@pytest.mark.drill
def test_what_was_in_object_storage_is_restored_without_that_store(home, file):
    def in_bucket(prefix):
        settings = {
            "STORAGE__XCOM_PATH": "xcoms",
            "STORAGE__SCRATCH_PATH": "scratch",
            "LOGGING__BASE_LOG_FOLDER": "logs",
        }
        return {f"WINDWARD__{name}": f"{bucket.url}/{prefix}/{folder}" for name, folder in settings.items()}

    with servers.s3() as bucket:
        first = home("first", **in_bucket("first")).fill()
        assert "1 large XCom, 1 log and 1 scratch folder" in first.run("db", "backup", "--include-key", file)
        assert len(bucket.files.find(bucket.url)) == 3
        bucket.files.rm(f"{bucket.url}/first", recursive=True)

        for restored in (home("on disk"), home("in the bucket", **in_bucket("second"))):
            restored.run("db", "restore", file)
            restored.assert_whole()
        assert len(bucket.files.find(f"{bucket.url}/second")) == 2  # A server moves the log there again.


@pytest.mark.drill
def test_a_running_server_is_backed_up_and_its_task_runs_again_elsewhere(tmp_path, file):
    with WindwardInstance(tmp_path / "first") as first:
        first.write_dag("d.py", DAG)
        first.run("variables", "set", "api_key", "swordfish")
        first.start().run("dags", "trigger", "적재")
        first.wait_for_runs("적재")
        first.run("db", "backup", "--include-key", file)
        assert "Stop it first" in first.error_of("db", "restore", file, "--yes")
    shutil.rmtree(first.root)

    with WindwardInstance(tmp_path / "second") as second:
        second.write_dag("d.py", DAG)
        second.run("db", "restore", file)
        second.start().run("tasks", "clear", "적재", "--task-regex", "use", "--yes")

        assert second.wait(lambda: second.notes("used")) == ["500000 swordfish kept"]
        assert second.log("적재", "make").count("made 🚚") == 1


def test_a_restore_over_data_asks_first_and_leaves_no_file_of_what_it_replaced(home, file):
    own = home("own").fill()
    own.run("db", "backup", file)
    own.run("variables", "set", "api_key", "changed")

    assert "Add --yes to replace all the data in" in own.run("db", "restore", file)
    assert own.run("variables", "get", "api_key") == "changed\n"
    own.run("db", "restore", file, "--yes")

    own.assert_whole()
    assert len(list((own.path / "xcoms").iterdir())) == 1


@pytest.mark.parametrize("start", [0, 40_960])
def test_a_damaged_database_is_moved_aside_for_a_restore(home, file, start):
    own = home("own").fill()
    own.run("db", "backup", file)
    with open(own.path / "windward.db", "r+b") as database:
        database.seek(start)
        database.write(b"x" * 200_000)
    damaged = (own.path / "windward.db").read_bytes()

    assert "which is damaged" in own.run("db", "restore", file)
    own.run("db", "restore", file, "--yes")

    own.assert_whole()
    assert [path.read_bytes() for path in own.path.glob("damaged-*.db")] == [damaged]


def test_a_restore_is_rejected_while_the_database_is_in_use(home, file):
    own = home("own").fill()
    own.run("db", "backup", file)

    with Store.open(own.settings) as store, leader_lock.hold_leader_lock(store, "a test"):
        assert "Stop it first" in own.run("db", "restore", file, "--yes")


def test_a_backup_still_works_as_a_database_file_and_passes_on_no_key(home, file, tmp_path):
    own = home("own").fill()
    own.run("db", "backup", "--include-key", file)
    shutil.rmtree(own.path / "xcoms")
    file.replace(own.path / "windward.db")

    own.assert_whole()
    own.run("db", "backup", file)
    assert (own.path / "fernet.key").read_bytes() not in file.read_bytes()


def test_a_restore_needs_the_right_key_or_to_be_told_that_it_is_lost(home, file, tmp_path):
    first, second = home("first").fill(), home("second")
    first.run("db", "backup", file)
    (tmp_path / "wrong").write_bytes(Fernet.generate_key())
    (tmp_path / "right").write_bytes(b"\xef\xbb\xbf" + (first.path / "fernet.key").read_bytes() + b"\r\n")
    configured = home("third", WINDWARD__CORE__FERNET_KEY=Fernet.generate_key().decode())

    assert "--key-file" in second.run("db", "restore", file)
    assert "encrypted with another key" in second.run("db", "restore", file, "--key-file", tmp_path / "wrong")
    assert "is not a Fernet key" in second.run("db", "restore", file, "--key-file", file)
    assert "[core] fernet_key is not" in configured.run("db", "restore", file, "--key-file", tmp_path / "right")
    assert "There are no Variables" in second.run("variables", "list")

    assert "Restored" in second.run("db", "restore", file, "--without-key")
    assert "encrypted with another key" in second.run("variables", "get", "api_key")
    former_key = (second.path / "fernet.key").read_text()
    second.run("db", "restore", file, "--key-file", tmp_path / "right", "--yes")
    second.assert_whole()
    assert former_key in (second.path / "fernet.key").read_text()


def test_scratch_keeps_its_links_modes_and_empty_folders_and_can_be_left_out(home, file, tmp_path):
    first, second, third = home("first").fill(), home("second"), home("third")
    folder = first.scratch_folder()
    os.mkdir(f"{folder}/empty")
    os.symlink("폴더/notes.txt", f"{folder}/link")
    os.chmod(f"{folder}/폴더/notes.txt", 0o750)
    object_storage.write(f"{folder}/" + os.fsdecode("한.txt".encode("cp949")), b"")

    first.run("db", "backup", "--include-key", file)
    second.run("db", "restore", file)
    first.run("db", "backup", "--include-key", "--exclude", "logs", "--exclude", "scratch", tmp_path / "small.db")

    assert object_storage.walk(second.scratch_folder()) == object_storage.walk(folder)
    assert os.readlink(f"{second.scratch_folder()}/link") == "폴더/notes.txt"
    assert "Restored the database and 1 large XCom from" in third.run("db", "restore", tmp_path / "small.db")


def test_a_file_that_is_lost_is_named_and_one_that_cannot_be_read_makes_no_backup(home, file, tmp_path):
    own = home("own").fill()
    [xcom] = (own.path / "xcoms").iterdir()
    xcom.unlink()
    xcom.mkdir()

    assert f"{xcom} cannot be read" in own.run("db", "backup", file)
    assert [path.name for path in tmp_path.iterdir()] == ["own"]

    xcom.rmdir()
    assert f"missing: {xcom}" in own.run("db", "backup", file)


def test_a_backup_begins_again_if_an_xcom_is_deleted_meanwhile(home, file, monkeypatch):
    own, read = home("own").fill(), object_storage.read

    def delete_first(place):
        with Store.open(own.settings) as store, store.write() as tx:
            tx.execute(schema.xcom.delete())
        os.unlink(place)
        return read(place)

    monkeypatch.setattr(object_storage, "read", delete_first)

    assert "missing" not in own.run("db", "backup", file)
    with contextlib.closing(sqlite3.connect(file)) as backup:
        assert backup.execute("SELECT count(*) FROM xcom").fetchone() == (0,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "No such file"),
        (lambda file: file.write_bytes(b""), "is not a backup"),
        (lambda file: file.write_text("-- PostgreSQL database dump\n" * 99), "is not a backup"),
        (lambda file: os.truncate(file, file.stat().st_size // 2), "is damaged"),
        ("UPDATE windward_version SET version_num = '9999'", "백업 1.db was written by a newer Windward"),
        ("UPDATE backup_piece SET compressed = x'00'", "is damaged"),
        ("UPDATE backup_file SET name = CAST('../../beyond' AS BLOB)", "is damaged"),
    ],
)
def test_a_damaged_backup_changes_nothing(home, file, damage, message):
    own = home("own").fill()
    own.run("db", "backup", "--include-key", file)
    other = home("other")
    other.run("variables", "set", "precious", "yes")
    if callable(damage):
        damage(file)
    else:
        with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as backup:
            backup.execute(damage)

    assert message in other.run("db", "restore", file, "--yes")
    assert other.run("variables", "get", "precious") == "yes\n"
