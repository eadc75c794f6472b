"""Inspect a DAG for arguments that have no effect, and for what it references outside itself."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from windward.model.assets import format_expression
from windward.model.errors import suggestion
from windward.model.nodes import ExecutorName
from windward.model.spec import DEFAULT_POOL, ExternalReference
from windward.sdk import dates, runtime
from windward.sdk.arguments import plain_str
from windward.sdk.assets import Asset, AssetAlias
from windward.sdk.definitions import executor_config, strategies
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.execution import templates
from windward.sdk.timetables import PartitionedAssetTimetable


def ignored_argument_warnings(dag: DAG) -> Iterator[str]:
    if task := next((task for task in dag.tasks if task.resources), None):
        yield f"line {task.defined_at.line}: resources has no effect: tasks are not limited in CPU or memory"
    if not dag.dialect.rules.checks_slas and (task := next((task for task in dag.tasks if task.sla), None)):
        yield f"line {task.defined_at.line}: sla has no effect in Airflow 3: give the DAG a deadline instead"
    yield from _asset_warnings(dag)
    yield from _weight_warnings(dag)
    yield from _executor_warnings(dag)
    yield from _default_args_warnings(dag)
    yield from _outlet_warnings(dag)


def executor_of(task: BaseOperator) -> ExecutorName:
    return runtime.settings().executors.of_task(task.executor and plain_str(task.executor), task.queue)


def _asset_warnings(dag: DAG) -> Iterator[str]:
    used = (*dag.schedule_assets, *(each for task in dag.tasks for each in (*task.inlets, *task.outlets)))
    for asset in dict.fromkeys(each for each in used if isinstance(each, Asset) and each.access_control.restricts):
        yield (
            f"line {dag.defined_at.line}: the access_control of asset {asset.name!r} has no effect: "
            "there are no teams, so its events reach every consumer"
        )
    if isinstance(timetable := dag.timetable, PartitionedAssetTimetable):
        for given in timetable.partition_mapper_config:
            if not timetable.matching_condition_keys(given):
                yield (
                    f"line {dag.defined_at.line}: the mapper for {format_expression(given.condition())} has no effect: "
                    "name the asset as assets= does"
                )


def _weight_warnings(dag: DAG) -> Iterator[str]:
    for task in (task for task in dag.tasks if strategies.is_custom_weight_rule(task.weight_rule)):
        try:
            strategies.custom_weights(task)
        except strategies.WeightNeedsRun as attribute:
            yield (
                f"line {task.defined_at.line}: weight_rule has no effect: it is asked before there is a run, so it "
                f"cannot read ti.{attribute}. priority_weight counts instead"
            )
            return


def _executor_warnings(dag: DAG) -> Iterator[str]:
    settings, found = runtime.settings(), dict[str, int]()
    for task in dag.tasks:
        executor, line = executor_of(task), task.defined_at.line
        if task.executor and not settings.executors.named(plain_str(task.executor)):
            found.setdefault(f"{task.executor} is not in [core] executor, so only a test can run this DAG", line)
        if task.executor_config and executor is not ExecutorName.KUBERNETES:
            found.setdefault("executor_config has no effect: only KubernetesExecutor reads it", line)
        elif task.executor_config:
            for key in (str(each) for each in task.executor_config if each not in executor_config.EXECUTOR_CONFIG_KEYS):
                fix = suggestion(key, executor_config.EXECUTOR_CONFIG_KEYS, "Put it in a pod_override.")
                found.setdefault(f"{key!r} of executor_config has no effect. {fix}", line)
        if task.queue != settings.operators.default_queue and executor is ExecutorName.LOCAL:
            found.setdefault("queue has no effect: the task runs on the server's machine", line)
    return (f"line {line}: {text}" for text, line in found.items())


def _default_args_warnings(dag: DAG) -> Iterator[str]:
    taken = set[str]().union(*map(argument_names, {task.operator_class for task in dag.tasks}))
    for name in [each for each in dag.default_args if taken and each not in taken and each != "provide_context"]:
        of_dag = "Give it to the DAG itself." if name in argument_names(DAG) or name == "schedule_interval" else ""
        fix = of_dag or suggestion(str(name), taken)
        yield f"line {dag.defined_at.line}: no task takes {name!r} of default_args. {fix}".removesuffix(". ")


def _outlet_warnings(dag: DAG) -> Iterator[str]:
    for task in dag.tasks:
        for outlet in task.outlets:
            if isinstance(outlet, str):
                yield f"line {task.defined_at.line}: the outlet {outlet!r} is text, and emits nothing: make it an asset"


#: `var.value.get(...)` is left out, since it can have a default.
_IN_A_TEMPLATE = re.compile(r"\{\{-?\s*(var\.value|var\.json|conn)\.(?!get\b)(\w+)")
_OTHER_DAGS: dict[str, Any] = {"external_dag_id": "watches", "trigger_dag_id": "triggers"}
_TARGETS = ("external_task_id", "external_task_ids", "external_task_group_id")


def external_references(tasks: list[BaseOperator]) -> tuple[ExternalReference, ...]:
    """Each tie to another DAG, and the first task to name each connection, Variable, pool and alias."""
    found: dict[tuple[str, ...], ExternalReference] = {}
    for task in tasks:
        for each in (each for each in _of(task) if "{{" not in each.name and each.name.isprintable()):
            key = each.kind, each.name, each.task_id * (each.kind in _OTHER_DAGS.values())
            found.setdefault(key, replace(each, path=task.defined_at.path, line=task.defined_at.line))
    return tuple(found.values())


def _of(task: BaseOperator) -> Iterator[ExternalReference]:
    task_id = str(task.task_id)
    if task.pool != DEFAULT_POOL:
        yield ExternalReference("pool", str(task.pool), task_id)
    yield from (
        ExternalReference("alias", str(each.name), task_id) for each in task.outlets if isinstance(each, AssetAlias)
    )
    for name, value in (task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)).items():
        # Hooks often work without their default connection.
        if name.endswith("conn_id") and isinstance(value, str) and not value.endswith("_default"):
            yield ExternalReference("connection", str(value), task_id)
    yield from _ties(task) if task.task_type != "ExternalTaskMarker" else ()
    for field in templates.field_names(task.template_fields):
        for source, name in (each for text in _texts(getattr(task, field)) for each in _IN_A_TEMPLATE.findall(text)):
            yield ExternalReference("connection" if source == "conn" else "Variable", name, task_id)


def _ties(task: BaseOperator) -> Iterator[ExternalReference]:
    targets: dict[tuple[Any, str], list[str]] = {}
    for given in task.known_arguments() if isinstance(task, MappedOperator) else [_listed(vars(task))]:
        named = [str(each) for name in _TARGETS for value in given.get(name, ()) for each in _texts(value)]
        for name, kind in _OTHER_DAGS.items():
            for dag_id in (each for each in given.get(name, ()) if isinstance(each, str)):
                targets.setdefault((kind, str(dag_id)), []).extend(filter(str.isprintable, named))
    for (kind, dag_id), names in targets.items():
        yield ExternalReference(kind, dag_id, str(task.task_id), tuple(sorted(set(names))), _delta(task))


def _delta(task: BaseOperator) -> timedelta | None:
    """A subclass may work its dates out in some other way."""
    if (
        task.task_type != "ExternalTaskSensor"
        or isinstance(task, MappedOperator)
        or vars(task).get("execution_date_fn")
    ):
        return None
    delta = vars(task).get("execution_delta") or timedelta()
    return dates.to_timedelta(delta) if isinstance(delta, timedelta) else None


def _listed(attributes: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [attributes[name]] for name in (*_OTHER_DAGS, *_TARGETS) if name in attributes}


def _texts(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else [value]
    return [each for each in items if isinstance(each, str)]
