"""PostgreSQL behind PgBouncer in transaction mode, where each transaction may get another session."""

import pytest
import sqlalchemy as sa

from windward.settings import load_settings
from windward.store.db import schema
from windward.store.db.database import Store

from support import databases, servers
from support.databases import URL_VARIABLE
from support.instance import WindwardInstance
from support.sample_rows import FAR_FUTURE, add
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("postgres")]

DAG = """
with DAG("d"):
    @task
    def make(number):
        print(f"made {number}")
        return "가" * 30_000

    @task
    def count(values):
        note("counted", sum(map(len, values)))

    count(make.expand(number=list(range(12))))
"""


@pytest.fixture(scope="module")
def pooler():
    with servers.pgbouncer(databases.server("postgres")) as pooled:
        yield pooled


@pytest.fixture
def url(pooler):
    return pooler.url("postgresql", sa.make_url(databases.fresh("postgres")).database)


def test_every_transaction_has_its_settings_and_prepares_nothing(url, empty_home, monkeypatch):
    monkeypatch.setenv(URL_VARIABLE, url)
    settings = "SELECT current_setting('jit'), current_setting('extra_float_digits')"
    with Store.open(load_settings()) as store:
        with store.write() as tx:
            add(tx, schema.account)

        # psycopg would prepare a statement at its sixth use.
        for begin in [store.read, store.write, store.write_unlocked] * 8:
            with begin() as tx:
                assert tx.scalar(sa.select(schema.account.c.created_at)) == FAR_FUTURE
                assert tx.exec_driver_sql("SELECT count(*) FROM pg_prepared_statements").scalar() == 0
                assert begin == store.write_unlocked or tx.exec_driver_sql(settings).one() == ("off", "3")


def test_a_server_runs_a_dag_and_is_backed_up_and_restored(url, tmp_path):
    with WindwardInstance(tmp_path, **{URL_VARIABLE: url}) as windward:
        windward.write_dag("d.py", DAG)
        admin = WebClient(windward.start(command="server"), create_user(windward, "ada", "Admin"))
        windward.run("dags", "trigger", "d", "--run-id", "one")

        assert [run.state for run in windward.wait_for_runs("d")] == ["success"]
        assert windward.notes("counted") == ["360000"]
        assert "made 7" in str(admin.get("dags/d/dagRuns/one/taskInstances/make/logs/1", map_index=7))
        assert "12 large XComs" in windward.run("db", "backup", tmp_path / "backup.db").stdout
        assert windward.stop() == 0
        assert "Traceback" not in windward.output

        windward.run("db", "restore", tmp_path / "backup.db", "--yes")
        assert len(windward.instances("d")) == 13
