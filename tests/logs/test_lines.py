from hypothesis import given
from hypothesis import strategies as st

from windward.logs.lines import MAX_LINE, LineSplitter
from windward.secrets.masking import Masker

SECRET = "p@ss-비밀"


def lines_of(data, size):
    splitter = LineSplitter(Masker([SECRET]))
    lines = [line for at in range(0, len(data), size) for line in splitter.feed(data[at : at + size])]
    return lines + splitter.finish()


@given(st.lists(st.sampled_from([SECRET, "\n", "p@ss", "가", " "])), st.integers(1, 9))
def test_a_secret_is_masked_however_the_stream_is_cut(parts, size):
    text = "".join(parts)

    assert lines_of(text.encode(), size) == text.replace(SECRET, "***").splitlines()


@given(st.integers(-12, 2))
def test_a_secret_at_the_cut_of_an_endless_line_is_masked(offset):
    lines = lines_of(("x" * (MAX_LINE + offset) + SECRET + "y" * MAX_LINE).encode(), 4099)

    assert "".join(lines) == "x" * (MAX_LINE + offset) + "***" + "y" * MAX_LINE
    assert max(map(len, lines)) == MAX_LINE


def test_bytes_that_are_not_text_are_replaced():
    assert lines_of(b"a\xffb\r\n", 1) == ["a\ufffdb"]
