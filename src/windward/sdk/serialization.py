"""Validate a DAG and serialize it to the spec that the server stores, with its warnings and external references."""

from __future__ import annotations

import getpass
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from windward.model import assets, spec
from windward.model.assets import AssetSource, EventFilter, describe_source, format_expression
from windward.model.errors import suggestion
from windward.model.ids import digest
from windward.model.loops import MAX_ITERATIONS
from windward.model.nodes import ExecutorName
from windward.model.params import params_problem
from windward.model.schedules import Never, Timing
from windward.model.spec import (
    AssetUse,
    DagSpec,
    DeadlineSpec,
    ExternalReference,
    GraphSpec,
    Policy,
    TaskSpec,
    WatcherSpec,
)
from windward.model.states import CALLBACK_FOR_STATE, TriggerRule, WeightRule
from windward.protocol.jobs import SerializedDag
from windward.protocol.pods import EXECUTOR_CONFIG_KEYS, serialize_executor_config
from windward.sdk import dates, policies, runtime
from windward.sdk.arguments import as_list, plain_str
from windward.sdk.assets import Asset, AssetAlias, AssetWatcher
from windward.sdk.definitions import loops, strategies
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator, argument_names
from windward.sdk.definitions.params import as_json
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.definitions.task_group import TaskGroup
from windward.sdk.parse_context import InvalidDagError
from windward.sdk.renamed_arguments import rename_advice
from windward.sdk.timetables import AssetAndTimeSchedule, AssetSchedule, PartitionedAssetTimetable
from windward.secrets.masking import Masker
from windward.timetables import datetimes, descriptions

S = TypeVar("S", bound=msgspec.Struct)

# The names in a DAG's `access_control`, which DAG files import from `airflow.security.permissions`.
ACTION_CAN_CREATE = "can_create"
ACTION_CAN_READ = "can_read"
ACTION_CAN_EDIT = "can_edit"
ACTION_CAN_DELETE = "can_delete"
ACTION_CAN_ACCESS_MENU = "menu_access"
DEPRECATED_ACTION_CAN_DAG_READ = "can_dag_read"
DEPRECATED_ACTION_CAN_DAG_EDIT = "can_dag_edit"
DAG_ACTIONS = {ACTION_CAN_READ, ACTION_CAN_EDIT, ACTION_CAN_DELETE}
RESOURCE_DAG = "DAGs"
RESOURCE_DAG_RUN = "DAG Runs"

#: Windward's permissions for each of Airflow's resources and actions. Every action includes reading.
_PERMISSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    RESOURCE_DAG: {
        ACTION_CAN_READ: ("read",),
        ACTION_CAN_EDIT: ("read", "trigger", "edit"),
        ACTION_CAN_DELETE: ("read", "delete_runs", "delete"),
        DEPRECATED_ACTION_CAN_DAG_READ: ("read",),
        DEPRECATED_ACTION_CAN_DAG_EDIT: ("read", "trigger", "edit"),
    },
    RESOURCE_DAG_RUN: {
        ACTION_CAN_READ: ("read",),
        ACTION_CAN_ACCESS_MENU: ("read",),
        ACTION_CAN_CREATE: ("read", "trigger"),
        ACTION_CAN_DELETE: ("read", "delete_runs"),
    },
}
#: A Variable or connection in a template. `var.value.get(...)` is left out, since it can have a default.
_TEMPLATE_REFERENCE = re.compile(r"\{\{-?\s*(var\.value|var\.json|conn)\.(?!get\b)(\w+)")
_DAG_ID_ARGUMENTS: dict[str, Any] = {"external_dag_id": "watches", "trigger_dag_id": "triggers"}
_TASK_ID_ARGUMENTS = ("external_task_id", "external_task_ids", "external_task_group_id")
_STORED_DEFAULT_ARGS = {
    *("owner", "email", "email_on_failure", "email_on_retry", "retries", "depends_on_past", "queue", "pool"),
    *("priority_weight", "trigger_rule", "weight_rule"),
}


