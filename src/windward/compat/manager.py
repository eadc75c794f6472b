"""`ProvidersManager`, through which providers ask about themselves and each other."""

from typing import NamedTuple

from windward.sdk import providers


class HookInfo(NamedTuple):
    hook_class_name: str
    package_name: str
    connection_type: str


class DialectInfo(NamedTuple):
    name: str
    dialect_class_name: str
    provider_name: str


class ProvidersManager:
    @property
    def providers(self) -> dict[str, providers.Provider]:
        return {each.package: each for each in providers.installed() if not each.problem}

    @property
    def hooks(self) -> dict[str, HookInfo]:
        return {
            each["connection-type"]: HookInfo(each["hook-class-name"], provider.package, each["connection-type"])
            for provider, each in providers.announced("connection-types")
        }

    @property
    def dialects(self) -> dict[str, DialectInfo]:
        return {
            each["dialect-type"]: DialectInfo(each["dialect-type"], each["dialect-class-name"], provider.package)
            for provider, each in providers.announced("dialects")
        }
