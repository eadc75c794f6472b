"""Serialized DAGs: everything that the server knows about a DAG, without any of the user's code.

`field(name=...)` keeps the name under which a field is stored. Changing it would change the digest of every graph.
"""

import math
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from windward.model.assets import AssetSource, AssetSpec
from windward.model.dialects import Dialect
from windward.model.ids import digest
from windward.model.params import ParamSpec
from windward.model.reasons import Finding
from windward.model.schedules import Timing, Zone
from windward.model.states import CallbackEvent, TriggerRule, WeightRule

DEFAULT_POOL = "default_pool"
#: The XCom in which a branch or a short-circuit records its choice, and the keys of that record.
SKIP_KEY, SKIPPED, FOLLOWED = "skipmixin_key", "skipped", "followed"
#: The XCom in which an ExternalTaskMarker records its rendered target.
MARKER_KEY = "marks"


class CombinedLength(Struct, frozen=True):
    """A map length computed from others, as for `expand` with several arguments, `concat` or `zip`."""

    how: Literal["product", "sum", "min", "max"]
    parts: tuple["MapLength", ...]


#: How many instances a mapped task has: a constant, the id of a task whose result is counted, or a combination.
MapLength = int | str | CombinedLength


def length_sources(length: MapLength | None) -> Iterator[str]:
    """Yield the ids of the tasks whose results a map length depends on."""
    if isinstance(length, str):
        yield length
    elif isinstance(length, CombinedLength):
        for part in length.parts:
            yield from length_sources(part)


def evaluate_length(length: MapLength, results: Mapping[str, int]) -> int:
    """Compute a map length, given the length of each source task's result."""
    if not isinstance(length, CombinedLength):
        return results[length] if isinstance(length, str) else length
    parts = [evaluate_length(part, results) for part in length.parts]
    return {"product": math.prod(parts), "sum": sum(parts), "min": min(parts), "max": max(parts)}[length.how]


class TaskSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A serialized task."""

    task_id: str
    operator: str = "EmptyOperator"
    display_name: str | None = None
    owner: str = "airflow"
    doc: str | None = None
    group: str | None = None
    upstream: tuple[str, ...] = ()
    trigger_rule: TriggerRule = TriggerRule.ALL_SUCCESS
    #: True if it has no code to run, so that it succeeds without a process.
    is_noop: bool = field(default=False, name="trivial")
    #: True for a sensor that keeps its process between pokes.
    is_poke_sensor: bool = field(default=False, name="sleeps")
    sensor_timeout: timedelta | None = field(default=None, name="patience")
    #: Set if the task itself is mapped.
    map_length: MapLength | None = field(default=None, name="length")
    #: Whether its return value is also the result of its run.
    returns_dag_result: bool = field(default=False, name="gives_result")
    #: For an ExternalTaskMarker, the ids of the DAG and the task that depend on it.
    external_marker: tuple[str, str] | None = field(default=None, name="marks")
    #: For a SubDagOperator, the id of the DAG that it runs.
    subdag: str | None = None
    is_setup: bool = False
    is_teardown: bool = False
    on_failure_fail_dagrun: bool = field(default=False, name="fails_run")

    #: None means the DAG's date, so that a dynamic `start_date` does not create a new graph at every parse.
    start: datetime | None = None
    end: datetime | None = None
    depends_on_past: bool = False
    ignore_first_depends_on_past: bool = True
    wait_for_past_before_skipping: bool = False
    wait_for_downstream: bool = False

    retries: int = 0
    retry_delay: timedelta = timedelta(minutes=5)
    retry_factor: float = 0
    max_retry_delay: timedelta | None = None
    timeout: timedelta | None = None

    pool: str = DEFAULT_POOL
    pool_slots: int = 1
    priority_weight: int = 1
    weight_rule: WeightRule = WeightRule.DOWNSTREAM
    #: Priorities from a custom strategy, indexed by the number of tries so far. The last also applies to later tries.
    weights: tuple[int, ...] = ()
    max_active_per_dag: int | None = None
    max_active_per_run: int | None = None
    queue: str = "default"
    #: As written in the DAG file. None means the first executor in `[core] executor`.
    executor: str | None = None
    executor_config: dict[str, Any] = {}
    template_fields: tuple[str, ...] = ()
    links: tuple[str, ...] = ()

    inlets: tuple[AssetSpec, ...] = ()
    outlets: tuple[AssetSpec, ...] = ()
    callbacks: tuple[CallbackEvent, ...] = ()


class LoopSpec(Struct, frozen=True):
    """What makes a task group a loop."""

    #: The id of its last task, which decides after each iteration whether there is another.
    gate: str
    max_iterations: int


class Policy(StrEnum):
    """The cluster policies, by the names of their functions."""

    DAG = "dag_policy"
    TASK = "task_policy"
    TASK_INSTANCE = "task_instance_mutation_hook"
    POD = "pod_mutation_hook"
    CONTEXT_VARIABLES = "get_airflow_context_vars"
    IMPORT_TIMEOUT = "get_dagbag_import_timeout"


class Mutation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where and with what priority a task instance runs, as `task_instance_mutation_hook` has left it."""

    #: The try that it is for. 0 after a clear, when the hook must be called again.
    try_number: int
    queue: str
    pool: str
    pool_slots: int
    #: The effective priority, to which no `weight_rule` applies.
    priority_weight: int
    executor: str | None = None
    #: None if it is the task's own.
    executor_config: dict[str, Any] | None = None


