"""Filter, sort and page lists: runs, task instances, XComs, asset events and audit entries in SQL, others in memory."""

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
from msgspec.structs import asdict

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.records import Run, TaskInstance, TaskKey
from windward.model.spec import Mutation
from windward.queries import lookups
from windward.store.assets import EVENTS_WITH_RUNS, EventWithRun, event_with_run
from windward.store.db import schema
from windward.store.db.columns import EnumText, LongText, Name, SecondsBetween, UtcDateTime, among, ordered
from windward.store.db.database import Transaction
from windward.store.db.records import build, select
from windward.store.db.schema import asset_event, audit, dag_version, run, task_instance, xcom
from windward.store.runs import DATE_OR_DUE, NEWEST_FIRST

T = TypeVar("T")
U = TypeVar("U")
Column = sa.ColumnElement[Any]

#: The most alternatives in a pattern. Each is a term of an OR, and SQLite takes expressions up to 1,000 deep.
_MAX_PARTS = 900

#: The columns to sort by, each with whether the order is descending.
_Order = list[tuple[Column, bool]]

#: Some task ids for each graph, by the graph's digest.
TasksByGraph = Mapping[str, Sequence[str]]

_RUN_FIELDS: dict[str, Column] = {
    **{name: run.c[name] for name in ("dag_id", "run_id", "run_type", "logical_date", "run_after", "conf")},
    "run": run.c.id,
    **{name: run.c[name] for name in ("partition_key", "partition_date", "backfill")},
    "names": run.c.dag_id + " " + run.c.run_id,
    "date": DATE_OR_DUE,
    "bundle_version": sa.literal(None, sa.Text),
    "triggering_user_name": run.c.triggered_by,
    "data_interval_start": run.c.interval_start,
    "data_interval_end": run.c.interval_end,
    "version_number": sa.select(sa.func.max(dag_version.c.number))
    .where(dag_version.c.dag_id == run.c.dag_id, dag_version.c.created_at <= run.c.queued_at)
    .correlate(run)
    .scalar_subquery(),
}
#: The orders of task instances that an index has.
_INDEXED_ORDERS = ("map_index", "start_date", "end_date")
#: Beyond this many runs, walking such an index is faster than sorting the task instances of those runs.
_MANY_RUNS = 250
#: The number of columns that a run takes at the start of a row.
_RUN_WIDTH = len(Run.__struct_fields__)

#: The fields of a task that `task_instance_mutation_hook` can change for one of its instances.
_MUTABLE_FIELDS = ("pool", "queue", "executor")
_MUTATION_TEXT = sa.type_coerce(task_instance.c.mutation, LongText)


