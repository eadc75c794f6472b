"""The Python environment that packages are installed into."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from windward.model.errors import WindwardError
from windward.packages import distributions

_DESCRIBE = """
import json, os, platform, site, sys, sysconfig
paths = sysconfig.get_paths()
is_user = bool(site.ENABLE_USER_SITE) and not os.access(paths["purelib"], os.W_OK)
if is_user:
    paths = sysconfig.get_paths(sysconfig.get_preferred_scheme("user"))
print(json.dumps({
    "folders": [paths[name] for name in ("purelib", "platlib", "scripts")],
    "path": [paths["purelib"], *sys.path] if is_user else sys.path,
    "version": platform.python_version(),
    "is_user": is_user,
}))
"""
#: Between them, these modules import the libraries of the command line, the server and the runners.
_IMPORT_WINDWARD = "import windward.cli.commands.server, windward.runner.main, windward.web.app, windward.sdk.storage"


@dataclass(frozen=True)
class Target:
    """An interpreter, and where its packages are."""

    python: str
    #: The folders that an installer writes to. The first is site-packages.
    folders: list[Path]
    search_path: list[str]
    version: str
    #: True if only the user's own site-packages can be written.
    is_user_site: bool

    @classmethod
    def of(cls, python: str | Path) -> "Target":
        """Ask an interpreter about its environment."""
        try:
            answer = subprocess.run([python, "-P", "-c", _DESCRIBE], capture_output=True, check=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.stderr.strip()
            raise WindwardError(f"{python} does not run: {cause}. Give the path of Python 3.11 or newer.") from None
        found = json.loads(answer.stdout.splitlines()[-1])
        folders = list(dict.fromkeys(Path(folder).resolve() for folder in found["folders"]))
        return cls(str(python), folders, found["path"], found["version"], found["is_user"])

    @property
    def site_packages(self) -> Path:
        return self.folders[0]

    @property
    def markers(self) -> dict[str, str]:
        """The values of environment markers that can differ from those of this process."""
        return {"python_full_version": self.version, "python_version": ".".join(self.version.split(".")[:2])}

    def installed(self) -> distributions.Installed:
        return distributions.installed_in(self.search_path)

    def windward_error(self) -> str | None:
        """Import Windward in a new process. Return the end of its traceback if that fails."""
        done = subprocess.run([self.python, "-P", "-c", _IMPORT_WINDWARD], capture_output=True, errors="replace")
        if not done.returncode:
            return None
        return "\n".join(done.stderr.splitlines()[-6:]) or f"Python ended with status {done.returncode}."
