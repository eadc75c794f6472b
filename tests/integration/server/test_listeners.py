"""Listeners on a real server: in tasks' processes, and for the event stream."""

import json
import signal

import pytest

from windward.store import events

from support import servers
from support.celery_workers import CeleryWorker, celery_settings
from support.instance import WindwardInstance

HEADER = """
import json, os, sys, time
from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin
from signals import note, pass_gate

def record(*words):
    note("calls", json.dumps(words, default=str))

class Plugin(AirflowPlugin):
    name = __name__
    listeners = [sys.modules[__name__]]
"""

AIRFLOW_3 = """
from airflow.models import TaskInstance

def about(ti):
    return ti.task_id, ti.try_number, ti.state.value, "stored" if isinstance(ti, TaskInstance) else "own process"

@hookimpl
def on_task_instance_running(previous_state, task_instance):
    record("running", *about(task_instance), previous_state.value, getattr(task_instance.task, "bash_command", None))

@hookimpl
def on_task_instance_success(task_instance):
    record("success", *about(task_instance))

@hookimpl
def on_task_instance_skipped(task_instance):
    record("skipped", *about(task_instance))

@hookimpl
def on_task_instance_failed(previous_state, task_instance, error):
    record("failed", *about(task_instance), task_instance.task.task_type, type(error).__name__, error)

@hookimpl
def on_dag_run_running(dag_run, msg):
    record("run", dag_run.dag_id, dag_run.state.value, msg, dag_run.clear_number, dag_run.end_date)

@hookimpl
def on_dag_run_success(dag_run, msg):
    dag = dag_run.dag
    edges = {task.task_id: sorted(task.downstream_task_ids) for task in dag.tasks}
    record("run", dag_run.dag_id, "success", msg, dag_run.conf, sorted(dag.tags), dag.default_args, edges)

@hookimpl
def on_dag_run_failed(dag_run, msg):
    record("run", dag_run.dag_id, "failed", msg, [ti.task_id for ti in dag_run.get_task_instances(state=["failed"])])

@hookimpl
def on_asset_created(asset):
    record("asset", "created", asset.uri, asset.extra)

@hookimpl
def on_asset_alias_created(asset_alias):
    record("asset", "alias", asset_alias.name)

@hookimpl
def on_asset_event_emitted(asset_event):
    record("asset", "event", asset_event.asset.uri, asset_event.source_task_id)

@hookimpl
def on_new_dag_import_error(filename, stacktrace):
    record("import", "new", os.path.basename(filename), stacktrace.splitlines()[-1])

@hookimpl
def on_existing_dag_import_error(filename):
    record("import", "existing", os.path.basename(filename))
"""

AIRFLOW_2 = """
@hookimpl
def on_task_instance_failed(previous_state, task_instance, error, session):
    record("old", task_instance.task_id)

@hookimpl
def on_dataset_changed(dataset):
    record("old", dataset.uri, dataset.extra)
"""

DAGS = """
from airflow.sdk import AssetAlias, TaskGroup
from airflow.exceptions import AirflowSkipException

with DAG("good", tags=["x"], default_args={"owner": "ada", "env": {"TOKEN": "t"}}):
    outlets = [Asset("s3://b/k", extra={"e": 1}), AssetAlias("any")]
    with TaskGroup("g"):
        @task
        def skips(): raise AirflowSkipException
        last = skips()
    BashOperator(task_id="a", bash_command="echo {{ dag.dag_id }}", outlets=outlets) >> last

with DAG("bad"):
    @task(retries=1, retry_delay=timedelta(0))
    def fails(): raise ValueError("boom")
    @task(trigger_rule="all_done")
    def killed(): os.kill(os.getpid(), 9)
    fails() >> killed()

with DAG("waits"):
    task(pass_gate, task_id="stuck")("never")
"""

ONE_TASK = 'with DAG("d"): task(lambda: print("ran", os.environ.get("FROM_PLUGIN")), task_id="t")()'


def write_plugin(windward, name, code):
    windward.write(f"../plugins/{name}.py", HEADER + code)


def calls(windward, *start):
    recorded = map(json.loads, windward.notes("calls"))
    return [call[len(start) :] for call in recorded if tuple(call[: len(start)]) == start]


def wait_for_calls(windward, count, *start):
    windward.wait(lambda: len(calls(windward, *start)) >= count, f"for {count} calls of {start}")
    return calls(windward, *start)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("listeners")) as windward:
        write_plugin(windward, "three", AIRFLOW_3)
        write_plugin(windward, "two", AIRFLOW_2)
        windward.write_dag("dags.py", DAGS)
        yield windward.start()


