"""A serialized DAG: what the server knows about it, without any of the user's code."""

import math
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal

from msgspec import Struct, field

from windward.model.assets import AssetSource, AssetSpec
from windward.model.dialects import Dialect
from windward.model.findings import Finding
from windward.model.ids import digest
from windward.model.params import ParamSpec
from windward.model.schedules import Timing, Zone
from windward.model.states import CallbackEvent, TriggerRule, WeightRule


class CombinedLength(Struct, frozen=True):
    how: Literal["product", "sum", "min", "max"]
    parts: tuple["MapLength", ...]


#: A number, the id of the task whose result is counted, or several of these.
MapLength = int | str | CombinedLength


def length_sources(length: MapLength | None) -> Iterator[str]:
    if isinstance(length, str):
        yield length
    elif isinstance(length, CombinedLength):
        for part in length.parts:
            yield from length_sources(part)


def evaluate_length(length: MapLength, results: Mapping[str, int]) -> int:
    if not isinstance(length, CombinedLength):
        return results[length] if isinstance(length, str) else length
    parts = [evaluate_length(part, results) for part in length.parts]
    return {"product": math.prod(parts), "sum": sum(parts), "min": min(parts), "max": max(parts)}[length.how]


DEFAULT_POOL = "default_pool"
#: The XCom in which a branch or a short-circuit records its choice, and the keys of that record.
SKIP_KEY, SKIPPED, FOLLOWED = "skipmixin_key", "skipped", "followed"


class TaskSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    task_id: str
    operator: str = "EmptyOperator"
    display_name: str | None = None
    owner: str = "airflow"
    doc: str | None = None
    group: str | None = None
    upstream: tuple[str, ...] = ()
    trigger_rule: TriggerRule = TriggerRule.ALL_SUCCESS
    #: It has no code to run, so it succeeds without a process.
    is_noop: bool = field(default=False, name="trivial")
    #: It is a sensor that keeps its process between pokes.
    is_poke_sensor: bool = field(default=False, name="sleeps")
    #: For a sensor: how long it may wait in all.
    sensor_timeout: timedelta | None = field(default=None, name="patience")
    #: Set if the task itself is mapped.
    map_length: MapLength | None = field(default=None, name="length")
    #: Its result is also that of its run.
    returns_dag_result: bool = field(default=False, name="gives_result")
    #: For an ExternalTaskMarker: the DAG and the task that depend on it.
    external_marker: tuple[str, str] | None = field(default=None, name="marks")
    is_setup: bool = False
    is_teardown: bool = False
    #: Whether this teardown's failure fails the run.
    on_failure_fail_dagrun: bool = field(default=False, name="fails_run")

    #: None follows the DAG, so that a moving `start_date` does not make a new graph at every load.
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
    #: From a strategy of the user's own, by the number of tries so far. The last also stands for any later.
    weights: tuple[int, ...] = ()
    max_active_per_dag: int | None = None
    max_active_per_run: int | None = None
    queue: str = "default"
    #: As its file spells it. None is the first of `[core] executor`.
    executor: str | None = None
    executor_config: dict[str, Any] = {}
    template_fields: tuple[str, ...] = ()
    links: tuple[str, ...] = ()

    inlets: tuple[AssetSpec, ...] = ()
    outlets: tuple[AssetSpec, ...] = ()
    callbacks: tuple[CallbackEvent, ...] = ()


class GroupSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    group_id: str
    label: str
    parent: str | None = None
    tooltip: str = ""
    #: Set if the group is mapped.
    map_length: MapLength | None = field(default=None, name="length")


class DeadlineSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A time by which a run, or some of its tasks, should be done."""

    name: str
    #: With `told`, a runner works the time out.
    since: Literal["queued_at", "logical_date", "interval_end", "average_end", "moment", "told"]
    after: timedelta
    moment: datetime | None = None
    #: For `average_end`: the fewest and the most earlier runs to average.
    runs: tuple[int, int] = (0, 0)
    #: With tasks it is an SLA, and with none a deadline.
    task_ids: tuple[str, ...] = ()


class EdgeLabel(Struct, frozen=True):
    upstream: str
    downstream: str
    label: str


class GraphSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a DAG that a run keeps, whatever happens to the file."""

    #: Every task comes after its upstream tasks.
    tasks: tuple[TaskSpec, ...] = ()
    groups: tuple[GroupSpec, ...] = ()
    labels: tuple[EdgeLabel, ...] = ()
    callbacks: tuple[CallbackEvent, ...] = ()
    alerts: tuple[DeadlineSpec, ...] = ()
    run_timeout: timedelta | None = None
    fail_fast: bool = False


class AssetUse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An asset as one DAG declares it."""

    asset: AssetSpec
    role: Literal["schedule", "inlet", "outlet"]
    task_id: str | None = None
    group: str = "asset"
    extra: dict[str, Any] = {}


class WatcherSpec(Struct, frozen=True):
    asset: AssetSpec
    name: str
    #: A digest of its trigger's class and arguments, or of what it polls.
    version: str
    #: Set for one of our own, which has no trigger.
    source: AssetSource | None = None

    @property
    def key(self) -> str:
        """That of its `Observation`, which all DAGs that declare it share."""
        return digest(repr((self.asset.uri, self.name, self.version if self.source else None)))


class ExternalReference(Struct, frozen=True):
    """Something outside a DAG that one of its tasks names."""

    kind: Literal["connection", "Variable", "pool", "watches", "triggers", "alias"]
    name: str
    task_id: str
    #: For `watches`: the tasks or groups of that DAG. With none, its whole run.
    targets: tuple[str, ...] = ()
    #: For `watches`: how far it looks back from its own date, if that is fixed.
    delta: timedelta | None = None
    path: str = ""
    line: int = 0


class DagSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of a DAG that always follows the file."""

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
    #: None follows the setting.
    max_active_tasks: int | None = None
    max_consecutive_failed_runs: int = 0
    allowed_run_types: tuple[str, ...] | None = None
    paused_at_creation: bool | None = None
    assets: tuple[AssetUse, ...] = ()
    watchers: tuple[WatcherSpec, ...] = ()
    references: tuple[ExternalReference, ...] = field(default=(), name="mentions")
    owner_links: dict[str, str] = {}
    zone: Zone = "UTC"
    render_template_as_native_obj: bool = field(default=False, name="renders_objects")
    template_folders: tuple[str, ...] = ()
    #: Its `access_control`, as `model.access.Grants`.
    access_control: dict[str, tuple[str, ...]] = field(default_factory=dict, name="grants")
    #: Arguments that were accepted but have no effect, each with its line.
    warnings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
