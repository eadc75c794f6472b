"""Assets (Airflow 2's datasets), the expressions and event filters that schedule DAGs on them, and partitions."""

from collections.abc import Collection, Container, Iterator
from datetime import datetime, timedelta
from urllib.parse import unquote

from msgspec import Struct, field

from windward.model.i18n import Phrase
from windward.model.ids import MAX_ID_LENGTH


class AssetSpec(Struct, frozen=True):
    """The identity of an asset."""

    uri: str
    name: str

    @property
    def title(self) -> str:
        """The name to display. A name that is just the URI is percent-decoded."""
        return unquote(self.name) if self.name == self.uri else self.name

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys by which an asset expression can refer to this asset."""
        return uri_key(self.uri), name_key(self.name)


def uri_key(uri: str) -> str:
    """Return the key that refers to an asset by its URI."""
    return f"uri:{uri}"


def name_key(name: str) -> str:
    """Return the key that refers to an asset by its name."""
    return f"name:{name}"


def alias_key(name: str) -> str:
    """Return the key that refers to an asset alias."""
    return f"alias:{name}"


class AssetUpdated(Struct, frozen=True, tag="updated"):
    """An asset expression that is met when the asset with this key has a new event."""

    key: str


class AllOf(Struct, frozen=True, tag="all"):
    """An asset expression that is met when all its parts are: `a & b`."""

    parts: tuple["AssetExpression", ...]


class AnyOf(Struct, frozen=True, tag="any"):
    """An asset expression that is met when any of its parts is: `a | b`."""

    parts: tuple["AssetExpression", ...]


AssetExpression = AssetUpdated | AllOf | AnyOf


class EventFilter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The conditions that an asset's events must pass before they count for one consumer DAG.

    They apply in this order: the producer's run has succeeded, the content has changed, the user's check passes.
    """

    uri: str
    after_run: bool = False
    changed: bool = False
    checked: bool = False
    #: The connection with which to read the asset's content.
    conn_id: str | None = None

    @property
    def needs_runner(self) -> bool:
        """Whether the filter reads content or calls user code, which only a runner may do."""
        return self.changed or self.checked


class FileSource(Struct, frozen=True, tag="files"):
    """Polling of the file or folder at the asset's URI."""

    every: timedelta
    conn_id: str | None


class QuerySource(Struct, frozen=True, tag="rows"):
    """Polling of the result of a SQL query."""

    every: timedelta
    conn_id: str
    sql: str


class RemoteInstance(Struct, frozen=True, tag="peer"):
    """Polling of the same asset's events in another Airflow or Windward installation."""

    every: timedelta
    conn_id: str
    #: Only the other installation knows how its runs end, so the poller applies `after_run()` itself.
    after_run: bool = False


#: An external source that is polled for updates of an asset.
AssetSource = FileSource | QuerySource | RemoteInstance


def describe_source(source: AssetSource) -> Phrase:
    """Return a short description of a polled source, for messages."""
    match source:
        case QuerySource(conn_id=conn_id):
            return Phrase("a query on {connection}", connection=conn_id)
        case RemoteInstance(conn_id=conn_id):
            return Phrase("the instance at {connection}", connection=conn_id)
    return Phrase("a watch on its files")


def expression_keys(expression: AssetExpression | None) -> Iterator[str]:
    """Yield the key of every asset in an expression."""
    if isinstance(expression, AssetUpdated):
        yield expression.key
    elif expression is not None:
        for part in expression.parts:
            yield from expression_keys(part)


def is_met(expression: AssetExpression, updated: Container[str]) -> bool:
    """Return whether an expression is met, given the keys of the assets that have new events."""
    if isinstance(expression, AssetUpdated):
        return expression.key in updated
    combine = all if isinstance(expression, AllOf) else any
    return combine(is_met(part, updated) for part in expression.parts)


def needs_several_events(expression: AssetExpression) -> bool:
    """Return whether an expression joins assets with `&` anywhere."""
    if isinstance(expression, AssetUpdated):
        return False
    if isinstance(expression, AllOf) and len(expression.parts) > 1:
        return True
    return any(map(needs_several_events, expression.parts))


def format_expression(expression: AssetExpression, *, nested: bool = False) -> str:
    """Return an expression as text, such as `a & (b | c)`."""
    if isinstance(expression, AssetUpdated):
        return unquote(expression.key.partition(":")[2])
    operator = " & " if isinstance(expression, AllOf) else " | "
    text = operator.join(format_expression(part, nested=True) for part in expression.parts)
    return f"({text})" if nested and len(expression.parts) > 1 else text


class RequiredKeys(Struct, frozen=True, omit_defaults=True):
    """The upstream partition keys that a rollup needs from one asset: at least `count` of `keys`."""

    keys: tuple[str, ...] = ()
    count: int = 0
    #: The error, if the keys could not be computed.
    problem: str | None = None

    def is_met(self, arrived: Collection[str]) -> bool:
        """Return whether enough of the keys have arrived."""
        return not self.problem and sum(key in arrived for key in self.keys) >= self.count


class KeyedEvent(Struct, frozen=True):
    """An asset event with a partition key, to be passed to a consumer DAG's partition mappers."""

    id: int
    #: The keys in the consumer's asset expression that the event matches.
    assets: list[str]
    key: str
    date: datetime | None


class PartitionTarget(Struct, frozen=True):
    """A partition of a consumer DAG that an event counts towards."""

    partition: str
    asset: str
    date: datetime | None
    #: True if `date` was copied from the producer. A date that a mapper parses from the key takes precedence.
    carried: bool


class MappedEvent(Struct, frozen=True):
    """The result of mapping one event's partition key: the consumer's partitions, or an error."""

    event: int
    targets: list[PartitionTarget] = field(default_factory=list, name="places")
    error: str | None = field(default=None, name="refusal")


def partition_key_problem(key: object) -> str | None:
    """Return why `key` is not a valid partition key, or None if it is valid."""
    if not isinstance(key, str):
        return f"must be text, not {type(key).__name__}"
    if not key.strip() or len(key) > MAX_ID_LENGTH:
        return Phrase("must have 1 to {limit} characters, and not only spaces", limit=MAX_ID_LENGTH)
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in key):
        return Phrase("must be valid Unicode, without NUL")
    return None
