"""Windward as it is installed outside the checkout. These need the package index."""

import functools
import html
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from uv import find_uv_bin

from support.instance import ROOT, WindwardInstance, clean_environment
from support.servers import find_program, skip_or_fail
from support.web_client import WebClient, create_user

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
#: With these, uv installs the lowest version that pyproject.toml allows of each library that it names.
LOWEST = ("--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml")
EXTRAS = [f"--extra={name}" for name in ("celery", "kubernetes", "mysql", "postgres")]
#: The tests that lean most on libraries, to be run on their lowest versions.
ON_THE_LOWEST = [
    "tests/system/deployment/test_celery.py::test_a_worker_needs_only_the_broker_and_the_server",
    "tests/system/deployment/test_kubernetes.py::test_pods_are_listed_again_when_their_watch_expires_or_stalls",
    "tests/unit/worker/test_http_client.py",
    "tests/integration/operators/test_http.py",
    "tests/integration/store/test_queries.py",
    "tests/unit/timetables/test_descriptions.py",
    "tests/integration/web/test_logins.py::test_clients_behind_trusted_proxies_do_not_lock_each_other_out",
]

#: Modules that need an extra, pytest or a provider, or that run when they are imported.
NOT_ON_A_PLAIN_INSTALL = (
    r"windward\.(executors\.(celery_executor|kubernetes)|worker\.(celery_|http_client|worker)"
    r"|store\.(db\.(mysql|postgres)|migrations\.env)|testing\.plugin|operators\.removed|_shim|__main__)"
)
IMPORT_ALL = f"""
import importlib, pkgutil, re, windward
for module in pkgutil.walk_packages(windward.__path__, "windward."):
    if not re.match({NOT_ON_A_PLAIN_INSTALL!r}, module.name):
        importlib.import_module(module.name)
"""
FORMATS = {"date-time": "2024-05-06T09:00:00Z", "duration": "PT5M", "uri": "s3://bucket/key"}
FORMATS_DAG = f"""
from airflow.sdk import DAG, Param, task

with DAG("formats", params={{name: Param(text, type="string", format=name) for name, text in {FORMATS}.items()}}):
    task(lambda: list(range(50_000)), task_id="count")()
"""
WHOAMI_DAG = """
import getpass

with DAG("whoami", schedule="@once", start_date=datetime(2024, 1, 1), is_paused_upon_creation=False):
    task(lambda: Path("~/.cache", getpass.getuser()).expanduser().mkdir(parents=True), task_id="write")()
"""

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
    return skip_or_fail(f"There is no {name} on PATH or in pyenv. Install it, as with `pyenv install {version}`.")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def install(wheel, tmp_path_factory):
    """Give the one environment of a kind, none of which has any extra.

    It has the wheel on a version of Python, the wheel with the `lowest` libraries, or what pip makes of a `git_url`.
    """

    @functools.cache
    def environment(kind):
        root = tmp_path_factory.mktemp("installed")
        python = sys.executable if kind == "git_url" else interpreter(PYTHONS[0] if kind == "lowest" else kind)
        call(find_uv_bin(), "venv", "--python", python, root / "venv")
        into = ("--python", root / "venv/bin/python")
        if kind == "lowest":
            call(find_uv_bin(), "pip", "install", *into, *LOWEST, wheel)
        else:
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
    with WindwardInstance(
        tmp_path, folder=tmp_path / "examples", command=[venv / "bin/windward"], PATH=path
    ) as instance:
        yield instance


def test_the_readmes_commands_work(windward):
    windward.environment["WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION"] = "True"
    assert "xcom_tour: success" in windward.run("dags", "test", "examples/xcom_tour.py").stdout

    windward.start().wait_for_output(r"(To start one:|start it with) \S+ windward dags unpause")
    windward.run("dags", "unpause", "weather_etl")
    windward.wait_for_runs("weather_etl", 5)

    assert windward.run("dags", "list-runs", "weather_etl").stdout.count("success") == 5
    assert "readings" in windward.run("tasks", "logs", "weather_etl", "load").stdout


@pytest.mark.parametrize("venv", [*PYTHONS, "lowest"], indirect=True)
def test_the_wheel_runs_the_examples_and_warns_of_nothing(windward):
    windward.start()
    states = {dag_id: windward.wait_for_runs(dag_id)[0].state for dag_id in EXAMPLES}
    assert windward.import_errors() == {}
    assert windward.stop() == 0

    assert states == dict.fromkeys(EXAMPLES, "success")
    logs = [path.read_text("utf-8") for path in windward.home.glob("logs/**/*") if path.is_file()]
    assert logs
    assert re.findall(r".*(?:\wWarning|Traceback|Exception ignored).*", "\n".join([windward.output, *logs])) == []


def crawl(caller):
    """Open one page of each kind that links lead to, and return how many there were."""
    queue, seen = ["/", "/admin"], set()
    for path in queue:
        response = caller.session.get(caller.base + path)
        assert response.status_code == 200, path
        for link in map(html.unescape, re.findall(r'href="(/[^"#]*)', response.text)):
            kind = (urlsplit(link).path, *re.findall(r"(?:task|tab)=\w+", link))
            if kind not in seen and ("/dags/formats/" in link or "/dags/" not in link):
                seen.add(kind)
                queue.append(link)
    return len(queue)


