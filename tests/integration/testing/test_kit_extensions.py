"""The test kit with an XCom backend and a mutation hook."""

import json
from datetime import UTC, datetime

import pytest

from windward.sdk.serde import XComDecoder, XComEncoder
from windward.testing import Kit

BACKEND = """
import pickle, zlib
from airflow.models.xcom import BaseXCom

class Compressing(BaseXCom):
    @staticmethod
    def serialize_value(value, key, task_id):
        return zlib.compress(pickle.dumps(value))

    @staticmethod
    def deserialize_value(result):
        return pickle.loads(zlib.decompress(result.value))

    def orm_deserialize_value(self):
        return f"compressed {self.key} of {self.task_id}"
"""
DAGS = """
from airflow import DAG
from airflow.decorators import task
from airflow.models import XCom

with DAG("d", schedule_interval=None):
    @task
    def make():
        return range(3)

    @task
    def read(given, run_id=None, ti=None):
        [entry] = XCom.get_many(run_id=run_id, task_ids="make")
        one = XCom.get_one(run_id=run_id, task_id="make", dag_id="d")
        return [given, one, XCom.deserialize_value(entry), entry.value, ti.pool]

    read(make())
"""


def test_tasks_and_results_go_through_the_backend_and_the_hook(tmp_path, monkeypatch):
    (folder := tmp_path / "dags").mkdir()
    (folder / "compressing.py").write_text(BACKEND)
    (folder / "airflow_local_settings.py").write_text("def task_instance_mutation_hook(ti): ti.pool = ti.task_id")
    (folder / "d.py").write_text(DAGS)
    monkeypatch.setenv("WINDWARD__CORE__XCOM_BACKEND", "compressing.Compressing")

    with Kit(folder) as kit:
        result = kit.run(folder / "d.py")

    assert result["read"].result == [
        range(3),
        range(3),
        range(3),
        "compressed return_value of make",
        "read",
    ]


@pytest.mark.parametrize("value", [(1, 2), {"at": datetime(2024, 5, 6, tzinfo=UTC)}, "text", {"__type__": "mine"}])
def test_the_decoder_reads_what_the_encoder_writes(value):
    assert json.loads(json.dumps(value, cls=XComEncoder), cls=XComDecoder) == value


def test_the_decoder_reads_what_airflow_has_written():
    written = '[{"__classname__": "builtins.tuple", "__version__": 1, "__data__": [1, 2]}]'

    assert json.loads(written, cls=XComDecoder) == [(1, 2)]
