from hypothesis import given, strategies as st

from windward.logs.writer import MAX_LINE, LineSplitter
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


@given(st.integers(1, 40))
def test_a_carriage_return_ends_a_line_and_makes_no_empty_one(size):
    assert lines_of(b"\r10%\r20%\r\ndone\r\r\n\r\n\rlast\r", size) == ["10%", "20%", "done", "", "last"]


def test_an_unfinished_line_shows_all_but_what_may_become_a_secret():
    splitter = LineSplitter(Masker([SECRET, "x" * 500]))

    shown = [(splitter.feed(part.encode()), splitter.unfinished) for part in ("as p@s", "s-비밀 or p@", "rt", "\n")]

    assert shown == [([], "as "), ([], "as *** or "), ([], "as *** or p@rt"), (["as *** or p@rt"], "")]


def test_a_short_secret_that_is_split_across_writes_is_masked():
    splitter = LineSplitter(Masker(["q7z"]))

    assert splitter.feed(b"pin q7") + splitter.feed(b"z\n") == ["pin ***"]


def test_a_secret_with_colour_codes_inside_is_masked():
    assert lines_of("is p@\x1b[01;31m\x1b[Kss\x1b[m-비밀\n".encode(), 99) == ["is ***"]
