"""The queries that differ from Airflow 3.4 on, which keeps its task instances in another way.

Each try has a row of its own in `task_instance`, and XComs belong to those rows. Instead of a map index, a row has a
region and an index in it. A region is a loop, whose indexes are its iterations, or else an expansion.
The rows that these queries return have Windward's stored index as their `map_index`.
"""

from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa

from windward.airflow_import.airflow_db import GATE_OPERATOR, TRY_COLUMNS, AirflowDatabase, Row
from windward.model.loops import Position
from windward.sdk.execution.xcoms import RETURN_KEY

#: The columns that the tries of one task instance have in common.
_INSTANCE_KEY = ("dag_id", "task_id", "run_id", "region_id", "region_index")
#: The columns that link an XCom from before the upgrade to 3.4, in `xcom_v1`, to the try that owns it.
_OLD_KEY = ("dag_id", "task_id", "run_id", "map_index")


class Airflow34Database(AirflowDatabase):
    """The queries on the database of Airflow 3.4."""

    def dags(self) -> list[Row]:
        """Return all DAGs. One that is draining counts as paused, since it may get no more runs."""
        is_paused = sa.or_(self._column("dag", "is_paused"), self._column("dag", "is_draining")).label("is_paused")
        return self._all(self._select("dag", "dag_id", "fileloc", "next_dagrun", "is_stale").add_columns(is_paused))

    def tasks(self, runs: Collection[int]) -> list[Row]:
        task, note = self._table("task_instance"), self._table("task_instance_note")
        new, old, owner = map(self._table, ("xcom_v2", "xcom_v1", "legacy_task_data_owner"))
        query = self._select_indexed(runs, *TRY_COLUMNS, "max_tries", "operator", "next_method", "rendered_map_index")
        query = query.outerjoin(note, note.c.ti_id == task.c.id)
        query = query.outerjoin(new, (new.c.task_instance_id == task.c.id) & (new.c.key == RETURN_KEY))
        query = query.outerjoin(owner, owner.c.task_instance_id == task.c.id)
        query = query.outerjoin(old, _equal(old, owner, _OLD_KEY) & (old.c.key == RETURN_KEY))
        length = sa.func.coalesce(new.c.mapped_length, old.c.mapped_length)
        return self._all(query.add_columns(note.c.content.label("note"), length.label("length")))

    def earlier_tries(self, runs: Collection[int]) -> list[Row]:
        task = self._table("task_instance")
        earlier = task.alias("earlier")
        query = self._select_indexed(runs)
        query = query.join(earlier, _equal(earlier, task, _INSTANCE_KEY) & earlier.c.working_set.is_(None))
        return self._all(query.add_columns(*(earlier.c[name] for name in TRY_COLUMNS)))

    def left_out(self, runs: Collection[int]) -> dict[str, int]:
        task, xcom = self._table("task_instance"), self._table("xcom_v2")
        current = task.alias("current_try")
        earlier = self._select_tries(runs).with_only_columns(sa.func.count()).where(task.c.working_set.is_(None))
        is_kept = sa.exists().where(_equal(current, task, _INSTANCE_KEY), current.c.working_set.is_not(None))
        queries = {
            "tries of loop iterations and map indexes that a clear has replaced": earlier.where(~is_kept),
            "XComs of earlier tries": earlier.join(xcom, xcom.c.task_instance_id == task.c.id),
        }
        return {what: self._all(query)[0][0] for what, query in queries.items()}

    def xcoms(self, runs: Collection[int]) -> Iterator[Row]:
        task = self._table("task_instance")
        new, old, owner = map(self._table, ("xcom_v2", "xcom_v1", "legacy_task_data_owner"))

        def values_in(table: sa.TableClause) -> sa.Select[Any]:
            query = self._select_indexed(runs)
            run, map_index = query.selected_columns
            key = run.label("dag_run_id"), task.c.task_id, map_index, table.c.key
            return query.with_only_columns(*key, table.c.timestamp, table.c.value)

        yield from self._stream(values_in(new).join(new, new.c.task_instance_id == task.c.id), 50)
        is_replaced = sa.exists().where(new.c.task_instance_id == task.c.id, new.c.key == old.c.key)
        query = values_in(old).join(owner, owner.c.task_instance_id == task.c.id)
        yield from self._stream(query.join(old, _equal(old, owner, _OLD_KEY)).where(~is_replaced), 50)

    def task_states(self) -> list[Row]:
        task, state = self._table("task_instance"), self._table("task_state_store")
        query = self._select(
            "task_state_store", "dag_id", "task_id", "run_id", "key", "value", "updated_at", "expires_at"
        )
        query = query.join(task, _equal(task, state, _INSTANCE_KEY) & task.c.working_set.is_not(None))
        query, index = self._with_stored_index(query, sa.select(task.c.region_id))
        return self._all(query.add_columns(index.label("map_index")))

    def event_pages(self) -> Iterator[list[Row]]:
        task, event = self._table("task_instance"), self._table("asset_event")
        source = ("source_dag_id", "source_run_id", "source_task_id")
        query = self._select("asset_event", "id", "asset_id", "extra", "timestamp", "partition_key", *source)
        query = query.outerjoin(task, task.c.id == event.c.source_task_instance_id)
        query, index = self._with_stored_index(query, sa.select(task.c.region_id))
        map_index = sa.func.coalesce(index, event.c.source_map_index).label("source_map_index")
        return self._pages(query.add_columns(map_index), event.c.id)

    def _select_tries(self, runs: Collection[int]) -> sa.Select[Any]:
        return super()._select_instances(runs)

    def _select_instances(self, runs: Collection[int]) -> sa.Select[Any]:
        return self._select_tries(runs).where(self._column("task_instance", "working_set").is_not(None))

    def _select_indexed(self, runs: Collection[int], *names: str) -> sa.Select[Any]:
        """Select the run, the stored index and some columns of the latest try of each task instance of some runs."""
        regions = self._select_tries(runs).with_only_columns(self._column("task_instance", "region_id"))
        query, index = self._with_stored_index(self._select_instances(runs), regions)
        return query.add_columns(index.label("map_index"), *self._select("task_instance", *names).selected_columns)

    def _with_stored_index(
        self, query: sa.Select[Any], regions: sa.Select[Any]
    ) -> tuple[sa.Select[Any], sa.ColumnElement[Any]]:
        """Join the regions of a query's task instances, and return it with the expression for their stored index.

        `regions` selects the regions of at least those instances. A region is a loop if it has a gate.
        """
        task, region = self._table("task_instance"), self._table("dynamic_region")
        loops = regions.where(self._column("task_instance", "operator") == GATE_OPERATOR).correlate(None)
        index, first_iteration = sa.cast(task.c.region_index, sa.BigInteger), Position(1).stored_index
        iteration = sa.cast(region.c.parent_region_index, sa.BigInteger)
        stored_index = sa.case(
            (iteration.is_not(None), iteration * first_iteration + index + 1),
            (task.c.region_id.in_(loops), index * first_iteration),
            else_=index,
        )
        return query.outerjoin(region, region.c.id == task.c.region_id), stored_index


def _equal(one: sa.FromClause, other: sa.FromClause, names: Collection[str]) -> sa.ColumnElement[bool]:
    return sa.and_(*(one.c[name] == other.c[name] for name in names))
