"""Finds and kills everything that a job started."""

import contextlib
import os
import signal
import time
from collections.abc import Container, Iterable

import psutil

from windward.protocol.parents import JOB_VARIABLE, OWNER_VARIABLE

_ALREADY_GONE = (ProcessLookupError, PermissionError, psutil.Error)


def family_of(leaders: Iterable[int]) -> set[psutil.Process]:
    """The living members of the sessions that `leaders` lead, and their descendants in other sessions."""
    sessions = set(leaders)
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(*_ALREADY_GONE):
            if pid in sessions or os.getsid(pid) in sessions:
                found.add(psutil.Process(pid))
    for member in living(found):
        with contextlib.suppress(*_ALREADY_GONE):
            if member.ppid() not in {each.pid for each in found}:
                found.update(member.children(recursive=True))
    return living(found)


def living(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    alive = set()
    for process in processes:
        with contextlib.suppress(*_ALREADY_GONE):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> set[psutil.Process]:
    """Signal each process, and return those that could be reached."""
    reached = set()
    for process in processes:
        with contextlib.suppress(*_ALREADY_GONE):
            process.send_signal(number)
            reached.add(process)
    return reached


def kill_group(leader: int) -> None:
    with contextlib.suppress(*_ALREADY_GONE):
        os.killpg(leader, signal.SIGKILL)


def end_survivors(owner: str, unfinished_jobs: Container[str], grace: float) -> None:
    """Kill what a crashed server left running, and return only when it is dead.

    A daemon that a finished task started on purpose carries the id of a finished job, and is left alone.
    """
    marked, sessions = set(), set()
    for process in psutil.process_iter():
        with contextlib.suppress(*_ALREADY_GONE):
            environment = process.environ()
            job = environment.get(JOB_VARIABLE)
            if environment.get(OWNER_VARIABLE) == owner and (job is None or job in unfinished_jobs):
                marked.add(process)
                sessions.add(os.getsid(process.pid))
    if os.getsid(0) in sessions:  # This server was itself started by a task.
        marked, sessions = {each for each in marked if os.getsid(each.pid) != os.getsid(0)}, sessions - {os.getsid(0)}
    left = send(marked | family_of(sessions), signal.SIGTERM)
    deadline = time.monotonic() + grace
    while left := living(left) | family_of(sessions):
        if time.monotonic() > deadline and not send(left, signal.SIGKILL):
            return
        time.sleep(0.02)
