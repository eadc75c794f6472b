"""Assets (Airflow 2's datasets), the conditions that DAGs put on them, and their partitions."""

from collections.abc import Collection, Container, Iterator
from datetime import datetime, timedelta
from urllib.parse import unquote

from msgspec import Struct, field

from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH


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


class AssetUpdated(Struct, frozen=True, tag="updated"):
    key: str


class AllOf(Struct, frozen=True, tag="all"):
    parts: tuple["AssetExpression", ...]


class AnyOf(Struct, frozen=True, tag="any"):
    parts: tuple["AssetExpression", ...]


AssetExpression = AssetUpdated | AllOf | AnyOf


class EventFilter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an asset's events must pass, in this order, before they count for one consumer."""

    uri: str
    after_run: bool = False
    changed: bool = False
    checked: bool = False
    #: For the content's store.
    conn_id: str | None = None

    @property
    def needs_runner(self) -> bool:
        return self.changed or self.checked


class FileSource(Struct, frozen=True, tag="files"):
    """The file or the folder that the asset's URI names."""

    every: timedelta
    conn_id: str | None


class QuerySource(Struct, frozen=True, tag="rows"):
    every: timedelta
    conn_id: str
    sql: str


class RemoteInstance(Struct, frozen=True, tag="peer"):
    """The same asset in another installation."""

    every: timedelta
    conn_id: str
    #: Only the peer knows how its runs end, so `after_run()` is for the watcher to see to.
    after_run: bool = False


#: Somewhere outside that is polled for updates of an asset.
AssetSource = FileSource | QuerySource | RemoteInstance


def describe_source(source: AssetSource) -> Phrase:
    match source:
        case QuerySource(conn_id=conn_id):
            return Phrase("a query on {connection}", connection=conn_id)
        case RemoteInstance(conn_id=conn_id):
            return Phrase("the instance at {connection}", connection=conn_id)
    return Phrase("a watch on its files")


def expression_keys(condition: AssetExpression | None) -> Iterator[str]:
    if isinstance(condition, AssetUpdated):
        yield condition.key
    elif condition is not None:
        for part in condition.parts:
            yield from expression_keys(part)


def is_met(condition: AssetExpression, updated: Container[str]) -> bool:
    if isinstance(condition, AssetUpdated):
        return condition.key in updated
    combine = all if isinstance(condition, AllOf) else any
    return combine(is_met(part, updated) for part in condition.parts)


def format_expression(condition: AssetExpression, *, nested: bool = False) -> str:
    """The condition as its author would write it."""
    if isinstance(condition, AssetUpdated):
        return unquote(condition.key.partition(":")[2])
    joint = " & " if isinstance(condition, AllOf) else " | "
    text = joint.join(format_expression(part, nested=True) for part in condition.parts)
    return f"({text})" if nested and len(condition.parts) > 1 else text


class RequiredKeys(Struct, frozen=True, omit_defaults=True):
    """What a rollup waits for from one asset: `count` of these keys."""

    keys: tuple[str, ...] = ()
    count: int = 0
    #: Why the keys could not be worked out.
    problem: str | None = None

    def is_met(self, arrived: Collection[str]) -> bool:
        return not self.problem and sum(key in arrived for key in self.keys) >= self.count


class KeyedEvent(Struct, frozen=True):
    id: int
    #: The keys in the consumer's condition that it satisfies.
    assets: list[str]
    key: str
    date: datetime | None


class PartitionTarget(Struct, frozen=True):
    """A consumer's partition that an event counts for."""

    partition: str
    asset: str
    date: datetime | None
    #: The date is the producer's, and gives way to one that a mapper reads from the key.
    carried: bool


class MappedEvent(Struct, frozen=True):
    event: int
    targets: list[PartitionTarget] = field(default_factory=list, name="places")
    error: str | None = field(default=None, name="refusal")


def partition_key_problem(key: object) -> str | None:
    """Why `key` cannot name a partition, or None if it can."""
    if not isinstance(key, str):
        return f"must be text, not {type(key).__name__}"
    if not key.strip() or len(key) > MAX_ID_LENGTH:
        return Phrase("must have 1 to {limit} characters, and not only spaces", limit=MAX_ID_LENGTH)
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in key):
        return Phrase("must be valid Unicode, without NUL")
    return None
