"""Assets (Airflow 2's datasets) and the conditions that DAGs put on them."""

from collections.abc import Container, Iterator
from datetime import timedelta
from urllib.parse import unquote

from msgspec import Struct

from windward.model.phrases import Phrase


class AssetSpec(Struct, frozen=True):
    uri: str
    name: str

    @property
    def title(self) -> str:
        """A URI must be ASCII, and nobody can read a percent-encoded name."""
        return unquote(self.name) if self.name == self.uri else self.name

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


class Gate(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an asset's events must pass, in this order, before they count for one consumer."""

    uri: str
    after_run: bool = False
    changed: bool = False
    checked: bool = False
    #: For the content's store.
    conn_id: str | None = None

    @property
    def needs_a_runner(self) -> bool:
        return self.changed or self.checked


class Files(Struct, frozen=True, tag="files"):
    """The file or the folder that the asset's URI names."""

    every: timedelta
    conn_id: str | None


class Rows(Struct, frozen=True, tag="rows"):
    every: timedelta
    conn_id: str
    sql: str


class Peer(Struct, frozen=True, tag="peer"):
    """The same asset in another installation."""

    every: timedelta
    conn_id: str
    #: Only the peer knows how its runs end, so `after_run()` is for the watcher to see to.
    after_run: bool = False


#: Somewhere outside that is polled for updates of an asset.
Source = Files | Rows | Peer


def name_of(source: Source) -> Phrase:
    match source:
        case Rows(conn_id=conn_id):
            return Phrase("a query on {connection}", connection=conn_id)
        case Peer(conn_id=conn_id):
            return Phrase("the instance at {connection}", connection=conn_id)
    return Phrase("a watch on its files")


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
        return unquote(condition.key.partition(":")[2])
    joint = " & " if isinstance(condition, AllOf) else " | "
    text = joint.join(spell(part, nested=True) for part in condition.parts)
    return f"({text})" if nested and len(condition.parts) > 1 else text