def test_listeners_follow_a_run_its_tasks_and_its_assets(server):
    server.run("dags", "trigger", "good", "--conf", '{"k": "값"}')

    assert wait_for_calls(server, 2, "run", "good") == [
        ["running", "started", 0, None],
        ["success", "success", {"k": "값"}, ["x"], {"owner": "ada"}, {"a": ["g.skips"], "g.skips": []}],
    ]
    assert calls(server, "running", "a") == [[1, "running", "own process", "queued", "echo good"]]
    assert wait_for_calls(server, 1, "success") == [["a", 1, "success", "own process"]]
    assert wait_for_calls(server, 1, "skipped") == [["g.skips", 1, "skipped", "own process"]]
    assert calls(server, "asset") == [["created", "s3://b/k", {"e": 1}], ["alias", "any"], ["event", "s3://b/k", "a"]]
    assert calls(server, "old", "s3://b/k") == [[{"e": 1}]]

    server.run("tasks", "clear", "good", "--yes")
    assert wait_for_calls(server, 2, "run", "good", "running")[1] == ["started", 1, None]


def test_each_failed_attempt_is_reported_once_even_if_its_process_dies(server):
    server.run("dags", "trigger", "bad")

    assert wait_for_calls(server, 1, "run", "bad", "failed") == [["task_failure", ["fails", "killed"]]]
    assert wait_for_calls(server, 2, "failed", "fails") == [
        [1, "up_for_retry", "own process", "_PythonDecoratedOperator", "ValueError", "boom"],
        [2, "failed", "own process", "_PythonDecoratedOperator", "ValueError", "boom"],
    ]
    [(*killed, error)] = calls(server, "failed", "killed")
    assert killed == [1, "failed", "stored", "_PythonDecoratedOperator", "str"]
    assert "signal 9" in error
    assert len(wait_for_calls(server, 2, "old", "fails")) == 2


def test_a_mark_is_reported_for_the_task_and_its_run(server):
    server.run("dags", "trigger", "waits", "--run-id", "r")
    wait_for_calls(server, 1, "running", "stuck")

    server.run("dags", "mark", "waits", "failed", "--run", "r", "--yes")

    assert wait_for_calls(server, 1, "run", "waits", "failed") == [["it was marked failed", ["stuck"]]]
    assert [call[:3] for call in calls(server, "failed", "stuck")] == [[1, "failed", "stored"]]


def test_an_import_error_is_new_once(server):
    server.write_dag("broken.py", 'raise ValueError("first")')
    wait_for_calls(server, 1, "import", "new")
    server.write_dag("broken.py", 'raise ValueError("second")')

    assert wait_for_calls(server, 1, "import", "existing")[0] == ["broken.py"]
    assert calls(server, "import", "new") == [["broken.py", "ValueError: first"]]


def test_the_plugins_command_lists_parts_and_errors(windward):
    write_plugin(windward, "typo", "@hookimpl\ndef on_dag_run_sucess(dag_run): pass\n")
    write_plugin(windward, "wrong", "@hookimpl\ndef on_dag_run_failed(run): pass\n")

    typo, wrong = windward.rows("plugins", status=1)

    assert (typo["name"], typo["source"], typo["listeners"]) == ("typo", "typo.py", ["typo"])
    assert "Did you mean 'on_dag_run_success'" in typo["note"]
    assert "on_dag_run_failed takes 'run'. Use any of: dag_run, msg" in wrong["note"]


FAULTY = """
@hookimpl
def on_task_instance_running():
    time.sleep(600)

@hookimpl
def on_task_instance_success():
    sys.exit(1)

@hookimpl
def on_dag_run_running(dag_run):
    if dag_run.run_id == "dies":
        os._exit(7)
    raise KeyError("no such key")
"""
REPAIRED = """
if "windward_dag" not in __name__:
    note("inspected")
    pass_gate("import")

@hookimpl
def on_dag_run_running(dag_run):
    record("started", dag_run.run_id)
"""
ON_END = "@hookimpl\ndef on_dag_run_success(dag_run):\n    pass_gate('listener')\n    record('ended', dag_run.run_id)\n"


