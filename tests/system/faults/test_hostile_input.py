"""What a new installation leaves open, and ids and values that are meant to be taken for something else."""

import contextlib
import os
import re
import stat

import psutil
import pytest

from windward.model.errors import WindwardError
from windward.settings import load_settings
from windward.store.db.database import Store

from support.instance import ROOT, WindwardInstance
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("exposure")]

DAGS = """
note("loaded_in", os.getpid())

with DAG("greet", params={"name": Param("you", type="string")}):
    BashOperator(task_id="say", bash_command='echo "hello $NAME"', env={"NAME": "{{ params.name }}"})
    task(lambda: "x" * 100_000, task_id="large")()
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("exposure")) as instance:
        instance.write_dag("dags.py", DAGS)
        usual = os.umask(0)
        try:
            instance.start()
        finally:
            os.umask(usual)
        instance.wait(lambda: instance.dag("greet"))
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    admin = WebClient(windward, create_user(windward, "root", "Admin"))
    admin.post("dags/greet/dagRuns", {"dag_run_id": "..:..", "conf": {"name": "$(touch made); `touch made`"}})
    assert windward.wait_for_runs("greet")[0].state == "success"
    return admin


@pytest.mark.parametrize("run_id", ["../../up", "a/b", "..", "$(id)", "a;b", "a b", "a\n", "a\0", "a" * 249 + "!"])
def test_a_run_id_that_could_be_a_path_or_a_command_is_rejected(windward, admin, run_id):
    admin.post("dags/greet/dagRuns", {"dag_run_id": run_id}, status=400)

    assert len(windward.runs("greet")) == 1


def test_log_paths_contain_no_user_given_id_and_a_param_in_the_environment_stays_text(windward, admin):
    name = windward.attempts("greet", "say")[0].log

    assert [word for word in ("..", "greet", "say") if word in name] == []
    assert "hello $(touch made); `touch made`" in windward.log("greet", "say")


def test_no_example_puts_a_param_or_a_conf_into_a_command():
    lines = [line for path in (ROOT / "examples").rglob("*.py") for line in path.read_text("utf-8").splitlines()]
    commands = [line for line in lines if "bash_command" in line]

    assert commands
    assert [line for line in commands if re.search(r"\{\{[^}]*(params|conf|run_id)", line.partition("env=")[0])] == []


def test_the_server_runs_no_dag_code(windward, admin):
    assert admin.send("GET", "/dags/greet/code").ok
    assert len(windward.notes("loaded_in")) >= 3
    assert str(windward.server.pid) not in windward.notes("loaded_in")


def test_one_port_is_open_and_only_on_loopback(windward, admin):
    server, listening = psutil.Process(windward.server.pid), []
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            listening += [each.laddr for each in process.net_connections() if not each.raddr]

    assert listening == [("127.0.0.1", windward.port)]


def test_the_home_and_its_secrets_are_private_whatever_the_umask(windward, admin):
    home = windward.home
    files = [*home.glob("*.db*"), home / "fernet.key", *home.glob("logs/*/*"), *home.glob("xcoms/**/*")]
    files = [path for path in files if path.is_file()]

    assert len(files) >= 4
    assert [path for path in (home, *files) if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_each_installation_has_a_key_of_its_own(windward, admin, tmp_path):
    with Store.open(load_settings(environ={"WINDWARD_HOME": str(tmp_path)})) as other:
        sealed = other.cipher.encrypt(b"text")

    with Store.open(windward.settings) as store, pytest.raises(WindwardError, match="another key"):
        store.cipher.decrypt(sealed, "It")
