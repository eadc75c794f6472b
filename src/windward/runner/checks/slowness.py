"""Which line of a file takes the time. Each task runs its file again, and pays for that line again."""

import ast
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path

from windward.model.findings import Finding, Mistake
from windward.runner import survey
from windward.runner.user_files import is_user_file

SLOW_SECONDS = 1.0
_SAMPLE_SECONDS = 0.05


class Stopwatch(contextlib.AbstractContextManager["Stopwatch"]):
    def __init__(self) -> None:
        self._spent: dict[tuple[str, int], float] = {}
        self._over, self._thread = threading.Event(), threading.get_ident()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Stopwatch":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._sampler.join()

    def findings(self, kept_warm: Collection[str]) -> Iterator[Finding]:
        spent = {place: seconds for place, seconds in self._spent.items() if not _only_imports(*place, kept_warm)}
        if (total := sum(spent.values())) >= SLOW_SECONDS:
            message = (
                f"The file takes about {total:.0f} s to load, most of all here, and each of its tasks loads it again. "
                "Move the work into a task; import a slow library there, or else before anything else in the file."
            )
            yield Finding(*max(spent, key=spent.__getitem__), Mistake.SLOW_IMPORT, message)

    def _sample(self) -> None:
        before = _clock()
        while not self._over.wait(_SAMPLE_SECONDS):
            stack = traceback.walk_stack(sys._current_frames()[self._thread])
            places = (
                (frame.f_code.co_filename, line) for frame, line in stack if is_user_file(frame.f_code.co_filename)
            )
            now = _clock()
            if place := next(places, None):
                self._spent[place] = self._spent.get(place, 0) + now - before
            before = now


def _clock() -> float:
    """Less the time spent waiting for a core, where that is known, so that a busy machine makes no file look slow."""
    with contextlib.suppress(OSError):
        return time.monotonic() - int(Path("/proc/self/schedstat").read_bytes().split()[1]) / 1e9
    return time.monotonic()


def _only_imports(path: str, line: int, modules: Collection[str]) -> bool:
    statements = (node for node in ast.walk(survey.tree_of(path)) if isinstance(node, ast.Import | ast.ImportFrom))
    named = [name for node in statements if node.lineno == line for name in survey.modules_named(node)]
    return any(name in modules for name in named)
