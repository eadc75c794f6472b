import pytest

from support.instance import WindwardInstance


@pytest.fixture
def windward(tmp_path):
    """A `WindwardInstance` for one test. Its server is not started."""
    with WindwardInstance(tmp_path) as instance:
        yield instance
