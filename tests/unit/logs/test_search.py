import logging
import unicodedata

import pytest

from windward.logs import reader
from windward.logs.reader import FileLogSource, search
from windward.secrets.masking import Masker

#: Each line with the level of its entry, and the millisecond in which it was written.
ENTRIES = """\
- 0 plain output
I 0 INFO - no error here
I 0   nor here
W 0 WARNING - slow
W 0   and why
E 1 ERROR - the first call failed
E 1 Traceback (most recent call last):
E 1   File "a.py", line 1, in call
E 1     get("INFO - x")
E 1 KeyError: 'a'
E 1
E 1 During handling of the above exception, another exception occurred:
E 1
E 1 Traceback (most recent call last):
E 1   File "a.py", line 3, in call
E 1 ValueError: the pod said INFO - b
E 1 its second line, as 0.1.0 wrote it
- 2 going on
- 2   indented output
E 2 ERROR - Traceback (most recent call last):
E 2 \t  File "a.py", line 1, in call
E 2 \tOSError: first line
E 2 \tsecond line
- 2 going on again
E 2 \x1b[31mERROR\x1b[0m - in colour
- 2 more output
E 3 [2024-01-01T00:00:00.000+0000] {taskinstance.py:1} ERROR - written by Airflow 2
E 3 {"timestamp":"2024-01-01T00:00:00","level":"error","event":"written by Airflow 3"}
- 3 Failed: 0
E 4 ....Failed: ProgrammingError: no such column
E 4 LINE 1: SELECT nope
E 4   File "a.py", line 9, in load
E 4     run(sql)
- 5 the callback prints
E 6 on_failure_callback failed: OSError: no route
E 7 Killed: the process got signal 9 (Killed)
- 8 the next attempt prints
E 9 on_kill or the retry policy failed too: OSError: no route
"""


@pytest.fixture
def found(tmp_path, monkeypatch):
    """Search a log two lines at a time, in blocks so small that entries lie across them."""

    def run(content, text="", level=logging.NOTSET, secrets=(), page_bytes=400):
        monkeypatch.setattr(reader, "PAGE_BYTES", page_bytes)
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        lines, start = [], 0
        while True:
            page = search(FileLogSource(tmp_path / "log"), start, 2, text=text, level=level, mask=Masker(secrets).mask)
            lines += [line.text for line in page.lines]
            if (start := page.end) == page.size:
                return lines

    return run


def test_a_search_finds_lines_across_the_blocks_that_it_reads(found):
    content = b"".join(b"line %d \xff%s\n" % (n, b" Needle" * (n % 7 == 0)) for n in range(50))

    assert [int(line.split()[1]) for line in found(content, "needle", page_bytes=64)] == list(range(0, 50, 7))


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("\x1b[1;31m3\x1b[0m tests failed", "3 tests"),
        ("pay\x1b[01;31m\x1b[Kment\x1b[m\x1b[K", "payment"),
        ("\x1b]8;;file:///a\x1b\\a link\x1b]8;;\x1b\\ here", "link here"),
        ("ОШИБКА загрузки", "Ошибка"),
        ("échec", "ÉCHEC"),
        ("Straße", "STRASSE"),
        ("İSTANBUL", "istanbul"),
        (unicodedata.normalize("NFD", "매출.csv"), "매출"),
    ],
)
def test_a_search_ignores_colours_and_case_in_any_script(found, line, text):
    assert found(f"before\n{line}\nafter\n", text) == [line]


def test_a_search_matches_neither_colour_codes_nor_secrets(found):
    assert found("\x1b[31mred\n", "31m") == []
    assert found("the key is hunter22\n", "hunter", secrets=["hunter22"]) == []


def test_a_search_finds_a_line_that_has_not_ended(found):
    assert found("one\nloading 40%", "40%") == ["loading 40%"]


@pytest.mark.parametrize(("level", "kept"), [(logging.ERROR, "E"), (logging.WARNING, "EW")])
def test_a_level_keeps_whole_entries_with_their_tracebacks(found, level, kept):
    entries = [(line[0], line[2], line[4:]) for line in ENTRIES.splitlines()]
    content = "".join(f"2024-01-01T00:00:00.00{moment}Z {text}\n" for _, moment, text in entries)

    assert found(content, level=level) == [text for kind, _, text in entries if kind in kept]
    assert found(content, "keyerror", level) == ["KeyError: 'a'"]


def test_a_level_keeps_all_lines_of_an_entry_that_airflow_wrote(found):
    start = "[2024-01-01T00:00:00.000+0000] {taskinstance.py:1}"
    error = [
        f"{start} ERROR - The query failed:",
        "SELECT nope",
        "Traceback (most recent call last):",
        '  File "a.py", line 9, in load',
        'psycopg2.errors.UndefinedColumn: column "nope" does not exist',
        "LINE 1: SELECT nope",
        "               ^",
    ]
    content = "\n".join([f"{start} INFO - before", *error, f"{start} INFO - after", "its second line", ""])

    assert found(content, level=logging.ERROR) == error
