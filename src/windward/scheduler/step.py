"""One open transaction of the scheduler, with all that a message handler needs."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.engine.state import ActiveRun, Changes, CheckPreviousRun, Effects
from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run, SecretDict, SecretText, TaskKey, stored_secrets
from windward.protocol.task_api import Reply
from windward.scheduler.messages import Actions
from windward.scheduler.state import CallKind, State
from windward.secrets.cipher import Cipher
from windward.secrets.masking import MASK, Masker, SharedMasker, secrets_of_value
from windward.settings import Settings
from windward.store import dags, runs, xcoms
from windward.store.db import records
from windward.store.db.batches import WriteBatch
from windward.store.db.database import Transaction

#: Returns whether one share of a step's work has been done.
Budget = Callable[[], bool]

#: The work of one statement, and of reading, writing and deleting one row. A unit is about 10 microseconds.
_STATEMENT, _READ, _WRITE, _DELETE = 12, 2, 4, 2


@dataclass(frozen=True, kw_only=True)
class SchedulerMode:
    """Which of its jobs a scheduler does. The defaults are a server's; other callers turn some off."""

    #: If false, the scheduler only stores commands, for a server to act on later.
    runs_tasks: bool = True
    #: Whether the scheduler creates runs from schedules and asset events, and runs asset watchers.
    creates_runs: bool = True
    #: If false, every task runs on this machine, whatever its executor.
    uses_executors: bool = True
    #: If true, the scheduler starts only the tasks of runs that are in a backfill.
    backfills_only: bool = False
    #: If false, a run starts even if its date is in the future.
    waits_until_due: bool = True
    #: Whether the scheduler rejects a run type that the DAG does not allow, and an executor that is not configured.
    checks_deployment: bool = True
    #: One share of a step's work, as `Step.work` counts it. It takes about 40 ms.
    work_per_step: int = 4000


SERVER = SchedulerMode()
#: The mode of a command that changes the store while no server is running.
OFFLINE = SchedulerMode(runs_tasks=False, creates_runs=False, uses_executors=False)


