"""Secrets are written in capitals here, and all other text is not, so any capital that shows is a leak."""

import itertools
import re
from unittest import mock

from hypothesis import example, given, settings, strategies as st

from windward.logs import writer
from windward.secrets.masking import MASK, MAX_LENGTH, Masker, secrets_of_value
from windward.worker.supervisor.process import ProcessOutput

#: So few letters that secrets often overlap, and begin alike.
LINES = st.text("AB가", min_size=4, max_size=9)
SECRETS = st.lists(LINES | st.tuples(LINES, LINES).map("\n".join), min_size=1, max_size=3)
PLAIN = st.text("xy é\n", max_size=12)


@st.composite
def texts(draw):
    """Secrets, and a text in which they stand alone, side by side, or run into each other."""
    secrets, text = draw(SECRETS), ""
    for part in draw(st.lists(PLAIN | st.sampled_from(secrets), max_size=8)):
        shared = [n for n in range(len(part)) if text.endswith(part[:n])] or [0]
        text += part[draw(st.sampled_from(shared)) :]
    return secrets, text


def leaks(text):
    return re.findall("[AB가]+", text)


def plain(text):
    return re.sub(r"[AB가*\n]", "", text)


@given(texts())
@example((["AAAB", "ABBB"], "AAABBB"))
def test_nothing_of_a_secret_is_left_and_nothing_else_is_lost(case):
    secrets, text = case

    masked = Masker(secrets[:1], parent=Masker(secrets[1:])).mask(text)

    assert (leaks(masked), plain(masked)) == ([], plain(text))


@settings(max_examples=300)
@given(texts(), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 20))
@example((["AAAA", "AAAABBBBB"], "x" * 20 + "AAAABBBBB"), [25], 4)
def test_no_cut_into_chunks_or_into_lines_shows_a_part_of_a_secret(case, sizes, longest_line):
    secrets, text = case
    splitter, data, written = writer.LineSplitter(Masker(secrets)), text.encode(), []

    with mock.patch.object(writer, "MAX_LINE", longest_line):
        for size in itertools.cycle(sizes):
            written += splitter.feed(data[:size])
            if not (data := data[size:]):
                break
        written += splitter.finish()

    assert (leaks("".join(written)), plain("".join(written))) == ([], plain(text))
    assert max(map(len, written), default=0) <= longest_line


@settings(max_examples=300)
@given(texts(), st.integers(5, 40), st.integers(1, 60))
def test_text_that_is_cut_before_and_after_masking_shows_no_part_of_a_secret(case, kept, sent):
    secrets, text = case

    shown = ProcessOutput(Masker(secrets), None, []).masked_text(text[:sent], kept, sent)

    assert leaks(shown) == []
    assert len(shown) <= kept


@settings(max_examples=20)
@given(st.integers(-3, 3), st.integers(1, 3))
def test_a_long_value_under_a_sensitive_name_is_masked_to_its_end(offset, pieces):
    secret = "".join(map(str, range(9000)))[: pieces * MAX_LENGTH + offset]

    masked = Masker(secrets_of_value({"private_key": secret})).mask(f"<{secret}>")

    assert masked.replace(MASK, "") == "<>"
