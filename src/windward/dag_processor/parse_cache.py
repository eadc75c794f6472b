"""Make the repeated parses of an unchanged DAG file cheap.

The first parse of a version of the code is an ordinary one. The next is observed, and starts from a fork server with
the file's libraries. If it finds all of the file's inputs, its result is used again until one of those changes.
"""

import asyncio
import functools
import time
import zlib
from datetime import date
from typing import NamedTuple

from msgspec.structs import replace

from windward.dag_processor import discovery
from windward.model.reasons import Finding, LintRule
from windward.model.records import PLUGIN_LIBRARIES
from windward.protocol import wire
from windward.protocol.fork_server import FileStamp, current_dates, has_any_changed
from windward.protocol.jobs import ParseFile, ParseResult
from windward.worker.supervisor.short_jobs import ShortJobs

#: Observation makes a parse at most about this many times slower, and it must still end before its timeout.
OBSERVATION_COST = 6
#: A volatile file gets this many ordinary parses before it is observed again, since the cause may have been temporary.
PARSES_BETWEEN_OBSERVATIONS = 10
#: No result is kept for longer than this, since compiled code could have an input that is not observed.
MAX_AGE_SECONDS = 3600
#: The files of installed packages are many, so DAG files that import the same ones share a check for this long.
PACKAGE_CHECK_SECONDS = 1


class _Code(NamedTuple):
    """What an ordinary parse has found out about one version of a file's code."""

    version: str
    #: Of the file and its local imports.
    fingerprints: dict[str, object]
    libraries: list[str]
    seconds: float
    #: An observed parse is too slow to find these itself.
    slow_imports: list[Finding]

    def is_unchanged(self) -> bool:
        return all(discovery.fingerprint(path) == fingerprint for path, fingerprint in self.fingerprints.items())


class ParseCache:
    """Parses one file, with the help of what its earlier parses have shown."""

    def __init__(self) -> None:
        self._code: _Code | None = None
        self._cached: _CachedResult | None = None
        self._parses_until_observed = 0
        #: The Variables and connections that have changed during the observed parse, while there is one.
        self._changed_meanwhile: set[str] | None = None

    def on_secrets_changed(self, names: set[str]) -> None:
        """Forget a result that depends on one of these Variables and connections."""
        if self._changed_meanwhile is not None:
            self._changed_meanwhile |= names
        if self._cached and not names.isdisjoint(self._cached.secrets_read):
            self._cached = None

    async def parse(self, jobs: ShortJobs, job: ParseFile) -> ParseResult:
        """Return what executing the file would give now."""
        if self._cached:
            result = await asyncio.to_thread(self._cached.result_for, job)
            if result and self._cached:  # A Variable may have changed meanwhile.
                return result
        self._cached = None
        code = self._code
        if code and code.is_unchanged():
            result = await self._parse_again(jobs, replace(job, libraries=code.libraries), code)
            # If the code has changed meanwhile, parse it again without its old libraries.
            if not result.snapshot or result.snapshot.version == code.version:
                return result
        started = time.monotonic()
        result = await jobs.parse_file(job)
        self._code, self._parses_until_observed = _code_of(result, time.monotonic() - started), 0
        return result

    async def _parse_again(self, jobs: ShortJobs, job: ParseFile, code: _Code) -> ParseResult:
        self._parses_until_observed -= 1
        core = jobs.settings.core
        has_time = code.seconds * OBSERVATION_COST < core.dagbag_import_timeout
        if has_time and not core.execute_tasks_new_python_interpreter and self._parses_until_observed < 0:
            if result := await self._observe(jobs, job, code):
                return result
            self._parses_until_observed = PARSES_BETWEEN_OBSERVATIONS
        return await jobs.parse_file(job)

    async def _observe(self, jobs: ShortJobs, job: ParseFile, code: _Code) -> ParseResult | None:
        """Parse the file under observation and keep the result. Return None if it is volatile or has an error."""
        dates, changed = current_dates(), set[str]()
        self._changed_meanwhile = changed
        try:
            result = await jobs.parse_file(replace(job, is_observed=True))
        finally:
            self._changed_meanwhile = None
        if result.error or result.skipped_policies or not result.snapshot:
            return None
        result = replace(result, findings=[*result.findings, *code.slow_imports])
        if result.snapshot and result.snapshot.version == code.version and changed.isdisjoint(result.secrets_read):
            self._cached = _CachedResult(job, result, dates)
        return replace(result, inputs=None)


class _CachedResult:
    """The result of an observed parse, with its inputs. It is compressed, since a folder can have thousands."""

    def __init__(self, job: ParseFile, result: ParseResult, dates: tuple[date, date]) -> None:
        """Keep a result. `dates` are from before the parse began."""
        assert result.inputs
        self.secrets_read = result.secrets_read
        self._dialect = job.likely_dialect
        self._dates, self._expires_at = dates, time.monotonic() + MAX_AGE_SECONDS
        self._data_files = result.inputs.data_files
        self._package_files = _intern(_pack(result.inputs.package_files))
        self._result = _pack(replace(result, inputs=None))

    def result_for(self, job: ParseFile) -> ParseResult | None:
        """Return the result unless it is too old, or the date or a file has changed. This reads the disk."""
        if job.likely_dialect is not self._dialect or self._dates != current_dates():
            return None
        if time.monotonic() > self._expires_at or has_any_changed(self._data_files, reopen=True):
            return None
        if _have_packages_changed(self._package_files, time.monotonic() // PACKAGE_CHECK_SECONDS):
            return None
        result: ParseResult = wire.decode(zlib.decompress(self._result), ParseResult)
        return result


def _code_of(result: ParseResult, seconds: float) -> _Code | None:
    if result.error or not result.snapshot:
        return None
    return _Code(
        result.snapshot.version,
        {path: discovery.fingerprint(path) for path in result.snapshot.sources},
        [library for library in result.libraries if library != PLUGIN_LIBRARIES],
        seconds,
        [finding for finding in result.findings if finding.rule is LintRule.SLOW_IMPORT],
    )


def _pack(value: object) -> bytes:
    return zlib.compress(wire.encode(value), 1)


@functools.lru_cache(64)
def _intern(packed: bytes) -> bytes:
    """Return one object for equal values, so that many files hold one copy."""
    return packed


@functools.lru_cache(64)
def _have_packages_changed(packed: bytes, _period: float) -> bool:
    return has_any_changed(wire.decode(zlib.decompress(packed), dict[str, FileStamp]))
