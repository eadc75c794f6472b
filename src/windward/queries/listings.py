"""Filter, sort and paginate runs, task instances, XComs, asset events and audit entries in SQL."""

import base64
import fnmatch
import glob
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.records import AssetEvent, Run, TaskInstance, TaskKey
from windward.queries import lookups
from windward.store.assets import EventWithRun
from windward.store.db.columns import EnumText, LongText, Name, UtcDateTime
from windward.store.db.database import Transaction
from windward.store.db.expressions import SecondsBetween, among, ordered
from windward.store.db.records import build, select
from windward.store.db.schema import (
    asset_event,
    asset_event_key,
    audit,
    dag_version,
    delivery,
    run,
    task_instance,
    xcom,
)
from windward.store.runs import DATE_OR_DUE, NEWEST_FIRST

T = TypeVar("T")
Column = sa.ColumnElement[Any]

#: Each is a term of an OR, and SQLite takes expressions up to 1,000 deep.
_MOST_PARTS = 900


class Op(Enum):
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


_COMPARISONS: dict[Op, Callable[[Any, Any], Any]] = {
    Op.EQUAL: operator.eq,
    Op.GTE: operator.ge,
    Op.GT: operator.gt,
    Op.LTE: operator.le,
    Op.LT: operator.lt,
}


class Criterion(NamedTuple):
    field: str
    op: Op
    value: Any

    @property
    def parts(self) -> list[str]:
        parts = [part.strip() for part in self.value.split("|") if part.strip()]
        if len(parts) > _MOST_PARTS:
            raise WindwardError(f"A pattern has {len(parts):,} parts between |, and may have {_MOST_PARTS}. Split it.")
        return parts or [self.value]

    def matches(self, value: Any) -> bool:
        """Return whether a value in memory meets the criterion. A list meets it if any of its items does."""
        if isinstance(value, list | tuple):
            return any(map(self.matches, value))
        match self.op:
            case _ if value is None:
                return False
            case Op.AMONG:
                return value in self.value
            case Op.NOT_AMONG:
                return value not in self.value
            case Op.LIKE:
                globs = (glob.escape(part.lower()).replace("%", "*").replace("_", "?") for part in self.parts)
                return any(fnmatch.fnmatchcase(value.lower(), f"*{pattern}*") for pattern in globs)
            case Op.PREFIXED:
                return bool(value.startswith(tuple(self.parts)))
        return bool(_COMPARISONS[self.op](value, self.value))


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
        return cls([Criterion(name, Op.EQUAL, value) for name, value in wanted.items()])

    def where(self, name: str, op: Op, value: Any) -> "Search":
        return replace(self, tests=[*self.tests, Criterion(name, op, value)])

    def split(self, fields: Container[str]) -> tuple["Search", "Search"]:
        """Return the criteria on some fields as a search of their own, and this search without them."""
        rest = replace(self, tests=[criterion for criterion in self.tests if criterion.field not in fields])
        return Search([criterion for criterion in self.tests if criterion.field in fields]), rest

    def matches(self, values: Mapping[str, Any]) -> bool:
        """Return whether a row in memory meets every criterion."""
        return all(criterion.matches(values[criterion.field]) for criterion in self.tests)


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: list[T] = field(default_factory=list)
    #: -1 if it was not counted.
    total: int = -1
    next_cursor: str | None = None
    previous_cursor: str | None = None


def paginate(items: Iterable[T], search: Search, fields: Callable[[T], Mapping[str, Any]] = vars) -> Page[T]:
    """Filter, sort and page a list in memory. `fields` gives the values of an item that the search can name."""
    rows = [(fields(item), item) for item in items]
    rows = [(values, item) for values, item in rows if search.matches(values)]
    for name in reversed(search.order):
        field = name.removeprefix("-")
        rows.sort(key=lambda row: (row[0][field] is not None, row[0][field]), reverse=name.startswith("-"))
    return Page([item for _, item in rows[search.offset : search.offset + search.limit]], len(rows))