def serialize_dag(dag: DAG) -> SerializedDag:
    """Validate a DAG, and return its spec and graph under its current `dialect`. Raises InvalidDagError."""
    if dag.policy_violation:
        raise InvalidDagError(*dag.policy_violation)
    for task in dag.tasks:
        task.set_xcomargs_dependencies()  # Fields may have been assigned after the constructor did this.
    try:
        timing = serialize_timing(dag)
        events = (event for event in CALLBACK_FOR_STATE.values() if getattr(dag, f"on_{event}_callback", None))
        graph = GraphSpec(
            tasks=tuple(_serialize_task(task, timing) for task in dag.topological_sort()),
            groups=tuple(_group_specs(dag)),
            labels=tuple(spec.EdgeLabel(*edge, str(label)) for edge, label in dag.edge_labels.items()),
            callbacks=tuple(events),
            alerts=tuple(_deadline_specs(dag)),
            run_timeout=dag.dagrun_timeout and dates.to_timedelta(dag.dagrun_timeout),
            fail_fast=bool(dag.fail_fast),
        )
        return SerializedDag(_check_types(_dag_spec(dag, timing)), graph)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidDagError(f"DAG {dag.dag_id!r}: {error}", dag.defined_at) from None


def serialize_timing(dag: DAG) -> Timing:
    """Return when a DAG runs: its schedule, assets, start and end. Raises ValueError if they are invalid."""
    schedule, timetable, tasks = dag.schedule_data, dag.timetable, dag.tasks
    descriptions.validate(schedule)
    if not isinstance(dag.schedule, AssetSchedule) and (timetable.asset_gated or timetable.asset_triggered):
        raise ValueError("a custom timetable cannot use assets. Put it in AssetOrTimeSchedule or AssetAndTimeSchedule.")
    starts = list(filter(None, (dag.start_date, *(task.start_date for task in tasks))))
    ends = [task.end_date for task in tasks] if all(task.end_date for task in tasks) else []
    timing = Timing(
        schedule=schedule,
        assets=dag.asset_condition,
        event_filters=_event_filters(dag),
        start=dates.to_stdlib_utc(min(starts, key=dates.to_stdlib_utc, default=dag.default_args.get("start_date"))),
        end=dates.to_stdlib_utc(max(filter(None, (*ends, dag.end_date)), key=dates.to_stdlib_utc, default=None)),
        catchup=dag.catchup,
        partitioned=bool(timetable.partitioned or timetable.partitioned_at_runtime),
        mappers=timetable.fingerprint if isinstance(timetable, PartitionedAssetTimetable) else None,
        waits_for_assets=isinstance(dag.schedule, AssetAndTimeSchedule),
        batches_events=dag.batches_asset_events,
    )
    if dag.parent_task:
        return Timing(schedule=Never(), start=timing.start, end=timing.end, catchup=timing.catchup)
    dag.check_timing(dag.max_active_runs, has_start=timing.start is not None)
    return timing


def trigger_watchers(dag: DAG) -> dict[WatcherSpec, AssetWatcher]:
    """Return the AssetWatchers of all the assets that a DAG uses, by their specs."""
    return {
        WatcherSpec(asset.spec, plain_str(watcher.name), watcher.version): watcher
        for asset in dag.all_assets
        for watcher in asset.watchers
    }


def ignored_argument_warnings(dag: DAG) -> Iterator[str]:
    """Yield a warning, with its line, for each argument that is accepted but has no effect."""
    if task := next((task for task in dag.tasks if task.resources), None):
        instead = rename_advice("resources", argument_names(task.operator_class))
        warning = f"line {task.defined_at.line}: resources has no effect: tasks are not limited in CPU or memory"
        yield f"{warning}. {instead}" if instead else warning
    task = next((task for task in dag.tasks if task.sla), None)
    if task and not dag.dialect.rules.checks_slas:
        yield f"line {task.defined_at.line}: sla has no effect in Airflow 3: give the DAG a deadline instead"
    yield from _asset_warnings(dag)
    yield from _trigger_queue_warnings(dag)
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


