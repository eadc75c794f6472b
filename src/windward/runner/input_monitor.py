"""Detect a change to any file that a fork server's preloaded code has read."""

import ctypes
import os
import sys
import time
from collections.abc import Iterable

from windward.protocol import fork_server

#: Package files are checked this often even without an inotify event. A change on a network disk raises none.
PACKAGE_CHECK_SECONDS = 1.0
#: IN_MODIFY, IN_ATTRIB, IN_MOVE, IN_CREATE, IN_DELETE, IN_DELETE_SELF and IN_MOVE_SELF.
_INOTIFY_CHANGES = 0xFC6


class InputMonitor:
    """Checks data files every time. Package files are too many for that, so inotify says when to check them."""

    def __init__(self, inputs: fork_server.ImportInputs) -> None:
        self._inputs = inputs
        self._changed = False
        self._next_package_check = 0.0
        self._inotify = _watch_folders_of(inputs.package_files) if inputs.package_files else None

    def has_changed(self) -> bool:
        """Return whether importing the libraries again could give another result."""
        self._changed = self._changed or fork_server.has_any_changed(self._inputs.data_files, reopen=True)
        if not self._changed and (self._may_have_events() or time.monotonic() >= self._next_package_check):
            self._changed = fork_server.has_any_changed(self._inputs.package_files)
            self._next_package_check = time.monotonic() + PACKAGE_CHECK_SECONDS
        return self._changed

    def close(self) -> None:
        if self._inotify is not None:
            os.close(self._inotify)

    def _may_have_events(self) -> bool:
        try:
            return self._inotify is None or bool(os.read(self._inotify, 8192))
        except BlockingIOError:
            return False


def _watch_folders_of(paths: Iterable[str]) -> int | None:
    """Return an inotify descriptor that is readable once any of the paths may have changed. None if unavailable.

    A library such as watchfiles would need a thread, and would report a change only some time after it.
    """
    if sys.platform != "linux":
        return None
    folders = set()
    for path in paths:
        folder = os.path.dirname(path)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        folders.update([folder, path] if os.path.isdir(path) else [folder])
    libc = ctypes.CDLL(None)
    inotify: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if inotify < 0:
        return None
    if all(libc.inotify_add_watch(inotify, os.fsencode(folder), _INOTIFY_CHANGES) >= 0 for folder in folders):
        return inotify
    os.close(inotify)
    return None
