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
from windward.model.records import UNMAPPED
from windward.protocol import values
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import (
    MAX_XCOM_BATCH_BYTES,
    MAX_XCOM_BYTES,
    MAX_XCOM_KEY_LENGTH,
    CountXComs,
    GetXComs,
    ListXComs,
    PushXCom,
    XComRow,
)
from windward.sdk import parse_context, runtime
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.xcom_arg import RETURN_KEY
from windward.sdk.execution.context import get_current_context
from windward.sdk.execution.history import find_runs, runs_query
from windward.sdk.logs import register_secrets, sensitive_names
from windward.sdk.parse_context import NOTSET
from windward.secrets.masking import secrets_of_xcom

log = logging.getLogger("airflow.task")

_HEAVY_BYTES = 16 << 20


def encode_xcom(run: RunInfo, task_id: str, key: object, value: object) -> bytes:
    if not isinstance(key, str) or len(key) > MAX_XCOM_KEY_LENGTH:
        raise ValueError(f"{str(key)[:60]!r} is not an XCom key. Use text of up to {MAX_XCOM_KEY_LENGTH} characters.")
    try:
        data = values.encode(value, keep_nested_tuples=run.dialect.rules.keeps_nested_tuples)
    except values.UnencodableError as error:
        raise TypeError(f"XCom {key!r} of task {task_id!r}: {error}.") from None
    if len(data) > MAX_XCOM_BYTES:
        raise ValueError(
            f"XCom {key!r} of task {task_id!r} has {len(data):,} bytes, and the limit is 256 MiB. "
            "Write it to a file in `scratch`, and pass on the path."
        )
    if len(data) > _HEAVY_BYTES:
        log.warning("XCom %r has %d MiB, which each reader loads whole. The limit is 256 MiB.", key, len(data) >> 20)
    register_secrets(secrets_of_xcom(key, data, sensitive_names()))
    return data


def push(launch: str, key: str, data: bytes) -> None:
    runtime.ask(PushXCom(launch, str.__str__(key), data))


@dataclass
class XComPull:
    run: RunInfo
    dag_id: str | None
    run_id: str | None
    key: str | None
    include_prior_dates: bool
    default: Any

    def searching(self, task_ids: str | Iterable[str] | None, map_indexes: int | Iterable[int] | None) -> Any:
        """Airflow 2: without task ids any task will do, and what is missing is left out."""
        one_task = task_ids is None or isinstance(task_ids, str)
        wanted = None if task_ids is None else _listed(task_ids)
        indexes = None if map_indexes is None else _listed(map_indexes)
        rows = self._rows(wanted, newest_only=task_ids is None and indexes is None, map_indexes=indexes)
        if one_task and (map_indexes is None or isinstance(map_indexes, int)):
            if not rows:
                return self.default
            if map_indexes is not None or rows[0].map_index == UNMAPPED:
                return next(decode_rows(rows[:1]))
            rows = self._rows([rows[0].task_id]) if task_ids is None else rows
        task_order, index_order = _positions(wanted), _positions(indexes)
        rows.sort(
            key=lambda row: (task_order.get(row.task_id, row.task_id), index_order.get(row.map_index, row.map_index))
        )
        return list(decode_rows(rows))

    def exact(self, task_ids: str | Iterable[str], map_indexes: int | Iterable[int] | None) -> Any:
        """Airflow 3: a place for each task and index that was asked for."""
        wanted = _listed(task_ids)
        indexes = None if map_indexes is NOTSET else _listed(UNMAPPED if map_indexes is None else map_indexes)
        rows = self._rows(wanted, map_indexes=indexes, all_runs=indexes is None)
        if indexes is None:
            found: dict[str, list[Any]] = {task_id: [] for task_id in wanted}
            rows.sort(key=lambda row: row.map_index)
            for row, value in zip(rows, decode_rows(rows), strict=True):
                found[row.task_id].append(value)
            pulled = [each for task_id in wanted for each in found[task_id] or [None]]
        else:
            stored = {(row.task_id, row.map_index): value for row, value in zip(rows, decode_rows(rows), strict=True)}
            pulled = [stored.get((task_id, index), self.default) for task_id in wanted for index in indexes]
        single = isinstance(task_ids, str) and len(pulled) == 1 and not isinstance(map_indexes, Iterable)
        return pulled[0] if single else pulled

    def lazily(self, task_id: str) -> tuple[Callable[[], int], Callable[[int], Any]]:
        """How many values a mapped task has, and each by its place, so that no instance fetches them all."""
        query = self._query([task_id])
        return (
            lambda: runtime.ask(CountXComs(query)),
            lambda at: values.decode(fetch_rows(replace(query, position=at))[0].value),
        )

    def items(self, task_id: str) -> Sequence[Any]:
        """Of the result of a task that is not mapped."""
        return _Items(self._query([task_id], map_indexes=[UNMAPPED]))

    def _rows(self, task_ids: list[str] | None, **narrower: Any) -> list[XComRow]:
        return fetch_rows(self._query(task_ids, **narrower))

    def _query(self, task_ids: list[str] | None, **narrower: Any) -> GetXComs:
        return GetXComs(
            dag_id=self.dag_id or self.run.dag_id,
            run_id=self.run_id or self.run.run_id,
            task_ids=task_ids,
            key=self.key and str.__str__(self.key),
            up_to=(self.run.logical_date or self.run.run_after) if self.include_prior_dates else None,
            **narrower,
        )


