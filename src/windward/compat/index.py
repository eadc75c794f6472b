"""The rows of `names`, indexed by Airflow's module paths."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from windward.compat import names


class Home(NamedTuple):
    module: str
    name: str


@dataclass
class Alias:
    """One of Airflow's modules."""

    names: dict[str, Home] = field(default_factory=dict)
    #: Modules whose every public name it has too.
    whole: list[str] = field(default_factory=list)

    def add(self, module: str, listed: list[str]) -> None:
        for theirs, _, name in (each.partition("=") for each in listed):
            if theirs == "*":
                self.whole.append(module)
            else:
                self.names[theirs] = Home(module, name or theirs)


@functools.cache
def aliases() -> dict[str, Alias]:
    table: dict[str, Alias] = {}
    for ours, listed, places in (*names.ROWS, *names.PROVIDER_ROWS, *names.EXTRA_ROWS):
        for path in (path for place in places.split() for path in _paths(place)):
            table.setdefault(path, Alias()).add(f"windward.{ours}", listed.split())
            while path := path.rpartition(".")[0]:
                table.setdefault(path, Alias())
    for place, sources in names.MIRRORS:
        alias = table.setdefault(_paths(place)[0], Alias())
        for source in (table[f"airflow.{each}"] for each in sources.split()):
            alias.names |= {name: home for name, home in source.names.items() if not name.startswith("_")}
            alias.whole += source.whole
    return table


@functools.cache
def exported_by_windward() -> dict[str, Home]:
    own = {name: Home(f"windward.{module}", name) for name, module in names.ADDITIONS.items()}
    shared = {name: home for alias in aliases().values() for name, home in alias.names.items() if name in names.EXPORTS}
    return shared | own


def _paths(place: str) -> list[str]:
    first, _, rest = place.partition(".")
    if first in names.ABBREVIATIONS:
        return [f"airflow.{pattern.format(rest)}" for pattern in names.ABBREVIATIONS[first]]
    return [place if place == "airflow" else f"airflow.{place}"]
