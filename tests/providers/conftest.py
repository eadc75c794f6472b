import subprocess
import sys
from pathlib import Path

import pytest
from instance import ROOT, clean_environment

from windward.operators.isolated.installers import find_uv

PROVIDERS = "amazon google postgres mysql http slack ssh sftp docker cncf-kubernetes snowflake databricks sqlite"
#: What the built-in operators' own tests need.
FOR_TESTS = "aiosmtpd hypothesis pymysql[rsa] pytest"


def call(*words, **environment):
    done = subprocess.run([*map(str, words)], env=clean_environment() | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """Of an environment with Windward and the real providers, at the versions in `constraints.txt`."""
    venv, uv = tmp_path_factory.mktemp("providers") / "venv", Path(find_uv())
    python, pinned = venv / "bin/python", {"UV_CONSTRAINT": str(Path(__file__).with_name("constraints.txt"))}
    call(uv, "venv", "--python", sys.executable, venv)
    call(uv, "pip", "install", "--python", python, "--editable", ROOT, uv.name, *FOR_TESTS.split(), **pinned)
    call(python, "-m", "windward", "providers", "add", *PROVIDERS.split(), **pinned)
    return python
