"""Validate a DAG and serialize it to the spec that the server stores."""

from __future__ import annotations

import getpass
import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from windward import timetables
from windward.model.assets import AssetSource, EventFilter, QuerySource, RemoteInstance, describe_source
from windward.model.errors import suggestion
from windward.model.ids import digest
from windward.model.nodes import ExecutorName
from windward.model.params import params_problem
from windward.model.schedules import Never, Timing
from windward.model.spec import AssetUse, DagSpec, DeadlineSpec, EdgeLabel, GraphSpec, GroupSpec, TaskSpec, WatcherSpec
from windward.model.states import CALLBACK_FOR_STATE, TriggerRule, WeightRule
from windward.protocol.jobs import SerializedDag
from windward.sdk import dates
from windward.sdk.analysis import executor_of, external_references, ignored_argument_warnings
from windward.sdk.arguments import as_list, plain_str
from windward.sdk.assets import Asset, AssetWatcher
from windward.sdk.definitions import executor_config, strategies
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.params import as_json
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.definitions.task_group import TaskGroup
from windward.sdk.exceptions import AirflowDagCycleException, AirflowException
from windward.sdk.execution import templates
from windward.sdk.parse_context import NOTSET, SourceLine
from windward.sdk.timetables import PartitionedAssetTimetable
from windward.secrets.masking import Masker

S = TypeVar("S", bound=msgspec.Struct)


class InvalidDagError(AirflowException):
    """Found after the file has run, so it carries the line that a traceback cannot show."""

    def __init__(self, message: str, place: SourceLine) -> None:
        super().__init__(message)
        self.place = place


class CycleError(InvalidDagError, AirflowDagCycleException):
    pass


def serialize_dag(dag: DAG) -> SerializedDag:
    """The DAG in its present `dialect`."""
    if dag.policy_violation:
        raise InvalidDagError(*dag.policy_violation)
    for task in dag.tasks:
        task.set_xcomargs_dependencies()  # Again, for fields that were assigned later.
    try:
        timing = serialize_timing(dag)
        graph = GraphSpec(
            tasks=tuple(_task(task, timing) for task in topological_sort(dag)),
            groups=tuple(_groups(dag)),
            labels=tuple(EdgeLabel(*edge, str(label)) for edge, label in dag.edge_labels.items()),
            callbacks=tuple(
                event for event in CALLBACK_FOR_STATE.values() if getattr(dag, f"on_{event}_callback", None)
            ),
            alerts=tuple(_alerts(dag)),
            run_timeout=dag.dagrun_timeout and dates.to_timedelta(dag.dagrun_timeout),
            fail_fast=bool(dag.fail_fast),
        )
        return SerializedDag(_checked(_dag(dag, timing)), graph)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidDagError(f"DAG {dag.dag_id!r}: {error}", dag.defined_at) from None


def topological_sort(dag: DAG) -> list[BaseOperator]:
    """Each task after those that it waits for, and otherwise in the order of the file."""
    tasks = dag.tasks
    position = {task.task_id: index for index, task in enumerate(tasks)}
    sorter = graphlib.TopologicalSorter({task.task_id: sorted(task.upstream_task_ids) for task in tasks})
    try:
        sorter.prepare()
    except graphlib.CycleError as cycle:
        raise _cycle(dag, cycle.args[1]) from None
    ordered, ready = [], list[int]()
    while sorter.is_active():
        for task_id in sorter.get_ready():
            heapq.heappush(ready, position[task_id])
        ordered.append(tasks[heapq.heappop(ready)])
        sorter.done(ordered[-1].task_id)
    return ordered


def _cycle(dag: DAG, ring: list[str]) -> CycleError:
    edges = set(itertools.pairwise(ring))
    places = [place for edge, place in dag.edge_lines.items() if edge in edges]
    shown = " >> ".join(ring if len(ring) < 12 else [*ring[:5], "...", *ring[-5:]])
    return CycleError(
        f"DAG {dag.dag_id!r} has a cycle: {shown}. Remove one of these edges.", (places or [dag.defined_at])[-1]
    )


