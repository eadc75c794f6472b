"""The history of a task loop that Airflow 3.4 ran."""

import shutil

import pytest

from windward.model.loops import Position
from windward.model.plans import Selection
from windward.model.records import TaskKey
from windward.protocol import values
from windward.protocol.commands import ClearTaskInstances
from windward.queries import lookups
from windward.queries.formatting import task_name
from windward.store import airflow_imports, runs, state_stores, xcoms

from integration.airflow_import.recorded_homes import HERE
from support import databases

DAG_FILE = HERE / "loop_dags" / "refine.py"
FIRST_GATE = "work.is_enough", Position(1).stored_index
WHOLE_RUN = [
    *("report", "start"),
    *(f"work.double#{number}[{index}]" for number in (1, 2, 3) for index in range(number)),
    *(f"work.{name}#{number}" for name in ("guess", "is_enough") for number in (1, 2, 3)),
]


def loop_case(make_case, edit=lambda source: source, name="3.4.1-sqlite"):
    case = make_case(name, "loops", files=False)
    (folder := case.airflow.path / "dags").mkdir()
    (folder / "refine.py").write_text(edit(DAG_FILE.read_text()))
    return case


def contents(case, run_id):
    """Return a run, and its task instances by name."""
    run = case.windward.query(runs.by_run_id, "refine", run_id)
    tasks, _ = case.windward.query(airflow_imports.run_contents, run.id)
    return run, {task_name(task): task for task in tasks}


def places(case, run_id):
    """Return what each iteration has pushed about its trajectory."""
    keys = [task.key for name, task in sorted(contents(case, run_id)[1].items()) if name.startswith("work.guess")]
    return [values.decode(case.windward.query(xcoms.get, key, "place").value) for key in keys]


@pytest.mark.parametrize("home", ["3.4.1-sqlite", pytest.param("3.4.1-postgres", marks=databases.POSTGRES.marks)])
def test_iterations_come_with_their_tries_values_and_logs(make_case, home):
    case = loop_case(make_case, name=home)
    windward, logs = case.windward, case.airflow.path / "logs"
    names = (HERE / "homes" / home / "loop_logs.txt").read_text().split()
    for name in names:
        (logs / name).parent.mkdir(parents=True, exist_ok=True)

    report = case.run()

    run, tasks = contents(case, "whole")
    assert sorted(tasks) == WHOLE_RUN
    assert run.graph == windward.dag("refine").graph
    assert [tasks[f"work.guess#{number}"].try_number for number in (1, 2, 3)] == [1, 2, 1]
    assert [str(tasks[f"work.is_enough#{number}"].reason) for number in (2, 3)] == [
        "it started the next iteration",
        "it ended the loop",
    ]
    key = TaskKey(run.id, "work.double", Position(3, 2).stored_index)
    assert values.decode(windward.query(xcoms.get, key, "return_value").value) == 206
    assert windward.query(state_stores.get, tasks["work.guess#2"].key, "seen").value == b"2"
    sources = windward.query(
        lambda tx: tx.exec_driver_sql(f"SELECT map_index FROM asset_event WHERE run = {run.id}").all()
    )
    assert sorted(Position.of(index).iteration for [index] in sources) == [1, 2, 3]

    run, tasks = contents(case, "cleared")
    assert sorted(tasks) == [name for name in WHOLE_RUN if "#3" not in name]
    assert report.skipped["tries of loop iterations and map indexes that a clear has replaced"] == 10
    assert report.skipped["XComs of earlier tries"] > 0
    attempts = windward.query(lambda tx: tx.exec_driver_sql(f"SELECT log FROM attempt WHERE run = {run.id}").all())
    paths = {windward.query(airflow_imports.log_location, name) for [name] in attempts}
    replaced = ("/pass=2/", "/pass=3/")
    assert paths == {
        str(logs / name) for name in names if "=cleared" in name and not any(part in name for part in replaced)
    }


@pytest.mark.drill
def test_an_unfinished_loop_continues_from_its_iteration(make_case):
    case = loop_case(make_case)
    case.airflow.sql("UPDATE task_instance SET end_date = '2024-01-01' WHERE run_id = 'midway' AND state = 'failed'")
    case.run(cut_over=True)
    windward = case.windward
    assert not windward.settings.scheduler.batch_asset_events
    windward.environment["SIGNALS"] = str(case.airflow.path)

    windward.start()
    windward.wait(lambda: contents(case, "midway")[0].ended_at)

    run, tasks = contents(case, "midway")
    assert (run.state, sorted(tasks)) == ("success", WHOLE_RUN)
    ran = sorted((case.airflow.path / "ran.notes").read_text().splitlines())
    assert ran == [f"double midway {place}" for place in ("2 1", "3 0", "3 1", "3 2")]
    result = windward.query(xcoms.get, tasks["report"].key, "return_value").value
    assert values.decode(result) == [[101], [102, 102], [103, 103, 103]]

    # Airflow's run "cleared" shows what a loop knows about its restart.
    windward.send(ClearTaskInstances(Selection(dag_id="refine", run_ids=["midway"], tasks=[FIRST_GATE])))
    windward.wait(lambda: contents(case, "midway")[0].ended_at)
    assert places(case, "midway")[:2] == places(case, "cleared") == [[1, None, False], [2, 2, True]]
    assert places(case, "midway")[2] == [2, 2, True]


@pytest.mark.parametrize("change", ["a task is renamed", "the file is gone"])
def test_a_run_keeps_its_iterations_if_the_loop_has_changed(make_case, change):
    case = loop_case(make_case, lambda source: source.replace("double", "twice"))
    if change == "the file is gone":
        shutil.rmtree(case.airflow.path / "dags")

    report = case.run()

    run, tasks = contents(case, "whole")
    graph = case.windward.query(lookups.get_graph, run.graph)
    assert sorted(tasks) == WHOLE_RUN
    assert sorted(graph.loops["work.is_enough"]) == ["work.double", "work.guess", "work.is_enough"]
    assert list(graph.lengths) == ["work.double"]
    if change == "a task is renamed":
        assert contents(case, "midway")[0].state == "failed"
        assert any("the loops of its DAG have changed" in note for note in report.notes)
