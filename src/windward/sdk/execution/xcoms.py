"""Pushing and pulling XComs. The two dialects answer a pull differently."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.records import UNMAPPED
from windward.protocol import values
from windward.protocol.jobs import RunInfo
from windward.protocol.requests import (
    MAX_XCOM_BATCH_BYTES,
    MAX_XCOM_BYTES,
    MAX_XCOM_KEY_LENGTH,
    CountXComs,
    GetXComs,
    PushXCom,
    XComRow,
)
from windward.sdk import runtime
from windward.sdk.authoring import NOTSET
from windward.sdk.logs import hide, sensitive_names
from windward.secrets.masking import secrets_of_xcom

log = logging.getLogger("airflow.task")

_HEAVY_BYTES = 16 << 20


def encoded(run: RunInfo, task_id: str, key: object, value: object) -> bytes:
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
    hide(secrets_of_xcom(key, data, sensitive_names()))
    return data


def push(launch: str, key: str, data: bytes) -> None:
    runtime.ask(PushXCom(launch, str.__str__(key), data))


@dataclass
class Pull:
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
                return next(decoded(rows[:1]))
            rows = self._rows([rows[0].task_id]) if task_ids is None else rows
        task_order, index_order = _positions(wanted), _positions(indexes)
        rows.sort(
            key=lambda row: (task_order.get(row.task_id, row.task_id), index_order.get(row.map_index, row.map_index))
        )
        return list(decoded(rows))

    def exact(self, task_ids: str | Iterable[str], map_indexes: int | Iterable[int] | None) -> Any:
        """Airflow 3: a place for each task and index that was asked for."""
        wanted = _listed(task_ids)
        indexes = None if map_indexes is NOTSET else _listed(UNMAPPED if map_indexes is None else map_indexes)
        rows = self._rows(wanted, map_indexes=indexes, all_runs=indexes is None)
        if indexes is None:
            found: dict[str, list[Any]] = {task_id: [] for task_id in wanted}
            rows.sort(key=lambda row: row.map_index)
            for row, value in zip(rows, decoded(rows), strict=True):
                found[row.task_id].append(value)
            pulled = [each for task_id in wanted for each in found[task_id] or [None]]
        else:
            stored = {(row.task_id, row.map_index): value for row, value in zip(rows, decoded(rows), strict=True)}
            pulled = [stored.get((task_id, index), self.default) for task_id in wanted for index in indexes]
        single = isinstance(task_ids, str) and len(pulled) == 1 and not isinstance(map_indexes, Iterable)
        return pulled[0] if single else pulled

    def lazily(self, task_id: str) -> tuple[Callable[[], int], Callable[[int], Any]]:
        """How many values a mapped task has, and each by its place, so that no instance fetches them all."""
        query = self._query([task_id])
        return (
            lambda: runtime.ask(CountXComs(query)),
            lambda at: values.decode(fetched(replace(query, position=at))[0].value),
        )

    def items(self, task_id: str) -> Sequence[Any]:
        """Of the result of a task that is not mapped."""
        return _Items(self._query([task_id], map_indexes=[UNMAPPED]))

    def _rows(self, task_ids: list[str] | None, **narrower: Any) -> list[XComRow]:
        return fetched(self._query(task_ids, **narrower))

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
        rows = fetched(replace(self._query, item=at if self._requests <= 2 else None))
        if rows and rows[0].list_length:
            self._length = rows[0].list_length
            return rows[0]
        self._whole = as_items(values.decode(rows[0].value) or []) if rows else []
        return None


def as_items(value: Any) -> Sequence[Any]:
    """A dict is mapped over as its pairs."""
    return list(value.items()) if isinstance(value, Mapping) else value


def fetched(query: GetXComs) -> list[XComRow]:
    rows = runtime.ask(query)
    hide(secret for row in rows for secret in row.secrets)
    return rows


def decoded(rows: Sequence[XComRow]) -> Iterator[Any]:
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
    found = {row.map_index: row.value for row in fetched(query) if not row.omitted}
    for index in set(indexes) - found.keys():
        # It has been replaced by a larger one, or deleted.
        rows = fetched(replace(query, map_indexes=[index]))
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