def _condition(column: Column, test: Criterion) -> sa.ColumnElement[bool]:
    match test.op:
        case Op.AMONG:
            return among(column, test.value)
        case Op.NOT_AMONG:
            return ~among(column, test.value)
        case Op.LIKE:
            # Naming an escape keeps a backslash from being one, as it is on some databases.
            patterns = (f"%{part.replace('/', '//')}%" for part in test.parts)
            return sa.or_(*(sa.type_coerce(column, LongText).ilike(each, escape="/") for each in patterns))
        case Op.PREFIXED:
            return sa.or_(*(sa.func.substr(column, 1, len(part), type_=LongText) == part for part in test.parts))
    compared: sa.ColumnElement[bool] = _COMPARISONS[test.op](column, test.value)
    return compared


def _conditions(fields: Mapping[str, Column], search: Search) -> list[sa.ColumnElement[bool]]:
    return [_condition(fields[criterion.field], criterion) for criterion in search.tests]


def _paginate(
    tx: Transaction,
    query: sa.Select[Any],
    fields: Mapping[str, Column],
    unique: Sequence[Column],
    search: Search,
    counted: sa.Select[Any] | None = None,
) -> Page[Sequence[Any]]:
    """`unique` settles ties, and is what the field `id` orders by. `counted` has the same rows, at less cost."""
    conditions = [_condition(fields[test.field], test) for test in search.tests]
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
        column.type.kind if isinstance(column.type, EnumText) else getattr(column.type, "impl", column.type).python_type
    )
    found = msgspec.convert(value, kind | None)
    if (isinstance(found, int) and found >= 2**63) or (isinstance(found, datetime) and not found.tzinfo):
        raise ValueError(value)
    return found


#: For each graph, some of its tasks.
TasksByGraph = Mapping[str, Sequence[str]]


class XComEntry(NamedTuple):
    run: Run
    task: TaskKey
    key: str
    created_at: datetime
    size: int


class AuditEntry(NamedTuple):
    id: int
    at: datetime
    actor: str
    event: str
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    detail: str


def _times(table: sa.Table) -> dict[str, Column]:
    return {
        "state": table.c.state,
        "start_date": table.c.started_at,
        "end_date": table.c.ended_at,
        "duration": SecondsBetween(table.c.started_at, table.c.ended_at),
        "updated_at": sa.func.coalesce(table.c.ended_at, table.c.started_at, run.c.queued_at, type_=UtcDateTime),
    }


_RUN_FIELDS: dict[str, Column] = {
    **{name: run.c[name] for name in ("dag_id", "run_id", "run_type", "logical_date", "run_after", "conf")},
    "run": run.c.id,
    "partition_key": run.c.partition_key,
    "partition_date": run.c.partition_date,
    "names": run.c.dag_id + " " + run.c.run_id,
    "date": DATE_OR_DUE,
    "backfill": run.c.backfill,
    "bundle_version": sa.literal(None, sa.Text),
    "triggering_user_name": run.c.triggered_by,
    "data_interval_start": run.c.interval_start,
    "data_interval_end": run.c.interval_end,
    "version_number": sa.select(sa.func.max(dag_version.c.number))
    .where(dag_version.c.dag_id == run.c.dag_id, dag_version.c.created_at <= run.c.queued_at)
    .correlate(run)
    .scalar_subquery(),
}
_TASK_FIELDS = _times(task_instance) | {name: task_instance.c[name] for name in ("task_id", "map_index", "try_number")}
_TASK_FIELDS |= {"rendered_map_index": task_instance.c.label}
_INDEXED_ORDERS = ("map_index", "start_date", "end_date")
_MANY_RUNS = 250
_RUN_WIDTH = len(Run.__struct_fields__)


def runs(tx: Transaction, search: Search) -> Page[Run]:
    query = select(Run)
    for test in (each for each in search.tests if each.field == "consuming_asset"):
        named = _condition(asset_event.c.name, test) | _condition(asset_event.c.uri, test)
        query = query.where(run.c.id.in_(sa.select(delivery.c.run).join(asset_event).where(named)))
    search = replace(search, tests=[each for each in search.tests if each.field != "consuming_asset"])
    return _built(_paginate(tx, query, _RUN_FIELDS | _times(run), [run.c.id], search), lambda row: build(Run, row))


