import json

import pytest
from airflow.secrets import BaseSecretsBackend

from windward import DAG, Connection, Variable, task
from windward.sdk.exceptions import AirflowConfigException, AirflowNotFoundException, AirflowRuntimeError
from windward.sdk.execution import variables_and_connections


class Outside(BaseSecretsBackend):
    def __init__(self, values):
        self.values = values

    def get_conn_value(self, conn_id):
        return self.get_variable(conn_id)

    def get_variable(self, key):
        if key == "down":
            raise ConnectionError("no route")
        return Variable.get("own", "unset") if key == "circular" else self.values.get(key)


@pytest.fixture(autouse=True)
def backend(airflow2, monkeypatch):
    values = {"own": "outside", "db": "postgres://ada:pw@outside/x", "empty": ""}
    monkeypatch.setattr(variables_and_connections, "Outside", Outside, raising=False)
    monkeypatch.setenv("AIRFLOW__SECRETS__BACKEND", "windward.sdk.execution.variables_and_connections.Outside")
    monkeypatch.setenv("AIRFLOW__SECRETS__BACKEND_KWARGS", json.dumps({"values": values}))


def test_a_backend_comes_before_the_environment_and_the_database(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", "postgres://inside")
    for key in ("own", "other", "empty"):
        Variable.set(key, "inside")

    assert [Variable.get(key) for key in ("own", "other", "empty")] == ["outside", "inside", ""]
    assert Connection.get("db").host == "outside"


def test_a_backend_is_not_asked_for_what_it_reads_itself():
    assert Variable.get("circular") == "unset"


def test_a_failing_backend_is_skipped_and_named_if_nothing_is_found(monkeypatch):
    with pytest.raises(AirflowNotFoundException, match="Outside failed to look up connection 'down'"):
        Connection.get("down")
    monkeypatch.setenv("AIRFLOW_CONN_DOWN", "postgres://inside")

    assert Connection.get("down").host == "inside"


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [("BACKEND", "absent.Backend", "cannot be set up"), ("BACKEND_KWARGS", "{token: s3cret", "is not a JSON object")],
)
def test_a_wrong_setting_fails_the_lookup(monkeypatch, key, value, words):
    monkeypatch.setenv(f"AIRFLOW__SECRETS__{key}", value)

    with pytest.raises(AirflowConfigException, match=words) as caught:
        Variable.get("own", "a default must not hide it")

    assert "s3cret" not in str(caught.value)


def test_a_tests_own_file_comes_first(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"db": "postgres://test"}))
    seen = []
    with DAG("d", schedule=None) as dag:
        task(lambda: seen.append(Connection.get("db").host), task_id="a")()

    dag.test(conn_file_path=str(tmp_path / "c.json"))

    assert (seen, Connection.get("db").host) == (["test"], "outside")


def test_files_can_be_the_backend(monkeypatch, tmp_path):
    (tmp_path / "v.env").write_text("city=서울\n", "utf-8-sig")
    monkeypatch.setenv("AIRFLOW__SECRETS__BACKEND", "airflow.secrets.local_filesystem.LocalFilesystemBackend")
    monkeypatch.setenv("AIRFLOW__SECRETS__BACKEND_KWARGS", json.dumps({"variables_file_path": f"{tmp_path}/v.env"}))

    assert Variable.get("city") == "서울"


def test_a_missing_variable_can_be_caught_as_in_either_airflow(airflow3):
    with pytest.raises(KeyError) as caught:
        Variable.get("absent")

    assert type(caught.value) is AirflowRuntimeError
    assert str(caught.value) == "Variable absent does not exist"
