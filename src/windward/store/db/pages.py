"""Visit the rows of a table a page at a time, so that work on a large table can be spread over many transactions."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from windward.store.db.database import Transaction

Condition = sa.ColumnElement[bool]

ROWS_PER_PAGE = 1000


class Pages:
    """The rows of a table that meet `scope`, in pages by primary key. It is false after the last page.

    `scope` should be answered by an index. A page is then narrowed to the rows that also meet `only`, which can be
    slow or rarely true, since it is never evaluated for more than a page.
    """

    def __init__(
        self, table: sa.Table, *scope: Condition, only: Sequence[Condition] = (), size: int | None = None
    ) -> None:
        self.table, self.size = table, size or ROWS_PER_PAGE
        self._scope, self._only = scope, only
        self._last_key: Sequence[Any] | None = None
        self._has_ended = False

    def __bool__(self) -> bool:
        return not self._has_ended

    def next(self, tx: Transaction) -> list[Condition]:
        """Return the conditions that select the next page."""
        columns, conditions = list(self.table.primary_key), list(self._scope)
        if self._last_key:
            conditions += [columns[0] >= self._last_key[0], _sorts_after(columns, self._last_key)]
        query = sa.select(*columns).where(*conditions).order_by(*columns).offset(self.size - 1).limit(1)
        self._last_key = tx.execute(query).first()
        if self._last_key:
            conditions += [columns[0] <= self._last_key[0], ~_sorts_after(columns, self._last_key)]
        else:
            self._has_ended = True
        return [*conditions, *self._only]


def _sorts_after(columns: Sequence[sa.ColumnElement[Any]], key: Sequence[Any]) -> Condition:
    """Return `columns > key`. MySQL uses no index for a comparison of tuples."""
    if len(columns) == 1:
        return sa.and_(columns[0] > key[0])
    return sa.or_(columns[0] > key[0], sa.and_(columns[0] == key[0], _sorts_after(columns[1:], key[1:])))