@dataclass
class Step:
    """The context of one transaction. Handlers change records through `changes`, and query through `tx`."""

    #: The transaction without a flush. It is only for rows that are in neither `changes` nor `batch`.
    unflushed_tx: Transaction
    effects: Effects
    state: State
    mode: SchedulerMode
    settings: Settings
    cipher: Cipher
    #: Masks the server's secrets. The secrets in a conf or an XCom are stored with that value instead.
    masker: SharedMasker
    #: When this process last parsed each file.
    parsed_at: dict[str, datetime]
    #: This server's node id, if other servers can share its database.
    server: str | None = None
    actions: Actions = field(default_factory=Actions)
    #: The rows other than records that wait for the next flush: XComs, renderings and replies to workers.
    batch: WriteBatch = field(default_factory=WriteBatch)
    #: Set by a handler that changed rows directly, so that `state` is read again after the commit.
    reload_state: bool = False
    #: Who sent the command that is being handled.
    actor: str | None = None
    _work: int = 0

    @property
    def now(self) -> datetime:
        return self.effects.now

    @property
    def changes(self) -> Changes:
        return self.effects.changes

    @property
    def reason_until_checked(self) -> Reason:
        """The reason of a run that has just been queued. A scheduling pass replaces it, usually in the same step."""
        return Reason(ReasonCode.BACKLOG if self.mode.runs_tasks else ReasonCode.STOPPING)

    @property
    def tx(self) -> Transaction:
        """The transaction, with all changes so far written to it, so that a query never reads a stale row."""
        self.flush()
        self.add_work(statements=1)
        return self.unflushed_tx

    @property
    def work(self) -> int:
        """An estimate of the step's work so far. It is counted, since the scheduler has no clock."""
        return self._work + _WRITE * (len(self.changes.added) + len(self.changes.changed))

    def add_work(
        self, *, statements: int = 0, rows_read: int = 0, rows_deleted: int = 0, rows_scanned: int = 0, kib: int = 0
    ) -> None:
        """Count work towards `work`. Changed records, each use of `tx` and `read_run` are counted without this."""
        self._work += _STATEMENT * statements + _READ * rows_read + _DELETE * rows_deleted + rows_scanned // 20 + kib

    def new_budget(self) -> Budget:
        """Return a function that says whether one share of a step's work has been done since this call."""
        limit = self.work + self.mode.work_per_step
        return lambda: self.work >= limit

    def error_reply(self, error: WindwardError) -> Reply:
        """Return the reply for a rejected message, with secrets masked."""
        masked = self.masker.mask(str(error))
        return Reply.from_error(error if masked == str(error) else type(error)(masked))

    def tx_for_runs_of(self, dag_id: str) -> Transaction:
        """Return the transaction for a query on one DAG's runs, flushing only if one of them has changed.

        When many DAGs are due at once, a flush for each would cost ten times as much.
        """
        if dag_id in self.changes.dags_with_runs:
            return self.tx
        self.add_work(statements=1)
        return self.unflushed_tx

    def tx_for_xcoms_of(self, task: TaskKey) -> Transaction:
        """Return the transaction for a statement on a task instance's XComs, flushing only if it has new ones."""
        return self.tx if xcoms.has_unwritten(self.batch, task) else self.unflushed_tx

    def flush(self) -> None:
        """Write the changed records and the batch to the transaction."""
        changes = self.changes
        if changes:
            self._work = self.work + _STATEMENT
            records.save(self.batch, changes, self.state.counters.sequence)
            self.state.on_saved([*changes.added, *changes.changed])
            changes.clear()
        self.batch.write(self.unflushed_tx)

    def schedules(self, run: Run) -> bool:
        """Return whether this scheduler starts the run's tasks."""
        return not self.mode.backfills_only or run_creation.backfill_of(run, self.state.backfills.by_id) is not None

    def mark_dirty(self, dag_id: str) -> None:
        """Have the scheduler check whether the DAG can create or start a run, or launch tasks again."""
        self.state.queue.on_dag_changed(dag_id)
        self.state.dirty_dags.add(dag_id)

    def evaluate_timetable(self, dag_id: str) -> None:
        """Have a runner evaluate the DAG's custom timetable or partition mappers, if it has any."""
        self.state.runner_calls.request(CallKind.TIMETABLE, dag_id)

    def recheck_depends_on_past(self, dag_id: str, after: datetime | None = None) -> None:
        """Check again the DAG's task instances that wait for an earlier run, in all runs or those `after` a date."""
        blocked_by_past = self.state.runs.blocked_by_past[dag_id]
        for key, blocked in list(blocked_by_past.items()):
            affected = {task.run.record for task in blocked}
            # Checking the tasks of a run that has ended removes them from the index.
            if not after or any(run.ended_at or (run.logical_date or after) > after for run in affected):
                self.effects.pending += map(CheckPreviousRun, blocked_by_past.pop(key))

    def get_graph(self, digest: str) -> Graph:
        graph = self.state.graphs.get(digest)
        if graph is None:
            graph = self.state.graphs[digest] = Graph(dags.get_graph(self.unflushed_tx, digest))
        return graph

    def get_run(self, dag_id: str, run_id: str) -> ActiveRun:
        """Return a run from memory, or else read it from the store. It may have ended."""
        record = runs.by_run_id(self.tx, dag_id, run_id)
        if not record:
            raise NotFoundError(
                Phrase("DAG {dag!r} has no run {run!r}. `windward dags list-runs` shows them.", dag=dag_id, run=run_id)
            )
        self.state.check_not_being_deleted(dag_id, record)
        if run := self.state.runs.active[dag_id].get(record.id):
            return run
        for task in self.state.launches.values():  # A run that has ended stays in memory while it has a process.
            if task.run.record.id == record.id:
                return task.run
        return self.read_run(record)

    def read_run(self, record: Run) -> ActiveRun:
        """Read a run's task instances, latest attempts, launches and waits from the store."""
        if isinstance(record.conf, SecretDict) and record.conf.lost:
            raise WindwardError(
                Phrase("The conf of run {run} was encrypted with a key that is gone.", run=record.run_id)
            )
        tx = self.tx
        latest = {key: attempts[-1] for key, attempts in runs.attempts(tx, record.id).items()}
        run = ActiveRun(record, self.get_graph(record.graph), runs.task_instances(tx, record.id), latest)
        for launch in runs.launches(tx, record.id):
            if task := run.find(launch.task_id, launch.map_index):
                task.launch = launch
        for wait in runs.waits(tx, record.id):
            if task := run.find(wait.task_id, wait.map_index):
                task.wait = wait
        self.add_work(statements=4, rows_read=len(latest) + sum(len(task.instances) for task in run.all_tasks()))
        return run

    def secrets_in(self, encoded: bytes, sender_secrets: Iterable[str] = ()) -> list[str]:
        """Return the secrets that occur in a value: the server's, and those that only its sender knows."""
        return Masker(sender_secrets, parent=self.masker).found_in(encoded)

    def encrypt_if_secret(self, value: dict[str, Any], sender_secrets: Iterable[str] = ()) -> dict[str, Any]:
        """Return a conf or an extra to store, marked for encryption if it holds a secret or a sensitive key."""
        if not value:
            return value
        by_name = secrets_of_value(value, more_names=self.settings.core.sensitive_var_conn_names)
        marked = SecretDict(value)
        marked.secrets = sorted({*by_name, *self.secrets_in(json.dumps(value).encode(), sender_secrets)})
        return marked if marked.secrets else value

    def stored_text(self, text: str, sender_secrets: Iterable[str] = (), old: str | None = None) -> str:
        """Return a note or a description to store, marked for encryption if it holds a secret.

        `old` is the text that it replaces. If `text` is only the masked form of `old`, then `old` is kept.
        """
        masker = Masker([*sender_secrets, *stored_secrets(old)], parent=self.masker)
        if old and MASK in text and text == masker.mask(old):
            text = old
        secrets = masker.found_in(text.encode())
        if not secrets:
            return text
        marked = SecretText(text)
        marked.secrets = secrets
        return marked

    def stored_note(self, run: Run, note: str | None, old: str | None = None) -> str | None:
        """Return a note to store on a run or on one of its task instances."""
        return self.stored_text(note, stored_secrets(run.conf), old) if note else None
