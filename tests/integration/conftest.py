import pytest

from support.instance import WindwardInstance


@pytest.fixture
def windward(tmp_path):
    """A home and a folder of the test's own, with no server yet."""
    with WindwardInstance(tmp_path) as instance:
        yield instance
