"""Copy the memory pages that a task will write to while its runner still waits for the job. Linux only.

After a fork, the first write to each page makes the kernel copy it. A trivial task touches over 1,000 pages, since
Python counts references, and that takes longer than the task's own code. Copying early changes no value.
"""

import array
import contextlib
import ctypes
import mmap
import os
import re
import select
import socket
from pathlib import Path

#: From Linux 5.14. An older kernel rejects it, and the pages are then copied as they are written.
_MADV_POPULATE_WRITE = 23
#: In the top byte of an entry of /proc/self/pagemap: the page is in memory, and no other process has it.
_OWN_PAGES = re.compile(b"\x81+")
_ENTRY_BYTES = 8
_MAX_RANGES = 2000
#: Allocators reserve huge regions, whose entries would be slow to read.
_MAX_REGION_BYTES = 64 << 20
_RANGES_BETWEEN_POLLS = 32


class HotPages:
    """The pages that an earlier runner of one fork server has written to, in memory that they all share."""

    def __init__(self) -> None:
        #: The start and the length of each range of addresses, followed by zeros.
        self._ranges = memoryview(mmap.mmap(-1, 2 * _MAX_RANGES * 8)).cast("Q")
        self._regions = _writable_regions()
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def record(self) -> None:
        """Note which of the fork server's pages this runner has copied."""
        found = array.array("Q")
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for start, size in self._regions:
                first, count = start // mmap.PAGESIZE, size // mmap.PAGESIZE
                entries = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
                for pages in _OWN_PAGES.finditer(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]):
                    found.extend([start + pages.start() * mmap.PAGESIZE, len(pages[0]) * mmap.PAGESIZE])
        found.extend([0] * len(self._ranges))
        self._ranges[:] = found[: len(self._ranges)]

    def copy_until_readable(self, connection: socket.socket) -> None:
        """Copy the recorded pages, and stop early if something arrives on the socket."""
        for number, (start, size) in enumerate(zip(self._ranges[::2], self._ranges[1::2], strict=True)):
            if not size or (number % _RANGES_BETWEEN_POLLS == 0 and select.select([connection], [], [], 0)[0]):
                return
            self._madvise(start, size, _MADV_POPULATE_WRITE)


def _writable_regions() -> list[tuple[int, int]]:
    """Return the start and the size of each region of this process's memory that a fork copies on write."""
    regions = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        if permissions == b"rw-p" and end - start <= _MAX_REGION_BYTES:
            regions.append((start, end - start))
    return regions
