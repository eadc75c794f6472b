"""The tables of `names`, indexed by Airflow's module paths. The build imports this without dependencies."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from windward.compat import names


class Target(NamedTuple):
    """The module and name that one of Airflow's names resolves to."""

    module: str
    name: str


@dataclass
class AirflowModule:
    """The names that we serve under one of Airflow's module paths."""

    names: dict[str, Target] = field(default_factory=dict)
    #: The modules whose public names it also has, from `*` rows.
    whole: list[str] = field(default_factory=list)

    def add(self, module: str, listed: list[str]) -> None:
        """Add the names that a table row lists for one of our modules."""
        for entry in listed:
            airflow_name, _, name = entry.partition("=")
            if airflow_name == "*":
                self.whole.append(module)
            else:
                self.names[airflow_name] = Target(module, name or airflow_name)


@functools.cache
def airflow_modules() -> dict[str, AirflowModule]:
    """Return every module that we serve under `airflow`, by its path."""
    table: dict[str, AirflowModule] = {}
    for our_module, listed, places in (*names.ROWS, *names.PROVIDER_ROWS, *names.EXTRA_ROWS):
        for path in (path for place in places.split() for path in _expand_path(place)):
            table.setdefault(path, AirflowModule()).add(f"windward.{our_module}", listed.split())
            while path := path.rpartition(".")[0]:
                table.setdefault(path, AirflowModule())
    for place, sources in names.MIRRORS:
        served = table.setdefault(_expand_path(place)[0], AirflowModule())
        for source_path in sources.split():
            source = table[f"airflow.{source_path}"]
            served.names |= {name: target for name, target in source.names.items() if not name.startswith("_")}
            served.whole += source.whole
    return table


@functools.cache
def exported_by_windward() -> dict[str, Target]:
    """Return the names that `from windward import ...` provides."""
    targets = {name: target for served in airflow_modules().values() for name, target in served.names.items()}
    additions = {name: Target(f"windward.{module}", name) for name, module in names.ADDITIONS.items()}
    return {name: target for name, target in targets.items() if name in names.EXPORTS} | additions


def stub_files() -> Iterator[tuple[str, str]]:
    """Yield the path and text of each type stub for `airflow`, since a type checker cannot see the import hook."""
    for path, served in airflow_modules().items():
        lines = [f"from {module} import *" for module in served.whole]
        for name, target in served.names.items():
            lines.append(f"from {target.module} import {target.name} as {target.name}")
            if name != target.name:
                lines.append(f"{name} = {target.name}")
        yield f"{path.replace('.', '/')}/__init__.pyi", "".join(f"{line}\n" for line in lines)


def _expand_path(place: str) -> list[str]:
    first, _, rest = place.partition(".")
    if first in names.ABBREVIATIONS:
        return [f"airflow.{pattern.format(rest)}" for pattern in names.ABBREVIATIONS[first]]
    return [place if place == "airflow" else f"airflow.{place}"]
