"""Run uv or pip so that it installs everything but the packages that Windward replaces."""

import abc
import contextlib
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from windward.model.errors import WindwardError
from windward.model.version import AIRFLOW_2_VERSION
from windward.packages.distributions import applicable_requirements
from windward.packages.placeholders import REPLACED, placeholder_files
from windward.packages.requirements import Entry, hide_logins
from windward.packages.selection import PackageSelection
from windward.packages.target import Target
from windward.packages.uv import UV_DEFAULT_INDEX_VARIABLES, find_uv, index_environment

#: The line with which uv or pip starts to explain why it found no solution, and the line at which its advice starts.
_EXPLANATION = re.compile(r"No solution found|^ERROR: (Cannot install|Could not find a version|ResolutionImpossible)")
_ADVICE = re.compile(r"^\s*(hint:|help:|To fix this|Additionally, some)", re.MULTILINE)


class InstallerError(WindwardError):
    """uv or pip failed. What it printed has been shown."""


class UnresolvableError(Exception):
    """The installer found no versions that satisfy all requirements. The message is its explanation."""

    @property
    def names(self) -> set[str]:
        """The words of the explanation as normalized package names."""
        facts = _ADVICE.split(str(self))[0]
        return {canonicalize_name(word) for word in re.findall(r"\w[\w.-]*\w|\w", facts)}


class Installer(abc.ABC):
    """Installs into one environment. `scratch` is a private folder, and `show` gets each line of output."""

    name: str
    #: The environment variable that lists the user's constraints files.
    constraints_variable: str

    def __init__(self, target: Target, scratch: Path, show: Callable[[str], None]) -> None:
        self._target, self._scratch, self._show = target, scratch, show

    @abc.abstractmethod
    def install(self, selection: PackageSelection, kept: Mapping[str, str]) -> None:
        """Install a selection. `kept` has the versions of Airflow's real packages that must stay as they are."""

    @abc.abstractmethod
    def uninstall(self, names: Iterable[str]) -> None: ...

    def _write(self, name: str, lines: Iterable[str]) -> str:
        path = self._scratch / name
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return str(path)

    def _run(self, command: list[str], environment: Mapping[str, str]) -> None:
        """Run the installer, and stop it and its builds if this process is interrupted."""
        environment = {name: value for name, value in environment.items() if name != self.constraints_variable}
        explanation: list[str] = []
        with subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                for line in map(hide_logins, process.stdout or ()):
                    if explanation or _EXPLANATION.search(line):
                        explanation.append(line)
                    else:
                        self._show(line.rstrip())
                process.wait()
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise
        if process.returncode and explanation:
            raise UnresolvableError("".join(explanation).strip())
        if process.returncode:
            raise InstallerError(f"{self.name} could not install that; its error is above.")


class Uv(Installer):
    """Installs with uv, whose overrides can remove a requirement."""

    name = "uv"
    constraints_variable = "UV_CONSTRAINT"
    _FILE_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--no-index", "--no-binary", "--only-binary")

    def install(self, selection: PackageSelection, kept: Mapping[str, str]) -> None:
        options = _last_index_only(selection.options)
        lines = [f"{name} {value}" for name, value in options if name in self._FILE_OPTIONS]
        lines += [_requirement_line(entry, with_hashes=True) for entry in selection.requirements]
        lines += [f"{name}=={version}" for name, version in kept.items()]
        constraints = [_requirement_line(entry, with_hashes=True) for entry in selection.constraints]
        overrides = [f"{name}; os_name == 'none'" for name in REPLACED if name not in kept]
        arguments = ["--requirement", self._write("requirements.txt", lines)]
        for option, entries in (("constraint", constraints), ("override", overrides)):
            if entries:
                arguments += [f"--{option}", self._write(f"{option}s.txt", entries)]
        arguments += [f"--override={path}" for path in os.environ.get("UV_OVERRIDE", "").split()]
        arguments += [f"--allow-insecure-host={value}" for name, value in options if name == "--trusted-host"]
        if ("--pre", "") in options:
            arguments.append("--prerelease=allow")
        environment = index_environment(None, for_uv=True) | {"UV_NO_WRAP": "1", "NO_COLOR": "1"}
        # As pip does. Where Python cannot write its cache, each task would otherwise compile its libraries again.
        environment.setdefault("UV_COMPILE_BYTECODE", "1")
        if "--index-url" in dict(options):  # As in pip, the file's index comes before the environment's.
            for name in UV_DEFAULT_INDEX_VARIABLES:
                environment.pop(name, None)
        self._run(self._command("install", *arguments), environment)

    def uninstall(self, names: Iterable[str]) -> None:
        self._run(self._command("uninstall", *names), os.environ)

    def _command(self, action: str, *arguments: str) -> list[str]:
        return [str(find_uv()), "pip", action, "--python", self._target.python, *arguments]


