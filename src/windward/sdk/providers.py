"""Discover installed provider packages, and their hooks, decorators and settings."""

import functools
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any, NamedTuple


def import_string(dotted_path: str) -> Any:
    try:
        return pkgutil.resolve_name(":".join(dotted_path.rsplit(".", 1)))
    except (AttributeError, ValueError) as error:
        raise ImportError(f"{dotted_path!r} cannot be imported: {error}") from None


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


def entries(section: str) -> Iterator[tuple[Provider, Any]]:
    return ((provider, each) for provider in installed() for each in provider.data.get(section) or ())


def hook_paths() -> dict[str, str]:
    """By connection type."""
    return {each["connection-type"]: each["hook-class-name"] for _, each in entries("connection-types")}


def decorator_paths() -> dict[str, str]:
    return {each["name"]: each["class-name"] for _, each in entries("task-decorators")}


def config_defaults(section: str) -> dict[str, str]:
    """Of the settings that providers bring."""
    options = (each.data.get("config", {}).get(section, {}).get("options", {}) for each in installed())
    return {
        key: about["default"] for some in options for key, about in some.items() if about.get("default") is not None
    }


def load_errors() -> list[str]:
    return [each.problem for each in installed() if each.problem]


def _asked(entry: metadata.EntryPoint) -> Provider:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    try:
        return Provider(package, version, entry.load()())
    except Exception as error:
        return Provider(package, version, {}, f"The provider at {entry.module} cannot be loaded: {error!r}.")