class Op(Enum):
    """How a criterion compares a field with its value."""

    EQUAL = auto()
    AMONG = auto()
    NOT_AMONG = auto()
    GTE = auto()
    GT = auto()
    LTE = auto()
    LT = auto()
    #: Contains one of the parts between `|`, ignoring case. `%` and `_` are wildcards.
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
    """One condition of a search."""

    field: str
    op: Op
    value: Any

    @property
    def parts(self) -> list[str]:
        """The alternatives of a pattern, which `|` separates."""
        parts = [part.strip() for part in self.value.split("|") if part.strip()]
        if len(parts) > _MAX_PARTS:
            raise WindwardError(f"A pattern has {len(parts):,} parts between |, and may have {_MAX_PARTS}. Split it.")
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
    """The filters, order and page of a list."""

    criteria: Sequence[Criterion] = ()
    #: The fields to sort by. A `-` before one sorts it in descending order.
    order: Sequence[str] = ()
    limit: int = 50
    offset: int = 0
    #: If set, page by cursor instead of by offset, and count nothing. An empty cursor gives the first page.
    cursor: str | None = None

    @classmethod
    def of(cls, **values: Any) -> "Search":
        """Return a search for the rows whose fields have exactly these values."""
        return cls([Criterion(name, Op.EQUAL, value) for name, value in values.items()])

    def where(self, name: str, op: Op, value: Any) -> "Search":
        """Return this search with one more criterion."""
        return replace(self, criteria=[*self.criteria, Criterion(name, op, value)])

    def split(self, fields: Container[str]) -> tuple["Search", "Search"]:
        """Return the criteria on some fields as a search of their own, and this search without them."""
        rest = replace(self, criteria=[criterion for criterion in self.criteria if criterion.field not in fields])
        return Search([criterion for criterion in self.criteria if criterion.field in fields]), rest

    def matches(self, values: Mapping[str, Any]) -> bool:
        """Return whether a row in memory meets every criterion."""
        return all(criterion.matches(values[criterion.field]) for criterion in self.criteria)


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list."""

    rows: list[T] = field(default_factory=list)
    #: The number of rows on all pages, or -1 if they were not counted.
    total: int = -1
    next_cursor: str | None = None
    previous_cursor: str | None = None

    def map(self, convert: Callable[[T], U]) -> "Page[U]":
        """Return this page with each row converted."""
        return Page([convert(row) for row in self.rows], self.total, self.next_cursor, self.previous_cursor)


class XComEntry(NamedTuple):
    """An XCom without its value."""

    run: Run
    task: TaskKey
    key: str
    created_at: datetime
    size: int


class AuditEntry(NamedTuple):
    """An entry of the audit log."""

    id: int
    at: datetime
    actor: str
    event: str
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    detail: str
    logical_date: datetime | None


def _state_and_times(table: sa.Table) -> dict[str, Column]:
    """Return the fields that runs and task instances have in common, for one of those two tables."""
    return {
        "state": table.c.state,
        "start_date": table.c.started_at,
        "end_date": table.c.ended_at,
        "duration": SecondsBetween(table.c.started_at, table.c.ended_at),
        "updated_at": sa.func.coalesce(table.c.ended_at, table.c.started_at, run.c.queued_at, type_=UtcDateTime),
    }


_ALL_RUN_FIELDS = _RUN_FIELDS | _state_and_times(run)
_TASK_FIELDS = _state_and_times(task_instance) | {"rendered_map_index": task_instance.c.label}
_TASK_FIELDS |= {name: task_instance.c[name] for name in ("task_id", "map_index", "try_number")}


def paginate(items: Iterable[T], search: Search, fields: Callable[[T], Mapping[str, Any]] = vars) -> Page[T]:
    """Filter, sort and page a list in memory. `fields` gives the values of an item that the search can name."""
    rows = [(fields(item), item) for item in items]
    rows = [(values, item) for values, item in rows if search.matches(values)]
    for name in reversed(search.order):
        field = name.removeprefix("-")
        rows.sort(key=lambda row: (row[0][field] is not None, row[0][field]), reverse=name.startswith("-"))
    return Page([item for _, item in rows[search.offset : search.offset + search.limit]], len(rows))


def runs(tx: Transaction, search: Search) -> Page[Run]:
    """Return a page of runs."""
    query = select(Run)
    by_asset, search = search.split({"consuming_asset"})
    for criterion in by_asset.criteria:
        named = _condition(asset_event.c.name, criterion) | _condition(asset_event.c.uri, criterion)
        query = query.where(run.c.id.in_(sa.select(schema.delivery.c.run).join(asset_event).where(named)))
    return _paginate(tx, query, _ALL_RUN_FIELDS, [run.c.id], search).map(lambda row: build(Run, row))


def run_names(tx: Transaction, search: Search) -> list[tuple[int, str, str]]:
    """Return the key, DAG id and run id of each matching run, newest first."""
    query = sa.select(run.c.id, run.c.dag_id, run.c.run_id).order_by(*NEWEST_FIRST).limit(search.limit)
    found = tx.execute(query.where(*_conditions(_ALL_RUN_FIELDS, search)))
    return [(key, dag_id, run_id) for key, dag_id, run_id in found]


def task_instances(
    tx: Transaction,
    search: Search,
    only: TasksByGraph | None = None,
    operators: Mapping[str, TasksByGraph] | None = None,
    mutated: sa.ColumnElement[bool] | None = None,
) -> Page[tuple[Run, TaskInstance]]:
    """Return a page of task instances, each with its run.

    A task's pool, queue and operator are stored in its graph. So `only` lists the tasks that pass filters on those, and
    `operators` lists the tasks of each operator, for sorting. `mutated` replaces `only` for instances with a mutation.
    """
    query = select(Run).add_columns(*select(TaskInstance).selected_columns).select_from(task_instance.join(run))
    if only is not None:  # The first condition is implied by the second, and can use an index.
        passes = among(run.c.graph, list(only)) & _is_of_tasks(only)
        query = query.where(passes if mutated is None else (passes & task_instance.c.mutation.is_(None)) | mutated)
    counted = sa.select(task_instance.c.run)
    run_search, search = search.split(_RUN_FIELDS)
    if run_search.criteria:
        keys = sa.select(run.c.id).where(*_conditions(_RUN_FIELDS, run_search)).correlate(None)
        has_many_runs = tx.scalar(keys.offset(_MANY_RUNS).limit(1)) is not None
        # Adding 0 makes the database use the index that has the order, instead of sorting all the runs' tasks.
        walks_index = has_many_runs and bool(search.order) and search.order[0].lstrip("-") in _INDEXED_ORDERS
        query = query.where((task_instance.c.run + 0 if walks_index else task_instance.c.run).in_(keys))
        counted = counted.where(task_instance.c.run.in_(keys))
    cases = [(_is_of_tasks(where), name) for name, where in (operators or {}).items()]
    # Empty text from a column brings that column's collation, where a literal would have the server's.
    unknown = sa.func.substr(task_instance.c.task_id, 1, 0, type_=Name)
    fields = _RUN_FIELDS | _TASK_FIELDS | {"operator": sa.case(*cases, else_=unknown) if cases else unknown}
    named = {criterion.field for criterion in search.criteria}
    needs_no_join = only is None and named <= _TASK_FIELDS.keys() - {"updated_at"}
    found = _paginate(tx, query, fields, list(task_instance.primary_key), search, counted if needs_no_join else None)
    return found.map(lambda row: (build(Run, row[:_RUN_WIDTH]), build(TaskInstance, row[_RUN_WIDTH:])))


def search_task_instances(tx: Transaction, search: Search) -> Page[tuple[Run, TaskInstance]]:
    """Return a page of task instances. The search may also name fields that only their graphs have."""
    graph_search, search = search.split((*_MUTABLE_FIELDS, "operator", "task_display_name", "task_group_id"))
    mutable_search, fixed_search = graph_search.split(_MUTABLE_FIELDS)
    sorts_by_operator = any(name.endswith("operator") for name in search.order)
    if not graph_search.criteria and not sorts_by_operator:
        return task_instances(tx, search)
    matching: dict[str, list[str]] = defaultdict(list)
    matching_if_mutated: dict[str, list[str]] = defaultdict(list)
    by_operator: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    run_conditions = _conditions(_RUN_FIELDS, search.split(_RUN_FIELDS)[0])
    for graph_digest in tx.scalars(sa.select(run.c.graph).distinct().where(*run_conditions)).all():
        graph = lookups.get_graph(tx, graph_digest)
        for spec in graph.spec.tasks:
            by_operator[spec.operator][graph_digest].append(spec.task_id)
            values: dict[str, Any] = {name: getattr(spec, name) for name in (*_MUTABLE_FIELDS, "operator")}
            values["task_display_name"] = spec.display_name or spec.task_id
            values["task_group_id"] = [group.group_id for group in graph.groups_of(spec.task_id)]
            if graph_search.matches(values):
                matching[graph_digest].append(spec.task_id)
            if fixed_search.matches(values):
                matching_if_mutated[graph_digest].append(spec.task_id)
    only = matching if graph_search.criteria else None
    mutated = None
    if mutable_search.criteria and (mutations := _mutations_by_text(tx, run_conditions)):
        passing = [text for text, mutation in mutations.items() if mutable_search.matches(asdict(mutation))]
        mutated = among(_MUTATION_TEXT, passing) & _is_of_tasks(matching_if_mutated)
    return task_instances(tx, search, only, by_operator if sorts_by_operator else None, mutated)


def _mutations_by_text(tx: Transaction, run_conditions: Iterable[Any]) -> dict[str, Mutation]:
    """Return the distinct mutations of some runs' task instances, by the text that they are stored as."""
    query = sa.select(_MUTATION_TEXT).select_from(task_instance.join(run)).distinct()
    stored = tx.scalars(query.where(task_instance.c.mutation.is_not(None), *run_conditions))
    return {text: msgspec.json.decode(text, type=Mutation) for text in stored}