def test_a_listener_that_raises_hangs_or_dies_is_reported_and_harms_nothing_else(windward):
    windward.environment["WINDWARD__CORE__LISTENER_TIMEOUT"] = "1"
    write_plugin(windward, "faulty", FAULTY)
    write_plugin(windward, "sound", ON_END)
    windward.write("../plugins/side_effect.py", 'import os\nos.environ["FROM_PLUGIN"] = "yes"\n')
    windward.write_dag("d.py", ONE_TASK)
    windward.open_gate("listener")
    windward.start().run("dags", "trigger", "d", "--run-id", "dies")
    windward.wait_for_runs("d")
    windward.run("dags", "trigger", "d", "--run-id", "next")

    assert wait_for_calls(windward, 2, "ended") == [["dies"], ["next"]]
    assert [run.state for run in windward.runs("d")] == ["success", "success"]
    log = windward.log("d", "t", "dies")
    assert "faulty.on_task_instance_running failed: TimeoutError" in log
    assert "raise [core] listener_timeout" in log
    assert "ran yes" in log
    assert "faulty.on_task_instance_success failed" in log
    windward.wait_for_output("faulty.on_dag_run_running failed: KeyError")
    assert "keep dying on the event RunChanged of run dies of d" in windward.output


def test_an_event_outlasts_a_crash_of_the_server_and_is_then_pruned(windward):
    write_plugin(
        windward, "sound", ON_END + "@hookimpl\ndef before_stopping(component): record(type(component).__name__)"
    )
    windward.write_dag("d.py", ONE_TASK)
    windward.start().run("dags", "trigger", "d", "--run-id", "r")
    windward.wait_for_runs("d")
    workers = windward.local_workers()

    windward.stop(signal.SIGKILL)
    windward.wait(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
    windward.open_gate("listener")
    windward.start()

    assert wait_for_calls(windward, 1, "ended") == [["r"]]
    windward.stop()
    assert calls(windward, "Job") == [[]]
    assert windward.query(events.last_id) == 0


def test_a_new_listener_needs_no_restart_and_none_stores_no_events(windward):
    windward.write_dag("d.py", ONE_TASK)
    windward.open_gate("listener")
    windward.start().run("dags", "trigger", "d", "--run-id", "before")
    windward.wait_for_runs("d")
    assert windward.query(events.last_id) == 0

    write_plugin(windward, "sound", ON_END + "@hookimpl\ndef on_starting(component): record(type(component).__name__)")
    wait_for_calls(windward, 1, "Job")
    windward.run("dags", "trigger", "d", "--run-id", "after")

    assert wait_for_calls(windward, 1, "ended") == [["after"]]


def test_a_repaired_plugin_gets_the_events_of_a_run_that_starts_while_it_loads(windward):
    windward.write("../plugins/sound.py", HEADER + "syntax error")
    windward.write_dag("d.py", ONE_TASK)
    windward.open_gate("listener")
    windward.start().wait_for_output("does not load in full")

    write_plugin(windward, "sound", REPAIRED + ON_END)
    windward.wait(lambda: windward.notes("inspected"))
    windward.run("dags", "trigger", "d", "--run-id", "r")
    windward.wait(lambda: [run for run in windward.runs("d") if run.started_at])
    windward.open_gate("import")

    assert wait_for_calls(windward, 1, "ended") == [["r"]]
    assert calls(windward, "started") == [["r"]]


@pytest.mark.drill
def test_a_plugin_that_hangs_keeps_no_task_from_the_macros_of_another(windward):
    windward.environment["WINDWARD__CORE__DAGBAG_IMPORT_TIMEOUT"] = "8"
    write_plugin(windward, "hangs", "pass_gate('never')")
    write_plugin(windward, "text", "Plugin.macros = [str.upper]")
    windward.write_dag(
        "d.py", 'with DAG("d"): BashOperator(task_id="t", bash_command="{{ macros.text.upper(\'a=1\') }}")'
    )
    windward.start().wait_for_output("hangs.py does not load in full")

    windward.run("dags", "trigger", "d")

    assert windward.wait_for_runs("d")[0].state == "success"
    assert "hangs.py is skipped" in windward.run("dags", "test", "d").stdout


@pytest.mark.drill
def test_a_celery_worker_calls_the_task_listeners_and_the_leader_the_others(tmp_path):
    with servers.redis() as broker, WindwardInstance(tmp_path, **celery_settings(broker)) as windward:
        on_task = "@hookimpl\ndef on_task_instance_success(): record('task', os.environ['WORKER'])\n"
        write_plugin(windward, "sound", ON_END + on_task)
        windward.write_dag("d.py", ONE_TASK)
        windward.open_gate("listener")
        with CeleryWorker(windward.start(), "remote"):
            windward.run("dags", "trigger", "d", "--run-id", "r")

            assert wait_for_calls(windward, 1, "task") == [["remote"]]
            assert wait_for_calls(windward, 1, "ended") == [["r"]]


def test_dags_test_calls_the_listeners(windward):
    write_plugin(windward, "three", AIRFLOW_3)
    windward.write_dag("dags.py", DAGS)

    windward.run("dags", "test", "good")

    hooks = [call[0] for call in calls(windward) if call[0] != "asset"]
    assert hooks == ["run", "running", "success", "running", "skipped", "run"]
