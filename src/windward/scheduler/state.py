"""What the scheduler keeps in memory. All of it can be read back from the store."""

from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from weakref import WeakValueDictionary

from windward.engine.admission import Limits, ReadyQueue
from windward.engine.graph import Graph
from windward.engine.run import ActiveRun
from windward.engine.state import ActiveInstance
from windward.engine.timers import Timers
from windward.model.assets import expression_keys
from windward.model.records import AssetCursor, Backfill, Callback, Dag, DagFile, Delivery, Lease
from windward.model.spec import WatcherSpec
from windward.model.waits import ExternalTaskWait, IntervalWait
from windward.protocol.jobs import RunInfo, RunWatcher
from windward.queries.lookups import get_pools, unknown_dag_error
from windward.settings import Settings
from windward.store import backfills, cluster, dags
from windward.store.db import records
from windward.store.db.database import Transaction


@dataclass
class LoadDelay:
    """A stretch of time in which a DAG got no runs because its file had yet to load."""

    since: datetime
    until: datetime | None = None


class State:
    def __init__(self, tx: Transaction, settings: Settings) -> None:
        self.counters = cluster.read_counters(tx)
        self.files = {file.path: file for file in records.fetch(tx, DagFile)}
        self.pools = get_pools(tx, settings)
        self.dags: dict[str, Dag] = {}
        self.dags_in: dict[str, set[str]] = defaultdict(set)
        #: For each asset key, the DAGs whose condition names it.
        self.consumers: dict[str, set[str]] = defaultdict(set)
        #: The DAGs that declare a watcher of an asset.
        self.with_watchers: set[str] = set()
        self.with_gates: set[str] = set()
        for dag in dags.list_dags(tx):
            self.index(dag)
        #: Files that also define a DAG id, and get their turn if its owner gives it up.
        self.claimants: dict[str, set[str]] = defaultdict(set)

        self.active: dict[str, dict[int, ActiveRun]] = defaultdict(dict)
        self.launches: dict[str, ActiveInstance] = {}
        #: By DAG and run, until a run of that DAG ends or is repaired.
        self.previous_successes: dict[str, dict[int, RunInfo | None]] = defaultdict(dict)
        #: DAGs that were due for tending in a step that had too many.
        self.untended: dict[str, None] = {}
        self.load_delays: dict[str, LoadDelay] = {}
        self.leases = {each.id: each for each in records.fetch(tx, Lease)}
        #: Launches that were stopped while they were still on offer, and so have no process to wait for.
        self.withdrawn = [each.id for each in self.leases.values() if each.stop and not each.holder]
        #: Callbacks that need a process, by DAG; and those that have one, by its launch.
        self.owed_callbacks: dict[str, deque[Callback]] = defaultdict(deque)
        self.claimed_callbacks: dict[str, Callback] = {}
        self.pending: dict[str, list[Delivery]] = defaultdict(list)
        #: For each DAG, the tasks that wait for a (run, task) of the past.
        self.held_by_past: dict[str, dict[tuple[int, str], list[ActiveInstance]]] = defaultdict(dict)
        #: For each DAG, the running runs that keep an earlier one queued, and make way once they only wait.
        self.later_runs: dict[str, list[ActiveRun]] = {}
        self.waits: dict[str, ActiveInstance] = {}
        #: The waits that watch each run, which they name by its DAG and its id or logical date.
        self.watchings: dict[tuple[str, str | datetime | None], dict[str, ExternalTaskWait]] = defaultdict(dict)
        #: For each DAG, the waits for those of its runs that cover some time.
        self.coverings: dict[str, dict[str, IntervalWait]] = defaultdict(dict)
        self.unstarted_triggers: dict[str, None] = {}
        #: The watchers of assets, by their jobs' ids: those that run, and when those that failed may again.
        self.running_watchers: dict[str, RunWatcher] = {}
        self.resting_watchers: dict[str, datetime] = {}
        #: Whether anything has happened that may change which should run.
        self.watchers_due = True
        self.observations = {each.id: each for each in records.fetch(tx, AssetCursor)}
        #: By their observations: the gates with events for a runner, and those that have a runner now.
        self.to_examine: dict[str, None] = {}
        self.examining: set[str] = set()
        #: DAGs whose own timetable is to be asked, and those for which it is being.
        self.to_consult: dict[str, None] = {}
        self.consulting: set[str] = set()
        #: Those that have not ended, by id. Of a DAG's, all but one are cancelled and wait for their last runs.
        self.backfills: dict[int, Backfill] = {}
        self.backfills_by_dag: dict[str, dict[int, Backfill]] = defaultdict(dict)
        for backfill in reversed(backfills.list_backfills(tx, under_way=True)):
            self.add_backfill(backfill)
        self.limits = Limits(settings.core, self.dags, self.pools, self.backfills)
        self.queue = ReadyQueue(self.limits)
        self.alarms: Timers[ActiveInstance | ActiveRun | WatcherSpec | AssetCursor | str] = Timers()
        self._graphs: WeakValueDictionary[str, Graph] = WeakValueDictionary()

    def index(self, dag: Dag) -> None:
        self.dags[dag.dag_id] = dag
        self.dags_in[dag.path].add(dag.dag_id)
        if dag.spec.watchers:
            self.with_watchers.add(dag.dag_id)
        if dag.spec.timing.event_filters:
            self.with_gates.add(dag.dag_id)
        for key in expression_keys(dag.spec.timing.assets):
            self.consumers[key].add(dag.dag_id)

    def unindex(self, dag: Dag) -> None:
        self.dags_in[dag.path].discard(dag.dag_id)
        self.with_watchers.discard(dag.dag_id)
        self.with_gates.discard(dag.dag_id)
        self.watchers_due = True
        for key in expression_keys(dag.spec.timing.assets):
            self.consumers[key].discard(dag.dag_id)

    def add_backfill(self, backfill: Backfill) -> None:
        self.backfills[backfill.id] = self.backfills_by_dag[backfill.dag_id][backfill.id] = backfill

    def remove_backfill(self, backfill: Backfill) -> None:
        del self.backfills[backfill.id], self.backfills_by_dag[backfill.dag_id][backfill.id]

    def dag(self, dag_id: str) -> Dag:
        if (dag := self.dags.get(dag_id)) and not dag.removed_at:
            return dag
        known = [each.dag_id for each in self.dags.values() if not each.removed_at]
        raise unknown_dag_error(dag_id, known, sum(bool(file.error) for file in self.files.values()))

    def graph(self, tx: Transaction, name: str) -> Graph:
        if (graph := self._graphs.get(name)) is None:
            graph = self._graphs[name] = Graph(dags.get_graph(tx, name))
        return graph