def xcoms(tx: Transaction, search: Search) -> Page[XComEntry]:
    """Return a page of XComs, without their values."""
    query = select(Run).add_columns(*xcom.primary_key, xcom.c.created_at, xcom.c.size).select_from(xcom.join(run))
    fields = _RUN_FIELDS | {name: xcom.c[name] for name in ("task_id", "map_index", "key", "sealed")}
    fields["timestamp"] = xcom.c.created_at
    found = _paginate(tx, query, fields, list(xcom.primary_key), search)
    return found.map(lambda row: XComEntry(build(Run, row[:_RUN_WIDTH]), TaskKey(*row[-6:-3]), *row[-3:]))


def asset_events(tx: Transaction, search: Search, key: str | None = None) -> Page[EventWithRun]:
    """Return a page of asset events, each with its source run. With a key, only those of that asset or alias."""
    query = EVENTS_WITH_RUNS
    if key is not None:
        of_key = sa.select(schema.asset_event_key.c.event).where(schema.asset_event_key.c.digest == digest(key))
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
    return _paginate(tx, query, fields, [asset_event.c.id], search).map(event_with_run)


def aliases(tx: Transaction) -> set[str]:
    """Return the names of the asset aliases that events have come through."""
    query = sa.select(asset_event.c.aliases).join(run).distinct()
    return {name for names in tx.scalars(query) for name in names}


