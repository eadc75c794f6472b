"""The pytest plugin: the `dag_kit` fixture, and a warning if the tests import a real Airflow.

It imports each part only when it is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from windward.testing import Kit


@pytest.fixture
def dag_kit() -> Iterator[Kit]:
    """A `Kit` that runs DAGs in an empty Windward home: `dag_kit.run("dags/etl.py", replace={"fetch": [1, 2]})`."""
    from windward.testing import Kit

    with Kit() as kit:
        yield kit


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Warn if the tests used a real Airflow. It is in the summary, which `-q` and warning filters do not hide."""
    from windward.packages import environment_checks

    if warning := environment_checks.after_tests():
        terminalreporter.write_line(f"Warning: {warning}", yellow=True)
