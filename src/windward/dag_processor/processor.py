"""The DAG processor: parse the DAG folder's files, and parse each again when anything that it depends on changes."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from windward.dag_processor import discovery
from windward.dag_processor.dialects import choose_dialect, dialects_among
from windward.dag_processor.parse_cache import ParseCache
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.reasons import Failure
from windward.protocol.jobs import FILE_STABLE_SECONDS, ParseFile, ParseResult, SerializedDag
from windward.scheduler.messages import FileParsed, FileRemoved
from windward.worker.supervisor.short_jobs import ShortJobs
from windward.worker.supervisor.supervisor import IMPORT_TIMEOUT

#: A parse that takes longer gives up its slot, so that a stuck file delays no other.
SLOW_PARSE_SECONDS = 0.5
#: How long a folder with no files at all is taken to be in the middle of a deploy, and its DAGs are kept.
EMPTY_FOLDER_SECONDS = 120
#: A failed parse is retried after the first delay, which then doubles up to a limit.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS, MAX_RETRY_SECONDS_AFTER_TIMEOUT = 2, 30, 120

#: The folder's files, each with the dialects in which `.airflowignore` excludes it.
_Listing = dict[str, frozenset[Dialect]]


@dataclass
class FileState:
    """What the DAG processor knows about one file."""

    evidence: DialectEvidence = field(default_factory=DialectEvidence)
    #: The paths that it has read, and the `secret_name` of each Variable and connection.
    depends_on: set[str] = field(default_factory=set)
    secrets_read: set[str] = field(default_factory=set)
    cache: ParseCache = field(default_factory=ParseCache)
    error: Failure | None = None
    has_dags: bool = False
    #: How many DAGs and tasks its last successful parse found.
    size: int = 0
    parsed_at: float | None = None
    #: How many of its parses in a row have failed.
    failures: int = 0
    #: When a change was seen that is not parsed yet.
    noticed_at: datetime | None = None
    parse_task: asyncio.Task[None] | None = None
    #: The paths and secrets that changed during the parse in progress, whose dependencies are not known yet.
    changed_meanwhile: set[str] = field(default_factory=set)

    @property
    def timed_out(self) -> bool:
        return self.error is not None and self.error.kind == IMPORT_TIMEOUT

    @property
    def retry_delay(self) -> float:
        """The seconds to wait after a failed parse. A file that never had DAGs delays no run, so it waits longest."""
        longest = MAX_RETRY_SECONDS_AFTER_TIMEOUT if self.timed_out else MAX_RETRY_SECONDS
        if not (self.has_dags or self.timed_out):
            return longest
        return min(FIRST_RETRY_SECONDS * 2.0 ** min(self.failures - 1, 16), longest)

    def is_affected_by(self, changed: set[str]) -> bool:
        return not (changed.isdisjoint(self.depends_on) and changed.isdisjoint(self.secrets_read))

    def cancel_parse(self) -> None:
        if self.parse_task:
            self.parse_task.cancel()
            self.parse_task = None


class DagProcessor:
    """Decides which DAG files to parse and when, has runners parse them, and reports the results to the scheduler."""

    def __init__(
        self,
        jobs: ShortJobs,
        group: asyncio.TaskGroup,
        report: Callable[[FileParsed | FileRemoved], Awaitable[object]],
        stored: dict[str, Dialect | None],
    ) -> None:
        """Start from `stored`: the files that the store knows, each with the dialect of its DAGs if it has any."""
        self.files = {path: FileState(has_dags=dialect is not None) for path, dialect in stored.items()}
        self.scanned_at: datetime | None = None
        self._jobs, self._settings, self._group, self._report = jobs, jobs.settings, group, report
        self._stored = stored
        self._fingerprints: dict[str, object] = {}
        #: The fingerprinted paths whose changes raise no file event.
        self._unwatched: set[str] = set()
        self._listing: _Listing = {}
        self._folder_dialects: frozenset[Dialect] = frozenset()
        self._empty_since: float | None = None
        self._scan_lock = asyncio.Lock()
        processes = self._settings.scheduler.parsing_processes
        self._quick_slots = asyncio.Semaphore(processes)
        self._all_slots = asyncio.Semaphore(max(4 * processes, 8))

    async def scan(self, only: Callable[[str], bool] = lambda _: True) -> None:
        """Look for changes, and start to parse the files that they affect. `only` limits which files may be run."""
        async with self._scan_lock:
            self.scanned_at = noticed_at = datetime.now(UTC)
            listing, fingerprints, unwatched = await asyncio.to_thread(self._read_folder, self._dependencies())
            changed = self._record_changes(listing, fingerprints, unwatched)
            candidates = await asyncio.to_thread(self._filter_dag_files, changed & listing.keys())
            evidence = await self._detect_dialects(list(candidates), listing)
            to_parse = {path for path in candidates if self._dialect_for(evidence.get(path)) not in listing[path]}
            gone = [path for path in self.files if path not in listing or (path in changed and path not in to_parse)]
            await self._remove_files(gone, folder_is_empty=not listing)
            for path in sorted(to_parse):
                file = self.files.setdefault(path, FileState())
                file.evidence = evidence.get(path, file.evidence)
                file.noticed_at = file.noticed_at or noticed_at
                file.cancel_parse()  # The old parse may be stuck in a loop that this change fixes.
            self._update_folder_dialects()
            for path in filter(only, sorted(to_parse)):
                self.parse(path)
            self._parse_dependents(changed, only=lambda path: path not in to_parse and only(path))

    def on_secrets_changed(self, names: set[str], set_by_parse: set[str]) -> None:
        """Parse again the files that read one of `names`. Those that read one of `set_by_parse` wait for their turn."""
        changed = names | set_by_parse
        for file in self.files.values():
            file.cache.on_secrets_changed(changed)
        self._parse_dependents(names, only=lambda _: True)

    def parse(self, path: str) -> asyncio.Task[None] | None:
        """Start to parse a file unless that is in progress, and return the task. None if the file is unknown."""
        if (file := self.files.get(path)) and not file.parse_task:
            file.parse_task = self._group.create_task(self._parse_and_report(path, file))
        return file.parse_task if file else None

    def request_parse(self, path: str) -> None:
        """Parse a file for the scheduler, unless the first scan, which parses every file, is still to come."""
        if self._fingerprints:
            self.parse(path)

    def retry_failed(self) -> None:
        """Parse again the files whose last parse failed, once their delay is over.

        Only a few that timed out are retried at once, so that stuck files leave slots for the others.
        """
        failed = {path: file for path, file in self.files.items() if file.failures}
        free_slots = self._settings.scheduler.parsing_processes
        free_slots -= sum(1 for file in failed.values() if file.timed_out and file.parse_task)
        for path, file in sorted(failed.items(), key=lambda item: (item[1].failures, item[1].parsed_at)):
            if file.parse_task or not self.is_older_than(path, file.retry_delay):
                continue
            if file.timed_out:
                if free_slots <= 0:
                    continue
                free_slots -= 1
            self.parse(path)

    def is_older_than(self, path: str, seconds: float) -> bool:
        """Return whether a known file has not been parsed in the last `seconds`."""
        file = self.files.get(path)
        return file is not None and (file.parsed_at is None or time.monotonic() - file.parsed_at > seconds)

    async def wait_for_parses(self, timeout: float | None = None, until: Callable[[], bool] = lambda: False) -> None:
        """Wait until no parse is in progress, `until` returns True, or the timeout passes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not until() and (tasks := [file.parse_task for file in self.files.values() if file.parse_task]):
                    await asyncio.wait(tasks[:16], return_when=asyncio.FIRST_COMPLETED)

    def has_unwatched_changes(self) -> bool:
        """Return whether a path that file events do not cover has changed."""
        return any(discovery.fingerprint(path) != self._fingerprints[path] for path in self._unwatched)

    def close(self) -> None:
        """Cancel the parses in progress."""
        for file in self.files.values():
            file.cancel_parse()

    def _dependencies(self) -> set[str]:
        return {path for file in self.files.values() for path in file.depends_on}

    def _read_folder(self, dependencies: set[str]) -> tuple[_Listing, dict[str, object], set[str]]:
        """Return the folder's files, the fingerprints of those and of `dependencies`, and the unwatched paths."""
        listing = discovery.find_python_files(self._settings)
        paths = {*listing, *dependencies}
        unwatched = {path for path in paths if not discovery.is_watched(path, self._settings)}
        unwatched |= {os.path.dirname(path) for path in unwatched & listing.keys()}  # To see new files beside them.
        return listing, {path: discovery.fingerprint(path) for path in paths | unwatched}, unwatched

    def _record_changes(self, listing: _Listing, fingerprints: dict[str, object], unwatched: set[str]) -> set[str]:
        """Remember what `_read_folder` found, and return the paths that changed since the last scan."""
        changed = {path for path, fingerprint in fingerprints.items() if self._fingerprints.get(path) != fingerprint}
        changed |= {path for path, ignored_in in listing.items() if self._listing.get(path) != ignored_in}
        # A parse that ended while the folder was read may have added dependencies.
        added = self._dependencies() - fingerprints.keys()
        self._fingerprints = fingerprints | {path: self._fingerprints[path] for path in added}
        self._listing, self._unwatched = listing, unwatched | (self._unwatched & added)
        return changed

    def _filter_dag_files(self, paths: set[str]) -> set[str]:
        """Return the paths that look like DAG files, or that had DAGs and may just be half written."""
        had_dags = {path for path in paths if (file := self.files.get(path)) and file.has_dags and not _is_blank(path)}
        return {path for path in paths if path in had_dags or discovery.may_hold_dags(path, self._settings)}

    async def _detect_dialects(self, paths: list[str], listing: _Listing) -> dict[str, DialectEvidence]:
        """Read files' dialect evidence before they are parsed, if it affects another file or an ignore pattern."""
        if (len(paths) > 1 and not self._settings.core.dialect) or any(listing[path] for path in paths):
            evidence = await self._jobs.detect_dialects(paths)
            self._folder_dialects |= dialects_among(evidence[path] for path in evidence if not listing[path])
            return evidence
        return {}

    def _dialect_for(self, evidence: DialectEvidence | None) -> Dialect:
        configured = self._settings.core.dialect
        return choose_dialect(evidence or DialectEvidence(), configured, None, self._folder_dialects).dialect

    def _update_folder_dialects(self) -> None:
        self._folder_dialects = dialects_among(file.evidence for file in self.files.values())

    async def _remove_files(self, paths: Iterable[str], *, folder_is_empty: bool) -> None:
        """Report files as removed. If a deploy seems to be under way, keep their DAGs and report an error."""
        self._empty_since = (self._empty_since or time.monotonic()) if folder_is_empty else None
        in_deploy = self._empty_since is not None and time.monotonic() - self._empty_since < EMPTY_FOLDER_SECONDS
        for path in paths:
            file = self.files[path]
            file.cancel_parse()
            if file.has_dags and (in_deploy or _is_blank(path)):
                cause = "the DAG folder has no files" if in_deploy else "the file is empty"
                fix = "Its DAGs wait until it is back. Delete the file to remove them."
                file.error = Failure("MissingCode", cause, fix=fix)
                await self._report(FileParsed(ParseResult(path=path, error=file.error)))
            else:
                del self.files[path]
                await self._report(FileRemoved(path))

    def _parse_dependents(self, changed: set[str], *, only: Callable[[str], bool]) -> None:
        """Parse the files that depend on a changed path, and the broken files that new code may have fixed."""
        has_new_code = any(path.endswith(".py") for path in changed)
        for path, file in self.files.items():
            if not changed or not only(path):
                continue
            if file.parse_task:
                file.changed_meanwhile |= changed
            elif file.is_affected_by(changed) or (has_new_code and file.error and not file.timed_out):
                file.noticed_at = datetime.now(UTC)
                self.parse(path)

    async def _parse_and_report(self, path: str, file: FileState) -> None:
        result = await self._parse_complete_file(path, file)
        if file.has_dags and not result.dags and not result.error and _is_blank(path):
            result = ParseResult(path=path, error=file.error or Failure("MissingCode", "the file is empty"))
        sources = result.snapshot.sources if result.snapshot else file.depends_on
        file.depends_on = {*sources, *result.data_files} - {path}
        if result.snapshot:
            file.secrets_read = set(result.secrets_read)
        for dependency in file.depends_on - self._fingerprints.keys():
            self._fingerprints[dependency] = discovery.fingerprint(dependency)
            if not discovery.is_watched(dependency, self._settings):
                self._unwatched.add(dependency)
        if result.snapshot and result.evidence != file.evidence:
            file.evidence = result.evidence
            self._update_folder_dialects()
        file.error, file.parsed_at = result.error, time.monotonic()
        file.failures = file.failures + 1 if result.error else 0
        file.has_dags = bool(result.dags) or (file.has_dags and bool(result.error))
        await self._report(FileParsed(result, self._folder_dialects, file.noticed_at))
        file.parse_task = file.noticed_at = None
        if file.is_affected_by(file.changed_meanwhile):
            self.parse(path)

    async def _parse_complete_file(self, path: str, file: FileState) -> ParseResult:
        """Parse a file. If it has lost DAGs or tasks, wait until it stops changing: half a file can be valid Python."""
        while True:
            fingerprint = discovery.fingerprint(path)
            result = await self._parse_in_runner(path, file)
            if result.error:
                return result
            size = _count_dags_and_tasks(result)
            if size < file.size and file.noticed_at:
                await asyncio.sleep(FILE_STABLE_SECONDS)
                if discovery.fingerprint(path) != fingerprint:
                    continue
            file.size = size
            return result

    async def _parse_in_runner(self, path: str, file: FileState) -> ParseResult:
        likely_dialect = self._settings.core.dialect or self._stored.get(path) or self._dialect_for(None)
        # The order matters: a slow parse releases its quick slot, and the task group then waits for it to finish.
        async with self._all_slots, asyncio.TaskGroup() as group, self._quick_slots:
            file.changed_meanwhile = set()
            task = group.create_task(self._parse_in_each_dialect(path, file, likely_dialect))
            await asyncio.wait([task], timeout=SLOW_PARSE_SECONDS)
        return task.result()

    async def _parse_in_each_dialect(self, path: str, file: FileState, likely: Dialect) -> ParseResult:
        """Parse a file once, or twice if its dialect is still open and it reads a default that depends on that.

        dag-factory, for one, passes `[scheduler] catchup_by_default` to each DAG as `catchup`.
        """
        result = await file.cache.parse(self._jobs, ParseFile(path, likely))
        if not result.reads_dialect_default or self._settings.core.dialect or self._stored.get(path):
            return result
        other = Dialect.THREE if likely is Dialect.TWO else Dialect.TWO
        if not any(other in dag.by_dialect for dag in result.dags):
            return result
        second = await self._jobs.parse_file(ParseFile(path, other))
        in_other = {dag.dag_id: {other: dag.by_dialect[other]} for dag in second.dags if other in dag.by_dialect}
        merged = [replace(dag, by_dialect=dag.by_dialect | in_other.get(dag.dag_id, {})) for dag in result.dags]
        return replace(result, dags=merged)


def _count_dags_and_tasks(result: ParseResult) -> int:
    count = len(result.dags)
    for dag in result.dags:
        versions = [version for version in dag.by_dialect.values() if isinstance(version, SerializedDag)]
        count += max((len(version.graph.tasks) for version in versions), default=0)
    return count


def _is_blank(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.path.getsize(path) < 64 and not file.read().strip()
    return False
