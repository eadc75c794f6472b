import pytest

from windward.dag_processor.discovery import find_plugin_sources
from windward.settings import load_settings


@pytest.mark.parametrize(
    ("code", "is_source"),
    [
        ("import os\nlog = logging.getLogger(__name__)\ndef f():\n    g()\nclass A:\n    x = field()", False),
        ("if __name__ == '__main__':\n    main()", False),
        ("not python", False),
        ("if not os.getenv('A'):\n    os.environ['A'] = '1'", True),
        ("try:\n    sentry_sdk.init()\nexcept Exception:\n    pass", True),
        ("def setup(): pass\n_done = setup()", True),
        ("\ufeff설정()\r\n", True),
        ("Hook.timeout += 1", True),
        ("class Mine(CompanyPlugin): pass", True),
    ],
)
def test_a_file_is_loaded_if_it_defines_a_plugin_or_has_a_side_effect(empty_home, code, is_source):
    (empty_home / "plugins").mkdir(parents=True)
    (empty_home / "plugins/file.py").write_bytes(code.encode())

    assert [source.location for source in find_plugin_sources(load_settings())] == (["file.py"] if is_source else [])