def _dag_spec(dag: DAG, timing: Timing) -> DagSpec:
    params = {str(name): dag.params.get_param(name).spec() for name in dag.params}
    is_scheduled = timing.assets or not isinstance(timing.schedule, Never)
    problem = params_problem(params, {}) if is_scheduled else None
    if problem:
        raise ValueError(f"{problem.partition('. Give')[0]}. Scheduled runs have no conf, so give it a valid default.")
    run_types = dag.allowed_run_types
    return DagSpec(
        dag_id=plain_str(dag.dag_id),
        dialect=dag.dialect,
        timing=timing,
        line=dag.defined_at.line,
        display_name=plain_str(dag.dag_display_name) if dag.dag_display_name != dag.dag_id else None,
        description=dag.description and plain_str(dag.description),
        doc=dag.doc_md and _read_doc(dag),
        owners=tuple(sorted({plain_str(task.owner) for task in dag.tasks})),
        tags=tuple(sorted(set(map(plain_str, dag.tags)))),
        params=params,
        max_active_runs=int(dag.max_active_runs),
        max_active_tasks=None if dag.own_max_active_tasks is None else dag.max_active_tasks,
        max_consecutive_failed_runs=int(dag.max_consecutive_failed_dag_runs),
        allowed_run_types=None if run_types is None else tuple(map(plain_str, as_list(run_types))),
        paused_at_creation=None if dag.is_paused_upon_creation is None else bool(dag.is_paused_upon_creation),
        assets=tuple(_asset_uses(dag)),
        watchers=(*trigger_watchers(dag), *_polled_watchers(dag)),
        references=external_references(dag.tasks),
        zone=datetimes.zone_of(dag.timezone),
        render_template_as_native_obj=bool(dag.render_template_as_native_obj),
        template_folders=tuple(map(plain_str, dag.template_searchpath or ())),
        access_control=_access_control((dag.parent_dag or dag).access_control or {}),
        parent=_parent_task(dag),
        owner_links={plain_str(owner): plain_str(link) for owner, link in dag.owner_links.items()},
        policies=tuple(filter(policies.is_defined, (Policy.TASK_INSTANCE, Policy.POD))) if dag.policies_applied else (),
        default_args=_plain_default_args(dag),
        operator_classes={plain_str(task.operator_name): _class_path(task.operator_class) for task in dag.tasks},
        warnings=tuple(ignored_argument_warnings(dag)),
    )


def _plain_default_args(dag: DAG) -> dict[str, Any]:
    """Return the arguments of BaseOperator that are texts, numbers or lists of texts. Others may hold secrets."""
    plain = {}
    for name in _STORED_DEFAULT_ARGS & dag.default_args.keys():
        value = dag.default_args[name]
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str | int | None) for item in items):
            plain[name] = as_json(value)
    return dict(sorted(plain.items()))


def _class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _parent_task(dag: DAG) -> spec.ParentTask | None:
    task = dag.parent_task
    return spec.ParentTask(plain_str(task.dag_id), plain_str(task.task_id)) if task else None


def _subdag_id(task: BaseOperator) -> str | None:
    """Return the id of the DAG that a SubDagOperator runs. Another operator may use `subdag` for its own purpose."""
    return plain_str(task.subdag.dag_id) if task.subdag is not None and task.subdag in task.dag.child_dags else None


def _serialize_task(task: BaseOperator, timing: Timing) -> TaskSpec:
    try:
        _validate_task(task)
        return _check_types(_task_spec(task, timing))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidDagError(f"Task {task.task_id!r} of DAG {task.dag_id!r}: {error}", task.defined_at) from None


def _validate_task(task: BaseOperator) -> None:
    for name in task.own_template_fields:
        if not hasattr(task, name):
            raise ValueError(f"{name!r} is in its template_fields, but it has no such attribute. Set self.{name}.")
    if task.run_as_user and task.run_as_user != getpass.getuser():
        raise ValueError("run_as_user is not supported. Run the server as that user, or use sudo in the command.")
    loops.check_loop_task(task)
    if task.is_setup and task.is_teardown:
        raise ValueError("it is both a setup and a teardown. Split it in two.")
    after_setup = any(task.dag.task_dict[name].is_setup for name in task.upstream_task_ids)
    if after_setup and not task.is_teardown and task.trigger_rule != TriggerRule.ALL_SUCCESS:
        raise ValueError(f"it follows a setup task, so its trigger rule must be all_success, not {task.trigger_rule}.")
    if task.dag.fail_fast and task.trigger_rule not in (TriggerRule.ALL_SUCCESS, TriggerRule.ALL_DONE_SETUP_SUCCESS):
        raise ValueError(
            f"its trigger rule {task.trigger_rule} could never apply in a DAG that fails fast. Remove one."
        )


