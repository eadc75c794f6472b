"""The pytest plugin that provides the `dag_kit` fixture. It imports the kit only when a test uses the fixture."""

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
