"""Restrict a transaction to the rows that one user may see.

`restrict` rewrites every later statement of the transaction. Each table that can hold rows of a hidden DAG is shadowed
by a common table expression of the same name, which has only the visible rows:

    WITH run AS (SELECT ... FROM run WHERE dag_id NOT IN ('payroll')) SELECT count(*) FROM run

So a query needs no filter of its own, and cannot forget one. A table that is not classified here cannot be read at all.
"""

import contextlib
import sqlite3
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.sql import visitors

from windward.model.access import ADMIN, Permission, User
from windward.model.records import Dag, DagFile
from windward.store import dags
from windward.store.db import schema
from windward.store.db.columns import LongText, among
from windward.store.db.database import Transaction

Condition = sa.ColumnElement[bool]

#: Tables whose rows belong to no DAG. Only the permission that a route requires protects them.
SHARED_TABLES = frozenset({"account", "connection", "node", "owner", "plugin", "pool", "role", "token", "variable"})
#: Tables with a `dag_id` column. A row with no DAG is visible.
_DAG_TABLES = frozenset({"asset_partition", "audit", "backfill", "dag", "dag_version", "delivery", "run"})
#: Tables whose rows are visible if their parent row is: the column with the parent's id, and the parent's table.
_CHILD_TABLES = {
    "asset_event_key": ("event", "asset_event"),
    "attempt": ("run", "run"),
    "backfill_item": ("backfill", "backfill"),
    "blob": ("run", "run"),
    "blob_piece": ("blob", "blob"),
    "callback": ("run", "run"),
    "former_graph": ("run", "run"),
    "launch": ("run", "run"),
    "lease": ("id", "launch"),
    "partition_share": ("partition", "asset_partition"),
    "rendering": ("run", "run"),
    "task_instance": ("run", "run"),
    "task_state": ("run", "run"),
    "wait": ("run", "run"),
    "xcom": ("run", "run"),
}
#: A graph is visible if a visible row of one of these tables names it.
_GRAPH_USERS = ("dag", "run", "former_graph")

_OPTION = "windward_visibility"
_SPEC_TEXT = sa.type_coerce(schema.dag.c.spec, LongText)
# Searching the text avoids decoding the specs of all the DAGs that have no access_control.
_PROTECTED_DAGS = sa.select(schema.dag.c.dag_id, _SPEC_TEXT).where(_SPEC_TEXT.contains('"grants":'))


class RestrictedReadError(Exception):
    """A restricted transaction was given a statement that it cannot filter. This is a bug in the caller."""


class _AccessControl(msgspec.Struct):
    grants: dict[str, list[str]] = {}


