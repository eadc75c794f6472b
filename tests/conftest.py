import os
import signal
from collections import Counter

import pytest
from hypothesis import settings as hypothesis_settings

from windward.compat.finder import activate_airflow_shim
from windward.model.dialects import Dialect
from windward.sdk import parse_context, runtime

hypothesis_settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis_settings.load_profile("seeded")
activate_airflow_shim()
# A run in the background or under nohup ignores these, and so would every process that a test sends them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_terminal_summary(terminalreporter):
    """Print each reason for a skip once, since it says what to install."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}", yellow=True)


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    """Point Windward at an empty home, and hide the developer's settings."""
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "WINDWARD"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WINDWARD_HOME", str(tmp_path / "home"))
    runtime.settings.cache_clear()
    runtime._for_scripts.cache_clear()
    yield tmp_path / "home"
    runtime.settings.cache_clear()


@pytest.fixture
def airflow2(empty_home, tmp_path):
    """Define the test's DAGs in the Airflow 2 dialect, as if in a file in `tmp_path`."""
    with parse_context.parsing(parse_context.ParseContext(str(tmp_path / "dag.py"), Dialect.TWO)) as context:
        yield context


@pytest.fixture
def airflow3(empty_home, tmp_path):
    """Define the test's DAGs in the Airflow 3 dialect, as if in a file in `tmp_path`."""
    with parse_context.parsing(parse_context.ParseContext(str(tmp_path / "dag.py"), Dialect.THREE)) as context:
        yield context


@pytest.fixture(params=["airflow2", "airflow3"])
def both_dialects(request):
    """Run the test once with `airflow2` and once with `airflow3`."""
    return request.getfixturevalue(request.param)
