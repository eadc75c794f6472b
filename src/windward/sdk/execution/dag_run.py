"""`DagRun`: the `dag_run` that user code gets."""

from __future__ import annotations

import json
import pkgutil
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from enum import Enum
from functools import cached_property
from typing import Any

from windward.model.actors import trigger_source
from windward.model.plans import Selection
from windward.model.records import UNMAPPED
from windward.model.states import RunState, RunType, TaskState
from windward.protocol.commands import MarkRuns
from windward.protocol.jobs import RunInfo
from windward.sdk import parse_context, runtime
from windward.sdk.execution import history
from windward.sdk.execution.base_model import Model
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.logs import register_secrets


class DagRunType(str, Enum):  # noqa: UP042
    """How a run was created, with Airflow's values."""

    SCHEDULED = "scheduled"
    MANUAL = "manual"
    BACKFILL_JOB = "backfill"
    OPERATOR_TRIGGERED = "operator_triggered"
    ASSET_TRIGGERED = "asset_triggered"
    DATASET_TRIGGERED = "dataset_triggered"

    def __str__(self) -> str:
        return self.value if parse_context.dialect().rules.legacy_context else super().__str__()


class DagRunTriggeredByType(Enum):
    """What has triggered a run, with Airflow's values."""

    CLI = "cli"
    OPERATOR = "operator"
    REST_API = "rest_api"
    UI = "ui"
    TEST = "test"
    TIMETABLE = "timetable"
    ASSET = "asset"
    BACKFILL = "backfill"