def _task_spec(task: BaseOperator, timing: Timing) -> TaskSpec:
    start, end = dates.to_stdlib_utc(task.start_date), dates.to_stdlib_utc(task.end_date)
    backoff = task.retry_exponential_backoff
    doc = task.doc_md or task.doc or task.doc_rst or task.doc_json or task.doc_yaml
    has_custom_weights = strategies.is_custom_weight_rule(task.weight_rule)
    return TaskSpec(
        task_id=plain_str(task.task_id),
        operator=task.operator_name,
        display_name=plain_str(task.task_display_name) if task.task_display_name != task.task_id else None,
        owner=plain_str(task.owner),
        doc=plain_str(doc) if doc else None,
        group=_group_id(task.task_group),
        upstream=tuple(sorted(map(plain_str, task.upstream_task_ids))),
        trigger_rule=TriggerRule(task.trigger_rule),
        template_fields=tuple(map(plain_str, task.own_template_fields)),
        links=tuple(plain_str(link.name) for link in task.operator_extra_links),
        is_noop=task.is_noop,
        is_poke_sensor=task.is_poke_sensor,
        sensor_timeout=_sensor_timeout(task),
        map_length=task.expansion.length if task.expansion else None,
        external_marker=task.external_marker if task.task_type == "ExternalTaskMarker" else None,
        subdag=_subdag_id(task),
        returns_dag_result=task.returns_dag_result,
        is_setup=task.is_setup,
        is_teardown=task.is_teardown,
        on_failure_fail_dagrun=bool(task.on_failure_fail_dagrun),
        start=None if start == timing.start else start,
        end=None if end == timing.end else end,
        depends_on_past=bool(task.depends_on_past),
        ignore_first_depends_on_past=bool(task.ignore_first_depends_on_past),
        wait_for_past_before_skipping=bool(task.wait_for_past_depends_before_skipping),
        wait_for_downstream=bool(task.wait_for_downstream),
        retries=min(max(int(task.retries or 0), 0), 10**9),
        retry_delay=dates.to_timedelta(task.retry_delay),
        retry_factor=2 if backoff is True else float(backoff or 0),
        max_retry_delay=task.max_retry_delay and dates.to_timedelta(task.max_retry_delay),
        timeout=task.execution_timeout and dates.to_timedelta(task.execution_timeout),
        pool=plain_str(task.pool),
        pool_slots=task.pool_slots,
        priority_weight=task.priority_weight,
        weight_rule=WeightRule.ABSOLUTE if has_custom_weights else WeightRule(task.weight_rule),
        weights=_weights(task),
        max_active_per_dag=None if task.max_active_tis_per_dag is None else int(task.max_active_tis_per_dag),
        max_active_per_run=None if task.max_active_tis_per_dagrun is None else int(task.max_active_tis_per_dagrun),
        queue=plain_str(task.queue),
        executor=plain_str(task.executor) if task.executor else None,
        executor_config=_executor_config(task),
        inlets=tuple(asset.spec for asset in _only_assets(task.inlets)),
        outlets=tuple(asset.spec for asset in _only_assets(task.outlets)),
        callbacks=tuple(filter(task.has_callback_for, CALLBACK_FOR_STATE.values())),
    )


def _executor_config(task: BaseOperator) -> dict[str, Any]:
    try:
        return serialize_executor_config(task.executor_config, task.dag.folder) if task.executor_config else {}
    except ValueError as error:
        if executor_of(task) is ExecutorName.KUBERNETES:
            raise ValueError(f"its executor_config cannot be used: {error}") from None
        return {}  # The same file must parse on a laptop, which may lack the pod template.


