"""Loads the DAG folder's files, and loads each again when anything that it depends on changes."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from windward.dag_processor import discovery
from windward.dag_processor.dialects import choose_dialect, dialects_among
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.reasons import Failure
from windward.protocol.jobs import FILE_STABLE_SECONDS, ParseFile, ParseResult, SerializedDag
from windward.scheduler.messages import FileParsed, FileRemoved
from windward.worker.supervisor.supervisor import IMPORT_TIMEOUT, Supervisor

#: A load that takes longer gives up its place in line, so that a stuck file delays no other.
SLOW_LOAD_SECONDS = 0.5
#: A folder with no files at all is more likely in the middle of a deploy than meant to be empty.
EMPTY_FOLDER_SECONDS = 120
#: A load that fails is tried again after the first of these, and after twice as long each time, up to a limit.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS, MAX_RETRY_SECONDS_AFTER_TIMEOUT = 2, 30, 120


@dataclass
class FileState:
    marks: DialectEvidence = field(default_factory=DialectEvidence)
    depends_on: set[str] = field(default_factory=set)
    error: Failure | None = None
    has_dags: bool = False
    #: How many DAGs and tasks it had when it last loaded.
    size: int = 0
    loaded_at: float | None = None
    #: How many of its loads in a row have failed.
    failures: int = 0
    noticed_at: datetime | None = None
    loading: asyncio.Task[None] | None = None
    #: What changed during the load in progress, whose own dependencies are not known yet.
    changed_meanwhile: set[str] = field(default_factory=set)

    @property
    def timed_out(self) -> bool:
        return self.error is not None and self.error.kind == IMPORT_TIMEOUT

    @property
    def retry_delay(self) -> float:
        """Return the seconds to wait after a failed load. A file that never had DAGs holds up no run."""
        longest = MAX_RETRY_SECONDS_AFTER_TIMEOUT if self.timed_out else MAX_RETRY_SECONDS
        if not (self.has_dags or self.timed_out):
            return longest
        return min(FIRST_RETRY_SECONDS * 2.0 ** min(self.failures - 1, 16), longest)

    def abandon_load(self) -> None:
        if self.loading:
            self.loading.cancel()
            self.loading = None


_SECRETS = "<Variables and connections>"


class DagProcessor:
    def __init__(
        self,
        supervisor: Supervisor,
        group: asyncio.TaskGroup,
        report: Callable[[FileParsed | FileRemoved], Awaitable[object]],
        stored: dict[str, Dialect | None],
    ) -> None:
        """`stored` has the files that the store knows, each with the dialect of its DAGs if it has any."""
        self.files = {path: FileState(has_dags=dialect is not None) for path, dialect in stored.items()}
        self._supervisor, self._settings, self._group, self._report = supervisor, supervisor.settings, group, report
        self.scanned_at: datetime | None = None
        self._stored = stored
        self._stamps: dict[str, object] = {}
        #: The stamped paths whose changes raise no file event.
        self._unwatched: set[str] = set()
        self._ignored: dict[str, frozenset[Dialect]] = {}
        self._neighbours: frozenset[Dialect] = frozenset()
        self._empty_since: float | None = None
        self._scanning = asyncio.Lock()
        width = self._settings.scheduler.parsing_processes
        self._quick_slots, self._all_slots = asyncio.Semaphore(width), asyncio.Semaphore(max(4 * width, 8))

    async def scan(self, only: Callable[[str], bool] = lambda _: True) -> None:
        """Look for changes, and begin the loads that they call for. `only` narrows which files may be run."""
        async with self._scanning:
            self.scanned_at = noticed_at = datetime.now(UTC)
            found, stamps, unwatched = await asyncio.to_thread(self._look, self._dependencies())
            changed = self._take_note(found, stamps, unwatched)
            fit = await asyncio.to_thread(self._worth_running, changed & found.keys())
            marks = await self._survey([path for path in changed if path in fit], found)
            fit = {path for path in fit if not self._is_ignored(marks.get(path, DialectEvidence()), found[path])}
            gone = [path for path in self.files if path not in found or (path in changed and path not in fit)]
            await self._let_go(gone, folder_is_empty=not found)
            for path in sorted(fit):
                file = self.files.setdefault(path, FileState())
                file.marks, file.noticed_at = marks.get(path, file.marks), file.noticed_at or noticed_at
                file.abandon_load()  # It may be stuck in the very loop that this change fixes.
            self._neighbours = dialects_among(file.marks for file in self.files.values())
            for path in filter(only, sorted(fit)):
                self.load(path)
            self._reload_dependents(changed, but=fit, only=only)

    def secrets_changed(self) -> None:
        self._reload_dependents({_SECRETS}, but=set(), only=lambda _: True)

    def load(self, path: str) -> asyncio.Task[None] | None:
        """Begin a load, or join the one in progress."""
        if (file := self.files.get(path)) and not file.loading:
            file.loading = self._group.create_task(self._load(path, file))
        return file.loading if file else None

    def request(self, path: str) -> None:
        """Load a file for the scheduler. Before the first scan that is needless: it loads them all."""
        if self._stamps:
            self.load(path)

    def retry_failed(self) -> None:
        """Load again the files whose last load failed, once their delay is over.

        Only a few that timed out are tried at once, since stuck files must leave room for the loads of the others.
        """
        failed = {path: file for path, file in self.files.items() if file.failures}
        room = self._settings.scheduler.parsing_processes
        room -= sum(1 for file in failed.values() if file.timed_out and file.loading)
        for path, file in sorted(failed.items(), key=lambda item: (item[1].failures, item[1].loaded_at)):
            if file.loading or not self.is_older_than(path, file.retry_delay):
                continue
            if file.timed_out:
                if room <= 0:
                    continue
                room -= 1
            self.load(path)

    def is_older_than(self, path: str, seconds: float) -> bool:
        file = self.files.get(path)
        return file is not None and (file.loaded_at is None or time.monotonic() - file.loaded_at > seconds)

    async def settle(self, timeout: float | None = None, until: Callable[[], bool] = lambda: False) -> None:
        """Wait for the loads in progress."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not until() and (loads := [file.loading for file in self.files.values() if file.loading]):
                    await asyncio.wait(loads[:16], return_when=asyncio.FIRST_COMPLETED)

    def changed_unwatched(self) -> bool:
        """Whether something changed that a watch on the folder cannot see."""
        return any(discovery.fingerprint(path) != self._stamps[path] for path in self._unwatched)

    def close(self) -> None:
        for file in self.files.values():
            file.abandon_load()

    def _dependencies(self) -> set[str]:
        return {path for file in self.files.values() for path in file.depends_on} - {_SECRETS}

    def _look(self, dependencies: set[str]) -> tuple[dict[str, frozenset[Dialect]], dict[str, object], set[str]]:
        """The folder's files, a stamp for each path that matters, and which of those are not watched."""
        found = discovery.find_python_files(self._settings)
        unwatched = {path for path in {*found, *dependencies} if not discovery.is_watched(path, self._settings)}
        unwatched |= {os.path.dirname(path) for path in unwatched & found.keys()}  # For new files beside them.
        return found, {path: discovery.fingerprint(path) for path in {*found, *dependencies, *unwatched}}, unwatched

    def _take_note(
        self, found: dict[str, frozenset[Dialect]], stamps: dict[str, object], unwatched: set[str]
    ) -> set[str]:
        """Give the paths that changed."""
        changed = {path for path, stamp in stamps.items() if self._stamps.get(path) != stamp}
        changed |= {path for path, ignored in found.items() if self._ignored.get(path) != ignored}
        # A load that ended during the look may have brought dependencies that the look did not cover.
        newer = self._dependencies() - stamps.keys()
        self._stamps = stamps | {path: self._stamps[path] for path in newer}
        self._ignored, self._unwatched = found, unwatched | (self._unwatched & newer)
        return changed

    def _worth_running(self, paths: set[str]) -> set[str]:
        """A file that has DAGs is run even if it no longer looks the part: it may be half written."""
        had_dags = {path for path in paths if (file := self.files.get(path)) and file.has_dags and not _is_blank(path)}
        return {path for path in paths if path in had_dags or discovery.may_hold_dags(path, self._settings)}

    async def _survey(self, paths: list[str], found: dict[str, frozenset[Dialect]]) -> dict[str, DialectEvidence]:
        # Marks must be known up front only where they decide for a neighbour, or how an ignore file is read.
        if (len(paths) > 1 and not self._settings.core.dialect) or any(found[path] for path in paths):
            marks = await self._supervisor.survey(paths)
            self._neighbours |= dialects_among(marks[path] for path in marks if not found[path])
            return marks
        return {}

    def _is_ignored(self, marks: DialectEvidence, ignored_in: frozenset[Dialect]) -> bool:
        return choose_dialect(marks, self._settings.core.dialect, None, self._neighbours).dialect in ignored_in

    async def _let_go(self, paths: Iterable[str], *, folder_is_empty: bool) -> None:
        self._empty_since = (self._empty_since or time.monotonic()) if folder_is_empty else None
        in_deploy = self._empty_since is not None and time.monotonic() - self._empty_since < EMPTY_FOLDER_SECONDS
        for path in paths:
            file = self.files[path]
            file.abandon_load()
            if file.has_dags and (in_deploy or _is_blank(path)):
                why = "the DAG folder has no files" if in_deploy else "the file is empty"
                file.error = Failure(
                    "MissingCode", why, fix="Its DAGs wait until it is back. Delete the file to remove them."
                )
                await self._report(FileParsed(ParseResult(path=path, error=file.error)))
            else:
                del self.files[path]
                await self._report(FileRemoved(path))

    def _reload_dependents(self, changed: set[str], *, but: set[str], only: Callable[[str], bool]) -> None:
        new_code = any(path.endswith(".py") for path in changed)
        for path, file in self.files.items():
            if path in but or not only(path) or not changed:
                continue
            if file.loading:
                file.changed_meanwhile |= changed
            elif not changed.isdisjoint(file.depends_on) or (new_code and file.error and not file.timed_out):
                file.noticed_at = datetime.now(UTC)
                self.load(path)

    async def _load(self, path: str, file: FileState) -> None:
        loaded = await self._run_whole(path, file)
        if file.has_dags and not loaded.dags and not loaded.error and _is_blank(path):
            loaded = ParseResult(path=path, error=file.error or Failure("MissingCode", "the file is empty"))
        sources = loaded.snapshot.sources if loaded.snapshot else file.depends_on
        file.depends_on = {*sources, *loaded.data_files, *[_SECRETS] * loaded.reads_secrets} - {path}
        for each in file.depends_on - self._stamps.keys() - {_SECRETS}:
            self._stamps[each] = discovery.fingerprint(each)
            if not discovery.is_watched(each, self._settings):
                self._unwatched.add(each)
        if loaded.snapshot and loaded.marks != file.marks:
            file.marks = loaded.marks
            self._neighbours = dialects_among(each.marks for each in self.files.values())
        file.error, file.loaded_at = loaded.error, time.monotonic()
        file.failures = file.failures + 1 if loaded.error else 0
        file.has_dags = bool(loaded.dags) or (file.has_dags and bool(loaded.error))
        await self._report(FileParsed(loaded, self._neighbours, file.noticed_at))
        file.loading = file.noticed_at = None
        if not file.changed_meanwhile.isdisjoint(file.depends_on):
            self.load(path)

    async def _run_whole(self, path: str, file: FileState) -> ParseResult:
        """The first half of a file can be sound Python, and must not be taken for an edit."""
        while True:
            stamp, loaded = discovery.fingerprint(path), await self._run(path, file)
            if loaded.error:
                return loaded
            if (size := _size_of(loaded)) < file.size and file.noticed_at:
                await asyncio.sleep(FILE_STABLE_SECONDS)
                if discovery.fingerprint(path) != stamp:
                    continue
            file.size = size
            return loaded

    async def _run(self, path: str, file: FileState) -> ParseResult:
        likely = (
            self._settings.core.dialect
            or self._stored.get(path)
            or choose_dialect(DialectEvidence(), None, None, self._neighbours).dialect
        )
        async with self._all_slots, asyncio.TaskGroup() as group, self._quick_slots:
            file.changed_meanwhile = set()
            load = group.create_task(self._supervisor.load(ParseFile(path, likely)))
            await asyncio.wait([load], timeout=SLOW_LOAD_SECONDS)
        return load.result()


def _size_of(loaded: ParseResult) -> int:
    return sum(
        1
        + max((len(each.graph.tasks) for each in dag.by_dialect.values() if isinstance(each, SerializedDag)), default=0)
        for dag in loaded.dags
    )


def _is_blank(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.path.getsize(path) < 64 and not file.read().strip()
    return False
