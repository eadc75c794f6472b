"""A process's output: masked once, then written to its log and remembered for a post-mortem."""

import linecache
import re
import signal
from collections import deque
from collections.abc import Sequence

from windward.logs.files import LogFile
from windward.logs.lines import LineSplitter
from windward.model.failures import Failure, Frame
from windward.protocol.reports import MAX_FIELD_KEPT, MAX_FIELD_SENT, Field, Rendering
from windward.secrets.masking import Masker

#: How `faulthandler` prints a frame, which is all that a crashed or stuck interpreter can tell us.
_DUMPED_FRAME = re.compile(r'\s+File "(.+)", line (\d+) in (.+)')
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


class Output:
    def __init__(self, masker: Masker, log: LogFile | None, user_folders: Sequence[str]) -> None:
        self._masker = masker
        self._splitter = LineSplitter(masker)
        self._log = log
        self._user_folders = tuple(user_folders)
        self._recent: deque[str] = deque(maxlen=200)

    @property
    def masker(self) -> Masker:
        return self._masker

    def feed(self, data: bytes) -> None:
        self._write(self._splitter.feed(data))

    def say(self, text: str) -> None:
        self._write([*self._splitter.finish(), *self._masker.mask(text).splitlines()])

    def close(self) -> None:
        self._write(self._splitter.finish())
        if self._log:
            self._log.close()

    def masked(self, failure: Failure) -> Failure:
        return failure.masked(lambda text: self._masker.mask(text)[:4096])

    def shown(self, text: str, limit: int, sent: int | None = None) -> str:
        """Masked first and cut second. If it was cut at `sent` already, its very end may be part of a secret."""
        was_cut = sent is not None and len(text) >= sent
        masked = f"{self._masker.mask_start(text)[0]} ..." if was_cut else self._masker.mask(text)
        return masked if len(masked) <= limit else f"{masked[: limit - 4]} ..."

    def masked_rendering(self, given: Rendering) -> Rendering:
        def kept(text: str) -> str:
            return self.shown(text, MAX_FIELD_KEPT, MAX_FIELD_SENT)

        fields = {name: Field(kept(each.template), kept(each.rendered)) for name, each in given.fields.items()}
        links = {kept(name): kept(url) for name, url in given.links.items()}
        return Rendering(fields, links, {name: kept(template) for name, template in given.unrendered.items()})

    def post_mortem(self, kind: str, message: str, fix: str = "") -> Failure:
        """A failure that points at the user's code, if the process dumped its stack as it went."""
        frames = []
        for found in filter(None, map(_DUMPED_FRAME.fullmatch, self._recent)):
            path, line = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), found[1]), int(found[2])
            if path.startswith(self._user_folders):
                linecache.checkcache(path)
                frames.append(Frame(path, line, found[3], linecache.getline(path, line).strip()))
        return self.masked(Failure(kind, message, tuple(frames[:10]), fix))

    def death(self, status: int | None) -> Failure:
        """Why a process ended without a result."""
        if status is None:
            return self.post_mortem("Lost", "its parent process died")
        if status >= 0:
            message = f"the process exited with status {status} before it had a result"
            return self.post_mortem("Exited", message, "Look for os._exit() or exit() in a library.")
        fix = "It may have run out of memory." if status == -signal.SIGKILL else ""
        return self.post_mortem("Killed", f"the process got signal {-status} ({signal.strsignal(-status)})", fix)

    def _write(self, lines: list[str]) -> None:
        self._recent.extend(lines)
        if self._log:
            self._log.write(lines, self._splitter.unfinished)
