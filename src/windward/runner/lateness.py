"""Callbacks for work that is late: a missed SLA, or a deadline that has passed."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from windward.compat.refused import Session
from windward.protocol.jobs import RunCallback
from windward.sdk import dates
from windward.sdk.calling import completed, determine_kwargs
from windward.sdk.context import Context
from windward.sdk.dag import DAG
from windward.sdk.deadlines import BaseDeadlineReference
from windward.sdk.instances import DagRun
from windward.sdk.notifiers import BaseNotifier


@dataclass
class SlaMiss:
    dag_id: str
    task_id: str
    execution_date: datetime | None
    timestamp: datetime


def sla_arguments(job: RunCallback, dag: DAG, run: DagRun) -> tuple[DAG, str, str, list[SlaMiss], list[Any]]:
    """The DAG, the late tasks and the tasks that hold them up as text, and then both as objects."""
    misses = [SlaMiss(dag.dag_id, task_id, run.logical_date, dates.utcnow()) for task_id in job.late]
    concerned = {each for name in job.late if name in dag.task_dict for each in _with_upstream(dag, name)}
    blocking = [
        ti for ti in run.get_task_instances() if ti.task_id in concerned and ti.state not in ("success", "skipped")
    ]
    date = run.logical_date and run.logical_date.isoformat()
    late_text, blocking_text = ("\n".join(f"{each.task_id} on {date}" for each in some) for some in (misses, blocking))
    return dag, late_text, blocking_text, misses, blocking


def deadline_times(job: RunCallback, dag: DAG) -> Iterator[tuple[str, datetime]]:
    for position, alert in enumerate(dag.deadline):
        name, question = alert.names(position)
        if question in job.late and isinstance(reference := alert.reference, BaseDeadlineReference):
            about = {"session": Session(), "dag_id": job.run.dag_id, "run_id": job.run.run_id}
            if since := reference._evaluate_with(**determine_kwargs(reference._evaluate_with, (), about)):
                yield name, dates.plain(since) + alert.allowed


def call_deadline(job: RunCallback, dag: DAG, run: DagRun) -> None:
    for position, alert in enumerate(dag.deadline):
        if alert.names(position)[0] in job.late:
            about = msgspec.to_builtins(job.run, builtin_types=[bytes]) | {"dag_run_id": run.run_id, "conf": run.conf}
            context = Context(dag_run=about, deadline={"name": alert.name, "deadline_time": dates.utcnow().isoformat()})
            function, given = alert.callback.function, alert.callback.kwargs or {}
            if inspect.isclass(function) and issubclass(function, BaseNotifier):
                function(**given)(context)
            else:
                completed(function(**given | determine_kwargs(function, (), {"context": context})), context)


def _with_upstream(dag: DAG, task_id: str) -> set[str]:
    return {task_id, *dag.task_dict[task_id].get_flat_relative_ids(upstream=True)}
