"""The tables of `names`, indexed by Airflow's module paths, and the type stubs made from them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from windward.compat import names


class Target(NamedTuple):
    module: str
    name: str


@dataclass
class AirflowModule:
    """One of Airflow's modules."""

    names: dict[str, Target] = field(default_factory=dict)
    #: Modules whose every public name it has too.
    whole: list[str] = field(default_factory=list)

    def add(self, module: str, listed: list[str]) -> None:
        for theirs, _, name in (each.partition("=") for each in listed):
            if theirs == "*":
                self.whole.append(module)
            else:
                self.names[theirs] = Target(module, name or theirs)


@functools.cache
def airflow_modules() -> dict[str, AirflowModule]:
    table: dict[str, AirflowModule] = {}
    for ours, listed, places in (*names.ROWS, *names.PROVIDER_ROWS, *names.EXTRA_ROWS):
        for path in (path for place in places.split() for path in _paths(place)):
            table.setdefault(path, AirflowModule()).add(f"windward.{ours}", listed.split())
            while path := path.rpartition(".")[0]:
                table.setdefault(path, AirflowModule())
    for place, sources in names.MIRRORS:
        alias = table.setdefault(_paths(place)[0], AirflowModule())
        for source in (table[f"airflow.{each}"] for each in sources.split()):
            alias.names |= {name: home for name, home in source.names.items() if not name.startswith("_")}
            alias.whole += source.whole
    return table


@functools.cache
def exported_by_windward() -> dict[str, Target]:
    own = {name: Target(f"windward.{module}", name) for name, module in names.ADDITIONS.items()}
    shared = {
        name: home
        for alias in airflow_modules().values()
        for name, home in alias.names.items()
        if name in names.EXPORTS
    }
    return shared | own


def _paths(place: str) -> list[str]:
    first, _, rest = place.partition(".")
    if first in names.ABBREVIATIONS:
        return [f"airflow.{pattern.format(rest)}" for pattern in names.ABBREVIATIONS[first]]
    return [place if place == "airflow" else f"airflow.{place}"]


def stub_files() -> Iterator[tuple[str, str]]:
    """Each file's path below the shim's folder, and its text."""
    for path, alias in airflow_modules().items():
        lines = [f"from {module} import *" for module in alias.whole]
        for name, home in alias.names.items():
            lines.append(f"from {home.module} import {home.name} as {home.name}")
            lines += [f"{name} = {home.name}"] * (name != home.name)
        yield f"{path.replace('.', '/')}/__init__.pyi", "".join(f"{line}\n" for line in lines)
