"""Writes the logs that reach a server: to files, or as pieces to the database."""

import asyncio
import contextlib
import logging
import os
import tempfile
import uuid
from pathlib import Path

from windward.executors.posting import LOG_SECONDS
from windward.logs.files import DISK_WAS_FULL, LogFile, LogFolder, append_to, gap
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import logs, places
from windward.store.database import Store, StoreUnavailableError
from windward.store.pieces import PIECE_BYTES

log = logging.getLogger(__name__)

#: The loop's other threads renew leases, and must not queue behind a flood of output.
_WRITERS = 3
_RETRY_SECONDS = 1.0


class LogWriter(LogFolder):
    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        super().__init__(settings.log_folder)
        self._store, self._masker = store, masker
        self._in_pieces = settings.keeps_logs_in_pieces(store.backend.is_shared)
        self._turns = asyncio.Semaphore(_WRITERS if store.backend.is_shared else 1)
        self._drafts: dict[_Draft, asyncio.Task[None]] = {}
        #: By log, the bytes that its disk has not taken since it last took any.
        self._lost: dict[str, int] = {}
        if url := settings.log_url:
            places.check(url, "The URL for logs in [logging]")
        elif self.path != settings.home / "logs":
            with store.write() as tx:
                logs.note_folder(tx, self.path)

    async def append(self, name: str, lines: bytes, source: str) -> None:
        """Lines that a `LogFile` has stamped. `source` is the same if they come again."""

        def write() -> None:
            masked = self._masker.mask(lines.decode(errors="replace")).encode()
            if self._in_pieces:
                logs.append(self._store, name, masked, source)
            else:
                self._append_to_file(name, masked)

        async with self._turns:
            await asyncio.to_thread(write)

    def _append_to_file(self, name: str, lines: bytes) -> None:
        """A full disk loses them, and the log says so. To refuse them would hold up their task's result."""
        lost = self._lost.pop(name, 0)
        if not append_to(self.path / name, gap(lost, DISK_WAS_FULL) + lines):
            self._lost[name] = lost + len(lines)
            if not lost:
                log.warning("The disk does not take the lines of the log %s.", self.path / name)

    def open(self, name: str) -> LogFile:
        if not self._in_pieces:
            return super().open(name)
        draft = _Draft(name, self._store.home)
        self._drafts[draft] = asyncio.create_task(self._keep_copying(draft))
        return draft

    async def stored(self, name: str | None = None) -> None:
        """Without a name, all of them."""
        for draft in [each for each in self._drafts if name in (None, each.name)]:
            await self._copy(draft)

    async def _keep_copying(self, draft: "_Draft") -> None:
        with draft.reader:
            while not draft.is_closed or draft.copied < draft.size():
                await draft.changed.wait()
                await asyncio.sleep(LOG_SECONDS)
                draft.changed.clear()
                await self._copy(draft)
            del self._drafts[draft]

    async def _copy(self, draft: "_Draft") -> None:
        end = draft.size()
        while draft.copied < end:
            async with draft.turn:
                if draft.copied >= end:
                    return
                with contextlib.suppress(StoreUnavailableError):
                    await self.append(draft.name, draft.next_lines(), f"{draft.id}:{draft.copied}")
                    draft.advance()
                    continue
            await asyncio.sleep(_RETRY_SECONDS)


class _Draft(LogFile):
    """A file without a name, so that a database which is slow or away costs disk, and neither memory nor time."""

    def __init__(self, name: str, folder: Path) -> None:
        descriptor, path = tempfile.mkstemp(prefix=".log-", dir=folder)
        self.reader = os.fdopen(descriptor, "rb", buffering=0)
        try:
            super().__init__(Path(path))
        finally:
            os.unlink(path)
        self.name, self.id, self.copied, self.is_closed = name, uuid.uuid4().hex, 0, False
        self.changed, self.turn = asyncio.Event(), asyncio.Lock()
        self._next = b""

    def size(self) -> int:
        return self.copied if self.reader.closed else os.fstat(self.reader.fileno()).st_size

    def next_lines(self) -> bytes:
        """The same until `advance`, since a write that has failed may have been made all the same."""
        if not self._next:
            data = os.pread(self.reader.fileno(), PIECE_BYTES, self.copied)
            self._next = data[: data.rfind(b"\n") + 1] or data
        return self._next

    def advance(self) -> None:
        self.copied, self._next = self.copied + len(self._next), b""

    def close(self) -> None:
        super().close()
        self.is_closed = True

    def _append(self, data: bytes) -> None:
        super()._append(data)
        self.changed.set()
