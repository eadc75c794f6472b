"""What the scheduler keeps in memory between steps, in one class for each subject. All of it comes from the store."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from weakref import WeakValueDictionary

from msgspec import Raw

from windward.engine.admission import Limits
from windward.engine.assets import PendingDeliveries
from windward.engine.graph import Graph
from windward.engine.ready_queue import ReadyQueue
from windward.engine.run_queue import RunQueue
from windward.engine.state import ActiveInstance, ActiveRun, validate_state
from windward.engine.timers import Timers
from windward.model.assets import expression_keys
from windward.model.errors import ConflictError
from windward.model.i18n import Phrase
from windward.model.plugins import event_kinds, is_for_tasks, preloadable_libraries
from windward.model.records import (
    AssetCursor,
    Backfill,
    Callback,
    Dag,
    DagFile,
    Lease,
    Plugin,
    Record,
    Run,
    TaskInstance,
)
from windward.model.spec import WatcherSpec
from windward.model.states import ACTIVE_RUN_STATES
from windward.model.waits import ExternalTaskWait, IntervalWait
from windward.protocol.commands import Command
from windward.protocol.jobs import RunInfo, RunWatcher
from windward.queries.lookups import get_pools, unknown_dag_error
from windward.settings import Settings
from windward.store import backfills, cluster, dags
from windward.store.db import records
from windward.store.db.database import Transaction

#: What a timer wakes: a task instance, a run, a failed watcher, an event filter's cursor, or a DAG by its id.
TimerKey = ActiveInstance | ActiveRun | WatcherSpec | AssetCursor | str


class DagIndex:
    """The ids of DAGs, by their file and by the features that they use."""

    def __init__(self) -> None:
        self.by_path: dict[str, set[str]] = defaultdict(set)
        #: For each asset key, the DAGs whose schedule names it.
        self.consumers: dict[str, set[str]] = defaultdict(set)
        self.with_watchers: set[str] = set()
        self.with_event_filters: set[str] = set()
        #: For each DAG id, other files that define it too. They are parsed again when its own file drops it.
        self.duplicate_files: dict[str, set[str]] = defaultdict(set)
        #: Each DAG's `ParsedDag.task_libraries`. They only save time, so they are not stored.
        self.task_libraries: dict[str, dict[str, list[str]]] = {}

    def add(self, dag: Dag) -> None:
        self.by_path[dag.path].add(dag.dag_id)
        if dag.spec.watchers:
            self.with_watchers.add(dag.dag_id)
        if dag.spec.timing.event_filters:
            self.with_event_filters.add(dag.dag_id)
        for key in expression_keys(dag.spec.timing.assets):
            self.consumers[key].add(dag.dag_id)

    def remove(self, dag: Dag) -> None:
        self.by_path[dag.path].discard(dag.dag_id)
        self.with_watchers.discard(dag.dag_id)
        self.with_event_filters.discard(dag.dag_id)
        for key in expression_keys(dag.spec.timing.assets):
            self.consumers[key].discard(dag.dag_id)


class RunIndex:
    """The queued and running runs, and what they wait for in other runs. Each dict is keyed by DAG id."""

    def __init__(self) -> None:
        self.active: dict[str, RunQueue] = defaultdict(RunQueue)
        #: A cache of each run's previous successful run, until a run of that DAG ends or is changed.
        self.previous_successes: dict[str, dict[int, RunInfo | None]] = defaultdict(dict)
        #: Task instances that `depends_on_past` blocks, by the earlier run's key and the task that they wait for.
        self.blocked_by_past: dict[str, dict[tuple[int, str], dict[ActiveInstance, None]]] = defaultdict(dict)
        #: Running runs that keep an earlier run queued. They are preempted once they only wait for other runs.
        self.blockers: dict[str, list[ActiveRun]] = {}

    def remove(self, run: ActiveRun) -> None:
        self.active[run.record.dag_id].pop(run.record.id, None)


class DirtyDags:
    """The DAGs that may be able to create or start a run. Dicts serve as ordered sets."""

    def __init__(self) -> None:
        self._new: dict[str, None] = {}
        self._deferred: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._new or self._deferred)

    def add(self, dag_id: str) -> None:
        self._new[dag_id] = None

    def take(self, limit: int) -> list[str]:
        """Remove and return DAG ids: up to `limit` added in this step, and up to `limit` from earlier steps."""
        taken = dict.fromkeys([*itertools.islice(self._new, limit), *itertools.islice(self._deferred, limit)])
        self.defer()
        for dag_id in taken:
            del self._deferred[dag_id]
        return list(taken)

    def defer(self) -> None:
        """Move the DAGs that were added in this step to the end of the queue for later steps."""
        self._deferred |= self._new
        self._new = {}


@dataclass
class Pass:
    """How far a scheduling pass has got. One that has much to do takes several steps."""

    #: The number of phases that have ended.
    phase: int = 0
    #: The timers to fire are those that are due by this time.
    timers_until: datetime | None = None
    #: The DAGs or the waits that the current phase has not handled yet, once it has begun.
    ids: deque[str] | None = None
    launches: int = 0
    #: Whether another pass must follow at once.
    needs_another: bool = False


class BackfillIndex:
    """The backfills that have not ended, by id and by DAG. A DAG has at most one that is not cancelled."""

    def __init__(self) -> None:
        self.by_id: dict[int, Backfill] = {}
        self.by_dag: dict[str, dict[int, Backfill]] = defaultdict(dict)

    def add(self, backfill: Backfill) -> None:
        self.by_id[backfill.id] = self.by_dag[backfill.dag_id][backfill.id] = backfill

    def remove(self, backfill: Backfill) -> None:
        del self.by_id[backfill.id], self.by_dag[backfill.dag_id][backfill.id]


@dataclass
class CallbackQueue:
    """The callbacks that have not finished."""

    #: The callbacks that need a process, by DAG id.
    pending: dict[str, deque[Callback]] = field(default_factory=lambda: defaultdict(deque))
    #: The callbacks that have a process, by launch id.
    running: dict[str, Callback] = field(default_factory=dict)

    def remove_run(self, run: Run) -> None:
        """Forget the callbacks of a run that is deleted."""
        self.running = {launch: callback for launch, callback in self.running.items() if callback.run != run.id}
        if kept := deque(callback for callback in self.pending.pop(run.dag_id, ()) if callback.run != run.id):
            self.pending[run.dag_id] = kept


class WaitIndex:
    """The suspended task instances, by what they wait for. The inner dicts are keyed by the id of the wait."""

    def __init__(self) -> None:
        self.tasks: dict[str, ActiveInstance] = {}
        #: `ExternalTaskSensor` waits, by the other run's DAG id and its run id or logical date.
        self.on_runs: dict[tuple[str, str | datetime | None], dict[str, ExternalTaskWait]] = {}
        #: `WaitFor` waits, by the other DAG's id.
        self.on_intervals: dict[str, dict[str, IntervalWait]] = {}
        self.unstarted_triggers: dict[str, None] = {}
        #: Since the waits were last checked: each changed run with its changed tasks, where None is the run itself.
        self.changed_runs: dict[int, set[str | None]] = defaultdict(set)
        #: The DAGs whose future runs may have changed since the waits were last checked.
        self.changed_dags: set[str] = set()
        #: The waits that those changes may have ended.
        self.to_check: dict[str, None] = {}

    def on_saved(self, saved: Iterable[Record]) -> None:
        """Note which of the saved records could end a wait for another DAG."""
        if not (self.on_runs or self.on_intervals):
            return
        for record in saved:
            if isinstance(record, Run):
                self.changed_runs[record.id].add(None)
            elif isinstance(record, TaskInstance):
                self.changed_runs[record.run].add(record.task_id)
            elif isinstance(record, Dag | Backfill):
                self.changed_dags.add(record.dag_id)


@dataclass
class AssetIndex:
    """The asset events that wait to trigger a run, and the positions of watchers and event filters."""

    cursors: dict[str, AssetCursor]
    #: By the consumer's DAG id.
    pending: dict[str, PendingDeliveries] = field(default_factory=lambda: defaultdict(PendingDeliveries))


@dataclass
class WatcherIndex:
    """The asset watchers, by the ids of their jobs."""

    running: dict[str, RunWatcher] = field(default_factory=dict)
    retry_at: dict[str, datetime] = field(default_factory=dict)
    #: True if the set of watchers that should run may have changed.
    is_stale: bool = True


class CallKind(Enum):
    """A kind of user code that the scheduler has a runner evaluate."""

    #: A DAG's custom timetable or partition mappers. Its key is the DAG id.
    TIMETABLE = auto()
    #: A consumer's `changed()` or `checked()` on one asset. Its key is the id of the cursor.
    EVENT_FILTER = auto()
    #: `task_instance_mutation_hook` on the instances of one run. Its key is the DAG id and the key of the run.
    MUTATION = auto()


class RunnerCalls:
    """The calls to make to runners. Only one runs at a time for each key, as the next depends on its result."""

    def __init__(self) -> None:
        self.requested: dict[tuple[CallKind, str], None] = {}
        self.running: set[tuple[CallKind, str]] = set()

    def request(self, kind: CallKind, key: str) -> None:
        self.requested[kind, key] = None

    def finish(self, kind: CallKind, key: str) -> None:
        self.running.discard((kind, key))

    def take_startable(self) -> list[tuple[CallKind, str]]:
        """Remove and return the requested calls for which no earlier one is still running."""
        startable = [call for call in self.requested if call not in self.running]
        for call in startable:
            del self.requested[call]
        return startable


@dataclass(eq=False)
class BulkCommand:
    """A command that may take several steps, and how far it has got."""

    #: The id of its inbox row.
    id: str
    actor: str | None
    command: Command
    #: The fields of its stored `Position`.
    operation: int = 0
    stage: int = 0
    chunk: int = 0
    done: int = 0
    total: int = 0
    #: The parts of its result that have not been stored, each with the index of its operation.
    results: list[tuple[int, Raw]] = field(default_factory=list)
    #: What it changes, and the DAGs among those that must create and start no runs meanwhile.
    subjects: set[str | type] = field(default_factory=set)
    held_dags: set[str] = field(default_factory=set)
    #: What runs it. Only the module `bulk` uses this.
    execution: object = None


class BulkQueue:
    """The unfinished bulk commands. Those with a common subject are applied in order, and the others take turns."""

    def __init__(self) -> None:
        self._commands: list[BulkCommand] = []
        self._turns = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._commands)

    def add(self, command: BulkCommand) -> None:
        self._commands.append(command)

    def remove(self, command: BulkCommand) -> None:
        self._commands.remove(command)

    def must_wait(self, command: BulkCommand) -> bool:
        """Return whether an earlier command changes the same things."""
        earlier = itertools.takewhile(lambda other: other is not command, self._commands)
        return any(not other.subjects.isdisjoint(command.subjects) for other in earlier)

    def next_turn(self) -> BulkCommand:
        """Return the command to advance in this step."""
        ready = [command for command in self._commands if not self.must_wait(command)]
        return ready[next(self._turns) % len(ready)]

    def holds(self, dag_id: str) -> bool:
        """Return whether a command is changing the DAG's runs, so that none may be created or started."""
        return any(dag_id in command.held_dags for command in self._commands)


