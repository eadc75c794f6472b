"""The pytest plugin. Only pytest imports it, and it imports no more of Windward until a test asks for the fixture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from windward.testing import Kit


@pytest.fixture
def dag_kit() -> Iterator[Kit]:
    """Runs DAGs in an empty Windward of this test's own: `dag_kit.run("dags/etl.py", replace={"fetch": [1, 2]})`."""
    from windward.testing import Kit

    with Kit() as kit:
        yield kit
