"""Triggers that wait for another DAG, for operators of the user's own. Our sensor has the scheduler wait instead."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from datetime import datetime
from typing import Any

from windward.model.waits import Sighting, Watching
from windward.protocol.requests import GetOutline, Look
from windward.sdk import dates, runtime
from windward.sdk.arguments import listed
from windward.sdk.history import find_runs
from windward.sdk.triggers import BaseTrigger, TriggerEvent

_MODULE = "airflow.providers.standard.triggers.external_task"


class WorkflowTrigger(BaseTrigger):
    """Fires with a `status` of success, failed or skipped. Acting on it, and on `soft_fail`, is left to the task."""

    def __init__(
        self,
        external_dag_id: str,
        run_ids: Collection[Any] | None = None,
        execution_dates: Collection[datetime] | None = None,
        logical_dates: Collection[datetime] | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        failed_states: Iterable[str] | None = None,
        skipped_states: Iterable[str] | None = None,
        allowed_states: Iterable[str] | None = None,
        poke_interval: float = 2.0,
        soft_fail: bool = False,
    ) -> None:
        self.external_dag_id = external_dag_id
        self.run_ids, self.logical_dates = _runs(self, run_ids, logical_dates or execution_dates)
        self.execution_dates = self.logical_dates
        self.external_task_ids = _texts(external_task_ids)
        self.external_task_group_id = external_task_group_id
        self.failed_states, self.skipped_states = _texts(failed_states), _texts(skipped_states)
        self.allowed_states = _texts(allowed_states or ["success"])
        self.poke_interval, self.soft_fail = poke_interval, soft_fail

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = (
            *("external_dag_id", "external_task_ids", "external_task_group_id", "run_ids", "logical_dates"),
            *("allowed_states", "failed_states", "skipped_states", "poke_interval", "soft_fail"),
        )
        return f"{_MODULE}.WorkflowTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not (sighting := self._look()):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent({"status": "success" if sighting is Sighting.ALLOWED else sighting.value})

    def _look(self) -> Sighting | None:
        dag_id, task_ids = str.__str__(self.external_dag_id), self.external_task_ids
        if group := self.external_task_group_id:
            outline = runtime.ask(GetOutline(dag_id))
            if not outline or not (task_ids := outline.groups.get(group, [])):
                return None
        watching = Watching(
            dag_id=dag_id,
            run_ids=tuple(self.run_ids or ()),
            logical_dates=tuple(map(dates.plain, self.logical_dates or ())),
            task_ids=tuple(task_ids),
            allowed=tuple(self.allowed_states),
            failed=tuple(self.failed_states),
            skipped=tuple(self.skipped_states),
        )
        return runtime.ask(Look(watching))


class DagStateTrigger(BaseTrigger):
    """Fires once each of the runs is in one of `states`."""

    def __init__(
        self,
        dag_id: str,
        states: Iterable[str],
        run_ids: Collection[Any] | None = None,
        execution_dates: Collection[datetime] | None = None,
        poll_interval: float = 5.0,
    ) -> None:
        self.dag_id, self.states, self.poll_interval = dag_id, _texts(states), poll_interval
        self.run_ids, self.execution_dates = _runs(self, run_ids, execution_dates)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ["dag_id", *["run_ids"] * bool(self.run_ids), "execution_dates", "states", "poll_interval"]
        return f"{_MODULE}.DagStateTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        wanted = len({*(self.run_ids or self.execution_dates or ())})
        while len(found := find_runs(self.dag_id, self.run_ids, self.execution_dates, self.states)) < wanted:
            await asyncio.sleep(self.poll_interval)
        classpath, arguments = self.serialize()
        if self.run_ids:  # Only Airflow 3 takes those, and it also tells each run's state.
            yield TriggerEvent([classpath, arguments | {run.run_id: run.state.value for run in found}])
        else:
            yield TriggerEvent((classpath, arguments))


def _texts(given: Any) -> list[str]:
    return [str.__str__(each or "none") for each in listed(given)]


def _runs(trigger: BaseTrigger, run_ids: Any, moments: Any) -> tuple[list[str] | None, list[datetime] | None]:
    """Airflow 2 takes dates in the place where Airflow 3 takes run ids."""
    if not (given := listed(run_ids) or listed(moments)):
        raise ValueError(f"{type(trigger).__name__} has no run to wait for. Give it run ids or dates.")
    return (None, given) if isinstance(given[0], datetime) else (_texts(given), None)