class PluginIndex:
    """The sources of plugins, and what follows from them. One that has not been inspected may have any part."""

    def __init__(self, plugins: list[Plugin]) -> None:
        self.records = sorted(plugins, key=lambda plugin: plugin.position)
        #: The kinds of event that are appended to the event stream.
        self.event_kinds = {kind for plugin in plugins for kind in event_kinds(plugin.report)}
        for_tasks = [plugin for plugin in self.records if is_for_tasks(plugin.source, plugin.report)]
        #: The locations that each task loads, and the libraries that a fork server may preload for them.
        self.for_tasks = [plugin.source.location for plugin in for_tasks]
        self.libraries = preloadable_libraries(plugin.report for plugin in for_tasks)
        self.fatal = [plugin.source.location for plugin in self.records if plugin.report and plugin.report.is_fatal]
        #: The keys of the assets and aliases that DAGs have declared. None until an event needs them.
        self.declared_assets: set[str] | None = None


class State:
    """All of the scheduler's memory. This reads the DAGs, pools and leases; `recovery` adds the runs in progress."""

    def __init__(self, tx: Transaction, settings: Settings) -> None:
        self.counters = cluster.read_counters(tx)
        self.files = {file.path: file for file in records.fetch(tx, DagFile)}
        self.dags = {dag.dag_id: dag for dag in dags.list_dags(tx)}
        self.plugins = PluginIndex(records.fetch(tx, Plugin))
        self.dag_index = DagIndex()
        for dag in self.dags.values():
            self.dag_index.add(dag)
        self.dirty_dags = DirtyDags()
        self.unfinished_pass: Pass | None = None
        #: All messages that had arrived by this time have been handled.
        self.messages_until: datetime | None = None
        self.runs = RunIndex()
        self.backfills = BackfillIndex()
        for backfill in reversed(backfills.list_backfills(tx, active=True)):
            self.backfills.add(backfill)
        self.pools = get_pools(tx, settings)
        self.limits = Limits(settings.core, self.dags, self.pools, self.backfills.by_id)
        self.queue = ReadyQueue(self.limits)
        #: The task instances that may have a process, and the leases, by launch id.
        self.launches: dict[str, ActiveInstance] = {}
        self.leases = {lease.id: lease for lease in records.fetch(tx, Lease)}
        self.callbacks = CallbackQueue()
        self.waits = WaitIndex()
        self.assets = AssetIndex({cursor.id: cursor for cursor in records.fetch(tx, AssetCursor)})
        self.watchers = WatcherIndex()
        self.runner_calls = RunnerCalls()
        self.bulk = BulkQueue()
        self.timers: Timers[TimerKey] = Timers()
        #: By digest, for as long as a run uses them.
        self.graphs: WeakValueDictionary[str, Graph] = WeakValueDictionary()

    def get_dag(self, dag_id: str) -> Dag:
        """Return a DAG that a file still defines, or raise an error that suggests a similar id."""
        self.check_not_being_deleted(dag_id)
        dag = self.dags.get(dag_id)
        if dag and not dag.removed_at:
            return dag
        known = [other.dag_id for other in self.dags.values() if not other.removed_at]
        raise unknown_dag_error(dag_id, known, sum(1 for file in self.files.values() if file.error))

    def check_not_being_deleted(self, dag_id: str, run: Run | None = None) -> None:
        """Raise if the DAG or the run is partly deleted."""
        if dag_id in self.dags and self.dags[dag_id].is_being_deleted:
            raise ConflictError(Phrase("DAG {dag_id!r} is being deleted. Wait until that has ended.", dag_id=dag_id))
        if run and run.is_being_deleted:
            raise ConflictError(Phrase("Run {run_id} is being deleted.", run_id=run.run_id))

    def on_saved(self, saved: list[Record]) -> None:
        """Tell the queue and the wait index about saved records. A DAG or a file makes the watchers stale."""
        self.queue.on_change()
        self.waits.on_saved(saved)
        if self.dag_index.with_watchers or self.watchers.running:
            self.watchers.is_stale |= any(isinstance(record, Dag | DagFile) for record in saved)

    def validate(self) -> None:
        """Raise AssertionError if the state is inconsistent between two steps. Tests call this."""
        for runs in self.runs.active.values():
            for run in runs.values():
                assert run.record.state in ACTIVE_RUN_STATES, run.record
                validate_state(run)
                for task in run:
                    assert not task.launch or task.launch.id in self.launches, task.record
        if not self.unfinished_pass:
            self.queue.validate()
        for launch_id, task in self.launches.items():
            assert task.launch, task.record
            assert task.launch.id == launch_id, task.record
        for wait_id, task in self.waits.tasks.items():
            assert task.wait, task.record
            assert task.wait.id == wait_id, task.record
