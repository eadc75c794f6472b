"""XCom backends on a real server. `REPORT` is what `dags test` of Airflow 2.11.2 and 3.4.1 gives for these files."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import pytest

from windward.model.plans import Selection
from windward.protocol.commands import ClearTaskInstances, TriggerDagRun

from support.instance import WindwardInstance
from support.web_client import WebClient, create_user
from system.providers import environment

pytestmark = pytest.mark.drill

SCENARIO = Path(__file__).with_name("xcom_backends")
OBJECT_STORAGE = "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend"
REPORT = {
    "city": "서울",
    "templated": "6",
    "retried": [None, "try 2"],
    "isolated": 6,
    "deferred": ["pushed", "before deferring"],
    "when": "2024-05-06T00:00:00+00:00",
    "squares": [1, 4, 9],
    "other": None,
}
#: The calls of Airflow 2.11.2, except that `skipmixin_key` bypasses the backend, as it does in 3.4.1.
JOURNAL = [
    "purge draft",
    *("store choose -1 return_value", "store chosen -1 return_value"),
    *("store deferring -1 before", "store deferring -1 return_value"),
    *("store flaky -1 draft", "store flaky -1 draft", "store flaky -1 return_value"),
    *("store isolated -1 return_value", "store numbers -1 return_value"),
    *("store several -1 city", "store several -1 return_value", "store several -1 when"),
    *(f"store {task_id} {index} return_value" for task_id in ("square", "unwrap") for index in range(3)),
]


def installation(root, backend, **settings):
    shutil.copytree(SCENARIO, root, dirs_exist_ok=True)
    (root / "values").mkdir()
    return WindwardInstance(
        root,
        WINDWARD__CORE__XCOM_BACKEND=backend,
        XCOM_FOLDER=str(root / "values"),
        OTHER_PYTHON=sys.executable,
        **settings,
    )


def run_scenario(windward):
    windward.start().send(TriggerDagRun(dag_id="passing", run_id="one"))
    assert windward.wait_for_runs("passing")[0].state == "success", windward.output
    assert json.loads((windward.root / "values/report.json").read_text()) == REPORT
    assert windward.tasks("passing")["other"].state == "skipped"


def shown_value(windward, task_id):
    admin = WebClient(windward, create_user(windward, "root", "Admin"))
    return admin.get(f"dags/passing/dagRuns/one/taskInstances/{task_id}/xcomEntries/return_value")["value"]


def clear_and_wait(windward, task_id):
    windward.send(ClearTaskInstances(Selection(dag_id="passing", run_ids=["one"], tasks=[(task_id, None)])))
    assert windward.wait_for_runs("passing")[0].state == "success"


@pytest.mark.parametrize("backend", ["file_backends.Two", "sdk_backend.Three"])
def test_a_backend_stores_loads_and_purges_every_value(tmp_path, backend):
    def journal():
        return (tmp_path / "values/journal").read_text().splitlines()

    with installation(tmp_path, backend) as windward:
        run_scenario(windward)
        assert sorted(journal()) == JOURNAL
        file = tmp_path / "values" / shown_value(windward, "numbers").removeprefix("files://")
        assert file.is_file()

        clear_and_wait(windward, "numbers")

        assert journal()[len(JOURNAL) :] == ["purge return_value", "store numbers -1 return_value"]
        assert not file.exists()


def test_a_backend_that_takes_only_the_value_works(tmp_path):
    with installation(tmp_path, "file_backends.Early") as windward:
        run_scenario(windward)

        assert shown_value(windward, "numbers").startswith("files://")


def with_common_io(root, era, threshold):
    pins = [pin for pin in environment.ERAS[era] if "common-io" in pin or "common-compat" in pin]
    options = {"PATH": f"file://{root}/objects", "THRESHOLD": str(threshold), "COMPRESSION": "gzip"}
    settings = {f"AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_{name}": value for name, value in options.items()}
    return installation(root, OBJECT_STORAGE, PYTHONPATH=str(environment.unpack(pins, root / "packages")), **settings)


@pytest.mark.parametrize("era", ["2.9", "2.10"])
def test_earlier_versions_of_common_io_store_small_and_large_values(tmp_path, era):
    with_common_io(tmp_path, era, threshold=12).run("dags", "test", "passing")

    assert json.loads((tmp_path / "values/report.json").read_text()) == REPORT
    assert {path.name for path in (tmp_path / "objects").glob("passing/*/*")} == {
        "deferring",
        "flaky",
        "several",
        "square",
    }


def test_the_object_storage_backend_of_common_io(tmp_path):
    with with_common_io(tmp_path, "newest", threshold=0) as windward:
        run_scenario(windward)
        file = Path(shown_value(windward, "numbers").removeprefix("file://"))

        assert file.is_relative_to(tmp_path / "objects/passing/one/numbers")
        assert json.loads(gzip.decompress(file.read_bytes())) == [1, 2, 3]
        assert len(list((tmp_path / "objects").rglob("*.json.gz"))) == len(JOURNAL) - 2


FAULTY = """
import time
from airflow.sdk.bases.xcom import BaseXCom

