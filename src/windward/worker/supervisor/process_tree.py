"""Find and kill all processes that a job started."""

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
    """Return the living processes that the jobs started, even those that left their session and lost their parent."""
    variables = {f"{JOB_VARIABLE}={job.job}".encode() for job in jobs if job.job}
    pipes = {f"pipe:[{job.output}]" for job in jobs}
    sessions = {job.leader for job in jobs}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            session = os.getsid(pid)
            if session not in sessions and _has_tags(pid, variables, pipes):
                sessions.add(session)
    return _session_members(sessions - {os.getsid(0)})


def _has_tags(pid: int, variables: set[bytes], pipes: set[str]) -> bool:
    """Return whether a process has a job's id in its environment, or writes to a job's output pipe."""
    if sys.platform != "linux":
        return f"{JOB_VARIABLE}={psutil.Process(pid).environ().get(JOB_VARIABLE)}".encode() in variables
    # Read /proc directly: this runs for every process on the machine, and psutil is ten times slower.
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        if not variables.isdisjoint(file.read().split(b"\0")):
            return True
    # Check the pipes too: /proc shows a fork's original environment, and a command may have an empty environment.
    return any(os.readlink(f"/proc/{pid}/fd/{stream}") in pipes for stream in (2, 1))


def _session_members(leaders: Iterable[int]) -> set[psutil.Process]:
    """Return the living members of the sessions with these leaders, and their descendants in other sessions."""
    sessions = set(leaders)
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(*_ALREADY_GONE):
            if pid in sessions or os.getsid(pid) in sessions:
                found.add(psutil.Process(pid))
    for member in living(found):
        with contextlib.suppress(*_ALREADY_GONE):
            if member.ppid() not in {process.pid for process in found}:
                found.update(member.children(recursive=True))
    return living(found)


def living(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Return those of the processes that are still running."""
    alive = set()
    for process in processes:
        with contextlib.suppress(*_ALREADY_GONE):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def send_signal(processes: Iterable[psutil.Process], number: signal.Signals) -> set[psutil.Process]:
    """Signal each process, and return those that could be reached."""
    reached = set()
    # Signal parents first, or a task could see its command die and report a result before it is signalled itself.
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
    """Send SIGKILL to a process group, if it still exists."""
    with contextlib.suppress(*_ALREADY_GONE):
        os.killpg(leader, signal.SIGKILL)


def kill_orphans(owner: str, unfinished_jobs: Container[str], grace: float) -> None:
    """Kill what a crashed server left running, and return only when it is dead.

    A daemon that a finished task started on purpose carries the id of a finished job, and is left alone.
    """
    deadline = time.monotonic() + grace
    while True:  # Repeat, since a dying process may start a child in a new session.
        sessions = _orphaned_sessions(owner, unfinished_jobs)
        remaining = send_signal(_session_members(sessions), signal.SIGTERM)
        if not remaining:
            return
        while remaining := living(remaining) | _session_members(sessions):
            if time.monotonic() > deadline and not send_signal(remaining, signal.SIGKILL):
                return
            time.sleep(0.02)


def terminate_trees(jobs: Collection[ProcessTags], grace: float) -> None:
    """Send SIGTERM to all that the jobs started, and SIGKILL after `grace` seconds. Return once all are dead."""
    remaining, deadline = send_signal(find_tree(jobs), signal.SIGTERM), time.monotonic() + grace
    while remaining := living(remaining) or find_tree(jobs):
        if time.monotonic() > deadline and not send_signal(remaining | find_tree(jobs), signal.SIGKILL):
            return
        time.sleep(0.02)


def _orphaned_sessions(owner: str, unfinished_jobs: Container[str]) -> set[int]:
    """Return the sessions of the owner's fork servers and unfinished jobs."""
    sessions = set()
    for process in psutil.process_iter():
        with contextlib.suppress(*_ALREADY_GONE):
            environment = process.environ()
            job = environment.get(JOB_VARIABLE)
            if environment.get(OWNER_VARIABLE) == owner and (job is None or job in unfinished_jobs):
                sessions.add(os.getsid(process.pid))
    return sessions - {os.getsid(0)}  # This server may itself have been started by a task.
