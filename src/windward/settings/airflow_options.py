"""Airflow's options: their defaults and their former names, as `tests/conformance/record_options.py` records them."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from windward.model.dialects import Dialect

#: A section and a key.
OptionName = tuple[str, str]
#: Whether an option is Airflow's own, or a provider's that Airflow knows even without that provider.
Owner = Literal["core", "providers"]


def default_of(name: OptionName, owner: Owner, dialect: Callable[[], Dialect]) -> str | None:
    """Return Airflow's default for an option, or None. `dialect` is called only if Airflow 2 and 3 differ."""
    default: str | dict[str, str] | None = _recording()[owner].get(" ".join(name))
    return default[str(dialect())] if isinstance(default, dict) else default


def names_with_defaults() -> Iterator[OptionName]:
    """Yield every option that has a default in Airflow 2 or Airflow 3."""
    for owner in ("core", "providers"):
        yield from map(_split, _recording()[owner])


def core_sections() -> set[str]:
    """Return the sections of Airflow's own options, including those that it has renamed."""
    return {_split(name)[0] for name in (*_recording()["core"], *_recording()["renamed"])}


def all_names(name: OptionName) -> list[OptionName]:
    """Return an option's name, followed by the other names that it has or had, newest first."""
    return [name, *(other for other in _synonyms().get(name, ()) if other != name)]


@functools.cache
def _synonyms() -> dict[OptionName, list[OptionName]]:
    renamed: dict[str, str] = _recording()["renamed"]
    synonyms: dict[OptionName, list[OptionName]] = {}
    for old, new in renamed.items():
        while new in renamed:
            new = renamed[new]
        names = synonyms.setdefault(_split(new), [_split(new)])
        names.append(_split(old))
        synonyms[_split(old)] = names
    return synonyms


@functools.cache
def _recording() -> Any:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def _split(name: str) -> OptionName:
    section, key = name.split()
    return section, key