class Faulty(BaseXCom):
    @staticmethod
    def serialize_value(value, **_):
        if value == "hang":
            time.sleep(600)
        if value == "refuse":
            raise OSError("the bucket is full")
        return BaseXCom.serialize_value(value)

    @staticmethod
    def deserialize_value(result):
        if result.value == "lost":
            raise KeyError("no such object")
        return BaseXCom.deserialize_value(result)

    @staticmethod
    def purge(xcom):
        raise OSError("deleting is not allowed")
"""


def test_a_backend_that_raises_or_hangs_fails_only_the_task_that_uses_it(tmp_path):
    with WindwardInstance(tmp_path, WINDWARD__CORE__XCOM_BACKEND="faulty.Faulty") as windward:
        windward.write("faulty.py", FAULTY)
        windward.write_dag(
            "dags.py",
            """
            with DAG("d", schedule="@once", start_date=datetime(2024, 1, 1)):
                task(lambda: "hang", task_id="hang", execution_timeout=timedelta(seconds=2))()
                task(lambda: "refuse", task_id="refuse")()
                task(lambda value: None, task_id="read")(task(lambda: "lost", task_id="write")())

                @task(retries=1, retry_delay=0)
                def retried(ti):
                    ti.xcom_push("draft", 1)
                    assert ti.try_number == 2
                retried()
            """,
        )
        windward.start().wait_for_runs("d")
        failures = {name: str(windward.attempts("d", name)[-1].failure) for name in windward.tasks("d")}

        assert (failures["write"], failures["retried"]) == ("None", "None")
        assert failures["hang"].startswith("AirflowTaskTimeout")
        assert "the bucket is full. The XCom backend faulty.Faulty raised this while storing" in failures["refuse"]
        assert "raised this while loading XCom 'return_value' of task 'write'" in failures["read"]
        assert "deleting is not allowed" in windward.log("d", "retried")


def test_a_backend_that_cannot_be_imported_is_reported_and_stops_only_tasks_with_xcoms(tmp_path):
    with WindwardInstance(tmp_path, WINDWARD__CORE__XCOM_BACKEND="absent.Backend") as windward:
        windward.write_dag(
            "dags.py",
            """
            with DAG("d", schedule="@once", start_date=datetime(2024, 1, 1)):
                task(lambda: None, task_id="quiet")() >> task(lambda: 1, task_id="push")()
            """,
        )
        windward.start().wait_for_runs("d")

        assert windward.tasks("d")["quiet"].state == "success"
        for text in (windward.output, str(windward.attempts("d", "push")[0].failure)):
            assert "[core] xcom_backend is 'absent.Backend', which cannot be imported" in text