class Visibility:
    """The DAGs, files and asset events that one user may see, and the filter that enforces it on a transaction."""

    def __init__(self, tx: Transaction, user: User) -> None:
        self._tx, self._user = tx, user
        self._is_enforced = True
        self._shadows: dict[str, sa.CTE] = {}
        #: Whether the user may see each DAG that has access_control.
        self._protected = {dag_id: self._is_granted(spec) for dag_id, spec in tx.execute(_PROTECTED_DAGS)}
        self._sees_unprotected = user.may(Permission.READ)
        self.hides_dags = not self._sees_unprotected or not all(self._protected.values())

    @cached_property
    def hidden_dags(self) -> dict[str, Dag]:
        """The DAGs that the user may not see, by id."""
        if not self.hides_dags:
            return {}
        return {dag.dag_id: dag for dag in self._all_dags if not self._sees(dag)}

    @cached_property
    def hidden_files(self) -> set[str]:
        """The paths of the files whose name and import error the user may not see."""
        with self.suspended():
            files = dags.broken_files(self._tx) if self._user.may(Permission.BROWSE) else dags.list_files(self._tx)
        # Until a file has been parsed with its access_control, nobody knows which roles that names.
        unknown = {file.path for file in files if file.error and _may_have_access_control(file)}
        without_dags = set() if self._user.may(Permission.BROWSE) else {file.path for file in files}
        if not unknown and not self.hides_dags:
            return set()
        current = [dag for dag in self._all_dags if not dag.removed_at]
        visible = [dag for dag in current if self._sees(dag)]
        unknown -= {dag.path for dag in visible if dag.spec.access_control}
        without_dags |= {dag.path for dag in self.hidden_dags.values()}
        without_dags -= {dag.path for dag in visible}
        # An error can quote any line of its file, so one hidden DAG hides a file that it shares.
        return unknown | without_dags | {dag.path for dag in current if not self._sees(dag)}

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Let statements through unchanged."""
        was_enforced, self._is_enforced = self._is_enforced, False
        try:
            yield
        finally:
            self._is_enforced = was_enforced

    def filter_statement(self, _tx: Transaction, statement: Any, many: Any, parameters: Any, _options: Any) -> Any:
        """Shadow each table that the statement reads. This is a listener for SQLAlchemy's `before_execute`."""
        if self._is_enforced:
            if not isinstance(statement, sa.Select | sa.CompoundSelect):
                raise RestrictedReadError(f"Only a SELECT can be filtered by user, not {type(statement).__name__}.")
            tables = sorted(_tables_in(statement) - SHARED_TABLES)
            statement = statement.add_cte(*map(self._shadow, tables))
        return statement, many, parameters

    def _is_granted(self, spec: str) -> bool:
        try:
            return self._user.may(Permission.READ, msgspec.json.decode(spec, type=_AccessControl).grants)
        except msgspec.DecodeError:  # A damaged spec must not open its DAG to everyone.
            return False

    def _sees(self, dag: Dag) -> bool:
        return self._protected.get(dag.dag_id, self._sees_unprotected)

    @cached_property
    def _all_dags(self) -> list[Dag]:
        with self.suspended():
            return dags.list_dags(self._tx)

    @cached_property
    def _hidden_uris(self) -> list[str]:
        """The URIs of the assets that only hidden DAGs name."""
        uris = {use.asset.uri for dag in self.hidden_dags.values() for use in dag.spec.assets}
        return sorted(uris - {use.asset.uri for dag in self._all_dags if self._sees(dag) for use in dag.spec.assets})

    @cached_property
    def _hidden_producers(self) -> list[str]:
        """The ids of the tasks with outlets in hidden DAGs."""
        uses = [use for dag in self.hidden_dags.values() for use in dag.spec.assets]
        return sorted({use.task_id for use in uses if use.role == "outlet" and use.task_id})

    def _shadow(self, name: str) -> sa.CTE:
        """Return a common table expression with a table's name and its visible rows."""
        if name not in self._shadows:
            rows = self._table(name)
            shadow = sa.select(rows).where(self._is_visible(name, rows)).cte(name)
            # Otherwise a table that a statement names twice is copied whole, and loses its indexes.
            shadow = shadow.prefix_with("NOT MATERIALIZED", dialect="postgresql")
            if sqlite3.sqlite_version_info >= (3, 35):
                shadow = shadow.prefix_with("NOT MATERIALIZED", dialect="sqlite")
            self._shadows[name] = shadow
        return self._shadows[name]

    def _is_visible(self, name: str, rows: sa.FromClause) -> Condition:
        """Return the condition under which the user may see a row of a table."""
        if name in _DAG_TABLES:
            return self._is_of_visible_dag(name, rows)
        if name in _CHILD_TABLES:
            column, parent = _CHILD_TABLES[name]
            return self._has_visible_row(parent, "id", rows.c[column])
        if name == "dag_file":
            return _none_of(rows.c.path, sorted(self.hidden_files))
        if name == "observation":
            return self._is_of_visible_dag(name, rows) & _none_of(rows.c.uri, self._hidden_uris)
        if name == "graph":
            return sa.or_(*(self._has_visible_row(user, "graph", rows.c.digest) for user in _GRAPH_USERS))
        if name == "asset_event":
            # Once its run is deleted, an event is known only by the id of its task.
            has_no_task = rows.c.task_id.is_(None)
            is_orphan = rows.c.run.is_(None) & (has_no_task | _none_of(rows.c.task_id, self._hidden_producers))
            has_visible_source = is_orphan | self._has_visible_row("run", "id", rows.c.run)
            return has_visible_source & _none_of(rows.c.uri, self._hidden_uris)
        raise RestrictedReadError(f"Table {name} has no rule for which users may see its rows. Add one to {__name__}.")

    def _is_of_visible_dag(self, name: str, rows: sa.FromClause) -> Condition:
        if self._sees_unprotected:
            visible = _none_of(rows.c.dag_id, [dag_id for dag_id, granted in self._protected.items() if not granted])
        else:
            visible = among(rows.c.dag_id, [dag_id for dag_id, granted in self._protected.items() if granted])
        if self._tx.dialect.name == "mysql":
            # MySQL would plan a range scan for the list, and then ignore the index for a query's own `dag_id = ...`.
            visible = sa.case((visible, 1), else_=0) == 1
        return rows.c.dag_id.is_(None) | visible if schema.metadata.tables[name].c.dag_id.nullable else visible

    def _has_visible_row(self, name: str, column: str, value: sa.ColumnElement[Any]) -> Condition:
        # The name may mean the table or its shadow, depending on the database. The result is the same.
        rows = self._table(name)
        return sa.exists().where(rows.c[column] == value, self._is_visible(name, rows)).correlate_except(rows)

    def _table(self, name: str) -> sa.FromClause:
        # In SQLite, an unqualified name inside a common table expression of that name is a circular reference.
        return _real_table(name, "main" if self._tx.dialect.name == "sqlite" else None)