def serialize_timing(dag: DAG) -> Timing:
    schedule, timetable, tasks = dag.schedule_data, dag.timetable, dag.tasks
    timetables.validate(schedule)
    starts = list(filter(None, (dag.start_date, *(task.start_date for task in tasks))))
    ends = [task.end_date for task in tasks] if all(task.end_date for task in tasks) else []
    timing = Timing(
        schedule=schedule,
        assets=dag.asset_condition,
        event_filters=_gates(dag),
        start=dates.to_stdlib_utc(min(starts, key=dates.to_stdlib_utc, default=dag.default_args.get("start_date"))),
        end=dates.to_stdlib_utc(max(filter(None, (*ends, dag.end_date)), key=dates.to_stdlib_utc, default=None)),
        catchup=dag.catchup,
        partitioned=bool(timetable.partitioned or timetable.partitioned_at_runtime),
        mappers=timetable.fingerprint if isinstance(timetable, PartitionedAssetTimetable) else None,
    )
    dag.check_timing(dag.max_active_runs, has_start=timing.start is not None)
    return timing


def _dag(dag: DAG, timing: Timing) -> DagSpec:
    params = {str(name): dag.params.get_param(name).spec() for name in dag.params}
    if (timing.assets or not isinstance(timing.schedule, Never)) and (problem := params_problem(params, {})):
        raise ValueError(f"{problem.partition('. Give')[0]}. Scheduled runs have no conf, so give it a valid default.")
    return DagSpec(
        dag_id=plain_str(dag.dag_id),
        dialect=dag.dialect,
        timing=timing,
        line=dag.defined_at.line,
        display_name=plain_str(dag.dag_display_name) if dag.dag_display_name != dag.dag_id else None,
        description=dag.description and plain_str(dag.description),
        doc=dag.doc_md and _doc(dag),
        owners=tuple(sorted({plain_str(task.owner) for task in dag.tasks})),
        tags=tuple(sorted(set(map(plain_str, dag.tags)))),
        params=params,
        max_active_runs=int(dag.max_active_runs),
        max_active_tasks=None if dag.own_max_active_tasks is None else dag.max_active_tasks,
        max_consecutive_failed_runs=int(dag.max_consecutive_failed_dag_runs),
        allowed_run_types=None
        if dag.allowed_run_types is None
        else tuple(map(plain_str, as_list(dag.allowed_run_types))),
        paused_at_creation=None if dag.is_paused_upon_creation is None else bool(dag.is_paused_upon_creation),
        assets=tuple(_asset_uses(dag)),
        watchers=(*trigger_watchers(dag), *_polled(dag)),
        references=external_references(dag.tasks),
        zone=timetables.zone_of(dag.timezone),
        render_template_as_native_obj=bool(dag.render_template_as_native_obj),
        template_folders=tuple(map(plain_str, dag.template_searchpath or ())),
        access_control=grants_of(dag.access_control or {}),
        owner_links={plain_str(owner): plain_str(link) for owner, link in dag.owner_links.items()},
        warnings=tuple(ignored_argument_warnings(dag)),
    )


def _task(task: BaseOperator, timing: Timing) -> TaskSpec:
    try:
        _check(task)
        return _checked(_task_spec(task, timing))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidDagError(f"Task {task.task_id!r} of DAG {task.dag_id!r}: {error}", task.defined_at) from None


