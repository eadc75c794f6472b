"""A bad file, a damaged row or a deploy under way harms only its own DAG, and only until it is put right."""

import contextlib
import sqlite3

import pytest
import sqlalchemy as sa

from windward.model.records import Callback
from windward.protocol.commands import TriggerDagRun
from windward.queries import lookups
from windward.store.db import records, schema

from support import databases
from support.fake_clock import FakeClock
from support.instance import WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("bad_dags")]

ONCE = "schedule='@once', start_date=datetime(2024, 1, 1)"


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("bad_dags")) as instance:
        instance.write_dag("good.py", plain("good"))
        yield instance.start()


def plain(dag_id):
    return f"with DAG({dag_id!r}): task(lambda: None, task_id='work')()\n"


def chain(dag_id, *later, word="old"):
    """Its first task waits at the gate of its name."""
    lines = [f"with DAG({dag_id!r}, {ONCE}):"]
    lines += [f"last = task(lambda: (note('{dag_id}', 'first'), pass_gate('{dag_id}')), task_id='first')()"]
    lines += [f"last = last >> task(lambda: note('{dag_id}', '{each} {word}'), task_id='{each}')()" for each in later]
    return "\n    ".join(lines) + "\n"


def begin(windward, dag_id, *later):
    path = windward.write_dag(f"{dag_id}.py", chain(dag_id, *later))
    windward.wait(lambda: windward.notes(dag_id))
    return path


def runs_well(windward, dag_id):
    before = len(windward.runs(dag_id))
    windward.send(TriggerDagRun(dag_id=dag_id))
    return windward.wait_for_runs(dag_id, before + 1)[-1].state == "success"


def states(windward, dag_id):
    return {task_id: task.state for task_id, task in windward.tasks(dag_id).items()}


def reason_for_waiting(windward, dag_id, task_id):
    def reason():
        found = windward.tasks(dag_id)[task_id].reason
        return found and found.code == "no_code" and str(found)

    return windward.wait(reason, f"for {task_id} to lack its code")


@pytest.mark.parametrize(
    ("name", "fault", "says"),
    [
        ("raises", "raise ValueError('no calendar')", "no calendar"),
        ("exits", "sys.exit(0)", "exit"),
        ("dies", "os._exit(1)", "exited with status 1"),
    ],
)
def test_a_timetable_that_fails_sets_its_dag_aside_until_the_file_is_fixed(windward, name, fault, says):
    body = f"""
        from airflow.timetables.base import DagRunInfo, Timetable

        class Own(Timetable):
            def next_dagrun_info(self, *, last_automated_data_interval, restriction):
                FAULT
                return None if last_automated_data_interval else DagRunInfo.exact(restriction.earliest)

        with DAG({name!r}, schedule=Own(), start_date=datetime(2024, 1, 1)):
            EmptyOperator(task_id="work")
    """
    windward.write_dag(f"{name}.py", body.replace("FAULT", fault))
    assert says in windward.wait(lambda: (dag := windward.dag(name)) and dag.problem)
    assert runs_well(windward, "good")

    windward.write_dag(f"{name}.py", body.replace("FAULT", "pass"))

    assert windward.wait_for_runs(name)[0].state == "success"


def test_an_id_that_nested_groups_make_too_long_is_an_import_error(windward):
    body = """
        from airflow.sdk import TaskGroup
        with DAG("nested"), TaskGroup("a" * 100), TaskGroup("b" * 100):
            EmptyOperator(task_id="c" * LENGTH)
    """
    windward.write_dag("nested.py", body.replace("LENGTH", "49"))
    assert "250" in str(windward.wait(lambda: windward.import_errors().get("nested.py")))
    assert windward.dag("nested") is None

    windward.write_dag("nested.py", body.replace("LENGTH", "48"))

    assert runs_well(windward, "nested")
    assert [len(task_id) for task_id in windward.tasks("nested")] == [250]


def test_the_tasks_of_a_deleted_file_say_why_they_wait_and_go_on_when_it_is_back(windward):
    body = f"with DAG('deleted', {ONCE}, max_active_tasks=1):\n"
    body += "    task(lambda n: (note('deleted'), pass_gate('deleted')), task_id='each').expand(n=[0, 1, 2])"
    path = windward.write_dag("deleted.py", body)
    windward.wait(lambda: windward.notes("deleted"))

    path.unlink()
    windward.open_gate("deleted")

    windward.wait(lambda: "deleted.py is gone" in reason_for_waiting(windward, "deleted", "each"))
    assert runs_well(windward, "good")
    windward.write_dag("deleted.py", body)
    assert windward.wait_for_runs("deleted")[0].state == "success"
    assert len(windward.notes("deleted")) == 3


def test_a_run_keeps_its_graph_and_each_attempt_takes_the_code_that_is_there(windward):
    begin(windward, "edited", "kept", "dropped")

    windward.write_dag("edited.py", chain("edited", "kept", "added", word="new"))
    windward.open_gate("edited")

    windward.wait_for_runs("edited")
    assert states(windward, "edited") == {"first": "success", "kept": "success", "dropped": "failed"}
    assert windward.notes("edited") == ["first", "kept new"]
    assert "no longer has task 'dropped'" in str(windward.attempts("edited", "dropped")[-1].failure)
    used = [windward.attempts("edited", task_id)[-1].code_version for task_id in ("first", "kept")]
    windward.wait(
        lambda: [each.version for each in windward.query(lookups.versions_by_dag, ["edited"])["edited"]] == used
    )


