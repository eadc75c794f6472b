"""Assets (Airflow 2's datasets) and the conditions that DAGs put on them."""

from collections.abc import Container, Iterator

from msgspec import Struct


class AssetSpec(Struct, frozen=True):
    uri: str
    name: str

    @property
    def keys(self) -> tuple[str, ...]:
        """Every key under which a consumer can wait for this asset."""
        return uri_key(self.uri), name_key(self.name)


def uri_key(uri: str) -> str:
    return f"uri:{uri}"


def name_key(name: str) -> str:
    return f"name:{name}"


def alias_key(name: str) -> str:
    return f"alias:{name}"


class Updated(Struct, frozen=True, tag="updated"):
    key: str


class AllOf(Struct, frozen=True, tag="all"):
    parts: tuple["Condition", ...]


class AnyOf(Struct, frozen=True, tag="any"):
    parts: tuple["Condition", ...]


Condition = Updated | AllOf | AnyOf


def keys_of(condition: Condition | None) -> Iterator[str]:
    if isinstance(condition, Updated):
        yield condition.key
    elif condition is not None:
        for part in condition.parts:
            yield from keys_of(part)


def is_met(condition: Condition, updated: Container[str]) -> bool:
    if isinstance(condition, Updated):
        return condition.key in updated
    combine = all if isinstance(condition, AllOf) else any
    return combine(is_met(part, updated) for part in condition.parts)


def spell(condition: Condition, *, nested: bool = False) -> str:
    """The condition as its author would write it."""
    if isinstance(condition, Updated):
        return condition.key.partition(":")[2]
    joint = " & " if isinstance(condition, AllOf) else " | "
    text = joint.join(spell(part, nested=True) for part in condition.parts)
    return f"({text})" if nested and len(condition.parts) > 1 else text