class Pip(Installer):
    """Installs with pip, which cannot leave out a requirement, and so is given placeholders as wheels."""

    name = "pip"
    constraints_variable = "PIP_CONSTRAINT"
    _has_looked_for_conflicts = False

    def install(self, selection: PackageSelection, kept: Mapping[str, str]) -> None:
        options = [f"{name} {shlex.quote(value) if value else ''}" for name, value in selection.options]
        options = [option for option in options if not option.startswith("--require-hashes")]
        versions = {name: version for name, version in REPLACED.items() if name not in kept}
        if selection.airflow_pin_files and not self._has_looked_for_conflicts:
            self._has_looked_for_conflicts = True
            self._relax_known_conflicts(selection, options)
        # With one hash, pip wants one for every package. So those that have hashes are installed first, by themselves.
        if hashed := [_requirement_line(entry, with_hashes=True) for entry in selection.wanted if entry.hashes]:
            self._pip("install", "--no-deps", "--requirement", self._write("hashed.txt", [*options, *hashed]))
        lines = [*options, *(_requirement_line(entry, with_hashes=False) for entry in selection.requirements)]
        lines += [f"{name}=={version}" for name, version in kept.items()]
        arguments = ["--no-warn-conflicts", "--requirement", self._write("requirements.txt", lines)]
        constraints = [_without_extras(entry) for entry in selection.constraints]
        arguments += ["--constraint", self._write("constraints.txt", constraints)]
        # If a package needs another version of Airflow, try again with placeholders of that version.
        tried = []
        while True:
            tried.append(versions)
            try:
                self._pip("install", *arguments, *(self._write_wheel(*package) for package in versions.items()))
                return
            except UnresolvableError as error:
                versions = {name: _placeholder_version(name, version, str(error)) for name, version in versions.items()}
                if versions in tried:
                    raise

    def uninstall(self, names: Iterable[str]) -> None:
        self._pip("uninstall", "--yes", *names)

    def _relax_known_conflicts(self, selection: PackageSelection, options: list[str]) -> None:
        """Find the pins that contradict Windward by resolving without it, since pip is slow to prove a conflict."""
        report = self._scratch / "report.json"
        lines = [*options, *(_requirement_line(entry, with_hashes=False) for entry in selection.wanted)]
        pins = [_without_extras(entry) for entry in (*selection.constraints, *selection.unpinned)]
        arguments = ["--dry-run", "--ignore-installed", "--report", str(report)]
        arguments += ["--requirement", self._write("as-given.txt", lines)]
        arguments += ["--constraint", self._write("pins.txt", pins)]
        try:
            self._pip("install", *arguments, *(self._write_wheel(*package) for package in REPLACED.items()))
        except (UnresolvableError, InstallerError):
            return  # The installation itself reports this, if it still applies.
        requires = {}
        for item in json.loads(report.read_bytes())["install"]:
            name = str(canonicalize_name(item["metadata"]["name"]))
            requires[name] = applicable_requirements(item["metadata"].get("requires_dist", ()))
        selection.relax_known_conflicts(requires)

    def _pip(self, *arguments: str) -> None:
        pip = [self._target.python, "-m", "pip"]
        if "pip" not in self._target.installed():
            pip = [sys.executable, "-m", "pip", "--python", self._target.python]
        # Unbuffered, so that its two streams keep their order.
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1", "PIP_QUIET": "0"}
        self._run([*pip, "--disable-pip-version-check", "--no-input", *arguments], environment)

    def _write_wheel(self, name: str, version: str) -> str:
        path = self._scratch / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in placeholder_files(name, version).items():
                wheel.writestr(file, text)
        return str(path)


def choose_installer(name: str | None, target: Target) -> type[Installer]:
    """Return the installer with a name. For None, return uv if it is installed and can be used, or else pip."""
    if name != "pip" and find_uv() and (name == "uv" or not target.is_user_site):
        return Uv
    if name != "uv" and ("pip" in target.installed() or importlib.util.find_spec("pip")):
        return Pip
    raise WindwardError(f"This environment has no {name or 'uv and no pip'}. Install one, and try again.")


def _requirement_line(entry: Entry, *, with_hashes: bool) -> str:
    words = [entry.text, *(f"--config-settings={shlex.quote(setting)}" for setting in entry.config_settings)]
    if with_hashes:
        words += [f"--hash={digest}" for digest in entry.hashes]
    return " ".join(words)


def _without_extras(constraint: Entry) -> str:
    """Return a constraint as pip accepts it."""
    return re.sub(r"^([\w.-]+)\[.*?\]", r"\1", constraint.text)


def _last_index_only(options: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the options with only the `--index-url` that pip would use, since uv rejects a second one."""
    indexes = [option for option in options if option[0] == "--index-url"]
    return [option for option in options if option not in indexes] + indexes[-1:]


def _placeholder_version(name: str, current: str, explanation: str) -> str:
    """Return a version of a placeholder within the bounds that pip's explanation quotes, or else the current one."""
    bounds = SpecifierSet()
    for quoted in re.findall(rf"(?:depends on|requirement) {name}(?:\[.*?\])?([<>=!~][^;(\n]*)", explanation):
        bounds &= SpecifierSet(re.sub(r",? and ", ",", quoted))
    mentioned = sorted(clause.version.removesuffix(".*") for clause in bounds)
    candidates = (current, REPLACED[name], AIRFLOW_2_VERSION, *mentioned)
    return next((version for version in candidates if bounds.contains(version, prereleases=True)), current)
