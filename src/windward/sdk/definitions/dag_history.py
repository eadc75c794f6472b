"""The part of the DAG class that reads and changes what the server has stored: its runs and its pause flag."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any, NoReturn

from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.states import TaskState
from windward.protocol.commands import MarkTaskInstances
from windward.protocol.task_api import GetDagOutline
from windward.sdk import dates, runtime
from windward.sdk.exceptions import DagRunNotFound
from windward.sdk.execution import history
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.task_instance import TaskInstance


class HistoryMixin:
    """A DAG's stored runs and task instances. Each method asks the server, and ignores its `session`."""

    dag_id: str
    task_group_dict: dict[str, Any]

    @property
    def max_active_tasks(self) -> int:
        raise NotImplementedError

    @staticmethod
    def fetch_dagrun(
        dag_id: str, execution_date: datetime | None = None, run_id: str | None = None, session: Any = None
    ) -> DagRun | None:
        return next(map(DagRun, history.find_runs(dag_id, run_id, execution_date, last=1)), None)

    def get_dagrun(
        self, execution_date: datetime | None = None, run_id: str | None = None, session: Any = None
    ) -> DagRun | None:
        return next((DagRun(run, self) for run in history.find_runs(self.dag_id, run_id, execution_date, last=1)), None)

    def get_last_dagrun(self, session: Any = None, include_externally_triggered: bool = False) -> DagRun | None:
        kinds = None if include_externally_triggered else ["scheduled", "asset_triggered"]
        return next((DagRun(run, self) for run in history.find_runs(self.dag_id, run_types=kinds, last=1)), None)

    def get_active_runs(self) -> list[datetime | None]:
        return [run.logical_date for run in history.find_runs(self.dag_id, states="running")]

    def get_num_active_runs(
        self, external_trigger: bool | None = None, only_running: bool = True, session: Any = None
    ) -> int:
        runs = history.find_runs(self.dag_id, states="running" if only_running else ["running", "queued"])
        return sum(external_trigger in (None, run.is_externally_triggered) for run in runs)

    def has_dag_runs(self, session: Any = None, include_externally_triggered: bool = True) -> bool:
        return self.get_last_dagrun(include_externally_triggered=include_externally_triggered) is not None

    def get_dagruns_between(self, start_date: datetime, end_date: datetime, session: Any = None) -> list[DagRun]:
        return [DagRun(run, self) for run in history.find_runs(self.dag_id, start=start_date, end=end_date)]

    def get_latest_execution_date(self, session: Any = None) -> datetime | None:
        latest = self.get_last_dagrun(include_externally_triggered=True)
        return latest.logical_date if latest else None

    latest_execution_date = property(get_latest_execution_date)

    @staticmethod
    def get_num_task_instances(
        dag_id: str, run_id: str | None = None, task_ids: Any = None, states: Any = None, session: Any = None
    ) -> int:
        return len(history.find_tasks(history.runs_query(dag_id, run_id), task_ids or None, states=states))

    def get_concurrency_reached(self, session: Any = None) -> bool:
        """Return whether the DAG has `max_active_tasks` running tasks."""
        active_runs = history.runs_query(self.dag_id, states="running")
        return len(history.find_tasks(active_runs, states="running")) >= self.max_active_tasks

    concurrency_reached = property(get_concurrency_reached)

    def get_task_instances_before(self, base_date: datetime, num: int, *, session: Any = None) -> list[TaskInstance]:
        """Return the task instances of the last `num` runs with a logical date up to `base_date`."""
        found = history.find_runs(self.dag_id, end=base_date, last=num)
        return [task for run in found for task in DagRun(run, self).get_task_instances()]

    def get_task_instances(
        self,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        state: Any = None,
        session: Any = None,
    ) -> list[TaskInstance]:
        """Return the task instances of the runs with a logical date in the range, by default the last 30 days."""
        found = history.find_runs(self.dag_id, start=start_date or dates.utcnow() - timedelta(days=30), end=end_date)
        return [task for run in found for task in DagRun(run, self).get_task_instances(state)]

    def set_task_instance_state(
        self, *, task_id: str, map_indexes: Collection[int] | None = None, **options: Any
    ) -> list[TaskInstance]:
        """Mark a task in one run with a state, and return the instances that changed. See `_mark` for the options."""
        if map_indexes is None:
            return self._mark([(task_id, None)], **options)
        return self._mark([(task_id, index) for index in map_indexes], **options)

    def set_task_group_state(self, *, group_id: str, **options: Any) -> list[TaskInstance]:
        """Mark every task of a group, as `set_task_instance_state` marks one."""
        if group_id not in self.task_group_dict:
            raise ValueError(f"DAG {self.dag_id!r} has no task group {group_id!r}.")
        return self._mark([(task.task_id, None) for task in self.task_group_dict[group_id]], **options)

    def _mark(
        self,
        tasks: list[tuple[str, int | None]],
        *,
        state: str,
        execution_date: datetime | None = None,
        run_id: str | None = None,
        upstream: bool = False,
        downstream: bool = False,
        future: bool = False,
        past: bool = False,
        commit: bool = True,
        session: Any = None,
    ) -> list[TaskInstance]:
        if bool(execution_date) == bool(run_id):
            raise ValueError("Name the run with either execution_date or run_id.")
        if not commit:
            raise WindwardError("commit=False is not supported. Preview the change with `windward tasks mark`.")
        run = self.get_dagrun(execution_date, run_id)
        if run is None:
            raise DagRunNotFound(f"DAG {self.dag_id!r} has no run for {run_id or execution_date}.")
        selection = Selection(
            dag_id=self.dag_id,
            run_ids=[run.run_id],
            tasks=tasks,
            upstream=upstream,
            downstream=downstream,
            future=future,
            past=past,
        )
        changed = []
        for planned in runtime.ask(MarkTaskInstances(selection, TaskState(state))).runs:
            marked = {(task.task_id, task.map_index) for task in planned.tasks}
            for found in history.find_runs(self.dag_id, planned.run_id):
                instances = DagRun(found, self).get_task_instances()
                changed += [ti for ti in instances if (ti.task_id, ti.stored_index) in marked]
        return changed

    def clear(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WindwardError(
            "dag.clear() is not supported. Use `windward tasks clear`, or set_state(None) on a task instance."
        )

    def create_dagrun(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WindwardError(
            "dag.create_dagrun() is not supported. In a test use dag.test(), and in a DAG TriggerDagRunOperator."
        )

    def get_is_paused(self, session: Any = None) -> bool | None:
        outline = runtime.ask(GetDagOutline(self.dag_id))
        return outline.paused if outline else None

    is_paused = property(get_is_paused)

    def get_is_active(self, session: Any = None) -> bool:
        """Return whether the server knows the DAG, and a file still defines it."""
        return runtime.ask(GetDagOutline(self.dag_id)) is not None
