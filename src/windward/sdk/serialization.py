"""Turns a DAG into the plain data that the server keeps, and finds what is wrong with it as a whole."""

from __future__ import annotations

import getpass
import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from windward import timetables
from windward.model.assets import Gate, Peer, Rows, Source, name_of
from windward.model.fleet import ExecutorName
from windward.model.ids import digest
from windward.model.params import params_problem
from windward.model.schedules import Never, Timing
from windward.model.spec import Alert, AssetUse, DagSpec, EdgeLabel, GraphSpec, GroupSpec, TaskSpec, WatcherSpec
from windward.model.states import CALLBACK_FOR, TriggerRule, WeightRule
from windward.protocol.jobs import Described
from windward.sdk import dates, pods, priorities, templates
from windward.sdk.access import grants_of
from windward.sdk.arguments import as_list, text_of
from windward.sdk.assets import Asset
from windward.sdk.authoring import NOTSET, Place
from windward.sdk.dag import DAG
from windward.sdk.exceptions import AirflowDagCycleException, AirflowException
from windward.sdk.groups import TaskGroup
from windward.sdk.ineffective import executor_of, warnings_about
from windward.sdk.mentions import mentions_in
from windward.sdk.operator import BaseOperator
from windward.sdk.params import as_json
from windward.sdk.partitions.timetables import PartitionedAssetTimetable
from windward.sdk.sensors import BaseSensorOperator
from windward.sdk.watchers import AssetWatcher
from windward.secrets.masking import Masker

S = TypeVar("S", bound=msgspec.Struct)


class InvalidDagError(AirflowException):
    """Found after the file has run, so it carries the line that a traceback cannot show."""

    def __init__(self, message: str, place: Place) -> None:
        super().__init__(message)
        self.place = place


class CycleError(InvalidDagError, AirflowDagCycleException):
    pass


def describe(dag: DAG) -> Described:
    """The DAG in its present `dialect`."""
    if dag.breach:
        raise InvalidDagError(*dag.breach)
    for task in dag.tasks:
        task.set_xcomargs_dependencies()  # Again, for fields that were assigned later.
    try:
        timing = timing_of(dag)
        graph = GraphSpec(
            tasks=tuple(_task(task, timing) for task in in_order(dag)),
            groups=tuple(_groups(dag)),
            labels=tuple(EdgeLabel(*edge, str(label)) for edge, label in dag.edge_labels.items()),
            callbacks=tuple(event for event in CALLBACK_FOR.values() if getattr(dag, f"on_{event}_callback", None)),
            alerts=tuple(_alerts(dag)),
            run_timeout=dag.dagrun_timeout and dates.duration(dag.dagrun_timeout),
            fail_fast=bool(dag.fail_fast),
        )
        return Described(_checked(_dag(dag, timing)), graph)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidDagError(f"DAG {dag.dag_id!r}: {error}", dag.defined_at) from None


def in_order(dag: DAG) -> list[BaseOperator]:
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
    places = [place for edge, place in dag.edge_places.items() if edge in edges]
    shown = " >> ".join(ring if len(ring) < 12 else [*ring[:5], "...", *ring[-5:]])
    return CycleError(
        f"DAG {dag.dag_id!r} has a cycle: {shown}. Remove one of these edges.", (places or [dag.defined_at])[-1]
    )


