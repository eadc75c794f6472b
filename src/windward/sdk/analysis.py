"""Inspect a DAG for arguments that have no effect, and for what it references outside itself."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from windward.model.assets import format_expression
from windward.model.errors import suggestion
from windward.model.nodes import ExecutorName
from windward.model.spec import DEFAULT_POOL, ExternalReference
from windward.sdk import dates, runtime
from windward.sdk.arguments import as_list, plain_str
from windward.sdk.assets import AssetAlias
from windward.sdk.definitions import strategies
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.executor_config import EXECUTOR_CONFIG_KEYS
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.execution import templates
from windward.sdk.timetables import PartitionedAssetTimetable

#: A Variable or connection in a template. `var.value.get(...)` is left out, since it can have a default.
_TEMPLATE_REFERENCE = re.compile(r"\{\{-?\s*(var\.value|var\.json|conn)\.(?!get\b)(\w+)")
_DAG_ID_ARGUMENTS: dict[str, Any] = {"external_dag_id": "watches", "trigger_dag_id": "triggers"}
_TASK_ID_ARGUMENTS = ("external_task_id", "external_task_ids", "external_task_group_id")


def ignored_argument_warnings(dag: DAG) -> Iterator[str]:
    """Yield a warning, with its line, for each argument that is accepted but has no effect."""
    if task := next((task for task in dag.tasks if task.resources), None):
        yield f"line {task.defined_at.line}: resources has no effect: tasks are not limited in CPU or memory"
    task = next((task for task in dag.tasks if task.sla), None)
    if task and not dag.dialect.rules.checks_slas:
        yield f"line {task.defined_at.line}: sla has no effect in Airflow 3: give the DAG a deadline instead"
    yield from _asset_warnings(dag)
    yield from _weight_warnings(dag)
    yield from _executor_warnings(dag)
    yield from _default_args_warnings(dag)
    for task in dag.tasks:
        for outlet in task.outlets:
            if isinstance(outlet, str):
                yield f"line {task.defined_at.line}: the outlet {outlet!r} is text, and emits nothing: make it an asset"


def executor_of(task: BaseOperator) -> ExecutorName:
    """Return the executor that would run a task."""
    return runtime.settings().executors.of_task(task.executor and plain_str(task.executor), task.queue)


def external_references(tasks: list[BaseOperator]) -> tuple[ExternalReference, ...]:
    """Return each task's references to other DAGs, and the first use of each connection, Variable, pool and alias."""
    found: dict[tuple[str, ...], ExternalReference] = {}
    for task in tasks:
        for reference in _task_references(task):
            if "{{" not in reference.name and reference.name.isprintable():
                task_id = reference.task_id if reference.kind in _DAG_ID_ARGUMENTS.values() else ""
                located = replace(reference, path=task.defined_at.path, line=task.defined_at.line)
                found.setdefault((reference.kind, reference.name, task_id), located)
    return tuple(found.values())


def _asset_warnings(dag: DAG) -> Iterator[str]:
    for asset in dict.fromkeys(asset for asset in dag.all_assets if asset.access_control.restricts):
        yield (
            f"line {dag.defined_at.line}: the access_control of asset {asset.name!r} has no effect: "
            "there are no teams, so its events reach every consumer"
        )
    timetable = dag.timetable
    if isinstance(timetable, PartitionedAssetTimetable):
        for given in timetable.partition_mapper_config:
            if not timetable.matching_condition_keys(given):
                yield (
                    f"line {dag.defined_at.line}: the mapper for {format_expression(given.condition())} has no effect: "
                    "name the asset as assets= does"
                )


def _weight_warnings(dag: DAG) -> Iterator[str]:
    for task in dag.tasks:
        try:
            strategies.custom_weights(task)
        except strategies.WeightNeedsRun as attribute:
            yield (
                f"line {task.defined_at.line}: weight_rule has no effect: it is asked before there is a run, so it "
                f"cannot read ti.{attribute}. priority_weight counts instead"
            )
            return


