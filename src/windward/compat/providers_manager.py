"""`ProvidersManager`, through which providers find each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

from windward.sdk import extensions


class HookInfo(NamedTuple):
    """A connection type, and the provider's hook for it."""

    hook_class_name: str
    package_name: str
    connection_type: str


class DialectInfo(NamedTuple):
    """A SQL dialect that a provider declares."""

    name: str
    dialect_class_name: str
    provider_name: str


class ProvidersManager:
    """Lists the installed providers, and the connection types, SQL dialects and queues that they declare."""

    @property
    def providers(self) -> dict[str, extensions.Provider]:
        return {provider.package: provider for provider in extensions.installed_providers() if not provider.problem}

    @property
    def hooks(self) -> dict[str, HookInfo]:
        return {
            entry["connection-type"]: HookInfo(entry["hook-class-name"], provider.package, entry["connection-type"])
            for provider, entry in extensions.provider_entries("connection-types")
        }

    @property
    def dialects(self) -> dict[str, DialectInfo]:
        return {
            entry["dialect-type"]: DialectInfo(entry["dialect-type"], entry["dialect-class-name"], provider.package)
            for provider, entry in extensions.provider_entries("dialects")
        }

    @property
    def queue_class_names(self) -> list[str]:
        """The classes that `MessageQueueTrigger` chooses a broker from."""
        return sorted(path for _, path in extensions.provider_entries("queues"))

    @property
    def asset_factories(self) -> dict[str, Callable[..., Any]]:
        return extensions.asset_uri_functions("factory")

    @property
    def asset_to_openlineage_converters(self) -> dict[str, Callable[..., Any]]:
        return extensions.asset_uri_functions("to_openlineage_converter")

    def initialize_providers_queues(self) -> None:
        """Do nothing, since each list is read when it is used."""
