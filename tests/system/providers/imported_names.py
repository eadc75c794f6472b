"""List the `airflow.*` names that packages use and Windward does not supply.

Run it in `tests`, as `python -m system.providers.imported_names SOURCE...`. A source is an era of `versions.txt`, a
folder such as `site-packages`, or a requirement such as `astronomer-cosmos==1.11.0`. The exit status is 1 if a name
is missing that no rule leaves out.
"""

import argparse
import importlib
import inspect
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from windward.compat import import_hints
from windward.compat.finder import SERVER_FOLDERS, activate_airflow_shim, is_placeholder, is_served
from windward.compat.names import COMMON_COMPAT, provider_of
from windward.compat.placeholders import alternative_to
from windward.model.errors import WindwardError
from windward.model.version import AIRFLOW_VERSION
from windward.sdk.web_placeholders import is_web_module

from system.providers import environment
from system.providers.import_scanner import Scanner, Use

_ORM_CLASSES = {"DagRun", "TaskInstance"}


class Finding(NamedTuple):
    """A use of a name that Windward does not supply."""

    #: The name under `airflow` that the use leads to.
    name: str
    use: Use
    #: Why it is left out. None if it should be supplied.
    rule: str | None


def rule_for(name: str, use: Use) -> str | None:
    """Return the rule by which a name that is not supplied may be left out, or None."""
    folders = set(use.module.split("."))
    if use.needed_at == "typing":
        return "Only a type checker reads it"
    if use.is_optional:
        return "The module has a fallback for it"
    if "example_dags" in folders:
        return "It is in an example DAG"
    if alternative_to(name):
        return "It cannot apply here, and has a placeholder that says what to use"
    if is_web_module(name) and (use.needed_at == "call" or SERVER_FOLDERS & folders):
        return "It is for a web view or a connection form, which is not shown"
    if use.needed_at == "call" and SERVER_FOLDERS & folders:
        return "Only a function of an executor, a command, a log handler, an auth manager or a web view uses it"
    if use.needed_at == "call" and _is_orm_column(name):
        return "It is a column in a query on the metadata database, whose session says what to use"
    if use.needed_at == "call" and ".DatasetLineageInfo" in name and use.module.startswith(f"airflow.{COMMON_COMPAT}"):
        return "Only common.compat's adapter for the lineage collector of Airflow 2 uses it"
    if use.needed_at == "request" and import_hints.alternative_to_name(name.rpartition(".")[2]):
        return "Only a lazy table lists it, and importing it says what to write instead"
    return None


def _is_orm_column(name: str) -> bool:
    return name.startswith("airflow.models.") and bool(_ORM_CLASSES.intersection(name.split(".")[:-1]))


def is_importable(name: str) -> bool:
    """Return whether Windward has a dotted name."""
    if provider_of(name) not in (None, "airflow.providers.standard"):
        return True  # It is up to that provider's package.
    holder = importlib.import_module("airflow")
    for part in name.split(".")[1:]:
        if part.endswith("="):
            return _takes_keyword(holder, part.removesuffix("="))
        try:
            holder = _member(holder, part)
        except (AttributeError, ImportError):
            return False
        except WindwardError:  # An unsupported class has said what to use instead.
            return True
    return True


def _member(holder, name):
    """Return a module's submodule, or else an attribute. `airflow.decorators.task_group` is both, and is called."""
    path = f"{holder.__name__}.{name}" if isinstance(holder, ModuleType) else ""
    if path and is_served(path) and not alternative_to(path) and not callable(getattr(holder, name, None)):
        return importlib.import_module(path)
    return getattr(holder, name)


def _takes_keyword(function, name):
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # A built-in type, such as an exception, may have no signature.
        pass
    return True


def check(folder: Path) -> tuple[set[str], list[Finding]]:
    """Return the names of Airflow's that the packages in a folder use, and the uses of those that are not supplied."""
    activate_airflow_shim()
    scanner = Scanner(folder, AIRFLOW_VERSION, is_importable)
    names, findings = set(), []
    for module in scanner.files:
        for use in scanner.scan(module).uses:
            name = scanner.origin(use.name)
            if name.startswith("airflow.") and provider_of(name) in (None, "airflow.providers.standard"):
                names.add(name)
                if scanner.is_missing(name) or is_placeholder(name):
                    findings.append(Finding(name, use, rule_for(name, use)))
    return names, findings


def report(findings: list[Finding], *, with_left_out: bool) -> Iterator[str]:
    """Yield the lines that list the findings by rule, with the first use of each name."""
    by_rule = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        by_rule[finding.rule or ""][finding.name].append(finding.use)
    for rule, uses_by_name in sorted(by_rule.items()):
        yield f"  Left out ({len(uses_by_name)}): {rule}" if rule else f"  Missing ({len(uses_by_name)})"
        if with_left_out or not rule:
            for name, [use, *others] in sorted(uses_by_name.items()):
                more = f" and {len(others)} more" if others else ""
                yield f"    {name}, at {use.needed_at} in {use.module}:{use.line}{more}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", metavar="SOURCE", nargs="+")
    parser.add_argument("--all", action="store_true", help="also list the names that a rule leaves out")
    arguments = parser.parse_args()
    is_complete = True
    for source in arguments.sources:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(source)
            if not folder.is_dir():
                folder = environment.unpack(environment.ERAS.get(source, [source]), Path(scratch))
            names, findings = check(folder)
        print(f"{source} uses {len(names)} names.", *report(findings, with_left_out=arguments.all), sep="\n")
        is_complete &= all(finding.rule for finding in findings)
    sys.exit(not is_complete)


if __name__ == "__main__":
    main()
