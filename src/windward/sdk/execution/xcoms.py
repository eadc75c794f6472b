"""Push and pull XComs, through a task instance or the `XCom` class."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.loops import Position
from windward.model.records import UNMAPPED
from windward.model.spec import MARKER_KEY, SKIP_KEY
from windward.protocol import task_api, values
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import MAX_XCOM_KEY_LENGTH, CountXComs, GetXComs, ListXComs, PushXCom, XComRow
from windward.sdk import parse_context, runtime
from windward.sdk.arguments import iterable_to_list
from windward.sdk.exceptions import AirflowException
from windward.sdk.execution import loops, xcom_backends
from windward.sdk.execution.context import get_current_context
from windward.sdk.execution.history import find_runs, runs_query
from windward.sdk.execution.xcom_backends import XComBackend
from windward.sdk.logs import register_secrets, sensitive_names
from windward.sdk.parse_context import NOTSET
from windward.secrets.masking import secrets_of_xcom

log = logging.getLogger("airflow.task")

RETURN_KEY = "return_value"
_WARN_ABOVE_BYTES = 16 << 20


@dataclass
class XComPull:
    """The options of one `xcom_pull` call, with a method for the semantics of each dialect."""

    run: RunInfo
    dag_id: str | None = None
    run_id: str | None = None
    key: str | None = RETURN_KEY
    include_prior_dates: bool = False
    default: Any = None
    #: The task instance that pulls. In a loop, it reads its own iteration, or the one given here.
    reader: Any = None
    iteration: int | None = None

    def search(self, task_ids: str | Iterable[str] | None, map_indexes: int | Iterable[int] | None) -> Any:
        """Pull as Airflow 2 does: without task ids any task matches, and missing values are left out."""
        one_task = task_ids is None or isinstance(task_ids, str)
        wanted = None if task_ids is None else _to_id_list(task_ids)
        indexes = None if map_indexes is None else _to_id_list(map_indexes)
        rows = self._rows(wanted, newest_only=task_ids is None and indexes is None, map_indexes=indexes)
        if one_task and (map_indexes is None or isinstance(map_indexes, int)):
            if not rows:
                return self.default
            if map_indexes is not None or _map_index(rows[0]) == UNMAPPED:
                return next(self._decode(rows[:1]))
            rows = self._rows([rows[0].task_id]) if task_ids is None else rows
        task_order, index_order = _positions(wanted), _positions(indexes)
        rows.sort(
            key=lambda row: (task_order.get(row.task_id, row.task_id), index_order.get(_map_index(row), row.map_index))
        )
        return list(self._decode(rows))

    def exact(self, task_ids: str | Iterable[str], map_indexes: int | Iterable[int] | None) -> Any:
        """Pull as Airflow 3 does: the result has an entry for each task and map index that was asked for."""
        wanted = _to_id_list(task_ids)
        if map_indexes is None:
            map_indexes = UNMAPPED
        indexes = None if map_indexes is NOTSET else _to_id_list(map_indexes)
        rows = self._rows(wanted, map_indexes=indexes, all_runs=indexes is None)
        if indexes is None:
            found: dict[str, list[Any]] = {task_id: [] for task_id in wanted}
            rows.sort(key=lambda row: row.map_index)
            for row, value in zip(rows, self._decode(rows), strict=True):
                found[row.task_id].append(value)
            pulled = [value for task_id in wanted for value in found[task_id] or [None]]
        else:
            stored = {
                (row.task_id, _map_index(row)): value for row, value in zip(rows, self._decode(rows), strict=True)
            }
            pulled = [stored.get((task_id, index), self.default) for task_id in wanted for index in indexes]
        single = isinstance(task_ids, str) and len(pulled) == 1 and not isinstance(map_indexes, Iterable)
        return pulled[0] if single else pulled

    def all_values(self, task_id: str) -> list[Any]:
        """Return the values of all the task's instances that have one, by iteration and then by map index."""
        return list(self._decode(sorted(self._rows(_to_id_list(task_id)), key=lambda row: row.map_index)))

    def lazy_values(self, task_id: str) -> tuple[Callable[[], int], Callable[[int], Any]]:
        """Return functions that count a mapped task's values and fetch one by position, to avoid fetching them all."""
        [query] = self._queries([task_id])
        return (
            lambda: runtime.ask(CountXComs(query)),
            lambda index: next(self._decode(fetch_rows(replace(query, position=index)))),
        )

    def items(self, task_id: str) -> Sequence[Any]:
        """Return the items of an unmapped task's XCom, which are fetched when they are read."""
        [query] = self._queries([task_id], map_indexes=[UNMAPPED])
        return _LazyXComItems(query)

    def _decode(self, rows: Sequence[XComRow]) -> Iterator[Any]:
        query = self._query(None)
        return (decode_row(row, query) for row in with_values(rows))

    def _rows(self, task_ids: list[str] | None, **filters: Any) -> list[XComRow]:
        return _pull_rows(self._query(task_ids, **filters), self.reader, self.iteration)

    def _queries(self, task_ids: list[str], **filters: Any) -> list[GetXComs]:
        return _queries_for_iteration(self._query(task_ids, **filters), self.reader, self.iteration)

    def _query(self, task_ids: list[str] | None, **filters: Any) -> GetXComs:
        return GetXComs(
            dag_id=self.dag_id or self.run.dag_id,
            run_id=self.run_id or self.run.run_id,
            task_ids=task_ids,
            key=self.key and str.__str__(self.key),
            up_to=(self.run.logical_date or self.run.run_after) if self.include_prior_dates else None,
            **filters,
        )


