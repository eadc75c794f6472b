import stat

import pytest

from windward.model.errors import WindwardError
from windward.settings import load_settings
from windward.store import variables_and_connections
from windward.store.db.database import Store


def test_commits_are_durable_and_the_home_is_private(empty_home):
    with Store.open(load_settings()) as store, store.read() as tx:
        assert tx.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert tx.exec_driver_sql("PRAGMA synchronous").scalar() == 2

    assert [stat.S_IMODE(path.stat().st_mode) for path in (empty_home, store.backend.path)] == [0o700, 0o600]


def test_variables_are_encrypted_and_a_lost_key_is_named(empty_home):
    with Store.open(load_settings()) as store, store.write() as tx:
        variables_and_connections.set_variable(tx, "token", "비밀-hunter2", None)
        assert variables_and_connections.get_variable(tx, "token") == "비밀-hunter2"
    assert not any(b"hunter2" in file.read_bytes() for file in empty_home.iterdir())

    (empty_home / "fernet.key").unlink()
    with Store.open(load_settings()) as store, store.read() as tx, pytest.raises(WindwardError, match="is missing"):
        variables_and_connections.get_variable(tx, "token")
    assert not (empty_home / "fernet.key").exists()
