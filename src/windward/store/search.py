"""Filtering, ordering and paging, said once as data and turned into SQL here."""

import base64
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.columns import Choice, LongText
from windward.store.database import Transaction
from windward.store.expressions import among, ordered

T = TypeVar("T")
Column = sa.ColumnElement[Any]

#: Each is a term of an OR, and SQLite takes expressions up to 1,000 deep.
_MOST_PARTS = 900


class Is(Enum):
    EQUAL = auto()
    AMONG = auto()
    NOT_AMONG = auto()
    GTE = auto()
    GT = auto()
    LTE = auto()
    LT = auto()
    #: Holds one of the parts between `|`, in either case. `%` and `_` are wildcards.
    LIKE = auto()
    #: Starts with one of the parts between `|`.
    PREFIXED = auto()


COMPARISONS: dict[Is, Callable[[Any, Any], Any]] = {
    Is.EQUAL: operator.eq,
    Is.GTE: operator.ge,
    Is.GT: operator.gt,
    Is.LTE: operator.le,
    Is.LT: operator.lt,
}


class Criterion(NamedTuple):
    field: str
    how: Is
    value: Any

    @property
    def parts(self) -> list[str]:
        parts = [part.strip() for part in self.value.split("|") if part.strip()]
        if len(parts) > _MOST_PARTS:
            raise WindwardError(f"A pattern has {len(parts):,} parts between |, and may have {_MOST_PARTS}. Split it.")
        return parts or [self.value]


@dataclass(frozen=True)
class Search:
    tests: Sequence[Criterion] = ()
    #: Fields, each with `-` before it for descending.
    order: Sequence[str] = ()
    limit: int = 50
    offset: int = 0
    #: Page by position rather than by offset, and count nothing. The empty one is the first page.
    cursor: str | None = None

    @classmethod
    def of(cls, **wanted: Any) -> "Search":
        return cls([Criterion(name, Is.EQUAL, value) for name, value in wanted.items()])

    def where(self, name: str, how: Is, value: Any) -> "Search":
        return replace(self, tests=[*self.tests, Criterion(name, how, value)])


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: list[T] = field(default_factory=list)
    #: -1 if it was not counted.
    total: int = -1
    next_cursor: str | None = None
    previous_cursor: str | None = None


def condition(column: Column, test: Criterion) -> sa.ColumnElement[bool]:
    match test.how:
        case Is.AMONG:
            return among(column, test.value)
        case Is.NOT_AMONG:
            return ~among(column, test.value)
        case Is.LIKE:
            # Naming an escape keeps a backslash from being one, as it is on some databases.
            patterns = (f"%{part.replace('/', '//')}%" for part in test.parts)
            return sa.or_(*(sa.type_coerce(column, LongText).ilike(each, escape="/") for each in patterns))
        case Is.PREFIXED:
            return sa.or_(*(sa.func.substr(column, 1, len(part), type_=LongText) == part for part in test.parts))
    compared: sa.ColumnElement[bool] = COMPARISONS[test.how](column, test.value)
    return compared


def page_of(
    tx: Transaction,
    query: sa.Select[Any],
    fields: Mapping[str, Column],
    unique: Sequence[Column],
    search: Search,
    counted: sa.Select[Any] | None = None,
) -> Page[Sequence[Any]]:
    """`unique` settles ties, and is what the field `id` orders by. `counted` has the same rows, at less cost."""
    conditions = [condition(fields[test.field], test) for test in search.tests]
    order = _order(fields, unique, search.order)
    if search.cursor is not None:
        return _by_cursor(tx, query.where(*conditions), order, search)
    rows = tx.execute(_sorted(tx, query.where(*conditions), order).limit(search.limit).offset(search.offset)).all()
    if len(rows) < search.limit and (rows or not search.offset):
        return Page(list(rows), search.offset + len(rows))
    counting = (query if counted is None else counted).where(*conditions)
    return Page(list(rows), tx.scalar(counting.with_only_columns(sa.func.count(), maintain_column_froms=True)) or 0)


#: Columns, each with whether it descends.
_Order = list[tuple[Column, bool]]


def _order(fields: Mapping[str, Column], unique: Sequence[Column], names: Sequence[str]) -> _Order:
    order = [
        (column, name.startswith("-"))
        for name in names
        for column in (unique if name.lstrip("-") == "id" else [fields[name.lstrip("-")]])
    ]
    # Ties go the way of the first field, so that one index can serve the whole order.
    descends = bool(order) and order[0][1]
    return order + [(column, descends) for column in unique if not any(column is each for each, _ in order)]


def _sorted(tx: Transaction, query: sa.Select[Any], order: _Order) -> sa.Select[Any]:
    return query.order_by(*(ordered(tx, column, descends=descends) for column, descends in order))


def _by_cursor(tx: Transaction, query: sa.Select[Any], order: _Order, search: Search) -> Page[Sequence[Any]]:
    backwards, values = _opened(search.cursor, order) if search.cursor else (False, [])
    order = [(column, descends != backwards) for column, descends in order]
    if values:
        query = query.where(_beyond(order, values))
    keyed = query.add_columns(*(column.label(f"sorted_{at}") for at, (column, _) in enumerate(order)))
    found = tx.execute(_sorted(tx, keyed, order).limit(search.limit + 1)).all()
    rows, more = list(found[: search.limit])[:: -1 if backwards else 1], len(found) > search.limit
    has_next, has_previous = (True, more) if backwards else (more, bool(values))
    return Page(
        [row[: -len(order)] for row in rows],
        next_cursor=_cursor(False, rows[-1][-len(order) :]) if rows and has_next else None,
        previous_cursor=_cursor(True, rows[0][-len(order) :]) if rows and has_previous else None,
    )


def _beyond(order: _Order, values: Sequence[Any]) -> sa.ColumnElement[bool]:
    beyond: sa.ColumnElement[bool] = sa.false()
    for (column, descends), value in reversed(list(zip(order, values, strict=True))):
        if value is None:
            beyond = (column.is_(None) & beyond) | (sa.false() if descends else column.is_not(None))
        else:
            later = column < value if descends else column > value
            beyond = later | ((column == value) & beyond) | (column.is_(None) if descends else sa.false())
    return beyond


def _cursor(backwards: bool, values: Sequence[Any]) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode((backwards, list(values)))).decode()


def _opened(cursor: str, order: _Order) -> tuple[bool, list[Any]]:
    try:
        backwards, values = msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor), type=tuple[bool, list[Any]])
        return backwards, [_as_value_of(column, value) for (column, _), value in zip(order, values, strict=True)]
    except (ValueError, OverflowError, msgspec.DecodeError):
        raise WindwardError("The cursor is not one that this list gave with this order_by. Start again.") from None


def _as_value_of(column: Column, value: Any) -> Any:
    kind = (
        column.type.kind if isinstance(column.type, Choice) else getattr(column.type, "impl", column.type).python_type
    )
    found = msgspec.convert(value, kind | None)
    if (isinstance(found, int) and found >= 2**63) or (isinstance(found, datetime) and not found.tzinfo):
        raise ValueError(value)
    return found