@dataclass
class Entry:
    """One XCom, as `XCom.get_many` returns it."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    key: str
    value: Any
    timestamp: datetime
    logical_date: datetime | None

    @property
    def execution_date(self) -> datetime | None:
        return self.logical_date


@dataclass
class _BackendEntry(Entry):
    """An entry whose value is only a reference, which `XCom.deserialize_value` loads."""

    row: XComRow


class Entries(list[Entry]):
    """A list of XComs with the reading methods of the SQLAlchemy query that Airflow returns."""

    def all(self) -> list[Entry]:
        return list(self)

    def first(self) -> Entry | None:
        return self[0] if self else None

    def count(self, *entry: Entry) -> int:
        return super().count(*entry) if entry else len(self)


class BaseXCom(XComBackend):
    """Reads the XComs of any task, without a task instance. An XCom backend is a subclass of it."""

    XCOM_RETURN_KEY = RETURN_KEY

    @staticmethod
    def get_one(
        execution_date: datetime | None = None,
        key: str | None = None,
        task_id: str | None = None,
        dag_id: str | None = None,
        include_prior_dates: bool = False,
        session: Any = None,
        *,
        run_id: str | None = None,
        map_index: int | None = None,
    ) -> Any:
        """Return the value of the newest matching XCom, or None."""
        if (run_id is None) == (execution_date is None):
            raise ValueError("XCom.get_one() needs either run_id= or execution_date=.")
        if map_index is None and not parse_context.dialect().rules.xcom_pull_searches_run:
            map_index = UNMAPPED
        for run in reversed(find_runs(dag_id, run_id, execution_date)):
            query = GetXComs(
                dag_id=run.dag_id,
                run_id=run.run_id,
                task_ids=None if task_id is None else [task_id],
                key=key,
                up_to=run.logical_date if include_prior_dates else None,
                newest_only=True,
                map_indexes=None if map_index is None else [map_index],
            )
            for row in _pull_rows(query, _current_instance()):
                return decode_row(row, query)
        return None

    @classmethod
    def get_value(cls, *, ti_key: Any, key: str | None = None, session: Any = None) -> Any:
        where = {name: getattr(ti_key, name) for name in ("dag_id", "task_id", "run_id", "map_index")}
        return cls.get_one(key=key, **where)

    @staticmethod
    def get_many(
        execution_date: datetime | None = None,
        key: str | None = None,
        task_ids: Any = None,
        dag_ids: Any = None,
        map_indexes: Any = None,
        include_prior_dates: bool = False,
        limit: int | None = None,
        session: Any = None,
        *,
        run_id: str | None = None,
    ) -> Entries:
        """Return the matching XComs, newest first."""
        if (run_id is None) == (execution_date is None):
            raise ValueError("XCom.get_many() needs either run_id= or execution_date=.")
        runs = runs_query(dag_ids, run_id, execution_date)
        if include_prior_dates:
            if execution_date:
                runs = runs_query(dag_ids, end=execution_date)
            elif named := runtime.ask(runs):
                runs = runs_query(dag_ids, end=named[-1].logical_date or named[-1].run_after)
        query = ListXComs(
            runs=runs,
            task_ids=None if task_ids is None else list(map(str.__str__, iterable_to_list(task_ids))),
            key=str.__str__(key) if key else None,
            map_indexes=None if map_indexes is None else iterable_to_list(map_indexes),
            limit=limit or None,
        )
        matches = runtime.ask(query)
        register_secrets(secret for match in matches for secret in match.row.secrets)
        found = Entries()
        for match, row in zip(matches, with_values([match.row for match in matches]), strict=True):
            where = match.dag_id, match.run_id, row.task_id, _map_index(row), match.key
            if xcom_backends.is_configured():
                value = xcom_backends.shallow_value(row, key=match.key, dag_id=match.dag_id, run_id=match.run_id)
                found.append(_BackendEntry(*where, value, match.created_at, match.logical_date, row))
            else:
                found.append(Entry(*where, values.decode(row.value), match.created_at, match.logical_date))
        return found

    @classmethod
    def get_all(cls, *, key: str, dag_id: str, task_id: str, run_id: str, include_prior_dates: bool = False) -> Any:
        """Return the values of a mapped task's instances in order, or None if there are none."""
        found = cls.get_many(None, key, task_id, dag_id, include_prior_dates=include_prior_dates, run_id=run_id)
        return [XCom.deserialize_value(entry) for entry in sorted(found, key=lambda entry: entry.map_index)] or None

    @staticmethod
    def set(
        key: str,
        value: Any,
        task_id: str,
        dag_id: str,
        execution_date: datetime | None = None,
        session: Any = None,
        *,
        run_id: str | None = None,
        map_index: int = UNMAPPED,
    ) -> None:
        """Push an XCom. A task can set only those of its own instance."""
        ti = get_current_context()["ti"]
        same_run = run_id == ti.run_id if run_id else execution_date == ti.logical_date
        if not same_run or (dag_id, task_id, map_index) != (ti.dag_id, ti.task_id, ti.map_index):
            raise WindwardError(
                "A task can set only the XComs of its own instance. Use ti.xcom_push(), and pull from this task."
            )
        ti.xcom_push(key, value)

    @classmethod
    def deserialize_value(cls, result: Any) -> Any:
        return result.value if isinstance(result, Entry) else super().deserialize_value(result)

    @classmethod
    async def aget_one(cls, **where: Any) -> Any:
        return await asyncio.to_thread(cls.get_one, **where)

    @classmethod
    async def aget_value(cls, **where: Any) -> Any:
        return await asyncio.to_thread(cls.get_value, **where)

    @classmethod
    async def aget_all(cls, **where: Any) -> Any:
        return await asyncio.to_thread(cls.get_all, **where)

    @classmethod
    async def aset(cls, key: str, value: Any, **where: Any) -> None:
        await asyncio.to_thread(cls.set, key, value, **where)


