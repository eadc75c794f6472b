"""A DAG that is rebuilt from its stored spec, for user code that must not execute the DAG's file.

Like Airflow's serialized DAGs, it has the tasks, edges and settings, and none of the operators' own code or arguments.
"""

import functools
from typing import Any

from msgspec import msgpack

from windward.model.dialects import Dialect
from windward.model.schedules import Schedule
from windward.model.spec import DagSpec, TaskSpec
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import GetStoredDag, StoredDag
from windward.sdk import runtime
from windward.sdk.assets import Asset
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.params import Param
from windward.sdk.definitions.task_group import TaskGroup
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.parse_context import NOTSET
from windward.sdk.timetables import BuiltInTimetable


class StoredDagRun(DagRun):
    """A run whose `dag` is rebuilt when it is first used."""

    def __init__(self, info: RunInfo) -> None:
        super().__init__(info)
        del self.dag

    @functools.cached_property
    def dag(self) -> DAG | None:
        stored = runtime.ask(GetStoredDag(self.dag_id, self.run_id))
        return _cached_dag(msgpack.encode(stored)) if stored else None


@functools.lru_cache(maxsize=32)
def _cached_dag(stored: bytes) -> DAG:
    """Return the DAG for an encoded `StoredDag`. Events share it until the DAG changes, as in Airflow's scheduler."""
    return rebuild_dag(msgpack.decode(stored, type=StoredDag))


class _StoredTimetable(BuiltInTimetable):
    def __init__(self, schedule: Schedule) -> None:
        self._stored = schedule

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return self._stored


def rebuild_dag(stored: StoredDag) -> DAG:
    """Return a DAG with the stored settings, task groups, tasks and edges."""
    spec, graph = stored.spec, stored.graph
    dag = DAG(
        spec.dag_id,
        description=spec.description,
        schedule=None,
        start_date=spec.timing.start,
        end_date=spec.timing.end,
        catchup=spec.timing.catchup,
        params={
            name: Param(param.default if param.has_default else NOTSET, param.description, schema=param.schema)
            for name, param in spec.params.items()
        },
        max_active_runs=spec.max_active_runs,
        max_active_tasks=spec.max_active_tasks or NOTSET,
        dagrun_timeout=graph.run_timeout,
        dag_display_name=spec.display_name,
        doc_md=spec.doc,
        tags=spec.tags,
        owner_links=spec.owner_links,
    )
    dag.fileloc, dag.dialect, dag.schedule = stored.path, spec.dialect, _StoredTimetable(spec.timing.schedule)
    groups: dict[str | None, TaskGroup] = {None: dag.task_group}
    parents = {group.group_id: group.parent for group in graph.groups}
    for group in sorted(graph.groups, key=lambda group: _depth(group.group_id, parents)):
        parent, own_id = groups[group.parent], group.group_id.rpartition(".")[2]
        parent.prefix_group_id = own_id != group.group_id
        groups[group.group_id] = TaskGroup(
            own_id,
            prefix_group_id=False,
            parent_group=parent,
            dag=dag,
            tooltip=group.tooltip,
            group_display_name=group.label,
        )
        parent.prefix_group_id = False  # The tasks are given their full ids.
    for task in graph.tasks:
        operator = _rebuild_task(task, spec, groups[task.group])
        operator.set_upstream([dag.task_dict[task_id] for task_id in task.upstream])
    dag.default_args = dict(spec.default_args)  # Last, since the tasks have their values already.
    return dag


def _depth(group_id: str, parents: dict[str, str | None]) -> int:
    parent = parents[group_id]
    return 0 if parent is None else 1 + _depth(parent, parents)


def _rebuild_task(task: TaskSpec, spec: DagSpec, group: TaskGroup) -> BaseOperator:
    operator_class = _operator_class(task.operator, spec.operator_classes.get(task.operator, task.operator))
    operator = operator_class(
        task_id=task.task_id,
        dag=group.dag,
        task_group=group,
        task_display_name=task.display_name,
        owner=task.owner,
        doc_md=task.doc,
        trigger_rule=task.trigger_rule,
        depends_on_past=task.depends_on_past,
        wait_for_downstream=task.wait_for_downstream,
        retries=task.retries,
        retry_delay=task.retry_delay,
        execution_timeout=task.timeout,
        pool=task.pool,
        pool_slots=task.pool_slots,
        priority_weight=task.priority_weight,
        queue=task.queue,
        executor_config=task.executor_config,
        inlets=[Asset(asset.name, asset.uri) for asset in task.inlets],
        outlets=[Asset(asset.name, asset.uri) for asset in task.outlets],
    )
    vars(operator).update(is_setup=task.is_setup, is_teardown=task.is_teardown)
    operator.inherits_from_empty_operator = task.is_noop
    return operator


@functools.cache
def _operator_class(operator_name: str, class_path: str) -> type[BaseOperator]:
    """Return a class that has an operator's names, and none of its code."""
    module, _, name = class_path.rpartition(".")
    members: dict[str, Any] = {"__module__": module, "custom_operator_name": operator_name}
    return type(name, (BaseOperator,), members | {"inherits_from_empty_operator": False})
