"""What a fork server imports before it forks any runner."""

import subprocess
import sys

VALIDATE_A_PARAM = """
import pkgutil, sys
from windward import Param

pkgutil.resolve_name("windward.runner.preload:import_sdk")()
before = set(sys.modules)
Param("2024-05-06", type="string", format="date").resolve()
print(sorted(set(sys.modules) - before))
"""


def test_a_task_imports_nothing_to_validate_a_typed_param(tmp_path):
    environment = {"WINDWARD_HOME": str(tmp_path)}

    imported = subprocess.check_output([sys.executable, "-c", VALIDATE_A_PARAM], env=environment, text=True)

    assert imported.strip() == "[]"


def test_a_fork_server_carries_no_library_that_only_a_few_jobs_need(tmp_path):
    script = "import sys; from windward.runner import fork_server, preload; preload.import_sdk(); print(*sys.modules)"

    imported = subprocess.check_output([sys.executable, "-c", script], env={"WINDWARD_HOME": str(tmp_path)}, text=True)

    assert {"fsspec", "psutil"} & set(imported.split()) == set()