def run_names(tx: Transaction, search: Search) -> list[tuple[int, str, str]]:
    """The key, the DAG and the id of each run that matches, newest first."""
    fields = _RUN_FIELDS | _times(run)
    query = sa.select(run.c.id, run.c.dag_id, run.c.run_id).order_by(*NEWEST_FIRST).limit(search.limit)
    found = tx.execute(query.where(*(_condition(fields[each.field], each) for each in search.tests)))
    return [(key, dag_id, run_id) for key, dag_id, run_id in found]


def task_instances(
    tx: Transaction,
    search: Search,
    only: TasksByGraph | None = None,
    operators: Mapping[str, TasksByGraph] | None = None,
) -> Page[tuple[Run, TaskInstance]]:
    """A task's pool, queue and operator are in its graph, so the caller works out `only` and `operators` from those."""
    query = select(Run).add_columns(*select(TaskInstance).selected_columns).select_from(task_instance.join(run))
    if only is not None:  # The first test is implied by the second, and can use an index.
        query = query.where(among(run.c.graph, list(only)), _is_one_of(only))
    counted = sa.select(task_instance.c.run)
    if of_runs := [_condition(_RUN_FIELDS[each.field], each) for each in search.tests if each.field in _RUN_FIELDS]:
        search = replace(search, tests=[each for each in search.tests if each.field not in _RUN_FIELDS])
        keys = sa.select(run.c.id).where(*of_runs).correlate(None)
        many = tx.scalar(keys.offset(_MANY_RUNS).limit(1)) is not None
        # Adding 0 keeps the database from reading and sorting all their tasks, where an index has the order.
        walks = many and bool(search.order) and search.order[0].lstrip("-") in _INDEXED_ORDERS
        query = query.where((task_instance.c.run + 0 if walks else task_instance.c.run).in_(keys))
        counted = counted.where(task_instance.c.run.in_(keys))
    cases = [(_is_one_of(where), name) for name, where in (operators or {}).items()]
    # Empty text from a column brings that column's collation, where a literal would have the server's.
    unknown = sa.func.substr(task_instance.c.task_id, 1, 0, type_=Name)
    fields = _RUN_FIELDS | _TASK_FIELDS | {"operator": sa.case(*cases, else_=unknown) if cases else unknown}
    alone = only is None and all(each.field in _TASK_FIELDS and each.field != "updated_at" for each in search.tests)
    found = _paginate(tx, query, fields, list(task_instance.primary_key), search, counted if alone else None)
    return _built(found, lambda row: (build(Run, row[:_RUN_WIDTH]), build(TaskInstance, row[_RUN_WIDTH:])))


def search_task_instances(tx: Transaction, search: Search) -> Page[tuple[Run, TaskInstance]]:
    """Return a page of task instances. The search may also name fields that only their graphs have."""
    graph_search, search = search.split(("pool", "queue", "executor", "operator", "task_display_name", "task_group_id"))
    sorts_by_operator = any(name.endswith("operator") for name in search.order)
    if not graph_search.tests and not sorts_by_operator:
        return task_instances(tx, search)
    matching: dict[str, list[str]] = defaultdict(list)
    by_operator: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    run_conditions = _conditions(_RUN_FIELDS, search.split(_RUN_FIELDS)[0])
    for graph_digest in tx.scalars(sa.select(run.c.graph).distinct().where(*run_conditions)).all():
        graph = lookups.get_graph(tx, graph_digest)
        for spec in graph.spec.tasks:
            by_operator[spec.operator][graph_digest].append(spec.task_id)
            values: dict[str, Any] = {name: getattr(spec, name) for name in ("pool", "queue", "executor", "operator")}
            values["task_display_name"] = spec.display_name or spec.task_id
            values["task_group_id"] = [group.group_id for group in graph.groups_of(spec.task_id)]
            if graph_search.matches(values):
                matching[graph_digest].append(spec.task_id)
    only = matching if graph_search.tests else None
    return task_instances(tx, search, only, by_operator if sorts_by_operator else None)