def _check(task: BaseOperator) -> None:
    for name in templates.field_names(task.template_fields):
        if not hasattr(task, name):
            raise ValueError(f"{name!r} is in its template_fields, but it has no such attribute. Set self.{name}.")
    if task.run_as_user and task.run_as_user != getpass.getuser():
        raise ValueError("run_as_user is not supported. Run the server as that user, or use sudo in the command.")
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
    ignore_first, backoff = task.ignore_first_depends_on_past, task.retry_exponential_backoff
    return TaskSpec(
        task_id=plain_str(task.task_id),
        operator=task.operator_name,
        display_name=plain_str(task.task_display_name) if task.task_display_name != task.task_id else None,
        owner=plain_str(task.owner),
        doc=next(
            (plain_str(doc) for doc in (task.doc_md, task.doc, task.doc_rst, task.doc_json, task.doc_yaml) if doc), None
        ),
        group=_id_of(task.task_group),
        upstream=tuple(sorted(map(plain_str, task.upstream_task_ids))),
        trigger_rule=TriggerRule(task.trigger_rule),
        template_fields=tuple(map(plain_str, templates.field_names(task.template_fields))),
        links=tuple(plain_str(link.name) for link in task.operator_extra_links),
        is_noop=task.is_noop,
        is_poke_sensor=task.is_poke_sensor,
        sensor_timeout=_patience(task),
        map_length=task.expansion.length if task.expansion else None,
        external_marker=task.external_marker if task.task_type == "ExternalTaskMarker" else None,
        returns_dag_result=task.returns_dag_result,
        is_setup=task.is_setup,
        is_teardown=task.is_teardown,
        on_failure_fail_dagrun=bool(task.on_failure_fail_dagrun),
        start=None if start == timing.start else start,
        end=None if end == timing.end else end,
        depends_on_past=bool(task.depends_on_past),
        ignore_first_depends_on_past=(
            task.dag.dialect.rules.ignore_first_depends_on_past if ignore_first is NOTSET else bool(ignore_first)
        ),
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
        weight_rule=WeightRule.ABSOLUTE
        if strategies.is_custom_weight_rule(task.weight_rule)
        else WeightRule(task.weight_rule),
        weights=_weights(task),
        max_active_per_dag=None if task.max_active_tis_per_dag is None else int(task.max_active_tis_per_dag),
        max_active_per_run=None if task.max_active_tis_per_dagrun is None else int(task.max_active_tis_per_dagrun),
        queue=plain_str(task.queue),
        executor=plain_str(task.executor) if task.executor else None,
        executor_config=_executor_config(task),
        inlets=tuple(each.spec for each in task.inlets if isinstance(each, Asset)),
        outlets=tuple(each.spec for each in task.outlets if isinstance(each, Asset)),
        callbacks=tuple(filter(task.has_callback_for, CALLBACK_FOR_STATE.values())),
    )


def _executor_config(task: BaseOperator) -> dict[str, Any]:
    try:
        return (
            executor_config.serialize_executor_config(task.executor_config, task.dag.folder)
            if task.executor_config
            else {}
        )
    except ValueError as error:
        if executor_of(task) is ExecutorName.KUBERNETES:
            raise ValueError(f"its executor_config cannot be used: {error}") from None
        return {}  # The same file must load on a laptop, which may lack the template.


def _weights(task: BaseOperator) -> tuple[int, ...]:
    try:
        return strategies.custom_weights(task) if strategies.is_custom_weight_rule(task.weight_rule) else ()
    except strategies.WeightNeedsRun:  # It is among the DAG's warnings.
        return ()


def _groups(dag: DAG) -> Iterator[GroupSpec]:
    for group_id, group in dag.task_group_dict.items():
        yield GroupSpec(
            group_id=plain_str(group_id),
            label=plain_str(group.label),
            parent=_id_of(group.parent_group),
            tooltip=plain_str(group.tooltip or ""),
            map_length=group.expansion.length if group.expansion else None,
        )


def _id_of(group: TaskGroup | None) -> str | None:
    return plain_str(group.group_id) if group and group.group_id else None


def _alerts(dag: DAG) -> Iterator[DeadlineSpec]:
    yield from (each for position, alert in enumerate(dag.deadline) for each in alert.specs(position))
    by_sla = defaultdict(list)
    for task in dag.tasks if dag.dialect.rules.checks_slas else ():
        if task.sla:
            by_sla[dates.to_timedelta(task.sla, "sla")].append(plain_str(task.task_id))
    for sla, task_ids in by_sla.items():
        yield DeadlineSpec(name=f"SLA of {sla}", since="interval_end", after=sla, task_ids=tuple(task_ids))


def _asset_uses(dag: DAG) -> Iterator[AssetUse]:
    def use(asset: Asset, role: Literal["schedule", "inlet", "outlet"], task_id: str | None = None) -> AssetUse:
        extra = Masker().mask_value(as_json(asset.extra)) if isinstance(asset.extra, dict) else {}
        return AssetUse(asset=asset.spec, role=role, task_id=task_id, group=plain_str(asset.group), extra=extra)

    yield from (use(asset, "schedule") for asset in dag.schedule_assets)
    for task in dag.tasks:
        yield from (use(each, "inlet", plain_str(task.task_id)) for each in task.inlets if isinstance(each, Asset))
        yield from (use(each, "outlet", plain_str(task.task_id)) for each in task.outlets if isinstance(each, Asset))


