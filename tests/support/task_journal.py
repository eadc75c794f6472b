"""Evidence of what tasks did, which owes nothing to Windward's own records.

`install` puts this file in a DAG folder.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import time
from pathlib import Path


def record(root, what, **facts):
    """One write to a file that is only appended to, so that lines are whole and in the order of events."""
    with open(Path(root, "journal"), "ab", buffering=0) as file:
        file.write(json.dumps({"what": what, "at": time.monotonic(), **facts}).encode() + b"\n")


def journal(root):
    path = Path(root, "journal")
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def tell(what, ti, **facts):
    record(
        os.environ["SIGNALS"], what, key=_key_of(ti), attempt=ti.try_number, pid=os.getpid(), of=os.getppid(), **facts
    )


@contextlib.contextmanager
def alone(ti, **facts):
    """Gives the task's lock, which is free only when no process that was handed it is left."""
    with open(_lock_of(os.environ["SIGNALS"], _key_of(ti)), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell("beside itself", ti)
        tell("began", ti, **facts)
        yield lock
        tell("ended", ti)


def stubborn_child(lock, **options):
    """It holds the lock, in a session of its own, and once it has been returned only SIGKILL ends it."""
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
    return [
        line
        for line in journal(root)
        if line["what"] == what and line["key"][0] == dag_id and task_id in (None, line["key"][2])
    ]


def is_free(root, line):
    """Whether nothing is left that holds the lock of the task in a line of the journal."""
    with open(_lock_of(root, line["key"])) as lock, contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def install(instance):
    instance.write("task_journal.py", Path(__file__).read_bytes())


def _key_of(ti):
    return [ti.dag_id, ti.run_id, ti.task_id, ti.map_index]


def _lock_of(root, key):
    return Path(root, " ".join(map(str, key)) + ".lock")