def xcoms(tx: Transaction, search: Search) -> Page[XComEntry]:
    query = select(Run).add_columns(*xcom.primary_key, xcom.c.created_at, xcom.c.size).select_from(xcom.join(run))
    fields = (
        _RUN_FIELDS
        | {name: xcom.c[name] for name in ("task_id", "map_index", "key")}
        | {"timestamp": xcom.c.created_at}
    )
    found = _paginate(tx, query, fields, list(xcom.primary_key), search)
    return _built(found, lambda row: XComEntry(build(Run, row[:_RUN_WIDTH]), TaskKey(*row[-6:-3]), *row[-3:]))


def asset_events(tx: Transaction, search: Search, key: str | None = None) -> Page[EventWithRun]:
    """With a key, the events of that asset or alias."""
    query = select(Run).add_columns(*select(AssetEvent).selected_columns).select_from(asset_event.outerjoin(run))
    if key is not None:
        of_key = sa.select(asset_event_key.c.event).where(asset_event_key.c.digest == digest(key))
        query = query.where(asset_event.c.id.in_(of_key))
    fields: dict[str, Column] = {
        "id": asset_event.c.id,
        "name": asset_event.c.name,
        "uri": asset_event.c.uri,
        "timestamp": asset_event.c.created_at,
        "source_dag_id": sa.func.coalesce(run.c.dag_id, ""),
        "source_run_id": sa.type_coerce(run.c.run_id, Name),  # Not the column, which says that it is never NULL.
        "source_task_id": asset_event.c.task_id,
        "source_map_index": asset_event.c.map_index,
    }

    def sourced(row: Sequence[Any]) -> EventWithRun:
        return build(AssetEvent, row[_RUN_WIDTH:]), None if row[0] is None else build(Run, row[:_RUN_WIDTH])

    return _built(_paginate(tx, query, fields, [asset_event.c.id], search), sourced)


def aliases(tx: Transaction) -> set[str]:
    """The names that events have come through."""
    query = sa.select(asset_event.c.aliases).join(run).distinct()
    return {name for names in tx.scalars(query) for name in names}


def audit_entries(tx: Transaction, search: Search, text: str = "") -> Page[AuditEntry]:
    """Return a page of the audit log. With `text`, only entries that have it in their event or in what changed."""
    fields: dict[str, Column] = {name: audit.c[name] for name in ("id", "event", "dag_id", "run_id", "task_id")}
    fields |= {"when": audit.c.at, "owner": audit.c.actor, "extra": audit.c.detail}
    of_entry = (run.c.dag_id == audit.c.dag_id) & (run.c.run_id == audit.c.run_id)
    fields["logical_date"] = sa.select(run.c.logical_date).where(of_entry).scalar_subquery()
    query = sa.select(*(audit.c[name] for name in AuditEntry._fields))
    if text:
        sought = {audit.c[name]: text for name in ("event", "dag_id", "run_id", "task_id")}
        sought[audit.c.detail] = json.dumps(text, ensure_ascii=False)[1:-1]
        tests = (sa.type_coerce(column, LongText).icontains(part, autoescape=True) for column, part in sought.items())
        query = query.where(sa.or_(*tests))
    return _built(_paginate(tx, query, fields, [audit.c.id], search), lambda row: AuditEntry(*row))


def triggering_users(tx: Transaction) -> list[str]:
    """Return every user and task that has triggered a run."""
    return list(tx.scalars(sa.select(run.c.triggered_by).distinct().where(run.c.triggered_by.is_not(None))))


def dags_with_runs(tx: Transaction, search: Search) -> set[str]:
    fields = _RUN_FIELDS | _times(run)
    tests = [_condition(fields[each.field], each) for each in search.tests]
    return set(tx.scalars(sa.select(run.c.dag_id).distinct().where(*tests)))


def _is_one_of(wanted: TasksByGraph) -> sa.ColumnElement[bool]:
    """Return whether a task instance is of one of these tasks, in SQL that is the same for any number of graphs."""
    # A digest has a fixed length, so no two pairs give the same text.
    pair = sa.type_coerce(run.c.graph.concat(task_instance.c.task_id), LongText)
    return among(pair, [graph + task_id for graph, task_ids in wanted.items() for task_id in task_ids], packed=True)


def _built(page: Page[Sequence[Any]], make: Callable[[Sequence[Any]], T]) -> Page[T]:
    return Page([make(row) for row in page.rows], page.total, page.next_cursor, page.previous_cursor)