def _gates(dag: DAG) -> tuple[EventFilter, ...]:
    first: dict[str, Asset] = {}
    for asset in dag.schedule_assets:
        other = first.setdefault(asset.uri, asset)
        if (asset.gate, asset.checks) != (other.gate, other.checks):
            raise ValueError(
                f"its schedule has {asset.name!r} twice, with different conditions. "
                "Name it once, and chain them, as in orders.changed().checked(has_rows)."
            )
    return tuple(each.gate for each in first.values() if each.gate != EventFilter(uri=each.uri))


def _polled(dag: DAG) -> list[WatcherSpec]:
    found = (
        WatcherSpec(asset.spec, str(describe_source(source)), _source_version(source), source)
        for asset in dag.schedule_assets
        for source in [
            replace(each, after_run=asset.gate.after_run) if isinstance(each, RemoteInstance) else each
            for each in asset.sources
        ]
    )
    return list(dict.fromkeys(found))


def _source_version(source: AssetSource) -> str:
    """Return the digest under which a polled source's position is stored.

    The text must stay as it is, or every source would lose its position. It leaves out the polling interval, so that
    a user can change that.
    """
    fields = f"every=datetime.timedelta(0), conn_id={source.conn_id!r}"
    if isinstance(source, QuerySource):
        return digest(f"Rows({fields}, sql={source.sql!r})")
    if isinstance(source, RemoteInstance):
        return digest(f"Peer({fields}, after_run={source.after_run!r})")
    return digest(f"Files({fields})")


def trigger_watchers(dag: DAG) -> dict[WatcherSpec, AssetWatcher]:
    of_tasks = (each for task in dag.tasks for each in (*task.inlets, *task.outlets) if isinstance(each, Asset))
    return {
        WatcherSpec(asset.spec, plain_str(watcher.name), watcher.version): watcher
        for asset in (*dag.schedule_assets, *of_tasks)
        for watcher in asset.watchers
    }


def _doc(dag: DAG) -> str:
    doc = plain_str(dag.doc_md)
    if doc.endswith(".md") and "\n" not in doc:
        for folder in (dag.folder, *(dag.template_searchpath or ())):
            if (path := Path(folder, doc)).is_file():
                return path.read_text("utf-8-sig", "replace")
    return doc


def _patience(task: BaseOperator) -> timedelta | None:
    seconds = getattr(task, "timeout", None) if isinstance(task, BaseSensorOperator) else None
    return timedelta(seconds=seconds) if isinstance(seconds, int | float) and 0 <= seconds < 1e9 else None


def _checked(spec: S) -> S:
    """Attributes can be set to anything, and what the server cannot decode must fail here, with a line."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=type(spec))
    except msgspec.ValidationError as error:
        raise ValueError(f"an argument has the wrong type: {error}") from None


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

#: Nobody can act on what they cannot see, so each action includes reading.
_MEANINGS: dict[str, dict[str, tuple[str, ...]]] = {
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


def grants_of(access_control: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(access_control, Mapping):
        raise ValueError("access_control must be a dict from role to actions, such as {'team': {'can_read'}}.")
    return {str(role): tuple(sorted(_rights(role, given))) for role, given in access_control.items()}


def _rights(role: str, given: Any) -> set[str]:
    rights: set[str] = set()
    for resource, actions in (given if isinstance(given, Mapping) else {RESOURCE_DAG: given}).items():
        meanings = _MEANINGS[_known(resource, _MEANINGS, role)]
        for action in [actions] if isinstance(actions, str) else actions:
            rights.update(meanings[_known(action, meanings, role)])
    return rights


def _known(name: str, known: Iterable[str], role: str) -> str:
    if name not in known:
        fix = suggestion(str(name), known, f"Use one of: {', '.join(known)}.")
        raise ValueError(f"access_control gives role {role!r} the unknown {name!r}. {fix}")
    return name
