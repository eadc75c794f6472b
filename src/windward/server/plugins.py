"""Keep the stored list of plugins current, and restart their listeners when it changes. Runners load the code."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from windward.dag_processor import discovery
from windward.model.errors import WindwardError
from windward.model.plugins import PluginReport, PluginSource, event_kinds
from windward.scheduler.messages import PluginsChanged
from windward.server.listener_feed import ListenerFeed
from windward.settings import Settings
from windward.worker.supervisor.short_jobs import ShortJobs

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
#: A source that did not load is inspected again after this long, since the cause may have passed.
RETRY_SECONDS = 60.0


class PluginMonitor:
    """Has each source of plugins inspected in a process of its own, whenever a file or a package has changed."""

    def __init__(
        self, jobs: ShortJobs, feed: ListenerFeed, report: Callable[[PluginsChanged], Awaitable[object]]
    ) -> None:
        self._jobs, self._settings, self._feed, self._report = jobs, jobs.settings, feed, report
        #: None for a source that has not been inspected yet.
        self._reports: dict[PluginSource, PluginReport | None] = {}
        self._fingerprint: object = None
        self._slots = asyncio.Semaphore(2 * self._settings.scheduler.parsing_processes)
        self._notices: dict[PluginSource, list[str]] = {}

    def find_sources(self) -> PluginsChanged:
        """List the sources again, and return the message for the scheduler. A known source keeps its report."""
        try:
            self._fingerprint = _fingerprint(self._settings)
            sources = discovery.find_plugin_sources(self._settings)
            self._reports = {source: self._reports.get(source) for source in sources}
        except WindwardError as error:
            log.error("The plugins cannot be listed. %s", error)
        return PluginsChanged(dict(self._reports))

    async def run(self) -> NoReturn:
        """Inspect the sources that `find_sources` has found, and then follow all changes."""
        while True:
            await self._inspect(list(self._reports))
            self._feed.start_anew(self._sources_for_events())
            inspected_at = time.monotonic()
            while not await asyncio.to_thread(self._has_changed):
                await asyncio.sleep(POLL_SECONDS)
                if time.monotonic() - inspected_at > RETRY_SECONDS:
                    await self._retry_failed()
                    inspected_at = time.monotonic()
            await self._report(await asyncio.to_thread(self.find_sources))

    async def _retry_failed(self) -> None:
        before = self._sources_for_events()
        await self._inspect([source for source, report in self._reports.items() if report and report.error])
        if self._sources_for_events() != before:
            self._feed.start_anew(self._sources_for_events())

    async def _inspect(self, sources: list[PluginSource]) -> None:
        async def inspect(source: PluginSource) -> None:
            async with self._slots:
                report = await self._jobs.inspect_plugins(source.location)
            if report != self._reports[source]:
                self._reports[source] = report
                self._log_notices(source, report)
                await self._report(PluginsChanged(dict(self._reports)))

        await asyncio.gather(*map(inspect, sources))

    def _log_notices(self, source: PluginSource, report: PluginReport) -> None:
        notices = [f"Plugin {plugin.name!r}: {notice}" for plugin in report.plugins for notice in plugin.skipped]
        if report.error:
            notices.append(f"The plugin {source} does not load in full. {report.error.with_location}")
        for notice in notices:
            if notice not in self._notices.get(source, ()):
                log.warning("%s", notice)
        self._notices[source] = notices

    def _sources_for_events(self) -> list[str]:
        """Return what the listeners' process must load. It is not needed if no listener wants events."""
        reports = {source: report for source, report in self._reports.items() if report}
        if not any(map(event_kinds, reports.values())):
            return []
        return [source.location for source, report in reports.items() if report.hooks]

    def _has_changed(self) -> bool:
        with contextlib.suppress(WindwardError):
            return _fingerprint(self._settings) != self._fingerprint
        return False


def _fingerprint(settings: Settings) -> object:
    """Return a value that changes with any file of the plugins folder, and when a package is installed or removed."""
    packages = [folder for folder in sys.path if folder.endswith("-packages") and os.path.isdir(folder)]
    files = {path: discovery.fingerprint(path) for path in discovery.find_plugin_files(settings)}
    return files, [discovery.stat_fingerprint(os.stat(folder)) for folder in packages]
