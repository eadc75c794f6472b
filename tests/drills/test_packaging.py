"""Windward as it is installed outside the checkout. These need the package index."""

import os
import shutil
import subprocess
import sys

import pytest
from instance import ROOT, Instance, clean_environment

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("packaging")]

TYPED = """
from airflow import DAG
from airflow.decorators import task
from airflow.operators.bash import BashOperator

import windward

with DAG("typed", schedule=None) as dag:
    same: windward.DAG = dag
    BashOperator(task_id="a", bash_command="true")
    wrong: int = dag.dag_id
"""


def call(*words, cwd=None):
    done = subprocess.run([*map(str, words)], cwd=cwd, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def repository_in(folder):
    """The working tree as it is, committed afresh, so that the test needs no history and sees unsaved work."""
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ("-c", "user.name=Drill", "-c", "user.email=drill@example.com", "-c", "commit.gpgsign=false")
    call("git", *author, "commit", "-m", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git_url"])
def venv(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    source = repository_in(root / "source")
    if request.param == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root, cwd=source)
        [package] = root.glob("*.whl")
    else:
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", root / "venv")
    call(root / "venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", package)
    shutil.rmtree(source)
    return root / "venv"


@pytest.fixture
def windward(venv, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
    with Instance(tmp_path, folder=tmp_path / "examples", command=[venv / "bin/windward"], PATH=path) as instance:
        yield instance


def test_the_readmes_commands_work(windward):
    windward.environment["WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION"] = "True"
    assert "xcom_tour: success" in windward.run("dags", "test", "examples/xcom_tour.py").stdout

    windward.start().wait_for_output(r"(To start one:|start it with) \S+ windward dags unpause")
    windward.run("dags", "unpause", "weather_etl")
    windward.wait_for_runs("weather_etl", 5)

    assert windward.run("dags", "list-runs", "weather_etl").stdout.count("success") == 5
    assert "readings" in windward.run("tasks", "logs", "weather_etl", "load").stdout


def test_import_airflow_is_answered_from_the_installation(windward, venv):
    script = "import airflow, windward; assert airflow.DAG is windward.DAG; print(windward.__file__)"
    assert windward.run("-I", "-c", script, command=[venv / "bin/python"]).stdout.startswith(str(venv))
    assert not list(venv.glob("lib/*/site-packages/airflow*"))


def test_mypy_sees_the_types_behind_airflow(windward, venv):
    file = windward.write("typed.py", TYPED)

    report = windward.python("-m", "mypy", "--python-executable", venv / "bin/python", file, status=1).stdout

    assert "typed.py:10: error: Incompatible types in assignment" in report
    assert "Found 1 error" in report


@pytest.mark.parametrize("venv", ["git_url"], indirect=True)
def test_pip_adds_a_provider_without_airflow(windward, venv):
    windward.write_dag("ftp.py", "from airflow.providers.ftp.hooks.ftp import FTPHook\ndag = DAG('ftp')")

    assert "providers add ftp" in windward.run("check", "examples/ftp.py", status=1).stdout
    assert "ftp" in windward.run("providers", "add", "ftp", "--installer", "pip").stdout

    assert "loads" in windward.run("check", "examples/ftp.py").stdout
    assert "apache-airflow==" not in call(venv / "bin/pip", "freeze")
    assert "could not install" in windward.run("providers", "add", "ftp==0.0.0", status=1).stderr