def timing_of(dag: DAG) -> Timing:
    schedule, timetable, tasks = dag.schedule_data, dag.timetable, dag.tasks
    timetables.validate(schedule)
    starts = list(filter(None, (dag.start_date, *(task.start_date for task in tasks))))
    ends = [task.end_date for task in tasks] if all(task.end_date for task in tasks) else []
    timing = Timing(
        schedule=schedule,
        assets=dag.asset_condition,
        event_filters=_gates(dag),
        start=dates.plain(min(starts, key=dates.plain, default=dag.default_args.get("start_date"))),
        end=dates.plain(max(filter(None, (*ends, dag.end_date)), key=dates.plain, default=None)),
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
        dag_id=text_of(dag.dag_id),
        dialect=dag.dialect,
        timing=timing,
        line=dag.defined_at.line,
        display_name=text_of(dag.dag_display_name) if dag.dag_display_name != dag.dag_id else None,
        description=dag.description and text_of(dag.description),
        doc=dag.doc_md and _doc(dag),
        owners=tuple(sorted({text_of(task.owner) for task in dag.tasks})),
        tags=tuple(sorted(set(map(text_of, dag.tags)))),
        params=params,
        max_active_runs=int(dag.max_active_runs),
        max_active_tasks=None if dag.own_max_active_tasks is None else dag.max_active_tasks,
        max_consecutive_failed_runs=int(dag.max_consecutive_failed_dag_runs),
        allowed_run_types=None
        if dag.allowed_run_types is None
        else tuple(map(text_of, as_list(dag.allowed_run_types))),
        paused_at_creation=None if dag.is_paused_upon_creation is None else bool(dag.is_paused_upon_creation),
        assets=tuple(_asset_uses(dag)),
        watchers=(*watchers_of(dag), *_polled(dag)),
        references=mentions_in(dag.tasks),
        zone=timetables.zone_of(dag.timezone),
        render_template_as_native_obj=bool(dag.render_template_as_native_obj),
        template_folders=tuple(map(text_of, dag.template_searchpath or ())),
        access_control=grants_of(dag.access_control or {}),
        owner_links={text_of(owner): text_of(link) for owner, link in dag.owner_links.items()},
        warnings=tuple(warnings_about(dag)),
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
    start, end = dates.plain(task.start_date), dates.plain(task.end_date)
    ignore_first, backoff = task.ignore_first_depends_on_past, task.retry_exponential_backoff
    return TaskSpec(
        task_id=text_of(task.task_id),
        operator=task.operator_name,
        display_name=text_of(task.task_display_name) if task.task_display_name != task.task_id else None,
        owner=text_of(task.owner),
        doc=next(
            (text_of(doc) for doc in (task.doc_md, task.doc, task.doc_rst, task.doc_json, task.doc_yaml) if doc), None
        ),
        group=_id_of(task.task_group),
        upstream=tuple(sorted(map(text_of, task.upstream_task_ids))),
        trigger_rule=TriggerRule(task.trigger_rule),
        template_fields=tuple(map(text_of, templates.field_names(task.template_fields))),
        links=tuple(text_of(link.name) for link in task.operator_extra_links),
        is_noop=task.does_nothing,
        is_poke_sensor=task.sleeps,
        sensor_timeout=_patience(task),
        map_length=task.expansion.length if task.expansion else None,
        external_marker=task.marks if task.task_type == "ExternalTaskMarker" else None,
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
        retry_delay=dates.duration(task.retry_delay),
        retry_factor=2 if backoff is True else float(backoff or 0),
        max_retry_delay=task.max_retry_delay and dates.duration(task.max_retry_delay),
        timeout=task.execution_timeout and dates.duration(task.execution_timeout),
        pool=text_of(task.pool),
        pool_slots=task.pool_slots,
        priority_weight=task.priority_weight,
        weight_rule=WeightRule.ABSOLUTE if priorities.is_own(task.weight_rule) else WeightRule(task.weight_rule),
        weights=_weights(task),
        max_active_per_dag=None if task.max_active_tis_per_dag is None else int(task.max_active_tis_per_dag),
        max_active_per_run=None if task.max_active_tis_per_dagrun is None else int(task.max_active_tis_per_dagrun),
        queue=text_of(task.queue),
        executor=text_of(task.executor) if task.executor else None,
        executor_config=_executor_config(task),
        inlets=tuple(each.spec for each in task.inlets if isinstance(each, Asset)),
        outlets=tuple(each.spec for each in task.outlets if isinstance(each, Asset)),
        callbacks=tuple(filter(task.listens_for, CALLBACK_FOR.values())),
    )


def _executor_config(task: BaseOperator) -> dict[str, Any]:
    try:
        return pods.config_of(task.executor_config, task.dag.folder) if task.executor_config else {}
    except ValueError as error:
        if executor_of(task) is ExecutorName.KUBERNETES:
            raise ValueError(f"its executor_config cannot be used: {error}") from None
        return {}  # The same file must load on a laptop, which may lack the template.


def _weights(task: BaseOperator) -> tuple[int, ...]:
    try:
        return priorities.weights_of(task) if priorities.is_own(task.weight_rule) else ()
    except priorities.NeedsARun:  # It is among the DAG's warnings.
        return ()


def _groups(dag: DAG) -> Iterator[GroupSpec]:
    for group_id, group in dag.task_group_dict.items():
        yield GroupSpec(
            group_id=text_of(group_id),
            label=text_of(group.label),
            parent=_id_of(group.parent_group),
            tooltip=text_of(group.tooltip or ""),
            map_length=group.expansion.length if group.expansion else None,
        )


def _id_of(group: TaskGroup | None) -> str | None:
    return text_of(group.group_id) if group and group.group_id else None


def _alerts(dag: DAG) -> Iterator[Alert]:
    yield from (each for position, alert in enumerate(dag.deadline) for each in alert.specs(position))
    by_sla = defaultdict(list)
    for task in dag.tasks if dag.dialect.rules.checks_slas else ():
        if task.sla:
            by_sla[dates.duration(task.sla, "sla")].append(text_of(task.task_id))
    for sla, task_ids in by_sla.items():
        yield Alert(name=f"SLA of {sla}", since="interval_end", after=sla, task_ids=tuple(task_ids))


def _asset_uses(dag: DAG) -> Iterator[AssetUse]:
    def use(asset: Asset, role: Literal["schedule", "inlet", "outlet"], task_id: str | None = None) -> AssetUse:
        extra = Masker().mask_value(as_json(asset.extra)) if isinstance(asset.extra, dict) else {}
        return AssetUse(asset=asset.spec, role=role, task_id=task_id, group=text_of(asset.group), extra=extra)

    yield from (use(asset, "schedule") for asset in dag.awaited_assets)
    for task in dag.tasks:
        yield from (use(each, "inlet", text_of(task.task_id)) for each in task.inlets if isinstance(each, Asset))
        yield from (use(each, "outlet", text_of(task.task_id)) for each in task.outlets if isinstance(each, Asset))


def _gates(dag: DAG) -> tuple[Gate, ...]:
    first: dict[str, Asset] = {}
    for asset in dag.awaited_assets:
        other = first.setdefault(asset.uri, asset)
        if (asset.gate, asset.checks) != (other.gate, other.checks):
            raise ValueError(
                f"its schedule has {asset.name!r} twice, with different conditions. "
                "Name it once, and chain them, as in orders.changed().checked(has_rows)."
            )
    return tuple(each.gate for each in first.values() if each.gate != Gate(uri=each.uri))


def _polled(dag: DAG) -> list[WatcherSpec]:
    found = (
        WatcherSpec(asset.spec, str(name_of(source)), _source_version(source), source)
        for asset in dag.awaited_assets
        for source in [
            replace(each, after_run=asset.gate.after_run) if isinstance(each, Peer) else each for each in asset.sources
        ]
    )
    return list(dict.fromkeys(found))


def _source_version(source: Source) -> str:
    """Return the digest under which a polled source's position is stored.

    The text must stay as it is, or every source would lose its position. It leaves out the polling interval, so that
    a user can change that.
    """
    fields = f"every=datetime.timedelta(0), conn_id={source.conn_id!r}"
    if isinstance(source, Rows):
        return digest(f"Rows({fields}, sql={source.sql!r})")
    if isinstance(source, Peer):
        return digest(f"Peer({fields}, after_run={source.after_run!r})")
    return digest(f"Files({fields})")


def watchers_of(dag: DAG) -> dict[WatcherSpec, AssetWatcher]:
    of_tasks = (each for task in dag.tasks for each in (*task.inlets, *task.outlets) if isinstance(each, Asset))
    return {
        WatcherSpec(asset.spec, text_of(watcher.name), watcher.version): watcher
        for asset in (*dag.awaited_assets, *of_tasks)
        for watcher in asset.watchers
    }


def _doc(dag: DAG) -> str:
    doc = text_of(dag.doc_md)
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
