"""Who may replace a stored value that cannot be read: the scheduler and `db repair`, but no reader."""

import pytest
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.protocol.commands import RepairRows
from windward.protocol.task_api import FindRuns
from windward.queries.task_api import answer
from windward.sdk.definitions.dag import DAG
from windward.store import runs
from windward.store.db import schema
from windward.store.db.database import DamagedRowError

from support.databases import URL_VARIABLE
from support.instance import WindwardInstance
from support.sample_rows import add
from support.simulation import work


@pytest.fixture
def damaged(sim):
    """The key of a run whose first task is running, and whose conf is then damaged."""
    with DAG("d") as dag:
        work("first") >> work("second")
    sim.trigger(dag)
    with sim.store.write() as tx:
        tx.exec_driver_sql("UPDATE run SET conf = 'nonsense'")
        return tx.scalar(sa.select(schema.run.c.id))


def stored(store, column):
    with store.read() as tx:
        return tx.scalars(sa.select(column)).all()


def test_reading_a_damaged_row_raises_and_the_run_continues(sim, damaged):
    with pytest.raises(DamagedRowError, match="windward db repair"), sim.store.read() as tx:
        runs.list_runs(tx, "d")

    assert stored(sim.store, schema.run.c.state) == ["running"]
    sim.finish("first")
    sim.finish("second")
    assert stored(sim.store, schema.run.c.state) == ["success"]
    assert stored(sim.store, schema.set_aside.c.place) == []


def test_a_task_that_reads_a_damaged_row_gets_an_error_and_does_not_hang(sim, damaged):
    with pytest.raises(WindwardError, match="windward db repair"):
        answer(sim.store, FindRuns(dag_ids=["d"])).unwrap(list)


@pytest.mark.parametrize("by_command", [True, False])
def test_a_run_that_a_repair_fails_is_stopped_and_stays_failed(sim, damaged, by_command):
    [running] = sim.jobs
    if by_command:
        assert sim.ask(RepairRows([("run", "conf", (damaged,))])) == 1
    else:
        sim.restart()

    assert [stop.launch for stop in sim.stops] == [running.id]
    sim.finish("first")
    assert sim.jobs == []
    assert stored(sim.store, schema.run.c.state) == ["failed"]
    assert stored(sim.store, schema.set_aside.c.place) == [f"run.conf of row {damaged}"]


def test_with_no_server_only_db_repair_changes_a_damaged_row(tmp_path):
    with WindwardInstance(tmp_path, **{URL_VARIABLE: ""}) as windward:
        with windward.store.write() as tx:
            add(tx, schema.dag_file, id="file")
            tx.exec_driver_sql("UPDATE dag_file SET sources = '[1'")

        assert "windward db repair" in windward.error_of("variables", "set", "a", "b")
        assert windward.run("db", "repair", "--dry-run").stdout == "dag_file.sources of row file\n"
        assert stored(windward.store, schema.set_aside.c.place) == []

        assert "Replaced 1 value" in windward.run("db", "repair", "--yes").stdout
        assert stored(windward.store, schema.dag_file.c.sources) == [[]]
        assert stored(windward.store, schema.audit.c.event) == ["repair_rows"]
