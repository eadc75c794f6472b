"""A leased launch's way to the servers: its reports in order, each applied once, and its log as it grows."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from windward.protocol.commands import Write
from windward.protocol.reports import Report
from windward.protocol.requests import FindTasks, Look, Query, Reply
from windward.protocol.workers import Deed, Post, Progress

#: Nothing waits for progress, and a quick task's result saves it a request and a commit.
UNHURRIED_SECONDS = 0.1
LOG_SECONDS = 0.4
LOG_BYTES_PER_POST = 1 << 20


class PostingLink:
    def __init__(self, launch: str, log: Path, deliver: Callable[[Post], Awaitable[Reply]]) -> None:
        """`log` is where the supervisor writes, so an outage costs disk and no memory."""
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self._launch, self._log, self._deliver = launch, log, deliver
        self._serials, self._shipped = itertools.count(1), 0
        self._told: list[Progress] = []
        self._has_told, self._turn = asyncio.Event(), asyncio.Lock()

    def tell(self, report: Report) -> None:
        assert isinstance(report, Progress), "all other reports wait for their answer"
        self._told.append(report)
        self._has_told.set()
        self.on_progress(report)

    async def ask(self, message: Query | Write | Report) -> Reply:
        if isinstance(message, FindTasks | Look):  # The asker's own start may not be stored yet.
            await self._flush(None)
        if isinstance(message, Query):
            return await self._deliver(Post(launch=self._launch, serial=0, asked=message))
        if not isinstance(message, Deed):
            return Reply(error="Only a watcher may do that.")
        return await self._flush(message)

    async def keep_posting(self) -> NoReturn:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOG_SECONDS):
                    await self._has_told.wait()
            await asyncio.sleep(UNHURRIED_SECONDS)
            await self._flush(None)

    async def _flush(self, asked: Deed | None) -> Reply:
        async with self._turn:
            told, self._told = self._told, []
            self._has_told.clear()
            # A log that grows faster than it can be sent must not keep a question waiting for ever.
            end = self._log.stat().st_size if self._log.exists() else 0
            while (lines := self._next_lines(end)) and self._shipped < end:
                await self._deliver(Post(launch=self._launch, serial=next(self._serials), log=lines, told=told))
                told = []
            if not (lines or told or asked):
                return Reply()
            return await self._deliver(
                Post(launch=self._launch, serial=next(self._serials), log=lines, told=told, asked=asked)
            )

    def _next_lines(self, end: int) -> bytes:
        """Whole ones, since the server masks them too."""
        if self._shipped >= end:
            return b""
        with self._log.open("rb") as file:
            file.seek(self._shipped)
            data = file.read(min(end - self._shipped, LOG_BYTES_PER_POST))
        data = data[: data.rfind(b"\n") + 1] or data
        self._shipped += len(data)
        return data