class DagRun(Model):
    """A run of a DAG, as user code sees it."""

    _dumped_fields = (
        *("dag_id", "run_id", "logical_date", "data_interval_start", "data_interval_end", "run_after", "start_date"),
        *("end_date", "run_type", "state", "conf", "triggering_user_name", "partition_key", "partition_date", "note"),
    )
    #: There are no teams.
    team_name = None

    def __init__(self, info: RunInfo, dag: Any = None) -> None:
        rules = info.dialect.rules
        kind = f"{rules.asset_term}_triggered" if info.run_type is RunType.ASSET_TRIGGERED else info.run_type.value
        self.info = info
        self.id = info.id
        self.dag = dag
        self.dag_id = info.dag_id
        self.run_id = info.run_id
        self.run_type = kind if rules.legacy_context else DagRunType(kind)
        self.state = info.state
        self.conf: dict[str, Any] = json.loads(info.conf)
        register_secrets(info.secrets)
        self.logical_date = info.logical_date
        self.data_interval_start = info.interval_start
        self.data_interval_end = info.interval_end
        self.run_after = info.run_after
        self.partition_key = info.partition_key
        self.partition_date = info.partition_date
        if rules.legacy_context:
            # Airflow counts a SubDAG's run as triggered by its parent's task.
            by_parent_task = bool(dag and dag.parent_dag) and info.run_type is not RunType.BACKFILL
            self.execution_date = info.logical_date
            self.external_trigger = info.is_externally_triggered or by_parent_task
        self.note, self.triggering_user_name = info.note, info.triggered_by
        self.clear_number = info.clear_number
        self.queued_at = info.queued_at
        self.start_date = info.started_at
        self.end_date = info.ended_at

    @classmethod
    def find(
        cls,
        dag_id: Any = None,
        run_id: Any = None,
        execution_date: Any = None,
        state: str | None = None,
        external_trigger: bool | None = None,
        no_backfills: bool = False,
        run_type: str | None = None,
        session: Any = None,
        execution_start_date: datetime | None = None,
        execution_end_date: datetime | None = None,
        *,
        logical_date: Any = None,
        logical_start_date: datetime | None = None,
        logical_end_date: datetime | None = None,
    ) -> list[DagRun]:
        """Return the runs that match all the given filters, oldest first."""
        start, end = execution_start_date or logical_start_date, execution_end_date or logical_end_date
        found = history.find_runs(dag_id, run_id, execution_date or logical_date, state, run_type, start=start, end=end)
        runs = [run for run in map(cls, found) if external_trigger in (None, run.info.is_externally_triggered)]
        return [run for run in runs if not (no_backfills and run.run_type == "backfill")]

    @property
    def triggered_by(self) -> DagRunTriggeredByType | None:
        source = trigger_source(self.info.run_type, self.info.triggered_by)
        return DagRunTriggeredByType(source) if source else None

    @classmethod
    def fetch_task_instances(
        cls, dag_id: str, run_id: str, task_ids: Any = None, state: Any = None, session: Any = None
    ) -> list[TaskInstance]:
        """Return the task instances of a run, or those that have these task ids and states."""
        found = history.find_tasks(history.runs_query(dag_id, run_id), task_ids=task_ids, states=state)
        return [TaskInstance(info, cls(run)) for run, info in found]

    @staticmethod
    def _get_partial_task_ids(dag: Any) -> None:
        """Return None, which stands for all tasks. The OpenLineage provider asks whether a DAG is a subset."""

    @classmethod
    def find_duplicate(cls, dag_id: str, run_id: str, execution_date: datetime, session: Any = None) -> DagRun | None:
        """Return the DAG's run that has this id or this logical date."""
        return next(iter(cls.find(dag_id, run_id)), None) or cls.get_run(session, dag_id, execution_date)

    @classmethod
    def get_run(cls, session: Any, dag_id: str, execution_date: datetime) -> DagRun | None:
        return next(iter(cls.find(dag_id, execution_date=execution_date)), None)

    @classmethod
    def active_runs_of_dags(
        cls, dag_ids: Iterable[str] | None = None, only_running: bool = False, session: Any = None
    ) -> dict[str, int]:
        """Return the number of active runs of each DAG that has any."""
        states = ["running"] if only_running else ["running", "queued"]
        return Counter(run.dag_id for run in history.find_runs(dag_ids, states=states))

    @staticmethod
    def generate_run_id(run_type: str, execution_date: datetime) -> str:
        return f"{DagRunType(run_type).value}__{execution_date.isoformat()}"

    @staticmethod
    def fetch_task_instance(
        dag_id: str, dag_run_id: str, task_id: str, session: Any = None, map_index: int = UNMAPPED
    ) -> TaskInstance | None:
        runs = DagRun.find(dag_id, dag_run_id)
        return runs[0].get_task_instance(task_id, map_index=map_index) if runs else None

    @property
    def is_backfill(self) -> bool:
        return self.info.run_type is RunType.BACKFILL

    @property
    def stats_tags(self) -> dict[str, str]:
        return {"dag_id": self.dag_id, "run_type": str.__str__(self.run_type)}

    @cached_property
    def consumed_asset_events(self) -> list[Any]:
        """The asset events that triggered the run."""
        # By name, as that module imports this one.
        events = pkgutil.resolve_name("windward.sdk.execution.asset_events:TriggeringEvents")(self.info)
        return list(dict.fromkeys(event for key in events for event in events[key]))

    @property
    def consumed_dataset_events(self) -> list[Any]:
        return self.consumed_asset_events

    def get_task_instances(self, state: Any = None, session: Any = None) -> list[TaskInstance]:
        return self._find_instances(states=state)

    task_instances = property(get_task_instances)

    def get_task_instance(self, task_id: str, session: Any = None, *, map_index: int = UNMAPPED) -> TaskInstance | None:
        """Return one instance of a task. For a task in a loop, it is that of the latest iteration."""
        found = self._find_instances(task_ids=task_id, map_index=map_index)
        return max(found, key=lambda ti: (ti.state is not TaskState.REMOVED, ti.iteration), default=None)

    def get_previous_dagrun(self, *args: Any, state: str | None = None, **_: Any) -> DagRun | None:
        """Return the previous run, or the latest earlier one that has `state`. Airflow 2.11 passes the run first."""
        state = next((argument for argument in args if isinstance(argument, str)), state)
        return self._find_previous(self.logical_date, states=state)

    def get_previous_scheduled_dagrun(self, dag_run_id: int | None = None, session: Any = None) -> DagRun | None:
        """Return the latest earlier run that was not triggered manually."""
        return self._find_previous(self.logical_date, run_types=["scheduled", "backfill", "asset_triggered"])

    def refresh_from_db(self, session: Any = None) -> None:
        for info in history.find_runs(self.dag_id, self.run_id):
            vars(self).update(vars(DagRun(info, self.dag)))

    def _find_previous(self, before: datetime | None, **filters: Any) -> DagRun | None:
        """Return the DAG's latest matching run before a date, or else before this run's `run_after`."""
        earlier = history.find_runs(self.dag_id, before=before or self.run_after, last=1, **filters)
        return DagRun(earlier[0], self.dag) if earlier else None

    def _find_instances(self, **filters: Any) -> list[TaskInstance]:
        tasks = self.dag.task_dict if self.dag else {}
        found = history.find_tasks(history.runs_query(self.dag_id, self.run_id), **filters)
        return [TaskInstance(info, self, tasks.get(info.task_id)) for _, info in found]

    def set_state(self, state: str) -> None:
        runtime.ask(MarkRuns(Selection(dag_id=self.dag_id, run_ids=[self.run_id]), RunState(state)))
        self.state = RunState(state)

    def get_state(self) -> str:
        return self.state

    def get_dag(self) -> Any:
        return self.dag

    def __repr__(self) -> str:
        return f"<DagRun {self.dag_id} @ {self.logical_date}: {self.run_id}, state:{self.state}>"