class _Items(Sequence[Any]):
    """A mapped task's instance asks for the length and one item. Whoever asks for more gets the whole."""

    def __init__(self, query: GetXComs) -> None:
        self._query, self._requests = query, 0
        self._length: int | None = None
        self._whole: Sequence[Any] | None = None

    def __len__(self) -> int:
        if self._length is None and self._whole is None:
            self._ask_for(0)
        return self._length or 0 if self._whole is None else len(self._whole)

    def __getitem__(self, at: Any) -> Any:
        row = self._ask_for(at) if self._whole is None else None
        return values.decode(row.value) if row else (self._whole or [])[at]

    def _ask_for(self, at: int) -> XComRow | None:
        """None if the whole has come instead."""
        self._requests += 1
        rows = fetch_rows(replace(self._query, item=at if self._requests <= 2 else None))
        if rows and rows[0].list_length:
            self._length = rows[0].list_length
            return rows[0]
        self._whole = as_items(values.decode(rows[0].value) or []) if rows else []
        return None


def as_items(value: Any) -> Sequence[Any]:
    """A dict is mapped over as its pairs."""
    return list(value.items()) if isinstance(value, Mapping) else value


def fetch_rows(query: GetXComs) -> list[XComRow]:
    rows = runtime.ask(query)
    register_secrets(secret for row in rows for secret in row.secrets)
    return rows


def decode_rows(rows: Sequence[XComRow]) -> Iterator[Any]:
    """Yield the value of each row. Those that the server left out are fetched a batch at a time."""
    omitted: dict[tuple[str, str, str, str], deque[XComRow]] = defaultdict(deque)
    for row in rows:
        if row.omitted:
            omitted[_source_of(row)].append(row)
    loaded: dict[tuple[tuple[str, str, str, str], int], bytes] = {}
    for row in rows:
        if not row.omitted:
            yield values.decode(row.value)
            continue
        source = _source_of(row)
        if (source, row.map_index) not in loaded:
            for map_index, value in _fetch_batch(omitted[source]).items():
                loaded[source, map_index] = value
        yield values.decode(loaded.pop((source, row.map_index)))


def _source_of(row: XComRow) -> tuple[str, str, str, str]:
    assert row.omitted
    return row.omitted.dag_id, row.omitted.run_id, row.task_id, row.omitted.key


def _fetch_batch(pending: deque[XComRow]) -> dict[int, bytes]:
    """Take as many rows of one task off `pending` as fit a reply, and return their values by map index."""
    dag_id, run_id, task_id, key = _source_of(pending[0])
    indexes: list[int] = []
    size = 0
    while pending and pending[0].omitted:
        size += pending[0].omitted.size
        if indexes and size > MAX_XCOM_BATCH_BYTES:
            break
        indexes.append(pending.popleft().map_index)
    query = GetXComs(dag_id=dag_id, run_id=run_id, task_ids=[task_id], key=key, map_indexes=indexes)
    found = {row.map_index: row.value for row in fetch_rows(query) if not row.omitted}
    for index in set(indexes) - found.keys():
        # It has been replaced by a larger one, or deleted.
        rows = fetch_rows(replace(query, map_indexes=[index]))
        if not rows:
            raise WindwardError(
                f"XCom {key!r} of task {task_id!r} was deleted while this task was reading it. "
                "Run this task again once that one has finished."
            )
        found[index] = rows[0].value
    return found


def _listed(given: Any) -> list[Any]:
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for item in items:
        if not isinstance(item, str | int):
            raise TypeError(f"xcom_pull takes task ids and map indexes, not {item!r}. For a task, pass its task_id.")
    return [str.__str__(item) if isinstance(item, str) else item for item in items]


def _positions(items: list[Any] | None) -> dict[Any, Any]:
    return {item: position for position, item in enumerate(items or ())}


@dataclass
class Entry:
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


class Entries(list[Entry]):
    """Airflow gives a query here, so these are the ways to read one."""

    def all(self) -> list[Entry]:
        return list(self)

    def first(self) -> Entry | None:
        return self[0] if self else None

    def count(self, *entry: Entry) -> int:
        return super().count(*entry) if entry else len(self)


class XCom:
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
            for row in fetch_rows(query):
                return values.decode(row.value)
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
        """Newest first."""
        if (run_id is None) == (execution_date is None):
            raise ValueError("XCom.get_many() needs either run_id= or execution_date=.")
        runs = runs_query(dag_ids, run_id, execution_date)
        if include_prior_dates and execution_date:
            runs = runs_query(dag_ids, end=execution_date)
        elif include_prior_dates and (named := runtime.ask(runs)):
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
        for match, value in zip(matches, decode_rows([match.row for match in matches]), strict=True):
            where = match.dag_id, match.run_id, match.row.task_id, match.row.map_index, match.key
            found.append(Entry(*where, value, match.created_at, match.logical_date))
        return found

    @classmethod
    def get_all(cls, *, key: str, dag_id: str, task_id: str, run_id: str, include_prior_dates: bool = False) -> Any:
        """The values of a mapped task's instances, or None."""
        found = cls.get_many(None, key, task_id, dag_id, include_prior_dates=include_prior_dates, run_id=run_id)
        return [each.value for each in sorted(found, key=lambda each: each.map_index)] or None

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
        ti = get_current_context()["ti"]
        same_run = run_id == ti.run_id if run_id else execution_date == ti.logical_date
        if not same_run or (dag_id, task_id, map_index) != (ti.dag_id, ti.task_id, ti.map_index):
            raise WindwardError(
                "A task can set only the XComs of its own instance. Use ti.xcom_push(), and pull from this task."
            )
        ti.xcom_push(key, value)

    @staticmethod
    def deserialize_value(result: Entry) -> Any:
        return result.value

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
