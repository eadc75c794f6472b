from datetime import timedelta

import pytest
import sqlalchemy as sa

from windward import DAG
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.reasons import Failure
from windward.protocol.commands import SetPaused, SetPool
from windward.protocol.jobs import ParsedDag, ParseResult
from windward.scheduler.messages import FileParsed, FileRemoved
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SERVER
from windward.sdk.serialization import serialize_dag
from windward.store import dags
from windward.store.cluster import LeadershipLostError
from windward.store.db import schema

from support.simulation import START, work


def chain(*names, **options):
    with DAG("d", **{"schedule": None, **options}) as dag:
        for before, after in zip(tasks := [work(name) for name in names], tasks[1:], strict=False):
            before >> after
    return dag


def errors(sim):
    with sim.store.read() as tx:
        return {file.path: str(file.error) for file in dags.broken_files(tx)}


def test_a_run_keeps_its_graph_when_the_file_changes(sim):
    sim.load(dag := chain("a", "b"))
    sim.trigger(dag)

    sim.load(chain("a", "c"))
    sim.restart()
    sim.finish("a")
    sim.trigger(dag)

    assert (list(sim.states(dag, 0)), list(sim.states(dag, 1))) == (["a", "b"], ["a", "c"])


def test_tasks_wait_for_a_broken_file_and_go_on_when_it_is_fixed(sim):
    sim.load(dag := chain("a", "b"))
    sim.trigger(dag)

    sim.send(FileParsed(ParseResult(path="/dags/a.py", error=Failure("SyntaxError", "oops"))))
    sim.finish("a")
    assert sim.why(dag, "b") == "its file does not load (SyntaxError: oops)"

    sim.load(dag)
    assert (sim.launched, errors(sim)) == (["b"], {})


def test_the_second_file_with_a_dag_id_gets_an_error_that_names_both(sim):
    sim.load(chain("a"), path="/dags/first.py")

    sim.load(chain("b"), path="/dags/second.py")

    assert sim.dag("d").path == "/dags/first.py"
    assert "in /dags/second.py is already used in /dags/first.py" in errors(sim)["/dags/second.py"]


def test_a_renamed_file_keeps_its_dag_and_its_history(sim):
    sim.load(dag := chain("a"), path="/dags/old.py")
    sim.trigger(dag)

    sim.send(FileRemoved("/dags/old.py"))
    sim.load(dag, path="/dags/new.py")

    assert (sim.dag("d").path, sim.dag("d").problem, len(sim.runs(dag))) == ("/dags/new.py", None, 1)


def test_a_change_of_dialect_that_moves_dates_pauses_the_dag(sim):
    sim.load(dag := chain("a", start_date=START, schedule="@daily", catchup=False))

    dag.dialect = Dialect.THREE
    sim.load(dag)

    assert "from Airflow 2 to 3" in sim.dag("d").pause_reason
    assert len(sim.runs(dag)) == 1


def load_unmarked(sim, **options):
    """Load a file that is valid in both Airflows, from a folder with no other."""
    with DAG("d", **options) as dag:
        work("a")
    readings = {}
    for dag.dialect in Dialect:
        readings[dag.dialect] = serialize_dag(dag)
    sim.send(FileParsed(ParseResult(path="/dags/a.py", dags=[ParsedDag(dag_id="d", by_dialect=readings)])))
    return dag


@pytest.mark.parametrize(
    ("days_old", "options", "omitted"),
    [
        (366, {}, "schedule"),
        (366, {"catchup": False}, "schedule"),
        (366, {"schedule": "@daily"}, "catchup"),
        (366, {"schedule": "@daily", "catchup": True}, None),
        (366, {"schedule": "@daily", "catchup": False}, None),
        (366, {"schedule": None}, None),
        (366, {"schedule": "@once"}, None),
        (1, {"schedule": "@daily"}, None),
    ],
)
def test_a_new_dag_starts_paused_if_only_the_default_dialect_gives_it_more_runs(sim, days_old, options, omitted):
    dag = load_unmarked(sim, start_date=sim.now - timedelta(days=days_old), **options)

    stored = sim.dag("d")
    assert (stored.spec.dialect, stored.paused) == (Dialect.TWO, bool(omitted))
    if omitted:
        assert stored.pause_reason.startswith(f"it has no {omitted}=, so Airflow 2 makes runs")
        assert sim.runs(dag) == []


def test_a_stored_dag_is_not_paused_for_the_default_dialect(sim):
    old = sim.now - timedelta(days=366)
    load_unmarked(sim, start_date=old, schedule=None)

    load_unmarked(sim, start_date=old)

    assert (sim.dag("d").spec.dialect, sim.dag("d").paused) == (Dialect.TWO, False)


def test_a_task_that_gains_an_executor_that_is_not_configured_does_not_run(sim):
    sim.load(dag := chain("a", "b"))
    sim.trigger(dag)

    dag.get_task("b").executor = "CeleryExecutor"
    sim.load(dag)
    sim.finish("a")

    assert sim.launched == []
    assert "Task 'b' of DAG 'd' has executor='CeleryExecutor'" in errors(sim)["/dags/a.py"]


def test_a_moving_start_date_stores_one_graph(sim):
    for minute in range(20):
        sim.load(chain("a", start_date=START.replace(minute=minute)))

    with sim.store.read() as tx:
        assert tx.scalar(sa.select(sa.func.count()).select_from(schema.graph)) == 1


def test_a_damaged_spec_sets_only_its_dag_aside_until_the_next_parse(sim):
    sim.load(dag := chain("a"))
    with sim.store.write() as tx:
        tx.exec_driver_sql("UPDATE dag SET spec = '{\"dag_id\": 7}'")
    assert "cannot be read" in sim.dag("d").problem

    sim.restart()
    sim.trigger(dag)

    assert sim.launched == ["a"]


def test_an_unknown_dag_gets_a_suggestion(sim):
    sim.load(chain("a"))

    with pytest.raises(WindwardError, match=r"There is no DAG 'dd'\. Did you mean 'd'\?"):
        sim.ask(SetPaused(["dd"], paused=True))


def test_a_former_leader_can_commit_nothing(sim):
    Scheduler(sim.store, sim.settings, SERVER)

    with pytest.raises(LeadershipLostError):
        sim.ask(SetPool("db", 1))

    with sim.store.read() as tx:
        assert tx.execute(sa.select(schema.pool)).all() == []
