"""`windward install`: install the requirements of an Airflow installation, without Airflow."""

import signal
import sys
from typing import NoReturn

import click

from windward.cli import options
from windward.model.errors import WindwardError
from windward.packages import installation, placeholders
from windward.packages.requirements import Requirements

installer_option = click.option(
    "--installer", type=click.Choice(["uv", "pip"]), help="Default: uv if it is installed, or else pip."
)


@click.command(cls=options.Command)
@click.argument("packages", metavar="[PACKAGE]...", nargs=-1)
@click.option("-r", "--requirement", "files", metavar="FILE", multiple=True, help="A requirements file, or its URL.")
@click.option(
    "-c", "--constraint", "constraints", metavar="FILE", multiple=True, help="A constraints file, or its URL."
)
@click.option("-e", "--editable", "editables", metavar="PATH", multiple=True, help="A project to install as editable.")
@click.option("-i", "--index-url", metavar="URL", multiple=True, help="The package index.")
@click.option("--extra-index-url", metavar="URL", multiple=True, help="Another package index.")
@click.option("-f", "--find-links", metavar="PATH", multiple=True, help="A folder or a page with packages.")
@click.option("--no-index", is_flag=True, help="Use no package index.")
@click.option(
    "--remove-airflow/--keep-airflow",
    default=None,
    help="What to do with an Apache Airflow that is installed here. Default: ask, or fail without a terminal.",
)
@installer_option
def install(
    packages: tuple[str, ...],
    files: tuple[str, ...],
    constraints: tuple[str, ...],
    editables: tuple[str, ...],
    no_index: bool,
    remove_airflow: bool | None,
    installer: str | None,
    **indexes: tuple[str, ...],
) -> None:
    """Install packages into this environment as pip does, but without Airflow.

    It takes the requirements.txt of an Airflow image as it is, and changes nothing if it fails. It also repairs
    Windward's own libraries, for which it needs no arguments.
    """
    requirements = Requirements()
    for package in packages:
        requirements.add_package(package)
    for path in editables:
        requirements.add_editable(path)
    for location in files:
        requirements.add_file(location)
    for location in constraints:
        requirements.add_file(location, is_constraints=True)
    for name, values in indexes.items():
        requirements.options += [(f"--{name.replace('_', '-')}", value) for value in values]
    if no_index:
        requirements.options.append(("--no-index", ""))

    if remove_airflow is None:
        _confirm_removal_of_airflow()
    outcome = install_here(requirements, installer, keep_airflow=remove_airflow is False)
    if outcome.removed:
        print(f"Removed {', '.join(f'{name} {version}' for name, version in sorted(outcome.removed.items()))}.")
    count = len(outcome.installed)
    noun = "package" if count == 1 else "packages"
    print(f"Installed {count} {noun}." if count else "Everything is already installed.")


def install_here(requirements: Requirements, installer: str | None, *, keep_airflow: bool) -> installation.Outcome:
    """Install into this environment, and print the installer's output and the notes.

    Libraries may have been replaced afterwards, so the caller must not import any more of them.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit)
    outcome = installation.install(requirements, installer=installer, keep_airflow=keep_airflow, show=_show)
    for note in outcome.notes:
        print(note)
    return outcome


def _confirm_removal_of_airflow() -> None:
    """Stop unless the user agrees to remove a real Airflow. A script may have been run in the wrong environment."""
    airflow = placeholders.real_airflow(placeholders.find_airflow_packages())
    if not airflow:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise WindwardError(
            f"Apache Airflow {airflow.version} is installed in {sys.prefix}. Nothing was changed. Pass "
            "--remove-airflow to remove it or --keep-airflow to keep Airflow 3, or give Windward its own environment."
        )
    click.confirm(f"Remove Apache Airflow {airflow.version} from {sys.prefix}?", abort=True, err=True)


def _show(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _exit(number: int, _: object) -> NoReturn:
    """Exit by an exception, so that the installation is undone."""
    sys.exit(128 + number)