@pytest.mark.parametrize("reader", ["load", "task"])
def test_a_half_written_file_that_is_valid_python_loses_no_task(windward, reader):
    """The half writes the rest when it is run, so that this reader gets it and is then proved wrong."""
    name = f"half_for_{reader}"
    path = begin(windward, name, "second")
    whole = path.read_text()
    finish = f"Path(__file__).write_text({whole!r}), note('{name}_was_read')"
    only_if = "'WINDWARD_JOB' in os.environ" if reader == "task" else "True"

    windward.write_dag(path.name, f"{chain(name)}if {only_if}: {finish}")
    if reader == "task":
        windward.open_gate(name)
    windward.wait(lambda: windward.notes(f"{name}_was_read"))
    windward.open_gate(name)

    assert runs_well(windward, name)
    for run in windward.wait_for_runs(name, 2):
        assert (run.state, [*windward.tasks(name, run.run_id)]) == ("success", ["first", "second"])
    if reader == "load":
        assert len(windward.query(lookups.versions_by_dag, [name])[name]) == 1


def test_a_callback_whose_file_is_being_written_stays_pending(windward):
    body = f"""
        if "WINDWARD_JOB" in os.environ and not Path(os.environ["SIGNALS"], "missed.notes").exists():
            note("missed")
            raise SyntaxError("unexpected end of file")

        with DAG("owed", {ONCE}, on_success_callback=lambda context: note("owed")):
            EmptyOperator(task_id="work")
    """
    windward.write_dag("owed.py", body)

    windward.wait(lambda: windward.notes("owed"))

    assert windward.notes("missed") == windward.notes("owed") == [""]


def test_a_callback_that_can_never_start_is_dropped_with_a_message(windward):
    body = f"""
        assert "WINDWARD_JOB" not in os.environ, "only a load gets further"
        with DAG("hopeless", {ONCE}, on_success_callback=print):
            EmptyOperator(task_id="work")
    """
    windward.write_dag("hopeless.py", body)

    windward.wait_for_output("only a load gets further")

    assert windward.query(records.fetch, Callback) == []


def test_a_folder_that_is_empty_for_a_minute_loses_nothing(tmp_path):
    clock = FakeClock(tmp_path / "clock")
    with WindwardInstance(tmp_path, **clock.environment) as windward:
        begin(windward.start(), "deployed", "second")

        windward.folder.rename(tmp_path / "release")
        windward.folder.mkdir()
        windward.wait(windward.import_errors)
        windward.open_gate("deployed")
        assert "does not load" in reason_for_waiting(windward, "deployed", "second")
        clock.let_pass(60)
        assert "The run waits" in windward.run("dags", "trigger", "deployed").stderr
        assert not windward.dag("deployed").removed_at
        (tmp_path / "release").rename(windward.folder)

        assert [run.state for run in windward.wait_for_runs("deployed", 2)] == ["success"] * 2


@databases.sqlite_only
def test_a_stored_dag_that_cannot_be_decoded_is_set_aside_until_its_file_parses(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("good.py", plain("good"))
        slow = "if Path(os.environ['SIGNALS'], 'damaged.open').exists(): pass_gate('load')\n"
        windward.write_dag("damaged.py", slow + plain("spec") + plain("graph").replace("work", "other"))
        windward.start().wait(lambda: windward.dag("graph"))
        windward.stop()
        with contextlib.closing(sqlite3.connect(windward.home / "windward.db")) as database, database:
            database.execute("UPDATE dag SET spec = '[' WHERE dag_id = 'spec'")
            database.execute("UPDATE graph SET spec = '[' WHERE digest = ?", [windward.dag("graph").graph])
        windward.open_gate("damaged")

        assert runs_well(windward.start(), "good")
        assert "cannot be read" in windward.dag("spec").problem
        windward.open_gate("load")

        assert [runs_well(windward, dag_id) for dag_id in ("spec", "graph")] == [True, True]
        assert "Traceback" not in windward.output


@pytest.mark.parametrize("loads", [100, pytest.param(1000, marks=pytest.mark.soak)])
def test_a_start_date_of_now_stores_no_more_after_many_parses_than_after_one(tmp_path, loads):
    body = """
        note("loads")
        with DAG("restless", schedule="@daily", start_date=datetime.now(), default_args={"start_date": datetime.now()}):
            BashOperator(task_id="work", bash_command=f"echo {datetime.now()}")
    """
    tables = (schema.dag, schema.graph, schema.dag_version, schema.code_version)
    with WindwardInstance(tmp_path, WINDWARD__SCHEDULER__DAG_DIR_LIST_INTERVAL="0.001") as windward:
        windward.write_dag("restless.py", body)
        windward.start().wait(lambda: len(windward.notes("loads")) > loads)

        counts = [windward.query(sa.Connection.scalar, sa.select(sa.func.count()).select_from(each)) for each in tables]

    assert counts == [1] * len(tables)
