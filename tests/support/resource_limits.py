"""Small disks that a test can fill, and a memory limit for a server."""

import contextlib
import errno
import os
import subprocess
import sys

from support import servers

_RUN_WITH_LIMIT = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]) << 20,) * 2)
os.execv(sys.executable, [sys.executable, "-m", "windward", *sys.argv[2:]])
"""


def memory_limited(mib):
    """Return a `command` for `WindwardInstance` that limits the memory of the server and of each of its children."""
    return sys.executable, "-c", _RUN_WITH_LIMIT, mib


class SmallDisk(contextlib.AbstractContextManager):
    """A tmpfs of a fixed size, mounted at `path`."""

    def __init__(self, path, mib, inodes=1000):
        if sys.platform != "linux" or os.geteuid():
            servers.skip_or_fail("This mounts a tmpfs, so run it as root on Linux.")
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        options = f"size={mib}m,nr_inodes={inodes},mode=700"
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "windward-test", path]).returncode:
            servers.skip_or_fail("Root cannot mount a tmpfs here. In a container, add the capability SYS_ADMIN.")

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    @contextlib.contextmanager
    def filled(self, leaving=0):
        """Fill the disk until the block ends, except for `leaving` bytes."""
        assert os.path.ismount(self.path)
        with open(filler := self.path / "filler", "wb", buffering=0) as file:
            with _until_full():
                while True:
                    file.write(bytes(1 << 20))
            file.truncate(file.tell() - leaving)
        try:
            yield
        finally:
            filler.unlink()

    @contextlib.contextmanager
    def out_of_inodes(self):
        """Use up the disk's inodes until the block ends."""
        assert os.path.ismount(self.path)
        made = []
        with _until_full():
            while True:
                (path := self.path / f"filler{len(made)}").touch()
                made.append(path)
        try:
            yield
        finally:
            for path in made:
                path.unlink()


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
