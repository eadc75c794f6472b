import pytest
from instance import Instance


@pytest.fixture
def windward(tmp_path):
    """A home and a folder of the test's own, with no server yet."""
    with Instance(tmp_path) as instance:
        yield instance
