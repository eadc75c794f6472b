import runpy

import pytest

from windward.runner.failures import failure_from_exception


def test_a_line_with_a_generator_expression_is_shown_once(empty_home, tmp_path):
    (file := tmp_path / "dag.py").write_text("def total():\n    return sum(int(each) for each in 'x')\ntotal()\n")
    with pytest.raises(ValueError, match="invalid literal") as raised:
        runpy.run_path(str(file))

    frames = [frame for frame in failure_from_exception(raised.value).frames if frame.path == str(file)]

    assert [(frame.line, frame.function) for frame in frames] == [(2, "total"), (3, "<module>")]