class Airflow3BaseXCom(BaseXCom):
    """The `BaseXCom` of `airflow.sdk`, whose backends store plain data in either dialect."""

    is_for_airflow3 = True


class XCom(BaseXCom):
    """`BaseXCom` with the serialization of the configured backend."""

    @classmethod
    def serialize_value(cls, value: Any, **where: Any) -> Any:
        return xcom_backends.serialize_with(xcom_backends.resolve_xcom_backend(), value, **where)

    @classmethod
    def deserialize_value(cls, result: Any) -> Any:
        if isinstance(result, _BackendEntry):
            return xcom_backends.load(result.row, key=result.key, dag_id=result.dag_id, run_id=result.run_id)
        backend = xcom_backends.resolve_xcom_backend()
        return result.value if isinstance(result, Entry) else backend.deserialize_value(result)


def resolve_xcom_backend() -> type[XComBackend]:
    """Return the configured backend, or else `BaseXCom`."""
    return xcom_backends.resolve_xcom_backend() if xcom_backends.is_configured() else BaseXCom


def encode_xcom(ti: Any, key: object, value: object) -> bytes:
    """Validate and encode a task instance's XCom value, or have the backend store it, and mask the secrets in it."""
    run, task_id = ti.dag_run.info, ti.task_id
    if not isinstance(key, str) or len(key) > MAX_XCOM_KEY_LENGTH:
        raise ValueError(f"{str(key)[:60]!r} is not an XCom key. Use text of up to {MAX_XCOM_KEY_LENGTH} characters.")
    try:
        if xcom_backends.is_configured() and not _is_read_by_server(ti, key):
            data = xcom_backends.store(ti, key, value)
        else:
            data = values.encode(value, keep_nested_tuples=run.dialect.rules.keeps_nested_tuples)
    except values.UnencodableError as error:
        raise TypeError(f"XCom {key!r} of task {task_id!r}: {error}.") from None
    if len(data) > task_api.MAX_XCOM_BYTES:
        raise ValueError(
            f"XCom {key!r} of task {task_id!r} has {len(data):,} bytes, and the limit is 256 MiB. "
            "Write it to a file in `scratch`, and pass on the path."
        )
    if len(data) > _WARN_ABOVE_BYTES:
        log.warning("XCom %r has %d MiB, which each reader loads whole. The limit is 256 MiB.", key, len(data) >> 20)
    register_secrets(secrets_of_xcom(key, data, sensitive_names()))
    return data