@pytest.mark.parametrize("venv", [PYTHONS[-1], "lowest"], indirect=True)
def test_a_plain_install_checks_params_and_serves_every_page_and_list(windward, venv):
    """The development environment has libraries that users lack, and so can hide a missing dependency."""
    windward.run("-c", IMPORT_ALL, command=[venv / "bin/python"])
    windward.write("formats.py", FORMATS_DAG)
    windward.environment |= {"WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION": "True", "WINDWARD__API__EXPOSE_CONFIG": "1"}
    windward.start().wait(lambda: windward.dag("formats") and windward.dag("orders_report"))
    admin = WebClient(windward, create_user(windward, "root", "Admin"))

    for name in FORMATS:
        assert name in admin.post("dags/formats/dagRuns", {"conf": {name: "any text"}}, status=400)["detail"]
    admin.patch("dags/formats", {"is_paused": False})
    admin.post("dags/formats/dagRuns", {"conf": FORMATS})
    assert windward.wait_for_runs("formats")[0].state == "success"

    assert crawl(admin) > 30
    for path, methods in admin.get("/openapi.json")["paths"].items():
        if "get" in methods and "{" not in path:
            assert admin.send("GET", path).status_code == 200, path
    assert admin.get("dags/~/dagRuns", state=["success", "failed"], run_type="manual")["total_entries"] == 1
    assert "formats" in admin.send("GET", "/metrics").text
    windward.run("db", "backup", windward.root / "backup")
    assert not re.search("Traceback|Warning", windward.output), windward.output


def test_the_extras_work_on_the_lowest_allowed_versions(wheel, tmp_path):
    call(find_uv_bin(), "venv", "--python", interpreter(PYTHONS[0]), tmp_path / "venv")
    into = ("--python", tmp_path / "venv/bin/python")
    call(find_uv_bin(), "pip", "install", *into, *LOWEST, *EXTRAS, wheel)
    frozen = call(find_uv_bin(), "pip", "freeze", *into).splitlines()
    (tmp_path / "lowest.txt").write_text("\n".join(line for line in frozen if "==" in line))
    for_tests = ("pytest", "pytest-xdist", "hypothesis")
    call(find_uv_bin(), "pip", "install", *into, "--constraint", tmp_path / "lowest.txt", *for_tests)

    options = ("-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests")
    assert " passed" in call(into[1], "-m", "pytest", *options, *ON_THE_LOWEST, cwd=ROOT)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert next(line for line in project["dependencies"] if line.startswith("fastapi")).replace(">=", "==") in frozen


def test_the_dependencies_resolve_beside_airflow_3(tmp_path):
    (tmp_path / "airflow.txt").write_text("apache-airflow==3.3.2")
    sources = (ROOT / "pyproject.toml", tmp_path / "airflow.txt")

    assert "apache-airflow==3.3.2" in call(
        find_uv_bin(), "pip", "compile", "--python", sys.executable, *EXTRAS, *sources
    )


def test_the_images_setup_serves_any_uid_in_group_0(wheel):
    """There is no container engine, so this makes the Dockerfile's folder and sets its variables itself."""
    if os.geteuid() != 0 or not os.path.exists("/usr/bin/python3"):
        skip_or_fail("This needs root, and a /usr/bin/python3 that other users can run.")
    with tempfile.TemporaryDirectory(prefix="windward-") as name:
        root = Path(name)
        root.chmod(0o755)
        dockerfile = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
        dockerfile = re.sub(r"/(var/lib|opt)/windward", rf"{root}\g<0>", dockerfile).replace("$PATH", os.defpath)
        variables = dict(word.split("=") for word in re.search(r"^ENV (.*)", dockerfile, re.M)[1].split())
        call(*re.search(r"install -d [^&]*", dockerfile)[0].split())
        call(find_uv_bin(), "venv", "--python", "/usr/bin/python3", root / "opt/windward/venv")
        call(find_uv_bin(), "pip", "install", "--python", root / "opt/windward/venv/bin/python", *PINNED, wheel)
        as_stranger = ["setpriv", "--reuid=1000650000", "--regid=0", "--clear-groups", "env", "-i"]
        command = [*as_stranger, *(f"{key}={value}" for key, value in variables.items()), "windward"]

        with WindwardInstance(root, command=command) as windward:
            windward.write_dag("whoami.py", WHOAMI_DAG)
            windward.start(command="server").wait_for_output(r"success +whoami")

            as_another = [word.replace("1000650000", "50000") for word in command]
            assert "UID 50000 has no permission to read" in windward.error_of("dags", "list", command=as_another)

            windward.stop()
            Path(variables["WINDWARD_HOME"], "windward.cfg").touch(mode=0o600)
            assert "UID 1000650000 has no permission to read" in windward.error_of("config", "list")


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
    call(venv / "bin/pip", "install", "apache-airflow-providers-imap")
    call(venv / "bin/pip", "check")
    assert not list(venv.glob("lib/*/site-packages/airflow/__init__.py"))
    assert "could not install" in windward.run("providers", "add", "ftp==0.0.0", status=1).stderr
