"""pip installs the next release over a running one."""

import shutil

import pytest

from windward import code_copy
from windward.model.version import VERSION
from windward.protocol.commands import TriggerDagRun

from support.installations import NEXT_TITLE, NEXT_VERSION, Installation, next_wheel, this_wheel
from support.instance import WindwardInstance
from support.resource_limits import SmallDisk
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("installations")]

RUNNING = """
import multiprocessing

def version():
    import windward
    return windward.__version__

with DAG("running"):
    @task
    def work():
        note("running", "began")
        pass_gate("installed")
        assert "windward.sdk.storage" not in sys.modules
        from airflow.sdk import ObjectStoragePath
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return [version(), pool.apply_async(version).get(60)]

    work()
"""
#: Its library gets a fork server of its own.
ADDED = """
import yaml, windward

with DAG("added"):
    @task
    def work():
        note("added", windward.__version__)
        return {}["total"]

    work()
"""


def copies(windward):
    return sorted(path.name.partition("-")[0] for path in (windward.home / code_copy.FOLDER).glob("*-*"))


@pytest.mark.parametrize("new_interpreter", ["False", "True"])
def test_a_server_and_all_that_it_starts_keep_their_version(tmp_path, new_interpreter):
    installed = Installation(tmp_path / "venv", this_wheel())
    settings = {"WINDWARD__CORE__EXECUTE_TASKS_NEW_PYTHON_INTERPRETER": new_interpreter}
    with WindwardInstance(tmp_path, command=installed.command, **settings) as windward:
        windward.write_dag("running.py", RUNNING)
        windward.start().send(TriggerDagRun(dag_id="running", run_id="one"))
        windward.wait(lambda: windward.notes("running"))

        installed.upgrade(next_wheel())
        windward.open_gate("installed")
        added = windward.write_dag("added.py", ADDED)
        windward.send(TriggerDagRun(dag_id="added", run_id="one"))

        assert windward.run("version").stdout == f"{NEXT_VERSION}\n"
        assert windward.wait_for_runs("running")[0].state == "success", windward.log("running", "work")
        admin = WebClient(windward, create_user(windward, "root", "Admin"))
        result = admin.get("dags/running/dagRuns/one/taskInstances/work/xcomEntries/return_value")
        assert result["value"] == [VERSION, VERSION]
        windward.wait_for_runs("added")
        assert windward.notes("added") == [VERSION]
        [attempt] = windward.attempts("added", "work")
        assert [frame.path for frame in attempt.failure.frames] == [str(added)]
        assert code_copy.FOLDER not in windward.log("added", "work")
        page = admin.send("GET", "/admin/workers")
        assert (page.status_code, NEXT_TITLE in page.text) == (200, False)
        assert "Traceback" not in windward.output


def test_a_copy_is_linked_repaired_and_deleted_once_it_is_not_used(tmp_path):
    installed = Installation(tmp_path / "venv", this_wheel())
    with WindwardInstance(tmp_path, command=installed.command) as windward:
        windward.start().stop()
        [package] = (windward.home / code_copy.FOLDER).glob("*/*/windward")
        assert (package / "client.py").samefile(installed.packages / "windward/client.py")
        shutil.rmtree(package / "runner")
        windward.write_dag("added.py", ADDED)
        windward.start().wait(lambda: windward.dag("added"))

        installed.upgrade(next_wheel())
        windward.error_of("standalone", "--port", 0)  # It makes its copy, and then finds the other server.
        assert copies(windward) == [VERSION, NEXT_VERSION]

        windward.stop()
        windward.wait(lambda: windward.start().stop() == 0 and copies(windward) == [NEXT_VERSION])


def test_a_home_on_another_disk_gets_a_real_copy_and_a_full_one_a_warning(tmp_path):
    installed = Installation(tmp_path / "venv", this_wheel())
    with (
        SmallDisk(tmp_path / "home", 400, inodes=5000),
        WindwardInstance(tmp_path, command=installed.command) as windward,
    ):
        windward.write_dag("added.py", ADDED)
        with SmallDisk(windward.home / code_copy.FOLDER, 1):
            windward.start().wait(lambda: windward.dag("added"))
            assert "cannot copy its code" in windward.output
            windward.stop()
        windward.start()

        shutil.rmtree(installed.packages / "windward")
        windward.send(TriggerDagRun(dag_id="added", run_id="one"))

        assert windward.wait(lambda: windward.notes("added")) == [VERSION]
