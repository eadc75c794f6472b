"""Commands and pytest say when a real Airflow is installed. A folder on PYTHONPATH stands for its files."""

import pytest

from windward.model.version import AIRFLOW_VERSION
from windward.packages import placeholders

from support.instance import WindwardInstance


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path, PYTHONPATH=str(tmp_path / "site")) as instance:
        yield instance


def add_package(windward, name, version, code=None):
    files = {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}
    write_files(windward, files | (code or {}))


def write_files(windward, files):
    for name, text in files.items():
        path = windward.root / "site" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_a_command_says_what_has_replaced_windwards_libraries(windward):
    add_package(windward, "SQLAlchemy", "1.4.54", {"sqlalchemy/__init__.py": ""})
    error = windward.run("dags", "list", status=1).stderr
    assert error.startswith("Error: Windward needs sqlalchemy>=2.0.30 (1.4.54 is installed). Run `windward install`")

    add_package(windward, "apache-airflow", "2.11.2")
    error = windward.run("dags", "list", status=1).stderr
    assert error.startswith("Error: Apache Airflow 2.11.2 is installed beside Windward, which needs sqlalchemy>=2")
    assert "--requirement" in windward.run("install", "--help").stdout


def test_pytest_and_commands_warn_of_airflow_3(windward):
    add_package(windward, "apache-airflow-core", "3.3.2", {"airflow/__init__.py": ""})
    test = windward.write("test_dags.py", "import airflow\ndef test_import(): assert airflow")

    output = windward.python("-m", "pytest", "-q", "--disable-warnings", "-p", "no:cacheprovider", test).stdout

    assert "These tests ran on Apache Airflow 3.3.2, not on Windward" in output
    assert "Apache Airflow 3.3.2 is installed beside Windward" in windward.run("providers", "list").stderr


def test_airflows_version_in_the_package_metadata_follows_an_upgrade(windward):
    write_files(windward, placeholders.placeholder_files("apache-airflow", "3.0.0"))
    script = "from importlib.metadata import version; print(version('apache_airflow'))"

    assert windward.python("-c", f"import airflow; {script}").stdout.strip() == AIRFLOW_VERSION
    assert windward.run("version").stderr == ""
    assert windward.python("-c", script).stdout.strip() == AIRFLOW_VERSION


def test_install_without_a_terminal_does_not_remove_airflow_unless_it_is_told_to(windward):
    add_package(windward, "apache-airflow-core", "3.3.2")

    error = windward.run("install", "--no-index", status=1).stderr

    assert "Apache Airflow 3.3.2 is installed in" in error
    assert "Nothing was changed. Pass --remove-airflow" in error