def _executor_warnings(dag: DAG) -> Iterator[str]:
    settings = runtime.settings()
    first_lines: dict[str, int] = {}
    for task in dag.tasks:
        executor, line = executor_of(task), task.defined_at.line
        if task.executor and not settings.executors.named(plain_str(task.executor)):
            first_lines.setdefault(f"{task.executor} is not in [core] executor, so only a test can run this DAG", line)
        if task.executor_config and executor is not ExecutorName.KUBERNETES:
            first_lines.setdefault("executor_config has no effect: only KubernetesExecutor reads it", line)
        elif task.executor_config:
            for key in map(str, task.executor_config):
                if key not in EXECUTOR_CONFIG_KEYS:
                    fix = suggestion(key, EXECUTOR_CONFIG_KEYS, "Put it in a pod_override.")
                    first_lines.setdefault(f"{key!r} of executor_config has no effect. {fix}", line)
        if task.queue != settings.operators.default_queue and executor is ExecutorName.LOCAL:
            first_lines.setdefault("queue has no effect: the task runs on the server's machine", line)
    return (f"line {line}: {text}" for text, line in first_lines.items())


def _default_args_warnings(dag: DAG) -> Iterator[str]:
    accepted = set[str]().union(*map(argument_names, {task.operator_class for task in dag.tasks}))
    for name in dag.default_args:
        if accepted and name not in accepted and name != "provide_context":
            belongs_to_dag = name in argument_names(DAG) or name == "schedule_interval"
            fix = "Give it to the DAG itself." if belongs_to_dag else suggestion(str(name), accepted)
            yield f"line {dag.defined_at.line}: no task takes {name!r} of default_args. {fix}".removesuffix(". ")


def _task_references(task: BaseOperator) -> Iterator[ExternalReference]:
    task_id = str(task.task_id)
    if task.pool != DEFAULT_POOL:
        yield ExternalReference("pool", str(task.pool), task_id)
    for outlet in task.outlets:
        if isinstance(outlet, AssetAlias):
            yield ExternalReference("alias", str(outlet.name), task_id)
    arguments = task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)
    for name, value in arguments.items():
        # Hooks often work without their default connection.
        if name.endswith("conn_id") and isinstance(value, str) and not value.endswith("_default"):
            yield ExternalReference("connection", str(value), task_id)
    if task.task_type != "ExternalTaskMarker":
        yield from _dag_references(task)
    for field in templates.field_names(task.template_fields):
        for text in _strings_in(getattr(task, field)):
            for source, name in _TEMPLATE_REFERENCE.findall(text):
                yield ExternalReference("connection" if source == "conn" else "Variable", name, task_id)


def _dag_references(task: BaseOperator) -> Iterator[ExternalReference]:
    """Yield a reference for each DAG that the task waits for or triggers."""
    if isinstance(task, MappedOperator):
        argument_sets = task.known_arguments()
    elif vars(task).keys().isdisjoint(_DAG_ID_ARGUMENTS):
        return
    else:
        argument_sets = [{name: [vars(task).get(name)] for name in (*_DAG_ID_ARGUMENTS, *_TASK_ID_ARGUMENTS)}]
    targets: dict[tuple[Any, str], set[str]] = {}
    for arguments in argument_sets:
        values = [value for name in _TASK_ID_ARGUMENTS for value in arguments.get(name, ())]
        task_ids = {str(text) for value in values for text in _strings_in(value) if text.isprintable()}
        for name, kind in _DAG_ID_ARGUMENTS.items():
            for dag_id in _strings_in(arguments.get(name)):
                targets.setdefault((kind, str(dag_id)), set()).update(task_ids)
    for (kind, dag_id), task_ids in targets.items():
        yield ExternalReference(kind, dag_id, str(task.task_id), tuple(sorted(task_ids)), _execution_delta(task))


def _execution_delta(task: BaseOperator) -> timedelta | None:
    """Return an ExternalTaskSensor's fixed `execution_delta`. None for a subclass, which may compute its own dates."""
    is_plain_sensor = task.task_type == "ExternalTaskSensor" and not isinstance(task, MappedOperator)
    if not is_plain_sensor or vars(task).get("execution_date_fn"):
        return None
    delta = vars(task).get("execution_delta") or timedelta()
    return dates.to_timedelta(delta) if isinstance(delta, timedelta) else None


def _strings_in(value: Any) -> list[str]:
    return [item for item in as_list([*value.values()] if isinstance(value, dict) else value) if isinstance(item, str)]