def audit_entries(tx: Transaction, search: Search, text: str = "") -> Page[AuditEntry]:
    """Return a page of the audit log. With `text`, only entries that have it in their event or in what changed."""
    fields: dict[str, Column] = {name: audit.c[name] for name in ("id", "event", "dag_id", "run_id", "task_id")}
    fields |= {"when": audit.c.at, "owner": audit.c.actor, "extra": audit.c.detail}
    of_entry = (run.c.dag_id == audit.c.dag_id) & (run.c.run_id == audit.c.run_id)
    fields["logical_date"] = sa.select(run.c.logical_date).where(of_entry).scalar_subquery()
    query = sa.select(*(audit.c[name] for name in AuditEntry._fields[:-1]), fields["logical_date"])
    if text:
        patterns = {audit.c[name]: text for name in ("event", "dag_id", "run_id", "task_id")}
        patterns[audit.c.detail] = json.dumps(text, ensure_ascii=False)[1:-1]
        texts = [(sa.type_coerce(column, LongText), part) for column, part in patterns.items()]
        query = query.where(sa.or_(*(column.icontains(part, autoescape=True) for column, part in texts)))
    return _paginate(tx, query, fields, [audit.c.id], search).map(AuditEntry._make)


def triggering_users(tx: Transaction) -> list[str]:
    """Return every user and task that has triggered a run."""
    return list(tx.scalars(sa.select(run.c.triggered_by).distinct().where(run.c.triggered_by.is_not(None))))


def dags_with_runs(tx: Transaction, search: Search) -> set[str]:
    """Return the ids of the DAGs that have a matching run."""
    conditions = _conditions(_ALL_RUN_FIELDS, search)
    return set(tx.scalars(sa.select(run.c.dag_id).distinct().where(*conditions)))


def _condition(column: Column, criterion: Criterion) -> sa.ColumnElement[bool]:
    match criterion.op:
        case Op.AMONG:
            return among(column, criterion.value)
        case Op.NOT_AMONG:
            return ~among(column, criterion.value)
        case Op.LIKE:
            # Set an explicit escape character, since some databases default to the backslash.
            patterns = (f"%{part.replace('/', '//')}%" for part in criterion.parts)
            return sa.or_(*(sa.type_coerce(column, LongText).ilike(pattern, escape="/") for pattern in patterns))
        case Op.PREFIXED:
            return sa.or_(*(sa.func.substr(column, 1, len(part), type_=LongText) == part for part in criterion.parts))
    compared: sa.ColumnElement[bool] = _COMPARISONS[criterion.op](column, criterion.value)
    return compared


def _conditions(fields: Mapping[str, Column], search: Search) -> list[sa.ColumnElement[bool]]:
    return [_condition(fields[criterion.field], criterion) for criterion in search.criteria]


def _paginate(
    tx: Transaction,
    query: sa.Select[Any],
    fields: Mapping[str, Column],
    unique: Sequence[Column],
    search: Search,
    counted: sa.Select[Any] | None = None,
) -> Page[Sequence[Any]]:
    """Run a query with a search's filters, order and paging.

    The `unique` columns break ties, and are what the field `id` sorts by. `counted` is a cheaper query for the same
    rows, used to count them.
    """
    conditions = _conditions(fields, search)
    order = _order(fields, unique, search.order)
    if search.cursor is not None:
        return _paginate_by_cursor(tx, query.where(*conditions), order, search)
    rows = tx.execute(_sorted(tx, query.where(*conditions), order).limit(search.limit).offset(search.offset)).all()
    if len(rows) < search.limit and (rows or not search.offset):
        return Page(list(rows), search.offset + len(rows))
    counting = (query if counted is None else counted).where(*conditions)
    return Page(list(rows), tx.scalar(counting.with_only_columns(sa.func.count(), maintain_column_froms=True)) or 0)


