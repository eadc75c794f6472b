"""Expressions that each database spells in its own way."""

import math
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from windward.store.columns import Instant


class _Seconds(sa.TypeDecorator[float]):
    impl = sa.Double()
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: sa.Dialect) -> float | None:
        """MySQL has neither NaN nor infinity."""
        return None if value is None or math.isnan(value) else max(-1e300, min(value, 1e300))


class SecondsBetween(FunctionElement[float]):
    """From one column of Instants to another, to the microsecond."""

    type = _Seconds()
    inherit_cache = True


@compiles(SecondsBetween)
def _seconds_between(element: SecondsBetween, compiler: SQLCompiler, **options: Any) -> str:
    start, end = (compiler.process(each, **options) for each in element.clauses)
    # SQLite's own functions stop at milliseconds, so the fractions are taken from the text.
    days = f"julianday(substr({end}, 1, 19)) - julianday(substr({start}, 1, 19))"
    return {
        "sqlite": f"((round(({days}) * 86400) * 1e6 + substr({end}, 21) - substr({start}, 21)) / 1e6)",
        "postgresql": f"CAST(EXTRACT(EPOCH FROM {end} - {start}) AS DOUBLE PRECISION)",
        "mysql": f"(TIMESTAMPDIFF(MICROSECOND, {start}, {end}) / 1e6)",
    }[compiler.dialect.name]


class Now(FunctionElement[datetime]):
    """The database's own clock, which all servers share."""

    type = Instant()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return {
        "sqlite": "(strftime('%Y-%m-%d %H:%M:%f', 'now') || '000')",
        "postgresql": "(clock_timestamp() AT TIME ZONE 'UTC')",
        "mysql": "UTC_TIMESTAMP(6)",
    }[compiler.dialect.name]


def ordered(tx: sa.Connection, column: sa.ColumnElement[Any], *, descends: bool) -> sa.ColumnElement[Any]:
    """With NULL as the least value. Only PostgreSQL has to be told, and then cannot use a plain index."""
    if tx.dialect.name == "postgresql" and getattr(column, "nullable", True):
        return column.desc().nulls_last() if descends else column.nulls_first()
    return column.desc() if descends else column
