"""Code that an installation adds: optional libraries and provider packages."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any, NamedTuple

from windward.sdk import exceptions


def import_string(dotted_path: str) -> Any:
    """Import the object at a dotted path, such as `package.module.Class`."""
    try:
        return pkgutil.resolve_name(":".join(dotted_path.rsplit(".", 1)))
    except (AttributeError, ValueError) as error:
        raise ImportError(f"{dotted_path!r} cannot be imported: {error}") from None


class Provider(NamedTuple):
    """An installed provider package."""

    package: str
    version: str
    #: What its entry point returns. Empty if loading failed, and `problem` then says why.
    data: Mapping[str, Any]
    problem: str = ""


@functools.cache
def installed_providers() -> list[Provider]:
    """Return the installed providers, by name. This imports the top module of each, so call it only when needed."""
    entry_points = metadata.entry_points(group="apache_airflow_provider")
    return sorted(map(_load_provider, entry_points), key=lambda provider: provider.package)


def provider_entries(section: str) -> Iterator[tuple[Provider, Any]]:
    """Yield each entry that a provider declares in a section, such as "connection-types", with its provider."""
    return ((provider, entry) for provider in installed_providers() for entry in provider.data.get(section) or ())


def hook_paths() -> dict[str, str]:
    """Return the dotted path of the providers' hook for each connection type."""
    return {entry["connection-type"]: entry["hook-class-name"] for _, entry in provider_entries("connection-types")}


@functools.cache
def asset_uri_functions(role: str) -> dict[str, Callable[..., Any]]:
    """Return the providers' functions for assets by URI scheme. `role` is "factory" or "to_openlineage_converter"."""
    functions: dict[str, Callable[..., Any]] = {}
    for section in ("dataset-uris", "asset-uris"):
        for _, entry in provider_entries(section):
            if entry.get(role):
                functions |= dict.fromkeys(entry["schemes"], functools.partial(_call_by_path, entry[role]))
    return functions


def _call_by_path(path: str, /, *args: Any, **kwargs: Any) -> Any:
    return import_string(path)(*args, **kwargs)


def decorator_paths() -> dict[str, str]:
    """Return the dotted path of each `@task.NAME` decorator that providers add, by name."""
    return {entry["name"]: entry["class-name"] for _, entry in provider_entries("task-decorators")}


def provider_config_defaults() -> dict[tuple[str, str], str]:
    """Return the default values of the settings that providers add, by section and key."""
    defaults = {}
    for provider in installed_providers():
        for section, content in provider.data.get("config", {}).items():
            for key, option in content.get("options", {}).items():
                if option.get("default") is not None:
                    defaults[section, key] = option["default"]
    return defaults


def provider_errors() -> list[str]:
    """Return a message for each provider that failed to load."""
    return [provider.problem for provider in installed_providers() if provider.problem]


def import_if_installed(name: str) -> Any:
    """Return a module, or None if it is not installed. One that is installed but broken raises its own error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def import_required(name: str, needed_by: str, package: str | None = None) -> Any:
    """Return a module, or raise an error that says how to install it for the feature `needed_by`."""
    if module := import_if_installed(name):
        return module
    raise exceptions.AirflowOptionalProviderFeatureException(
        f"{needed_by} needs {name}, which is not installed. Run `pip install '{package or name}'` beside Windward."
    )


def _load_provider(entry: metadata.EntryPoint) -> Provider:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, "")
    try:
        return Provider(package, version, entry.load()())
    except Exception as error:
        return Provider(package, version, {}, f"The provider at {entry.module} cannot be loaded: {error!r}.")
