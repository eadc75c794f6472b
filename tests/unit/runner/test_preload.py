"""What a fork server imports before it forks any runner."""

import subprocess
import sys

VALIDATE_A_PARAM = """
import sys
from windward import Param
from windward.protocol.fork_server import ImportInputs
from windward.runner import preload

preload.import_sdk()
observer = preload.preload(sys.argv[1:], ImportInputs({}, {}))
assert preload.cannot_preload_report(observer) is None
before = set(sys.modules)
Param("2024-05-06", type="string", format="date").resolve()
print(sorted(set(sys.modules) - before))
"""

LIST_LIBRARIES = """
import sys
from windward.model.dialects import Dialect
from windward.protocol.jobs import ParseFile
from windward.runner import parse, preload

preload.import_sdk()
print(*parse.parse_file(ParseFile(sys.argv[1], Dialect.THREE)).libraries)
"""


def run_script(script, home, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env={"WINDWARD_HOME": str(home)}, text=True).strip()


def test_a_task_imports_nothing_to_validate_a_typed_param(tmp_path):
    file = tmp_path / "typed.py"
    file.write_text("from airflow.sdk import DAG, Param\ndag = DAG('typed', params={'n': Param(1, type='integer')})")

    libraries = run_script(LIST_LIBRARIES, tmp_path, file).split()

    assert run_script(VALIDATE_A_PARAM, tmp_path, *libraries) == "[]"


def test_a_fork_server_carries_no_library_that_only_a_few_jobs_need(tmp_path):
    script = "import sys; from windward.runner import fork_server, preload; preload.import_sdk(); print(*sys.modules)"

    assert {"fsspec", "psutil", "jsonschema"} & set(run_script(script, tmp_path).split()) == set()
