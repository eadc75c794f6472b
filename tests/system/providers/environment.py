"""An environment with Windward and the real providers, at the versions in `constraints.txt`."""

import subprocess
import sys
from pathlib import Path

from windward.compat.names import PACKAGE_PREFIX
from windward.operators.virtualenv.environments import find_uv

from support.instance import ROOT, clean_environment
from support.servers import find_program, skip_or_fail

PROVIDERS = "amazon google postgres mysql http slack ssh sftp docker cncf-kubernetes snowflake databricks sqlite"
#: A few of the providers' modules need these, in Airflow too.
OPTIONAL = "google[leveldb] apache-beam common-ai duckdb openlineage"
#: What the built-in operators' own tests need.
FOR_TESTS = "aiosmtpd hypothesis pymysql[rsa] pytest"


def _read_eras():
    lines = Path(__file__).with_name("versions.txt").read_text().splitlines()
    [_, *eras], *rows = (line.split() for line in lines if not line.startswith("#"))
    return {
        era: [f"{PACKAGE_PREFIX}{row[0]}=={row[column]}" for row in rows if row[column] != "-"]
        for column, era in enumerate(eras, 1)
    }


#: The pinned providers of each era of Airflow.
ERAS = _read_eras()


def call(*words, **environment):
    """Run a command that must succeed, and return its output."""
    done = subprocess.run([*map(str, words)], env=clean_environment() | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def unpack(requirements, folder):
    """Put the packages in a folder, without what they require, and return the folder."""
    call(find_uv(), "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, *requirements)
    return folder


def make(venv, providers=None, **pinned):
    """Create the virtual environment, and return the path of its Python. `pinned` has the variables that pin uv."""
    pkg_config = find_program("pkg-config", ["pkg-config"])
    if all(subprocess.run([pkg_config, "--exists", name]).returncode for name in ("mysqlclient", "libmariadb")):
        skip_or_fail("The mysql provider needs MySQL's headers. Try `apt install libmariadb-dev`.")
    uv = Path(find_uv())
    python = venv / "bin/python"
    pinned = pinned or {"UV_CONSTRAINT": str(Path(__file__).with_name("constraints.txt"))}
    call(uv, "venv", "--python", sys.executable, venv)
    for_tests = [] if providers else FOR_TESTS.split()
    call(uv, "pip", "install", "--python", python, "--editable", ROOT, uv.name, *for_tests, **pinned)
    call(python, "-m", "windward", "providers", "add", *(providers or f"{PROVIDERS} {OPTIONAL}".split()), **pinned)
    return python
