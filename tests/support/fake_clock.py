"""A fake clock for the processes that a test starts. The machine's own clock is not changed."""

from pathlib import Path

from support import servers

# libfaketime 0.9.10 breaks `time.sleep` from Python 3.11 on, and timed waits if it fakes the monotonic clock.
_SITECUSTOMIZE = """
import select, time
from pathlib import Path

def monotonic(real=time.monotonic, passed=Path(__file__).with_name("passed")):
    return real() + float(passed.read_bytes())

time.monotonic = monotonic
time.sleep = lambda seconds: select.select([], [], [], seconds) and None
"""


class FakeClock:
    """A clock based on libfaketime. Processes use it if they get `environment` or are started with `prefix`.

    Do not SIGKILL such a process: libfaketime would leave files in /dev/shm that break a later one.
    """

    def __init__(self, folder, off_by=0):
        found = [*Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")]
        library = found[0] if found else servers.skip_or_fail("This needs libfaketime. Try `apt install faketime`.")
        self._folder, self._wall, self._passed = folder, off_by, 0
        folder.mkdir(parents=True)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.let_pass(0)
        self.environment = {
            "LD_PRELOAD": str(library),
            "PYTHONPATH": str(folder),
            "FAKETIME_TIMESTAMP_FILE": str(folder / "wall"),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }
        #: Put this before a command to run it with this clock.
        self.prefix = ["env", *map("=".join, self.environment.items())]

    def step(self, seconds):
        """Move only the wall clock, as when someone sets the time."""
        self._wall += seconds
        self._write("wall", f"{round(self._wall):+d}")

    def let_pass(self, seconds):
        """Advance both the wall clock and Python's monotonic clock."""
        self._passed += seconds
        self._write("passed", str(self._passed))
        self.step(seconds)

    def _write(self, name, text):
        (self._folder / "draft").write_text(text)
        (self._folder / "draft").replace(self._folder / name)
