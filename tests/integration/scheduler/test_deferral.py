"""Deferral, sensors and a user's own timetable, under a real server."""

import signal
import textwrap

import pytest

from support.instance import WindwardInstance

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("waiting")]

TRIGGERS = """
import asyncio, os, time
from airflow.sdk import BaseOperator, Variable
from airflow.triggers.base import BaseTrigger, TriggerEvent

class Gate(BaseTrigger):
    def __init__(self, how):
        self.how = how

    def serialize(self):
        return "gates.Gate", {"how": self.how}

    async def run(self):
        print(f"{self.how} sees", await asyncio.to_thread(Variable.get, "api_key"))
        if self.how == "blocks":
            time.sleep(3600)
        if self.how == "crashes":
            os._exit(3)
        while self.how == "waits" and not os.path.exists(os.environ["WINDWARD_HOME"] + "/open"):
            await asyncio.sleep(0.05)
        yield TriggerEvent(self.how)

class Deferring(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Gate(self.task_id), method_name="done")

    def done(self, context, event):
        print("resumed with", event)
"""
HEADER = "from datetime import datetime\nfrom airflow.sdk import DAG, task\nfrom gates import Deferring\n"
ONCE = "start_date=datetime(2024, 1, 1), schedule='@once'"


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path) as instance:
        instance.write("gates.py", TRIGGERS)
        instance.run("variables", "set", "api_key", "swordfish")
        yield instance


def state_of(windward, dag_id, task_id):
    return windward.runs(dag_id) and windward.tasks(dag_id)[task_id].state


def test_a_deferred_task_survives_a_kill_and_resumes_in_the_same_try(windward):
    windward.write("d.py", f"{HEADER}with DAG('d', {ONCE}):\n    Deferring(task_id='waits')")
    windward.start().wait(lambda: state_of(windward, "d", "waits") == "deferred")

    windward.stop(signal.SIGKILL)
    windward.start()
    (windward.home / "open").touch()

    assert windward.wait_for_runs("d")[0].state == "success"
    assert windward.tasks("d")["waits"].try_number == 1
    assert all(text in windward.log("d", "waits") for text in ("waits sees ***", "resumed with waits"))


def test_triggers_run_when_their_file_reads_a_variable_as_it_loads(windward):
    top = "from airflow.sdk import Variable\nassert Variable.get('api_key') == 'swordfish'\n"
    tasks = "Deferring(task_id='first'), Deferring(task_id='second')"
    windward.write("d.py", f"{HEADER}{top}with DAG('d', {ONCE}):\n    {tasks}")

    assert windward.start().wait_for_runs("d")[0].state == "success"
    assert "first sees ***" in windward.log("d", "first")


def test_a_trigger_that_blocks_or_crashes_harms_no_other(windward):
    windward.write(
        "a.py", f"{HEADER}with DAG('a', {ONCE}):\n    Deferring(task_id='blocks'), Deferring(task_id='waits')"
    )
    windward.write(
        "b.py", f"{HEADER}with DAG('b', {ONCE}):\n    Deferring(task_id='crashes'), Deferring(task_id='waits')"
    )
    windward.start().wait(lambda: state_of(windward, "b", "crashes") == "failed")
    windward.wait(lambda: "gates.Gate is blocking its event loop" in windward.log("a", "blocks"))

    (windward.home / "open").touch()

    windward.wait(lambda: [state_of(windward, dag_id, "waits") for dag_id in "ab"] == ["success"] * 2)
    assert "its process keeps dying" in windward.log("b", "crashes")


def test_an_approval_is_answered_from_the_command_line(windward):
    body = "from airflow.providers.standard.operators.hitl import HITLOperator\n"
    body += f"with DAG('d', {ONCE}):\n    task(lambda a: print(a['chosen_options']), task_id='next')"
    body += "(HITLOperator(task_id='ask', subject='Which?', options=['Tea', 'Coffee']).output)"
    windward.write("d.py", HEADER + body)
    windward.start().wait(lambda: state_of(windward, "d", "ask") == "awaiting_input")
    [question] = windward.rows("tasks", "questions")

    windward.run("tasks", "respond", "d", "ask", question["run_id"], "Coffee")

    assert windward.wait_for_runs("d")[0].state == "success"
    assert "['Coffee']" in windward.log("d", "next")


def test_why_tells_what_a_trigger_waits_for_and_what_made_a_sensor_skip(windward):
    body = """
        from airflow.providers.standard.triggers.file import FileTrigger
        from airflow.sdk import BaseOperator, Variable
        from airflow.exceptions import AirflowFailException

        class Waits(BaseOperator):
            def execute(self, context):
                self.defer(trigger=FileTrigger(f"/nowhere/{Variable.get('api_key')}.csv"), method_name="execute")

        def gives_up():
            raise AirflowFailException(f"{Variable.get('api_key')} was refused.")

        with DAG("d", start_date=datetime(2024, 1, 1), schedule="@once"):
            Waits(task_id="waits")
            task.sensor(lambda: False, task_id="late", timeout=0, poke_interval=0, soft_fail=True)()
            task.sensor(gives_up, soft_fail=True)()
    """
    windward.write("d.py", HEADER + textwrap.dedent(body))
    expected = {"waits": "deferred", "late": "skipped", "gives_up": "skipped"}
    windward.start().wait(lambda: all(state_of(windward, "d", name) == state for name, state in expected.items()))

    said = {name: " ".join(windward.run("why", "d", name).stdout.split()) for name in expected}

    assert "waits for its trigger, FileTrigger(filepath=/nowhere/***.csv)" in said["waits"]
    assert "not met within its timeout of 0 s. It is set to skip rather than fail" in said["late"]
    assert "it skipped itself: *** was refused" in said["gives_up"]


def test_a_watcher_starts_a_run_for_each_event_and_its_failing_neighbour_is_named(windward):
    flag = windward.root / "flag"
    body = f"""
        from airflow.providers.standard.triggers.file import FileDeleteTrigger
        from airflow.sdk import Asset, AssetWatcher

        class Broken(FileDeleteTrigger):
            async def run(self):
                raise OSError("no inbox")
                yield

        watchers = [AssetWatcher("flag", FileDeleteTrigger({str(flag)!r}, 0.05)), AssetWatcher("bad", Broken("x"))]
        with DAG("d", schedule=[Asset("inbox", watchers=watchers)]):
            task(lambda: None, task_id="a")()
    """
    windward.write("d.py", HEADER + textwrap.dedent(body))
    windward.start().wait_for_output("OSError: no inbox")
    assert "inbox comes from the watcher flag" in windward.run("why", "d").stdout

    for count in (1, 2):
        flag.touch()
        windward.wait(lambda count=count: [run.state for run in windward.runs("d")] == ["success"] * count)
        windward.stop(signal.SIGKILL)
        windward.start()
