"""The part of the DAG class that reads and changes what the server has stored: its runs and its pause flag."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any, NoReturn

from windward.model.errors import WindwardError
from windward.protocol.task_api import GetDagOutline
from windward.sdk import dates, runtime
from windward.sdk.execution import history
from windward.sdk.execution.instances import DagRun, TaskInstance


class HistoryMixin:
    """A DAG's stored runs and task instances. Each method asks the server, and ignores its `session`."""

    dag_id: str

    def get_dagrun(
        self, execution_date: datetime | None = None, run_id: str | None = None, session: Any = None
    ) -> DagRun | None:
        return next((DagRun(run, self) for run in history.find_runs(self.dag_id, run_id, execution_date, last=1)), None)

    def get_last_dagrun(self, session: Any = None, include_externally_triggered: bool = False) -> DagRun | None:
        kinds = None if include_externally_triggered else ["scheduled", "asset_triggered"]
        return next((DagRun(run, self) for run in history.find_runs(self.dag_id, run_types=kinds, last=1)), None)

    def get_active_runs(self) -> list[datetime | None]:
        return [run.logical_date for run in history.find_runs(self.dag_id, states="running")]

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
