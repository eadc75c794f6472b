"""How many instances a mapped task has, as a sum that needs none of the user's code."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct


class Combined(Struct, frozen=True):
    how: Literal["product", "sum", "min", "max"]
    parts: tuple["Length", ...]


#: A number, the id of the task whose result is counted, or several of these.
Length = int | str | Combined


def sources_of(length: Length | None) -> Iterator[str]:
    if isinstance(length, str):
        yield length
    elif isinstance(length, Combined):
        for part in length.parts:
            yield from sources_of(part)


def evaluate(length: Length, results: Mapping[str, int]) -> int:
    if not isinstance(length, Combined):
        return results[length] if isinstance(length, str) else length
    parts = [evaluate(part, results) for part in length.parts]
    return {"product": math.prod(parts), "sum": sum(parts), "min": min(parts), "max": max(parts)}[length.how]
