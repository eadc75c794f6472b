"""What can be known of the Compose file without a container engine."""

import json
import subprocess

import pytest

from windward.settings import KEYS

from support.instance import ROOT
from support.kubernetes_api import PROGRAMS
from support.servers import find_program

pytestmark = pytest.mark.drill

GIVEN = {"DAGS": "../examples", "POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two", "FERNET_KEY": "three"}


def config(variables):
    program = find_program("Docker Compose", ["docker-compose"], [PROGRAMS])
    command = [program, "--env-file", "/dev/null", "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT / "deploy", env=variables, capture_output=True, text=True)


def test_it_names_only_real_settings_and_gives_a_worker_no_database_or_key():
    services = json.loads(config(GIVEN).stdout)["services"]

    known = {f"WINDWARD__{section}__{key}".upper() for section, keys in KEYS.items() for key in keys}
    assert services["server-1"]["environment"].keys() == services["server-2"]["environment"].keys() <= known
    assert services["worker"]["environment"].keys() == {"WINDWARD__API__BASE_URL", "WINDWARD__CELERY__BROKER_URL"}


@pytest.mark.parametrize("name", GIVEN)
def test_no_secret_has_a_default(name):
    done = config({key: value for key, value in GIVEN.items() if key != name})

    assert done.returncode != 0
    assert name in done.stderr
