"""The helpers that providers import. The expected values are what Airflow 2.11.2 and 3.4.1 return."""

import bz2
import json
import logging
import subprocess
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest

from windward.model.errors import WindwardError

pytestmark = pytest.mark.usefixtures("airflow3")


def test_kinit_gets_the_settings_and_its_failure_is_returned_or_exits(tmp_path, monkeypatch):
    from airflow.security.kerberos import renew_from_kt

    kinit = tmp_path / "kinit"
    kinit.write_text(f'#!/bin/sh\necho "$@" > "{tmp_path}/arguments"\nexit 3\n')
    kinit.chmod(0o755)
    for key, value in {"KINIT_PATH": str(kinit), "CCACHE": "/cache", "PRINCIPAL": "etl/_HOST@R"}.items():
        monkeypatch.setenv(f"AIRFLOW__KERBEROS__{key}", value)
    monkeypatch.setenv("AIRFLOW__CORE__HOSTNAME_CALLABLE", "platform.system")

    assert renew_from_kt(None, "/keytab", exit_on_fail=False) == 3
    assert (tmp_path / "arguments").read_text().startswith("-f -a -r 3600m -k -t /keytab -c /cache etl/")
    assert "_HOST" not in (tmp_path / "arguments").read_text()
    with pytest.raises(SystemExit, match="3"):
        renew_from_kt("ada@R", "/keytab")


def test_a_principal_gets_its_host():
    from airflow.security import utils

    assert utils.replace_hostname_pattern(utils.get_components("hive/_HOST@R"), "Ab.C") == "hive/ab.c@R"
    assert utils.get_components("") is None


def test_the_context_variables_have_the_names_that_hive_looks_for():
    from airflow.utils.operator_helpers import AIRFLOW_VAR_NAME_FORMAT_MAPPING, context_to_airflow_vars

    context = {"dag_run": SimpleNamespace(run_id="one", logical_date=None)}
    names = AIRFLOW_VAR_NAME_FORMAT_MAPPING["AIRFLOW_CONTEXT_DAG_RUN_ID"]

    assert context_to_airflow_vars(context) == {names["default"]: "one"} == {"airflow.ctx.dag_run_id": "one"}
    assert context_to_airflow_vars(context, in_env_var_format=True) == {names["env_var_format"]: "one"}


def test_a_response_is_written_as_json():
    from airflow.utils.json import AirflowJsonEncoder

    moments = [datetime(2024, 1, 2, 3), datetime(2024, 1, 2, tzinfo=timezone(timedelta(hours=9))), date(2024, 1, 2)]

    assert json.dumps([*moments, Decimal("1.5"), Decimal(2), b"a", len], cls=AirflowJsonEncoder) == json.dumps(
        ["2024-01-02T03:00:00+00:00", "2024-01-02T00:00:00+09:00", "2024-01-02", 1.5, 2, "a", repr(len)]
    )


def test_serde_rebuilds_a_value_and_rejects_a_function():
    from airflow.sdk.serde import deserialize, serialize

    value = {"at": (date(2024, 1, 2), Decimal("1.5"))}

    assert deserialize(json.loads(json.dumps(serialize(value)))) == value
    with pytest.raises(TypeError):
        serialize({"retry": len})


def test_a_file_is_uncompressed_into_a_folder(tmp_path):
    from airflow.utils.compression import uncompress_file

    (tmp_path / "in").write_bytes(bz2.compress(b"rows"))

    assert Path(uncompress_file(str(tmp_path / "in"), ".BZ2", str(tmp_path))).read_bytes() == b"rows"
    with pytest.raises(NotImplementedError, match="zip"):
        uncompress_file(str(tmp_path / "in"), ".zip", str(tmp_path))


def test_a_command_logs_its_output_and_raises_if_it_fails(caplog):
    from airflow.utils.process_utils import execute_in_subprocess

    with caplog.at_level(logging.INFO), pytest.raises(subprocess.CalledProcessError, match="status 2"):
        execute_in_subprocess(["sh", "-c", "echo $WORD >&2; exit 2"], env={"WORD": "built"})

    assert caplog.messages[-1] == "built"


def test_only_the_task_decorators_are_removed():
    from airflow.utils.decorators import remove_task_decorator

    source = "@setup\n@task.docker(a=(1),\n b=2)\n@other\ndef f():\n  pass\n"

    assert remove_task_decorator(source, "@task.docker") == "@other\ndef f():\n  pass\n"


def test_a_part_that_cannot_apply_is_imported_and_says_what_to_use_when_it_is_used():
    from airflow.executors.base_executor import BaseExecutor
    from airflow.executors.executor_constants import KUBERNETES_EXECUTOR
    from airflow.utils.log.file_task_handler import FileTaskHandler
    from airflow.utils.log.logging_mixin import LoggingMixin

    class Handler(FileTaskHandler, LoggingMixin):
        pass

    assert KUBERNETES_EXECUTOR == "KubernetesExecutor"
    with pytest.raises(WindwardError, match=r"FileTaskHandler is not supported.*remote_base_log_folder"):
        Handler()
    with pytest.raises(WindwardError, match=r"BaseExecutor.start is not supported.*\[core\] executor"):
        BaseExecutor.start()