def push(launch: str, key: str, data: bytes) -> None:
    """Send an encoded XCom of a launch to the server."""
    runtime.ask(PushXCom(launch, str.__str__(key), data))


def as_items(value: Any) -> Sequence[Any]:
    """Return the items that a value is mapped over. Those of a dict are its key-value pairs."""
    return list(value.items()) if isinstance(value, Mapping) else value


def fetch_rows(query: GetXComs) -> list[XComRow]:
    """Fetch the XCom rows that match a query, and mask their secrets."""
    rows = runtime.ask(query)
    register_secrets(secret for row in rows for secret in row.secrets)
    return rows


def decode_row(row: XComRow, query: GetXComs) -> Any:
    """Return the value of a row that a query has found, loading it from the backend if there is one."""
    if xcom_backends.is_configured() and query.key != SKIP_KEY:
        return xcom_backends.load(row, key=query.key, dag_id=query.dag_id, run_id=query.run_id)
    return values.decode(row.value)


def with_values(rows: Sequence[XComRow]) -> Iterator[XComRow]:
    """Yield each row with its value. Values that were too large for the first reply are fetched in batches."""
    omitted: dict[tuple[str, str, str, str], deque[XComRow]] = defaultdict(deque)
    for row in rows:
        if row.omitted:
            omitted[_source_of(row)].append(row)
    loaded: dict[tuple[tuple[str, str, str, str], int], bytes] = {}
    for row in rows:
        if not row.omitted:
            yield row
            continue
        source = _source_of(row)
        if (source, row.map_index) not in loaded:
            for map_index, value in _fetch_batch(omitted[source]).items():
                loaded[source, map_index] = value
        yield replace(row, value=loaded.pop((source, row.map_index)), omitted=None)


