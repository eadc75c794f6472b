"""What the installed provider packages announce: hooks, SQL dialects, decorators and settings."""

import functools
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any, NamedTuple


class Provider(NamedTuple):
    package: str
    version: str
    #: As its entry point gives it. Empty if that fails.
    data: Mapping[str, Any]
    problem: str = ""


@functools.cache
def installed() -> list[Provider]:
    """Asking imports each one's top module, so nothing does before it has to."""
    return sorted(map(_asked, metadata.entry_points(group="apache_airflow_provider")), key=lambda each: each.package)


def announced(section: str) -> Iterator[tuple[Provider, Any]]:
    return ((provider, each) for provider in installed() for each in provider.data.get(section) or ())


def hook_paths() -> dict[str, str]:
    """By connection type."""
    return {each["connection-type"]: each["hook-class-name"] for _, each in announced("connection-types")}


def decorator_paths() -> dict[str, str]:
    return {each["name"]: each["class-name"] for _, each in announced("task-decorators")}


def defaults(section: str) -> dict[str, str]:
    """Of the settings that providers bring."""
    options = (each.data.get("config", {}).get(section, {}).get("options", {}) for each in installed())
    return {
        key: about["default"] for some in options for key, about in some.items() if about.get("default") is not None
    }


def problems() -> list[str]:
    return [each.problem for each in installed() if each.problem]


def _asked(entry: metadata.EntryPoint) -> Provider:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    try:
        return Provider(package, version, entry.load()())
    except Exception as error:
        return Provider(package, version, {}, f"The provider at {entry.module} cannot be loaded: {error!r}.")
