"""Keep the stored list of plugins current, and restart their listeners when it changes. Runners load the code."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

from windward.async_utils import service_group
from windward.dag_processor import discovery
from windward.model.errors import WindwardError
from windward.model.plugins import PluginReport, PluginSource, event_kinds
from windward.scheduler.messages import PluginsChanged
from windward.server.listener_feed import ListenerFeed
from windward.settings import Settings
from windward.worker.supervisor.short_jobs import ShortJobs

log = logging.getLogger(__name__)

#: A repair is noticed sooner, since runs that waited for it start at once.
POLL_SECONDS, POLL_SECONDS_AFTER_ERROR = 2.0, 0.2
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
        self._fingerprint: dict[str, object] = {}
        self._slots = asyncio.Semaphore(2 * self._settings.scheduler.parsing_processes)
        self._notices: dict[PluginSource, list[str]] = {}

    def find_sources(self) -> PluginsChanged:
        """List the sources again, and return the message for the scheduler."""
        try:
            old, self._fingerprint = self._fingerprint, _fingerprint(self._settings)
            changed = {path for path, fingerprint in self._fingerprint.items() if fingerprint != old.get(path)}
            sources = discovery.find_plugin_sources(self._settings)
            self._reports = {source: self._kept_report(source, changed) for source in sources}
        except WindwardError as error:
            log.error("The plugins cannot be listed. %s", error)
        return PluginsChanged(dict(self._reports))

    async def run(self) -> NoReturn:
        """Inspect the sources that `find_sources` has found, and then follow all changes."""
        while True:
            async with service_group() as group:
                group.create_task(self._inspect_and_retry())
                while not await asyncio.to_thread(self._has_changed):
                    has_errors = any(report and report.error for report in self._reports.values())
                    await asyncio.sleep(POLL_SECONDS_AFTER_ERROR if has_errors else POLL_SECONDS)
            self._feed.restart(None)
            await self._report(await asyncio.to_thread(self.find_sources))

    def _kept_report(self, source: PluginSource, changed: set[str]) -> PluginReport | None:
        """Return the report that applies until the source is inspected again. One that may be repaired has none."""
        report = self._reports.get(source)
        if os.path.join(self._settings.plugins_folder, source.location) in changed:
            return None
        return None if report and report.error and not report.is_fatal else report

    async def _inspect_and_retry(self) -> NoReturn:
        # The listeners do not wait for a source that is known to hang.
        await self._inspect([source for source, report in self._reports.items() if not (report and report.is_fatal)])
        self._feed.restart(self._sources_for_events())
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            before = self._sources_for_events()
            await self._inspect([source for source, report in self._reports.items() if report and report.error])
            if self._sources_for_events() != before:
                self._feed.restart(self._sources_for_events())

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


def _fingerprint(settings: Settings) -> dict[str, object]:
    """Return a fingerprint of each file of the plugins folder, and of each folder that packages are installed in."""
    found = {path: discovery.fingerprint(path) for path in discovery.find_plugin_files(settings)}
    for folder in sys.path:
        if folder.endswith("-packages") and os.path.isdir(folder):
            found[folder] = discovery.stat_fingerprint(os.stat(folder))
    return found
