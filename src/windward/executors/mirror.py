"""A worker's copy of the server's files, each under the server's own path below one folder."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from windward.model.errors import WindwardError
from windward.protocol.workers import Shipment, Wanted


class Mirror:
    def __init__(self, root: Path) -> None:
        self.root = root
        shutil.rmtree(root, ignore_errors=True)
        self._digest, self._have = "", dict[str, str]()
        self._turn = asyncio.Lock()

    def path_of(self, on_server: str) -> Path:
        return Path(f"{self.root}{os.path.normpath('/' + on_server.lstrip('/'))}")

    async def catch_up(self, launch: str, digest: str, fetch: Callable[[Wanted], Awaitable[Shipment]]) -> None:
        async with self._turn:
            if not digest or digest != self._digest:
                shipment = await fetch(Wanted(launch, self._have))
                try:
                    await asyncio.to_thread(self._unpack, shipment)
                except OSError as error:
                    raise WindwardError(f"its code cannot be written to {self.root}: {error.strerror}") from None

    def _unpack(self, shipment: Shipment) -> None:
        """File by file, as a deploy would, so that running tasks keep the folder that they are in."""
        self._digest = ""
        for name in self._have.keys() - shipment.files.keys():
            del self._have[name]
            with contextlib.suppress(OSError):
                self.path_of(name).unlink()
                os.removedirs(self.path_of(name).parent)  # An empty folder could still be imported.
        draft = self.root.with_suffix(".draft")
        for name, file in shipment.files.items():
            if file.content is not None:
                self.path_of(name).parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(file.content)
                draft.chmod(0o700 if file.executable else 0o600)
                draft.replace(self.path_of(name))
                self._have[name] = file.digest
        self._digest = shipment.digest
