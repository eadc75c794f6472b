"""Find and kill all processes that a job started."""

import contextlib
import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import TypeVar

import psutil

from windward.protocol.fork_server import JOB_VARIABLE, OWNER_VARIABLE, ProcessTags

Key = TypeVar("Key")

_ALREADY_GONE = (ProcessLookupError, PermissionError, psutil.Error)
_JOB_ENTRY = re.compile(f"\0({JOB_VARIABLE}=[^\0]*)".encode())


def find_tree(jobs: Collection[ProcessTags]) -> set[psutil.Process]:
    """Return the living processes that any of the jobs started."""
    return {process for tree in find_trees(jobs).values() for process in tree}


def find_trees(jobs: Collection[ProcessTags]) -> dict[ProcessTags, set[psutil.Process]]:
    """Return the living processes that each job started, even those that left its session and lost their parent."""
    jobs_by_tag: dict[str, list[ProcessTags]] = defaultdict(list)
    for job in jobs:
        jobs_by_tag[f"pipe:[{job.output}]"].append(job)
        if job.job:
            jobs_by_tag[f"{JOB_VARIABLE}={job.job}"].append(job)
    sessions = {job: {job.leader} for job in jobs}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            for tag in _tags_of(pid):
                for job in jobs_by_tag.get(tag, ()):
                    sessions[job].add(os.getsid(pid))
    return _members_by_key({job: found - {os.getsid(0)} for job, found in sessions.items()})


def _tags_of(pid: int) -> Iterator[str]:
    """Yield what can link a process to a job: the job's id in its environment, and the pipes that it writes to."""
    if sys.platform != "linux":
        yield f"{JOB_VARIABLE}={psutil.Process(pid).environ().get(JOB_VARIABLE)}"
        return
    # Read /proc directly: this runs for every process on the machine, and psutil is ten times slower.
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        yield from map(os.fsdecode, _JOB_ENTRY.findall(b"\0" + file.read()))
    # Check the pipes too: /proc shows a fork's original environment, and a command may have an empty environment.
    for stream in (2, 1):
        yield os.readlink(f"/proc/{pid}/fd/{stream}")


def _session_members(leaders: set[int]) -> set[psutil.Process]:
    """Return the living members of the sessions with these leaders, and their descendants in other sessions."""
    return _members_by_key({None: leaders})[None]


def _members_by_key(leaders: Mapping[Key, set[int]]) -> dict[Key, set[psutil.Process]]:
    """Return the `_session_members` of several sets of leaders, from one scan."""
    wanted = {leader for group in leaders.values() for leader in group}
    members: dict[int, set[psutil.Process]] = defaultdict(set)
    for pid in psutil.pids():
        with contextlib.suppress(*_ALREADY_GONE):
            for leader in wanted.intersection((pid, os.getsid(pid))):
                members[leader] |= living([psutil.Process(pid)])
    children = _children_by_parent() if any(members.values()) else {}
    return {
        key: _with_descendants([member for leader in group for member in members[leader]], children)
        for key, group in leaders.items()
    }


def _children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError, IndexError, psutil.Error):
            children[_parent_of(pid)].append(pid)
    return children


def _parent_of(pid: int) -> int:
    if sys.platform != "linux":
        return psutil.Process(pid).ppid()
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return int(file.read().rpartition(b")")[2].split()[1])


def _with_descendants(members: list[psutil.Process], children: Mapping[int, list[int]]) -> set[psutil.Process]:
    found, seen = set(members), {member.pid for member in members}
    parents = list(found)
    for parent in parents:
        for pid in set(children.get(parent.pid, ())) - seen:
            seen.add(pid)
            with contextlib.suppress(*_ALREADY_GONE):
                child = psutil.Process(pid)
                if child.create_time() >= parent.create_time():  # Otherwise the parent's id has been reused.
                    parents.append(child)
                    found |= living([child])
    return found


def living(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Return those of the processes that are still running."""
    alive = set()
    for process in processes:
        with contextlib.suppress(*_ALREADY_GONE):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def has_exited(pid: int) -> bool:
    """Return whether a process has ended, even if its parent has not collected it yet."""
    try:
        return not living([psutil.Process(pid)])
    except psutil.NoSuchProcess:
        return True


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
