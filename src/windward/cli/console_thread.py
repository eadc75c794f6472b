"""Print from a thread, so that many lines, or a terminal or pipe that is not being read, cannot hold up a server."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Self

from windward.cli.output import print_line

log = logging.getLogger(__name__)

MAX_WAITING = 10_000
#: How long the end of the block waits for what has not been printed yet.
FINISH_SECONDS = 5.0


class ConsoleThread:
    """Calls functions that print, in order. If too many are waiting, it drops the next ones and says how many."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[int, Callable[[], None]] | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="console", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.put((self._dropped, lambda: None))
        self._waiting.put(None)
        self._thread.join(FINISH_SECONDS)

    def submit(self, print_event: Callable[[], None]) -> None:
        """Have a function called that prints one event."""
        if self._waiting.qsize() >= MAX_WAITING:
            self._dropped += 1
        else:
            self._waiting.put((self._dropped, print_event))
            self._dropped = 0

    def _run(self) -> None:
        for dropped, print_event in iter(self._waiting.get, None):
            try:
                with contextlib.suppress(OSError):  # A closed terminal is no reason to stop.
                    if dropped:
                        print_line(f"{dropped:,} events are not shown, since this output was not read in time.")
                    print_event()
            except Exception:
                log.exception("An event could not be printed")
