"""Which of a task's reads run in the server's event loop."""

import asyncio
import threading

import pytest
from msgspec.structs import replace

from windward import DAG
from windward.model.records import TaskKey
from windward.protocol.task_api import CountXComs, FindRuns, FindTasks, GetVariable, GetXComs, ListXComs
from windward.queries.task_api import answer
from windward.secrets.masking import Masker
from windward.server.xcom_storage import XComStorage
from windward.store import xcoms

from support.simulation import work
from support.statements import recorded_statements

PULL = GetXComs(dag_id="d", run_id="r", task_ids=["one"], key="k")
SMALL = [
    GetVariable("missing"),
    PULL,
    replace(PULL, key="missing"),
    replace(PULL, task_ids=[]),
    replace(PULL, task_ids=["few", "one", "few"]),
    replace(PULL, task_ids=["one", "few"], newest_only=True),
    replace(PULL, task_ids=["many"], map_indexes=[7, 3, 7, 1000]),
]
LARGE = [
    FindRuns(),
    FindTasks(FindRuns()),
    ListXComs(runs=FindRuns(), task_ids=None, key=None, map_indexes=None, limit=None),
    CountXComs(PULL),
    replace(PULL, task_ids=None),
    replace(PULL, key=None),
    replace(PULL, task_ids=["many"], map_indexes=list(range(50))),
    replace(PULL, task_ids=["many"], position=40),
]


@pytest.fixture
def read(sim):
    """A function that answers a query, and returns the SELECTs of the loop and whether the loop did all the work."""
    with DAG("d", schedule=None) as dag:
        work("one")
    sim.trigger(dag, run_id="r")
    instances = [("one", -1), *(("few", index) for index in (1, 2, 0)), *(("many", index) for index in range(50))]
    run = sim.runs(dag)[0]
    with sim.store.write() as tx:
        for serial, instance in enumerate(instances):
            xcoms.put(tx, TaskKey(run.id, *instance), "k", b"1" * (1 + 500 * serial), serial, sim.now)

    def read(query, **options):
        with recorded_statements(sim.store) as statements:
            reply = asyncio.run(XComStorage(sim.store, sim.settings, Masker(), **options).answer(query))
        assert reply.error is None
        assert reply == answer(sim.store, query)
        assert statements
        in_loop = [statement for statement in statements if statement.thread is threading.current_thread()]
        return [statement.sql for statement in in_loop if statement.sql.startswith("SELECT")], in_loop == statements

    return read


def test_a_read_by_key_needs_no_thread(read):
    assert [query for query in SMALL if not read(query)[1]] == []


def test_a_read_that_may_be_large_runs_in_a_thread(read):
    assert [query for query in LARGE if read(query)[0]] == []


def test_a_pull_moves_to_a_thread_when_it_finds_many_xcoms(read):
    [probe], only_in_loop = read(replace(PULL, task_ids=["many"]))

    assert "LIMIT" in probe
    assert not only_in_loop


def test_every_read_can_be_kept_out_of_the_loop(read):
    queries = [*SMALL, *LARGE, replace(PULL, item=0)]

    assert [query for query in queries if read(query, reads_in_loop=False)[0]] == []