def _weights(task: BaseOperator) -> tuple[int, ...]:
    try:
        return strategies.custom_weights(task)
    except strategies.WeightNeedsRun:  # The DAG gets a warning about it.
        return ()


def _group_specs(dag: DAG) -> Iterator[spec.GroupSpec]:
    for group_id, group in dag.task_group_dict.items():
        yield spec.GroupSpec(
            group_id=plain_str(group_id),
            label=plain_str(group.label),
            parent=_group_id(group.parent_group),
            tooltip=plain_str(group.tooltip or ""),
            map_length=group.expansion.length if group.expansion else None,
            loop=_loop_spec(group),
        )


def _loop_spec(group: TaskGroup) -> spec.LoopSpec | None:
    if not isinstance(group, loops.LoopTaskGroup):
        return None
    return spec.LoopSpec(plain_str(group.gate_task_id), min(group.max_iterations, MAX_ITERATIONS))


def _group_id(group: TaskGroup | None) -> str | None:
    return plain_str(group.group_id) if group and group.group_id else None


def _deadline_specs(dag: DAG) -> Iterator[DeadlineSpec]:
    """Yield the DAG's deadline alerts, and in Airflow 2 a deadline for each distinct `sla` of its tasks."""
    for position, alert in enumerate(dag.deadline):
        yield from alert.specs(position)
    by_sla = defaultdict(list)
    for task in dag.tasks:
        if task.sla and dag.dialect.rules.checks_slas:
            by_sla[dates.to_timedelta(task.sla, "sla")].append(plain_str(task.task_id))
    for sla, task_ids in by_sla.items():
        yield DeadlineSpec(name=f"SLA of {sla}", since="interval_end", after=sla, task_ids=tuple(task_ids))


def _asset_uses(dag: DAG) -> Iterator[AssetUse]:
    def use(asset: Asset, role: Literal["schedule", "inlet", "outlet"], task_id: str | None = None) -> AssetUse:
        extra = Masker().mask_value(as_json(asset.extra)) if isinstance(asset.extra, dict) else {}
        return AssetUse(asset=asset.spec, role=role, task_id=task_id, group=plain_str(asset.group), extra=extra)

    yield from (use(asset, "schedule") for asset in dag.schedule_assets)
    for task in dag.tasks:
        yield from (use(asset, "inlet", plain_str(task.task_id)) for asset in _only_assets(task.inlets))
        yield from (use(asset, "outlet", plain_str(task.task_id)) for asset in _only_assets(task.outlets))


def _only_assets(inlets_or_outlets: list[Any]) -> list[Asset]:
    return [item for item in inlets_or_outlets if isinstance(item, Asset)]


def _event_filters(dag: DAG) -> tuple[EventFilter, ...]:
    first: dict[str, Asset] = {}
    for asset in dag.schedule_assets:
        other = first.setdefault(asset.uri, asset)
        if (asset.event_filter, asset.checks) != (other.event_filter, other.checks):
            raise ValueError(
                f"its schedule has {asset.name!r} twice, with different conditions. "
                "Name it once, and chain them, as in orders.changed().checked(has_rows)."
            )
    return tuple(asset.event_filter for asset in first.values() if asset.event_filter != EventFilter(uri=asset.uri))


def _polled_watchers(dag: DAG) -> list[WatcherSpec]:
    """Return a watcher for each distinct `watched()` and `from_instance()` in the DAG's schedule."""
    watchers = []
    for asset in dag.schedule_assets:
        for source in asset.sources:
            if isinstance(source, assets.RemoteInstance):
                source = replace(source, after_run=asset.event_filter.after_run)
            watchers.append(WatcherSpec(asset.spec, str(describe_source(source)), _source_version(source), source))
    return list(dict.fromkeys(watchers))


def _source_version(source: AssetSource) -> str:
    """Return the digest under which a polled source's position is stored.

    The text must stay as it is, or every source would lose its position. It leaves out the polling interval, so that
    a user can change that.
    """
    fields = f"every=datetime.timedelta(0), conn_id={source.conn_id!r}"
    if isinstance(source, assets.QuerySource):
        return digest(f"Rows({fields}, sql={source.sql!r})")
    if isinstance(source, assets.RemoteInstance):
        return digest(f"Peer({fields}, after_run={source.after_run!r})")
    return digest(f"Files({fields})")


