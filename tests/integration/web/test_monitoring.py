import sqlite3
import time
from types import SimpleNamespace

import pytest
from fastapi import Response
from prometheus_client.parser import text_string_to_metric_families

from windward.settings import Settings
from windward.store.db.database import Store
from windward.web.api import monitor
from windward.web.api.monitor import get_health
from windward.web.core.context import STALLED_SECONDS, AppState

from support.databases import sqlite_only

ROOMY = SimpleNamespace(shortage=None)


@pytest.mark.parametrize(
    ("silence", "trouble", "status"), [(0, None, 200), (STALLED_SECONDS, None, 503), (0, "the disk is full", 503)]
)
def test_health_fails_when_scheduling_stalls(tmp_path, silence, trouble, status):
    server, response = (
        SimpleNamespace(heartbeat=time.monotonic() - silence, scheduler_error=trouble, disks=ROOMY),
        Response(),
    )

    with Store.open(Settings(tmp_path)) as store:
        get_health(AppState(Settings(tmp_path), store, server), response)

    assert response.status_code == status


@sqlite_only
def test_health_follows_a_database_that_rejects_commits_and_recovers(windward, admin):
    database = sqlite3.connect(windward.home / "windward.db", timeout=60, isolation_level=None)
    database.execute("CREATE TRIGGER full BEFORE UPDATE ON owner BEGIN SELECT RAISE(ABORT, 'no room'); END")
    windward.write_dag("new.py", "dag = DAG('new')")
    windward.wait(lambda: admin.send("GET", "/health").status_code == 503)

    database.execute("DROP TRIGGER full")
    database.close()

    windward.wait(lambda: admin.send("GET", "/health").ok and windward.dag("new"))


def test_metrics_count_what_has_ended(admin, finish):
    finish("etl", "failing", fail=True)

    families = text_string_to_metric_families(admin.send("GET", "/metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    assert samples["windward_run_duration_seconds_count", "etl", "failed"] == 1
    assert samples["windward_task_duration_seconds_count", "etl", "upstream_failed"] == 2
    assert samples["windward_pool_slots", "default_pool"] == 128


def test_health_fails_while_nothing_can_be_written_though_the_scheduler_is_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "WRITE_TIMEOUT", 0)
    server = SimpleNamespace(heartbeat=time.monotonic(), scheduler_error=None, disks=ROOMY)

    with Store.open(Settings(tmp_path)) as store:

        def status():
            return get_health(AppState(Settings(tmp_path), store, server), Response()).metadatabase.status

        with store.write():
            assert status() == "unhealthy"
        assert status() == "healthy"