def mutated(spec: TaskSpec, mutation: Mutation | None) -> TaskSpec:
    """Return a task's spec as it applies to one of its instances."""
    if not mutation:
        return spec
    return replace(
        spec,
        queue=mutation.queue,
        pool=mutation.pool,
        pool_slots=mutation.pool_slots,
        priority_weight=mutation.priority_weight,
        executor=mutation.executor,
        executor_config=spec.executor_config if mutation.executor_config is None else mutation.executor_config,
    )


class GroupSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A serialized task group."""

    group_id: str
    label: str
    parent: str | None = None
    tooltip: str = ""
    #: Set if the group is mapped.
    map_length: MapLength | None = field(default=None, name="length")
    loop: LoopSpec | None = None


class DeadlineSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A deadline or an SLA: a time by which a run, or some of its tasks, should have finished."""

    name: str
    #: The time that `after` is added to. "moment" is the fixed time below, and "told" is computed by user code.
    since: Literal["queued_at", "logical_date", "interval_end", "average_end", "moment", "told"]
    after: timedelta
    moment: datetime | None = None
    #: For "average_end", the minimum and maximum number of earlier runs to average.
    runs: tuple[int, int] = (0, 0)
    #: The tasks of an SLA. Empty for a deadline of the whole run.
    task_ids: tuple[str, ...] = ()


class EdgeLabel(Struct, frozen=True):
    """The label on the edge between two tasks or groups."""

    upstream: str
    downstream: str
    label: str


class GraphSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A DAG's tasks and dependencies. A run keeps its graph even when the DAG file changes."""

    #: In topological order.
    tasks: tuple[TaskSpec, ...] = ()
    groups: tuple[GroupSpec, ...] = ()
    labels: tuple[EdgeLabel, ...] = ()
    callbacks: tuple[CallbackEvent, ...] = ()
    alerts: tuple[DeadlineSpec, ...] = ()
    run_timeout: timedelta | None = None
    fail_fast: bool = False


class AssetUse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One use of an asset in a DAG: in its schedule, or as an inlet or outlet of a task."""

    asset: AssetSpec
    role: Literal["schedule", "inlet", "outlet"]
    task_id: str | None = None
    group: str = "asset"
    extra: dict[str, Any] = {}


class WatcherSpec(Struct, frozen=True):
    """An asset watcher, which creates events for an asset from a trigger or by polling."""

    asset: AssetSpec
    name: str
    #: A digest of its trigger's class and arguments, or of what it polls.
    version: str
    #: What a built-in watcher polls. None for a watcher that runs a trigger.
    source: AssetSource | None = None

    @property
    def key(self) -> str:
        """The id of its `AssetCursor`, which is shared by all DAGs that declare the same watcher."""
        return digest(repr((self.asset.uri, self.name, self.version if self.source else None)))


class ExternalReference(Struct, frozen=True):
    """A task's reference to something outside its DAG, such as a connection, a pool or another DAG."""

    #: "watches" and "triggers" refer to a DAG that the task waits for or triggers.
    kind: Literal["connection", "Variable", "pool", "watches", "triggers", "alias"]
    name: str
    task_id: str
    #: For "watches", the tasks or groups that it waits for. Empty if it waits for the whole run.
    targets: tuple[str, ...] = ()
    #: For "watches", the `execution_delta`, if it is fixed.
    delta: timedelta | None = None
    path: str = ""
    line: int = 0


class ParentTask(Struct, frozen=True):
    """The SubDagOperator that runs a SubDAG."""

    dag_id: str
    task_id: str


class DagSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A DAG's schedule, settings and metadata. Unlike the graph, the latest version applies to all runs."""

    dag_id: str
    dialect: Dialect
    timing: Timing
    line: int = 0
    display_name: str | None = None
    description: str | None = None
    doc: str | None = None
    owners: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    params: dict[str, ParamSpec] = {}
    max_active_runs: int = 16
    #: None means the default in the settings.
    max_active_tasks: int | None = None
    max_consecutive_failed_runs: int = 0
    allowed_run_types: tuple[str, ...] | None = None
    paused_at_creation: bool | None = None
    assets: tuple[AssetUse, ...] = ()
    watchers: tuple[WatcherSpec, ...] = ()
    references: tuple[ExternalReference, ...] = field(default=(), name="mentions")
    owner_links: dict[str, str] = {}
    #: The `default_args` that are plain values, and the dotted path of each operator's class by its name.
    default_args: dict[str, Any] = {}
    operator_classes: dict[str, str] = {}
    zone: Zone = "UTC"
    render_template_as_native_obj: bool = field(default=False, name="renders_objects")
    template_folders: tuple[str, ...] = ()
    #: See `model.access.AccessControl`.
    access_control: dict[str, tuple[str, ...]] = field(default_factory=dict, name="grants")
    #: The cluster policies that the server must have a runner call for its task instances.
    policies: tuple[Policy, ...] = ()
    #: Messages about arguments that were accepted but have no effect.
    warnings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    #: Set for a SubDAG, which has no schedule of its own.
    parent: ParentTask | None = None