def _read_doc(dag: DAG) -> str:
    """Return the DAG's `doc_md`, or the content of the Markdown file that it names."""
    doc = plain_str(dag.doc_md)
    if doc.endswith(".md") and "\n" not in doc:
        for folder in (dag.folder, *(dag.template_searchpath or ())):
            path = Path(folder, doc)
            if path.is_file():
                return path.read_text("utf-8-sig", "replace")
    return doc


def _sensor_timeout(task: BaseOperator) -> timedelta | None:
    seconds = getattr(task, "timeout", None) if isinstance(task, BaseSensorOperator) else None
    return timedelta(seconds=seconds) if isinstance(seconds, int | float) and 0 <= seconds < 1e9 else None


def _check_types(struct: S) -> S:
    """Encode and decode a spec, so that an attribute of the wrong type fails here and not in the server."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(struct), type=type(struct))
    except msgspec.ValidationError as error:
        raise ValueError(f"an argument has the wrong type: {error}") from None


def _access_control(access_control: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(access_control, Mapping):
        raise ValueError("access_control must be a dict from role to actions, such as {'team': {'can_read'}}.")
    return {str(role): tuple(sorted(_role_permissions(role, given))) for role, given in access_control.items()}


def _role_permissions(role: str, given: Any) -> set[str]:
    permissions: set[str] = set()
    by_resource = given if isinstance(given, Mapping) else {RESOURCE_DAG: given}
    for resource, actions in by_resource.items():
        by_action = _PERMISSIONS[_require_known(resource, _PERMISSIONS, role)]
        for action in [actions] if isinstance(actions, str) else actions:
            permissions.update(by_action[_require_known(action, by_action, role)])
    return permissions


def _require_known(name: str, known: Iterable[str], role: str) -> str:
    if name not in known:
        fix = suggestion(str(name), known, f"Use one of: {', '.join(known)}.")
        raise ValueError(f"access_control gives role {role!r} the unknown {name!r}. {fix}")
    return name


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


def _trigger_queue_warnings(dag: DAG) -> Iterator[str]:
    watchers = [watcher for asset in dag.all_assets for watcher in asset.watchers]
    owners = [f"the trigger of watcher {watcher.name!r}" for watcher in watchers if watcher.trigger.queue]
    owners += ["a deadline's callback" for alert in dag.deadline if getattr(alert.callback, "queue", None)]
    for owner in dict.fromkeys(owners):
        yield f"line {dag.defined_at.line}: the queue of {owner} has no effect: there are no trigger queues"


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
            belongs_to_dag = name in argument_names(DAG)
            instead = rename_advice(str(name), accepted) or suggestion(str(name), accepted)
            fix = "Give it to the DAG itself." if belongs_to_dag else instead
            yield f"line {dag.defined_at.line}: no task takes {name!r} of default_args. {fix}".removesuffix(". ")


def _task_references(task: BaseOperator) -> Iterator[ExternalReference]:
    task_id = str(task.task_id)
    if task.pool != spec.DEFAULT_POOL:
        yield ExternalReference("pool", str(task.pool), task_id)
    for outlet in task.outlets:
        if isinstance(outlet, AssetAlias):
            yield ExternalReference("alias", str(outlet.name), task_id)
    arguments = task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)
    if arguments.get("emit_datasets"):  # An operator of Cosmos adds an alias as it runs, so its name is not known yet.
        yield ExternalReference("alias", "", task_id)
    for name, value in arguments.items():
        # Hooks often work without their default connection.
        if name.endswith("conn_id") and isinstance(value, str) and not value.endswith("_default"):
            yield ExternalReference("connection", str(value), task_id)
    if subdag_id := _subdag_id(task):
        yield ExternalReference("triggers", subdag_id, task_id)
    if task.task_type != "ExternalTaskMarker":
        yield from _dag_references(task)
    for field in task.own_template_fields:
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
