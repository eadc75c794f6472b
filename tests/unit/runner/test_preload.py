"""What a fork server imports before it forks any runner."""

import subprocess
import sys

import pytest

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
from windward.model.records import DagFile
from windward.protocol.jobs import ParseFile
from windward.runner import parse, preload

preload.import_sdk()
libraries = parse.parse_file(ParseFile(sys.argv[1], Dialect.THREE)).libraries
print(*DagFile(id="", path="", libraries=libraries).libraries_to_preload(sys.argv[2:]))
"""

LIST_LIBRARIES_OF_PLUGINS = """
import sys
from windward.model.plugins import preloadable_libraries
from windward.runner import plugin_jobs, preload

sys.path.append(sys.argv[1])
preload.import_sdk()
print(*preloadable_libraries([plugin_jobs.inspect_source(location) for location in sys.argv[2:]]))
"""
PLUGIN = "from airflow.plugins_manager import AirflowPlugin\nclass Plugin(AirflowPlugin):\n    name = __name__\n"


def run_script(script, home, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env={"WINDWARD_HOME": str(home)}, text=True).strip()


def test_a_task_imports_nothing_to_validate_a_typed_param(tmp_path):
    file = tmp_path / "typed.py"
    file.write_text("from airflow.sdk import DAG, Param\ndag = DAG('typed', params={'n': Param(1, type='integer')})")

    libraries = run_script(LIST_LIBRARIES, tmp_path, file).split()

    assert run_script(VALIDATE_A_PARAM, tmp_path, *libraries) == "[]"


@pytest.mark.parametrize(
    ("last_line", "libraries"),
    [
        ("sys.path.insert(0, os.path.dirname(__file__))", "psutil of_plugin"),
        ("os.environ['MODE'] = 'set'", "psutil"),
        ("sys.path.insert(0, '/vendored')", "psutil"),
    ],
)
def test_plugins_libraries_are_preloaded_unless_the_dag_file_may_affect_their_import(tmp_path, last_line, libraries):
    file = tmp_path / "dag.py"
    file.write_text(f"import os, sys, psutil\nfrom airflow.sdk import DAG\ndag = DAG('d')\n{last_line}")

    assert run_script(LIST_LIBRARIES, tmp_path, file, "of_plugin") == libraries


def test_plugins_libraries_are_preloaded_up_to_a_plugin_that_may_affect_later_imports(tmp_path):
    files = {
        "plugins/first.py": f"import early\nprint(end='')\nimport late\n{PLUGIN}",
        "site-packages/early.py": "",
        "site-packages/late.py": "",
        "site-packages/lazy.py": "def __getattr__(name):\n    import real\n    return getattr(real, name)",
        "site-packages/real.py": PLUGIN,
        "site-packages/with_views.py": f"{PLUGIN}    appbuilder_views = [object()]",
        "plugins/sets_variable.py": "import os\nos.environ['MODE'] = 'set'",
        "site-packages/last.py": PLUGIN,
    }
    for name, code in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    locations = ["first.py", "lazy:Plugin", "with_views:Plugin", "sets_variable.py", "last:Plugin"]

    assert run_script(LIST_LIBRARIES_OF_PLUGINS, tmp_path, tmp_path / "site-packages", *locations) == "early lazy real"


def test_a_fork_server_carries_no_library_that_only_a_few_jobs_need(tmp_path):
    script = "import sys; from windward.runner import fork_server, preload; preload.import_sdk(); print(*sys.modules)"

    assert {"fsspec", "psutil", "jsonschema"} & set(run_script(script, tmp_path).split()) == set()
