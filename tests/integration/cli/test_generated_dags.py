"""Files that generate their DAGs as dag-factory does: from `conf`, and logging errors instead of raising them."""

import textwrap

import pytest

from support.instance import WindwardInstance

SWALLOWS_ITS_ERROR = """
import logging
from airflow.models import Variable

print("설정을 읽는 중", Variable.get("api_password"), end="")
try:
    raise KeyError("operator")
except KeyError:
    logging.exception("Failed to load a DAG")
"""
READS_CATCHUP = """
from datetime import datetime
from airflow import DAG
from airflow.configuration import conf

catchup = conf.getboolean("scheduler", "catchup_by_default")
first = DAG("default", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=catchup)
second = DAG("explicit", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=True)
"""


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path, AIRFLOW_VAR_API_PASSWORD="hunter2-hunter2") as instance:
        yield instance


def assert_shows_the_output(text):
    assert "made no DAG. Its output was:\n    설정을 읽는 중 ***" in text
    assert "KeyError: 'operator'" in text


def test_the_output_of_a_file_without_dags_is_shown(windward):
    path = windward.write("factory.py", SWALLOWS_ITS_ERROR)

    assert_shows_the_output(windward.run("check", path, status=1).stdout)
    assert_shows_the_output(windward.run("dags", "test", path, status=1).stderr)

    windward.write("other.py", "from airflow.sdk import DAG\nprint('fine')\ndag = DAG('other')")
    factory, other = windward.rows("check", windward.folder, "--strict")
    assert ("Failed to load a DAG" in factory["output"], other["output"]) == (True, "")


@pytest.mark.drill
def test_dags_test_shows_that_output_beside_a_server(windward):
    windward.write("factory.py", SWALLOWS_ITS_ERROR)
    windward.write("other.py", "from airflow.sdk import DAG\ndag = DAG('other')")
    windward.start().wait(lambda: len(windward.files()) == 2)

    assert_shows_the_output(windward.run("dags", "test", "generated", status=1).stderr)


def test_a_dag_that_takes_catchup_from_conf_starts_paused_if_its_dialect_is_a_guess(windward):
    (row,) = windward.rows("check", windward.write("factory.py", READS_CATCHUP))

    paused = [finding["message"] for finding in row["findings"] if "would start paused" in finding["message"]]
    assert [message.split()[1] for message in paused] == ["'default'"]


def test_a_finding_about_a_generated_dag_names_the_line_that_calls_the_package(windward):
    package = windward.root / "site-packages"
    package.mkdir()
    (package / "generator.py").write_text(f"def build():\n{textwrap.indent(READS_CATCHUP, '    ')}    return first")
    path = windward.write("factory.py", "# An Airflow DAG\nimport generator\ndag = generator.build()")

    (row,) = windward.rows("check", path, PYTHONPATH=str(package))

    assert {(finding["file"], finding["line"]) for finding in row["findings"]} == {(str(path), 3)}
