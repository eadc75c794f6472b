"""A journal and file locks that record what tasks really did, independently of Windward's database.

`install` copies this file into a DAG folder, so that tasks can import it.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import time
from pathlib import Path


def record(root, what, **facts):
    """Append an entry. It is a single write, so entries are never interleaved and stay in order."""
    with open(Path(root, "journal"), "ab", buffering=0) as file:
        file.write(json.dumps({"what": what, "at": time.monotonic(), **facts}).encode() + b"\n")


def journal(root):
    """Return all entries, oldest first."""
    path = Path(root, "journal")
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def record_event(what, ti, **facts):
    """Append an entry for a task instance. Tasks and callbacks call this."""
    record(
        os.environ["SIGNALS"], what, key=_key_of(ti), attempt=ti.try_number, pid=os.getpid(), of=os.getppid(), **facts
    )


@contextlib.contextmanager
def task_lock(ti, **facts):
    """Hold the task instance's lock, and record "began" and "ended". If it is taken, also record "overlapped".

    The lock stays taken for as long as any process that inherited it is alive.
    """
    with open(_lock_of(os.environ["SIGNALS"], _key_of(ti)), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            record_event("overlapped", ti)
        record_event("began", ti, **facts)
        yield lock
        record_event("ended", ti)


def stubborn_child(lock, **options):
    """Start a process that holds the lock, in a session of its own. Only SIGKILL ends it."""
    child = subprocess.Popen(
        ["/bin/sh", "-c", "trap '' TERM; echo; exec sleep 300"],
        pass_fds=[lock.fileno()],
        start_new_session=True,
        stdout=subprocess.PIPE,
        **options,
    )
    child.stdout.readline()
    return child


def seen(root, what, dag_id, task_id=None):
    """Return the entries of one kind for a DAG, or for one of its tasks."""
    return [
        line
        for line in journal(root)
        if line["what"] == what and line["key"][0] == dag_id and task_id in (None, line["key"][2])
    ]


def is_free(root, line):
    """Return whether no process holds the lock of the task instance in a journal entry."""
    with open(_lock_of(root, line["key"])) as lock, contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def install(instance):
    """Copy this module into the instance's DAG folder."""
    instance.write("task_journal.py", Path(__file__).read_bytes())


def _key_of(ti):
    return [ti.dag_id, ti.run_id, ti.task_id, ti.map_index]


def _lock_of(root, key):
    return Path(root, " ".join(map(str, key)) + ".lock")
