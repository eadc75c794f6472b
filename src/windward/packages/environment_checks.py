"""Detect a real Airflow beside Windward, and libraries that do not suit Windward.

Every command runs these checks, so whatever they need beyond a list of folders is imported only after a finding.
"""

import sys

from windward.model.errors import WindwardError
from windward.packages.placeholders import find_airflow_packages, real_airflow, update_placeholders

_REMOVE_AIRFLOW = (
    "Run `windward install --remove-airflow` to remove it from here, or give each an environment of its own."
)
#: The commands that work whatever is installed.
_ALWAYS_WORK = ("install", "version", "--version")
#: The commands with which people start, and which therefore mention a real Airflow.
_MENTION_AIRFLOW = ("check", "providers", "server", "standalone")


def before_command(command: str) -> str | None:
    """Bring the placeholders up to date, and return a warning about a real Airflow, or None.

    Raises WindwardError if Airflow 2 has replaced libraries that Windward needs.
    """
    packages = find_airflow_packages()
    update_placeholders(packages)
    airflow = real_airflow(packages)
    if not airflow or command in _ALWAYS_WORK:
        return None
    is_older_than_3 = airflow.name == "apache-airflow" and airflow.version.startswith(("1.", "2."))
    if is_older_than_3 and (problem := unmet_requirements()):
        raise WindwardError(problem)
    if command not in _MENTION_AIRFLOW:
        return None
    return unmet_requirements() or (
        f"Apache Airflow {airflow.version} is installed beside Windward. Windward does not use it, but your scripts "
        f"and tests get it from `import airflow`. {_REMOVE_AIRFLOW}"
    )


def after_tests() -> str | None:
    """Return a warning if this process has imported a real Airflow, or None."""
    module = sys.modules.get("airflow")
    if module is None or type(module).__module__.startswith("windward."):
        return None
    airflow = real_airflow(find_airflow_packages())
    if not airflow:
        return None
    return (
        f"These tests ran on Apache Airflow {airflow.version}, not on Windward, because `import airflow` gives the "
        f"Airflow that is installed beside it. {_REMOVE_AIRFLOW}"
    )


def unmet_requirements() -> str | None:
    """Return a message that names the libraries that are missing or do not suit Windward, or None."""
    from windward.packages import distributions

    installed = distributions.installed_in(sys.path)
    if "windward" not in installed:
        return None
    problems = []
    for requirement in distributions.windward_requirements():
        if not distributions.is_satisfied(requirement, installed):
            found = installed.get(requirement.name.lower())
            problems.append(f"{requirement} ({found.version} is installed)" if found else f"{requirement} (missing)")
    if not problems:
        return None
    if airflow := real_airflow(find_airflow_packages()):
        cause = f"Apache Airflow {airflow.version} is installed beside Windward, which needs {', '.join(problems)}"
        return f"{cause}. {_REMOVE_AIRFLOW}"
    return f"Windward needs {', '.join(problems)}. Run `windward install` to repair this environment."
