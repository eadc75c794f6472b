"""Windward as it is installed outside the checkout. These need the package index."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from instance import ROOT, Instance, clean_environment
from servers import find_program, give_up
from uv import find_uv_bin

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("packaging")]

PYTHONS = ["3.11", "3.12", "3.13"]
#: The last DAG of each pipeline.
EXAMPLES = [
    "large_values",
    "morning_briefing",
    "newsletter",
    "orders_report",
    "price_list_publish",
    "regional_sales",
    "rollup_mail",
    "weather_etl",
    "xcom_tour",
]
PINNED = ("--constraint", ROOT / "constraints.txt")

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
    call(find_program("git", ["git"]), "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ("-c", "user.name=Drill", "-c", "user.email=drill@example.com", "-c", "commit.gpgsign=false")
    call("git", *author, "commit", "-m", "All", cwd=folder)
    return folder


def interpreter(version):
    """From PATH, pyenv, or where .ci/run installs it. A shim of pyenv's is on PATH even where it would not run."""
    name, pyenv = f"python{version}", Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in (shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}"), f"/opt/windward-{name}/bin/{name}"):
        if path and os.path.exists(path) and not subprocess.run([path, "-V"], capture_output=True).returncode:
            return path
    return give_up(f"There is no {name} on PATH or in pyenv. Install it, as with `pyenv install {version}`.")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def install(wheel, tmp_path_factory):
    """Gives the one environment that has the wheel on that version of Python, or else what pip makes of a git URL."""

    @functools.cache
    def environment(kind):
        root = tmp_path_factory.mktemp("installed")
        call(find_uv_bin(), "venv", "--python", interpreter(kind) if kind in PYTHONS else sys.executable, root / "venv")
        into = ("--python", root / "venv/bin/python")
        call(find_uv_bin(), "pip", "install", *into, *PINNED, wheel, *["pip"] * (kind == "git_url"))
        if kind == "git_url":  # The dependencies stay, since pip would spend half a minute on them.
            call(find_uv_bin(), "pip", "uninstall", *into, "windward")
            source = repository_in(root / "source")
            call(root / "venv/bin/pip", "install", "--no-compile", *PINNED, f"git+{source.as_uri()}")
            shutil.rmtree(source)
        return root / "venv"

    return environment


@pytest.fixture
def venv(request, install):
    return install(getattr(request, "param", "git_url"))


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


@pytest.mark.parametrize("venv", PYTHONS, indirect=True)
def test_the_wheel_runs_the_examples_and_warns_of_nothing(windward):
    windward.start()
    states = {dag_id: windward.wait_for_runs(dag_id)[0].state for dag_id in EXAMPLES}
    assert windward.import_errors() == {}
    assert windward.stop() == 0

    assert states == dict.fromkeys(EXAMPLES, "success")
    logs = [path.read_text("utf-8") for path in windward.home.glob("logs/**/*") if path.is_file()]
    assert logs
    assert re.findall(r".*(?:\wWarning|Traceback|Exception ignored).*", "\n".join([windward.output, *logs])) == []


@pytest.mark.parametrize("venv", [*PYTHONS, "git_url"], indirect=True)
def test_import_airflow_is_answered_from_the_installation(windward, venv):
    script = "import airflow, windward; assert airflow.DAG is windward.DAG; print(windward.__file__)"
    assert windward.run("-I", "-c", script, command=[venv / "bin/python"]).stdout.startswith(str(venv))
    assert not list(venv.glob("lib/*/site-packages/airflow*"))


@pytest.mark.parametrize("venv", PYTHONS[:1], indirect=True)
def test_mypy_sees_the_types_behind_airflow(windward, venv):
    file = windward.write("typed.py", TYPED)

    report = windward.python("-m", "mypy", "--python-executable", venv / "bin/python", file, status=1).stdout

    assert "typed.py:10: error: Incompatible types in assignment" in report
    assert "Found 1 error" in report


def test_pip_adds_a_provider_without_airflow(windward, venv):
    windward.write(
        "ftp.py", "from airflow import DAG\nfrom airflow.providers.ftp.hooks.ftp import FTPHook\ndag = DAG('ftp')"
    )

    assert "providers add ftp" in windward.run("check", "examples/ftp.py", status=1).stdout
    assert "ftp" in windward.run("providers", "add", "ftp", "--installer", "pip").stdout

    assert "loads" in windward.run("check", "examples/ftp.py").stdout
    assert "apache-airflow==" not in call(venv / "bin/pip", "freeze")
    assert "could not install" in windward.run("providers", "add", "ftp==0.0.0", status=1).stderr
