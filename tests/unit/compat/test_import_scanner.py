import textwrap

import pytest

from system.providers import imported_names

LAZY_TABLES = """
    from compat_utils import create_module_getattr
    _IMPORT_MAP: dict = {"DAG": ("airflow.nowhere", "airflow.models"), "Gone": ("airflow.sdk", "airflow.models")}
    _MODULE_MAP = {"timezone": ("airflow.sdk.timezone", "airflow.utils.timezone")}
    _RENAME_MAP = {"Asset": ("airflow.nowhere", "airflow.datasets", "Dataset")}
"""


@pytest.fixture
def check(empty_home, tmp_path):
    def check(source, path="package/hooks.py", **others):
        for name, text in {path: source, **{f"package/{name}.py": text for name, text in others.items()}}.items():
            (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "site" / name).write_text(textwrap.dedent(text))
        module = path.removesuffix(".py").replace("/", ".")
        return [finding for finding in imported_names.check(tmp_path / "site")[1] if finding.use.module == module]

    return check


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("from airflow.models import DAG, Gone", ["models.Gone"]),
        ("import airflow.gone.away", ["gone.away"]),
        ("class Hook:\n def run(self):\n  from airflow.sdk import Gone", ["sdk.Gone"]),
        (
            "def f(): return clock.gone, clock.utcnow\nfrom airflow.utils import timezone as clock",
            ["utils.timezone.gone"],
        ),
        ("import airflow\nairflow.utils.state.State.GONE", ["utils.state.State.GONE"]),
        ("from airflow import settings\ndef f(settings): return settings.gone", []),
        ("from airflow.sdk import Variable\nVariable.get(key='a', gone=1)", ["sdk.Variable.get.gone="]),
        ("importlib.import_module('airflow.gone')", ["gone"]),
        ("if TYPE_CHECKING:\n import airflow.a\nelse:\n import airflow.b", ["b"]),
        ("if AIRFLOW_V_3_0_PLUS:\n import airflow.a\nelse:\n import airflow.b", ["a"]),
        ("if x and not AIRFLOW_V_2_10_PLUS:\n import airflow.a\nelif AIRFLOW_V_9_0_PLUS:\n import airflow.b", []),
        ("OLD = parse(airflow_version) < parse('3.0')\nif OLD:\n import airflow.a\nelse:\n import airflow.b", ["b"]),
        ("if self.composer_airflow_version < 3:\n import airflow.a", ["a"]),
        ("def f():\n if AIRFLOW_V_3_0_PLUS:\n  return\n import airflow.a", []),
        ("try:\n import airflow.sdk\nexcept ImportError:\n import airflow.b", []),
        ("try:\n import airflow.a\nexcept ImportError:\n import airflow.b", ["b"]),
        ("try:\n import airflow.a\nexcept ImportError:\n raise Unsupported", ["a"]),
        ("try:\n import airflow.a\nexcept KeyError:\n pass", ["a"]),
        ("try:\n import airflow.a\n work()\nexcept Exception:\n pass", ["a"]),
        ("with contextlib.suppress(ImportError):\n import airflow.a", []),
        ("from .lazy import DAG, Asset, Gone, timezone\ntimezone.gone", ["sdk.Gone", "sdk.timezone.gone"]),
    ],
)
def test_the_names_that_a_module_needs_here_are_found(check, source, missing):
    findings = check(source, lazy=LAZY_TABLES)

    assert [finding.name.removeprefix("airflow.") for finding in findings if not finding.rule] == missing


@pytest.mark.parametrize(
    ("path", "source", "rule"),
    [
        ("package/hooks.py", "from airflow.executors.base_executor import BaseExecutor", "cannot apply"),
        ("package/plugins/views.py", "from airflow.www.views import AirflowBaseView", "web view"),
        ("package/hooks.py", "from airflow.www.views import AirflowBaseView", None),
        ("package/cli/commands.py", "def f():\n import airflow.gone", "Only a function"),
        ("package/cli/commands.py", "import airflow.gone", None),
    ],
)
def test_a_name_is_left_out_only_by_a_rule(check, path, source, rule):
    [finding] = check(source, path)

    assert rule in finding.rule if rule else finding.rule is None
