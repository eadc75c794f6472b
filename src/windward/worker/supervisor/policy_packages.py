"""Decide which packages' cluster policies are skipped on this machine, because their import hangs or crashes."""

import logging
import time
from dataclasses import dataclass

from windward.protocol.fork_server import ImportInputs
from windward.worker.supervisor.fork_servers import site_packages

log = logging.getLogger(__name__)

#: One job imports a skipped package again after this long, or as soon as the installed packages change.
RETRY_SECONDS = 300.0


@dataclass
class _FatalImport:
    why: str
    tried_at: float
    installed: ImportInputs


class PolicyPackages:
    """What a supervisor's runners have reported about the policies of each package.

    A policy can be a guard, so a slow machine or one killed process must not turn it off. A package that has loaded is
    therefore not skipped until the installed packages change.
    """

    def __init__(self) -> None:
        #: A notice for each package whose policies are not in force.
        self.notices: dict[str, str] = {}
        self._fatal: dict[str, _FatalImport] = {}
        #: The state of the installed packages when each one last loaded.
        self._loaded: dict[str, ImportInputs] = {}

    def reason_to_skip(self, package: str, *, may_retry: bool) -> str | None:
        """Return why a runner must not import a package's policies, or None if it may."""
        fatal = self._fatal.get(package)
        if not fatal:
            return None
        is_due = time.monotonic() - fatal.tried_at > RETRY_SECONDS or fatal.installed != site_packages()
        if is_due and may_retry:
            fatal.tried_at, fatal.installed = time.monotonic(), site_packages()
            return None
        return fatal.why

    def note_import(self, package: str, error: str | None) -> None:
        """Record an import that has ended, with its error if it has raised one."""
        self._fatal.pop(package, None)
        if error:
            self._report(package, error)
            return
        self._loaded[package] = site_packages()
        if self.notices.pop(package, None):
            log.warning("The cluster policies in %s are now in force.", package)

    def note_fatal_import(self, package: str, why: str) -> bool:
        """Record an import that has hung or ended its process. Return whether the package is skipped from now on."""
        installed = site_packages()
        if self._loaded.get(package) == installed:
            return False
        self._fatal[package] = _FatalImport(why, time.monotonic(), installed)
        self._report(package, why)
        return True

    def _report(self, package: str, why: str) -> None:
        notice = f"The cluster policies in {package} are skipped. {why}"
        if self.notices.get(package) != notice:
            self.notices[package] = notice
            log.warning("%s", notice)
