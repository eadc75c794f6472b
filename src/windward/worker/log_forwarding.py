"""Send the logs of triggers to a server, where logs are kept in the database. A launch's log goes with its reports."""

import asyncio
import os
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

from windward.logs.writer import LogFile, LogFolder
from windward.worker.lease_holder import LOG_SECONDS, read_whole_lines


class ForwardedLogs(LogFolder):
    """Buffers logs in the folder `path`, and passes their lines to `append` with a log's name and a unique id."""

    def __init__(self, path: Path, append: Callable[[str, bytes, str], Awaitable[None]]) -> None:
        super().__init__(path)
        self._append = append
        self._buffers: dict[_BufferedLog, asyncio.Task[None]] = {}

    def open(self, name: str) -> LogFile:
        buffer = _BufferedLog(name, self.path)
        self._buffers[buffer] = asyncio.create_task(self._copy_until_closed(buffer))
        return buffer

    async def stored(self, name: str) -> None:
        for buffer in list(self._buffers):
            if buffer.name == name:
                await self._copy(buffer)

    async def _copy_until_closed(self, buffer: "_BufferedLog") -> None:
        with buffer.reader:
            while not buffer.is_closed or buffer.copied < buffer.size():
                await buffer.changed.wait()
                await asyncio.sleep(LOG_SECONDS)
                buffer.changed.clear()
                await self._copy(buffer)
            del self._buffers[buffer]

    async def _copy(self, buffer: "_BufferedLog") -> None:
        end = buffer.size()
        async with buffer.lock:
            while buffer.copied < end:
                lines = read_whole_lines(buffer.reader, buffer.copied, end)
                await self._append(buffer.name, lines, f"{buffer.id}:{buffer.copied}")
                buffer.copied += len(lines)


class _BufferedLog(LogFile):
    """A log buffered in a deleted temporary file, so that a slow database costs neither memory nor a trigger's time."""

    def __init__(self, name: str, folder: Path) -> None:
        descriptor, path = tempfile.mkstemp(prefix=".log-", dir=folder)
        self.reader = os.fdopen(descriptor, "rb", buffering=0)
        try:
            super().__init__(Path(path))
        finally:
            os.unlink(path)
        self.name, self.id = name, uuid.uuid4().hex
        #: How many bytes have been sent.
        self.copied = 0
        self.is_closed = False
        self.changed, self.lock = asyncio.Event(), asyncio.Lock()

    def size(self) -> int:
        return self.copied if self.reader.closed else os.fstat(self.reader.fileno()).st_size

    def close(self) -> None:
        super().close()
        self.is_closed = True

    def _append(self, data: bytes) -> None:
        super()._append(data)
        self.changed.set()
