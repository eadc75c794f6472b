"""Partitions of assets, as plain data."""

from collections.abc import Collection
from datetime import datetime

from msgspec import Struct, field

from windward.model.ids import MAX_ID_LENGTH
from windward.model.phrases import Phrase


class Need(Struct, frozen=True, omit_defaults=True):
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


class Place(Struct, frozen=True):
    """A consumer's partition that an event counts for."""

    partition: str
    asset: str
    date: datetime | None
    #: The date is the producer's, and gives way to one that a mapper reads from the key.
    carried: bool


class Placed(Struct, frozen=True):
    event: int
    targets: list[Place] = field(default_factory=list, name="places")
    error: str | None = field(default=None, name="refusal")


def key_problem(key: object) -> str | None:
    """Why `key` cannot name a partition, or None if it can."""
    if not isinstance(key, str):
        return f"must be text, not {type(key).__name__}"
    if not key.strip() or len(key) > MAX_ID_LENGTH:
        return Phrase("must have 1 to {limit} characters, and not only spaces", limit=MAX_ID_LENGTH)
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in key):
        return Phrase("must be valid Unicode, without NUL")
    return None
