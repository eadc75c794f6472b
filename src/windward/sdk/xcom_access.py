"""`XCom`: any task's XComs, reached without a task instance."""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from windward.model.errors import WindwardError
from windward.model.records import UNMAPPED
from windward.protocol import values
from windward.protocol.requests import GetXComs, ListXComs
from windward.sdk import authoring, runtime, xcoms
from windward.sdk.arguments import listed
from windward.sdk.context import get_current_context
from windward.sdk.history import find_runs, runs_query
from windward.sdk.logs import hide
from windward.sdk.xcom_arg import RETURN_KEY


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
        if map_index is None and not authoring.dialect().rules.searching_xcom_pull:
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
            for row in xcoms.fetched(query):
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
            task_ids=None if task_ids is None else list(map(str.__str__, listed(task_ids))),
            key=str.__str__(key) if key else None,
            map_indexes=None if map_indexes is None else listed(map_indexes),
            limit=limit or None,
        )
        matches = runtime.ask(query)
        hide(secret for match in matches for secret in match.row.secrets)
        found = Entries()
        for match, value in zip(matches, xcoms.decoded([match.row for match in matches]), strict=True):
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