def restrict(tx: Transaction, user: User) -> None:
    """Hide from all later statements of a read transaction the rows that the user may not see."""
    if ADMIN in user.roles:
        return
    visibility = Visibility(tx, user)
    if visibility.hides_dags or visibility.hidden_files:
        tx.execution_options(**{_OPTION: visibility})
        sa.event.listen(tx, "before_execute", visibility.filter_statement, retval=True)


def unrestricted(tx: Transaction) -> contextlib.AbstractContextManager[None]:
    """Lift a transaction's restriction for a block. The caller must keep what it reads there from the user."""
    visibility = _visibility_of(tx)
    return visibility.suspended() if visibility else contextlib.nullcontext()


def hidden_dags(tx: Transaction) -> dict[str, Dag]:
    """Return the DAGs that a transaction hides, by id, so that a caller can remove their names from visible rows."""
    visibility = _visibility_of(tx)
    return visibility.hidden_dags if visibility else {}


def _may_have_access_control(file: DagFile) -> bool:
    """Return whether a broken file, or a file in its traceback, mentions access_control or cannot be read."""
    frames = file.error.frames if file.error else ()
    try:
        return any(b"access_control" in Path(path).read_bytes() for path in {file.path, *(at.path for at in frames)})
    except OSError:
        return True


def _visibility_of(tx: Transaction) -> Visibility | None:
    visibility: Visibility | None = tx.get_execution_options().get(_OPTION)
    return visibility


def _tables_in(statement: sa.ClauseElement) -> set[str]:
    """Return the names of all the tables that a statement reads, in subqueries too."""
    names = set()
    for element in visitors.iterate(statement):
        table = element.table if isinstance(element, sa.ColumnClause) else element
        if isinstance(table, sa.TableClause):
            names.add(table.name)
    return names


@cache
def _real_table(name: str, database: str | None) -> sa.FromClause:
    columns = [sa.column(column.name, column.type) for column in schema.metadata.tables[name].c]
    return sa.table(name, *columns, schema=database).alias(f"all_{name}")


def _none_of(column: sa.ColumnElement[Any], values: Collection[str]) -> Condition:
    return ~among(column, values) if values else sa.true()
