"""Install requirements into an environment: all of them, or nothing."""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from windward.model.errors import WindwardError
from windward.packages import backup, distributions, placeholders
from windward.packages.airflow_extras import PROVIDER_PREFIX
from windward.packages.installers import Installer, InstallerError, UnresolvableError, choose_installer
from windward.packages.requirements import Entry, Requirements
from windward.packages.selection import SERVER_LIBRARIES, WEB_SERVER_PACKAGES, PackageSelection
from windward.packages.target import Target

_UNCHANGED = "Nothing was changed."
_MYSQL_HINT = "mysqlclient needs a compiler, pkg-config and MySQL's headers. Without it, the built-in hook is used."


@dataclass(frozen=True)
class Outcome:
    """What an installation did."""

    #: The version of each package that was added or changed, by name.
    installed: dict[str, str]
    #: The version of each package of a real Airflow that was removed, by name.
    removed: dict[str, str]
    #: A sentence for each requirement, extra or pin that did not apply.
    notes: list[str]


def install(
    requirements: Requirements,
    *,
    python: str | Path = sys.executable,
    installer: str | None = None,
    keep_airflow: bool = False,
    show: Callable[[str], None] = lambda line: None,
) -> Outcome:
    """Install requirements and Windward's libraries for an interpreter, with placeholders instead of Airflow.

    A real Airflow is removed unless `keep_airflow` is true. `installer` is "uv" or "pip", and `show` gets each line of
    its output. Raises WindwardError if anything fails, and the environment is then as it was.
    """
    target = Target.of(python)
    installer_class = choose_installer(installer, target)
    requirements = copy.deepcopy(requirements)
    for location in os.environ.get(installer_class.constraints_variable, "").split():
        requirements.add_file(location, is_constraints=True)
    with backup.undone_on_error(target), tempfile.TemporaryDirectory(prefix="windward-") as scratch:
        before = _versions(target)
        selection = PackageSelection(requirements, target.installed(), target.markers)
        real = _real_packages(target)
        has_airflow = bool(real.keys() - {placeholders.STANDARD_PROVIDER})
        kept = real if keep_airflow and has_airflow else {}
        program = installer_class(target, Path(scratch), show)

        _install_selection(program, selection, kept)
        while _add_extras_that_packages_require(selection, target):
            _install_selection(program, selection, kept)
        while selection.add_missing_bounds(target.installed()):
            _install_selection(program, selection, kept)
        if not kept:
            _replace_airflow(program, target, selection.wanted, with_server_libraries=has_airflow)
        if "windward" in before and (error := target.windward_error()):
            raise WindwardError(
                f"Windward does not start with these packages:\n{error}\n"
                f"{_UNCHANGED} Leave out the package that this error comes from, or use another version of it."
            )

        after = _versions(target)
        return Outcome(
            installed={name: version for name, version in after.items() if before.get(name) != version},
            removed={name: version for name, version in before.items() if name not in after},
            notes=[*selection.notes, *selection.unused_pins(target.installed())],
        )


def _install_selection(program: Installer, selection: PackageSelection, kept: dict[str, str]) -> None:
    while True:
        try:
            program.install(selection, kept)
            return
        except UnresolvableError as conflict:
            if not selection.relax(conflict.names):
                raise WindwardError(_conflict_message(program, selection, conflict)) from None
        except InstallerError as error:
            needs_mysql = selection.entries_for({f"{PROVIDER_PREFIX}mysql", "mysqlclient"})
            hints = [_MYSQL_HINT] if any(entry in selection.wanted for entry in needs_mysql) else []
            raise WindwardError(" ".join([str(error), _UNCHANGED, *hints])) from None


def _conflict_message(program: Installer, selection: PackageSelection, conflict: UnresolvableError) -> str:
    entries = list(dict.fromkeys(selection.entries_for(conflict.names)))
    lines = [f"{program.name} could not install that:", str(conflict), ""]
    if entries:
        lines += ["It concerns:", *(f"  {entry}" for entry in entries)]
    if any(entry in selection.windward and entry.specifier for entry in entries):
        fix = (
            "Allow versions that suit Windward, or give the tasks that need others a virtualenv, with @task.virtualenv."
        )
    else:
        fix = "Check the names and the versions."
    return "\n".join([*lines, f"{_UNCHANGED} {fix}"])


def _add_extras_that_packages_require(selection: PackageSelection, target: Target) -> bool:
    """Add the extras of Airflow that installed packages require, which an installer drops with Airflow itself."""
    added = False
    for name, distribution in target.installed().items():
        if name in placeholders.REPLACED:
            continue
        for requirement in distributions.requirements_of(distribution):
            entry = Entry.of(requirement, f"the package {name}")
            if entry.name == "apache-airflow":
                added |= selection.add_airflow_extras(entry)
    return added


def _replace_airflow(program: Installer, target: Target, wanted: list[Entry], *, with_server_libraries: bool) -> None:
    """Uninstall the real packages that Windward replaces, and write their placeholders.

    `with_server_libraries` also uninstalls the libraries of Airflow's servers, unless another package needs them.
    """
    names = list(_real_packages(target))
    if with_server_libraries:
        installed = target.installed()
        unused = installed.keys() & {*WEB_SERVER_PACKAGES, *SERVER_LIBRARIES}
        roots = [entry.requirement for entry in wanted if entry.requirement]
        for name in installed.keys() - unused - placeholders.REPLACED.keys():
            roots += distributions.requirements_of(installed[name])
        others = {name: installed[name] for name in installed.keys() - placeholders.REPLACED.keys()}
        needed = distributions.with_dependencies(roots, others)
        names += sorted(unused - needed)
    if names:
        program.uninstall(names)
    placeholders.write_placeholders(target.site_packages)


def _real_packages(target: Target) -> dict[str, str]:
    """Return the version of each of Airflow's own packages that is really installed, and is not a placeholder."""
    found = placeholders.find_airflow_packages(target.folders)
    return {package.name: package.version for package in found if not package.is_placeholder}


def _versions(target: Target) -> dict[str, str]:
    """Return the version of each installed package, apart from the placeholders."""
    installed = target.installed().items()
    ordinary = {name: distribution.version for name, distribution in installed if name not in placeholders.REPLACED}
    return ordinary | _real_packages(target)
