"""SQL expressions that are written differently for each database."""

import json
import math
from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from windward.store.db.columns import UtcDateTime

#: A longer list is sent as one parameter. SQLite takes 32,766 parameters in a statement, and PostgreSQL 65,535.
_MAX_PARAMETERS = 500


class _Seconds(sa.TypeDecorator[float]):
    impl = sa.Double()
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: sa.Dialect) -> float | None:
        """Replace NaN and infinity, which MySQL does not have."""
        return None if value is None or math.isnan(value) else max(-1e300, min(value, 1e300))


class SecondsBetween(FunctionElement[float]):
    """The seconds from one datetime column to another, to the microsecond."""

    type = _Seconds()
    inherit_cache = True


@compiles(SecondsBetween)
def _seconds_between(element: SecondsBetween, compiler: SQLCompiler, **options: Any) -> str:
    start, end = (compiler.process(clause, **options) for clause in element.clauses)
    # SQLite's own functions stop at milliseconds, so the fractions are taken from the text.
    days = f"julianday(substr({end}, 1, 19)) - julianday(substr({start}, 1, 19))"
    return {
        "sqlite": f"((round(({days}) * 86400) * 1e6 + substr({end}, 21) - substr({start}, 21)) / 1e6)",
        "postgresql": f"CAST(EXTRACT(EPOCH FROM {end} - {start}) AS DOUBLE PRECISION)",
        "mysql": f"(TIMESTAMPDIFF(MICROSECOND, {start}, {end}) / 1e6)",
    }[compiler.dialect.name]


class Now(FunctionElement[datetime]):
    """The current time by the database's clock, which all servers share."""

    type = UtcDateTime()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return {
        "sqlite": "(strftime('%Y-%m-%d %H:%M:%f', 'now') || '000')",
        "postgresql": "(clock_timestamp() AT TIME ZONE 'UTC')",
        "mysql": "UTC_TIMESTAMP(6)",
    }[compiler.dialect.name]


class _ListParameter(sa.TypeDecorator[Any]):
    """A list of a column's values as one parameter: an array on PostgreSQL, and JSON on SQLite."""

    impl = sa.types.NullType
    cache_ok = True

    def __init__(self, item: sa.types.TypeEngine[Any]) -> None:
        super().__init__()
        self.item = item

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> Any:
        encode = self.item.dialect_impl(dialect).bind_processor(dialect)
        items = list(map(encode, value)) if encode else value
        return items if dialect.name == "postgresql" else json.dumps(items)


class _InList(FunctionElement[Any]):
    """The list that follows IN. Its two clauses hold the same values: as one parameter, and as one for each."""

    inherit_cache = True


@compiles(_InList)
def _in_list(element: _InList, compiler: SQLCompiler, **options: Any) -> str:
    packed, separate = element.clauses
    if compiler.dialect.name == "mysql":  # PyMySQL inlines the values, so their number has no limit.
        return compiler.process(separate, **options)
    parameter = compiler.process(packed, **options)
    if compiler.dialect.name == "sqlite":
        return f"(SELECT value FROM json_each({parameter}))"
    item = separate.type.compile(compiler.dialect).partition(" COLLATE")[0]
    return f"(SELECT unnest(CAST({parameter} AS {item}[])))"


def among(
    column: sa.ColumnElement[Any], values: Collection[Any] | sa.Select[Any], *, packed: bool = False
) -> sa.ColumnElement[bool]:
    """Return `column IN values` for a subquery or a list of any length. `packed` makes any list one parameter."""
    if isinstance(values, sa.Select) or not values or (len(values) <= _MAX_PARAMETERS and not packed):
        return column.in_(values)
    kind = sa.BigInteger() if isinstance(column.type, sa.Integer) else column.type
    items = list(values)
    both = sa.bindparam(None, items, type_=_ListParameter(kind)), sa.bindparam(None, items, type_=kind, expanding=True)
    return column.bool_op("IN")(_InList(*both))


def ordered(tx: sa.Connection, column: sa.ColumnElement[Any], *, descends: bool) -> sa.ColumnElement[Any]:
    """Return a sort order with NULL lowest. Only PostgreSQL needs a clause, which bypasses a plain index."""
    if tx.dialect.name == "postgresql" and getattr(column, "nullable", True):
        return column.desc().nulls_last() if descends else column.nulls_first()
    return column.desc() if descends else column
