"""The lists that can be searched, each with its fields under the API's names."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from windward.model.ids import digest
from windward.model.records import AssetEvent, Run, TaskInstance, TaskKey
from windward.store.assets import Sourced
from windward.store.columns import Instant, LongText, Name
from windward.store.database import Transaction
from windward.store.expressions import SecondsBetween, among
from windward.store.records import build, select
from windward.store.runs import DATE_OR_DUE, NEWEST_FIRST
from windward.store.schema import asset_event, asset_event_key, audit, dag_version, delivery, run, task_instance, xcom
from windward.store.search import Column, Page, Search, condition, page_of

T = TypeVar("T")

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
        "updated_at": sa.func.coalesce(table.c.ended_at, table.c.started_at, run.c.queued_at, type_=Instant),
    }


_OF_RUN: dict[str, Column] = {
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
_OF_TASK = _times(task_instance) | {name: task_instance.c[name] for name in ("task_id", "map_index", "try_number")}
_OF_TASK |= {"rendered_map_index": task_instance.c.label}
_INDEXED_ORDERS = ("map_index", "start_date", "end_date")
_MANY_RUNS = 250
_RUN_WIDTH = len(Run.__struct_fields__)


def runs(tx: Transaction, search: Search) -> Page[Run]:
    query = select(Run)
    for test in (each for each in search.tests if each.field == "consuming_asset"):
        named = condition(asset_event.c.name, test) | condition(asset_event.c.uri, test)
        query = query.where(run.c.id.in_(sa.select(delivery.c.run).join(asset_event).where(named)))
    search = replace(search, tests=[each for each in search.tests if each.field != "consuming_asset"])
    return _built(page_of(tx, query, _OF_RUN | _times(run), [run.c.id], search), lambda row: build(Run, row))


def run_names(tx: Transaction, search: Search) -> list[tuple[int, str, str]]:
    """The key, the DAG and the id of each run that matches, newest first."""
    fields = _OF_RUN | _times(run)
    query = sa.select(run.c.id, run.c.dag_id, run.c.run_id).order_by(*NEWEST_FIRST).limit(search.limit)
    found = tx.execute(query.where(*(condition(fields[each.field], each) for each in search.tests)))
    return [(key, dag_id, run_id) for key, dag_id, run_id in found]


def graphs_of_runs(tx: Transaction, search: Search) -> list[str]:
    """Those of the runs that a search for tasks can reach."""
    tests = [condition(_OF_RUN[each.field], each) for each in search.tests if each.field in _OF_RUN]
    return list(tx.scalars(sa.select(run.c.graph).distinct().where(*tests)))


def tasks(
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
    if of_runs := [condition(_OF_RUN[each.field], each) for each in search.tests if each.field in _OF_RUN]:
        search = replace(search, tests=[each for each in search.tests if each.field not in _OF_RUN])
        keys = sa.select(run.c.id).where(*of_runs).correlate(None)
        many = tx.scalar(keys.offset(_MANY_RUNS).limit(1)) is not None
        # Adding 0 keeps the database from reading and sorting all their tasks, where an index has the order.
        walks = many and bool(search.order) and search.order[0].lstrip("-") in _INDEXED_ORDERS
        query = query.where((task_instance.c.run + 0 if walks else task_instance.c.run).in_(keys))
        counted = counted.where(task_instance.c.run.in_(keys))
    cases = [(_is_one_of(where), name) for name, where in (operators or {}).items()]
    # Empty text from a column brings that column's collation, where a literal would have the server's.
    unknown = sa.func.substr(task_instance.c.task_id, 1, 0, type_=Name)
    fields = _OF_RUN | _OF_TASK | {"operator": sa.case(*cases, else_=unknown) if cases else unknown}
    alone = only is None and all(each.field in _OF_TASK and each.field != "updated_at" for each in search.tests)
    found = page_of(tx, query, fields, list(task_instance.primary_key), search, counted if alone else None)
    return _built(found, lambda row: (build(Run, row[:_RUN_WIDTH]), build(TaskInstance, row[_RUN_WIDTH:])))


def xcoms(tx: Transaction, search: Search) -> Page[XComEntry]:
    query = select(Run).add_columns(*xcom.primary_key, xcom.c.created_at, xcom.c.size).select_from(xcom.join(run))
    fields = (
        _OF_RUN | {name: xcom.c[name] for name in ("task_id", "map_index", "key")} | {"timestamp": xcom.c.created_at}
    )
    found = page_of(tx, query, fields, list(xcom.primary_key), search)
    return _built(found, lambda row: XComEntry(build(Run, row[:_RUN_WIDTH]), TaskKey(*row[-6:-3]), *row[-3:]))


def events(tx: Transaction, search: Search, key: str | None = None) -> Page[Sourced]:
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

    def sourced(row: Sequence[Any]) -> Sourced:
        return build(AssetEvent, row[_RUN_WIDTH:]), None if row[0] is None else build(Run, row[:_RUN_WIDTH])

    return _built(page_of(tx, query, fields, [asset_event.c.id], search), sourced)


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
    return _built(page_of(tx, query, fields, [audit.c.id], search), lambda row: AuditEntry(*row))


def triggering_users(tx: Transaction) -> list[str]:
    """Return every user and task that has triggered a run."""
    return list(tx.scalars(sa.select(run.c.triggered_by).distinct().where(run.c.triggered_by.is_not(None))))


def dags_with_runs(tx: Transaction, search: Search) -> set[str]:
    fields = _OF_RUN | _times(run)
    tests = [condition(fields[each.field], each) for each in search.tests]
    return set(tx.scalars(sa.select(run.c.dag_id).distinct().where(*tests)))


def _is_one_of(wanted: TasksByGraph) -> sa.ColumnElement[bool]:
    """Return whether a task instance is of one of these tasks, in SQL that is the same for any number of graphs."""
    # A digest has a fixed length, so no two pairs give the same text.
    pair = sa.type_coerce(run.c.graph.concat(task_instance.c.task_id), LongText)
    return among(pair, [graph + task_id for graph, task_ids in wanted.items() for task_id in task_ids], packed=True)


def _built(page: Page[Sequence[Any]], make: Callable[[Sequence[Any]], T]) -> Page[T]:
    return Page([make(row) for row in page.rows], page.total, page.next_cursor, page.previous_cursor)