def _order(fields: Mapping[str, Column], unique: Sequence[Column], names: Sequence[str]) -> _Order:
    order: _Order = []
    for name in names:
        columns = unique if name.lstrip("-") == "id" else [fields[name.lstrip("-")]]
        order += [(column, name.startswith("-")) for column in columns]
    # Ties are sorted in the direction of the first field, so that one index can serve the whole order.
    descending = bool(order) and order[0][1]
    return order + [(column, descending) for column in unique if not any(column is other for other, _ in order)]


def _sorted(tx: Transaction, query: sa.Select[Any], order: _Order) -> sa.Select[Any]:
    return query.order_by(*(ordered(tx, column, descends=descending) for column, descending in order))


def _paginate_by_cursor(tx: Transaction, query: sa.Select[Any], order: _Order, search: Search) -> Page[Sequence[Any]]:
    backwards, values = _decode_cursor(search.cursor, order) if search.cursor else (False, [])
    order = [(column, descending != backwards) for column, descending in order]
    if values:
        query = query.where(_after_position(order, values))
    with_sort_keys = query.add_columns(*(column.label(f"sorted_{index}") for index, (column, _) in enumerate(order)))
    found = tx.execute(_sorted(tx, with_sort_keys, order).limit(search.limit + 1)).all()
    rows, has_more = list(found[: search.limit]), len(found) > search.limit
    if backwards:
        rows.reverse()
    has_next, has_previous = (True, has_more) if backwards else (has_more, bool(values))
    return Page(
        [row[: -len(order)] for row in rows],
        next_cursor=_encode_cursor(False, rows[-1][-len(order) :]) if rows and has_next else None,
        previous_cursor=_encode_cursor(True, rows[0][-len(order) :]) if rows and has_previous else None,
    )


def _after_position(order: _Order, values: Sequence[Any]) -> sa.ColumnElement[bool]:
    """Return the condition for the rows that come after a cursor's values. NULL sorts first."""
    after: sa.ColumnElement[bool] = sa.false()
    for (column, descending), value in reversed(list(zip(order, values, strict=True))):
        if value is None:
            after = (column.is_(None) & after) | (sa.false() if descending else column.is_not(None))
        else:
            later = column < value if descending else column > value
            after = later | ((column == value) & after) | (column.is_(None) if descending else sa.false())
    return after


def _encode_cursor(backwards: bool, values: Sequence[Any]) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode((backwards, list(values)))).decode()


def _decode_cursor(cursor: str, order: _Order) -> tuple[bool, list[Any]]:
    """Return whether a cursor pages backwards, and the sort values of the row that it starts from."""
    try:
        backwards, values = msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor), type=tuple[bool, list[Any]])
        columns = [column for column, _ in order]
        return backwards, [_convert_cursor_value(*pair) for pair in zip(columns, values, strict=True)]
    except (ValueError, OverflowError, msgspec.DecodeError):
        raise WindwardError("The cursor is not valid for this list and this order_by. Start again.") from None


def _convert_cursor_value(column: Column, value: Any) -> Any:
    """Convert a value from a cursor to its column's type. Raise if the database could not compare it."""
    sql_type = column.type
    kind = sql_type.kind if isinstance(sql_type, EnumText) else getattr(sql_type, "impl", sql_type).python_type
    found = msgspec.convert(value, kind | None)
    if (isinstance(found, int) and found >= 2**63) or (isinstance(found, datetime) and not found.tzinfo):
        raise ValueError(value)
    return found


def _is_of_tasks(tasks: TasksByGraph) -> sa.ColumnElement[bool]:
    """Return a SQL condition that matches the instances of `tasks`. Its text does not grow with their number."""
    # A digest has a fixed length, so no two pairs give the same text.
    pair = sa.type_coerce(run.c.graph.concat(task_instance.c.task_id), LongText)
    return among(pair, [graph + task_id for graph, task_ids in tasks.items() for task_id in task_ids], packed=True)
