"""A value that is never shown."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from windward.protocol import values
from windward.sdk.logs import hide
from windward.secrets.masking import MASK, MAX_LENGTH, MAX_PER_VALUE

T = TypeVar("T")


class Secret(values.Concealed, Generic[T]):
    """Wraps anything that an XCom can hold. It is stored encrypted and reads `***`; `reveal()` gives the value."""

    __slots__ = ("_value",)

    def __init__(self, value: "T | Secret[T]") -> None:
        self._value: T = value.reveal() if isinstance(value, Secret) else value
        # Now rather than when it is stored, since the task still has the bare value and may print it.
        hide(itertools.islice(dict.fromkeys(_texts(self._value)), MAX_PER_VALUE))

    def reveal(self) -> T:
        return self._value

    def __str__(self) -> str:
        return MASK

    def __repr__(self) -> str:
        return f"Secret({MASK})"

    def __format__(self, spec: str) -> str:
        return MASK

    def __eq__(self, other: object) -> bool:
        return bool(self._value == other._value) if isinstance(other, Secret) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through `__init__`, so that the process that gets a copy masks it too."""
        return Secret, (self._value,)


def _texts(value: object) -> Iterator[str]:
    """How its parts would read in a log."""
    match value:
        case None | bool() | Secret():
            pass
        case str():
            yield from (value[start : start + MAX_LENGTH] for start in range(0, len(value), MAX_LENGTH))
        case bytes() | bytearray():
            yield from _texts(value.decode(errors="replace"))
            yield from _texts(repr(bytes(value))[2:-1])
        case Mapping():
            yield from _texts(list(value.values()))
        case list() | tuple() | set() | frozenset():
            for item in value:
                yield from _texts(item)
        case _:
            yield from _texts(fields if (fields := values.fields_of(value)) is not None else str(value))
