import threading

from windward.cli import console_thread
from windward.cli.console_thread import ConsoleThread


def test_output_that_is_not_read_holds_up_nobody_and_the_dropped_events_are_counted(monkeypatch):
    printed, is_blocked, is_read = [], threading.Event(), threading.Event()
    monkeypatch.setattr(console_thread, "MAX_WAITING", 2)
    monkeypatch.setattr(console_thread, "print_line", printed.append)

    with ConsoleThread() as thread:
        thread.submit(lambda: is_blocked.set() or is_read.wait())
        is_blocked.wait()
        for number in range(5):
            thread.submit(lambda number=number: printed.append(number))
        is_read.set()

    assert printed == [0, 1, "3 events are not shown, since this output was not read in time."]
