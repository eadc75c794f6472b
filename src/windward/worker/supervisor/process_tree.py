"""Finds and kills everything that a job started."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection, Container, Iterable

import psutil

from windward.protocol.fork_server import JOB_VARIABLE, OWNER_VARIABLE, ProcessTags

_ALREADY_GONE = (ProcessLookupError, PermissionError, psutil.Error)


def find_tree(jobs: Collection[ProcessTags]) -> set[psutil.Process]:
    """All that lives of what these jobs started, even in a session of its own whose parent has died."""
    marks = {f"{JOB_VARIABLE}={each.job}".encode() for each in jobs if each.job}
    pipes = {f"pipe:[{each.output}]" for each in jobs}
    sessions = {each.leader for each in jobs}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if (session := os.getsid(pid)) not in sessions and _is_stray(pid, marks, pipes):
                sessions.add(session)
    return _members_of(sessions - {os.getsid(0)})


def _is_stray(pid: int, marks: set[bytes], pipes: set[str]) -> bool:
    if sys.platform != "linux":
        return f"{JOB_VARIABLE}={psutil.Process(pid).environ().get(JOB_VARIABLE)}".encode() in marks
    # Every process of the machine is looked at, and psutil would take ten times as long.
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        if not marks.isdisjoint(file.read().split(b"\0")):
            return True
    # A fork shows the environment that the warm parent began with, and a command may be given an empty one.
    return any(os.readlink(f"/proc/{pid}/fd/{stream}") in pipes for stream in (2, 1))


def _members_of(leaders: Iterable[int]) -> set[psutil.Process]:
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


def send_signal(processes: Iterable[psutil.Process], number: signal.Signals) -> set[psutil.Process]:
    """Signal each process, and return those that could be reached."""
    reached = set()
    # Oldest first, or a task could see its command end, and report a result, before its own signal came.
    for process in sorted(processes, key=_age_order):
        with contextlib.suppress(*_ALREADY_GONE):
            process.send_signal(number)
            reached.add(process)
    return reached


def _age_order(process: psutil.Process) -> tuple[float, int]:
    try:
        return process.create_time(), process.pid
    except _ALREADY_GONE:
        return 0, process.pid


def kill_group(leader: int) -> None:
    with contextlib.suppress(*_ALREADY_GONE):
        os.killpg(leader, signal.SIGKILL)


def kill_orphans(owner: str, unfinished_jobs: Container[str], grace: float) -> None:
    """Kill what a crashed server left running, and return only when it is dead.

    A daemon that a finished task started on purpose carries the id of a finished job, and is left alone.
    """
    deadline = time.monotonic() + grace
    # Again and again, since one may start another in a new session as it ends.
    while left := send_signal(_members_of(sessions := _marked_sessions(owner, unfinished_jobs)), signal.SIGTERM):
        while left := living(left) | _members_of(sessions):
            if time.monotonic() > deadline and not send_signal(left, signal.SIGKILL):
                return
            time.sleep(0.02)


def terminate_trees(jobs: Collection[ProcessTags], grace: float) -> None:
    """TERM now and KILL later. Returns only when all that they started is dead."""
    left, deadline = send_signal(find_tree(jobs), signal.SIGTERM), time.monotonic() + grace
    while left := living(left) or find_tree(jobs):
        if time.monotonic() > deadline and not send_signal(left | find_tree(jobs), signal.SIGKILL):
            return
        time.sleep(0.02)


def _marked_sessions(owner: str, unfinished_jobs: Container[str]) -> set[int]:
    sessions = set()
    for process in psutil.process_iter():
        with contextlib.suppress(*_ALREADY_GONE):
            environment = process.environ()
            job = environment.get(JOB_VARIABLE)
            if environment.get(OWNER_VARIABLE) == owner and (job is None or job in unfinished_jobs):
                sessions.add(os.getsid(process.pid))
    return sessions - {os.getsid(0)}  # This server may itself have been started by a task.