class _LazyXComItems(Sequence[Any]):
    """The items of an XCom. A mapped instance fetches only the length and its item; more reads fetch the whole."""

    def __init__(self, query: GetXComs) -> None:
        self._query, self._requests = query, 0
        self._length: int | None = None
        self._whole: Sequence[Any] | None = None

    def __len__(self) -> int:
        if self._length is None and self._whole is None:
            self._fetch_item(0)
        return len(self._whole) if self._whole is not None else (self._length or 0)

    def __getitem__(self, index: Any) -> Any:
        row = self._fetch_item(index) if self._whole is None else None
        return values.decode(row.value) if row else (self._whole or [])[index]

    def _fetch_item(self, index: int) -> XComRow | None:
        """Fetch the row of one item. Return None if the whole value was fetched instead."""
        self._requests += 1
        is_item_enough = self._requests <= 2 and not xcom_backends.is_configured()
        rows = fetch_rows(replace(self._query, item=index if is_item_enough else None))
        if rows and rows[0].list_length:
            self._length = rows[0].list_length
            return rows[0]
        self._whole = as_items(decode_row(rows[0], self._query) or []) if rows else []
        return None


def _pull_rows(query: GetXComs, reader: Any, iteration: int | None = None) -> list[XComRow]:
    """Fetch the rows that a pull by the task instance `reader` finds."""
    rows = [row for scoped in _queries_for_iteration(query, reader, iteration) for row in fetch_rows(scoped)]
    if not rows and query.map_indexes is not None and reader and query.dag_id != reader.dag_id:
        # Only the stored values show that a task of another DAG is in a loop.
        for row in fetch_rows(replace(query, map_indexes=None, newest_only=True)):
            if Position.of(row.map_index).iteration:
                raise loops.several_iterations_error(row.task_id)
    return rows


def _queries_for_iteration(query: GetXComs, reader: Any, iteration: int | None) -> list[GetXComs]:
    """Return the queries for a pull. In a loop they read `iteration`, which by default is the reader's own."""
    return loops.scope_to_iteration(query, reader, iteration or reader.iteration) if reader else [query]


def _current_instance() -> Any:
    try:
        return get_current_context().get("ti")
    except AirflowException:
        return None


def _map_index(row: XComRow) -> int:
    return Position.of(row.map_index).map_index


def _is_read_by_server(ti: Any, key: str) -> bool:
    """Return whether the server needs the value itself: a branch's choice, or an ExternalTaskMarker's target."""
    return key == SKIP_KEY or (key == MARKER_KEY and hasattr(ti.task, "external_dag_id"))


def _source_of(row: XComRow) -> tuple[str, str, str, str]:
    """Return the DAG id, run id, task id and key of a row whose value was left out of the reply."""
    assert row.omitted
    return row.omitted.dag_id, row.omitted.run_id, row.task_id, row.omitted.key


def _fetch_batch(pending: deque[XComRow]) -> dict[int, bytes]:
    """Remove as many rows from `pending` as fit in one reply, and fetch their values, by map index."""
    dag_id, run_id, task_id, key = _source_of(pending[0])
    indexes: list[int] = []
    size = 0
    while pending and pending[0].omitted:
        size += pending[0].omitted.size
        if indexes and size > task_api.MAX_XCOM_BATCH_BYTES:
            break
        indexes.append(pending.popleft().map_index)
    query = GetXComs(dag_id=dag_id, run_id=run_id, task_ids=[task_id], key=key, map_indexes=indexes)
    found = {row.map_index: row.value for row in fetch_rows(query) if not row.omitted}
    for index in set(indexes) - found.keys():
        # Since the first reply, this value has been deleted or replaced by a larger one.
        rows = fetch_rows(replace(query, map_indexes=[index]))
        if not rows:
            raise WindwardError(
                f"XCom {key!r} of task {task_id!r} was deleted while this task was reading it. "
                "Run this task again once that one has finished."
            )
        found[index] = rows[0].value
    return found


def _to_id_list(given: Any) -> list[Any]:
    items = iterable_to_list(given)
    for item in items:
        if not isinstance(item, str | int):
            raise TypeError(f"xcom_pull takes task ids and map indexes, not {item!r}. For a task, pass its task_id.")
    return [str.__str__(item) if isinstance(item, str) else item for item in items]


def _positions(items: list[Any] | None) -> dict[Any, Any]:
    return {item: position for position, item in enumerate(items or ())}
