"""Keeps `os._exit()` in a task from ending the test that shares its process, which would pass for a success."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from windward.protocol.reports import Finished, Outcome, Report
from windward.runner.failures import failure_from_exception


class Exited(BaseException):
    pass


#: Also those that the task caught. Under a server it would have had no such chance.
caught: list[Exited] = []


def fail_if_exited(launch: str, attempt: Callable[[], Report]) -> Report:
    caught.clear()
    report = attempt()
    if caught and not (isinstance(report, Finished) and report.failure):
        return Finished(launch=launch, outcome=Outcome.FAILED, failure=failure_from_exception(caught[0]))
    return report


@contextlib.contextmanager
def intercept_os_exit() -> Iterator[None]:
    really_exit, pid, thread = os._exit, os.getpid(), threading.current_thread()

    def exit_(status: int) -> NoReturn:
        if os.getpid() != pid:  # This is how a fork is meant to end.
            really_exit(status)
        error = Exited(f"os._exit({status}) was called before the task had a result. Return instead.")
        if threading.current_thread() is not thread:
            print(f"Failed: {error}", file=sys.stderr, flush=True)
            really_exit(1)
        caught.append(error)
        raise error

    os._exit = exit_
    try:
        yield
    finally:
        os._exit = really_exit
        caught.clear()
