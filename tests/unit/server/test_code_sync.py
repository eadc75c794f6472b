import asyncio
import os

import pytest

from windward.model.errors import WindwardError
from windward.protocol.worker_api import RequiredFiles
from windward.server import worker_api
from windward.settings import load_settings, worker_environment
from windward.worker.worker import CodeCache


class Pair:
    """A server's index, and a worker's mirror of it."""

    def __init__(self, folder, root):
        self.folder, self.mirror = folder, CodeCache(root)
        self.index = worker_api.FileIndex(load_settings(dags_folder=folder))
        self.sent = []

    def files(self, *sources, folders=()):
        async def fetch(wanted):
            response = self.index.sync(wanted.have, needs)
            self.sent = [os.path.basename(name) for name, each in response.files.items() if each.content is not None]
            return response

        needs = RequiredFiles(tuple(map(str, sources)), tuple(map(str, folders)))
        asyncio.run(self.mirror.sync("launch", self.index.digest_for(needs), fetch))
        project = self.mirror.path_of(str(self.folder.parent))
        return {str(each.relative_to(project)) for each in project.rglob("*") if each.is_file()}


def save(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


@pytest.fixture
def pair(empty_home, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_api, "RESCAN_SECONDS", 0)
    return Pair(empty_home / "dags", tmp_path / "worker/code")


def test_a_worker_gets_the_code_and_nothing_of_the_home(pair, empty_home):
    wanted = {"dags/a.py", "dags/sql/주문.sql", "dags/.env", "plugins/p.py", "include/x.csv", "helpers.py", "sql/q.sql"}
    save(
        empty_home,
        *wanted,
        "fernet.key",
        "windward.db",
        "other.py",
        ".aws/credentials",
        "dags/.git/config",
        "dags/venv/pyvenv.cfg",
    )
    (empty_home / "dags/key").symlink_to(empty_home / "fernet.key")
    (empty_home / "dags/loop").symlink_to(empty_home / "dags")
    pair.files(empty_home / ".aws/credentials")
    os.mkfifo(empty_home / "dags/pipe")

    assert (
        pair.files(
            empty_home / "dags/a.py",
            empty_home / "helpers.py",
            empty_home / "fernet.key",
            folders=[empty_home / "sql", empty_home, "/etc"],
        )
        == wanted
    )


def test_a_home_that_is_its_own_dag_folder_keeps_its_secrets(empty_home, tmp_path):
    save(empty_home, "a.py", "fernet.key", "windward.cfg.txt", "windward.db-wal", "logs/1.log", "nodes/server-0/seat")

    assert Pair(empty_home, tmp_path / "code").files() == {"home/a.py", "home/windward.cfg.txt"}


def test_only_changes_are_sent_and_what_is_deleted_goes(pair, empty_home):
    save(empty_home, "dags/a.py", "dags/run.sh", "dags/old/b.py")
    pair.files()
    (empty_home / "dags/run.sh").chmod(0o755)
    (empty_home / "dags/old/b.py").unlink()

    assert (pair.files(), pair.sent) == ({"dags/a.py", "dags/run.sh"}, ["run.sh"])
    assert os.access(pair.mirror.path_of(str(empty_home / "dags/run.sh")), os.X_OK)
    assert not pair.mirror.path_of(str(empty_home / "dags/old")).exists()


def test_an_edit_of_the_launchs_own_file_is_seen_at_once(pair, empty_home, monkeypatch):
    save(empty_home, "dags/a.py")
    pair.files(empty_home / "dags/a.py")
    monkeypatch.setattr(worker_api, "RESCAN_SECONDS", 3600)
    (empty_home / "dags/a.py").write_text("edited")

    pair.files(empty_home / "dags/a.py")

    assert pair.mirror.path_of(str(empty_home / "dags/a.py")).read_text() == "edited"


def test_a_folder_full_of_data_is_rejected_unread(pair, empty_home):
    save(empty_home, "dags/dump.bin")
    os.truncate(empty_home / "dags/dump.bin", 1 << 36)

    with pytest.raises(WindwardError, match=r"counting .*dump\.bin\. Move data out"):
        pair.files()


def test_workers_get_the_settings_for_dags_and_none_of_the_servers(empty_home, monkeypatch):
    save(empty_home, "dags/a.py")
    (empty_home / "windward.cfg").write_text("[core]\ndefault_timezone = UTC\nfernet_key = k\n[my]\nregion = eu\n")
    for name in ("CORE__DEFAULT_TIMEZONE", "DATABASE__SQL_ALCHEMY_CONN", "CELERY__BROKER_URL", "CORE__DAGS_FOLDER"):
        monkeypatch.setenv(f"WINDWARD__{name}", "Asia/Seoul")

    assert worker_environment(load_settings()) == {
        "AIRFLOW__CORE__DEFAULT_TIMEZONE": "Asia/Seoul",
        "AIRFLOW__MY__REGION": "eu",
    }
